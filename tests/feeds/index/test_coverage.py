"""The sessions and costs that usage totals include, and the notes on those that they omit."""

import json
import shutil
import subprocess
import time
from itertools import product
from pathlib import Path

import pytest

from ctxlens_tui.app.demo.session_builder import ToolCall
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import TUI_PATH, run_report, run_spend, run_tui
from tests.support.sessions import ResumableSessionBuilder, load_json_report, load_usage_rows
from tests.support.transcripts import Transcript, build_tool_use_block, compute_list_price

REQUEST_USD = compute_list_price(20_000)


def write_session(home, profile, session_id):
    transcript = Transcript(AppPaths(home.data_directory, str(profile)), session_id=session_id)
    transcript.at = time.time() - 100
    transcript.add_turn(20_000)
    return transcript


def run_csv(*arguments):
    process = subprocess.run(
        [TUI_PATH, "spend", "--format", "csv", *arguments], capture_output=True, text=True, check=True
    )
    return process.stdout, process.stderr


def test_totals_cover_every_profile_once_it_has_been_seen(home, tmp_path):
    write_session(home, home.claude_directory, "personal")
    work_transcript = write_session(home, tmp_path / ".claude-work", "work-1")
    assert run_spend()["usd"] == pytest.approx(REQUEST_USD)
    assert not run_spend()["notes"][0].startswith("This covers")
    run_spend(CLAUDE_CONFIG_DIR=str(tmp_path / ".claude-work"))
    write_session(home, tmp_path / ".claude-work", "work-2")
    shutil.rmtree(home.cache_directory)
    result = run_spend()
    assert result["usd"] == pytest.approx(3 * REQUEST_USD)
    assert "This covers the sessions of ~/.claude, ~/.claude-work." in result["notes"]
    assert run_report(work_transcript.path)["session_id"] == "work-1"


def test_first_run_covers_profile_referenced_only_by_a_feed(home, tmp_path):
    work_home = AppPaths(home.data_directory, str(tmp_path / ".claude-work"))
    ResumableSessionBuilder(work_home, time.time() - 100).add_turn()
    write_session(home, work_home.claude_directory, "no-feed")
    assert run_spend()["sessions"] == 2


def test_totals_cover_the_desktop_apps_sessions(home):
    for task in ("local_1", "agent/local_2"):
        write_session(home, Path(home.desktop_directory, "org", "account", task, ".claude"), task[-7:])
    result = run_spend()
    assert result["usd"] == pytest.approx(2 * REQUEST_USD)
    assert "This covers the sessions of the desktop app." in result["notes"]


def test_since_reset_covers_only_the_current_login(home, tmp_path):
    session = ResumableSessionBuilder(home, time.time() - 200)
    session.extra_fields = {"rate_limits": {"five_hour": {"used_percentage": 5, "resets_at": time.time() + 3600}}}
    session.add_turn()
    write_session(home, tmp_path / ".claude-work", "work")
    assert run_spend(CLAUDE_CONFIG_DIR=str(tmp_path / ".claude-work"))["sessions"] == 2
    assert [row["name"] for row in run_spend("--since", "reset", "--by", "session")["rows"]] == [session.id]


def test_until_alone_covers_all_earlier_time(home):
    Transcript(home).add_turn(20_000)
    for command, key in (("spend", "usd"), ("what-if", "actual_usd"), ("advise", "actual_usd")):
        result = json.loads(run_tui(command, "--until", "2026-10-01", "--format", "json"))
        assert (result["since"], result[key]) == (None, pytest.approx(REQUEST_USD))


def write_missing_subagent(home):
    transcript = write_session(home, home.claude_directory, "one")
    transcript.add_response(20_100, build_tool_use_block("t", "Agent", subagent_type="Explore"))
    transcript.add_tool_result("t", 100, toolUseResult={"agentId": "a1", "status": "completed", "totalTokens": 250_000})
    transcript.add_response(20_300)
    return transcript


