"""The table of the context window's items, by group."""

from collections.abc import Hashable

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.outline import Outline, OutlineRow, RowLevel
from ctxlens_tui.feeds.messages import phrases
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.widgets.layout import Filler, Priority, ViewModel
from ctxlens_tui.widgets.screen_bars import get_back_key_name
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    align_left,
    measure_width,
    render_bar,
    render_muted,
    render_strong,
    truncate_middle,
)
from ctxlens_tui.widgets.tables.row_list import RowList, TableColumn, render_cells, render_column_headers

COLUMNS = (
    TableColumn("tokens", 7, role=StyleRole.PLAIN),
    TableColumn("share", 6, 72),
    TableColumn("turn", 5),
    TableColumn("cache reads", 13, 56),
)
MCP_TOOL_PREFIX = "mcp__"
MIN_CARRIED_PERCENT = 0.05  # most items cost less, and a column of `<0.1%` would hide the rest
MIN_WIDTH_FOR_BAR = 56
BAR_WIDTH_DIVISOR = 7


class ContentsTable(Filler[ViewModel], RowList[OutlineRow]):
    def __init__(self) -> None:
        super().__init__()
        self._outline: Outline | None = None
        self._unit = Unit.USD
        self._estimated_kinds: set[str] = set()
        self._used_tokens = self._max_row_tokens = 1

    def request_heights(self, view_model: ViewModel) -> dict[Priority, int]:
        return {Priority.REQUIRED: 4, Priority.HIGH: 9, Priority.NORMAL: 18}

    def draw_content(self, view_model: ViewModel, width: int, height: int) -> None:
        outline, waiting = view_model.snapshot.outline, view_model.snapshot.wait_reason
        self.empty_message = waiting or (
            f"Nothing matches. {get_back_key_name(self.app)} clears the filter." if outline else "reading…"
        )
        if outline and outline is not self._outline:
            self._outline, self._used_tokens = outline, view_model.snapshot.used or 1
            self._unit = view_model.snapshot.unit
            self._estimated_kinds = {category.name for category in view_model.snapshot.categories if category.estimated}
            self._max_row_tokens = max((row.tokens for row in outline.rows), default=1)
            self.set_items(outline.rows)

    def should_open_on_first_click(self, item: OutlineRow) -> bool:
        return item.level != RowLevel.ITEM

    def get_row_key(self, item: OutlineRow) -> Hashable:
        return item.level, item.group, item.item_index if item.level == RowLevel.ITEM else None

    def render_header(self, width: int) -> Line:
        numeric_cells = render_column_headers(COLUMNS, width)
        return [
            render_muted(
                align_left(
                    f"by {self._outline.query.order}" if self._outline else "", width - measure_width(numeric_cells)
                )
            ),
            *numeric_cells,
        ]

    def render_row(self, item: OutlineRow, width: int) -> Line:
        cells = {
            "tokens": phrases.mark_estimated(text.format_tokens(item.tokens), item.kind in self._estimated_kinds),
            "share": f"{item.tokens / self._used_tokens:.1%}".replace("100.0", "100"),
            "turn": str(item.turn or "") if item.level == RowLevel.ITEM else "",
            "cache reads": _format_carried_cost(item.carried_cost, self._unit),
        }
        numeric_cells = render_cells(COLUMNS, cells, width)
        if width >= MIN_WIDTH_FOR_BAR:
            numeric_cells = [
                Span(" "),
                *render_bar(item.tokens, self._max_row_tokens, width // BAR_WIDTH_DIVISOR, item.kind),
                *numeric_cells,
            ]
        return [*_render_label(item, width - measure_width(numeric_cells)), *numeric_cells]


def _format_carried_cost(cost: float | None, unit: Unit) -> str:
    if not cost or (unit is not Unit.USD and cost < MIN_CARRIED_PERCENT):
        return ""
    return format_cost(cost, unit) if unit is Unit.USD else f"{format_cost(cost, unit)} {phrases.COST_HEADERS[unit]}"


def _render_label(row: OutlineRow, width: int) -> Line:
    if row.level == RowLevel.GROUP:
        icon = "▾ " if row.is_open else "▸ "
        count = f" {row.count:,}" if row.count > 1 else ""
        name = render_strong(truncate_middle(row.label, width - 2 - len(count)))
        return [Span(icon, row.kind), name, render_muted(align_left(count, width - 2 - measure_width([name])))]
    if row.level == RowLevel.MORE:
        return [render_muted(align_left(f"    {row.count:,} more", width))]
    label = row.label.removeprefix(f"{row.group} ")
    if label.startswith(MCP_TOOL_PREFIX):  # the group already says MCP, so the room goes to the server and the tool
        label = label.removeprefix(MCP_TOOL_PREFIX).replace("__", " ", 1)
    return [Span("    " + align_left(truncate_middle(label, width - 4), width - 4))]
