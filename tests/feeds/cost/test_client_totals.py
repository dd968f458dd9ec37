"""Distribution of the difference between Claude Code's cost total and the list price over requests."""

import pytest

from ctxlens_tui.feeds.cost.period import ALL_TIME, Period
from tests.support.sessions import load_usage_report, load_usage_rows, query_usage
from tests.support.transcripts import Transcript, build_tool_use_block

DAY = 86_400
KNOWN_MODEL, UNKNOWN_MODEL = "claude-opus-5-6", "mystery"


@pytest.fixture
def transcript(home):
    return Transcript(home)


def add_request(transcript, *blocks, model=KNOWN_MODEL, **usage):
    """Add a request on a new day."""
    transcript.at, transcript.model = transcript.at + DAY, model
    transcript.add_prompt()
    transcript.add_response(100, *blocks, message={"usage": {"input_tokens": 0, "output_tokens": 0} | usage})


def add_priced_request(transcript, usd, *blocks):
    """Add a request with a list price of `usd`: 40% for input at $4/MTok, and 60% for output at $20/MTok."""
    add_request(transcript, *blocks, input_tokens=100_000 * usd, output_tokens=30_000 * usd)


def assert_daily_usd(home, expected):
    """Assert the cost of each day in the usage report and in the simulation's history."""
    assert [row.usd for row in load_usage_rows(home, "day").values()] == pytest.approx(expected)
    first_midnight = 1_790_000_000 // DAY * DAY + DAY
    for index, usd in enumerate(expected):
        period = Period(first_midnight + index * DAY, first_midnight + (index + 1) * DAY)
        assert query_usage(home, period).load_history().actual_usd == pytest.approx(usd)


def get_usd_by_price(home):
    return {name: row.usd for name, row in load_usage_rows(home, "price").items() if row.usd}


@pytest.mark.parametrize(
    ("total", "expected_days", "expected_prices"),
    [
        (4, [1, 3], {"uncached": 1.6, "output": 2.4}),
        (4.002, [1.0005, 3.0015], {"uncached": 1.6, "output": 2.4, "not in the transcript": 0.002}),
        (6, [1.5, 4.5], {"uncached": 1.6, "output": 2.4, "not in the transcript": 2}),
        (3.8, [0.95, 2.85], {"uncached": 1.52, "output": 2.28}),
    ],
)
def test_difference_is_shared_by_list_price(home, transcript, total, expected_days, expected_prices):
    add_priced_request(transcript, 1)
    add_priced_request(transcript, 3)
    transcript.add_cost_state(total)
    assert_daily_usd(home, expected_days)
    assert get_usd_by_price(home) == pytest.approx(expected_prices)


def test_each_total_adjusts_only_the_requests_since_the_previous_total(home, transcript):
    add_priced_request(transcript, 1)
    transcript.add_cost_state(2)
    add_priced_request(transcript, 2)
    add_priced_request(transcript, 3)
    transcript.add_cost_state(2 + 4.75)
    add_priced_request(transcript, 4)
    assert_daily_usd(home, [2, 1.9, 2.85, 4])


def test_unpriced_requests_share_the_excess_by_weighted_tokens(home, transcript):
    add_priced_request(transcript, 1)
    add_request(transcript, model=UNKNOWN_MODEL, input_tokens=1000)
    add_request(transcript, model=UNKNOWN_MODEL, cache_creation_input_tokens=1600)  # × 1.25 = 2000
    add_request(transcript, model=UNKNOWN_MODEL, cache_read_input_tokens=30_000)  # × 0.1 = 3000
    add_request(transcript, model=UNKNOWN_MODEL, input_tokens=500, output_tokens=700)  # 500 + 700 × 5 = 4000
    transcript.add_cost_state(1 + 5)
    assert_daily_usd(home, [1, 0.5, 1, 1.5, 2])
    assert load_usage_report(home).unpriced_requests == 4


def test_subagent_shares_the_total_that_follows_it(home, transcript):
    add_priced_request(transcript, 1)
    transcript.add_cost_state(1)
    add_priced_request(transcript, 1, build_tool_use_block("launch", "Agent"))
    agent = transcript.add_subagent("a1", toolUseId="launch")
    add_priced_request(agent, 2)
    transcript.at = agent.at
    add_priced_request(transcript, 3)
    transcript.add_cost_state(1 + 1.5 * 6)
    assert_daily_usd(home, [1, 1.5, 3, 4.5])


def test_copied_requests_take_no_share_of_a_forks_total(home, transcript):
    add_priced_request(transcript, 1)
    fork = transcript.create_fork("fork")
    add_priced_request(fork, 2)
    fork.add_cost_state(2.5)
    assert_daily_usd(home, [1, 2.5])


def test_increase_with_no_request_is_unrecorded_cost(home, transcript):
    add_priced_request(transcript, 1)
    transcript.add_cost_state(1)
    transcript.at += DAY
    transcript.add_compaction(100_000, "manual")
    transcript.add_cost_state(1.25)
    assert get_usd_by_price(home) == pytest.approx({"uncached": 0.4, "output": 0.6, "not in the transcript": 0.25})
    assert_daily_usd(home, [1, 0.25])


@pytest.mark.parametrize(("total_after_request", "expected_count"), [(None, 1), (0, 1), (1, 1), (2, 0)])
def test_subagent_without_transcript_is_missing_unless_a_later_total_covers_it(
    home, transcript, total_after_request, expected_count
):
    for index in range(3):
        add_priced_request(transcript, 1, *([build_tool_use_block("launch", "Agent")] if index == 1 else []))
        if index == total_after_request:
            transcript.add_cost_state(index + 1.5)
        if index == 1:
            transcript.add_tool_result("launch", "done", toolUseResult={"agentId": "a1", "status": "completed"})
    assert load_usage_report(home, ALL_TIME).missing_agents == expected_count


@pytest.mark.parametrize("later_request_count", [0, 1, 2])
def test_total_covers_a_subagent_regardless_of_later_requests(home, transcript, later_request_count):
    add_request(transcript, build_tool_use_block("launch", "Agent"), input_tokens=1000)
    transcript.add_tool_result("launch", "done", toolUseResult={"agentId": "a1", "status": "completed"})
    if later_request_count:
        add_request(transcript, input_tokens=1000)
    assert load_usage_report(home).missing_agents == 1
    transcript.add_cost_state(0.5)
    if later_request_count == 2:
        add_request(transcript, input_tokens=1000)
    assert load_usage_report(home).missing_agents == 0
