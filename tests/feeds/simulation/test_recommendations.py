"""Tests the `advise` and `what-if` commands on synthetic histories."""

import json
import os
import time
from pathlib import Path

import pytest

from ctxlens_tui.app.demo.session_builder import SKILL_TOKENS, ToolCall
from tests.support.commands import read_file_tree, run_tui, write_file
from tests.support.sessions import ResumableSessionBuilder


def write_history(
    home,
    *,
    session_count=3,
    turn_count=12,
    growth_tokens=200,
    pause_seconds=0,
    ttl="5m",
    server_tokens=0,
    calls_server=False,
):
    """Write sessions that use every skill. With `calls_server`, only the first one calls the MCP server."""
    for seed in range(session_count):
        session = ResumableSessionBuilder(home, time.time() - 10**6 + seed * 10**5, seed=seed, feed=False)
        session.ttl = ttl
        if server_tokens:
            session.tools |= {"mcp__tracker__search": server_tokens}
        for turn_index in range(turn_count):
            session.at += pause_seconds
            new_read = session.build_read_call(f"{turn_index}.py", growth_tokens)
            repeated_read = session.build_read_call("same.py", 20)
            session.add_turn(new_read, repeated_read, repeated_read)
        session.add_turn(*(ToolCall("Skill", {"skill": name}, 20) for name in SKILL_TOKENS))
        if calls_server and seed == 0:
            session.add_turn(ToolCall("mcp__tracker__search", {}, 50))


def write_long_history(home):
    write_history(home, growth_tokens=6000, turn_count=55)


def run_advise(*arguments, **environment):
    return json.loads(run_tui("advise", "--format", "json", *arguments, **environment))


def run_what_if(*arguments):
    return json.loads(run_tui("what-if", "--format", "json", *arguments))


def get_settings_by_id(advice):
    return {change["id"]: change["setting"] for change in advice["changes"]}


def write_user_settings(home, **settings):
    write_file(Path(home.claude_directory, "settings.json"), settings)


def test_insufficient_history_gives_no_advice(home):
    assert "Too little history" in run_tui("advise")
    write_history(home, session_count=1, turn_count=3, pause_seconds=400)
    advice = run_advise()
    assert (advice["changes"], advice["enough_history"]) == ([], False)


def test_short_sessions_without_pauses_need_no_change(home):
    write_history(home)
    assert "Nothing worth changing" in run_tui("advise")
    advice = run_advise()
    assert advice["together_usd"] == advice["baseline_usd"] == pytest.approx(run_what_if()["actual_usd"])


def test_advised_window_is_the_largest_with_75_percent_of_the_best_saving(home):
    write_long_history(home)
    advice = run_advise()
    (change,) = advice["changes"]
    advised_window = json.loads(change["setting"])["autoCompactWindow"]
    savings = {entry["window"]: advice["baseline_usd"] - entry["usd"] for entry in advice["windows"]}
    best_saving = max(savings.values())
    assert 0 < change["saving_low"] < change["saving_usd"] < min(change["saving_high"], best_saving)
    assert advised_window == max(window for window, saving in savings.items() if saving >= 0.75 * best_saving)
    assert run_what_if("--window", advised_window)["usd"] == pytest.approx(advice["together_usd"])
    assert "more compactions. Each takes about 90 seconds" in change["catch"]


def test_baseline_uses_current_settings_without_modifying_them(home):
    write_long_history(home)
    before = run_advise()
    write_user_settings(home, **json.loads(before["changes"][0]["setting"]))
    files = read_file_tree(home.claude_directory)
    after = run_advise()
    assert after["baseline_usd"] == pytest.approx(before["together_usd"])
    assert (after["actual_usd"], read_file_tree(home.claude_directory)) == (before["actual_usd"], files)


def test_advised_window_takes_precedence_over_the_current_configuration(home):
    write_long_history(home)
    advice = run_advise(CLAUDE_CODE_AUTO_COMPACT_WINDOW="900k")
    assert "CLAUDE_CODE_AUTO_COMPACT_WINDOW" in get_settings_by_id(advice)["window"]
    write_user_settings(home, modelSettings={"opus": {"autoCompactWindow": 900_000}})
    assert "opus" in json.loads(get_settings_by_id(run_advise())["window"])["modelSettings"]
    write_user_settings(home, autoCompactEnabled=False)
    assert run_advise()["changes"] == []
    expected_path = os.path.join("/work/shop", ".claude", "settings.local.json")
    assert run_advise("--project", "shop")["settings_file"] == expected_path


def test_smaller_window_that_saves_under_5_percent_is_not_advised(home):
    write_history(home, growth_tokens=2200, turn_count=31)
    advice = run_advise()
    assert 0.01 < 1 - min(entry["usd"] for entry in advice["windows"]) / advice["baseline_usd"] < 0.05
    assert advice["changes"] == []


@pytest.mark.parametrize(("recorded_ttl", "pause_seconds", "expected_ttl"), [("5m", 400, "1h"), ("1h", 0, "5m")])
def test_cheaper_ttl_is_advised_until_it_is_set(home, recorded_ttl, pause_seconds, expected_ttl):
    write_history(home, ttl=recorded_ttl, pause_seconds=pause_seconds)
    assert get_settings_by_id(run_advise()) == {"ttl": f'{{"promptCacheTtl": "{expected_ttl}"}}'}
    write_user_settings(home, promptCacheTtl=expected_ttl)
    assert run_advise()["changes"] == []


def test_removing_an_unused_server_is_advised_until_it_is_denied(home):
    write_history(home, server_tokens=9000, pause_seconds=400)
    advice = run_advise()
    setting = get_settings_by_id(advice)["server"]
    assert setting == '{"deniedMcpServers": [{"serverName": "tracker"}]}'
    savings = [change["saving_usd"] for change in advice["changes"]]
    assert sum(savings) > advice["baseline_usd"] - advice["together_usd"] > savings[0] == max(savings)
    for output_format in ("text", "markdown"):
        assert setting in run_tui("advise", "--format", output_format)
    write_user_settings(home, deniedMcpServers=[{"serverName": "tracker"}])
    assert "server" not in get_settings_by_id(run_advise())


def test_removing_a_server_with_one_call_is_not_advised(home):
    write_history(home, server_tokens=9000, calls_server=True)
    assert run_advise()["changes"] == []


@pytest.mark.parametrize("argument", ["200k", "200K", "200000", "200,000", "0.2M", "200 k"])
def test_window_option_accepts_common_formats(shop, argument):
    shop.add_turn()
    assert "With a 200k auto-compact window" in run_tui("what-if", shop.id, "--window", argument)


def test_invalid_option_error_shows_a_valid_value(home):
    write_history(home, server_tokens=900, session_count=1, turn_count=1)
    for argument in ("200", "2M", "big"):
        assert "such as 200k" in run_tui("what-if", "--window", argument, exit_code=2)
    assert "give 5m or 1h" in run_tui("what-if", "--ttl", "2h", exit_code=2)
    assert "They record: tracker" in run_tui("what-if", "--without-server", "traker", exit_code=1)
    assert run_what_if("--without-server", "mcp__Tracker")["usd"] < run_what_if()["usd"]


@pytest.mark.parametrize(
    ("content", "is_reported"), [('{"autoCompactWindow": 200000,}', True), ("\ufeff{}", False), ("", False)]
)
def test_malformed_settings_file_is_reported(home, content, is_reported):
    write_history(home, session_count=1, turn_count=3)
    path = write_file(Path(home.claude_directory, "settings.json"), content)
    assert (f"{path} is not valid JSON, so its settings are ignored." in run_advise()["notes"]) == is_reported
