"""Identifies a session: the paths of its files, and whether it is live, idle or ended."""

import os
import sys
from enum import StrEnum
from zlib import crc32

from msgspec import Struct
lazy import psutil

from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.storage.profiles import get_profile

LIVE_SECONDS = 60
# A payload this recent shows that the session runs even if its process is not visible, as in a container.
RECENT_PAYLOAD_SECONDS = 5
NO_FEED_TIMEOUT_SECONDS = 3600
MAX_FEED_LAG_SECONDS = 600
START_TOLERANCE_SECONDS = 60


class SessionSource(Struct, frozen=True):
    """The files from which one session is read."""

    session_id: str
    feed: str | None = None
    transcript: str | None = None
    # External files are read at their own paths, and are never added to this machine's history.
    is_external: bool = False
    archive_path: str | None = None  # an archived digest, which is then the session's only file
    agent: str = ""  # the id of the subagent to display instead of the main conversation
    is_subagent_transcript: bool = False  # a subagent's transcript, opened without its parent session

    @classmethod
    def create_local(cls, app_paths: AppPaths, session_id: str, transcript: str | None = None) -> SessionSource:
        """Return the source of a session that belongs to this machine's history."""
        return cls(session_id, app_paths.get_feed_path(session_id), transcript)

    def get_digest_path(self, app_paths: AppPaths) -> str:
        if self.archive_path:
            return self.archive_path
        if self.is_external and self.transcript:
            return app_paths.get_cache_path(f"opened-{crc32(self.transcript.encode(errors='replace')):08x}", "jsonl")
        return app_paths.get_digest_path(self.session_id)


class SessionStatus(StrEnum):
    LIVE = "live"
    IDLE = "idle"
    ENDED = "ended"


class ClientState(StrEnum):
    """What a running client records that it is doing, most urgent first."""

    WAITING = "waiting"
    BUSY = "busy"
    IDLE = "idle"


def get_login_profile(app_paths: AppPaths, transcript: str) -> str:
    """Return the profile directory that identifies the login of `transcript`, by default the current one."""
    return get_profile(transcript) or os.path.realpath(app_paths.claude_directory)


def get_session_status(now: float, active_at: float | None, written_at: float | None, process_id: str) -> SessionStatus:
    """Return the session's status at `now`. The last payload was sent at `written_at` by `process_id`."""
    if _has_ended(now, active_at or 0, written_at or 0, process_id):
        return SessionStatus.ENDED
    return get_running_status(now, active_at)


def get_running_status(now: float, active_at: float | None) -> SessionStatus:
    """Return the status of a session whose client is known to run."""
    return SessionStatus.LIVE if now - (active_at or 0) < LIVE_SECONDS else SessionStatus.IDLE


def _has_ended(now: float, active_at: float, written_at: float, process_id: str) -> bool:
    # Activity long after the last payload comes from a client with no status line.
    has_current_feed = bool(process_id and written_at) and active_at < written_at + MAX_FEED_LAG_SECONDS
    has_timed_out = (
        now - written_at > RECENT_PAYLOAD_SECONDS if has_current_feed else now - active_at > NO_FEED_TIMEOUT_SECONDS
    )
    return has_timed_out and not (written_at and is_process_running(process_id, written_at))


def is_process_running(process_id: str, since: float, tolerance_seconds: float = START_TOLERANCE_SECONDS) -> bool:
    """Return whether `process_id` is running and had started by `since`, because process ids are reused."""
    # The second test spares the import of psutil, which takes as long as the shim.
    if not process_id.isdecimal() or (sys.platform == "linux" and not os.path.exists(f"/proc/{process_id}")):
        return False
    try:
        process = psutil.Process(int(process_id))
        return process.create_time() <= since + tolerance_seconds and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error, OverflowError, ValueError:
        return False
