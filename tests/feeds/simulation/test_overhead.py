"""Tests the overhead that is estimated from recorded compactions, and the cost of the next compaction."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple

from ctxlens_tui.app.demo.session_builder import SUMMARY_TOKENS
from ctxlens_tui.feeds.simulation.history import Scenario, simulate_scenario
from ctxlens_tui.feeds.simulation.overhead import (
    DEFAULT_OVERHEAD,
    CompactionOverhead,
    CompactionSample,
    OverheadRange,
    compute_restart_costs,
    estimate_overhead,
)
from ctxlens_tui.feeds.timeline.compactions import InitialWindow
from tests.support.sessions import build_index, query_usage
from tests.support.traces import OVERHEAD, OVERHEAD_RANGE, RATES
from tests.support.transcripts import Transcript, build_tool_use_block


def load_test_history(home):
    return query_usage(home).load_history()


def add_compaction(transcript):
    transcript.add_turn(90_000)
    transcript.add_compaction(90_000, "manual")
    transcript.add_turn(25_000)


@pytest.mark.parametrize("new_count", [0, 1])
def test_compaction_copied_into_a_fork_counts_once(home, new_count):
    parent = Transcript(home)
    parent.add_turn(20_000)
    add_compaction(parent)
    fork = parent.create_fork("fork")
    fork.add_turn(26_000)
    for _ in range(new_count):
        add_compaction(fork)
    history = load_test_history(home)
    assert history.overhead_range.sample_count == 1 + new_count
    assert simulate_scenario(history, Scenario()).baseline.typical.compaction_count == 1 + new_count
    assert (history.session_count, history.request_count) == (2, 4 + 2 * new_count)


def test_compaction_that_begins_a_transcript_is_not_sampled(home):
    transcript = Transcript(home)
    transcript.add_compaction(90_000)
    transcript.add_turn(25_000)
    assert load_test_history(home).overhead_range.sample_count == 0


@pytest.mark.parametrize(
    ("summaries", "expected"),
    [
        # Hazen percentiles of these values and the five defaults: 2300, 2850, 3400, 4350 and 5300.
        ([1000], [1130, 3125, 5205]),
        ([1000, 9000], [1260, 3400, 8260]),
        ([6000, 7000, 8000, 9000, 10_000, None], [2575, 5650, 9500]),
    ],
)
def test_percentiles_interpolate_between_recorded_and_default_sizes(summaries, expected):
    overhead_range = estimate_overhead(CompactionSample(summary, None, None) for summary in summaries)
    assert [
        overhead_range.low.summary_tokens,
        overhead_range.typical.summary_tokens,
        overhead_range.high.summary_tokens,
    ] == expected


def test_next_compaction_and_clear_are_priced_over_cache_reads():
    overhead_range = OverheadRange(OVERHEAD, OVERHEAD, CompactionOverhead(5000, 2000, 20_000))
    costs = compute_restart_costs(125_000, InitialWindow(20_000, 15_000), RATES, "5m", overhead_range)
    # The summary request costs $0.025 + $0.02, or $0.50 + $0.02 uncached. A write costs $4.80/MTok over a read.
    typical = costs.typical
    assert (typical.cost, typical.before_break_cost, typical.cold_cost) == pytest.approx((0.093, 0.165, 0.64))
    assert typical.payback_requests == 5  # each request saves $0.02
    assert (costs.high.cost, costs.high.payback_requests) == (pytest.approx(0.269), 17)
    assert (costs.clear_cost, costs.cold_clear_cost) == pytest.approx((0.024, 0.096))


@pytest.mark.parametrize("window_tokens", [24_000, 25_000])
def test_compaction_that_frees_nothing_never_pays_back(window_tokens):
    costs = compute_restart_costs(window_tokens, InitialWindow(20_000, 15_000), RATES, "5m", OVERHEAD_RANGE)
    assert costs.typical.payback_requests is None


@pytest.mark.parametrize(
    ("request_count", "reread_index", "expected"), [(9, 1, None), (10, 1, 9000), (31, 29, 9000), (31, 30, 0)]
)
def test_rereads_are_measured_over_10_to_30_requests(home, request_count, reread_index, expected):
    transcript = Transcript(home)
    transcript.add_prompt()
    transcript.add_response(20_000, build_tool_use_block("first", "Read", file_path="/work/shop/a.py"))
    transcript.add_tool_result("first", 9000)
    transcript.add_response(29_050)
    transcript.add_compaction(29_100, "manual")
    used = 21_000
    for index in range(request_count):
        if index == reread_index:
            transcript.add_tool_result("second", 9000)
            used += 9050
        else:
            transcript.add_prompt()
            used += 90
        blocks = (
            [build_tool_use_block("second", "Read", file_path="/work/shop/a.py")] if index + 1 == reread_index else []
        )
        transcript.add_response(used, *blocks)
    (sample,) = build_index(home).list_indexed()[0].compaction_samples
    assert sample.reread_tokens == (None if expected is None else pytest.approx(expected, rel=0.02))


def test_sample_records_summary_retained_and_reread_tokens(shop):
    shop.add_turn(shop.build_read_call("a.py", 9000), shop.build_read_call("b.py", 30_000))
    shop.add_compaction()
    shop.add_turn(
        shop.build_read_call("a.py", 9000),
        shop.build_read_call("new.py", 5000),
        *[shop.build_read_call("a.py", 9000)] * 8,
    )
    (sample,) = build_index(shop.home).list_indexed()[0].compaction_samples
    assert astuple(sample) == pytest.approx((SUMMARY_TOKENS, SUMMARY_TOKENS, 9000), rel=0.05)


def test_few_samples_shift_the_default_overhead_and_many_replace_it():
    sample = CompactionSample(1000, 50_000, None)
    assert estimate_overhead([]) == DEFAULT_OVERHEAD
    assert DEFAULT_OVERHEAD.typical.retained_tokens < estimate_overhead([sample]).typical.retained_tokens < 20_000
    assert estimate_overhead([sample] * 99).low == CompactionOverhead(1000, 50_000, DEFAULT_OVERHEAD.low.reread_tokens)


@given(st.lists(st.builds(CompactionSample, *[st.none() | st.integers(0, 10**6)] * 3)))
def test_overhead_percentiles_are_ordered(samples):
    overhead_range = estimate_overhead(samples)
    overheads = (overhead_range.low, overhead_range.typical, overhead_range.high)
    for low, typical, high in zip(*map(astuple, overheads), strict=True):
        assert 0 <= low <= typical <= high
