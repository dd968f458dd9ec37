"""The plugin's check: its toasts, the cold-cache notice, and the alert command."""

import json
import os
import time
from pathlib import Path

import pytest

from ctxlens_tui.app.demo.plan import WEEK, Plan
from ctxlens_tui.app.plugin import alert_command, alerts
from ctxlens_tui.app.plugin.alerts import CheckResult, run_check
from ctxlens_tui.feeds import text
from tests.support.commands import run_hook, run_tui, wait_until, write_file
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder, build_bash_call, load_json_report
from tests.support.subscription import SubscriberSessionBuilder, write_subscriber_history

EXPIRED_SECONDS = 400  # longer than the cache TTL


def check_session(builder, delay_seconds=0, *, is_typing=False):
    return run_check(builder.home, builder.id, builder.at + delay_seconds, is_typing=is_typing)


def list_toast_titles(builder, delay_seconds=0):
    return [toast.partition(":")[0] for toast in check_session(builder, delay_seconds).toasts]


def get_notice(builder, delay_seconds=EXPIRED_SECONDS):
    return next(iter(check_session(builder, delay_seconds, is_typing=True).notice_variants), "")


def add_quota_turn(builder, used_percentage, resets_at):
    builder.extra_fields["rate_limits"] = {"seven_day": {"used_percentage": used_percentage, "resets_at": resets_at}}
    builder.add_turn()


def set_claim_times(app_paths, timestamp):
    for path in Path(app_paths.cache_directory).glob("claim-*"):
        os.utime(path, (timestamp, timestamp))


@pytest.fixture
def large_session(shop):
    shop.add_turn(build_bash_call("ls", 60_000))
    return shop


@pytest.fixture
def subscriber_session(home):
    plan, now = Plan(), time.time()
    write_subscriber_history(home, plan, now - 3600)
    session = SubscriberSessionBuilder(home, now - 1000, plan, seed=99)
    session.add_turn(build_bash_call("ls", 60_000))
    return session


def test_compaction_toast_fires_once_before_each_compaction(shop):
    for _ in range(2):
        shop.add_turn()
        assert list_toast_titles(shop) == []
        shop.add_turn(build_bash_call("ls", 320_000))
        assert list_toast_titles(shop) == ["Auto-compact is near"]
        shop.resume_in_process("4242")
        shop.add_turn()
        assert list_toast_titles(shop) == []
        shop.add_compaction()


def test_miss_toast_fires_once_and_cache_expiry_has_none(large_session):
    assert list_toast_titles(large_session, 250) == []
    large_session.at += EXPIRED_SECONDS
    large_session.add_turn()
    (toast,) = check_session(large_session).toasts
    assert toast.startswith("A cache miss cost $0.") and toast.endswith("past the 5m cache")
    assert list_toast_titles(large_session) == []


def test_fork_does_not_repeat_the_miss_that_it_copied(large_session):
    large_session.at += EXPIRED_SECONDS
    large_session.add_turn()
    assert len(list_toast_titles(large_session)) == 1
    transcript = Path(large_session.transcript)
    write_file(transcript.with_stem("fork"), transcript.read_text().replace(large_session.id, "fork"))
    assert run_check(large_session.home, "fork", large_session.at, is_typing=False).toasts == ()


def test_quota_toast_fires_once_for_a_login_and_period(shop):
    resets_at = int(shop.at) + 3600  # too soon for a forecast
    add_quota_turn(shop, 79, resets_at)
    assert list_toast_titles(shop) == []
    add_quota_turn(shop, 81, resets_at)
    assert check_session(shop).toasts[0].startswith("A rate limit is near: week 81% · resets ")
    set_claim_times(shop.home, time.time() - WEEK)
    next_session = ResumableSessionBuilder(shop.home, shop.at, seed=7)
    add_quota_turn(next_session, 96, resets_at)
    assert list_toast_titles(next_session) == ["A rate limit is near"]
    assert list_toast_titles(shop) == list_toast_titles(next_session) == []
    next_session.at = resets_at + WEEK - 3600
    add_quota_turn(next_session, 81, resets_at + WEEK)
    assert list_toast_titles(next_session) == ["A rate limit is near"]


