"""Tests the keys, clicks and palette commands of the dashboard and the browser."""

import time
from pathlib import Path

import pytest

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.app.tui.screens import dashboard
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder, build_bash_call


@pytest.fixture
async def pane(home):
    session = scenarios.build_current_sessions(home, time.time())
    async with open_pane(home, session.id) as pane:
        pane.session = session
        await pane.wait_for_quota_use()
        yield pane


async def test_turn_filter_lists_last_turn(pane):
    screen_text = await pane.press_keys("t")
    assert "turn 13 added" in screen_text
    assert "npm run build" in screen_text
    assert "package-lock" not in screen_text
    assert "package-lock" in await pane.press_keys("escape")


async def test_turn_filter_truncates_large_groups(pane):
    pane.session.add_turn(pane.session.build_read_call("big.py", 4000), *[build_bash_call("make", 300)] * 30)
    await pane.wait_until(lambda: pane.snapshot.used == pane.session.used)
    screen_text = await pane.press_keys("t")
    assert all(expected in screen_text for expected in ("▾ Bash 30", "27 more", "big.py"))
    assert "27 more" not in await pane.press_keys(*["down"] * 4, "enter")


async def test_contents_view_filters_sorts_and_toggles_groups(pane):
    screen_text = await pane.press_keys("slash", *"CART", "enter")
    assert "src/cart.py" in screen_text
    assert "package-lock" not in screen_text
    assert "by newest" in await pane.press_keys("escape", "o")
    await pane.press_keys("o", "o", "o", "g")
    assert "▸ Read" in await pane.press_keys("enter")
    await pane.pilot.click("ContentsTable", offset=(3, 1))
    await pane.wait_for_text("▾ Read", "package-lock.json")


async def test_contents_filter_matches_displayed_label(pane):
    screen_text = await pane.press_keys("slash", *"system", "space", *"reminders", "enter")
    assert "▾ system reminders" in screen_text
    assert "system tools" not in screen_text


async def test_tab_key_bar_and_palette_run_actions(pane):
    assert "by size" in await pane.press_keys("tab")
    await pane.pilot.click("KeyBar", offset=(1, 0))
    await pane.wait_for_text("headroom")
    await pane.pilot.press("ctrl+p", *"grew the most")
    await pane.wait_for_text("The turn that grew the most")
    await pane.pilot.pause(0.3)
    await pane.pilot.press("enter")
    await pane.wait_for_text("back at turn 5")


async def test_help_and_palette_list_every_action(pane):
    bindings = [*pane.app.BINDINGS, *pane.app.dashboard.BINDINGS]
    commands = set()
    for view_key in "12":
        await pane.press_keys(view_key)
        commands |= {command.title for command in pane.app.get_system_commands(pane.app.screen)}
    assert {binding.tooltip for binding in bindings} - commands == {"Find any command"}
    await pane.press_keys("?")
    keys = {line[0].text.strip() for line in pane.app.screen.render_body(99) if line}
    assert keys > {"f", "w", "↓ j", "g", "Tab", "1", "End"}


async def test_chart_click_selects_turn(pane):
    await pane.pilot.click("WindowChart", offset=(6, 3))
    await pane.wait_for_text("back at turn 1 of 13")
    assert pane.snapshot.turns[-1].requests == 2


async def test_single_long_turn_is_charted_by_request(shop):
    shop.add_turn(*[build_bash_call("make", 900)] * 40)
    async with open_pane(shop.home, shop.id) as pane:
        await pane.wait_for_text("req. 1", "20", "30")


async def test_notification_does_not_cover_panels(pane):
    await pane.pilot.resize_terminal(40, 15)
    await pane.press_keys("c")
    await pane.wait_for_text("This session has had no compaction.", "window", "headroom", "cache ─")


async def test_largest_turn_key_selects_turn_for_turn_filter(pane):
    screen_text = await pane.press_keys("b", "t")
    assert all(expected in screen_text for expected in ("back at turn 5 of 13", "turn 5 added", "package-lock.json"))


async def test_cursor_keys_navigate_history_and_return(pane):
    initial_tokens = pane.snapshot.used
    for key, expected in (("left", "turn 12 of"), ("m", "turn 6 of"), ("home", "turn 1 of")):
        assert expected in await pane.press_keys(key)
    await pane.press_keys("full_stop")
    assert pane.snapshot.cursor_index == 1
    pane.session.add_turn(build_bash_call("ls", 900))
    await pane.wait_for_text("turn 1 of 14")
    assert "End returns" not in await pane.press_keys("end")
    assert pane.snapshot.used == pane.session.used > initial_tokens
    await pane.press_keys("c")
    assert pane.notifications == ["This session has had no compaction."]


async def test_playback_stops_at_latest_request(home, monkeypatch):
    monkeypatch.setattr(dashboard, "PLAYBACK_INTERVAL_SECONDS", 0.1)
    async with open_pane(home, scenarios.build_main_session(home, time.time()).id) as pane:
        await pane.wait_until_idle()
        await pane.pilot.press("space")
        await pane.wait_for_text("▶ replaying")
        await pane.wait_until(lambda: pane.snapshot.cursor_index is None)
        assert "End returns" not in await pane.wait_until_idle()


async def test_browser_refreshes_searches_and_opens_sessions(pane, home):
    scenarios.build_recent_sessions(home, time.time(), scenarios.create_plan(time.time()))
    await pane.press_keys("s")
    await pane.wait_for_text("11 sessions", "Fix tax")
    ResumableSessionBuilder(home, time.time(), seed=77, project="/work/fresh").add_turn()
    await pane.wait_for_text("12 sessions", "fresh · ")
    await pane.press_keys("slash", *"flaky", "enter")
    await pane.wait_for_text("1 session ·")
    assert "4 sessions" in await pane.press_keys("escape", "slash", *"api", "enter", "f")
    await pane.press_keys("enter")
    await pane.wait_for_text("api · ", "○ ended", "of 400k")


async def test_screenshot_is_saved(pane):
    await pane.press_keys("p")
    (screenshot_path,) = Path().glob("*.svg")
    assert "headroom" in screenshot_path.read_text("utf-8")


@pytest.mark.parametrize(("size", "no_colour"), [((40, 15), ""), ((200, 50), "1"), ((12, 4), "")])
async def test_every_key_works_in_every_view(home, monkeypatch, size, no_colour):
    if no_colour:
        monkeypatch.setenv("NO_COLOR", no_colour)
    session = scenarios.build_current_sessions(home, time.time())
    session.add_compaction()
    session.add_turn()
    keys = [
        "d",
        "down",
        "pagedown",
        "enter",
        "escape",
        "G",
        "o",
        "left",
        "comma",
        "M",
        "C",
        "b",
        "home",
        "right",
        "end",
    ]
    async with open_pane(home, session.id, size) as pane:
        for view_key in "123456":
            for key in (view_key, *keys):
                pane.app.simulate_key(key)
                assert "failed" not in await pane.wait_until_idle()
        await pane.pilot.press("q")
    assert pane.app.return_code == 0


async def test_table_click_closes_search_box(pane):
    await pane.press_keys("slash", *"cart")
    await pane.pilot.click("ContentsTable", offset=(3, 2))
    await pane.wait_until(lambda: not pane.app.screen.query("SearchBox"))
    assert '"cart"' in await pane.wait_until_idle()
