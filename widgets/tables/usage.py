"""The rows of a usage tree, as the spend and limits screens list them."""

from collections.abc import Hashable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.analysis.usage_tree import EXTERNAL_KEY, MORE_KEY, TreeGrouping, UsageNode, limit_rows
from ctxlens_tui.feeds.cost.charges import CACHE_MISSES, UNRECORDED
from ctxlens_tui.feeds.messages import usage
from ctxlens_tui.feeds.messages.kinds import format_kind
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.messages.usage import UsageNote, get_note_mark
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.transcript.labels import KINDS
from ctxlens_tui.widgets.layout import (
    Filler,
)
from ctxlens_tui.widgets.spans import (
    SWATCH_GLYPH,
    Colour,
    Line,
    Span,
    StyleRole,
    align_left,
    measure_width,
    render_bar,
    render_muted,
    truncate_end,
    truncate_middle,
)
from ctxlens_tui.widgets.tables.row_list import RowList, TableColumn, render_cells, render_column_headers

COST_WIDTH = 8
SHARE_COLUMN = TableColumn("share", 6, 44)
CALLS_COLUMN = TableColumn("calls", 7, 70)
SESSIONS_COLUMN = TableColumn("sessions", 9, 76)
MIN_LABEL_WIDTH = 24  # fits every kind, so that the bars of adjacent tables line up
MIN_WIDTH_FOR_BAR = 56
MIN_BAR_WIDTH = 5
BAR_WIDTH_DIVISOR = 6
# In stacking order, from bottom to top.
KIND_COLOURS: frozendict[str, Colour] = frozendict(
    {
        **{kind.value: kind for kind in KINDS},
        CACHE_MISSES: StyleRole.MISS,
        UNRECORDED: StyleRole.UNRECORDED,
    }
)


class Breakdown(Struct, frozen=True):
    """The top level of another grouping than the tree's."""

    grouping: str
    rows: list[UsageNode]


