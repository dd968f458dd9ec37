"""Recounts one conversation's tokens, with their recorded times and growth, under other settings. Performs no I/O."""

from math import inf

from msgspec import Struct

from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.pricing import Prices, TokenUsage
from ctxlens_tui.feeds.simulation.overhead import CompactionOverhead
from ctxlens_tui.feeds.simulation.traces import (
    ConversationTrace,
    RestartReason,
    SimulatedRequest,
    TieredRates,
    WindowRestart,
)
from ctxlens_tui.feeds.transcript.records import NO_INDEX, TTL_SECONDS

# Claude Code compacts a 1h cache of over IDLE_TOKENS after IDLE_SECONDS without a request.
IDLE_SECONDS = 54 * 60
IDLE_TOKENS = 200_000
IDLE_SETTING = "idleCompaction"
MIN_BREAK_COMPACTION_TOKENS = 100_000  # the smallest window that the user compacts before a break
MIN_HEADROOM_TOKENS = 20_000  # Claude Code raises a limit that would leave less than this free after a compaction
NEAR_LIMIT_RATIO = 0.9  # a compaction's recorded size can be as low as this fraction of the limit that triggered it

# By list prices and `SimulatedRequest.price_scale`.
type UsageByPrices = dict[tuple[Prices, float], TokenUsage]


class SimulationConfig(Struct, frozen=True, kw_only=True):
    """The settings to simulate. Each default keeps the recorded behaviour."""

    limit: int | None = None
    ttl: str = ""
    idle_compaction: bool | None = None  # whether Claude Code compacts a large 1h cache during a break
    min_break_seconds: float = inf  # the user compacts before a break this long, if the cache would expire in it
    removed_extensions: frozenset[str] = frozenset()  # extension keys


class TraceResult(Struct):
    extra_usage: UsageByPrices  # the simulated tokens minus the actual ones
    compaction_count: int = 0
    expiry_count: int = 0
    depends_on_overhead: bool = False  # if False, a trace without restarts has this result for every overhead


