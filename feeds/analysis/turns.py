"""Summarize a session by turn: the prompt, growth and cost of each, and a forecast of how many more will fit."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import takewhile
from math import ceil, inf

from msgspec import Struct

from ctxlens_tui.feeds.analysis.contents import ZERO_TOKENS_BY_KIND, KindTotals
from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.snapshot import Growth, Headroom, KindShare, Turn, WindowHistory
from ctxlens_tui.feeds.payload.turns import AVERAGED_TURNS, GrowthTrend, estimate_turns_left
from ctxlens_tui.feeds.payload.window import WindowUsage
from ctxlens_tui.feeds.timeline.quota_prices import is_sum_estimated
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.totals import AgentCosts
from ctxlens_tui.feeds.transcript.labels import KINDS, TYPED_PROMPT_LABEL, Kind, classify_item
from ctxlens_tui.feeds.transcript.records import NO_INDEX, PROMPT, Item, ParsedSession

# The parameters of the forecast range. docs/figures.md describes how they were fitted.
MIN_GROWTH_SAMPLES = 2
# The mean of a few turns is noisy, so it is pooled with a prior of typical turns.
PRIOR_TURN_COUNT = 3
PRIOR_GROWTH_TOKENS = 12_000
LOW_FACTOR = 0.55
# Variance averages out over many turns, so the upper bound is relatively higher when few turns remain.
HIGH_FACTOR = 3.7
HIGH_EXPONENT = 0.7
MIN_HIGH_FACTOR = 1.4
MIN_MARGIN_FRACTION = 0.25  # of the point estimate, on each side of it


class TurnRange(Struct, frozen=True):
    low: int
    high: int


class PromptIndex:
    """An index of the prompts in `parsed`, extended on demand as it grows."""

    def __init__(self, parsed: ParsedSession) -> None:
        self._parsed = parsed
        self._prompt_indexes: list[int] = []
        self._scanned_count = 0

    def find_opening_prompt(self, record_index: int) -> Item | None:
        """Return the last prompt before the turn that starts at `record_index`, preferring one that the user typed.

        The prompt need not be in the request's window, because a compaction may have dropped it.
        """
        if record_index == NO_INDEX:
            return None
        items, record = self._parsed.items, self._parsed.requests[record_index]
        unscanned_indexes = range(self._scanned_count, len(items))
        self._prompt_indexes += [index for index in unscanned_indexes if items[index].type is PROMPT]
        self._scanned_count = len(items)
        added_indexes = [index for index in record.changes if items[index].request_index == record_index]
        prompt_count = bisect_right(self._prompt_indexes, max(added_indexes, default=NO_INDEX))
        earlier_prompts = (items[self._prompt_indexes[position]] for position in reversed(range(prompt_count)))
        candidates = list(takewhile(lambda item: item.request_index in (record_index, NO_INDEX), earlier_prompts))
        typed_prompts = (item for item in candidates if item.label == TYPED_PROMPT_LABEL)
        return next(typed_prompts, candidates[0]) if candidates else None


class TurnDetails:
    """Provides each turn's prompt and added tokens, which are optional because they require reads of the transcript."""

    def __init__(self, history: WindowHistory, prompts: PromptIndex, load_first_line: Callable[[Item], str]) -> None:
        self._totals_by_request = {
            request.index: totals for request, totals in zip(history.requests, history.tokens_by_kind, strict=True)
        }
        self._prompts, self._load_first_line = prompts, load_first_line

    def describe_prompt(self, first_request: Request) -> tuple[str, str]:
        """Return the first line of the prompt that `first_request` answers, and its sender unless that is the user."""
        prompt = self._prompts.find_opening_prompt(first_request.record_index)
        if prompt is None:
            return "", ""
        sender = prompt.label if classify_item(prompt) is Kind.AGENT_RESULTS else ""
        return self._load_first_line(prompt), sender

    def list_added_kinds(self, base_request: Request, last_request: Request) -> tuple[KindShare, ...]:
        """Return the increase of each kind that grew between `base_request` and `last_request`."""
        base_totals = self._totals_by_request.get(base_request.index, ZERO_TOKENS_BY_KIND)
        last_totals = self._totals_by_request.get(last_request.index, ZERO_TOKENS_BY_KIND)
        changes = zip(KINDS, base_totals, last_totals, strict=True)
        return tuple([KindShare(kind, after - before) for kind, before, after in changes if after > before])


def estimate_turn_range(headroom: int, trend: GrowthTrend) -> TurnRange | None:
    """Return the likely range of the number of turns that fit in `headroom` tokens, or None without enough data.

    The range extends past both sides of `estimate_turns_left`, which uses only the last AVERAGED_TURNS turns.
    """
    increases, point_estimate = trend.increases, estimate_turns_left(headroom, trend)
    if len(increases) < MIN_GROWTH_SAMPLES or not headroom or point_estimate is None:
        return None
    pooled_growth = sum(increases) + PRIOR_TURN_COUNT * PRIOR_GROWTH_TOKENS
    expected_turns = trend.project_headroom(headroom) * (len(increases) + PRIOR_TURN_COUNT) / pooled_growth
    low = 0 if _is_growth_above_headroom(headroom, trend) else int(LOW_FACTOR * expected_turns)
    high = int(max(HIGH_FACTOR * expected_turns**HIGH_EXPONENT, MIN_HIGH_FACTOR * expected_turns))
    margin = max(1, ceil(MIN_MARGIN_FRACTION * point_estimate))
    return TurnRange(max(0, min(low, point_estimate - margin)), max(high, point_estimate + margin))


