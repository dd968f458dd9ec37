"""Generates the synthetic sessions of the demo and the status-line preview, in a temporary directory."""

import os
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ctxlens_tui.app.demo.plan import WEEK, Meter, Plan
from ctxlens_tui.app.demo.session_builder import SessionBuilder, ToolCall
from ctxlens_tui.feeds.payload.state import PayloadState, load_payload_state
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.storage.feed_format import STATUS_KIND, FeedRecord
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.app.shim.line import StatusLineView

MAIN_SESSION_SECONDS = 1140
API_SESSION_SEED = 50
STEP_INTERVAL_SECONDS = 1.5
PROJECT_FILES = (
    "src/cart.py",
    "src/tax.py",
    "src/orders.py",
    "src/refunds.py",
    "tests/test_cart.py",
    "docs/pricing.md",
)
PROMPTS = (
    "Go on",
    "Now fix the failing test",
    "Why did that change?",
    "Tidy that up",
    "Try the other way",
    "Add a test",
)
# (age in hours, project, title, model, turn count), oldest first
RECENT_SESSIONS = (
    (116, "shop", "Redesign the order history", "opus", 44),
    (98, "api", "Paginate the orders endpoint", "opus", 30),
    (93, "docs", "Rewrite the quick start", "sonnet", 9),
    (73, "shop", "Add saved baskets", "opus", 50),
    (68, "api", "Retry failed payments", "opus", 32),
    (50, "api", "Fix the flaky webhook test", "opus", 6),
    (46, "infra", "Upgrade the database", "opus", 40),
    (26, "infra", "Alert on slow queries", "sonnet", 34),
    (21, "shop", "Speed up the product search", "opus", 48),
)
WEIGHT_PER_WEEKLY_POINT = 1.45
# The weekly meter when the current five hours began. RECENT_SESSIONS use a little less, and the rest is external use.
EARLIER_WEEK_PERCENT = 46
SECONDS_PER_DAY = 86_400
HISTORY_AGES_DAYS = (28, 27, 26, 25, 22, 21, 20, 19, 18, 15, 14, 13, 12, 11, 8, 7, 6)
# (project, title)
HISTORY_TOPICS = (
    ("shop", "Add gift cards"),
    ("api", "Rate-limit the webhooks"),
    ("shop", "Split the checkout form"),
    ("infra", "Move the builds to containers"),
    ("shop", "Find the slow query"),
    ("api", "Version the order schema"),
    ("docs", "Explain the pricing rules"),
)
SHELL_COMMANDS = ("pytest", "pytest", "git diff", "npm run build", "docker compose logs")


def build_current_sessions(paths: AppPaths, now: float, week_percent: float = EARLIER_WEEK_PERCENT) -> SessionBuilder:
    """Write a subscriber's two sessions of the current five hours, and return the main session.

    The weekly meter begins at `week_percent`.
    """
    # A subscriber's default is 1h, which the sessions' cache misses would contradict.
    _write_file(os.path.join(paths.claude_directory, "settings.json"), '{"promptCacheTtl": "5m"}')
    plan = create_plan(now, week_percent)
    session = SessionBuilder(paths, now - 2.7 * 3600, seed=API_SESSION_SEED, project="/work/api")
    session.plan, session.extra_fields["session_name"] = plan, "Move sign-in to passkeys"
    for index in range(12):
        session.at += 480  # long enough for the prompt cache to expire
        call = session.build_read_call(PROJECT_FILES[index % len(PROJECT_FILES)], 24_500)
        session.add_turn(call, thinking_tokens=900, prompt=PROMPTS[index % len(PROMPTS)])
    return build_main_session(paths, now, plan)


def build_running_sessions(shop: SessionBuilder, now: float) -> None:
    """Give the current sessions a client each, and add two without feeds, one of them at a permission prompt."""
    shop.record_client_state("busy", now - 45)
    SessionBuilder(shop.home, now, seed=API_SESSION_SEED, feed=False).record_client_state("idle", now - 3540)
    for seed, project, title, age_seconds, state in (
        (60, "docs", "Document the refunds API", 130, {"status": "waiting", "waitingFor": "permission prompt"}),
        (61, "api", "Profile the slow orders query", 1500, {"status": "idle"}),
    ):
        session = SessionBuilder(shop.home, now - age_seconds - 600, seed=seed, project=f"/work/{project}", feed=False)
        session.ttl = "1h"
        session.add_title(title)
        for path, prompt in zip(PROJECT_FILES[:4], PROMPTS, strict=False):
            session.add_turn(session.build_read_call(path, 7000), prompt=prompt)
        session.record_client_state(since=now - age_seconds, name=title, **state)


def create_plan(now: float, week_percent: float = 0) -> Plan:
    """Return the demo's plan, with a weekly meter that is at `week_percent` and resets two days after `now`."""
    plan = Plan(WEIGHT_PER_WEEKLY_POINT)
    plan.week = Meter(WEEK, round(now) + 2 * SECONDS_PER_DAY, week_percent)
    return plan


