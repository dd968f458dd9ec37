"""Tests of the `spend` command, and of the options that select a period."""

import csv
import time
from datetime import UTC, datetime

import pytest

from ctxlens_tui.feeds.cost.period import Period, parse_period
from tests.support.commands import get_usd_by_name, run_sessions, run_spend, run_tui
from tests.support.sessions import ResumableSessionBuilder, build_bash_call

DAY_SECONDS = 86_400
NOW = datetime(2027, 1, 4, 15, tzinfo=UTC).timestamp()
NEW_YEAR = datetime(2027, 1, 1, tzinfo=UTC).timestamp()


@pytest.fixture
def two_sessions(home):
    """A session from 40 days ago, and a session from today."""
    old = ResumableSessionBuilder(home, time.time() - 40 * DAY_SECONDS, seed=1, project="/work/api")
    old.add_turn(build_bash_call("make", 50_000))
    new = ResumableSessionBuilder(home, time.time() - 600, seed=2)
    new.tools["mcp__tracker__search"] = 4000
    new.add_turn(new.build_read_call("=SUM(1)|<b>.py", 9000))
    return old, new


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        *(
            (age, Period(NOW - 14 * DAY_SECONDS, NOW - 14 * DAY_SECONDS))
            for age in ("14d", "2w", " 2 Weeks", "336h", "14 days ago")
        ),
        *(
            (day, Period(NEW_YEAR, NEW_YEAR + DAY_SECONDS))
            for day in ("2027-01-01", "2027-1-1", "2027/01/01", "20270101")
        ),
        ("2026-12", Period(NEW_YEAR - 31 * DAY_SECONDS, NEW_YEAR)),
        ("yesterday", Period(NEW_YEAR + 2 * DAY_SECONDS, NEW_YEAR + 3 * DAY_SECONDS)),
        ("2027-01-01T02:00+01:00", Period(NEW_YEAR + 3600, NEW_YEAR + 3600)),
        *((invalid, None) for invalid in ("3m", "30", "01/02/2027", "2027-02-30", "0000-01-01", "", "-1d")),
    ],
)
def test_time_option_parses_ages_and_dates(value, expected):
    assert parse_period(value, NOW) == expected


def test_invalid_options_print_usage_hints(two_sessions):
    assert "such as 30d" in run_tui("spend", "--since", "3m", exit_code=2)
    assert "is not after" in run_tui("spend", "--since", "2d", "--until", "3d", exit_code=2)
    assert "shop, api" in run_tui("spend", "--project", "shpo", exit_code=1)
    assert "Try --since 5h" in run_tui("spend", "--since", "reset", exit_code=1)


def test_default_period_is_30_days_or_whole_session(two_sessions):
    old, new = two_sessions
    assert "1 session" in run_tui("spend")
    assert "all time · 1 session" in run_tui("spend", old.id)
    assert list(get_usd_by_name(run_spend("--until", "30d", "--by", "session"))) == [old.id]
    assert list(get_usd_by_name(run_spend("--project", "shop", "--by", "session"))) == [new.id]
    assert run_spend(old.id)["usd"] == pytest.approx(run_sessions()[old.id]["cost_usd"])


def test_json_groups_by_kind_by_default(two_sessions):
    result = run_spend()
    expected = {"format": 1, "since": None, "until": None, "by": "kind", "sessions": 2, "unpriced_requests": 0}
    assert {key: result[key] for key in expected} == expected
    assert result["rows"][0]["name"] == "command output"


def test_overview_fits_one_screen(two_sessions):
    output = run_tui("spend", "--since", "all")
    assert all(expected in output for expected in ("/day │", "by price", "make", "server tracker", "shop · the cart"))
    assert len(output.splitlines()) < 40
    assert max(map(len, output.splitlines())) <= 80


def test_footnote_is_printed_only_with_its_marked_row(two_sessions):
    _, new = two_sessions
    new.add_subagent("Explore", "Look", [9000, 99_000])
    by_kind = run_tui("spend", "--by", "kind")
    assert "\nsystem prompt + tools* " in by_kind
    assert "\n* The system prompt and tools" in by_kind
    assert "*" not in run_tui("spend", "--by", "project")
    assert "| system prompt + tools\\* |" in run_tui("spend", "--by", "kind", "--format", "markdown").replace(
        "\\+", "+"
    )
    assert "\nsystem and tools," in run_tui("spend", "--by", "kind", "--format", "csv")


def test_markdown_escapes_paths_and_omits_titles_and_csv_keeps_paths(two_sessions):
    _, new = two_sessions
    markdown = run_tui("spend", "--format", "markdown")
    assert "=SUM(1)\\|\\<b\\>.py" in markdown
    assert new.id in markdown
    assert "the cart" not in markdown
    rows = list(csv.DictReader(run_tui("spend", "--by", "file", "--format", "csv").splitlines()))
    assert (rows[0]["name"], rows[0]["calls"]) == ("/work/shop/=SUM(1)|<b>.py", "1")


def test_since_reset_starts_at_quota_reset_and_notes_subscription(two_sessions):
    _, new = two_sessions
    usd_before_reset = run_spend(new.id)["usd"]
    new.at += 100
    new.extra_fields["rate_limits"] = {"five_hour": {"used_percentage": 9, "resets_at": new.at + 5 * 3600}}
    new.add_turn()
    result = run_spend("--since", "reset", "--by", "session")
    assert get_usd_by_name(result) == {new.id: pytest.approx(run_spend(new.id)["usd"] - usd_before_reset, rel=0.01)}
    assert "at list prices" in run_tui("spend")


def test_sessions_since_and_limit_options(two_sessions):
    old, new = two_sessions
    assert list(run_sessions("--since", "30d")) == [new.id]
    assert list(run_sessions("--limit", 1, "--sort", "cost")) == [old.id]


def test_empty_history_reports_zero_cost():
    assert "Nothing was spent" in run_tui("spend")
    assert run_spend()["usd"] == 0
    assert run_tui("spend", "--by", "tool", "--format", "csv").splitlines()[0] == "name,usd,sessions,calls,tokens"


def test_corrupt_transcript_line_adds_note(two_sessions):
    _, new = two_sessions
    assert not any("Unreadable" in note for note in run_spend()["notes"])
    with open(new.transcript, "a") as file:
        file.write('{"type":"assistant",}\n')
    assert "Unreadable lines were skipped in 1 session, so some cost may be missing." in run_spend()["notes"]
