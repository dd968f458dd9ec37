"""Tests the commands that the backends build for terminals that the test suite cannot run."""

import json
import os
import shlex
import sys

import pytest

from ctxlens_tui.app.terminals import backends, panes
from ctxlens_tui.app.terminals.backends import PaneArguments, Side, TerminalError
from ctxlens_tui.feeds.discovery.origin import TerminalHost, TerminalPane, parse_terminal_pane
from tests.support.commands import run_hook, run_tui

PYTHON_PATH = "/opt/it's a; $(path)/python"
PANE_COMMAND = [PYTHON_PATH, "-P", "-m", "ctxlens_tui.app.cli", "watch"]


@pytest.fixture
def commands(monkeypatch):
    """The commands that the backends issue, recorded instead of run."""
    recorded = []

    def record_command(*command):
        recorded.append(list(command))
        return ""

    monkeypatch.setattr(backends, "run_command", record_command)
    monkeypatch.setattr(sys, "executable", PYTHON_PATH)
    return recorded


def test_wezterm_splits_focuses_and_lists_panes(home, commands, monkeypatch):
    monkeypatch.setenv("WEZTERM_PANE", "7")
    panes.toggle_pane(home, Side.BELOW, "12")
    panes.jump_to_pane(TerminalPane(TerminalHost.WEZTERM, "", "3"), "1")
    assert commands[0][:-1] == [
        "wezterm",
        "cli",
        "split-pane",
        "--pane-id",
        "7",
        "--bottom",
        "--cells",
        "12",
        "--",
        *PANE_COMMAND,
    ]
    assert [command[2:] for command in commands[1:]] == [["activate-pane", "--pane-id", pane_id] for pane_id in "73"]
    pane_arguments = PaneArguments.decode_base64(commands[0][-1].removeprefix("--beside="))
    assert (pane_arguments.caller.pane_id, os.fsdecode(pane_arguments.directory)) == ("7", os.getcwd())
    pane_listing = [{"pane_id": 7, "tab_id": 1}, {"pane_id": 8, "tab_id": 1}, {"pane_id": 3, "tab_id": 2}]
    monkeypatch.setattr(backends, "run_command", lambda *_: json.dumps(pane_listing))
    assert panes.detect_pane_location().list_window_panes() == {"7", "8"}


def test_kitty_splits_focuses_and_rejects_invalid_arguments(home, commands, monkeypatch):
    monkeypatch.setenv("KITTY_WINDOW_ID", "4")
    panes.toggle_pane(home)
    panes.jump_to_pane(TerminalPane(TerminalHost.KITTY, "", "9"), "1")
    assert commands[0][:7] == [
        "kitten",
        "@",
        "launch",
        "--location=vsplit",
        "--match=window_id:4",
        "--next-to=id:4",
        "--keep-focus",
    ]
    assert (commands[0][-6:-1], commands[1]) == (PANE_COMMAND, ["kitten", "@", "focus-window", "--match=id:9"])
    for pane_id in ("1 or all", ""):
        with pytest.raises(TerminalError):
            panes.jump_to_pane(TerminalPane(TerminalHost.KITTY, "", pane_id), "1")
    with pytest.raises(TerminalError, match="only right or below"):
        panes.toggle_pane(home, Side.LEFT)


def test_iterm2_receives_session_and_command_in_argv(home, commands, monkeypatch):
    monkeypatch.setenv("ITERM_SESSION_ID", "w0t1p0:AB-12")
    panes.toggle_pane(home)
    _, _, applescript, _, session_id, command = commands[0]
    assert ("split vertically" in applescript, PYTHON_PATH in applescript) == (True, False)
    assert (session_id, shlex.split(command)[:-1]) == ("AB-12", PANE_COMMAND)


@pytest.mark.parametrize(
    ("platform", "expected_prefix"),
    [("win32", "wt -w 0 split-pane -V --size 0.4"), ("linux", "cmd.exe /c wt.exe -w 0 split-pane")],
)
def test_windows_terminal_splits_natively_and_under_wsl(home, commands, monkeypatch, platform, expected_prefix):
    monkeypatch.setenv("WT_SESSION", "guid")
    monkeypatch.setattr(sys, "platform", platform)
    panes.toggle_pane(home, size="40%")
    assert " ".join(commands[0]).startswith(expected_prefix)
    assert (PYTHON_PATH.replace(";", "\\;") in commands[0], "wsl.exe" in commands[0]) == (True, platform == "linux")


def test_wsl_rejects_path_with_cmd_metacharacters(home, commands, monkeypatch):
    monkeypatch.setenv("WT_SESSION", "guid")
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(sys, "executable", "/a&calc/python")
    with pytest.raises(TerminalError, match="run `ctxlens-tui` there"):
        panes.toggle_pane(home)


def test_multiplexer_takes_precedence_over_terminal_emulator():
    assert parse_terminal_pane({"KITTY_WINDOW_ID": "1", "STY": "9.x", "WINDOW": "2"}) == TerminalPane(
        TerminalHost.SCREEN, "9.x", "2"
    )
    assert parse_terminal_pane({"WINDOW": "2"}) is None


def test_unsupported_terminal_prints_manual_instructions():
    assert "Open another terminal in this directory, and run `ctxlens-tui`" in run_hook("pane")
    assert "Ctrl+Shift+5" in run_tui("pane", exit_code=1, TERM_PROGRAM="vscode", KITTY_WINDOW_ID="1")
