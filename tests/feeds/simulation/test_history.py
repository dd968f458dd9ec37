"""Compares a simulated session with the same synthetic workload recorded under the simulated settings."""

import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxlens_tui.app.demo.scenarios import create_temporary_paths
from ctxlens_tui.app.demo.session_builder import SUMMARY_TOKENS
from ctxlens_tui.feeds.cost.period import ALL_TIME, Period
from ctxlens_tui.feeds.simulation.history import Scenario
from ctxlens_tui.feeds.simulation.overhead import CompactionOverhead, OverheadRange
from ctxlens_tui.feeds.simulation.simulator import SimulationConfig
from ctxlens_tui.feeds.simulation.traces import RestartReason
from tests.support.random_sessions import SEEDS, create_random_session
from tests.support.sessions import ResumableSessionBuilder, load_usage_report, query_usage
from tests.support.traces import OUTPUT, READ, UNCACHED
from tests.support.transcripts import Transcript

BUILDER_OVERHEAD = CompactionOverhead(SUMMARY_TOKENS, 0, 0)
PROMPT_TOKENS = 10_000


def write_workload(home, *, ttl="5m", limit=10**6, has_server=True, pause_seconds=400, idle_compaction=False):
    """Write a session of 24 turns that pauses before every eighth, and compacts at `limit`."""
    session = ResumableSessionBuilder(home, time.time() - 10**6, feed=False)
    session.ttl = ttl
    if has_server:
        session.tools |= {"mcp__tracker__search": 5000}
    for turn_index in range(24):
        if turn_index % 8 == 7:
            if idle_compaction and session.used > 200_000:
                session.at += 54 * 60
                session.add_compaction()
                session.add_row("system", tag="compacted_while_away")
            session.at += pause_seconds
        if session.used + session._pending + PROMPT_TOKENS >= limit:
            session.add_compaction()
        session.add_prompt(PROMPT_TOKENS)
        session.add_response()
        session.add_response()


def load_test_history(home, period=ALL_TIME):
    """Return the history of `home`, with the exact overhead of the session builder's compactions."""
    history = query_usage(home, period).load_history()
    history.overhead_range = OverheadRange(BUILDER_OVERHEAD, BUILDER_OVERHEAD, BUILDER_OVERHEAD)
    return history


def simulate_sessions(home, period=ALL_TIME, **scenario_fields):
    return load_test_history(home, period).estimate_cost(Scenario(**scenario_fields).resolve_config).typical


def measure_workload_cost(**options):
    """Return the cost of a workload written with `options`, including the summary requests, which have no row."""
    with create_temporary_paths() as home:
        write_workload(home, **options)
        summary_microdollars = 0
        for request in load_test_history(home).conversations[0].trace.requests:
            if restart := request.restart:
                summary_microdollars += restart.window_tokens * READ + SUMMARY_TOKENS * OUTPUT
                if restart.reason is RestartReason.AUTO:  # the pending prompt is not cached
                    summary_microdollars += PROMPT_TOKENS * (UNCACHED - READ)
        return load_usage_report(home).usd + summary_microdollars / 1e6


@pytest.mark.parametrize(("recorded_ttl", "simulated_ttl", "expiry_count"), [("5m", "1h", 0), ("1h", "5m", 3)])
def test_simulated_ttl_matches_the_recorded_cost(home, recorded_ttl, simulated_ttl, expiry_count):
    write_workload(home, ttl=recorded_ttl)
    result = simulate_sessions(home, ttl=simulated_ttl)
    assert result.usd == pytest.approx(measure_workload_cost(ttl=simulated_ttl))
    assert result.expiry_count == expiry_count


def test_1h_ttl_expires_during_a_longer_break(home):
    write_workload(home, pause_seconds=4000)
    assert simulate_sessions(home, ttl="1h").usd == pytest.approx(measure_workload_cost(ttl="1h", pause_seconds=4000))


def test_longer_ttl_does_not_prevent_a_miss_with_another_cause(home):
    transcript = Transcript(home)
    transcript.add_turn(50_000)
    transcript.at += 400
    transcript.model = "claude-sonnet-5-6"
    transcript.add_turn(50_100, read=0)
    assert simulate_sessions(home, ttl="1h").usd > 1.5 * load_usage_report(home).usd


