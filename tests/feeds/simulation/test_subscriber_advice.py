"""Tests `what-if`, `advise` and the advice view on a subscriber's sessions and readings."""

import json
import re
import time

import pytest

from ctxlens_tui.app.demo.plan import Plan
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.advice import add_skills, write_skill
from tests.support.commands import run_tui
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder
from tests.support.subscription import SubscriberSessionBuilder, write_subscriber_history, write_subscriber_session


def run_json(*arguments):
    return json.loads(run_tui(*arguments, "--format", "json"))


def write_long_sessions(home, plan, *, prepare=None):
    """Write three sessions whose window grows to over 300k, and return the last."""
    for seed in range(3):
        session = SubscriberSessionBuilder(home, time.time() - (3 - seed) * 30_000, plan, seed=seed)
        session.ttl = "1h"
        if prepare:
            prepare(session)
        for index in range(55):
            session.add_turn(session.build_read_call(f"{index}.py", 6000))
    return session


@pytest.mark.parametrize("since", ["all", "week", "reset"])
def test_empty_scenario_gives_the_percent_of_spend(home, since):
    write_subscriber_history(home, Plan(), time.time())
    result, percent = run_json("what-if", "--since", since), run_json("spend", "--since", since)["quota_percent"]
    assert result["actual_quota_percent"] == result["quota_percent"] == pytest.approx(percent)
    assert (" of five hours" if since == "reset" else " of the week") in run_tui("what-if", "--since", since)


def test_session_argument_gives_its_own_percent(home):
    plan = Plan()
    session = write_subscriber_history(home, plan, time.time())[2]
    result = run_json("what-if", session.id)
    assert result["quota_percent"] == pytest.approx(plan.percent_by_session[session.id], rel=0.15)


@pytest.mark.parametrize("is_other_login", [True, False])
def test_sessions_off_the_plan_change_dollars_but_no_percentage(home, tmp_path, is_other_login):
    write_subscriber_history(home, Plan(), time.time())
    before = run_json("what-if", "--ttl", "1h")
    if is_other_login:
        write_subscriber_session(AppPaths(home.data_directory, str(tmp_path / "work")), Plan(), time.time() - 10**5, 99)
    else:
        session = ResumableSessionBuilder(home, time.time() - 10**6, seed=99)
        session.extra_fields["rate_limits"] = None
        session.add_turn(session.build_read_call("large.py", 90_000))
        session.at += 400
        session.add_turn()
    after = run_json("what-if", "--ttl", "1h")
    assert after["sessions"] == before["sessions"] + 1
    assert after["usd"] > before["usd"]
    assert after["quota_percent"] == pytest.approx(before["quota_percent"], rel=0.005)


def test_unit_option_chooses_which_savings_decide(home):
    write_long_sessions(home, Plan(read_weight=0.01))
    in_dollars, in_percent = run_json("advise", "--unit", "usd"), run_json("advise")
    assert (in_dollars["unit"], in_percent["unit"]) == ("usd", "quota")
    assert '{"promptCacheTtl": "5m"}' in [change["setting"] for change in in_dollars["changes"]]
    assert "ttl" not in [change["id"] for change in in_percent["changes"]]
    assert in_dollars["baseline_quota_percent"] == in_percent["baseline_quota_percent"] > 0
    assert in_dollars["baseline_usd"] == in_percent["baseline_usd"]


def test_skill_must_reach_the_threshold_in_weight(home):
    tokens_by_name = {"small": 1500, "large": 20_000}
    write_long_sessions(home, Plan(read_weight=0.01), prepare=lambda session: add_skills(session, tokens_by_name))
    for name in tokens_by_name:
        write_skill(home.claude_directory, name)

    def list_advised_skills(unit):
        changes = {change["id"]: change for change in run_json("advise", "--unit", unit)["changes"]}
        return set(json.loads(changes["skill"]["setting"])["skillOverrides"])

    assert (list_advised_skills("usd"), list_advised_skills("quota")) == ({"small", "large"}, {"large"})


async def test_advice_view_and_its_curve_follow_the_unit(home):
    session = write_long_sessions(home, Plan(read_weight=0.05))
    async with open_pane(home, session.id, (100, 40)) as pane:
        await pane.wait_until_idle()
        await pane.press_keys("$", "a")
        await pane.wait_until(lambda: "usage by auto-compact window" in pane.text)
        assert re.search(r"saves +≈[\d.]+% of the week \(", pane.text)
        assert re.search(r"\d%┤", pane.text)
        await pane.press_keys("u")
        await pane.wait_until(lambda: "cost by auto-compact window" in pane.text)
        assert re.search(r"saves +≈\$", pane.text)
        assert re.search(r"\$\d+┤", pane.text)
