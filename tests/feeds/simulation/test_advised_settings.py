"""An advised setting must take effect, and its saving must be what pasting it gives."""

import json
import os
import random
from pathlib import Path

import pytest

from ctxlens_tui.app.demo.session_builder import ToolCall
from ctxlens_tui.app.reports.advice import format_advice_json, format_advice_markdown, format_advice_text
from ctxlens_tui.feeds.messages.advice import describe_change, list_advice_notes
from ctxlens_tui.feeds.simulation.history import Scenario, SimulationHistory
from ctxlens_tui.feeds.simulation.recommendations import recommend_changes
from ctxlens_tui.feeds.storage.claude_settings import get_user_settings_path
from ctxlens_tui.feeds.storage.paths import AppPaths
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
from tests.support.commands import run_tui, write_file
from tests.support.pane import open_pane
from tests.support.sessions import query_usage

LOCAL_SETTINGS = ".claude/settings.local.json"


def write_server_sessions(home, name, **token_counts):
    write_sessions(home, prepare=lambda session: add_server(session, name, **token_counts))


def build_denylist(*names):
    return {"deniedMcpServers": [{"serverName": name} for name in names]}


@pytest.mark.parametrize("name", ["my.tracker", "my_tracker", "plugin:kit:db", "claude.ai Team Notes"])
def test_server_is_denied_under_its_recorded_name(home, name):
    write_server_sessions(home, name, tool_tokens=2000, instruction_tokens=8000)
    advice = compute_advice(home)
    (change,) = advice.changes
    assert change.option.setting == build_denylist(name)
    assert describe_change(change).title == f"Turn off the MCP server {name}"
    merge_settings(advice.settings_path, change.option.setting)
    assert (compute_advice(home).baseline, compute_advice(home).changes) == (advice.combined, [])


@pytest.mark.parametrize(
    ("path", "config"),
    [
        (".mcp.json", {"mcpServers": {"my.tracker": {}}}),
        ("../.claude.json", {"mcpServers": {"my.tracker": {}}}),
        ("../.claude/.claude.json", {"projects": {"/work/shop": {"mcpServers": {"my.tracker": {}}}}}),
    ],
)
def test_server_name_is_read_from_its_configuration(home, path, config):
    write_server_sessions(home, "my.tracker")
    write_file(path, config)
    assert get_changes(compute_advice(home))["server"].option.setting == build_denylist("my.tracker")


@pytest.mark.parametrize("server", ["plugin_kit_db", "claude_ai_Notes", "ide"])
def test_server_with_unknown_name_gets_a_permission_rule(home, server):
    write_server_sessions(home, server)
    write_file(".mcp.json", '{"mcpServers": [')
    advice = compute_advice(home)
    (change,) = advice.changes
    assert change.option.setting == {"permissions": {"deny": [f"mcp__{server}"]}}
    assert "removes only its tools" in describe_change(change).drawback


@pytest.mark.parametrize(
    ("settings", "is_removed"),
    [
        (build_denylist("my_tracker"), False),
        ({"deniedMcpServers": ["my.tracker"]}, False),
        ({"permissions": {"deny": ["mcp__my.tracker"]}}, False),
        ({"permissions": {"deny": ["mcp__my_tracker__close*"]}}, False),
        ({"permissions": {"deny": ["mcp__my_tracker"]}}, True),
        ({"permissions": {"deny": ["mcp__my_tracker__*"]}}, True),
        ({"permissions": {"deny": ["mcp__*"]}}, True),
    ],
)
def test_baseline_honours_only_the_rules_that_match(home, settings, is_removed):
    write_server_sessions(home, "my.tracker")
    write_file(".mcp.json", {"mcpServers": {"my.tracker": {}}})
    before = compute_advice(home)
    write_file(get_user_settings_path(home), settings)
    assert compute_advice(home).baseline == (before.combined if is_removed else before.baseline)
    assert before.changes


def test_called_server_with_double_underscore_is_not_turned_off(home):
    def call_server(session):
        add_server(session, "team__notes", instruction_tokens=9000)
        session.add_turn(ToolCall("mcp__team__notes__search", {}, 50))

    write_sessions(home, prepare=call_server)
    assert compute_advice(home).changes == []


def get_advised_skills(home):
    change = get_changes(compute_advice(home)).get("skill")
    return set(change.option.setting["skillOverrides"]) if change else set()


def test_each_skill_must_reach_the_threshold_of_its_kind(home):
    tokens_by_name = {
        "own": 6000,
        "project": 6000,
        "ops:deploy": 6000,
        "small": 500,
        "built-in": 6000,
        "kit:plugin": 60_000,
    }
    write_sessions(home, prepare=lambda session: add_skills(session, tokens_by_name | {"huge-built-in": 60_000}))
    for directory, name in ((home.claude_directory, "own"), (home.claude_directory, "small"), (".claude", "project")):
        write_skill(directory, name)
    write_file(Path(home.claude_directory, "commands/ops/deploy.md"), "Deploy.")
    assert get_advised_skills(home) == {"own", "project", "ops:deploy", "huge-built-in"}
    merge_settings(get_user_settings_path(home), get_changes(compute_advice(home))["skill"].option.setting)
    assert compute_advice(home).changes == []


