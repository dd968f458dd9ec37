"""Run the real Claude Code in tmux against a mock API, with the installed shim and the pane.

CTXLENS_TEST_CLAUDE is the path of its binary.
"""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from ctxlens_tui.app.demo.plan import Plan
from ctxlens_tui.app.demo.session_builder import generate_filler
from ctxlens_tui.feeds import text
from tests.support.claude import API_KEY, ClaudeClient, requires_claude
from tests.support.commands import read_file_tree, run_report, run_spend, run_tui, wait_until, write_file

pytestmark = requires_claude


def test_status_line_and_pane_follow_session(claude, tmux):
    claude.submit_text("/ctxlens")
    (ctxlens_pane,) = wait_until(lambda: tmux.list_panes()[1:], lambda: tmux.capture_pane(claude.pane))
    tmux.wait_for_text(ctxlens_pane, "waiting for the first response")
    assert claude.api.request_count == 0
    first_tokens, second_tokens = claude.run_turn("say hello"), claude.run_turn("read cart.py")
    percent = text.compute_percent(second_tokens, 400_000)
    growth = f"{text.format_token_delta(second_tokens - first_tokens)} last turn"
    assert "mine too" in claude.wait_for_output(f"ctx {percent}% · {text.format_tokens(second_tokens)}/400k · {growth}")
    for expected in (
        f"{text.format_tokens(second_tokens)} of 400k · {percent}%",
        growth,
        "Read cart.py",
        "memory files",
        "367k",
        "○ idle",
    ):
        tmux.wait_for_text(ctxlens_pane, expected)

    claude.api.cache.clear()
    claude.run_turn("say again")
    claude.wait_for_output("miss: the server dropped the cache")
    tmux.wait_for_text(ctxlens_pane, "the server dropped the cache")

    claude.submit_text("/compact")
    claude.wait_for_output("ctx waiting for the next response")
    tmux.wait_for_text(ctxlens_pane, "waiting for the next response")
    tmux.wait_for_text(ctxlens_pane, f"{text.format_tokens(claude.run_turn('say after'))} of 400k")

    claude.submit_text("/clear")
    tmux.wait_for_text(ctxlens_pane, "waiting for the first response")
    tmux.wait_for_text(ctxlens_pane, f"{text.format_tokens(claude.run_turn('say anew'))} of 400k")
    assert "fault" not in run_tui("doctor")
    claude.submit_text("/exit")
    tmux.wait_for_text(ctxlens_pane, "○ ended")


def test_engine_limit_follows_autocompact_flag_and_pane_toggles(api, tmux):
    claude = ClaudeClient(tmux, api, flags="--autocompact 170k")
    claude.submit_text("say hello")
    claude.wait_for_output("Done with hello.")
    wait_until(lambda: run_report()["limit"]["source"].startswith("Claude Code's own"))
    assert run_report()["window"] == 170_000
    assert (run_report()["limit"]["tokens"], run_report()["limit"]["estimated"]) == (137_000, False)
    for pane_count in (2, 1):
        claude.submit_text("/ctxlens")
        wait_until(lambda pane_count=pane_count: len(tmux.list_panes()) == pane_count)
    claude.submit_text("say again")
    claude.wait_for_output("Done with again.")
    claude.wait_for_output("limit 137k (Claude Code's own)")
    assert (api.request_count, b"ctxlens" in api.last_request.replace(b"ctxlens-", b"")) == (2, False)


def test_subscribers_percentages_add_up_to_the_meters(api, tmux, monkeypatch):
    api.plan = Plan(0.04)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", API_KEY)
    claude = ClaudeClient(tmux, api)
    for number in range(4):
        write_file(f"part{number}.py", generate_filler(12_000))
        claude.run_turn(f"read part{number}.py")
    claude.run_turn("say done")
    claude.submit_text("/exit")  # by which time the status line has had the last reading
    for since, meter in (("week", api.plan.week), ("reset", api.plan.five_hours)):
        result = run_spend("--since", since)
        assert (result["unit"], result["external_quota_percent"]) == ("quota", 0)
        assert result["quota_percent"] == pytest.approx(meter.percent, abs=1)


