"""Charts over a session's requests: the window's contents by kind, and each request's cache usage."""

import re
from bisect import bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import ceil

from msgspec import Struct
from textual import events
from textual.message import Message

from ctxlens_tui.feeds.analysis.snapshot import Snapshot, TokensByKind, WindowHistory
from ctxlens_tui.feeds.messages import phrases
from ctxlens_tui.feeds.readers.source import SessionStatus
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.transcript.labels import KINDS
from ctxlens_tui.widgets.charts import plot
from ctxlens_tui.widgets.charts.plot import BLANK_CELL, Area, Chart, render_stacked_areas
from ctxlens_tui.widgets.layout import Priority, ViewModel
from ctxlens_tui.widgets.spans import SWATCH_GLYPH, Line, Span, StyleRole, pack_lines, render_muted, select_fitting

MIN_TURNS_FOR_TURN_AXIS = 3
# The y axis reaches the limit once the peak is this fraction of it. Below that, the chart would be mostly blank.
MIN_PEAK_FRACTION_TO_SHOW_LIMIT = 0.68
TOP_MARGIN_FRACTION = 0.12
TOP_MARGIN_FRACTION_WITH_FAN = 0.42
# A shorter history leaves room to its right and above it. Stretched over the chart, it would be a solid block.
MIN_REQUESTS_TO_FILL_CHART = 12
TOP_MARGIN_FRACTION_WITH_SHORT_HISTORY = 1.0
MAX_FAN_WIDTH_FRACTION = 0.22
MIN_FAN_COLUMNS = 4
MIN_HEIGHT_FOR_X_LABELS = 5
MIN_HEIGHT_FOR_LEGEND = 16
MIN_AREA_PIXELS = 0.6
TTL_CHANGE_MARKER = Span("t", StyleRole.STRONG)
WINDOW_LEGEND_LABELS = frozendict({plot.COMPACTION_MARKER: "compaction", plot.MISS_MARKER: "cache miss"})
CACHE_LEGEND_LABELS = frozendict(
    {
        Span(SWATCH_GLYPH, StyleRole.CACHE_READ): "read",
        Span(SWATCH_GLYPH, StyleRole.CACHE_WRITTEN): "written",
        Span(SWATCH_GLYPH, StyleRole.MISS): "missed",
        plot.COMPACTION_MARKER: "compaction",
        TTL_CHANGE_MARKER: "lifetime changed",
    }
)


class ForecastFan(Struct):
    """The forecast range of the window's size, drawn as a fan chart. The rates are in tokens per column."""

    start_tokens: int = 0
    column_count: int = 0
    low_rate: float = 0
    average_rate: float = 0
    high_rate: float = 0

    def build_areas(self, history_column_count: int, max_tokens: float, tokens_per_pixel: float) -> list[Area]:
        """Return the range band and its centre line, which follow the history and are capped at `max_tokens`."""

        def compute_edge(rate: float, offset: float = 0) -> list[float]:
            forecast = [
                min(max_tokens, self.start_tokens + rate * (column + 0.5)) + offset
                for column in range(self.column_count)
            ]
            return [0.0] * history_column_count + forecast

        return [
            Area(None, compute_edge(self.low_rate, -tokens_per_pixel)),
            Area(StyleRole.FAN, compute_edge(self.average_rate, -tokens_per_pixel)),
            Area(StyleRole.FAN_LINE, [0 if y >= max_tokens else y for y in compute_edge(self.average_rate)]),
            Area(StyleRole.FAN, compute_edge(self.high_rate)),
        ]


class TimelineChart(Chart[ViewModel]):
    """The base class of the charts in which each column represents one or more requests."""

    class Clicked(Message):
        """A click on a request's column. `by_turn` is true if the x axis is labelled with turns."""

        def __init__(self, request_index: int, *, by_turn: bool) -> None:
            super().__init__()
            self.request_index = request_index
            self.by_turn = by_turn

    def __init__(self) -> None:
        super().__init__()
        self._column_requests: list[Request] = []  # the request that each column displays

    def get_cache_key(self, view_model: ViewModel) -> Hashable:
        snapshot = view_model.snapshot
        counts = (
            snapshot.total_request_count,
            snapshot.cursor_index,
            len(snapshot.cache.misses),
            len(snapshot.compactions),
        )
        return snapshot.session_id, snapshot.status, *counts, snapshot.used, snapshot.limit, snapshot.kinds

    def on_click(self, event: events.Click) -> None:
        column, requests = event.x - plot.Y_AXIS_WIDTH, self._column_requests
        if 0 <= column < len(requests):
            self.post_message(self.Clicked(requests[column].index, by_turn=_has_turn_axis(requests)))


