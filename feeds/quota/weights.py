"""How a subscription weighs tokens, and the scale that converts a weight to a percentage of a quota.

A weight is in dollars of uncached input. Anthropic publishes no weights: these are from independent measurements.
"""

from bisect import bisect_right
from enum import Enum, auto
from math import inf

from msgspec import Struct

from ctxlens_tui.feeds.pricing import Prices, Unit

WRITE_WEIGHT = 1.25  # for both cache lifetimes
OUTPUT_WEIGHT = 5
MAX_UNMARKED_FRACTION = 0.1  # of a sum that may be estimated without a mark. No reading covers the last request
DEFAULT_INPUT_PRICE = 5e-6  # for a model with no list price


class ReadWeight(Struct, frozen=True):
    """The weight of a cache read relative to an uncached input token, and its plausible range."""

    low: float
    typical: float
    high: float


DEFAULT_READ_WEIGHT = ReadWeight(0.01, 0.025, 0.05)


class Evidence(Enum):
    """What a request's percentage rests on."""

    MEASURED = auto()  # it is a share of an increase between two readings
    ESTIMATED = auto()  # no later reading covers it
    EXHAUSTED = auto()  # the quota was at 100%, so it used none


class ScaleInterval(Struct, frozen=True, gc=False):
    """The scale of the requests from `since` until the next interval."""

    since: float
    percent_per_weight: float
    evidence: Evidence
    resets_at: float | None = None  # of the quota period that it is in, which differs between logins
    counted_share: float = 1.0  # less than 1 if the meter reached 100% during it, and stopped

    @property
    def factor(self) -> float:
        return 0.0 if self.evidence is Evidence.EXHAUSTED else self.percent_per_weight * self.counted_share


class QuotaScale(Struct, frozen=True):
    """The percentage of one quota that a unit of weight used, at any time."""

    unit: Unit
    read_weight: ReadWeight
    intervals: tuple[ScaleInterval, ...]  # in order; the first is since -inf
    start_times: tuple[float, ...]  # of `intervals`

    @classmethod
    def create(cls, unit: Unit, read_weight: ReadWeight, intervals: list[ScaleInterval]) -> QuotaScale:
        return cls(unit, read_weight, tuple(intervals), tuple(interval.since for interval in intervals))

    def get_interval(self, at: float) -> ScaleInterval:
        return self.intervals[bisect_right(self.start_times, at) - 1]

    def convert_prices(self, prices: Prices | None, at: float = inf) -> Prices:
        """Return the percentage that each token uses at time `at`, for a model with the list `prices`."""
        return build_weights(prices, self.read_weight.typical).scale_tokens(self.get_interval(at).factor)


def build_weights(prices: Prices | None, read_weight: float) -> Prices:
    """Return the weight of each token of a model with the list `prices`, which are None if they are not known."""
    base, threshold_tokens = (prices.uncached, prices.threshold_tokens) if prices else (DEFAULT_INPUT_PRICE, -1)
    write = base * WRITE_WEIGHT
    return Prices(base, base * read_weight, write, write, base * OUTPUT_WEIGHT, 0, threshold_tokens)
