"""Tests of the `report` command, and of how the command line resolves its first argument."""

import csv
import io
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.feeds import text
from tests.support.commands import TUI_PATH, run_report, run_tui, write_file
from tests.support.payloads import build_payload
from tests.support.sessions import record_payloads


@pytest.fixture
def main_session(home):
    return scenarios.build_main_session(home, time.time(), scenarios.create_plan(time.time(), 50))


def test_json_report_has_expected_keys(main_session):
    result = run_report()
    nested_objects = {
        "limit": (result["limit"], "tokens source"),
        "growth": (result["growth"], "last average over"),
        "headroom": (result["headroom"], "tokens turns turns_low turns_high"),
        "items": (result["items"][0], "category label tokens tool_use_id"),
        "turns": (result["turns"][0], "used growth requests"),
        "cache": (result["cache"], "hit_ratio requests misses"),
        "misses": (result["cache"]["misses"][0], "at causes tokens usd detail"),
        "subagents": (result["subagents"][0], "id status tokens"),
        "rate_limits": (result["rate_limits"]["five_hour"], "used_percentage resets_at"),
    }
    for name, (fields, expected_keys) in nested_objects.items():
        assert fields.keys() >= set(expected_keys.split()), name
    top_level_values = [result[key] for key in ("session_id", "model", "used", "window", "model_window", "compactions")]
    assert top_level_values == [main_session.id, "claude-opus-5-6", main_session.used, 400_000, 1_000_000, []]
    token_counts = [item["tokens"] for item in result["items"]]
    assert token_counts == sorted(token_counts, reverse=True)


def test_markdown_has_same_metrics_as_text_without_private_text(main_session):
    plain_text, markdown = run_tui("report"), run_tui("report", "--format", "markdown")
    for expected in ("of 400k used", "367k, where auto-compact runs (default)", "idle 7m, past the 5m cache"):
        assert expected in plain_text
        assert expected in markdown
    for private_text in ("Fix tax rounding", "npm run build", "round_total"):
        assert private_text in plain_text
        assert private_text not in markdown.replace("\\", "")
    assert "| 21.5k | 5 | Read package-lock.json |" in markdown


def test_turn_report_shows_prompt_and_what_the_turn_added(main_session):
    turn = run_report()["turns"][4]
    turn_section, items_section = run_tui("report", "--turn", "5").split("\n\n")[1:3]
    assert re.search(r"prompt +Did a dependency change how decim", turn_section)
    assert re.search(rf"added +\+{text.format_tokens(turn['growth'])} tokens\n· files read +\+21\.5k", turn_section)
    assert "21.5k  Read package-lock.json" in items_section
    assert "src/cart.py" not in items_section
    stored_files = [path for path in Path(main_session.home.data_directory).rglob("*") if path.is_file()]
    assert stored_files
    assert not any(b"Did a dependency" in path.read_bytes() for path in stored_files)


def test_markdown_lists_turns_without_prompts(main_session):
    rows = run_tui("report", "--format", "markdown").partition("### Turns\n\n")[2].partition("\n\n")[0].splitlines()[2:]
    cells = [row.strip("| ").split(" | ") for row in rows]
    expected = [
        (str(turn["number"]), str(turn["requests"]), text.format_tokens(turn["used"])) for turn in run_report()["turns"]
    ]
    assert [(row[0], row[2], row[4]) for row in cells] == expected
    assert [row[0] for row in cells if row[-1] == "cache miss"] == ["6", "9"]
    turn_report = run_tui("report", "--format", "markdown", "--turn", "5")
    assert "| · files read | +21.5k |" in turn_report
    assert "dependency" not in turn_report


def test_text_report_labels_source_without_a_note(main_session):
    os.remove(main_session.home.get_feed_path(main_session.id))
    report = run_tui("report", main_session.id)
    assert "13 turns · transcript only" in report
    assert "are assumed" not in report
    assert "MCP tools" in report


def test_csv_has_one_row_per_request(main_session):
    rows = list(csv.DictReader(io.StringIO(run_tui("report", "--format", "csv"))))
    result = run_report()
    assert (len(rows), int(rows[-1]["used"])) == (result["cache"]["requests"], result["used"])
    assert [row["miss_causes"] for row in rows if row["miss_causes"]] == ["ttl_expired_5m", "tools_changed"]


def test_session_resolves_by_id_prefix_or_file_path(main_session):
    arguments = (main_session.id[:4].upper(), main_session.transcript, main_session.home.get_feed_path(main_session.id))
    assert [run_report(argument)["categories"] for argument in arguments] == [run_report()["categories"]] * 3


def test_unknown_or_ambiguous_session_lists_candidates(home):
    assert "no session has been recorded yet" in run_tui("report", exit_code=1)
    record_payloads(home, *(build_payload(1000, session_id=name) for name in ("ab1", "ab2", "cd3")))
    ambiguous_error, unknown_error = run_tui("report", "ab", exit_code=1), run_tui("zz", exit_code=1)
    assert all(expected in ambiguous_error for expected in ("2 sessions start with", "ab1", "ab2"))
    assert "cd3" not in ambiguous_error
    assert all(expected in unknown_error for expected in ("no session starts with 'zz'", "cd3"))
    assert "no such file" in run_tui("report", "gone.jsonl", exit_code=1)
    assert "neither a feed nor a transcript" in run_tui("report", write_file("notes.txt", "hello\n"), exit_code=1)
    assert "Invalid value for '--format'" in run_tui("report", "--format", "xml", exit_code=2)


@pytest.mark.parametrize("command", ["report", "sessions"])
def test_closed_pipe_prints_no_error(main_session, command):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    assert subprocess.run([TUI_PATH, command], stdout=write_fd, stderr=subprocess.PIPE).stderr == b""
    os.close(write_fd)


@pytest.mark.parametrize(
    ("argument", "suggestion"), [("reprot", "report"), ("session", "sessions"), ("help", "--help")]
)
def test_mistyped_command_gets_suggestion(argument, suggestion):
    assert f"Did you mean `ctxlens-tui {suggestion}`?" in run_tui(argument, exit_code=2)


def test_pane_requires_terminal():
    assert "`ctxlens-tui report` prints the same figures" in run_tui(exit_code=1)


def test_version_and_shell_completion(main_session):
    assert run_tui("--version").startswith("ctxlens-tui 0.")
    completion_env = {"_CTXLENS_TUI_COMPLETE": "bash_complete", "COMP_CWORD": "2"}
    assert (
        run_tui(COMP_WORDS=f"ctxlens-tui report {main_session.id[:2]}", **completion_env)
        == f"plain,{main_session.id}\n"
    )
