"""Keeps the pane supplied with the running sessions, and goes to one of them."""

import threading
from functools import partial

from textual.message import Message

from ctxlens_tui.app.tui.jobs import WAITING_KEY_PREFIX, get_wait_id
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.discovery.catalog import find_session_files
from ctxlens_tui.feeds.discovery.running import (
    RunningSession,
    RunningSessionScanner,
    get_attention,
    select_needing_attention,
)
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.storage.config import AlertSettings
from ctxlens_tui.widgets.spans import Line, StyleRole
from ctxlens_tui.widgets.tables.running import render_attention_line
lazy from ctxlens_tui.app.terminals.backends import TerminalError
lazy from ctxlens_tui.app.terminals.panes import jump_to_pane
lazy from ctxlens_tui.app.tui.app import LensApp

POLL_INTERVAL_SECONDS = 0.8
RETRY_DELAY_SECONDS = 20
JOIN_TIMEOUT_SECONDS = 1


class RunningSessionTracker:
    """Polls on a thread of its own, so that a long read of the open session or the index does not delay a change."""

    class Changed(Message):
        def __init__(self, sessions: list[RunningSession]) -> None:
            super().__init__()
            self.sessions = sessions

    def __init__(self, app: LensApp, settings: AlertSettings) -> None:
        self.settings = settings
        self.sessions: list[RunningSession] = []
        self.has_result = False
        self._app = app
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)

    def start_thread(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def stop_thread(self) -> None:
        self._stop_event.set()
        if self._thread.is_alive():  # it may be replacing a cache file
            self._thread.join(JOIN_TIMEOUT_SECONDS)

    def apply_result(self, result: Changed) -> None:
        self.sessions, self.has_result = result.sessions, True
        self._app.session_worker.set_client_states({session.session_id: session.state for session in self.sessions})

    def list_needing_attention(self) -> list[RunningSession]:
        """Return the sessions other than the open one that need the user, most urgent first."""
        snapshot = self._app.dashboard.snapshot
        open_id = (snapshot.parent_id or snapshot.session_id) if snapshot else ""
        others = (session for session in self.sessions if session.session_id != open_id)
        return select_needing_attention(others, self.settings, self._app.clock())

    def render_attention(self, width: int) -> list[Line]:
        """Return the line about the most urgent other session, unless an alert about it is displayed."""
        sessions = self.list_needing_attention()
        alert_keys = {notification.alert_key for notification in self._app.notifications}
        if not sessions or WAITING_KEY_PREFIX + get_wait_id(sessions[0]) in alert_keys:
            return []
        now = self._app.clock()
        attention = get_attention(sessions[0], self.settings, now)
        return [render_attention_line(sessions[0], attention, len(sessions) - 1, now, width)]

    def go_to_session(self, session: RunningSession, *, opens_lens: bool) -> None:
        """Focus the terminal pane of `session`. If that fails, say why, and with `opens_lens` show its lens here."""
        job = partial(self._jump_to_session, session, opens_lens=opens_lens)
        self._app.run_worker(job, thread=True, exit_on_error=False, group="jump")

    def open_lens(self, session: RunningSession) -> None:
        """Open `session`, which may have no file yet. It searches the disk, so call it on a worker thread."""
        app_paths = self._app.app_paths
        files = find_session_files(app_paths, session.session_id)
        source = SessionSource.create_local(app_paths, session.session_id, files.transcript_path if files else None)
        self._app.session_worker.pin_session(source)

    def _jump_to_session(self, session: RunningSession, *, opens_lens: bool) -> None:
        try:
            jump_to_pane(session.pane, session.process_id)
        except TerminalError as error:
            if opens_lens:
                self.open_lens(session)
                self._app.show_notification(f"Opened its lens, as {error}. s lists the sessions.")
            else:
                self._app.show_notification(f"Cannot go there: {error}.", role=StyleRole.WARNING)

    def _run_loop(self) -> None:
        scanner, posted = RunningSessionScanner(self._app.app_paths), None
        delay_seconds = 0.0
        while not self._stop_event.wait(delay_seconds):
            try:
                sessions, delay_seconds = scanner.list_sessions(self._app.clock()), POLL_INTERVAL_SECONDS
            except Exception as error:  # a stale state would be wrong, so the list is emptied until a retry succeeds
                self._app.show_notification(
                    text.describe_error(error), "Cannot list the running sessions", StyleRole.ERROR
                )
                sessions, delay_seconds = [], RETRY_DELAY_SECONDS
            if sessions != posted:
                posted = sessions
                self._app.post_message(self.Changed(sessions))
