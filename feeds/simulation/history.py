"""Simulates many sessions together, as they were recorded except for the settings that a scenario changes."""

from collections.abc import Callable
from functools import cache, cached_property
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.payload.window import (
    FIRST_CLIENT_WITH_DEFAULT_WINDOW,
    UNBOUNDED,
    WINDOW_SETTING,
    CompactionConfig,
    WindowConfig,
    resolve_window,
)
from ctxlens_tui.feeds.pricing import TokenUsage
from ctxlens_tui.feeds.simulation.overhead import CompactionOverhead, OverheadRange
from ctxlens_tui.feeds.simulation.removals import INSTRUCTIONS, get_server_keys
from ctxlens_tui.feeds.simulation.simulator import (
    IDLE_SECONDS,
    IDLE_TOKENS,
    MIN_BREAK_COMPACTION_TOKENS,
    SimulationConfig,
    Simulator,
    TraceResult,
    UsageByPrices,
)
from ctxlens_tui.feeds.simulation.traces import ConversationTrace, SimulationInput
from ctxlens_tui.feeds.simulation.weighting import HistoryWeight, Subscription, compute_usd, merge_usage
from ctxlens_tui.feeds.transcript.records import SERVER

CURRENT_CLIENT_VERSION = ".".join(map(str, FIRST_CLIENT_WITH_DEFAULT_WINDOW))

# Returns the config of a trace, given its project directory.
type ConfigResolver = Callable[[str, ConversationTrace], SimulationConfig]


class SimulationResult(Struct, frozen=True):
    usd: float
    compaction_count: int
    expiry_count: int
    weights: tuple[float, ...] = ()  # at the low, the typical and the high read weight; empty without a subscription

    def get_cost(self, *, by_weight: bool) -> float:
        """Return the dollars or, with `by_weight`, the weight at the typical read weight."""
        return self.weights[1] if by_weight else self.usd


class CostRange(Struct, frozen=True):
    """A cost or a saving, in dollars or in weight."""

    typical: float
    amounts: tuple[float, ...]  # with each overhead and, for a weight, each read weight

    @property
    def low(self) -> float:
        return min(self.amounts)

    @property
    def high(self) -> float:
        return max(self.amounts)

    def __sub__(self, other: CostRange) -> CostRange:
        pairs = zip(self.amounts, other.amounts, strict=True)
        return CostRange(self.typical - other.typical, tuple(left - right for left, right in pairs))


class CostEstimate(Struct, frozen=True):
    """The result with each overhead of an `OverheadRange`."""

    low: SimulationResult
    typical: SimulationResult
    high: SimulationResult

    @property
    def amounts(self) -> tuple[float, float, float]:
        """The dollars with each overhead."""
        return self.low.usd, self.typical.usd, self.high.usd

    def get_range(self, *, by_weight: bool) -> CostRange:
        amounts = (*self.low.weights, *self.typical.weights, *self.high.weights) if by_weight else self.amounts
        return CostRange(self.typical.get_cost(by_weight=by_weight), amounts)


