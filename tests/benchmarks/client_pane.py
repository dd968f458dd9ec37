"""Benchmarks of the process behind Claude Code's own pane, against the standalone pane in the same run."""

import json
import statistics
import time
from contextlib import suppress

from tests.benchmarks import inputs
from tests.benchmarks.harness import build_environment, format_ms, print_result, run_command
from tests.benchmarks.pane import ACTION_COUNT, CHART_TEXT, START_COUNT
from tests.benchmarks.terminal import IDLE_SECONDS, Terminal
from tests.support.client_pane import ClientPane

SIZES = ((66, 48), (200, 54))  # docked, and at full size
VIEW_KEYS = "234161" * (ACTION_COUNT // 6)
IDLE_DURATION_SECONDS = 20


def measure_client_pane(context):
    home_directory = context.create_home_directory()
    session = inputs.create_session(home_directory, context.seed, min_requests=100)
    _compare_first_frames(context, home_directory, session)
    for size in SIZES:
        _compare_keys(context, home_directory, session, size)
    with _open_pane(context, home_directory, session, SIZES[0]) as pane:
        pane.wait_for_text(CHART_TEXT)
        _read_until_idle(pane, 2)
        frame_count, deadline = 0, time.monotonic() + IDLE_DURATION_SECONDS
        with suppress(TimeoutError):
            while pane.read_message(deadline - time.monotonic()):
                frame_count += 1
        print_result(f"client pane, frames in {IDLE_DURATION_SECONDS} idle seconds", str(frame_count))


def _open_pane(context, home_directory, session, size):
    """Start the pane as the plugin does: ask `ctxlens-hook` for the command, then run it."""
    request = {"session_id": session.id, "surfaces": ["terminal"], "can_draw": True}
    reply = json.loads(run_command([context.hook, "command"], home_directory, json.dumps(request).encode()))
    return ClientPane(
        session.id, reply["open"]["argv"], build_environment(home_directory), columns=size[0], rows=size[1]
    )


def _compare_first_frames(context, home_directory, session):
    client_times, standalone_times = [], []
    for _ in range(START_COUNT):
        started_at = time.perf_counter()
        with _open_pane(context, home_directory, session, SIZES[0]) as pane:
            pane.wait_for_text("window")
            client_times.append(time.perf_counter() - started_at)
        with Terminal(inputs.build_pane_command(context, home_directory), home_directory, *SIZES[0]) as terminal:
            standalone_times.append(terminal.wait_for_text("window") - terminal.started_at)
    _print_comparison("client pane, first frame", client_times, standalone_times)


def _compare_keys(context, home_directory, session, size):
    with (
        _open_pane(context, home_directory, session, size) as pane,
        Terminal(inputs.build_pane_command(context, home_directory), home_directory, *size) as terminal,
    ):
        pane.wait_for_text(CHART_TEXT)
        terminal.wait_for_text(CHART_TEXT)
        terminal.wait_until_idle(1)
        latencies = [(_press_key(pane, key), terminal.press_key(key)) for key in "234561" + VIEW_KEYS]
    client_times, standalone_times = zip(*latencies[-len(VIEW_KEYS) :], strict=True)  # each view is built by then
    _print_comparison(f"client pane, key to frame, {size[0]}x{size[1]}", client_times, standalone_times)


def _press_key(pane, key):
    """Send `key` and return the seconds until its last frame."""
    _read_until_idle(pane, 0)
    started_at = time.perf_counter()
    pane.press_keys(key)
    pane.read_message()
    return _read_until_idle(pane, IDLE_SECONDS) - started_at


def _read_until_idle(pane, idle_seconds):
    """Read frames until there is none for `idle_seconds`. Return the timestamp of the last one."""
    last_frame_at = time.perf_counter()
    with suppress(TimeoutError):
        while pane.read_message(idle_seconds):
            last_frame_at = time.perf_counter()
    return last_frame_at


def _print_comparison(label, client_times, standalone_times):
    seconds = statistics.median(client_times)
    print_result(label, format_ms(seconds), f"{seconds / statistics.median(standalone_times):.2f}x the standalone pane")
