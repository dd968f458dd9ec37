import pytest

from ctxlens_tui.feeds.messages.units import describe_cost, format_cost
from ctxlens_tui.feeds.pricing import Unit


@pytest.mark.parametrize(
    ("cost", "expected"),
    [(None, ""), (0, "0%"), (0.04, "<0.1%"), (3.24, "3.2%"), (9.96, "10%"), (19.4, "19%"), (1234, "1,234%")],
)
def test_percentages_have_a_decimal_only_below_ten(cost, expected):
    assert format_cost(cost, Unit.WEEK) == expected


def test_a_sentence_names_the_quota():
    assert [describe_cost(1.2, unit) for unit in Unit] == ["$1.20", "1.2% of five hours", "1.2% of the week"]
