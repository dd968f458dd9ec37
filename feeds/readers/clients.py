"""Read the state that each running Claude Code process keeps in `sessions/<pid>.json` of its profile.

The directory also has secrets, in `.key` files. No other file in it is opened, and nothing that a file names is used.
"""

import os
import sys
import time

from msgspec import Struct

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.readers.source import ClientState, is_process_running
from ctxlens_tui.feeds.storage.files import FileSignature, list_directory, open_regular_file, read_signature

MAX_FILE_BYTES = 2**16
REWRITE_SECONDS = 0.01  # the client truncates the file and then writes it, so a read in between finds no JSON
START_TOLERANCE_SECONDS = 5
MIN_EPOCH_MILLISECONDS, MAX_EPOCH_MILLISECONDS = 1e12, 1000 * values.MAX_EPOCH_SECONDS
PROC_STATE_INDEX, PROC_START_INDEX = 0, 19  # in /proc/PID/stat, after the command's name


# `shell` is a client at its prompt, with a background command.
STATES_BY_STATUS = frozendict({state.value: state for state in ClientState} | {"shell": ClientState.IDLE})


class ClientRecord(Struct, frozen=True, kw_only=True):
    """The content of one state file. `state` is None if the client is too old to record it."""

    process_id: str
    session_id: str
    directory: str
    profile: str
    name: str
    is_name_derived: bool  # from the directory, such as `shop-3b`
    state: ClientState | None
    waiting_for: str
    state_since: float | None
    tmux_pane_id: str
    start_ticks: str  # on Linux, the process's start time in clock ticks since boot; elsewhere another format
    started_at: float

    def is_running(self) -> bool:
        """Return whether the process that wrote the file still runs. Another process may have its id by now."""
        if sys.platform == "linux" and self.start_ticks.isdecimal():
            return _read_start_ticks(self.process_id) == self.start_ticks
        return is_process_running(self.process_id, self.started_at, START_TOLERANCE_SECONDS)


class ClientDirectory:
    """The state files of one profile. A file is parsed again only after it has changed."""

    def __init__(self, profile: str) -> None:
        self._profile, self._directory = profile, get_state_directory(profile)
        self._records: dict[str, tuple[FileSignature, ClientRecord | None]] = {}  # by file name

    def read_records(self) -> list[ClientRecord]:
        """Return the valid records, including those that a killed client has left."""
        previous, self._records = self._records, {}
        for entry in list_directory(self._directory):
            stem, _, extension = entry.name.partition(".")
            if extension == "json" and stem.isdecimal() and (signature := read_signature(entry.path)):
                previous_signature, record = previous.get(entry.name, (None, None))
                if signature != previous_signature:
                    record = _read_record(entry.path, self._profile, signature.modified_at)
                self._records[entry.name] = signature, record
        return [record for _, record in self._records.values() if record]


def get_state_directory(profile: str) -> str:
    return os.path.join(profile, "sessions")


def has_state_files(profile: str) -> bool:
    """Return whether a client of `profile` has ever recorded its state, so that a missing file means an exit."""
    return os.path.isdir(get_state_directory(profile))


def parse_record(content: bytes, profile: str, modified_at: float) -> ClientRecord | None:
    """Return the record in `content`, or None without a session or a process. Raise ValueError if it is not JSON."""
    fields = values.parse_dict(values.parse_json(content.decode(errors="replace")))
    session_id, process_id = values.parse_string(fields.get("sessionId")), values.parse_count(fields.get("pid"))
    if not (session_id and process_id):
        return None
    state, start_ticks = STATES_BY_STATUS.get(values.parse_string(fields.get("status"))), fields.get("procStart")
    _, separator, pane_number = values.parse_string(fields.get("tmux")).rpartition("%")  # such as `work:@0.%3`
    return ClientRecord(
        process_id=str(process_id),
        session_id=session_id,
        profile=profile,
        directory=values.parse_string(fields.get("cwd")),
        name=values.parse_string(fields.get("name")),
        is_name_derived=fields.get("nameSource") == "derived",
        state=state,
        waiting_for=values.parse_string(fields.get("waitingFor")) if state is ClientState.WAITING else "",
        state_since=_parse_milliseconds(fields.get("statusUpdatedAt")) if state else None,
        tmux_pane_id=f"%{pane_number}" if separator and pane_number.isdecimal() else "",
        start_ticks=str(start_ticks) if type(start_ticks) is int else values.parse_string(start_ticks),
        started_at=_parse_milliseconds(fields.get("startedAt")) or modified_at,
    )


def _read_record(path: str, profile: str, modified_at: float) -> ClientRecord | None:
    for is_last_attempt in (time.time() - modified_at > 1, True):
        try:
            with open_regular_file(path) as file:
                return parse_record(file.read(MAX_FILE_BYTES), profile, modified_at)
        except OSError, ValueError:
            if is_last_attempt:
                break
            time.sleep(REWRITE_SECONDS)
    return None


def _parse_milliseconds(value: object) -> float | None:
    if (type(value) is int or type(value) is float) and MIN_EPOCH_MILLISECONDS < value < MAX_EPOCH_MILLISECONDS:
        return value / 1000
    return None


def _read_start_ticks(process_id: str) -> str | None:
    """Return the start time of `process_id` as Linux records it, or None if it has exited."""
    try:
        with open(f"/proc/{process_id}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].decode().split()
        return None if fields[PROC_STATE_INDEX] == "Z" else fields[PROC_START_INDEX]
    except OSError, IndexError:
        return None
