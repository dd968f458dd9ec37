"""The plugin's toasts and cold-cache notice, in the real Claude Code."""

import json
import threading

from ctxlens_tui.feeds import text
from tests.support.claude import ClaudeClient, requires_claude
from tests.support.commands import run_report, wait_until, write_file

pytestmark = requires_claude

TOAST_TITLE = "Auto-compact is near"
NOTICE_HEADING = "Cold cache"


def delay_final_response(api, monkeypatch):
    """Make `api` block its response to a tool result until the returned event is set."""
    release_event, build_reply_block = threading.Event(), api.build_reply_block

    def build_delayed_block(request, usage):
        if '"tool_result"' in json.dumps(request["messages"]):
            release_event.wait(120)
        return build_reply_block(request, usage)

    monkeypatch.setattr(api, "build_reply_block", build_delayed_block)
    return release_event


def send_keys(claude, *keys):
    claude.tmux("send-keys", "-t", claude.pane, *keys)


def wait_for_notice_removal(claude):
    wait_until(lambda: NOTICE_HEADING not in claude.wait_for_output(""), lambda: claude.wait_for_output(""))


def switch_model(claude, model):
    """Run `/model`, accept the client's confirmation, and wait until the status line shows a cold cache."""

    def confirm_until_cold():
        screen = claude.wait_for_output("")
        if "Switch model?" in screen:
            send_keys(claude, "Enter")
        return "% cold" in screen

    claude.submit_text(f"/model {model}")
    wait_until(confirm_until_cold, lambda: claude.wait_for_output(""))


def test_toast_appears_during_turn_and_notice_while_typing(api, home, tmux, monkeypatch):
    write_file(home.config_path, "[alerts]\ncompaction_percent = 1\ncold_tokens = 1000\nmiss_usd = 100")
    release_event = delay_final_response(api, monkeypatch)
    claude = ClaudeClient(tmux, api)
    claude.submit_text("read cart.py")
    assert "Done with" not in claude.wait_for_output(TOAST_TITLE)
    release_event.set()
    claude.wait_for_output("Done with cart.py.")
    tokens = text.format_tokens(api.input_tokens_by_prompt["read cart.py"])
    claude.wait_for_output(f"{tokens}/400k")

    switch_model(claude, "claude-sonnet-5-6")
    notice = f"{NOTICE_HEADING} on Sonnet 5.6: sending writes {tokens} again, for $"
    send_keys(claude, "x")
    assert "/compact ≈$" in claude.wait_for_output(notice)
    send_keys(claude, "BSpace")
    wait_for_notice_removal(claude)
    claude.submit_text("/exit")
    wait_until(lambda: run_report()["status"] == "ended")

    claude.pane = tmux.start_session("claude --continue --permission-mode default --model claude-sonnet-5-6")
    claude.wait_for_output(f"{tokens}/400k")
    send_keys(claude, "-l", "say ")
    assert TOAST_TITLE not in claude.wait_for_output(notice)  # the same check would have returned the toast
    claude.submit_text("once more")
    claude.wait_for_output("Done with once more.")
    wait_for_notice_removal(claude)
    assert not any(phrase in json.dumps(api.requests) for phrase in (TOAST_TITLE, NOTICE_HEADING))
