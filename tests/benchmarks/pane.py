"""Benchmarks of the pane, run on a pseudo-terminal."""

import os
import random
import shutil
import statistics
import time

from ctxlens_tui.feeds import text
from tests.benchmarks import inputs
from tests.benchmarks.harness import format_ms, print_result, run_command
from tests.benchmarks.terminal import Terminal
from tests.support.commands import read_start_ticks

BASELINE_APP = """
from textual.app import App
from textual.widgets import Static
class BaselineApp(App):
    BINDINGS = [("q", "quit")]
    def compose(self): yield Static("window")
BaselineApp().run()
"""
LEFT, RIGHT, DOWN, END, ENTER, ESCAPE = "\x1b[D", "\x1b[C", "\x1b[B", "\x1b[F", "\r", "\x1b"
CHART_TEXT = "auto-compact at"  # appears once the chart is drawn
KEYS_BY_DETAIL_VIEW = frozendict(
    {
        "the turns": ["6"],
        "an item": ["2", "g", DOWN, ENTER],
        "a miss": ["3", ENTER],
        "a compaction report": [ENTER],
        "a subagent": ["4", ENTER],
    }
)
START_COUNT = 7
ACTION_COUNT = 12
SETTLE_SECONDS = 35  # the pane starts its half-hourly catch-up after 30
APPEND_COUNT = 40


def measure_first_frame(context):
    for label, turn_options in (("20 requests", {"min_requests": 20}), ("100 MB", {"min_megabytes": 100})):
        home_directory = context.create_home_directory()
        inputs.create_session(home_directory, context.seed, **turn_options)
        pane_times, baseline_times = [], []
        for _ in range(START_COUNT):
            pane_times.append(_measure_startup(inputs.build_pane_command(context, home_directory), home_directory))
            baseline_times.append(_measure_startup([context.python, "-c", BASELINE_APP], home_directory))
        seconds = statistics.median(pane_times)
        ratio = seconds / statistics.median(baseline_times)
        print_result(f"first useful frame, {label}", format_ms(seconds), f"{ratio:.2f}x a one-widget app")


def _measure_startup(command, home_directory):
    with Terminal(command, home_directory) as terminal:
        return terminal.wait_for_text("window") - terminal.started_at


def measure_interaction(context):
    cases = (
        ("100 requests", {"min_requests": 100}, (64, 36)),
        ("5,000 requests", {"min_requests": 5000}, (64, 36)),
        ("5,000 requests, 200x50", {"min_requests": 5000}, (200, 50)),
        ("20,000 items", {"min_requests": 5400, "result_tokens": 9, "compacts": False}, (64, 36)),
    )
    _measure_baseline_app(context)
    for label, turn_options, size in cases:
        home_directory = context.create_home_directory()
        session = inputs.create_session(home_directory, context.seed, **turn_options)
        with Terminal(inputs.build_pane_command(context, home_directory), home_directory, *size) as terminal:
            terminal.wait_for_text(CHART_TEXT)
            terminal.wait_until_idle(1)
            for action, seconds in _measure_key_latencies(terminal, size).items():
                print_result(f"key, {label}: {action}", format_ms(seconds))
            latencies = _measure_append_latencies(terminal, session, APPEND_COUNT, idle_seconds=0)
            median, p95 = statistics.median(latencies), latencies[round(0.95 * APPEND_COUNT) - 1]
            print_result(f"append to screen, {label}", f"{format_ms(median)}, p95 {format_ms(p95)}")
            print_result(f"quit, {label}", format_ms(terminal.measure_quit()))


def _measure_baseline_app(context):
    with Terminal([context.python, "-c", BASELINE_APP], context.create_home_directory()) as terminal:
        terminal.wait_for_text("window")
        terminal.wait_until_idle()
        resize_time = format_ms(_measure_resize_latency(terminal, 64, 36))
        cpu_share = terminal.measure_idle_cpu(10)
        quit_time = format_ms(terminal.measure_quit())
        print_result("a one-widget app: resize, idle, quit", f"{resize_time}, {cpu_share:.2%}, {quit_time}")


def _measure_resize_latency(terminal, columns, rows):
    """Return the median latency of a resize, alternating between `columns` + 1 and `columns`."""
    return statistics.median(terminal.resize_screen(columns + (index + 1) % 2, rows) for index in range(ACTION_COUNT))


