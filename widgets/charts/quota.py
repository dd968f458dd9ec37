"""The chart of one period of a quota: its level, stacked by project, against an even pace and the forecast."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from ctxlens_tui.feeds.analysis.quota_curve import QuotaCurve
from ctxlens_tui.feeds.cost.usage_report import EXTERNAL_NAME
from ctxlens_tui.feeds.index.quota_report import PeriodReport
from ctxlens_tui.feeds.messages.quota_report import iter_time_labels
from ctxlens_tui.feeds.transcript.labels import Kind
from ctxlens_tui.widgets.charts import plot
from ctxlens_tui.widgets.spans import Colour, Line, Span, StyleRole

PROJECT_COLOURS = (Kind.OTHER_RESULTS, Kind.REPLIES, Kind.AGENT_RESULTS, Kind.EDITS, Kind.SUMMARY)
NEUTRAL_COLOUR = Kind.SYSTEM_AND_TOOLS
Y_MAXIMA = (25, 50)  # used instead of 100 while both the level and the even pace are well below them
MIN_LAYER_ROWS = 0.125  # a quarter of a pixel
Y_MARGIN = 1.15
BRAILLE_BLANK = 0x2800
BRAILLE_DOTS = (0x40, 0x04, 0x02, 0x01)  # the left column of a cell, from bottom to top


def list_layer_colours(curve: QuotaCurve) -> list[Colour]:
    return [
        PROJECT_COLOURS[index]
        if layer.is_project
        else (StyleRole.UNRECORDED if layer.name == EXTERNAL_NAME else NEUTRAL_COLOUR)
        for index, layer in enumerate(curve.layers)
    ]


def render_quota_chart(report: PeriodReport, now: float, column_count: int, height: int) -> list[Line]:
    """Return the chart's lines. `column_count` excludes the y axis, and `height` includes the x axis."""
    start, column_seconds = report.period.start, (report.period.resets_at - report.period.start) / column_count
    times = [start + column * column_seconds for column in range(column_count)]
    columns = [report.curve.get_levels(at + column_seconds) for at in times if at <= now]
    peak = max([report.compute_even_percent(now), *map(sum, columns)])
    y_max = next((maximum for maximum in Y_MAXIMA if Y_MARGIN * peak <= maximum), 100)
    min_level = MIN_LAYER_ROWS * y_max / (height - plot.X_AXIS_HEIGHT)
    stacks = [list(accumulate(merge_thin_layers(levels, min_level))) for levels in columns]
    areas = [
        plot.Area(colour, [stack[index] for stack in stacks])
        for index, colour in enumerate(list_layer_colours(report.curve) or [NEUTRAL_COLOUR])
    ]
    canvas = plot.render_stacked_areas(areas, y_max, column_count, height - plot.X_AXIS_HEIGHT)
    cells = [[Span(char, span.colour, span.background) for span in line for char in span.text] for line in canvas]
    _draw_dotted_line(cells, lambda column: report.compute_even_percent(times[column]) / y_max, StyleRole.PLAIN)
    if (quota := report.quota) and quota.runs_out_at and quota.runs_out_at > now:
        used, slope = quota.used_percentage, (100 - quota.used_percentage) / (quota.runs_out_at - now)
        _draw_dotted_line(
            cells, lambda x: (used + slope * (times[x] - now)) / y_max, StyleRole.WARNING, first_column=len(stacks)
        )
    labels = dict(iter_time_labels(report, column_count))
    markers = dict.fromkeys(labels, Span("┬", StyleRole.FAINT))
    if quota:
        markers[len(stacks) - 1] = plot.CURSOR_MARKER
    return [
        *plot.add_y_axis(cells, y_max, plot.get_tick_formatter(report.unit)),
        plot.render_x_axis(column_count, markers),
        plot.render_x_labels("", labels, column_count),
    ]


def merge_thin_layers(levels: Sequence[float], min_level: float) -> list[float]:
    """Add each of `levels` below `min_level` to the largest, because rounding could give it a whole pixel."""
    merged = [level if level >= min_level else 0 for level in levels]
    merged[levels.index(max(levels))] += sum(levels) - sum(merged)
    return merged


def _draw_dotted_line(
    cells: list[Line], get_fraction: Callable[[int], float], role: StyleRole, first_column: int = 0
) -> None:
    """Put a dot in each column of `cells`, at `get_fraction(column)` of the height. It never hides an area's edge."""
    for column in range(first_column, len(cells[0])):
        row, dot_index = divmod(int(get_fraction(column) * len(cells) * len(BRAILLE_DOTS)), len(BRAILLE_DOTS))
        if row < len(cells) and (cell := cells[-1 - row][column]).text not in "▀▄":
            background = cell.colour if cell.text == "█" else None
            cells[-1 - row][column] = Span(chr(BRAILLE_BLANK + BRAILLE_DOTS[dot_index]), role, background)