def test_quota_toast_reports_forecast_and_only_the_most_severe_alert(shop):
    resets_at = int(shop.at) + WEEK // 2
    add_quota_turn(shop, 75, resets_at)
    assert list_toast_titles(shop) == ["A rate limit will run out"]
    add_quota_turn(shop, 96, resets_at)
    assert (list_toast_titles(shop), list_toast_titles(shop)) == (["A rate limit is near"], [])


def test_quota_toast_fires_again_after_early_reset(shop):
    resets_at = int(shop.at) + 3600
    add_quota_turn(shop, 81, resets_at)
    assert list_toast_titles(shop) == ["A rate limit is near"]
    set_claim_times(shop.home, shop.at)
    add_quota_turn(shop, 2, resets_at)
    assert list_toast_titles(shop) == []
    add_quota_turn(shop, 81, resets_at)
    assert (list_toast_titles(shop), list_toast_titles(shop)) == (["A rate limit is near"], [])


def test_rate_limits_setting_suppresses_quota_toast(shop):
    write_file(shop.home.config_path, "[alerts]\nrate_limits = false")
    add_quota_turn(shop, 96, int(shop.at) + 3600)
    assert list_toast_titles(shop) == []


def test_notice_needs_typing_and_a_large_cold_cache(large_session):
    warm_result = check_session(large_session, 100, is_typing=True)
    assert warm_result.notice_variants == () and 150 < warm_result.recheck_seconds <= 200
    assert get_notice(large_session, 100 + warm_result.recheck_seconds).startswith("Cold cache: sending writes ")
    assert check_session(large_session, EXPIRED_SECONDS) == CheckResult()
    write_file(large_session.home.config_path, "[alerts]\ncold_tokens = 100000")
    assert check_session(large_session, EXPIRED_SECONDS, is_typing=True) == CheckResult()


@pytest.mark.parametrize(
    ("model", "heading"), [("claude-opus-5-6", "Cold cache"), ("claude-sonnet-5-6", "Cold cache on Sonnet 5.6")]
)
def test_notice_predicts_the_cost_of_the_next_request(large_session, model, heading):
    large_session.model = model
    large_session.record_status()
    notice, tokens = get_notice(large_session), text.format_tokens(large_session.used)
    prefix, _, costs = notice.partition(", for $")
    assert prefix == f"{heading}: sending writes {tokens} again"
    assert " · /compact ≈$" in costs and " · /clear ≈$" in costs
    previous_usd = load_json_report(large_session.home, large_session.id)["cost_usd"]
    large_session.at += EXPIRED_SECONDS
    large_session.add_turn(text_tokens=1)
    actual_usd = load_json_report(large_session.home, large_session.id)["cost_usd"] - previous_usd
    assert float(costs.split()[0]) == pytest.approx(actual_usd, rel=0.1)  # which includes the prompt and the output


def test_notice_has_no_cost_for_an_unpriced_model(large_session):
    large_session.model = "local-model"
    large_session.record_status()
    assert get_notice(large_session, 0).endswith(f"sending writes {text.format_tokens(large_session.used)} again")


def test_notice_is_absent_until_the_feed_has_the_selected_model(large_session):
    request = {"session_id": large_session.id, "is_typing": True, "selected_model": "claude-sonnet-5-6"}
    assert json.loads(run_hook("alerts", request))["notice_variants"] == []
    large_session.model = "claude-sonnet-5-6"
    large_session.record_status()
    assert "on Sonnet 5.6" in json.loads(run_hook("alerts", request))["notice_variants"][0]


def test_notice_is_absent_after_compaction(large_session):
    large_session.add_compaction()
    assert get_notice(large_session) == ""


