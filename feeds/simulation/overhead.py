"""Estimates a compaction's overhead in tokens from recorded compactions, and prices the next compaction with it."""

from collections.abc import Iterable, Sequence
from math import ceil

from msgspec import Struct

from ctxlens_tui.feeds.pricing import Prices, TokenUsage, compute_cost
lazy from ctxlens_tui.feeds.timeline.compactions import InitialWindow
lazy from ctxlens_tui.feeds.timeline.requests import Request
lazy from ctxlens_tui.feeds.timeline.timeline import Timeline
lazy from ctxlens_tui.feeds.transcript.records import NO_INDEX

PERCENTILES = (0.1, 0.5, 0.9)  # of `OverheadRange.low`, `typical` and `high`
# Rereads are counted over this many requests after a compaction. With fewer than the minimum, they are unknown.
MIN_OBSERVED_REQUESTS = 10
MAX_OBSERVED_REQUESTS = 30


class CompactionSample(Struct, frozen=True, array_like=True, gc=False):
    """The measured overhead of one recorded compaction. A field is None if the recording does not show it."""

    summary_tokens: int | None
    retained_tokens: int | None  # the size of the next request, minus the conversation's initial context
    reread_tokens: int | None  # dropped files that were read again


class CompactionOverhead(Struct, frozen=True):
    """The assumed overhead of a compaction, with the fields of `CompactionSample`."""

    summary_tokens: int
    retained_tokens: int
    reread_tokens: int


class OverheadRange(Struct, frozen=True):
    """The overhead of a compaction at each of PERCENTILES."""

    low: CompactionOverhead
    typical: CompactionOverhead
    high: CompactionOverhead
    sample_count: int = 0  # of the user's own compactions


# From 74 compactions in published sessions.
DEFAULT_OVERHEAD = OverheadRange(
    low=CompactionOverhead(2300, 1900, 1400),
    typical=CompactionOverhead(3400, 11_000, 7000),
    high=CompactionOverhead(5300, 20_000, 24_000),
)


class CompactionCost(Struct, frozen=True):
    """The cost of compacting now. Like a cache miss's cost, it is net of reading the same tokens from the cache."""

    cost: float
    payback_requests: int | None  # None if the compaction never pays back
    before_break_cost: float  # with the summary from a warm cache, and the new window written after the break
    cold_cost: float  # after the cache has expired


class RestartCosts(Struct, frozen=True):
    """The cost of compacting, at the typical and the high overhead, and of clearing."""

    typical: CompactionCost
    high: CompactionCost
    clear_cost: float
    cold_clear_cost: float


class ActionCosts(Struct, frozen=True):
    """The cost of each next action: continuing, compacting or clearing."""

    request_cost: float  # to read the window from the cache in one more request
    cold_cost: float  # to continue after the cache has expired
    restarts: RestartCosts | None  # None if the size of a new window is unknown
    client_compacts_first: bool = False  # during a break, before the cache expires


