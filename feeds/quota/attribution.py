"""Shares each increase of a login's quotas among its requests, by weight. What they do not explain is external.

The five-hour meter is finer, so it is shared first. Its percentages are then the weights for the weekly meter.
"""

from collections.abc import Iterable
from math import inf, nextafter
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.calibration import RunningScale, Sample, WeightCurve, fit_read_weight, list_increases
from ctxlens_tui.feeds.quota.periods import FULL_PERCENT, QuotaPeriod, Reading, Step, build_periods
from ctxlens_tui.feeds.quota.weights import Evidence, QuotaScale, ReadWeight, ScaleInterval

# An increase is partly external if it exceeds the expected one by this many points, plus this multiple of it.
TOLERANCE_POINTS = 0.5
TOLERANCE_RATIO = 1
MAX_SKEW_SECONDS = 60  # between a request's timestamp and the time at which the server counts it
MAX_FRACTION = 0.9  # of a point, by which the shares may exceed the last reading, which is truncated


class WeightedRequest(Struct, array_like=True, frozen=True, gc=False):
    at: float
    segment_id: int
    base_weight: float  # of all but its cache reads
    read_weight: float  # of its cache reads, if they weighed as much as uncached input

    def compute_weight(self, read_weight: ReadWeight) -> float:
        return self.base_weight + read_weight.typical * self.read_weight


class QuotaInput(Struct, array_like=True):
    """What one session contributes to the attribution."""

    requests: list[WeightedRequest] = []
    readings: dict[Unit, list[Reading]] = {}


class ExternalUse(Struct, frozen=True, gc=False):
    """An increase that no local request explains."""

    at: float  # just before the reading that showed it
    percent: float
    resets_at: float | None


class QuotaAttribution(Struct, frozen=True):
    """The result for one login. `scales` and `external_uses` lack a quota that has too few readings."""

    read_weight: ReadWeight
    periods: dict[Unit, list[QuotaPeriod]]
    scales: dict[Unit, QuotaScale] = {}
    external_uses: dict[Unit, list[ExternalUse]] = {}


class MeterAllocator:
    """Follows the exact level of one quota's meter through its truncated readings, and shares out each increase."""

    def __init__(self, curve: WeightCurve, scale: RunningScale) -> None:
        self._curve, self._scale = curve, scale
        self._intervals: list[tuple[ScaleInterval, float]] = []  # each with its end
        self.external_uses: list[ExternalUse] = []
        # The last step: its time, the likely and the highest level of the meter, and the cumulative weight.
        self._at = self._level = self._max_level = self._weight = 0.0

    def allocate_period(self, period: QuotaPeriod) -> None:
        self._at, self._level, self._max_level, self._weight = period.start, 0.0, 0.0, 0.0
        for step in period.steps:
            if step.after > step.before:
                self._allocate_rise(period, step)
            else:
                self._allocate_tail(period, step.before, step.before_at, step.at)
                self._level, self._max_level = step.after + MAX_FRACTION / 2, step.after + MAX_FRACTION
        self._allocate_tail(period, period.percent, period.last_read_at, inf)

    def list_intervals(self) -> list[ScaleInterval]:
        """Return intervals that cover all time. Outside every period, the scale is estimated."""
        intervals, covered_until = [], -inf
        for interval, until in sorted(self._intervals, key=itemgetter(1)):
            if interval.since > covered_until:
                intervals.append(self._estimate_interval(covered_until))
            intervals.append(interval)
            covered_until = until
        return [*intervals, self._estimate_interval(covered_until)]

    def _estimate_interval(self, since: float) -> ScaleInterval:
        return ScaleInterval(since, self._scale.get_factor(since), Evidence.ESTIMATED)

    def _allocate_rise(self, period: QuotaPeriod, step: Step) -> None:
        factor, weight = self._scale.get_factor(step.at), self._curve.sum_before(period, step.at)
        expected = factor * (weight - self._weight)
        expected_in_step = factor * (weight - self._curve.sum_before(period, max(self._at, step.before_at)))
        if not expected or self._exceeds_tolerance(period, step, expected, expected_in_step):
            level_before = min(max(self._level + expected - expected_in_step, step.before), step.before + 1)
            local_level = level_before + expected_in_step if expected else self._level
            self._max_level = min(step.after + (0 if step.is_tick and step.is_prompt else MAX_FRACTION), FULL_PERCENT)
            level = (step.after + self._max_level) / 2
            self.external_uses.append(ExternalUse(nextafter(step.at, 0), level - local_level, period.resets_at))
        elif step.is_prompt and not step.is_tick and step.after < FULL_PERCENT:
            return  # whether the server has counted a large request yet is uncertain, so the next step settles it
        else:
            self._max_level = min(step.after + min(MAX_FRACTION, expected_in_step), FULL_PERCENT)
            local_level = level = min(max(self._level + expected, step.after), self._max_level)
        self._add_interval(period, step.at, local_level, Evidence.MEASURED)
        self._level = level

    def _exceeds_tolerance(self, period: QuotaPeriod, step: Step, expected: float, expected_in_step: float) -> bool:
        """Return whether `step` is too high for the increases `expected` since the last step and in this one."""
        max_before = min(max(self._max_level + expected - expected_in_step, step.before), step.before + 1)
        excess = step.after - max_before - expected_in_step - TOLERANCE_POINTS - TOLERANCE_RATIO * expected
        if excess <= 0 or not step.is_prompt:
            return excess > 0
        earlier, later = (
            self._curve.sum_before(period, at) for at in (step.before_at - MAX_SKEW_SECONDS, step.at + MAX_SKEW_SECONDS)
        )
        return excess > self._scale.get_factor(step.at) * (later - earlier)

    def _allocate_tail(self, period: QuotaPeriod, percent: int, last_read_at: float, until: float) -> None:
        """Allocate the requests from the last rise to `until`, during which the meter was last read at `percent`."""
        if percent >= FULL_PERCENT:
            self._add_interval(period, until, inf, Evidence.EXHAUSTED)
            return
        factor = self._scale.get_factor(last_read_at)
        expected = factor * (self._curve.sum_before(period, last_read_at) - self._weight)
        level = min(max(self._level + expected, percent), max(self._level, percent + MAX_FRACTION))
        self._add_interval(period, last_read_at, level, Evidence.MEASURED)
        expected = factor * (self._curve.sum_before(period, until) - self._weight)
        self._add_interval(period, until, min(self._level + expected, FULL_PERCENT), Evidence.ESTIMATED)

    def _add_interval(self, period: QuotaPeriod, until: float, level: float, evidence: Evidence) -> None:
        """Share the rise to `level` among the requests up to `until`, which becomes the last step."""
        weight = self._curve.sum_before(period, until)
        factor, counted_share = self._scale.get_factor(self._at), 1.0
        if weight > self._weight and evidence is not Evidence.EXHAUSTED:
            measured, self._level = (level - self._level) / (weight - self._weight), level
            if level >= FULL_PERCENT and measured < factor:
                counted_share = measured / factor
            else:
                factor = measured
        for span_since, span_until in period.spans:
            since, end = max(self._at, span_since), min(until, span_until)
            if since < end:
                self._intervals.append((ScaleInterval(since, factor, evidence, period.resets_at, counted_share), end))
        self._at, self._weight = max(self._at, until), weight