class WindowChart(TimelineChart):
    """The window's size over time, stacked by kind, with the limit and the forecast."""

    def request_heights(self, view_model: ViewModel) -> dict[Priority, int]:
        history = view_model.snapshot.history
        if not (history and history.requests):
            return {}
        return {Priority.REQUIRED: 4, Priority.HIGH: 7, Priority.NORMAL: 10, Priority.LOW: 14, Priority.LOWEST: 22}

    def render_chart(self, view_model: ViewModel, column_count: int, height: int) -> list[Line]:
        snapshot = view_model.snapshot
        history = snapshot.history or WindowHistory()
        fan = _compute_forecast_fan(snapshot, column_count)
        history_column_count = column_count - fan.column_count
        if _is_short_history(history, fan):
            history_column_count = max(1, column_count * len(history.requests) // MIN_REQUESTS_TO_FILL_CHART)

        markers = _build_markers(history.requests, history_column_count)
        footer = []
        if height >= MIN_HEIGHT_FOR_X_LABELS:
            footer.append(_render_request_labels(history.requests, history_column_count, column_count))
        if height >= MIN_HEIGHT_FOR_LEGEND:
            footer += _render_window_legend(markers, fan, column_count)
        fade_start = None
        if snapshot.cursor_index is not None:
            cursor_column = _find_cursor_column(snapshot.cursor_index, history.requests, history_column_count)
            markers[cursor_column] = plot.CURSOR_MARKER
            fade_start = cursor_column + 1
        footer.insert(0, plot.render_x_axis(column_count, markers))

        row_count, y_max = height - len(footer), _compute_y_max(snapshot, history, fan)
        tokens_per_pixel = y_max / row_count / 2
        max_tokens = snapshot.limit.tokens if snapshot.limit else y_max
        indices = _select_peak_indices(history.requests, history_column_count)
        self._column_requests = [history.requests[index] for index in indices]
        areas = _build_kind_areas([history.tokens_by_kind[index] for index in indices], tokens_per_pixel)
        areas += fan.build_areas(history_column_count, max_tokens, tokens_per_pixel)
        canvas = render_stacked_areas(areas, y_max, column_count, row_count, fade_start)
        _draw_limit(canvas, snapshot, y_max)
        return [*plot.add_y_axis(canvas, y_max), *footer]


class CacheUsageChart(TimelineChart):
    """The input tokens of each request: read from the cache, written to it, or written again after a miss."""

    def request_heights(self, view_model: ViewModel) -> dict[Priority, int]:
        return {Priority.HIGH: 6, Priority.NORMAL: 10, Priority.LOW: 13} if view_model.snapshot.requests else {}

    def render_chart(self, view_model: ViewModel, column_count: int, height: int) -> list[Line]:
        requests = view_model.snapshot.requests
        # A column displays its most expensive request: the one with the most tokens that were not cache reads.
        self._column_requests = [
            max(requests[indices.start : indices.stop], key=lambda request: request.used - request.record.read)
            for indices in plot.split_into_columns(len(requests), column_count)
        ]
        y_max = 1.03 * max(request.used for request in self._column_requests)
        areas = [
            Area(StyleRole.CACHE_READ, [request.record.read for request in self._column_requests]),
            Area(StyleRole.MISS, [request.used if request.misses else 0 for request in self._column_requests]),
            Area(StyleRole.CACHE_WRITTEN, [request.used for request in self._column_requests]),
        ]
        markers = _build_markers(requests, column_count)
        for ttl_change in view_model.snapshot.cache.ttl_changes:
            markers[plot.get_first_column(ttl_change.request_index, len(requests), column_count)] = TTL_CHANGE_MARKER
        footer = (
            plot.render_x_axis(column_count, markers),
            _render_request_labels(requests, column_count, column_count),
            _render_cache_legend(markers, column_count),
        )
        canvas = render_stacked_areas(areas, y_max, column_count, height - len(footer))
        return [*plot.add_y_axis(canvas, y_max), *footer]


def _has_turn_axis(requests: Sequence[Request]) -> bool:
    return requests[-1].turn.number >= MIN_TURNS_FOR_TURN_AXIS


def _build_markers(requests: Sequence[Request], column_count: int) -> dict[int, Span]:
    """Return the x axis markers by column. A compaction takes precedence over a miss in the same column."""
    markers = {}
    for index, request in enumerate(requests):
        if request.compactions:
            markers[plot.get_first_column(index, len(requests), column_count)] = plot.COMPACTION_MARKER
        elif request.misses:
            markers.setdefault(plot.get_first_column(index, len(requests), column_count), plot.MISS_MARKER)
    return markers


def _render_request_labels(requests: Sequence[Request], column_count: int, width: int) -> Line:
    """Return the x labels: turn numbers, or request numbers if there are too few turns.

    `requests` span the first `column_count` columns of a chart that has `width` columns.
    """
    request_count = len(requests)
    if not _has_turn_axis(requests):
        numbers = plot.select_tick_numbers(range(1, request_count + 1), request_count, column_count)
        labels = {plot.get_first_column(number - 1, request_count, column_count): str(number) for number in numbers}
        return plot.render_x_labels("req.", labels, width)
    turn_starts = {
        request.turn.number: index for index, request in enumerate(requests) if request.turn.request_count == 1
    }
    numbers = plot.select_tick_numbers(turn_starts, requests[-1].turn.number, column_count)
    labels = {
        plot.get_first_column(turn_starts[number], request_count, column_count): str(number)
        for number in reversed(numbers)  # so that the earliest turn in a column labels it
    }
    return plot.render_x_labels("turn", labels, width)


def _select_peak_indices(requests: Sequence[Request], column_count: int) -> list[int]:
    """Return the index of the largest request in each column, except that the last column has the latest request."""
    sizes = [request.used for request in requests]
    indices = [max(group, key=sizes.__getitem__) for group in plot.split_into_columns(len(sizes), column_count)]
    indices[-1] = len(sizes) - 1
    return indices


def _build_kind_areas(column_totals: Sequence[TokensByKind], tokens_per_pixel: float) -> list[Area]:
    """Return one area for each of KINDS. `column_totals` has the tokens by kind of each column."""
    stacks = (accumulate(_merge_thin_kinds(kind_totals, tokens_per_pixel)) for kind_totals in column_totals)
    top_edges = zip(*stacks, strict=True)
    return [Area(kind, top_edge) for kind, top_edge in zip(KINDS, top_edges, strict=True)]


def _merge_thin_kinds(kind_totals: TokensByKind, tokens_per_pixel: float) -> list[int]:
    """Return `kind_totals` with each kind that is thinner than MIN_AREA_PIXELS added to a visible neighbour.

    Rounding would otherwise make such a kind appear in some columns and not in others.
    """
    merged = list(kind_totals)
    min_tokens = min(MIN_AREA_PIXELS * tokens_per_pixel, max(kind_totals))
    visible_index = next(index for index, tokens in enumerate(kind_totals) if tokens >= min_tokens)
    for index, tokens in enumerate(kind_totals):
        if tokens >= min_tokens:
            visible_index = index
        elif tokens:
            merged[visible_index] += tokens
            merged[index] = 0
    return merged


def _compute_forecast_fan(snapshot: Snapshot, column_count: int) -> ForecastFan:
    """Return a fan with the same turns per column as the history. It has no columns if there is no live forecast."""
    headroom, turn_count, average_growth = snapshot.headroom, len(snapshot.turns), snapshot.growth.average
    is_live = snapshot.cursor_index is None and snapshot.status != SessionStatus.ENDED
    if not (is_live and headroom.tokens and headroom.turns_high and average_growth and turn_count):
        return ForecastFan()
    forecast_turn_count = headroom.turns_high + 1
    width_fraction = min(MAX_FAN_WIDTH_FRACTION, forecast_turn_count / (turn_count + forecast_turn_count))
    fan_column_count = min(column_count // 2, max(MIN_FAN_COLUMNS, round(width_fraction * column_count)))
    turns_per_column = turn_count / (column_count - fan_column_count)
    low_growth = headroom.tokens / forecast_turn_count
    high_growth = max(headroom.tokens / max(0.5, headroom.turns_low or 0), average_growth)
    return ForecastFan(
        start_tokens=snapshot.used or 0,
        column_count=fan_column_count,
        low_rate=low_growth * turns_per_column,
        average_rate=average_growth * turns_per_column,
        high_rate=high_growth * turns_per_column,
    )


def _is_short_history(history: WindowHistory, fan: ForecastFan) -> bool:
    return len(history.requests) < MIN_REQUESTS_TO_FILL_CHART and not fan.column_count


def _compute_y_max(snapshot: Snapshot, history: WindowHistory, fan: ForecastFan) -> float:
    peak_tokens = max(request.used for request in history.requests)
    limit_tokens = snapshot.limit.tokens if snapshot.limit else 0
    if limit_tokens and peak_tokens >= MIN_PEAK_FRACTION_TO_SHOW_LIMIT * limit_tokens:
        return 1.04 * max(peak_tokens, limit_tokens)
    if _is_short_history(history, fan):
        return peak_tokens * (1 + TOP_MARGIN_FRACTION_WITH_SHORT_HISTORY)
    return peak_tokens * (1 + (TOP_MARGIN_FRACTION_WITH_FAN if fan.column_count else TOP_MARGIN_FRACTION))


def _find_cursor_column(cursor_index: int, requests: Sequence[Request], column_count: int) -> int:
    """Return the last column that represents a request up to `cursor_index`."""
    past_count = bisect_right(requests, cursor_index, key=lambda request: request.index)
    return max(0, ceil(past_count * column_count / len(requests)) - 1)


def _draw_limit(canvas: list[Line], snapshot: Snapshot, y_max: float) -> None:
    """Draw the limit as a dashed line in the blank cells of `canvas`, or as an arrow if it is above `y_max`."""
    if snapshot.limit is None:
        return
    is_visible = snapshot.limit.tokens <= y_max
    row_index = plot.get_row_index(snapshot.limit.tokens, y_max, len(canvas))
    label_column, label_width = _find_widest_blank_run(canvas[row_index])
    if is_visible:
        canvas[row_index] = [
            Span("╌" * len(span.text), StyleRole.FAINT) if span.text.startswith(BLANK_CELL) else span
            for span in canvas[row_index]
        ]
    prefix = "╌" if is_visible else "↑"
    label = select_fitting([f"{prefix} {variant} " for variant in phrases.format_limit_label(snapshot)], label_width)
    if not label.endswith("…"):  # a truncated label is omitted
        canvas[row_index] = plot.overlay_span(canvas[row_index], label_column, render_muted(label))


def _find_widest_blank_run(line: Line) -> tuple[int, int]:
    """Return the first column and the width of the longest run of blank cells in `line`."""
    row = "".join(span.text for span in line)
    widest_run = max(re.finditer(f"{BLANK_CELL}*", row), key=lambda run: len(run[0]))
    return widest_run.start(), len(widest_run[0])


def _render_window_legend(markers: dict[int, Span], fan: ForecastFan, column_count: int) -> list[Line]:
    """Return a one-line legend of the markers in use and the fan, or no lines if there are neither."""
    entries = [
        [marker, render_muted(f" {label}")]
        for marker, label in WINDOW_LEGEND_LABELS.items()
        if marker in markers.values()
    ]
    if fan.column_count:
        entries.append([Span("█", StyleRole.FAN), render_muted(" forecast range")])
    return [[Span(" " * plot.Y_AXIS_WIDTH), *line] for line in pack_lines(entries, column_count)[:1]]


def _render_cache_legend(markers: dict[int, Span], column_count: int) -> Line:
    """Return a one-line legend of the areas and of the markers in use."""
    entries = [
        [marker, render_muted(f" {label}")]
        for marker, label in CACHE_LEGEND_LABELS.items()
        if marker.text == SWATCH_GLYPH or marker in markers.values()
    ]
    return [Span(" " * plot.Y_AXIS_WIDTH), *pack_lines(entries, column_count)[0]]
