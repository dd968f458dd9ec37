"""Tests the minimum saving and the minimum history that advice requires."""

import pytest

from ctxlens_tui.feeds.cost.period import ALL_TIME
from ctxlens_tui.feeds.cost.usage_report import UsageReport
from ctxlens_tui.feeds.simulation.overhead import CompactionOverhead, OverheadRange
from ctxlens_tui.feeds.simulation.recommendations import REQUIRED_DIMENSIONS, recommend_changes
from tests.support.traces import OVERHEAD, OVERHEAD_RANGE, build_history, build_request, build_trace


def compute_history_advice(home, history):
    return recommend_changes(
        history, UsageReport(period=ALL_TIME, rows={name: [] for name in REQUIRED_DIMENSIONS}), home
    )


def compute_savings(home, trace, baseline_usd, overhead_range=OVERHEAD_RANGE):
    """Return the saving by kind, for `trace` and a subagent that no setting affects, at a total of `baseline_usd`."""
    padding = build_trace(*(build_request(10, uncached=10) for _ in range(100)), is_main=False)
    history = build_history(trace, padding, overhead_range=overhead_range)
    history.actual_usd = baseline_usd
    advice = compute_history_advice(home, history)
    assert advice.baseline.typical.usd == pytest.approx(baseline_usd)
    return {change.option.kind.value: change.typical_saving for change in advice.changes}


def build_trace_with_break(seconds=4000):
    """Rewriting the window costs $0.50. Compacting first costs $0.04, and $0.125 for the new window: $0.335 less."""
    return build_trace(build_request(100_000), build_request(100_000, gap_seconds=seconds, is_expired=True))


def build_trace_with_expiry(size):
    """Per MTok of `size`, a 1h TTL costs $3 more for the first write and $4.80 less for the second: $1.80 less."""
    return build_trace(build_request(size), build_request(size, gap_seconds=400, is_expired=True))


@pytest.mark.parametrize(("baseline_usd", "expected"), [(6.69, {"breaks": 0.335}), (6.71, {})])
def test_change_that_adds_compactions_must_save_5_percent(home, baseline_usd, expected):
    assert compute_savings(home, build_trace_with_break(), baseline_usd) == pytest.approx(expected)


@pytest.mark.parametrize(("baseline_usd", "expected"), [(10.79, {"ttl": 0.108}), (10.81, {})])
def test_change_that_adds_no_compaction_must_save_1_percent(home, baseline_usd, expected):
    assert compute_savings(home, build_trace_with_expiry(60_000), baseline_usd) == pytest.approx(expected)


@pytest.mark.parametrize(("size", "expected"), [(56_000, {"ttl": 0.1008}), (55_000, {})])
def test_change_must_save_10_cents(home, size, expected):
    assert compute_savings(home, build_trace_with_expiry(size), 1) == pytest.approx(expected)


@pytest.mark.parametrize("is_low_bound", [True, False])
@pytest.mark.parametrize(("reread_tokens", "expected"), [(69_000, {"breaks": 0.335}), (71_000, {})])
def test_change_must_save_at_both_bounds_of_the_range(home, is_low_bound, reread_tokens, expected):
    """At $5/MTok, rereading 67,000 tokens more than OVERHEAD's 3000 cancels the saving of $0.335."""
    bound = CompactionOverhead(1000, 2000, reread_tokens)
    overhead_range = (
        OverheadRange(bound, OVERHEAD, OVERHEAD) if is_low_bound else OverheadRange(OVERHEAD, OVERHEAD, bound)
    )
    assert compute_savings(home, build_trace_with_break(), 2, overhead_range) == pytest.approx(expected)


@pytest.mark.parametrize(("seconds", "expected"), [(3600, {"breaks": 0.335}), (3599, {"ttl": 0.18})])
def test_compacting_is_advised_only_for_breaks_of_an_hour(home, seconds, expected):
    assert compute_savings(home, build_trace_with_break(seconds), 2) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("request_counts", "expected"),
    [([10, 10, 10], True), ([10, 10, 9], False), ([50, 49], False), ([100], True)],
)
def test_advice_needs_3_sessions_with_30_requests_or_100_requests(home, request_counts, expected):
    traces = [build_trace(*(build_request(1000) for _ in range(count))) for count in request_counts]
    assert compute_history_advice(home, build_history(*traces)).has_enough_history is expected
