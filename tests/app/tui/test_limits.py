"""Tests the limits screen, and the spend screen of a subscriber."""

import re
import time

import pytest

from ctxlens_tui.app.demo.plan import Plan
from ctxlens_tui.app.tui.screens import usage_tree
from ctxlens_tui.widgets.charts.quota import merge_thin_layers
from tests.support.pane import open_pane
from tests.support.subscription import write_subscriber_history, write_subscriber_session

HOUR, DAY = 3600, 86_400


@pytest.fixture
def plan():
    return Plan()


@pytest.fixture
def session(home, plan):
    """The newest session of a subscriber who has an earlier week, and 8% of external use in this one."""
    write_subscriber_session(home, plan, time.time() - 20 * DAY, 30, project="/work/legacy")
    write_subscriber_history(home, plan, time.time() - 7 * HOUR, session_count=4)
    plan.add_external_use(time.time() - 2 * HOUR, 8)
    return write_subscriber_session(home, plan, time.time() - HOUR, 9)


async def open_screen(pane, key, *expected):
    await pane.wait_for_quota_use()
    await pane.press_keys(key)
    await pane.wait_until(lambda: not pane.app.screen.status_text)
    await pane.pilot.pause()
    return await pane.wait_for_text(*expected)


@pytest.mark.parametrize("size", [(40, 15), (64, 36), (80, 24), (120, 14), (200, 12), (160, 45)])
async def test_essentials_fit_every_size(session, size):
    used = session.extra_fields["rate_limits"]["seven_day"]["used_percentage"]
    async with open_pane(session.home, session.id, size) as pane:
        expected = (
            f" {used}% · resets",
            "┼",
            "■ shop",
            "■ external*",
            "even pace",
            "* notes",
            "% a day",
            "% today",
            "5 hours ▆",
            "· Task ",
        )
        screen = await open_screen(pane, "l", *expected)
    assert "…" not in screen
    assert "failed" not in screen
    assert ("by kind" in screen) == (size in ((64, 36), (200, 12), (160, 45)))


async def test_external_is_explained_on_request(session):
    async with open_pane(session.home, session.id) as pane:
        assert "claude.ai" not in await open_screen(pane, "l", "external*")
        await pane.press_keys("*")
        await pane.wait_for_text("claude.ai")
        await pane.press_keys("escape", "down", "enter")
        await pane.wait_for_text("▾")
        assert "▾" not in await pane.press_keys("escape")
        assert "limits · this week" in pane.text


async def test_session_opens_down_to_its_turn(session):
    async with open_pane(session.home, session.id) as pane:
        await open_screen(pane, "l", "by session")
        await pane.press_keys("left")
        await pane.wait_for_text("last read", "legacy · Task 30")
        await pane.press_keys("enter", "down")
        await pane.wait_for_text("▾ legacy · Task 30")
        while not pane.app.dashboard.is_shown and (node := pane.app.screen.focused.selected).leaf is None:
            await pane.press_keys("enter", "down")
        assert "Task 30" not in node.label
        await pane.press_keys("enter")
        await pane.wait_until(lambda: pane.snapshot.name == "Task 30" and pane.app.dashboard.is_shown)


async def test_keys_change_the_period_the_quota_and_the_grouping(session):
    async with open_pane(session.home, session.id) as pane:
        assert "legacy" not in await open_screen(pane, "l", "limits · this week")
        assert "a day" not in await open_screen(pane, "left", "■ legacy")
        await open_screen(pane, "left", "No earlier period")
        await open_screen(pane, "right", "limits · this week")
        assert "Task 1" not in (await open_screen(pane, "tab", "limits · these 5 hours")).partition("by session")[2]
        await open_screen(pane, "o", "▸ command output", "■ shop · Task 9")
        await open_screen(pane, "o", "by project")
        await pane.press_keys("u")
        assert pane.app.prefers_quota


