"""Accumulate the payloads' `prompt_cache` counters across a session's processes, and describe cache miss causes."""

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.payload.fields import PayloadUsage
from ctxlens_tui.feeds.payload.turns import CacheMissEvent, CounterEvent
from ctxlens_tui.feeds.storage.slots_record import SlotsRecord
from ctxlens_tui.feeds.values import JsonDict

MAX_OPEN_PROCESSES = 8
MAX_MISSES_PER_PAYLOAD = 1000
MIN_WARM_START_HIT_RATIO = 0.8  # a first request reads this much after a resume on a warm cache

_SWITCH_EARLY_ADVICE = "It invalidates the cache, so switch early in a session, or just after a compaction."

# Cause identifier: (description, advice).
MISS_CAUSES = frozendict(
    {
        "system_prompt_changed": (
            "system prompt changed",
            "Add directories, change plugins and update Claude Code before a long session.",
        ),
        "tools_changed": (
            "tools changed",
            "Turn MCP servers on or off between sessions, and leave tool search on so that tools load late.",
        ),
        "model_changed": (
            "model changed",
            "Each model has its own cache. Switch early, or delegate the task to a subagent.",
        ),
        "fast_mode_changed": ("fast mode switched", _SWITCH_EARLY_ADVICE),
        "cache_scope_or_ttl_changed": (
            "cache scope or lifetime changed",
            "Keep one cache lifetime for a whole session.",
        ),
        "betas_changed": (
            "API features changed",
            "This follows an update or a feature toggle. Update between sessions.",
        ),
        "effort_changed": ("effort changed", _SWITCH_EARLY_ADVICE),
        "thinking_mode_changed": ("thinking switched", _SWITCH_EARLY_ADVICE),
        "thinking_display_changed": ("thinking display changed", _SWITCH_EARLY_ADVICE),
        "auto_mode_changed": ("auto mode switched", _SWITCH_EARLY_ADVICE),
        "overage_changed": ("extra usage began or ended", "Crossing a plan's limit invalidates the cache."),
        "extra_body_changed": (
            "extra request fields changed",
            "Keep CLAUDE_CODE_EXTRA_BODY the same for a whole session.",
        ),
        "defer_loading_changed": ("tool loading changed", "Keep ENABLE_TOOL_SEARCH the same for a whole session."),
        "messages_rewritten": (
            "earlier messages changed",
            "Claude Code edited the history, as it does to drop old thinking or results. A smaller context costs less.",
        ),
        "ttl_expired_5m": (
            "idle past the 5m cache",
            'Reply within five minutes. "promptCacheTtl": "1h" saves only with frequent breaks: its writes cost more.',
        ),
        "ttl_expired_1h": (
            "idle past the 1h cache",
            "Before a long break, compact a large context while the cache is still warm.",
        ),
        "likely_server_side": (
            "the server dropped the cache",
            "Nothing changed on your side, so there is nothing to do.",
        ),
        "unknown": ("cause unknown", "If it recurs, look for a hook, proxy or gateway that alters requests."),
    }
)


class CacheTotals(SlotsRecord):
    __slots__ = ("input_tokens", "read_tokens", "requests")

    def __init__(self, requests: int = 0, read_tokens: float = 0, input_tokens: float = 0) -> None:
        self.requests, self.read_tokens, self.input_tokens = requests, read_tokens, input_tokens

    def __add__(self, other: CacheTotals) -> CacheTotals:
        read_tokens, input_tokens = self.read_tokens + other.read_tokens, self.input_tokens + other.input_tokens
        return CacheTotals(self.requests + other.requests, read_tokens, input_tokens)

    @property
    def hit_ratio(self) -> float | None:
        return self.read_tokens / self.input_tokens if self.input_tokens else None


class ProcessCounters(SlotsRecord):
    """The counters of one Claude Code process. They restart from zero when a session is resumed."""

    __slots__ = ("causes", "counts", "hit_ratio", "observed_tokens", "observed_uncached_tokens", "process")

    def __init__(self, process: str) -> None:
        self.process = process
        self.counts: dict[str, int] = {}
        self.causes: dict[str, int] = {}
        self.hit_ratio: float | None = None
        self.observed_tokens = self.observed_uncached_tokens = 0  # summed over the requests seen in payloads

    def update_requests(self, prompt_cache: JsonDict) -> CounterEvent:
        """Update the request counters from `prompt_cache`, and return their increase."""
        if (ratio := values.parse_number(prompt_cache.get("hit_ratio"))) is not None and ratio <= 1:
            self.hit_ratio = ratio
        _update_counter(self.counts, prompt_cache, "cache_write_tokens")
        return CounterEvent(
            _update_counter(self.counts, prompt_cache, "requests"),
            _update_counter(self.counts, prompt_cache, "expected_rebuilds"),
        )

    def update_misses(self, prompt_cache: JsonDict) -> CacheMissEvent | None:
        """Update the miss counters from `prompt_cache`. Return the new misses, or None if there are none."""
        if not (miss_count := _update_counter(self.counts, prompt_cache, "misses")):
            return None
        by_cause = values.parse_dict(prompt_cache.get("miss_causes"))
        causes = {
            values.parse_string(name): increase
            for name in by_cause
            if (increase := _update_counter(self.causes, by_cause, name))
        }
        tokens = _update_counter(self.counts, prompt_cache, "miss_recache_tokens") or None
        return CacheMissEvent(min(miss_count, MAX_MISSES_PER_PAYLOAD), tokens, causes)

    def compute_totals(self) -> CacheTotals:
        """Return the totals. The payload has no input total, so derive it from the unread tokens and `hit_ratio`."""
        requests = self.counts.get("requests", 0)
        if self.hit_ratio is None:
            return CacheTotals(requests)
        unread_tokens = self.counts.get("cache_write_tokens", 0) + self.observed_uncached_tokens
        input_tokens = max(unread_tokens / (1 - self.hit_ratio) if self.hit_ratio < 1 else 0, self.observed_tokens or 1)
        return CacheTotals(requests, input_tokens * self.hit_ratio, input_tokens)


