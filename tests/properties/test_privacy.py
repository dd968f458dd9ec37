"""Conversation text and secrets stay out of stored_files files and shareable reports, and nothing uses the network."""

import json
import socket
import subprocess
import sys

import pytest

from ctxlens_tui.app.demo.session_builder import FILLER_SENTENCE, ToolCall
from ctxlens_tui.app.tui.jobs import AlertDispatcher
from tests.support.commands import read_file_tree, run_hook, run_report, run_shim, run_tui
from tests.support.pane import capture_screen, open_pane
from tests.support.payloads import build_turn_event
from tests.support.sessions import build_bash_call

# Runs the `main` of the module in argv[1], and exits with code 99 on any socket operation.
OFFLINE_RUNNER = """
import importlib, os, sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and os._exit(99))
importlib.import_module(sys.argv.pop(1)).main()
"""
SECRET = "hunter2"


@pytest.fixture
def secret_session(shop):
    """Return a session with SECRET in every kind of conversation content."""
    commands = (
        f"curl -H 'Key: {SECRET}'",
        f"KEY={SECRET} make",
        f"KEY='a {SECRET}' make",
        f"echo {SECRET} | cat",
        f"cat <<< {SECRET}",
    )
    shop.add_turn(*(build_bash_call(command, 300) for command in commands))
    shop.add_turn(ToolCall("Grep", {"pattern": SECRET}, 300), ToolCall("mcp__db__query", {"sql": SECRET}, 300))
    shop.add_turn(
        ToolCall("Agent", {"description": SECRET, "prompt": SECRET}, 300),
        ToolCall("Write", {"file_path": "a", "content": SECRET}, 30),
    )
    shop.has_feed = False  # the feed stores subagent payloads verbatim, including the description
    shop.add_subagent("Explore", SECRET, [9000])
    shop.add_row("user", message={"content": f"my password is {SECRET}"})
    shop.add_row("attachment", attachment={"type": "queued_command", "prompt": SECRET})
    shop.add_title(SECRET)
    shop.add_turn()
    return shop


def test_data_directory_and_markdown_contain_no_secret_or_conversation(secret_session):
    run_shim(
        secret_session.build_payload(), ANTHROPIC_API_KEY=SECRET, CLAUDE_CODE_OAUTH_TOKEN=SECRET, CLAUDE_ANYTHING=SECRET
    )
    assert SECRET in json.dumps(run_report())
    assert SECRET in capture_screen(secret_session.home, secret_session.id, "2") + run_tui("sessions")
    assert SECRET not in run_tui("report", "--format", "markdown")
    for command in ("spend", "advise"):
        assert SECRET not in run_tui(command, "--since", "all", "--format", "markdown")
    assert SECRET in run_tui("spend", "--since", "all", "--by", "session")
    for dimension in ("session", "tool", "file", "command", "agent"):
        assert SECRET not in run_tui("spend", "--since", "all", "--by", dimension, "--format", "markdown")
    assert SECRET in capture_screen(secret_session.home, secret_session.id, "6")
    run_hook(
        "turn",
        build_turn_event(answer=SECRET) | {"session_id": secret_session.id, "text": SECRET},
        ANTHROPIC_API_KEY=SECRET,
    )
    stored_files = read_file_tree(secret_session.home.data_directory)
    assert {path.parent.name for path in stored_files} == {"feeds", "digests", "cache", "profiles"}
    assert ".sqlite3" in {path.suffix for path in stored_files}
    for private_text in (SECRET, FILLER_SENTENCE[:20]):
        assert [path for path, data in stored_files.items() if private_text.encode() in data] == []


async def test_crash_output_contains_no_conversation(secret_session, monkeypatch, capfd):
    def raise_with_conversation(_, snapshot, *args, **kwargs):
        if snapshot.outline:
            raise ValueError(snapshot.outline, snapshot.name)

    monkeypatch.setattr(AlertDispatcher, "check_alerts", raise_with_conversation)
    with pytest.raises(ValueError, match=SECRET):
        async with open_pane(secret_session.home, secret_session.id) as pane:
            pane.app.simulate_key("2")
            await pane.wait_until(lambda: pane.app.return_code)
    output = "".join(capfd.readouterr())
    assert "ValueError" in output
    assert SECRET not in output


@pytest.mark.parametrize(
    "subcommand",
    ["", "report", "sessions", "spend", "limits", "what-if", "advise", "install", "doctor", "preview", "prune"],
)
def test_commands_open_no_socket(secret_session, subcommand):
    run_tui("install")
    module = "ctxlens_tui.app.cli.main" if subcommand else "ctxlens_tui.app.shim.main"
    command = [sys.executable, "-c", OFFLINE_RUNNER, module, *(subcommand or "--segments full").split()]
    process = subprocess.run(command, input=json.dumps(secret_session.build_payload()).encode(), capture_output=True)
    assert process.returncode == 0
    assert process.stdout


def test_plugin_hook_opens_no_socket(secret_session):
    command = [sys.executable, "-c", OFFLINE_RUNNER, "ctxlens_tui.app.plugin.main", "turn"]
    assert subprocess.run(command, input=json.dumps(build_turn_event()).encode()).returncode == 0


async def test_pane_makes_no_network_calls(secret_session, monkeypatch):
    network_calls = []
    for target, name in ((socket.socket, "connect"), (socket.socket, "sendto"), (socket, "getaddrinfo")):
        monkeypatch.setattr(target, name, lambda *args, **_: network_calls.append(args))
    async with open_pane(secret_session.home, secret_session.id) as pane:
        assert "$" in await pane.press_keys("2", "3")
        await pane.press_keys("s")
        await pane.wait_for_text("1 session")
        await pane.press_keys("dollar_sign")
        await pane.wait_for_text("by kind")
    assert network_calls == []
