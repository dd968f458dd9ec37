"""Run the lens in the real Claude Code's own pane. tmux is only the terminal: the client cannot see it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from ctxlens_tui.app import plugin
from ctxlens_tui.feeds import text
from tests.end_to_end.test_older_clients import CLAUDE_312
from tests.support.advice import write_long_sessions
from tests.support.claude import ClaudeClient, requires_claude
from tests.support.commands import wait_until, write_file

pytestmark = requires_claude

LENS_TEXT = "1 lens"
ESCAPE = "\x1b[27u"  # unlike a bare ESC, it cannot combine with the next key


class PaneClient(ClaudeClient):
    def __init__(self, tmux, api, has_multiplexer=False):
        super().__init__(tmux, api, has_multiplexer=has_multiplexer)

    @property
    def text(self):
        return self.tmux.capture_pane(self.pane)

    def send_keys(self, keys):
        self.tmux("send-keys", "-t", self.pane, "-l", keys)

    def send_mouse(self, expected, button=0):
        """Press and release `button`, in SGR numbering, where the screen displays `expected`."""
        lines = self.tmux("capture-pane", "-p", "-t", self.pane).splitlines()
        y, line = next((y, line) for y, line in enumerate(lines) if expected in line)
        report = f"\x1b[<{button};{line.index(expected) + 1};{y + 1}"
        self.send_keys(f"{report}M" if button else f"{report}M{report}m")

    def wait_for_absence(self, unexpected):
        wait_until(lambda: unexpected not in self.text, lambda: self.text)

    def open_pane(self, command="/ctxlens", expected=LENS_TEXT):
        """Submit `command`, wait for the text `expected`, and return the pane's process."""
        self.submit_text(command)
        self.wait_for_output(expected)
        shell = psutil.Process(int(self.tmux("display", "-p", "-t", self.pane, "#{pane_pid}")))
        (process,) = filter(is_pane_process, shell.children(recursive=True))
        return process

    def return_to_prompt(self):
        """Press Escape, and wait until the docked pane's border is dim, which shows that it has lost the focus."""
        self.send_keys(ESCAPE)
        wait_until(lambda: "\x1b[2m" in self.capture_styles().partition("│")[0], self.capture_styles)

    def capture_styles(self):
        return self.tmux("capture-pane", "-pe", "-t", self.pane)


def is_pane_process(process):
    try:
        return "--in-client" in process.cmdline()
    except psutil.Error:
        return False


def wait_for_exit(process):
    wait_until(lambda: not is_pane_process(process))


@pytest.fixture
def client(api, tmux):
    return PaneClient(tmux, api)


def test_lens_opens_follows_turn_takes_key_and_closes_for_no_tokens(api, tmux):
    prompts = ("say hello", "read cart.py", "say again")
    baseline = PaneClient(tmux, api)
    expected_tokens = [baseline.run_turn(prompt) for prompt in prompts]
    expected_request_count = api.request_count
    baseline.submit_text("/exit")

    client = PaneClient(tmux, api)
    tokens = [client.run_turn(prompts[0])]
    process = client.open_pane(expected=f"{text.format_tokens(tokens[0])} of 400k")
    client.return_to_prompt()
    tokens.append(client.run_turn(prompts[1]))
    client.wait_for_output(f"{text.format_tokens(tokens[1])} of 400k")
    client.submit_text("/ctxlens")
    client.wait_for_absence(LENS_TEXT)
    wait_for_exit(process)

    process = client.open_pane(expected="headroom")
    client.send_keys("2")
    client.wait_for_output("by size")
    client.send_keys(ESCAPE)
    client.wait_for_output("headroom")
    client.send_keys("q")
    client.wait_for_absence(LENS_TEXT)
    wait_for_exit(process)

    client.submit_text("/ctxlens bill")
    client.wait_for_output("spend, limits, advice, sessions")
    tokens.append(client.run_turn(prompts[2]))
    assert (tokens, api.request_count) == (expected_tokens, 2 * expected_request_count)
    assert len(tmux.list_panes()) == 1


