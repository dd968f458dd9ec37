"""Run the pane in a real tmux server and on a pseudo-terminal."""

import os
import pty
import select
import subprocess
import termios
import time

import pytest

from ctxlens_tui.feeds import text
from tests.support.commands import TUI_PATH, read_file_tree, run_tui, wait_until
from tests.support.sessions import ResumableSessionBuilder, build_bash_call


def create_session(home, tmux, pane, seed):
    session = ResumableSessionBuilder(home, time.time(), seed=seed)
    session.clock, session.extra_fields = time.time, {"session_name": f"number{seed}"}
    session.env = tmux.get_environment(pane) | {"CLAUDE_PID": tmux("display", "-p", "-t", pane, "#{pane_pid}")}
    session.add_turn(build_bash_call("ls", 10_000 * seed))
    return session


def test_toggle_binds_to_calling_pane_and_keeps_focus(home, tmux):
    caller = tmux.start_session()
    neighbour = tmux("split-window", "-d", "-P", "-F", "#{pane_id}", "sh")
    caller_session = create_session(home, tmux, caller, 1)
    create_session(home, tmux, neighbour, 2)
    tmux("send-keys", "-t", caller, "ctxlens-tui pane; echo opened$?", "Enter")
    tmux.wait_for_text(caller, "opened0")
    (ctxlens_pane,) = set(tmux.list_panes()) - {caller, neighbour}
    tmux.wait_for_text(ctxlens_pane, f"{text.format_tokens(caller_session.used)} of 400k")
    assert tmux("display", "-p", "#{pane_id}") == caller
    assert tmux("display", "-p", "-t", ctxlens_pane, "#{pane_width}") == "64"
    run_tui("pane", **tmux.get_environment(caller))
    assert tmux.list_panes() == [caller, neighbour]
    wait_until(lambda: os.path.exists(home.get_digest_path(caller_session.id)))


@pytest.mark.parametrize(
    ("side", "size", "expected_geometry"), [("left", "30%", "0 0 60 50"), ("below", "12", "0 38 200 12")]
)
def test_side_and_size_set_pane_geometry(tmux, side, size, expected_geometry):
    run_tui("pane", "--side", side, "--size", size, **tmux.get_environment(tmux.start_session()))
    assert expected_geometry in tmux.list_panes("#{pane_left} #{pane_top} #{pane_width} #{pane_height}")


def test_toggle_works_from_key_binding(tmux):
    tmux.start_session()
    for pane_count in (2, 1):
        tmux("run-shell", "ctxlens-tui pane --target #{pane_id}")
        assert len(tmux.list_panes()) == pane_count


def test_pane_command_outside_tmux_prints_instructions():
    assert "Open another terminal" in run_tui("pane", exit_code=1)


def test_browser_jumps_to_live_session(home, tmux):
    session_pane = tmux.start_session()
    create_session(home, tmux, session_pane, 1)
    ctxlens_pane = tmux("new-window", "-P", "-F", "#{pane_id}", TUI_PATH)
    tmux.wait_for_text(ctxlens_pane, "of 400k")
    tmux("send-keys", "-t", ctxlens_pane, "s")
    tmux.wait_for_text(ctxlens_pane, "1 running")
    tmux("send-keys", "-t", ctxlens_pane, "w")
    wait_until(lambda: tmux("display", "-p", "#{pane_id}") == session_pane)


def test_demo_runs_and_leaves_no_files(tmux, tmp_path):
    (tmp_path / "scratch").mkdir()
    pane = tmux.start_session(f"TMPDIR={tmp_path}/scratch ctxlens-tui demo; echo ended$?; sleep 100")
    tmux.wait_for_text(pane, "109k of 400k")
    wait_until(lambda: "109k of" not in tmux.capture_pane(pane))
    tmux("send-keys", "-t", pane, "q")
    tmux.wait_for_text(pane, "ended0")
    assert read_file_tree(tmp_path) == {}


def test_pane_rejects_non_terminal_stdin(tmux):
    tmux.wait_for_text(tmux.start_session("ctxlens-tui < /dev/null; sleep 100"), "the pane needs a terminal")


def test_pane_exits_when_terminal_closes_without_signal(shop):
    shop.add_turn()
    master_fd, slave_fd = pty.openpty()
    termios.tcsetwinsize(master_fd, (36, 64))
    with subprocess.Popen([TUI_PATH], stdin=slave_fd, stdout=slave_fd, stderr=slave_fd) as process:
        try:
            os.close(slave_fd)
            wait_until(lambda: select.select([master_fd], [], [], 0)[0] and b"400k" in os.read(master_fd, 2**16))
            os.close(master_fd)
            wait_until(lambda: process.poll() is not None, timeout_seconds=20)
        finally:
            process.kill()
