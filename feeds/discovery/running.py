"""Find the sessions whose client is running, and rank them by how soon they need the user.

It reads state files and feeds, but no transcript and no index, so that a status bar can call it every few seconds.
"""

import os
import time
from collections.abc import Iterable
from enum import IntEnum
from heapq import nlargest

from msgspec import Struct

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.discovery.origin import (
    PayloadOrigin,
    TerminalHost,
    TerminalPane,
    get_origin,
    read_last_record,
)
from ctxlens_tui.feeds.payload.state import load_payload_state
from ctxlens_tui.feeds.payload.window import WindowUsage, resolve_window
from ctxlens_tui.feeds.readers.clients import ClientDirectory, ClientRecord, has_state_files
from ctxlens_tui.feeds.readers.source import (
    ClientState,
    SessionStatus,
    get_login_profile,
    get_session_status,
    is_process_running,
)
from ctxlens_tui.feeds.storage.config import AlertSettings
from ctxlens_tui.feeds.storage.feed_format import NewerFormatError
from ctxlens_tui.feeds.storage.files import FileSignature, get_file_size, list_directory, read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths, sanitize_file_stem
from ctxlens_tui.feeds.storage.profiles import encode_project_directory, list_profiles
lazy from ctxlens_tui.feeds.transcript.masking import mask_secrets

MAX_CANDIDATE_FEEDS = 24  # the newest, in which a client without a state file is looked for
FULL_SCAN_INTERVAL_SECONDS = 20  # finds new profiles, and old feeds that a client without a state file has resumed


class WindowFigures(Struct, frozen=True, kw_only=True):
    """A running session's window and cache, as its status line has them."""

    used: int
    percent: int | None
    limit: int | None
    compacts: bool  # at `limit`; otherwise the window is full there
    is_estimated: bool
    turns_left: int | None
    cache_expires_at: float | None  # 0 if the cache is known to be cold

    def get_cache_seconds_left(self, now: float) -> float | None:
        return None if self.cache_expires_at is None else max(0, self.cache_expires_at - now)


class RunningSession(Struct, frozen=True, kw_only=True):
    session_id: str
    project: str
    name: str = ""
    process_id: str = ""
    pane: TerminalPane | None = None
    state: ClientState | None = None  # None if the client does not record it
    waiting_for: str = ""
    since: float | None = None  # the start of `state` or, without one, the last activity
    figures: WindowFigures | None = None
    transcript_size: int = 0  # only without a feed, so that the record changes when the session grows


class Attention(IntEnum):
    """Why a session needs the user, most urgent first."""

    WAITING = 0
    COMPACTION = 1
    CACHE_EXPIRY = 2
    NONE = 3


def get_attention(session: RunningSession, settings: AlertSettings, now: float) -> Attention:
    figures = session.figures
    if session.state is ClientState.WAITING:
        return Attention.WAITING
    if figures is None:
        return Attention.NONE
    has_few_turns = figures.turns_left is not None and figures.turns_left <= settings.compaction_turns
    if has_few_turns or (figures.limit and 100 * figures.used >= settings.compaction_percent * figures.limit):
        return Attention.COMPACTION
    expires_soon = 0 < (figures.get_cache_seconds_left(now) or 0) <= settings.cold_seconds
    # A busy session sends its next request by itself.
    return Attention.CACHE_EXPIRY if expires_soon and session.state is not ClientState.BUSY else Attention.NONE


def sort_by_urgency(sessions: Iterable[RunningSession], settings: AlertSettings, now: float) -> list[RunningSession]:
    """Sort by Attention: the longest wait, the fewest turns or the earliest expiry first. Then busy before idle."""

    def get_sort_key(session: RunningSession) -> tuple[Attention, float, float, str]:
        attention, figures, since = get_attention(session, settings, now), session.figures, session.since or 0
        rank: float = 0 if session.state is ClientState.BUSY else 1
        if attention is Attention.WAITING:
            rank = since
        elif figures and attention is Attention.COMPACTION:
            rank = settings.compaction_turns if figures.turns_left is None else figures.turns_left
        elif figures and attention is Attention.CACHE_EXPIRY:
            rank = figures.cache_expires_at or 0
        return attention, rank, -since, session.session_id

    return sorted(sessions, key=get_sort_key)