def test_skill_enabled_by_a_higher_precedence_file_is_excluded(home):
    write_sessions(home, prepare=lambda session: add_skills(session, {"first": 6000, "second": 6000}))
    for name in ("first", "second"):
        write_skill(home.claude_directory, name)
    write_file(LOCAL_SETTINGS, {"skillOverrides": {"second": "on"}})
    assert get_advised_skills(home) == {"first"}


def write_sessions_for_kind(home, kind):
    if kind == "window":
        write_long_sessions(home)
    elif kind == "ttl":
        write_sessions(home, pause_seconds=400)
    else:
        write_sessions(home, prepare=add_paused_subagent)


@pytest.mark.parametrize(
    ("kind", "name", "value", "effect"),
    [
        ("window", "CLAUDE_CODE_AUTO_COMPACT_WINDOW", "900k", "replaced"),
        ("window", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", "80", "moves-limit"),
        ("window", "CLAUDE_CODE_MAX_OUTPUT_TOKENS", "8000", "moves-limit"),
        ("ttl", "CLAUDE_CODE_PROMPT_CACHE_TTL", "5m", "replaced"),
        ("ttl", "FORCE_PROMPT_CACHING_5M", "1", "replaced"),
        ("subagent-ttl", "CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL", "5m", "replaced"),
    ],
)
def test_overriding_variable_is_named_in_every_format(home, monkeypatch, kind, name, value, effect):
    write_sessions_for_kind(home, kind)
    monkeypatch.setenv(name, value)
    advice, report = compute_advice(home), query_usage(home).report
    changes = json.loads(format_advice_json(advice, report, 0))["changes"]
    (change,) = [change for change in changes if change["id"] == kind]
    (override,) = change["overrides"]
    assert (override["name"], override["value"], override["effect"]) == (name, value, effect)
    assert (name in change["setting"]) == (effect == "replaced")
    for output in (format_advice_text(advice, report, 0), format_advice_markdown(advice, report, 0), *change["notes"]):
        assert f"{name}={value} in your environment" in " ".join(output.replace("\\", "").split())


async def test_overriding_variable_is_named_in_the_pane(shop, monkeypatch):
    write_long_sessions(shop.home, first_seed=1)
    shop.add_turn()
    monkeypatch.setenv("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE", "80")
    async with open_pane(shop.home, shop.id) as pane:
        await pane.press_keys("$", "a")
        await pane.wait_for_text("CLAUDE_AUTOCOMPACT_PCT_OVERRIDE=80")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("CLAUDE_CODE_PROMPT_CACHE_TTL", "soon"),
        ("FORCE_PROMPT_CACHING_5M", "0"),
        ("CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL", "5m"),
    ],
)
def test_variable_without_effect_is_not_named(home, monkeypatch, name, value):
    write_sessions_for_kind(home, "ttl")
    monkeypatch.setenv(name, value)
    option = get_changes(compute_advice(home))["ttl"].option
    assert (option.setting, option.overrides) == ({"promptCacheTtl": "1h"}, ())


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("window", {"autoCompactWindow": 400_000}, "autoCompactWindow"),
        ("window", {"modelSettings": {"opus": {"autoCompactWindow": 400_000}}}, "autoCompactWindow"),
        ("window", {"autoCompactEnabled": False}, "autoCompactEnabled"),
        ("window", {"env": {"DISABLE_AUTO_COMPACT": "1"}}, "DISABLE_AUTO_COMPACT=1"),
        ("ttl", {"promptCacheTtl": "5m"}, "promptCacheTtl"),
        ("subagent-ttl", {"env": {"FORCE_PROMPT_CACHING_5M": "1"}}, "FORCE_PROMPT_CACHING_5M=1"),
    ],
)
def test_higher_precedence_file_blocks_the_change_and_is_reported(home, kind, settings, expected):
    write_sessions_for_kind(home, kind)
    assert kind in get_changes(compute_advice(home))
    write_file(LOCAL_SETTINGS, settings)
    advice = compute_advice(home)
    assert kind not in get_changes(advice)
    assert f"{expected} in {Path('~/shop', LOCAL_SETTINGS)} overrides" in " ".join(
        note.sentence for note in list_advice_notes(advice)
    )


def test_main_ttl_saving_is_not_credited_to_subagents(home, monkeypatch):
    write_sessions(home, pause_seconds=400, ttl="1h")
    monkeypatch.setenv("FORCE_PROMPT_CACHING_5M", "1")
    advice = compute_advice(home)
    assert [(change.option.kind, change.option.ttl) for change in advice.changes] == [("ttl", "1h")]
    assert [override.setting for override in advice.blockers] == ["subagentPromptCacheTtl"]


def test_managed_variable_is_not_replaced_by_a_pasted_one(home, tmp_path):
    write_sessions_for_kind(home, "ttl")
    write_file(tmp_path / "managed/managed-settings.json", {"env": {"CLAUDE_CODE_PROMPT_CACHE_TTL": "5m"}})
    advice = compute_advice(home)
    assert (advice.changes, [override.name for override in advice.blockers]) == ([], ["CLAUDE_CODE_PROMPT_CACHE_TTL"])


