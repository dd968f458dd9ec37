"""List the machine's sessions without parsing them in full, find their fork candidates, and choose one to follow."""

import os
import re
from collections.abc import Callable
from enum import IntEnum
from io import BufferedReader
lazy import mmap

from msgspec import Struct

from ctxlens_tui.feeds.discovery.origin import (
    MAX_EXAMINED_FEEDS,
    PayloadOrigin,
    TerminalPane,
    read_last_record,
    read_origin,
)
from ctxlens_tui.feeds.readers.source import SessionSource, is_process_running
from ctxlens_tui.feeds.storage.feed_format import NewerFormatError
from ctxlens_tui.feeds.storage.files import (
    FileEntry,
    FileSignature,
    get_file_size,
    list_directory,
    list_jsonl_files,
    open_regular_file,
    read_signature,
)
from ctxlens_tui.feeds.storage.paths import (
    ARCHIVE_SEPARATOR,
    HASHED_STEM_PREFIX,
    AppPaths,
    get_archived_session_id,
    sanitize_file_stem,
)
from ctxlens_tui.feeds.storage.profiles import (
    choose_transcript,
    encode_project_directory,
    get_subagent_directory,
    list_profiles,
    scan_subagent_files,
)
from ctxlens_tui.feeds.storage.tail import MAX_LINE_BYTES
from ctxlens_tui.feeds.transcript import schema
lazy from ctxlens_tui.feeds.readers.digest import read_header
lazy from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles

HEAD_BYTES = 2**16
CLOCK_TOLERANCE_SECONDS = 60
RECENT_FEED_SECONDS = 86_400
_TIMESTAMP_PATTERN = re.compile(rb'"timestamp": ?"([^"]{10,40})"')


class SessionFiles(Struct):
    """The signatures of one session's files. `name` is the stem of its feed and digest."""

    name: str
    feed: FileSignature | None = None
    transcript: FileSignature | None = None
    digest: FileSignature | None = None
    transcript_path: str | None = None
    subagents: FileSignature | None = None  # the total size and latest modification time of the subagents' files
    archive_path: str | None = None  # set only for an archived digest

    @property
    def modified_at(self) -> float:
        modification_times = [signature.modified_at for signature in (self.feed, self.transcript) if signature]
        return max(modification_times, default=self.digest.modified_at if self.digest else 0)

    @property
    def size(self) -> int:
        signatures = (self.feed, self.transcript or self.digest, self.subagents)
        return sum(signature.size for signature in signatures if signature)

    @property
    def version(self) -> str:
        """A cache key that changes whenever an input of the session's summary changes."""
        return f"{self.feed} {self.transcript or self.digest} {self.subagents}"

    def create_source(self, app_paths: AppPaths) -> SessionSource:
        if self.archive_path:
            return SessionSource(self.name, archive_path=self.archive_path)
        has_substitute_name = self.name.startswith(HASHED_STEM_PREFIX)
        record = read_last_record(app_paths.get_feed_path(self.name)) if has_substitute_name else None
        transcript_stem = os.path.basename(self.transcript_path or "").removesuffix(".jsonl")
        session_id = record.session_id if record else transcript_stem or self.name
        return SessionSource.create_local(app_paths, session_id, self.transcript_path)


def list_sessions(app_paths: AppPaths) -> list[SessionFiles]:
    """Return the sessions of every profile, newest first, with archived digests last."""
    feeds = list_jsonl_files(app_paths.feeds_directory)
    sessions = {file.name: SessionFiles(file.name, feed=file.signature) for file in feeds}
    for file in list_jsonl_files(app_paths.digests_directory):
        if get_archived_session_id(file.name):
            name = _get_archive_name(file)
            sessions.setdefault(name, SessionFiles(name, digest=file.signature, archive_path=file.path))
        else:
            sessions.setdefault(file.name, SessionFiles(file.name)).digest = file.signature
    for project_directory in _list_project_directories(app_paths):
        _add_transcripts(sessions, project_directory)
    return sorted(sessions.values(), key=_get_sort_key)


def find_session_files(app_paths: AppPaths, session_id: str) -> SessionFiles | None:
    """Return what `list_sessions` has for `session_id`, without listing the other sessions."""
    name = sanitize_file_stem(session_id)
    feed, digest = read_signature(app_paths.get_feed_path(name)), read_signature(app_paths.get_digest_path(name))
    paths = (os.path.join(directory, f"{name}.jsonl") for directory in _list_project_directories(app_paths))
    path = choose_transcript(filter(get_file_size, paths))
    if not (path and (feed or digest or _has_conversation(path))):
        return SessionFiles(name, feed=feed, digest=digest) if feed or digest else None
    subagents = _read_subagents_signature(path) if os.path.exists(path.removesuffix(".jsonl")) else None
    return SessionFiles(name, feed, read_signature(path), digest, path, subagents)