class CompactionSampler:
    """Measures the compactions of one conversation."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._final_samples: dict[
            int, CompactionSample
        ] = {}  # by request index, once later requests cannot change them

    def list_samples(self, requests: Sequence[Request]) -> list[CompactionSample]:
        """Return a sample for each compaction in `requests`.

        Skip a copied compaction, which counts in its original session, and one that begins the transcript, whose
        dropped items are unknown.
        """
        return [
            self._get_sample(request, min(MAX_OBSERVED_REQUESTS, len(requests) - request.index))
            for request in requests
            if request.compactions and not request.is_copy and request.previous_index != NO_INDEX
        ]

    def _get_sample(self, request: Request, max_requests: int) -> CompactionSample:
        if max_requests < MAX_OBSERVED_REQUESTS:
            return self._measure_compaction(request, max_requests)
        if request.index not in self._final_samples:
            self._final_samples[request.index] = self._measure_compaction(request, max_requests)
        return self._final_samples[request.index]

    def _measure_compaction(self, request: Request, max_requests: int) -> CompactionSample:
        """Return the sample of the compaction that precedes `request`, observing at most `max_requests` requests."""
        diff, start = self._timeline.get_compaction_diff(request), self._timeline.find_initial_window()
        observed_requests = diff.list_following_requests(max_requests)
        can_measure_rereads = len(observed_requests) >= MIN_OBSERVED_REQUESTS and request.record_index != NO_INDEX
        # Files that Claude Code reattaches by itself are in the first request, so they count as `retained_tokens`.
        return CompactionSample(
            summary_tokens=diff.summary_tokens or None,
            retained_tokens=max(0, request.used - start.tokens) if start else None,
            reread_tokens=sum(diff.find_reread_files(observed_requests[1:]).values()) if can_measure_rereads else None,
        )


def estimate_overhead(samples: Iterable[CompactionSample]) -> OverheadRange:
    """Return the overhead range that `samples` give, with DEFAULT_OVERHEAD as the prior."""
    samples = list(samples)
    by_field = [_estimate_percentiles(field_name, samples) for field_name in CompactionOverhead.__struct_fields__]
    low, typical, high = (CompactionOverhead(*token_counts) for token_counts in zip(*by_field, strict=True))
    return OverheadRange(low, typical, high, len(samples))


def _estimate_percentiles(field_name: str, samples: list[CompactionSample]) -> list[int]:
    """Return p10, p50 and p90 of `field_name` in `samples`, pooled with five prior values from DEFAULT_OVERHEAD."""
    defaults = (DEFAULT_OVERHEAD.low, DEFAULT_OVERHEAD.typical, DEFAULT_OVERHEAD.high)
    low, typical, high = (getattr(overhead, field_name) for overhead in defaults)
    prior_values = [low, (low + typical) / 2, typical, (typical + high) / 2, high]
    measured_values = [value for sample in samples if (value := getattr(sample, field_name)) is not None]
    pooled_values = sorted(prior_values + measured_values)
    return [round(_compute_percentile(pooled_values, fraction)) for fraction in PERCENTILES]


def _compute_percentile(sorted_values: list[float], fraction: float) -> float:
    """Return the Hazen percentile of `sorted_values` at `fraction`, interpolated linearly."""
    last_index = len(sorted_values) - 1
    rank = min(last_index, max(0, fraction * len(sorted_values) - 0.5))
    lower, upper = sorted_values[int(rank)], sorted_values[min(last_index, int(rank) + 1)]
    return lower + (upper - lower) * (rank % 1)


def compute_restart_costs(
    window_tokens: int, start: InitialWindow, prices: Prices, ttl: str, overhead_range: OverheadRange
) -> RestartCosts:
    """Return the cost of compacting or clearing a window of `window_tokens` whose initial context is `start`."""
    return RestartCosts(
        typical=_compute_compaction_cost(window_tokens, start, prices, ttl, overhead_range.typical),
        high=_compute_compaction_cost(window_tokens, start, prices, ttl, overhead_range.high),
        clear_cost=compute_cost(TokenUsage.build_rewrite(start.tokens - start.prefix_tokens, ttl), prices),
        cold_clear_cost=compute_cost(TokenUsage.build_rewrite(start.tokens, ttl), prices),
    )


def _compute_compaction_cost(
    window_tokens: int, start: InitialWindow, prices: Prices, ttl: str, overhead: CompactionOverhead
) -> CompactionCost:
    new_window_tokens = start.tokens + max(overhead.retained_tokens, overhead.summary_tokens) + overhead.reread_tokens
    warm_summary_cost = compute_cost(
        TokenUsage.build_summary(window_tokens, window_tokens, overhead.summary_tokens), prices
    )
    cold_summary_cost = compute_cost(TokenUsage.build_summary(window_tokens, 0, overhead.summary_tokens), prices)
    warm_rewrite_cost = compute_cost(TokenUsage.build_rewrite(new_window_tokens - start.prefix_tokens, ttl), prices)
    cold_rewrite_cost = compute_cost(TokenUsage.build_rewrite(new_window_tokens, ttl), prices)
    saving_per_request = compute_cost(TokenUsage(cache_read=window_tokens - new_window_tokens), prices)
    cost = warm_summary_cost + warm_rewrite_cost
    return CompactionCost(
        cost=cost,
        payback_requests=max(1, ceil(cost / saving_per_request)) if saving_per_request > 0 else None,
        before_break_cost=warm_summary_cost + cold_rewrite_cost,
        cold_cost=cold_summary_cost + cold_rewrite_cost,
    )
