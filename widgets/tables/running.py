"""The table of running sessions, and the line that tells a lens's user about the most urgent one."""

from collections.abc import Hashable

from msgspec import Struct
from msgspec.structs import replace
from rich.cells import cell_len

from ctxlens_tui.feeds.discovery.running import Attention, RunningSession
from ctxlens_tui.feeds.messages import running
from ctxlens_tui.widgets.screen_bars import STATE_BADGES
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    align_left,
    align_right,
    measure_width,
    render_muted,
    render_strong,
    truncate_end,
)
from ctxlens_tui.widgets.tables.row_list import RowList, TableColumn, render_cells, render_column_headers

COLUMNS = (
    TableColumn("model", 11, 116),
    TableColumn("window", 7, 0, StyleRole.PLAIN),
    TableColumn("turns left", 11, 60, StyleRole.PLAIN),
    TableColumn("cache", 6, 50, StyleRole.PLAIN),
    TableColumn("cost", 9, 78, StyleRole.PLAIN),
)
COLUMNS_BY_ATTENTION = frozendict({Attention.COMPACTION: ("window", "turns left"), Attention.CACHE_EXPIRY: ("cache",)})
STATE_WIDTH, SHORT_STATE_WIDTH, ELAPSED_WIDTH = 19, 9, 6
MIN_LONG_STATE_TABLE_WIDTH = 76
MIN_PADDED_TABLE_WIDTH = 96
MIN_LABEL_WIDTH = 18


class RunningRow(Struct, frozen=True):
    session: RunningSession
    attention: Attention
    cells: dict[str, str]  # by column name


class RunningTable(RowList[RunningRow], can_focus=False):
    """The table of past sessions below it has the focus, and moves the cursor through both."""

    def __init__(self) -> None:
        super().__init__()
        self.cost_header = ""

    def get_row_key(self, item: RunningRow) -> Hashable:
        return item.session.session_id

    def update_rows(self, rows: list[RunningRow]) -> None:
        """Replace the rows, and repaint only those that changed, because this is called every second."""
        if list(map(self.get_row_key, rows)) != list(map(self.get_row_key, self.items)):
            self.set_items(rows)
            return
        previous, self.items = self.items, rows
        for index, row in enumerate(rows):
            if row != previous[index]:
                self.refresh_line(index + 1)

    def render_header(self, width: int) -> Line:
        cells = render_column_headers(_build_columns(width), width, cost=self.cost_header)
        start = align_left("  state", _get_state_width(width)) + align_right("for", ELAPSED_WIDTH)
        return [render_muted(align_left(f"{start}  session", width - measure_width(cells))), *cells]

    def render_row(self, item: RunningRow, width: int) -> Line:
        state, state_width = item.cells["state"], _get_state_width(width)
        badge = STATE_BADGES[item.session.state] if item.session.state else render_muted(state)
        cells = render_cells(_build_columns(width, item.attention), item.cells, width)
        label_width = width - state_width - ELAPSED_WIDTH - measure_width(cells)
        return [
            Span(align_left(state if len(state) <= state_width else badge.text, state_width), badge.colour),
            render_muted(align_right(item.cells["for"], ELAPSED_WIDTH)),
            Span(align_left(f"  {item.cells['session']}", label_width)),
            *cells,
        ]


def _build_columns(table_width: int, attention: Attention = Attention.NONE) -> list[TableColumn]:
    """Return COLUMNS, further apart in a wide table, with those that explain `attention` highlighted."""
    padding = 2 if table_width >= MIN_PADDED_TABLE_WIDTH else 0
    urgent_names = COLUMNS_BY_ATTENTION.get(attention, ())
    return [
        replace(
            column, width=column.width + padding, role=StyleRole.WARNING if column.name in urgent_names else column.role
        )
        for column in COLUMNS
    ]


def _get_state_width(table_width: int) -> int:
    return STATE_WIDTH if table_width >= MIN_LONG_STATE_TABLE_WIDTH else SHORT_STATE_WIDTH


def render_attention_line(
    session: RunningSession, attention: Attention, other_count: int, now: float, width: int
) -> Line:
    """Return one line about `session`, with the key that goes there. `other_count` more sessions need attention."""
    label, reasons = running.format_session_label(session), running.describe_attention(session, attention, now)
    more = f" · {other_count} more" if other_count else ""
    endings = [(reasons[0] + more, " go there"), *((reason + more, " go") for reason in reasons), (reasons[-1], " go")]
    for reason, hint in endings:
        label_width = width - cell_len(f"▲  {reason}  w{hint}")
        if label_width >= min(cell_len(label), MIN_LABEL_WIDTH):
            break
    return [
        Span("▲ ", StyleRole.WARNING),
        render_muted(f"{truncate_end(label, label_width)} {reason}  "),
        render_strong("w"),
        render_muted(hint),
    ]
