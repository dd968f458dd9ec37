"""Prices a simulation's tokens in dollars, and in the weight by which a subscription counts them."""

from msgspec import Struct

from ctxlens_tui.feeds.cost.usage_report import QuotaUsage
from ctxlens_tui.feeds.pricing import TokenUsage, compute_cost
from ctxlens_tui.feeds.quota.weights import build_weights
from ctxlens_tui.feeds.simulation.simulator import UsageByPrices
from ctxlens_tui.feeds.simulation.traces import SimulationInput


class Subscription(Struct, frozen=True):
    """The plan of one login, and what a history used of it."""

    quota: QuotaUsage
    is_preferred: bool  # the user judges by `quota`, and not by dollars
    uncounted_inputs: list[SimulationInput] = []  # of the sessions on another login or an API key


class HistoryWeight:
    """The actual weight of a subscription's requests in a history, at the low, the typical and the high read weight."""

    def __init__(self, quota: QuotaUsage, usage: UsageByPrices, unrecorded_factor: float) -> None:
        """`unrecorded_factor` scales the weight of `usage` up to include the cost that no request records."""
        self.quota = quota
        self._totals = [unrecorded_factor * weight for weight in self._compute_weights(usage)]
        self.actual = self._totals[1]

    def apply_difference(self, extra_usage: UsageByPrices) -> tuple[float, ...]:
        """Return `actual`, moved by the share of the total that `extra_usage` has at each read weight.

        The quota that was used is measured, so another read weight changes only the share of a difference.
        """
        pairs = zip(self._compute_weights(extra_usage), self._totals, strict=True)
        return tuple(self.actual * max(0.0, 1 + extra / total) if total else 0.0 for extra, total in pairs)

    def convert_to_percent(self, weight: float) -> float | None:
        """Return `weight` in percent of the quota, or None if there are too few readings."""
        if not self.quota.percent:
            return self.quota.percent
        return self.quota.percent * (weight / self.actual) if self.actual else None

    def _compute_weights(self, usage_by_prices: UsageByPrices) -> list[float]:
        bounds = self.quota.read_weight
        return [
            sum(compute_cost(usage, build_weights(prices, read)) for (prices, _), usage in usage_by_prices.items())
            for read in (bounds.low, bounds.typical, bounds.high)
        ]


def compute_usd(usage_by_prices: UsageByPrices) -> float:
    return sum(scale * compute_cost(usage, prices) for (prices, scale), usage in usage_by_prices.items())


def merge_usage(totals: UsageByPrices, usage_by_prices: UsageByPrices) -> None:
    """Add `usage_by_prices` to `totals`, in place."""
    for key, usage in usage_by_prices.items():
        totals.setdefault(key, TokenUsage()).add(usage)
