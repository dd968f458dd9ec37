"""Tests the optional segments, the presets, fitting to a width and the agent rows."""

import json
import os
import subprocess
import time
from pathlib import Path

import pytest

from ctxlens_tui.feeds.text import measure_width
from tests.support.commands import run_shim, run_tui, write_file, write_script
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload, build_turn_payloads
from tests.support.sessions import record_payloads


def run_git(directory, *arguments):
    subprocess.run(
        ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-C", directory, *arguments], check=True
    )


def create_checkout(directory, branch):
    write_file(directory / "notes.txt", "one")
    write_file(directory / ".gitignore", ".claude")
    run_git(directory, "init", "-qb", branch)
    run_git(directory, "add", ".")
    run_git(directory, "commit", "-qm", "Start")
    run_git(directory, "remote", "add", "origin", "/nowhere")
    run_git(directory, "update-ref", f"refs/remotes/origin/{branch}", "HEAD")
    run_git(directory, "branch", "-qu", f"origin/{branch}")
    return directory


def render_with_retries(shim_input, segments, expected):
    """Return the line once it equals `expected`, or after 50 attempts. Git can time out on a loaded machine."""
    for _ in range(50):
        if (line := run_shim(shim_input, "--segments", segments, colour=True)) == expected:
            break
    return line


def test_amplihack_preset_shows_clean_checkout(tmp_path):
    directory = create_checkout(tmp_path / "src/amplihack4", "main")
    cost = {"total_cost_usd": 1.23, "total_duration_ms": 12 * 60_000}
    shim_input = build_payload(233_950, model="claude-sonnet-5-6", cwd=str(directory), cost=cost)
    expected = "~/src/amplihack4 \x1b[36m(main → origin)\x1b[0m \x1b[32mSonnet\x1b[0m 🎫 234K 💰$1.23 ⏱12m"
    assert render_with_retries(shim_input, "amplihack", expected) == expected


def test_amplihack_preset_shows_dirty_checkout_and_active_modes(home, tmp_path):
    directory = create_checkout(tmp_path / "projects/api", "feature/auth")
    write_file(directory / "notes.txt", "changed")
    write_file(directory / f".claude/runtime/power-steering/{SESSION_ID}/session_count", "3\n")
    write_file(directory / ".claude/runtime/locks/.lock_active", "")
    write_file(directory / f".claude/runtime/locks/{SESSION_ID}/lock_invocations.txt", {"value": 5})
    record_payloads(home, *build_turn_payloads(280_000, 290_000, 310_000))
    shim_input = build_payload(
        320_000, "p4", cwd=str(directory), cost={"total_cost_usd": 15.67, "total_duration_ms": 3_900_000}
    )
    expected = (
        "~/projects/api \x1b[33m(feature/auth* → origin)\x1b[0m \x1b[31mOpus\x1b[0m 🎫 1.2M 💰$15.67 ⏱1h"
        " \x1b[35m🚦×3\x1b[0m \x1b[33m🔒×5\x1b[0m"
    )
    assert render_with_retries(shim_input, "amplihack", expected) == expected


def test_slow_git_omits_dirty_marker_and_takes_no_lock(tmp_path, monkeypatch):
    git_script = (
        f'echo "$1" >> {tmp_path}/calls; case "$*" in *status*) exec sleep 100;; *) echo main; echo origin/main;; esac'
    )
    monkeypatch.setenv("PATH", f"{write_script(tmp_path / 'bin/git', git_script).parent}:{os.environ['PATH']}")
    assert render_with_retries(build_payload(1000), "git", "(main → origin)") == "(main → origin)"
    assert set((tmp_path / "calls").read_text().split()) == {"--no-optional-locks"}


@pytest.mark.parametrize(
    ("segment", "fields", "expected"),
    [
        ("limits", {"rate_limits": {"five_hour": {"used_percentage": 38.2}}}, "5h 38%"),
        ("name", {"session_name": "Tax fix"}, "Tax fix"),
        ("effort", {"effort": {"level": "high"}}, "effort high"),
        ("vim", {"vim": {"mode": "INSERT"}}, "INSERT"),
        ("agent", {"agent": {"name": "reviewer"}}, "agent reviewer"),
        ("worktree", {"worktree": {"name": "tax"}}, "worktree tax"),
        ("lines", {"cost": {"total_lines_added": 7, "total_lines_removed": 2}}, "+7 -2"),
        ("pr", {"pr": {"number": 8, "url": "https://x.example/8"}}, "\x1b]8;;https://x.example/8\x07PR #8\x1b]8;;\x07"),
        ("pr", {"pr": {"number": 8, "url": "https://x.example/\x07\x1b[2J"}}, "PR #8"),
    ],
)
def test_segment_is_shown_only_if_its_field_is_present(segment, fields, expected):
    assert run_shim(build_payload(40_000, **fields), "--segments", segment) == expected
    assert run_shim(build_payload(40_000), "--segments", f"{segment},steering,lock,context") == "ctx 10% · 40.0k/400k"


