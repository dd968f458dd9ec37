"""Computes what the plugin displays in Claude Code: a toast for each new alert, and the cold-cache notice.

Each check is a new process, so claim files record which alerts have fired. The index is opened only to price a text.
"""

import gc
import time
from contextlib import suppress
from functools import cached_property

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.app.plugin.claims import JobClaims
from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.analysis.alerts import AlertKind, has_large_cache, iter_active_alerts
from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.quota_alerts import iter_reset_keys, select_new_alerts
from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.feeds.payload.fields import is_same_model
from ctxlens_tui.feeds.pricing import PriceList
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.readers.source import SessionSource, get_login_profile
from ctxlens_tui.feeds.session.session import Session
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.storage.config import PaneConfig, read_config
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.app.plugin import alert_command
lazy from ctxlens_tui.feeds.discovery.quotas import QuotaTracker
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex, use_index
lazy from ctxlens_tui.feeds.index.queries import Query, UsageQueries
lazy from ctxlens_tui.feeds.index.session_quota import load_quota_use
lazy from ctxlens_tui.feeds.messages.notes import AlertText, format_alert, format_cold_notice
lazy from ctxlens_tui.feeds.messages.quotas import format_quota_alert
lazy from ctxlens_tui.feeds.session.session import SessionContext
lazy from ctxlens_tui.feeds.timeline.quota_prices import SessionQuotaUse

TOAST_JOB_TYPE = "toast"
INDEX_TIMEOUT_SECONDS = 5  # well below CHECK_TIMEOUT_MS in alerts.js


class CheckResult(Struct, frozen=True):
    """The reply to alerts.js, which reads these field names."""

    toasts: tuple[str, ...] = ()
    notice_variants: tuple[str, ...] = ()  # longest first
    recheck_seconds: float | None = None  # until the cache expires, which no event reports


class Toast(Struct, frozen=True):
    kind: AlertKind
    claim_key: str  # the same as in the pane
    message: str


def handle_request(app_paths: AppPaths, request: values.JsonDict) -> str:
    """Run the check that `request` describes, and return its result as JSON. Raise ValueError without a session."""
    if not (session_id := values.parse_string(request.get("session_id"))):
        raise ValueError("expected one JSON object with a session_id")
    gc.disable()  # parsing allocates many objects and no reference cycles, and the process is short-lived
    is_typing, selected_model = request.get("is_typing") is True, values.parse_string(request.get("selected_model"))
    result = run_check(app_paths, session_id, time.time(), is_typing=is_typing, selected_model=selected_model)
    return msgspec.json.encode(result).decode()


def run_check(
    app_paths: AppPaths, session_id: str, now: float, *, is_typing: bool, selected_model: str = ""
) -> CheckResult:
    """Return the toasts not yet shown for `session_id`, and its notice if `is_typing`. May raise ConfigError.

    `selected_model` is the model that the user has switched to since the last turn, if any.
    """
    config = read_config(app_paths)
    if not config.alerts.enabled:
        return CheckResult()
    session = Session(
        OpenSessionFiles(app_paths, SessionSource.create_local(app_paths, session_id)), PriceList(app_paths)
    )
    session.read_updates()
    session.files.save_state()  # the next check parses only what is new
    with_notice = is_typing and not _is_model_outdated(session, selected_model)
    return AlertCheck(session, config, now).compute_result(with_notice=with_notice)


def _is_model_outdated(session: Session, selected_model: str) -> bool:
    """Return whether the feed lacks the switch to `selected_model`, as it does where no status line runs."""
    feed_model = TimelineCursor(session.timeline, None).window_config.model
    return bool(selected_model and feed_model) and not is_same_model(selected_model, feed_model)