def _list_project_directories(app_paths: AppPaths) -> list[str]:
    return [
        directory
        for profile in (app_paths.claude_directory, *list_profiles(app_paths)[1:])
        for directory in sorted(entry.path for entry in list_directory(os.path.join(profile, "projects")))
    ]


def _get_sort_key(session: SessionFiles) -> tuple[bool, bool, float]:
    """Sort digest-only sessions after the others, because a digest's modification time is when it was last read."""
    return bool(session.archive_path), not (session.feed or session.transcript), -session.modified_at


def _get_archive_name(file: FileEntry) -> str:
    """Return an archived digest's session id and checksum, or its file name if the header is unreadable.

    Release 0.1 archived the same digest repeatedly under ever longer names. The checksum identifies those copies.
    """
    try:
        checksum = read_header(file.path).checksum
    except OSError, ValueError, NewerFormatError:
        return file.name
    return f"{get_archived_session_id(file.name)}{ARCHIVE_SEPARATOR}{checksum:08x}"


def _add_transcripts(sessions: dict[str, SessionFiles], project_directory: str) -> None:
    entry_names = {entry.name for entry in list_directory(project_directory)}
    for file in list_jsonl_files(project_directory):
        key = sanitize_file_stem(file.name)
        if not _is_session(file, is_known=key in sessions):
            continue
        session = sessions.setdefault(key, SessionFiles(key))
        if session.transcript_path is None or choose_transcript([session.transcript_path, file.path]) == file.path:
            session.transcript, session.transcript_path = file.signature, file.path
            session.subagents = _read_subagents_signature(file.path) if file.name in entry_names else None


def _read_subagents_signature(transcript_path: str) -> FileSignature:
    signatures = scan_subagent_files(get_subagent_directory(transcript_path)).values()
    return FileSignature(
        sum(signature.size for signature in signatures),
        max((signature.modified_at for signature in signatures), default=0),
    )


def _is_session(file: FileEntry, *, is_known: bool) -> bool:
    return file.signature.size > 0 and not file.name.startswith("agent-") and (is_known or _has_conversation(file.path))


def _has_conversation(path: str) -> bool:
    """Return whether the transcript at `path` has a message. Claude Code also leaves files with only a title.

    An unreadable file or an invalid line returns True, so that the session is listed with its error.
    """
    try:
        with BufferedReader(open_regular_file(path)) as file:
            while line := file.readline(MAX_LINE_BYTES):
                row = schema.decode_row(line)
                if row and (row.uuid or row.message):
                    return True
                if not row and not schema.is_blank(line):
                    return True
    except OSError:
        return True
    return False


def can_share_history(files: OpenSessionFiles, other: SessionFiles) -> bool:
    """Return whether `other` may share requests or a cost total with the open session `files`."""
    is_archive_origin = other.name == get_archived_session_id(files.source.session_id)
    return (
        is_archive_origin
        or (bool(files.parsed.requests) and _has_shared_rows(files, other))
        or _can_share_total(files, other)
    )


def _has_shared_rows(files: OpenSessionFiles, other: SessionFiles) -> bool:
    """Return whether `other` contains the first request of `files`, or a cost total with the same start time."""
    first = files.parsed.requests[0]
    started_at = first.at or 0
    total_starts = [total.since for total in files.parsed.totals[:1] if total.since]
    if other.modified_at < min([started_at, *total_starts]) - CLOCK_TOLERANCE_SECONDS:
        return False
    markers = [first.message_id.encode(), *(b"%d" % at for at in total_starts)]
    path = other.transcript_path or other.archive_path or files.app_paths.get_digest_path(other.name)
    return _contains_marker(path, markers, started_at)


def _contains_marker(path: str, markers: list[bytes], max_started_at: float) -> bool:
    """Return whether the file at `path` starts by `max_started_at` and contains any of `markers`."""
    try:
        with open_regular_file(path) as file:
            if _find_earliest_timestamp(file.read(HEAD_BYTES)) > max_started_at + CLOCK_TOLERANCE_SECONDS:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return any(content.find(marker) >= 0 for marker in markers)
    except OSError, ValueError:
        return False


def _find_earliest_timestamp(head: bytes) -> float:
    matches = _TIMESTAMP_PATTERN.findall(head)
    return min((schema.parse_timestamp(match.decode(errors="replace")) or 0 for match in matches), default=0)


def _can_share_total(files: OpenSessionFiles, other: SessionFiles) -> bool:
    """Return whether the first cost total of `files` may continue that of `other`, if `other` is recent."""
    first = next(iter(files.log.cost_log.readings), None)
    if not (first and first.usd and first.at and other.feed) or other.modified_at < first.at - RECENT_FEED_SECONDS:
        return False
    origin = read_origin(files.app_paths.get_feed_path(other.name))
    return origin is not None and origin.at <= first.at and origin.project == files.log.project


