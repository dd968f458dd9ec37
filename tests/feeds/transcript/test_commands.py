"""The git branch, slash command and subcommand that the parser records in a digest."""

import json
from pathlib import Path

import msgspec
import pytest

from ctxlens_tui.feeds.readers.digest import read_digest
from ctxlens_tui.feeds.transcript.records import CALL, RESULT, Item, RequestRecord
from tests.support.sessions import load_session
from tests.support.transcripts import Transcript, build_tool_use_block

ARGUMENT = "confidential"  # only lowercase letters, so that it has the syntax of a subcommand
SKILL_PROMPT = (
    "<command-message>release</command-message>\n<command-name>/release</command-name>\n"
    f"<command-args>{ARGUMENT}</command-args>"
)
MCP_PROMPT = "<command-message>standup</command-message>\n<command-name>/mcp__wiki__standup</command-name>"
BUILT_IN_COMMAND = "<command-name>/model</command-name>\n<command-message>model</command-message>"
COMMAND_OUTPUT = "<local-command-stdout>Done</local-command-stdout>"
FORKED_SKILL_OUTPUT = (
    f'{COMMAND_OUTPUT}\n<forked-skill-launch>{{"skillName":"audit","description":"/audit {ARGUMENT}"}}'
)


@pytest.fixture
def transcript(home):
    return Transcript(home)


def save_digest(transcript):
    """Read `transcript` to its end and return the path of its digest."""
    load_session(transcript.home, transcript.id).files.save_state()
    return Path(transcript.home.get_digest_path(transcript.id))


def parse_transcript(transcript):
    return read_digest(str(save_digest(transcript)))[1]


def get_slash_commands(transcript):
    return [request.slash_command for request in parse_transcript(transcript).requests]


def add_turn(transcript, text, used, *blocks):
    transcript.add_prompt(text, promptId=f"p{used}")
    return transcript.add_response(used, *blocks)


def add_tool_turn(transcript, text, used, command="sleep 9"):
    """Add a turn of two requests, with a shell call whose id is `call<used>`."""
    add_turn(transcript, text, used, build_tool_use_block(f"call{used}", "Bash", command=command))
    transcript.add_tool_result(f"call{used}", 20, promptId=f"p{used}")
    return transcript.add_response(used + 100)


def build_notification(call_id):
    return f"<task-notification>\n<task-id>task1</task-id>\n<tool-use-id>{call_id}</tool-use-id>"


def launch_forked_skill(transcript):
    transcript.add_prompt(f"/audit {ARGUMENT}", promptId="fork")
    transcript.add_row("system", subtype="local_command", content=FORKED_SKILL_OUTPUT)


def run_built_in_command(transcript):
    transcript.add_prompt(BUILT_IN_COMMAND, promptId="local")
    transcript.add_prompt(COMMAND_OUTPUT, promptId="local")


def test_branch_is_recorded_per_request_and_truncated(transcript):
    for index, branch in enumerate(["main", "fix/tax", None, "b" * 500]):
        transcript.add_turn(20_000 + 100 * index, gitBranch=branch)
    transcript.add_subagent("a1").add_turn(3000, gitBranch="worktree-a1")
    session = parse_transcript(transcript)
    assert [request.branch for request in session.requests] == ["main", "fix/tax", "", "b" * 120]
    assert session.agents["a1"].requests[0].branch == "worktree-a1"


@pytest.mark.parametrize(("prompt", "expected"), [(SKILL_PROMPT, "/release"), (MCP_PROMPT, "/mcp__wiki__standup")])
def test_slash_command_labels_every_request_of_its_turn(transcript, prompt, expected):
    add_turn(transcript, "First", 20_000)
    add_tool_turn(transcript, prompt, 21_000)
    add_turn(transcript, "Next", 22_000)
    assert get_slash_commands(transcript) == ["", expected, expected, ""]


@pytest.mark.parametrize(
    "prompt",
    [
        "/release now",
        "/etc/hosts is wrong",
        f"Explain {SKILL_PROMPT}",
        SKILL_PROMPT.replace("/release", "/" + "r" * 121),
    ],
)
def test_conversation_text_is_not_a_slash_command(transcript, prompt):
    add_turn(transcript, prompt, 20_000)
    assert get_slash_commands(transcript) == [""]


def test_command_without_a_request_does_not_label_the_next_turn(transcript):
    run_built_in_command(transcript)
    add_turn(transcript, "First", 20_000)
    transcript.add_prompt(SKILL_PROMPT, promptId="interrupted")
    add_turn(transcript, "Second", 21_000)
    launch_forked_skill(transcript)
    add_turn(transcript, "Third", 22_000)
    assert get_slash_commands(transcript) == ["", "", ""]


