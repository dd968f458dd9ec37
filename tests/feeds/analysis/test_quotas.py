"""Selection of the current quota reading across sessions."""

import os
import time

import pytest

from ctxlens_tui.feeds.discovery.quotas import MAX_FEEDS_PER_LOGIN, QuotaTracker
from ctxlens_tui.feeds.messages.quotas import format_quota_exhaustion
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from tests.support.commands import run_hook, run_report, run_tui
from tests.support.payloads import build_cache_counters, build_payload, build_turn_event
from tests.support.sessions import load_session, record_payloads

NOW = time.time()


def record_reading(
    home,
    session_id,
    used,
    age_seconds,
    resets_in=7200,
    api_ms=1,
    name="five_hour",
    quota_fields=None,
    env=None,
    **fields,
):
    """Append a payload, `age_seconds` old, in which the quota `name` is `used` percent used."""
    quotas = {name: {"used_percentage": used, "resets_at": NOW + resets_in} | (quota_fields or {})}
    status = build_payload(
        1000, session_id=session_id, rate_limits=quotas, cost={"total_api_duration_ms": api_ms}, **fields
    )
    record_payloads(home, status, at=NOW - age_seconds, env=env)


def get_current_quota(home):
    (quota,) = QuotaTracker(home).get_quotas(NOW)
    return quota


def start_session(home, session_id, age_seconds, api_ms=0, env=None):
    """Append the payload that precedes a process's first request, which has no quotas."""
    status = build_payload(session_id=session_id, cost={"total_api_duration_ms": api_ms})
    record_payloads(home, status, at=NOW - age_seconds, env=env)


def test_quota_uses_newest_reading_of_any_session(home):
    record_reading(home, "old", 30, 1500)
    record_reading(home, "new", 50, 300)
    assert get_current_quota(home).used_percentage == 50
    assert QuotaTracker(home).get_quotas(NOW + 7300) == ()


@pytest.mark.parametrize("resets_in", [7200, 60], ids=["current period", "earlier period"])
def test_repeated_readings_of_idle_session_are_ignored(home, resets_in):
    record_reading(home, "busy", 95, 200)
    for age_seconds in range(300, 0, -1):  # more records than the scanned tail of a feed holds
        record_reading(home, "idle", 10, age_seconds / 2, resets_in)
    assert get_current_quota(home).used_percentage == 95


def test_decrease_is_accepted_after_new_request(home):
    record_reading(home, "busy", 95, 200)
    record_reading(home, "busy", 20, 100, api_ms=2)
    assert get_current_quota(home).used_percentage == 20


def test_quotas_are_tracked_per_login(home, tmp_path):
    for login, used, resets_in in (("work", 91, 3600), ("personal", 4, 7200)):
        transcript_path = str(tmp_path / login / "projects" / "shop" / "x.jsonl")
        record_reading(home, login, used, used, resets_in, transcript_path=transcript_path)
    assert [run_report(login)["rate_limits"]["five_hour"]["used_percentage"] for login in ("work", "personal")] == [
        91,
        4,
    ]


@pytest.mark.parametrize(("period", "runs_out_in"), [("daily", 4 * 3600), ("monthly", None)])
def test_spend_limit_uses_its_own_period_and_amounts(home, period, runs_out_in):
    quota_fields = {"period": period, "used_usd": 40, "limit_usd": 50}
    record_reading(home, "s", 80, 0, 8 * 3600, name="spend_limit", quota_fields=quota_fields)
    assert get_current_quota(home).runs_out_at == (pytest.approx(NOW + runs_out_in, abs=1) if runs_out_in else None)
    assert f"80%, $40.00 of $50.00 {period}" in run_tui("report")


@pytest.mark.parametrize("restored_api_ms", [0, 5000], ids=["new", "resumed"])
@pytest.mark.parametrize("repeat_count", [0, 3000])
def test_first_reading_of_a_process_is_fresh(home, restored_api_ms, repeat_count):
    record_reading(home, "old", 60, 900)
    start_session(home, "new", 800, restored_api_ms)
    for index in range(1 + repeat_count):
        record_reading(home, "new", 2, 700 - index / 10, api_ms=restored_api_ms + 900)
    quota = get_current_quota(home)
    assert (quota.used_percentage, quota.read_at) == (2, pytest.approx(NOW - 700, abs=0.01))


@pytest.mark.parametrize("repeat_count", [3, 3000])
@pytest.mark.parametrize(("stale", "fresh"), [(60, 2), (10, 95)])
def test_repeats_of_an_idle_session_do_not_replace_a_fresh_reading(home, stale, fresh, repeat_count):
    start_session(home, "idle", 1000)
    record_reading(home, "idle", stale, 900)
    start_session(home, "new", 800)
    record_reading(home, "new", fresh, 700)
    for index in range(repeat_count):
        record_reading(home, "idle", stale, 600 - index / 10)
    assert get_current_quota(home).used_percentage == fresh


@pytest.mark.parametrize(("request_age_seconds", "expected"), [(900, 50), (100, 70), (100, 2)])
def test_reading_without_a_predecessor_is_dated_by_its_request(home, request_age_seconds, expected):
    start_session(home, "busy", 800)
    record_reading(home, "busy", 50, 700)
    cache = build_cache_counters(9, expires_at=NOW - request_age_seconds + 300)
    record_reading(home, "installed", 70 if expected == 50 else expected, 50, prompt_cache=cache)
    assert get_current_quota(home).used_percentage == expected


