"""Tests that a subscriber's open session is displayed in percent of a quota, and the switch to dollars."""

import re
import time

import pytest

from ctxlens_tui.app.demo.plan import Plan
from ctxlens_tui.app.tui import quota_tracker
from ctxlens_tui.feeds.index.queries import UsageQueries
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import write_file
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder, build_bash_call
from tests.support.subscription import SubscriberSessionBuilder, write_subscriber_history

DOLLARS = re.compile(r"\$\d|¢")


@pytest.fixture
def plan():
    return Plan()


@pytest.fixture
def history(home, plan):
    return write_subscriber_history(home, plan, time.time() - 1800)


@pytest.fixture
def live_session(home, plan, history):
    """A session that is running now, with a subagent, a compaction and a cache miss."""
    session = SubscriberSessionBuilder(home, time.time() - 700, plan, seed=20)
    session.add_turn(session.build_read_call("a.py", 60_000))
    session.add_subagent("Explore", "Find the tests", [9000, 20_000])
    session.add_compaction()
    session.add_turn(session.build_read_call("b.py", 150_000))
    session.at += 400
    session.add_turn()
    session.add_turn()
    return session


async def test_every_view_is_in_percent_and_the_key_switches_it_to_dollars(live_session):
    expected_by_keys = {
        "1": "last turn used",
        "2": "% of 5h",
        "3": "of 5h",
        "4": "of 5h",
        "5": "% of the week",
        "6": "of 5h",
        "2 down enter": "% of five hours so far",
        "escape 3 enter": "% of five hours more than",
        "escape 1 enter": "% of five hours: ",
    }
    async with open_pane(live_session.home, live_session.id, (90, 40)) as pane:
        await pane.wait_for_quota_use()
        for keys, expected in expected_by_keys.items():
            await pane.press_keys(*keys.split())
            assert not DOLLARS.search(await pane.wait_for_text(expected)), keys
            await pane.press_keys("u")
            await pane.wait_until(lambda expected=expected: DOLLARS.search(pane.text) and expected not in pane.text)
            await pane.press_keys("u")
            await pane.wait_for_text(expected)


async def test_setting_selects_dollars_until_the_key_is_pressed(home, history):
    write_file(home.config_path, 'unit = "usd"')
    async with open_pane(home, history[0].id) as pane:
        assert DOLLARS.search(await pane.wait_for_quota_use())
        assert "% of the week" in await pane.press_keys("u")


async def test_ended_session_is_measured_once(home, plan, history, monkeypatch):
    monkeypatch.setattr(quota_tracker, "MIN_REFRESH_INTERVAL_SECONDS", 0)
    async with open_pane(home, history[0].id) as pane:
        assert "% of the week" in await pane.wait_for_quota_use()
        assert pane.snapshot.is_final
        old_quotas = pane.snapshot.quotas
        SubscriberSessionBuilder(home, time.time() - 60, plan, seed=20).add_turn()
        await pane.wait_until(lambda: pane.snapshot.quotas != old_quotas)
        for _ in range(3):
            pane.app.quota_use_tracker.handle_tick()
            assert pane.app.index_worker.is_idle


async def test_new_turn_is_estimated_until_it_is_measured(live_session, monkeypatch):
    monkeypatch.setattr(quota_tracker, "MIN_REFRESH_INTERVAL_SECONDS", 0)
    async with open_pane(live_session.home, live_session.id) as pane:
        await pane.wait_for_quota_use()
        turn_count = len(pane.snapshot.turns)
        live_session.add_turn(build_bash_call("make", 40_000))
        live_session.add_turn(text_tokens=3000)
        await pane.wait_until(lambda: len(pane.snapshot.turns) == turn_count + 2)
        await pane.wait_until(lambda: not pane.snapshot.turns[-2].is_cost_estimated)
        assert pane.snapshot.turns[-1].is_cost_estimated


