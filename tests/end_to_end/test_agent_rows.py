"""Agent rows and their feed records on a real client that takes them from the plugin."""

import json
import re
from pathlib import Path

from tests.support.claude import ClaudeClient, requires_claude
from tests.support.commands import SHIM_PATH, read_file_tree, run_report, run_tui, wait_until, write_file

pytestmark = requires_claude


def read_ticks(home):
    """Return the complete `subagents` records of all feeds."""
    lines = (line for feed in read_file_tree(home.feeds_directory).values() for line in feed.split(b"\n")[:-1])
    return [record for record in map(json.loads, lines) if record["kind"] == "subagents"]


def wait_for_completed_tick(home):
    wait_until(
        lambda: any(task["status"] == "completed" for tick in read_ticks(home) for task in tick["payload"]["tasks"])
    )


def wait_for_agent_row(claude):
    wait_until(
        lambda: re.search(r"general-purpose: .* · ctx \d+% · ", claude.wait_for_output("")),
        lambda: claude.wait_for_output(""),
    )


def test_fresh_install_starts_without_warning_and_plugin_records_agents(claude, home):
    claude.run_turn("say hello")
    assert not re.search("(?i)deprecated|subagentStatusLine", claude.wait_for_output(""))
    assert "The plugin records subagents" in run_tui("doctor")
    assert read_ticks(home) == []
    claude.submit_text("agent cart.py")
    wait_for_agent_row(claude)
    wait_for_completed_tick(home)
    tick = read_ticks(home)[-1]
    assert {"session_id", "transcript_path", "cwd", "prompt_id", "columns"} < set(tick["payload"])
    assert {"CLAUDE_PID", "CLAUDE_PROJECT_DIR", "TMUX_PANE"} <= set(tick["env"])
    assert [(agent["type"], agent["task"]) for agent in run_report()["subagents"]] == [
        ("general-purpose", "Look it over")
    ]


def test_remaining_setting_warns_and_is_the_only_recorder(api, home, tmux):
    settings_path = Path(home.claude_directory, "settings.json")
    entry = {"type": "command", "command": f"{SHIM_PATH} --subagents --rows"}
    write_file(settings_path, json.loads(settings_path.read_text()) | {"subagentStatusLine": entry})
    claude = ClaudeClient(tmux, api)
    claude.wait_for_output("deprecated")
    claude.submit_text("agent cart.py")
    wait_for_agent_row(claude)
    wait_for_completed_tick(home)
    assert all("session_root_dir" in tick["payload"] for tick in read_ticks(home))  # only the shim receives this key
