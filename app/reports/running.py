"""The running sessions as a table, and as one line for tmux's status bar."""

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.discovery.running import RunningSession, get_attention, select_needing_attention
from ctxlens_tui.feeds.messages import running
from ctxlens_tui.feeds.storage.config import AlertSettings
lazy from ctxlens_tui.app.reports.formats import format_text_table

MAX_LABEL_WIDTH = 28


def format_running_text(sessions: list[RunningSession], now: float) -> str:
    if not sessions:
        return "No session is running.\n"
    rows = [running.build_running_cells(session, now) | {"id": session.session_id[:8]} for session in sessions]
    table = format_text_table([list(rows[0]), *(list(row.values()) for row in rows)], "<><>>><")
    return f"{table}\n{running.format_counts(sessions)}\n"


def format_running_line(sessions: list[RunningSession], settings: AlertSettings, now: float) -> str:
    """Return the counts and the most urgent session, or an empty line if none runs."""
    line = running.format_counts(sessions) if sessions else ""
    for session in select_needing_attention(sessions, settings, now)[:1]:
        label = text.truncate_to_width(running.format_session_label(session), MAX_LABEL_WIDTH)
        reason = running.describe_attention(session, get_attention(session, settings, now), now)[0]
        line += f" · ▲ {label} {reason}"
    return line.replace("#", "##") + "\n"  # tmux expands formats and styles in a command's output