def test_removed_server_matches_the_recorded_saving(home):
    write_workload(home)
    actual_usd = load_usage_report(home).usd
    saving = actual_usd - simulate_sessions(home, without_servers=("tracker",)).usd
    assert saving == pytest.approx(actual_usd - measure_workload_cost(has_server=False), rel=0.05)


def test_smaller_window_compacts_33k_below_its_size(home):
    write_workload(home, pause_seconds=0)
    result = simulate_sessions(home, window=150_000)
    assert result.usd == pytest.approx(measure_workload_cost(limit=117_000, pause_seconds=0), rel=0.01)
    assert result.compaction_count == 2
    assert [simulate_sessions(home, window=window).compaction_count for window in (290_000, 315_000)] == [1, 0]


def test_larger_window_removes_recorded_compactions(home):
    write_workload(home, limit=117_000, pause_seconds=0)
    result = simulate_sessions(home, window=1_000_000)
    unrecorded_usd = measure_workload_cost(limit=117_000, pause_seconds=0) - load_usage_report(home).usd
    assert result.usd + unrecorded_usd == pytest.approx(measure_workload_cost(pause_seconds=0), rel=0.01)
    assert result.compaction_count == 0


def test_larger_window_preserves_a_manual_compaction(shop):
    shop.add_turn(shop.build_read_call("a.py", 50_000))
    shop.add_compaction("manual")
    shop.add_turn()
    assert simulate_sessions(shop.home, window=1_000_000).compaction_count == 1


def test_window_is_capped_at_the_model_window(home):
    transcript = Transcript(home, "claude-opus-4-6")
    for used in (20_000, 160_000):
        transcript.add_turn(used)
    transcript.add_compaction(168_000)
    transcript.add_turn(30_000)
    assert simulate_sessions(home, window=400_000).usd == pytest.approx(load_usage_report(home).usd)


def test_idle_compaction_of_a_large_1h_cache_matches_the_recorded_cost(home):
    write_workload(home, ttl="1h", pause_seconds=8000)
    history = load_test_history(home)
    history.conversations[0].trace.supports_idle_compaction = False  # as if an older client had run it
    result = history.estimate_cost(lambda *_: SimulationConfig(idle_compaction=True)).typical
    expected_usd = measure_workload_cost(ttl="1h", pause_seconds=8000, idle_compaction=True)
    assert (result.usd, result.compaction_count) == (pytest.approx(expected_usd, rel=0.02), 1)
    result_with_5m = history.estimate_cost(lambda *_: SimulationConfig(idle_compaction=True, ttl="5m")).typical
    assert result_with_5m.compaction_count == 0


def test_compaction_before_breaks_starts_at_100k(home):
    write_workload(home, has_server=False)
    result = simulate_sessions(home, compacts_before_breaks=True)
    assert result.compaction_count == 2
    assert result.usd < load_usage_report(home).usd


def test_subagent_ttl_is_independent_of_the_main_ttl(shop):
    shop.add_turn()
    shop.add_subagent("Explore", "Look", [100_003])
    actual_usd = load_usage_report(shop.home).usd
    assert simulate_sessions(shop.home, agent_ttl="1h").usd - actual_usd == pytest.approx(0.3, rel=0.01)
    assert simulate_sessions(shop.home, ttl="1h").usd - actual_usd < 0.1


@settings(max_examples=40)
@given(SEEDS, st.sampled_from(["", "5m", "1h"]), st.sampled_from([None, 100_000]), st.booleans())
def test_empty_scenario_gives_the_actual_cost_and_periods_are_additive(seed, ttl, window, compacts_before_breaks):
    with create_random_session(seed) as session:
        session.add_turn(session.build_read_call("large.py", 90_000))
        session.at += 400
        session.add_turn()
        assert simulate_sessions(session.home).usd == pytest.approx(load_usage_report(session.home).usd)
        scenario_fields = {"ttl": ttl, "window": window, "compacts_before_breaks": compacts_before_breaks}
        split_at = session.at - 600
        periods = (Period(until=split_at), Period(split_at))
        total_usd = sum(simulate_sessions(session.home, period, **scenario_fields).usd for period in periods)
        assert 0 < total_usd == pytest.approx(simulate_sessions(session.home, **scenario_fields).usd)