def build_main_session(paths: AppPaths, now: float, plan: Plan | None = None) -> SessionBuilder:
    """Write the demo's main session, which fixes a rounding bug in an online shop and ends shortly before `now`.

    Without `plan`, it runs on an API key.
    """
    shop = SessionBuilder(paths, now - MAIN_SESSION_SECONDS)
    shop.plan = plan
    shop.tools |= {f"mcp__tracker__{name}": 620 for name in ("search", "read_ticket", "comment")}
    shop.tools |= {f"mcp__browser__{name}": 580 for name in ("open", "click", "screenshot", "fill")}
    shop.extra_fields = {
        "session_name": "Fix tax rounding at checkout",
        "effort": {"level": "medium"},
        "fast_mode": False,
    }
    shop.extra_fields |= {"thinking": {"enabled": True}, "output_style": {"name": "default"}}
    shop.extra_fields["pr"] = {"number": 128, "url": "https://example.com/shop/pull/128", "review_state": "pending"}
    shop.add_turn(
        ToolCall("mcp__tracker__read_ticket", {"id": 4821}, 1900), prompt="Read ticket 4821 and tell me what is wrong"
    )
    shop.add_turn(
        shop.build_read_call("src/cart.py", 6400),
        shop.build_read_call("src/tax.py", 3100),
        thinking_tokens=400,
        prompt="Where does checkout round the tax?",
    )
    shop.add_turn(ToolCall("Grep", {"pattern": "round_half"}, 1200), prompt="Who else uses round_half?")
    shop.add_turn(
        ToolCall("Bash", {"command": "pytest -x tests/test_cart.py"}, 4800),
        thinking_tokens=300,
        prompt="Run the cart's tests",
    )
    shop.add_turn(
        shop.build_read_call("package-lock.json", 21_500), prompt="Did a dependency change how decimals work?"
    )
    shop.at += 420
    shop.add_turn(
        ToolCall("Edit", {"file_path": f"{shop.project}/src/tax.py"}, 180),
        thinking_tokens=900,
        prompt="Round once, on the total",
    )
    shop.add_subagent("Explore", "Find every caller of round_total", [12_400, 19_800, 31_500, 44_900])
    shop.add_turn(
        ToolCall("Agent", {"subagent_type": "Explore", "description": "Find every caller of round_total"}, 1400),
        prompt="Find every caller, so that we break none",
    )
    shop.add_turn(ToolCall("Bash", {"command": "git diff main"}, 3900), prompt="Show me the diff so far")
    shop.tools |= {"mcp__tracker__close_ticket": 540, "mcp__tracker__export_csv": 610}
    shop.add_turn(
        shop.build_read_call("src/orders.py", 8200), thinking_tokens=600, prompt="Do orders have the same fault?"
    )
    shop.add_turn(ToolCall("Bash", {"command": "cat src/cart.py"}, 6100), prompt="Compare that with the cart")
    shop.add_subagent("code-reviewer", "Review the rounding change", [14_100, 22_600, 27_300], finished=False)
    shop.add_turn(ToolCall("Bash", {"command": "pytest"}, 2700), text_tokens=400, prompt="Run all the tests")
    shop.add_turn(shop.build_read_call("src/refunds.py", 5200), thinking_tokens=500, prompt="What about refunds?")
    shop.at = max(shop.at, now - 44)
    shop.add_turn(
        ToolCall("Grep", {"pattern": "Decimal"}, 700),
        ToolCall("Bash", {"command": "npm run build"}, 5600),
        thinking_tokens=200,
        prompt="Check the front end still builds",
    )
    return shop


def generate_turns(session: SessionBuilder, seed: int = 1) -> Iterator[None]:
    """Extend `session` with random turns indefinitely, yielding after each response and each compaction."""
    rng = random.Random(seed)
    while True:
        session.add_prompt(text=rng.choice(PROMPTS))
        for _ in range(rng.randint(1, 3)):
            result_tokens = min(24_000, round(rng.lognormvariate(8.3, 0.9)) + 50)
            call = (
                session.build_read_call(rng.choice(PROJECT_FILES), result_tokens)
                if rng.random() < 0.6
                else ToolCall("Bash", {"command": "pytest"}, result_tokens)
            )
            session.add_response(call, text_tokens=30, thinking_tokens=rng.choice((0, 300, 900)))
            yield
            if session.used > session.window - 33_000 - 24_000:
                session.add_compaction()
                yield
        session.add_response(text_tokens=rng.randint(80, 500))
        yield


def build_recent_sessions(paths: AppPaths, now: float, plan: Plan | None = None) -> None:
    """Write RECENT_SESSIONS, with feeds, in the five days before `now`. Without `plan`, they run on an API key."""
    for index, (age_hours, project, title, model, turn_count) in enumerate(RECENT_SESSIONS, 1):
        session = SessionBuilder(paths, now - age_hours * 3600, seed=index, project=f"/work/{project}")
        session.extra_fields["session_name"] = title
        session.model, session.plan = f"claude-{model}-5-6", plan
        steps = generate_turns(session, index)
        for step_index in range(3 * turn_count):
            if step_index % 29 == 20:
                session.at += 400  # long enough for the prompt cache to expire
            next(steps)


