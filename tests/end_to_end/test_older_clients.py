"""Run the installed plugin on older releases of Claude Code, which lack some or all of its API.

CTXLENS_TEST_CLAUDE_312 and CTXLENS_TEST_CLAUDE_250 are the paths of the binaries of 2.1.312 and 2.1.250.
"""

import os
import re
from pathlib import Path

import pytest

from tests.support.claude import ClaudeClient
from tests.support.commands import read_file_tree, run_report, run_tui, wait_until

CLAUDE_312, CLAUDE_250 = (os.environ.get(f"CTXLENS_TEST_CLAUDE_{patch}") for patch in (312, 250))


def use_binary(path, variable):
    """Return a decorator that runs a test on the client at `path`, or skips it if `variable` is unset."""
    skip_mark = pytest.mark.skipif(not path, reason=f"set {variable} to a Claude Code binary")
    return pytest.mark.parametrize("claude_binary", [pytest.param(path, marks=skip_mark, id=variable)])


def run_prompt(claude, word):
    claude.submit_text(f"say {word}")
    claude.wait_for_output(f"Done with {word}.")


def assert_no_error(claude):
    conversation = claude.tmux("capture-pane", "-p", "-S", "-", "-t", claude.pane)
    conversation = conversation.replace(os.path.basename(os.environ["HOME"]), "")  # it contains the test's name
    assert not re.search("(?i)error|fail|hook|plugin|module|deprecated", conversation), conversation
    assert b"ctxlens" not in claude.api.last_request.replace(b"ctxlens-", b"")


@use_binary(CLAUDE_312, "CTXLENS_TEST_CLAUDE_312")
def test_module_records_turns_and_opens_split(api, tmux):
    claude = ClaudeClient(tmux, api)
    run_prompt(claude, "hello")
    wait_until(lambda: run_report()["limit"]["source"].startswith("Claude Code's own"))
    claude.submit_text("/ctxlens")
    (ctxlens_pane,) = wait_until(lambda: tmux.list_panes()[1:], lambda: tmux.capture_pane(claude.pane))
    tmux.wait_for_text(ctxlens_pane, "○ idle")
    run_prompt(claude, "again")
    assert api.request_count == 2
    assert "subagentStatusLine records subagents" in run_tui("doctor")
    assert_no_error(claude)


@use_binary(CLAUDE_250, "CTXLENS_TEST_CLAUDE_250")
def test_client_without_modules_runs_status_line_and_catch_up(api, home, tmux):
    claude = ClaudeClient(tmux, api)
    run_prompt(claude, "hello")
    claude.wait_for_output("% · ")
    assert_no_error(claude)
    claude.submit_text("/exit")
    (transcript,) = wait_until(lambda: list(Path(home.projects_directory).glob("*/*.jsonl")))
    wait_until(lambda: os.path.exists(home.get_digest_path(transcript.stem)))
    (feed,) = read_file_tree(home.feeds_directory).values()
    assert b'"kind":"status"' in feed and b'"kind":"engine"' not in feed
