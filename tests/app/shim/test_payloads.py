"""Tests malformed and edge-case payloads in the status line, the report and the pane."""

import csv
import io
import json
import subprocess
import time
from pathlib import Path

import pytest

from ctxlens_tui.feeds.storage.feed_format import SUBAGENTS_KIND
from tests.support.commands import SHIM_PATH, read_file_tree, run_report, run_shim, run_tui, send_payloads
from tests.support.pane import capture_screen
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload, build_turn_payloads, replace_field
from tests.support.sessions import load_json_report, record_payloads
from tests.support.transcripts import Transcript

NAMED_PAYLOAD = build_payload(40_000, session_name="café 購物")
EXPECTED_LINE = "ctx 10% · 40.0k/400k"


@pytest.mark.parametrize("env", [{"LANG": "C", "LC_ALL": "C"}, {"PYTHONIOENCODING": "cp1252"}])
@pytest.mark.parametrize("prefix", ["", "\ufeff", "\r\n  "])
def test_any_json_formatting_is_recorded_as_one_line(home, prefix, env):
    data = (prefix + json.dumps(NAMED_PAYLOAD, indent=2, ensure_ascii=False).replace("\n", "\r\n") + "\r\n").encode()
    assert run_shim(data, "--segments", "context,name", **env) == f"{EXPECTED_LINE} · café 購物"
    (line,) = Path(home.get_feed_path(SESSION_ID)).read_bytes().splitlines()
    assert json.loads(line)["payload"] == NAMED_PAYLOAD
    assert run_report(**env)["name"] == "café 購物"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "stdin is empty"),
        (b'{"session_id": ', "not valid JSON"),
        (b"\xff\xfe{\x00", "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (b"{}", "no session_id"),
        (b'{"session_id": 7}', "no session_id"),
    ],
)
def test_invalid_payload_is_reported_and_wrapped_command_still_runs(home, data, cause):
    assert run_shim(data, "--wrap", "echo mine") == f"mine\nctx bad payload: {cause}"
    assert not read_file_tree(home.data_directory)


