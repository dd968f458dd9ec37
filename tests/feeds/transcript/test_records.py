"""Every token in the window belongs to an item."""

import base64
import struct

import pytest

from ctxlens_tui.app.demo.session_builder import ToolCall, generate_filler
from ctxlens_tui.feeds.transcript.estimation import estimate_image_tokens
from tests.support.payloads import SESSION_ID, build_payload, build_turn_payloads
from tests.support.sessions import (
    assert_token_totals,
    build_bash_call,
    load_json_report,
    record_payloads,
    sum_tokens_by_label,
)
from tests.support.transcripts import Transcript, build_tool_use_block, format_context_table


@pytest.fixture
def transcript(home):
    """A transcript with a 2k system prompt, 8k of tools and one turn."""
    transcript = Transcript(home)
    transcript.add_request_shape(
        {"Bash": 5000, "Read": 3000, "mcp__tracker__search": 900}, deferred=["mcp__tracker__search"]
    )
    transcript.add_turn(10_040)
    return transcript


def get_verified_report(transcript):
    report = load_json_report(transcript.home, transcript.id)
    assert_token_totals(report)
    return report


def make_approx(expected, tolerance=0.05):
    return pytest.approx(expected, rel=tolerance)


def test_first_request_is_split_among_fixed_categories(shop):
    shop.tools["mcp__tracker__search"] = 1500
    shop.add_turn()
    expected = {"system prompt": 2300, "system tools": 16_700, "mcp tools": 1500, "memory files": 2400, "skills": 2300}
    report = get_verified_report(shop)
    assert {name: report["categories"][name] for name in expected} == make_approx(expected, 0.1)
    assert ("mcp__tracker__search", "tracker") in [(item["label"], item["group"]) for item in report["items"]]


def test_single_result_gets_exact_measured_growth(shop):
    (call_id,) = shop.add_turn(shop.build_read_call("src/cart.py", 6400))
    (item,) = (item for item in get_verified_report(shop)["items"] if item.get("tool_use_id") == call_id)
    assert (item["label"], item["tokens"], item["turn"]) == ("Read src/cart.py", 6400, 1)


def test_parallel_results_on_side_branches_are_attributed(transcript):
    transcript.add_prompt()
    first = transcript.add_response(
        10_130, build_tool_use_block("a", "Read", file_path="/work/shop/a.py"), message={"id": "m"}, output=120
    )
    second = transcript.add_response(
        10_130, build_tool_use_block("b", "Bash", command="cd x && pytest -q"), message={"id": "m"}, output=120
    )
    transcript.add_tool_result("a", 3000, parentUuid=first["uuid"])
    transcript.add_tool_result("b", 9000, parentUuid=second["uuid"])
    transcript.add_response(22_250)
    tokens = sum_tokens_by_label(get_verified_report(transcript))
    assert (tokens["Read a.py"], tokens["Bash cd x && pytest -q"]) == make_approx((3000, 9000), 0.01)


def test_deferred_tool_has_no_tokens_until_loaded(transcript):
    assert "mcp tools" not in get_verified_report(transcript)["categories"]
    transcript.add_prompt()
    transcript.add_response(10_130, build_tool_use_block("a", "ToolSearch", query="tracker"))
    transcript.add_tool_result("a", [{"type": "tool_reference", "tool_name": "mcp__tracker__search"}])
    transcript.add_response(11_100)
    assert get_verified_report(transcript)["categories"]["mcp tools"] == make_approx(900)


def test_changed_tool_list_replaces_tool_items(transcript):
    transcript.add_request_shape({"Bash": 5000, "Write": 1000})
    transcript.add_turn(8130, read=0)
    tokens = sum_tokens_by_label(get_verified_report(transcript))
    assert ("Read" in tokens, tokens["Bash"], tokens["Write"]) == (False, make_approx(5000), make_approx(1000))


@pytest.mark.parametrize(("used", "thinking_tokens"), [(12_230, 2000), (10_230, 0)], ids=["kept", "dropped"])
def test_thinking_counts_only_if_retained(transcript, used, thinking_tokens):
    transcript.add_prompt()
    blocks = (
        {"type": "thinking", "thinking": "", "signature": "c2ln" * 2000},
        {"type": "text", "text": generate_filler(60)},
    )
    transcript.add_response(10_130, *blocks, output=2060)
    transcript.add_turn(used)
    assert sum_tokens_by_label(get_verified_report(transcript)).get("thinking", 0) == make_approx(thinking_tokens)


def test_cleared_result_is_removed_from_window(transcript):
    transcript.add_prompt()
    transcript.add_response(10_130, build_tool_use_block("a", "Read", file_path="/work/shop/a.py"))
    transcript.add_tool_result("a", 9000)
    transcript.add_response(19_180)
    transcript.add_row("system", subtype="microcompact_boundary", microcompactMetadata={"compactedToolIds": ["a"]})
    transcript.add_turn(10_290, read=10_000)
    report = get_verified_report(transcript)
    assert (sum_tokens_by_label(report)["Read a.py"], report["cache"]["misses"]) == (20, [])


