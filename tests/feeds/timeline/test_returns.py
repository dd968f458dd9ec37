"""A return, which is a request that answers a background task's result, is billed to the turn that launched it."""

from pathlib import Path

import pytest

from ctxlens_tui.app.demo.session_builder import generate_filler
from ctxlens_tui.feeds.analysis.snapshot import SnapshotOptions
from ctxlens_tui.feeds.payload.state import load_payload_state
from ctxlens_tui.feeds.readers.digest import read_digest
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.storage import feed_format
from tests.support.sessions import (
    ResumableSessionBuilder,
    build_json_report,
    load_json_report,
    load_session,
    write_old_digest,
)
from tests.support.transcripts import Transcript, build_tool_use_block, compute_list_price

TASK_ID_TAGS = "<task-id>task1</task-id>\n<tool-use-id>c1</tool-use-id>"
TEAMMATE_MESSAGE = '<teammate-message teammate_id="reviewer">Done.</teammate-message>'


def build_notification(ids=TASK_ID_TAGS):
    return f"<task-notification>\n{ids}\n<status>completed</status>\n</task-notification>"


LAUNCHES = {
    "agent": ("Agent", {"agentId": "a1", "status": "async_launched"}, build_notification()),
    "agent by id": ("Task", {"agentId": "a1", "status": "async_launched"}, build_notification("<task-id>a1</task-id>")),
    "command": ("Bash", {}, build_notification()),
    "command by id": ("Bash", {"backgroundTaskId": "b1"}, build_notification("<task-id>b1</task-id>")),
    "workflow": ("Workflow", {"runId": "wf_1", "taskId": "task1", "status": "async_launched"}, build_notification()),
    "teammate": ("Agent", {"agent_id": "reviewer@team", "status": "teammate_spawned"}, TEAMMATE_MESSAGE),
}


def launch_task(home, kind="agent"):
    """Return a transcript with one turn of two requests, which launches a task of `kind`."""
    tool, result, _ = LAUNCHES[kind]
    transcript = Transcript(home)
    transcript.add_prompt("Survey the code", promptId="p1")
    transcript.add_response(20_000, build_tool_use_block("c1", tool))
    transcript.add_tool_result("c1", 20, toolUseResult=result, promptId="p1")
    transcript.add_response(20_100)
    return transcript


def add_turn(transcript, text, used, **fields):
    transcript.add_prompt(text, **{"promptId": f"p{used}"} | fields)
    return transcript.add_response(used)


def load_turn_fields(transcript, *keys):
    """Return the values of `keys` for each turn in the report: a tuple per turn, or a scalar for a single key."""
    turns = load_json_report(transcript.home, transcript.id)["turns"]
    return [tuple(turn[key] for key in keys) if len(keys) > 1 else turn[keys[0]] for turn in turns]


@pytest.mark.parametrize("kind", LAUNCHES)
def test_return_extends_launching_turn(home, kind):
    transcript = launch_task(home, kind)
    transcript.add_prompt("<system-reminder>", isMeta=True, promptId="r")
    add_turn(transcript, LAUNCHES[kind][2], 21_000, promptId="r")
    add_turn(transcript, "Next", 21_500)
    assert load_turn_fields(transcript, "used", "growth", "requests") == [(21_000, 1000, 3), (21_500, 500, 1)]


@pytest.mark.parametrize("kind", LAUNCHES)
@pytest.mark.parametrize("prompt_id", ["r", "p20500", None], ids=["new id", "same id", "no id"])
def test_return_after_another_prompt_is_billed_to_launching_turn(home, kind, prompt_id):
    transcript = launch_task(home, kind)
    add_turn(transcript, "Meanwhile", 20_500)
    transcript.add_prompt(LAUNCHES[kind][2], promptId=prompt_id)
    transcript.add_response(21_000, build_tool_use_block("c2", "Read"))
    transcript.add_tool_result("c2", 900, promptId=prompt_id)
    transcript.add_response(22_000)
    report, second_usd = load_json_report(home, transcript.id), compute_list_price(20_500, 20_097)
    assert load_turn_fields(transcript, "requests") == [4, 1]
    assert load_turn_fields(transcript, "usd") == pytest.approx([report["cost_usd"] - second_usd, second_usd])


@pytest.mark.parametrize(
    ("kind", "agent_id", "directory", "metadata"),
    [
        ("agent", "a1", "", {}),
        ("workflow", "a2", "workflows/wf_1", {}),
        ("teammate", "a3", "", {"kind": "reviewer"}),
    ],
)
def test_subagent_cost_is_billed_to_launching_turn(home, kind, agent_id, directory, metadata):
    transcript = launch_task(home, kind)
    add_turn(transcript, "Meanwhile", 20_500)
    agent = transcript.add_subagent(agent_id, directory, **metadata)
    agent.add_prompt()
    agent.add_response(9000, build_tool_use_block("inner", "Agent"))
    transcript.add_subagent("nested", toolUseId="inner").add_turn(7000)
    first_usd = (
        compute_list_price(20_000)
        + compute_list_price(20_100, 19_997)
        + compute_list_price(9000)
        + compute_list_price(7000)
    )
    assert load_turn_fields(transcript, "usd") == pytest.approx([first_usd, compute_list_price(20_500, 20_097)])