def test_missing_subagent_is_reported_in_every_format(home):
    write_missing_subagent(home)
    cases = product(("spend", "advise"), ("text", "json", "markdown"))
    stdout, stderr = run_csv()
    for output in (stderr, *(run_tui(command, "--format", output_format) for command, output_format in cases)):
        assert "The cost of 1 subagent is missing" in output
    assert "missing" not in stdout


def test_subagent_that_the_clients_total_covers_is_not_missing(home):
    write_missing_subagent(home).add_cost_state(3)
    assert not any("missing" in note for note in run_spend()["notes"])


def test_csv_reports_unpriced_requests_on_stderr(home):
    Transcript(home, "claude-opus-9").add_turn(20_000)
    assert "claude-opus-9 has no list price" in run_csv("--since", "all")[1]


def list_unused_names(home):
    return {
        name
        for dimension in ("server", "skill", "agent")
        for name, row in load_usage_rows(home, dimension).items()
        if row.unused
    }


@pytest.fixture
def extension_transcript(home):
    """A transcript that loads an MCP server, a skill and an agent, and uses none of them."""
    transcript = Transcript(home)
    transcript.add_request_shape({"Bash": 1000, "mcp__my_wiki__search": 2000})
    skills = {"type": "skill_listing", "content": "- audit: Check the totals", "names": ["audit"]}
    agents = {"type": "agent_listing_delta", "builtInTypes": [], "addedTypes": ["auditor"], "addedLines": ["Audits"]}
    for attachment in (skills, agents):
        transcript.add_row("attachment", attachment=attachment)
    transcript.add_turn(5500)
    assert list_unused_names(home) == {"my_wiki", "audit", "auditor"}
    return transcript


FORK_LAUNCH = '<local-command-stdout>Running</local-command-stdout>\n<forked-skill-launch>{"skillName":"audit"}'
MCP_PROMPT = "<command-message>standup</command-message>\n<command-name>/mcp__my_wiki__standup</command-name>"
USE_WRITERS = {
    "forked skill": (
        "audit",
        lambda transcript: transcript.add_row("system", subtype="local_command", content=FORK_LAUNCH),
    ),
    "skill's subagent": (
        "audit",
        lambda transcript: transcript.add_subagent("a1").add_turn(3000, attributionSkill="audit"),
    ),
    "mcp prompt": ("my_wiki", lambda transcript: transcript.add_prompt(MCP_PROMPT)),
    "mcp resource": (
        "my_wiki",
        lambda transcript: transcript.add_row("attachment", attachment={"type": "mcp_resource", "server": "my.wiki"}),
    ),
    "main agent": ("auditor", lambda transcript: transcript.add_raw_row(type="agent-setting", agentSetting="auditor")),
    "teammate": (
        "auditor",
        lambda transcript: transcript.add_subagent("a1", kind="checker", customAgentType="auditor").add_turn(3000),
    ),
}


@pytest.mark.parametrize(("name", "write_use"), USE_WRITERS.values(), ids=USE_WRITERS)
def test_extension_used_without_a_tool_call_is_not_unused(extension_transcript, name, write_use):
    write_use(extension_transcript)
    extension_transcript.add_turn(5700)
    assert list_unused_names(extension_transcript.home) == {"my_wiki", "audit", "auditor"} - {name}
    findings = [
        finding["detail"]
        for finding in load_json_report(extension_transcript.home, extension_transcript.id)["findings"]
    ]
    assert any("never called" in finding for finding in findings) == (name != "my_wiki")


def test_server_whose_resource_is_read_by_a_tool_is_not_unused(shop):
    shop.tools["mcp__wiki__search"] = 2000
    shop.add_turn(ToolCall("ReadMcpResourceTool", {"server": "wiki"}, 100))
    assert load_json_report(shop.home, shop.id)["findings"] == []
