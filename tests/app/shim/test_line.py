"""Tests the default status line and the recording of payloads."""

import json
import os
import stat
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.payload.state import PayloadState, load_payload_state
from tests.support.commands import SHIM_PATH, run_shim, send_payloads, write_file
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload, build_turn_payloads
from tests.support.sessions import ResumableSessionBuilder, build_bash_call, load_json_report, record_payloads


def test_default_line_shows_context_growth_headroom_and_cache():
    expires_at = time.time() + 200
    last = build_payload(37_700, "p3", prompt_cache=build_cache_counters(3, expires_at=expires_at))
    first = build_payload(29_300, prompt_cache=build_cache_counters(1))
    second = build_payload(33_500, "p2", prompt_cache=build_cache_counters(2))
    line = send_payloads(build_payload(), first, second, last)
    expiry_time = time.strftime("%H:%M", time.gmtime(expires_at))
    assert line == f"ctx 9% · 37.7k/400k · +4.2k last turn · 78 turns to compact · cache 94% until {expiry_time}"


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((10_000, 10_100), "+100 last turn"),
        ((9900, 10_000, 10_100), "99+ turns to compact"),
        ((270_000, 300_000, 330_000), "1 turn to compact"),
        ((300_000, 360_000), "compact next turn"),
    ],
)
def test_headroom_shows_turns_until_compaction(sizes, expected):
    assert send_payloads(*build_turn_payloads(*sizes)).endswith(expected)


def test_headroom_counts_to_full_without_auto_compaction():
    assert send_payloads(
        *build_turn_payloads(750_000, 800_000, 850_000, window=1_000_000), DISABLE_AUTO_COMPACT="1"
    ).endswith("3 turns to full")


@pytest.mark.parametrize(
    ("used", "expected_prefix"), [(30_000, "ctx"), (290_000, "\x1b[33mctx"), (340_000, "\x1b[31mctx")]
)
def test_colour_reflects_remaining_headroom(used, expected_prefix):
    assert run_shim(build_payload(used), colour=True).startswith(expected_prefix)
    assert "\x1b" not in run_shim(build_payload(used))


def test_cache_miss_is_shown_only_during_its_turn():
    miss_fields = {"misses": 1, "last_miss_cause": {"causes": ["model_changed"]}}
    run_shim(build_payload(30_000, prompt_cache=build_cache_counters(1)))
    assert run_shim(build_payload(31_000, "p2", prompt_cache=build_cache_counters(2, **miss_fields))).endswith(
        "miss: model changed"
    )
    assert "miss" not in run_shim(build_payload(32_000, "p3", prompt_cache=build_cache_counters(3, **miss_fields)))


def test_payloads_are_recorded_verbatim_with_owner_only_permissions(home):
    shim_input = build_payload(30_000, new_field={"kept": [1, "é"]})
    send_payloads(shim_input, shim_input, CLAUDE_PID="41", ANTHROPIC_API_KEY="sk-secret")
    records = [json.loads(line) for line in Path(home.get_feed_path(SESSION_ID)).read_text().splitlines()]
    actual = [(record["v"], record["kind"], record["env"], record["payload"]) for record in records]
    assert actual == [(1, "status", {"CLAUDE_PID": "41"}, shim_input)] * 2
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in Path(home.data_directory).rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize(("variable", "subdirectory"), [("CTXLENS_HOME", ""), ("XDG_DATA_HOME", "ctxlens-tui")])
def test_environment_overrides_data_directory(tmp_path, variable, subdirectory):
    run_shim(build_payload(30_000), **{variable: str(tmp_path / "data")})
    assert (tmp_path / "data" / subdirectory / "feeds" / f"{SESSION_ID}.jsonl").exists()


def test_project_settings_override_user_settings(home, tmp_path):
    write_file(Path(home.claude_directory, "settings.json"), {"autoCompactWindow": 250_000})
    write_file(".claude/settings.local.json", {"autoCompactWindow": 120_000})
    assert run_shim(build_payload(30_000, window=120_000, cwd=str(tmp_path / "shop"))) == "ctx 25% · 30.0k/120k"


@pytest.mark.parametrize("cache_content", [b"", b"\0" * 40, None])
def test_corrupt_or_missing_state_cache_is_rebuilt(home, cache_content):
    expected = send_payloads(*build_turn_payloads(10_000, 20_000, 34_000))
    cache_path = Path(home.get_cache_path(SESSION_ID, "line"))
    if cache_content is None:
        cache_path.unlink()
    else:
        cache_path.write_bytes(cache_content)
    assert run_shim(build_payload(34_000, "p3")) == expected


def test_cached_state_applies_only_new_records(home):
    record_payloads(home, *build_turn_payloads(*range(10_000, 20_000, 50)))
    load_payload_state(home, SESSION_ID)
    record_payloads(home, build_payload(25_000, "last"))
    with patch.object(
        PayloadState, PayloadState.apply_record.__name__, autospec=True, side_effect=PayloadState.apply_record
    ) as spy:
        assert (load_payload_state(home, SESSION_ID).used, spy.call_count) == (25_000, 1)


