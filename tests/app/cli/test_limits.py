"""Tests the `limits` command, and the reports of quota periods behind it."""

import json
import re
import time

import pytest

from ctxlens_tui.app.demo.plan import Plan
from ctxlens_tui.feeds.analysis.quota_curve import TimedUse, build_project_curve, sum_uses_since
from ctxlens_tui.feeds.index import queries as queries_module
from ctxlens_tui.feeds.index.indexer import use_index
from ctxlens_tui.feeds.index.queries import Query
from ctxlens_tui.feeds.index.quota_report import QuotaQueries
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.periods import QuotaPeriod, Step
from tests.support.commands import run_tui
from tests.support.subscription import write_subscriber_history, write_subscriber_session

HOUR, DAY = 3600, 86_400


def run_limits_json():
    return json.loads(run_tui("limits", "--format", "json"))


def build_week_reports(home, *, is_partial=False):
    """Return the report of every week, the running one first."""

    def build_reports(index):
        index.update_all(with_usage=True)
        queries = QuotaQueries(index, Query(login_transcript=""), time.time(), is_partial=is_partial)
        return [queries.build_report(Unit.WEEK, back) for back in range(len(queries.periods[Unit.WEEK]))]

    return use_index(home, build_reports)


def get_final_level(report):
    return sum(report.curve.get_levels(time.time()))


def get_last_reading(session, name="seven_day"):
    return session.extra_fields["rate_limits"][name]


def test_json_has_each_reading_and_the_daily_allowance(home):
    sessions = write_subscriber_history(home, Plan(), time.time())
    result, reading = run_limits_json(), get_last_reading(sessions[-1])
    days_left = (reading["resets_at"] - time.time()) / DAY
    allowance = pytest.approx((100 - reading["used_percentage"]) / days_left, rel=0.01)
    assert list(result) == ["format", "cache_read_weight", "limits"]
    assert 0.01 < result["cache_read_weight"] < 0.05
    assert result["limits"]["seven_day"] == reading | {"runs_out_at": None, "daily_allowance_percent": allowance}
    assert result["limits"]["five_hour"]["daily_allowance_percent"] is None


def test_text_has_both_meters_and_sanitised_session_names(home):
    sessions = write_subscriber_history(home, Plan(), time.time())
    sessions[-1].add_title("Fix \x1b[2Jrefunds")
    output = run_tui("limits")
    for label, name in (("week", "seven_day"), ("5 hours", "five_hour")):
        assert re.search(
            rf"(?m)^{label} ─+ {get_last_reading(sessions[-1], name)['used_percentage']}% · resets", output
        )
    assert all(part in output for part in ("% a day", "% today", "api · Fix refunds", "command output"))
    assert "\x1b" not in output
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.parametrize("has_session", [False, True])
def test_api_user_gets_one_line_and_empty_json(shop, has_session):
    if has_session:
        shop.add_turn()
    assert re.fullmatch(r"No status line has reported a plan's limits.*\n", run_tui("limits"))
    assert run_limits_json() == {"format": 1, "cache_read_weight": None, "limits": {}}


def test_spend_limit_is_listed_without_attribution(shop):
    shop.extra_fields["rate_limits"] = {"spend_limit": {"used_percentage": 40, "resets_at": time.time() + 3 * DAY}}
    shop.add_turn()
    assert re.fullmatch(r"spend ─+ 40% · resets .*\n60% left, or 20% a day\n", run_tui("limits"))
    assert list(run_limits_json()["limits"]) == ["spend_limit"]


def test_too_few_readings_give_the_meter_and_forecast_but_no_attribution(shop):
    shop.extra_fields["rate_limits"] = {"seven_day": {"used_percentage": 80, "resets_at": time.time() + 4 * DAY}}
    shop.add_turn()
    output = run_tui("limits")
    assert all(part in output for part in ("80% · resets", "at this week's pace it runs out", "too few readings"))
    assert not any(part in output for part in ("by session", "external", "% today", "5 hours"))
    assert run_limits_json()["limits"]["seven_day"]["runs_out_at"] == pytest.approx(time.time() + 0.75 * DAY, abs=HOUR)


def test_ended_periods_are_not_shown_as_running(home):
    write_subscriber_history(home, Plan(), time.time() - 8 * DAY)
    output = run_tui("limits")
    assert all(part in output for part in ("no reading since the reset", "last read", "Task", "no period is running"))
    assert "a day" not in output
    assert run_limits_json()["limits"] == {}


