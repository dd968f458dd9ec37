"""Formats simulated costs in the unit that their history is judged by."""

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.cost.period import UNIT_SECONDS
from ctxlens_tui.feeds.messages.units import UNIT_SUFFIXES, format_cost
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.simulation.history import CostEstimate, CostRange, SimulationHistory

HALF_CENT = 0.005
SHARE_SUFFIX = " of your usage"
AVERAGE_SUFFIX = " of the week on average"
MIN_DAYS_FOR_AVERAGE = 8


class EstimateFormatter:
    """Formats costs as dollars, as percent of a quota or, with too few readings, as shares of `baseline`."""

    def __init__(self, history: SimulationHistory, baseline: CostEstimate, *, per_week: bool) -> None:
        """With `per_week`, percentages that span several weeks are given for the average week, and not in total."""
        self.by_weight = history.by_weight
        self.baseline_cost = baseline.typical.get_cost(by_weight=self.by_weight)
        self.unit, self.suffix, self.is_share = Unit.USD, "", False
        self.day_count = 0  # over which percentages are averaged; 0 if they are totals
        self._factor = 1.0
        if history.weight and self.by_weight:
            self.unit = history.weight.quota.unit
            percent_per_weight = history.weight.convert_to_percent(1)
            self.is_share = not percent_per_weight
            self._factor = percent_per_weight or 100 / (self.baseline_cost or history.actual_cost)
            self.suffix = SHARE_SUFFIX if self.is_share else UNIT_SUFFIXES[self.unit]
            day_count = round(history.plan_seconds / UNIT_SECONDS["d"])
            if per_week and self.unit is Unit.WEEK and not self.is_share and day_count >= MIN_DAYS_FOR_AVERAGE:
                self.day_count, self.suffix = day_count, AVERAGE_SUFFIX
                self._factor *= 7 / day_count

    def convert_cost(self, cost: float) -> float:
        """Return the number to display for `cost`, which is a weight if `by_weight`."""
        return cost * self._factor

    def format_cost(self, cost: float) -> str:
        """Format `cost`, which may be negative, as `$1.20` or `3.2%`."""
        amount = self.convert_cost(cost)
        if self.unit is Unit.USD and abs(amount) < HALF_CENT:
            return text.format_dollars(0)
        return f"-{format_cost(-amount, self.unit)}" if amount < 0 else format_cost(amount, self.unit)

    def describe_cost(self, cost: float) -> str:
        """Format `cost` for a sentence, as `$1.20`, `3.2% of the week` or `12% of your usage`."""
        return self.format_cost(cost) + self.suffix

    def format_approximate(self, cost: float) -> str:
        """Format `cost` as `≈3.2%`, or as `<0.1%`, which is approximate already."""
        formatted = self.format_cost(cost)
        return formatted if formatted.startswith("<") else f"≈{formatted}"

    def format_range(self, cost: CostRange) -> str:
        """Return the typical `cost`, followed by its range if the bounds differ."""
        typical = self.format_approximate(cost.typical) + self.suffix
        low, high = self.format_cost(cost.low), self.format_cost(cost.high)
        return typical if low == high else f"{typical} ({low} to {high})"
