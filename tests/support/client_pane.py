"""Runs the process behind Claude Code's own pane, and exchanges JSON lines with it as the plugin does."""

import json
import queue
import subprocess
import sys
import threading
import time

PANE_ARGUMENTS = ("-P", "-m", "ctxlens_tui.app.cli", "watch", "--in-client")
TIMEOUT_SECONDS = 60


class ClientPane:
    def __init__(self, session_id, command=(sys.executable, *PANE_ARGUMENTS), env=None, **state):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        self.frame = {"rows": []}
        self.messages = queue.SimpleQueue()  # None follows the last one
        self._state = {"type": "state", "columns": 66, "rows": 40, "session_id": session_id}
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()
        self.send_state(**state)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self._reader.join()
        self.process.__exit__(*exception)

    @property
    def lines(self):
        return ["".join(text for text, _ in runs) for runs in self.frame["rows"]]

    @property
    def text(self):
        return "\n".join(self.lines)

    def send_message(self, **message):
        self.process.stdin.write(json.dumps(message).encode() + b"\n")

    def send_state(self, **changes):
        self._state |= changes
        self.send_message(**self._state)

    def press_keys(self, *keys, **modifiers):
        for key in keys:
            self.send_message(type="key", key=key, **modifiers)

    def find_text(self, expected):
        """Return the `x` and `y` at which the frame first displays `expected`."""
        return next({"x": line.index(expected), "y": y} for y, line in enumerate(self.lines) if expected in line)

    def read_message(self, timeout_seconds=TIMEOUT_SECONDS):
        """Return the next message, and keep it if it is a frame. Fail at EOF or after `timeout_seconds`."""
        try:
            message = self.messages.get(timeout=max(0, timeout_seconds))
        except queue.Empty:
            raise TimeoutError(f"the expected message did not arrive. The last frame is:\n{self.text}") from None
        assert message is not None, self.process.stderr.read().decode()
        if message["type"] == "frame":
            self.frame = message
        return message

    def wait_for_message(self, message_type):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while (message := self.read_message(deadline - time.monotonic()))["type"] != message_type:
            pass
        return message

    def wait_until(self, condition):
        """Read frames until `condition()` is true."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            self.read_message(deadline - time.monotonic())

    def wait_for_text(self, *substrings):
        self.wait_until(lambda: all(substring in self.text for substring in substrings))

    def wait_for_exit(self):
        """Return the exit code and stderr."""
        return self.process.wait(TIMEOUT_SECONDS), self.process.stderr.read().decode()

    def _read_output(self):
        with open(self.process.stdout.fileno(), "rb", closefd=False) as stdout:
            for line in stdout:
                if line.endswith(b"\n"):
                    self.messages.put(json.loads(line))
        self.messages.put(None)
