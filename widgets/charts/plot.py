"""Chart primitives: axes, ticks, stacked areas and the base class of the chart widgets.

plotext draws the top edge of each area at twice the row count. Pairs of pixel rows are then merged into half blocks.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from math import ceil, floor, log10

from msgspec import Struct
lazy import plotext

from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.widgets.layout import Canvas, Filler
from ctxlens_tui.widgets.spans import Colour, Line, Span, StyleRole, align_right, render_muted

Y_AXIS_WIDTH = 6  # the width of the y labels and the y axis
X_AXIS_HEIGHT = 2
ROWS_PER_TICK = 3
MIN_TICK_INTERVALS = 2.5  # rounding up grows an interval by at most this factor, so at least one tick remains
MISS_MARKER = Span("×", StyleRole.MISS)
COMPACTION_MARKER = Span("◆", StyleRole.STRONG)
CURSOR_MARKER = Span("▲", StyleRole.STRONG)
BLANK_CELL = " "
FIRST_EDGE_CODE_POINT = ord("A")
EDGE_AND_BLANKS_PATTERN = re.compile(r"\S *")

_is_plotext_loaded = False


class Area(Struct):
    """The region between a top edge and the area below it. It is transparent if `colour` is None."""

    colour: Colour | None
    top_edge: Sequence[float]  # the y value in each column, or 0 where the area is absent


class YRange(Struct, frozen=True):
    """The extent of a y axis, and the interval between its ticks."""

    minimum: float
    maximum: float
    tick_interval: float


class Chart[T](Filler[T], Canvas):
    """A filler that displays a plot, and redraws it only when its cache key or size changes."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn_key: Hashable = None

    def get_cache_key(self, view_model: T) -> Hashable:
        """Return a value that changes whenever the plotted data changes."""
        raise NotImplementedError

    def render_chart(self, view_model: T, column_count: int, height: int) -> list[Line]:
        """Return the chart's lines. `column_count` excludes the y axis, and `height` includes the x axis."""
        raise NotImplementedError

    def draw_content(self, view_model: T, width: int, height: int) -> None:
        cache_key = (self.get_cache_key(view_model), width, height)
        if cache_key != self._drawn_key and _is_plotext_loaded and width > Y_AXIS_WIDTH + 1:
            self._drawn_key = cache_key
            self.draw_lines(lambda: self.render_chart(view_model, width - Y_AXIS_WIDTH, height))


def _round_up_interval(minimum: float) -> float:
    """Return the smallest value of the series 1, 2, 5, 10, 20, ... that is at least `minimum`."""
    power = 10.0 ** floor(log10(minimum))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= minimum)


def format_token_tick(count: float) -> str:
    if count >= 1e6:
        return f"{count / 1e6:g}M"
    if count >= 1e3:
        return f"{count / 1e3:g}k"
    return f"{count:g}"


def format_dollar_tick(usd: float) -> str:
    if 1 < usd < 100 and round(usd, 2) % 1:
        return f"${usd:.2f}" if usd < 10 else f"${usd:g}"
    return f"${format_token_tick(usd)}" if usd >= 1 else f"{100 * usd:g}¢"


def get_tick_formatter(unit: Unit) -> Callable[[float], str]:
    return format_dollar_tick if unit is Unit.USD else "{:g}%".format


def get_row_index(value: float, y_max: float, row_count: int) -> int:
    """Return the index of the row that displays `value`. Row 0 is at `y_max`."""
    return min(row_count - 1, max(0, int(row_count * (1 - value / y_max))))


