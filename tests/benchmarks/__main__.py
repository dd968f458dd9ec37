"""Times every feature through each interface, on inputs generated from a random seed: python -m tests.benchmarks

It builds and installs a wheel, and measures the installed programs. Linux only.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks import alerts, client_pane, commands, pane, peers, status_line
from tests.benchmarks.harness import BenchmarkContext

GROUPS = frozendict(
    shim=status_line.measure_shim,
    plugin=status_line.measure_plugin_hook,
    alerts=alerts.measure_alert_checks,
    report=commands.measure_report,
    sessions=commands.measure_session_list,
    usage=commands.measure_usage_commands,
    limits=commands.measure_limits,
    first_frame=pane.measure_first_frame,
    pane=pane.measure_interaction,
    client_pane=client_pane.measure_client_pane,
    details=pane.measure_detail_views,
    index=pane.measure_index_screens,
)
OFFLINE_PREFIX = ("unshare", "--net", "--map-root-user")


def install_wheel(directory):
    """Install the project into a new virtual environment in `directory`, and return its bin directory.

    pip is upgraded first, because the launchers that old versions write import `re`.
    """
    ignore = shutil.ignore_patterns(".*", "build", "*.egg-info")
    source_directory = shutil.copytree(Path(__file__).parents[2], directory / "source", ignore=ignore)
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    for package in ("pip", source_directory):
        subprocess.run([directory / "venv/bin/pip", "install", "-qU", package], check=True, capture_output=True)
    return directory / "venv/bin"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=GROUPS)
    parser.add_argument("--peers", type=Path, metavar="DIRECTORY", help="install the peers here, and compare")
    parser.add_argument("--huge", action="store_true", help="add a 1 GB transcript, and 1,700 sessions")
    parser.add_argument("--history", action="append", type=Path, metavar="PROJECTS", help="also time a copy of these")
    parser.add_argument("--installed", type=Path, metavar="BIN", help="measure the programs in this directory")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    return parser.parse_args()


def main():
    options = parse_arguments()
    status_line_peers = peers.install_status_lines(options.peers.resolve()) if options.peers else {}
    usage_peers = peers.install_usage_tools(options.peers.resolve()) if options.peers else {}
    with tempfile.TemporaryDirectory() as directory:
        if not options.installed:  # installation needs the network, so measure in a second process that has none
            arguments = [*sys.argv[1:], "--installed", install_wheel(Path(directory))]
            command = [*OFFLINE_PREFIX, sys.executable, "-m", "tests.benchmarks", *arguments]
            sys.exit(subprocess.run(command, check=False).returncode)
        print(f"seed {options.seed}, Python {sys.version.split()[0]}, {os.cpu_count()} cores")
        context = BenchmarkContext(directory, options.installed.resolve(), options, status_line_peers, usage_peers)
        for group in options.only or GROUPS:
            GROUPS[group](context)


if __name__ == "__main__":
    main()