def test_curve_is_stacked_by_project_and_ends_at_the_meter(home):
    plan = Plan()
    sessions = write_subscriber_history(home, plan, time.time() - 3 * HOUR)
    plan.add_external_use(time.time() - 2 * HOUR, 8)
    write_subscriber_session(home, plan, time.time() - HOUR, 9, project="/work/docs")
    (report,) = build_week_reports(home)
    percents = {layer.name: layer.percent for layer in report.curve.layers}
    assert percents["api"] == pytest.approx(sum(plan.percent_by_session[s.id] for s in sessions[1::2]), rel=0.1)
    assert percents["external"] == pytest.approx(8, abs=1)
    assert get_final_level(report) == pytest.approx(plan.week.percent, abs=1)
    assert get_final_level(report) == pytest.approx(report.usage.cost + report.usage.external_cost)


def test_partly_read_index_gives_only_the_meter(home):
    sessions = write_subscriber_history(home, Plan(), time.time())
    (report,) = build_week_reports(home, is_partial=True)
    assert (report.usage, report.today_percent, report.curve.layers) == (None, None, [])
    assert get_final_level(report) == get_last_reading(sessions[-1])["used_percentage"]


def test_curve_falls_with_the_meter(home):
    plan = Plan()
    write_subscriber_history(home, plan, time.time() - 6 * HOUR)
    plan.week.percent = 0
    write_subscriber_session(home, plan, time.time() - HOUR, 9)
    assert get_final_level(build_week_reports(home)[0]) == pytest.approx(plan.week.percent, abs=1)
    assert re.search(r"Reported usage fell from \d+% to 0%", run_tui("limits"))


def test_exhausted_meter_has_no_allowance(home):
    write_subscriber_history(home, Plan(weight_per_point=0.05, has_five_hours=False), time.time())
    output = run_tui("limits")
    assert all(part in output for part in ("100% · resets", "the limit is reached"))
    assert "left" not in output
    assert get_final_level(build_week_reports(home)[0]) == pytest.approx(100, abs=0.5)


def test_overlapping_weeks_of_two_logins_are_separate_and_attributed_once(home, monkeypatch):
    first_plan, second_plan, now = Plan(), Plan(), time.time()
    write_subscriber_history(home, first_plan, now - DAY)
    write_subscriber_session(home, second_plan, now - 12 * HOUR, 20, project="/work/other")
    second_plan.week.percent = 0
    write_subscriber_session(home, second_plan, now - 6 * HOUR, 21, project="/work/other")
    write_subscriber_session(home, first_plan, now - HOUR, 22)
    calls, attribute_quotas = [], queries_module.attribute_quotas
    monkeypatch.setattr(queries_module, "attribute_quotas", lambda inputs: calls.append(1) or attribute_quotas(inputs))
    running, other = build_week_reports(home)
    assert {layer.name for layer in running.curve.layers if layer.is_project} == {"shop", "api"}
    assert {layer.name for layer in other.curve.layers if layer.is_project} == {"other"}
    assert get_final_level(running) == pytest.approx(first_plan.week.percent, abs=1)
    assert (len(running.usage.quota.falls), len(other.usage.quota.falls), len(calls)) == (0, 1, 1)


def test_today_excludes_external_use_that_may_be_from_an_earlier_day():
    period = QuotaPeriod(0, 7 * DAY, 0, [Step(HOUR, DAY + 10, 2, 30), Step(DAY + 20, DAY + 50, 30, 36)])
    external_uses = [TimedUse(DAY + 9, 27, None), TimedUse(DAY + 49, 5, None)]
    assert sum_uses_since(period, [TimedUse(10, 2, "shop"), TimedUse(DAY + 5, 1, "shop"), *external_uses], DAY) == 6


def test_small_projects_share_one_layer():
    uses = [TimedUse(number, number, f"p{number}") for number in range(1, 8)]
    curve = build_project_curve(QuotaPeriod(0, 7 * DAY, 0), uses)
    assert [layer.name for layer in curve.layers] == ["p7", "p6", "p5", "p4", "p3", "other projects"]
    assert (curve.get_levels(0), curve.get_levels(3)) == ((0,) * 6, (0, 0, 0, 0, 3, 3))
