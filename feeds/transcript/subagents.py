"""Incrementally reads the transcripts and metadata files of a session's subagents."""

import os

from msgspec.structs import replace

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.storage import tail
from ctxlens_tui.feeds.storage.claude_settings import read_settings
from ctxlens_tui.feeds.storage.files import FileSignature
from ctxlens_tui.feeds.storage.profiles import METADATA_SUFFIX, get_subagent_directory, scan_subagent_files
from ctxlens_tui.feeds.transcript.parser import TranscriptParser
from ctxlens_tui.feeds.transcript.parser_state import ParserState
from ctxlens_tui.feeds.transcript.records import Agent, ParsedSession


class SubagentReader:
    """Keeps `parsed.agents` up to date with the files in the session's subagent directory."""

    def __init__(self) -> None:
        self.tasks: dict[str, str] = {}  # agent id → task; conversation text, so it is never stored
        self.problem = ""
        self._signatures: dict[str, FileSignature] = {}
        self._parsers: dict[str, TranscriptParser] = {}
        self._progress_request_count = 0

    def refresh(self, transcript_path: str, parsed: ParsedSession) -> bool:
        """Read the subagent files of `transcript_path` that have changed, and return whether any agent changed."""
        directory = get_subagent_directory(transcript_path)
        changed = False
        self.problem = ""
        for file, signature in scan_subagent_files(directory).items():
            if signature == self._signatures.get(file):
                continue
            agent_id = _parse_agent_id(file)
            agent = parsed.agents.setdefault(agent_id, Agent(agent_id))
            try:
                read_file = self._read_metadata if file.endswith(METADATA_SUFFIX) else self._read_transcript
                changed = read_file(parsed, agent, directory, file) or changed
                self._signatures[file] = signature
            except OSError as error:
                self.problem = f"cannot read a subagent's transcript: {text.describe_error(error)}"
        # A `progress` row can repeat a request from a file that has another agent id.
        request_count = sum(len(agent.requests) for agent in parsed.agents.values() if agent.from_progress)
        if changed or request_count != self._progress_request_count:
            self._progress_request_count = request_count
            mark_copies(parsed)
        return changed

    def _read_metadata(self, parsed: ParsedSession, agent: Agent, directory: str, file: str) -> bool:
        """Update `agent` from its metadata `file`, and return whether its kind, completion or call id changed."""
        metadata = read_settings(os.path.join(directory, file))
        old_values = (agent.kind, agent.finished, agent.call)
        if metadata:
            agent.kind = values.parse_string(metadata.get("agentType"))
            agent.finished = metadata.get("finished") is True
            agent.call = values.parse_string(metadata.get("toolUseId")) or agent.call
            agent.definition = values.parse_string(metadata.get("customAgentType"))
            self.tasks[agent.id] = values.parse_string(metadata.get("description"))
        return old_values != (agent.kind, agent.finished, agent.call)

    def _read_transcript(self, parsed: ParsedSession, agent: Agent, directory: str, file: str) -> bool:
        """Update `agent` from its transcript `file`, and return whether it changed."""
        path, parser = os.path.join(directory, file), self._parsers.get(agent.id)
        try:
            if agent.file and not tail.read_lines(path, agent.position)[0]:
                return False
            if parser and parser.parsed.requests is agent.requests:
                agent.position = _parse_to_end(parser, path, agent.position)
                return True
        except tail.FileReplacedError:
            pass
        # Parser state is not cached between runs, because these files are small compared with the main transcript.
        parser = self._parsers[agent.id] = TranscriptParser(
            ParsedSession(project=parsed.project), ParserState(), is_subagent=True
        )
        try:
            position = _parse_to_end(parser, path, tail.START_POSITION)
        except tail.FileReplacedError:
            return False  # the file was replaced during the read; the next refresh retries
        return _replace_agent_records(parsed, agent, parser.parsed, file, position)


def _parse_agent_id(file: str) -> str:
    return os.path.basename(file).removeprefix("agent-").partition(".")[0]


def _parse_to_end(parser: TranscriptParser, path: str, position: tail.ReadPosition) -> tail.ReadPosition:
    """Feed `parser` the lines of `path` from `position` to the end, and return the new position."""
    while True:
        lines, next_position = tail.read_lines(path, position)
        if not lines:
            return position
        parser.parse_lines(lines, tail.get_offset(position))
        position = next_position


def _replace_agent_records(
    parsed: ParsedSession, agent: Agent, parsed_agent: ParsedSession, file: str, position: tail.ReadPosition
) -> bool:
    """Replace the records of `agent` with those of `parsed_agent`, and return whether they were replaced.

    Requests that the file no longer has are retained. A file with any request replaces those from `progress` rows, so
    that the order of reading does not matter.
    """
    old_ids = {request.message_id for request in agent.requests}
    new_ids = {request.message_id for request in parsed_agent.requests}
    if new_ids < old_ids and not (agent.from_progress and new_ids):
        return False
    if not (old_ids <= new_ids or agent.from_progress):
        archive_id = f"{agent.id}-before-{tail.get_offset(agent.position)}"
        parsed.agents[archive_id] = replace(agent, id=archive_id, file="", finished=True)
    agent.requests, agent.items = parsed_agent.requests, parsed_agent.items
    agent.compactions = parsed_agent.compactions
    agent.file, agent.position, agent.from_progress = file, position, False
    agent.workflow = os.path.basename(os.path.dirname(file))
    return True


def mark_copies(parsed: ParsedSession) -> None:
    """Flag the subagent requests that repeat an earlier one. A fork's file starts with its launching response."""
    seen_keys = {request.key for request in parsed.requests}
    active = [agent for agent in parsed.agents.values() if agent.requests]
    for agent in sorted(active, key=lambda agent: (agent.from_progress, agent.requests[0].at or 0)):
        for request in agent.requests:
            request.is_copy = request.key in seen_keys or (agent.from_progress and request.is_copy)
            seen_keys.add(request.key)
