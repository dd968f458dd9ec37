"""Run the real zellij and GNU screen, each inside a private tmux server that captures its screen."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from ctxlens_tui.feeds.storage.feed_format import TERMINAL_PANE_VARIABLES
from tests.support.commands import wait_until, write_file, write_script
from tests.support.sessions import ResumableSessionBuilder, build_bash_call

PROGRAMS = {name: shutil.which(name) for name in ("zellij", "screen")}
SESSION_NAME = "a; b $x"
ZELLIJ_CONFIG = 'show_startup_tips false\nshow_release_notes false\nsession_serialization false\ndefault_shell "sh"\n'
# Runs the CLI with `sys.executable` set to the last argument, to test a path that needs quoting.
TOGGLE_CODE = "import sys; sys.executable = sys.argv.pop(); from ctxlens_tui.app.cli.main import main; main()"


class Multiplexer:
    def __init__(self, name, tmux, directory):
        self.name, self.tmux, self.directory = name, tmux, directory
        start_command = {
            "zellij": f"zellij --session '{SESSION_NAME}'",
            "screen": f"screen -U -c /dev/null -s sh -S '{SESSION_NAME}' sh",
        }[name]
        self.pane = tmux.start_session(f"env -u TMUX -u TMUX_PANE {start_command}")

    def submit_text(self, text):
        self.tmux("send-keys", "-t", self.pane, "-l", text + "\r")

    def wait_for_output(self, text):
        return self.tmux.wait_for_text(self.pane, text)

    def read_pane_variables(self):
        """Return the environment variables that identify the focused pane."""
        path = self.directory / f"env{time.time_ns()}"

        def try_dump_environment():
            self.submit_text(f"env > {path}.new; mv {path}.new {path}")
            time.sleep(0.5)
            return path.exists()

        wait_until(try_dump_environment, lambda: self.wait_for_output(""))
        env = dict(line.split("=", 1) for line in path.read_text().splitlines() if "=" in line)
        return {name: env[name] for name in TERMINAL_PANE_VARIABLES if name in env}

    def open_window(self):
        """Open a window with the multiplexer's own keys, and wait until it has the focus."""
        previous_variables = self.read_pane_variables()

        def try_open_window():
            self.tmux("send-keys", "-t", self.pane, *{"zellij": ("C-t", "n"), "screen": ("C-a", "c")}[self.name])
            time.sleep(1)
            return self.read_pane_variables() != previous_variables

        wait_until(try_open_window, lambda: self.wait_for_output(""))

    def kill_session(self):
        arguments = {"zellij": ["kill-session", SESSION_NAME], "screen": ["-S", SESSION_NAME, "-X", "quit"]}[self.name]
        subprocess.run([PROGRAMS[self.name], *arguments], capture_output=True, timeout=30)


@pytest.fixture(params=PROGRAMS)
def multiplexer(request, tmux, tmp_path, monkeypatch):
    if not PROGRAMS[request.param]:
        pytest.skip(f"needs {request.param}")
    with tempfile.TemporaryDirectory() as socket_directory:
        env = {"ZELLIJ_SOCKET_DIR": socket_directory, "SCREENDIR": socket_directory, "TMPDIR": socket_directory}
        env["ZELLIJ_CONFIG_FILE"] = str(write_file(tmp_path / "zellij.kdl", ZELLIJ_CONFIG))
        env["PATH"] = os.pathsep.join([os.environ["PATH"], os.path.dirname(PROGRAMS[request.param])])
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        multiplexer = Multiplexer(request.param, tmux, tmp_path)
        yield multiplexer
        multiplexer.kill_session()


def create_session(home, pane_variables, seed):
    session = ResumableSessionBuilder(home, time.time(), seed=seed)
    session.clock, session.extra_fields, session.env = time.time, {"session_name": f"number{seed}"}, pane_variables
    session.add_turn(build_bash_call("ls", 10_000 * seed))
    return session


def test_toggle_binds_to_calling_pane_and_keeps_focus(home, multiplexer, tmp_path):
    pane_variables = multiplexer.read_pane_variables()
    create_session(home, pane_variables, 1)
    create_session(home, {}, 2)
    python = write_script(tmp_path / "it's $HOME; ^A \\n" / "python", f'exec {sys.executable} "$@"')
    toggle = write_script(
        tmp_path / "toggle",
        f'{sys.executable} -c "{TOGGLE_CODE}" pane "$(cat {write_file(tmp_path / "p", str(python))})"',
    )
    multiplexer.submit_text(str(toggle))
    multiplexer.wait_for_output("33.9k of 400k")
    assert multiplexer.read_pane_variables() == pane_variables
    multiplexer.submit_text(str(toggle))
    wait_until(lambda: "400k" not in multiplexer.wait_for_output(""), lambda: multiplexer.wait_for_output(""))
    multiplexer.submit_text("until [ $(stty size | cut -d' ' -f2) -gt 190 ]; do sleep 0.1; done; echo whole$?")
    multiplexer.wait_for_output("whole0")
    assert Path(home.digests_directory).exists()


def test_browser_jumps_to_live_session(home, multiplexer):
    target_variables = multiplexer.read_pane_variables()
    create_session(home, target_variables, 1)
    multiplexer.submit_text("clear; echo over here")
    multiplexer.open_window()
    multiplexer.submit_text("ctxlens-tui")
    multiplexer.wait_for_output("of 400k")
    multiplexer.tmux("send-keys", "-t", multiplexer.pane, "s")
    multiplexer.wait_for_output("1 running")
    multiplexer.tmux("send-keys", "-t", multiplexer.pane, "w")
    multiplexer.wait_for_output("over here")