def build_earlier_sessions(paths: AppPaths, now: float) -> None:
    """Write all that precedes `build_current_sessions`: the rest of the subscriber's week, and the history."""
    build_recent_sessions(paths, now, create_plan(now))
    build_history(paths, now)


def build_history(paths: AppPaths, now: float) -> None:
    """Write four weeks of transcripts without feeds, enough for a usage report and recommendations.

    The newest is written first, because that is the order in which they are read.
    """
    for index, age_days in enumerate(reversed(HISTORY_AGES_DAYS)):
        rng = random.Random(age_days)
        project, title = HISTORY_TOPICS[index % len(HISTORY_TOPICS)]
        session = SessionBuilder(
            paths, now - age_days * SECONDS_PER_DAY, seed=100 + index, project=f"/work/{project}", feed=False
        )
        session.tools |= {f"mcp__browser__{name}": 1450 for name in ("open", "click", "screenshot", "fill")}
        session.tools["mcp__tracker__search"] = 620
        session.add_title(title)
        for _ in range(rng.choice((6, 12, 20, 30, 36))):
            session.at += rng.choice((30, 30, 60, 60, 90, 120, 200, 600))
            calls = [_choose_tool_call(session, rng) for _ in range(rng.randint(2, 5))]
            session.add_turn(*calls, thinking_tokens=rng.choice((100, 300, 700)), prompt=rng.choice(PROMPTS))
            if session.used > session.window - 60_000:
                session.add_compaction()


@contextmanager
def create_temporary_paths() -> Iterator[AppPaths]:
    """Yield paths inside a temporary directory that is deleted on exit."""
    with tempfile.TemporaryDirectory(prefix="ctxlens-demo-") as directory:
        yield AppPaths(os.path.join(directory, "data"), os.path.join(directory, ".claude"))


@contextmanager
def run_demo_sessions() -> Iterator[tuple[AppPaths, SessionSource]]:
    """Yield the demo's paths and main session, while a background thread adds the history and then live turns."""
    with create_temporary_paths() as paths:
        now = time.time()
        shop = build_current_sessions(paths, now)
        build_running_sessions(shop, now)
        stop_event = threading.Event()

        def write_sessions() -> None:
            if stop_event.wait(STEP_INTERVAL_SECONDS):
                return
            build_earlier_sessions(paths, now)
            shop.clock = time.time
            steps = generate_turns(shop)
            while not stop_event.wait(STEP_INTERVAL_SECONDS):
                next(steps)

        writer_thread = threading.Thread(target=write_sessions, daemon=True)
        writer_thread.start()
        try:
            yield paths, SessionSource.create_local(paths, shop.id)
        finally:
            stop_event.set()
            writer_thread.join()


@contextmanager
def create_sample_view(directory: str) -> Iterator[StatusLineView]:
    """Yield the shim's view of the main session, with data for every segment and `directory` as its cwd."""
    with create_temporary_paths() as paths:
        shop = build_current_sessions(paths, time.time(), week_percent=52)  # `high-limits` needs a total of 60%
        project = os.path.dirname(paths.data_directory)
        for mode, file_name, count in (("power-steering", "session_count", 3), ("locks", "lock_invocations.txt", 5)):
            _write_file(os.path.join(project, ".claude", "runtime", mode, shop.id, file_name), str(count))
        _write_file(os.path.join(project, ".claude", "runtime", "locks", ".lock_active"), "")
        payload = shop.build_payload() | {"workspace": {"current_dir": directory, "project_dir": project}}
        payload |= {"vim": {"mode": "NORMAL"}, "agent": {"name": "reviewer"}, "worktree": {"name": "tax-fix"}}
        yield StatusLineView(
            FeedRecord(shop.at, STATUS_KIND, {}, {}, payload),
            load_payload_state(paths, shop.id) or PayloadState(),
            shop.at,
            paths,
        )


def _choose_tool_call(session: SessionBuilder, rng: random.Random) -> ToolCall:
    result_tokens = min(12_000, round(rng.lognormvariate(7.4, 0.9)) + 50)
    path = rng.choice(PROJECT_FILES)
    calls = (
        session.build_read_call(path, result_tokens),
        ToolCall("Bash", {"command": rng.choice(SHELL_COMMANDS)}, result_tokens),
        ToolCall("Edit", {"file_path": f"{session.project}/{path}"}, 150),
        ToolCall("mcp__tracker__search", {}, result_tokens // 2),
        ToolCall("Skill", {"skill": rng.choice(("release", "migrations"))}, 400),
    )
    return rng.choices(calls, weights=(10, 8, 5, 1, 0.5))[0]


def _write_file(path: str, content: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "w", encoding="utf-8") as file:
        file.write(content)
