"""The Textual app, which connects the session worker to the screens, and the function that runs it."""

import asyncio
import os
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import click
from rich.text import Text
from textual import events
from textual.app import ComposeResult, SystemCommand
from textual.binding import Binding, BindingType
from textual.command import CommandList, CommandPalette
from textual.dom import DOMNode
from textual.screen import Screen
from textual.theme import BUILTIN_THEMES

from ctxlens_tui.app.tui.index_worker import IndexWorker
from ctxlens_tui.app.tui.jobs import AlertDispatcher, BackgroundJobs
from ctxlens_tui.app.tui.quota_tracker import QuotaUseTracker
from ctxlens_tui.app.tui.running_tracker import RunningSessionTracker
from ctxlens_tui.app.tui.screens.base import PaneScreen, ScreenStackApp, StackedScreen
from ctxlens_tui.app.tui.screens.dashboard import DashboardScreen
from ctxlens_tui.app.tui.session_worker import QuotasRead, ReadFailed, SessionWorker, SnapshotRead
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.snapshot import Quota, Snapshot
from ctxlens_tui.feeds.discovery.catalog import PaneLocation
from ctxlens_tui.feeds.discovery.running import RunningSessionScanner
from ctxlens_tui.feeds.readers.source import SessionSource, SessionStatus
from ctxlens_tui.feeds.storage.config import ConfigError, PaneConfig, read_config
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.widgets.charts import plot
from ctxlens_tui.widgets.screen_bars import ESCAPE_KEY_NAME, Notification, format_key
from ctxlens_tui.widgets.spans import StyleRole
lazy from ctxlens_tui.app.tui.screens.browser import BrowserScreen
lazy from ctxlens_tui.app.tui.screens.help import HelpScreen
lazy from ctxlens_tui.app.tui.screens.limits import LimitsScreen
lazy from ctxlens_tui.app.tui.screens.spend import SpendScreen
lazy from ctxlens_tui.app.tui.screens.welcome import WelcomeScreen

LOCAL_FONTS = "Menlo, DejaVu Sans Mono, Consolas, monospace"
INFO_TIMEOUT_SECONDS = 4
WARNING_TIMEOUT_SECONDS = 20
IDLE_REDRAW_TICKS = 15
NO_QUOTAS_MESSAGE = "Limits appear on a subscription, after the first response. $ shows the spend."
READ_FAILURE_KEY = "read failure"  # the `alert_key` of a notification that the next snapshot removes


class PaletteList(CommandList):
    def on_click(self, event: events.Click) -> None:
        """Ignore a click on an option that is still drawn, but that an earlier click or key has removed."""
        if event.style.meta.get("option", 0) >= self.option_count:
            event.prevent_default()


class Palette(CommandPalette, StackedScreen):
    """Textual's command palette, made safe for double clicks."""

    def compose(self) -> ComposeResult:
        for widget in super().compose():
            yield PaletteList() if isinstance(widget, CommandList) else widget


