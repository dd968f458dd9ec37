"""How rows are grouped into turns, and which `parentUuid` chains are rewinds."""

import json

import pytest

from ctxlens_tui.app.demo.session_builder import generate_filler
from tests.support.sessions import assert_token_totals, load_json_report, sum_tokens_by_label
from tests.support.transcripts import Transcript, build_tool_use_block

EARLY_ROWS = ("first prompt", "first answer", "second prompt", "second answer", "third answer")


@pytest.fixture
def transcript(home):
    transcript = Transcript(home)
    transcript.add_prompt(promptId="p1")
    transcript.add_response(20_000)
    return transcript


def measure_transcript(transcript):
    """Return the window size after each turn, and the tokens by label."""
    report = load_json_report(transcript.home, transcript.id)
    assert_token_totals(report)
    assert "unattributed" not in report["categories"]
    return [turn["used"] for turn in report["turns"]], sum_tokens_by_label(report)


def add_file_read(transcript):
    transcript.add_response(20_090, build_tool_use_block("a", "Read", file_path="/work/shop/a.py"))
    transcript.add_tool_result("a", 11_000)
    transcript.add_response(31_140)


@pytest.mark.parametrize("cache_read_tokens", [0, 31_137], ids=["cold", "warm"])
def test_prompt_parented_to_retried_error_is_not_rewind(transcript, cache_read_tokens):
    prompt = transcript.add_prompt()
    error = transcript.add_row("system", subtype="api_error")
    transcript.last_row = prompt["uuid"]
    add_file_read(transcript)
    transcript.add_prompt(parentUuid=error["uuid"])
    transcript.add_response(31_230, read=cache_read_tokens)
    turn_sizes, tokens = measure_transcript(transcript)
    assert (turn_sizes, tokens["Read a.py"]) == ([20_000, 31_140, 31_230], 11_000)


@pytest.mark.parametrize("cache_read_tokens", [0, 19_997], ids=["cold", "warm"])
@pytest.mark.parametrize("prompt_tokens", [40, 15_000])
def test_rewind_is_detected_for_any_prompt_size(transcript, cache_read_tokens, prompt_tokens):
    rewind_target = transcript.last_row
    transcript.add_prompt()
    add_file_read(transcript)
    transcript.add_prompt(prompt_tokens, parentUuid=rewind_target)
    transcript.add_response(20_050 + prompt_tokens, read=cache_read_tokens)
    turn_sizes, tokens = measure_transcript(transcript)
    assert (turn_sizes, "Read a.py" in tokens) == ([20_000, 20_050 + prompt_tokens], False)


def test_rewind_to_start_of_session(transcript):
    transcript.add_turn(20_090)
    transcript.add_prompt(500, parentUuid=None)
    transcript.add_response(20_460, read=0)
    assert measure_transcript(transcript)[0] == [20_460]


@pytest.mark.parametrize("parent", ["first summary", "old answer", "none"])
def test_stale_parent_after_second_compaction_is_not_rewind(transcript, parent):
    transcript.add_prompt(30_000)
    parents = {"old answer": transcript.add_response(50_050)["uuid"], "none": None}
    parents["first summary"] = transcript.add_compaction(50_100, "manual", 3000)["uuid"]
    transcript.add_turn(23_000)
    transcript.add_compaction(23_100, "manual", 1000)
    transcript.add_prompt(parentUuid=parents[parent])
    transcript.add_response(21_000)
    turn_sizes, tokens = measure_transcript(transcript)
    assert (turn_sizes, tokens["compaction summary"]) == (
        [20_000, 50_050, 23_000, 21_000],
        pytest.approx(1000, rel=0.05),
    )


