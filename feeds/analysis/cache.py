"""Analyze the prompt cache at a cursor: its hit ratio, expiry and misses, and whether compacting would save money."""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.snapshot import CacheState, CauseTotal, Snapshot, TtlChange
from ctxlens_tui.feeds.payload.fields import is_same_model
from ctxlens_tui.feeds.pricing import Prices, TokenUsage, Unit, compute_cost, find_prices
from ctxlens_tui.feeds.simulation.overhead import ActionCosts, OverheadRange, compute_restart_costs
from ctxlens_tui.feeds.simulation.simulator import IDLE_TOKENS
from ctxlens_tui.feeds.timeline.requests import CacheMiss, Request
from ctxlens_tui.feeds.transcript.records import NO_INDEX, TTL_SECONDS

RECENT_REQUEST_COUNT = 10

# Nothing is suggested while both costs are below these.
MIN_SUGGESTION_REQUEST_USD = 0.02
MIN_SUGGESTION_COLD_USD = 0.50
MAX_PAYBACK_REQUESTS = 30  # a few typical turns
IDLE_TTL_FRACTION = 0.25  # the user is assumed to be idle when less than this fraction of the TTL remains


class HitRatio(Struct, frozen=True):
    value: float
    request_count: int
    is_estimated: bool


class Expiry(Struct, frozen=True):
    at: float | None = None
    is_cold: bool = False


class Suggestion(Enum):
    """The message to show about the cost of continuing."""

    NONE = auto()
    CACHE_COLD = auto()
    CLIENT_COMPACTS = auto()
    COMPACT_BEFORE_BREAK = auto()
    COMPACT = auto()
    BREAK_COST = auto()


def compute_cache_state(cursor: TimelineCursor) -> CacheState:
    """Return the state of the prompt cache at `cursor`."""
    if not cursor.requests:
        return CacheState()
    last_request = cursor.requests[-1]
    has_cache = bool(last_request.totals.read_tokens or last_request.usage.written)  # some providers do not cache
    hit_ratio = _compute_hit_ratio(cursor)
    misses = tuple([miss for request in cursor.requests for miss in request.misses])
    miss_total = _sum_misses((), misses)
    next_model = _find_next_model(cursor) if has_cache else ""
    expiry = _find_expiry(cursor, next_model) if has_cache else Expiry()
    cold_tokens = cursor.used if has_cache else None
    prices = _get_next_prices(cursor, next_model)
    cold_cost = None
    if cold_tokens and prices:
        cold_cost = compute_cost(TokenUsage.build_rewrite(cold_tokens, last_request.ttl), prices)
    return CacheState(
        hit_ratio=hit_ratio.value if has_cache else None,
        recent_hit_ratio=_compute_recent_hit_ratio(cursor.requests) if has_cache else None,
        estimated=hit_ratio.is_estimated,
        requests=hit_ratio.request_count,
        ttl=last_request.ttl,
        expires_at=expiry.at,
        is_cold=expiry.is_cold,
        next_model=next_model,
        cold_tokens=cold_tokens,
        cold_cost=cold_cost,
        misses=misses,
        missed_tokens=miss_total.tokens,
        missed_cost=miss_total.cost,
        by_cause=_sum_misses_by_cause(misses),
        ttl_changes=_find_ttl_changes(cursor.requests),
    )


def _find_ttl_changes(requests: Sequence[Request]) -> tuple[TtlChange, ...]:
    pairs = enumerate(pairwise(requests), 1)
    return tuple([TtlChange(index, old.ttl, new.ttl) for index, (old, new) in pairs if old.ttl != new.ttl and old.ttl])


def _compute_hit_ratio(cursor: TimelineCursor) -> HitRatio:
    requests, payload = cursor.requests, cursor.payload_snapshot
    # Use the source that covers more requests: payloads skip some, and the counters omit those before the feed began.
    if payload and payload.hit_ratio is not None and payload.requests >= len(requests):
        is_start_known = cursor.timeline.log.includes_start or requests[0].record_index != NO_INDEX
        return HitRatio(payload.hit_ratio, payload.requests, not is_start_known)
    totals = requests[-1].totals
    return HitRatio(totals.read_tokens / totals.input_tokens, len(requests), requests[-1].record_index == NO_INDEX)


def _compute_recent_hit_ratio(requests: Sequence[Request]) -> float | None:
    if len(requests) <= RECENT_REQUEST_COUNT:
        return None
    totals, earlier_totals = requests[-1].totals, requests[-1 - RECENT_REQUEST_COUNT].totals
    return (totals.read_tokens - earlier_totals.read_tokens) / (totals.input_tokens - earlier_totals.input_tokens)


def _find_expiry(cursor: TimelineCursor, next_model: str) -> Expiry:
    last_request, payload = cursor.requests[-1], cursor.payload_snapshot
    if next_model:  # each model has a separate cache
        return Expiry(is_cold=True)
    if payload and last_request.sample_index != NO_INDEX and (payload.expires_at or payload.warm is False):
        return Expiry(payload.expires_at, payload.warm is False)
    ttl_seconds = TTL_SECONDS.get(last_request.ttl)
    return Expiry(last_request.started_at + ttl_seconds if last_request.started_at and ttl_seconds else None)


