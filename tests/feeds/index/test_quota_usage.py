"""`spend` for a subscriber, from the session files to each format."""

import csv
import os
import shutil
import time

import pytest

from ctxlens_tui.app.demo.plan import WEEK, Plan
from ctxlens_tui.feeds.cost.dimensions import DIMENSIONS
from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import run_spend, run_tui, write_file
from tests.support.sessions import ResumableSessionBuilder, query_usage
from tests.support.subscription import write_subscriber_history, write_subscriber_session


@pytest.fixture
def plan():
    return Plan(0.2)


@pytest.fixture
def sessions(home, plan):
    return write_subscriber_history(home, plan, time.time())


def get_percent_by_session(*arguments):
    return {row["name"]: row["quota_percent"] for row in run_spend("--by", "session", *arguments)["rows"]}


def test_sessions_match_the_truth_and_every_grouping_adds_up(home, plan, sessions):
    assert get_percent_by_session() == pytest.approx(dict(plan.percent_by_session), rel=0.05)
    report = query_usage(home).report
    for name in DIMENSIONS:
        assert sum(row.quota_percent for row in report.rows[name]) == pytest.approx(report.quota.percent), name


def test_periods_that_cut_a_session_add_up(home, sessions):
    cut_at = sessions[2].at - 200
    before, after = (query_usage(home, period).report.quota for period in (Period(until=cut_at), Period(cut_at)))
    assert before.percent + after.percent == pytest.approx(query_usage(home).report.quota.percent)
    assert before.percent > sum(get_percent_by_session()[session.id] for session in sessions[:2])


def test_one_session_has_its_percentage_in_the_history(sessions):
    result = run_spend(sessions[1].id)
    assert result["quota_percent"] == pytest.approx(get_percent_by_session()[sessions[1].id])
    assert result["external_quota_percent"] is None


def test_since_week_and_reset_add_up_to_their_meters(home, plan):
    write_subscriber_history(home, plan, time.time() - WEEK - 3600, 2)
    for seed, hours_ago in ((11, 20), (12, 3), (13, 1.5)):
        session = write_subscriber_session(home, plan, time.time() - hours_ago * 3600, seed)
        if seed == 12:
            plan.add_external_use(session.at + 600, 5)
    for since, meter, external in (("week", plan.week, 5), ("reset", plan.five_hours, 20)):
        result = run_spend("--since", since)
        assert result["since"] == meter.resets_at - meter.period_seconds
        assert result["quota_percent"] + result["external_quota_percent"] == pytest.approx(meter.percent, abs=0.7)
        assert result["external_quota_percent"] == pytest.approx(external, abs=1)
    assert "\nexternal* " in run_tui("spend", "--since", "week", "--by", "project")
    rows = list(csv.DictReader(run_tui("spend", "--since", "week", "--format", "csv").splitlines()))
    assert sum(float(row["quota_percent"]) for row in rows) == pytest.approx(plan.week.percent, abs=0.7)


def test_since_week_leaves_out_the_previous_logins_use(home, plan):
    other_plan = Plan(0.2)
    other_plan.add_external_use(time.time() - 3 * 86_400, 10)
    write_subscriber_history(home, plan, time.time() - 12 * 3600, 3)
    for seed, hours_ago in ((11, 6), (12, 2)):
        write_subscriber_session(home, other_plan, time.time() - hours_ago * 3600, seed)
    result = run_spend("--since", "week")
    assert result["quota_percent"] == pytest.approx(other_plan.percent_by_session.total(), rel=0.1)
    assert result["external_quota_percent"] == pytest.approx(10, abs=1)


def test_percent_is_the_default_and_dollars_are_an_option_or_a_setting(home, sessions):
    output = run_tui("spend")
    assert "% of the weekly limit" in output
    assert "$" not in output
    in_percent, in_dollars = run_spend(), run_spend("--unit", "usd")
    assert (in_percent["unit"], in_dollars["unit"]) == ("quota", "usd")
    assert (in_percent["usd"], in_percent["quota_percent"]) == (in_dollars["usd"], in_dollars["quota_percent"])
    write_file(home.config_path, 'unit = "usd"')
    assert run_tui("spend").startswith("$")
    assert run_spend("--unit", "quota")["unit"] == "quota"


def test_api_user_has_no_percentages(shop):
    shop.add_turn()
    result = run_spend("--unit", "quota")
    assert (result["unit"], result["quota_percent"], result["rows"][0]["quota_percent"]) == ("usd", None, None)
    assert run_tui("spend", "--format", "csv").startswith("name,usd\n")
    assert "weekly limit" in run_tui("spend", "--since", "week", exit_code=1)