def add_compacted_turns(transcript, trigger):
    """Extend `transcript` to four turns, with a compaction after the second. Return the UUIDs of EARLY_ROWS."""
    early_uuids = {"first prompt": "u1", "first answer": transcript.last_row}
    early_uuids["second prompt"] = transcript.add_prompt(promptId="p2")["uuid"]
    early_uuids["second answer"] = transcript.add_response(20_090)["uuid"]
    transcript.add_compaction(20_140, trigger, 3000)
    transcript.add_prompt(promptId="p3")
    early_uuids["third answer"] = transcript.add_response(23_000, read=0)["uuid"]
    transcript.add_prompt(9000, promptId="p4")
    transcript.add_response(32_050)
    return early_uuids


@pytest.mark.parametrize("parent", EARLY_ROWS)
@pytest.mark.parametrize("misparented", ["boundary", "summary", "attachment", "prompt", "answer"])
@pytest.mark.parametrize("cache_read_tokens", [0, 19_000], ids=["cold", "warm"])
def test_misparented_row_after_later_compaction_loses_no_turn(transcript, parent, misparented, cache_read_tokens):
    fields = {misparented: {"parentUuid": add_compacted_turns(transcript, "manual")[parent]}}
    boundary = {"parentUuid": None, "compactMetadata": {"trigger": "manual", "preTokens": 32_100}}
    transcript.add_row("system", subtype="compact_boundary", **boundary | fields.get("boundary", {}))
    transcript.add_prompt(5000, isCompactSummary=True, **fields.get("summary", {}))
    transcript.add_prompt(promptId="p5", **fields.get("prompt", {}))
    transcript.add_row(
        "attachment", attachment={"type": "date"}, rendered=[{"content": "x"}], **fields.get("attachment", {})
    )
    transcript.add_response(25_000, read=cache_read_tokens, **fields.get("answer", {}))
    assert measure_transcript(transcript)[0] == [20_000, 20_090, 23_000, 32_050, 25_000]


@pytest.mark.parametrize("parent", EARLY_ROWS)
def test_misparented_auto_compaction_stays_in_its_turn(transcript, parent):
    early_uuids = add_compacted_turns(transcript, "auto")
    transcript.add_compaction(32_100, "auto", 5000)
    transcript.add_row(
        "attachment", attachment={"type": "date"}, rendered=[{"content": "x"}], parentUuid=early_uuids[parent]
    )
    transcript.add_response(24_960)
    assert measure_transcript(transcript)[0] == [20_000, 20_090, 23_000, 24_960]


def test_misparented_prompt_after_answered_compaction_is_not_rewind(transcript):
    transcript.add_prompt(30_000)
    old_answer = transcript.add_response(50_050)
    transcript.add_compaction(50_100)
    transcript.add_turn(21_000)
    transcript.add_prompt(parentUuid=old_answer["uuid"])
    transcript.add_response(21_090)
    assert measure_transcript(transcript)[0] == [20_000, 50_050, 21_000, 21_090]


@pytest.mark.parametrize("cache_read_tokens", [0, 20_087], ids=["cold", "warm"])
@pytest.mark.parametrize("prompt_tokens", [40, 5000])
def test_rewind_past_two_compactions(transcript, cache_read_tokens, prompt_tokens):
    early_uuids = add_compacted_turns(transcript, "manual")
    transcript.add_compaction(32_100, "manual", 5000)
    transcript.add_prompt(prompt_tokens, promptId="p5", parentUuid=early_uuids["second answer"])
    transcript.add_response(20_140 + prompt_tokens, read=cache_read_tokens)
    turn_sizes, tokens = measure_transcript(transcript)
    assert (turn_sizes, "compaction summary" in tokens) == ([20_000, 20_090, 20_140 + prompt_tokens], False)


def test_rewind_past_compaction_followed_by_new_compaction(transcript):
    transcript.add_prompt(30_000)
    old_answer = transcript.add_response(50_050)
    transcript.add_compaction(50_100)
    transcript.add_turn(21_000)
    transcript.add_prompt(parentUuid=old_answer["uuid"])
    transcript.add_compaction(50_140, summary=2000)
    transcript.add_response(22_000)
    assert measure_transcript(transcript)[0] == [20_000, 50_050, 22_000]