@pytest.mark.parametrize("key", ["s", "$"])
async def test_limits_replace_the_browser_and_the_spend_screen(session, key):
    async with open_pane(session.home, session.id) as pane:
        await pane.wait_for_quota_use()
        await pane.press_keys(key)
        await open_screen(pane, "l", "limits · this week")
        assert "headroom" in await pane.press_keys("escape")


async def test_api_user_is_not_offered_limits(shop):
    shop.add_turn()
    async with open_pane(shop.home, shop.id, (200, 120)) as pane:
        await pane.wait_until_idle()
        assert "limits" not in await pane.press_keys("l")
        assert not re.search("in the limits|what used the week", await pane.press_keys("?"))


async def test_too_few_readings_show_the_meter_and_dollars(shop):
    shop.extra_fields["rate_limits"] = {"seven_day": {"used_percentage": 80, "resets_at": time.time() + 4 * DAY}}
    shop.add_turn()
    async with open_pane(shop.home, shop.id) as pane:
        screen = await open_screen(pane, "l", "80% · resets", "█", "at this week's pace", "too few readings")
        assert not re.search("by session|5 hours|5h", screen)
        await open_screen(pane, "$", "spend · 30 days · $")


async def test_ended_five_hour_period_is_said_to_be_over(home, plan):
    session = write_subscriber_history(home, plan, time.time() - 6 * HOUR)[-1]
    async with open_pane(home, session.id) as pane:
        await open_screen(pane, "l", "5 hours no period is running")
        await open_screen(pane, "tab", "last read", "Task 6")


@pytest.mark.parametrize("size", [(40, 15), (200, 12)])
async def test_fall_of_the_meter_is_explained_on_a_small_screen(home, plan, size):
    write_subscriber_history(home, plan, time.time() - 6 * HOUR)
    plan.week.percent = 0
    session = write_subscriber_session(home, plan, time.time() - HOUR, 9)
    async with open_pane(home, session.id, size) as pane:
        screen = await open_screen(pane, "l", "Reported usage fell from", "■ shop", "· Task ", "Esc back")
    assert ("by kind" in screen) == (size == (200, 12))


def read_title_percent(pane):
    return float(re.search(r"· ≈?([\d.]+)%", pane.text)[1])


async def test_spend_defaults_to_this_week_in_percent_and_switches_unit(session, plan):
    async with open_pane(session.home, session.id) as pane:
        await open_screen(pane, "$", "spend · this week · ", "external")
        assert read_title_percent(pane) == pytest.approx(plan.week.percent, abs=1)
        assert "external" not in await open_screen(pane, "u", "spend · this week · $")
        await pane.press_keys("?", "u", "escape")
        await pane.wait_for_text("external")


async def test_spend_gives_five_hours_and_this_session_in_percent(session, plan):
    async with open_pane(session.home, session.id) as pane:
        await open_screen(pane, "$", "this week")
        await pane.press_keys("left")
        await open_screen(pane, "left", "these 5 hours")
        assert read_title_percent(pane) == pytest.approx(plan.five_hours.percent, abs=1)
        await open_screen(pane, "left", "this session")
        assert read_title_percent(pane) == pytest.approx(plan.percent_by_session[session.id], rel=0.1)
        expected_usd = session.build_payload()["cost"]["total_cost_usd"]
        assert pane.app.screen._result.view_model.report.usd == pytest.approx(expected_usd, rel=0.01)


async def test_spend_has_no_external_figure_while_reading(session, monkeypatch):
    async with open_pane(session.home, session.id) as pane:
        await pane.wait_for_quota_use()
        monkeypatch.setattr(usage_tree, "update_index", lambda *_, **__: ["reading 1 of 6"])
        monkeypatch.setattr(usage_tree, "is_cancelled", lambda: True)
        await pane.press_keys("$")
        assert "xternal" not in await pane.wait_for_text("% so far", "command output")


def test_thin_layer_is_merged_into_the_largest():
    assert merge_thin_layers([9, 24, 0.5, 4], min_level=3) == [9, 24.5, 0, 4]
    assert merge_thin_layers([1, 2], min_level=3) == [0, 3]
