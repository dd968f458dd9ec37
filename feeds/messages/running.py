"""Format running sessions, identically for the pane and the command line."""

from collections.abc import Sequence

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.discovery.running import Attention, RunningSession, WindowFigures
from ctxlens_tui.feeds.readers.source import ClientState, SessionStatus, get_running_status

STATE_SYMBOLS = frozendict({ClientState.WAITING: "▲", ClientState.BUSY: "●", ClientState.IDLE: "○", None: "◐"})
WAITING_LABELS = frozendict(
    {
        "permission prompt": "needs permission",
        "sandbox request": "needs permission",
        "input needed": "needs input",
        "dialog open": "has a dialog open",
    }
)
MAX_EXACT_COUNTDOWN_SECONDS = 300  # a longer one is in minutes, so that an idle table is redrawn once a minute


def format_state(session: RunningSession, now: float) -> str:
    """Format the client's state or, for a client that records none, the session's status."""
    match session.state:
        case ClientState.WAITING:
            return WAITING_LABELS.get(session.waiting_for, "needs input")
        case ClientState.BUSY:
            return "working"
        case ClientState.IDLE:
            return "idle"
    return "live" if get_running_status(now, session.since) is SessionStatus.LIVE else "running"


def format_session_label(session: RunningSession) -> str:
    """Format the project and the name, such as `shop · refunds`. A session without a name has the start of its id."""
    parts = (text.get_base_name(session.project), session.name or session.session_id[:8])
    return text.sanitize_line(" · ".join(filter(None, parts)))


def format_counts(sessions: Sequence[RunningSession]) -> str:
    waiting_count = sum(session.state is ClientState.WAITING for session in sessions)
    return f"{len(sessions)} running" + (f" · {waiting_count} waiting" if waiting_count else "")


def build_running_cells(session: RunningSession, now: float) -> dict[str, str]:
    """Return the cells of one row of the running sessions, keyed by column name. An unknown figure is ""."""
    figures = session.figures
    return {
        "state": f"{STATE_SYMBOLS[session.state]} {format_state(session, now)}",
        "for": _format_elapsed(session, now),
        "session": format_session_label(session),
        "window": _format_window(figures) if figures else "",
        "turns left": _format_turns_left(figures) if figures else "",
        "cache": _format_cache(figures, now) if figures else "",
    }


def describe_attention(session: RunningSession, attention: Attention, now: float) -> tuple[str, ...]:
    """Return why `session` needs the user, as a predicate of its label, longest first."""
    figures = session.figures
    if figures and attention is Attention.COMPACTION:
        verb = "compacts" if figures.compacts else "is full"
        if figures.turns_left is None:
            return f"{verb} soon", f"{verb} soon"
        when = f"in {text.format_count(figures.turns_left, 'turn')}" if figures.turns_left else "next turn"
        return f"{verb} {when}", f"{verb} soon"
    if figures and attention is Attention.CACHE_EXPIRY:
        return f"goes cold in {_format_cache(figures, now)}", f"cold in {_format_cache(figures, now)}"
    state, elapsed = format_state(session, now), _format_elapsed(session, now)
    return f"{state} ({elapsed})" if elapsed else state, state, "is waiting"


def _format_elapsed(session: RunningSession, now: float) -> str:
    return "" if session.since is None else text.format_duration(now - session.since)


def _format_window(figures: WindowFigures) -> str:
    return text.format_tokens(figures.used) if figures.percent is None else f"{figures.percent}%"


def _format_turns_left(figures: WindowFigures) -> str:
    if figures.turns_left is None:
        return ""
    return ("≈" if figures.is_estimated and figures.turns_left else "") + text.format_capped_turns(figures.turns_left)


def _format_cache(figures: WindowFigures, now: float) -> str:
    seconds_left = figures.get_cache_seconds_left(now)
    if not seconds_left:
        return "" if seconds_left is None else "cold"
    if seconds_left > MAX_EXACT_COUNTDOWN_SECONDS:
        return text.format_duration(seconds_left)
    minutes, seconds = divmod(int(seconds_left), 60)
    return f"{minutes}:{seconds:02}"
