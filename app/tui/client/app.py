"""The app as it runs inside Claude Code's own pane, and the function that runs it."""

import os
import sys
from collections.abc import Iterator

from textual import events
from textual.driver import Driver

from ctxlens_tui.app.tui.app import LensApp, run_until_exit
from ctxlens_tui.app.tui.client import protocol
from ctxlens_tui.app.tui.client.driver import ClientDriver
from ctxlens_tui.app.tui.session_worker import SessionWorker
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.storage.config import ConfigError, PaneConfig, read_config
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.widgets.spans import StyleRole

CLICK_HINT = "Click here to use keys, or run `ctxlens-tui install` again and restart."
CLICK_HINT_KEY = "click hint"
LIGHT_BACKGROUND_INDEXES = ("7", "15")  # of the ANSI colours, as the last field of COLORFGBG


class ClientApp(LensApp):
    """Follows the session and the theme of the Claude Code process that started it."""

    CSS_PATH = "../app.tcss"
    # Claude Code keeps Escape for itself in a full-size pane, and in any pane after a click.
    BACK_KEY_NAME = "Bksp"
    REQUIRES_TERMINAL = False

    def __init__(
        self,
        app_paths: AppPaths,
        config: PaneConfig,
        client_state: protocol.ClientState,
        input_messages: Iterator[protocol.InputMessage],
    ) -> None:
        super().__init__(SessionWorker(app_paths, _create_source(app_paths, client_state)), config, run_catch_up=True)
        self.client_state = client_state
        self.input_messages = input_messages
        self._configured_theme = config.theme
        self._apply_theme(client_state.theme)

    @property
    def can_go_back(self) -> bool:
        """Whether Escape has anything to close or undo."""
        return len(self.screen_stack) > 1 or self.dashboard.can_go_back or self._get_input_text() is not None

    def get_driver_class(self) -> type[Driver]:
        return ClientDriver

    def on_mount(self) -> None:
        if self.client_state.needs_click:
            self.show_notification(CLICK_HINT, role=StyleRole.WARNING, alert_key=CLICK_HINT_KEY)

    async def on_event(self, event: events.Event) -> None:
        """Treat Backspace as Escape, unless an input has text to delete."""
        is_backspace = isinstance(event, events.Key) and event.key == "backspace" and not event.is_forwarded
        if is_backspace and not self._get_input_text():
            event = events.Key("escape", None)
        await super().on_event(event)

    def on_click(self) -> None:
        self.remove_notifications(lambda notification: notification.alert_key == CLICK_HINT_KEY)

    def copy_to_clipboard(self, text: str) -> None:
        protocol.write_message(protocol.CopyRequest(text))

    def apply_client_state(self, state: protocol.ClientState) -> None:
        previous, self.client_state = self.client_state, state
        if state.session_id != previous.session_id:
            self.session_worker.pin_session(_create_source(self.app_paths, state))
        if state.theme != previous.theme:
            self._apply_theme(state.theme)

    def _apply_theme(self, client_theme: str) -> None:
        """Use the configured theme, unless it is dark while `client_theme` is light, or the reverse."""
        is_dark = _is_dark_theme(client_theme)
        if is_dark in (None, self.available_themes[self._configured_theme].dark):
            self.theme = self._configured_theme
        else:
            self.theme = "textual-dark" if is_dark else "textual-light"

    def _get_input_text(self) -> str | None:
        """Return the text of the focused input, or None if no input has the focus."""
        value = getattr(self.focused, "value", None)  # not `isinstance`: Textual's Input is slow to import
        return value if isinstance(value, str) else None

    def _fatal_error(self) -> None:
        protocol.write_message(protocol.ErrorReport(_format_crash(self._exception)))
        self.panic()


def run_client_pane(app_paths: AppPaths) -> None:
    """Run the app from the first ClientState on stdin until EOF, then exit the process. Report an error on stdout."""
    messages = protocol.read_messages()
    state = next((message for message in messages if isinstance(message, protocol.ClientState)), None)
    if state is None:
        return
    try:
        run_until_exit(ClientApp(app_paths, read_config(app_paths), state, messages))
    except Exception as error:
        line = str(error) if isinstance(error, ConfigError) else _format_crash(error)
        protocol.write_message(protocol.ErrorReport(text.sanitize_line(line)))
        sys.exit(1)


def _create_source(app_paths: AppPaths, state: protocol.ClientState) -> SessionSource:
    return SessionSource.create_local(app_paths, state.session_id, state.transcript_path or None)


def _is_dark_theme(client_theme: str) -> bool | None:
    """Return whether `client_theme` is dark. For `auto` or a custom theme, use COLORFGBG, or return None without it."""
    if client_theme.startswith(("dark", "light")):
        return client_theme.startswith("dark")
    background_index = os.environ.get("COLORFGBG", "").rpartition(";")[2]
    return background_index not in LIGHT_BACKGROUND_INDEXES if background_index.isdecimal() else None


def _format_crash(error: Exception | None) -> str:
    """Name only the type of `error`, because its message could quote the conversation."""
    return f"The pane closed after an error ({type(error).__name__}). /ctxlens opens it again."
