"""The main screen: the views of one session, and the keys that switch views and navigate its history."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from msgspec.structs import replace
from textual import on
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.widget import Widget
lazy from textual.widgets import Input

from ctxlens_tui.app.tui.screens.base import PaneScreen, cycle_choice
from ctxlens_tui.app.tui.screens.detail import DetailScreen
from ctxlens_tui.app.tui.session_worker import NavigationEntry, NavigationStack, SessionWorker
from ctxlens_tui.feeds.analysis.cursor import CursorStop
from ctxlens_tui.feeds.analysis.outline import OutlineOrder, OutlineQuery, OutlineRow, RowLevel
from ctxlens_tui.feeds.analysis.snapshot import Snapshot, SnapshotOptions, Subagent, Turn
from ctxlens_tui.feeds.messages.notes import NO_QUOTA_USE_MESSAGE
from ctxlens_tui.feeds.session import inspection
from ctxlens_tui.feeds.timeline.requests import CacheMiss
from ctxlens_tui.widgets.charts.requests import CacheUsageChart, TimelineChart, WindowChart
from ctxlens_tui.widgets.layout import Column, PanelLayout, Spacer, ViewModel
from ctxlens_tui.widgets.panels.cache import (
    CachePanel,
    CacheStatisticsPanel,
    MissCausesPanel,
    MissExplanation,
    MissTable,
)
from ctxlens_tui.widgets.panels.headroom import HeadroomPanel, SuggestionPanel, SummaryPanel
from ctxlens_tui.widgets.panels.notes import ContentsHeading, DetailsPanel, FindingsPanel, NotesPanel
from ctxlens_tui.widgets.panels.quotas import QuotaPanel
from ctxlens_tui.widgets.panels.window import LargestItemsPanel, WindowPanel
from ctxlens_tui.widgets.screen_bars import render_current_title, render_historical_title
from ctxlens_tui.widgets.spans import Line, render_strong
from ctxlens_tui.widgets.tables.agents import AgentDetailsPanel, AgentsHeading, AgentTable
from ctxlens_tui.widgets.tables.contents import ContentsTable
from ctxlens_tui.widgets.tables.row_list import RowList
from ctxlens_tui.widgets.tables.turns import TURN_SORT_KEYS, TurnDetailsPanel, TurnsHeading, TurnTable
lazy from ctxlens_tui.app.tui.screens.search_box import SearchBox

MIN_TWO_COLUMN_WIDTH = 100
MIN_THREE_COLUMN_WIDTH = 150
MAX_THREE_COLUMN_HEIGHT = 20
PLAYBACK_INTERVAL_SECONDS = 0.6
SEARCHABLE_VIEWS = ("contents", "turns")


def _compute_sidebar_width(size: Size) -> int:
    """Return the width of a column of text beside a chart."""
    return min(66, size.width * 46 // 100)


def build_lens_view() -> PanelLayout[ViewModel]:
    window, largest_items = WindowPanel(), LargestItemsPanel()
    first_spacer, second_spacer = Spacer(), Spacer()
    growth = (HeadroomPanel(), WindowChart())
    costs = (CachePanel(), SuggestionPanel(), SummaryPanel(), QuotaPanel(), NotesPanel())

    def build_columns(size: Size) -> list[Column]:
        if size.width < MIN_TWO_COLUMN_WIDTH:
            return [Column((window, first_spacer, *growth, second_spacer, *costs))]
        if size.width >= MIN_THREE_COLUMN_WIDTH and size.height <= MAX_THREE_COLUMN_HEIGHT:
            right_column = Column((*costs, largest_items), size.width * 27 // 100)
            return [Column((window,), size.width * 3 // 10), Column(growth), right_column]
        return [Column((window, largest_items, first_spacer, *costs), _compute_sidebar_width(size)), Column(growth)]

    return PanelLayout(window, largest_items, first_spacer, second_spacer, *growth, *costs, build_columns=build_columns)


def build_contents_view() -> PanelLayout[ViewModel]:
    contents = (ContentsHeading(), ContentsTable())
    sidebar = (FindingsPanel(), NotesPanel())

    def build_columns(size: Size) -> list[Column]:
        if size.width < MIN_THREE_COLUMN_WIDTH:
            return [Column((*contents, *sidebar))]
        return [Column(contents), Column(sidebar, size.width // 4, is_optional=True)]

    return PanelLayout(*contents, *sidebar, build_columns=build_columns)


def build_cache_view() -> PanelLayout[ViewModel]:
    table, spacer = MissTable(), Spacer()
    hits = (CacheStatisticsPanel(), CacheUsageChart())
    misses = (MissCausesPanel(), table, MissExplanation(table))

    def build_columns(size: Size) -> list[Column]:
        if size.width < MIN_TWO_COLUMN_WIDTH:
            return [Column((*hits, spacer, *misses))]
        return [Column(hits), Column(misses, _compute_sidebar_width(size))]

    return PanelLayout(*hits, spacer, *misses, build_columns=build_columns)


def build_agents_view() -> PanelLayout[ViewModel]:
    table = AgentTable()
    return PanelLayout(AgentsHeading(), table, AgentDetailsPanel(table))


def build_details_view() -> PanelLayout[ViewModel]:
    return PanelLayout(DetailsPanel(), NotesPanel(include_all=True))


def build_turns_view() -> PanelLayout[ViewModel]:
    table = TurnTable()
    return PanelLayout(TurnsHeading(table), table, TurnDetailsPanel(table))


VIEW_BUILDERS = frozendict(
    lens=build_lens_view,
    contents=build_contents_view,
    cache=build_cache_view,
    agents=build_agents_view,
    details=build_details_view,
    turns=build_turns_view,
)


def _build_hidden_binding(
    keys: str, action: str, tooltip: str, key_display: str | None = None, *, priority: bool = False
) -> Binding:
    """Return a binding that is listed in the help and the palette, but not in the key bar."""
    return Binding(keys, action, show=False, key_display=key_display, tooltip=tooltip, priority=priority)


class DashboardScreen(PaneScreen):
    # In descending order of priority for the key bar.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "show_view('lens')", "lens", tooltip="Context usage, turns left and the cache at a glance"),
        Binding("slash", "open_search", "filter", key_display="/", tooltip="Filter the list"),
        Binding("o", "cycle_order", "sort", tooltip="Change the sort order"),
        Binding("2", "show_view('contents')", "contents", tooltip="Everything in the context window"),
        Binding("3", "show_view('cache')", "cache", tooltip="Cache usage of every request, and every miss"),
        Binding("6", "show_view('turns')", "turns", tooltip="Each turn's prompt, tokens and cost"),
        Binding("left", "move_cursor('turn', -1)", "past", key_display="←→", tooltip="Previous turn, with ←"),
        Binding(
            "dollar_sign",
            "app.open_spend",
            "spend",
            key_display="$",
            tooltip="Spend across sessions, and how to reduce it",
        ),
        Binding("l", "app.open_limits", "limits", tooltip="What used a subscription's weekly and five-hour limits"),
        Binding("4", "show_view('agents')", "agents", tooltip="Each subagent's context and cost"),
        Binding("t", "toggle_turn_filter", "this turn", tooltip="List what this turn added"),
        Binding("5", "show_view('details')", "details", tooltip="Session details, and notes on its figures"),
        _build_hidden_binding("tab", "cycle_view(1)", "Next view", "Tab", priority=True),
        _build_hidden_binding("shift+tab", "cycle_view(-1)", "Previous view", "⇧Tab", priority=True),
        _build_hidden_binding("enter", "open_compaction", "Details of the last compaction", "Enter"),
        _build_hidden_binding("right", "move_cursor('turn', 1)", "Next turn", "→"),
        _build_hidden_binding("comma,shift+left", "move_cursor('request', -1)", "Previous request", ","),
        _build_hidden_binding("full_stop,shift+right", "move_cursor('request', 1)", "Next request", "."),
        _build_hidden_binding("m", "move_cursor('miss', 1)", "Next cache miss"),
        _build_hidden_binding("M", "move_cursor('miss', -1)", "Previous cache miss"),
        _build_hidden_binding("c", "move_cursor('compaction', 1)", "Next compaction"),
        _build_hidden_binding("C", "move_cursor('compaction', -1)", "Previous compaction"),
        _build_hidden_binding("b", "move_cursor('biggest', 1)", "The turn that grew the most"),
        _build_hidden_binding("home", "move_cursor('start', 1)", "First request", "Home"),
        _build_hidden_binding("end", "move_cursor('end', 1)", "Latest request", "End"),
        _build_hidden_binding("space", "toggle_playback", "Replay the session, or pause", "Space"),
        _build_hidden_binding(
            "escape", "go_back", "Clear the filter, or leave the view, the past or a subagent", "Esc"
        ),
    ]

    def __init__(self, session_worker: SessionWorker) -> None:
        super().__init__()
        self.snapshot: Snapshot | None = None
        self.view_name = "lens"
        self.current_action = "show_view('lens')"
        self._session_worker = session_worker
        self._views = {"lens": build_lens_view()}  # the others are built when first shown
        self._outline_query = OutlineQuery()
        self._is_playing = False

    @property
    def _current_view(self) -> PanelLayout[ViewModel]:
        return self._views[self.view_name]

    @property
    def _current_table(self) -> RowList[Any] | None:
        return next((widget for widget in self._current_view.widgets if isinstance(widget, RowList)), None)

    @property
    def _search_text(self) -> str:
        if isinstance(table := self._current_table, TurnTable):
            return table.search_text
        return self._outline_query.filter_text if self.view_name == "contents" else ""

    @property
    def _is_filtered_by_turn(self) -> bool:
        return self.view_name == "contents" and self._outline_query.turn_only

    @property
    def can_go_back(self) -> bool:
        """Whether `action_go_back` has a view, a cursor position or a subagent to leave."""
        snapshot = self.snapshot
        return self.view_name != "lens" or bool(snapshot and (snapshot.parent_id or snapshot.cursor_index is not None))

    def compose_body(self) -> Iterable[Widget]:
        return self._views.values()

    def on_mount(self) -> None:
        self._playback_timer = self.set_interval(
            PLAYBACK_INTERVAL_SECONDS, lambda: self._move_cursor(CursorStop.TURN, 1), pause=True
        )

    def show_snapshot(self, snapshot: Snapshot | None) -> None:
        """Display `snapshot`, and stop the playback if it has reached the latest request."""
        was_historical = self.snapshot is not None and self.snapshot.cursor_index is not None
        if was_historical and snapshot and snapshot.cursor_index is None:
            self._set_playing(False)
        self.snapshot = snapshot
        if self.is_shown:
            self.redraw_screen()

    def render_title(self, width: int) -> Line:
        if self.snapshot is None:
            return [render_strong("ctxlens")]
        if self.snapshot.cursor_index is None:
            return render_current_title(self.snapshot, width)
        return render_historical_title(self.snapshot, self.app.clock(), width, is_playing=self._is_playing)

    def draw_body(self, size: Size) -> None:
        if self.snapshot:
            self._current_view.draw_widgets(self._build_view_model(self.snapshot), size)

    def redraw_countdowns(self) -> None:
        if self.snapshot and not self._current_view.redraw_countdowns(self._build_view_model(self.snapshot)):
            self.redraw_screen()

    def handle_unit_change(self) -> None:
        """The session worker posts a snapshot in the new unit. Explain it if the unit cannot change."""
        tracker = self.app.quota_use_tracker
        if tracker.has_result and tracker.quota_use is None:
            self.app.show_notification(NO_QUOTA_USE_MESSAGE)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return action != "cycle_order" or self.view_name in SEARCHABLE_VIEWS

    def should_show_hint(self, binding: Binding) -> bool:
        return binding.action != "open_search" or self.view_name in SEARCHABLE_VIEWS

    async def action_show_view(self, name: str) -> None:
        with self.app.batch_update():
            self._current_view.display = False
            if name not in self._views:
                self._views[name] = VIEW_BUILDERS[name]()
                await self.mount_in_body(self._views[name])
            self.view_name, self.current_action = name, f"show_view('{name}')"
            self._update_snapshot_options()
            self._current_view.display = True
            self.set_focus(self._current_table, scroll_visible=False)
            self.redraw_screen()

    async def action_cycle_view(self, offset: int) -> None:
        await self.action_show_view(cycle_choice(list(VIEW_BUILDERS), self.view_name, offset))

    def action_move_cursor(self, target: str, direction: int) -> None:
        self._set_playing(False)
        snapshot = self.snapshot
        if snapshot and snapshot.cursor_index is None:
            events_by_target = {"miss": snapshot.cache.misses, "compaction": snapshot.compactions}
            if target in events_by_target and not events_by_target[target]:
                label = "cache miss" if target == "miss" else target
                self.app.show_notification(f"This session has had no {label}.")
        self._move_cursor(CursorStop(target), direction)

    @on(TimelineChart.Clicked)
    def select_clicked_request(self, message: TimelineChart.Clicked) -> None:
        self._session_worker.update_navigation(
            lambda stack: stack.set_cursor(message.request_index, by_turn=message.by_turn)
        )

    def action_toggle_playback(self) -> None:
        if self.snapshot and self.snapshot.requests:
            if self.snapshot.cursor_index is None and not self._is_playing:
                self._move_cursor(CursorStop.START, 1)
            self._set_playing(not self._is_playing)
            self.redraw_screen()

    async def action_toggle_turn_filter(self) -> None:
        query = self._outline_query
        self._outline_query = OutlineQuery(query.order, query.filter_text, turn_only=not self._is_filtered_by_turn)
        await self.action_show_view("contents")
        self._reset_table()

    async def show_turn(self, *, is_miss: bool) -> None:
        """Show the items that the selected turn added, or the cache view if `is_miss`."""
        self._outline_query = OutlineQuery(turn_only=not is_miss)
        await self.action_show_view("cache" if is_miss else "contents")
        self._reset_table()

    def action_cycle_order(self) -> None:
        if isinstance(table := self._current_table, TurnTable):
            table.sort_and_filter(cycle_choice(list(TURN_SORT_KEYS), table.sort_key), table.search_text)
        else:
            order = cycle_choice(list(OutlineOrder), self._outline_query.order)
            self._outline_query = replace(self._outline_query, order=order)
        self._reset_table()

    async def action_open_search(self) -> None:
        await self.action_show_view(self.view_name if self.view_name in SEARCHABLE_VIEWS else "contents")
        await SearchBox(self._search_text, self._current_table, self.app.BACK_KEY_NAME).mount_and_focus(self)

    def on_input_changed(self, event: Input.Changed) -> None:
        self._apply_filter(event.value, turn_only=self._outline_query.turn_only)

    async def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        match message.item:
            case OutlineRow() as row:
                self._activate_row(row)
            case CacheMiss() as miss:
                self._open_detail(lambda entry: inspection.inspect_miss(entry.session, miss))
            case Subagent() as agent:
                await self._open_subagent(agent)
            case Turn() as turn:
                self._session_worker.update_navigation(lambda stack: stack.set_cursor(turn.request_index, by_turn=True))
                await self.action_show_view("lens")

    def action_open_compaction(self) -> None:
        self._open_detail(
            lambda entry: inspection.inspect_compaction(entry.session, entry.cursor_index),
            "There has been no compaction so far.",
        )

    async def action_go_back(self) -> None:
        """Undo one level of navigation: first the filter, then the view, then the cursor, then the subagent."""
        if self._search_text or self._is_filtered_by_turn:
            self._apply_filter("", turn_only=False)
        elif self.view_name != "lens":
            await self.action_show_view("lens")
        elif self.snapshot and self.snapshot.parent_id and self.snapshot.cursor_index is None:
            self._session_worker.update_navigation(NavigationStack.pop_subagent)
            await self.action_show_view("agents")
        else:
            self.action_move_cursor(CursorStop.END, 1)

    def _activate_row(self, row: OutlineRow) -> None:
        """Open an item's detail, toggle a group, or reveal the rest of a truncated group."""
        query, groups = self._outline_query, {row.group}
        if row.level == RowLevel.ITEM:
            self._open_detail(lambda entry: inspection.inspect_item(entry.session, entry.cursor_index, row.item_index))
        elif row.level == RowLevel.GROUP:
            self._outline_query = replace(
                query, toggled_groups=query.toggled_groups ^ groups, expanded_groups=query.expanded_groups - groups
            )
        else:
            self._outline_query = replace(query, expanded_groups=query.expanded_groups | groups)
        self._update_snapshot_options()

    def _open_detail(
        self,
        load_detail: Callable[[NavigationEntry], inspection.Inspection | None],
        missing_message: str = "That item is no longer in the context.",
    ) -> None:
        """Call `load_detail` on the session worker's thread. Show its result, or `missing_message` if that is None."""

        def show_detail(entry: NavigationEntry) -> None:
            if detail := load_detail(entry):
                self.app.call_later(self.app.open_screen, DetailScreen(detail, load_detail), self)
            else:
                self.app.show_notification(missing_message)

        self._session_worker.inspect_entry(show_detail)

    async def _open_subagent(self, agent: Subagent) -> None:
        if not agent.is_recorded:
            self.app.show_notification("This subagent's transcript is missing, so it cannot be opened.")
            return
        self._outline_query = OutlineQuery()
        self._session_worker.update_navigation(lambda stack: stack.push_subagent(agent.id))
        await self.action_show_view("lens")

    def _move_cursor(self, target: CursorStop, direction: int) -> None:
        self._session_worker.update_navigation(lambda stack: stack.move_cursor(target, direction))

    def _apply_filter(self, search_text: str, *, turn_only: bool) -> None:
        if isinstance(table := self._current_table, TurnTable):
            table.sort_and_filter(table.sort_key, search_text)
        else:
            self._outline_query = OutlineQuery(self._outline_query.order, search_text, turn_only)
        self._reset_table()

    def _build_view_model(self, snapshot: Snapshot) -> ViewModel:
        """Return the view model of `snapshot`. A historical snapshot is displayed as of its own timestamp."""
        is_historical = snapshot.cursor_index is not None
        now = snapshot.at if is_historical and snapshot.at else self.app.clock()
        return ViewModel(snapshot, now, self.app.quota_use_tracker.shares)

    def _update_snapshot_options(self) -> None:
        """Request the current view's data, and always the lens's, so that switching back to the lens is immediate."""
        outline_query = self._outline_query if self.view_name == "contents" else None
        options = SnapshotOptions(
            with_history=True, outline_query=outline_query, with_turn_details=self.view_name == "turns"
        )
        self._session_worker.set_snapshot_options(options)

    def _reset_table(self) -> None:
        """Apply the current filter and order, and select the first row."""
        self._update_snapshot_options()
        if table := self._current_table:
            table.action_move(-table.cursor)

    def _set_playing(self, is_playing: bool) -> None:
        self._is_playing = is_playing
        if is_playing:
            self._playback_timer.reset()
        else:
            self._playback_timer.pause()
