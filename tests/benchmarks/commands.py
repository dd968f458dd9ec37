"""Benchmarks of the non-interactive commands: report, sessions, spend, limits, advise and what-if."""

import json
import os
import shutil
import statistics
import time
from collections import defaultdict
from pathlib import Path

from ctxlens_tui.app.demo.plan import Plan
from tests.benchmarks import inputs
from tests.benchmarks.harness import (
    JSON_LOADS_SCRIPT,
    format_ms,
    measure_peak_megabytes,
    measure_seconds,
    print_result,
    run_command,
)
from tests.support.commands import read_start_ticks
from tests.support.subscription import write_subscriber_history

LIMITS_SESSION_COUNT = 170
RUNNING_RUN_COUNT = 21
REPEAT_COUNT = 3  # the fastest run is reported
BASELINE = "json.loads loop"


def measure_report(context):
    for megabytes in (1, 100, 1000) if context.options.huge else (1, 100):
        _measure_report_without_feed(context, megabytes)
    home_directory = context.create_home_directory()
    inputs.create_session(home_directory, context.seed, min_megabytes=100)
    cold_seconds = measure_seconds([context.tui, "report"], home_directory)
    print_result("report, 100 MB with its feed, cold", format_ms(cold_seconds))
    for output_format in ("text", "json", "markdown", "csv"):
        warm_seconds = _measure_fastest_run([context.tui, "report", "--format", output_format], home_directory)
        print_result(f"report, 100 MB with its feed, warm, {output_format}", format_ms(warm_seconds))


def _measure_report_without_feed(context, megabytes):
    home_directory = context.create_home_directory()
    session = inputs.create_session(home_directory, context.seed, min_megabytes=megabytes, feed=False)
    command = [context.tui, "report", session.id, "--format", "json"]
    baseline_command = [context.python, "-c", JSON_LOADS_SCRIPT, session.transcript]
    run_command(command, home_directory)  # fills the operating system's page cache
    cold_times, baseline_times = [], []
    for _ in range(REPEAT_COUNT):
        inputs.delete_derived_data(home_directory)
        cold_times.append(measure_seconds(command, home_directory))
        baseline_times.append(measure_seconds(baseline_command, home_directory))
    warm_seconds = _measure_fastest_run(command, home_directory)
    inputs.delete_derived_data(home_directory)
    peak_megabytes = measure_peak_megabytes(command, home_directory)
    label, ratio = f"report, {megabytes} MB transcript", min(cold_times) / min(baseline_times)
    print_result(
        f"{label}, cold", f"{format_ms(min(cold_times))}, {peak_megabytes:.0f} MB", f"{ratio:.1f}x a {BASELINE}"
    )
    print_result(f"{label}, warm", format_ms(warm_seconds))
    shutil.rmtree(home_directory)


def measure_session_list(context):
    home_directory = context.create_home_directory()
    sessions = inputs.create_short_sessions(home_directory, context.seed)
    cold_times = []
    for _ in range(REPEAT_COUNT):
        inputs.delete_derived_data(home_directory)
        cold_times.append(measure_seconds([context.tui, "sessions"], home_directory))
    json_command = [context.tui, "sessions", "--format", "json"]
    warm_seconds = _measure_fastest_run(json_command, home_directory)
    row_count = len(json.loads(run_command(json_command, home_directory)))
    print_result(f"sessions, {row_count:,}, cold", format_ms(min(cold_times)))
    print_result(f"sessions, {row_count:,}, warm", format_ms(warm_seconds))
    _measure_running_sessions(context, home_directory, sessions)


def _measure_running_sessions(context, home_directory, sessions):
    for session, status in zip(sessions, ("idle", "waiting", "busy", "idle", "idle"), strict=False):
        session.record_client_state(status, time.time(), procStart=read_start_ticks(os.getpid()))
    payload = inputs.encode_payload(sessions[0], home_directory)
    commands = {name: [context.tui, "sessions", "--running", "--format", name] for name in ("line", "text", "json")}
    times_by_name = defaultdict(list)
    for _ in range(RUNNING_RUN_COUNT):
        for name, command in (commands | {"shim": [context.shim]}).items():
            times_by_name[name].append(measure_seconds(command, home_directory, payload))
    medians = {name: statistics.median(times) for name, times in times_by_name.items()}
    for name in commands:
        comparison = f"{medians[name] / medians['shim']:.1f}x the shim"
        print_result(f"sessions --running, 5 of {len(sessions):,}: {name}", format_ms(medians[name]), comparison)


def measure_usage_commands(context):
    for label, home_directory in inputs.generate_histories(context, include_huge=context.options.huge):
        transcripts = list(Path(inputs.build_app_paths(home_directory).projects_directory).rglob("*.jsonl"))
        megabytes = sum(path.stat().st_size for path in transcripts) / 1e6
        _compare_usage_commands(context, f"{label}, {megabytes:.0f} MB", home_directory, transcripts)
        shutil.rmtree(home_directory)


def _compare_usage_commands(context, label, home_directory, transcripts):
    commands = {
        "spend": [context.tui, "spend", "--since", "all"],
        "advise": [context.tui, "advise", "--since", "all"],
        "what-if": [context.tui, "what-if", "--since", "all", "--window", "200k"],
        BASELINE: [context.python, "-c", JSON_LOADS_SCRIPT, *transcripts],
        **context.usage_peers,
    }
    times_by_name = defaultdict(list)
    for _ in range(REPEAT_COUNT):  # interleaved, so that changes in system load affect all commands equally
        for name, command in commands.items():
            inputs.delete_derived_data(home_directory)
            shutil.rmtree(home_directory / ".cache", ignore_errors=True)  # the peers' caches
            for cache_state in ("cold", "warm", "warm"):
                times_by_name[f"{name}, {cache_state}"].append(measure_seconds(command, home_directory))
    baseline_seconds = min(times_by_name.pop(f"{BASELINE}, cold") + times_by_name.pop(f"{BASELINE}, warm"))
    print_result(f"{label}: {BASELINE}", format_ms(baseline_seconds))
    for name, times in times_by_name.items():
        print_result(f"{label}: {name}", format_ms(min(times)), f"{min(times) / baseline_seconds:.2f}x the loop")
    for name in ("spend", "advise"):
        inputs.delete_derived_data(home_directory)
        peak_megabytes = measure_peak_megabytes(commands[name], home_directory)
        print_result(f"{label}: {name}, cold, all processes", f"{peak_megabytes:.0f} MB")


def measure_limits(context):
    home_directory = context.create_home_directory()
    app_paths = inputs.build_app_paths(home_directory)
    write_subscriber_history(app_paths, Plan(weight_per_point=1), time.time(), LIMITS_SESSION_COUNT, 4 * 3600)
    run_command([context.tui, "spend"], home_directory)  # builds the index
    times_by_name = defaultdict(list)
    for _ in range(3 * REPEAT_COUNT):
        for name in ("spend", "limits"):
            times_by_name[name].append(measure_seconds([context.tui, name], home_directory))
    limits_seconds, spend_seconds = min(times_by_name["limits"]), min(times_by_name["spend"])
    label = f"limits, {LIMITS_SESSION_COUNT} sessions, warm"
    print_result(label, format_ms(limits_seconds), f"{limits_seconds / spend_seconds:.2f}x a warm spend")


def _measure_fastest_run(command, home_directory):
    return min(measure_seconds(command, home_directory) for _ in range(REPEAT_COUNT))