def split_into_columns(value_count: int, column_count: int) -> list[range]:
    """Return, for each column, the non-empty range of value indices that it represents."""
    starts = [value_count * column // column_count for column in range(column_count + 1)]
    return [range(start, max(start + 1, end)) for start, end in pairwise(starts)]


def get_first_column(index: int, value_count: int, column_count: int) -> int:
    """Return the first column that represents the value at `index`."""
    if value_count <= column_count:
        column = ceil(index * column_count / value_count)
    else:
        column = ((index + 1) * column_count - 1) // value_count
    return min(column_count - 1, column)


def fit_y_range(low: float, high: float, row_count: int) -> YRange:
    """Return a range from just below `low` to just above the positive `high`, with at least one tick."""
    margin = (high - low) / row_count / 2
    precision = 10.0 ** (floor(log10(high)) - 1)  # a label has room for two significant digits
    minimum = max(0, precision * (ceil((low - margin) / precision) - 1))
    maximum = max(high + margin, minimum + 2.1 * precision)
    return YRange(minimum, maximum, max(precision, _compute_tick_interval(maximum - minimum, row_count)))


def _compute_tick_interval(extent: float, row_count: int) -> float:
    return _round_up_interval(extent / max(MIN_TICK_INTERVALS, row_count / ROWS_PER_TICK))


def add_y_axis(canvas: list[Line], y_max: float, format_tick: Callable[[float], str] = format_token_tick) -> list[Line]:
    """Return `canvas` with a y axis from 0 to `y_max` on its left."""
    return add_y_range_axis(canvas, YRange(0, y_max, _compute_tick_interval(y_max, len(canvas))), format_tick)


def add_y_range_axis(canvas: list[Line], y_range: YRange, format_tick: Callable[[float], str]) -> list[Line]:
    """Return `canvas` with a y axis over `y_range` on its left. The x axis has the label of the minimum."""
    minimum, interval = y_range.minimum, y_range.tick_interval
    first_multiple = floor(round(minimum / interval, 6)) + 1
    values = (interval * multiple for multiple in range(first_multiple, int(y_range.maximum / interval) + 1))
    extent = y_range.maximum - minimum
    ticks = {get_row_index(value - minimum, extent, len(canvas)): format_tick(value) for value in values}
    return [
        [
            render_muted(align_right(ticks.get(y, ""), Y_AXIS_WIDTH - 1)),
            Span("┤" if y in ticks else "│", StyleRole.FAINT),
            *line,
        ]
        for y, line in enumerate(canvas)
    ]


def render_x_axis(column_count: int, markers: Mapping[int, Span], origin_label: str = "0") -> Line:
    """Return the x axis. `markers` maps a column to the span that replaces the axis line there."""
    cells = (markers.get(column, Span("─", StyleRole.FAINT)) for column in range(column_count))
    spans = [Span(marker.text * len(list(run)), marker.colour) for marker, run in groupby(cells)]
    return [render_muted(align_right(origin_label, Y_AXIS_WIDTH - 1)), Span("┼", StyleRole.FAINT), *spans]


def render_x_labels(unit: str, labels: Mapping[int, str], column_count: int) -> Line:
    """Return the row of `labels`, which are keyed by start column. Omit any that overlaps or overflows."""
    row = f"{unit:>{Y_AXIS_WIDTH - 1}} "
    for column, label in sorted(labels.items()):
        start = Y_AXIS_WIDTH + column
        min_start = len(row) + 1 if len(row) > Y_AXIS_WIDTH else len(row)
        if start >= min_start and start + len(label) <= Y_AXIS_WIDTH + column_count:
            row = row.ljust(start) + label
    return [render_muted(row)]


def select_tick_numbers(numbers: Iterable[int], max_number: int, column_count: int) -> list[int]:
    """Return those of `numbers` that are 1 or a multiple of an interval wide enough to separate their labels."""
    interval = _round_up_interval(max(1, max_number * (len(str(max_number)) + 5) / column_count))
    return [number for number in numbers if number == 1 or number % interval == 0]


def overlay_span(line: Line, column: int, span: Span) -> Line:
    """Return a copy of `line` with `span` written over it from `column`."""
    end, before, after, x = column + len(span.text), [], [], 0
    for original in line:
        before.append(
            Span(original.text[: max(0, column - x)], original.colour, original.background, original.is_faded)
        )
        after.append(Span(original.text[max(0, end - x) :], original.colour, original.background, original.is_faded))
        x += len(original.text)
    return [*before, span, *after]


def load_plotext() -> None:
    """Import and configure plotext. The import takes 80 ms, so charts stay empty until this has been called."""
    global _is_plotext_loaded
    plotext.terminal.limit(False, False)
    _is_plotext_loaded = True


def render_stacked_areas(
    areas: Sequence[Area], y_max: float, column_count: int, row_count: int, fade_start: int | None = None
) -> list[Line]:
    """Return the lines of a stacked area chart. `areas` is in bottom-to-top order.

    Columns from index `fade_start` onwards are faded.
    """
    colours = {chr(FIRST_EDGE_CODE_POINT + index): area.colour for index, area in enumerate(areas)}
    edges = zip(*_plot_top_edges(areas, y_max, column_count, 2 * row_count), strict=True)
    # Extend each edge downwards. plotext's own fill plots every pixel, which takes 30 ms on a large screen.
    filled = [EDGE_AND_BLANKS_PATTERN.sub(lambda run: run[0][0] * len(run[0]), "".join(column)) for column in edges]
    pixels = list(zip(*filled, strict=True))
    split = column_count if fade_start is None else fade_start
    return [
        _merge_pixel_rows(upper[:split], lower[:split], colours, is_faded=False)
        + _merge_pixel_rows(upper[split:], lower[split:], colours, is_faded=True)
        for upper, lower in zip(pixels[::2], pixels[1::2], strict=True)
    ]


def _plot_top_edges(areas: Sequence[Area], y_max: float, column_count: int, height: int) -> list[str]:
    """Return `height` pixel rows in which a distinct letter marks the top edge of each area."""
    figure = plotext.figure
    figure.clear()
    figure.plot_size(column_count, height)
    figure.axes(False)
    for axis, end in (("x", column_count), ("y", height)):
        figure.ruler(axis).lim(0, end)
        figure.ruler(axis).alignment(lim="edge")
        figure.ruler(axis).ticks([])
    stack_heights = [0] * column_count
    for index, area in enumerate(areas):
        if visible_columns := _stack_area(area, height / y_max, height, stack_heights):
            pixel_centres = [x + 0.5 for x in visible_columns], [stack_heights[x] - 0.5 for x in visible_columns]
            figure.draw(figure.signal(*pixel_centres, marker=chr(FIRST_EDGE_CODE_POINT + index)))
    pixel_rows: list[str] = figure.build().string(colorless=True).splitlines()
    return [row.ljust(column_count)[:column_count] for row in pixel_rows[:height]]


def _stack_area(area: Area, scale: float, height: int, stack_heights: list[int]) -> list[int]:
    """Raise `stack_heights` to the top edge of `area`, and return the columns in which it is visible.

    Heights are rounded to integers, because a NaN would abort the process inside plotext.
    """
    visible_columns = []
    for x, value in enumerate(area.top_edge):
        if (pixels := min(height, round(value * scale))) > stack_heights[x]:
            stack_heights[x] = pixels
            visible_columns.append(x)
    return visible_columns


def _merge_pixel_rows(
    upper: Sequence[str], lower: Sequence[str], colours: dict[str, Colour | None], *, is_faded: bool
) -> Line:
    line = []
    for (above, below), run in groupby(zip(upper, lower, strict=True)):
        line.append(_render_half_blocks(colours.get(above), colours.get(below), len(list(run)), is_faded=is_faded))
    return line


def _render_half_blocks(above: Colour | None, below: Colour | None, count: int, *, is_faded: bool) -> Span:
    if above is None:
        return Span(BLANK_CELL * count) if below is None else Span("▄" * count, below, is_faded=is_faded)
    return Span(("█" if above is below else "▀") * count, above, below, is_faded)
