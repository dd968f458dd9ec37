"""The `Terminal` interface for splitting panes, and its implementation for each multiplexer and terminal emulator."""

import base64
import os
import shlex
import sys
from enum import StrEnum
lazy import subprocess

import msgspec
from msgspec import Struct

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.discovery.origin import TerminalPane
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.storage.paths import AppPaths

FORWARDED_VARIABLES = ("HOME", "CLAUDE_CONFIG_DIR", "NO_COLOR")
COMMAND_TIMEOUT_SECONDS = 5
DEFAULT_SPLIT_PERCENT = 35
PANE_TITLE = "ctxlens"


class TerminalError(CtxlensError):
    """A terminal command failed, or the terminal does not support the operation."""


class Side(StrEnum):
    RIGHT = "right"
    LEFT = "left"
    BELOW = "below"
    ABOVE = "above"


class PaneArguments(Struct, array_like=True):
    """The caller's state that a new pane needs. Paths are bytes, because they need not be valid Unicode."""

    caller: TerminalPane
    side: str
    directory: bytes
    env: dict[str, bytes]

    @classmethod
    def build_from_environment(cls, paths: AppPaths, caller: TerminalPane, side: str) -> PaneArguments:
        env = {"CTXLENS_HOME": paths.data_directory}
        env |= {name: os.environ[name] for name in FORWARDED_VARIABLES if name in os.environ}
        return cls(caller, side, os.fsencode(os.getcwd()), {name: os.fsencode(value) for name, value in env.items()})

    @classmethod
    def decode_base64(cls, encoded: str) -> PaneArguments:
        """Parse the output of `encode_base64`. Raise ValueError if `encoded` is malformed."""
        return msgspec.msgpack.decode(base64.urlsafe_b64decode(encoded + "=="), type=cls)

    def encode_base64(self) -> str:
        """Return these arguments as unpadded URL-safe base64, which needs no quoting in any terminal."""
        return base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode().rstrip("=")

    def apply_environment(self) -> None:
        """Apply the caller's environment and working directory, because a new pane inherits the terminal's."""
        os.environ.update({name: os.fsdecode(value) for name, value in self.env.items()})
        os.chdir(self.directory)


class SplitRequest(Struct, frozen=True):
    command: list[str]
    side: Side
    size: str | None  # a cell count, or a percentage such as "40%"

    @property
    def is_side_by_side(self) -> bool:
        return self.side in (Side.RIGHT, Side.LEFT)

    @property
    def percent(self) -> int:
        """The size for a terminal that does not accept a cell count."""
        return min(90, int(self.size[:-1])) if self.size and self.size.endswith("%") else DEFAULT_SPLIT_PERCENT


class Terminal:
    """The base class of the backends, bound to the caller's pane. Every method raises TerminalError on failure."""

    supported_sides: tuple[Side, ...] = (Side.RIGHT, Side.BELOW)

    def __init__(self, caller: TerminalPane) -> None:
        self.host = caller.host
        self.server = caller.server
        self.pane_id = caller.pane_id

    def open_split(self, request: SplitRequest) -> None:
        """Run `request.command` in a new pane next to the caller's, without moving the focus."""
        raise NotImplementedError

    def focus_pane(self, pane_id: str) -> None:
        raise TerminalError(f"{self.host} has no command to focus a pane")

    def list_window_panes(self) -> frozenset[str]:
        """Return the ids of the panes in the caller's window, or an empty set if the terminal cannot list them."""
        return frozenset()

    def close_split(self) -> bool:
        """Close the caller's split if the terminal itself tracks it. Return whether a pane was closed."""
        return False

    def clean_up_split(self, side: Side) -> None:
        """Remove what the split on `side` would leave behind. The pane's process calls this as it exits."""


def run_command(*command: str) -> str:
    """Run `command` without a shell and return its stripped stdout. Raise TerminalError if it fails or times out."""
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except FileNotFoundError:
        raise TerminalError(f"{command[0]} is not on the PATH") from None
    except OSError, ValueError, subprocess.TimeoutExpired:
        raise TerminalError(f"{command[0]} did not respond") from None
    if result.returncode:
        raise TerminalError(text.sanitize_line(f"{command[0]}: {(result.stderr or result.stdout).strip()[:200]}"))
    return result.stdout.strip()


def validate_pane_id(pane_id: str) -> str:
    """Return `pane_id`, or raise TerminalError unless it is a decimal number.

    The id comes from a feed, so a terminal must not be able to parse it as an option or a pattern.
    """
    if not (pane_id.isascii() and pane_id.isdecimal()):
        raise TerminalError("its pane is not known")
    return pane_id