def _get_next_prices(cursor: TimelineCursor, next_model: str) -> Prices | None:
    """Return the prices of the next request. A quota's are at its present scale, not at the last request's."""
    timeline, last_request = cursor.timeline, cursor.requests[-1]
    if next_model:
        return timeline.prices.get_prices(next_model, last_request.used)
    if timeline.unit is Unit.USD:
        return last_request.prices
    return find_prices(timeline.prices, replace(last_request.record, at=None), last_request.used)


def _find_next_model(cursor: TimelineCursor) -> str:
    """Return the model that `/model` has selected since the last request, or "" if the model is unchanged."""
    if cursor.is_past:
        return ""
    timeline, last_request = cursor.timeline, cursor.requests[-1]
    if last_request.sample_index == NO_INDEX:
        selected_model, previous_model = timeline.parsed.chosen_model, last_request.model
    else:
        selected_model = cursor.window_config.model
        previous_model = timeline.log.samples[last_request.sample_index].request.model
    is_unchanged = is_same_model(selected_model, previous_model) or is_same_model(selected_model, last_request.model)
    return "" if is_unchanged else timeline.model_by_alias.get(selected_model, selected_model)


def _sum_misses_by_cause(misses: Iterable[CacheMiss]) -> tuple[CauseTotal, ...]:
    """Return one total for each combination of causes, in descending order of tokens."""
    groups: dict[tuple[str, ...], list[CacheMiss]] = {}
    for miss in misses:
        groups.setdefault(miss.causes, []).append(miss)
    totals = (_sum_misses(causes, group) for causes, group in groups.items())
    return tuple(sorted(totals, key=lambda total: -total.tokens))


def _sum_misses(causes: tuple[str, ...], misses: Sequence[CacheMiss]) -> CauseTotal:
    """Return the total of `misses`. Its `cost` is None if the cost of any miss is unknown."""
    costs = [miss.cost for miss in misses]
    cost = None if None in costs else sum(filter(None, costs))
    return CauseTotal(causes, len(misses), sum(miss.tokens or 0 for miss in misses), cost)


def compute_action_costs(
    cursor: TimelineCursor, cache: CacheState, overhead: OverheadRange, *, allows_idle_compaction: bool
) -> ActionCosts | None:
    """Return the costs of continuing, compacting and clearing at `cursor`, or None without prices or a cache.

    `allows_idle_compaction` is whether the client's version and settings let it compact while the user is idle.
    """
    prices = _get_next_prices(cursor, cache.next_model) if cursor.requests else None
    used, ttl = cursor.used, cache.ttl
    if not (prices and used) or cache.hit_ratio is None:
        return None
    start = cursor.timeline.find_initial_window()
    return ActionCosts(
        request_cost=compute_cost(TokenUsage(cache_read=used), prices),
        cold_cost=compute_cost(TokenUsage.build_rewrite(used, ttl), prices),
        restarts=compute_restart_costs(used, start, prices, ttl, overhead) if start else None,
        client_compacts_first=allows_idle_compaction and ttl == "1h" and used > IDLE_TOKENS,
    )


def choose_suggestion(snapshot: Snapshot, now: float) -> Suggestion:
    """Return the suggestion for `snapshot`. Compacting is suggested only if it saves money at its p90 cost."""
    costs, seconds_left = snapshot.action_costs, snapshot.cache.get_seconds_left(now)
    if costs is None or _is_cheap(costs, snapshot.cost_per_usd):
        return Suggestion.NONE
    if seconds_left == 0:
        return Suggestion.CACHE_COLD
    is_idle = seconds_left is not None and seconds_left < IDLE_TTL_FRACTION * TTL_SECONDS.get(snapshot.cache.ttl, 0)
    return Suggestion.COMPACT if _has_short_payback(costs) and not is_idle else choose_break_suggestion(costs)


def choose_break_suggestion(costs: ActionCosts) -> Suggestion:
    """Return the suggestion for a break that outlasts the cache's TTL."""
    if costs.client_compacts_first:
        return Suggestion.CLIENT_COMPACTS
    is_compacting_cheaper = costs.restarts is not None and costs.restarts.high.before_break_cost < costs.cold_cost
    return Suggestion.COMPACT_BEFORE_BREAK if is_compacting_cheaper else Suggestion.BREAK_COST


def _is_cheap(costs: ActionCosts, cost_per_usd: float) -> bool:
    return (
        costs.request_cost < MIN_SUGGESTION_REQUEST_USD * cost_per_usd
        and costs.cold_cost < MIN_SUGGESTION_COLD_USD * cost_per_usd
    )


def _has_short_payback(costs: ActionCosts) -> bool:
    request_count = costs.restarts.high.payback_requests if costs.restarts else None
    return request_count is not None and request_count <= MAX_PAYBACK_REQUESTS
