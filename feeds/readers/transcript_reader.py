"""Reads a transcript incrementally into a `ParsedSession`, resuming from its digest if there is one."""

import os
from contextlib import suppress

import msgspec

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.readers import digest
from ctxlens_tui.feeds.storage import cache, tail
from ctxlens_tui.feeds.storage.feed_format import NewerFormatError
from ctxlens_tui.feeds.storage.files import FileSignature, read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.storage.profiles import get_subagent_directory
from ctxlens_tui.feeds.storage.typed_cache import TypedCache
from ctxlens_tui.feeds.transcript.context_table import COUNT_SOURCE_EXACT, ContextTable, extract_exact_counts
from ctxlens_tui.feeds.transcript.parser import TranscriptParser
from ctxlens_tui.feeds.transcript.parser_state import ParserState
from ctxlens_tui.feeds.transcript.records import ParsedSession
from ctxlens_tui.feeds.transcript.subagents import SubagentReader, mark_copies


class PreviousVersion(msgspec.Struct):
    """The parsed session and digest header from before the transcript was replaced."""

    parsed: ParsedSession
    header: digest.DigestHeader | None


class TranscriptFile:
    """One transcript file, the session parsed from it so far, and its digest."""

    def __init__(self, app_paths: AppPaths, digest_path: str | None, *, read_only: bool = False) -> None:
        """Load the digest at `digest_path`. If that is None, no digest is loaded or saved.

        If `read_only` is true, only the digest is read, never a transcript.
        """
        self._read_only, self.is_subagent_transcript = read_only, False
        self.path = self.problem = self.digest_problem = ""
        self.parsed, self.position = ParsedSession(), tail.START_POSITION
        self.subagents = SubagentReader()
        self._app_paths, self._digest_path = app_paths, digest_path
        self._parser: TranscriptParser | None = None
        self._header: digest.DigestHeader | None = None
        self._previous_version: PreviousVersion | None = None
        self._signature: FileSignature | None = None
        self._is_dirty = False
        if digest_path and os.path.exists(digest_path):
            self._load_digest(digest_path)

    @property
    def exists(self) -> bool:
        return read_signature(self.path) is not None

    @property
    def read_bytes(self) -> int:
        return tail.get_offset(self.position)

    @property
    def unread_bytes(self) -> int:
        signature = read_signature(self.path)
        if not signature or signature == self._signature or self.problem:
            return 0
        return max(0, signature.size - self.read_bytes)

    @property
    def is_outdated(self) -> bool:
        """Whether the session came from an older reader revision and has not been parsed again."""
        return self._header is not None and self._header.reader_revision != cache.REVISION

    def set_path(self, path: str) -> None:
        if path != self.path and not self._read_only:
            self.path, self._signature, self.problem = path, None, ""

    def skip_to_end(self, tail_bytes: int) -> None:
        """Restart parsing about `tail_bytes` before the end of the file."""
        self._restart_parsing()
        self.position = tail.find_position_near_end_or_start(self.path, tail_bytes)

    def read_chunk(self) -> bool:
        """Read the next chunk, and return whether the session or the error message changed."""
        signature = read_signature(self.path)
        if signature is None or signature == self._signature:
            return False
        try:
            lines, position = tail.read_lines(self.path, self.position)
        except tail.FileReplacedError:
            self._restart_parsing()
            return True
        except OSError as error:
            previous_problem, self.problem = self.problem, f"cannot read the transcript: {text.describe_error(error)}"
            return self.problem != previous_problem  # possibly transient, so the next poll retries
        return self._parse_lines(lines, position, signature)

    def _parse_lines(self, lines: list[bytes], position: tail.ReadPosition, signature: FileSignature) -> bool:
        if (lines or self.is_outdated) and not self._restore_parser():
            self._restart_parsing()
            return True
        if lines and self._parser:
            self._parser.parse_lines(lines, self.read_bytes)
            self.position, self._is_dirty, self.problem = position, True, ""
            return True
        self._signature, self.problem = signature, ""
        return self._merge_previous_version()

    def list_workflow_directories(self) -> list[str]:
        """Return the directories of the two newest workflow runs.

        Each must be watched separately, because a watch is not recursive and no tick reports workflow agents.
        """
        run_directories = dict.fromkeys(
            os.path.dirname(agent.file) for agent in self.parsed.agents.values() if agent.workflow
        )
        return [os.path.join(get_subagent_directory(self.path), directory) for directory in list(run_directories)[-2:]]

    def read_subagents(self) -> bool:
        """Read the subagents' transcripts, and return whether anything changed."""
        changed = bool(self.path) and self.subagents.refresh(self.path, self.parsed)
        self._is_dirty = self._is_dirty or changed
        return changed

    def apply_exact_count(self, table: ContextTable) -> bool:
        if not self._restore_parser():
            self._restart_parsing()
            while self.read_chunk():
                pass
        self._is_dirty = True
        return self._parser is not None and self._parser.collector.apply_table(table, COUNT_SOURCE_EXACT)

    def mark_unsaved(self) -> None:
        self._is_dirty = True

    def save(self) -> None:
        """Write the digest and the parser state if they have changed. A failure is reported in `digest_problem`."""
        if self._is_dirty and self._digest_path and self._header and self.is_outdated and not self.unread_bytes:
            with suppress(OSError):  # the digest is valid without the environment
                digest.add_environment(self._digest_path, self._header, self.parsed)
        if not (self._digest_path and self._should_save()):
            return
        try:
            self._app_paths.create_directory(os.path.dirname(self._digest_path))
            header = digest.write_digest(self._digest_path, self.parsed, self.path, self.position)
            if self._parser:
                self._get_parser_state_cache(header).save(self._parser.state)
        except OSError as error:
            self.digest_problem = f"cannot save the digest: {text.describe_error(error)}"
        except NewerFormatError as error:
            self.digest_problem = f"the digest was {error}"
        else:
            self._is_dirty, self.digest_problem = False, ""

    def _should_save(self) -> bool:
        """Return whether there are changes and parsing is complete. Another pane may have saved a longer digest."""
        if not (self._is_dirty and self.parsed.requests) or self.problem or self.is_outdated:
            return False
        return not self.unread_bytes if self.exists else not self._has_longer_digest()

    def _get_parser_state_cache(self, header: digest.DigestHeader) -> TypedCache[ParserState]:
        """Return the cache of the parser state, which is valid only for the digest with this `header`."""
        name = os.path.basename(self._digest_path or "").removesuffix(".jsonl")
        return TypedCache(
            cache.CacheFile(self._app_paths, name, "reader", (header.position, header.checksum)), ParserState
        )

    def _has_longer_digest(self) -> bool:
        try:
            return digest.read_header(self._digest_path or "").request_count > len(self.parsed.requests)
        except OSError, ValueError, NewerFormatError:
            return False

    def _load_digest(self, path: str) -> None:
        try:
            self._header, self.parsed = digest.read_digest(path)
        except NewerFormatError as error:
            self.digest_problem = f"the digest was {error}"
        except OSError as error:
            self.digest_problem = f"cannot read the digest: {text.describe_error(error)}"
        except ValueError:
            self.digest_problem = "the digest is damaged"
        else:
            self.path, self.position = "" if self._read_only else self._header.transcript, self._header.position

    def _restore_parser(self) -> bool:
        """Return whether a parser is available, loading its cached state if necessary.

        The state is large, so this is called only when there is more to parse.
        """
        if self._parser:
            return True
        if self._header is None or self.is_outdated:
            return False
        if parser_state := self._get_parser_state_cache(self._header).load():
            self._parser = TranscriptParser(self.parsed, parser_state, is_subagent=self.is_subagent_transcript)
        return self._parser is not None

    def _restart_parsing(self) -> None:
        if self.parsed.requests:
            self._previous_version = PreviousVersion(self.parsed, self._header)
        previous, self.position, self._header, self._signature = self.parsed, tail.START_POSITION, None, None
        # Retain the parsed subagents, because their transcripts may have been deleted.
        self.parsed = ParsedSession(
            agents={name: agent for name, agent in previous.agents.items() if agent.position != tail.START_POSITION}
        )
        self.parsed.checkouts, self.parsed.settings = previous.checkouts, previous.settings
        self._parser = TranscriptParser(self.parsed, ParserState(), is_subagent=self.is_subagent_transcript)
        self._parser.collector.exact_counts = extract_exact_counts(previous)

    def _merge_previous_version(self) -> bool:
        """Carry over the previous version's notices, and return whether the session changed.

        A replacement transcript without requests is treated as deleted, so the previous version is restored.
        """
        previous, self._previous_version = self._previous_version, None
        if previous is None:
            return False
        if not self.parsed.requests:
            self.parsed, self._header, self._parser, self._is_dirty = previous.parsed, previous.header, None, False
            return True
        missing_notices = [notice for notice in previous.parsed.notices if notice not in self.parsed.notices]
        self.parsed.notices = sorted(self.parsed.notices + missing_notices, key=lambda notice: notice.request)
        mark_copies(self.parsed)
        return bool(missing_notices)
