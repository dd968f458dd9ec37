"""A subagent's usage comes from `progress` rows if its own transcript is missing."""

import pytest

from ctxlens_tui.feeds.analysis.snapshot import NoteKind
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.timeline.totals import find_missing_agents
from tests.support.sessions import build_json_report, load_json_report, load_session, load_usage_report
from tests.support.transcripts import Transcript, build_tool_use_block, build_usage, compute_list_price

MAIN_USD = compute_list_price(20_000)
PROGRESS_USD = compute_list_price(9000, output=80) + compute_list_price(12_000, 8997)


def add_progress(transcript, message_id, token_usage, agent_id="a1"):
    message = {"id": message_id, "model": transcript.model, "usage": token_usage, "content": []}
    data = {"type": "agent_progress", "agentId": agent_id, "message": {"type": "assistant", "message": message}}
    transcript.add_row("progress", data=data, parentToolUseID="c1")


def add_all_progress(transcript, agent_id="a1"):
    add_progress(transcript, "msg_1", build_usage(9000, output=2), agent_id)
    add_progress(transcript, "msg_2", build_usage(12_000, 8997), agent_id)
    add_progress(transcript, "msg_1", build_usage(9000, output=80), agent_id)


def write_agent_file(transcript):
    agent = transcript.add_subagent("a1", toolUseId="c1")
    for index, used in enumerate((9000, 12_000, 15_000), 1):
        agent.add_turn(used, message={"id": f"msg_{index}"}, output=300)
    return (
        compute_list_price(9000, 0, 300)
        + compute_list_price(12_000, 8997, 300)
        + compute_list_price(15_000, 11_997, 300)
    )


def get_missing_ids(transcript):
    session = load_session(transcript.home, transcript.id)
    missing = [agent.id for agent in find_missing_agents(session.timeline)]
    assert sum(
        note.count for note in build_snapshot(session, 0).notes if note.kind == NoteKind.AGENT_COST_MISSING
    ) == len(missing)
    return missing


@pytest.fixture
def transcript(home):
    transcript = Transcript(home)
    transcript.add_prompt()
    transcript.add_response(20_000, build_tool_use_block("c1", "Task", subagent_type="Explore"))
    return transcript


def test_each_response_counts_once_with_last_usage(transcript):
    add_all_progress(transcript)
    transcript.add_row("progress", data={"type": "mcp_progress", "message": "halfway"})
    transcript.add_raw_row(**transcript.read_rows()[2])  # a resume writes earlier rows again
    report = load_json_report(transcript.home, transcript.id)
    assert [(agent["type"], agent["usd"]) for agent in report["subagents"]] == [
        ("Explore", pytest.approx(PROGRESS_USD))
    ]
    assert report["cost_usd"] == report["turns"][0]["usd"] == pytest.approx(MAIN_USD + PROGRESS_USD)


@pytest.mark.parametrize("agent_id", ["a1", ""], ids=["with id", "without id"])
@pytest.mark.parametrize("file_is_first", [True, False])
@pytest.mark.parametrize("reopens", [True, False])
def test_agent_file_replaces_progress_rows(transcript, agent_id, file_is_first, reopens):
    session, file_usd = load_session(transcript.home, transcript.id), 0
    for writes_file in (file_is_first, not file_is_first):
        if writes_file:
            file_usd = write_agent_file(transcript)
        else:
            add_all_progress(transcript, agent_id)
        session.read_updates()
        if reopens:
            session.files.save_state()
            session = load_session(transcript.home, transcript.id)
    assert build_json_report(session)["cost_usd"] == pytest.approx(MAIN_USD + file_usd)
    assert find_missing_agents(session.timeline) == []


@pytest.mark.parametrize("file_is_first", [True, False])
def test_agent_file_without_response_keeps_progress_rows(transcript, file_is_first):
    session = load_session(transcript.home, transcript.id)
    writers = [lambda: transcript.add_subagent("a1").add_prompt(), lambda: add_all_progress(transcript)]
    for write in writers if file_is_first else reversed(writers):
        write()
        session.read_updates()
    assert build_json_report(session)["cost_usd"] == pytest.approx(MAIN_USD + PROGRESS_USD)


@pytest.mark.parametrize("fork_fields", [{}, {"forkedFrom": {"sessionId": "parent"}}], ids=["fork", "branch"])
def test_copied_progress_rows_count_in_original_session(transcript, fork_fields):
    add_all_progress(transcript)
    fork = transcript.create_fork("fork", **fork_fields)
    fork.add_turn(21_000)
    fork_usd = compute_list_price(21_000, 19_997)
    assert load_usage_report(transcript.home).usd == pytest.approx(MAIN_USD + PROGRESS_USD + fork_usd)
    assert load_json_report(fork.home, fork.id)["cost_usd"] == pytest.approx(fork_usd)
    assert get_missing_ids(fork) == []


@pytest.mark.parametrize(
    ("has_progress", "total_tokens", "expected"), [(False, 12_050, ["a1"]), (True, 15_300, ["a1"]), (True, 12_050, [])]
)
def test_agent_is_missing_unless_last_request_is_known(transcript, has_progress, total_tokens, expected):
    if has_progress:
        add_all_progress(transcript)
    transcript.add_tool_result("c1", 20, toolUseResult={"agentId": "a1", "totalTokens": total_tokens})
    assert get_missing_ids(transcript) == expected
    assert load_json_report(transcript.home, transcript.id)["subagents"][0]["tokens"] == total_tokens
