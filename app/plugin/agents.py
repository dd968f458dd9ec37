"""Records and renders the agent panel's ticks that the plugin forwards, as the shim does for `subagentStatusLine`."""

import json
import time
from contextlib import suppress

from ctxlens_tui.app.install.settings_file import (
    SHIM_PROGRAM,
    STATUS_LINE_KEY,
    SUBAGENT_LINE_KEY,
    get_command,
    parse_shim_command,
)
from ctxlens_tui.app.shim.main import Options
from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.storage import feed_format
from ctxlens_tui.feeds.storage.claude_settings import ClaudeSettings
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.values import JsonDict
lazy from ctxlens_tui.app.shim.segments import render_agent_rows

# The fields that have the same name in the plugin API's agent and in a `subagentStatusLine` task.
SHARED_TASK_KEYS = (
    *("id", "name", "description", "label", "startTime", "cwd"),
    *("model", "effort", "contextWindowSize", "tokenCount", "tokenSamples"),
)


def handle_tick(paths: AppPaths, tick: JsonDict) -> str:
    """Append `tick` to its session's feed. Return the rows as JSON lines if they are enabled, otherwise "".

    Do nothing if the session's `subagentStatusLine` runs the shim, which records and renders the same agents.
    Raise ValueError if `tick` has no `session_id`.
    """
    if not values.parse_string(tick.get("session_id")):
        raise ValueError("expected one JSON object with a session_id")
    if SHIM_PROGRAM in get_command(tick, SUBAGENT_LINE_KEY):
        return ""
    payload, env = _build_payload(tick), feed_format.get_recorded_variables()
    record = feed_format.FeedRecord(time.time(), feed_format.SUBAGENTS_KIND, env, {}, payload)
    line = feed_format.encode_record(record, json.dumps(payload, separators=(",", ":")))
    with suppress(OSError, feed_format.NewerFormatError):  # the status line reports these
        feed_format.append_record(paths, record.session_id, line)
    options = _read_shim_options(paths, record.project)
    return render_agent_rows(payload, ascii_only=options.ascii) if options.rows else ""


def _build_payload(tick: JsonDict) -> JsonDict:
    """Return `tick` as a `subagentStatusLine` payload."""
    info = values.parse_dict(tick.get("info"))
    return _omit_nulls(
        {
            "session_id": tick.get("session_id"),
            "transcript_path": info.get("transcriptPath"),
            "cwd": tick.get("cwd"),
            "prompt_id": info.get("promptId"),
            "columns": tick.get("columns"),
            "tasks": [_build_task(agent) for agent in values.parse_dicts(tick.get("agents"))],
        }
    )


def _build_task(agent: JsonDict) -> JsonDict:
    renamed_fields = {
        "type": agent.get("kind"),
        "agentType": agent.get("type") if agent.get("kind") == "local_agent" else None,  # a teammate's task has none
        "status": agent.get("taskStatus"),
    }
    return _omit_nulls({key: agent.get(key) for key in SHARED_TASK_KEYS} | renamed_fields)


def _omit_nulls(fields: JsonDict) -> JsonDict:
    return {key: value for key, value in fields.items() if value is not None}


def _read_shim_options(paths: AppPaths, project: str) -> Options:
    """Return the options of the highest-precedence `statusLine` that runs the shim, or the defaults."""
    commands = (get_command(settings, STATUS_LINE_KEY) for settings in ClaudeSettings(paths, project).files)
    return next((shim.options for shim in map(parse_shim_command, commands) if shim), Options([]))
