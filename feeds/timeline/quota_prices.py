"""Price a subscriber's session in percent of a quota instead of dollars."""

from bisect import bisect_right
from collections.abc import Sequence
from math import inf

from msgspec import Struct

from ctxlens_tui.feeds.pricing import Prices, PriceSource
from ctxlens_tui.feeds.quota.weights import MAX_UNMARKED_FRACTION, Evidence, QuotaScale
from ctxlens_tui.feeds.timeline.requests import Request


class SessionQuotaUse(Struct, frozen=True):
    """What the index knows of one session's use of its login's quotas."""

    scale: QuotaScale  # for requests, turns, items and misses
    total_scale: QuotaScale  # for the whole session
    # The running total, in `total_scale`. Unlike a timeline, it includes requests with no transcript row.
    times: tuple[float, ...] = ()
    cumulative_percents: tuple[float, ...] = ()
    estimated_percent: float = 0  # the part of the running total that no readings cover

    @property
    def indexed_until(self) -> float:
        return self.times[-1] if self.times else -inf

    def compute_total(self, until: float, unindexed_cost: float) -> float:
        """Return the total up to time `until`. `unindexed_cost` is that of the later requests, in `scale`."""
        count = bisect_right(self.times, until)
        indexed_percent = self.cumulative_percents[count - 1] if count else 0
        if not unindexed_cost:
            return indexed_percent
        return (
            indexed_percent
            + unindexed_cost * self.total_scale.get_interval(inf).factor / self.scale.get_interval(inf).factor
        )


class QuotaPrices(Struct, frozen=True):
    """A PriceSource whose prices are percent of the quota of `scale`. It has a price for every model."""

    list_prices: PriceSource
    scale: QuotaScale

    def get_prices(self, model: str, used: int, *, fast: bool = False, at: float | None = None) -> Prices:
        return self.scale.convert_prices(self.list_prices.get_prices(model, used, fast=fast, at=at), at or inf)

    def is_estimated(self, at: float | None) -> bool:
        """Return whether no readings bracket a request at time `at`."""
        return self.scale.get_interval(at or inf).evidence is Evidence.ESTIMATED


def is_sum_estimated(requests: Sequence[Request]) -> bool:
    """Return whether a significant part of the cost of `requests` is estimated. Copied requests do not count."""
    estimated_cost = sum(request.cost or 0 for request in requests if request.is_cost_estimated and not request.is_copy)
    if not estimated_cost:
        return False
    return estimated_cost > MAX_UNMARKED_FRACTION * sum(
        request.cost or 0 for request in requests if not request.is_copy
    )
