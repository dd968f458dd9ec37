"""Finds the session that a user names by its id, its name or a file's path."""

import os
import time
from enum import Enum, auto

from msgspec.structs import replace

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.discovery.catalog import SessionFiles, list_sessions
from ctxlens_tui.feeds.discovery.origin import read_last_record
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.storage import feed_format, tail
from ctxlens_tui.feeds.storage.paths import AppPaths, get_archived_session_id, sanitize_file_stem
from ctxlens_tui.feeds.storage.profiles import is_profile_transcript, list_profiles
from ctxlens_tui.feeds.transcript import schema
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex, use_index

MAX_LISTED_CANDIDATES = 8
MIN_SUBSTRING_LENGTH = 4  # of a session's name
MAX_DETECTION_BYTES = 8 * 2**20


class FileKind(Enum):
    FEED = auto()
    TRANSCRIPT = auto()
    SUBAGENT = auto()


class SessionLookupError(CtxlensError):
    """No session matches, several do, or the file is not a session's."""


def resolve_session(app_paths: AppPaths, reference: str, *, is_user_input: bool = True) -> SessionSource:
    """Return the one session that `reference` names, or raise SessionLookupError.

    It is an id or the start of one. If it is user input, it can also be a name, a substring of one, or a path.
    """
    path = os.path.abspath(os.path.expanduser(reference))
    is_file = os.path.exists(path) and not os.path.isdir(path)  # the directory beside a transcript has its id
    if is_user_input and (is_file or reference.endswith(".jsonl")):
        return _resolve_path(app_paths, path)
    sessions = list_sessions(app_paths)
    matches = _match_id(sessions, reference)
    names = {} if matches or not is_user_input else use_index(app_paths, _read_names)
    matches = matches or _match_name(sessions, names, reference)
    if len(matches) == 1:
        return matches[0].create_source(app_paths)
    if is_user_input and not matches and os.sep in reference:
        return _resolve_path(app_paths, path)
    raise SessionLookupError(_describe_mismatch(reference, matches, sessions, names))


def _read_names(index: SessionIndex) -> dict[str, str]:
    index.update_all()
    return {summary.key: summary.name for summary in index.list_summaries(time.time())}


def _match_name(sessions: list[SessionFiles], names: dict[str, str], reference: str) -> list[SessionFiles]:
    query = " ".join(reference.casefold().split())
    candidates = [(files, names.get(files.name, "").casefold()) for files in sessions if not files.archive_path]
    exact = [files for files, name in candidates if name == query]
    return exact or [files for files, name in candidates if len(query) >= MIN_SUBSTRING_LENGTH and query in name]


def _match_id(sessions: list[SessionFiles], reference: str) -> list[SessionFiles]:
    if exact := [files for files in sessions if files.name == sanitize_file_stem(reference)]:
        return exact
    matches = {files.name: files for files in sessions if files.name.lower().startswith(reference.lower())}
    # A session takes precedence over its own archived digests.
    return [files for name, files in matches.items() if get_archived_session_id(name) not in matches]


def _describe_mismatch(
    reference: str, matches: list[SessionFiles], sessions: list[SessionFiles], names: dict[str, str]
) -> str:
    quoted = f"'{text.sanitize_line(reference)}'"
    if matches:
        heading = f"{len(matches)} sessions {'have a name that contains' if names else 'start with'} {quoted}:"
    elif sessions:
        heading = f"no session starts with {quoted}. The newest are:"
    else:
        heading = f"no session starts with {quoted}, and none has been recorded yet."
    rows = (
        f"{files.name}  {text.format_time(files.modified_at, 0)}  {names.get(files.name, '')[:50]}"
        for files in (matches or sessions)[:MAX_LISTED_CANDIDATES]
    )
    return heading + "".join(f"\n  {text.sanitize_line(row).rstrip()}" for row in rows)


def _resolve_path(app_paths: AppPaths, path: str) -> SessionSource:
    label = text.sanitize_line(path)
    try:
        kind = _detect_file_kind(path)
    except OSError as error:
        raise SessionLookupError(f"cannot open {label}: {text.describe_error(error)}") from None
    except feed_format.NewerFormatError as error:
        raise SessionLookupError(f"{label} was {error}") from None
    match kind:
        case FileKind.FEED:
            return _resolve_feed(app_paths, path)
        case FileKind.TRANSCRIPT:
            return _resolve_transcript(app_paths, path)
        case FileKind.SUBAGENT:
            return _resolve_subagent(app_paths, path)
    raise SessionLookupError(
        f"{label} is neither a feed nor a transcript: expected UTF-8 text with one JSON object per line"
    )


def _resolve_subagent(app_paths: AppPaths, path: str) -> SessionSource:
    """Open it through its parent's transcript if that exists, as its window and its copied rows depend on that."""
    stem = os.path.splitext(os.path.basename(path))[0]
    parent_stem, separator, _ = path.rpartition(f"{os.sep}subagents{os.sep}")
    if separator and stem.startswith("agent-") and os.path.isfile(parent_path := parent_stem + ".jsonl"):
        return replace(_resolve_transcript(app_paths, parent_path), agent=stem.removeprefix("agent-"))
    return SessionSource(stem, None, path, is_external=True, is_subagent_transcript=True)


def _resolve_transcript(app_paths: AppPaths, path: str) -> SessionSource:
    stem = os.path.splitext(os.path.basename(path))[0]
    if is_profile_transcript(path, list_profiles(app_paths)):
        return SessionSource.create_local(app_paths, stem, path)
    return SessionSource(stem, None, path, is_external=True)


def _resolve_feed(app_paths: AppPaths, path: str) -> SessionSource:
    record = read_last_record(path)
    session_id = record.session_id if record else ""
    if os.path.realpath(path) == os.path.realpath(app_paths.get_feed_path(session_id)):
        return SessionSource.create_local(app_paths, session_id)
    return SessionSource(session_id, path, is_external=True)


def _detect_file_kind(path: str) -> FileKind | None:
    position, fallback = tail.START_POSITION, None
    while tail.get_offset(position) < MAX_DETECTION_BYTES:
        lines, position = tail.read_lines(path, position)
        if not lines:
            break
        for kind in filter(None, map(_classify_line, lines)):
            if kind is not FileKind.SUBAGENT:  # an old main transcript can begin with a subagent's rows
                return kind
            fallback = kind
    return fallback


def _classify_line(line: bytes) -> FileKind | None:
    if feed_format.decode_record(line):
        return FileKind.FEED
    row = schema.decode_row(line)
    if row is None or not (row.uuid or (row.message and row.type != "api-request-blob")):
        return None
    return FileKind.SUBAGENT if row.is_sidechain else FileKind.TRANSCRIPT