def test_task_launched_by_return_is_billed_to_original_turn_across_compaction(home):
    transcript = launch_task(home)
    add_turn(transcript, "Meanwhile", 20_500)
    transcript.add_prompt(build_notification(), promptId="r")
    transcript.add_response(21_000, build_tool_use_block("c2", "Bash"))
    transcript.add_tool_result("c2", 20, promptId="r")
    transcript.add_response(21_100)
    transcript.add_compaction(21_200, "manual")
    add_turn(transcript, build_notification(TASK_ID_TAGS.replace("c1", "c2")), 21_050)
    assert load_turn_fields(transcript, "requests") == [5, 1]


def test_return_with_unknown_or_rewound_launch_joins_current_turn(home):
    transcript = Transcript(home)
    first_response = add_turn(transcript, "First", 20_000)
    transcript.add_prompt("Launch", promptId="p2")
    transcript.add_response(20_100, build_tool_use_block("c1", "Bash"))
    add_turn(transcript, "Instead", 20_090, parentUuid=first_response["uuid"])
    add_turn(transcript, build_notification(), 20_500)
    add_turn(transcript, build_notification("<task-id>unknown</task-id>"), 21_000)
    assert load_turn_fields(transcript, "used", "requests") == [(20_000, 1), (21_000, 3)]


def test_mid_turn_return_does_not_reassign_requests(home):
    transcript = launch_task(home)
    transcript.add_prompt("Meanwhile", promptId="p2")
    transcript.add_response(20_500, build_tool_use_block("c2", "Read"))
    transcript.add_tool_result("c2", 20, promptId="p2")
    transcript.add_row("attachment", attachment={"type": "queued_command", "prompt": build_notification()})
    transcript.add_response(21_000)
    assert load_turn_fields(transcript, "requests") == [2, 2]


def test_prompt_sent_with_return_opens_turn_with_its_own_text(home):
    transcript = launch_task(home)
    transcript.add_prompt("And the tests?", promptId="p2")
    add_turn(transcript, build_notification(), 21_000, promptId="p2")
    rows = build_snapshot(
        load_session(home, transcript.id), 0, options=SnapshotOptions(with_history=True, with_turn_details=True)
    ).turns
    assert [(row.prompt, row.requests) for row in rows] == [("Survey the code", 2), ("And the tests?", 1)]


def test_local_command_before_return_opens_no_turn(home):
    transcript = launch_task(home)
    transcript.add_prompt("<command-name>/cost</command-name>", promptId="p2")
    transcript.add_prompt("<local-command-stdout>$1</local-command-stdout>", promptId="p2")
    add_turn(transcript, build_notification(), 21_000)
    assert load_turn_fields(transcript, "requests") == [3]


def test_message_from_unknown_teammate_opens_turn(home):
    transcript = launch_task(home)
    add_turn(transcript, TEAMMATE_MESSAGE, 21_000)
    assert load_turn_fields(transcript, "requests") == [2, 1]


@pytest.mark.parametrize("kind", ["agent", "teammate"])
def test_old_digest_without_transcript_does_not_count_returns_as_turns(home, kind):
    transcript = launch_task(home, kind)
    add_turn(transcript, LAUNCHES[kind][2], 21_000)
    add_turn(transcript, "Next", 21_500)
    files = load_session(home, transcript.id).files
    files.save_state()
    path = files.source.get_digest_path(home)
    header, parsed = read_digest(path)
    for request in parsed.requests:
        request.is_return, request.launched_by = False, -1
    write_old_digest(path, parsed, header.transcript, header.position, revision=2)
    transcript.path.unlink()
    assert load_turn_fields(transcript, "requests") == [3, 1]


def send_tick(session, *statuses, prompt_id=None):
    tasks = [{"id": f"a{index}", "status": status} for index, status in enumerate(statuses)]
    payload = {"session_id": session.id, "prompt_id": prompt_id or session.build_payload()["prompt_id"], "tasks": tasks}
    session.record_payload(feed_format.SUBAGENTS_KIND, payload)


def send_return(session):
    session.at -= 20  # the pause that SessionBuilder adds before a prompt
    session.add_prompt(700, build_notification() + generate_filler(680))


@pytest.mark.parametrize("has_transcript", [True, False])
@pytest.mark.parametrize("tick_is_first", [True, False])
def test_status_line_detects_return_from_subagent_ticks(home, tick_is_first, has_transcript):
    session = ResumableSessionBuilder(home, 1_790_000_000)
    for size in (500, 3000):
        session.add_turn(session.build_read_call("a.py", size))
    send_tick(session, "running", "running")
    session.add_prompt()
    session.add_response()  # answers a user prompt, with both agents still running at the next tick
    send_tick(session, "running", "running")
    send_return(session)
    session.add_response()
    send_return(session)
    if tick_is_first:
        send_tick(session, "completed", "failed")
    session.add_response()
    if not has_transcript:
        Path(session.transcript).unlink()
    live_session = load_session(home, session.id)
    build_json_report(live_session)
    send_tick(session, "completed", "failed")
    live_session.read_updates()

    report, trend = build_json_report(live_session), load_payload_state(home, session.id).trend
    assert [turn["requests"] for turn in report["turns"]] == [2, 2, 3]
    assert (trend.growth, trend.average) == (report["growth"]["last"], report["growth"]["average"])


@pytest.mark.parametrize("pause_seconds", [0, 600], ids=["agent ends within the turn", "ticks were interrupted"])
def test_status_line_does_not_mistake_user_prompt_for_return(home, pause_seconds):
    session = ResumableSessionBuilder(home, 1_790_000_000)
    session.add_turn()
    send_tick(session, "running")
    session.at += pause_seconds
    session.add_turn()
    if not pause_seconds:
        send_tick(session, "running")
    send_tick(session, "completed")
    assert len(load_payload_state(home, session.id).turns.ends) == 2