@pytest.mark.parametrize("stale", [1, 60])
def test_reading_inherited_across_clear_is_stale(home, stale):
    start_session(home, "busy", 800)
    record_reading(home, "busy", 20, 700)
    record_reading(home, "cleared", stale, 100, api_ms=0)
    assert get_current_quota(home).used_percentage == 20


def test_two_processes_of_one_session_do_not_refresh_each_other(home):
    idle_env, busy_env = {"CLAUDE_PID": "1"}, {"CLAUDE_PID": "2"}
    record_reading(home, "shared", 10, 900, api_ms=9000, env=idle_env)
    record_reading(home, "shared", 40, 800, api_ms=2000, env=busy_env)
    record_reading(home, "shared", 10, 700, api_ms=9000, env=idle_env)
    assert get_current_quota(home).used_percentage == 40


def test_expiry_of_one_quota_does_not_refresh_another(home):
    weekly = {"seven_day": {"used_percentage": 60, "resets_at": NOW + 7200}}
    expiring = {"five_hour": {"used_percentage": 9, "resets_at": NOW - 200}}
    record_payloads(home, build_payload(1000, rate_limits=weekly | expiring), at=NOW - 900)
    start_session(home, "new", 800)
    record_reading(home, "new", 2, 700, name="seven_day")
    record_payloads(home, build_payload(1000, rate_limits=weekly), at=NOW - 100)
    assert get_current_quota(home).used_percentage == 2


def test_plugin_readings_are_fresh_unless_the_turn_made_no_request():
    def complete_turn(session_id, used, usd):
        turn = build_turn_event(usd=usd) | {"session_id": session_id}
        turn["usage"]["rateLimits"][0]["percentUsed"] = used
        run_hook("turn", turn)
        return run_report(session_id)["rate_limits"]["five_hour"]["used_percentage"]

    turns = [("old", 60, 0.5), ("new", 30, 0.1), ("new", 2, 0.2), ("old", 60, 0.5)]
    assert [complete_turn(*turn) for turn in turns] == [60, 30, 2, 2]


@pytest.mark.parametrize("newer_feeds", ["another login", "no quotas"])
def test_newest_reading_is_found_behind_many_newer_feeds(home, tmp_path, newer_feeds):
    record_reading(home, "own", 41, 900)
    os.utime(home.get_feed_path("own"), (NOW - 900, NOW - 900))
    transcript_path = str(tmp_path / "work" / "projects" / "shop" / "x.jsonl")
    for index in range(MAX_FEEDS_PER_LOGIN + 1):
        if newer_feeds == "another login":
            record_reading(home, f"other-{index}", 91, 100, transcript_path=transcript_path)
        else:
            start_session(home, f"other-{index}", 100)
    assert get_current_quota(home).used_percentage == 41


def test_forecast_restarts_after_an_early_reset(home):
    for api_ms, (used, age_seconds) in enumerate([(90, 3700), (5, 3600), (40, 1800), (80, 0)], 1):
        record_reading(home, "s", used, age_seconds, resets_in=1800, api_ms=api_ms)
    quota = get_current_quota(home)
    assert quota.runs_out_at == pytest.approx(NOW + 20 * 3600 / 75, abs=61)
    assert format_quota_exhaustion(quota, NOW).startswith("at the pace since ")


def test_readings_out_of_order_are_not_an_early_reset(home):
    for api_ms, used in enumerate([4, 1, 80, 72], 1):
        record_reading(home, "s", used, 100 - api_ms, api_ms=api_ms)
    assert get_current_quota(home).early_reset is None


def test_repeat_from_before_an_early_reset_is_ignored(home):
    record_reading(home, "busy", 95, 300)
    record_reading(home, "busy", 2, 200, api_ms=2)
    record_reading(home, "idle", 90, 100)
    quota = get_current_quota(home)
    assert (quota.used_percentage, quota.runs_out_at) == (2, None)


@pytest.mark.parametrize("resets_in", [86_400, 6 * 86_400])
def test_account_switch_discards_the_previous_quotas(home, resets_in):
    record_reading(home, "s", 90, 300)
    record_reading(home, "s", 90, 200, 3 * 86_400, api_ms=2, name="seven_day")
    assert [bool(quota.runs_out_at) for quota in QuotaTracker(home).get_quotas(NOW)] == [True, True]
    record_reading(home, "s", 12, 100, resets_in, api_ms=3, name="seven_day")
    quota = get_current_quota(home)
    assert (quota.name, quota.used_percentage, quota.runs_out_at, quota.early_reset) == ("seven_day", 12, None, None)


def test_historical_snapshot_has_the_forecast_of_its_time(shop):
    for used in (80, 10):
        shop.extra_fields["rate_limits"] = {"five_hour": {"used_percentage": used, "resets_at": shop.at + 3 * 3600}}
        shop.add_turn()
    session = load_session(shop.home, shop.id)
    (quota,) = build_snapshot(session, shop.at + 86_400, len(session.timeline.requests) - 2).quotas
    assert quota.runs_out_at == pytest.approx(quota.read_at + 1800, abs=120)
