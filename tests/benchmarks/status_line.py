"""Benchmarks of the programs that Claude Code runs: the shim and the plugin's hook."""

import json
import shutil
import statistics
import time
from pathlib import Path

from tests.benchmarks import inputs
from tests.benchmarks.harness import format_ms, measure_seconds, print_result, run_command
from tests.support.payloads import build_turn_event

SHIM_WARMUP_COUNT = 20
SHIM_RUN_COUNT = 40
HOOK_RUN_COUNT = 20
BASELINE = 'python -c "import json"'
DEFAULT_LINE = "default line"
CREATE_REPOSITORY = "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a"


def measure_shim(context):
    home_directory = context.create_home_directory()
    session = inputs.create_session(home_directory, context.seed, min_megabytes=20)
    project_directory = shutil.copytree(Path(__file__).parents[2] / "feeds", home_directory / "project")
    run_command(["sh", "-c", f"cd project && {CREATE_REPOSITORY}"], home_directory)
    payload = inputs.encode_payload(session, project_directory)
    basic_commands = {BASELINE: [context.python, "-c", "import json"], DEFAULT_LINE: [context.shim]}
    all_commands = {
        **basic_commands,
        "every segment": [context.shim, "--segments", "full"],
        "next": [context.shim, "--segments", "default,next"],
        "--wrap": [context.shim, "--wrap", "echo mine"],
        **context.status_line_peers,
    }
    for line_count, commands in ((100_000, basic_commands), (20_000, basic_commands), (1, all_commands)):
        inputs.resize_feed(session, line_count)
        medians = _measure_status_lines(commands, session, home_directory, payload)
        for name, seconds in medians.items():
            if name in context.status_line_peers:
                comparison = f"{seconds / medians[DEFAULT_LINE]:.1f}x ours"
            else:
                comparison = f"{seconds / medians[BASELINE]:.2f}x baseline"
            print_result(f"shim, feed of {line_count:,}: {name}", format_ms(seconds), comparison)


def _measure_status_lines(commands, session, home_directory, payload):
    """Return the median seconds of each of `commands`, by name."""
    times_by_name = {name: [] for name in commands}
    # The runs are interleaved, so that changes in system load affect all commands equally.
    for _ in range(SHIM_WARMUP_COUNT + SHIM_RUN_COUNT):
        for name, command in commands.items():
            if "unchanged" not in name:  # in a real session the transcript grows between calls
                session.add_prompt()
            times_by_name[name].append(measure_seconds(command, home_directory, payload))
    return {name: statistics.median(times[SHIM_WARMUP_COUNT:]) for name, times in times_by_name.items()}


def measure_plugin_hook(context):
    home_directory = context.create_home_directory()
    session = inputs.create_session(home_directory, context.seed, min_requests=100)
    hook_input = json.dumps(build_turn_event() | {"session_id": session.id}).encode()
    commands = {
        BASELINE: [context.python, "-c", "import json"],
        "turn": [context.hook, "turn"],
        "catch-up": [context.hook, "catch-up"],
    }
    times_by_name = {name: [] for name in commands}
    for _ in range(HOOK_RUN_COUNT):
        for name, command in commands.items():
            times_by_name[name].append(measure_seconds(command, home_directory, hook_input))
            if name == "catch-up":
                time.sleep(0.1)  # let its background process start
    baseline_seconds = statistics.median(times_by_name.pop(BASELINE))
    for name, times in times_by_name.items():
        seconds = statistics.median(times)
        print_result(f"ctxlens-hook {name}", format_ms(seconds), f"{seconds / baseline_seconds:.2f}x baseline")
    time.sleep(4)  # let the background processes exit
