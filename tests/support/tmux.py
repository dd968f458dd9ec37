"""Controls a tmux server on a private socket."""

import subprocess

from tests.support.commands import wait_until


class Tmux:
    def __init__(self, socket_path):
        self.socket_path = socket_path

    def __call__(self, *arguments, check=True):
        """Run a tmux command and return its stripped stdout."""
        command = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket_path, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=check, timeout=30).stdout.strip()

    def start_session(self, command="sh", columns=200, rows=50):
        """Run `command` in a new detached session and return its pane id."""
        return self("new-session", "-d", "-x", columns, "-y", rows, "-P", "-F", "#{pane_id}", command)

    def get_environment(self, pane_id):
        """Return the variables that tmux sets for a program in `pane_id`."""
        server_pid = self("display", "-p", "#{pid}")
        return {"TMUX": f"{self.socket_path},{server_pid},0", "TMUX_PANE": pane_id}

    def list_panes(self, pane_format="#{pane_id}"):
        """Return `pane_format` expanded for each pane of the current window."""
        return self("list-panes", "-F", pane_format).splitlines()

    def capture_pane(self, pane_id):
        return self("capture-pane", "-p", "-t", pane_id)

    def wait_for_text(self, pane_id, expected):
        """Wait until `pane_id` displays the text `expected`, and return the pane's contents."""
        wait_until(
            lambda: expected in self.capture_pane(pane_id), lambda: f"{expected!r} in\n{self.capture_pane(pane_id)}"
        )
        return self.capture_pane(pane_id)
