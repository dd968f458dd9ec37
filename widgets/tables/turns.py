"""The turns view: a table of each turn's prompt, token growth and cost, with its heading and details panel."""

from collections.abc import Callable, Hashable

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.snapshot import Snapshot, Turn
from ctxlens_tui.feeds.messages import phrases
from ctxlens_tui.feeds.messages.kinds import format_kind
from ctxlens_tui.feeds.messages.turns import describe_turn_cost, format_turn_cost, format_turn_prompt
from ctxlens_tui.feeds.messages.units import describe_cost
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.widgets.charts.plot import COMPACTION_MARKER, MISS_MARKER
from ctxlens_tui.widgets.layout import Block, Filler, Panel, Priority, ViewModel, accumulate_blocks
from ctxlens_tui.widgets.spans import (
    BAR_GLYPH,
    SWATCH_GLYPH,
    BarSegment,
    Line,
    Span,
    StyleRole,
    align_left,
    align_right,
    measure_width,
    pack_lines,
    render_heading,
    render_muted,
    render_paragraph,
    render_segments,
)
from ctxlens_tui.widgets.tables.row_list import RowList, TableColumn, render_cells, render_column_headers

COLUMNS = (
    TableColumn("time", 7, 76),
    TableColumn("requests", 9, 76),
    TableColumn("added", 8, 46),
    TableColumn("cost", 8, role=StyleRole.PLAIN),
)
MIN_WIDTH_FOR_BAR = 56
BAR_WIDTH_DIVISOR = 9
MAX_PROMPT_LINES = 3
# Rows are sorted in descending order of these keys.
TURN_SORT_KEYS: frozendict[str, Callable[[Turn], float]] = frozendict(
    {
        "newest": lambda turn: turn.number,
        "cost": lambda turn: turn.cost or 0,
        "growth": lambda turn: turn.growth,
        "oldest": lambda turn: -turn.number,
    }
)


class TurnTable(Filler[ViewModel], RowList[Turn]):
    """A sortable and searchable table of all the turns, including those after the timeline cursor."""

    def __init__(self) -> None:
        super().__init__()
        self.sort_key = "newest"
        self.search_text = ""
        self._all_turns: tuple[Turn, ...] = ()
        self._snapshot_turns: tuple[Turn, ...] | None = None  # compared by identity to detect a new snapshot
        self._max_growth = 1
        self._unit = Unit.USD

    def request_heights(self, view_model: ViewModel) -> dict[Priority, int]:
        # The rows are updated here, because the adjacent panels read them before `draw_content` is called.
        self.update_rows(view_model.snapshot)
        return {Priority.REQUIRED: 4, Priority.NORMAL: 10}

    def draw_content(self, view_model: ViewModel, width: int, height: int) -> None:
        """Do nothing: the table renders its rows on demand."""

    def update_rows(self, snapshot: Snapshot) -> None:
        if not snapshot.has_turn_details:
            self.empty_message = "reading…"
            return
        turns = (*snapshot.turns, *snapshot.later_turns)
        self.empty_message = "Nothing matches." if turns else "No turns yet."
        if snapshot.turns is not self._snapshot_turns:
            self._snapshot_turns, self._all_turns, self._unit = snapshot.turns, turns, snapshot.unit
            self._max_growth = max((turn.growth for turn in turns), default=1)
            self.sort_and_filter(self.sort_key, self.search_text)

    def sort_and_filter(self, sort_key: str, search_text: str) -> None:
        """Display, in `sort_key`, the turns whose number or prompt contains each term of `search_text`."""
        self.sort_key, self.search_text = sort_key, search_text
        terms = search_text.casefold().split()
        matches = [
            turn
            for turn in self._all_turns
            if all(term in f"{turn.number} {format_turn_prompt(turn)}".casefold() for term in terms)
        ]
        self.set_items(sorted(matches, key=TURN_SORT_KEYS[sort_key], reverse=True))

    def get_row_key(self, item: Turn) -> Hashable:
        return item.number

    def render_header(self, width: int) -> Line:
        headers = render_column_headers(COLUMNS, width, cost=phrases.COST_HEADERS[self._unit])
        return [render_muted(align_left(f"by {self.sort_key}", width - measure_width(headers))), *headers]

    def render_row(self, item: Turn, width: int) -> Line:
        cells = {
            "time": text.format_time(item.started_at) if item.started_at else "",
            "requests": str(item.requests),
            "added": text.format_token_delta(item.growth),
            "cost": format_turn_cost(item, self._unit),
        }
        suffix = render_cells(COLUMNS, cells, width)
        if width >= MIN_WIDTH_FOR_BAR:
            bar_width = width // BAR_WIDTH_DIVISOR
            segments = (BarSegment(kind_total.tokens, kind_total.kind) for kind_total in item.added_kinds)
            bar = render_segments(segments, max(1, self._max_growth), bar_width, BAR_GLYPH)
            suffix = [Span(" "), *bar, Span(" " * (bar_width - measure_width(bar))), *suffix]
        prefix = [render_muted(align_right(str(item.number), 4) + " "), *_render_markers(item)]
        prompt = align_left(format_turn_prompt(item), width - measure_width([*prefix, *suffix]))
        role = StyleRole.MUTED if item.sender or not item.prompt else StyleRole.PLAIN
        return [*prefix, Span(prompt, role), *suffix]


class TurnsHeading(Panel[ViewModel]):
    """The count and total cost of the turns that `table` displays."""

    def __init__(self, table: TurnTable) -> None:
        super().__init__()
        self._table = table

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        table, snapshot = self._table, view_model.snapshot
        table.update_rows(snapshot)
        cost = describe_cost(sum(turn.cost or 0 for turn in table.items) or None, snapshot.unit)
        summary = phrases.join_parts(
            text.format_count(len(table.items), "turn"),
            cost,
            f'"{table.search_text}"' if table.search_text else "",
        )
        return [Block(Priority.REQUIRED, [render_heading("turns", [summary], width)])]


class TurnDetailsPanel(Panel[ViewModel]):
    """The details of the turn that is selected in `table`."""

    def __init__(self, table: TurnTable) -> None:
        super().__init__()
        self._table = table

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        turn = self._table.selected
        if turn is None:
            return []
        start_time = text.format_time(turn.started_at, view_model.now) if turn.started_at else ""
        unit = view_model.snapshot.unit
        cost = describe_turn_cost(turn, unit)
        request_count = text.format_count(turn.requests, "request")
        summaries = [phrases.join_parts(start_time, request_count, cost), phrases.join_parts(start_time, cost), cost]
        legend_entries = [
            [
                Span(SWATCH_GLYPH, total.kind),
                render_muted(f" {format_kind(total.kind)} {text.format_token_delta(total.tokens)}"),
            ]
            for total in sorted(turn.added_kinds, key=lambda total: -total.tokens)
        ]
        return accumulate_blocks(
            Block(Priority.HIGH, [render_heading(f"turn {turn.number}", summaries, width)]),
            Block(Priority.HIGH, render_paragraph(format_turn_prompt(turn), width)[:MAX_PROMPT_LINES]),
            Block(Priority.HIGH, pack_lines(legend_entries, width)[:1]),
        )


def _render_markers(turn: Turn) -> Line:
    """Return the compaction and miss markers of `turn` followed by a space, or nothing if it has neither."""
    markers = []
    if turn.has_compaction:
        markers.append(COMPACTION_MARKER)
    if turn.has_miss:
        markers.append(MISS_MARKER)
    return [*markers, Span(" ")] if markers else []
