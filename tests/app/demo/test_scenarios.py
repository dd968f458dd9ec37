"""Tests that the demo's quota readings agree with its requests."""

import time
from itertools import islice

import pytest

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.feeds.cost.period import Period
from tests.support.commands import run_tui
from tests.support.sessions import load_usage_report


def test_requests_explain_the_week_except_for_a_little_external_use(home):
    now = time.time()
    plan = scenarios.build_current_sessions(home, now).plan
    scenarios.build_earlier_sessions(home, now)
    quota = load_usage_report(home, Period(plan.week.resets_at - plan.week.period_seconds)).quota
    assert plan.five_hours.percent == pytest.approx(38, abs=1)
    assert 50 <= plan.week.percent <= 60
    assert 2 <= quota.external_percent <= 6
    assert quota.percent + quota.external_percent == pytest.approx(plan.week.percent, abs=1)


def test_five_hour_meter_rises_but_is_not_full_after_ten_minutes(home):
    session = scenarios.build_current_sessions(home, time.time())
    for _ in islice(scenarios.generate_turns(session), round(600 / scenarios.STEP_INTERVAL_SECONDS)):
        pass
    assert 60 < session.build_payload()["rate_limits"]["five_hour"]["used_percentage"] < 100


def test_preview_has_data_for_the_quota_segments(home):
    assert run_tui("preview", "--segments", "limits").strip() == "5h 38% · week 61%"
    assert run_tui("preview", "--segments", "high-limits").strip() == "week 61%"