@pytest.mark.parametrize(("unit", "expected"), [("quota", "% of five hours"), ("usd", "$")])
def test_subscribers_costs_follow_the_unit_setting(subscriber_session, unit, expected):
    write_file(subscriber_session.home.config_path, f'unit = "{unit}"\n[alerts]\nrate_limits = false')
    notice = get_notice(subscriber_session)
    subscriber_session.at += EXPIRED_SECONDS
    subscriber_session.add_turn()
    (toast,) = check_session(subscriber_session).toasts
    for message in (notice, toast):
        assert expected in message and ("$" in message) == (unit == "usd")
    assert toast.removeprefix("A cache miss cost ").partition(":")[0] in run_tui("report", subscriber_session.id)


def test_notice_is_in_dollars_until_the_index_is_complete(subscriber_session, monkeypatch):
    assert "% of five hours" in get_notice(subscriber_session)
    subscriber_session.add_turn()
    monkeypatch.setattr(alerts, "INDEX_TIMEOUT_SECONDS", 0)
    assert ", for $" in get_notice(subscriber_session)


def test_check_without_anything_to_price_does_not_open_the_index(subscriber_session):
    check_session(subscriber_session, is_typing=True)
    assert not list(Path(subscriber_session.home.cache_directory).glob("index*"))


@pytest.mark.parametrize(("content", "exit_code"), [("[alerts]\nenabled = false", 0), ("[alerts", 1)])
def test_disabled_or_invalid_settings_show_nothing_and_claim_nothing(shop, content, exit_code):
    shop.add_turn(build_bash_call("ls", 320_000))
    request, config_path = {"session_id": shop.id, "is_typing": True}, write_file(shop.home.config_path, content)
    assert not any(json.loads(run_hook("alerts", request, exit_code) or "{}").values())
    config_path.unlink()
    result = json.loads(run_hook("alerts", request))
    assert result["toasts"][0].startswith("Auto-compact is near: ") and result["notice_variants"]


def test_hook_rejects_missing_session_id_and_ignores_unknown_session():
    assert run_hook("alerts", {}, exit_code=1) == ""
    assert not any(json.loads(run_hook("alerts", {"session_id": "unknown", "is_typing": True})).values())


def test_hook_starts_alert_command_without_waiting_for_it(shop, tmp_path):
    output_path, release_path = write_file(tmp_path / "alerts.log", ""), tmp_path / "release"
    command = f'until [ -e {release_path} ]; do sleep 0.05; done; echo "$CTXLENS_ALERT_KIND $CTXLENS_ALERT"'
    write_file(shop.home.config_path, f"[alerts]\ncommand = '{command} >> {output_path}'")
    shop.add_turn(build_bash_call("ls", 320_000))
    (toast,) = json.loads(run_hook("alerts", {"session_id": shop.id}))["toasts"]
    release_path.touch()
    assert wait_until(output_path.read_text) == f"compaction {toast}\n"


async def test_plugin_does_not_repeat_the_commands_that_a_pane_ran(home, tmp_path, monkeypatch):
    output_path, started_commands = write_file(tmp_path / "alerts.log", ""), []
    write_file(home.config_path, f"[alerts]\ncommand = 'echo $CTXLENS_ALERT_KIND >> {output_path}'")
    monkeypatch.setattr(alert_command, "start_detached", lambda command, _: started_commands.append(command))
    session, resets_at = ResumableSessionBuilder(home, time.time()), int(time.time()) + 3600
    session.clock, session.env = time.time, {"CLAUDE_PID": str(os.getpid())}
    add_quota_turn(session, 10, resets_at)
    async with open_pane(home, session.id) as pane:
        await pane.wait_for_text("10%")
        add_quota_turn(session, 81, resets_at)
        session.add_turn(build_bash_call("ls", 320_000))
        await pane.wait_until(lambda: sorted(output_path.read_text().split()) == ["compaction", "limit"])
    assert list_toast_titles(session) == ["Auto-compact is near", "A rate limit is near"]
    assert started_commands == []