def test_too_few_readings_give_no_figure(home):
    write_subscriber_history(home, Plan(50), time.time(), 2)
    result = run_spend()
    assert (result["unit"], result["quota_percent"]) == ("usd", None)
    assert "too few readings" in result["notes"][0]


def test_sessions_on_an_api_key_or_another_login_use_none(home, plan, sessions):
    expected = get_percent_by_session()
    on_api_key = ResumableSessionBuilder(home, sessions[1].at - 300, seed=20)
    on_api_key.add_turn(text_tokens=50_000)
    other_home = AppPaths(home.data_directory, home.claude_directory + "-work")
    on_other_login = write_subscriber_session(other_home, Plan(0.1), sessions[2].at - 300, 21)
    assert get_percent_by_session() == pytest.approx(expected | {on_api_key.id: None, on_other_login.id: None})
    assert "2 sessions on another login or an API key" in run_tui("spend")


def test_session_before_the_first_reading_is_marked_as_estimated(home, plan):
    early = write_subscriber_session(home, plan, time.time() - 2 * WEEK, 30, feed=False)
    write_subscriber_history(home, plan, time.time())
    assert get_percent_by_session()[early.id] == pytest.approx(plan.percent_by_session[early.id], rel=0.15)
    lines = run_tui("spend", "--by", "session").splitlines()
    assert [line.split()[3] for line in lines if line.startswith(("shop", "api")) and "≈" in line] == ["30"]


def test_model_without_a_price_has_a_percentage(home, plan):
    write_subscriber_history(home, plan, time.time() - 4 * 3600)
    session = write_subscriber_session(home, plan, time.time() - 3600, 30, turn_count=0)
    session.model = "claude-opus-9-9"
    for _ in range(20):
        session.add_turn(text_tokens=2000)
    rows = {row["name"]: row["quota_percent"] for row in run_spend("--by", "model")["rows"]}
    assert rows["claude-opus-9-9"] == pytest.approx(plan.percent_by_session[session.id], rel=0.1)


def test_idle_repeats_and_inherited_readings_change_nothing(home, plan):
    idle, *_ = write_subscriber_history(home, plan, time.time() - 3600)
    expected = get_percent_by_session()
    idle.at = time.time() - 1800
    idle.record_status()
    cleared = ResumableSessionBuilder(home, idle.at, seed=20)
    cleared.extra_fields = idle.extra_fields
    cleared.record_status()
    write_subscriber_session(home, plan, time.time() - 1200, 21, turn_count=1)
    result = run_spend()
    assert (result["external_quota_percent"], [note for note in result["notes"] if "fell" in note]) == (0, [])
    assert get_percent_by_session()[idle.id] == pytest.approx(expected[idle.id], rel=0.02)


def test_percentages_outlive_the_transcripts_and_the_cache(home, sessions):
    expected = get_percent_by_session()
    shutil.rmtree(home.projects_directory)
    shutil.rmtree(home.cache_directory)
    assert get_percent_by_session() == pytest.approx(expected)


def test_shared_requests_belong_to_the_session_whose_status_line_saw_them(home, shop):
    for _ in range(4):
        shop.add_turn()
    feed_path = home.get_feed_path(shop.id)
    with open(feed_path) as feed:
        write_file(feed_path, "".join(feed.readlines()[1:]))  # it began after the session did
    with open(shop.transcript) as transcript:
        rows = [row.replace(shop.id, "0-copy") for row in transcript if "api-request" not in row]
    write_file(shop.transcript, "".join(rows).replace("0-copy", shop.id))
    write_file(os.path.join(os.path.dirname(shop.transcript), "0-copy.jsonl"), "".join(rows))
    shared = {summary.key: summary.shared_history.copied_keys for summary in query_usage(home).summaries}
    assert (len(shared[shop.id]), len(shared["0-copy"])) == (1, 3)


@pytest.mark.parametrize(("hours_later", "expected"), [(1, "quota"), (30, "usd")])
def test_subscriber_becomes_an_api_user_after_a_day_on_a_key(home, plan, hours_later, expected):
    write_subscriber_history(home, plan, time.time() - hours_later * 3600)
    ResumableSessionBuilder(home, time.time() - 600, seed=20).add_turn()
    assert run_spend()["unit"] == expected


def test_reading_beside_a_resumed_sessions_old_response_is_ignored(home, plan):
    resumed = write_subscriber_session(home, plan, time.time() - 20 * 3600, 30, feed=False)
    write_subscriber_history(home, plan, time.time())
    expected = get_percent_by_session()
    resumed.has_feed, resumed.at = True, time.time() - 60
    resumed.extra_fields["rate_limits"] = plan.read_quotas(resumed.at)
    resumed.record_status()
    assert get_percent_by_session() == pytest.approx(expected)
    assert run_spend()["external_quota_percent"] == 0
