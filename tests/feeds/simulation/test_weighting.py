"""Tests what-if and advice in percent of a subscription's quota, against weights computed from the token counts."""

import json

import pytest
from msgspec.structs import replace

from ctxlens_tui.app.reports import advice as reports
from ctxlens_tui.feeds.cost.period import ALL_TIME
from ctxlens_tui.feeds.cost.usage_report import QuotaUsage, ReportRow, UsageReport
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.weights import DEFAULT_READ_WEIGHT, ReadWeight
from ctxlens_tui.feeds.simulation.history import Scenario, SimulationHistory, simulate_scenario
from ctxlens_tui.feeds.simulation.recommendations import REQUIRED_DIMENSIONS, recommend_changes
from ctxlens_tui.feeds.simulation.weighting import Subscription
from tests.support.advice import get_changes
from tests.support.traces import OVERHEAD_RANGE, build_history, build_request, build_trace

DAY_SECONDS = 86_400
PERCENT_KEYS = ("quota_percent_low", "quota_percent", "quota_percent_high")


def build_subscription(percent=40.0, read_weight=DEFAULT_READ_WEIGHT, *, is_preferred=True):
    return Subscription(QuotaUsage(Unit.WEEK, read_weight, percent), is_preferred)


def build_expiring_trace(**fields):
    """It writes 200,000 tokens, with a weight of 250,000. A 1h TTL turns half of them into reads."""
    return build_trace(build_request(100_000), build_request(100_000, gap_seconds=400, is_expired=True), **fields)


def build_growing_trace(request_count):
    """Each request adds 1000 tokens to the window, and has 1000 of output."""
    sizes = range(20_000, 20_000 + 1000 * request_count, 1000)
    return build_trace(*(build_request(size, size - 1000, output=1000) for size in sizes))


def build_padding(last_at=0):
    """Return a subagent with no cost, which makes the history long enough for advice."""
    return build_trace(*(build_request(0, at=last_at) for _ in range(100)), is_main=False)


def build_report(subscription, commands=()):
    rows = {name: [] for name in REQUIRED_DIMENSIONS} | {"command": list(commands)}
    return UsageReport(period=ALL_TIME, rows=rows, quota=subscription and subscription.quota)


def format_what_if(history, formatter=reports.format_scenario_text, **scenario_fields):
    return formatter(simulate_scenario(history, Scenario(**scenario_fields)), build_report(None), 0)


def load_what_if(history, **scenario_fields):
    return json.loads(format_what_if(history, reports.format_scenario_json, **scenario_fields))


def compute_advice(home, trace, subscription, *, last_at=0, commands=()):
    history = build_history(trace, build_padding(last_at), subscription=subscription)
    return recommend_changes(history, build_report(subscription, commands), home)


def format_advice(advice, formatter=reports.format_advice_text):
    return " ".join(formatter(advice, build_report(None), 0).split())


def load_advice(advice):
    return json.loads(format_advice(advice, reports.format_advice_json))


def test_empty_scenario_gives_exactly_the_measured_percent():
    result = load_what_if(build_history(build_growing_trace(77), subscription=build_subscription(43.7)))
    assert [result[key] for key in ("actual_quota_percent", *PERCENT_KEYS)] == [43.7] * 4


@pytest.mark.parametrize("is_preferred", [True, False])
def test_change_moves_the_percent_by_its_share_at_each_read_weight(is_preferred):
    trace = build_expiring_trace()
    trace.requests.append(build_request(100_000, 100_000))
    history = build_history(trace, subscription=build_subscription(is_preferred=is_preferred))
    result = load_what_if(history, ttl="1h")
    expected = [40 * (1.25 + 2 * read) / (2.5 + read) for read in (0.01, 0.025, 0.05)]
    assert [result[key] for key in PERCENT_KEYS] == pytest.approx(expected)
    assert (result["actual_usd"], result["usd"]) == pytest.approx((1.02, 0.84))


def test_price_scale_applies_to_dollars_only():
    discounted = build_expiring_trace()
    discounted.requests[1].price_scale = 0.5
    result = load_what_if(build_history(discounted, subscription=build_subscription()), ttl="1h")
    assert (result["usd"], result["quota_percent"]) == pytest.approx((0.81, 40 * 1.275 / 2.5))


def test_cost_that_no_request_records_dilutes_the_share():
    inputs = [build_history(build_expiring_trace()).conversations[0].simulation_input]
    history = SimulationHistory(inputs, ALL_TIME, OVERHEAD_RANGE, 2.0, build_subscription())  # $1 is recorded
    assert load_what_if(history, ttl="1h")["quota_percent"] == pytest.approx(40 * (1 - 1.225 / 5))


def test_history_with_no_session_on_the_plan_is_judged_by_dollars():
    inputs = [build_history(build_expiring_trace()).conversations[0].simulation_input]
    subscription = replace(build_subscription(None), uncounted_inputs=inputs)
    history = SimulationHistory(inputs, ALL_TIME, OVERHEAD_RANGE, 1.0, subscription)
    assert "actual       $1.00" in format_what_if(history, ttl="1h")


