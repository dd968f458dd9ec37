"""The exact cost, tokens and calls that the usage report allocates to each cost source."""

import pytest

from ctxlens_tui.feeds.cost.usage_report import get_bucket_key, list_unused_rows
from tests.support.sessions import load_usage_report, load_usage_rows
from tests.support.traces import OUTPUT, READ, UNCACHED, WRITE, approx_microdollars
from tests.support.transcripts import Transcript, build_tool_use_block

DAY = 86_400


def write_file_read(home, session_id="s1", *, path="a.py", result_tokens=10_000, pause_seconds=0, **second_usage):
    """Write a 100-token Read call, a request that sends it with its result, and one that reads both from the cache."""
    transcript, size = Transcript(home, session_id=session_id), 20_100 + result_tokens
    transcript.add_prompt()
    add_answer(
        transcript, build_tool_use_block("r", "Read", file_path=f"/work/shop/{path}"), written=20_000, output=100
    )
    transcript.add_tool_result("r", result_tokens)
    add_answer(transcript, **(second_usage or {"read": 20_000, "written": size - 20_000}))
    transcript.at += pause_seconds
    transcript.add_prompt()
    add_answer(transcript, read=size, written=90)
    return transcript


def add_answer(transcript, *blocks, read=0, written=0, uncached=0, output=50):
    usage = {"input_tokens": uncached, "cache_creation_input_tokens": written, "cache_read_input_tokens": read}
    transcript.add_response(read + written + uncached, *blocks, message={"usage": usage | {"output_tokens": output}})


@pytest.mark.parametrize(
    ("usage", "expected_input"),
    [
        ({"read": 20_000, "written": 10_100}, 10_100 * WRITE),
        ({"read": 20_000, "written": 6100, "uncached": 4000}, 6100 * WRITE + 4000 * UNCACHED),
        ({"read": 26_000, "written": 4000, "uncached": 100}, 6000 * READ + 4000 * WRITE + 100 * UNCACHED),
        ({"read": 19_500, "written": 10_600}, 10_100 * WRITE),
        ({"read": 30_100}, 10_100 * READ),
    ],
)
def test_new_tokens_are_priced_as_the_suffix_of_their_request(home, usage, expected_input):
    write_file_read(home, **usage)
    row = load_usage_rows(home, "file")["/work/shop/a.py"]
    assert (row.usd, row.tokens) == (approx_microdollars(100 * OUTPUT + expected_input + 10_100 * READ), 10_100)


def test_rows_sum_over_sessions_and_days_in_descending_cost(home):
    write_file_read(home, "s1", pause_seconds=DAY)
    write_file_read(home, "s2", result_tokens=5000)
    write_file_read(home, "s3", path="b.py", result_tokens=20_000)
    larger, smaller, remainder = load_usage_report(home).rows["file"]
    assert [(row.label, row.sessions, row.calls, row.tokens) for row in (larger, smaller)] == [
        ("b.py", 1, 1, 20_100),
        ("a.py", 2, 2, 15_200),
    ]
    assert larger.usd == approx_microdollars(100 * OUTPUT + 20_100 * (WRITE + READ))
    assert smaller.usd == approx_microdollars(200 * OUTPUT + 15_200 * (WRITE + READ))
    assert remainder.usd == approx_microdollars(3 * (20_090 * WRITE + 40_000 * READ + 100 * OUTPUT))
    assert [(row.name, row.sessions) for row in load_usage_report(home).rows["day"]] == [
        ("2026-09-21", 3),
        ("2026-09-22", 1),
    ]


def test_unpriced_tokens_sum_over_days_and_sessions(home):
    for session_id in ("s1", "s2"):
        transcript = Transcript(home, "mystery", session_id=session_id)
        for used, pause_seconds in ((1000, 0), (2000, DAY), (4000, 0)):
            transcript.add_turn(used, output=10)
            transcript.at += pause_seconds
    assert (
        load_usage_report(home).unpriced_requests,
        load_usage_rows(home, "model")["mystery"].tokens,
        load_usage_report(home).usd,
    ) == (6, 14_060, 0)


def test_unused_servers_are_listed_in_descending_cost(home):
    transcript = Transcript(home)
    transcript.add_request_shape({"mcp__small__a": 1000, "mcp__used__a": 2000, "mcp__large__a": 4000})
    transcript.add_prompt()
    transcript.add_response(9100, build_tool_use_block("m", "mcp__used__a"))
    unused = [(dimension, row.name) for dimension, row in list_unused_rows(load_usage_report(home))]
    assert unused == [("server", "large"), ("server", "small")]


@pytest.mark.parametrize(
    ("day", "monday"), [("2027-01-03", "2026-12-28"), ("2027-01-04", "2027-01-04"), ("2028-03-01", "2028-02-28")]
)
def test_week_starts_on_monday(day, monday):
    assert get_bucket_key("week", day) == monday


@pytest.mark.parametrize(
    ("path", "expected"), [("src/a.py", "C:/shop/src/a.py"), ("D:/a.py", "D:/a.py"), ("~/a", "~/a"), ("/a", "/a")]
)
def test_only_a_relative_path_is_joined_to_its_project(home, path, expected):
    transcript = Transcript(home)
    transcript.extra_fields = {"cwd": "C:\\shop"}
    transcript.add_prompt()
    transcript.add_response(20_000, build_tool_use_block("r", "Read", file_path=path))
    transcript.add_tool_result("r", 500)
    transcript.add_response(20_600)
    assert next(iter(load_usage_rows(home, "file"))) == expected


@pytest.mark.parametrize("has_shape", [False, True])
def test_fixed_part_is_missing_only_without_a_recorded_request_shape(home, has_shape):
    transcript = Transcript(home)
    if has_shape:
        transcript.add_request_shape({"Read": 1000})
    transcript.add_turn(3100)
    (session_row,) = load_usage_report(home).session_rows
    assert session_row.lacks_fixed_part is not has_shape
