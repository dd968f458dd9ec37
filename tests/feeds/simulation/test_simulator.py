"""Tests the simulation of short conversations against costs computed from the price list."""

import pytest
from msgspec.structs import replace

from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.simulation.overhead import CompactionOverhead, OverheadRange
from ctxlens_tui.feeds.simulation.simulator import SimulationConfig
from ctxlens_tui.feeds.simulation.traces import RestartReason, TieredRates, WindowRestart
from tests.support.traces import (
    OUTPUT,
    OVERHEAD,
    RATES,
    READ,
    UNCACHED,
    WRITE,
    WRITE_1H,
    approx_microdollars,
    build_history,
    build_request,
    build_trace,
)

SUMMARY_OUTPUT_COST = OVERHEAD.summary_tokens * OUTPUT
TIERED_RATES = TieredRates(RATES, replace(RATES.scale_tokens(2), threshold_tokens=200_000))


def simulate_history(history, **config_fields):
    return history.estimate_typical_cost(lambda *_: SimulationConfig(**config_fields))


def simulate_trace(trace, **config_fields):
    return simulate_history(build_history(trace), **config_fields)


@pytest.mark.parametrize(("used", "factor"), [(200_000, 1), (200_001, 2)])
def test_long_context_rates_apply_above_the_tier(used, factor):
    trace = build_trace(build_request(used, 50_000, uncached=10, output=100))
    expected = factor * (10 * UNCACHED + 50_000 * READ + (used - 50_010) * WRITE_1H + 100 * OUTPUT)
    assert simulate_history(build_history(trace, rates=TIERED_RATES), ttl="1h").usd == approx_microdollars(expected)


@pytest.mark.parametrize(("server_tokens", "factor"), [(10_000, 1), (9999, 2)])
def test_tier_follows_the_simulated_size(server_tokens, factor):
    trace = build_trace(build_request(210_000, output=100, extension_tokens={"server a": server_tokens}))
    result = simulate_history(build_history(trace, rates=TIERED_RATES), removed_extensions=frozenset({"server a"}))
    assert result.usd == approx_microdollars(factor * ((210_000 - server_tokens) * WRITE + 100 * OUTPUT))


@pytest.mark.parametrize(("gap_seconds", "price", "expiry_count"), [(3600, READ, 0), (3601, WRITE_1H, 1)])
def test_1h_ttl_prevents_an_expiry_for_an_hour(gap_seconds, price, expiry_count):
    trace = build_trace(build_request(50_000), build_request(51_000, gap_seconds=gap_seconds, is_expired=True))
    result = simulate_trace(trace, ttl="1h")
    assert (result.usd, result.expiry_count) == (approx_microdollars(51_000 * WRITE_1H + 50_000 * price), expiry_count)


@pytest.mark.parametrize(("gap_seconds", "read", "expiry_count"), [(300, 50_000, 0), (301, 8000, 1)])
def test_5m_ttl_expires_all_but_the_shared_prefix(gap_seconds, read, expiry_count):
    requests = build_request(50_000, ttl="1h"), build_request(51_000, 50_000, ttl="1h", gap_seconds=gap_seconds)
    result = simulate_trace(build_trace(*requests, shared_prefix_tokens=8000), ttl="5m")
    expected = (101_000 - read) * WRITE + read * READ
    assert (result.usd, result.expiry_count) == (approx_microdollars(expected), expiry_count)


def test_provider_without_a_cache_pays_no_writes():
    trace = build_trace(build_request(50_000, uncached=50_000))
    assert simulate_trace(trace, ttl="1h").usd == approx_microdollars(50_000 * UNCACHED)


@pytest.mark.parametrize("scale", [1, 0.9])
@pytest.mark.parametrize(("pending", "new_size"), [(500, 25_000), (10_000, 34_000)])
def test_compaction_at_the_limit_pays_a_summary_and_a_new_window(scale, pending, new_size):
    """The new window holds the initial context, the rereads, and max(retained, summary + `pending`) tokens."""
    first_size = 100_000 - pending
    sizes = ((first_size, 0), (100_000, first_size), (101_000, 100_000))
    trace = build_trace(*(build_request(used, read, price_scale=scale) for used, read in sizes))
    summary_cost = first_size * READ + pending * UNCACHED + SUMMARY_OUTPUT_COST
    later_cost = 15_000 * READ + (new_size - 15_000) * WRITE + new_size * READ + 1000 * WRITE
    result = simulate_trace(trace, limit=100_000)
    expected = scale * (first_size * WRITE + summary_cost + later_cost)
    assert (result.usd, result.compaction_count) == (approx_microdollars(expected), 1)
    assert simulate_trace(trace, limit=101_001).compaction_count == 0