def test_pane_follows_clear_resume_theme_and_size_and_ends_with_client(client, home):
    first_text = f"{text.format_tokens(client.run_turn('read cart.py'))} of 400k"
    (transcript,) = Path(home.projects_directory).glob("*/*.jsonl")
    process = client.open_pane(expected=first_text)
    client.return_to_prompt()
    client.submit_text("/clear")
    client.wait_for_output("─ waiting for the first response")
    client.wait_for_output(f"{text.format_tokens(client.run_turn('say anew'))} of 400k")
    client.submit_text(f"/resume {transcript.stem}")
    client.wait_for_output(first_text)

    client.submit_text("/theme")
    client.wait_for_output("Light mode")
    client.tmux("send-keys", "-t", client.pane, "Down")
    wait_until(lambda: re.search("❯ +Light mode", client.text), lambda: client.text)
    client.tmux("send-keys", "-t", client.pane, "Enter")
    wait_until(lambda: "48;2;224;224;224m" in client.capture_styles(), client.capture_styles)

    client.tmux("resize-window", "-t", client.pane, "-x", 80, "-y", 40)
    wait_until(lambda: re.search(r"╭.*\n(│.*\n){10}│  1 lens.*\n╰", client.text), lambda: client.text)
    client.submit_text("/exit")
    wait_for_exit(process)


def test_mouse_and_keys_after_click_without_key_hook(api, home, tmux):
    shutil.copy(Path(plugin.__file__).with_name("keys.js"), Path(home.plugin_directory, "ctxlens", "hooks"))
    client = PaneClient(tmux, api)
    client.open_pane()
    client.send_mouse("3 cache")
    client.wait_for_output("cache ─")
    client.send_keys("?")
    client.wait_for_output("anywhere")
    client.send_mouse("in a session", button=65)
    client.wait_for_absence("anywhere")
    client.send_keys("\x7f")
    client.wait_for_output(LENS_TEXT)


def test_named_screen_is_full_size_and_copies(api, home, tmux):
    write_long_sessions(home)
    client = PaneClient(tmux, api)
    tmux("set", "-g", "set-clipboard", "on")
    process = client.open_pane("/ctxlens spend", "by kind")
    assert "❯" not in client.text
    client.send_keys("\t")
    client.wait_for_output("cost by auto-compact window")
    client.send_keys("\r")
    wait_until(lambda: "autoCompactWindow" in tmux("show-buffer", check=False))
    client.send_keys(ESCAPE)
    client.wait_for_output("❯")
    wait_for_exit(process)


def test_setting_selects_client_pane_in_tmux_and_crash_leaves_one_line(api, home, tmux):
    write_file(home.config_path, 'placement = "client"')
    client = PaneClient(tmux, api, has_multiplexer=True)
    client.open_pane().kill()
    client.wait_for_output("The pane's process ended unexpectedly.")
    client.wait_for_absence(LENS_TEXT)
    client.run_turn("say hello")
    assert b"unexpectedly" not in api.last_request
    assert len(tmux.list_panes()) == 1


def test_killed_client_leaves_no_process(client):
    process = client.open_pane()
    process.parent().kill()
    wait_for_exit(process)


def test_print_mode_draws_nothing(api, tmux):
    env = os.environ | tmux.get_environment(tmux.start_session())
    command = ["claude", "-p", "/ctxlens"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=90)
    assert "Run `ctxlens-tui` in a terminal" in result.stdout
    assert (api.request_count, len(tmux.list_panes())) == (0, 1)


@pytest.mark.skipif(not CLAUDE_312, reason="set CTXLENS_TEST_CLAUDE_312 to a Claude Code binary")
@pytest.mark.parametrize("claude_binary", [CLAUDE_312])
def test_older_client_says_what_to_run_for_no_tokens(api, tmux):
    client = PaneClient(tmux, api)
    client.submit_text("/ctxlens")
    client.wait_for_output("Open another terminal in this directory")
    client.submit_text("say hello")
    client.wait_for_output("Done with hello.")
    assert b"another terminal" not in api.last_request
