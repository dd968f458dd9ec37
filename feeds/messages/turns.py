"""Format a turn, identically for the turns view and the reports."""

from ctxlens_tui.feeds.analysis.snapshot import Turn
from ctxlens_tui.feeds.messages.phrases import mark_cost
from ctxlens_tui.feeds.messages.units import describe_cost, format_cost
from ctxlens_tui.feeds.pricing import Unit


def format_turn_prompt(turn: Turn) -> str:
    """Return the prompt of `turn`, prefixed with its initiator if that is not the user."""
    return ": ".join(filter(None, (turn.sender, turn.prompt))) or "(prompt not available)"


def format_turn_cost(turn: Turn, unit: Unit) -> str:
    """Format the cost of `turn` for a column whose header names `unit`."""
    return "copied" if turn.is_copy else mark_cost(format_cost(turn.cost, unit), turn.is_cost_estimated)


def describe_turn_cost(turn: Turn, unit: Unit) -> str:
    """Format the cost of `turn` with the name of `unit`."""
    if turn.is_copy:
        return "copied from another session"
    return mark_cost(describe_cost(turn.cost, unit), turn.is_cost_estimated)