async def test_line_under_five_hours_names_sessions_and_external_use(home, plan, history):
    plan.add_external_use(history[-1].at + 200, 5)
    session = SubscriberSessionBuilder(home, time.time() - 100, plan, seed=20)
    session.add_turn(build_bash_call("make", 40_000))
    session.add_turn()
    async with open_pane(home, session.id, (90, 40)) as pane:
        line = re.search(r"this session .*", await pane.wait_for_quota_use())[0]
    percents = {name: float(percent) for name, percent in re.findall(r"(\w[\w ]*?) ([\d.]+)%", line)}
    assert percents["Task 6"] == pytest.approx(4 * plan.percent_by_session[history[-1].id], abs=1)
    assert percents["external"] == pytest.approx(20, abs=1.5)
    assert sum(percents.values()) == pytest.approx(plan.five_hours.percent, abs=1.5)


async def test_session_on_an_api_key_stays_in_dollars_and_says_why(home, history):
    session = ResumableSessionBuilder(home, history[-1].at - 7200, seed=20)
    session.add_turn(build_bash_call("make", 40_000))
    async with open_pane(home, session.id) as pane:
        await pane.wait_for_quota_use()
        assert (pane.snapshot.has_subscription, pane.snapshot.unit) == (True, Unit.USD)
        await pane.press_keys("u")
        await pane.wait_for_text("This session is in dollars")


async def test_browser_prices_live_sessions_of_the_plan_in_percent(home, plan, live_session, tmp_path):
    other_profile = AppPaths(home.data_directory, str(tmp_path / "other-profile"))
    started_at = live_session.at - 60
    sessions = {
        "same login": SubscriberSessionBuilder(home, live_session.at, plan, seed=21),
        "API key": ResumableSessionBuilder(home, started_at, seed=22),
        "other login": SubscriberSessionBuilder(other_profile, started_at, Plan(), seed=23),
    }
    for title, session in sessions.items():
        session.add_title(title)
        session.add_turn(build_bash_call("make", 150_000))
    now = sessions["same login"].at
    async with open_pane(home, live_session.id, (140, 40), lambda: now) as pane:
        await pane.wait_for_quota_use()
        alerted_units = {}
        pane.app.alert_dispatcher.check_alerts = lambda snapshot: alerted_units.update({snapshot.name: snapshot.unit})
        await pane.press_keys("s")
        await pane.wait_until(lambda: sessions.keys() <= alerted_units.keys())
        assert [alerted_units[title] for title in sessions] == [Unit.FIVE_HOURS, Unit.USD, Unit.USD]
        row_percent = re.search(r"(?m)same login.*?([\d.]+)%$", await pane.wait_until_idle())[1]
        assert float(row_percent) == pytest.approx(plan.percent_by_session[sessions["same login"].id], rel=0.15)
        await pane.press_keys("escape", "u", "s")
        await pane.wait_until(lambda: re.search(r"same login.*\$\d", pane.text))


async def test_browser_gives_ended_sessions_in_percent_and_the_key_switches_them(home, plan, history):
    async with open_pane(home, history[-1].id, (140, 40), lambda: time.time() + 7200) as pane:
        await pane.wait_for_quota_use()
        await pane.press_keys("s")
        screen_text = await pane.wait_for_text("Task 2", "% of a weekly limit")
        row_percent = re.search(r"Task 2.* ([\d.]+)% *$", screen_text, re.MULTILINE)[1]
        assert float(row_percent) == pytest.approx(plan.percent_by_session[history[1].id], rel=0.1)
        assert "$0." not in screen_text
        await pane.press_keys("u")
        await pane.wait_until(lambda: re.search(r"Task 2.*\$\d", pane.text))


async def test_api_user_has_no_key_and_no_query(shop, monkeypatch):
    queries = []
    monkeypatch.setattr(UsageQueries, "query_index", lambda *arguments: queries.append(arguments))
    shop.add_turn()
    async with open_pane(shop.home, shop.id, (200, 40)) as pane:
        await pane.wait_until_idle()
        pane.app.quota_use_tracker.handle_tick()
        assert "u unit" not in await pane.press_keys("u")
        assert pane.app.prefers_quota
        assert pane.app.index_worker.is_idle
    assert not queries
