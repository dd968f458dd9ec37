"""The session browser: the running sessions, most urgent first, above a table of the past ones."""

import time
from collections.abc import Iterable
from functools import partial
from math import inf
from typing import ClassVar

from msgspec.structs import replace
from textual import events, on, work
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Input

from ctxlens_tui.app.tui.index_worker import (
    MIN_PROGRESS_INTERVAL_SECONDS,
    LiveSessions,
    TrackedQuotaUse,
    is_cancelled,
    update_index,
)
from ctxlens_tui.app.tui.screens.base import PaneScreen, cycle_choice
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.feeds.discovery.running import RunningSession, WindowFigures, get_attention, sort_by_urgency
from ctxlens_tui.feeds.index.indexer import SessionIndex
from ctxlens_tui.feeds.index.lookup import SessionLookupError, resolve_session
from ctxlens_tui.feeds.index.summary import SORT_KEYS, SessionSummary, merge_running, select_summaries, sum_summaries
from ctxlens_tui.feeds.messages import usage
from ctxlens_tui.feeds.messages.phrases import join_parts
from ctxlens_tui.feeds.messages.running import build_running_cells, format_counts, format_state
from ctxlens_tui.feeds.messages.sessions import build_session_cells, format_session_totals
from ctxlens_tui.feeds.messages.units import UNIT_SUFFIXES
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.readers.clients import has_state_files
from ctxlens_tui.feeds.readers.source import SessionStatus
from ctxlens_tui.widgets.layout import Canvas
from ctxlens_tui.widgets.panels.quotas import render_title_with_quotas
from ctxlens_tui.widgets.spans import (
    Line,
    StyleRole,
    render_heading,
    render_muted,
    select_fitting,
)
from ctxlens_tui.widgets.tables.row_list import RowList
from ctxlens_tui.widgets.tables.running import RunningRow, RunningTable
from ctxlens_tui.widgets.tables.sessions import MIN_ALL_COLUMNS_WIDTH, SessionTable
lazy from ctxlens_tui.app.tui.screens.search_box import SearchBox

ACTIVE_RESCAN_SECONDS = 2.0  # after a running session has changed
IDLE_RESCAN_SECONDS = 300.0
NO_STATE_RESCAN_SECONDS = 10.0  # only a scan finds the sessions of an old client without a status line
ALL_FIGURES_WIDTH = 84  # of a running session's row, apart from its name
AGE_RESOLUTION_SECONDS = 60
MIN_PAST_ROWS = 3
MIN_HEIGHT_FOR_SPACER = 20
ORDER_LABELS = frozendict(recent="most recent", fill="peak")


