"""Drives the real Claude Code in tmux. CTXLENS_TEST_CLAUDE is the path of its binary."""

import os
import time

import pytest

from ctxlens_tui.feeds import text

CLAUDE = os.environ.get("CTXLENS_TEST_CLAUDE")
API_KEY = "key-for-the-mock"

requires_claude = pytest.mark.skipif(not CLAUDE, reason="set CTXLENS_TEST_CLAUDE to a Claude Code binary")


class ClaudeClient:
    def __init__(self, tmux, api, model="claude-opus-5-6", flags="", has_multiplexer=True):
        """Start the client. Without `has_multiplexer`, its environment does not show that it runs in tmux."""
        self.tmux, self.api = tmux, api
        prefix = (
            ""
            if has_multiplexer
            else "env -u TMUX -u TMUX_PANE -u TERM_PROGRAM TERM=xterm-256color COLORTERM=truecolor "
        )
        self.pane = tmux.start_session(f"{prefix}claude --permission-mode default --model {model} {flags}; sleep 100")
        self.wait_for_output("ctx waiting for the first response")

    def wait_for_output(self, expected):
        return self.tmux.wait_for_text(self.pane, expected)

    def submit_text(self, keys):
        self.tmux("send-keys", "-t", self.pane, "-l", keys)
        self.wait_for_output(keys)
        time.sleep(0.5)  # the client treats an Enter immediately after other keys as part of a paste
        self.tmux("send-keys", "-t", self.pane, "Enter")

    def run_turn(self, prompt):
        """Submit `prompt`, wait until the status line shows the last request's input tokens, and return them."""
        self.submit_text(prompt)
        self.wait_for_output(f"Done with {prompt.split()[1]}.")
        self.wait_for_output(f"{text.format_tokens(self.api.input_tokens_by_prompt[prompt])}/400k")
        return self.api.input_tokens_by_prompt[prompt]