def _measure_key_latencies(terminal, size):
    """Return the median latency of each action, in seconds, by name."""

    def measure_median(keys):
        return statistics.median(terminal.press_key(keys[index % len(keys)]) for index in range(ACTION_COUNT))

    step_keys = [LEFT] * (ACTION_COUNT // 2) + [RIGHT] * (ACTION_COUNT // 2)
    for key in "234561":  # each view is built when it is first shown
        terminal.press_key(key)
    latencies = {"view": measure_median("234161")}
    latencies["step"] = measure_median(step_keys)
    latencies["resize"] = _measure_resize_latency(terminal, *size)
    terminal.press_key("2")
    latencies["step in contents"] = measure_median(step_keys)
    latencies["sort"] = measure_median("o")
    latencies["scroll"] = measure_median("j")
    terminal.press_key("/")
    latencies["filter"] = measure_median("src/\x7f\x7f\x7f\x7f")
    for key in (ESCAPE, END, "1"):
        terminal.press_key(key)
    return latencies


def _measure_append_latencies(terminal, session, append_count, idle_seconds):
    """Return the sorted seconds from each new response to its display, each after at least `idle_seconds`."""
    latencies = []
    for _ in range(append_count):
        session.add_prompt(1500)
        terminal.discard_output(idle_seconds + random.random() / 20)
        terminal.wait_until_idle(0.1)
        session.add_response()
        appended_at = time.perf_counter()
        latencies.append(terminal.wait_for_text(f"{text.format_tokens(session.used)} of") - appended_at)
    return sorted(latencies)


def measure_detail_views(context):
    home_directory = context.create_home_directory()
    session = inputs.create_session(home_directory, context.seed, min_requests=5000)
    session.add_subagent("Explore", "Look", list(range(9000, 300_000, 1000)))
    session.add_turn()
    for columns, rows in ((64, 36), (200, 50)):
        with Terminal(inputs.build_pane_command(context, home_directory), home_directory, columns, rows) as terminal:
            terminal.wait_for_text(CHART_TEXT)
            terminal.wait_until_idle(1)
            for name, keys in KEYS_BY_DETAIL_VIEW.items():
                first_seconds, *later_times = (_measure_open_latency(terminal, keys) for _ in range(5))
                value = f"{format_ms(first_seconds)}, then {format_ms(statistics.median(later_times))}"
                print_result(f"open, 5,000 requests, {columns}x{rows}: {name}", value)
    session.add_turn(session.build_read_call("huge.log", 2_750_000))
    with Terminal(inputs.build_pane_command(context, home_directory), home_directory) as terminal:
        terminal.wait_for_text("headroom")
        terminal.wait_until_idle(1)
        print_result("open a 10 MB item", format_ms(_measure_open_latency(terminal, KEYS_BY_DETAIL_VIEW["an item"])))


def _measure_open_latency(terminal, keys):
    """Press `keys`, go back to the first view, and return the latency of the last of `keys`."""
    latencies = [terminal.press_key(key) for key in keys]
    for key in (ESCAPE, ESCAPE, "1"):
        terminal.press_key(key, timeout_seconds=0.3)
    return latencies[-1]


def measure_index_screens(context):
    _measure_many_sessions(context)
    for label, home_directory in inputs.generate_histories(context, include_huge=False):
        cold_seconds = _measure_screen_latency(context, home_directory, "$", "by kind")
        print_result(f"spend screen, {label}, cold: first rows", format_ms(cold_seconds))
        run_command([context.tui, "spend"], home_directory)
        warm_seconds = _measure_screen_latency(context, home_directory, "$", "by kind")
        print_result(f"spend screen, {label}, warm: first rows", format_ms(warm_seconds))
        advice_seconds = _measure_screen_latency(context, home_directory, "$a", "cost by auto-compact window")
        print_result(f"advice screen, {label}, warm", format_ms(advice_seconds))
        shutil.rmtree(home_directory)


def _measure_many_sessions(context):
    home_directory = context.create_home_directory()
    sessions = inputs.create_short_sessions(home_directory, context.seed)
    browser_seconds = _measure_screen_latency(context, home_directory, "s", "peak")
    print_result(f"browser, {len(sessions):,} sessions, cold: first rows", format_ms(browser_seconds))
    run_command([context.tui, "spend"], home_directory)
    sessions[0].add_turn()
    for session, status in zip(sessions, ("idle", "waiting", "busy", "idle"), strict=False):
        session.record_client_state(status, time.time() - 90, procStart=read_start_ticks(os.getpid()))
    with Terminal([context.tui, sessions[0].id], home_directory) as terminal:
        terminal.wait_for_text("needs input")
        terminal.send_keys("s")
        terminal.wait_for_text("5 running")
        terminal.discard_output(SETTLE_SECONDS)
        print_result(f"idle browser, {len(sessions):,} sessions, 5 running", f"{terminal.measure_idle_cpu(60):.2%}")
    with Terminal([context.tui, sessions[0].id], home_directory) as terminal:
        terminal.wait_for_text("headroom")
        terminal.discard_output(SETTLE_SECONDS)
        cpu_share = terminal.measure_idle_cpu(60)
        megabytes = terminal.process.memory_info().rss / 2**20
        print_result(
            f"idle lens, counting down, {len(sessions):,} sessions, 5 running", f"{cpu_share:.2%}, {megabytes:.0f} MB"
        )
        sessions[0].record_client_state("busy", time.time())
        latencies = _measure_append_latencies(terminal, sessions[0], 7, idle_seconds=12)
        print_result("append to screen after 12 idle seconds", format_ms(statistics.median(latencies)))


def _measure_screen_latency(context, home_directory, keys, expected):
    """Start the pane and press `keys`. Return the seconds from the last key until the text `expected` is drawn."""
    with Terminal(inputs.build_pane_command(context, home_directory), home_directory) as terminal:
        terminal.wait_for_text("window")
        terminal.wait_until_idle(0.5)
        for key in keys[:-1]:
            terminal.press_key(key)
            terminal.wait_until_idle(0.5)
        pressed_at = time.perf_counter()
        terminal.send_keys(keys[-1])
        return terminal.wait_for_text(expected) - pressed_at
