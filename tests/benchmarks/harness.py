"""The context that all benchmark groups share, and functions that measure a command and print a result."""

import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

JSON_LOADS_SCRIPT = """
import json, sys
for path in sys.argv[1:]:
    for line in open(path, "rb"):
        json.loads(line)
"""


class BenchmarkContext:
    """The paths of the programs under test, the command-line options, and the peers' commands by name."""

    def __init__(self, temporary_directory, bin_directory, options, status_line_peers, usage_peers):
        self.temporary_directory, self.seed, self.options = temporary_directory, options.seed, options
        self.status_line_peers, self.usage_peers = status_line_peers, usage_peers
        names = ("python", "ctxlens-statusline", "ctxlens-tui", "ctxlens-hook")
        self.python, self.shim, self.tui, self.hook = (str(bin_directory / name) for name in names)

    def create_home_directory(self):
        return Path(tempfile.mkdtemp(dir=self.temporary_directory))


def print_result(label, value, comparison=""):
    print(f"{label:<62}{value:>22}  {comparison}", flush=True)


def format_ms(seconds):
    return f"{1000 * seconds:.1f} ms" if seconds < 0.1 else f"{1000 * seconds:.0f} ms"


def build_environment(home_directory):
    return {"HOME": str(home_directory), "PATH": os.environ["PATH"], "TERM": "xterm-256color", "LANG": "C.UTF-8"}


def run_command(command, home_directory, stdin=b""):
    """Run `command` with `home_directory` as its HOME and working directory. Return stdout."""
    env = build_environment(home_directory)
    return subprocess.run(command, input=stdin, env=env, cwd=home_directory, capture_output=True, check=True).stdout


def measure_seconds(command, home_directory, stdin=b""):
    """Run `command` once and return its wall-clock time."""
    started_at = time.perf_counter()
    run_command(command, home_directory, stdin)
    return time.perf_counter() - started_at


def measure_peak_megabytes(command, home_directory):
    """Return the peak PSS of `command` and its child processes together, which counts shared pages once."""
    peak_bytes, env = 0, build_environment(home_directory)
    with psutil.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as parent:
        while parent.poll() is None:
            with suppress(psutil.Error):
                total_bytes = sum(process.memory_full_info().pss for process in (parent, *parent.children()))
                peak_bytes = max(peak_bytes, total_bytes)
            time.sleep(0.01)
    return peak_bytes / 2**20
