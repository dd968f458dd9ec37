"""Decides what `/ctxlens` does: toggle a split, open or close Claude Code's own pane, or say what to run."""

import sys

from ctxlens_tui.app.terminals.backends import TerminalError
from ctxlens_tui.app.terminals.panes import SCREEN_NAMES, detect_current_pane, toggle_pane
from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.discovery.origin import MULTIPLEXERS
from ctxlens_tui.feeds.storage.config import ConfigError, read_config
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.values import JsonDict

DOCKED_COLUMNS = 66
INLINE_ROWS = 18
FULL_SIZE_ROWS = 200  # a layout that has no full placement grants as many of these as it can
MAX_QUOTED_LENGTH = 40
CRASH_MESSAGE = "The pane's process ended unexpectedly. /ctxlens opens it again."
NO_TERMINAL_MESSAGE = (
    "The pane cannot be drawn here. Run `ctxlens-tui` in a terminal, or `ctxlens-tui report` for text."
)


def run_command(paths: AppPaths, request: JsonDict) -> JsonDict:
    """Handle `request`, and return the reply for pane.js.

    `request` has `arguments`, `surfaces`, `can_draw`, `is_open` and `is_fullscreen`.
    The reply has any of `message`, `open` and `close`.
    """
    screen_name = values.parse_string(request.get("arguments")).strip().lower()
    is_open, can_draw, surfaces = (
        request.get("is_open") is True,
        request.get("can_draw") is True,
        request.get("surfaces"),
    )
    if screen_name and screen_name not in SCREEN_NAMES:
        argument = text.sanitize_line(screen_name)[:MAX_QUOTED_LENGTH]
        return {"message": f'Unknown argument "{argument}". Use no argument, or one of: {", ".join(SCREEN_NAMES)}.'}
    if not (isinstance(surfaces, list) and "terminal" in surfaces):
        return {"message": NO_TERMINAL_MESSAGE}
    if is_open and not screen_name:
        return {"close": True}
    try:
        placement = read_config(paths).placement
    except ConfigError as error:
        return {"message": str(error)}
    if can_draw and (screen_name or not _prefers_split(placement)):
        return _build_open_reply(screen_name, request)
    try:
        toggle_pane(paths, screen_name=screen_name)
    except TerminalError as error:
        return _build_open_reply(screen_name, request) if can_draw else {"message": str(error)}
    return {}


def _prefers_split(placement: str) -> bool:
    if placement == "auto":
        pane = detect_current_pane()
        return pane is not None and pane.host in MULTIPLEXERS
    return placement == "split"


def _build_open_reply(screen_name: str, request: JsonDict) -> JsonDict:
    """Return the reply that opens the client's pane: on the lens, or at full size on the screen `screen_name`."""
    options: JsonDict = {"title": "ctxlens", "focus": True, "columns": DOCKED_COLUMNS, "rows": INLINE_ROWS}
    if screen_name:
        options |= {"title": screen_name, "rows": FULL_SIZE_ROWS}
    if screen_name and request.get("is_fullscreen"):  # in the other layout, this placement would get no keys
        options["placement"] = "full"
    if screen_name and not request.get("is_open"):  # Escape restores what the terminal displayed before the command
        options["closeOnEscape"] = True
    return {
        "open": {
            "options": options,
            "argv": [sys.executable, "-P", "-m", "ctxlens_tui.app.cli", "watch", "--in-client"],
            "input": [{"type": "screen", "name": screen_name}] if screen_name else [],
            "crash_message": CRASH_MESSAGE,
        }
    }
