"""The `ctxlens-hook` entry point: handles the events that the Claude Code plugin forwards.

It must start quickly, so each event imports only what it uses. Its stdout is the reply to the plugin, and nothing else.
"""

import os
import sys
lazy import json
lazy import time
lazy from datetime import datetime

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.app.plugin import agents, alerts, catch_up
lazy from ctxlens_tui.app.plugin.command import run_command
lazy from ctxlens_tui.app.shim.main import read_stdin
lazy from ctxlens_tui.app.terminals.backends import TerminalError
lazy from ctxlens_tui.app.terminals.panes import toggle_pane
lazy from ctxlens_tui.feeds import values
lazy from ctxlens_tui.feeds.payload.state import PayloadState, load_payload_state
lazy from ctxlens_tui.feeds.storage import feed_format
lazy from ctxlens_tui.feeds.storage.claude_settings import ClaudeSettings
lazy from ctxlens_tui.feeds.values import JsonDict

USAGE = """\
Usage: ctxlens-hook turn | agents | alerts | command | pane | catch-up

Claude Code runs this through the plugin that `ctxlens-tui install` adds.
"""

TOKEN_COUNT_KEYS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
MAX_SKILL_COUNT = 500
MAX_NAME_LENGTH = 120


def main() -> None:
    exit_code = 0
    try:
        output = _handle_event(" ".join(sys.argv[1:]), AppPaths.from_environment())
        sys.stdout.buffer.write(output.encode(errors="replace"))
        sys.stdout.flush()
    except Exception as error:  # the plugin ignores the failure, and `doctor` reports it
        print(text.describe_error(error), file=sys.stderr, flush=True)
        exit_code = 1
    os._exit(exit_code)  # does not wait for the thread that reads stdin


def record_turn(paths: AppPaths, turn: JsonDict) -> None:
    """Append the engine's report of a completed `turn` to the session's feed.

    Only the fields that this module names are written. Raise ValueError if `turn` has no `session_id` or `usage`.
    """
    session_id, usage = values.parse_string(turn.get("session_id")), values.parse_dict(turn.get("usage"))
    if not (session_id and usage):
        raise ValueError("expected one JSON object with a session_id and a usage")
    env, now = _read_variables(paths, values.parse_string(turn.get("cwd"))), time.time()
    if sys.platform != "win32":  # on Windows the parent process is a launcher, not Claude Code
        env["CLAUDE_PID"] = str(os.getppid())
    payload = _build_engine_fields(turn, _get_nested_object(usage, "context", "breakdown"))
    state = load_payload_state(paths, session_id) if os.path.exists(paths.get_feed_path(session_id)) else PayloadState()
    if state and not state.has_status_line(values.parse_string(env.get("CLAUDE_PID")), now):
        payload |= _build_status_fields(paths, turn, usage)
    record = feed_format.FeedRecord(now, feed_format.ENGINE_KIND, env, {}, payload)
    feed_format.append_record(
        paths, session_id, feed_format.encode_record(record, json.dumps(payload, separators=(",", ":")))
    )


def _handle_event(event: str, paths: AppPaths) -> str:
    """Handle `event` and return the text to print, which is USAGE for an unknown event."""
    match event:
        case "turn":
            record_turn(paths, read_stdin().payload)
        case "agents":
            return agents.handle_tick(paths, read_stdin().payload)
        case "alerts":
            return alerts.handle_request(paths, read_stdin().payload)
        case "catch-up":
            catch_up.start_process(paths)
        case "command":
            return json.dumps(run_command(paths, read_stdin().payload))
        case "pane":  # from a plugin that an earlier release installed
            try:
                toggle_pane(paths)
            except TerminalError as error:
                return str(error)
        case _:
            return USAGE
    return ""


def _read_variables(paths: AppPaths, cwd: str) -> JsonDict:
    """Return the variables that the status line would record. The environment overrides the settings' `env` blocks."""
    env = feed_format.get_recorded_variables()
    project = values.parse_string(env.get("CLAUDE_PROJECT_DIR")) or cwd
    return ClaudeSettings(paths, project).get_env_variables(feed_format.WINDOW_VARIABLES) | env


def _build_engine_fields(turn: JsonDict, breakdown: JsonDict) -> JsonDict:
    """Return the fields of every engine record: the session, the model, the compaction limit and the skills' sizes."""
    is_enabled = breakdown.get("isAutoCompactEnabled")
    skills = values.parse_dicts(_get_nested_object(breakdown, "skills").get("skillFrontmatter"))[:MAX_SKILL_COUNT]
    return {
        "session_id": values.parse_string(turn.get("session_id")),
        "cwd": values.parse_string(turn.get("cwd")),
        "model": {"id": _parse_name(breakdown.get("model"))},
        "auto_compact": {
            "window": values.parse_count(breakdown.get("rawMaxTokens")),
            "threshold": values.parse_count(breakdown.get("autoCompactThreshold")),
            "source": _parse_name(breakdown.get("autocompactSource")),
            "enabled": is_enabled if isinstance(is_enabled, bool) else None,
        },
        "skills": {_parse_name(skill.get("name")): values.parse_count(skill.get("tokens")) for skill in skills},
    }


def _build_status_fields(paths: AppPaths, turn: JsonDict, usage: JsonDict) -> JsonDict:
    """Return `usage` under the keys of a status-line payload, for a session in which no status line runs."""
    context, cache = _get_nested_object(usage, "context"), _get_nested_object(usage, "promptCache")
    counts, is_warm = _get_nested_object(context, "breakdown", "apiUsage"), cache.get("isWarm")
    return {
        "transcript_path": paths.find_transcript(values.parse_string(turn.get("session_id"))),
        "prompt_id": _parse_name(turn.get("turn")),
        "context_window": {
            "context_window_size": values.parse_count(context.get("window")),
            "current_usage": {key: values.parse_count(counts.get(key)) for key in TOKEN_COUNT_KEYS} if counts else None,
        },
        "cost": {"total_cost_usd": values.parse_number(_get_nested_object(usage, "cost").get("usd"))},
        "prompt_cache": {
            "warm": is_warm if isinstance(is_warm, bool) else None,
            "ttl": _parse_name(cache.get("ttl")),
            "expires_at": _parse_epoch_milliseconds(cache.get("expiresAt")),
        },
        "rate_limits": {
            _parse_name(quota.get("kind")): _convert_quota(quota)
            for quota in values.parse_dicts(usage.get("rateLimits"))
        },
    }


def _convert_quota(quota: JsonDict) -> JsonDict:
    try:
        resets_at = datetime.fromisoformat(values.parse_string(quota.get("resetsAt"))).timestamp()
    except ValueError, OverflowError, OSError:
        resets_at = None
    return {"used_percentage": values.parse_number(quota.get("percentUsed")), "resets_at": resets_at}


def _parse_epoch_milliseconds(value: object) -> float | None:
    """Return `value` in epoch seconds, or None if it is not a number in the valid range."""
    return value / 1000 if isinstance(value, int | float) and 0 < value < 1000 * values.MAX_EPOCH_SECONDS else None


def _parse_name(value: object) -> str:
    return values.parse_string(value)[:MAX_NAME_LENGTH]


def _get_nested_object(fields: JsonDict, *keys: str) -> JsonDict:
    """Return the JSON object at the nested `keys`, or an empty one if it is missing or has another type."""
    for key in keys:
        fields = values.parse_dict(fields.get(key))
    return fields
