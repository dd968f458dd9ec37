"""Detects changes to the feeds and to a session's files, and falls back to polling if they cannot be watched.

An event is only a hint that a file should be read again: the readers track their own offsets.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from itertools import cycle

lazy from watchfiles import Change
lazy from watchfiles._rust_notify import RustNotify  # documented, and unlike `watch` it lets the interval change

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.storage.files import list_jsonl_files, read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.storage.profiles import get_subagent_directory

# watchfiles polls its event queue, which costs CPU, so the interval grows after IDLE_TIMEOUT_MILLISECONDS.
ACTIVE_INTERVAL_SECONDS = 0.01
IDLE_INTERVAL_SECONDS = 0.055
# While the client waits for the user, a prompt is written before any response, and that restores the active interval.
DORMANT_INTERVAL_SECONDS = 0.4
IDLE_TIMEOUT_MILLISECONDS = 10_000
DEBOUNCE_MILLISECONDS = 30

# The time until the session worker reads the files again if no event arrives.
WATCHED_POLL_SECONDS = 2.0
DORMANT_POLL_SECONDS = 5.0
UNWATCHED_POLL_SECONDS = 0.5
NEW_WATCH_POLL_SECONDS = 0.15

FULL_SCAN_INTERVAL_SECONDS = 20


class PollScheduler:
    """Replaces watchfiles's stop event, and sleeps for `get_interval()` seconds on every other check.

    watchfiles reports changes only after a further poll finds none. That poll is then immediate, not an interval later.
    """

    def __init__(self, stop_event: threading.Event, get_interval: Callable[[], float]) -> None:
        self._stop_event, self._get_interval = stop_event, get_interval
        self._should_sleep = cycle((True, False))

    def is_set(self) -> bool:
        if next(self._should_sleep):
            if (delay_seconds := self._get_interval()) > IDLE_INTERVAL_SECONDS:
                return self._stop_event.wait(delay_seconds)
            time.sleep(delay_seconds)  # cheaper than waiting on the event, and too short to delay an exit
        return self._stop_event.is_set()


class DirectoryWatcher:
    """Calls `on_change` from a thread with the paths that changed. If watching fails, `warning` gives the reason."""

    def __init__(self, on_change: Callable[[set[str]], None]) -> None:
        self.warning = ""
        self.is_dormant = False
        self._on_change = on_change
        self._inodes: dict[str, int] = {}  # by watched directory
        self._stop_event = threading.Event()
        self._threads: list[threading.Thread] = []

    def watch_directories(self, directories: Iterable[str]) -> bool:
        """Watch those `directories` that exist. Return whether the watch restarted, as it must if one was recreated."""
        inodes = {}
        for directory in directories:
            try:
                inodes[directory] = os.stat(directory).st_ino
            except OSError, ValueError:
                continue
        if inodes == self._inodes:
            return False
        self._stop_event.set()
        self._inodes, self._stop_event, self.warning = inodes, threading.Event(), ""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if inodes:
            thread = threading.Thread(target=self._run_loop, args=(list(inodes), self._stop_event), daemon=True)
            self._threads.append(thread)
            thread.start()
        return True

    def stop_watching(self) -> None:
        self._stop_event.set()
        for thread in self._threads:  # the interpreter must not exit while a thread is in watchfiles's Rust code
            thread.join(1)

    def _run_loop(self, directories: list[str], stop_event: threading.Event) -> None:
        is_active = False

        def get_interval() -> float:
            idle_seconds = DORMANT_INTERVAL_SECONDS if self.is_dormant else IDLE_INTERVAL_SECONDS
            return ACTIVE_INTERVAL_SECONDS if is_active else idle_seconds

        try:
            with RustNotify(
                directories,
                debug=False,
                force_polling=False,
                poll_delay_ms=0,
                recursive=False,
                ignore_permission_denied=False,
            ) as notifier:
                while not stop_event.is_set():
                    scheduler = PollScheduler(stop_event, get_interval)
                    changes = notifier.watch(DEBOUNCE_MILLISECONDS, 0, IDLE_TIMEOUT_MILLISECONDS, scheduler)
                    if isinstance(changes, str):  # "timeout" or "stop"
                        is_active = False
                        continue
                    is_active = True
                    if any(kind == Change.deleted and path in directories for kind, path in changes):
                        self._inodes = {}  # forces a restart, because a recreated directory may reuse the inode
                    self._on_change({path for _, path in changes})
        except FileNotFoundError:
            self._inodes = {}
        except Exception as error:
            is_out_of_watches = "limit" in str(error) or "Too many" in str(error)
            reason = "out of file watches" if is_out_of_watches else text.describe_error(error)
            self.warning = f"cannot watch files ({reason}), so they are polled"
            self._on_change(set())


class FeedWatcher:
    """Collects the feeds that have changed. `submit_job` must run its argument on the session worker's thread."""

    def __init__(self, app_paths: AppPaths, submit_job: Callable[[Callable[[], object]], None]) -> None:
        self._feeds_directory = app_paths.feeds_directory
        self._changed_paths: set[str] = set()
        self._watcher = DirectoryWatcher(lambda paths: submit_job(lambda: self._changed_paths.update(paths)))
        self._is_new_watch = True  # a write while a watch is starting produces no event
        self._scanned_at = time.time()
        self._directory_signature = read_signature(self._feeds_directory)

    @property
    def warning(self) -> str:
        return self._watcher.warning

    def watch_session(self, files: OpenSessionFiles | None, *, is_dormant: bool = False) -> float:
        """Watch the feeds and the directories of `files`. Return the seconds until the caller should poll.

        `is_dormant` means that the session's client is known to be waiting for the user.
        """
        self._watcher.is_dormant = is_dormant
        session_directories = _list_session_directories(files) if files else []
        directories = [self._feeds_directory, *filter(os.path.isabs, session_directories)]
        self._is_new_watch = self._watcher.watch_directories(directories)
        if self._is_new_watch:
            return NEW_WATCH_POLL_SECONDS
        if self.warning or files is None:
            return UNWATCHED_POLL_SECONDS
        return DORMANT_POLL_SECONDS if is_dormant else WATCHED_POLL_SECONDS

    def pop_changed_feeds(self) -> list[str]:
        """Return the paths of the existing feeds that may have changed since the previous call."""
        paths, self._changed_paths = self._changed_paths, set()
        directory = self._feeds_directory
        if self._should_scan_directory():
            since, self._scanned_at = self._scanned_at - 1, time.time()
            paths |= {file.path for file in list_jsonl_files(directory) if file.signature.modified_at >= since}
        feed_paths = {os.path.join(directory, os.path.basename(path)) for path in paths if path.endswith(".jsonl")}
        return [path for path in feed_paths if read_signature(path)]

    def stop_watching(self) -> None:
        self._watcher.stop_watching()

    def _should_scan_directory(self) -> bool:
        """Return whether events may have been missed.

        A network drive, or a Windows drive under WSL, accepts a watch but sends no events. A new feed there still
        changes the directory's signature.
        """
        previous_signature, self._directory_signature = self._directory_signature, read_signature(self._feeds_directory)
        is_due = time.time() - self._scanned_at > FULL_SCAN_INTERVAL_SECONDS
        return bool(self.warning) or self._is_new_watch or is_due or previous_signature != self._directory_signature


def _list_session_directories(files: OpenSessionFiles) -> list[str]:
    transcript = files.transcript
    parents = [os.path.dirname(path) for path in (files.source.feed, transcript.path) if path]
    return [*parents, get_subagent_directory(transcript.path), *transcript.list_workflow_directories()]
