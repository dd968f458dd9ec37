"""Encode, decode and append feed records: one JSON object per line, with a payload and its environment."""

import os

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.storage.files import acquire_lock, open_regular_file, write_all
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.values import JsonDict

FORMAT_VERSION = 1
STATUS_KIND, SUBAGENTS_KIND, ENGINE_KIND = "status", "subagents", "engine"

WINDOW_VARIABLES = (
    "CLAUDE_CODE_AUTO_COMPACT_WINDOW",
    "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE",
    "CLAUDE_CODE_MAX_OUTPUT_TOKENS",
    "CLAUDE_CODE_DISABLE_1M_CONTEXT",
    "DISABLE_AUTO_COMPACT",
    "DISABLE_COMPACT",
)
TERMINAL_PANE_VARIABLES = (
    *("TMUX", "TMUX_PANE", "ZELLIJ_SESSION_NAME", "ZELLIJ_PANE_ID", "STY", "WINDOW"),
    *("WEZTERM_UNIX_SOCKET", "WEZTERM_PANE", "KITTY_PID", "KITTY_WINDOW_ID", "ITERM_SESSION_ID", "WT_SESSION"),
)
# An allowlist, because the shim's environment contains the API key.
RECORDED_VARIABLES = ("CLAUDE_PID", "CLAUDE_PROJECT_DIR", *TERMINAL_PANE_VARIABLES, *WINDOW_VARIABLES)


class NewerFormatError(CtxlensError):
    """A feed or digest has a format version that this release cannot read."""

    def __init__(self) -> None:
        super().__init__("written by a newer ctxlens: upgrade ctxlens-tui")


class FeedRecord:
    """One line of a feed. `at` is None for a bare payload."""

    __slots__ = ("at", "env", "kind", "payload", "repository", "settings")

    def __init__(self, at: float | None, kind: str, env: JsonDict, settings: JsonDict, payload: JsonDict) -> None:
        self.at, self.kind, self.env, self.settings, self.payload = at, kind, env, settings, payload
        self.repository = ""  # the repository of `project` when the payload was received

    @property
    def session_id(self) -> str:
        return values.parse_string(self.payload.get("session_id"))

    @property
    def has_reading(self) -> bool:
        """Whether this is a status line payload, or a plugin record that substitutes for one."""
        return self.kind == STATUS_KIND or (self.kind == ENGINE_KIND and "context_window" in self.payload)

    @property
    def project(self) -> str:
        workspace = values.parse_dict(self.payload.get("workspace"))
        return values.parse_string(
            workspace.get("project_dir") or self.env.get("CLAUDE_PROJECT_DIR") or self.payload.get("cwd")
        )


def get_recorded_variables() -> JsonDict:
    """Return the RECORDED_VARIABLES that are set in this process's environment."""
    return {name: os.environ[name] for name in RECORDED_VARIABLES if name in os.environ}


def encode_record(record: FeedRecord, payload_json: str) -> bytes:
    """Return `record` as one feed line, with `payload_json` embedded without re-serialization.

    Line breaks are removed from `payload_json`, which is safe because in valid JSON they are only whitespace.
    """
    payload = payload_json.strip("\ufeff \t\r\n").replace("\r", "").replace("\n", "")
    repository = f'"repository":{values.quote_string(record.repository)},' if record.repository else ""
    return (
        f'{{"v":{FORMAT_VERSION},"at":{record.at:.3f},"kind":"{record.kind}","env":{_encode_flat_object(record.env)},'
        f'"settings":{_encode_flat_object(record.settings)},{repository}"payload":{payload}}}\n'
    ).encode()


def decode_record(line: bytes) -> FeedRecord | None:
    """Parse `line` as a record or a bare payload, or return None if it is neither.

    Raise NewerFormatError if its version exceeds FORMAT_VERSION.
    """
    try:
        fields = values.parse_dict(values.parse_json(line.decode(errors="replace")))
    except ValueError:
        return None
    version = values.parse_count(fields.get("v"))
    if version is None:
        if "session_id" not in fields or "uuid" in fields:  # transcript rows can also have a `session_id`
            return None
        return FeedRecord(None, SUBAGENTS_KIND if "tasks" in fields else STATUS_KIND, {}, {}, fields)
    if version > FORMAT_VERSION:
        raise NewerFormatError
    kind, payload = values.parse_string(fields.get("kind")), values.parse_dict(fields.get("payload"))
    if not payload or kind not in (STATUS_KIND, SUBAGENTS_KIND, ENGINE_KIND):
        return None
    env, settings = values.parse_dict(fields.get("env")), values.parse_dict(fields.get("settings"))
    record = FeedRecord(values.parse_epoch(fields.get("at")), kind, env, settings, payload)
    record.repository = values.parse_string(fields.get("repository"))
    return record


def append_record(app_paths: AppPaths, session_id: str, line: bytes) -> None:
    """Append `line` to the session's feed in one write, after a line feed if the last line is incomplete.

    Raise NewerFormatError if the feed's version exceeds FORMAT_VERSION.
    """
    app_paths.create_directory(app_paths.feeds_directory)
    with open_regular_file(app_paths.get_feed_path(session_id), "a+") as file:
        acquire_lock(file)  # write even after a timeout, so that the record is not lost
        if size := os.fstat(file.fileno()).st_size:
            file.seek(0)
            _check_format_version(file.read(32))
            file.seek(size - 1)
            if file.read(1) != b"\n":
                line = b"\n" + line
        write_all(file, line)


def _check_format_version(first_bytes: bytes) -> None:
    """Raise NewerFormatError if the feed that starts with `first_bytes` has a version above FORMAT_VERSION."""
    version = first_bytes.partition(b'{"v":')[2].partition(b",")[0].strip()
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise NewerFormatError


def _encode_flat_object(fields: JsonDict) -> str:
    """Serialize a dict of strings, numbers and booleans as JSON, without importing `json`."""

    def encode_scalar(value: object) -> str:
        return values.quote_string(value) if isinstance(value, str) else str(value).lower()

    return "{" + ",".join(f'"{name}":{encode_scalar(value)}' for name, value in fields.items()) + "}"
