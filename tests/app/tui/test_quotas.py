"""Tests that the login's quotas are visible in the lens and in the titles of the other screens, and raise alerts."""

import time

import pytest

from ctxlens_tui.app.tui.app import LensApp
from tests.support.commands import write_file
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder

DAY = 86_400


def record_session(home, age_seconds=120, seed=1, **used_percentages):
    """Return a session whose quotas are `used_percentages`, with one hour and two days left in their periods."""
    session = ResumableSessionBuilder(home, time.time() - age_seconds, seed=seed)
    add_reading(session, **used_percentages)
    return session


def add_reading(session, **used_percentages):
    previous = session.extra_fields.get("rate_limits", {})
    seconds_left = {"five_hour": 3600, "seven_day": 2 * DAY, "spend_limit": DAY}
    session.extra_fields["rate_limits"] = {
        name: previous.get(name, {"resets_at": time.time() + seconds_left[name]}) | {"used_percentage": used}
        for name, used in used_percentages.items()
    }
    session.add_turn()


def get_title(pane):
    return pane.text.partition("\n")[0]


@pytest.mark.parametrize("size", [(40, 15), (64, 36), (200, 12), (200, 8)])
@pytest.mark.parametrize(("five_hour", "week"), [(38, 43), (97, 43), (38, 91), (100, 91)])
async def test_lens_shows_both_quotas(home, size, five_hour, week):
    session = record_session(home, seven_day=week, five_hour=five_hour)
    async with open_pane(home, session.id, size) as pane:
        screen = await pane.wait_until_idle()
    assert screen.index("5 hours ") < screen.index(f" {five_hour}%") < screen.index("week ") < screen.index(f" {week}%")


async def test_lens_shows_forecast_and_reached_limit(home):
    session = record_session(home, five_hour=100, seven_day=80)
    async with open_pane(home, session.id) as pane:
        await pane.wait_for_text("the limit is reached", "at this week's pace it runs out ")


@pytest.mark.parametrize("key", ["s", "$"])
@pytest.mark.parametrize(
    ("used_percentages", "width", "expected"),
    [
        ({"five_hour": 38, "seven_day": 43}, 64, "5 hours 38% · week 43%"),
        ({"five_hour": 38, "seven_day": 43}, 40, "43%"),
        ({"seven_day": 43}, 64, "week 43%"),
        ({"spend_limit": 43}, 64, ""),
    ],
)
async def test_title_shows_subscription_quotas(home, key, used_percentages, width, expected):
    session = record_session(home, **used_percentages)
    async with open_pane(home, session.id, (width, 20)) as pane:
        await pane.wait_until_idle()
        await pane.press_keys(key)
        await pane.wait_until(lambda: "reading" not in get_title(pane))
        assert get_title(pane).endswith(expected)
        assert get_title(pane).count("%") == (len(used_percentages) if expected else 0)


async def test_title_shows_quotas_with_an_ended_session(home):
    session = record_session(home, DAY, seven_day=43)
    async with open_pane(home, session.id) as pane:
        assert "ended" in await pane.wait_until_idle()
        await pane.press_keys("s")
        assert get_title(pane).endswith("week 43%")


async def test_title_shows_quotas_with_no_open_session(home, monkeypatch):
    monkeypatch.setattr("ctxlens_tui.feeds.discovery.catalog.SessionFollower.pick_session", lambda _: None)
    record_session(home, seven_day=43)
    async with open_pane(home) as pane:
        await pane.wait_for_text("Nothing has been recorded")
        pane.app.call_later(pane.app.action_open_spend)
        await pane.wait_until(lambda: get_title(pane).endswith("week 43%"))


async def test_title_shows_current_quotas_during_time_travel(home):
    session = record_session(home, seven_day=12)
    add_reading(session, seven_day=43)
    async with open_pane(home, session.id) as pane:
        await pane.wait_until_idle()
        assert " 12%" in await pane.press_keys("left")
        await pane.press_keys("s")
        assert get_title(pane).endswith("week 43%")


async def test_alert_fires_once_for_all_sessions_in_the_browser(home, monkeypatch):
    write_file(home.config_path, "[alerts]\nbell = true")
    bells = []
    monkeypatch.setattr(LensApp, "bell", lambda _: bells.append(1))
    first, second = (record_session(home, seed=seed, five_hour=50) for seed in (1, 2))
    second.extra_fields = dict(first.extra_fields)
    async with open_pane(home, first.id) as pane:
        await pane.wait_until_idle()
        await pane.press_keys("s")
        browser = pane.app.screen

        def get_live_percentages():
            return [snapshot.quotas[0].used_percentage for snapshot in browser.live_snapshots.values()]

        await pane.wait_until(lambda: get_live_percentages() == [50, 50])
        for session in (second, first):
            add_reading(session, five_hour=85)
        await pane.wait_until(lambda: get_live_percentages() == [85, 85] and get_title(pane).endswith("5 hours 85%"))
        await pane.wait_until_idle()
        assert ([message.partition(":")[0] for message in pane.notifications], bells) == (["A rate limit is near"], [1])