def test_default_line_imports_only_allowed_modules():
    program = (
        "import os, sys; before = set(sys.modules); from ctxlens_tui.app.shim import main;"
        "main.run_shim(main.Options([])); print(*set(sys.modules) - before)"
    )
    quotas = {"five_hour": {"used_percentage": 92, "resets_at": 4_000_000_000}}
    shim_input = json.dumps(build_payload(30_000, prompt_cache=build_cache_counters(1), rate_limits=quotas)).encode()
    # -S skips `site`, where an editable install's finder would preload `re` and `pathlib` and hide their import.
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3] / ".typing")}
    command = [sys.executable, "-S", "-B", "-c", program]
    imported = subprocess.run(command, input=shim_input, env=env, capture_output=True, check=True).stdout
    external_modules = {name for name in imported.decode().split() if not name.startswith("ctxlens_tui")}
    assert external_modules <= {"_json", "fcntl", "msvcrt", "zlib", "marshal", "time", "stat", "_stat"}
    assert b"shim.segments" not in imported


def test_closed_stdout_exits_successfully(home):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    result = subprocess.run(
        [SHIM_PATH], input=json.dumps(build_payload(30_000)).encode(), stdout=write_fd, stderr=subprocess.PIPE
    )
    os.close(write_fd)
    assert (result.returncode, result.stderr, os.path.exists(home.get_feed_path(SESSION_ID))) == (0, b"", True)


def test_unknown_option_is_reported_after_the_segments():
    assert run_shim(build_payload(40_000), "--colour") == "ctx 10% · 40.0k/400k · ! unknown option --colour"


@pytest.mark.parametrize(
    ("count", "expected"),
    [(950, "950"), (45_900, "45.9k"), (99_960, "100k"), (910_000, "910k"), (999_600, "1.0M"), (-1500, "-1.5k")],
)
def test_token_counts_are_abbreviated(count, expected):
    assert text.format_tokens(count) == expected


def test_padding_is_subtracted_from_both_sides(home):
    shim_input = build_turn_payloads(20_000, 30_000, 40_000)
    assert send_payloads(*shim_input, COLUMNS="70").endswith("32 turns to compact") and "last turn" in send_payloads(
        *shim_input[2:], COLUMNS="70"
    )
    write_file(f"{home.claude_directory}/settings.json", {"statusLine": {"padding": 3}})
    assert send_payloads(*shim_input[2:], COLUMNS="70") == "ctx 10% · 40.0k/400k · 32 turns to compact"


def get_cache_segment(session):
    return run_shim(session.build_payload(), "--segments", "cache", **session.env)


def start_unrecorded_session(home):
    session = ResumableSessionBuilder(home, time.time() - 3600, feed=False)
    session.env = {"CLAUDE_PID": "1001"}
    session.add_turn(build_bash_call("ls", 9000), build_bash_call("ls", 9000))
    return session


@pytest.mark.parametrize("unrecorded_turn_count", [0, 1, 3])
def test_hit_ratio_is_approximate_after_a_resume_of_an_unrecorded_session(home, unrecorded_turn_count):
    session = start_unrecorded_session(home)
    session.has_feed = unrecorded_turn_count == 0
    session.resume_in_process("1002")
    for _ in range(max(1, unrecorded_turn_count)):
        session.add_turn()
    assert get_cache_segment(session).startswith("cache ≈")


def test_hit_ratio_is_approximate_after_a_mid_session_install(home):
    assert get_cache_segment(start_unrecorded_session(home)).startswith("cache ≈")


@pytest.mark.parametrize("has_unrecorded_process", [False, True])
def test_hit_ratio_is_exact_only_if_every_process_was_recorded(shop, has_unrecorded_process):
    for pid in ("1001", "1002", "1003"):
        shop.has_feed = not (has_unrecorded_process and pid == "1002")
        shop.resume_in_process(pid)
        shop.add_turn(build_bash_call("ls", 9000))
    expected = (
        "≈"
        if has_unrecorded_process
        else f"{text.compute_percent(load_json_report(shop.home, shop.id)['cache']['hit_ratio'])}%"
    )
    assert get_cache_segment(shop).startswith(f"cache {expected}")


def test_hit_ratio_is_exact_if_the_first_reading_precedes_its_counters():
    cache_counters = build_cache_counters(1, hit_ratio=0, cache_write_tokens=29_997)
    assert send_payloads(
        build_payload(), build_payload(30_000), build_payload(30_000, prompt_cache=cache_counters)
    ).endswith("cache warm")
    assert send_payloads(build_payload(31_000, prompt_cache=build_cache_counters(2))).endswith("cache 94%")


def test_line_lists_every_miss_cause_of_the_turn():
    causes = {"effort_changed": 1}
    first = build_cache_counters(2, misses=1, miss_causes=causes, last_miss_cause={"causes": ["effort_changed"]})
    causes = causes | {"model_changed": 1, "tools_changed": 1}
    second = build_cache_counters(4, misses=3, miss_causes=causes, last_miss_cause={"causes": ["tools_changed"]})
    line = send_payloads(build_payload(31_000, prompt_cache=first), build_payload(32_000, prompt_cache=second))
    assert line.endswith("miss: effort changed, model changed, tools changed")


def test_hit_ratio_is_approximate_after_a_resume_that_follows_an_unrecorded_compaction():
    assert send_payloads(build_payload(0), build_payload(30_000, prompt_cache=build_cache_counters(1))).endswith(
        "cache ≈94%"
    )
