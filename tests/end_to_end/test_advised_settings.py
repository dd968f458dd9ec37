"""Pastes each setting that `advise` prints into the file that it names, and checks its effect on Claude Code.

The advice comes from a synthetic history. CTXLENS_TEST_CLAUDE is the path of the client's binary.
"""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from ctxlens_tui.feeds.messages.advice import format_window_size
from ctxlens_tui.feeds.storage.claude_settings import get_user_settings_path
from tests.end_to_end import mcp_server
from tests.end_to_end.mock_api import MockApi
from tests.support.advice import (
    add_paused_subagent,
    add_server,
    add_skills,
    compute_advice,
    get_changes,
    merge_settings,
    write_long_sessions,
    write_sessions,
    write_skill,
)
from tests.support.commands import write_file

CLAUDE_PATH = os.environ.get("CTXLENS_TEST_CLAUDE")

pytestmark = pytest.mark.skipif(not CLAUDE_PATH, reason="set CTXLENS_TEST_CLAUDE to a Claude Code binary")


@pytest.fixture
def api(home, monkeypatch):
    with MockApi(os.getcwd()) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        variables = {
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "ANTHROPIC_API_KEY": "key-for-the-mock",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
        }
        set_variables(monkeypatch, variables)
        yield server
        server.shutdown()


def run_client(prompt):
    """Run `prompt` without writing a transcript, which would change the history."""
    command = [CLAUDE_PATH, "-p", prompt, "--model", "claude-opus-5-6", "--no-session-persistence"]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=90)


def run_prompt(prompt):
    """Return the client's output for `prompt`. The client reports an invalid setting on stderr."""
    result = run_client(prompt)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def paste_advice(home, kind, project=""):
    """Paste the setting that is advised for `kind`, and return its option."""
    advice = compute_advice(home, project)
    option = get_changes(advice)[kind].option
    merge_settings(advice.settings_path, option.setting)
    return option


def capture_request(api):
    run_prompt("say hello")
    return api.last_request.decode()


def read_window():
    return re.search(r"\*\*Tokens:\*\* \S+ / (\S+)", run_prompt("/context"))[1]


