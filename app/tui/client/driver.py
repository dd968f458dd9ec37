"""The Textual driver that exchanges JSON lines with the plugin, in place of a terminal."""

import asyncio
import threading
from contextlib import suppress

from textual import events
from textual.driver import Driver
from textual.geometry import Size

from ctxlens_tui.app.tui.client import input_events, protocol
from ctxlens_tui.app.tui.client.frames import MAX_SIZE, Frame, ScreenBuffer, format_color
lazy from ctxlens_tui.app.tui.client.app import ClientApp


class ClientDriver(Driver):
    def __init__(
        self, app: ClientApp, *, debug: bool = False, mouse: bool = True, size: tuple[int, int] | None = None
    ) -> None:
        super().__init__(app, debug=debug, mouse=mouse, size=size)
        self._client_app = app
        self._event_loop = asyncio.get_running_loop()
        self._screen_size = Size()
        self._buffer = ScreenBuffer(self._screen_size)
        self._output: list[str] = []
        self._last_frame: Frame | None = None
        self._is_input_enabled = True

    def start_application_mode(self) -> None:
        self._apply_size(self._client_app.client_state)
        threading.Thread(target=self._read_input, daemon=True).start()

    def disable_input(self) -> None:
        self._is_input_enabled = False

    def stop_application_mode(self) -> None:
        self.disable_input()

    def write(self, data: str) -> None:
        self._output.append(data)

    def flush(self) -> None:
        self._event_loop.call_soon(self._send_frame)  # the updates of one loop iteration share a frame

    def _send_frame(self) -> None:
        """Apply the pending output, and send the frame if it differs from the last one."""
        app = self._client_app
        if not (self._output and app.top_screen):
            return
        output, self._output = "".join(self._output), []
        self._buffer.apply_output(output)
        background = format_color(app.top_screen.rich_style.bgcolor)
        frame = Frame(self._buffer.build_rows(background), background, app.can_go_back)
        if frame != self._last_frame:
            self._last_frame = frame
            protocol.write_message(frame)

    def _read_input(self) -> None:
        """Pass each input message to the event loop, and exit the app at EOF. Runs on its own thread."""
        with suppress(RuntimeError):  # the event loop is closed
            try:
                for message in self._client_app.input_messages:
                    self._event_loop.call_soon_threadsafe(self._handle_input, message)
            finally:  # without this thread, nothing would notice that the client has gone
                self._event_loop.call_soon_threadsafe(self._client_app.exit)

    def _handle_input(self, message: protocol.InputMessage) -> None:
        if not self._is_input_enabled:
            return
        app = self._client_app
        match message:
            case protocol.ClientState():
                self._apply_size(message)
                app.call_later(app.apply_client_state, message)
            case protocol.ScreenRequest():
                app.call_later(app.show_named_screen, message.name)
            case protocol.KeyInput():
                self._post_events(*input_events.convert_key(message))
            case protocol.PointerInput():
                self._post_events(input_events.convert_pointer(message))
            case protocol.WheelInput():
                self._post_events(*input_events.convert_wheel(message))

    def _apply_size(self, state: protocol.ClientState) -> None:
        size = Size(min(state.columns, MAX_SIZE.width), min(state.rows, MAX_SIZE.height))
        if size != self._screen_size:
            self._screen_size = size
            self._buffer.resize(size)
            self._post_events(events.Resize(size, size))

    def _post_events(self, *new_events: events.Event) -> None:
        for event in new_events:
            self.process_message(event)