class SimulatedConversation:
    """One trace, with a cache of its results. Configs that are equivalent for it are simulated only once."""

    def __init__(self, simulation_input: SimulationInput, trace: ConversationTrace, period: Period) -> None:
        self.simulation_input = simulation_input
        self.trace = trace
        self.counted_requests = [request for request in trace.requests if request.is_counted and request.at in period]
        self._period = period
        self._ttls = {request.ttl for request in trace.requests}
        self._peak_tokens = max(request.used for request in trace.requests)
        self._has_restarts = any(request.restart for request in trace.requests)
        self._max_gap_seconds = max(request.gap_seconds for request in trace.requests)
        # The overhead in a key is None if the result does not depend on it.
        self._results: dict[tuple[SimulationConfig, CompactionOverhead | None], TraceResult] = {}

    @cached_property
    def extension_keys(self) -> frozenset[str]:
        return frozenset(key for request in self.trace.requests for key in request.extension_tokens or ())

    def sum_recorded_usage(self) -> UsageByPrices:
        totals: UsageByPrices = {}
        for request in self.counted_requests:
            prices = self.simulation_input.rates[request.rates_index].get_prices(request.used)
            totals.setdefault((prices, request.price_scale), TokenUsage()).add(request.usage)
        return totals

    def compute_result(self, config: SimulationConfig, overhead: CompactionOverhead) -> TraceResult:
        config = self._normalize_config(config)
        result = self._results.get((config, None)) or self._results.get((config, overhead))
        if result is None:
            simulator = Simulator(self.trace, self.simulation_input.rates, config, overhead)
            result = simulator.simulate_period(self._period)
            self._results[config, overhead if result.depends_on_overhead or self._has_restarts else None] = result
        return result

    def _normalize_config(self, config: SimulationConfig) -> SimulationConfig:
        """Reset the fields of `config` that cannot affect this trace, so that equivalent configs share a cache key."""
        peak_tokens = inf if self._has_restarts else self._peak_tokens  # a skipped compaction raises the peak
        is_limit_relevant = config.limit and config.limit <= peak_tokens and config.limit != self.trace.limit
        can_compact_when_idle = peak_tokens > IDLE_TOKENS and self._max_gap_seconds > IDLE_SECONDS
        return replace(
            config,
            limit=config.limit if is_limit_relevant else None,
            ttl="" if self._ttls == {config.ttl} else config.ttl,
            idle_compaction=config.idle_compaction if can_compact_when_idle else None,
            min_break_seconds=config.min_break_seconds if peak_tokens >= MIN_BREAK_COMPACTION_TOKENS else inf,
            # The `and` avoids computing `extension_keys` when nothing is removed.
            removed_extensions=config.removed_extensions and config.removed_extensions & self.extension_keys,
        )


class SimulationHistory:
    """The conversations that have a counted request in `period`, and their actual cost."""

    def __init__(
        self,
        inputs: list[SimulationInput],
        period: Period,
        overhead_range: OverheadRange,
        actual_usd: float,
        subscription: Subscription | None = None,
    ) -> None:
        self.period = period
        self.overhead_range = overhead_range
        self.actual_usd = actual_usd
        conversations = (
            SimulatedConversation(simulation_input, trace, period)
            for simulation_input in inputs
            for trace in simulation_input.traces
        )
        self.conversations = [conversation for conversation in conversations if conversation.counted_requests]
        self._main_conversations = sorted(
            (conversation for conversation in self.conversations if conversation.trace.is_main),
            key=lambda conversation: conversation.counted_requests[-1].at,
        )
        self.session_count = len({id(conversation.simulation_input) for conversation in self.conversations})
        self.request_count = sum(len(conversation.counted_requests) for conversation in self.conversations)
        uncounted_ids = set(map(id, subscription.uncounted_inputs if subscription else inputs))
        self._plan_conversations = {
            conversation
            for conversation in self.conversations
            if id(conversation.simulation_input) not in uncounted_ids
        }
        self.weight = self._build_weight(subscription) if subscription else None
        # Whether changes are judged by `weight`. A history with no session on the plan is judged by dollars.
        self.by_weight = bool(subscription and subscription.is_preferred and self.weight and self.weight.actual)

    @property
    def actual_cost(self) -> float:
        """The actual weight if `by_weight`, and otherwise the actual dollars."""
        return self.weight.actual if self.weight and self.by_weight else self.actual_usd

    @cached_property
    def plan_seconds(self) -> float:
        """The time from the subscription's first request to its last."""
        times = [request.at for conversation in self._plan_conversations for request in conversation.counted_requests]
        return max(times, default=0) - min(times, default=0)

    @property
    def has_uncounted_sessions(self) -> bool:
        """Whether `weight` leaves out a session."""
        return len(self._plan_conversations) < len(self.conversations)

    def estimate_cost(self, resolve_config: ConfigResolver) -> CostEstimate:
        """Return the totals under `resolve_config`, with the low, the typical and the high overhead."""
        configs = self._resolve_configs(resolve_config)
        return CostEstimate(
            low=self._sum_results(configs, self.overhead_range.low),
            typical=self._sum_results(configs, self.overhead_range.typical),
            high=self._sum_results(configs, self.overhead_range.high),
        )

    def estimate_typical_cost(self, resolve_config: ConfigResolver) -> SimulationResult:
        """Return the totals with the typical overhead only, for a third of the work of `estimate_cost`."""
        return self._sum_results(self._resolve_configs(resolve_config), self.overhead_range.typical)

    def find_active_extensions(self, resolve_config: ConfigResolver) -> set[str]:
        """Return the extension keys of each project's newest session, except those that `resolve_config` removes."""
        newest = {conversation.simulation_input.project: conversation for conversation in self._main_conversations}
        return {
            key
            for project, conversation in newest.items()
            for key in conversation.extension_keys - resolve_config(project, conversation.trace).removed_extensions
        }

    def list_servers(self) -> list[str]:
        """Return the sorted, normalized names of the MCP servers that any conversation loaded."""
        key_parts = (key.partition(" ") for conversation in self.conversations for key in conversation.extension_keys)
        return sorted({name for kind, _, name in key_parts if kind in (SERVER, INSTRUCTIONS)})

    def _resolve_configs(self, resolve_config: ConfigResolver) -> list[SimulationConfig]:
        return [
            resolve_config(conversation.simulation_input.project, conversation.trace)
            for conversation in self.conversations
        ]

    def _build_weight(self, subscription: Subscription) -> HistoryWeight:
        plan_usage: UsageByPrices = {}
        recorded_usd = 0.0
        for conversation in self.conversations:
            usage = conversation.sum_recorded_usage()
            recorded_usd += compute_usd(usage)
            if conversation in self._plan_conversations:
                merge_usage(plan_usage, usage)
        return HistoryWeight(subscription.quota, plan_usage, self.actual_usd / recorded_usd if recorded_usd else 1)

    def _sum_results(self, configs: list[SimulationConfig], overhead: CompactionOverhead) -> SimulationResult:
        usd, compaction_count, expiry_count = self.actual_usd, 0, 0
        plan_usage: UsageByPrices = {}
        for conversation, config in zip(self.conversations, configs, strict=True):
            result = conversation.compute_result(config, overhead)
            compaction_count += result.compaction_count
            expiry_count += result.expiry_count
            if result.extra_usage:
                usd += compute_usd(result.extra_usage)
                if conversation in self._plan_conversations:
                    merge_usage(plan_usage, result.extra_usage)
        weights = self.weight.apply_difference(plan_usage) if self.weight else ()
        return SimulationResult(max(0.0, usd), compaction_count, expiry_count, weights)


