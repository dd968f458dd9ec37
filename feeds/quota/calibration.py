"""Estimates the cache-read weight, and the percentage that a unit of weight uses, from the increases of a meter."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, batched
from math import exp, log, log1p

from msgspec import Struct

from ctxlens_tui.feeds.quota.periods import FULL_PERCENT, QuotaPeriod, Step
from ctxlens_tui.feeds.quota.weights import DEFAULT_READ_WEIGHT, ReadWeight

MIN_TOTAL_POINTS = 3  # of increase, before there is a scale
POINTS_PER_INCREASE = 4
SCALE_WINDOW = 15  # increases in the running median
MIN_MEDIAN_COUNT = 5  # with fewer increases the mean is used, in which the errors of their timing cancel

MAX_FITTED_INCREASES = 200
INCREASES_PER_SCALE = 25  # the fit gives each batch its own scale, as a plan can change size
CANDIDATE_READ_WEIGHTS = tuple(DEFAULT_READ_WEIGHT.typical * 1.25**exponent for exponent in range(-10, 10))
PRIOR_DEVIATION = log(3)  # of the read weight's logarithm
MIN_DEVIATION = 0.04  # of an increase's logarithm, which whole percentages cannot improve on
MIN_RANGE_FACTOR = 1.25
RANGE_DEVIATIONS = 1.28  # for an 80% interval


class WeightCurve:
    """The cumulative weight of a login's requests."""

    def __init__(self, times: list[float], weights: Iterable[float]) -> None:
        """`times` must be sorted."""
        self._times, self._totals = times, list(accumulate(weights, initial=0.0))

    def sum_before(self, period: QuotaPeriod, at: float) -> float:
        """Return the weight of the requests of `period` before `at`."""
        times, totals, weight = self._times, self._totals, 0.0
        for since, until in period.spans:
            if at > since:
                weight += totals[bisect_left(times, min(at, until))] - totals[bisect_left(times, since)]
        return weight


class Increase(Struct, frozen=True, gc=False):
    """The rise of a meter between two of its steps, where its exact value is nearly known."""

    period: QuotaPeriod
    first: Step
    last: Step

    @property
    def points(self) -> float:
        return _estimate_level(self.last) - _estimate_level(self.first)

    def sum_weight(self, curve: WeightCurve) -> float:
        return self._locate_step(self.last, curve) - self._locate_step(self.first, curve)

    def _locate_step(self, step: Step, curve: WeightCurve) -> float:
        """Return the cumulative weight at which the meter had the level that `_estimate_level` gives."""
        weight = curve.sum_before(self.period, step.at)
        return (curve.sum_before(self.period, step.before_at) + weight) / 2 if step.is_tick else weight


class Sample(Struct, frozen=True, gc=False):
    """An increase of the meter, and the weight of the requests that caused it."""

    points: float
    base_weight: float  # of all but the cache reads
    read_weight: float  # of the cache reads, if they weighed as much as uncached input


