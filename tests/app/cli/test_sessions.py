"""Tests of the `sessions` and `prune` commands."""

import csv
import io
import json
import os
import time

import pytest

from ctxlens_tui.app.demo import scenarios
from tests.support.commands import read_file_tree, run_report, run_tui, write_file
from tests.support.payloads import build_payload
from tests.support.sessions import ResumableSessionBuilder, record_payloads

DAY_SECONDS = 86_400


def list_session_rows(*arguments):
    return json.loads(run_tui("sessions", "--format", "json", *arguments))


@pytest.fixture
def recent_sessions(home):
    scenarios.build_recent_sessions(home, time.time())


def test_each_row_matches_its_session_report(recent_sessions):
    for row in list_session_rows():
        session_report = run_report(row["session_id"])
        for key in ("name", "used", "cost_usd"):
            assert row[key] == session_report[key], key
        assert (row["turns"], row["misses"]) == (len(session_report["turns"]), len(session_report["cache"]["misses"]))
    assert len(list(csv.DictReader(io.StringIO(run_tui("sessions", "--format", "csv"))))) == 9
    assert all(
        expected in run_tui("sessions") for expected in ("9 sessions · $", "lost to misses", "idle past the 5m cache")
    )


def test_search_project_and_sort_options(recent_sessions):
    assert [row["name"] for row in list_session_rows("--search", "API flaky")] == ["Fix the flaky webhook test"]
    assert [row["project"] for row in list_session_rows("--project", "api")] == ["/work/api"] * 3
    costs = [row["cost_usd"] for row in list_session_rows("--sort", "cost")]
    assert costs == sorted(costs, reverse=True)


def test_live_session_without_feed_is_listed_first(recent_sessions, home):
    assert len(list_session_rows()) == 9
    session_without_feed = ResumableSessionBuilder(home, time.time() - 30, seed=90, feed=False)
    session_without_feed.add_turn()
    session_without_feed.add_title("From the editor")
    first_row = list_session_rows()[0]
    assert (first_row["status"], first_row["name"], first_row["cost_estimated"]) == ("live", "From the editor", True)


def test_unreadable_feed_does_not_hide_other_sessions(recent_sessions, home):
    write_file(home.get_feed_path("junk"), b"\xff\0\n")
    write_file(home.get_feed_path("newer"), '{"v":9}\n')
    os.mkfifo(home.get_feed_path("pipe"))
    errors = {row["session_id"]: row["problem"] for row in list_session_rows()}
    assert len(errors) == 11
    assert "not JSON" in errors["junk"]
    assert "upgrade" in errors["newer"]


def create_old_session(home, age_days, seed):
    """Return a session whose transcript, feed and digest were last modified `age_days` ago."""
    session = ResumableSessionBuilder(home, time.time() - age_days * DAY_SECONDS, seed=seed)
    session.add_turn()
    run_report(session.id)
    for path in (session.transcript, home.get_feed_path(session.id), home.get_digest_path(session.id)):
        os.utime(path, (session.at, session.at))
    return session


def test_prune_lists_sessions_and_requires_confirmation(home):
    old, recent = create_old_session(home, 100, 1), create_old_session(home, 80, 2)
    data_files, claude_files = read_file_tree(home.data_directory), read_file_tree(home.claude_directory)
    for response in ("n\n", ""):
        output = run_tui("prune", stdin=response, exit_code=1)
        assert old.id in output
        assert recent.id not in output
        assert read_file_tree(home.data_directory) == data_files
    assert "Deleted 1," in run_tui("prune", "--older-than", "90d", stdin="y\n")
    assert {path.stem for path in read_file_tree(home.data_directory)} & {old.id, recent.id} == {recent.id}
    assert read_file_tree(home.claude_directory) == claude_files


def test_prune_skips_session_with_running_process(home):
    for name, pid in (("running", os.getpid()), ("gone", 99_999_999)):
        record_payloads(home, build_payload(1000, session_id=name), env={"CLAUDE_PID": str(pid)}, at=time.time() - 10)
    run_tui("prune", "--older-than", "0s", "--yes")
    assert os.listdir(home.feeds_directory) == ["running.jsonl"]


@pytest.mark.parametrize("age", ["3m", "90", "-1d", "soon"])
def test_prune_rejects_invalid_age(age):
    assert "such as 90d" in run_tui("prune", f"--older-than={age}", exit_code=2)