TMUX_CALLER_OPTION = "@ctxlens"  # a pane option on the split, whose value is the id of the caller's pane
TMUX_SIDE_FLAGS = frozendict(
    {Side.RIGHT: ("-h",), Side.LEFT: ("-h", "-b"), Side.BELOW: ("-v",), Side.ABOVE: ("-v", "-b")}
)
TMUX_DEFAULT_COLUMNS = 64
TMUX_DEFAULT_ROWS = 18
CMD_METACHARACTERS = frozenset('&|<>^%!"')

# The session id and the command are passed in argv, so that neither is parsed as AppleScript.
ITERM_SCRIPT = """on run argv
tell application "iTerm2"
repeat with aWindow in windows
repeat with aTab in tabs of aWindow
repeat with aSession in sessions of aTab
if unique id of aSession is item 1 of argv then
{action}
return
end if
end repeat
end repeat
end repeat
end tell
error "no such pane"
end run"""


class Tmux(Terminal):
    supported_sides = tuple(Side)

    def open_split(self, request: SplitRequest) -> None:
        width, height = self.expand_format("#{pane_width} #{pane_height}").split()
        if request.is_side_by_side:
            default_size = min(TMUX_DEFAULT_COLUMNS, int(width) // 2)
        else:
            default_size = min(TMUX_DEFAULT_ROWS, int(height) // 2)
        layout = (*TMUX_SIDE_FLAGS[request.side], "-l", request.size or str(default_size), "-t", self.pane_id)
        split_id = self._run_tmux("split-window", "-d", *layout, "-P", "-F", "#{pane_id}", *request.command)
        self._run_tmux("set-option", "-p", "-t", split_id, TMUX_CALLER_OPTION, self.pane_id)

    def close_split(self) -> bool:
        listing = self._run_tmux("list-panes", "-t", self.pane_id, "-F", f"#{{pane_id}} #{{{TMUX_CALLER_OPTION}}}")
        for line in listing.splitlines():
            pane_id, _, caller_id = line.partition(" ")
            if caller_id and self.pane_id in (pane_id, caller_id):
                self._run_tmux("kill-pane", "-t", pane_id)
                return True
        return False

    def focus_pane(self, pane_id: str) -> None:
        target = "%" + validate_pane_id(pane_id.removeprefix("%"))
        self._run_tmux("select-window", "-t", target)
        self._run_tmux("select-pane", "-t", target)
        if self._run_tmux("list-clients"):
            self._run_tmux("switch-client", "-t", target)

    def list_window_panes(self) -> frozenset[str]:
        return frozenset(self._run_tmux("list-panes", "-t", self.pane_id, "-F", "#{pane_id}").split())

    def expand_format(self, format_string: str) -> str:
        """Expand the tmux `format_string` for the caller's pane, or for the active pane if `pane_id` is empty."""
        target_arguments = ["-t", self.pane_id] if self.pane_id else []
        output = self._run_tmux("display-message", "-p", *target_arguments, format_string)
        if not output:
            raise TerminalError(f"tmux has no pane {self.pane_id}")
        return output

    def _run_tmux(self, *arguments: str) -> str:
        """Run tmux, escaping each argument's trailing semicolon, which it would parse as a command separator."""
        escaped = (argument[:-1] + "\\;" if argument.endswith(";") else argument for argument in arguments)
        return run_command("tmux", *escaped)


class Zellij(Terminal):
    def open_split(self, request: SplitRequest) -> None:
        """Open a tiled pane, which cannot be given a size and takes the focus, then move the focus back."""
        forward, backward = ("right", "left") if request.is_side_by_side else ("down", "up")
        self.focus_pane(self.pane_id)  # zellij splits the focused pane
        self._run_zellij("run", "--direction", forward, "--close-on-exit", "--name", PANE_TITLE, "--", *request.command)
        self._run_zellij("action", "move-focus", backward)

    def focus_pane(self, pane_id: str) -> None:
        """Cycle through the tabs and panes until `pane_id` is focused. No action accepts an id before zellij 0.44."""
        target = f"terminal_{validate_pane_id(pane_id)}"
        for _ in self._run_zellij("action", "query-tab-names").splitlines():
            if self._focus_in_current_tab(target):
                return
            self._run_zellij("action", "go-to-next-tab")
        raise TerminalError("zellij has no such pane")

    def _focus_in_current_tab(self, target: str) -> bool:
        """Focus the pane `target`. Return False if the current tab does not contain it."""
        visited = set()
        while (focused := self._get_focused_pane()) != target:
            if focused in visited:
                return False
            visited.add(focused)
            self._run_zellij("action", "focus-next-pane")
        return True

    def _get_focused_pane(self) -> str:
        fields = self._run_zellij("action", "list-clients").split()
        return next((field for field in fields if field.startswith(("terminal_", "plugin_"))), "")

    def _run_zellij(self, *arguments: str) -> str:
        return run_command("zellij", f"--session={self.server}", *arguments)


class GnuScreen(Terminal):
    def open_split(self, request: SplitRequest) -> None:
        if request.is_side_by_side:
            split_command, resize_flag, forward, backward = "split -v", "-h", "right", "left"
        else:
            split_command, resize_flag, forward, backward = "split", "-v", "down", "up"
        size = request.size or f"{request.percent}%"
        self._run_screen("eval", split_command, f"focus {forward}", f"resize {resize_flag} {size}")
        self._run_screen("screen", "-t", PANE_TITLE, *map(_escape_for_screen, request.command))
        self._run_screen("focus", backward)

    def focus_pane(self, pane_id: str) -> None:
        self._run_screen("select", validate_pane_id(pane_id))

    def clean_up_split(self, side: Side) -> None:
        """Remove the split's region, which screen keeps after its window closes."""
        self._run_screen("eval", "focus right" if side is Side.RIGHT else "focus down", "remove")

    def _run_screen(self, *arguments: str) -> None:
        run_command("screen", "-S", self.server, "-X", *arguments)


class WezTerm(Terminal):
    supported_sides = tuple(Side)

    def open_split(self, request: SplitRequest) -> None:
        side = {Side.BELOW: "bottom", Side.ABOVE: "top"}.get(request.side, request.side)
        if request.size and request.size.isdecimal():
            size_arguments = ("--cells", request.size)
        else:
            size_arguments = ("--percent", str(request.percent))
        layout = ("--pane-id", validate_pane_id(self.pane_id), f"--{side}", *size_arguments)
        run_command("wezterm", "cli", "split-pane", *layout, "--", *request.command)
        self.focus_pane(self.pane_id)

    def focus_pane(self, pane_id: str) -> None:
        run_command("wezterm", "cli", "activate-pane", "--pane-id", validate_pane_id(pane_id))

    def list_window_panes(self) -> frozenset[str]:
        try:
            panes = values.parse_json(run_command("wezterm", "cli", "list", "--format", "json"))
        except ValueError:
            return frozenset()
        tab_by_pane = {str(pane.get("pane_id")): pane.get("tab_id") for pane in values.parse_dicts(panes)}
        return frozenset(pane_id for pane_id, tab_id in tab_by_pane.items() if tab_id == tab_by_pane.get(self.pane_id))


class Kitty(Terminal):
    """Requires the `allow_remote_control` setting and the `splits` layout."""

    def open_split(self, request: SplitRequest) -> None:
        orientation = "vsplit" if request.is_side_by_side else "hsplit"
        window_id = validate_pane_id(self.pane_id)
        # `--next-to` is ignored unless `--match` selects the tab of that window, which may not be the active tab.
        layout = (f"--location={orientation}", f"--match=window_id:{window_id}", f"--next-to=id:{window_id}")
        run_command("kitten", "@", "launch", *layout, "--keep-focus", f"--title={PANE_TITLE}", "--", *request.command)

    def focus_pane(self, pane_id: str) -> None:
        run_command("kitten", "@", "focus-window", f"--match=id:{validate_pane_id(pane_id)}")


class ITerm(Terminal):
    def open_split(self, request: SplitRequest) -> None:
        orientation = "vertically" if request.is_side_by_side else "horizontally"
        action = f"tell aSession to split {orientation} with default profile command (item 2 of argv)\nselect aSession"
        self._run_applescript(action, self.pane_id, shlex.join(request.command))

    def focus_pane(self, pane_id: str) -> None:
        self._run_applescript("select aWindow\nselect aTab\nselect aSession", pane_id)

    def _run_applescript(self, action: str, *arguments: str) -> None:
        run_command("osascript", "-e", ITERM_SCRIPT.format(action=action), "--", *arguments)


class WindowsTerminal(Terminal):
    def open_split(self, request: SplitRequest) -> None:
        command, launcher = request.command, ["wt"]
        if sys.platform != "win32":  # under WSL
            command = ["wsl.exe", "-d", os.environ.get("WSL_DISTRO_NAME", ""), "-e", *command]
            launcher = ["cmd.exe", "/c", "wt.exe"]
            if CMD_METACHARACTERS & set("".join(command)):
                raise TerminalError("cmd.exe would misread the path that ctxlens is installed in")
        orientation, backward = ("-V", "left") if request.is_side_by_side else ("-H", "up")
        layout = (orientation, "--size", f"{request.percent / 100:g}")
        escaped = (argument.replace(";", "\\;") for argument in command)  # wt parses `;` as a command separator
        run_command(*launcher, "-w", "0", "split-pane", *layout, *escaped, ";", "move-focus", backward)


def _escape_for_screen(argument: str) -> str:
    """Escape `argument`, in which screen would otherwise expand variables and control characters."""
    return argument.replace("\\", "\\\\").replace("$", "\\$").replace("^", "\\^")
