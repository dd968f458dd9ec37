"""`sessions --running`, and the state in the list of all sessions."""

import csv
import io
import os
import shutil
import subprocess
import sys
import time

import pytest

from ctxlens_tui.app.demo.session_builder import SessionBuilder
from tests.support.commands import TUI_PATH, run_sessions, run_tui, wait_until, write_file


@pytest.fixture
def sessions(home):
    """Return an ended session, and those of an idle, a busy and a waiting client. The last has no feed."""
    now, builders = time.time(), {}
    for seed, name in enumerate(("ended", "idle", "busy", "waiting")):
        builders[name] = SessionBuilder(
            home, now - 7200 - seed, seed=seed, project=f"/work/{name}", feed=name != "waiting"
        )
        for _ in range(3):
            builders[name].add_turn(builders[name].build_read_call("cart.py", 20_000))
    builders["idle"].record_client_state("idle", now - 7000)
    builders["busy"].record_client_state("busy", now - 200)
    builders["waiting"].record_client_state("waiting", now - 130, waitingFor="permission prompt", name="refunds")
    return builders


def test_json_and_csv_have_the_state(sessions):
    rows = run_sessions()
    assert {
        name: [rows[session.id][key] for key in ("status", "state", "waiting_for")]
        for name, session in sessions.items()
    } == {
        "ended": ["ended", None, None],
        "idle": ["idle", "idle", None],
        "busy": ["idle", "busy", None],
        "waiting": ["idle", "waiting", "permission prompt"],
    }
    csv_rows = csv.DictReader(io.StringIO(run_tui("sessions", "--running", "--format", "csv")))
    assert [(row["state"], row["waiting_for"]) for row in csv_rows] == [
        ("waiting", "permission prompt"),
        ("busy", ""),
        ("idle", ""),
    ]


def test_running_json_is_a_subset_of_all_sessions(sessions):
    for _ in range(2):  # first with no index, then with rows that are out of date
        running = run_sessions("--running")
        assert running == {key: row for key, row in run_sessions().items() if key != sessions["ended"].id}
        assert all(row["cost_usd"] and row["turns"] for row in running.values())
        sessions["busy"].add_turn()


def test_fork_is_not_charged_for_its_parent(home, sessions):
    run_sessions("--running")
    fork = SessionBuilder(home, time.time(), seed=9, project="/work/ended", feed=False)
    shutil.copy(sessions["ended"].transcript, fork.transcript)
    fork.record_client_state("idle", time.time())
    assert run_sessions("--running")[fork.id]["cost_usd"] == run_sessions()[fork.id]["cost_usd"]
    assert run_sessions("--running")[fork.id]["cost_usd"] != run_sessions()[sessions["ended"].id]["cost_usd"]


def test_warm_running_json_does_not_read_other_sessions(home, sessions):
    run_sessions()
    other = SessionBuilder(home, time.time() - 90_000, seed=9)
    other.add_turn()
    for _ in range(2):
        sessions["busy"].add_turn()
        assert run_sessions("--running")[sessions["busy"].id]["used"] == sessions["busy"].used
    assert not os.path.exists(home.get_digest_path(other.id))


def test_new_client_without_any_file_is_listed(home):
    session = SessionBuilder(home, time.time(), feed=False)
    session.record_client_state("idle", time.time())
    row = run_sessions("--running", "--project", "shop")[session.id]
    assert (row["project"], row["state"], row["cost_usd"]) == ("/work/shop", "idle", None)


def test_text_is_sorted_by_urgency(sessions):
    lines = [" ".join(line.split()) for line in run_tui("sessions", "--running").splitlines()]
    assert lines[0] == "state for session window turns left cache id"
    assert lines[1] == f"▲ needs permission 2m waiting · refunds {sessions['waiting'].id[:8]}"
    assert lines[2].startswith(f"● working 3m busy · {sessions['busy'].id[:8]} 2")
    assert lines[3].startswith("○ idle 1h56m idle")
    assert lines[4:] == ["", "3 running · 1 waiting"]
    assert run_tui("sessions", "--running", "--search", "busy").endswith("\n1 running\n")


def test_line_names_the_most_urgent_session(sessions):
    expected = "3 running · 1 waiting · ▲ waiting · refunds needs permission (2m)\n"
    assert run_tui("sessions", "--format", "line") == run_tui("sessions", "--running", "--format", "line") == expected


def test_nothing_is_running():
    assert run_tui("sessions", "--format", "line") == "\n"
    assert run_tui("sessions", "--running") == "No session is running.\n"


@pytest.mark.parametrize("output_format", ["text", "line"])
def test_state_formats_load_neither_the_index_nor_a_transcript(sessions, output_format):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "ctxlens_tui.app.cli",
        "sessions",
        "--running",
        "--format",
        output_format,
    ]
    imports = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stderr
    assert "discovery.running" in imports
    assert "feeds.index" not in imports
    assert "transcript.parser" not in imports


def test_name_stays_text_in_tmux_status_bar(home, tmux, tmp_path):
    name = "#[bold]#{pid} #(id)"
    SessionBuilder(home, time.time(), feed=False).record_client_state("waiting", time.time(), name=name)
    settings = ["status-right-length 120", "status-interval 1", f"status-right '#({TUI_PATH} sessions --format line)'"]
    config_path = write_file(tmp_path / "tmux.conf", "".join(f"set -g {setting}\n" for setting in settings))
    inner_socket = f"{tmux.socket_path}-inner"
    pane = tmux.start_session(f"env -u TMUX tmux -u -S {inner_socket} -f {config_path} new-session sh")
    try:
        wait_until(lambda: "1 running" in tmux.capture_pane(pane))
        assert f"shop · {name} needs input" in tmux.capture_pane(pane).splitlines()[-1]
    finally:
        subprocess.run(["tmux", "-S", inner_socket, "kill-server"], check=False)
