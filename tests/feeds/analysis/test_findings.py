"""Findings about repeated file reads and unused MCP servers."""

import pytest

from ctxlens_tui.app.demo.session_builder import ToolCall
from tests.support.sessions import build_bash_call, load_json_report
from tests.support.transcripts import Transcript, build_tool_use_block


def list_findings(builder):
    return [
        (finding["detail"], finding["tokens"]) for finding in load_json_report(builder.home, builder.id)["findings"]
    ]


@pytest.mark.parametrize("path", ["src/cart.py", "src/C#/x.cs"])
def test_repeated_read_of_unchanged_file_is_reported(shop, path):
    shop.add_turn(*[shop.build_read_call(path, 4000)] * 3)
    assert list_findings(shop) == [(f"{path} is in the context 3 times, although it did not change", 8000)]


@pytest.mark.parametrize("changed_by", ["Edit", "Write", "user", "command"])
def test_repeated_read_of_changed_file_is_not_reported(shop, changed_by):
    shop.add_turn(shop.build_read_call("a.py", 4000))
    if changed_by == "user":
        attachment = {"type": "edited_text_file", "filename": "/work/shop/a.py"}
        shop.add_row("attachment", attachment=attachment, rendered=[{"content": "one line"}])
    elif changed_by == "command":
        shop.add_turn(build_bash_call("sed -i 1d a.py", 30))
    else:
        shop.add_turn(ToolCall(changed_by, {"file_path": "/work/shop/a.py"}, 30))
    shop.add_turn(shop.build_read_call("a.py", 3990 if changed_by == "command" else 4000))
    assert list_findings(shop) == []


def test_reads_of_different_ranges_are_not_reported(shop):
    shop.add_turn(
        *(ToolCall("Read", {"file_path": "/work/shop/a.py", "offset": line, "limit": 99}, 900) for line in (1, 100))
    )
    assert list_findings(shop) == []


def test_server_called_only_by_subagent_is_not_reported(home):
    transcript = Transcript(home)
    transcript.add_request_shape({"mcp__tracker__search": 3000})
    transcript.add_turn(5040)
    assert "before the next session (now would cause a cache miss)" in list_findings(transcript)[0][0]
    agent = transcript.add_subagent("a1")
    agent.add_prompt()
    agent.add_response(9000, build_tool_use_block("a", "mcp__tracker__search"))
    assert list_findings(transcript) == []


def test_unused_server_is_not_reported_without_subagent_transcript(home):
    transcript = Transcript(home)
    transcript.add_request_shape({"mcp__tracker__search": 3000})
    transcript.add_prompt()
    transcript.add_response(5040, build_tool_use_block("a", "Agent"))
    transcript.add_tool_result("a", 50, toolUseResult={"agentId": "a1"})
    assert list_findings(transcript) == []