def test_tokenizer_change_rescales_all_items(transcript):
    transcript.model = "claude-sonnet-4-5"
    transcript.add_turn(7600, read=0)
    report = get_verified_report(transcript)
    assert (report["categories"]["system tools"], "unattributed" in report["categories"]) == (make_approx(6000), False)


def test_compaction_keeps_fixed_part_and_preserved_messages(transcript):
    preserved_rows = []
    for name, used in (("old", 10_130), ("new", 19_270)):
        transcript.add_prompt()
        preserved_rows = [
            transcript.add_response(used, build_tool_use_block(name, "Read", file_path=f"/work/shop/{name}.py")),
            transcript.add_tool_result(name, 9000),
        ]
        transcript.add_response(used + 9050)
    metadata = {
        "trigger": "auto",
        "preTokens": 28_400,
        "preservedMessages": {"uuids": [row["uuid"] for row in preserved_rows]},
    }
    transcript.add_row("system", subtype="compact_boundary", parentUuid=None, compactMetadata=metadata)
    transcript.add_prompt(1000, isCompactSummary=True)
    transcript.add_response(20_050, read=10_000)
    report = get_verified_report(transcript)
    tokens = sum_tokens_by_label(report)
    assert ("Read old.py" in tokens, tokens["Read new.py"], tokens["compaction summary"]) == (
        False,
        9000,
        make_approx(1000),
    )
    (compaction,) = report["compactions"]
    assert (compaction["trigger"], compaction["before"], compaction["after"]) == ("auto", 28_400, 20_050)
    assert report["cache"]["misses"] == []


def test_unexplained_growth_is_unattributed(transcript):
    transcript.add_turn(40_000)
    assert get_verified_report(transcript)["categories"]["unattributed"] == make_approx(29_870, 0.01)


def test_old_transcript_has_one_fixed_category(home):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    assert get_verified_report(transcript)["categories"] == {
        "system and tools": make_approx(19_960, 0.001),
        "messages": make_approx(40, 0.2),
    }


def test_context_table_corrects_fixed_categories_until_they_change(transcript):
    transcript.add_prompt(format_context_table({"System prompt": "2.5k", "System tools": "7.5k"}), isMeta=True)
    transcript.add_turn(10_200)
    report = get_verified_report(transcript)
    assert report["counted"] == "context"
    assert (report["categories"]["system prompt"], report["categories"]["system tools"]) == (2500, 7500)
    transcript.add_request_shape({"Bash": 5000})
    transcript.add_turn(7400, read=0)
    assert get_verified_report(transcript)["counted"] == "estimate"


def test_pasted_context_table_is_ignored(transcript):
    transcript.add_prompt(format_context_table({"System prompt": "5k"}))
    assert get_verified_report(transcript)["counted"] == "estimate"


def test_image_tokens_are_computed_from_header(transcript):
    png = base64.b64encode(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", 1120, 560) + b"\x08\x02" + b"\0" * 40)
    assert (estimate_image_tokens(png.decode()), estimate_image_tokens("not an image")) == (800, 1500)
    transcript.add_prompt([{"type": "image", "source": {"data": png.decode()}}])
    transcript.add_response(10_890)
    assert sum_tokens_by_label(get_verified_report(transcript))["pasted image"] == 800


def test_findings_report_large_duplicate_and_unused_items(shop):
    shop.tools |= {"mcp__browser__open": 3000, "mcp__tracker__search": 1000}
    shop.add_turn(
        shop.build_read_call("src/cart.py", 4000),
        build_bash_call("cat src/cart.py", 3900),
        shop.build_read_call("lock.json", 30_000),
    )
    shop.add_turn(ToolCall("mcp__tracker__search", {}, 300), shop.build_read_call("src/tax.py", 4000))
    findings = get_verified_report(shop)["findings"]
    assert [(finding["detail"].partition(":")[0], finding["tokens"]) for finding in findings] == [
        ("Read lock.json is one large result", 30_000),
        ("src/cart.py is in the context 2 times, although it did not change", 3900),
        ("MCP server browser was never called", make_approx(3000)),
    ]


def test_item_costs_one_cache_read_per_later_request(shop):
    shop.add_turn(shop.build_read_call("a.py", 100_000))
    for _ in range(3):
        shop.add_turn()
    assert get_verified_report(shop)["items"][0]["carried_usd"] == pytest.approx(3 * 100_000 * 0.2e-6)


def test_categories_come_from_feed_without_transcript(home):
    record_payloads(home, build_payload(), *build_turn_payloads(20_000, 26_000))
    report = load_json_report(home, SESSION_ID)
    assert report["categories"] == {"system and tools": 20_000, "messages": 6000}
    assert report["notes"] == ["no transcript: categories are missing"]
