"""Format a cost in dollars, or in percent of a subscription's quota."""

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.pricing import Unit

UNIT_SUFFIXES = frozendict({Unit.USD: "", Unit.FIVE_HOURS: " of five hours", Unit.WEEK: " of the week"})


def format_cost(cost: float | None, unit: Unit) -> str:
    """Format `cost` as `$1.20`, `19%`, `3.2%` or `<0.1%`. Return "" for None."""
    if unit is Unit.USD or cost is None:
        return text.format_dollars(cost)
    if 0 < cost < 0.05:
        return "<0.1%"
    return f"{cost:.1f}%" if 0 < abs(cost) < 9.95 else f"{cost:,.0f}%"


def describe_cost(cost: float | None, unit: Unit) -> str:
    """Format `cost` for a sentence, as `$1.20` or `3.2% of five hours`. Return "" for None."""
    return "" if cost is None else format_cost(cost, unit) + UNIT_SUFFIXES[unit]
