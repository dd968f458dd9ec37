"""One test for each rule that attributes a request's token growth to items."""

import base64

import pytest

from ctxlens_tui.app.demo.session_builder import generate_filler
from tests.support.sessions import assert_token_totals, load_json_report, sum_tokens_by_label
from tests.support.transcripts import (
    Transcript,
    build_text_block,
    build_thinking_block,
    build_tool_use_block,
    format_context_table,
)

FIXED_LABEL = "system prompt, tools and memory"
UNATTRIBUTED_LABEL = "not shown in the transcript"


@pytest.fixture
def transcript(home):
    """A transcript from an older client, which does not record its fixed part of 20k tokens."""
    transcript = Transcript(home)
    transcript.add_turn(20_040)
    return transcript


def get_label_tokens(transcript):
    report = load_json_report(transcript.home, transcript.id)
    assert_token_totals(report)
    return sum_tokens_by_label(report)


def make_approx(expected, tolerance=0.02):
    return pytest.approx(expected, rel=tolerance)


def add_file_read(transcript, name, used, content):
    transcript.add_prompt()
    transcript.add_response(used, build_tool_use_block(name, "Read", file_path=f"/work/shop/{name}"))
    transcript.add_tool_result(name, content)


@pytest.mark.parametrize(
    ("attachment", "client_records_rendering", "is_sent"),
    [
        ({"type": "hook_success", "hookEvent": "PostToolUse"}, False, False),
        ({"type": "hook_success", "hookEvent": "UserPromptSubmit"}, False, True),
        ({"type": "hook_cancelled"}, False, False),
        ({"type": "something_new"}, False, True),
        ({"type": "something_new"}, True, False),
    ],
)
def test_unsent_attachment_gets_no_tokens(transcript, attachment, client_records_rendering, is_sent):
    if client_records_rendering:
        transcript.add_row("attachment", attachment={"type": "date"}, rendered=[{"content": ""}])
    add_file_read(transcript, "a.py", 20_130, 2000)
    transcript.add_row("attachment", attachment=attachment | {"content": generate_filler(2000)})
    transcript.add_response(22_180)
    assert get_label_tokens(transcript)["Read a.py"] == (make_approx(1000, 0.5) if is_sent else 2000)


def build_pdf_block(page_count):
    return {
        "type": "document",
        "source": {"data": base64.b64encode(b"%PDF /Type /Pages " + b"/Type /Page " * page_count).decode()},
    }


@pytest.mark.parametrize("declared_page_count", [0, 20])
@pytest.mark.parametrize("has_separate_row", [True, False])
def test_pdf_gets_measured_growth(transcript, declared_page_count, has_separate_row):
    add_file_read(transcript, "a.pdf", 20_130, 20 if has_separate_row else [build_pdf_block(declared_page_count)])
    if has_separate_row:
        transcript.add_prompt([build_pdf_block(declared_page_count)], isMeta=True)
    transcript.add_response(70_180)
    assert get_label_tokens(transcript)["Read a.pdf"] == 50_000


def test_pdf_in_first_prompt_is_estimated_by_page_count(home):
    transcript = Transcript(home)
    transcript.add_prompt([build_pdf_block(10)])
    transcript.add_response(42_500)
    assert get_label_tokens(transcript) == {"pasted document": 22_500, FIXED_LABEL: 20_000}


def test_thinking_counts_only_for_model_that_produced_it(home):
    transcript = Transcript(home, "claude-sonnet-4-6")
    transcript.add_prompt()
    transcript.add_response(9500, build_thinking_block(15_000), build_tool_use_block("a", "Read"), output=15_030)
    transcript.add_tool_result("a", 100)
    transcript.add_response(24_630)
    for model, used, thinking_tokens in (("claude-haiku-4-5", 9720, 0), ("claude-sonnet-4-6", 24_810, 15_000)):
        transcript.model = model
        transcript.add_turn(used, read=0)
        assert (
            get_label_tokens(transcript)[FIXED_LABEL],
            get_label_tokens(transcript).get("thinking", 0),
        ) == make_approx((9470, thinking_tokens))


def test_older_model_drops_earlier_thinking_at_prompt(transcript):
    transcript.add_prompt()
    transcript.add_response(
        20_130, build_thinking_block(5000), build_tool_use_block("a", "Read", file_path="/work/shop/a.py"), output=5050
    )
    transcript.add_tool_result("a", 6000)
    transcript.add_response(31_180)
    transcript.add_turn(26_270, read=20_127)
    assert ("thinking" in get_label_tokens(transcript), get_label_tokens(transcript)["Read a.py"]) == (False, 6000)


def test_full_cache_read_shows_earlier_thinking_was_retained(transcript):
    transcript.add_prompt()
    transcript.add_response(20_130, build_thinking_block(1000), build_tool_use_block("a", "Read"), output=1030)
    transcript.add_tool_result("a", 100)
    transcript.add_response(21_260, build_thinking_block(3000), build_text_block(50), output=3050)
    transcript.add_turn(21_350)
    assert get_label_tokens(transcript)["thinking"] == make_approx(1000)


def test_reply_size_is_its_output_token_count(transcript):
    transcript.add_prompt()
    transcript.add_response(20_130, build_text_block(1000), output=1400)
    transcript.add_prompt(1000)
    transcript.add_response(22_530)
    assert get_label_tokens(transcript)["reply"] == 50 + 1400


