"""Checks individual pricing, cache and forecast formulas against hand-calculated values."""

import time

import pytest

from ctxlens_tui.feeds.analysis.cache import RECENT_REQUEST_COUNT
from ctxlens_tui.feeds.payload.turns import GrowthTrend
from ctxlens_tui.feeds.payload.window import (
    URGENCY_HIGH,
    URGENCY_LOW,
    URGENCY_MEDIUM,
    EffectiveWindow,
    WindowUsage,
    format_forecast,
)
from ctxlens_tui.feeds.pricing import PriceList, Prices, list_billed_iterations, sum_iteration_costs
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.transcript.estimation import distribute_tokens
from ctxlens_tui.feeds.transcript.records import Iteration, RequestRecord
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload
from tests.support.sessions import load_json_report, load_session, record_payloads
from tests.support.transcripts import Transcript, build_usage, compute_list_price

WINDOW = EffectiveWindow(133_000, 100_000, "default", compacts=True, estimated=False)


class RoundPrices:
    """A price list with round numbers, in which fast mode costs 7 times as much."""

    def get_prices(self, model, used, *, fast=False, at=None):
        return None if model == "unknown" else Prices(1, 0.5, 2, 3, 10).scale_tokens(7 if fast else 1)


def compute_request_cost(prices, record, ttl):
    return sum_iteration_costs(list_billed_iterations(prices, record, ttl))


def build_request(**fields):
    return RequestRecord("id", 1, "model", 1, 10, 100, 1000, "", **{"fast": False} | fields)


def test_cache_writes_without_a_ttl_use_the_session_ttl():
    assert [compute_request_cost(RoundPrices(), build_request(), ttl) for ttl in ("5m", "1h")] == [10_071, 10_081]


def test_fast_mode_does_not_apply_to_advisor_iterations():
    advisor = Iteration("other", 0, 0, 0, 5, 0)
    assert (
        compute_request_cost(RoundPrices(), build_request(fast=True, extra_iterations=(advisor,)), "5m")
        == 7 * 10_071 + 50
    )


def test_unpriced_iteration_makes_the_request_cost_unknown():
    iterations = (Iteration("unknown", 0, 0, 0, 5, 0), Iteration("other", 0, 0, 0, 5, 0))
    assert compute_request_cost(RoundPrices(), build_request(extra_iterations=iterations), "5m") is None


def test_fast_response_uses_fast_prices(home):
    transcript = Transcript(home, "claude-opus-4-6")
    transcript.add_turn(20_000, message={"usage": build_usage(20_000) | {"speed": "fast"}})
    request = load_session(home, SESSION_ID).timeline.requests[0]
    assert request.prices == PriceList(home).get_prices(transcript.model, 20_000, fast=True)
    assert load_session(home, SESSION_ID).parsed.requests[0].fast


def test_unpriced_subagent_has_no_cost_and_is_excluded_from_the_total(home):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    agent = transcript.add_subagent("odd")
    agent.model = "mystery"
    agent.add_turn(5000)
    report = load_json_report(home, SESSION_ID)
    assert (report["subagents"][0]["usd"], report["cost_usd"]) == (None, pytest.approx(compute_list_price(20_000)))


def test_subagent_after_the_last_payload_is_added_to_the_reported_total(home):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    record_payloads(home, build_payload(20_000, cost={"total_cost_usd": 0.2}), at=transcript.at + 1)
    transcript.at += 60
    transcript.add_subagent("late").add_turn(5000)
    report = load_json_report(home, SESSION_ID)
    assert (report["cost_usd"], report["cost_estimated"]) == (pytest.approx(0.2 + compute_list_price(5000)), True)


def test_recent_hit_ratio_covers_only_recent_requests(home):
    transcript = Transcript(home)
    transcript.add_turn(10_000)
    transcript.add_turn(10_000, read=0)
    for _ in range(RECENT_REQUEST_COUNT - 1):
        transcript.add_turn(10_000)
    expected = 9997 * (RECENT_REQUEST_COUNT - 1) / (10_000 * RECENT_REQUEST_COUNT)
    assert load_json_report(home, SESSION_ID)["cache"]["recent_hit_ratio"] == pytest.approx(expected)


def test_misses_are_grouped_by_cause_in_descending_size(home):
    transcript = Transcript(home)
    transcript.add_turn(10_003)
    transcript.add_turn(11_003, read=0)
    for used in (20_003, 30_003):
        transcript.at += 400
        transcript.add_turn(used, read=0)
    cache = build_snapshot(load_session(home, SESSION_ID), time.time()).cache
    assert [(total.causes, total.misses, total.tokens) for total in cache.by_cause] == [
        (("ttl_expired_5m",), 2, 50_000),
        (("unknown",), 1, 11_000),
    ]
    assert (cache.missed_tokens, cache.missed_cost) == (61_000, pytest.approx(61_000 * 4.8e-6))


@pytest.mark.parametrize(("cache_fields", "expected_seconds"), [({"expires_at": 2e9}, 1e9), ({"warm": False}, 0)])
def test_payload_cache_state_takes_precedence(home, cache_fields, expected_seconds):
    record_payloads(home, build_payload(30_000, prompt_cache=build_cache_counters(1, **cache_fields)))
    assert build_snapshot(load_session(home, SESSION_ID), time.time()).cache.get_seconds_left(1e9) == expected_seconds


@pytest.mark.parametrize(
    ("used", "growth", "turns", "urgency"),
    [
        (74_999, 1, 25_001, URGENCY_LOW),
        (75_000, 1, 25_000, URGENCY_MEDIUM),
        (90_000, 1, 10_000, URGENCY_HIGH),
        (40_000, 10_000, 6, URGENCY_LOW),
        (45_000, 10_000, 5, URGENCY_MEDIUM),
        (50_000, 25_000, 2, URGENCY_MEDIUM),
        (50_000, 30_000, 1, URGENCY_HIGH),
        (100_000, 10, 0, URGENCY_HIGH),
    ],
)
def test_urgency_depends_on_usage_and_turns_left(used, growth, turns, urgency):
    window_usage = WindowUsage(used, WINDOW, None, GrowthTrend(used, used - growth, (growth,)))
    assert (window_usage.turns_left, window_usage.urgency) == (turns, urgency)
    assert (window_usage.growth, window_usage.headroom) == (growth, 100_000 - used)


def test_usage_above_the_window_has_no_forecast():
    readings = [WindowUsage(used, WINDOW, None, None) for used in (66_500, 133_000, 140_000)]
    assert [(reading.percent, reading.overflows, reading.turns_left) for reading in readings] == [
        (50, False, None),
        (100, False, 0),
        (100, True, None),
    ]


def test_format_forecast():
    assert format_forecast(0, compacts=True) == "compact next turn"
    assert format_forecast(1, compacts=True) == "1 turn to compact"
    assert format_forecast(2, compacts=False) == "2 turns to full"


def test_zero_weights_distribute_tokens_evenly():
    assert distribute_tokens(10, {1: 0, 2: 0}) == {1: 5, 2: 5}