def _is_growth_above_headroom(headroom: int, trend: GrowthTrend) -> bool:
    return (trend.growth or 0) > headroom


def compute_growth(requests: Sequence[Request], tip: Request) -> Growth:
    """Return the growth of the turn that ends at `tip`, and the recent average."""
    trend, request = tip.trend, tip
    sizes = [tip.used]  # newest first
    while request.turn.request_count > 1 and not request.record.starts_window:
        request = requests[request.previous_index]
        sizes.append(request.used)
    base_size = sizes[-1] if trend.previous_used is None else trend.previous_used
    by_request = tuple(max(0, size - base_size) for size in reversed(sizes)) if tip.turn.number else ()
    return Growth(trend.growth, trend.average, len(trend.increases[-AVERAGED_TURNS:]), by_request)


def compute_headroom(usage: WindowUsage, trend: GrowthTrend | None, percent: int | None) -> Headroom:
    """Return the tokens left below the limit, with a forecast of turns if `trend` supports one."""
    if not (usage.headroom and trend) or usage.overflows:
        return Headroom(usage.headroom, usage.turns_left, percent=percent)
    turn_range = estimate_turn_range(usage.headroom, trend)
    low, high = (turn_range.low, turn_range.high) if turn_range else (None, None)
    may_compact_next = _is_growth_above_headroom(usage.headroom, trend)
    return Headroom(usage.headroom, usage.turns_left, low, high, may_compact_next, percent)


def build_turns(
    requests: Sequence[Request],
    tip: Request | None,
    agent_costs: AgentCosts,
    until_time: float = inf,
    details: TurnDetails | None = None,
) -> tuple[Turn, ...]:
    """Return the turns that lead to `tip`, excluding rewound ones. Subagent costs are counted up to `until_time`."""
    # A turn's `start`, the index of its first request, is the key of each collection here.
    starts_with_miss = {request.turn.start_index for request in requests if request.misses}
    starts_with_compaction = {request.turn.start_index for request in requests if request.compactions}
    path = _find_path(requests, tip) if tip else []
    agents_cost = agent_costs.sum_by_turn(until_time)
    owned_requests: dict[int, list[Request]] = defaultdict(list)
    for request in path:
        owned_requests[request.billed_turn.start_index].append(request)
    window_starts = {request.turn.start_index: request for request in path if request.record.starts_window}
    last_requests = {request.turn.start_index: request for request in path if request.turn.number}
    turns = []
    for start, last_request in last_requests.items():
        first_request = requests[start]
        base_request = window_starts.get(start) or _get_parent_or_self(requests, first_request)
        costs = [request.cost for request in owned_requests[start] if not request.is_copy]
        prompt, sender = details.describe_prompt(first_request) if details else ("", "")
        turns.append(
            Turn(
                number=last_request.turn.number,
                used=last_request.used,
                growth=last_request.used - base_request.used,
                requests=len(owned_requests[start]),
                at=last_request.at,
                has_miss=start in starts_with_miss,
                has_compaction=start in starts_with_compaction,
                request_index=last_request.index,
                cost=None if None in costs else sum(filter(None, costs)) + agents_cost.get(start, 0.0),
                is_copy=not costs,
                started_at=first_request.started_at,
                is_cost_estimated=is_sum_estimated(owned_requests[start]),
                prompt=prompt,
                sender=sender,
                added_kinds=details.list_added_kinds(base_request, last_request) if details else (),
            )
        )
    return tuple(turns)


def _get_parent_or_self(requests: Sequence[Request], request: Request) -> Request:
    return request if request.previous_index == NO_INDEX else requests[request.previous_index]


def _find_path(requests: Sequence[Request], tip: Request) -> list[Request]:
    """Return `tip` and its ancestors, oldest first."""
    path, request = [tip], tip
    while request.previous_index != NO_INDEX:
        request = requests[request.previous_index]
        path.append(request)
    return path[::-1]


def build_window_history(cursor: TimelineCursor, kind_totals: KindTotals) -> WindowHistory:
    """Return the history up to the present, or only up to `cursor` if a rewind has undone the request at `cursor`."""
    requests, tip = cursor.timeline.requests, cursor.timeline.compute_head().tip
    history = _build_history_to_tip(requests, tip, kind_totals) if tip else WindowHistory()
    if cursor.tip and cursor.is_past and not any(request is cursor.tip for request in history.requests):
        return _build_history_to_tip(requests, cursor.tip, kind_totals)
    return history


def _build_history_to_tip(requests: Sequence[Request], tip: Request, kind_totals: KindTotals) -> WindowHistory:
    path = _find_path(requests, tip)
    kind_totals.update_totals()
    all_totals, totals = [], ZERO_TOKENS_BY_KIND
    for request in path:
        totals = kind_totals.get_totals(request, totals)
        all_totals.append(totals)
    return WindowHistory(tuple(path), tuple(all_totals))
