"""Tests `--wrap`, which runs the user's own status-line command."""

import json
import subprocess

import psutil
import pytest

from ctxlens_tui.app.shim import child
from tests.support.commands import SHIM_PATH, run_shim, wait_until
from tests.support.payloads import SESSION_ID, build_payload

EXPECTED_LINE = "ctx 10% · 40.0k/400k"


def has_exited(pid_file):
    try:
        return psutil.Process(int(pid_file.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_payload_is_recorded_then_forwarded_unchanged(home):
    payload_bytes = json.dumps(build_payload(40_000), indent=2).encode()
    assert (
        run_shim(payload_bytes, "--wrap", f"cat; echo; grep -c . {home.get_feed_path(SESSION_ID)}")
        == f"{payload_bytes.decode()}\n1\n{EXPECTED_LINE}"
    )


def test_wrapped_colour_is_preserved_then_reset():
    line = run_shim(build_payload(40_000), "--wrap", r"printf '\033[32mone\ntwo'")
    assert line == f"\x1b[32mone\ntwo\n\x1b[0m{EXPECTED_LINE}"


@pytest.mark.parametrize(("command", "output"), [("echo half; exit 3", "half\n"), ("no-such-program 2>&-", "")])
def test_failing_command_does_not_affect_line(command, output):
    assert run_shim(build_payload(40_000), "--wrap", command) == output + EXPECTED_LINE


def test_shim_waits_for_slow_command():
    assert run_shim(build_payload(40_000), "--wrap", "sleep 6; echo slow") == f"slow\n{EXPECTED_LINE}"


def test_hung_command_gets_sigterm_then_its_process_group_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "WRAP_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(child.signal, "signal", lambda *_: None)
    sigterm_ignoring_job = f"(trap '' TERM; sleep 100) & echo $! > {tmp_path}/pid"
    command = f"echo early; trap 'echo > {tmp_path}/cleaned_up' TERM; {sigterm_ignoring_job}; wait"
    assert child.run_wrapped_command(command, b"") == b"early\n"
    wait_until(lambda: has_exited(tmp_path / "pid"))
    assert (tmp_path / "cleaned_up").exists()


def test_sigterm_to_shim_terminates_wrapped_command(tmp_path):
    pid_file = tmp_path / "pid"
    command = f"cat >/dev/null; sleep 100 & echo $! > {pid_file}; wait"
    with subprocess.Popen([SHIM_PATH, "--wrap", command], stdin=subprocess.PIPE) as process:
        process.stdin.write(json.dumps(build_payload(40_000)).encode())
        process.stdin.close()
        wait_until(lambda: pid_file.exists() and pid_file.read_text())
        process.terminate()
    assert process.returncode == 0
    wait_until(lambda: has_exited(pid_file))


def test_subagents_mode_prints_only_wrapped_output():
    assert run_shim({"session_id": SESSION_ID, "tasks": []}, "--subagents", "--wrap", "echo rows") == "rows"
