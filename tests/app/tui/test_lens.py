"""What the lens shows for new, nearly full, compacted and ended sessions."""

import re
import time

import pytest

from tests.support.commands import run_shim
from tests.support.pane import capture_screen
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload, build_turn_payloads
from tests.support.sessions import build_bash_call, record_payloads


def capture_lens(shop, *keys, size=(64, 36), delay_seconds=0):
    return capture_screen(shop.home, shop.id, *keys, size=size, clock=lambda: shop.at + delay_seconds)


# Claude Code 2.1.361 displayed these percentages for these requests, with a limit of 87,000.
@pytest.mark.parametrize(("used", "output", "expected"), [(73_526, 3850, 11), (77_381, 2301, 8)])
@pytest.mark.parametrize("size", [(64, 36), (40, 15)])
def test_percent_until_auto_compact_matches_claude_code(home, used, output, expected, size):
    payload = build_payload(used, window=120_000)
    payload["context_window"]["current_usage"]["output_tokens"] = output
    record_payloads(home, payload)
    assert re.search(rf"[ ≈]{expected}% until auto-compact", capture_screen(home, SESSION_ID, size=size))


def test_percent_until_auto_compact_is_omitted_far_from_the_limit(home):
    record_payloads(home, build_payload(100_000))
    assert "until auto-compact" not in capture_screen(home, SESSION_ID)


def test_capped_forecast_has_no_upper_bound(home):
    record_payloads(home, *build_turn_payloads(20_000, 21_000, 22_000, 23_000))
    assert re.search(r"99\+ turns \(likely at least \d+\)", capture_screen(home, SESSION_ID))


def test_first_request_has_no_hit_ratio_and_a_narrow_bar(home):
    cache_counters = build_cache_counters(1, hit_ratio=0, expires_at=time.time() + 200)
    record_payloads(home, build_payload(), build_payload(30_000, prompt_cache=cache_counters))
    screen = capture_screen(home, SESSION_ID)
    assert "first request · " in screen and "% hit" not in screen
    assert "337k left · too few turns to forecast" in screen
    assert 0 < max(map(len, re.findall("[│┤]([█▀▄]+)", screen))) <= 5


def test_lens_and_compaction_details_show_the_same_tokens(shop):
    shop.add_turn(shop.build_read_call("a.py", 50_000))
    shop.add_compaction()
    shop.add_turn()
    dropped, kept = re.search(r"messages: (\S+) dropped, (\S+) kept", capture_lens(shop)).groups()
    details = capture_lens(shop, "enter")
    assert re.search(rf"messages dropped ─+ \d+ items · {dropped}", details)
    assert kept == "0" and "messages kept" not in details


def test_space_above_a_low_limit_is_not_called_a_buffer(home):
    run_shim(build_payload(30_000, window=1_000_000), CLAUDE_AUTOCOMPACT_PCT_OVERRIDE="20")
    assert "past the limit 804k" in capture_screen(home, SESSION_ID, size=(160, 45))


def test_small_kinds_have_no_rows(shop):
    shop.add_turn(shop.build_read_call("a.py", 150_000), build_bash_call("ls", 300))
    screen = capture_lens(shop, size=(160, 45))
    assert "files read" in screen and "<1%" not in screen


def test_ended_session_fills_the_right_column_of_a_strip(shop):
    for name in ("a.py", "b.py", "c.py"):
        shop.add_turn(shop.build_read_call(name, 3000))
    screen = capture_lens(shop, size=(200, 12), delay_seconds=86_400)
    assert "summary" in screen and "largest items" in screen
