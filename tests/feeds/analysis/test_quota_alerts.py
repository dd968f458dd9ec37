"""The conditions, deduplication and text of a login's quota alerts."""

import time

import pytest

from ctxlens_tui.feeds.analysis.quota_alerts import QuotaAlert, QuotaAlertMonitor
from ctxlens_tui.feeds.analysis.snapshot import EarlyReset, Quota
from ctxlens_tui.feeds.messages.quotas import format_quota_alert
from ctxlens_tui.feeds.storage.config import AlertSettings

NOW = time.mktime((2026, 6, 1, 12, 0, 0, 0, 0, -1))


def build_quota(used, name="five_hour", resets_in=3600, **fields):
    return Quota(name, used, NOW + resets_in, NOW, **fields)


def poll_thresholds(*readings, **settings):
    """Poll each of `readings` in turn. Return the thresholds that each fires, with None for a forecast."""
    monitor = QuotaAlertMonitor(AlertSettings(**settings))
    return [[alert.threshold_percent for alert in monitor.poll_alerts((reading,))] for reading in readings]


@pytest.mark.parametrize("name", ["five_hour", "seven_day"])
def test_each_threshold_fires_once_a_period(name):
    readings = [build_quota(used, name) for used in (10, 79, 80, 79, 94, 95, 100)]
    assert poll_thresholds(*readings) == [[], [], [80], [], [], [95], []]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"resets_in": 3601}, []), ({"resets_in": 21_600}, [80]), ({"early_reset": EarlyReset(NOW, 0)}, [80])],
)
def test_threshold_fires_again_only_after_a_reset(fields, expected):
    assert poll_thresholds(build_quota(10), build_quota(80), build_quota(81, **fields)) == [[], [80], expected]


def test_forecast_fires_once():
    forecast = build_quota(72, runs_out_at=NOW + 60)
    assert poll_thresholds(build_quota(10), forecast, build_quota(72), forecast) == [[], [None], [], []]


def test_simultaneous_conditions_fire_one_alert():
    reading = build_quota(96, runs_out_at=NOW + 60)
    assert poll_thresholds(build_quota(10), reading, reading) == [[], [95], []]


def test_condition_at_the_first_poll_does_not_fire():
    assert poll_thresholds(build_quota(85), build_quota(86), build_quota(95)) == [[], [], [95]]


def test_spend_limit_has_no_thresholds():
    assert poll_thresholds(build_quota(10, "spend_limit"), build_quota(96, "spend_limit")) == [[], []]


@pytest.mark.parametrize("setting", ["enabled", "rate_limits"])
def test_settings_suppress_quota_alerts(setting):
    assert poll_thresholds(build_quota(10), build_quota(96, runs_out_at=NOW + 60), **{setting: False}) == [[], []]


@pytest.mark.parametrize(
    ("alert", "title", "message"),
    [
        (QuotaAlert(build_quota(81), 80), "A rate limit is near", "5 hours 81% · resets 13:00"),
        (QuotaAlert(build_quota(100), 95), "A rate limit is reached", "5 hours 100% · resets 13:00"),
        (
            QuotaAlert(build_quota(72, runs_out_at=NOW + 600)),
            "A rate limit will run out",
            "5 hours 72% · resets 13:00 · at this period's pace it runs out at 12:10",
        ),
    ],
)
def test_alert_text(alert, title, message):
    alert_text = format_quota_alert(alert, NOW)
    assert (alert_text.title, alert_text.message) == (title, message)