@pytest.mark.parametrize(("output_tokens", "stop_reason"), [(1, "end_turn"), (600, None)])
def test_partial_output_token_count_is_ignored(transcript, output_tokens, stop_reason):
    transcript.add_prompt()
    transcript.add_response(20_130, build_text_block(1000), output=output_tokens, message={"stop_reason": stop_reason})
    transcript.add_prompt(1000)
    transcript.add_response(22_130)
    assert get_label_tokens(transcript)["reply"] == make_approx(50 + 1000)


def test_billed_output_missing_from_window_does_not_shrink_tool_result(transcript):
    transcript.add_prompt()
    transcript.add_response(
        20_130, build_thinking_block(100), build_tool_use_block("a", "Read", file_path="/work/shop/a.py"), output=9000
    )
    transcript.add_tool_result("a", 3000)
    transcript.add_response(29_130)
    assert get_label_tokens(transcript)["Read a.py"] == make_approx(3000)


def test_estimates_are_calibrated_per_session(transcript):
    used = 20_130
    for name in "abc":
        add_file_read(transcript, name, used, 10_000)
        transcript.add_response(used + 50 + 14_000)
        used += 14_140
    add_file_read(transcript, "d", used, 10_000)
    transcript.add_response(used + 50 + 20_000)
    assert (get_label_tokens(transcript)["Read d"], UNATTRIBUTED_LABEL in get_label_tokens(transcript)) == (
        20_000,
        False,
    )


def test_outlier_request_does_not_affect_calibration(transcript):
    add_file_read(transcript, "a", 20_130, 5000)
    transcript.add_response(70_180)
    add_file_read(transcript, "b", 70_270, 5000)
    transcript.add_response(90_320)
    assert (get_label_tokens(transcript)["Read a"], get_label_tokens(transcript)["Read b"]) == make_approx((5000, 5000))


def test_estimation_error_goes_to_image_before_text(transcript):
    transcript.add_prompt([build_text_block(2000), {"type": "image", "source": {"data": "of no known size"}}])
    transcript.add_response(26_090)
    assert (get_label_tokens(transcript)["prompt"], get_label_tokens(transcript)["pasted image"]) == make_approx(
        (2040, 4000)
    )


def test_unrecorded_shrink_is_taken_from_oldest_results(transcript):
    for name, used in (("old", 20_130), ("new", 29_270)):
        add_file_read(transcript, name, used, 9000)
        transcript.add_response(used + 9050)
    transcript.add_turn(28_410, read=20_000)
    tokens = get_label_tokens(transcript)
    assert (tokens["Read old"], tokens["Read new"], tokens[FIXED_LABEL]) == (20, make_approx(7980), make_approx(20_000))


def test_unattributed_tokens_are_removed_first(transcript):
    add_file_read(transcript, "a", 20_130, 9000)
    transcript.add_response(29_180)
    transcript.add_turn(39_270)
    transcript.add_turn(31_360, read=20_000)
    assert (get_label_tokens(transcript)["Read a"], get_label_tokens(transcript)[UNATTRIBUTED_LABEL]) == (
        9000,
        make_approx(2000),
    )


@pytest.mark.parametrize("change", [6000, -6000])
@pytest.mark.parametrize("cause", ["system_changed", "tools_changed"])
def test_cache_miss_reason_attributes_change_to_fixed_part(transcript, cause, change):
    add_file_read(transcript, "a", 20_130, 9000)
    transcript.add_response(29_180)
    transcript.add_turn(29_270 + change, read=0, message={"diagnostics": {"cache_miss_reason": {"type": cause}}})
    assert (get_label_tokens(transcript)[FIXED_LABEL], get_label_tokens(transcript)["Read a"]) == (
        make_approx(20_000 + change),
        9000,
    )


def test_unrecorded_fixed_part_is_rescaled_for_older_tokenizer(transcript):
    add_file_read(transcript, "a", 20_130, 10_000)
    transcript.add_response(30_180)
    transcript.model = "claude-sonnet-4-5"
    transcript.add_turn(24_216, read=0)
    assert (get_label_tokens(transcript)[FIXED_LABEL], get_label_tokens(transcript)["Read a"]) == make_approx(
        (16_000, 8000)
    )


def test_exact_listing_size_survives_compaction(home):
    def add_memory_listing():
        files = [{"path": "/work/shop/CLAUDE.md", "content": generate_filler(2000)}]
        transcript.add_row(
            "attachment", attachment={"type": "instructions", "files": files}, rendered=[build_text_block(2000)]
        )

    transcript = Transcript(home)
    transcript.add_request_shape({"Bash": 8000})
    add_memory_listing()
    transcript.add_turn(12_640)
    transcript.add_prompt(
        format_context_table({"Memory files": "2.6k", "System prompt": "2k", "System tools": "8k"}), isMeta=True
    )
    transcript.add_compaction(12_700)
    add_memory_listing()
    transcript.add_turn(13_640)
    assert (get_label_tokens(transcript)["CLAUDE.md"], get_label_tokens(transcript)["compaction summary"]) == (
        2600,
        make_approx(1000),
    )


def test_context_table_with_model_alias_applies_to_current_model(transcript):
    transcript.add_prompt(
        format_context_table({"System tools": "15k"}, model="arn:aws:bedrock:eu-west-1:1:profile/abc"), isMeta=True
    )
    assert load_json_report(transcript.home, transcript.id)["categories"]["system tools"] == 15_000


def test_context_table_of_other_model_is_ignored(transcript):
    transcript.add_prompt(format_context_table({"System tools": "15k"}, model="claude-sonnet-5-6"), isMeta=True)
    assert load_json_report(transcript.home, transcript.id)["counted"] == "estimate"