class CacheCounters(SlotsRecord):
    """The cache counters of a session, across all of its processes."""

    __slots__ = (
        "closed_totals",
        "has_gap",
        "missed_start",
        "observed_tokens",
        "output_tokens",
        "processes",
        "starting_process",
        "uncounted_usage",
    )

    def __init__(self) -> None:
        self.processes: list[ProcessCounters] = []
        self.closed_totals = CacheTotals()
        self.observed_tokens = self.output_tokens = 0
        self.starting_process: str | None = None  # the process of the last payload without counters
        self.uncounted_usage: PayloadUsage | None = None  # usage from a process that has no counters yet
        self.has_gap = False  # the counters omit requests, or may do so
        self.missed_start = False  # a process was first seen at its first response, so it may be a resume

    def track_process(self, process: str, prompt_cache: JsonDict) -> ProcessCounters | None:
        """Return the counters of `process`, starting new ones if it is new or its request count has decreased.

        Return None if `prompt_cache` has no request count.
        """
        requests = values.parse_count(prompt_cache.get("requests"))
        if requests is None:
            self.starting_process = process
            return None
        counters = self._find_process(process)
        if counters and requests >= counters.counts.get("requests", 0):
            return counters
        if counters is None:
            self._check_coverage(process, requests, values.parse_count(prompt_cache.get("cache_write_tokens")))
        if counters or len(self.processes) == MAX_OPEN_PROCESSES:
            self.closed_totals += self.processes.pop(self.processes.index(counters) if counters else 0).compute_totals()
        self.processes.append(ProcessCounters(process))
        return self.processes[-1]

    def record_request(self, process: str, usage: PayloadUsage) -> None:
        """Add the `usage` of a request that was seen in a payload."""
        self.observed_tokens += usage.used
        self.output_tokens += usage.output
        if counters := self._find_process(process):
            counters.observed_tokens += usage.used
            counters.observed_uncached_tokens += usage.uncached
        else:
            self.has_gap = self.has_gap or self.uncounted_usage is not None
            self.uncounted_usage = usage

    def compute_totals(self) -> CacheTotals:
        return sum((counters.compute_totals() for counters in self.processes), self.closed_totals)

    def count_total_tokens(self) -> int:
        """Return the session's input tokens plus its output tokens."""
        return max(round(self.compute_totals().input_tokens), self.observed_tokens) + self.output_tokens

    def _check_coverage(self, process: str, request_count: int, written_tokens: int | None) -> None:
        """Record whether requests may precede the first counters of `process`."""
        usage, self.uncounted_usage = self.uncounted_usage, None
        if usage and (request_count, written_tokens) != (1, usage.written):  # not this process's first request
            self.has_gap = True
        if process != self.starting_process:
            self.missed_start = True
            self.has_gap = self.has_gap or request_count > 1

    def _find_process(self, process: str) -> ProcessCounters | None:
        return next((counters for counters in self.processes if counters.process == process), None)


def _update_counter(counts: dict[str, int], latest: JsonDict, name: str) -> int:
    """Raise `counts[name]` to `latest[name]`, and return the increase. A counter never decreases."""
    increase = max(0, (values.parse_count(latest.get(name)) or 0) - counts.get(name, 0))
    counts[name] = counts.get(name, 0) + increase
    return increase


def is_initial_write(request_count: int, hit_ratio: float) -> bool:
    """Return whether `hit_ratio` is low only because the first request has to write the cache."""
    return request_count == 1 and hit_ratio < MIN_WARM_START_HIT_RATIO


def describe_miss_causes(causes: tuple[str, ...]) -> str:
    """Return the descriptions of `causes`, separated by commas. An unknown cause is shown by its identifier."""
    return ", ".join(MISS_CAUSES[cause][0] if cause in MISS_CAUSES else cause for cause in causes)


def get_miss_advice(causes: tuple[str, ...]) -> str:
    """Return the advice for the known `causes`, without duplicates."""
    return " ".join(dict.fromkeys(MISS_CAUSES[cause][1] for cause in causes if cause in MISS_CAUSES))
