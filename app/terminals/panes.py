"""Opens, closes and focuses panes through the backend for the current terminal."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace
lazy import psutil

from ctxlens_tui.app.terminals.backends import (
    GnuScreen,
    ITerm,
    Kitty,
    PaneArguments,
    Side,
    SplitRequest,
    Terminal,
    TerminalError,
    Tmux,
    WezTerm,
    WindowsTerminal,
    Zellij,
)
from ctxlens_tui.feeds.discovery.origin import MULTIPLEXERS, TerminalHost, TerminalPane, parse_terminal_pane
from ctxlens_tui.feeds.storage.cache import CacheFile
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.feeds.discovery.catalog import PaneLocation
lazy from ctxlens_tui.feeds.readers.source import is_process_running

BACKENDS: frozendict[TerminalHost, type[Terminal]] = frozendict(
    {
        TerminalHost.TMUX: Tmux,
        TerminalHost.ZELLIJ: Zellij,
        TerminalHost.SCREEN: GnuScreen,
        TerminalHost.WEZTERM: WezTerm,
        TerminalHost.KITTY: Kitty,
        TerminalHost.ITERM: ITerm,
        TerminalHost.WINDOWS_TERMINAL: WindowsTerminal,
    }
)
SCREEN_NAMES = ("spend", "limits", "advice", "sessions")  # a pane can open on one of these instead of the lens
# Keyed by TERM_PROGRAM. No command can split these terminals, and they may inherit the environment variables of
# the terminal that launched them.
MANUAL_SPLIT_HINTS = frozendict(
    vscode="Split the terminal with Ctrl+Shift+5 (Cmd+\\ on macOS)",
    ghostty="Split the terminal with Ctrl+Shift+O (Cmd+D on macOS)",
)


def detect_current_pane() -> TerminalPane | None:
    """Return the pane that this process runs in, or None if its terminal has no backend."""
    pane = parse_terminal_pane(os.environ)
    is_inherited = pane and pane.host not in MULTIPLEXERS and os.environ.get("TERM_PROGRAM") in MANUAL_SPLIT_HINTS
    return None if is_inherited else pane


def detect_pane_location(caller: TerminalPane | None = None) -> PaneLocation:
    """Return the working directory and pane from which to choose a session. `caller` overrides the current pane."""
    pane = caller or detect_current_pane()

    def list_window_panes() -> frozenset[str]:
        with suppress(TerminalError):
            if pane:
                return _create_backend(pane).list_window_panes()
        return frozenset()

    return PaneLocation(os.getcwd(), pane if pane and pane.pane_id else None, list_window_panes, caller is not None)


def toggle_pane(
    paths: AppPaths, side: Side = Side.RIGHT, size: str | None = None, target: str | None = None, screen_name: str = ""
) -> None:
    """Open the ctxlens pane next to the pane `target` (default: the current one), or close it if it is open.

    With a `screen_name` from SCREEN_NAMES, an open pane is replaced by one on that screen.
    Raise TerminalError on failure, with instructions for opening it manually.
    """
    current_pane = detect_current_pane()
    if current_pane is None:
        raise TerminalError(f"this terminal cannot be split from a program. {_format_manual_instructions()}")
    try:
        _toggle_split(paths, replace(current_pane, pane_id=target or current_pane.pane_id), side, size, screen_name)
    except TerminalError as error:
        raise TerminalError(f"{error}. {_format_manual_instructions()}") from None


def jump_to_pane(target: TerminalPane | None, process_id: str) -> None:
    """Focus `target`, the pane of `process_id`. Raise TerminalError unless it is on this process's terminal server."""
    current_pane = detect_current_pane()
    is_reachable = current_pane and target and current_pane.has_same_server(target)
    if not (current_pane and target and is_reachable and _can_contain_process(target, process_id)):
        raise TerminalError("that session is in another terminal")
    _create_backend(current_pane).focus_pane(target.pane_id)


def _can_contain_process(pane: TerminalPane, process_id: str) -> bool:
    """Verify a tmux pane whose server is unknown, because every server numbers its panes from %0."""
    if pane.host is not TerminalHost.TMUX or pane.server:
        return True
    try:
        process = psutil.Process(int(process_id))
        return Tmux(pane).expand_format("#{pane_pid}") in {str(other.pid) for other in (process, *process.parents())}
    except psutil.Error, ValueError, TerminalError:
        return False


@contextmanager
def register_split_process(paths: AppPaths, arguments: PaneArguments) -> Iterator[None]:
    """Record this process in the caller's PID file until the block exits, so that the next toggle can terminate it."""
    pid_file, entry = _get_pid_file(paths, arguments.caller), f"{os.getpid()} {time.time()}".encode()
    pid_file.write(entry)
    try:
        yield
    finally:
        if pid_file.read() == entry:  # otherwise another pane has replaced this one
            pid_file.write(b"")
        with suppress(TerminalError):
            _create_backend(arguments.caller).clean_up_split(Side(arguments.side))


def _create_backend(caller: TerminalPane) -> Terminal:
    return BACKENDS[caller.host](caller)


def _toggle_split(paths: AppPaths, caller: TerminalPane, side: Side, size: str | None, screen_name: str) -> None:
    if caller.host is TerminalHost.TMUX:
        caller = replace(caller, pane_id=Tmux(caller).expand_format("#{pane_id}"))
    terminal = _create_backend(caller)
    was_open = terminal.close_split() or _terminate_split_process(paths, caller)
    if was_open and not screen_name:
        return
    if side not in terminal.supported_sides:
        raise TerminalError(f"{caller.host} splits only {' or '.join(terminal.supported_sides)}")
    encoded_arguments = PaneArguments.build_from_environment(paths, caller, side).encode_base64()
    command = [sys.executable, "-P", "-m", "ctxlens_tui.app.cli", "watch", f"--beside={encoded_arguments}"]
    if screen_name:
        command.append(f"--screen={screen_name}")
    terminal.open_split(SplitRequest(command, side, size))


def _get_pid_file(paths: AppPaths, caller: TerminalPane) -> CacheFile:
    return CacheFile(paths, f"pane of {caller.host} {caller.server} {caller.pane_id}", "pid")


def _terminate_split_process(paths: AppPaths, caller: TerminalPane) -> bool:
    """Send SIGTERM to the process in `caller`'s PID file. Return False if it is not running."""
    pid, _, registered_at = (_get_pid_file(paths, caller).read() or b"").decode().partition(" ")
    if not (pid and is_process_running(pid, float(registered_at), tolerance_seconds=1)):
        return False
    with suppress(ProcessLookupError):
        os.kill(int(pid), signal.SIGTERM)
    return True


def _format_manual_instructions() -> str:
    first_step = MANUAL_SPLIT_HINTS.get(os.environ.get("TERM_PROGRAM", ""), "Open another terminal in this directory")
    return f"{first_step}, and run `ctxlens-tui` there: it follows this project's newest session."
