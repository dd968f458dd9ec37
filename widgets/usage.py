"""The view model of the spend screen, its cost tree, the panels around the tree, and its charts."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from math import ceil

from msgspec import Struct
from textual.geometry import Size

from ctxlens_tui.feeds.analysis.usage_tree import EXTERNAL_KEY, UsageNode
from ctxlens_tui.feeds.cost.usage_report import CostByKind, ReportRow, UsageReport, build_cost_series, format_dimension
from ctxlens_tui.feeds.messages import usage
from ctxlens_tui.feeds.messages.advice import build_formatter, format_window_size
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.messages.usage import UsageNote, format_short_date, get_note_mark
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.simulation.recommendations import Advice, SettingChange
from ctxlens_tui.widgets.charts import plot
from ctxlens_tui.widgets.charts.plot import Area, Chart, render_stacked_areas
from ctxlens_tui.widgets.layout import (
    Block,
    Canvas,
    Column,
    Filler,
    Panel,
    PanelLayout,
    Priority,
    Spacer,
    accumulate_blocks,
)
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    pack_lines,
    render_heading,
    render_muted,
    render_paragraph,
    select_fitting,
    truncate_end,
)
from ctxlens_tui.widgets.tables.usage import KIND_COLOURS, Breakdown, UsageRowRenderer, UsageTable

MIN_CHART_DAYS = 3
MIN_BREAKDOWN_HEIGHT = 4  # a header and three rows
MIN_TWO_COLUMN_WIDTH = 110
MIN_THREE_COLUMN_WIDTH = 180
MAX_STRIP_HEIGHT = 21
PRICE_GROUPING = "price"
MAX_UNUSED_NAMES = 3


class UsageViewModel(Struct, frozen=True):
    """The data that the widgets of the spend screen display."""

    report: UsageReport
    unused_rows: list[tuple[str, ReportRow]]  # the grouping and row of each thing that was loaded and never used
    kinds_by_day: dict[str, CostByKind]
    breakdowns: list[Breakdown]
    notes: list[UsageNote]
    advice: Advice | None = None  # set only while the advice view is open

    @property
    def has_daily_chart(self) -> bool:
        return len(self.kinds_by_day) >= MIN_CHART_DAYS and self.report.cost > 0


class SpendTable(UsageTable[UsageViewModel]):
    """The usage tree, which takes no more rows than it has."""

    def request_heights(self, view_model: UsageViewModel) -> dict[Priority, int]:
        self.max_height = len(self.items) + 1 if self.items else 4  # room for `empty_message`
        heights = {Priority.REQUIRED: 4, Priority.HIGH: 7, Priority.NORMAL: 13, Priority.LOW: 18}
        return {priority: min(height, self.max_height) for priority, height in heights.items()}

    def draw_content(self, view_model: UsageViewModel, width: int, height: int) -> None:
        self.renderer = _build_renderer(view_model).fit_rows(self.items, with_counts=True)


class BreakdownPanel(Filler[UsageViewModel], Canvas):
    """As many of `breakdowns` as fit, one above the other."""

    def __init__(self) -> None:
        super().__init__()
        self.breakdowns: list[Breakdown] = []

    def request_heights(self, view_model: UsageViewModel) -> dict[Priority, int]:
        self.max_height = sum(len(breakdown.rows) + 2 for breakdown in self.breakdowns) - 1
        return {Priority.LOWEST: min(MIN_BREAKDOWN_HEIGHT, self.max_height)} if self.breakdowns else {}

    def draw_content(self, view_model: UsageViewModel, width: int, height: int) -> None:
        breakdowns = self.breakdowns[: max(1, (height + 1) // (MIN_BREAKDOWN_HEIGHT + 1))]
        heights = _divide_height([len(breakdown.rows) + 1 for breakdown in breakdowns], height - len(breakdowns) + 1)
        renderer, lines = _build_renderer(view_model), []
        for breakdown, breakdown_height in zip(breakdowns, heights, strict=True):
            lines += [*renderer.render_breakdown(breakdown, width, breakdown_height), []]
        self.set_lines(lines[:-1])


class PriceLine(Panel[UsageViewModel]):
    """The breakdown by price on one line, for a layout with no room for its table."""

    def build_variants(self, view_model: UsageViewModel, width: int) -> list[Block]:
        total, unit = view_model.report.cost, view_model.report.unit
        entries, has_cache_prefix = [], False
        for row in build_price_breakdown(view_model.report).rows:
            label = row.label.removeprefix("cache ") if has_cache_prefix else row.label
            has_cache_prefix = row.label.startswith("cache ")
            cost = usage.format_share(row.cost, total) if unit is Unit.USD else format_cost(row.cost, unit)
            entries.append([render_muted(f"{label} "), Span(cost)])
        return accumulate_blocks(Block(Priority.HIGH, pack_lines(entries, width, " · ")[:1]))


class UnusedPanel(Panel[UsageViewModel]):
    """The total cost of what was loaded and never used, and as many of its names as fit."""

    def build_variants(self, view_model: UsageViewModel, width: int) -> list[Block]:
        unused_rows, unit = view_model.unused_rows, view_model.report.unit
        if not unused_rows:
            return []
        cost = format_cost(sum(row.get_cost(unit) or 0 for _, row in unused_rows), unit)
        total = f"loaded, never used {cost}{get_note_mark(view_model.notes, usage.LOADED_SUBJECT)}"
        names = [f"{format_dimension(dimension)} {row.label}" for dimension, row in unused_rows]
        variants = [
            f" · {', '.join(names[:count])}" + (f" +{len(names) - count}" if count < len(names) else "")
            for count in range(min(len(names), MAX_UNUSED_NAMES), 0, -1)
        ]
        return [
            Block(Priority.NORMAL, [[Span(total), render_muted(select_fitting([*variants, ""], width - len(total)))]])
        ]


class ErrorPanel(Panel[UsageViewModel]):
    def build_variants(self, view_model: UsageViewModel, width: int) -> list[Block]:
        return build_error_variants(view_model.notes, width)


class UsageView(PanelLayout[UsageViewModel]):
    """The tree and the daily chart, with breakdowns in the space that they leave."""

    def __init__(self, table: SpendTable) -> None:
        self._price_line, self._chart, self._spacer = PriceLine(), DailyCostChart(), Spacer()
        self._tree_widgets = (table, UnusedPanel(), ErrorPanel())
        self._panels = (BreakdownPanel(), BreakdownPanel())
        self._columns: list[Column] = []
        widgets = (self._price_line, self._chart, self._spacer, *self._tree_widgets, *self._panels)
        super().__init__(*widgets, build_columns=lambda _: self._columns)

    def draw_widgets(self, view_model: UsageViewModel, size: Size) -> None:
        self._columns = self._arrange_columns(view_model, size)
        super().draw_widgets(view_model, size)

    def _arrange_columns(self, view_model: UsageViewModel, size: Size) -> list[Column]:
        first, second = self._panels
        breakdowns, tree, has_chart = view_model.breakdowns, self._tree_widgets, view_model.has_daily_chart
        first.breakdowns, half_width, third_width = breakdowns, size.width // 2 - 2, size.width // 3 - 2
        if size.width < MIN_TWO_COLUMN_WIDTH or not breakdowns:
            if has_chart:
                return [Column((self._price_line, self._chart, self._spacer, *tree))]
            return [Column((*tree, self._spacer, first))]
        if size.height > MAX_STRIP_HEIGHT:
            if has_chart:
                return [Column((self._chart, self._spacer, *tree)), Column((first,), half_width)]
            first.breakdowns, second.breakdowns = breakdowns[:-1], breakdowns[-1:]
            return [Column((*tree, self._spacer, first)), Column((second,), half_width)]
        if size.width < MIN_THREE_COLUMN_WIDTH:
            return [Column(tree), Column((self._price_line, self._chart) if has_chart else (first,), half_width)]
        if has_chart:
            first.breakdowns = breakdowns[1:]  # the first is by price
            return [Column(tree), Column((self._price_line, self._chart), third_width), Column((first,), third_width)]
        first.breakdowns, second.breakdowns = breakdowns[:-1], breakdowns[-1:]
        return [Column(tree), *(Column((panel,), third_width) for panel in self._panels if panel.breakdowns)]


def build_price_breakdown(report: UsageReport) -> Breakdown:
    rows = [
        UsageNode(path=(row.name,), label=usage.format_price_name(row.label), kind=row.name, cost=cost)
        for row in report.rows["price"]
        if (cost := row.get_cost(report.unit))
    ]
    return Breakdown(PRICE_GROUPING, sorted(rows, key=lambda row: -row.cost))


def build_error_variants(notes: Sequence[UsageNote], width: int) -> list[Block]:
    """Return the errors among `notes` in full, and on one truncated line for a screen with no room for more."""
    errors = usage.group_notes(notes).get(usage.ERROR_SUBJECT)
    if not errors:
        return []
    lines = [line for error in errors for line in render_paragraph(error, width, StyleRole.WARNING)]
    first_line = [Span(truncate_end(errors[0], width - 1) + usage.NOTE_MARK, StyleRole.WARNING)]
    return [Block(Priority.REQUIRED, lines if len(lines) == 1 else [first_line]), Block(Priority.NORMAL, lines)]


def select_displayed_notes(notes: Iterable[UsageNote], rows: Iterable[UsageNode], *subjects: str) -> list[UsageNote]:
    """Return the errors, and the notes on the total, on `subjects` or on one of `rows`."""
    row_names = {row.label for row in rows if row.is_kind or row.path == (EXTERNAL_KEY,)}
    return [note for note in notes if note.subject in {usage.TOTAL_SUBJECT, usage.ERROR_SUBJECT, *subjects, *row_names}]


def _build_renderer(view_model: UsageViewModel) -> UsageRowRenderer:
    return UsageRowRenderer(view_model.report.unit, view_model.report.cost, notes=view_model.notes)


def _divide_height(full_heights: list[int], total_height: int) -> list[int]:
    """Divide `total_height` evenly, giving no entry more than its value in `full_heights`."""
    heights = [0] * len(full_heights)
    for rank, index in enumerate(sorted(range(len(heights)), key=full_heights.__getitem__)):
        heights[index] = min(full_heights[index], (total_height - sum(heights)) // (len(heights) - rank))
    return heights


MAX_BAR_WIDTH = 24
MIN_BAR_WIDTH_FOR_GAP = 3
DATE_LABEL_WIDTH = 10
MIN_CURVE_POINTS = 3
LAST_LABEL_WIDTH = 4
CURRENT_MARKER = Span("▲", StyleRole.STRONG)
RECOMMENDED_MARKER = Span("◆", StyleRole.SUCCESS)
MARKER_LABELS = ((CURRENT_MARKER, "now"), (RECOMMENDED_MARKER, "advised"))


class DailyCostChart(Chart[UsageViewModel]):
    """A bar chart of the cost by date, stacked by kind."""

    def request_heights(self, view_model: UsageViewModel) -> dict[Priority, int]:
        return {Priority.HIGH: 5, Priority.NORMAL: 10, Priority.LOW: 12} if view_model.has_daily_chart else {}

    def get_cache_key(self, view_model: UsageViewModel) -> Hashable:
        return view_model.report

    def render_chart(self, view_model: UsageViewModel, column_count: int, height: int) -> list[Line]:
        calendar = build_cost_series(view_model.kinds_by_day, column_count)
        dates = list(calendar.buckets)
        width = min(column_count, MAX_BAR_WIDTH * len(dates))
        # The index in `dates` of each column. The extra entry ends the last bar.
        date_indices = [column * len(dates) // width for column in range(width + 1)]
        has_gaps = width >= MIN_BAR_WIDTH_FOR_GAP * len(dates)
        column_costs = [
            {} if has_gaps and index != next_index else calendar.buckets[dates[index]]
            for index, next_index in pairwise(date_indices)
        ]
        y_max = 1.02 * max(sum(cost_by_kind.values()) for cost_by_kind in column_costs) or 1
        canvas = render_stacked_areas(_build_kind_areas(column_costs), y_max, width, height - plot.X_AXIS_HEIGHT)
        label_interval = ceil(DATE_LABEL_WIDTH * len(dates) / width)
        labels = {
            date_indices.index(index): format_short_date(dates[index]) for index in range(0, len(dates), label_interval)
        }
        return [
            *plot.add_y_axis(canvas, y_max, plot.get_tick_formatter(view_model.report.unit)),
            plot.render_x_axis(width, {}),
            plot.render_x_labels(calendar.unit, labels, column_count),
        ]


class WindowCostChart(Chart[UsageViewModel]):
    """The simulated cost of the same history at each auto-compact window size, with its range as a band."""

    def request_heights(self, view_model: UsageViewModel) -> dict[Priority, int]:
        return (
            {Priority.NORMAL: 8, Priority.LOW: 11} if view_model.advice and view_model.advice.has_varying_curve else {}
        )

    def get_cache_key(self, view_model: UsageViewModel) -> Hashable:
        advice = view_model.advice
        if advice is None:
            return None
        formatter = build_formatter(advice)
        return formatter.unit, formatter.convert_cost(1), advice.baseline, *(point.after for point in advice.curve)

    def render_chart(self, view_model: UsageViewModel, column_count: int, height: int) -> list[Line]:
        assert view_model.advice
        points = _trim_constant_tail(view_model.advice.curve)
        row_count, width = height - plot.X_AXIS_HEIGHT - 1, max(2, column_count - LAST_LABEL_WIDTH + 1)
        formatter = build_formatter(view_model.advice)
        costs = [point.after.get_range(by_weight=formatter.by_weight) for point in points]
        low_edge = _interpolate_values([formatter.convert_cost(cost.low) for cost in costs], width)
        high_edge = _interpolate_values([formatter.convert_cost(cost.high) for cost in costs], width)
        line_top = _interpolate_values([formatter.convert_cost(cost.typical) for cost in costs], width)
        y_range = plot.fit_y_range(min(low_edge), max(high_edge) or 1, row_count)
        low_edge, high_edge, line_top = (
            [cost - y_range.minimum for cost in edge] for edge in (low_edge, high_edge, line_top)
        )
        y_max, format_tick = y_range.maximum - y_range.minimum, plot.get_tick_formatter(formatter.unit)
        line_bottom = [cost - y_max / row_count / 2 for cost in line_top]  # the line is half a row thick
        areas = [
            Area(None, list(map(min, low_edge, line_bottom, strict=True))),
            Area(StyleRole.FAN, line_bottom),
            Area(StyleRole.CACHE_WRITTEN, line_top),
            Area(StyleRole.FAN, high_edge),
        ]
        canvas = render_stacked_areas(areas, y_max, width, row_count)
        points_by_column = {round(index * (width - 1) / (len(points) - 1)): point for index, point in enumerate(points)}
        labels = {column: format_window_size(point.option.window) for column, point in points_by_column.items()}
        markers = _build_markers(points_by_column, view_model.advice)
        origin_label = format_tick(y_range.minimum) if y_range.minimum else "0"
        return [
            _render_curve_caption(view_model.advice, list(markers.values()), plot.Y_AXIS_WIDTH + column_count),
            *plot.add_y_range_axis(canvas, y_range, format_tick),
            plot.render_x_axis(width, markers, origin_label),
            plot.render_x_labels("", labels, column_count),
        ]


def _render_curve_caption(advice: Advice, markers: list[Span], width: int) -> Line:
    legend = "  ".join(f"{marker.text} {label}" for marker, label in MARKER_LABELS if marker in markers)
    measure = "usage" if advice.history.by_weight else "cost"
    titles = [f"{measure} by {name}{usage.NOTE_MARK}" for name in ("auto-compact window", "window")]
    return render_heading(select_fitting(titles, width - len(legend) - 1), [legend], width, StyleRole.MUTED)


def _build_kind_areas(column_costs: list[CostByKind]) -> list[Area]:
    """Return one area for each kind, stacked. `column_costs` has the costs by kind of each column."""
    areas, top_edge = [], [0.0] * len(column_costs)
    for kind, colour in KIND_COLOURS.items():
        top_edge = [y + cost_by_kind.get(kind, 0) for y, cost_by_kind in zip(top_edge, column_costs, strict=True)]
        areas.append(Area(colour, top_edge))
    return areas


def _trim_constant_tail(curve: list[SettingChange]) -> list[SettingChange]:
    """Return `curve` up to the point after which the cost is constant, keeping at least MIN_CURVE_POINTS points."""
    point_count = len(curve)
    while point_count > MIN_CURVE_POINTS and curve[point_count - 2].after == curve[point_count - 1].after:
        point_count -= 1
    return curve[:point_count]


def _interpolate_values(values: Sequence[float], column_count: int) -> list[float]:
    """Resample the evenly spaced `values` to `column_count` values by linear interpolation."""
    last_index, samples = len(values) - 1, []
    for column in range(column_count):
        position = column * last_index / (column_count - 1)
        left, right = values[int(position)], values[min(last_index, int(position) + 1)]
        samples.append(left + (position % 1) * (right - left))
    return samples


def _build_markers(points_by_column: dict[int, SettingChange], advice: Advice) -> dict[int, Span]:
    """Return the x axis markers of the first point that equals the baseline, and of the recommended points."""
    baseline_columns = [column for column, point in points_by_column.items() if point.after == advice.baseline]
    markers = {baseline_columns[0]: CURRENT_MARKER} if baseline_columns else {}
    return markers | {
        column: RECOMMENDED_MARKER for column, point in points_by_column.items() if point in advice.changes
    }
