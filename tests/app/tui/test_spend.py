"""Tests the spend screen and the sessions' shares of the cost since the quota was reset."""

import re
import time

import pytest
from msgspec.structs import replace

from ctxlens_tui.app.tui.screens import spend
from ctxlens_tui.feeds.index.queries import UsageQueries
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder, build_bash_call

SECONDS_PER_DAY = 86_400


@pytest.fixture
def recent_session(home):
    """A recent session with a quota reading. The history also has a session from ten days ago."""
    old_session = ResumableSessionBuilder(home, time.time() - 10 * SECONDS_PER_DAY, seed=1, project="/work/api")
    old_session.add_turn(prompt="Look around")
    old_session.add_turn(build_bash_call("make all", 90_000))
    old_session.add_turn()
    session = ResumableSessionBuilder(home, time.time() - 60, seed=2)
    session.tools["mcp__tracker__search"] = 4000
    session.extra_fields["rate_limits"] = {"five_hour": {"used_percentage": 9, "resets_at": time.time() + 3600}}
    session.add_turn(session.build_read_call("a.py", 9000))
    return session


async def test_usage_tree_leaf_opens_its_turn(recent_session):
    async with open_pane(recent_session.home, recent_session.id) as pane:
        await pane.press_keys("$")
        await pane.wait_for_text("30 days", "2 sessions", "command output", "never used")
        await pane.press_keys("enter", "down", "enter", "down", "enter")
        await pane.wait_for_text("▾ Bash", "▾ make", "api · Look around")
        await pane.press_keys("down", "enter")
        await pane.wait_for_text("back at turn 2 of 3", "make all")


async def test_scopes_and_groupings_cycle(recent_session):
    async with open_pane(recent_session.home, recent_session.id) as pane:
        await pane.press_keys("$")
        for period in ("7 days", "24 hours", "these 5 hours", "this session"):
            await pane.press_keys("left")
            assert "command output" not in await pane.wait_for_text(f"spend · {period} · $", "files read")
        await pane.press_keys("o")
        await pane.wait_for_text("by project", "shop")
        await pane.press_keys("o")
        screen_text = await pane.wait_for_text("server tracker never used", "memory CLAUDE.md")
        assert "CLAUDE.md never" not in screen_text
        assert "headroom" in await pane.press_keys("escape")


async def test_subagent_charge_opens_subagent(shop):
    shop.add_turn()
    shop.add_subagent("Explore", "Look", [9000, 99_000])
    async with open_pane(shop.home, shop.id) as pane:
        await pane.press_keys("$")
        await pane.wait_for_text("files read")
        await pane.press_keys("enter", "down", "enter", "down", "enter", "down", "enter")
        await pane.wait_for_text("src/totals.py", "cache reads")
        assert pane.snapshot.parent_id == shop.id


async def test_empty_default_scope_switches_to_all_time(home):
    old_session = ResumableSessionBuilder(home, time.time() - 90 * SECONDS_PER_DAY)
    old_session.add_turn()
    async with open_pane(home, old_session.id) as pane:
        await pane.press_keys("$")
        await pane.wait_for_text("all time", "system tools")


async def test_advice_shows_curve_and_copies_setting(shop):
    for turn_index in range(110):
        shop.add_prompt(3000 + turn_index)
        shop.add_response()
    async with open_pane(shop.home, shop.id) as pane:
        await pane.press_keys("$", "a")
        await pane.wait_for_text(
            "would have saved", '{"autoCompactWindow":', "loses some detail", "cost by auto-compact window", "100k"
        )
        await pane.press_keys("enter")
        assert pane.app.clipboard.startswith('{"autoCompactWindow":')
        assert re.search(r"\$[\d.]+┼", pane.text)  # the y axis starts above 0
        await pane.pilot.resize_terminal(40, 15)
        await pane.wait_until(lambda: re.search(r"Auto-compact window: \d+k", pane.text))


async def test_escape_goes_back_one_level_at_a_time(recent_session):
    async with open_pane(recent_session.home, recent_session.id) as pane:
        await pane.press_keys("$")
        await pane.wait_for_text("30 days", "2 sessions", "command output")
        await pane.press_keys("enter", "down", "enter", "down", "enter", "down", "a")
        await pane.wait_for_text("Too little history")
        await pane.press_keys("escape")
        await pane.wait_for_text("spend · 30 days", "▾ make")
        for label in ("make", "Bash", "command output"):
            assert f"▸ {label}" in await pane.press_keys("escape")
            assert pane.app.screen.focused.selected.label == label
        await pane.press_keys("escape")
        assert pane.app.dashboard.is_shown


@pytest.mark.parametrize("size", [(64, 36), (200, 12), (160, 45)])
async def test_short_period_has_breakdowns_with_names_beside_their_bars(recent_session, size):
    async with open_pane(recent_session.home, recent_session.id, size) as pane:
        await pane.press_keys("$")
        screen_text = await pane.wait_for_text(
            "2 sessions", "by price", "by session", "by file or command", "shop/a.py"
        )
    assert re.search(r"▸ command output {1,16}\$[\d.]+ +\d+% ▆", screen_text)


async def test_caveat_is_a_mark_until_it_is_requested(shop):
    shop.add_turn()
    shop.add_subagent("Explore", "Look", [9000, 99_000])
    async with open_pane(shop.home, shop.id) as pane:
        await pane.press_keys("$")
        assert "itemizes" not in await pane.wait_for_text("system prompt + tools*", "* notes")
        await pane.press_keys("*")
        assert "external" not in await pane.wait_for_text("itemizes")
        await pane.press_keys("escape")
        await pane.wait_for_text("by kind")


@pytest.mark.parametrize("keys", ["$", "$a"])
async def test_read_error_stays_visible_on_a_small_screen(recent_session, monkeypatch, keys):
    errors = [f"Cannot read {'directory/' * 20}{name}.jsonl" for name in "abc"]
    build_view_model = spend._build_view_model
    monkeypatch.setattr(
        spend, "_build_view_model", lambda report, *rest: build_view_model(replace(report, read_errors=errors), *rest)
    )
    async with open_pane(recent_session.home, recent_session.id, (40, 15)) as pane:
        await pane.press_keys(*keys)
        await pane.wait_for_text("Cannot read directory/", "* notes")


async def test_query_error_shows_notification(recent_session, monkeypatch):
    monkeypatch.setattr(UsageQueries, "query_index", lambda *_: 1 / 0)
    async with open_pane(recent_session.home, recent_session.id) as pane:
        await pane.press_keys("$")
        await pane.wait_for_text("Cannot compute the spend")


async def test_session_shares_are_shown_beside_quota(recent_session):
    other = ResumableSessionBuilder(recent_session.home, time.time() - 50, seed=3, project="/work/docs")
    other.add_title("Build the docs")
    other.add_turn(build_bash_call("make", 90_000))
    async with open_pane(recent_session.home, recent_session.id) as pane:
        screen_text = await pane.wait_for_text("here: Build the docs 75%, this session 25%")
    assert "api" not in screen_text