class LensApp(ScreenStackApp, inherit_bindings=False):
    """Owns the workers and the notifications, and handles the keys that work on every screen."""

    TITLE = "ctxlens"
    CSS_PATH = "app.tcss"
    AUTO_FOCUS = None
    BACK_KEY_NAME = ESCAPE_KEY_NAME  # the key that the hints offer for going back
    REQUIRES_TERMINAL = True
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "open_browser", "sessions", tooltip="Browse every session, running ones first"),
        Binding("q,ctrl+c,ctrl+q", "quit", "quit", tooltip="Quit"),
        Binding("u", "toggle_unit", "unit", tooltip="On a subscription, switch between percent of a limit and dollars"),
        Binding("ctrl+p", "command_palette", "commands", key_display="^p", tooltip="Find any command", priority=True),
        Binding("question_mark,f1", "help", "help", key_display="?", tooltip="Help on every key and figure"),
        Binding("r", "count_tokens", show=False, tooltip="Get exact token counts from Claude Code. It sends no prompt"),
        Binding("p", "save_screenshot", show=False, tooltip="Save a picture of the screen in this directory"),
        Binding("w", "go_to_attention", show=False, tooltip="Go to the session that needs attention"),
        Binding("d", "toggle_dark", show=False, tooltip="Switch between dark and light"),
    ]

    def __init__(
        self,
        session_worker: SessionWorker,
        config: PaneConfig,
        clock: Callable[[], float] = time.time,
        *,
        run_catch_up: bool = False,
        screen_name: str = "",
        opens_on_history: bool = False,
    ) -> None:
        """Raise ConfigError if `config.theme` is unknown. `run_catch_up` enables updates of other sessions' digests.

        `screen_name` is passed to `show_named_screen`. With `opens_on_history`, the browser covers a session that
        is not live, until one starts.
        """
        if config.theme not in BUILTIN_THEMES:
            config_path = session_worker.app_paths.config_path
            raise ConfigError(f"{config_path}: theme: choose one of {', '.join(BUILTIN_THEMES)}")
        super().__init__()
        self.theme = config.theme
        self.app_paths = session_worker.app_paths
        self.session_worker = session_worker
        self.clock = clock
        self.prefers_quota = config.unit == "quota"  # it has no effect without a subscription
        self.dashboard = DashboardScreen(session_worker)
        self.quotas: tuple[Quota, ...] = ()  # always current, unlike those of a snapshot
        self.notifications: list[Notification] = []
        self.jobs = BackgroundJobs(self, run_catch_up=run_catch_up)
        self.alert_dispatcher = AlertDispatcher(self, config.alerts)
        self.quota_use_tracker = QuotaUseTracker(self)
        self.index_worker = IndexWorker(self)
        self.running_tracker = RunningSessionTracker(self, config.alerts)
        self._palette_parent: Screen[Any] | None = None
        self._pending_screen_name = screen_name
        self._opens_on_history = opens_on_history
        self._history_screen: BrowserScreen | None = None
        self._covered_session_id = ""  # of the lens below `_history_screen`
        self._is_session_loaded = False
        self._tick_count = 0
        self._cache_seconds_left: float | None = None

    @property
    def is_subscriber(self) -> bool:
        """Whether the open session's login is known to have a subscription."""
        snapshot = self.dashboard.snapshot
        return snapshot is not None and snapshot.has_subscription

    def get_default_screen(self) -> DashboardScreen:
        return self.dashboard

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        """Yield a palette command for each active binding of `screen` that has a tooltip."""
        by_action = {active.binding.action: active for active in reversed(screen.active_bindings.values())}
        for node, binding, _, _ in reversed(by_action.values()):
            if binding.tooltip and binding.action != "command_palette":
                callback = partial(self._run_palette_command, binding.action, node)
                yield SystemCommand(binding.tooltip, format_key(binding, self.BACK_KEY_NAME), callback)

    async def _run_palette_command(self, action: str, node: DOMNode) -> None:
        """Run `action` once, however often Enter was pressed, and only on the screen that it was listed for."""
        parent, self._palette_parent = self._palette_parent, None
        if parent is self.top_screen:
            await self.run_action(action, node)

    def export_screenshot(self, *, title: str | None = None, simplify: bool = False) -> str:
        return remove_external_resources(super().export_screenshot(title=title, simplify=simplify))

    def on_mount(self) -> None:
        self.session_worker.start_thread(self.post_message)
        self.set_interval(1, self._handle_tick)

    def on_unmount(self) -> None:
        self.jobs.stop_processes()
        self.running_tracker.stop_thread()
        self.session_worker.stop_thread()

    def show_notification(
        self, message: str, title: str = "", role: StyleRole = StyleRole.STRONG, alert_key: str = ""
    ) -> None:
        """Show `message` above the key bar until it times out. Thread-safe."""
        timeout_seconds = INFO_TIMEOUT_SECONDS if role is StyleRole.STRONG else WARNING_TIMEOUT_SECONDS
        expires_at = time.monotonic() + timeout_seconds
        self.call_later(
            self._add_notification, Notification(text.sanitize_line(message), title, role, alert_key, expires_at)
        )

    @contextmanager
    def report_errors(self, title: str) -> Iterator[None]:
        """Show any exception in the block as a notification, because a worker would otherwise fail silently."""
        try:
            yield
        except Exception as error:
            self.show_notification(text.describe_error(error), title, StyleRole.ERROR)

    def remove_notifications(self, should_remove: Callable[[Notification], bool]) -> None:
        if any(map(should_remove, self.notifications)):
            self.notifications = [
                notification for notification in self.notifications if not should_remove(notification)
            ]
            self.redraw_screen()

    def redraw_screen(self) -> None:
        if isinstance(screen := self.top_screen, PaneScreen):
            screen.redraw_screen()

    def _add_notification(self, notification: Notification) -> None:
        """Append `notification`, replacing any that has the same text."""
        others = [other for other in self.notifications if other.full_text != notification.full_text]
        self.notifications = [*others, notification]
        self.redraw_screen()

    def on_quota_use_tracker_computed(self, message: QuotaUseTracker.Computed) -> None:
        self.quota_use_tracker.apply_result(message)
        self.redraw_screen()

    def on_running_session_tracker_changed(self, message: RunningSessionTracker.Changed) -> None:
        self.running_tracker.apply_result(message)
        self._update_running_sessions()

    def _update_running_sessions(self) -> None:
        if self.running_tracker.has_result:
            self.alert_dispatcher.check_waiting_alerts(self.running_tracker.sessions)
        if isinstance(screen := self.top_screen, PaneScreen):
            screen.redraw_clocks()

    def on_quotas_read(self, message: QuotasRead) -> None:
        self.quotas = message.quotas
        self.alert_dispatcher.check_quota_alerts(message.login, message.quotas)
        if not self.dashboard.is_shown:  # the dashboard is redrawn by the snapshot that follows
            self.redraw_screen()

    def on_read_failed(self, message: ReadFailed) -> None:
        self.show_notification(message.reason, "Reading failed", StyleRole.ERROR, READ_FAILURE_KEY)

    async def on_snapshot_read(self, message: SnapshotRead) -> None:
        snapshot, previous = message.snapshot, self.dashboard.snapshot
        self.remove_notifications(lambda notification: notification.alert_key == READ_FAILURE_KEY)
        self.dashboard.show_snapshot(snapshot)
        self.quota_use_tracker.handle_snapshot(message.session_key)
        if snapshot:
            self.alert_dispatcher.check_alerts(snapshot)
        # A repeated payload adds no request, so it does not count as activity.
        if not (snapshot and previous and snapshot.total_request_count == previous.total_request_count):
            self.jobs.postpone_catch_up()
        await self._update_welcome_screen(snapshot)
        if not self._is_session_loaded and (snapshot is None or message.session_key):
            self._is_session_loaded = True
            await self.show_named_screen(self._pending_screen_name)
        if self._opens_on_history and (snapshot is None or message.session_key):
            await self._update_history_screen(snapshot)
        if not self.session_worker.first_paint.is_set():
            self.call_after_refresh(self._handle_first_paint)

    async def show_named_screen(self, name: str) -> None:
        """Replace the open screens with the one that `/ctxlens NAME` opens. Ignore any other `name`.

        It is deferred until the session is loaded, because a screen's first query depends on the login and its quotas.
        """
        if not self._is_session_loaded:
            self._pending_screen_name = name
        elif screen := _create_named_screen(name):
            for open_screen in self.screen_stack[1:]:
                self.close_screen(open_screen)
            await self.open_screen(screen)
            if isinstance(screen, LimitsScreen) and not self.quotas:
                self.show_notification(NO_QUOTAS_MESSAGE, role=StyleRole.WARNING)

    def _handle_first_paint(self) -> None:
        self.session_worker.first_paint.set()
        self.run_worker(self._load_charts, thread=True, exit_on_error=False)
        self.running_tracker.start_thread()
        self.quota_use_tracker.start_first_job()

    def _load_charts(self) -> None:
        plot.load_plotext()
        self.call_later(self.redraw_screen)

    async def _update_welcome_screen(self, snapshot: Snapshot | None) -> None:
        """Open the welcome screen if `snapshot` is None. Otherwise close it, with every screen above it."""
        if snapshot is None and len(self.screen_stack) == 1:
            await self.open_screen(WelcomeScreen(self.app_paths))
        elif snapshot is not None and any(screen.id == "welcome" for screen in self.screen_stack):
            for screen in self.screen_stack[1:]:
                self.close_screen(screen)

    async def _update_history_screen(self, snapshot: Snapshot | None) -> None:
        """Open the browser over the first snapshot unless it is live. Close it when a session starts or resumes."""
        covered_id = self._covered_session_id = self._covered_session_id or (snapshot.session_id if snapshot else "")
        if snapshot is None or snapshot.status is SessionStatus.LIVE or snapshot.session_id != covered_id:
            self._opens_on_history = False
            if self._history_screen and not self._history_screen.has_input:
                self.close_screen(self._history_screen)
        elif self._history_screen is None:
            self._history_screen = BrowserScreen()
            await self.open_screen(self._history_screen, self.dashboard)

    def _handle_tick(self) -> None:
        """Run the periodic tasks. Called once a second."""
        if self.REQUIRES_TERMINAL and not self.is_headless and not os.isatty(0):
            self.exit()  # the terminal hung up without a signal, and Textual would read EOF in an infinite loop
        self._tick_count += 1
        self.remove_notifications(lambda notification: notification.expires_at < time.monotonic())
        if self._tick_count % IDLE_REDRAW_TICKS == 0:
            self.redraw_screen()
        self._update_countdown()
        self._update_running_sessions()
        self.jobs.handle_tick()
        self.quota_use_tracker.handle_tick()

    def _update_countdown(self) -> None:
        """Check the alerts and redraw the cache's countdown, if the time until the cache expires has changed."""
        snapshot = self.dashboard.snapshot
        seconds_left = (
            snapshot.cache.get_seconds_left(self.clock()) if snapshot and snapshot.cursor_index is None else None
        )
        if snapshot and seconds_left != self._cache_seconds_left:
            self.alert_dispatcher.check_alerts(snapshot)
            if isinstance(screen := self.top_screen, PaneScreen):
                screen.redraw_countdowns()
        self._cache_seconds_left = seconds_left

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "open_limits":
            return self.is_subscriber
        if action == "go_to_attention":
            return isinstance(self.top_screen, PaneScreen)
        if action == "toggle_unit":
            return isinstance(screen := self.top_screen, PaneScreen) and screen.can_switch_unit
        return action not in ("open_browser", "count_tokens") or self.dashboard.is_shown

    async def action_command_palette(self) -> None:  # type: ignore[override]
        if not isinstance(self.screen, Palette):
            self._palette_parent = self.screen
            await self.open_screen(Palette())

    async def action_help(self) -> None:
        await self.open_screen(HelpScreen())

    async def action_open_browser(self) -> None:
        await self.open_screen(BrowserScreen())

    async def action_open_spend(self) -> None:
        await self.open_screen(SpendScreen())

    async def action_open_limits(self) -> None:
        """Replace the browser or the spend screen, as only one screen at a time can use the index worker."""
        for screen in self.screen_stack[1:]:
            self.close_screen(screen)
        await self.open_screen(LimitsScreen())

    def action_go_to_attention(self) -> None:
        if sessions := self.running_tracker.list_needing_attention():
            self.running_tracker.go_to_session(sessions[0], opens_lens=self.dashboard.is_shown)
        else:
            self.show_notification("No other session needs attention.")

    def action_toggle_unit(self) -> None:
        self.prefers_quota = not self.prefers_quota
        self.quota_use_tracker.apply_unit()
        if isinstance(screen := self.top_screen, PaneScreen):
            screen.handle_unit_change()

    def action_count_tokens(self) -> None:
        self.jobs.request_exact_count()

    def action_save_screenshot(self) -> None:
        try:
            self.show_notification(f"Saved {self.save_screenshot(path=os.getcwd())}")
        except OSError as error:
            self.show_notification(f"Cannot save a picture here: {text.describe_error(error)}", role=StyleRole.ERROR)

    def _fatal_error(self) -> None:
        """Exit with only the stack frames and the exception's type.

        This overrides Textual's report, which prints local variables that may hold text from the conversation.
        """
        frames = "".join(traceback.format_tb(self._exception.__traceback__)) if self._exception else ""
        self.panic(Text(f"{frames}{type(self._exception).__name__}"))