class Scenario(Struct, frozen=True, kw_only=True):
    """The options of `what-if`, under their parameter names. Each default keeps the recorded behaviour."""

    ttl: str = ""
    agent_ttl: str = ""
    window: int | None = None
    without_servers: tuple[str, ...] = ()
    compacts_before_breaks: bool = False

    def resolve_config(self, project: str, trace: ConversationTrace) -> SimulationConfig:
        return SimulationConfig(
            limit=_compute_limit_for_window(trace.model, trace.model_window, self.window) if self.window else None,
            ttl=self.ttl if trace.is_main else self.agent_ttl,
            min_break_seconds=0 if self.compacts_before_breaks else inf,
            removed_extensions=frozenset(key for server in self.without_servers for key in get_server_keys(server)),
        )


class ScenarioResult(Struct, frozen=True):
    scenario: Scenario
    history: SimulationHistory
    baseline: CostEstimate  # under the recorded settings
    changed: CostEstimate  # under `scenario`


def simulate_scenario(history: SimulationHistory, scenario: Scenario) -> ScenarioResult:
    """Return the cost of `history` under its recorded settings and under `scenario`."""
    baseline = history.estimate_cost(Scenario().resolve_config)
    return ScenarioResult(scenario, history, baseline, history.estimate_cost(scenario.resolve_config))


def compute_limit(model: str, model_window: int, config: CompactionConfig) -> int:
    """Return the size at which the current client compacts under `config`, or `model_window` if it does not."""
    window = resolve_window(WindowConfig(model, model_window, CURRENT_CLIENT_VERSION, config), UNBOUNDED)
    return window.limit if window and window.compacts else model_window


@cache
def _compute_limit_for_window(model: str, model_window: int, window: int) -> int:
    return compute_limit(model, model_window, CompactionConfig({}, {WINDOW_SETTING: window}))