def test_segment_order_row_break_and_ascii_option():
    shim_input = build_payload(40_000, cost={"total_cost_usd": 2}, session_name="café")
    assert run_shim(shim_input, "--segments", "cost,model,/,context") == "💰$2.00 Opus\nctx 10% · 40.0k/400k"
    assert run_shim(shim_input, "--segments=cost,context,name", "--ascii") == "$2.00 | ctx 10% | 40.0k/400k | caf?"


@pytest.mark.parametrize("columns", [7, 20, 33, 60, 80])
def test_line_fits_width_and_keeps_context_percentage(home, columns):
    record_payloads(home, build_payload(30_000))
    shim_input = build_payload(40_000, "p2", session_name="購物車的稅金", prompt_cache=build_cache_counters(2))
    line = run_shim(shim_input, "--segments", "name,default", COLUMNS=str(columns))
    assert "ctx 10%" in line
    assert measure_width(line) <= columns
    assert measure_width("購物車") == 6


@pytest.mark.parametrize("columns", ["0", "", "wide", "-5"])
def test_unknown_width_drops_no_parts(columns):
    assert run_shim(build_payload(40_000), COLUMNS=columns) == "ctx 10% · 40.0k/400k"


def build_subagent_payload(columns):
    task = {
        "id": "a1",
        "agentType": "Explore",
        "description": "Find\nthe \x1b[31mcallers of total",
        "status": "running",
    }
    task |= {"tokenCount": 50_000, "contextWindowSize": 200_000, "tokenSamples": [10_000, 30_000, 50_000]}
    return {"session_id": SESSION_ID, "columns": columns, "tasks": [task, {"id": "a2", "status": "pending"}]}


def test_subagent_payload_is_recorded_without_output(home):
    assert run_shim(build_subagent_payload(80), "--subagents") == ""
    assert json.loads(Path(home.get_feed_path(SESSION_ID)).read_text())["kind"] == "subagents"


def test_rows_option_prints_agent_rows():
    row = json.loads(run_shim(build_subagent_payload(80), "--subagents", "--rows"))
    assert row == {"id": "a1", "content": "Explore: Find the callers of total · ctx 25% · 50.0k/200k · ▂▅█"}
    assert (
        json.loads(run_shim(build_subagent_payload(24), "--subagents", "--rows"))["content"]
        == "Explore: Find… · ctx 25%"
    )


def test_preview_runs_without_claude_code_and_leaves_no_files(home):
    assert run_tui("preview", "--segments", "model,vim,steering").strip() == "Opus · NORMAL · 🚦×3"
    assert "amplihack" in run_tui("preview")
    assert "unknown segment weather. The segments are context," in run_tui(
        "preview", "--segments", "weather", exit_code=1
    )
    assert not os.path.exists(home.data_directory)


def test_nearly_exhausted_quota_shows_reset_time():
    resets_at = time.time() + 60
    line = run_shim(
        build_payload(1, rate_limits={"five_hour": {"used_percentage": 92, "resets_at": resets_at}}),
        "--segments=limits",
    )
    assert line.startswith("5h 92% until ")
    assert line.endswith(time.strftime("%H:%M", time.gmtime(resets_at)))


@pytest.mark.parametrize(
    ("selection", "used_percentages", "expected"),
    [
        ("default", {"five_hour": 59, "seven_day": 12}, []),
        ("default", {"five_hour": 59, "seven_day": 60}, ["week 60%"]),
        ("default", {"five_hour": 100, "seven_day": 61}, ["5h 100%", "week 61%"]),
        ("default", {"spend_limit": 90}, []),
        ("default,limits", {"five_hour": 10, "seven_day": 61}, ["5h 10%", "week 61%"]),
        ("context,cache", {"five_hour": 90}, []),
    ],
)
def test_default_line_has_subscription_quotas_from_60_percent(selection, used_percentages, expected):
    quotas = {name: {"used_percentage": used} for name, used in used_percentages.items()}
    line = run_shim(build_payload(40_000, rate_limits=quotas), "--segments", selection)
    assert line.split(" · ") == ["ctx 10%", "40.0k/400k", *expected]