class AlertCheck:
    """One evaluation of the alert rules on a session that has been read completely."""

    def __init__(self, session: Session, config: PaneConfig, now: float) -> None:
        self._session = session
        self._config = config
        self._now = now
        self._snapshot = build_snapshot(session, now)  # in dollars, and without other sessions
        self._claims = JobClaims(session.app_paths, TOAST_JOB_TYPE)

    def compute_result(self, *, with_notice: bool) -> CheckResult:
        cache = self._snapshot.cache
        can_show_notice = with_notice and has_large_cache(cache, self._config.alerts)
        seconds_left = cache.get_seconds_left(self._now) if can_show_notice else None
        notice_variants = format_cold_notice(self._priced_snapshot) if seconds_left == 0 else ()
        toasts = [*self._claim_session_toasts(), *self._claim_quota_toasts()]
        if self._config.alerts.command:
            for toast in toasts:
                self._start_command(toast)
        return CheckResult(tuple(toast.message for toast in toasts), notice_variants, seconds_left or None)

    def _claim_session_toasts(self) -> list[Toast]:
        """Claim only after the slow work, so that a check that times out leaves its alerts to the next one."""
        settings, key_prefix = self._config.alerts, f"{self._snapshot.session_id} "
        new_kinds = {
            alert.kind
            for alert in iter_active_alerts(self._snapshot, settings, self._now)
            if not self._claims.is_claimed(key_prefix + alert.key)
        } - {AlertKind.CACHE_EXPIRY}  # the notice replaces that alert
        # The priced snapshot also omits the misses that a fork has copied from its parent.
        snapshot = self._priced_snapshot if AlertKind.MISS in new_kinds else self._snapshot
        return [
            _build_toast(alert.kind, key_prefix + alert.key, format_alert(alert, snapshot, self._now))
            for alert in iter_active_alerts(snapshot, settings, self._now)
            if alert.kind in new_kinds and self._claims.claim_job(key_prefix + alert.key)
        ]

    def _claim_quota_toasts(self) -> list[Toast]:
        if not (self._config.alerts.rate_limits and self._snapshot.quotas):
            return []
        app_paths, transcript_path = self._session.app_paths, self._session.files.transcript_path
        quotas = QuotaTracker(app_paths).get_quotas(self._now, transcript_path)
        key_prefix = f"{get_login_profile(app_paths, transcript_path)} "
        for key, reset_at in iter_reset_keys(quotas):
            self._claims.release_claim(key_prefix + key, reset_at)
            JobClaims(app_paths, alert_command.JOB_TYPE).release_claim(key_prefix + key, reset_at)
        return [
            _build_toast(AlertKind.QUOTA, key_prefix + alert.period_key, format_quota_alert(alert, self._now))
            for alert in select_new_alerts(quotas, lambda alert: self._claims.claim_job(key_prefix + alert.period_key))
        ]

    def _start_command(self, toast: Toast) -> None:
        if alert_command.claim_command(self._session.app_paths, toast.claim_key):
            with suppress(OSError, ValueError):  # the toast is still shown
                env = alert_command.build_environment(toast.kind, toast.message)
                alert_command.start_detached(self._config.alerts.command, env)

    @cached_property
    def _priced_snapshot(self) -> Snapshot:
        """The snapshot as the pane has it: with what other sessions supply, and in the user's unit."""
        context = use_index(self._session.app_paths, self._load_context)
        return build_snapshot(self._session.replace_context(context), self._now)

    def _load_context(self, index: SessionIndex) -> SessionContext:
        prefers_quota = self._snapshot.has_subscription and self._config.unit == "quota"
        quota_use = self._load_quota_use(index) if prefers_quota else None
        return replace(index.load_context(self._session.files), quota_use=quota_use)

    def _load_quota_use(self, index: SessionIndex) -> SessionQuotaUse | None:
        """Return None after INDEX_TIMEOUT_SECONDS, because a scale from an incomplete index would be wrong."""
        deadline = time.monotonic() + INDEX_TIMEOUT_SECONDS
        for session_files in index.scan_sessions(with_usage=True):
            index.update_session(session_files, lambda: time.monotonic() >= deadline)
            if time.monotonic() >= deadline:
                return None
        index.deduplicate_requests()
        queries = UsageQueries.query_index(index, Query(login_transcript=self._session.files.transcript_path))
        return load_quota_use(queries, self._session.source.session_id)


def _build_toast(kind: AlertKind, claim_key: str, alert_text: AlertText) -> Toast:
    return Toast(kind, claim_key, text.sanitize_line(f"{alert_text.title}: {alert_text.message}"))
