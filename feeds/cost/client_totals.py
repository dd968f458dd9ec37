"""Distribute the difference between Claude Code's cost total and the list price over the requests that caused it.

Each checkpoint adjusts only the requests since the previous one, so later requests never change an earlier day's cost.
"""

from bisect import bisect_left
from itertools import pairwise

from msgspec import Struct

from ctxlens_tui.feeds.pricing import Prices, compute_cost
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.timeline import Conversation
from ctxlens_tui.feeds.timeline.totals import CostCheckpoint

TOLERANCE_USD = 1e-9
# The price ratios that most Claude models have.
RELATIVE_PRICES = Prices(uncached=1, cache_read=0.1, write_5m=1.25, write_1h=1.25, output=5)


class DatedCost(Struct, frozen=True):
    at: float
    usd: float


class Interval(Struct):
    """The requests between two checkpoints."""

    client_usd: float
    list_price_usd: float = 0.0
    unpriced_weight: float = 0.0

    @property
    def excess_usd(self) -> float:
        """Claude Code's total minus the list price. It is negative if Claude Code's prices were lower."""
        difference = self.client_usd - self.list_price_usd
        return difference if abs(difference) > TOLERANCE_USD else 0.0


class Adjustment(Struct, frozen=True, gc=False):
    """A request costs its list price times `scale`, plus `unrecorded_usd`."""

    scale: float = 1.0
    unrecorded_usd: float = 0.0


NO_ADJUSTMENT = Adjustment()


class ClientTotals:
    """Reconciles the list prices of one session's requests with the checkpoints of Claude Code's total."""

    def __init__(self, conversations: list[Conversation], checkpoints: list[CostCheckpoint], default_at: float) -> None:
        """`default_at` replaces a missing timestamp. The last of `checkpoints` must cover the whole session."""
        self._checkpoints = checkpoints
        self._request_indexes = [checkpoint.request_index for checkpoint in checkpoints]
        self._subagent_end_times = [checkpoint.agents_until for checkpoint in checkpoints]
        totals = [0.0, *(checkpoint.cost.usd for checkpoint in checkpoints)]
        self._intervals = [Interval(after - before) for before, after in pairwise(totals)]
        for conversation in conversations:
            for request in conversation.timeline.requests:
                if not request.is_copy:
                    interval = self._find_interval(conversation, request)
                    if request.cost is None:
                        interval.unpriced_weight += _estimate_weight(request)
                    else:
                        interval.list_price_usd += request.cost
        # An interval can have a cost but no request, for example after a final `/compact`.
        self.costs_without_request = [
            DatedCost(checkpoint.at or default_at, interval.excess_usd)
            for checkpoint, interval in zip(checkpoints, self._intervals, strict=True)
            if interval.excess_usd and not (interval.list_price_usd or interval.unpriced_weight)
        ]

    def get_adjustment(self, conversation: Conversation, request: Request) -> Adjustment:
        """Return the share of its interval's excess that `request` bears.

        If the interval has unpriced requests, they share a positive excess. Otherwise it is shared by list price.
        """
        interval = self._find_interval(conversation, request)
        excess = interval.excess_usd
        if not excess:
            return NO_ADJUSTMENT
        if excess < 0:
            return Adjustment(scale=interval.client_usd / interval.list_price_usd)
        if interval.unpriced_weight:
            share = _estimate_weight(request) / interval.unpriced_weight if request.cost is None else 0.0
        else:
            share = (request.cost or 0.0) / interval.list_price_usd if interval.list_price_usd else 0.0
        return Adjustment(unrecorded_usd=excess * share)

    def includes_subagents(self, request_index: int) -> bool:
        """Return whether Claude Code's total includes the subagents launched by the main request `request_index`."""
        index = min(bisect_left(self._request_indexes, request_index + 1), len(self._request_indexes) - 1)
        return self._checkpoints[index].cost.usd > 0 and not self._checkpoints[index].cost.is_estimated

    def _find_interval(self, conversation: Conversation, request: Request) -> Interval:
        if conversation.agent is None:
            return self._intervals[bisect_left(self._request_indexes, request.index)]
        return self._intervals[bisect_left(self._subagent_end_times, request.at or 0)]


def _estimate_weight(request: Request) -> float:
    """Return the size of `request` in equivalent uncached input tokens, weighted by RELATIVE_PRICES."""
    return compute_cost(request.usage, RELATIVE_PRICES)