class MatchRank(IntEnum):
    """How closely a session matches a PaneLocation. A higher rank is preferred."""

    NO_SESSION = -1
    UNRELATED = 0
    SAME_PROJECT = 1
    SAME_WINDOW = 2
    CALLER_PANE = 3


class PaneLocation(Struct, frozen=True):
    """The directory and terminal pane that ctxlens was started in."""

    directory: str
    pane: TerminalPane | None = None  # ctxlens's own pane, or that of the Claude Code process that opened it
    list_window_panes: Callable[[], frozenset[str]] = frozenset  # pane ids in its window, if available
    is_caller_pane: bool = False  # `pane` belongs to the calling Claude Code process

    @property
    def max_rank(self) -> MatchRank:
        if self.is_caller_pane:
            return MatchRank.CALLER_PANE
        return MatchRank.SAME_WINDOW if self.pane else MatchRank.SAME_PROJECT


class SessionFollower:
    """Selects the best session for a PaneLocation, and decides when a new payload replaces it."""

    def __init__(self, app_paths: AppPaths, location: PaneLocation) -> None:
        self._app_paths = app_paths
        self._location = location
        self._directories = _list_ancestors(location.directory)
        self._origin: PayloadOrigin | None = None
        self._rank = MatchRank.NO_SESSION
        self._window_pane_ids: frozenset[str] | None = None
        self._rank_cache: dict[str, MatchRank] = {}

    def pick_session(self) -> SessionSource | None:
        """Return the newest session with the highest MatchRank, or None if there is no session."""
        best: SessionFiles | None = None
        self._rank, self._origin = MatchRank.NO_SESSION, None
        for index, session in enumerate(list_sessions(self._app_paths)):
            origin = None
            if session.feed and index < MAX_EXAMINED_FEEDS:
                origin = read_origin(self._app_paths.get_feed_path(session.name))
            origin_rank = self._get_origin_rank(origin) if origin else MatchRank.UNRELATED
            rank = max(origin_rank, self._get_transcript_rank(session))
            if rank > self._rank:
                best, self._rank, self._origin = session, rank, origin
            if self._rank == self._location.max_rank:
                break
        return best.create_source(self._app_paths) if best else None

    def handle_payload(
        self, origin: PayloadOrigin, current: SessionSource | None, *, current_ended: bool
    ) -> SessionSource | None:
        """Return the session to switch to after a payload from `origin`, or None to keep `current`."""
        rank = self._get_origin_rank(origin)
        if current and origin.session_id == current.session_id:
            self._origin, self._rank = origin, max(self._rank, rank)
            return None
        if current and not self._should_switch(origin, rank, current_ended=current_ended):
            return None
        self._origin, self._rank = origin, rank
        return SessionSource.create_local(self._app_paths, origin.session_id)

    def _should_switch(self, origin: PayloadOrigin, rank: MatchRank, *, current_ended: bool) -> bool:
        if self._origin and origin.process_id and origin.process_id == self._origin.process_id:
            return origin.at >= self._origin.at  # an older payload is a late write from before `/clear`
        is_replaceable = current_ended or self._origin is None
        return rank > self._rank or (is_replaceable and rank == self._rank)

    def _get_transcript_rank(self, session: SessionFiles) -> MatchRank:
        project = os.path.basename(os.path.dirname(session.transcript_path or ""))
        is_same_project = project in map(encode_project_directory, self._directories)
        return MatchRank.SAME_PROJECT if is_same_project else MatchRank.UNRELATED

    def _get_origin_rank(self, origin: PayloadOrigin) -> MatchRank:
        key = f"{origin.process_id} {origin.session_id}"
        if key not in self._rank_cache:
            project_rank = MatchRank.SAME_PROJECT if origin.project in self._directories else MatchRank.UNRELATED
            self._rank_cache[key] = max(project_rank, self._get_pane_rank(origin))
        return self._rank_cache[key]

    def _get_pane_rank(self, origin: PayloadOrigin) -> MatchRank:
        location, pane = self._location, origin.pane
        if not (location.pane and pane and pane.pane_id and location.pane.has_same_server(pane)):
            return MatchRank.UNRELATED
        if location.is_caller_pane and pane.pane_id == location.pane.pane_id:
            return MatchRank.CALLER_PANE
        if self._window_pane_ids is None or (
            pane.pane_id not in self._window_pane_ids and is_process_running(origin.process_id, origin.at)
        ):
            self._window_pane_ids = location.list_window_panes()  # the pane may have opened since the last listing
        return MatchRank.SAME_WINDOW if pane.pane_id in self._window_pane_ids else MatchRank.UNRELATED


def _list_ancestors(directory: str) -> list[str]:
    """Return `directory` and its ancestors below the home directory, which would match every project."""
    directories, home_directory = [directory], os.path.expanduser("~")
    while directory != home_directory and (parent := os.path.dirname(directory)) not in (directory, home_directory):
        directories.append(parent)
        directory = parent
    return directories