def attribute_quotas(inputs: list[QuotaInput]) -> QuotaAttribution:
    """Return the attribution of the quotas of the login whose sessions are `inputs`."""
    requests = sorted((request for item in inputs for request in item.requests), key=lambda request: request.at)
    periods = {
        unit: build_periods((reading for item in inputs for reading in item.readings.get(unit, ())), unit)
        for unit in (Unit.FIVE_HOURS, Unit.WEEK)
    }
    times = [request.at for request in requests]
    read_weight = _calibrate_read_weight(requests, times, periods.values())
    weights = [request.compute_weight(read_weight) for request in requests]
    attribution = QuotaAttribution(read_weight, periods)
    _attribute_quota(attribution, Unit.FIVE_HOURS, WeightCurve(times, weights))
    if Unit.FIVE_HOURS in attribution.scales:
        _attribute_week_by_five_hours(attribution, times, weights)
    else:
        _attribute_quota(attribution, Unit.WEEK, WeightCurve(times, weights))
    return attribution


def _calibrate_read_weight(
    requests: list[WeightedRequest], times: list[float], meters: Iterable[list[QuotaPeriod]]
) -> ReadWeight:
    """Fit the read weight to whichever of `meters` has more increases."""
    base_curve = WeightCurve(times, [request.base_weight for request in requests])
    read_curve = WeightCurve(times, [request.read_weight for request in requests])
    return fit_read_weight(
        [
            Sample(increase.points, increase.sum_weight(base_curve), increase.sum_weight(read_curve))
            for increase in max(map(list_increases, meters), key=len)
        ]
    )


def _attribute_quota(attribution: QuotaAttribution, unit: Unit, curve: WeightCurve) -> None:
    """Add the scale and the external uses of the quota `unit` to `attribution`, if it has enough readings."""
    scale = RunningScale(list_increases(attribution.periods[unit]), curve)
    if scale.is_known:
        allocator = MeterAllocator(curve, scale)
        for period in attribution.periods[unit]:
            allocator.allocate_period(period)
        attribution.scales[unit] = QuotaScale.create(unit, attribution.read_weight, allocator.list_intervals())
        attribution.external_uses[unit] = allocator.external_uses


def _attribute_week_by_five_hours(attribution: QuotaAttribution, times: list[float], weights: list[float]) -> None:
    """Share the weekly meter among the five-hour percentages, external ones included, and convert back to weights."""
    five_hours, external_uses = attribution.scales[Unit.FIVE_HOURS], attribution.external_uses[Unit.FIVE_HOURS]
    uses = [
        (at, weight * five_hours.get_interval(at).percent_per_weight) for at, weight in zip(times, weights, strict=True)
    ]
    uses = sorted([*uses, *((use.at, use.percent) for use in external_uses)])
    _attribute_quota(attribution, Unit.WEEK, WeightCurve([at for at, _ in uses], [percent for _, percent in uses]))
    if (week := attribution.scales.get(Unit.WEEK)) is None:
        return
    for use in external_uses:
        interval = week.get_interval(use.at)
        attribution.external_uses[Unit.WEEK].append(
            ExternalUse(use.at, use.percent * interval.factor, interval.resets_at)
        )
    intervals = []
    for since in sorted({*five_hours.start_times, *week.start_times}):
        interval = week.get_interval(since)
        factor = interval.percent_per_weight * five_hours.get_interval(since).percent_per_weight
        intervals.append(replace(interval, since=since, percent_per_weight=factor))
    attribution.scales[Unit.WEEK] = QuotaScale.create(Unit.WEEK, attribution.read_weight, intervals)
