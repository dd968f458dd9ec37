"""The prompt cache panels: the hit ratio, the expiry countdown, and the table of misses with their causes."""

from collections.abc import Hashable

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.cache import RECENT_REQUEST_COUNT
from ctxlens_tui.feeds.analysis.snapshot import CacheState
from ctxlens_tui.feeds.messages import notes, phrases
from ctxlens_tui.feeds.messages.units import describe_cost, format_cost
from ctxlens_tui.feeds.payload.counters import describe_miss_causes
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.timeline.requests import CacheMiss
from ctxlens_tui.widgets.layout import BLANK_ROW, Block, Filler, Panel, Priority, ViewModel, accumulate_blocks
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    align_left,
    align_right,
    measure_width,
    render_heading,
    render_muted,
    render_paragraph,
    select_fitting,
)
from ctxlens_tui.widgets.tables.row_list import RowList, TableColumn, render_cells, render_column_headers

EXPIRY_WARNING_SECONDS = 60
MIN_WARNING_USD = 0.25
PRIMARY_CAUSE_COUNT = 3


class CachePanel(Panel[ViewModel]):
    """The main view's cache heading, with a one-line summary of the misses."""

    has_countdown = True

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        cache = view_model.snapshot.cache
        if cache.hit_ratio is None:
            return []
        return accumulate_blocks(
            Block(Priority.REQUIRED, [_render_cache_heading(view_model, width)]),
            Block(Priority.HIGH, _render_miss_summary(cache, view_model.snapshot.unit, view_model.now, width)),
        )


class CacheStatisticsPanel(Panel[ViewModel]):
    """The cache view's heading, with the request count, the TTL and the cost of expiry."""

    has_countdown = True

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        cache = view_model.snapshot.cache
        if cache.hit_ratio is None:
            return [
                Block(Priority.REQUIRED, [render_heading("cache", ["nothing reported yet"], width, StyleRole.MUTED)])
            ]
        recent_hit_ratio = (
            None
            if cache.recent_hit_ratio is None
            else f"{text.compute_percent(cache.recent_hit_ratio)}% hit in the last {RECENT_REQUEST_COUNT}"
        )
        statistics = (
            text.format_count(cache.requests, "request"),
            recent_hit_ratio,
            cache.ttl and f"{cache.ttl} lifetime",
        )
        ttl_changes = [
            [render_muted(f"lifetime {change.old} to {change.new} at request {change.request_index + 1}")]
            for change in cache.ttl_changes[-2:]
        ]
        snapshot = view_model.snapshot
        expiry_phrases = () if snapshot.is_final else phrases.format_expiry_cost(cache, snapshot.unit, view_model.now)
        return accumulate_blocks(
            Block(Priority.REQUIRED, [_render_cache_heading(view_model, width)]),
            Block(
                Priority.NORMAL,
                [
                    [
                        render_muted(
                            select_fitting(
                                [phrases.join_parts(*statistics), phrases.join_parts(*statistics[:2])], width
                            )
                        )
                    ]
                ],
            ),
            Block(Priority.HIGH, [[Span(select_fitting(expiry_phrases, width))]] if expiry_phrases else []),
            Block(Priority.LOW, ttl_changes),
        )


