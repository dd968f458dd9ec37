"""A request's list price depends on its date, speed, region and web searches."""

from datetime import UTC, datetime

import pytest

from ctxlens_tui.feeds.pricing import PriceList
from tests.support.commands import get_usd_by_name, run_spend
from tests.support.sessions import assert_dimension_totals, load_json_report, load_usage_report, load_usage_rows
from tests.support.transcripts import Transcript, build_tool_use_block, build_usage, compute_list_price

PRICE_CHANGE_AT = datetime(2026, 3, 13, tzinfo=UTC).timestamp()  # Opus 4.6 lost its long-context tier


def write_request(home, model, used=100_003, at=None, **usage_fields):
    """Write one request that by default has 100,000 tokens of 5m cache writes, 3 input tokens and no output."""
    transcript = Transcript(home, model)
    transcript.at = at or transcript.at
    transcript.add_turn(used, message={"usage": build_usage(used, output=0) | usage_fields})
    return transcript


@pytest.mark.parametrize(
    ("at", "used", "expected"),
    [
        (PRICE_CHANGE_AT - 1, 200_000, 5e-6),
        (PRICE_CHANGE_AT - 1, 200_001, 10e-6),
        (PRICE_CHANGE_AT, 200_001, 5e-6),
        (None, 200_001, 5e-6),
    ],
)
def test_prices_depend_on_date_and_long_context_tier(home, at, used, expected):
    for prices in (PriceList(home), PriceList(home)):  # the second reads the cache
        assert prices.get_prices("claude-opus-4-6", used, at=at).uncached == pytest.approx(expected)


def test_requests_across_price_change_use_price_of_their_date(home):
    transcript = write_request(home, "claude-opus-4-6", 300_003, PRICE_CHANGE_AT - 100)
    transcript.at = PRICE_CHANGE_AT + 100
    transcript.add_turn(300_103, read=0, output=0)
    by_day = {day: row.usd for day, row in load_usage_rows(home, "day").items()}
    assert by_day == pytest.approx({"2026-03-12": 0.3 * 12.5, "2026-03-13": 0.3001 * 6.25}, abs=1e-4)


@pytest.mark.parametrize(
    ("model", "usage_fields", "usd_per_mtok"),
    [
        ("claude-opus-4-6", {"speed": "fast"}, 37.5),
        ("claude-opus-5-6", {"speed": "fast"}, 10),
        ("claude-opus-5-6", {"speed": "fast", "inference_geo": "us"}, 11),
        ("claude-opus-5-6", {"speed": "standard", "inference_geo": "not_available", "service_tier": "standard"}, 5),
        ("eu.anthropic.claude-sonnet-4-6", {}, 4.125),
        ("anthropic.claude-sonnet-4-6-v1:0", {}, 4.125),
        ("arn:aws:bedrock:eu-west-1:1:inference-profile/apac.anthropic.claude-sonnet-4-6-v1:0", {}, 4.125),
        ("global.anthropic.claude-sonnet-4-6", {}, 3.75),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", {}, 3.75),
        ("anthropic/claude-sonnet-4.6", {}, 3.75),
    ],
)
def test_variant_has_its_own_price(home, model, usage_fields, usd_per_mtok):
    write_request(home, model, **usage_fields)
    assert load_usage_report(home).usd == pytest.approx(usd_per_mtok / 10, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "usage_fields", "expected_name"),
    [
        ("claude-sonnet-4-6", {"speed": "fast"}, "claude-sonnet-4-6 (fast)"),
        ("claude-opus-5-6", {"speed": "turbo"}, "claude-opus-5-6 (turbo speed)"),
        ("claude-opus-5-6", {"service_tier": "priority"}, "claude-opus-5-6 (priority tier)"),
        ("claude-opus-5-6", {"inference_geo": "eu"}, "claude-opus-5-6 (eu region)"),
        ("us-gov.anthropic.claude-sonnet-4-6", {}, "us-gov.anthropic.claude-sonnet-4-6"),
        ("claude-opus-9", {"speed": "fast"}, "claude-opus-9"),
    ],
)
def test_unknown_variant_is_reported_as_unpriced(home, model, usage_fields, expected_name):
    transcript = write_request(home, model, **usage_fields)
    report = load_usage_report(home)
    assert (report.usd, list(report.unpriced)) == (0, [expected_name])
    transcript.add_cost_state(1)
    assert f"no list price for {expected_name}" in load_json_report(home, transcript.id)["notes"]


@pytest.mark.parametrize(
    ("result", "search_count"),
    [
        ({"searchCount": 3, "results": []}, 3),
        ({"results": [{"tool_use_id": "srvtoolu_1", "content": []}, "Some text.", {"tool_use_id": "srvtoolu_2"}]}, 2),
        ("Error: the search failed", 0),
    ],
)
def test_web_searches_are_charged_to_their_tool(home, result, search_count):
    transcript = Transcript(home)
    transcript.add_prompt()
    transcript.add_response(
        20_000,
        build_tool_use_block("s", "WebSearch", query="tax"),
        build_tool_use_block("r", "Read", file_path="/work/shop/a.py"),
    )
    rows_before = load_usage_rows(home, "tool")
    transcript.add_tool_result("s", 100, toolUseResult=result)
    rows_after, fee_usd = load_usage_rows(home, "tool"), search_count * 0.01
    increases = [rows_after[tool].usd - rows_before[tool].usd for tool in ("WebSearch", "Read")]
    assert increases == pytest.approx([fee_usd, 0])
    assert get_usd_by_name(run_spend("--by", "price")).get("web searches", 0) == pytest.approx(fee_usd)
    assert_dimension_totals(load_usage_report(home), compute_list_price(20_000) + fee_usd)


def test_web_searches_in_usage_are_charged(home):
    write_request(home, "claude-opus-5-6", server_tool_use={"web_search_requests": 2})
    assert load_usage_report(home).usd == pytest.approx(0.5 + 0.02, rel=1e-4)
