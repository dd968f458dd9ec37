"""The pane's side effects: alerts, and the child processes for an exact count, an alert command and the catch-up."""

import subprocess
import time
from collections import defaultdict
from collections.abc import Callable

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.alerts import Alert, AlertKind, AlertMonitor
from ctxlens_tui.feeds.analysis.quota_alerts import QuotaAlertMonitor, iter_reset_keys
from ctxlens_tui.feeds.analysis.snapshot import Quota, Snapshot
from ctxlens_tui.feeds.discovery.running import Attention, RunningSession
from ctxlens_tui.feeds.messages import notes, running
from ctxlens_tui.feeds.messages.quotas import format_quota_alert
from ctxlens_tui.feeds.readers.source import ClientState
from ctxlens_tui.feeds.session.session import Session
from ctxlens_tui.feeds.storage.config import AlertSettings
from ctxlens_tui.feeds.transcript.context_table import ContextTable
from ctxlens_tui.widgets.screen_bars import Notification
from ctxlens_tui.widgets.spans import StyleRole
lazy from ctxlens_tui.app.exact import WINDOW_MISMATCH_MESSAGE, ExactCounter, ExactCountError
lazy from ctxlens_tui.app.plugin import alert_command, catch_up
lazy from ctxlens_tui.app.plugin.claims import JobClaims
lazy from ctxlens_tui.app.shim import child
lazy from ctxlens_tui.app.tui.app import LensApp

CATCH_UP_IDLE_SECONDS = 30
CATCH_UP_INTERVAL_SECONDS = 1800
WAITING_KEY_PREFIX = "waiting "


def get_wait_id(session: RunningSession) -> str:
    """Return a key that differs for each wait of each session."""
    return f"{session.session_id} {session.since}"


class AlertDispatcher:
    """Delivers the alerts of sessions and of their logins' quotas: a notification, the bell and a command."""

    def __init__(self, app: LensApp, settings: AlertSettings) -> None:
        self._app = app
        self._settings = settings
        self._trackers: dict[str, AlertMonitor] = defaultdict(lambda: AlertMonitor(settings))  # by session ID
        self._quota_monitors: dict[str, QuotaAlertMonitor] = defaultdict(lambda: QuotaAlertMonitor(settings))
        self._overdue_keys: set[str] | None = None  # None until the first check, which fires no alert

    def check_alerts(self, snapshot: Snapshot) -> None:
        """Dispatch the new alerts of `snapshot`, and remove the notifications of its alerts that have cleared."""
        if snapshot.parent_id:  # the user cannot act on a subagent's window
            return
        tracker, key_prefix = self._trackers[snapshot.session_id], f"{snapshot.session_id} "
        for alert in tracker.poll_alerts(snapshot, self._app.clock()):
            self._dispatch_alert(alert, snapshot, key_prefix + alert.key)
        self._remove_cleared_notifications(key_prefix, tracker.active_keys)

    def check_quota_alerts(self, login: str, quotas: tuple[Quota, ...]) -> None:
        """Dispatch the new alerts of the `quotas` of `login`, and remove the notifications of those that cleared."""
        monitor, key_prefix = self._quota_monitors[login], f"{login} "
        for key, reset_at in iter_reset_keys(quotas):
            JobClaims(self._app.app_paths, alert_command.JOB_TYPE).release_claim(key_prefix + key, reset_at)
        for alert in monitor.poll_alerts(quotas):
            alert_text = format_quota_alert(alert, self._app.clock())
            self._deliver_alert(alert_text, AlertKind.QUOTA, key_prefix + alert.key, key_prefix + alert.period_key)
        self._remove_cleared_notifications(key_prefix, monitor.active_keys)

    def check_waiting_alerts(self, sessions: list[RunningSession]) -> None:
        """Dispatch an alert for each of `sessions` that has newly waited for `waiting_seconds`."""
        settings, now = self._settings, self._app.clock()
        overdue = {
            get_wait_id(session): session
            for session in sessions
            if session.state is ClientState.WAITING and now - (session.since or now) >= settings.waiting_seconds > 0
        }
        if settings.enabled and self._overdue_keys is not None:
            for key in overdue.keys() - self._overdue_keys:
                self._dispatch_waiting_alert(overdue[key], WAITING_KEY_PREFIX + key)
        self._overdue_keys = set(overdue)
        self._remove_cleared_notifications(WAITING_KEY_PREFIX, self._overdue_keys)

    def _remove_cleared_notifications(self, key_prefix: str, active_keys: set[str]) -> None:
        def is_cleared(notification: Notification) -> bool:
            key = notification.alert_key
            return key.startswith(key_prefix) and key.removeprefix(key_prefix) not in active_keys

        self._app.remove_notifications(is_cleared)

    def _dispatch_alert(self, alert: Alert, snapshot: Snapshot, alert_key: str) -> None:
        app, open_snapshot = self._app, self._app.dashboard.snapshot
        alert_text = notes.format_alert(alert, snapshot, app.clock())
        title = alert_text.title
        is_open = open_snapshot is not None and open_snapshot.session_id == snapshot.session_id
        if not (is_open and app.dashboard.is_shown):
            title += f" in {text.get_base_name(snapshot.project) or snapshot.session_id[:8]}"
        self._deliver_alert(notes.AlertText(title, alert_text.message), alert.kind, alert_key, alert_key)

    def _dispatch_waiting_alert(self, session: RunningSession, alert_key: str) -> None:
        reason = running.describe_attention(session, Attention.WAITING, self._app.clock())[0]
        alert_text = notes.AlertText("Waiting for you", f"{running.format_session_label(session)} {reason}")
        is_most_urgent = self._app.running_tracker.list_needing_attention()[:1] == [session]
        self._deliver_alert(
            alert_text, AlertKind.WAITING, alert_key, alert_key, ". w goes there." if is_most_urgent else ""
        )

    def _deliver_alert(
        self, alert_text: notes.AlertText, kind: AlertKind, alert_key: str, claim_key: str, key_hint: str = ""
    ) -> None:
        title, message = alert_text.title, alert_text.message
        self._app.show_notification(message + key_hint, title, StyleRole.WARNING, alert_key)
        if self._settings.bell:
            self._app.bell()
        if self._settings.command:
            self._app.jobs.start_alert_command(self._settings.command, claim_key, kind, f"{title}: {message}")


