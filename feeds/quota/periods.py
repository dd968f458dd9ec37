"""Merges the readings of one quota, from every session of a login, into periods and the steps of their meters."""

from collections.abc import Iterable
from math import inf

from msgspec import Struct

from ctxlens_tui.feeds.pricing import Unit

PERIOD_SECONDS = frozendict({Unit.FIVE_HOURS: 5 * 3600, Unit.WEEK: 7 * 86_400})
RESET_TOLERANCE_SECONDS = 600  # readings whose reset times differ by less are in the same period
MAX_DELAY_SECONDS = 600  # between the server's reading and the payload that reports it
MIN_PAUSE_SECONDS = 600
FULL_PERCENT = 100


class Reading(Struct, array_like=True, frozen=True, gc=False):
    """A whole percentage that one session saw. At each time, it covers the requests strictly before that time."""

    first_at: float
    last_at: float
    percent: int
    resets_at: float


class Step(Struct, frozen=True, gc=False):
    """A change of the meter, between its last reading of `before` and its first of `after`."""

    before_at: float
    at: float
    before: int
    after: int

    @property
    def is_tick(self) -> bool:
        return self.after == self.before + 1

    @property
    def is_prompt(self) -> bool:
        """Whether its two readings are too close for a pause, during which the user may have worked elsewhere."""
        return self.at - self.before_at < MIN_PAUSE_SECONDS


class QuotaPeriod(Struct):
    """One period of a quota. The meter is 0 at `start`."""

    start: float
    resets_at: float
    last_read_at: float
    steps: list[Step] = []
    # The times during which requests counted against it. There are several if the user switched logins and back.
    spans: list[tuple[float, float]] = []

    @property
    def percent(self) -> int:
        return self.steps[-1].after if self.steps else 0

    def add_reading(self, reading: Reading) -> None:
        """Add `reading`, which must not begin before any earlier one."""
        if reading.percent == self.percent:
            self.last_read_at = max(self.last_read_at, reading.last_at)
        elif not self._is_late(reading):
            before_at = min(self.last_read_at, reading.first_at)
            self.steps.append(Step(before_at, reading.first_at, self.percent, reading.percent))
            self.last_read_at = reading.last_at

    def _is_late(self, reading: Reading) -> bool:
        """Return whether `reading` is lower only because a concurrent session reported a newer one first."""
        for step in reversed(self.steps):
            if step.at < reading.first_at - MAX_DELAY_SECONDS:
                break
            if step.before <= reading.percent < step.after and reading.percent < self.percent:
                return True
        return False


def build_periods(readings: Iterable[Reading], unit: Unit) -> list[QuotaPeriod]:
    """Return the periods of `readings`, the one with the latest reading last."""
    periods: list[QuotaPeriod] = []
    for reading in sorted(readings, key=lambda reading: (reading.first_at, reading.percent)):
        start = reading.resets_at - PERIOD_SECONDS[unit]
        if reading.first_at < start - RESET_TOLERANCE_SECONDS:  # the reset time is too far ahead to be this quota's
            continue
        if not periods or abs(periods[-1].resets_at - reading.resets_at) >= RESET_TOLERANCE_SECONDS:
            _switch_period(periods, reading, min(start, reading.first_at))
        periods[-1].add_reading(reading)
    return periods


def _switch_period(periods: list[QuotaPeriod], reading: Reading, start: float) -> None:
    """Move the period of `reading` to the end of `periods`, or append it. End the previous period's span."""
    switched_at = -inf
    if periods:
        since, until = periods[-1].spans[-1]
        switched_at = min(until, reading.first_at)
        periods[-1].spans[-1] = (since, switched_at)
    for index in reversed(range(len(periods))):
        if abs(periods[index].resets_at - reading.resets_at) < RESET_TOLERANCE_SECONDS:
            periods.append(periods.pop(index))
            break
    else:
        periods.append(QuotaPeriod(start, reading.resets_at, last_read_at=start))
    periods[-1].spans.append((max(start, switched_at), max(reading.resets_at, reading.first_at)))