def run_print_mode(prompt, *flags):
    command = ["claude", "-p", prompt, "--model", "claude-opus-5-6", *flags]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=90)
    assert (result.stdout.strip(), result.stderr) == (f"Done with {prompt.split()[1]}.", "")


def test_print_mode_records_limit_and_categories_without_pane(api, home):
    run_print_mode("read cart.py", "--autocompact", "250k")
    (transcript,) = Path(home.projects_directory).glob("*/*.jsonl")
    wait_until(lambda: os.path.exists(home.get_digest_path(transcript.stem)))
    time.sleep(3)  # wait for the catch-up process that the SessionEnd hook started
    transcript.unlink()
    session_report = run_report()
    assert session_report["limit"]["tokens"] == 217_000
    assert session_report["limit"]["source"].partition(",")[0] == "Claude Code's own"
    assert session_report["used"] == api.input_tokens_by_prompt["read cart.py"]
    assert session_report["cost_estimated"] is False
    assert session_report["kinds"]["files read"] > 10_000 and session_report["categories"]["memory files"] > 1000


@pytest.mark.parametrize("is_in_settings", [True, False])
def test_client_compacts_at_percent_override(api, home, monkeypatch, is_in_settings):
    variables = {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": "150000", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE": "50"}
    if is_in_settings:
        write_file(".claude/settings.json", {"env": variables})
    else:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
    for index in range(8):
        write_file(f"part{index}.py", generate_filler(10_000))
        # Not `run_print_mode`: a compaction removes the prompt, which the mock's answer would repeat.
        command = ["claude", "-p", f"read part{index}.py", "--model", "claude-opus-5-6", "--continue"]
        subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=90, check=True)
        session_report = run_report()
        assert session_report["limit"]["tokens"] == 65_000
        assert session_report["limit"]["source"] == "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE=50"
        if session_report["compactions"]:
            break
    assert 65_000 <= session_report["compactions"][0]["before"] < 80_000


def test_missing_or_uninstalled_hook_shows_no_error(api, home, tmux):
    for path in read_file_tree(home.plugin_directory):
        write_file(path, path.read_text().replace("ctxlens-hook", "ctxlens-gone"))
    run_print_mode("say hello")
    claude = ClaudeClient(tmux, api)
    claude.run_turn("say again")
    assert not re.search("(?i)error|hook|plugin", claude.wait_for_output(""))
    assert "no longer exists" in run_tui("doctor", exit_code=1)
    run_tui("uninstall")
    new_pane = tmux("new-window", "-P", "-F", "#{pane_id}", "claude --permission-mode default")
    assert not re.search("(?i)error|hook|plugin|marketplace", tmux.wait_for_text(new_pane, "mine too"))


def test_subagent_row_shows_context_usage(claude):
    claude.submit_text("agent cart.py")
    wait_until(
        lambda: re.search(r"general-purpose: .* · ctx \d+% · ", claude.wait_for_output("")),
        lambda: claude.wait_for_output(""),
    )
    wait_until(lambda: [agent["status"] for agent in run_report()["subagents"]] == ["completed"])
    assert run_report()["subagents"][0]["tokens"] == pytest.approx(
        claude.api.input_tokens_by_prompt["slowly cart.py"], abs=50
    )


@pytest.mark.parametrize("claude", ["claude-opus-5-6", "claude-sonnet-5-6"], indirect=True)
def test_exact_count_sends_no_prompt_and_runs_no_hook(claude, home, tmp_path):
    used = claude.run_turn("read cart.py")
    claude.submit_text("/exit")
    wait_until(lambda: run_report()["status"] == "ended")
    (transcript,) = Path(home.projects_directory).glob("*/*.jsonl")
    before = (claude.api.request_count, transcript.read_bytes(), (tmp_path / "hooked").read_text())
    session_report = run_report("--exact")
    assert (session_report["counted"], sum(session_report["categories"].values())) == ("exact", used)
    assert session_report["categories"]["memory files"] == pytest.approx(len(generate_filler(1500)) * 2 / 7, rel=0.1)
    assert (claude.api.request_count, transcript.read_bytes(), (tmp_path / "hooked").read_text()) == before
