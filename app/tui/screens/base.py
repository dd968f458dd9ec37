"""The base classes of the app and its screens."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from textual import getters
from textual.app import App, ComposeResult
from textual.await_complete import AwaitComplete
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.geometry import Offset, Size
from textual.screen import Screen
from textual.widget import Widget

from ctxlens_tui.widgets.layout import Canvas
from ctxlens_tui.widgets.screen_bars import KeyBar, render_notifications
from ctxlens_tui.widgets.spans import Line, render_error
lazy from ctxlens_tui.app.tui.app import LensApp

PADDING_WIDTH = 2  # the screen's left and right padding in app.tcss
BARS_HEIGHT = 2  # the title bar and the key bar
MAX_TEXT_WIDTH = 100


class ScreenStackApp(App[None], inherit_bindings=False):
    """Pushes and pops screens safely when requests arrive late, twice or out of order.

    Textual's `dismiss` and `pop_screen` remove whichever screen is on top, which in a burst of input may no longer be
    the caller. Every push and pop therefore goes through this class, and names its screen.
    """

    def __init__(self) -> None:
        super().__init__()
        self._closed_screens: set[Screen[Any]] = set()  # closed, but still below another screen

    @property
    def top_screen(self) -> Screen[Any] | None:
        """Like `screen`, but None during shutdown, when timers still fire and the stack is already empty."""
        return next(reversed(self.screen_stack), None)

    async def open_screen(self, screen: Screen[Any], parent: Screen[Any] | None = None) -> None:
        """Push `screen`, unless the stack has one of its type, or `parent` is given and is no longer on top.

        Await this in the app's message loop, so that no input reaches `screen` before it is mounted.
        """
        is_duplicate = any(type(other) is type(screen) for other in self.screen_stack)
        if self.screen_stack and not is_duplicate and parent in (None, self.top_screen):
            await self.push_screen(screen)

    def close_screen(self, screen: Screen[Any]) -> bool:
        """Pop `screen` as soon as it is on top. Return False if it was already closed, or is the default screen."""
        if screen not in self.screen_stack[1:] or screen in self._closed_screens:
            return False
        self._closed_screens.add(screen)
        while self.screen in self._closed_screens:
            self._closed_screens.remove(self.screen)
            self.pop_screen()
        return True


class StackedScreen(Screen[None]):
    """A screen whose `dismiss` removes no screen but itself, and is idempotent."""

    def dismiss(self, result: None = None) -> AwaitComplete:
        if isinstance(self.app, ScreenStackApp):
            self.app.close_screen(self)
        return AwaitComplete()

    def get_widget_and_offset_at(self, x: int, y: int) -> tuple[Widget | None, Offset | None]:
        """Omit a widget that was removed since the last layout, on which Textual's text selection would raise."""
        widget, offset = super().get_widget_and_offset_at(x, y)
        return (widget, offset) if widget is not None and widget.is_attached else (None, None)


class PaneScreen(StackedScreen):
    """A screen with a title bar, a body, the notifications and a key bar."""

    if TYPE_CHECKING:
        app = getters.app(LensApp)

    SHOWS_ATTENTION = True

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self._title_bar = Canvas()
        self._title_bar.styles.height = 1
        self._notification_area = Canvas()
        self._notification_area.styles.height = 0
        self._key_bar = KeyBar()
        self.current_action = ""  # the action whose key hint is highlighted

    @property
    def is_shown(self) -> bool:
        """Whether this screen is on top, or covered only by the command palette."""
        screens = [screen for screen in self.app.screen_stack if isinstance(screen, PaneScreen)]
        return bool(screens) and screens[-1] is self

    @property
    def can_switch_unit(self) -> bool:
        """Whether to offer the key that switches between percent of a quota and dollars."""
        return self.app.is_subscriber

    def handle_unit_change(self) -> None:
        """Display the costs in the unit that `app.prefers_quota` now selects. Called only on the top screen."""
        self.redraw_screen()

    def compose_body(self) -> Iterable[Widget]:
        raise NotImplementedError

    def render_title(self, width: int) -> Line:
        raise NotImplementedError

    def draw_body(self, size: Size) -> None:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield from (self._title_bar, *self.compose_body(), self._notification_area, self._key_bar)

    async def mount_in_body(self, widget: Widget) -> None:
        await self.mount(widget, before=self._notification_area)

    def redraw_screen(self) -> None:
        """Redraw the bars and the body. An exception in any of them is displayed, and never propagates."""
        width, height = self.app.size.width - PADDING_WIDTH, self.app.size.height - BARS_HEIGHT
        self._title_bar.draw_lines(lambda: [self.render_title(width)])
        self._notification_area.draw_lines(self._render_notices)
        notification_height = len(self._notification_area.lines)
        self._notification_area.styles.height = notification_height
        try:
            self.draw_body(Size(width, max(0, height - notification_height)))
        except Exception as error:
            self._title_bar.set_lines([render_error("this view", error)])
        bindings = (active.binding for active in self.active_bindings.values() if self.should_show_hint(active.binding))
        self._key_bar.draw_lines(lambda: [self._key_bar.render_hints(bindings, width, self.current_action)])

    def redraw_clocks(self) -> None:
        """Redraw what the time or the running sessions affect. Called every second, and when those change."""
        lines = self._render_notices()
        if len(lines) == len(self._notification_area.lines):
            self._notification_area.set_lines(lines)
        else:
            self.redraw_screen()

    def _render_notices(self) -> list[Line]:
        """Return the notifications, followed by the line about another session that needs attention."""
        app = self.app
        width, height = app.size.width - PADDING_WIDTH, app.size.height - BARS_HEIGHT
        attention_lines = app.running_tracker.render_attention(width) if self.SHOWS_ATTENTION else []
        return [*render_notifications(app.notifications, width, height), *attention_lines]

    def should_show_hint(self, binding: Binding) -> bool:
        return True

    def redraw_countdowns(self) -> None:
        """Redraw whatever displays the time until the cache expires. Called every second while that time changes."""

    def on_resize(self) -> None:
        self.redraw_screen()

    def on_screen_resume(self) -> None:
        self.redraw_screen()

    def on_row_list_moved(self) -> None:
        self.redraw_screen()


class TextScreen(PaneScreen):
    """A screen whose body is scrollable text."""

    AUTO_FOCUS = "VerticalScroll"

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id)
        self._canvas = Canvas()

    def render_body(self, width: int) -> list[Line]:
        raise NotImplementedError

    def compose_body(self) -> Iterable[Widget]:
        return [VerticalScroll(self._canvas)]

    def draw_body(self, size: Size) -> None:
        self._canvas.draw_lines(lambda: self.render_body(min(MAX_TEXT_WIDTH, size.width - 1)))
        self._canvas.styles.height = len(self._canvas.lines)


def cycle_choice[Choice](choices: list[Choice], current: Choice, offset: int = 1) -> Choice:
    """Return the choice `offset` positions after `current`, wrapping around at either end."""
    return choices[(choices.index(current) + offset) % len(choices)]
