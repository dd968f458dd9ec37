"""Tests `report` in percent of a quota, against a plan whose true percentages are known."""

import json
import re
import time

import pytest

from ctxlens_tui.app.demo.plan import Plan
from tests.support.commands import run_tui, write_file
from tests.support.subscription import SubscriberSessionBuilder, write_subscriber_history


def parse_week_percent(report):
    return float(re.search(r"([\d.]+)% of the week", report)[1])


@pytest.mark.parametrize("output_format", ["text", "markdown"])
@pytest.mark.parametrize(("has_five_hours", "header"), [(True, "of 5h"), (False, "of week")])
def test_report_is_in_percent(home, output_format, has_five_hours, header):
    plan = Plan(0.1, has_five_hours=False) if not has_five_hours else Plan()
    session = write_subscriber_history(home, plan, time.time())[1]
    report = run_tui("report", session.id, "--format", output_format)
    assert parse_week_percent(report) == pytest.approx(plan.percent_by_session[session.id], rel=0.12)
    assert header in report
    assert re.search(r"last turn\W+[\d.]+% of", report)
    assert not re.search(r"\$\d|¢", report)


def test_total_agrees_with_spend_and_includes_what_has_no_transcript_row(home):
    plan = Plan(0.25)
    write_subscriber_history(home, plan, time.time() - 7 * 3600)
    session = SubscriberSessionBuilder(home, time.time() - 600, plan, seed=20)
    session.add_turn(session.build_read_call("a.py", 60_000))
    session._cost += 1
    plan.add_external_use(session.at, 1 / plan.weight_per_point)  # the same side call, on the meters
    session.add_turn()
    expected = json.loads(run_tui("spend", session.id, "--format", "json"))["quota_percent"]
    assert parse_week_percent(run_tui("report", session.id)) == pytest.approx(expected, abs=0.051)


def test_flag_overrides_setting_and_json_stays_in_dollars(home):
    session = write_subscriber_history(home, Plan(), time.time())[1]
    in_dollars = run_tui("report", session.id, "--unit", "usd")
    assert "of the week" not in in_dollars
    cost_usd = json.loads(run_tui("report", session.id, "--format", "json", "--unit", "quota"))["cost_usd"]
    assert f"${cost_usd:.2f}" in in_dollars
    write_file(home.config_path, 'unit = "usd"')
    assert "of the week" not in run_tui("report", session.id)
    assert "of the week" in run_tui("report", session.id, "--unit", "quota")


def test_too_few_readings_leave_dollars(home):
    session = SubscriberSessionBuilder(home, time.time() - 60, Plan(), seed=1)
    session.add_turn()
    assert re.search(r"cost +≈?\$", run_tui("report", session.id))