@pytest.mark.parametrize(("fields", "read"), [({"gap_seconds": 400, "is_expired": True}, 8000), ({"read": 9000}, 9000)])
def test_compaction_with_a_cold_cache_sends_the_window_uncached(fields, read):
    trace = build_trace(build_request(99_500), build_request(100_000, **fields), shared_prefix_tokens=8000)
    expected = 99_500 * WRITE + 100_000 * UNCACHED + SUMMARY_OUTPUT_COST + read * READ + (25_000 - read) * WRITE
    assert simulate_trace(trace, limit=100_000).usd == approx_microdollars(expected)


@pytest.mark.parametrize(("used", "expected_count"), [(44_999, 0), (45_000, 1)])
def test_limit_is_at_least_20k_above_a_compacted_window(used, expected_count):
    trace = build_trace(build_request(30_000), build_request(used, 30_000))
    assert simulate_trace(trace, limit=30_000).compaction_count == expected_count


def test_compaction_before_the_period_shrinks_the_window_and_is_not_counted():
    requests = [build_request(99_500, at=1), build_request(100_000, 99_500, at=2)]
    requests += [build_request(101_000, 100_000, at=3), build_request(102_000, 101_000, at=4)]
    result = simulate_history(build_history(build_trace(*requests), period=Period(3, 4)), limit=100_000)
    assert (result.usd, result.compaction_count) == (approx_microdollars(25_000 * READ + 1000 * WRITE), 0)


def test_each_bound_of_an_estimate_uses_its_own_overhead():
    trace = build_trace(build_request(99_500), build_request(100_000, 99_500))
    overhead_range = OverheadRange(
        *(CompactionOverhead(1000, 2000, reread_tokens) for reread_tokens in (0, 3000, 10_000))
    )
    estimate = build_history(trace, overhead_range=overhead_range).estimate_cost(
        lambda *_: SimulationConfig(limit=100_000)
    )
    low_cost = 99_500 * (WRITE + READ) + 500 * UNCACHED + SUMMARY_OUTPUT_COST + 15_000 * READ + 7000 * WRITE
    assert estimate.amounts == tuple(approx_microdollars(low_cost + tokens * WRITE) for tokens in (0, 3000, 10_000))


def build_compacted_trace(reason, *, size=100_000, ttl="5m", gap_seconds=10, summary_gap_seconds=10):
    """Return a trace with a recorded compaction from `size` to 30,000 tokens, and a 2000-token summary."""
    restart = WindowRestart(reason, size, 2000, summary_gap_seconds)
    next_request = build_request(30_000, 15_000, ttl=ttl, gap_seconds=gap_seconds, restart=restart)
    return build_trace(build_request(size, ttl=ttl), next_request, build_request(31_000, 30_000, ttl=ttl), limit=size)


def test_larger_limit_refunds_a_recorded_compaction():
    result = simulate_trace(
        build_compacted_trace(RestartReason.AUTO), limit=111_112
    )  # 100,000 is under 90% of this limit
    refund = 100_000 * READ + 2000 * OUTPUT
    expected = 101_000 * WRITE + 2 * 100_000 * READ - refund
    assert (result.usd, result.compaction_count) == (approx_microdollars(expected), 0)


@pytest.mark.parametrize(
    ("reason", "limit", "expected_count"),
    [
        (RestartReason.AUTO, None, 1),
        (RestartReason.AUTO, 111_111, 1),
        (RestartReason.MANUAL, 500_000, 1),
        (RestartReason.CLEARED, 500_000, 0),
    ],
)
def test_repeated_restart_costs_the_same(reason, limit, expected_count):
    result = simulate_trace(build_compacted_trace(reason), limit=limit)
    assert (result.usd, result.compaction_count) == (
        approx_microdollars(116_000 * WRITE + 45_000 * READ),
        expected_count,
    )


