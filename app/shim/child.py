"""Runs a child process with a timeout, and terminates its process group when the timeout expires."""

import os
import signal
import subprocess
import sys
import time
lazy import shutil

# This only bounds a hung command: Claude Code waits for a slow status line, and cancels it at the next update.
WRAP_TIMEOUT_SECONDS = 20.0
GRACE_PERIOD_SECONDS = 0.5


def build_shell_command(command: str) -> list[str]:
    """Return the argument list that runs `command` in the shell that Claude Code would use."""
    if sys.platform != "win32":
        return ["/bin/sh", "-c", command]
    bash = os.environ.get("CLAUDE_CODE_GIT_BASH_PATH") or shutil.which("bash")
    return [bash, "-c", command] if bash else ["powershell", "-NoProfile", "-Command", command]


def run_wrapped_command(command: str, payload: bytes) -> bytes:
    """Run the user's status-line `command` with `payload` on stdin. Return its stdout, or b"" if it cannot start."""
    try:
        process = start_process(build_shell_command(command), stdin=subprocess.PIPE, stderr=None)
    except OSError, ValueError:
        return b""

    def handle_sigterm(*_: object) -> None:
        terminate_process(process)
        os._exit(0)

    signal.signal(signal.SIGTERM, handle_sigterm)  # Claude Code cancels a run with SIGTERM
    output, _ = wait_for_process(process, WRAP_TIMEOUT_SECONDS, payload)
    return output


def start_process(
    command: list[str],
    *,
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
    stderr: int | None = subprocess.DEVNULL,
) -> subprocess.Popen[bytes]:
    """Start `command` in a new process group, with stdout piped."""
    return subprocess.Popen(
        command, cwd=cwd, env=env, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True
    )


def wait_for_process(
    process: subprocess.Popen[bytes], timeout_seconds: float, stdin: bytes | None = None
) -> tuple[bytes, int | None]:
    """Return the stdout and exit code of `process`. After `timeout_seconds`, terminate it; the code is then None."""
    try:
        output, _ = process.communicate(stdin, timeout=timeout_seconds)
    except subprocess.TimeoutExpired as error:
        output = error.output or b""
        # A process that has exited may have left a background child holding the pipe on purpose, so do not kill it.
        if process.poll() is None:
            terminate_process(process)
            return output, None
    return output, process.returncode


def terminate_process(process: subprocess.Popen[bytes]) -> None:
    """Terminate `process` and its descendants, unless it has already exited."""
    if process.returncode is not None:
        return
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
        process.kill()  # in case taskkill failed
    else:
        try:
            os.killpg(process.pid, signal.SIGTERM)  # before SIGKILL, so that it can remove locks and partial files
            deadline = time.monotonic() + GRACE_PERIOD_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.005)
            os.killpg(process.pid, signal.SIGKILL)
        except OSError:
            pass  # the process group no longer exists