def test_forked_skill_labels_the_request_that_answers_it(transcript):
    add_turn(transcript, "First", 20_000)
    launch_forked_skill(transcript)
    run_built_in_command(transcript)
    add_turn(transcript, build_notification("unknown"), 21_000)
    add_turn(transcript, "Next", 22_000)
    assert get_slash_commands(transcript) == ["", "/audit", ""]


def test_return_has_the_command_of_the_turn_it_counts_in(transcript):
    add_tool_turn(transcript, SKILL_PROMPT, 20_000)
    add_turn(transcript, MCP_PROMPT, 21_000)
    add_tool_turn(transcript, build_notification("call20000"), 22_000)
    add_turn(transcript, build_notification("unknown"), 23_000)
    expected = ["/release", "/release", "/mcp__wiki__standup", "/release", "/release", "/mcp__wiki__standup"]
    assert get_slash_commands(transcript) == expected


def test_return_of_a_rewound_launch_counts_in_the_current_turn(transcript):
    first_response = add_turn(transcript, "First", 20_000)
    add_tool_turn(transcript, SKILL_PROMPT, 21_000)
    transcript.last_row = first_response["uuid"]
    add_turn(transcript, "Instead", 20_100)
    add_turn(transcript, build_notification("call21000"), 20_300)
    assert get_slash_commands(transcript) == ["", "/release", "/release", "", ""]


def test_slash_command_survives_a_compaction_and_a_resumed_read(transcript):
    add_turn(transcript, "First", 20_000)
    transcript.add_prompt(SKILL_PROMPT, promptId="p2")
    save_digest(transcript)
    transcript.add_compaction(20_100)
    transcript.add_response(15_000)
    assert get_slash_commands(transcript) == ["", "/release"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("git diff", "git diff"),
        ("cd api && CGO_ENABLED=0 /usr/bin/go test ./... | tail", "go test"),
        ("git -C dir diff --stat", "git diff"),
        ("git -C diff status", "git status"),
        ("git --no-pager -C 'my dir' -c color.ui=never log; ls", "git log"),
        ("git -C diff", ""),
        ("git -C $(cat diff ) log", ""),
        ("git --namespace diff log", ""),
        ("git my-alias", ""),
        ("git diff.sh", ""),
        ("git\ndiff a b", ""),
        ("go diff", ""),
        ("kubectl -n logs get pods", ""),
        ("echo test", ""),
    ],
)
def test_subcommand_is_recorded_only_from_the_allow_list(transcript, command, expected):
    add_tool_turn(transcript, "Run it", 20_000, command)
    items = parse_transcript(transcript).items
    assert [item.subcommand for item in items if item.type in (CALL, RESULT)] == [expected, expected]


def test_digest_outlives_the_transcript_without_arguments(transcript):
    transcript.extra_fields = {"gitBranch": "main"}
    add_tool_turn(transcript, SKILL_PROMPT, 20_000, f"git -C {ARGUMENT} commit -m {ARGUMENT}")
    add_tool_turn(transcript, f"/{ARGUMENT}", 21_000, f"git {ARGUMENT}")
    launch_forked_skill(transcript)
    add_turn(transcript, build_notification("unknown"), 22_000)
    save_digest(transcript)
    transcript.path.unlink()

    session = parse_transcript(transcript)
    assert [request.slash_command for request in session.requests] == ["/release", "/release", "", "", "/audit"]
    assert {request.branch for request in session.requests} == {"main"}
    assert {item.subcommand for item in session.items} == {"", "git commit"}
    assert ARGUMENT.encode() not in save_digest(transcript).read_bytes()


def test_records_of_an_older_digest_decode_with_unknown_values(transcript):
    transcript.extra_fields = {"gitBranch": "main"}
    add_tool_turn(transcript, SKILL_PROMPT, 20_000, "git diff")
    body = json.loads(save_digest(transcript).read_bytes().splitlines()[1])
    request_fields = body["requests"][0]
    item_fields = next(fields for fields in body["items"] if fields[0] == CALL)
    assert (request_fields[30:32], item_fields[16]) == (["main", "/release"], "git diff")

    request = msgspec.json.decode(json.dumps(request_fields[:30]), type=RequestRecord)
    item = msgspec.json.decode(json.dumps(item_fields[:16]), type=Item)
    assert (request.branch, request.slash_command, item.subcommand) == ("", "", "")
