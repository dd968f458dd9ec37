"""Get exact token counts for a session's fixed categories by running `/context` in the user's Claude Code."""

import os
import re
import shutil
import subprocess

from ctxlens_tui.app.shim import child
from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.payload.window import parse_client_version
from ctxlens_tui.feeds.session.session import Session
from ctxlens_tui.feeds.storage.feed_format import WINDOW_VARIABLES
from ctxlens_tui.feeds.storage.profiles import is_profile_transcript
from ctxlens_tui.feeds.transcript.context_table import ContextTable, parse_context_table

# An older client might send `/context` to the model as a billed prompt.
MIN_CLIENT_VERSION = (2, 1, 358)
COUNT_TIMEOUT_SECONDS = 45
VERSION_TIMEOUT_SECONDS = 10
WINDOW_MISMATCH_MESSAGE = "Claude Code counted a different context: try again after the next response"


class ExactCountError(CtxlensError):
    """An exact count is unavailable for the session, or failed."""


class ExactCounter:
    """Runs `claude -p /context` on a temporary fork of a session.

    Construct it on the thread that owns the session; `count_tokens` may then run on any thread.
    """

    def __init__(self, session: Session) -> None:
        """Raise ExactCountError if Claude Code cannot resume `session` on this machine."""
        transcript = session.files.transcript
        parsed_session = transcript.parsed
        self._session_id = os.path.splitext(os.path.basename(transcript.path))[0]
        # The arguments and working directory come from a local transcript, never from a feed, which is untrusted.
        if session.source.is_external or not is_profile_transcript(
            transcript.path, [session.app_paths.claude_directory]
        ):
            raise ExactCountError(
                "only a session recorded on this machine, under this CLAUDE_CONFIG_DIR, can be counted"
            )
        if not (transcript.exists and parsed_session.requests and re.fullmatch(r"\w[\w-]*", self._session_id)):
            raise ExactCountError("there is no transcript with a response to count")
        if not os.path.isdir(parsed_session.project):
            raise ExactCountError("the session's project directory no longer exists")
        self._project_directory = parsed_session.project
        self._env = _build_environment(session)
        self._process: subprocess.Popen[bytes] | None = None

    def count_tokens(self) -> ContextTable:
        """Return the table that `/context` prints. Raise ExactCountError on any failure."""
        claude = shutil.which("claude")
        if claude is None:
            raise ExactCountError("`claude` is not on the PATH")
        version = self._run_command([claude, "--version"], VERSION_TIMEOUT_SECONDS).strip()
        if parse_client_version(version) < MIN_CLIENT_VERSION:
            raise ExactCountError(f"needs Claude Code {'.'.join(map(str, MIN_CLIENT_VERSION))} or later")
        command = [claude, "-p", "/context", "--resume", self._session_id, "--fork-session", "--no-session-persistence"]
        command += ["--settings", '{"disableAllHooks":true}', "--output-format", "json"]
        try:
            response = values.parse_json(self._run_command(command, COUNT_TIMEOUT_SECONDS))
        except ValueError:
            response = None
        # With the `verbose` setting, the output is a list of all messages, and the result is the last.
        last_message = response[-1] if isinstance(response, list) and response else response
        result = values.parse_dict(last_message).get("result")
        if table := parse_context_table(result if isinstance(result, str) else ""):
            return table
        raise ExactCountError("Claude Code printed no /context table")

    def cancel(self) -> None:
        """Terminate the `claude` process, if one is running."""
        if self._process:
            child.terminate_process(self._process)

    def _run_command(self, command: list[str], timeout_seconds: float) -> str:
        """Return the stdout of `command`. Raise ExactCountError if it cannot start, times out or exits non-zero."""
        try:
            self._process = child.start_process(command, cwd=self._project_directory, env=self._env)
        except OSError as error:
            raise ExactCountError(f"`claude` did not start: {text.describe_error(error)}") from None
        try:
            output, exit_code = child.wait_for_process(self._process, timeout_seconds)
        finally:
            self.cancel()
        if exit_code is None:
            raise ExactCountError(f"Claude Code did not respond within {timeout_seconds} s")
        if exit_code:
            raise ExactCountError(f"Claude Code exited with code {exit_code}")
        return output.decode(errors="replace")


def _build_environment(session: Session) -> dict[str, str]:
    """Return `os.environ` with the WINDOW_VARIABLES of `session`, so that Claude Code reports the same window."""
    latest = session.files.log.latest
    record = session.files.feed.read_record_at(latest.offset) if latest else None
    excluded_names = ("CLAUDECODE", *(WINDOW_VARIABLES if record else ()))
    env = {name: value for name, value in os.environ.items() if name not in excluded_names}
    recorded = record.env if record else {}
    return env | {
        name: text.sanitize_line(values.parse_string(recorded[name])) for name in WINDOW_VARIABLES if name in recorded
    }
