"""Listings of skills, tools and instructions are split into one item for each skill or MCP server."""

import pytest

from ctxlens_tui.app.demo.session_builder import generate_filler
from ctxlens_tui.feeds.transcript.items import build_listing_items, parse_skill_entries
from tests.support.payloads import SESSION_ID
from tests.support.sessions import assert_token_totals, load_json_report, sum_tokens_by_label
from tests.support.transcripts import Transcript

LISTING = "- release: Ship it\n- step: one of its own\n- tools:lint: Check\n- bare"


def test_skill_listing_is_split_by_skill(home):
    transcript = Transcript(home)
    transcript.add_prompt()
    content = f"- release: {generate_filler(900)}\n- lint: {generate_filler(100)}"
    transcript.add_row(
        "attachment", attachment={"type": "skill_listing", "content": content}, rendered=[{"content": content}]
    )
    transcript.add_response(20_000)
    report = load_json_report(home, SESSION_ID)
    tokens = sum_tokens_by_label(report)
    assert tokens["release"] / tokens["lint"] == pytest.approx(9, rel=0.1)
    assert tokens["release"] + tokens["lint"] == pytest.approx(report["categories"]["skills"], abs=3)
    assert_token_totals(report)


def test_list_inside_description_is_not_parsed_as_skill():
    entries = parse_skill_entries({"content": LISTING, "names": ["release", "tools:lint", "bare"]})
    assert (list(entries), "step" in entries["release"]) == (["release", "tools:lint", "bare"], True)
    assert parse_skill_entries({"content": LISTING, "skillCount": 3}) == {}


def test_deferred_tool_counts_only_its_name():
    names = ["WebFetch", "mcp__tracker__search", "mcp__tracker__comment"]
    (item,) = build_listing_items("deferred_tools_delta", {"addedNames": names, "addedLines": names}, "")
    assert (item.server, item.estimate < 30) == ("tracker", True)


def test_server_instructions_use_server_name_from_tool_names():
    (item,) = build_listing_items(
        "mcp_instructions_delta", {"addedNames": ["acme.io Mail"], "addedBlocks": ["Use it"]}, ""
    )
    assert item.server == "acme_io_Mail"


def test_body_of_user_invoked_skill_is_attributed_to_skill(home):
    transcript = Transcript(home)
    transcript.add_prompt("<command-message>release</command-message>\n<command-name>/release</command-name>")
    transcript.add_prompt(3000, isMeta=True)
    transcript.add_response(20_000)
    assert sum_tokens_by_label(load_json_report(home, SESSION_ID))["Skill release"] > 2000


def test_skill_with_display_name_has_own_entry():
    listing = {"content": "- audit: Check totals\n- slides (decks): Make slides", "names": ["audit", "slides"]}
    assert parse_skill_entries(listing) == {
        "audit": "- audit: Check totals\n",
        "slides": "- slides (decks): Make slides",
    }