def select_needing_attention(
    sessions: Iterable[RunningSession], settings: AlertSettings, now: float
) -> list[RunningSession]:
    """Return the sessions that are worth an interruption, most urgent first.

    A small cache is cheap to write again, and a session that was left until it went cold is not about to compact.
    """

    def needs_attention(session: RunningSession) -> bool:
        attention, figures = get_attention(session, settings, now), session.figures
        if figures and attention is Attention.COMPACTION:
            return session.state is ClientState.BUSY or figures.get_cache_seconds_left(now) != 0
        if figures and attention is Attention.CACHE_EXPIRY:
            return figures.used >= settings.cold_tokens
        return attention is Attention.WAITING

    return sort_by_urgency(filter(needs_attention, sessions), settings, now)


class FeedHead:
    """The end of one feed. Its figures are computed only when they are needed."""

    def __init__(self, path: str, signature: FileSignature) -> None:
        record = read_last_record(path)
        self.signature = signature
        self.origin = get_origin(record) if record else None
        self.name = values.parse_string(record.payload.get("session_name")) if record else ""
        self._figures: WindowFigures | None = None
        self._is_loaded = False

    def load_figures(self, app_paths: AppPaths) -> WindowFigures | None:
        if self.origin and not self._is_loaded:
            try:
                state = load_payload_state(app_paths, self.origin.session_id)
            except OSError, NewerFormatError:
                state = None
            self._is_loaded = state is not None  # a long feed takes several calls
            if state and state.used is not None:
                window = resolve_window(state.window_config, state.bounds)
                usage = WindowUsage(state.used, window, state.percent, state.trend)
                self._figures = WindowFigures(
                    used=state.used,
                    percent=usage.percent,
                    limit=window.limit if window and not usage.overflows else None,
                    compacts=window is None or window.compacts,
                    is_estimated=window is not None and window.estimated,
                    turns_left=usage.turns_left,
                    cache_expires_at=0 if state.warm is False or state.has_switched_model else state.expires_at,
                )
        return self._figures