def test_rewind_past_compaction_removes_summary(transcript):
    transcript.add_prompt(30_000)
    rewind_target = transcript.add_response(50_050)
    transcript.add_compaction(50_100, "manual")
    transcript.add_prompt(parentUuid=rewind_target["uuid"])
    transcript.add_response(50_140, read=50_047)
    assert "compaction summary" not in measure_transcript(transcript)[1]


@pytest.mark.parametrize("order", [(1, 0, 2, 3, 4), (0, 2, 1, 3, 4), (0, 1, 3, 2, 4), (2, 1, 0, 3, 4)])
def test_row_order_does_not_affect_result(transcript, order):
    transcript.add_prompt(promptId="p2")
    transcript.add_row("attachment", attachment={"type": "date"}, rendered=[{"content": generate_filler(10)}])
    add_file_read(transcript)
    expected, rows = measure_transcript(transcript), transcript.read_rows()
    transcript.path.write_text(
        "".join(json.dumps(row) + "\n" for row in [*rows[:2], *(rows[2 + index] for index in order)])
    )
    assert measure_transcript(transcript) == expected


def test_answered_slash_command_is_turn(transcript):
    transcript.add_prompt("<command-name>/cost</command-name>", promptId="p1")
    transcript.add_prompt("<command-message>release</command-message>", promptId="p1")
    transcript.add_response(20_090, build_tool_use_block("a", "Read"))
    transcript.add_tool_result("a", 20, promptId="p1")
    transcript.add_prompt("and then tag it", promptId="p1")  # queued during the turn
    transcript.add_response(20_190)
    assert measure_transcript(transcript)[0] == [20_000, 20_190]


@pytest.mark.parametrize(
    ("prefix", "label"),
    [
        ('<teammate-message teammate_id="reviewer">', "teammate's message"),
        ("Another Claude session sent a message:", "teammate's message"),
        ("<task-notification>", "agent's return"),
    ],
)
@pytest.mark.parametrize("is_queued", [True, False])
def test_agent_message_is_not_labelled_as_prompt(transcript, prefix, label, is_queued):
    content = prefix + generate_filler(4000)
    if is_queued:
        transcript.add_row("attachment", attachment={"type": "queued_command", "prompt": content})
    else:
        transcript.add_prompt(content, promptId="p1")
    transcript.add_response(24_050)
    assert measure_transcript(transcript)[1][label] == 4000


@pytest.mark.parametrize("has_plan_prefix", [True, False])
def test_plan_handoff_starts_new_window(home, has_plan_prefix):
    transcript = Transcript(home)
    if not has_plan_prefix:
        transcript.add_tool_result("plan", 20, parentUuid="in the planning session")
    prefix = "Implement the following plan:" if has_plan_prefix else ""
    transcript.add_prompt(prefix + generate_filler(2000), parentUuid="there too")
    transcript.add_response(39_000)
    assert measure_transcript(transcript)[1]["system prompt, tools and memory"] == pytest.approx(37_000, abs=200)


def test_transcript_with_missing_start_has_no_fixed_part(home):
    transcript = Transcript(home)
    transcript.add_prompt(parentUuid="lost")
    transcript.add_response(90_000)
    assert load_json_report(home, transcript.id)["categories"]["unattributed"] == pytest.approx(89_960, abs=10)


def test_clear_within_one_file_starts_new_window(transcript):
    transcript.add_prompt()
    add_file_read(transcript)
    transcript.add_prompt(parentUuid=None, sessionId="after the clear")
    transcript.add_response(20_000, sessionId="after the clear")
    turn_sizes, tokens = measure_transcript(transcript)
    assert (turn_sizes, "Read a.py" in tokens) == ([20_000, 31_140, 20_000], False)
