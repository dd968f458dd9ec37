"""Runs the installed programs in subprocesses, and writes and reads the files that they use."""

import json
import os
import subprocess
import sysconfig
import time
from pathlib import Path

SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))
SHIM_PATH, TUI_PATH, HOOK_PATH = (str(SCRIPTS_DIRECTORY / f"ctxlens-{name}") for name in ("statusline", "tui", "hook"))


def run_shim(payload, *arguments, colour=False, **env):
    """Run the shim on `payload`, a JSON value or raw bytes, and return the status line. Assert a clean exit."""
    data = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    colour_env = {} if colour else {"NO_COLOR": "1"}
    env = os.environ | colour_env | env
    process = subprocess.run([SHIM_PATH, *arguments], input=data, env=env, capture_output=True, timeout=60)
    assert (process.returncode, process.stderr) == (0, b"")
    return process.stdout.decode().removesuffix("\n")


def run_hook(event, event_data=None, exit_code=0, **env):
    """Run ctxlens-hook for `event` with `event_data` on stdin, assert its exit code, and return stdout."""
    data = json.dumps(event_data).encode()
    process = subprocess.run([HOOK_PATH, event], input=data, env=os.environ | env, capture_output=True, timeout=60)
    assert process.returncode == exit_code, process.stderr
    return process.stdout.decode()


def send_payloads(*payloads, **env):
    """Run the shim once for each of `payloads`, and return the last status line."""
    return [run_shim(payload, **env) for payload in payloads][-1]


def run_tui(*arguments, exit_code=0, stdin="", **env):
    """Run ctxlens-tui, assert its exit code, and return stdout, followed by stderr if `exit_code` is nonzero."""
    command = [TUI_PATH, *map(str, arguments)]
    process = subprocess.run(
        command, input=stdin, env=os.environ | env, capture_output=True, encoding="utf-8", timeout=90
    )
    assert process.returncode == exit_code, process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return process.stdout + process.stderr if exit_code else process.stdout


def run_report(*arguments, **env):
    """Run the `report` command and return its parsed JSON."""
    return json.loads(run_tui("report", *arguments, "--format", "json", **env))


def read_file_tree(directory):
    """Return the bytes of every file under `directory`, by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_file(path, content, mode=None):
    """Write `content`, as JSON unless it is str or bytes, and create the parent directories. Return the Path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    if mode:
        path.chmod(mode)
    return path


def write_script(path, body):
    """Write an executable shell script and return its Path."""
    return write_file(path, f"#!/bin/sh\n{body}\n", 0o755)


def read_start_ticks(process_id):
    """Return the start time of `process_id` as Claude Code records it on Linux."""
    return Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()[19]


def wait_until(condition, describe=str, timeout_seconds=60):
    """Poll `condition` until its result is truthy, and return that. On timeout, fail with `describe()`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s:\n{describe()}"
        time.sleep(0.02)
    return result


def run_sessions(*arguments, **env):
    """Run the `sessions` command and return its JSON rows by session id."""
    return {row["session_id"]: row for row in json.loads(run_tui("sessions", "--format", "json", *arguments, **env))}


def run_spend(*arguments, **env):
    """Run the `spend` command and return its parsed JSON. `arguments` can override `--since all`."""
    return json.loads(run_tui("spend", "--since", "all", "--format", "json", *arguments, **env))


def get_usd_by_name(usage_report):
    """Return the cost of each row in the JSON output of `spend`, by row name."""
    return {row["name"]: row["usd"] for row in usage_report["rows"]}