class BrowserScreen(PaneScreen):
    AUTO_FOCUS = "SessionTable"
    SHOWS_ATTENTION = False  # the first table has it
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,s", "go_back", "back", key_display="Esc", tooltip="Clear the search, then go back"),
        Binding("slash", "open_search", "search", key_display="/", tooltip="Search the sessions"),
        Binding("w", "go_to_session", "go there", tooltip="Go to a running session's terminal pane"),
        Binding("o", "cycle_order", "sort", tooltip="Change the order of the past sessions"),
        Binding("dollar_sign", "open_spend", "spend", key_display="$", tooltip="What the sessions spent, and on what"),
        Binding("l", "app.open_limits", "limits", tooltip="On a subscription, what used the week and the five hours"),
        Binding("f", "toggle_project_filter", "project", tooltip="Show only the selected session's project"),
    ]

    class SummariesRead(Message):
        """The result of a scan. A partial result has a `progress` message and no `live_snapshots`."""

        def __init__(
            self, summaries: list[SessionSummary], progress: str = "", live_snapshots: dict[str, Snapshot] | None = None
        ) -> None:
            super().__init__()
            self.summaries = summaries
            self.progress = progress
            self.live_snapshots = live_snapshots or {}

    def __init__(self) -> None:
        super().__init__()
        self.summaries: list[SessionSummary] = []
        self.progress = "reading"
        self.has_input = False  # whether a key or a click has arrived
        self._search_text = ""
        self._project_filter = ""
        self._order_name = "recent"
        self._running_table = RunningTable()
        self._table = SessionTable(self._running_table)
        self._past_heading, self._footer = Canvas(), Canvas()
        self._live_sessions = LiveSessions()
        self.live_snapshots: dict[str, Snapshot] = {}
        self._running_sessions: list[RunningSession] = []  # those that `_listed` was merged with
        self._quota_uses: object = None  # those that `_listed` was priced with
        self._listed: list[SessionSummary] = []  # running and past
        self._running_summaries: dict[str, SessionSummary] = {}  # those of `_listed` that run, by session ID
        self._unit = Unit.USD
        self._scanned_at = inf  # on the time.monotonic() clock; infinite during a scan
        self._rescan_seconds = IDLE_RESCAN_SECONDS
        self._has_changes = False  # since the last scan began

    def compose_body(self) -> Iterable[Widget]:
        return self._running_table, self._past_heading, self._table, self._footer

    def on_mount(self) -> None:
        if not has_state_files(self.app.app_paths.claude_directory):
            self._rescan_seconds = NO_STATE_RESCAN_SECONDS
        self.app.running_tracker.start_thread()
        self._update_tables()
        self._start_scan()

    @on(events.Key)
    @on(events.MouseDown)
    def record_input(self) -> None:
        self.has_input = True

    def redraw_clocks(self) -> None:
        if self.app.running_tracker.sessions is not self._running_sessions:
            self._has_changes = True
            self._update_tables()
        elif self.app.quota_use_tracker.uses_by_key is not self._quota_uses:
            self._update_tables()
        else:
            self._update_running_rows()
        for snapshot in self.live_snapshots.values():
            self.app.alert_dispatcher.check_alerts(snapshot)
        if time.monotonic() - self._scanned_at >= (
            ACTIVE_RESCAN_SECONDS if self._has_changes else self._rescan_seconds
        ):
            self._start_scan()

    def _start_scan(self) -> None:
        self._scanned_at, self._has_changes = inf, False
        job = partial(self._read_summaries, self._get_tracked_quota_use(), self.app.running_tracker.sessions)
        self.app.index_worker.submit_job(self, job, "Cannot list the sessions")

    def _get_tracked_quota_use(self) -> TrackedQuotaUse | None:
        """Return None if the open session is displayed in dollars."""
        snapshot, quota_use = self.app.dashboard.snapshot, self.app.quota_use_tracker.quota_use
        if snapshot is None or quota_use is None or not self.app.prefers_quota:
            return None
        return TrackedQuotaUse(snapshot.details.transcript_path, quota_use, self.app.quota_use_tracker.uses_by_key)

    def _read_summaries(
        self, tracked: TrackedQuotaUse | None, running: list[RunningSession], index: SessionIndex
    ) -> None:
        first_report_seconds = MIN_PROGRESS_INTERVAL_SECONDS if self.summaries else 0
        for progress in update_index(index, first_report_seconds, with_usage=False):
            self.post_message(self.SummariesRead(index.list_summaries(self.app.clock()), progress))
        if not is_cancelled():
            now = self.app.clock()
            summaries = list(map(_add_unverified_client, index.list_summaries(now)))
            live_snapshots = self._live_sessions.build_snapshots(
                index, merge_running(summaries, running, now), now, tracked
            )
            self.post_message(self.SummariesRead(summaries, live_snapshots=live_snapshots))

    def on_browser_screen_summaries_read(self, message: SummariesRead) -> None:
        self.summaries, self.progress = message.summaries, message.progress
        if not message.progress:
            self.live_snapshots, self._scanned_at = message.live_snapshots, time.monotonic()
            self.app.quota_use_tracker.include_sessions({summary.key for summary in message.summaries})
        self._update_tables()
        for snapshot in message.live_snapshots.values():
            self.app.alert_dispatcher.check_alerts(snapshot)

    def handle_unit_change(self) -> None:
        self._has_changes = True
        self._update_tables()

    @property
    def _selected_summary(self) -> SessionSummary | None:
        if self._table.has_cursor:
            return self._table.selected
        row = self._running_table.selected
        return self._running_summaries.get(row.session.session_id) if row else None

    def should_show_hint(self, binding: Binding) -> bool:
        return binding.action != "go_to_session" or not self._table.has_cursor

    def render_title(self, width: int) -> Line:
        sessions = [row.session for row in self._running_table.items]
        filters = (text.get_base_name(self._project_filter), f'"{self._search_text}"' if self._search_text else "")
        counts = format_counts(sessions) if sessions else "sessions"
        titles = [join_parts(counts, *filters)]
        if not (sessions or any(filters)) and self.app.running_tracker.has_result:
            titles = ["no session is running", "none running"]
        return render_title_with_quotas([(title, self.progress) for title in titles], self.app.quotas, width)

    def draw_body(self, size: Size) -> None:
        width, running_count = size.width, len(self._running_table.items)
        if self.app.clock() - self._table.now >= AGE_RESOLUTION_SECONDS:
            self._table.now = self.app.clock()
            self._table.refresh()
        order = f"by {ORDER_LABELS.get(self._order_name, self._order_name)}"
        spacer: list[Line] = [[]] if running_count and size.height >= MIN_HEIGHT_FOR_SPACER else []
        self._past_heading.set_lines([*spacer, render_heading("past sessions", [order], width)])
        totals = format_session_totals(sum_summaries(self._listed), self._unit)[0]
        total_heading = render_heading("total", _list_prefixes(totals.split(" · ")), width)
        self._footer.set_lines([*self._render_hidden_columns(size), total_heading])
        for canvas in (self._past_heading, self._footer):
            canvas.styles.height = len(canvas.lines)
        free_height = size.height - len(self._past_heading.lines) - len(self._footer.lines) - MIN_PAST_ROWS
        self._running_table.styles.height = min(running_count + 1, max(2, free_height)) if running_count else 0

    def _render_hidden_columns(self, size: Size) -> list[Line]:
        """Return a line with the selected session's values in the columns that do not fit in `size`, if any."""
        summary, now = self._selected_summary, self.app.clock()
        if summary is None or size.width >= MIN_ALL_COLUMNS_WIDTH:
            return []
        cells = build_session_cells(summary, now)
        counts = [
            text.format_count(count, *nouns)
            for count, *nouns in (
                (summary.turn_count, "turn"),
                (summary.compaction_count, "compaction"),
                (summary.miss_count, "miss", "misses"),
            )
            if count
        ]
        cost = cells["cost"] + ("" if summary.quota_percent is None else UNIT_SUFFIXES[self._unit])
        parts = [cells["model"], *counts]
        if summary.running:
            parts = [format_state(summary.running, now), cost, *parts]
        return [[render_muted(select_fitting(_list_prefixes(parts), size.width))]]

    def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        match message.item:
            case SessionSummary() as summary:
                self._open_session(summary.session_id)
            case RunningRow() as row:
                self._open_running_session(row.session)

    @work(thread=True, exit_on_error=False, group="open")
    def _open_running_session(self, session: RunningSession) -> None:
        self.app.running_tracker.open_lens(session)
        self.app.call_later(self.app.close_screen, self)

    @work(thread=True, exit_on_error=False, group="open")
    def _open_session(self, session_id: str) -> None:
        try:
            source = resolve_session(self.app.app_paths, session_id, is_user_input=False)
        except SessionLookupError:
            self.app.show_notification("That session has just been deleted.", role=StyleRole.WARNING)
        else:
            self.app.session_worker.pin_session(source)
            self.app.call_later(self.app.close_screen, self)

    async def action_open_search(self) -> None:
        await SearchBox(self._search_text, self._table, self.app.BACK_KEY_NAME).mount_and_focus(self)

    def on_input_changed(self, event: Input.Changed) -> None:
        self._search_text = event.value
        self._reset_table()

    async def action_open_spend(self) -> None:
        self.dismiss()
        await self.app.action_open_spend()

    def action_cycle_order(self) -> None:
        self._order_name = cycle_choice(list(SORT_KEYS), self._order_name)
        self._reset_table()

    def action_toggle_project_filter(self) -> None:
        selected = self._selected_summary
        self._project_filter = selected.repository if selected and not self._project_filter else ""
        self._reset_table()

    def action_go_to_session(self) -> None:
        if (summary := self._selected_summary) and summary.running:
            self.app.running_tracker.go_to_session(summary.running, opens_lens=False)
        else:
            self.app.show_notification("Cannot go there: that session has ended.", role=StyleRole.WARNING)

    def action_go_back(self) -> None:
        """Clear the filters, or close the screen if there are none."""
        if self._search_text or self._project_filter:
            self._search_text = self._project_filter = ""
            self._reset_table()
        else:
            self.dismiss()

    def _update_tables(self) -> None:
        table, now, tracked = self._table, self.app.clock(), self._get_tracked_quota_use()
        self._running_sessions = self.app.running_tracker.sessions
        self._quota_uses = self.app.quota_use_tracker.uses_by_key
        self._unit = tracked.quota_use.total_scale.unit if tracked else Unit.USD
        summaries = merge_running(self.summaries, self._running_sessions, now)
        priced = map(tracked.add_total, summaries) if tracked else summaries
        self._listed = select_summaries(priced, self._search_text, self._project_filter, self._order_name)
        self._running_summaries = {summary.session_id: summary for summary in self._listed if summary.running}
        if self._search_text or self._project_filter:
            table.empty_message = f"No past session matches. {self.app.BACK_KEY_NAME} shows them all."
        else:
            table.empty_message = self.progress or "None yet."
        name_width = max((len(summary.project_label + summary.name) for summary in self._listed), default=0)
        content_width = max(MIN_ALL_COLUMNS_WIDTH, name_width + ALL_FIGURES_WIDTH)
        table.now, table.max_content_width, self._running_table.max_content_width = now, content_width, content_width
        table.cost_header = self._running_table.cost_header = usage.COST_HEADERS[self._unit]
        table.set_items([summary for summary in self._listed if not summary.running])
        self._update_running_rows()
        # Until the user moves it, the cursor stays in the first table that has a row.
        has_running = bool(self._running_table.items)
        should_move_up = table.has_cursor and has_running and not (self.has_input and table.items)
        if should_move_up or not (table.has_cursor or has_running):
            self._select_first_row()
        self.redraw_screen()

    def _update_running_rows(self) -> None:
        settings, now = self.app.running_tracker.settings, self.app.clock()
        summaries = self._running_summaries
        sessions = (self._add_figures(summary.running) for summary in summaries.values() if summary.running)
        rows = [
            RunningRow(
                session,
                get_attention(session, settings, now),
                build_session_cells(summaries[session.session_id], now) | build_running_cells(session, now),
            )
            for session in sort_by_urgency(sessions, settings, now)
        ]
        self._running_table.update_rows(rows)

    def _add_figures(self, session: RunningSession) -> RunningSession:
        """Return `session` with the figures of its transcript, if it has no feed."""
        snapshot = self.live_snapshots.get(session.session_id)
        return replace(session, figures=_extract_figures(snapshot)) if snapshot and not session.figures else session

    def _select_first_row(self) -> None:
        self._table.select_row(0)
        if self._running_table.items:
            self._running_table.select_row(0)

    def _reset_table(self) -> None:
        """Apply the current filters and order, and select the first row."""
        self._update_tables()
        self._select_first_row()


def _list_prefixes(parts: list[str]) -> list[str]:
    """Return `parts` joined, and then with one fewer each time."""
    return [join_parts(*parts[:count]) for count in range(len(parts), 0, -1)]


def _add_unverified_client(summary: SessionSummary) -> SessionSummary:
    """Treat a recent session as running if it has no feed and its client is too old to have a state file."""
    if summary.status is SessionStatus.ENDED or summary.origin or has_state_files(summary.profile):
        return summary
    session = RunningSession(
        session_id=summary.session_id, project=summary.project, name=summary.name, since=summary.active_at
    )
    return replace(summary, running=session)


def _extract_figures(snapshot: Snapshot) -> WindowFigures | None:
    limit = snapshot.limit
    if snapshot.used is None:
        return None
    return WindowFigures(
        used=snapshot.used,
        percent=snapshot.percent,
        limit=limit.tokens if limit and not snapshot.overflows else None,
        compacts=limit is None or limit.compacts,
        is_estimated=limit is not None and limit.is_approximate,
        turns_left=snapshot.headroom.turns,
        cache_expires_at=0 if snapshot.cache.is_cold else snapshot.cache.expires_at,
    )
