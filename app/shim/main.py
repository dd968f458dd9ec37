"""The `ctxlens-statusline` entry point: records Claude Code's payload from stdin and prints the status line.

It runs at every update and imports dominate its run time, so anything that some path can do without is imported lazily.
"""

import _thread
import os
import sys
import time

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.payload.state import PayloadState, load_payload_state
from ctxlens_tui.feeds.payload.window import extract_compaction_settings
from ctxlens_tui.feeds.storage import feed_format
from ctxlens_tui.feeds.storage.claude_settings import ClaudeSettings
from ctxlens_tui.feeds.storage.paths import AppPaths, find_repository
lazy from ctxlens_tui.app.shim.child import run_wrapped_command
lazy from ctxlens_tui.app.shim.line import StatusLineView, render_line
lazy from ctxlens_tui.app.shim.segments import render_agent_rows
lazy from ctxlens_tui.feeds.text import RESET

USAGE = """\
Usage: ctxlens-statusline [--segments LIST] [--rows] [--ascii] [--wrap COMMAND]
       ctxlens-statusline --subagents [--rows] [--ascii] [--wrap COMMAND]

Claude Code's status-line command. Records the payload on stdin and prints a line.
`ctxlens-tui install` sets it up, and `ctxlens-tui preview` shows the segments.

  --segments LIST  Segments or presets, separated by commas; / starts a second row.
  --ascii          Print no symbol outside ASCII.
  --wrap COMMAND   Pass the payload on to COMMAND, and show its output too.
  --subagents      Record a subagentStatusLine tick.
  --rows           Show each agent's fill and trend in its row. Without --subagents, the plugin draws them.
"""

STDIN_TIMEOUT_SECONDS = 2.0  # applies only to incomplete input: a valid payload is returned as soon as it is read
MAX_PAYLOAD_BYTES = 4 * 2**20
MAX_NESTING_DEPTH = 100
CHUNK_BYTES = 2**16


class Options:
    """The shim's command line, parsed by hand because importing argparse takes longer than running the shim."""

    def __init__(self, arguments: list[str]) -> None:
        parsed: dict[str, str] = {}
        self.error_message = ""
        remaining = iter(arguments)
        for argument in remaining:
            name, equals, value = argument.partition("=")
            if name in ("--wrap", "--segments"):
                parsed[name] = value if equals else next(remaining, "")
                if not parsed[name]:
                    self.error_message = f"{name} needs a value"
            elif argument in ("--subagents", "--rows", "--ascii", "--help", "-h"):
                parsed[argument] = ""
            else:
                self.error_message = f"unknown option {argument}"
        self.wrap = parsed.get("--wrap", "")
        self.segments = parsed.get("--segments", "")
        self.subagents = "--subagents" in parsed
        self.rows = "--rows" in parsed
        self.ascii = "--ascii" in parsed
        self.help = "--help" in parsed or "-h" in parsed

    def list_flags(self) -> list[str]:
        """Return the names of the enabled boolean options."""
        flags = {"--subagents": self.subagents, "--rows": self.rows, "--ascii": self.ascii}
        return [name for name, is_enabled in flags.items() if is_enabled]

    def build_arguments(self) -> list[str]:
        """Return the argument list that parses to these options."""
        arguments = self.list_flags()
        if self.segments:
            arguments += ["--segments", self.segments]
        if self.wrap:
            arguments += ["--wrap", self.wrap]
        return arguments