@pytest.mark.parametrize(
    ("data", "expected_line"), [(json.dumps(NAMED_PAYLOAD), EXPECTED_LINE), ('{"a"', "ctx bad payload: not valid JSON")]
)
def test_shim_exits_if_stdin_stays_open(data, expected_line):
    with subprocess.Popen([SHIM_PATH], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(data.encode())
        process.stdin.flush()
        assert (process.wait(30), process.stdout.read().decode()) == (0, expected_line + "\n")


@pytest.mark.parametrize("value", [..., None, "many", [1], {"a": 1}, True, -1])
@pytest.mark.parametrize(
    ("path", "expected_line", "expected_used"),
    [
        ("context_window.used_percentage", f"{EXPECTED_LINE} · cache 94%", 40_000),
        ("context_window.current_usage.output_tokens", f"{EXPECTED_LINE} · cache 94%", 40_000),
        ("context_window.current_usage.cache_read_input_tokens", "ctx not reported", None),
        ("context_window.context_window_size", "ctx 10% · 40.0k · cache 94%", 40_000),
        ("prompt_cache.hit_ratio", EXPECTED_LINE, 40_000),
        ("prompt_cache", EXPECTED_LINE, 40_000),
        ("cost", f"{EXPECTED_LINE} · cache 94%", 40_000),
    ],
)
def test_missing_or_mistyped_field_omits_only_its_value(home, path, value, expected_line, expected_used):
    assert (
        run_shim(replace_field(build_payload(40_000, prompt_cache=build_cache_counters(1)), path, value))
        == expected_line
    )
    assert load_json_report(home, SESSION_ID)["used"] == expected_used


def test_integral_floats_are_parsed_as_integers():
    shim_input = replace_field(build_payload(56_000), "context_window.used_percentage", 14.000000000000002)
    assert (
        run_shim(replace_field(shim_input, "context_window.current_usage.input_tokens", 3.0)) == "ctx 14% · 56.0k/400k"
    )
    assert (run_report()["used"], run_report()["percent"]) == (56_000, 14)


def test_unknown_model_cause_and_status_are_shown_verbatim(home):
    miss_counters = build_cache_counters(
        2, misses=1, miss_recache_tokens=31_000, last_miss_cause={"causes": ["moon_phase"]}
    )
    model_fields = {"model": "zephyr-9", "size": 200_000, "window": 200_000}
    line = send_payloads(
        build_payload(30_000, prompt_cache=build_cache_counters(1), **model_fields),
        build_payload(31_000, "p2", prompt_cache=miss_counters, **model_fields),
    )
    record_payloads(
        home, {"session_id": SESSION_ID, "tasks": [{"id": "a1", "status": "dreaming"}]}, kind=SUBAGENTS_KIND
    )
    report_data = run_report()
    (miss,) = report_data["cache"]["misses"]
    assert line.endswith("miss: moon_phase")
    assert (report_data["model"], miss["causes"], miss["tokens"], miss["usd"]) == (
        "zephyr-9",
        ["moon_phase"],
        31_000,
        None,
    )
    assert all(expected in capture_screen(home, SESSION_ID) for expected in ("zephyr-9", "moon_phase"))
    assert "dreaming" in capture_screen(home, SESSION_ID, "4")


@pytest.mark.parametrize("session_id", ["../../x", "/tmp/x", "a\\..\\b", "x" * 5000, "nul\0l", "\ud800"])
def test_unsafe_session_id_cannot_escape_feed_directory(home, tmp_path, session_id):
    assert run_shim(build_payload(40_000, session_id=session_id)) == EXPECTED_LINE
    assert {str(path.parent) for path in read_file_tree(tmp_path)} == {home.feeds_directory, home.cache_directory}
    assert run_report()["used"] == 40_000


@pytest.mark.parametrize("empty_usage", [None, 0])
def test_usage_is_unknown_before_first_response(home, empty_usage):
    assert run_shim(build_payload(empty_usage)) == "ctx waiting for the first response"
    assert run_report()["used"] is None
    assert "waiting for the first response" in capture_screen(home, SESSION_ID)


@pytest.mark.parametrize("reading", [0, None, 90_000], ids=["zeros", "null", "stale"])
def test_usage_is_unknown_between_compaction_and_next_response(home, reading):
    run_shim(build_payload(80_000, prompt_cache=build_cache_counters(1)))
    run_shim(build_payload(90_000, "p2", prompt_cache=build_cache_counters(2)))
    line = run_shim(build_payload(reading, "p3", prompt_cache=build_cache_counters(2, recache_tokens_if_cold=None)))
    assert (line, run_report()["used"]) == ("ctx waiting for the next response", None)
    assert "waiting for the next response" in capture_screen(home, SESSION_ID)
    assert (
        run_shim(build_payload(20_000, "p4", prompt_cache=build_cache_counters(3, expected_rebuilds=1)))
        == "ctx 5% · 20.0k/400k · cache 94%"
    )
    (compaction,) = run_report()["compactions"]
    assert (compaction["before"], compaction["after"]) == (90_000, 20_000)


def test_null_usage_between_readings_is_ignored(home):
    previous_line = send_payloads(*build_turn_payloads(30_000, 40_000))
    assert run_shim(build_payload(None, "p2")) == previous_line
    assert "40.0k of 400k" in capture_screen(home, SESSION_ID)
    run_shim(build_payload(46_000, "p3"))
    assert (run_report()["growth"], run_report()["compactions"]) == ({"last": 6000, "average": 10_000, "over": 1}, [])


def test_constant_zero_usage_falls_back_to_transcript(home):
    transcript = Transcript(home)
    assert (
        run_shim(build_payload(0, cost={"total_api_duration_ms": 900}, transcript_path=str(transcript.path)))
        == "ctx not reported"
    )
    assert "not reported" in capture_screen(home, SESSION_ID)
    transcript.add_turn(40_000)
    assert (run_report()["used"], run_report()["percent"]) == (40_000, 10)
    assert "40.0k of 400k · 10%" in capture_screen(home, SESSION_ID)


def test_legacy_cumulative_total_is_not_used_as_context_size(home):
    context = {"total_input_tokens": 531_593, "total_output_tokens": 9000, "context_window_size": 200_000}
    legacy_payload = build_payload(version="2.0.69", context_window=context, cost={"total_api_duration_ms": 900})
    assert (run_shim(legacy_payload), run_report()["used"]) == ("ctx not reported", None)
    assert "532k" not in capture_screen(home, SESSION_ID)


def test_usage_above_window_is_flagged(home):
    line = send_payloads(*build_turn_payloads(230_000, 240_000, size=200_000, window=200_000))
    report_data, output = run_report(), capture_screen(home, SESSION_ID)
    assert line == "ctx 100% · 240k/200k · over the reported window · +10.0k last turn"
    assert (report_data["used"], report_data["headroom"]["tokens"], report_data["headroom"]["turns"]) == (
        240_000,
        0,
        None,
    )
    assert "larger than the reported 200k window" in output


def test_model_switch_updates_window(home):
    model_fields = {"model": "claude-opus-4-6", "size": 200_000, "window": 200_000}
    assert send_payloads(*build_turn_payloads(30_000, 40_000), build_payload(40_000, "p3", **model_fields)).startswith(
        "ctx 20% · 40.0k/200k · +10.0k last"
    )
    report_data = run_report()
    assert (report_data["window"], report_data["limit"]["tokens"], len(report_data["turns"])) == (200_000, 167_000, 2)
    assert "40.0k of 200k · 20%" in capture_screen(home, SESSION_ID)


def test_invalid_and_expired_quotas_are_omitted(home):
    quotas = {
        "five_hour": {"used_percentage": 1_790_000_000, "resets_at": time.time() + 999},
        "seven_day": {"used_percentage": 40, "resets_at": time.time() - 5},
        "spend_limit": {"used_percentage": 112, "resets_at": time.time() + 999},
    }
    assert run_shim(build_payload(40_000, rate_limits=quotas), "--segments", "limits").startswith("spend 112%")
    assert list(run_report()["rate_limits"]) == ["spend_limit"]
    output = capture_screen(home, SESSION_ID)
    assert ("112%" in output, "5 hours" in output, "week" in output) == (True, False, False)


def test_expired_cache_is_cold_despite_warm_flag(home):
    expired_counters = build_cache_counters(
        1, expires_at=time.time() - 5, last_miss_cause={"causes": ["tools_changed"]}
    )
    assert run_shim(build_payload(40_000, prompt_cache=expired_counters)) == f"{EXPECTED_LINE} · cache 94% cold"
    output = capture_screen(home, SESSION_ID)
    assert ("94% hit · cold" in output, "tools changed" in output) == (True, False)


def test_user_text_is_escaped_in_every_output(home):
    unsafe_text = "=1+[bold]x[/]\x1b[2J\x1b]0;title\x07\n|<b>\x9b\u202e"
    shim_input = build_payload(
        40_000, session_name=unsafe_text, cwd=f"/work/{unsafe_text.replace('/', '')}", model=unsafe_text
    )
    line = run_shim(shim_input, "--segments", "name,dir,model")
    record_payloads(
        home, {"session_id": SESSION_ID, "tasks": [{"id": "a", "description": unsafe_text}]}, kind=SUBAGENTS_KIND
    )
    screens = [capture_screen(home, SESSION_ID, key, size=(200, 50)) for key in "145"]
    outputs = [
        run_tui(command, "--format", output_format)
        for command in ("report", "sessions")
        for output_format in ("text", "csv")
    ]
    markdown = run_tui("report", "--format", "markdown")
    assert all("=1+[bold]x[/] |<b>" in output for output in (line, *screens, *outputs))
    assert not set("".join([line, markdown, *screens, *outputs])) & set("\x1b\x07\x9b\u202e")
    assert r"\[bold\]x\[/\] \|\<b\>" in markdown
    assert not any(
        cell.startswith("=") for table in outputs[1::2] for row in csv.reader(io.StringIO(table)) for cell in row
    )
    assert run_report()["name"] == unsafe_text
