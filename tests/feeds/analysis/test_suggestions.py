"""The costs of continuing, compacting and clearing, and the suggestions based on them."""

import time
from math import ceil

import pytest
from msgspec.structs import replace

from ctxlens_tui.feeds.messages import phrases
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from tests.support.commands import run_report, run_shim, write_file
from tests.support.pane import capture_screen
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload
from tests.support.sessions import ResumableSessionBuilder, load_session, record_payloads
from tests.support.transcripts import Transcript

# Dollars per token.
READ_PRICE = 0.2e-6
REWRITE_PRICE = 4.8e-6
OUTPUT_PRICE = 20e-6


def build_session(home, tokens, ttl="5m"):
    builder = ResumableSessionBuilder(home, time.time() - 40)
    builder.ttl = ttl
    builder.add_turn(builder.build_read_call("big.py", tokens))
    return builder


def get_suggestion(builder, delay_seconds=0):
    return phrases.format_suggestion(
        build_snapshot(load_session(builder.home, builder.id), builder.at), builder.at + delay_seconds
    )


def test_costs_assume_warm_cache_in_ended_session(home):
    transcript = Transcript(home)
    transcript.add_prompt(10)
    transcript.add_response(20_013)
    transcript.add_turn(238_000)
    compacted_tokens = 20_000 + 11_000 + 7000
    compact_usd = 238_000 * READ_PRICE + 3400 * OUTPUT_PRICE + 18_000 * REWRITE_PRICE
    costs = run_report(SESSION_ID)["next"]
    assert (costs["request_usd"], costs["compact_usd"]) == pytest.approx((238_000 * READ_PRICE, compact_usd), rel=0.002)
    expected_requests = ceil(compact_usd / ((238_000 - compacted_tokens) * READ_PRICE))
    assert costs["pays_back_requests"] == expected_requests < costs["pays_back_requests_high"]


def test_small_window_has_no_payback_or_suggestion(home):
    builder = build_session(home, 900)
    costs = run_report()["next"]
    assert (costs["pays_back_requests"], get_suggestion(builder), get_suggestion(builder, 400)) == (None, "", "")
    assert costs["clear_usd"] == pytest.approx(4750 * REWRITE_PRICE, rel=0.05)  # the memory file and the skills


def test_compaction_is_suggested_only_if_high_estimate_pays_back(home):
    builder = build_session(home, 85_000)
    costs = run_report()["next"]
    assert costs["pays_back_requests"] <= 30 < costs["pays_back_requests_high"]
    assert not get_suggestion(builder).startswith("/compact")
    builder.add_turn(builder.build_read_call("more.py", 130_000))
    assert get_suggestion(builder).startswith("/compact costs ≈$0.22, and saves after about 6 requests")


def test_suggestions_before_and_after_cache_expiry(home):
    builder = build_session(home, 200_000)
    assert get_suggestion(builder, 280) == "A break of over 5 minutes would cost $1.07, or ≈$0.31 if you compact first."
    assert get_suggestion(builder, 301) == (
        "The cache is cold: continuing costs $1.07, "
        "/compact ≈$1.16 (loses detail), /clear ≈$0.11 (loses the conversation)."
    )


def test_idle_compaction_is_predicted_for_large_1h_cache_unless_disabled(home):
    builder = build_session(home, 200_000, "1h")
    assert "Claude Code is likely to compact first" in get_suggestion(builder, 3000)
    write_file(f"{home.claude_directory}/settings.json", {"idleCompaction": False})
    assert "if you compact first" in get_suggestion(builder, 3000)


def test_restart_costs_are_unknown_without_session_start(home):
    record_payloads(home, build_payload(250_000, read=249_000, prompt_cache=build_cache_counters(40)))
    costs = run_report()["next"]
    assert (costs["request_usd"], costs["compact_usd"], costs["clear_usd"]) == (pytest.approx(0.05), None, None)


def test_zero_clear_cost_is_an_upper_bound_in_percent(home):
    costs = build_snapshot(load_session(home, build_session(home, 200_000).id), time.time()).action_costs
    costs = replace(costs, restarts=replace(costs.restarts, clear_cost=0))
    assert "/clear <0.1%" in phrases.format_choice_costs(costs, Unit.FIVE_HOURS)[0]
    assert "/clear ≈$0.00" in phrases.format_choice_costs(costs, Unit.USD)[0]


def test_pane_and_status_line_show_same_costs(home):
    builder = build_session(home, 200_000)
    lens = capture_screen(home, builder.id)
    assert "4¢ per request to re-read the context" in lens and "/compact costs" in lens
    assert lens.count("/compact") == 1
    assert "/clear ≈" in capture_screen(home, builder.id, "5", size=(160, 45))
    assert [run_shim(builder.build_payload(), "--segments", "next") for _ in range(2)] == ["4¢ per request"] * 2
    cold_payload = builder.build_payload() | {"prompt_cache": builder.build_payload()["prompt_cache"] | {"warm": False}}
    assert run_shim(cold_payload, "--segments", "next") == "$1.07 next request"
    assert "per request" not in run_shim(
        build_payload(9000, model="mystery", prompt_cache=build_cache_counters(1)), "--segments", "next"
    )
