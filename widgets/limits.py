"""The view model of the limits screen, its panels, and their layout at each size."""

from collections.abc import Hashable

from msgspec import Struct
from textual.geometry import Size

from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.analysis.usage_tree import UsageNode, limit_rows
from ctxlens_tui.feeds.index.quota_report import PeriodReport
from ctxlens_tui.feeds.messages import quota_report
from ctxlens_tui.feeds.messages.quotas import QUOTA_LABELS, format_quota_warning
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.messages.usage import TOTAL_SUBJECT, UsageNote, get_note_mark
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.widgets.charts.plot import Chart
from ctxlens_tui.widgets.charts.quota import NEUTRAL_COLOUR, list_layer_colours, render_quota_chart
from ctxlens_tui.widgets.layout import (
    BLANK_ROW,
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
from ctxlens_tui.widgets.panels.quotas import NAME_WIDTH, needs_warning, render_quota_bar, render_quota_warning
from ctxlens_tui.widgets.spans import (
    SWATCH_GLYPH,
    Colour,
    Line,
    Span,
    StyleRole,
    align_left,
    measure_width,
    pack_lines,
    render_heading,
    render_justified,
    render_muted,
    render_paragraph,
    select_fitting,
    truncate_end,
)
from ctxlens_tui.widgets.tables.usage import MIN_WIDTH_FOR_BAR, Breakdown, UsageRowRenderer, UsageTable
from ctxlens_tui.widgets.usage import build_error_variants

MAX_PROJECT_WIDTH = 24
MIN_SIDE_BY_SIDE_WIDTH = 100
MIN_THREE_COLUMN_WIDTH = 150
MAX_STRIP_HEIGHT = 21
MIN_STACKED_HEIGHT = 12  # of the tree with the second grouping below it
MAX_OTHER_QUOTA_ROWS = 3
DOTTED_LINE_SAMPLE = "⠄⠂⠁"


class LimitsViewModel(Struct, frozen=True, kw_only=True):
    """The data that the widgets of the limits screen display."""

    now: float
    quotas: tuple[Quota, ...]
    period_counts: dict[Unit, int]  # of each quota that has any readings
    report: PeriodReport
    is_partial: bool  # the index is still being read
    second_grouping: str  # of `second_rows`, which are displayed beside the tree
    second_rows: list[UsageNode]
    other_quota_rows: list[UsageNode]  # the sessions of the running period of the quota that `report` is not of
    notes: list[UsageNote]

    def build_row_renderer(self, rows: list[UsageNode]) -> UsageRowRenderer:
        """Return the renderer of the top-level `rows`, which gives each project its colour in the chart."""
        curve = self.report.curve
        colours: dict[str, Colour] = {row.project: NEUTRAL_COLOUR for row in rows if row.project}
        colours |= {layer.name: colour for layer, colour in zip(curve.layers, list_layer_colours(curve), strict=True)}
        return UsageRowRenderer(self.report.unit, project_colours=colours, notes=self.notes)


class PeriodHeading(Panel[LimitsViewModel]):
    def build_variants(self, view_model: LimitsViewModel, width: int) -> list[Block]:
        report = view_model.report
        role = StyleRole.WARNING if report.quota and needs_warning(report.quota) else StyleRole.STRONG
        readings = quota_report.format_reading(report, view_model.now)
        title = QUOTA_LABELS[report.unit] + get_note_mark(view_model.notes, TOTAL_SUBJECT)
        return [Block(Priority.REQUIRED, [render_heading(title, readings, width, role)])]


class PeriodChart(Chart[LimitsViewModel]):
    def request_heights(self, view_model: LimitsViewModel) -> dict[Priority, int]:
        return {Priority.REQUIRED: 4, Priority.HIGH: 5, Priority.NORMAL: 10, Priority.LOW: 12}

    def get_cache_key(self, view_model: LimitsViewModel) -> Hashable:
        return view_model.report

    def render_chart(self, view_model: LimitsViewModel, column_count: int, height: int) -> list[Line]:
        return render_quota_chart(view_model.report, view_model.now, column_count, height)


class ChartLegend(Panel[LimitsViewModel]):
    def build_variants(self, view_model: LimitsViewModel, width: int) -> list[Block]:
        report = view_model.report
        entries = [
            [
                Span(SWATCH_GLYPH, colour),
                render_muted(f" {truncate_end(layer.name, MAX_PROJECT_WIDTH)}"),
                render_muted("" if layer.is_project else get_note_mark(view_model.notes, layer.name)),
                Span(f" {format_cost(layer.percent, report.unit)}"),
            ]
            for layer, colour in zip(report.curve.layers, list_layer_colours(report.curve), strict=True)
        ]
        line_entries = [[Span(DOTTED_LINE_SAMPLE), render_muted(" even pace")]]
        if report.quota and (report.quota.runs_out_at or 0) > view_model.now:
            line_entries.append([Span(DOTTED_LINE_SAMPLE, StyleRole.WARNING), render_muted(" forecast")])
        lines = pack_lines([*line_entries, *entries], width)
        without_percentages = pack_lines([*line_entries, *(entry[:-1] for entry in entries)], width)
        shortest = min(lines, without_percentages, key=len)
        return [Block(Priority.REQUIRED, shortest[:1]), Block(Priority.HIGH, shortest), Block(Priority.NORMAL, lines)]


class PacePanel(Panel[LimitsViewModel]):
    """The running period's allowance, today's use and forecast."""

    def build_variants(self, view_model: LimitsViewModel, width: int) -> list[Block]:
        report, now = view_model.report, view_model.now
        lines = pack_lines([[Span(fact)] for fact in quota_report.list_pace_facts(report, now)], width, " · ")
        warning = select_fitting(format_quota_warning(report.quota, now), width) if report.quota else ""
        return accumulate_blocks(
            Block(Priority.REQUIRED, lines[:1]),
            Block(Priority.NORMAL, lines[1:]),
            Block(Priority.REQUIRED, render_paragraph(warning, width, StyleRole.WARNING)),
        )


class OtherQuotasPanel(Panel[LimitsViewModel]):
    """A bar for each quota but the chart's, and the sessions that used the subscription's other one."""

    def build_variants(self, view_model: LimitsViewModel, width: int) -> list[Block]:
        blocks, running_names = [], {quota.name for quota in view_model.quotas}
        for unit in view_model.period_counts:
            if unit not in running_names:
                label = align_left(QUOTA_LABELS[unit], NAME_WIDTH)
                blocks.append(Block(Priority.HIGH, [[render_muted(label + quota_report.NOT_RUNNING_MESSAGES[unit])]]))
        for quota in view_model.quotas:
            if quota.name != view_model.report.unit:
                blocks.append(Block(Priority.REQUIRED, [render_quota_bar(quota, view_model.now, width)]))
                blocks.append(Block(Priority.HIGH, render_quota_warning(quota, view_model.now, width)))
                if quota.is_subscription:
                    rows = limit_rows(view_model.other_quota_rows, MAX_OTHER_QUOTA_ROWS)
                    blocks.append(Block(Priority.NORMAL, _render_shares(rows, Unit(quota.name), width)))
        return accumulate_blocks(*blocks, Block(Priority.LOW, BLANK_ROW.lines)) if blocks else []


class PeriodNotesPanel(Panel[LimitsViewModel]):
    """Why there are no rows, a fall of the reading before its reset, and the errors."""

    def build_variants(self, view_model: LimitsViewModel, width: int) -> list[Block]:
        report, now = view_model.report, view_model.now
        explanation = [] if view_model.second_rows else render_paragraph(_explain_missing_rows(view_model), width)
        fall = select_fitting(quota_report.format_last_fall(report, now), width)
        summary = [*explanation, *render_paragraph(fall, width, StyleRole.MUTED)]
        errors = build_error_variants(view_model.notes, width) or [Block(Priority.REQUIRED, [])]
        return [Block(variant.priority, [*summary, *variant.lines]) for variant in errors]


class LimitsTable(UsageTable[LimitsViewModel]):
    """The usage tree, which takes no more rows than it has."""

    def request_heights(self, view_model: LimitsViewModel) -> dict[Priority, int]:
        self.max_height = len(self.items) + 1
        heights = {Priority.REQUIRED: 3, Priority.NORMAL: 6, Priority.LOW: 8}
        return {priority: min(height, self.max_height) for priority, height in heights.items()} if self.items else {}

    def draw_content(self, view_model: LimitsViewModel, width: int, height: int) -> None:
        self.renderer = view_model.build_row_renderer(list(self.items)).fit_rows(self.items)


class SecondGroupingPanel(Filler[LimitsViewModel], Canvas):
    """The top level of another grouping than the tree's."""

    def request_heights(self, view_model: LimitsViewModel) -> dict[Priority, int]:
        self.max_height = len(view_model.second_rows) + 1
        return {Priority.HIGH: 2, Priority.NORMAL: min(5, self.max_height)} if view_model.second_rows else {}

    def draw_content(self, view_model: LimitsViewModel, width: int, height: int) -> None:
        breakdown = Breakdown(view_model.second_grouping, view_model.second_rows)
        self.set_lines(view_model.build_row_renderer(breakdown.rows).render_breakdown(breakdown, width, height))


class UsageSection(Filler[LimitsViewModel], PanelLayout[LimitsViewModel]):
    """The tree and the second grouping: side by side if the width allows, and otherwise one above the other."""

    def __init__(self, table: LimitsTable) -> None:
        self._table, self._spacer, self._second_grouping = table, Spacer(), SecondGroupingPanel()
        super().__init__(table, self._spacer, self._second_grouping, build_columns=self._arrange_columns)
        self.is_side_by_side = False

    def request_heights(self, view_model: LimitsViewModel) -> dict[Priority, int]:
        if not self._table.items:
            return {}
        row_counts = len(self._table.items) + 1, len(view_model.second_rows) + 1
        self.max_height = max(row_counts) if self.is_side_by_side else sum(row_counts) + 1
        heights = {Priority.REQUIRED: 3, Priority.NORMAL: MIN_STACKED_HEIGHT, Priority.LOW: 15}
        return {priority: min(height, self.max_height) for priority, height in heights.items()}

    def draw_content(self, view_model: LimitsViewModel, width: int, height: int) -> None:
        self.draw_widgets(view_model, Size(width, height))

    def _arrange_columns(self, size: Size) -> list[Column]:
        if self.is_side_by_side:
            return [Column((self._table,)), Column((self._second_grouping,), min(MIN_WIDTH_FOR_BAR, size.width // 2))]
        return [Column(self.widgets if size.height >= min(MIN_STACKED_HEIGHT, self.max_height) else (self._table,))]


def build_limits_view(table: LimitsTable) -> PanelLayout[LimitsViewModel]:
    chart, pace, others = (PeriodHeading(), PeriodChart(), ChartLegend()), PacePanel(), OtherQuotasPanel()
    section, notes, spacer = UsageSection(table), PeriodNotesPanel(), Spacer()
    single_column = (*chart, pace, spacer, others, section, notes)

    def build_columns(size: Size) -> list[Column]:
        is_wide = size.width >= MIN_SIDE_BY_SIDE_WIDTH
        section.is_side_by_side = is_wide
        if not (is_wide and size.height <= MAX_STRIP_HEIGHT):
            return [Column(single_column)]
        if not table.items:
            return [Column(chart), Column((pace, spacer, others, notes), size.width // 2)]
        if size.width < MIN_THREE_COLUMN_WIDTH:
            section.is_side_by_side = False
            return [Column((*chart, pace)), Column((others, section, notes), size.width // 2)]
        return [Column((*chart, pace)), Column((others, section, notes), 5 * size.width // 8)]

    return PanelLayout(*single_column, build_columns=build_columns)


def _explain_missing_rows(view_model: LimitsViewModel) -> str:
    if view_model.is_partial:
        return "What used it is shown once every session has been read."
    report = view_model.report
    return "Nothing has used it in this period." if report.usage else quota_report.describe_missing_usage(report)


def _render_shares(rows: list[UsageNode], unit: Unit, width: int) -> list[Line]:
    """Return `rows` indented below a quota's bar: on one line if they fit, and otherwise on one line each."""
    indent, width = Span(" " * NAME_WIDTH), width - NAME_WIDTH
    pairs = [(render_muted(row.label), Span(format_cost(row.cost, unit))) for row in rows]
    lines = pack_lines([[label, Span(" "), cost] for label, cost in pairs], width, ", ")
    if len(lines) > 1 or any(len(label.text + cost.text) >= width for label, cost in pairs):
        width = min(width, max(measure_width([label, cost]) for label, cost in pairs) + 3)
        lines = [render_justified(label, cost, width) for label, cost in pairs]
    return [[indent, *line] for line in lines]