class BackgroundJobs:
    """Starts the pane's child processes from worker threads, and terminates them on exit."""

    def __init__(self, app: LensApp, *, run_catch_up: bool) -> None:
        self._app = app
        self._is_catch_up_enabled = run_catch_up
        self._counter: ExactCounter | None = None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._catch_up_at = time.monotonic() + CATCH_UP_IDLE_SECONDS

    def postpone_catch_up(self) -> None:
        self._catch_up_at = max(self._catch_up_at, time.monotonic() + CATCH_UP_IDLE_SECONDS)

    def handle_tick(self) -> None:
        """Reap the processes that have exited, and start the catch-up if it is due."""
        self._processes = [process for process in self._processes if process.poll() is None]
        if self._is_catch_up_enabled and time.monotonic() > self._catch_up_at:
            self._catch_up_at = time.monotonic() + CATCH_UP_INTERVAL_SECONDS
            self._run_in_worker(self._start_catch_up)

    def stop_processes(self) -> None:
        """Terminate every child process. On exit the app joins its workers, which would block on these processes."""
        if self._counter:
            self._counter.cancel()
        for process in self._processes:
            child.terminate_process(process)

    def start_alert_command(self, command: str, job_key: str, kind: str, message: str) -> None:
        """Run `command` in a shell, unless another pane or the plugin has claimed `job_key`."""
        env = alert_command.build_environment(kind, message)
        self._run_in_worker(lambda: self._run_alert_command(command, job_key, env))

    def request_exact_count(self) -> None:
        self._app.session_worker.update_session(self._start_exact_count)

    def _run_in_worker(self, job: Callable[[], None]) -> None:
        """Run `job` on a new worker thread. Thread-safe."""
        self._app.call_later(self._app.run_worker, job, thread=True, exit_on_error=False, group="jobs")

    def _start_catch_up(self) -> None:
        try:
            self._processes.append(catch_up.start_process(self._app.app_paths))
        except OSError as error:
            title = "Cannot update other sessions' digests"
            self._app.show_notification(text.describe_error(error), title, StyleRole.WARNING)

    def _run_alert_command(self, command: str, job_key: str, env: dict[str, str]) -> None:
        if not alert_command.claim_command(self._app.app_paths, job_key):
            return
        try:
            process = child.start_process(child.build_shell_command(command), env=env)
            self._processes.append(process)
            _, exit_code = child.wait_for_process(process, alert_command.TIMEOUT_SECONDS)
        except OSError, ValueError:
            exit_code = 1
        if exit_code != 0:
            self._app.show_notification("It failed or did not end.", "Your alerts.command", StyleRole.ERROR)

    def _start_exact_count(self, session: Session) -> None:
        if self._counter is not None:
            return
        try:
            counter = self._counter = ExactCounter(session)
        except ExactCountError as error:
            self._report_count_failure(error)
            return
        self._app.show_notification("Asking Claude Code to count. It sends no prompt.")
        self._run_in_worker(lambda: self._run_exact_count(counter, session))

    def _run_exact_count(self, counter: ExactCounter, session: Session) -> None:
        try:
            table = counter.count_tokens()
            self._app.session_worker.update_session(lambda current: self._apply_exact_count(table, current, session))
        except ExactCountError as error:
            self._report_count_failure(error)
        finally:
            self._counter = None

    def _apply_exact_count(self, table: ContextTable, current_session: Session, counted_session: Session) -> None:
        """Apply `table`, unless the pane has opened another session or the window has changed since the count."""
        if current_session.files is not counted_session.files or not counted_session.files.apply_exact_count(table):
            self._report_count_failure(WINDOW_MISMATCH_MESSAGE)

    def _report_count_failure(self, reason: object) -> None:
        self._app.show_notification(f"The estimate stays: {reason}.", "Not counted", StyleRole.WARNING)
