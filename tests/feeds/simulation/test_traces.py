"""Tests what a trace records from a transcript: price tiers, cache expiries and recorded compactions."""

from datetime import UTC, datetime

import pytest

from ctxlens_tui.feeds.simulation.history import Scenario, simulate_scenario
from tests.support.sessions import query_usage
from tests.support.traces import OUTPUT, READ, UNCACHED, WRITE, WRITE_1H, approx_microdollars
from tests.support.transcripts import Transcript


def compute_result(home, **scenario_fields):
    return simulate_scenario(query_usage(home).load_history(), Scenario(**scenario_fields)).changed.typical


def test_long_context_tier_follows_each_requests_size_and_date(home):
    """Until 13 March 2026, Opus 4.6 cost $10/$37.50 per MTok above 200,000 tokens, in place of $5/$25."""
    transcript = Transcript(home, "claude-opus-4-6")
    for day, used in ((11, 200_000), (12, 300_000), (13, 400_000)):
        transcript.at = datetime(2026, 3, day, tzinfo=UTC).timestamp()
        transcript.add_turn(used, read=0, output=1000)
    standard = 6 * 5 + (600_000 - 6) * 10 + 2000 * 25  # a 1h write costs twice the input price
    long_context = 3 * 10 + (300_000 - 3) * 20 + 1000 * 37.5
    assert compute_result(home, ttl="1h").usd == approx_microdollars(standard + long_context)


@pytest.mark.parametrize(("pause_seconds", "read"), [(3500, 49_997), (3700, 10_000)])
def test_expiry_keeps_the_prefix_that_the_transcript_shows(home, pause_seconds, read):
    transcript = Transcript(home)
    transcript.add_turn(50_000)
    transcript.at += pause_seconds
    transcript.add_turn(50_100, read=10_000)
    expected = 6 * UNCACHED + 100 * OUTPUT + read * READ + (49_997 + 50_097 - read) * WRITE_1H
    assert compute_result(home, ttl="1h").usd == approx_microdollars(expected)


@pytest.mark.parametrize(("pause_seconds", "expected_saving"), [(200, 0), (400, 90_000 * (UNCACHED - READ))])
def test_1h_ttl_keeps_the_cache_for_a_recorded_summary_request(home, pause_seconds, expected_saving):
    transcript = Transcript(home)
    transcript.add_turn(90_003)
    transcript.at += pause_seconds
    transcript.add_compaction(90_003, "manual")
    transcript.add_turn(25_003)
    extra_usd = compute_result(home, ttl="1h").usd - compute_result(home).usd
    assert extra_usd == approx_microdollars(115_000 * (WRITE_1H - WRITE) - expected_saving)
