"""Parsing of periods, their boundaries, and local days across daylight saving changes."""

import time
from datetime import datetime

import pytest

from ctxlens_tui.feeds.cost.period import ALL_TIME, Period, get_local_day, parse_age, parse_period
from ctxlens_tui.feeds.cost.usage_report import build_cost_series, sum_kinds_by_day
from ctxlens_tui.feeds.simulation.history import Scenario, simulate_scenario
from tests.support.sessions import load_usage_report, load_usage_rows, query_usage
from tests.support.transcripts import Transcript

HOUR, DAY = 3600, 86_400


def parse_utc(text):
    return datetime.fromisoformat(f"{text}+00:00").timestamp()


def write_requests(home, *times):
    """Write a request at each of `times`. Their output costs $1, $2, $4 and so on, and their input under a cent."""
    transcript = Transcript(home)
    for index, at in enumerate(times):
        transcript.at = at - 2  # the prompt and the answer each advance the clock by a second
        transcript.add_turn(100 + index, message={"usage": {"input_tokens": 100, "output_tokens": 50_000 * 2**index}})
    return transcript


def approx_usd(expected):
    return pytest.approx(expected, abs=0.005)


@pytest.fixture
def new_york_time(monkeypatch):
    monkeypatch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
    time.tzset()


def test_period_includes_since_and_excludes_until():
    assert [at in Period(10, 20) for at in (9.999, 10, 19.999, 20)] == [False, True, True, False]


@pytest.mark.parametrize(
    ("since", "until", "expected_usd"),
    [(0, 21, 7), (1, 21, 6), (0, 20, 3), (10, 20, 2), (20, 21, 4), (-5, 0, 0), (-5, 1, 1), (21, 30, 0), (11, 20, 0)],
)
def test_request_on_a_boundary_belongs_to_the_later_period(home, since, until, expected_usd):
    noon = parse_utc("2026-09-21T12:00")
    write_requests(home, noon, noon + 10, noon + 20)
    queries = query_usage(home, Period(noon + since, noon + until))
    assert queries.report.usd == approx_usd(expected_usd)
    assert simulate_scenario(queries.load_history(), Scenario()).baseline.typical.usd == approx_usd(expected_usd)


@pytest.mark.usefixtures("new_york_time")
@pytest.mark.parametrize(
    ("date", "midnight", "hour_count"),
    [("2026-03-08", "T05:00", 23), ("2026-11-01", "T04:00", 25), ("2026-07-01", "T04:00", 24)],
)
class TestDaylightSaving:
    def test_day_runs_from_midnight_to_midnight(self, date, midnight, hour_count):
        start = parse_utc(date + midnight)
        expected = Period(start, start + hour_count * HOUR)
        assert get_local_day(start) == get_local_day(expected.until - 0.5) == expected
        assert parse_period(date, 0) == parse_period("today", start + 12 * HOUR + 61) == expected
        assert (
            parse_period("yesterday", expected.until) == parse_period("yesterday", expected.until + DAY - 1) == expected
        )

    def test_report_assigns_the_first_and_last_second_to_the_day(self, home, date, midnight, hour_count):
        start = parse_utc(date + midnight)
        end = start + hour_count * HOUR
        write_requests(home, start - 1, start, end - 1, end)
        by_day = load_usage_rows(home, "day")
        assert [row.usd for row in by_day.values()] == approx_usd([1, 2 + 4, 8])
        assert list(by_day)[1] == date
        assert load_usage_report(home, parse_period(date, 0)).usd == approx_usd(2 + 4)


@pytest.mark.parametrize(
    ("text", "since", "until"),
    [
        ("2026-01", "2026-01-01T00:00", "2026-02-01T00:00"),
        ("2026-11", "2026-11-01T00:00", "2026-12-01T00:00"),
        ("2026/12", "2026-12-01T00:00", "2027-01-01T00:00"),
        ("2028.2.29", "2028-02-29T00:00", "2028-03-01T00:00"),
        (" 20261231 ", "2026-12-31T00:00", "2027-01-01T00:00"),
        ("2026-05-04t10:30+02:00", "2026-05-04T08:30", "2026-05-04T08:30"),
        ("36 hours ago", "2026-06-08T12:00", "2026-06-08T12:00"),
        ("99y", "1970-01-01T00:00", "1970-01-01T00:00"),
    ],
)
def test_text_parses_to_its_period(text, since, until):
    assert parse_period(text, parse_utc("2026-06-10T00:00")) == Period(parse_utc(since), parse_utc(until))


@pytest.mark.parametrize("text", ["2026-02-29", "2026-13", "3m", "soon", "0001-01-01", ""])
def test_invalid_text_has_no_period(text):
    assert parse_period(text, 0) is None


def test_age_is_converted_to_seconds():
    ages = [parse_age(text) for text in ("90s", "1.5H", "2 days", "2w", "1y")]
    assert ages == [90, 5400, 172_800, 1_209_600, 31_536_000]


@pytest.mark.parametrize(
    ("max_count", "unit", "bucket_count", "expected"),
    [
        (37, "day", 37, {"2026-01-25": 1, "2026-01-26": 2, "2026-03-02": 4}),
        (36, "week", 7, {"2026-01-19": 1, "2026-01-26": 2, "2026-03-02": 4}),
        (7, "week", 7, {"2026-01-19": 1, "2026-01-26": 2, "2026-03-02": 4}),
        (6, "month", 3, {"2026-01": 3, "2026-03": 4}),
        (2, "month", 2, {"2026-03": 4}),
    ],
)
def test_cost_series_uses_the_shortest_unit_that_fits(home, max_count, unit, bucket_count, expected):
    write_requests(home, *(parse_utc(f"2026-{day}T12:00") for day in ("01-25", "01-26", "03-02")))  # Sun, Mon, Mon
    series = build_cost_series(sum_kinds_by_day(load_usage_report(home, ALL_TIME).charges), max_count)
    assert (series.unit, len(series.buckets)) == (unit, bucket_count)
    assert {start: sum(kinds.values()) for start, kinds in series.buckets.items() if kinds} == approx_usd(expected)