@pytest.mark.parametrize(("gap_seconds", "is_expired"), [(300, False), (301, True), (3600, True)])
def test_recorded_compaction_loses_its_cache_under_a_shorter_ttl(gap_seconds, is_expired):
    trace = build_compacted_trace(
        RestartReason.MANUAL, ttl="1h", gap_seconds=gap_seconds, summary_gap_seconds=gap_seconds
    )
    penalty = 100_000 * (UNCACHED - READ) + 15_000 * (WRITE - READ) if is_expired else 0
    assert simulate_trace(trace, ttl="5m").usd == approx_microdollars(116_000 * WRITE + 45_000 * READ + penalty)


@pytest.mark.parametrize(
    ("config_fields", "expected_count"),
    [
        ({}, 1),
        ({"idle_compaction": True}, 1),
        ({"limit": 900_000}, 1),
        ({"idle_compaction": False}, 0),
        ({"ttl": "5m"}, 0),
    ],
)
def test_recorded_idle_compaction_needs_its_setting_and_a_1h_ttl(config_fields, expected_count):
    trace = build_compacted_trace(
        RestartReason.IDLE, size=250_000, ttl="1h", gap_seconds=5000, summary_gap_seconds=3240
    )
    assert simulate_trace(replace(trace, limit=967_000), **config_fields).compaction_count == expected_count


@pytest.mark.parametrize(
    ("size", "gap_seconds", "trace_fields", "expected_count"),
    [
        (200_001, 3241, {}, 1),
        (200_000, 3241, {}, 0),
        (200_001, 3240, {}, 0),
        (200_001, 3241, {"is_main": False}, 0),
        (200_001, 3241, {"supports_idle_compaction": True}, 0),
    ],
)
def test_idle_compaction_needs_over_200k_tokens_and_54_minutes(size, gap_seconds, trace_fields, expected_count):
    requests = [build_request(size, ttl="1h"), build_request(size + 500, size, ttl="1h", gap_seconds=gap_seconds)]
    requests.append(
        build_request(30_000, ttl="1h", gap_seconds=9000, restart=WindowRestart(RestartReason.CLEARED, size, None, 0))
    )
    assert (
        simulate_trace(build_trace(*requests, **trace_fields), idle_compaction=True).compaction_count == expected_count
    )


@pytest.mark.parametrize(
    ("size", "gap_seconds", "trace_fields", "is_compacted"),
    [
        (100_000, 3600, {}, True),
        (99_999, 3600, {}, False),
        (100_000, 3599, {}, False),
        (100_000, 3600, {"is_main": False}, False),
        (100_000, 3600, {"start_tokens": 50_000}, True),
        (100_000, 3600, {"start_tokens": 50_001}, False),
    ],
)
def test_compaction_before_a_break_needs_100k_tokens_and_twice_the_start(size, gap_seconds, trace_fields, is_compacted):
    trace = build_trace(
        build_request(size), build_request(size + 4000, gap_seconds=gap_seconds, is_expired=True), **trace_fields
    )
    compacted_cost = size * READ + SUMMARY_OUTPUT_COST + (trace.start_tokens + 1000 + 4000 + 3000) * WRITE
    expected = size * WRITE + (compacted_cost if is_compacted else (size + 4000) * WRITE)
    assert simulate_trace(trace, min_break_seconds=3600).usd == approx_microdollars(expected)


def test_removed_server_saves_its_writes_and_reads_from_when_it_loads():
    extension_tokens = {"server a": 4000, "server b": 1000}
    trace = build_trace(
        build_request(30_000),
        build_request(36_000, 30_000, extension_tokens=extension_tokens),
        build_request(37_000, 36_000),
    )
    expected = 33_000 * WRITE + (30_000 + 32_000) * READ
    assert simulate_trace(trace, removed_extensions=frozenset({"server a", "server c"})).usd == approx_microdollars(
        expected
    )


def test_removed_server_shrinks_a_cached_prefix_proportionally():
    trace = build_trace(build_request(30_000, 10_000, extension_tokens={"server a": 4000}))  # a fifth of `start_tokens`
    assert simulate_trace(trace, removed_extensions=frozenset({"server a"})).usd == approx_microdollars(
        8000 * READ + 18_000 * WRITE
    )


def test_summary_request_pays_the_long_context_tier():
    trace = build_trace(build_request(300_000), build_request(300_000, 300_000))
    result = simulate_history(build_history(trace, rates=TIERED_RATES), limit=250_000)
    summary_cost = 2 * (300_000 * READ + SUMMARY_OUTPUT_COST)
    next_request_cost = 15_000 * READ + 10_000 * WRITE
    assert result.usd == approx_microdollars(2 * 300_000 * WRITE + summary_cost + next_request_cost)
