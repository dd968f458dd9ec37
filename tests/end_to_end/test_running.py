"""Three real clients in three states, as the pane and the command line show them."""

import json
import os
import signal
from pathlib import Path

from tests.support.claude import ClaudeClient, requires_claude
from tests.support.commands import run_sessions, run_tui, wait_until

pytestmark = requires_claude


def get_states():
    return [(row["state"], row["waiting_for"]) for row in run_sessions("--running").values()]


def test_three_clients_in_three_states(api, tmux, home):
    idle, busy, waiting = (ClaudeClient(tmux, api, flags=flags) for flags in ("", "--allowedTools Bash", ""))
    idle.run_turn("say hello")
    os.mkfifo("pipe")  # reading it blocks until the test ends
    busy.submit_text("run cat pipe")
    waiting.submit_text("run touch marker")
    waiting.wait_for_output("Do you want")
    wait_until(lambda: get_states() == [("waiting", "permission prompt"), ("busy", None), ("idle", None)], get_states)
    assert run_tui("sessions", "--format", "line").startswith("3 running · 1 waiting · ▲ shop · ")

    lens = tmux("split-window", "-t", idle.pane, "-h", "-l", "100", "-P", "-F", "#{pane_id}", "ctxlens-tui")
    assert "needs permission" in tmux.wait_for_text(lens, "w go there")
    decoy = tmux(
        "new-window",
        "-t",
        tmux("display-message", "-p", "-t", waiting.pane, "#{session_id}:"),
        "-P",
        "-F",
        "#{pane_id}",
    )
    tmux("send-keys", "-t", lens, "w")
    wait_until(lambda: tmux("display-message", "-p", "-t", waiting.pane, "#{window_active}") == "1", lambda: decoy)

    tmux("send-keys", "-t", lens, "s")
    rows = tmux.wait_for_text(lens, "3 running · 1 waiting").splitlines()[2:5]
    assert [row[:20].strip() for row in rows] == ["▲ needs permission", "● working", "○ idle"]
    tmux("send-keys", "-t", waiting.pane, "Enter")
    wait_until(lambda: tmux.capture_pane(lens).count("○ idle") == 2, lambda: tmux.capture_pane(lens))

    state_paths = list(Path(home.claude_directory, "sessions").glob("*.json"))
    states = [json.loads(path.read_text()) for path in state_paths]
    os.kill(next(state["pid"] for state in states if state["tmux"].endswith(idle.pane)), signal.SIGKILL)
    tmux.wait_for_text(lens, "2 running")
    assert all(path.exists() for path in state_paths)
    Path("pipe").write_text("")