class Simulator:
    """Simulates one trace under one config. An instance is stateful, and good for one call of `simulate_period`."""

    def __init__(
        self, trace: ConversationTrace, rates: list[TieredRates], config: SimulationConfig, overhead: CompactionOverhead
    ) -> None:
        self._trace = trace
        self._rates = rates
        self._config = config
        self._overhead = overhead
        configured_limit = config.limit or trace.limit
        min_limit = trace.start_tokens + overhead.retained_tokens + overhead.reread_tokens + MIN_HEADROOM_TOKENS
        self._limit = max(configured_limit, min_limit)
        self._is_limit_changed = config.limit not in (None, trace.limit)
        self._adds_idle_compaction = (
            bool(config.idle_compaction) and trace.is_main and not trace.supports_idle_compaction
        )
        self._result = TraceResult({}, depends_on_overhead=min_limit > configured_limit)
        self._size_offset = 0  # the simulated window size minus the actual one, from added or skipped compactions
        self._removed_tokens = 0  # of `config.removed_extensions`
        # The state after the last simulated request.
        self._window_tokens = self._cached_tokens = self._actual_cached_tokens = 0
        self._ttl_seconds = self._actual_ttl_seconds = inf
        self._previous_rates: TieredRates | None = None
        # The pricing of the current request.
        self._current_rates: TieredRates | None = None  # None if the request is not counted
        self._price_scale = 1.0
        # The last entry of `extra_usage` that was looked up. Hashing its key for every request is slow.
        self._entry_prices: Prices | None = None
        self._entry_scale = 1.0
        self._entry_usage = TokenUsage()

    def simulate_period(self, period: Period) -> TraceResult:
        """Return the result for the requests in `period`."""
        since, until, rates, configured_ttl = period.since, period.until, self._rates, self._config.ttl
        recorded_ttl = None
        for request in self._trace.requests:
            is_counted = request.is_counted and since <= request.at < until
            self._current_rates = rates[request.rates_index] if is_counted else None
            self._price_scale = request.price_scale
            read_tokens = self._advance_to_request(request)
            ttl = configured_ttl or request.ttl
            self._actual_cached_tokens = request.used - request.uncached
            cached_tokens = self._actual_cached_tokens + self._size_offset - self._removed_tokens
            self._cached_tokens = cached_tokens if cached_tokens > 0 else 0  # `max` is slow in this loop
            self._window_tokens = self._cached_tokens + request.uncached
            if request.ttl != recorded_ttl:  # which is rare
                recorded_ttl = request.ttl
                self._ttl_seconds = TTL_SECONDS.get(ttl, inf)
                self._actual_ttl_seconds = TTL_SECONDS.get(recorded_ttl, inf)
            is_changed = self._window_tokens != request.used or read_tokens != request.read or ttl != recorded_ttl
            if self._current_rates and is_changed:
                self._add_request_difference(request, self._current_rates, read_tokens, ttl)
            self._previous_rates = None if request.rates_index == NO_INDEX else rates[request.rates_index]
        return self._result

    def _add_request_difference(
        self, request: SimulatedRequest, rates: TieredRates, read_tokens: int, ttl: str
    ) -> None:
        """Add the simulated minus the recorded tokens of `request`, whose cache read is at most `read_tokens`."""
        prices = rates.get_prices(self._window_tokens)
        has_tiers = rates.long_context.threshold_tokens >= 0
        if has_tiers and prices is not rates.get_prices(request.used):  # the whole request moves to the other tier
            self._select_entry(rates.get_prices(request.used)).add(request.usage, -1)
            self._select_entry(prices).add(request.usage)
        is_same_entry = prices is self._entry_prices and request.price_scale == self._entry_scale
        usage = self._entry_usage if is_same_entry else self._select_entry(prices)
        new_tokens = self._cached_tokens - read_tokens
        if new_tokens < 0:
            read_tokens, new_tokens = self._cached_tokens, 0
        usage.cache_read += read_tokens - request.read
        usage.write_5m -= self._actual_cached_tokens - request.read - request.write_1h
        usage.write_1h -= request.write_1h
        if not self._actual_cached_tokens:  # a provider that caches nothing
            usage.uncached += new_tokens
        elif ttl == "1h":
            usage.write_1h += new_tokens
        else:
            usage.write_5m += new_tokens

    def _select_entry(self, prices: Prices) -> TokenUsage:
        """Return the mutable entry of `extra_usage` for `prices` at the current price scale, and remember it."""
        self._entry_prices, self._entry_scale = prices, self._price_scale
        self._entry_usage = self._result.extra_usage.setdefault((prices, self._price_scale), TokenUsage())
        return self._entry_usage

    def _advance_to_request(self, request: SimulatedRequest) -> int:
        """Add or skip a compaction before `request`, and return the tokens that `request` reads from the cache."""
        previous_removed_tokens = self._removed_tokens
        if request.extension_tokens is not None and self._config.removed_extensions:
            self._removed_tokens = sum(request.extension_tokens.get(key, 0) for key in self._config.removed_extensions)
        if request.restart:
            return self._simulate_restart(request, request.restart)
        if self._size_offset < 0:  # a rewind cannot go back further than the last compaction
            min_offset = self._trace.start_tokens + self._overhead.summary_tokens - request.used
            self._size_offset = min(0, max(self._size_offset, min_offset))
        next_tokens = request.used + self._size_offset - self._removed_tokens
        if request.gap_seconds > IDLE_SECONDS or request.gap_seconds > self._ttl_seconds:
            read_tokens = self._simulate_break(request, next_tokens)
            if read_tokens is not None:
                return read_tokens
        if next_tokens >= self._limit and (self._is_limit_changed or self._size_offset) and self._window_tokens:
            pending_tokens = next_tokens - self._window_tokens
            return self._add_compaction(request, next_tokens, pending_tokens, is_warm=self._is_cache_warm(request))
        if request.is_expired and request.gap_seconds <= self._ttl_seconds > self._actual_ttl_seconds:
            return self._cached_tokens  # the longer TTL prevents the recorded expiry
        return self._adjust_recorded_read(request, previous_removed_tokens)

    def _simulate_break(self, request: SimulatedRequest, next_tokens: int) -> int | None:
        """Return the cache read of `request` after a break. None if unchanged, or if `next_tokens` hits the limit."""
        if self._should_compact_on_break(request):
            return self._add_compaction(request, self._window_tokens, next_tokens - self._window_tokens, is_warm=True)
        read_tokens = self._simulate_expiry(request)
        return read_tokens if next_tokens < self._limit else None

    def _simulate_expiry(self, request: SimulatedRequest) -> int | None:
        """Count an expiry before `request`. Return the cache read if a shorter TTL caused it, and otherwise None."""
        if request.gap_seconds <= self._ttl_seconds:
            return None
        shared_tokens = self._trace.shared_prefix_tokens
        is_new_expiry = self._ttl_seconds < self._actual_ttl_seconds and request.read > shared_tokens
        if self._current_rates and (is_new_expiry or request.is_expired):
            self._result.expiry_count += 1
        return self._scale_prefix(shared_tokens) if is_new_expiry else None

    def _adjust_recorded_read(self, request: SimulatedRequest, removed_tokens: int) -> int:
        """Return the recorded cache read of `request`, adjusted by the size offset and `removed_tokens`."""
        if request.read <= (prefix_tokens := self._trace.prefix_tokens):
            return self._scale_prefix(request.read)
        read_tokens = request.read + self._size_offset - removed_tokens
        return read_tokens if read_tokens >= prefix_tokens else max(self._scale_prefix(prefix_tokens), read_tokens)

    def _scale_prefix(self, tokens: int) -> int:
        """Return `tokens` of the initial context, minus the removed extensions' proportional share of them."""
        if not self._removed_tokens:
            return tokens
        return max(0, tokens - self._removed_tokens * tokens // max(1, self._trace.start_tokens))

    def _is_cache_warm(self, request: SimulatedRequest) -> bool:
        """Return whether `request` is within the simulated TTL, and had no miss with a cause other than expiry."""
        was_hit = 2 * request.read > self._actual_cached_tokens
        return request.gap_seconds <= self._ttl_seconds and (request.is_expired or was_hit)

    def _should_compact_on_break(self, request: SimulatedRequest) -> bool:
        """Return whether the client or the user compacts for the break that precedes `request`."""
        if self._adds_idle_compaction and self._can_compact_when_idle():
            return True
        is_break = request.gap_seconds > self._ttl_seconds and request.gap_seconds >= self._config.min_break_seconds
        min_tokens = max(MIN_BREAK_COMPACTION_TOKENS, 2 * self._trace.start_tokens)
        return is_break and self._trace.is_main and self._window_tokens >= min_tokens

    def _can_compact_when_idle(self) -> bool:
        return self._ttl_seconds > IDLE_SECONDS and self._window_tokens > IDLE_TOKENS

    def _add_compaction(
        self, request: SimulatedRequest, window_tokens: int, pending_tokens: int, *, is_warm: bool
    ) -> int:
        """Compact `window_tokens` before `request`, and return its cache read. `pending_tokens` stay in the window."""
        overhead, trace = self._overhead, self._trace
        self._add_summary_usage(self._cached_tokens if is_warm else 0, window_tokens, overhead.summary_tokens)
        retained_tokens = max(overhead.retained_tokens, overhead.summary_tokens + pending_tokens)
        self._size_offset = trace.start_tokens + retained_tokens + overhead.reread_tokens - request.used
        if self._current_rates:
            self._result.compaction_count += 1
        self._result.depends_on_overhead = True
        if request.gap_seconds > self._ttl_seconds:
            return self._scale_prefix(trace.shared_prefix_tokens)
        return self._scale_prefix(trace.prefix_tokens if is_warm else min(request.read, trace.prefix_tokens))

    def _simulate_restart(self, request: SimulatedRequest, restart: WindowRestart) -> int:
        """Refund a recorded compaction, and charge it again if it still occurs. Return the cache read of `request`."""
        shared_tokens = self._trace.shared_prefix_tokens
        if restart.reason is not RestartReason.CLEARED:
            summary_tokens = restart.summary_tokens or self._overhead.summary_tokens
            window_tokens = restart.window_tokens + self._size_offset - self._removed_tokens
            actual_read_tokens = self._actual_cached_tokens if restart.gap_seconds <= self._actual_ttl_seconds else 0
            self._add_summary_usage(actual_read_tokens, restart.window_tokens, summary_tokens, sign=-1)
            if not self._should_repeat_compaction(restart, window_tokens):
                self._size_offset += restart.window_tokens - request.used
                is_warm = request.gap_seconds <= self._ttl_seconds
                return self._cached_tokens if is_warm else self._scale_prefix(shared_tokens)
            read_tokens = self._cached_tokens if restart.gap_seconds <= self._ttl_seconds else 0
            self._add_summary_usage(read_tokens, window_tokens, summary_tokens)
            if self._current_rates:
                self._result.compaction_count += 1
        self._size_offset = 0
        is_new_expiry = self._ttl_seconds < request.gap_seconds <= self._actual_ttl_seconds
        return self._scale_prefix(min(request.read, shared_tokens) if is_new_expiry else request.read)

    def _should_repeat_compaction(self, restart: WindowRestart, window_tokens: int) -> bool:
        """Return whether the recorded `restart` still occurs when the simulated window holds `window_tokens`."""
        is_unchanged = not self._size_offset and not self._is_limit_changed
        if restart.reason is RestartReason.IDLE:
            has_same_conditions = is_unchanged and self._ttl_seconds == self._actual_ttl_seconds
            return self._config.idle_compaction is not False and (has_same_conditions or self._can_compact_when_idle())
        return restart.reason is RestartReason.MANUAL or is_unchanged or window_tokens >= NEAR_LIMIT_RATIO * self._limit

    def _add_summary_usage(self, read_tokens: int, window_tokens: int, summary_tokens: int, sign: int = 1) -> None:
        """Add or, with `sign` -1, refund a compaction's summary request, at the rates of the preceding request."""
        if self._current_rates:
            prices = (self._previous_rates or self._current_rates).get_prices(window_tokens)
            self._select_entry(prices).add(TokenUsage.build_summary(window_tokens, read_tokens, summary_tokens), sign)
