"""Runs the pane's jobs on the session index, one at a time on a thread. Jobs post their results as messages."""

import threading
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace
from textual.dom import DOMNode
from textual.worker import Worker, get_current_worker

from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.readers.source import SessionStatus, get_login_profile
from ctxlens_tui.feeds.session.session import Session, SessionContext
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.timeline.quota_prices import SessionQuotaUse
lazy from ctxlens_tui.app.tui.app import LensApp
lazy from ctxlens_tui.feeds.cost.quota_input import check_quota_use
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex
lazy from ctxlens_tui.feeds.index.summary import SessionSummary

MIN_PROGRESS_INTERVAL_SECONDS = 0.3
PAINT_DELAY_SECONDS = 0.08
MIN_READ_TO_REPORT_RATIO = 4  # of the time spent reading sessions to the time spent computing partial results
MAX_LIVE_SESSIONS = 24


class IndexWorker:
    def __init__(self, app: LensApp) -> None:
        self._app = app
        self._lock = threading.Lock()
        self._worker: Worker[None] | None = None

    @property
    def is_idle(self) -> bool:
        return self._worker is None or self._worker.is_finished

    def submit_job(self, node: DOMNode, job: Callable[[SessionIndex], object], error_title: str) -> Worker[None]:
        """Cancel the current job and run `job`, which must begin with `update_index`. Removing `node` cancels it."""
        if self._worker:
            self._worker.cancel()
        self._worker = node.run_worker(partial(self._run_job, job, error_title), thread=True, exit_on_error=False)
        return self._worker

    @cached_property
    def _index(self) -> SessionIndex:
        return SessionIndex(self._app.app_paths)

    def _run_job(self, job: Callable[[SessionIndex], object], error_title: str) -> None:
        with self._lock, self._app.report_errors(error_title):
            try:
                if not is_cancelled():
                    self._index.run_operation(job)
            finally:
                self._index.database.release_file()


class TrackedQuotaUse(Struct, frozen=True):
    """The open session's quota use, whose scales also apply to the other sessions of its login."""

    transcript_path: str
    quota_use: SessionQuotaUse
    uses_by_key: dict[str, SessionQuotaUse]  # of the login's indexed sessions

    def get_quota_use(self, key: str, session: Session) -> SessionQuotaUse | None:
        """Return the quota use that prices `session`, or None if it is of another login or not on the plan."""
        if key in self.uses_by_key:
            return self.uses_by_key[key]
        login = get_login_profile(session.app_paths, self.transcript_path)
        if get_login_profile(session.app_paths, session.transcript_path) != login:
            return None
        scales = SessionQuotaUse(self.quota_use.scale, self.quota_use.total_scale)
        return scales if check_quota_use(session.timeline) else None

    def add_total(self, summary: SessionSummary) -> SessionSummary:
        """Return `summary` with its total in percent, if it has one."""
        if (use := self.uses_by_key.get(summary.key)) is None:
            return summary
        return replace(summary, quota_percent=use.cumulative_percents[-1], estimated_percent=use.estimated_percent)


class LiveSessions:
    """Keeps the running sessions open between the browser's scans."""

    def __init__(self) -> None:
        self._sessions: dict[str, Session] = {}

    def build_snapshots(
        self, index: SessionIndex, summaries: list[SessionSummary], now: float, tracked: TrackedQuotaUse | None
    ) -> dict[str, Snapshot]:
        """Return snapshots of the first MAX_LIVE_SESSIONS running sessions in `summaries`, by session ID.

        Those to which `tracked` applies are priced in percent of a quota, and the others in dollars.
        """
        running = [
            summary for summary in summaries if summary.status != SessionStatus.ENDED and summary.key in index.sessions
        ][:MAX_LIVE_SESSIONS]
        self._sessions = {summary.session_id: self._refresh_session(index, summary, tracked) for summary in running}
        return {session_id: build_snapshot(session, now) for session_id, session in self._sessions.items()}

    def _refresh_session(
        self, index: SessionIndex, summary: SessionSummary, tracked: TrackedQuotaUse | None
    ) -> Session:
        session = self._sessions.get(summary.session_id)
        if session is None:
            source = index.sessions[summary.key].create_source(index.app_paths)
            session = Session(OpenSessionFiles(index.app_paths, source), index.prices)
        session.read_updates()
        quota_use = tracked.get_quota_use(summary.key, session) if tracked else None
        return session.replace_context(SessionContext(shared_history=summary.shared_history, quota_use=quota_use))


def is_cancelled() -> bool:
    """Return whether the calling job has been cancelled."""
    return get_current_worker().is_cancelled


def update_index(
    index: SessionIndex, first_report_seconds: float, *, with_usage: bool, since: float = 0
) -> Iterator[str]:
    """Index the stale sessions modified at or after `since`, newest first.

    Yield a progress message whenever a partial result is due, the first after `first_report_seconds`.
    """
    stale_entries = [entry for entry in index.scan_sessions(with_usage=with_usage) if entry.modified_at >= since]
    next_report_at = time.monotonic() + first_report_seconds
    for done_count, entry in enumerate(stale_entries):
        if (started_at := time.monotonic()) >= next_report_at:
            yield f"reading {done_count} of {len(stale_entries)}"
            report_seconds = time.monotonic() - started_at
            time.sleep(PAINT_DELAY_SECONDS)  # releases the GIL, so that the screen can be drawn
            interval_seconds = max(MIN_PROGRESS_INTERVAL_SECONDS, MIN_READ_TO_REPORT_RATIO * report_seconds)
            next_report_at = time.monotonic() + interval_seconds
        index.update_session(entry, is_cancelled)
        if is_cancelled():
            return
    index.save_profiles()  # the next scan covers any new profile
    index.deduplicate_requests()
