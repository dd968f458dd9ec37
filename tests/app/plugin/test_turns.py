"""Tests the record that `ctxlens-hook turn` writes, and its effect on the report and the status line."""

import json
import os
import random
from pathlib import Path

import pytest
from hypothesis import given, settings

from ctxlens_tui.app.demo.scenarios import create_temporary_paths
from ctxlens_tui.app.plugin.main import record_turn
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from tests.support.commands import read_file_tree, run_hook, run_report, run_sessions, run_shim, write_file
from tests.support.exercise import check_session_invariants
from tests.support.mutation import mutate_documents
from tests.support.payloads import SESSION_ID, build_payload, build_turn_event
from tests.support.random_sessions import SEEDS
from tests.support.sessions import load_session
from tests.support.transcripts import Transcript

PARENT_PID = str(os.getpid())  # the hook records its parent process as Claude Code's


def render_status_line(used=30_000, prompt="p1", pid=PARENT_PID, **fields):
    return run_shim(build_payload(used, prompt, **{"window": 150_000} | fields), CLAUDE_PID=pid)


def read_feed_records(home):
    return [json.loads(row) for row in Path(home.get_feed_path(SESSION_ID)).read_text().splitlines()]


def test_engine_limit_is_used_in_report_and_line(home):
    assert "≈150k" in render_status_line()
    assert run_hook("turn", build_turn_event(autoCompactThreshold=111_000)) == ""
    source = "Claude Code's own, from a setting or a flag"
    assert run_report()["limit"] == {"tokens": 111_000, "source": source, "compacts": True, "estimated": False}
    render_status_line(45_000, "p2")
    assert render_status_line(60_000, "p3").endswith(
        "60.0k/150k · +15.0k last turn · 3 turns to compact · limit 111k (Claude Code's own)"
    )
    assert run_report("--turn", 1)["limit"]["tokens"] == 111_000
    assert run_report()["notes"] == ["no transcript: categories are missing"]


@pytest.mark.parametrize("has_line", [True, False])
@pytest.mark.parametrize("is_in_settings", [True, False])
def test_percent_override_is_the_limit_and_its_source(home, monkeypatch, has_line, is_in_settings):
    variable = "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"
    if is_in_settings:
        write_file(Path(home.claude_directory, "settings.json"), {"env": {variable: 50}})
    else:
        monkeypatch.setenv(variable, "50")
    if has_line:
        render_status_line()
    run_hook("turn", build_turn_event())
    assert run_report()["limit"] == {"tokens": 65_000, "source": f"{variable}=50", "compacts": True, "estimated": False}
    if has_line:
        render_status_line(40_000, "p2")
        assert render_status_line(50_000, "p3").endswith(f"1 turn to compact · limit 65.0k ({variable}=50)")


def test_hook_records_only_limit_and_skills_if_status_line_runs(home):
    render_status_line()
    run_hook("turn", build_turn_event())
    engine_record = read_feed_records(home)[-1]
    assert (engine_record["kind"], engine_record["payload"]["skills"]) == ("engine", {"release": 129})
    assert set(engine_record["payload"]) == {"session_id", "cwd", "model", "auto_compact", "skills"}


@pytest.mark.parametrize(
    "change", [{"model": "claude-sonnet-5-6"}, {"pid": "1"}, {"window": 250_000}], ids=["model", "resume", "window"]
)
def test_engine_limit_is_discarded_after_model_process_or_window_change(change):
    render_status_line()
    run_hook("turn", build_turn_event())
    assert "Claude Code's own" not in render_status_line(45_000, "p2", **change) + run_report()["limit"]["source"]


def test_engine_record_without_pid_belongs_to_status_line_process(home):
    render_status_line()
    run_hook("turn", build_turn_event())
    feed_path = Path(home.get_feed_path(SESSION_ID))
    *earlier_records, engine_record = read_feed_records(home)
    feed_path.write_text("".join(json.dumps(row) + "\n" for row in (*earlier_records, engine_record | {"env": {}})))
    assert "Claude Code's own" in render_status_line(40_000, "p2")
    assert "Claude Code's own" not in render_status_line(45_000, "p3", pid="1")


def test_limit_is_window_size_without_auto_compaction():
    render_status_line(window=1_000_000)
    run_hook("turn", build_turn_event(window=1_000_000, autoCompactThreshold=None, isAutoCompactEnabled=False))
    assert (run_report()["limit"]["tokens"], run_report()["limit"]["compacts"]) == (1_000_000, False)


def test_hook_records_cost_cache_and_quotas_without_status_line(home):
    transcript = Transcript(home)
    for turn_number, used in enumerate((30_000, 42_000), 1):
        transcript.add_turn(used)
        run_hook("turn", build_turn_event(used, usd=0.3 * turn_number, turn=f"t{turn_number}"))
    report_data = run_report()
    assert (report_data["used"], report_data["percent"], report_data["limit"]["tokens"], report_data["notes"]) == (
        42_000,
        28,
        117_000,
        [],
    )
    assert (report_data["cost_usd"], report_data["cost_estimated"], len(report_data["turns"])) == (
        pytest.approx(0.6),
        False,
        2,
    )
    assert (report_data["cache"]["expires_at"], report_data["rate_limits"]["five_hour"]["used_percentage"]) == (4e9, 41)
    assert run_sessions()[SESSION_ID]["status"] == "live"
    assert not [
        row for row in read_feed_records(home) if row["kind"] == "status"
    ]  # external programs filter on this kind


def test_only_allow_listed_fields_are_written(home):
    turn = build_turn_event(memoryFiles=[{"path": "hunter2"}], messageBreakdown="hunter2") | {"answer": "hunter2"}
    turn["usage"]["context"]["breakdown"]["skills"]["skillFrontmatter"][0]["description"] = "hunter2"
    turn["usage"]["rateLimits"][0]["account"] = turn["usage"]["cost"]["note"] = "hunter2"
    run_hook("turn", turn, ANTHROPIC_API_KEY="hunter2", CLAUDE_CODE_MESSAGING_TOKEN="hunter2")
    assert [b"hunter2" in data for data in read_file_tree(home.data_directory).values()] == [False]


def test_invalid_input_prints_and_writes_nothing(home):
    assert run_hook("turn", {"session_id": SESSION_ID}, exit_code=1) == ""
    assert read_file_tree(home.data_directory) == {}


@settings(max_examples=100)
@given(SEEDS)
def test_mutated_usage_never_raises_or_yields_limit_above_window(seed):
    rng = random.Random(seed)
    with create_temporary_paths() as home:
        Transcript(home).add_turn(30_000)
        for _ in range(3):
            (usage,) = mutate_documents([build_turn_event()["usage"]], rng, rng.randint(1, 5))[:1] or [{}]
            if isinstance(usage, dict) and usage:
                record_turn(home, build_turn_event() | {"usage": usage})
        session = load_session(home, SESSION_ID)
        check_session_invariants(session)
        limit = build_snapshot(session, 0).limit
        assert limit is None or 0 < limit.tokens <= limit.window
