"""Runs the user's `alerts.command` once for an alert, however many panes and clients raise that alert."""

import os
import subprocess
import sys
from contextlib import suppress

from ctxlens_tui.app.plugin.claims import JobClaims
from ctxlens_tui.app.shim import child
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.storage.paths import AppPaths

JOB_TYPE = "command"
TIMEOUT_SECONDS = 30


def claim_command(app_paths: AppPaths, claim_key: str) -> bool:
    """Return whether this process is to run the command for `claim_key`. True if the claim cannot be written."""
    with suppress(OSError):
        return JobClaims(app_paths, JOB_TYPE).claim_job(claim_key)
    return True


def build_environment(kind: str, message: str) -> dict[str, str]:
    """Return the command's environment. `message` is a variable, so that the shell cannot interpret it as code."""
    return os.environ | {"CTXLENS_ALERT": text.sanitize_line(message), "CTXLENS_ALERT_KIND": kind}


def start_detached(command: str, env: dict[str, str]) -> None:
    """Run `command` under a detached process that enforces TIMEOUT_SECONDS, so that the caller can exit at once."""
    creation_flags = 0
    if sys.platform == "win32":
        creation_flags = subprocess.CREATE_NO_WINDOW
    subprocess.Popen(
        [sys.executable, "-P", "-m", __spec__.name, command],
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        creationflags=creation_flags,
    )


if __name__ == "__main__":
    child.wait_for_process(child.start_process(child.build_shell_command(sys.argv[1])), TIMEOUT_SECONDS)
