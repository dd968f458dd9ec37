"""A quota's forecast, its text and the daily allowance."""

import random
import time

import pytest

from ctxlens_tui.feeds.analysis.quotas import (
    add_forecast,
    compute_daily_allowance,
    estimate_exhaustion_time,
    get_period_start,
)
from ctxlens_tui.feeds.analysis.snapshot import EarlyReset, Quota
from ctxlens_tui.feeds.messages.quotas import format_quota_exhaustion

HOUR, DAY, WEEK = 3600, 86_400, 7 * 86_400
START = time.mktime((2026, 6, 1, 0, 0, 0, 0, 0, -1))  # a Monday


def build_weekly_quota(used, elapsed_seconds, **fields):
    return Quota("seven_day", used, START + WEEK, START + elapsed_seconds, **fields)


def generate_week(rng):
    """Return (elapsed seconds, weight) of each request of a week with uneven days, starting on any weekday."""
    first_day, requests = rng.randrange(7), []
    for day in range(7):
        if rng.random() < (0.3 if (first_day + day) % 7 >= 5 else 0.9):
            intensity = rng.lognormvariate(0, 0.7)
            requests += [(day * DAY + rng.uniform(9, 19) * HOUR, intensity * rng.uniform(0.2, 1)) for _ in range(100)]
    return sorted(requests)


def has_forecast(requests, final_percent):
    """Return whether any truncated reading has a forecast, with `requests` scaled to total `final_percent`."""
    scale, used = final_percent / sum(weight for _, weight in requests), 0
    for elapsed_seconds, weight in requests:
        if estimate_exhaustion_time(build_weekly_quota(int(used), elapsed_seconds), START + elapsed_seconds):
            return True
        used += weight * scale
    return False


@pytest.mark.parametrize(("final_percent", "low", "high"), [(50, 0, 0), (70, 0, 0.25), (100, 1, 1), (130, 1, 1)])
def test_share_of_generated_weeks_with_a_forecast(final_percent, low, high):
    rng = random.Random(1)
    weeks = [week for _ in range(300) if (week := generate_week(rng))]
    assert low <= sum(has_forecast(week, final_percent) for week in weeks) / len(weeks) <= high


@pytest.mark.parametrize(
    ("used", "elapsed_days", "expected_days"),
    [(59, 1, None), (60, 3, 5), (60, 4, None), (70, 4.5, None), (75, 4.5, 6), (75, 5.5, None), (100, 3, None)],
)
def test_weekly_forecast_extrapolates_the_average_pace(used, elapsed_days, expected_days):
    quota = build_weekly_quota(used, elapsed_days * DAY)
    assert estimate_exhaustion_time(quota, quota.read_at) == (expected_days and START + expected_days * DAY)


@pytest.mark.parametrize(("used", "expected"), [(70, ""), (80, "at this period's pace it runs out at 01:15")])
def test_five_hour_forecast_needs_more_than_70_percent(used, expected):
    quota = add_forecast(Quota("five_hour", used, START + 5 * HOUR, START + HOUR), START + HOUR)
    assert format_quota_exhaustion(quota, START + HOUR) == expected


def test_forecast_is_not_measured_before_its_reading():
    quota = build_weekly_quota(80, 2 * DAY)
    assert estimate_exhaustion_time(quota, quota.read_at - 0.001) == START + 2.5 * DAY


def test_forecast_recedes_and_clears_without_readings():
    quota = build_weekly_quota(80, 2 * DAY)
    forecasts = [estimate_exhaustion_time(quota, START + seconds) for seconds in (2 * DAY + 59, 4 * DAY, 6 * DAY)]
    assert forecasts == [START + 2.5 * DAY, START + 5 * DAY, None]


@pytest.mark.parametrize(
    "quota",
    [
        Quota("seven_day", 90, None, START),
        Quota("unknown", 90, START + DAY, START),
        Quota("seven_day", 90, START + 2 * WEEK, START),
        Quota("seven_day", 90, START - 1, START - DAY),
        Quota("seven_day", 90, START + DAY, START, early_reset=EarlyReset(START - HOUR, 0)),
        Quota("seven_day", 90, START + 5 * DAY, START, early_reset=EarlyReset(START - DAY, 85)),
    ],
    ids=["no reset time", "no period", "not begun", "ended", "short span", "small increase"],
)
def test_no_forecast_without_a_measurable_pace(quota):
    assert estimate_exhaustion_time(quota, START) is None


@pytest.mark.parametrize(
    ("used", "expected"),
    [
        (40, ""),
        (60, "at this week's pace it runs out Sat"),
        (95, "at this week's pace it runs out today"),
        (100, "the limit is reached"),
    ],
)
def test_forecast_text_names_its_basis(used, expected):
    quota = build_weekly_quota(used, 3.2 * DAY)
    assert format_quota_exhaustion(add_forecast(quota, quota.read_at), quota.read_at) == expected


@pytest.mark.parametrize(
    ("name", "used", "resets_at", "expected"),
    [
        ("seven_day", 40, START + 5 * DAY, 12),
        ("seven_day", 40, START + HOUR, 60),
        ("spend_limit", 112, START + 5 * DAY, 0),
        ("seven_day", 40, None, None),
        ("seven_day", 40, START, None),
        ("five_hour", 40, START + HOUR, None),
    ],
)
def test_daily_allowance(name, used, resets_at, expected):
    assert compute_daily_allowance(Quota(name, used, resets_at, START), START) == expected


def test_period_start_is_that_of_the_named_quota():
    quotas = (Quota("five_hour", 1, START + 6 * HOUR, START), build_weekly_quota(1, 0))
    starts = [get_period_start(quotas, name) for name in ("five_hour", "seven_day", "spend_limit")]
    assert starts == [START + HOUR, START, None]