class PayloadInput:
    """The bytes read from stdin, with either the parsed `payload` or an `error_message`."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.source = data.decode(errors="replace")
        self.payload: values.JsonDict = {}
        self.error_message = ""
        try:
            self.payload = self._parse_payload()
        except ValueError as error:
            self.error_message = f"bad payload: {error}"

    def _parse_payload(self) -> values.JsonDict:
        if len(self.data) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"larger than {MAX_PAYLOAD_BYTES // 2**20} MB")
        if not self.source.strip("\ufeff \t\r\n"):
            raise ValueError("stdin is empty")
        payload = values.parse_json(self.source)
        if not isinstance(payload, dict):
            raise ValueError("not a JSON object")
        if self.source.count("{") + self.source.count("[") > MAX_NESTING_DEPTH and _is_too_deep(payload):
            raise ValueError("nested too deeply")
        if not values.parse_string(payload.get("session_id")):
            raise ValueError("no session_id")
        return payload


def main() -> None:
    try:
        output = run_shim(Options(sys.argv[1:]))
    except Exception as error:  # a non-zero exit code would blank the user's status line
        output = f"ctx error: {text.describe_error(error)}\n".encode()
    try:
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()
    finally:
        os._exit(0)  # skips interpreter shutdown, and does not wait for the thread that reads stdin


def run_shim(options: Options) -> bytes:
    """Record the payload on stdin. Return the wrapped command's output, followed by the shim's own."""
    if options.help:
        return USAGE.encode()
    stdin = read_stdin()
    try:
        shim_output = _record_and_render(options, stdin)
    except Exception as error:  # the wrapped command must still run
        shim_output = "" if options.subagents else f"ctx error: {text.describe_error(error)}"
    wrapped_output = b""
    if options.wrap:
        wrapped_output = run_wrapped_command(options.wrap, stdin.data)
        if wrapped_output and not wrapped_output.endswith(b"\n"):
            wrapped_output += b"\n"
        if b"\x1b[" in wrapped_output and not options.subagents:
            shim_output = RESET + shim_output  # the wrapped command may not have reset its colour
    return wrapped_output + (shim_output.encode(errors="replace") + b"\n" if shim_output else b"")


def read_stdin() -> PayloadInput:
    """Read stdin until a valid payload, EOF, MAX_PAYLOAD_BYTES or STDIN_TIMEOUT_SECONDS, whichever comes first.

    A thread does the reading, because no other timeout mechanism works on Windows pipes.
    """
    data = bytearray()
    valid_input: PayloadInput | None = None
    reader_lock = _thread.allocate_lock()

    def read_chunks() -> None:
        nonlocal valid_input
        try:
            while len(data) <= MAX_PAYLOAD_BYTES and (chunk := os.read(0, CHUNK_BYTES)):
                data.extend(chunk)
                if chunk.rstrip().endswith(b"}") and not (candidate := PayloadInput(bytes(data))).error_message:
                    valid_input = candidate
                    break
        except OSError:
            pass  # treat a missing stdin as empty
        finally:
            reader_lock.release()

    reader_lock.acquire()
    _thread.start_new_thread(read_chunks, ())
    reader_lock.acquire(timeout=STDIN_TIMEOUT_SECONDS)
    return valid_input or PayloadInput(bytes(data))


def _is_too_deep(payload: object) -> bool:
    """Return whether `payload` nests containers deeper than MAX_NESTING_DEPTH."""
    level = [payload]
    for _ in range(MAX_NESTING_DEPTH):
        children = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    return bool(level)


def _record_and_render(options: Options, stdin: PayloadInput) -> str:
    """Append the payload to its session's feed. Return the status line, or the agent rows with `--subagents`."""
    if stdin.error_message:
        return "" if options.subagents else f"ctx {stdin.error_message}"
    paths = AppPaths.from_environment()
    kind = feed_format.SUBAGENTS_KIND if options.subagents else feed_format.STATUS_KIND
    env = feed_format.get_recorded_variables()
    record = feed_format.FeedRecord(time.time(), kind, env, {}, stdin.payload)
    if options.subagents:
        _append_to_feed(paths, record, stdin.source)
        return render_agent_rows(stdin.payload, ascii_only=options.ascii) if options.rows else ""
    settings = ClaudeSettings(paths, record.project)
    record.env = settings.get_env_variables(feed_format.WINDOW_VARIABLES) | env
    record.settings = extract_compaction_settings(
        settings, values.parse_string(values.parse_dict(record.payload.get("model")).get("id"))
    )
    record.repository = find_repository(record.project)[0]
    write_error = _append_to_feed(paths, record, stdin.source)
    columns = os.environ.get("COLUMNS", "")
    return render_line(
        StatusLineView(record, _load_state(paths, record, is_recorded=not write_error), time.time(), paths),
        options.segments,
        columns=int(columns) if columns.isdecimal() else 0,
        padding=values.parse_count(values.parse_dict(settings.get("statusLine")).get("padding")) or 0,
        ascii_only=options.ascii,
        error_message=write_error or options.error_message,
    )


def _append_to_feed(paths: AppPaths, record: feed_format.FeedRecord, payload_json: str) -> str:
    """Append `record` to its session's feed. Return an error message, or "" on success."""
    try:
        feed_format.append_record(paths, record.session_id, feed_format.encode_record(record, payload_json))
    except OSError as error:
        return f"not recorded: {text.describe_error(error)}"
    except feed_format.NewerFormatError:
        return "not recorded: upgrade ctxlens-tui"
    return ""


def _load_state(paths: AppPaths, record: feed_format.FeedRecord, *, is_recorded: bool) -> PayloadState:
    """Return the state of the session's whole feed, or of `record` alone if the feed lacks it or is unreadable."""
    try:
        state = load_payload_state(paths, record.session_id) if is_recorded else None
    except OSError, feed_format.NewerFormatError:
        state = None
    if state is None:
        state = PayloadState()
        state.apply_record(record)
    return state