@pytest.mark.parametrize("seed", range(30))
def test_combined_saving_is_at_least_each_single_saving(home, seed):
    """Without its server, a window can stay just below the size at which another change would have compacted it."""
    rng = random.Random(seed)
    tool_tokens, file_tokens = rng.randint(3000, 15_000), rng.randint(60_000, 130_000)

    def add_server_and_file(session):
        add_server(session, "tracker", tool_tokens=tool_tokens)
        session.add_turn(session.build_read_call("large.py", file_tokens))

    options = {"turn_count": rng.randint(5, 25), "growth_tokens": rng.choice((50, 500, 5000))}
    write_sessions(home, prepare=add_server_and_file, pause_seconds=rng.choice((0, 400, 4000, 4000)), **options)
    advice = compute_advice(home)
    combined_saving = advice.baseline.typical.usd - advice.combined.typical.usd
    assert combined_saving >= max(change.typical_saving for change in advice.changes)


def compute_combined_advice(homes, project=""):
    """Return the advice for the first of `homes`, computed from the sessions of all of them."""
    histories = [query_usage(home).load_history() for home in homes]
    inputs_by_id = {
        id(conversation.simulation_input): conversation.simulation_input
        for history in histories
        for conversation in history.conversations
    }
    actual_usd = sum(history.actual_usd for history in histories)
    combined = SimulationHistory(
        list(inputs_by_id.values()), histories[0].period, histories[0].overhead_range, actual_usd
    )
    return recommend_changes(combined, query_usage(homes[0]).report, homes[0], project)


@pytest.fixture
def work_home(tmp_path):
    return AppPaths(str(tmp_path / "work-data"), str(tmp_path / ".claude-work"))


def test_each_profile_has_its_own_baseline_and_only_one_is_changed(home, work_home):
    write_sessions(home, pause_seconds=400)
    write_sessions(work_home, pause_seconds=400, ttl="1h", first_seed=3, turn_count=20)
    write_file(get_user_settings_path(work_home), {"promptCacheTtl": "5m"})
    default_advice, work_advice = compute_advice(home), compute_advice(work_home)
    advice = compute_combined_advice([home, work_home])
    assert advice.baseline.typical.usd == pytest.approx(
        default_advice.baseline.typical.usd + work_advice.baseline.typical.usd
    )
    assert advice.settings_path == get_user_settings_path(home)
    assert advice.changes[0].typical_saving == pytest.approx(default_advice.changes[0].typical_saving)
    notes = " ".join(note.sentence for note in list_advice_notes(advice))
    assert "Sessions under ~/.claude-work do not read ~/.claude/settings.json" in notes
    project_advice = compute_combined_advice([home, work_home], os.getcwd())
    expected_saving = default_advice.changes[0].typical_saving + work_advice.changes[0].typical_saving
    assert project_advice.changes[0].typical_saving == pytest.approx(expected_saving)


def test_linked_projects_directory_belongs_to_its_profile(home, work_home):
    write_sessions(work_home, pause_seconds=400)
    os.makedirs(home.claude_directory)
    os.symlink(work_home.projects_directory, home.projects_directory)
    advice = compute_advice(home)
    assert (advice.settings_path, list(get_changes(advice))) == (get_user_settings_path(home), ["ttl"])


def test_markdown_has_no_home_path(home, tmp_path):
    write_sessions_for_kind(home, "ttl")
    write_file(get_user_settings_path(home), {"env": {"FORCE_PROMPT_CACHING_5M": "1"}})
    write_file(LOCAL_SETTINGS, "{")
    output = run_tui("advise", "--format", "markdown").replace("\\", "")
    assert str(tmp_path) not in output
    assert "into ~/.claude/settings.json" in output
    assert f"~/shop/{LOCAL_SETTINGS} is not valid JSON" in output


def test_permission_rule_leaves_the_instructions_in_the_baseline(home):
    write_server_sessions(home, "my.tracker", tool_tokens=2000, instruction_tokens=8000)
    before = compute_advice(home)
    write_file(get_user_settings_path(home), {"permissions": {"deny": ["mcp__my_tracker"]}})
    after = compute_advice(home)
    tool_saving = before.baseline.typical.usd - after.baseline.typical.usd
    assert tool_saving / before.changes[0].typical_saving == pytest.approx(0.2, abs=0.03)
    assert (after.changes[0].option.setting, after.combined) == (build_denylist("my.tracker"), before.combined)


def test_cached_estimate_equals_the_first(home):
    """The high overhead raises the limit above the peak, so only the low and the typical one compact."""

    def read_large_file(session):
        session.add_turn(session.build_read_call("large.py", 52_000))

    write_sessions(home, growth_tokens=500, prepare=read_large_file)
    history, resolve_config = query_usage(home).load_history(), Scenario(window=100_000).resolve_config
    first = history.estimate_cost(resolve_config)
    assert first.low.compaction_count > first.high.compaction_count == 0
    assert history.estimate_cost(resolve_config) == first