class MissCausesPanel(Panel[ViewModel]):
    """The count, tokens and cost of the misses, by cause."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        cache, unit = view_model.snapshot.cache, view_model.snapshot.unit
        if not (total := phrases.format_miss_totals(cache, unit)):
            return []
        rows = []
        for cause in cache.by_cause if len(cache.misses) > len(cache.by_cause) else ():
            amounts = (
                f"{align_right(text.format_tokens(cause.tokens), 7)}{align_right(format_cost(cause.cost, unit), 8)}"
            )
            label = align_left(describe_miss_causes(cause.causes), width - 5 - len(amounts))
            rows.append([render_muted(align_right(f"{cause.misses}× ", 5)), Span(label), Span(amounts)])
        return accumulate_blocks(
            Block(Priority.REQUIRED, [render_heading("misses", total, width)]),
            Block(Priority.NORMAL, rows[:PRIMARY_CAUSE_COUNT]),
            Block(Priority.LOW, rows[PRIMARY_CAUSE_COUNT:]),
            Block(Priority.LOW, BLANK_ROW.lines if rows else []),
        )


def _render_cache_heading(view_model: ViewModel, width: int) -> Line:
    snapshot, cache = view_model.snapshot, view_model.snapshot.cache
    if snapshot.is_final or snapshot.cursor_index is not None:
        return render_heading("cache", [phrases.format_hit_ratio(cache)], width)
    expires_soon = 0 < (cache.get_seconds_left(view_model.now) or 0) < EXPIRY_WARNING_SECONDS
    is_expensive = (cache.cold_cost or 0) >= MIN_WARNING_USD * snapshot.cost_per_usd
    role = StyleRole.WARNING if expires_soon and is_expensive else StyleRole.STRONG
    return render_heading("cache", phrases.format_cache_status(cache, view_model.now), width, role)


def _render_miss_summary(cache: CacheState, unit: Unit, now: float, width: int) -> list[Line]:
    if not cache.misses:
        return []
    last_miss = cache.misses[-1]
    total = ", ".join(
        filter(None, (text.format_count(len(cache.misses), "miss", "misses"), describe_cost(cache.missed_cost, unit)))
    )
    qualifier, cause = "last" if len(cache.misses) > 1 else "", notes.format_miss_summary(last_miss)
    time_phrase = " ".join(
        filter(None, (qualifier, f"at {text.format_time(last_miss.at, now)}" if last_miss.at else ""))
    )
    short_cause = (
        describe_miss_causes(last_miss.causes)
        if len(cache.by_cause) == 1
        else f"last: {describe_miss_causes(last_miss.causes)}"
    )
    suffixes = [
        f" · {time_phrase}: {cause}" if time_phrase else f" · {cause}",
        f" · last: {cause}",
        f" · {short_cause}",
        "",
    ]
    return [[Span("× ", StyleRole.MISS), Span(total), render_muted(select_fitting(suffixes, width - 2 - len(total)))]]


MISS_COLUMNS = (TableColumn("tokens", 7, 50), TableColumn("cost", 8, role=StyleRole.PLAIN))


class MissTable(Filler[ViewModel], RowList[CacheMiss]):
    _now = 0.0
    _unit = Unit.USD

    def request_heights(self, view_model: ViewModel) -> dict[Priority, int]:
        """Update the rows and return the requested heights. `MissExplanation` reads the rows before they are drawn."""
        misses, self._now = view_model.snapshot.cache.misses[::-1], view_model.now
        self._unit = view_model.snapshot.unit
        if misses != self.items:
            self.set_items(misses)
        self.max_height = len(misses) + 1
        return {Priority.REQUIRED: min(3, self.max_height), Priority.NORMAL: min(6, self.max_height)} if misses else {}

    def draw_content(self, view_model: ViewModel, width: int, height: int) -> None:
        """Do nothing: the table renders its rows on demand."""

    def get_row_key(self, item: CacheMiss) -> Hashable:
        return item.request_index, item.causes

    def render_header(self, width: int) -> Line:
        numeric_cells = render_column_headers(MISS_COLUMNS, width, cost=phrases.COST_HEADERS[self._unit])
        return [render_muted(align_left("newest first", width - measure_width(numeric_cells))), *numeric_cells]

    def render_row(self, item: CacheMiss, width: int) -> Line:
        timestamp = render_muted(f"{text.format_time(item.at, self._now) if item.at else '':<5} ")
        numeric_cells = render_cells(
            MISS_COLUMNS,
            {"tokens": phrases.format_miss_tokens(item), "cost": phrases.format_miss_cost(item, self._unit)},
            width,
        )
        return [
            timestamp,
            Span(align_left(notes.format_miss_summary(item), width - measure_width([timestamp, *numeric_cells]))),
            *numeric_cells,
        ]


class MissExplanation(Panel[ViewModel]):
    def __init__(self, table: MissTable) -> None:
        super().__init__()
        self._table = table

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        miss = self._table.selected
        if miss is None:
            return []
        advice = notes.format_miss_advice(miss.causes, view_model.snapshot.unit)
        title = render_heading(
            f"request {miss.request_index + 1}", [notes.CAUSE_SOURCE_LABELS[miss.cause_source]], width, StyleRole.MUTED
        )
        return accumulate_blocks(
            BLANK_ROW,
            Block(Priority.HIGH, [title, *render_paragraph(notes.format_miss_details(miss), width)]),
            Block(Priority.NORMAL, render_paragraph(advice, width, StyleRole.MUTED)),
        )
