"""Edge cases of transcript parsing, tested through the report and the pane."""

import json
import os
import shutil

import pytest

from ctxlens_tui.app.demo.session_builder import generate_filler
from ctxlens_tui.feeds import text
from tests.support.commands import run_report
from tests.support.pane import capture_screen, open_pane
from tests.support.sessions import assert_token_totals, build_bash_call, load_json_report, sum_tokens_by_label
from tests.support.transcripts import Transcript, build_tool_use_block, build_usage


@pytest.fixture
def transcript(home):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    return transcript


def verify_report(session, used, request_count):
    """Assert that the pane and the report show `used`, and the report `request_count`. Return the report."""
    assert f"{text.format_tokens(used)} of" in capture_screen(session.home, session.id)
    session_report = run_report(session.id)
    assert (session_report["used"], session_report["cache"]["requests"]) == (used, request_count)
    assert_token_totals(session_report)
    return session_report


@pytest.mark.parametrize("fields", [{}, {"requestId": "req_1"}])
def test_rows_of_one_response_count_as_one_request(transcript, fields):
    transcript.add_prompt()
    for output_tokens, block in (
        (9, {"type": "text", "text": generate_filler(90)}),
        (9, build_tool_use_block("a", "Read")),
        (159, build_tool_use_block("b", "Glob")),
    ):
        transcript.add_response(20_090, block, output=output_tokens, read=19_997, message={"id": "same"}, **fields)
    transcript.add_tool_result("a", 500)
    transcript.add_tool_result("b", 500)
    transcript.add_response(21_270)
    tokens = sum_tokens_by_label(verify_report(transcript, 21_270, 3))
    assert tokens["reply"] - 50 + tokens["call: Read"] + tokens["call: Glob"] == 159


def test_synthetic_and_error_rows_are_not_requests(transcript):
    transcript.add_turn(3, read=0, message={"model": "<synthetic>", "usage": dict.fromkeys(build_usage(3), 0)})
    transcript.add_turn(99_000, isApiErrorMessage=True)
    transcript.add_prompt("[Request interrupted by user]")
    assert len(verify_report(transcript, 20_000, 1)["turns"]) == 1


def test_sidechain_rows_are_excluded_from_window(transcript):
    transcript.add_prompt(9000, isSidechain=True)
    transcript.add_response(70_000, isSidechain=True)
    transcript.add_turn(20_090)
    assert verify_report(transcript, 20_090, 2)["categories"]["messages"] < 200


def test_advisor_call_is_not_double_counted(transcript):
    iteration_sizes = (("message", 20_090), ("advisor_message", 90_000), ("message", 21_000))
    iterations = [build_usage(used, 19_997) | {"type": kind} for kind, used in iteration_sizes]
    transcript.add_turn(41_090, message={"usage": build_usage(41_090) | {"iterations": iterations}})
    verify_report(transcript, 21_000, 2)


def test_duplicate_rows_count_once(transcript):
    transcript.add_turn(20_090)
    transcript.append_bytes(transcript.path.read_bytes())
    transcript.add_turn(20_180)
    assert [turn["used"] for turn in verify_report(transcript, 20_180, 3)["turns"]] == [20_000, 20_090, 20_180]


@pytest.mark.parametrize("has_feed", [True, False])
def test_rewind_removes_items_but_keeps_cost(shop, has_feed):
    shop.add_turn(shop.build_read_call("kept.py", 3000))
    checkpoint = shop.create_checkpoint()
    shop.add_turn(shop.build_read_call("undone.py", 40_000))
    shop.rewind_to(checkpoint)
    assert "Read undone.py" not in sum_tokens_by_label(load_json_report(shop.home, shop.id))
    shop.add_turn()
    if not has_feed:
        shutil.rmtree(shop.home.feeds_directory)
    session_report = verify_report(shop, shop.used, 5)
    assert (
        "Read undone.py" in sum_tokens_by_label(session_report),
        len(session_report["turns"]),
        session_report["compactions"],
    ) == (False, 2, [])
    assert session_report["cost_usd"] == pytest.approx(shop.build_payload()["cost"]["total_cost_usd"], rel=0.01)


def test_usage_is_unknown_after_compaction_without_payload(shop):
    shop.add_turn()
    shop.add_turn(build_bash_call("ls", 9000))
    shop.has_feed = False
    shop.add_compaction()
    assert "waiting for the next response" in capture_screen(shop.home, shop.id)
    assert (run_report()["used"], run_report()["growth"]["last"]) == (None, None)


async def test_pane_follows_moved_and_deleted_transcript(shop, tmp_path):
    shop.add_turn()
    async with open_pane(shop.home, shop.id) as pane:
        await pane.wait_for_text("system tools")
        shop.transcript = shutil.move(shop.transcript, tmp_path / "worktree.jsonl").as_posix()
        shop.add_turn(shop.build_read_call("moved.py", 5000))
        await pane.wait_for_text("Read moved.py")
        os.unlink(shop.transcript)
        await pane.wait_for_text("transcript deleted", "system tools")


async def test_pane_loads_transcript_created_late(shop):
    shop.add_turn()
    os.rename(shop.transcript, shop.transcript + ".away")
    async with open_pane(shop.home, shop.id) as pane:
        await pane.wait_for_text("no transcript", f"{text.format_tokens(shop.used)} of 400k")
        os.rename(shop.transcript + ".away", shop.transcript)
        await pane.wait_for_text("system tools")


@pytest.mark.parametrize(
    "unusual_text", ["a\u2028b", "\\ud83d", "x " * 6_500_000], ids=["U+2028", "surrogate", "13 MB"]
)
def test_unusual_text_is_parsed(transcript, unusual_text):
    transcript.add_turn(20_090, note="ODD", message={"usage": build_usage(20_090, 19_997, 50.0)})
    transcript.path.write_bytes(transcript.path.read_bytes().replace(b"ODD", unusual_text.encode()))
    assert verify_report(transcript, 20_090, 2)["notes"] == ["transcript only: window and limit are assumed"]


async def test_partial_line_is_parsed_once_complete(transcript):
    row = transcript.add_turn(31_000)
    content, cut_length = transcript.path.read_bytes(), len(json.dumps(row)) // 2
    transcript.path.write_bytes(content[:-cut_length])
    async with open_pane(transcript.home, transcript.id) as pane:
        await pane.wait_for_text("20.0k of")
        transcript.append_bytes(content[-cut_length:])
        assert "skipped" not in await pane.wait_for_text("31.0k of")


def test_corrupt_lines_are_skipped_and_counted(transcript):
    transcript.append_bytes(b'{"type":"assistant","mess\n\xff\xfe\x00\n[1]\n\n')
    transcript.add_turn(20_090)
    assert "skipped 3 unreadable lines in the transcript" in verify_report(transcript, 20_090, 2)["notes"]
