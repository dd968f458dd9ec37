"""Turn boundaries, growth, and the forecast of remaining turns."""

import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxlens_tui.app.shim.line import StatusLineView, render_line
from ctxlens_tui.feeds.analysis.turns import estimate_turn_range
from ctxlens_tui.feeds.discovery.origin import read_last_record
from ctxlens_tui.feeds.payload.state import load_payload_state
from ctxlens_tui.feeds.payload.turns import GrowthTrend, estimate_turns_left
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from tests.support.commands import run_tui
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload, build_turn_payloads
from tests.support.sessions import build_bash_call, load_json_report, load_session, record_payloads


def build_trend(*increases):
    """Return the trend after the completed turns `increases`, in a turn that has grown by exactly their average."""
    return GrowthTrend(100_000, 100_000 - sum(increases[-5:]) // len(increases[-5:]), increases)


def test_average_growth_uses_last_five_increases(home):
    record_payloads(home, *build_turn_payloads(10_000, 90_000, 91_000, 93_000, 92_000, 95_000, 99_000, 104_000))
    record_payloads(home, build_payload(105_000, "in progress"))
    json_report = load_json_report(home, SESSION_ID)
    assert json_report["growth"] == {"last": 1000, "average": 3000, "over": 5}
    assert (json_report["headroom"]["tokens"], json_report["headroom"]["turns"]) == (262_000, 86)


def test_prompt_without_response_is_not_a_turn(home):
    record_payloads(
        home, build_payload(10_000), build_payload(12_000), build_payload(12_000, "/model"), build_payload(15_000, "p2")
    )
    rows = [(turn["used"], turn["growth"], turn["requests"]) for turn in load_json_report(home, SESSION_ID)["turns"]]
    assert rows == [(12_000, 2000, 2), (15_000, 3000, 1)]


def test_payloads_without_prompt_ids_have_no_turns(home):
    record_payloads(home, build_payload(10_000, None), build_payload(12_000, None))
    json_report = load_json_report(home, SESSION_ID)
    assert (json_report["used"], json_report["turns"], json_report["growth"]["last"]) == (12_000, [], None)


def test_rewind_removes_undone_turns(home):
    readings = [(1, 10_000), (2, 12_000), (3, 50_000), (3, 12_000), (4, 13_000)]
    for index, (request_count, used) in enumerate(readings):
        record_payloads(home, build_payload(used, f"p{index}", prompt_cache=build_cache_counters(request_count)))
    json_report = load_json_report(home, SESSION_ID)
    assert [turn["used"] for turn in json_report["turns"]] == [10_000, 12_000, 13_000]
    assert (json_report["growth"]["average"], json_report["compactions"]) == (2000, [])


def test_compaction_resets_growth(shop):
    shop.add_turn(build_bash_call("ls", 90_000))
    shop.add_turn(build_bash_call("ls", 50_000))
    shop.add_compaction("manual")
    shop.add_turn()
    assert load_json_report(shop.home, shop.id)["growth"]["average"] is None
    shop.add_turn(build_bash_call("ls", 1000))
    shop.add_turn(build_bash_call("ls", 1000))
    json_report = load_json_report(shop.home, shop.id)
    assert json_report["growth"] == {"last": 1240, "average": 1240, "over": 1}
    assert json_report["compactions"][0]["trigger"] == "manual"


def test_growth_is_reported_per_request(shop):
    shop.add_turn()
    shop.add_turn(build_bash_call("ls", 1000), build_bash_call("ls", 5000))
    assert build_snapshot(load_session(shop.home, shop.id), shop.at).growth.by_request == (160, 1240, 6320)


@given(st.integers(1, 900_000), st.lists(st.integers(1, 90_000), min_size=2, max_size=20))
def test_turn_range_extends_past_point_estimate(headroom, increases):
    turn_range = estimate_turn_range(headroom, build_trend(*increases))
    turns = estimate_turns_left(headroom, build_trend(*increases))
    assert turn_range.low < turns < turn_range.high or turn_range.low == turns == 0


@pytest.mark.parametrize("seed", range(50))
def test_forecast_changes_within_a_turn_only_after_it_exceeds_the_average(seed):
    generator, limit, completed = random.Random(seed), 900_000, []
    trend = GrowthTrend(20_000)
    for _ in range(12):
        start, forecasts = trend.used, []
        average = statistics.mean(completed[-5:]) if completed else None
        for index in range(generator.randint(1, 8)):
            trend = trend.advance(trend.used + generator.randint(1, 6000), new_turn=index == 0)
            turns = estimate_turns_left(limit - trend.used, trend)
            forecasts.append((turns, estimate_turn_range(limit - trend.used, trend)))
            if average is None:
                assert turns is None
            elif trend.used - start <= average:
                assert (turns, forecasts[-1]) == ((limit - start) // average - 1, forecasts[0])
            else:
                assert turns <= min((limit - trend.used) // average, *(earlier for earlier, _ in forecasts))
        completed.append(trend.used - start)


def test_steady_turns_count_down_by_one_in_the_line_and_the_report(home):
    forecasts = []
    for turn in range(5):
        for growth in (100, 9000, 20_000):
            record_payloads(home, build_payload(27_000 + 20_000 * turn + growth, f"p{turn}"))
            forecasts.append(load_json_report(home, SESSION_ID)["headroom"]["turns"])
            record = read_last_record(home.get_feed_path(SESSION_ID))
            line = render_line(StatusLineView(record, load_payload_state(home, SESSION_ID), 0, home), "headroom")
            assert f"{forecasts[-1]} turns to compact" in line if forecasts[-1] else "turn" not in line
    assert forecasts == [None] * 6 + [14] * 3 + [13] * 3 + [12] * 3


@pytest.mark.parametrize(
    ("headroom", "increases", "expected"),
    [(120_000, (12_000,) * 5, (5, 18)), (120_000, (2000,) * 2, (8, 75)), (900_000, (12_000,) * 20, (41, 105))],
    ids=["typical", "prior outweighs two small turns", "large headroom"],
)
def test_turn_range_bounds(headroom, increases, expected):
    turn_range = estimate_turn_range(headroom, build_trend(*increases))
    assert (turn_range.low, turn_range.high) == expected
    assert estimate_turn_range(headroom, build_trend(4000)) is None


@pytest.mark.parametrize(("last_growth", "expects_warning"), [(50_000, True), (20_000, False)])
def test_compaction_warning_when_last_growth_exceeds_headroom(home, last_growth, expects_warning):
    record_payloads(home, *build_turn_payloads(*range(326_000 - last_growth, 330_001 - last_growth, 1000), 330_000))
    headroom = load_json_report(home, SESSION_ID)["headroom"]
    assert (headroom["turns"] > 1, headroom["may_compact_next"], headroom["turns_low"] == 0) == (
        True,
        expects_warning,
        expects_warning,
    )
    assert ("the next turn may compact" in run_tui("report")) == expects_warning


def test_subagents_do_not_affect_main_window(shop):
    shop.add_turn()
    before = load_json_report(shop.home, shop.id)
    shop.add_subagent("Explore", "Find the callers", [12_000, 44_800])
    after = load_json_report(shop.home, shop.id)
    assert all(after[key] == before[key] for key in ("used", "kinds", "growth", "headroom", "cache"))
    (agent,) = after["subagents"]
    assert (agent["type"], agent["task"]) == ("Explore", "Find the callers")
    assert (agent["status"], agent["tokens"]) == ("completed", 45_000)
    assert agent["usd"] > 0
