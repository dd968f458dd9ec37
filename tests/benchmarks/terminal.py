"""Runs a program on a pseudo-terminal and times its output. Timestamps are `time.perf_counter` values."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import time

import psutil

from tests.benchmarks.harness import build_environment

IDLE_SECONDS = 0.15  # a frame is complete after this long without output
READ_BYTES = 2**20


class Terminal:
    def __init__(self, command, home_directory, columns=64, rows=36):
        self._master_fd, slave_fd = pty.openpty()
        self._set_size(columns, rows)
        env = build_environment(home_directory)
        self.started_at = time.perf_counter()
        self._child = subprocess.Popen(
            command, env=env, cwd=home_directory, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd
        )
        self.process = psutil.Process(self._child.pid)
        os.close(slave_fd)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()
        os.close(self._master_fd)

    def wait_for_text(self, expected, timeout_seconds=120):
        """Return the timestamp at which the output contains `expected`. Raise TimeoutError after the timeout."""
        output, deadline = b"", time.perf_counter() + timeout_seconds
        while expected.encode() not in output:
            if not self._wait_for_output(max(0, deadline - time.perf_counter())):
                raise TimeoutError(f"{expected!r} was not drawn within {timeout_seconds} s")
            output = output[-200:] + os.read(self._master_fd, READ_BYTES)
        return time.perf_counter()

    def wait_until_idle(self, idle_seconds=IDLE_SECONDS):
        """Discard output until there is none for `idle_seconds`. Return the timestamp of the last output."""
        last_output_at = time.perf_counter()
        while self._wait_for_output(idle_seconds):
            os.read(self._master_fd, READ_BYTES)
            last_output_at = time.perf_counter()
        return last_output_at

    def discard_output(self, duration_seconds):
        deadline = time.perf_counter() + duration_seconds
        while time.perf_counter() < deadline:
            self.wait_until_idle()

    def measure_idle_cpu(self, duration_seconds):
        """Return the fraction of one core that the program uses during `duration_seconds` without input."""
        initial_cpu_seconds, started_at = self._get_cpu_seconds(), time.perf_counter()
        self.discard_output(duration_seconds)
        return (self._get_cpu_seconds() - initial_cpu_seconds) / (time.perf_counter() - started_at)

    def send_keys(self, keys):
        os.write(self._master_fd, keys.encode())

    def press_key(self, key, timeout_seconds=2):
        """Send `key` and return the seconds until its output ends. `timeout_seconds` limits the wait for any."""
        started_at = time.perf_counter()
        self.send_keys(key)
        self._wait_for_output(timeout_seconds)
        return self.wait_until_idle() - started_at

    def resize_screen(self, columns, rows):
        """Resize the terminal and return the seconds until the redraw ends."""
        self._set_size(columns, rows)
        started_at = time.perf_counter()
        self._child.send_signal(signal.SIGWINCH)
        self._wait_for_output(2)
        return self.wait_until_idle() - started_at

    def measure_quit(self):
        """Send `q` and return the seconds until the program exits."""
        started_at = time.perf_counter()
        self.send_keys("q")
        while self._child.poll() is None:
            if self._wait_for_output(0.002):
                try:
                    os.read(self._master_fd, READ_BYTES)
                except OSError:  # the program has closed the terminal
                    self._child.wait()
        return time.perf_counter() - started_at

    def _wait_for_output(self, timeout_seconds):
        """Return whether output becomes readable within `timeout_seconds`."""
        readable, _, _ = select.select([self._master_fd], [], [], timeout_seconds)
        return bool(readable)

    def _get_cpu_seconds(self):
        cpu_times = self.process.cpu_times()
        return cpu_times.user + cpu_times.system

    def _set_size(self, columns, rows):
        fcntl.ioctl(self._master_fd, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
