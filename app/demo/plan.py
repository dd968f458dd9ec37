"""Simulates a subscription plan, whose quota readings follow from the requests that it is given."""

from collections import Counter
from dataclasses import dataclass
from typing import cast

FIVE_HOURS, WEEK = 5 * 3600, 7 * 86_400
FIVE_HOUR_POINTS_PER_WEEKLY_POINT = 4
INPUT_PRICE = 4e-6  # of Opus 5.6


@dataclass
class Meter:
    period_seconds: int
    resets_at: int = 0
    percent: float = 0.0

    def add_percent(self, at: float, percent: float) -> None:
        if at >= self.resets_at:
            self.resets_at, self.percent = int(at) // 600 * 600 + self.period_seconds, 0.0
        self.percent = min(100, self.percent + percent)

    def get_reading(self) -> dict[str, int]:
        return {"used_percentage": int(self.percent), "resets_at": self.resets_at}


class Plan:
    """One login's meters. `percent_by_session` and `external_percent` are exact, in percent of the week."""

    def __init__(
        self, weight_per_point: float = 0.5, read_weight: float = 0.025, *, has_five_hours: bool = True
    ) -> None:
        self.weight_per_point, self.read_weight, self.has_five_hours = weight_per_point, read_weight, has_five_hours
        self.five_hours, self.week = Meter(FIVE_HOURS), Meter(WEEK)
        self.percent_by_session = cast("dict[str, float]", Counter())  # Counter is typed for integers only
        self.external_percent = 0.0

    def read_quotas(self, at: float) -> dict[str, dict[str, int]]:
        """Return the payload's `rate_limits` at time `at`."""
        self._add_percent(at, 0)
        five_hours = {"five_hour": self.five_hours.get_reading()} if self.has_five_hours else {}
        return five_hours | {"seven_day": self.week.get_reading()}

    def add_request(
        self, session_id: str, at: float, written: float, read: float, output: float, *, price_factor: float = 1
    ) -> None:
        """Add a request's tokens to the meters. `price_factor` is its model's input price relative to INPUT_PRICE."""
        weight = price_factor * INPUT_PRICE * (1.25 * written + self.read_weight * read + 5 * output)
        self.percent_by_session[session_id] += self._add_percent(at, weight / self.weight_per_point)

    def add_external_use(self, at: float, percent: float) -> None:
        self.external_percent += self._add_percent(at, percent)

    def _add_percent(self, at: float, percent: float) -> float:
        """Return the part of `percent` that was added before the weekly meter reached 100%."""
        self.week.add_percent(at, 0)
        percent = min(percent, 100 - self.week.percent)
        self.five_hours.add_percent(at, percent * FIVE_HOUR_POINTS_PER_WEEKLY_POINT)
        self.week.add_percent(at, percent)
        return percent
