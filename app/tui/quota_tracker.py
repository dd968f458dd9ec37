"""Keeps a subscriber's open session supplied with its quota use, and the other sessions' shares, from the index."""

import time
from functools import partial

from textual.message import Message
from textual.worker import Worker

from ctxlens_tui.app.tui.index_worker import is_cancelled, update_index
from ctxlens_tui.app.tui.session_worker import SessionKey
from ctxlens_tui.feeds.analysis.quotas import get_period_start
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.timeline.quota_prices import SessionQuotaUse
from ctxlens_tui.widgets.layout import NO_QUOTA_SHARES, QuotaShares, SessionShare
lazy from ctxlens_tui.app.tui.app import LensApp
lazy from ctxlens_tui.feeds.cost.period import ALL_TIME, Period
lazy from ctxlens_tui.feeds.cost.usage_report import UsageReport
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex
lazy from ctxlens_tui.feeds.index.queries import Query, UsageQueries
lazy from ctxlens_tui.feeds.index.session_quota import load_quota_use, load_quota_uses

MIN_REFRESH_INTERVAL_SECONDS = 60
MAX_NAMED_SESSIONS = 4  # reading a name opens the session's transcript


class QuotaUseTracker:
    """Runs one index job at once for each opened session or five-hour period, and then at most once a minute."""

    class Computed(Message):
        def __init__(
            self,
            scope: object,
            inputs: object,
            quota_use: SessionQuotaUse | None,
            uses_by_key: dict[str, SessionQuotaUse],
            shares: QuotaShares,
            indexed_keys: set[str],
        ) -> None:
            super().__init__()
            self.scope = scope
            self.inputs = inputs
            self.quota_use = quota_use
            self.uses_by_key = uses_by_key
            self.shares = shares
            self.indexed_keys = indexed_keys

    def __init__(self, app: LensApp) -> None:
        self._app = app
        self.shares = NO_QUOTA_SHARES
        self.quota_use: SessionQuotaUse | None = None
        self.uses_by_key: dict[str, SessionQuotaUse] = {}  # of all the login's sessions
        self._indexed_keys: set[str] = set()  # of every session that the result covers
        self._session_key: SessionKey | None = None
        self._period_start: float | None = None  # of five hours; None if it is unknown or the session has ended
        self._previous_inputs: object = None  # the values that the result depends on, at the previous tick
        self._computed_inputs: object = None  # the values from which the result was computed; None before the first
        self._worker: Worker[None] | None = None
        self._next_run_at = 0.0

    @property
    def has_result(self) -> bool:
        return self._computed_inputs is not None

    def handle_snapshot(self, session_key: SessionKey | None) -> None:
        """Start the first job for the session `session_key`, whose snapshot the dashboard now has."""
        if session_key != self._session_key:
            self._session_key, self.quota_use = session_key, None
            self._reset_shares(None)
        self.start_first_job()

    def start_first_job(self) -> None:
        if not self.has_result and self._app.session_worker.first_paint.is_set():
            self.handle_tick()

    def include_sessions(self, keys: set[str]) -> None:
        """Compute the result again at once if it predates any of the sessions `keys`."""
        if self.has_result and not keys <= self._indexed_keys:
            self._computed_inputs, self._next_run_at = None, 0
            self.handle_tick()

    def handle_tick(self) -> None:
        """Start a job if the result is stale, its inputs were stable for a tick and the index worker is idle."""
        snapshot, index_worker = self._app.dashboard.snapshot, self._app.index_worker
        if not (snapshot and snapshot.has_subscription and self._session_key):
            return
        is_current = snapshot.cursor_index is None and not snapshot.is_final
        if self.has_result and not is_current:
            return
        period_start = get_period_start(snapshot.quotas, Unit.FIVE_HOURS) if is_current else None
        if period_start != self._period_start:
            self._reset_shares(period_start)
        inputs = (snapshot.total_request_count, [quota.read_at for quota in snapshot.quotas])
        is_needed = not self.has_result or self._previous_inputs == inputs != self._computed_inputs
        is_allowed = time.monotonic() >= self._next_run_at or (self._worker is not None and self._worker.is_cancelled)
        self._previous_inputs = inputs
        if is_needed and is_allowed and index_worker.is_idle:
            self._next_run_at = time.monotonic() + MIN_REFRESH_INTERVAL_SECONDS
            job = partial(self._compute_result, self._session_key, period_start, inputs)
            self._worker = index_worker.submit_job(self._app, job, "Cannot read the other sessions")

    def apply_result(self, result: Computed) -> None:
        """Store `result`, unless another session was opened or the quota was reset while it was being computed."""
        if result.scope == (self._session_key, self._period_start):
            self.quota_use, self.shares, self._computed_inputs = result.quota_use, result.shares, result.inputs
            self.uses_by_key, self._indexed_keys = result.uses_by_key, result.indexed_keys
            self.apply_unit()

    def apply_unit(self) -> None:
        """Have the session worker price the open session in the unit that the user prefers."""
        if self._session_key:
            quota_use = self.quota_use if self._app.prefers_quota else None
            self._app.session_worker.set_quota_use(self._session_key.session_id, quota_use)

    def _reset_shares(self, period_start: float | None) -> None:
        self.shares, self._period_start, self._computed_inputs, self._next_run_at = (
            NO_QUOTA_SHARES,
            period_start,
            None,
            0,
        )

    def _compute_result(self, key: SessionKey, period_start: float | None, inputs: object, index: SessionIndex) -> None:
        for _ in update_index(index, 0, with_usage=True):
            pass
        if is_cancelled():
            return
        query = Query(
            period=Period(period_start) if period_start else ALL_TIME,
            login_transcript=key.transcript_path,
            quota_period=Unit.FIVE_HOURS if period_start else None,
        )
        queries = UsageQueries.query_index(index, query)
        shares = _build_shares(queries.report) if period_start else NO_QUOTA_SHARES
        quota_use = load_quota_use(queries, key.session_id)
        scope, uses_by_key = (key, period_start), load_quota_uses(queries)
        self._app.post_message(self.Computed(scope, inputs, quota_use, uses_by_key, shares, set(index.sessions)))


def _build_shares(report: UsageReport) -> QuotaShares:
    rows = sorted(
        (row for row in report.session_rows if row.usd), key=lambda row: (-(row.quota_percent or 0), -row.usd)
    )
    sessions = tuple(
        SessionShare(
            session_id=row.session_id,
            name=(row.read_name() if rank < MAX_NAMED_SESSIONS else "") or row.project_label,
            usd=row.usd,
            percent=row.quota_percent,
        )
        for rank, row in enumerate(rows)
    )
    return QuotaShares(sessions, report.quota.external_percent if report.quota else None)
