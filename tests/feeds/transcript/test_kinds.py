"""Token totals by kind, in the current window and over time, and the outline of the window."""

import pytest

from ctxlens_tui.app.demo.session_builder import ToolCall
from ctxlens_tui.feeds.analysis.outline import OutlineQuery
from ctxlens_tui.feeds.analysis.snapshot import SnapshotOptions
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.transcript.labels import KINDS
from tests.support.sessions import build_bash_call, generate_varied_turns, load_json_report, load_session


def test_messages_are_classified_by_kind(shop):
    shop.add_turn()
    shop.add_compaction()
    other_calls = ToolCall("Grep", {}, 3000), ToolCall("Agent", {}, 4000), ToolCall("Edit", {"file_path": "a"}, 500)
    shop.add_turn(
        shop.build_read_call("a.py", 1000), build_bash_call("cat b.py", 2000), *other_calls, thinking_tokens=100
    )
    kinds = load_json_report(shop.home, shop.id)["kinds"]
    expected = {"files read": 1000, "command output": 2000, "other tool results": 3000, "agent results": 4000}
    assert kinds.items() >= expected.items()
    assert [kinds[name] for name in ("edits", "thinking", "summary")] == pytest.approx([550, 570, 4200], rel=0.15)
    assert {"prompts", "replies", "reminders", "other tool calls", "system tools"} < kinds.keys()


def test_chart_has_kind_totals_for_every_request(shop):
    session = load_session(shop.home, shop.id)
    for _ in generate_varied_turns(shop):
        session.read_updates()
        history = build_snapshot(session, shop.at, None, SnapshotOptions(with_history=True)).history
    assert len(history.requests) == len(session.timeline.requests) - 3  # one turn was rewound
    for request, kind_totals in zip(history.requests, history.tokens_by_kind, strict=True):
        kinds = build_snapshot(session, shop.at, request.index, SnapshotOptions(with_history=True)).kinds
        charted = {kind: tokens for kind, tokens in zip(KINDS, kind_totals, strict=True) if tokens}
        assert charted == {row.kind: row.tokens for row in kinds}


def build_outline(shop, **query):
    outline = build_snapshot(
        load_session(shop.home, shop.id), shop.at, None, SnapshotOptions(outline_query=OutlineQuery(**query))
    ).outline
    assert sum(row.tokens for row in outline.rows if row.level == "group") == outline.tokens
    return outline


def list_group_rows(outline, group):
    return [row.label or row.count for row in outline.rows if row.group == group and row.level != "group"]


def test_outline_groups_show_largest_items_by_default(shop):
    shop.add_turn(
        *(build_bash_call(f"cd '/work/my shop' && make {n}", 1000 * n) for n in range(1, 9)), thinking_tokens=2000
    )
    outline = build_outline(shop)
    assert (outline.tokens, list_group_rows(outline, "thinking")) == (shop.used, [])
    assert list_group_rows(outline, "Bash") == ["Bash make 8", "Bash make 7", "Bash make 6", 5]
    assert (
        8000 < next(row.tokens for row in outline.rows if row.label == "Bash make 8") < 8100
    )  # includes the tool call
    assert len(list_group_rows(build_outline(shop, expanded_groups=frozenset(["Bash"])), "Bash")) == 8
    assert list_group_rows(build_outline(shop, toggled_groups=frozenset(["Bash"])), "Bash") == []
    assert list_group_rows(build_outline(shop, filter_text="MAKE 2"), "Bash") == ["Bash make 2"]


def test_turn_cost_includes_subagents(shop):
    shop.add_turn()
    shop.add_prompt()
    shop.add_response(ToolCall("Agent", {}, 300))
    shop.add_subagent("Explore", "Look", [9000, 12_000])
    shop.add_response()
    shop.has_feed = False
    shop.add_turn()
    report = load_json_report(shop.home, shop.id)
    first_usd, second_usd, third_usd = (turn["usd"] for turn in report["turns"])
    assert first_usd == pytest.approx(((report["turns"][0]["used"] - 3) * 5 + 12 + 120 * 20) / 1e6)
    assert second_usd - report["subagents"][0]["usd"] == pytest.approx(2 * third_usd, rel=0.5)
