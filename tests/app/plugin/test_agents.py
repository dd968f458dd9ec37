"""The agent panel's ticks, as the plugin forwards them to `ctxlens-hook agents`."""

import json
import os
from pathlib import Path

import pytest

from tests.support.commands import SHIM_PATH, run_hook, run_shim, write_file

SHARED_FIELDS = {
    "id": "a1",
    "description": "Find callers",
    "label": "Reading cart.py",
    "model": "claude-opus-5-6",
    "contextWindowSize": 200_000,
    "tokenCount": 50_000,
    "tokenSamples": [10_000, 50_000],
}
AGENT = SHARED_FIELDS | {"kind": "local_agent", "type": "Explore", "status": "waiting", "taskStatus": "running"}
SESSION = {"session_id": "s1", "cwd": "/work/shop", "columns": 100}
TICK = SESSION | {"info": {"transcriptPath": "/t.jsonl", "promptId": "p1"}, "agents": [AGENT | {"hasRow": True}]}
TASK = SHARED_FIELDS | {"type": "local_agent", "agentType": "Explore", "status": "running"}
SHIM_PAYLOAD = SESSION | {"transcript_path": "/t.jsonl", "prompt_id": "p1", "tasks": [TASK]}


def write_status_line(directory, command):
    write_file(Path(directory, "settings.json"), {"statusLine": {"type": "command", "command": command}})


@pytest.mark.parametrize("flags", [(), ("--rows",), ("--rows", "--ascii")])
def test_record_and_rows_equal_those_of_shim(home, flags):
    write_status_line(home.claude_directory, " ".join([SHIM_PATH, *flags]))
    rows = run_hook("agents", TICK, CLAUDE_PID="7")
    assert rows == run_shim(SHIM_PAYLOAD, "--subagents", *flags, CLAUDE_PID="7")
    assert ("ctx 25%" in rows) == bool(flags)
    plugin_record, shim_record = map(json.loads, Path(home.get_feed_path("s1")).read_text().splitlines())
    assert plugin_record | {"at": 0} == shim_record | {"at": 0}


@pytest.mark.parametrize(("project_command", "has_rows"), [(SHIM_PATH, False), ("echo theirs", True)])
def test_rows_follow_highest_precedence_shim(home, project_command, has_rows):
    write_status_line(home.claude_directory, f"{SHIM_PATH} --rows")
    write_status_line(".claude", project_command)
    assert bool(run_hook("agents", TICK, CLAUDE_PROJECT_DIR=os.getcwd())) == has_rows


@pytest.mark.parametrize(("command", "is_handled"), [(f"{SHIM_PATH} --subagents | cat", False), ("echo mine", True)])
def test_tick_is_ignored_only_if_setting_runs_shim(home, command, is_handled):
    write_status_line(home.claude_directory, f"{SHIM_PATH} --rows")
    rows = run_hook("agents", TICK | {"subagentStatusLine": {"type": "command", "command": command}})
    assert (bool(rows), os.path.exists(home.get_feed_path("s1"))) == (is_handled, is_handled)


def test_rows_are_drawn_when_feed_is_unwritable(home):
    write_status_line(home.claude_directory, f"{SHIM_PATH} --rows")
    write_file(home.data_directory, "a file")
    assert "ctx 25%" in run_hook("agents", TICK)


def test_tick_without_session_id_fails(home):
    assert run_hook("agents", {"agents": [AGENT]}, exit_code=1) == ""
    assert not os.path.exists(home.feeds_directory)