@pytest.mark.parametrize("subscription", [None, build_subscription(None)])
def test_percent_keys_are_null_without_a_scale(home, subscription):
    result = load_what_if(build_history(build_expiring_trace(), subscription=subscription), ttl="1h")
    advice = load_advice(compute_advice(home, build_expiring_trace(), subscription))
    assert {result[key] for key in ("actual_quota_percent", *PERCENT_KEYS)} == {None}
    assert {advice["baseline_quota_percent"], *(advice["changes"][0][f"saving_{key}"] for key in PERCENT_KEYS)} == {
        None
    }


@pytest.mark.parametrize(
    ("percent", "last_day", "expected"),
    [
        (40, 3, "actual       40% of the week, 0 compactions\nreplayed     ≈20% of the week (20% to 21%), 49% less"),
        (300, 28, "per week     75% actual and ≈38% replayed, on average over 28 days"),
        (None, 28, "replayed     ≈51% of your usage (50% to 52%), 49% less"),
    ],
)
def test_what_if_text_is_in_the_unit(percent, last_day, expected):
    traces = build_expiring_trace(), build_padding(last_day * DAY_SECONDS)
    output = format_what_if(build_history(*traces, subscription=build_subscription(percent)), ttl="1h")
    assert expected in output
    assert "$" not in output
    assert "counts as 0.025 of an input token (0.01 to 0.05)" in output
    assert "weights are unofficial" in " ".join(output.split())


@pytest.mark.parametrize(
    ("percent", "last_day", "summary", "saving"),
    [
        (40, 3, "49% of your usage: ≈20% of the week, out of 40%.", "≈20% of the week (19% to 20%) paste"),
        (
            300,
            28,
            "over 28 days: ≈37% of the week on average, out of 75%.",
            "≈37% of the week on average (36% to 37%) paste",
        ),
        (None, 28, "would have saved ≈49% of your usage.", "≈49% of your usage (48% to 50%) paste"),
    ],
)
def test_advice_text_is_in_the_unit(home, percent, last_day, summary, saving):
    advice = compute_advice(home, build_expiring_trace(), build_subscription(percent), last_at=last_day * DAY_SECONDS)
    output = format_advice(advice)
    assert summary in output
    assert saving in output
    assert "Cache writes use the same share of a plan" in output
    assert "weights are unofficial" in output
    assert "$" not in output + format_advice(advice, reports.format_advice_markdown)


def test_1h_ttl_is_advised_by_quota_although_it_costs_more_dollars(home):
    trace = build_expiring_trace()
    trace.requests.append(build_request(250_000, 100_000))
    assert compute_advice(home, trace, build_subscription(is_preferred=False)).changes == []
    advice = load_advice(compute_advice(home, trace, build_subscription()))
    change = next(change for change in advice["changes"] if change["id"] == "ttl")
    assert (advice["unit"], advice["baseline_quota_percent"]) == ("quota", 40)
    assert change["saving_usd"] == pytest.approx(0.48 - 0.25 * 3)
    expected = [40 * (1.25 - read) / (4.375 + read) for read in (0.05, 0.025, 0.01)]
    assert [change[f"saving_{key}"] for key in PERCENT_KEYS] == pytest.approx(expected)


def test_5m_ttl_is_advised_in_dollars_only(home):
    trace = build_trace(build_request(100_000, ttl="1h"))
    assert compute_advice(home, trace, build_subscription()).changes == []
    advice = load_advice(compute_advice(home, trace, build_subscription(is_preferred=False)))
    assert (advice["unit"], advice["changes"][0]["setting"]) == ("usd", '{"promptCacheTtl": "5m"}')
    assert advice["changes"][0]["saving_quota_percent"] == 0


def test_window_must_save_at_the_lowest_read_weight(home):
    trace, certain = build_growing_trace(300), ReadWeight(0.05, 0.05, 0.05)
    assert "window" in get_changes(compute_advice(home, trace, build_subscription(read_weight=certain)))
    assert compute_advice(home, trace, build_subscription(read_weight=replace(certain, low=0.0001))).changes == []


@pytest.mark.parametrize("percent", [40, None])
def test_window_that_saves_dollars_but_little_weight_is_not_advised(home, percent):
    trace, subscription = build_growing_trace(200), build_subscription(percent, ReadWeight(0.008, 0.008, 0.008))
    assert "window" in get_changes(compute_advice(home, trace, replace(subscription, is_preferred=False)))
    advice = compute_advice(home, trace, subscription)
    assert "no setting would have reliably saved much of your usage" in format_advice(advice)


def test_expensive_commands_are_ranked_by_percent(home):
    commands = [
        ReportRow(name, name, usd, calls=2, quota_percent=percent)
        for name, usd, percent in (("cat", 0.5, 0.1), ("git", 0.3, 5), ("pytest", 0.2, 9))
    ]
    advice = compute_advice(home, build_expiring_trace(), build_subscription(), commands=commands)
    assert "pytest used 9.0% of the week in 2 calls and git used 5.0% of the week" in format_advice(advice)