class UsageRowRenderer(Struct, frozen=True):
    """Renders the header and the rows of a usage tree: the label, the cost, the bar and then the counts."""

    unit: Unit = Unit.USD
    total_cost: float = 0  # of which a row's dollars are a share
    project_colours: dict[str, Colour] = {}  # by label. Any other row has the colour of its kind
    notes: Sequence[UsageNote] = ()
    count_columns: tuple[TableColumn, ...] = ()
    max_label_width: int = MIN_LABEL_WIDTH
    cost_width: int = COST_WIDTH
    max_cost: float = 0  # at which a bar is full

    def fit_rows(self, rows: Sequence[UsageNode], *, with_counts: bool = False) -> UsageRowRenderer:
        """Return a renderer whose columns are as wide as `rows` need, without count columns that say nothing."""
        label_widths = (measure_width([Span("".join(self._format_label(row)))]) for row in rows)
        is_informative = {
            CALLS_COLUMN: any(row.call_count for row in rows),
            SESSIONS_COLUMN: any(row.session_count > 1 for row in rows),
        }
        max_cost = max((row.cost for row in rows if row.path[-1] != MORE_KEY), default=0)
        return replace(
            self,
            count_columns=tuple(column for column in is_informative if with_counts and is_informative[column]),
            max_label_width=max([MIN_LABEL_WIDTH, *label_widths]),
            cost_width=max([COST_WIDTH, *(len(format_cost(row.cost, self.unit)) + 1 for row in rows)]),
            max_cost=max_cost,
        )

    def render_header(self, grouping: str, width: int) -> Line:
        label_width, bar_width = self._divide_width(width)
        mark = get_note_mark(self.notes, usage.LOADED_SUBJECT) if grouping == TreeGrouping.LOADED else ""
        return [
            render_muted(align_left(f"by {grouping}{mark}", label_width)),
            *render_column_headers(self._cost_columns, width),
            Span(" " * bar_width),
            *render_column_headers(self.count_columns, width),
        ]

    def render_row(self, node: UsageNode, width: int, indicator: str = "") -> Line:
        """Return the row of `node`. `indicator` replaces the expansion indicator."""
        cells = {
            usage.COST_HEADERS[self.unit]: format_cost(node.cost, self.unit),
            "share": usage.format_share(node.cost, self.total_cost),
            "calls": f"{node.call_count:,}" if node.call_count else "",
            "sessions": f"{node.session_count:,}" if node.session_count and not node.leaf else "",
        }
        label_width, bar_width = self._divide_width(width)
        colour = self.project_colours.get(node.project) or KIND_COLOURS.get(node.kind)
        default_colour = StyleRole.UNRECORDED if node.path == (EXTERNAL_KEY,) else StyleRole.FAINT
        bar_cost = 0 if node.path[-1] == MORE_KEY else node.cost  # a sum of rows is not comparable with one row
        bar = [Span(" "), *render_bar(bar_cost, self.max_cost, bar_width - 1, colour or default_colour)]
        return [
            *self._render_label(node, indicator, colour or StyleRole.MUTED, label_width),
            *render_cells(self._cost_columns, cells, width),
            *(bar if bar_width else ()),
            *render_cells(self.count_columns, cells, width),
        ]

    def render_breakdown(self, breakdown: Breakdown, width: int, height: int) -> list[Line]:
        """Return the header and the rows of `breakdown` in at most `height` lines."""
        rows = limit_rows(breakdown.rows, height - 1)
        renderer = self.fit_rows(rows)
        lines = [renderer.render_row(row, width, indicator=SWATCH_GLYPH) for row in rows]
        return [renderer.render_header(breakdown.grouping, width), *lines]

    @property
    def _cost_columns(self) -> tuple[TableColumn, ...]:
        cost_column = TableColumn(usage.COST_HEADERS[self.unit], self.cost_width, role=StyleRole.PLAIN)
        return (cost_column, SHARE_COLUMN) if self.unit is Unit.USD else (cost_column,)

    def _divide_width(self, width: int) -> tuple[int, int]:
        """Return the widths of the label and of the bar, which takes what the longest label leaves."""
        columns = (*self._cost_columns, *self.count_columns)
        free_width = width - sum(column.width for column in columns if width >= column.min_table_width)
        bar_width = max(
            free_width - self.max_label_width, width // BAR_WIDTH_DIVISOR if width >= MIN_WIDTH_FOR_BAR else 0
        )
        return (free_width - bar_width, bar_width) if bar_width >= MIN_BAR_WIDTH else (free_width, 0)

    def _format_label(self, node: UsageNode) -> tuple[str, str, str]:
        """Return the indent (with room for the indicator), the name and the badge of `node`."""
        indent = "  " * len(node.path)
        if node.is_kind or node.path == (EXTERNAL_KEY,):
            return indent, format_kind(node.label) + get_note_mark(self.notes, node.label), ""
        return indent, node.label, " never used" if node.unused else ""

    def _render_label(self, node: UsageNode, indicator: str, colour: Colour, width: int) -> Line:
        indent, name, badge = self._format_label(node)
        if node.path[-1] in (MORE_KEY, EXTERNAL_KEY):
            return [render_muted(align_left(indent + name, width))]
        if indicator or not node.leaf:
            indent = f"{indent[2:]}{indicator or ('▾' if node.is_expanded else '▸')} "
        truncate_name = truncate_end if node.session_row else truncate_middle
        role = StyleRole.STRONG if len(node.path) == 1 and not indicator else StyleRole.PLAIN
        spans = [Span(indent, colour), Span(truncate_name(name, width - len(indent) - len(badge)), role)]
        return [*spans, render_muted(align_left(badge, width - measure_width(spans)))]


class UsageTable[T](Filler[T], RowList[UsageNode]):
    """The costs of a usage report as an expandable tree."""

    def __init__(self) -> None:
        super().__init__()
        self.grouping = ""
        self.renderer = UsageRowRenderer()

    def get_row_key(self, item: UsageNode) -> Hashable:
        return item.path

    def should_open_on_first_click(self, item: UsageNode) -> bool:
        return item.leaf is None

    def render_header(self, width: int) -> Line:
        return self.renderer.render_header(self.grouping, width)

    def render_row(self, item: UsageNode, width: int) -> Line:
        return self.renderer.render_row(item, width)