class RunningScale:
    """The percentage per weight at any time: the median of the nearest increases, weighted by cost.

    A median ignores occasional use elsewhere, and follows a change in the plan's size.
    """

    def __init__(self, increases: list[Increase], curve: WeightCurve) -> None:
        weighted = [(increase, weight) for increase in increases if (weight := increase.sum_weight(curve)) > 0]
        self.is_known = sum(increase.points for increase, _ in weighted) >= MIN_TOTAL_POINTS
        self._times = [increase.last.at for increase, _ in weighted]
        self._ratios = [(increase.points / weight, weight) for increase, weight in weighted]
        self._medians: dict[int, float] = {}

    def get_factor(self, at: float) -> float:
        if len(self._ratios) < MIN_MEDIAN_COUNT:
            return sum(ratio * weight for ratio, weight in self._ratios) / sum(weight for _, weight in self._ratios)
        start = max(0, min(bisect_left(self._times, at) - SCALE_WINDOW // 2, len(self._times) - SCALE_WINDOW))
        if start not in self._medians:
            self._medians[start] = _compute_weighted_median(self._ratios[start : start + SCALE_WINDOW])
        return self._medians[start]


def list_increases(periods: list[QuotaPeriod]) -> list[Increase]:
    """Return the increases of `periods` in order, each of about POINTS_PER_INCREASE."""
    increases = (increase for period in periods for increase in _iter_increases(period))
    return sorted(increases, key=lambda increase: increase.last.at)


def fit_read_weight(samples: list[Sample]) -> ReadWeight:
    """Return the posterior mean and range of the read weight, given the latest `samples` and a log-normal prior."""
    samples = [sample for sample in samples if sample.base_weight > 0][-MAX_FITTED_INCREASES:]
    batches = [batch for batch in batched(samples, INCREASES_PER_SCALE, strict=False) if len(batch) > 2]
    if not batches:
        return DEFAULT_READ_WEIGHT
    residuals = {weight: _list_residuals(batches, weight) for weight in CANDIDATE_READ_WEIGHTS}
    deviation = max(MIN_DEVIATION, min(sorted(values)[len(values) * 2 // 3] for values in residuals.values()))
    losses = {log(weight): _compute_loss(values, deviation, weight) for weight, values in residuals.items()}
    min_loss = min(losses.values())
    likelihoods = {value: exp(min_loss - loss) for value, loss in losses.items()}
    total = sum(likelihoods.values())
    mean = sum(value * likelihood for value, likelihood in likelihoods.items()) / total
    variance = sum((value - mean) ** 2 * likelihood for value, likelihood in likelihoods.items()) / total
    typical, factor = exp(mean), max(MIN_RANGE_FACTOR, exp(RANGE_DEVIATIONS * variance**0.5))
    return ReadWeight(typical / factor, typical, typical * factor)


def _list_residuals(batches: list[tuple[Sample, ...]], read_weight: float) -> list[float]:
    """Return how far the logarithm of each sample's scale is from its batch's median."""
    residuals: list[float] = []
    for batch in batches:
        scales = sorted([log(s.points / (s.base_weight + read_weight * s.read_weight)) for s in batch])
        median = (scales[len(scales) // 2] + scales[(len(scales) - 1) // 2]) / 2
        residuals += [abs(scale - median) for scale in scales]
    return residuals


def _compute_loss(residuals: list[float], deviation: float, read_weight: float) -> float:
    """Return the negative log posterior. The residuals are Cauchy-distributed, so that outliers count for little."""
    prior_loss = (log(read_weight / DEFAULT_READ_WEIGHT.typical) / PRIOR_DEVIATION) ** 2 / 2
    return prior_loss + sum([log1p((residual / deviation) ** 2) for residual in residuals])


def _iter_increases(period: QuotaPeriod) -> Iterator[Increase]:
    first = last = None
    for step in period.steps:
        if first and not _is_continuous(step):
            if last:
                yield Increase(period, first, last)
            first = last = None
        if first is None:
            first = step
        elif step.after - first.after >= POINTS_PER_INCREASE:
            yield Increase(period, first, step)
            first, last = step, None
        else:
            last = step
    if first and last:
        yield Increase(period, first, last)


def _is_continuous(step: Step) -> bool:
    """Return whether `step` is a rise that the requests since the previous reading are likely to account for."""
    return step.is_tick or (step.is_prompt and step.before < step.after < FULL_PERCENT)


def _estimate_level(step: Step) -> float:
    """Readings are truncated: the meter passes a whole number in a tick, and is anywhere in a point after a jump."""
    return step.after if step.is_tick else step.after + 0.5


def _compute_weighted_median(weighted_values: list[tuple[float, float]]) -> float:
    ordered = sorted(weighted_values)
    totals = list(accumulate(weight for _, weight in ordered))
    return ordered[bisect_left(totals, totals[-1] / 2)][0]
