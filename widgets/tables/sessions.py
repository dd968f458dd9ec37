"""The session browser's table of past sessions."""

from collections.abc import Hashable

from ctxlens_tui.feeds.index.summary import SessionSummary
from ctxlens_tui.feeds.messages import phrases, sessions
from ctxlens_tui.widgets.spans import Line, Span, StyleRole, align_left, measure_width, render_muted
from ctxlens_tui.widgets.tables.row_list import RowList, TableColumn, render_cells, render_column_headers
from ctxlens_tui.widgets.tables.running import RunningTable

COLUMNS = (
    TableColumn("model", 12, 106),
    TableColumn("active", 10, 48),
    TableColumn("turns", 7, 72),
    TableColumn("peak", 6, 58),
    TableColumn("compactions", 13, 118),
    TableColumn("cache hit", 11, 86),
    TableColumn("misses", 8, 96),
    TableColumn("cost", 9, 0, StyleRole.PLAIN),
)
MIN_ALL_COLUMNS_WIDTH = max(column.min_table_width for column in COLUMNS)


class SessionTable(RowList[SessionSummary]):
    """Its cursor continues upwards into `running_table`, so that the two are one list to the keys."""

    def __init__(self, running_table: RunningTable) -> None:
        super().__init__()
        self.now, self.cost_header = 0.0, ""
        self._running_table = running_table
        self.sibling, running_table.sibling = running_table, self

    def get_row_key(self, item: SessionSummary) -> Hashable:
        return item.session_id

    def action_move(self, row_offset: int) -> None:
        running_count = len(self._running_table.items)
        index = row_offset + (running_count + self.cursor if self.has_cursor else self._running_table.cursor)
        if running_count and (index < running_count or not self.items):
            self._running_table.select_row(index)
        else:
            self.select_row(index - running_count)

    def action_choose(self) -> None:
        if self.has_cursor:
            super().action_choose()
        else:
            self._running_table.action_choose()

    def render_header(self, width: int) -> Line:
        numeric_cells = render_column_headers(COLUMNS, width, cost=self.cost_header)
        return [render_muted(align_left("  session", width - measure_width(numeric_cells))), *numeric_cells]

    def render_row(self, item: SessionSummary, width: int) -> Line:
        cells = sessions.build_session_cells(item, self.now)
        numeric_cells = render_cells(COLUMNS, cells, width)
        name = phrases.join_parts(cells["project"], cells["name"] or cells["session"])
        role = StyleRole.ERROR if item.error_message else StyleRole.PLAIN
        return [Span(align_left(f"  {name}", width - measure_width(numeric_cells)), role), *numeric_cells]
