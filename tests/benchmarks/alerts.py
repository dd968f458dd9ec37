"""Benchmarks of the plugin's alert check, which runs after a turn and when the user starts typing."""

import json
import statistics
import time

from ctxlens_tui.app.demo.plan import Plan
from tests.benchmarks import inputs
from tests.benchmarks.commands import LIMITS_SESSION_COUNT
from tests.benchmarks.harness import format_ms, measure_seconds, print_result, run_command
from tests.support.commands import write_file
from tests.support.subscription import write_subscriber_history

RUN_COUNT = 7


def measure_alert_checks(context):
    for megabytes in (1, 100):
        home_directory = context.create_home_directory()
        session = inputs.create_session(home_directory, context.seed, min_megabytes=megabytes)
        session.clock = None
        _measure_checks(context, f"{megabytes} MB session", home_directory, session)
    home_directory = context.create_home_directory()
    app_paths, plan = inputs.build_app_paths(home_directory), Plan(weight_per_point=1)
    sessions = write_subscriber_history(app_paths, plan, time.time() - 3600, LIMITS_SESSION_COUNT, 4 * 3600)
    _measure_checks(context, f"subscriber, {LIMITS_SESSION_COUNT} sessions", home_directory, sessions[-1])


def _measure_checks(context, label, home_directory, session):
    """Time both kinds of check, and `report`, each after a new turn of `session`, whose cache must have expired."""
    write_file(session.home.config_path, "[alerts]\ncold_tokens = 0")
    run_command([context.tui, "spend"], home_directory)  # builds the index, as the plugin's catch-up does
    check_command = [context.hook, "alerts"]
    alert_request, notice_request = (
        json.dumps({"session_id": session.id, "is_typing": is_typing}).encode() for is_typing in (False, True)
    )
    assert json.loads(run_command(check_command, home_directory, notice_request))["notice_variants"]
    runs = {
        "report": ([context.tui, "report", session.id], b""),
        "alert check": (check_command, alert_request),
        "cold-cache notice": (check_command, notice_request),
    }
    times_by_name = {name: [] for name in runs}
    for _ in range(RUN_COUNT):
        for name, (command, stdin) in runs.items():
            session.add_turn()
            times_by_name[name].append(measure_seconds(command, home_directory, stdin))
    baseline_seconds = statistics.median(times_by_name.pop("report"))
    for name, times in times_by_name.items():
        seconds = statistics.median(times)
        print_result(f"{name}, {label}", format_ms(seconds), f"{seconds / baseline_seconds:.2f}x a warm report")
