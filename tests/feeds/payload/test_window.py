"""Resolution of the context window and its compaction limit."""

import os

import pytest

from ctxlens_tui.feeds.storage import feed_format
from tests.support.commands import run_shim, send_payloads, write_file
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload
from tests.support.sessions import load_json_report, record_payloads
from tests.support.transcripts import Transcript

WINDOW_VARIABLE, OVERRIDE_VARIABLE = "CLAUDE_CODE_AUTO_COMPACT_WINDOW", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"
SMALL_MODEL = {"model": "claude-opus-4-6", "size": 200_000}

LOCAL_SETTINGS, USER_SETTINGS = "shop/.claude/settings.local.json", ".claude/settings.json"
OPUS_SETTINGS = {"modelSettings": {"claude-opus-5-6": {"autoCompactWindow": 250_000}}}


@pytest.mark.parametrize(
    ("fields", "env", "settings", "window", "limit"),
    [
        ({}, {}, {}, 400_000, 367_000),
        ({"version": "2.1.312"}, {}, {}, 1_000_000, 967_000),
        (SMALL_MODEL, {}, {}, 200_000, 167_000),
        (SMALL_MODEL | {"version": "2.1.14"}, {}, {}, 200_000, 155_000),
        ({"size": 200_000}, {"CLAUDE_CODE_DISABLE_1M_CONTEXT": "1"}, {}, 200_000, 167_000),
        ({}, {WINDOW_VARIABLE: "150000"}, {}, 150_000, 117_000),
        ({}, {WINDOW_VARIABLE: "150k"}, {"autoCompactWindow": 250_000}, 150_000, 117_000),
        ({}, {WINDOW_VARIABLE: "50000"}, {}, 100_000, 67_000),
        ({}, {WINDOW_VARIABLE: "nan"}, {}, 400_000, 367_000),
        ({}, {}, {"autoCompactWindow": 250_000}, 250_000, 217_000),
        ({}, {OVERRIDE_VARIABLE: "50"}, {}, 1_000_000, 490_000),
        (SMALL_MODEL, {OVERRIDE_VARIABLE: "50"}, {}, 200_000, 90_000),
        (SMALL_MODEL, {OVERRIDE_VARIABLE: "99"}, {}, 200_000, 167_000),
        ({}, {WINDOW_VARIABLE: "150000", OVERRIDE_VARIABLE: "50"}, {}, 150_000, 65_000),
        ({}, {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8000"}, {}, 400_000, 379_000),
        ({}, {"DISABLE_AUTO_COMPACT": "1"}, {}, 1_000_000, 1_000_000),
        ({}, {"DISABLE_COMPACT": "1"}, {}, 1_000_000, 1_000_000),
        ({}, {}, {"autoCompactEnabled": False}, 1_000_000, 1_000_000),
        ({"model": "claude-opus-4-6[1m]"}, {}, {}, 1_000_000, 1_000_000),
        (SMALL_MODEL | {"model": "claude-sonnet-4-5"}, {}, {}, 200_000, 200_000),
        (SMALL_MODEL | {"model": "claude-sonnet-4-5"}, {OVERRIDE_VARIABLE: "50"}, {}, 200_000, 200_000),
        (
            SMALL_MODEL | {"model": "claude-sonnet-4-5"},
            {WINDOW_VARIABLE: "150000", OVERRIDE_VARIABLE: "50"},
            {},
            150_000,
            65_000,
        ),
        ({"model": "claude-opus-4-6[1m]"}, {OVERRIDE_VARIABLE: "50"}, {}, 1_000_000, 1_000_000),
        ({}, {OVERRIDE_VARIABLE: "50%"}, {}, 1_000_000, 490_000),
    ],
)
def test_window_and_limit_follow_configuration(home, fields, env, settings, window, limit):
    record_payloads(home, build_payload(37_651, window=window, **fields), env=env, settings=settings)
    report = load_json_report(home, SESSION_ID)
    assert (report["window"], report["limit"]["tokens"], report["limit"]["estimated"]) == (window, limit, False)


def test_unconfigured_window_is_inferred_and_marked_estimated(home):
    record_payloads(home, *(build_payload(used, window=250_000) for used in (30_000, 61_000, 118_000)))
    report = load_json_report(home, SESSION_ID)
    assert (report["window"], report["limit"]["estimated"]) == (250_000, True)


def test_window_follows_runtime_increase_and_decrease(home):
    transcript = Transcript(home)
    transcript.add_turn(300_000)
    transcript.add_row("system", tag="auto_compact_window", content="Context now autocompacts near 716.1k tokens")
    record_payloads(home, build_payload(300_000, window=716_100))
    assert load_json_report(home, SESSION_ID)["limit"]["tokens"] == 683_100
    record_payloads(home, build_payload(310_000, "p2"))
    assert load_json_report(home, SESSION_ID)["window"] == 400_000


@pytest.mark.parametrize(
    ("model", "used", "window"),
    [("claude-opus-5-6", 50_000, 400_000), ("claude-opus-4-6", 50_000, 200_000), ("zephyr-9", 50_000, None)],
)
def test_window_is_assumed_without_feed(home, model, used, window):
    transcript = Transcript(home, model)
    transcript.add_turn(used)
    report = load_json_report(home, SESSION_ID)
    assert report["window"] == window
    assert report["notes"] == [
        f"transcript only: {'window and limit are assumed' if window else 'the window is not known'}"
    ]


def test_assumed_window_grows_to_fit_usage(home):
    transcript = Transcript(home)
    transcript.add_turn(550_000)
    assert load_json_report(home, SESSION_ID)["window"] == 1_000_000


def get_window_and_limit(home):
    report = load_json_report(home, SESSION_ID)
    return report["window"], report["limit"]["tokens"]


@pytest.mark.parametrize("window", [400_000, 360_000])
def test_resume_keeps_window_despite_model_relative_percentage(home, window):
    before = send_payloads(build_payload(355_000, window=window, prompt_cache=build_cache_counters(3)), CLAUDE_PID="1")
    after = run_shim(build_payload(355_000, None, window=1_000_000), CLAUDE_PID="2")
    assert (after, get_window_and_limit(home)) == (before, (window, window - 33_000))


def test_first_fork_payload_does_not_imply_1m_window():
    assert run_shim(build_payload(56_000, None, window=1_000_000)) == "ctx 14% · 56.0k/400k"


@pytest.mark.parametrize(
    ("model", "sizes", "compacted_at", "window"),
    [
        ("claude-opus-4-6", (160_000, 177_400), 178_144, 200_000),
        ("claude-opus-5-6", (150_000, 160_000), 168_000, 200_000),
        ("claude-opus-5-6", (76_000, 80_000), 87_300, 120_000),
        ("claude-opus-5-6", (300_000, 340_000), 350_000, 400_000),
        ("claude-opus-5-6", (380_000, 960_000), 970_000, 1_000_000),
    ],
)
def test_limit_is_inferred_from_auto_compaction(home, model, sizes, compacted_at, window):
    transcript = Transcript(home, model)
    for used in sizes:
        transcript.add_turn(used)
    transcript.add_compaction(compacted_at)
    transcript.add_turn(30_000)
    assert get_window_and_limit(home) == (window, window - 33_000)


@pytest.mark.parametrize("cause", ["manual", "idle", "exceeded"])
def test_limit_ignores_manual_idle_and_exceeded_compactions(home, cause):
    transcript = Transcript(home)
    transcript.add_turn(226_000)
    transcript.add_compaction(226_042, "manual" if cause == "manual" else "auto")
    if cause == "idle":
        transcript.add_row("system", tag="compacted_while_away")
    for used in (30_000, 300_000, 301_000) if cause == "exceeded" else (30_000,):
        transcript.add_turn(used)
    assert get_window_and_limit(home) == (400_000, 367_000)
    assert load_json_report(home, SESSION_ID)["compactions"][0]["idle"] == (cause == "idle")


@pytest.mark.parametrize("alias", ["arn:aws:bedrock:eu-west-1:1:profile/abc", "team-default", "claude-opus-5-6[1M]"])
def test_alias_resolves_to_response_model(home, alias):
    Transcript(home).add_turn(20_000)
    record_payloads(home, build_payload(20_000, model=alias), build_payload(21_000, "p2", model=alias, read=19_997))
    report = load_json_report(home, SESSION_ID)
    assert (report["limit"]["source"], report["cache"]["cold_usd"]) == ("default", pytest.approx(21_000 * 4.8e-6))


@pytest.mark.parametrize(("model", "window"), [("claude-opus-5-6", 250_000), ("claude-haiku-4-5", 200_000)])
def test_subagent_usage_is_relative_to_its_compaction_window(home, model, window):
    main = Transcript(home)
    main.add_turn(20_000)
    record_payloads(home, build_payload(20_000, window=250_000), settings={"autoCompactWindow": 250_000})
    agent = main.add_subagent("a1")
    agent.model = model
    agent.add_turn(50_000)
    assert load_json_report(home, SESSION_ID)["subagents"][0]["window"] == window


@pytest.mark.parametrize(
    ("files", "window"),
    [
        (
            {
                LOCAL_SETTINGS: {"autoCompactWindow": 250_000},
                "shop/src/.claude/settings.local.json": {"autoCompactWindow": 1e5},
            },
            250_000,
        ),
        ({"shop/.claude/settings.json": {"autoCompactWindow": 250_000}}, 400_000),
        ({USER_SETTINGS: {"env": {WINDOW_VARIABLE: "250k"}}, LOCAL_SETTINGS: {"autoCompactWindow": 300_000}}, 250_000),
        ({USER_SETTINGS: OPUS_SETTINGS | {"autoCompactWindow": 300_000}}, 250_000),
        ({USER_SETTINGS: OPUS_SETTINGS, LOCAL_SETTINGS: {"autoCompactWindow": 300_000}}, 300_000),
        ({USER_SETTINGS: {"modelSettings": {"opus": {"autoCompactWindow": 250_000}}}}, 250_000),
        ({USER_SETTINGS: {"modelSettings": {"claude-sonnet-5-6": {"autoCompactWindow": 250_000}}}}, 400_000),
        (
            {USER_SETTINGS: {"modelSettings": {"opus": {"autoCompactWindow": "auto"}}, "autoCompactWindow": 300_000}},
            400_000,
        ),
        ({USER_SETTINGS: {"env": {"CLAUDE_CODE_DISABLE_1M_CONTEXT": "1"}}}, 200_000),
        (
            {f"managed/managed-settings.d/{index}.json": {"autoCompactWindow": index * 50_000} for index in (3, 5)},
            250_000,
        ),
    ],
)
def test_settings_follow_client_locations_and_precedence(home, tmp_path, files, window):
    os.mkdir(".git")
    for name, settings in files.items():
        os.utime(write_file(tmp_path / name, settings), (1, 1))  # modified before the session started
    transcript = Transcript(home)
    transcript.extra_fields = {"cwd": str(tmp_path / "shop/src")}
    transcript.add_turn(20_000)
    assert get_window_and_limit(home) == (window, window - 33_000)


def test_status_line_in_worktree_reads_main_checkout_settings(tmp_path):
    write_file(tmp_path / LOCAL_SETTINGS, OPUS_SETTINGS)
    write_file(tmp_path / "tree/.git", f"gitdir: {tmp_path}/shop/.git/worktrees/tree\n")
    assert run_shim(build_payload(1000, window=250_000, cwd=str(tmp_path / "tree"))) == "ctx 0% · 1.0k/250k"


def record_engine_limit(home, env, threshold, source="env", window=150_000, *, has_status_line=True, **fields):
    """Append a status line payload and a plugin record, or one combined record if `has_status_line` is false."""
    reading = build_payload(37_651, window=window, **fields)
    auto_compact = {"window": window, "threshold": threshold, "source": source, "enabled": threshold is not None}
    if has_status_line:
        record_payloads(home, reading, env=env)
    engine = (
        {name: reading[name] for name in ("session_id", "model")} if has_status_line else reading | {"version": None}
    )
    record_payloads(home, engine | {"auto_compact": auto_compact}, env=env, kind=feed_format.ENGINE_KIND)


@pytest.mark.parametrize("has_status_line", [True, False])
@pytest.mark.parametrize(
    ("env", "threshold", "expected_limit", "expected_source"),
    [
        ({OVERRIDE_VARIABLE: "50"}, 117_000, 65_000, f"{OVERRIDE_VARIABLE}=50"),
        ({OVERRIDE_VARIABLE: "50%"}, 117_000, 65_000, f"{OVERRIDE_VARIABLE}=50"),
        ({OVERRIDE_VARIABLE: "62.5"}, 117_000, 81_250, f"{OVERRIDE_VARIABLE}=62.5"),
        (
            {OVERRIDE_VARIABLE: "50", "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8000"},
            129_000,
            71_000,
            f"{OVERRIDE_VARIABLE}=50",
        ),
        ({OVERRIDE_VARIABLE: "99"}, 117_000, 117_000, "Claude Code's own, from a variable"),
        ({OVERRIDE_VARIABLE: "0"}, 117_000, 117_000, "Claude Code's own, from a variable"),
        ({OVERRIDE_VARIABLE: "half"}, 117_000, 117_000, "Claude Code's own, from a variable"),
        ({OVERRIDE_VARIABLE: "50"}, None, 150_000, "Claude Code's own, auto-compaction is off"),
    ],
)
def test_percent_override_lowers_the_engine_threshold(
    home, has_status_line, env, threshold, expected_limit, expected_source
):
    record_engine_limit(home, env | {WINDOW_VARIABLE: "150000"}, threshold, has_status_line=has_status_line)
    limit = load_json_report(home, SESSION_ID)["limit"]
    assert (limit["tokens"], limit["source"], limit["estimated"]) == (expected_limit, expected_source, False)


@pytest.mark.parametrize("has_status_line", [True, False])
@pytest.mark.parametrize("env", [{}, {OVERRIDE_VARIABLE: "50"}])
def test_engine_threshold_is_ignored_for_a_model_without_a_buffer(home, env, has_status_line):
    record_engine_limit(
        home, env, 167_000, "auto", 200_000, has_status_line=has_status_line, model="claude-sonnet-4-5", size=200_000
    )
    limit = load_json_report(home, SESSION_ID)["limit"]
    assert (limit["tokens"], limit["source"]) == (200_000, "this model keeps no buffer")
