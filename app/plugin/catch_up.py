"""Updates every session's digest and the index in a background process, of which only one runs at a time."""

import os
import subprocess
import sys
import time
from io import FileIO

from ctxlens_tui.feeds.storage.files import acquire_lock, open_regular_file
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex, use_index

START_DELAY_SECONDS = 1.5  # gives a session that is ending time to write its total cost
LOCK_TIMEOUT_SECONDS = 3600


def start_process(app_paths: AppPaths) -> subprocess.Popen[bytes]:
    """Run this module as a detached process, which inherits no pipe, working directory or terminal."""
    directories = [app_paths.data_directory, app_paths.claude_directory, app_paths.desktop_directory]
    creation_flags = 0
    if sys.platform == "win32":
        creation_flags = subprocess.CREATE_NO_WINDOW | subprocess.IDLE_PRIORITY_CLASS
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __spec__.name, *directories],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=os.sep,
        start_new_session=True,
        creationflags=creation_flags,
    )


def run_exclusively(app_paths: AppPaths) -> None:
    """Update the index once no other process is doing so.

    Return at once if another process is already waiting, because its update will cover the same sessions.
    """
    app_paths.create_directory(app_paths.cache_directory)
    with _open_lock_file(app_paths, "running") as running_lock:
        with _open_lock_file(app_paths, "waiting") as waiting_lock:
            if not acquire_lock(waiting_lock, 0) or not acquire_lock(running_lock, LOCK_TIMEOUT_SECONDS):
                return
            time.sleep(START_DELAY_SECONDS)
        run_update(app_paths)


def run_update(app_paths: AppPaths) -> None:
    use_index(app_paths, _update_index)


def _update_index(index: SessionIndex) -> None:
    _update_sessions(index)
    if index.save_profiles():
        _update_sessions(index)
    index.deduplicate_requests()


def _update_sessions(index: SessionIndex) -> None:
    # Oldest first, because Claude Code deletes the oldest transcripts first.
    for session_files in reversed(index.scan_sessions(with_usage=True)):
        index.update_session(session_files)


def _open_lock_file(app_paths: AppPaths, name: str) -> FileIO:
    return open_regular_file(app_paths.get_cache_path(f"catch-up-{name}", "lock"), "a")


if __name__ == "__main__":
    if sys.platform != "win32":
        os.nice(19)
    run_exclusively(AppPaths(*sys.argv[1:]))