def capture_ttls(api):
    """Return the cache TTLs that a main conversation and its subagent request."""
    api.requests.clear()
    run_prompt("delegate subtask")
    ttls = {"ttl": set(), "subagent-ttl": set()}
    for request in filter(lambda request: request.get("tools"), api.requests):
        kind = "subagent-ttl" if "say subtask" in json.dumps(request["messages"][0]) else "ttl"
        controls = [block["cache_control"] for block in request["system"] if "cache_control" in block]
        ttls[kind] |= {control.get("ttl", "5m") for control in controls}
    return ttls


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(
    ("variables", "settings", "is_local"),
    [
        ({}, {}, False),
        ({}, {"modelSettings": {"opus": {"autoCompactWindow": 900_000}}}, False),
        ({}, {"modelSettings": {"opus": {"autoCompactWindow": 900_000}}}, True),
        ({"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "900k"}, {}, False),
        ({}, {"env": {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "900000"}}, True),
        ({"CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "80"}, {}, False),
    ],
)
def test_advised_window_takes_effect(api, home, monkeypatch, variables, settings, is_local):
    write_long_sessions(home)
    write_file(get_user_settings_path(home), settings)
    set_variables(monkeypatch, variables)
    option = paste_advice(home, "window", os.getcwd() if is_local else "")
    assert option.window < 400_000  # the default
    assert read_window() == format_window_size(option.window)


@pytest.mark.parametrize(
    ("kind", "variables", "expected"),
    [
        ("ttl", {}, "1h"),
        ("ttl", {"CLAUDE_CODE_PROMPT_CACHE_TTL": "5m"}, "1h"),
        ("ttl", {"FORCE_PROMPT_CACHING_5M": "1"}, "1h"),
        ("ttl", {"ENABLE_PROMPT_CACHING_1H": "1"}, "5m"),
        ("subagent-ttl", {}, "1h"),
        ("subagent-ttl", {"CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL": "5m"}, "1h"),
        ("subagent-ttl", {"FORCE_PROMPT_CACHING_5M": "1"}, "1h"),
        ("subagent-ttl", {"ENABLE_PROMPT_CACHING_1H": "1"}, "5m"),
    ],
)
def test_advised_ttl_takes_effect(api, home, monkeypatch, kind, variables, expected):
    def add_busy_subagent(session):
        session.add_subagent("general-purpose", "Look it over", [50_000, 100_000, 150_000])

    if expected == "1h":
        write_sessions(home, pause_seconds=400, prepare=add_paused_subagent)
    else:
        write_sessions(home, prepare=add_busy_subagent)
    set_variables(monkeypatch, variables)
    assert paste_advice(home, kind).ttl == expected
    unchanged = {"5m" if expected == "1h" else "1h"}
    assert capture_ttls(api) == {"ttl": unchanged, "subagent-ttl": unchanged} | {kind: {expected}}


def configure_servers(home, tmp_path):
    """Configure a user's two servers and a plugin's one, and return the marker of each by its configured name."""

    def define_server(marker):
        return {"command": sys.executable, "args": [mcp_server.__file__, marker]}

    write_file(
        tmp_path / ".claude.json", {"mcpServers": {"my.tracker": define_server("a"), "notes": define_server("b")}}
    )
    marketplace = {"name": "market", "owner": {"name": "test"}, "plugins": [{"name": "kit", "source": "./kit"}]}
    write_file(tmp_path / "market/.claude-plugin/marketplace.json", marketplace)
    write_file(tmp_path / "market/kit/.claude-plugin/plugin.json", {"name": "kit"})
    write_file(tmp_path / "market/kit/.mcp.json", {"mcpServers": {"db": define_server("c")}})
    marketplaces = {"market": {"source": {"source": "directory", "path": str(tmp_path / "market")}}}
    write_file(
        get_user_settings_path(home), {"extraKnownMarketplaces": marketplaces, "enabledPlugins": {"kit@market": True}}
    )
    return {"my.tracker": "a", "notes": "b", "plugin:kit:db": "c"}


@pytest.mark.parametrize(
    ("name", "instruction_tokens", "tool_search", "removed_parts"),
    [
        ("my.tracker", 0, "false", ("tool", "instructions")),
        ("my.tracker", 500, "true", ("tool", "instructions")),
        ("plugin:kit:db", 500, "true", ("tool", "instructions")),
        ("plugin:kit:db", 0, "true", ("tool",)),  # its name is neither recorded nor in a file that ctxlens reads
    ],
)
def test_advised_server_is_removed_from_requests(
    api, home, tmp_path, monkeypatch, name, instruction_tokens, tool_search, removed_parts
):
    markers = configure_servers(home, tmp_path)
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", tool_search)
    write_sessions(home, prepare=lambda session: add_server(session, name, instruction_tokens=instruction_tokens))
    paste_advice(home, "server")
    all_parts = {f"{part}-{marker}" for part in ("tool", "instructions") for marker in markers.values()}
    sent_parts = set(re.findall(r"(?:tool|instructions)-[abc]\b", capture_request(api)))
    assert all_parts - sent_parts == {f"{part}-{markers[name]}" for part in removed_parts}


def test_advised_skills_are_removed_from_requests(api, home):
    tokens_by_name = {"own-skill": 6000, "ops:deploy": 6000, "simplify": 60_000, "small-skill": 100}
    write_sessions(home, prepare=lambda session: add_skills(session, tokens_by_name))
    for name in ("own-skill", "small-skill"):
        write_skill(home.claude_directory, name)
    write_file(Path(home.claude_directory, "commands/ops/deploy.md"), "Deploy.")

    def find_listed_skills():
        request = capture_request(api)
        return {name for name in tokens_by_name if f"- {name}: " in request}

    assert find_listed_skills() == set(tokens_by_name)
    paste_advice(home, "skill")
    assert find_listed_skills() == {"small-skill"}


def test_idle_compaction_is_a_recognized_setting(api, home):
    """Its effect needs 54 idle minutes. The client ignores an unknown key, but rejects a known one of another type."""

    def compact_while_idle(session):
        session.add_turn(session.build_read_call("large.py", 250_000))
        session.at += 54 * 60
        session.add_compaction()
        session.add_row("system", tag="compacted_while_away")
        session.at += 3600

    write_sessions(home, ttl="1h", prepare=compact_while_idle)
    write_file(get_user_settings_path(home), {"idleCompaction": False})
    write_file(".claude/settings.local.json", {"autoCompactWindow": 400_000, "promptCacheTtl": "1h"})
    (key,) = paste_advice(home, "idle").setting
    run_prompt("say hello")
    write_file(get_user_settings_path(home), {key: "yes"})
    assert f"({key}): Expected boolean" in run_client("say hello").stderr