def _create_named_screen(name: str) -> PaneScreen | None:
    match name:
        case "spend" | "advice":
            return SpendScreen(show_advice=name == "advice")
        case "limits":
            return LimitsScreen()
        case "sessions":
            return BrowserScreen()
    return None


def remove_external_resources(svg: str) -> str:
    """Return `svg` without web fonts or the generator's link, using LOCAL_FONTS instead."""
    svg = re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL)
    # These fonts draw braille wider than a space, which would skew the chart's rows.
    svg = re.sub(r">[^<>]*[\u2801-\u28ff][^<>]*<", lambda row: row[0].replace("&#160;", "\u2800"), svg)
    return svg.replace("Fira Code, monospace", LOCAL_FONTS)


def run_pane(
    app_paths: AppPaths, target: SessionSource | PaneLocation, *, run_catch_up: bool, screen_name: str = ""
) -> None:
    """Run the pane on `target`, then exit the process. Raise ClickException if the configuration is invalid."""
    has_no_target = isinstance(target, PaneLocation) and not (target.is_caller_pane or screen_name)
    try:
        app = LensApp(
            SessionWorker(app_paths, target),
            read_config(app_paths),
            run_catch_up=run_catch_up,
            screen_name=screen_name,
            opens_on_history=has_no_target and not RunningSessionScanner(app_paths).list_sessions(time.time()),
        )
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    run_until_exit(app)


def run_until_exit(app: LensApp) -> None:
    """Run `app`, then exit the process with its return code."""
    asyncio.run(_run_app(app))
    sys.exit(app.return_code)


async def _run_app(app: LensApp) -> None:
    """Run `app`, and shut it down cleanly on SIGTERM or on SIGHUP, which tmux sends when it closes a pane."""
    if sys.platform != "win32":
        for signal_number in (signal.SIGHUP, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, app.exit)
    await app.run_async()