class RunningSessionScanner:
    """Lists the running sessions. Between full scans, a call reads only the files of those that run."""

    def __init__(self, app_paths: AppPaths) -> None:
        self._app_paths = app_paths
        self._directories: dict[str, ClientDirectory] = {}  # by profile
        self._heads: dict[str, FeedHead] = {}  # by path
        self._candidate_paths: list[str] = []  # of the feeds that may belong to a running client
        self._feeds_signature: FileSignature | None = None
        self._next_scan_at = 0.0

    def list_sessions(self, now: float) -> list[RunningSession]:
        """Return one session for each running client: from its state file or, without one, from its feed."""
        self._scan_if_due()
        records = [record for directory in self._directories.values() for record in directory.read_records()]
        clients = [record for record in records if record.is_running()]
        # An old client does not update its file's session id at `/clear`, so there the feed decides.
        decided_ids = {record.process_id for record in records if record.state or record not in clients}
        origins = self._list_running_origins(decided_ids, now)
        sessions = [self._build_from_feed(origin) for origin in origins]
        feed_process_ids = {origin.process_id for origin in origins}
        sessions += [self._build_from_client(client) for client in clients if client.process_id not in feed_process_ids]
        # Two clients can have one session open. The one that needs the user more represents it.
        states = [*ClientState, None]
        sessions.sort(key=lambda session: (-states.index(session.state), session.since or 0))
        return list({session.session_id: session for session in sessions}.values())

    def _scan_if_due(self) -> None:
        previous_signature, self._feeds_signature = (
            self._feeds_signature,
            read_signature(self._app_paths.feeds_directory),
        )
        if time.monotonic() < self._next_scan_at and previous_signature == self._feeds_signature:
            return
        self._next_scan_at = time.monotonic() + FULL_SCAN_INTERVAL_SECONDS
        self._directories = {
            profile: self._directories.get(profile) or ClientDirectory(profile)
            for profile in list_profiles(self._app_paths)
        }
        feeds = (entry for entry in list_directory(self._app_paths.feeds_directory) if entry.name.endswith(".jsonl"))
        self._candidate_paths = [entry.path for entry in nlargest(MAX_CANDIDATE_FEEDS, feeds, key=_get_modified_at)]
        self._heads = {path: self._heads[path] for path in self._candidate_paths if path in self._heads}

    def _read_head(self, path: str) -> FeedHead | None:
        if (signature := read_signature(path)) is None:
            return None
        if path not in self._heads or self._heads[path].signature != signature:
            self._heads[path] = FeedHead(path, signature)
        return self._heads[path]

    def _list_running_origins(self, decided_ids: set[str], now: float) -> list[PayloadOrigin]:
        """Return the last origin of each running process that is not in `decided_ids`, and forget the other feeds."""
        heads = {path: self._read_head(path) for path in self._candidate_paths}
        origins = {path: head.origin for path, head in heads.items() if head and head.origin}
        paths_by_process = {
            origin.process_id or path: path for path, origin in sorted(origins.items(), key=lambda item: item[1].at)
        }
        running_paths = [
            path
            for process_id, path in paths_by_process.items()
            if process_id not in decided_ids and self._is_running(origins[path], now)
        ]
        # A feed that was just created has no record yet.
        self._candidate_paths = running_paths + [path for path in heads if path not in origins]
        return [origins[path] for path in running_paths]

    def _is_running(self, origin: PayloadOrigin, now: float) -> bool:
        if get_session_status(now, origin.at, origin.at, origin.process_id) is SessionStatus.ENDED:
            return False
        # That status also lasts a few seconds after an exit, for a client in a container, whose process is not visible.
        can_verify = origin.process_id and has_state_files(get_login_profile(self._app_paths, origin.transcript_path))
        return not can_verify or is_process_running(origin.process_id, origin.at)

    def _build_from_feed(self, origin: PayloadOrigin) -> RunningSession:
        head = self._read_head(self._app_paths.get_feed_path(origin.session_id))
        return RunningSession(
            session_id=origin.session_id,
            project=origin.project,
            name=_mask_name(head.name if head else ""),
            process_id=origin.process_id,
            pane=origin.pane,
            since=origin.at,
            figures=head.load_figures(self._app_paths) if head else None,
        )

    def _build_from_client(self, client: ClientRecord) -> RunningSession:
        head = self._read_head(self._app_paths.get_feed_path(client.session_id))
        origin = head.origin if head else None
        # The feed of a session that was resumed without a status line describes an earlier process.
        if origin and origin.process_id not in ("", client.process_id) and origin.at < client.started_at:
            head = origin = None
        recorded_pane = TerminalPane(TerminalHost.TMUX, "", client.tmux_pane_id) if client.tmux_pane_id else None
        feed_name = head.name if head else ""
        return RunningSession(
            session_id=client.session_id,
            project=(origin.project if origin else "") or client.directory,
            name=_mask_name(feed_name if client.is_name_derived else client.name or feed_name),
            process_id=client.process_id,
            pane=(origin.pane if origin and origin.process_id == client.process_id else None) or recorded_pane,
            state=client.state,
            waiting_for=client.waiting_for,
            since=client.state_since,
            transcript_size=0 if head else get_file_size(_get_transcript_path(client)),
            figures=head.load_figures(self._app_paths) if head else None,
        )


def read_client_state(app_paths: AppPaths, session_id: str) -> ClientState | None:
    """Return the state of a running client that has `session_id` open, or None if none records one."""
    records = (record for profile in list_profiles(app_paths) for record in ClientDirectory(profile).read_records())
    return next((record.state for record in records if record.session_id == session_id and record.is_running()), None)


def _get_transcript_path(client: ClientRecord) -> str:
    project_name, file_stem = encode_project_directory(client.directory), sanitize_file_stem(client.session_id)
    return os.path.join(client.profile, "projects", project_name, f"{file_stem}.jsonl")


def _mask_name(name: str) -> str:
    return name and mask_secrets(name)


def _get_modified_at(entry: os.DirEntry[str]) -> float:
    try:
        return entry.stat().st_mtime
    except OSError:
        return 0
