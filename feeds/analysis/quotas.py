"""Select a quota's current reading, and derive its forecast and daily allowance."""

from msgspec.structs import replace

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.analysis.snapshot import EarlyReset, Quota
from ctxlens_tui.feeds.payload.fields import parse_quotas
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.periods import PERIOD_SECONDS, RESET_TOLERANCE_SECONDS

DAY_SECONDS = 86_400
SPEND_PERIOD_SECONDS = frozendict(daily=DAY_SECONDS, weekly=7 * DAY_SECONDS, monthly=30 * DAY_SECONDS)
DEFAULT_PERIOD_SECONDS = 7 * DAY_SECONDS
# A decrease to this fraction or less, by at least MIN_CHANGE_PERCENT, is an early reset. Concurrent requests cause
# smaller ones, because their readings arrive out of order.
MAX_EARLY_RESET_FRACTION = 0.5
MIN_CHANGE_PERCENT = 10
# Usage comes in bursts, so the average pace overshoots early in a period. docs/figures.md has the measurements.
FORECAST_ABOVE_PERCENT = 70
EARLY_FORECAST_FROM_PERCENT = 60  # only for periods longer than a day
EARLY_FORECAST_PACE_RATIO = 1.5  # the average pace, over the pace that would last until the reset
MIN_PACE_SPAN_FRACTION = 1 / 30  # of the period, after an early reset
FORECAST_STEP_SECONDS = 60  # a forecast that changed with every call would invalidate every snapshot


class CurrentQuota:
    """The current reading of one quota of one login."""

    def __init__(self) -> None:
        self._latest: Quota | None = None
        self._peak: Quota | None = None  # the highest reading of the newest period, which idle sessions may repeat

    def add_reading(self, reading: Quota, *, is_fresh: bool) -> None:
        """Record `reading`. Unless `is_fresh`, it may be an idle session's repeat, and is ignored if superseded."""
        if self._peak is None or not _is_superseded(reading, self._peak):
            self._peak = reading
        elif not is_fresh:
            return
        if self._latest is None:
            self._latest = reading
        elif _get_read_time(reading) >= _get_read_time(self._latest):
            self._latest = _track_early_reset(reading, self._latest)

    def get_latest(self, now: float) -> Quota | None:
        """Return the latest reading with its forecast, or None if there is none or its period ended before `now`."""
        latest = self._latest
        if latest is None:
            return None
        period_seconds = get_period_seconds(latest) or DEFAULT_PERIOD_SECONDS
        if (latest.resets_at or _get_read_time(latest) + period_seconds) <= now:
            return None
        return add_forecast(latest, now)


def add_forecast(quota: Quota, now: float) -> Quota:
    """Return `quota` with its `runs_out_at` as of `now`."""
    return replace(quota, runs_out_at=estimate_exhaustion_time(quota, now))


def estimate_exhaustion_time(quota: Quota, now: float) -> float | None:
    """Return when the period's average pace exhausts `quota`, or None unless that is likely to precede the reset.

    The time since the reading counts as idle, so the forecast recedes and then clears during a break.
    """
    period_seconds, used = get_period_seconds(quota), quota.used_percentage
    if quota.resets_at is None or period_seconds is None or used >= 100:
        return None
    if used > FORECAST_ABOVE_PERCENT:
        min_pace_ratio = 1.0
    elif used >= EARLY_FORECAST_FROM_PERCENT and period_seconds > DAY_SECONDS:
        min_pace_ratio = EARLY_FORECAST_PACE_RATIO
    else:
        return None
    measured_at = max(_get_read_time(quota), now - (now - _get_read_time(quota)) % FORECAST_STEP_SECONDS)
    if reset := quota.early_reset:
        span_seconds, increase = measured_at - reset.at, used - reset.used_percentage
        if span_seconds < period_seconds * MIN_PACE_SPAN_FRACTION or increase < MIN_CHANGE_PERCENT:
            return None
    else:
        span_seconds, increase = measured_at - (quota.resets_at - period_seconds), used
    seconds_left = (100 - used) * span_seconds / increase
    return measured_at + seconds_left if 0 < seconds_left * min_pace_ratio < quota.resets_at - now else None


def compute_daily_allowance(quota: Quota, now: float) -> float | None:
    """Return the percentage of `quota` that is left for each day until its reset, at most all that is left.

    Return None if `quota` has no reset time after `now`, or if its period is shorter than a day.
    """
    period_seconds = get_period_seconds(quota) or DEFAULT_PERIOD_SECONDS
    if quota.resets_at is None or quota.resets_at <= now or period_seconds < DAY_SECONDS:
        return None
    return max(0, 100 - quota.used_percentage) / max(1, (quota.resets_at - now) / DAY_SECONDS)


def extract_quotas(payload: values.JsonDict, read_at: float | None, now: float) -> tuple[Quota, ...]:
    """Return the quotas in `payload`, sorted by name and without forecasts."""
    return tuple(
        Quota(
            name=reading.name,
            used_percentage=reading.used_percentage,
            resets_at=reading.resets_at,
            read_at=read_at,
            period=reading.period,
            used_usd=reading.used_usd,
            limit_usd=reading.limit_usd,
        )
        for reading in sorted(parse_quotas(payload, now), key=lambda reading: reading.name)
    )


def get_period_start(quotas: tuple[Quota, ...], name: str) -> float | None:
    """Return the start time of the current period of the quota `name`, or None if it is unknown."""
    for quota in quotas:
        if quota.name == name and quota.resets_at and (period_seconds := get_period_seconds(quota)):
            return quota.resets_at - period_seconds
    return None


def _get_read_time(reading: Quota) -> float:
    return reading.read_at or 0


def get_period_seconds(reading: Quota) -> float | None:
    """Return the length of the period of `reading`, or None if it is unknown."""
    return (
        PERIOD_SECONDS[Unit(reading.name)]
        if reading.is_subscription
        else SPEND_PERIOD_SECONDS.get(reading.period or reading.name)
    )


def is_same_period(first: Quota, second: Quota) -> bool:
    return abs((first.resets_at or 0) - (second.resets_at or 0)) < RESET_TOLERANCE_SECONDS


def _is_superseded(reading: Quota, other: Quota) -> bool:
    """Return whether `other` is at least as recent as `reading`, given that usage only increases within a period."""
    if is_same_period(other, reading):
        return other.used_percentage >= reading.used_percentage
    return (other.resets_at or 0) > (reading.resets_at or 0)


def _track_early_reset(reading: Quota, previous: Quota) -> Quota:
    """Return `reading` with the last early reset of its period: the one since `previous`, or an earlier one."""
    if not is_same_period(reading, previous):
        return reading
    used, previous_used = reading.used_percentage, previous.used_percentage
    if used <= min(previous_used * MAX_EARLY_RESET_FRACTION, previous_used - MIN_CHANGE_PERCENT):
        return replace(reading, early_reset=EarlyReset(_get_read_time(reading), used))
    return replace(reading, early_reset=previous.early_reset)
