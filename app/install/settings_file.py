"""Read, back up and edit a Claude Code settings file, and parse and build the shim command that it contains.

Edits preserve the user's formatting.
"""

import json
import os
import re
import shlex
import sys
import sysconfig
import tempfile
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from ctxlens_tui.app.shim.main import Options
from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.storage.files import delete_file, read_small_file, replace_file
from ctxlens_tui.feeds.storage.paths import AppPaths

SHIM_PROGRAM = "ctxlens-statusline"
HOOK_PROGRAM = "ctxlens-hook"
STATUS_LINE_KEY = "statusLine"
SUBAGENT_LINE_KEY = "subagentStatusLine"
IS_WINDOWS = sys.platform == "win32"
# The cache directories in which `uvx`, `uv run --with` and `pipx run` create environments.
_CACHED_ENVIRONMENT = re.compile(r"/(archive|builds|environments)-v\d+/|/pipx/\.cache/|/([.]cache|Caches?)/pipx/")
_SINGLE_QUOTES = "'‘’‚‛"  # PowerShell treats all of these as `'`


class SetupError(CtxlensError):
    """Claude Code's settings cannot be read, or an install or uninstall failed."""


class ShimCommand(NamedTuple):
    program: str
    options: Options


def get_command(settings: values.JsonDict, key: str) -> str:
    """Return `settings[key]["command"]`, or "" if it is missing or not a string."""
    command = values.parse_dict(settings.get(key)).get("command")
    return command if isinstance(command, str) else ""


def parse_shim_command(command: str) -> ShimCommand | None:
    """Return the program and options of `command`, or None unless it is a single valid invocation of the shim."""
    try:
        program, *arguments = shlex.split(command)
    except ValueError:
        return None
    options = Options(arguments)
    is_shim = text.get_base_name(program).removesuffix(".exe") == SHIM_PROGRAM
    return ShimCommand(program, options) if is_shim and not options.error_message else None


def build_shim_command(program: str, options: Options) -> str:
    """Return the command that runs `program` with `options`, quoted for this platform's shells."""
    if not IS_WINDOWS:
        return shlex.join([program, *options.build_arguments()])
    option_values = {"--segments": options.segments, "--wrap": options.wrap}
    assignments = (f"{name}={_quote_for_windows(value)}" for name, value in option_values.items() if value)
    return " ".join([quote_program(program), *options.list_flags(), *assignments])


def quote_program(program: str) -> str:
    """Quote the path `program` for use as the first token of a command.

    On Windows the shell is Git Bash or PowerShell. PowerShell parses a token that starts with a quote as a string
    rather than a command, so the drive or the first character stays unquoted.
    """
    if not IS_WINDOWS:
        return shlex.quote(program)
    path = program.replace("\\", "/")
    prefix_length = 2 if path[1:2] == ":" else 1
    return path[:prefix_length] + _quote_for_windows(path[prefix_length:])


def _quote_for_windows(suffix: str) -> str:
    """Quote `suffix` for Git Bash and PowerShell, which both concatenate quoted parts onto an unquoted prefix."""
    if re.fullmatch(r"[\w:/.-]+", suffix):
        return suffix
    parts = re.findall(f"[{_SINGLE_QUOTES}]+|[^{_SINGLE_QUOTES}]+", suffix)
    return "".join(f'"{part}"' if part[0] in _SINGLE_QUOTES else f"'{part}'" for part in parts)


def find_program(name: str) -> str:
    """Return the absolute path of this installation's console script `name`. Raise SetupError if it is missing."""
    filename = f"{name}.exe" if sys.platform == "win32" else name
    directories = (os.path.dirname(sys.argv[0]), sysconfig.get_path("scripts"), os.path.dirname(sys.executable))
    for directory in filter(None, directories):
        path = os.path.abspath(os.path.join(directory, filename))
        if os.path.isfile(path):
            return path
    raise SetupError(f"cannot find {name} beside ctxlens-tui: reinstall the package")


def reject_temporary_environment(program: str, settings_path: str) -> None:
    """Raise SetupError if `program` is likely to be deleted while `settings_path` still refers to it."""
    is_cached = _CACHED_ENVIRONMENT.search(program.replace("\\", "/"))
    # A settings file that is itself temporary does not outlive a temporary program.
    if is_cached or (_is_in_temp_directory(program) and not _is_in_temp_directory(settings_path)):
        raise SetupError(
            f"{program} is in a temporary environment, and the status line would break when that is deleted. "
            "Install ctxlens-tui permanently, with `pipx install` or `uv tool install`, and run this again."
        )


def _is_in_temp_directory(path: str) -> bool:
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(tempfile.gettempdir()), ""))


_WHITESPACE = re.compile(r"[\ufeff \t\r\n]*")
_DECODER = json.JSONDecoder()


class MemberSpan(Struct):
    """The character offsets of a key-value pair in JSON source."""

    key: str
    start: int
    value_start: int
    end: int


class ObjectSpan(Struct):
    """The character offsets of an object's braces and members in JSON source."""

    open_brace: int
    members: list[MemberSpan]
    close_brace: int

    def find_member_index(self, key: str) -> int | None:
        """Return the index of the last member named `key`, since the last duplicate takes effect, or None."""
        return max((index for index, member in enumerate(self.members) if member.key == key), default=None)


class SettingsFile:
    """A settings file and the backup of its content before the install.

    `text` is None if the file does not exist. The constructor raises SetupError if it is unreadable or invalid.
    """

    def __init__(self, app_paths: AppPaths, path: str) -> None:
        self.path = path
        self.text = _read_text(path)
        self.settings = parse_settings(self.text, path)
        # Settings can contain secrets, so the backup is in Claude Code's directory, outside any repository.
        backup_name = f"{crc32(os.fsencode(path)):08x}-{os.path.basename(path)}"
        self.backup_path = os.path.join(app_paths.claude_directory, "ctxlens-backups", backup_name)
        self._absent_marker_path = self.backup_path + ".absent"  # the file did not exist before the install
        self._no_plugin_marker_path = self.backup_path + ".no-plugin"

    @property
    def has_backup(self) -> bool:
        return os.path.exists(self.backup_path) or os.path.exists(self._absent_marker_path)

    @property
    def has_plugin_opt_out(self) -> bool:
        return os.path.exists(self._no_plugin_marker_path)

    def read_backup(self) -> str | None:
        """Return the text of the backup, or None if there was no file to back up or the backup is corrupt."""
        backup = _read_text(self.backup_path)
        try:
            parse_settings(backup)
        except SetupError:
            return None
        return backup

    def write_backup(self, original_text: str | None) -> None:
        """Save `original_text` as the backup. None records that the file did not exist."""
        os.makedirs(os.path.dirname(self.backup_path), 0o700, exist_ok=True)
        if original_text is None:
            path, stale_path = self._absent_marker_path, self.backup_path
        else:
            path, stale_path = self.backup_path, self._absent_marker_path
        replace_file(path, (original_text or "").encode(), durable=True)
        with suppress(FileNotFoundError):
            delete_file(stale_path)

    def delete_backup(self) -> None:
        """Delete the backup and the marker files, and their directory if it is then empty."""
        for path in (self.backup_path, self._absent_marker_path, self._no_plugin_marker_path):
            with suppress(FileNotFoundError):
                delete_file(path)
        with suppress(OSError):
            os.rmdir(os.path.dirname(self.backup_path))

    def save_plugin_preference(self, *, is_enabled: bool) -> None:
        """Record `--plugin` or `--no-plugin`, so that a later install without either flag keeps the choice."""
        if not is_enabled:
            os.makedirs(os.path.dirname(self._no_plugin_marker_path), 0o700, exist_ok=True)
            replace_file(self._no_plugin_marker_path)
        elif self.has_plugin_opt_out:
            delete_file(self._no_plugin_marker_path)

    def replace_content(self, source: str | None) -> None:
        """Write `source`, or delete the file if it is None. Follow symlinks, and preserve the mode and owner.

        Raise SetupError if the file has changed since it was read.
        """
        target = os.path.realpath(self.path)
        if _read_text(self.path) != self.text:
            raise SetupError(f"{self.path} has just been changed by another program: try again")
        if source is None:
            delete_file(target)
        else:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            replace_file(target, source.encode(errors="backslashreplace"), permissions_from=target, durable=True)


def parse_settings(source: str | None, path: str = "") -> values.JsonDict:
    """Return the object in `source`, or {} if it is None or blank. Raise SetupError, naming `path`, if invalid."""
    source = (source or "").removeprefix("\ufeff")
    try:
        settings = json.loads(source) if source.strip(" \t\r\n") else {}
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{path} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except ValueError, RecursionError:
        raise SetupError(f"{path} is nested too deeply, or contains a number that is too long") from None
    if not isinstance(settings, dict):
        raise SetupError(f"{path} does not contain a JSON object")
    return settings


def set_member(source: str, key_path: tuple[str, ...], value: object) -> str:
    """Return the valid JSON `source` with `key_path` set to `value`. Every parent object must exist."""
    parent = _find_parent(source, key_path)
    members = parent.members
    newline = "\r\n" if "\r\n" in source else "\n"
    leading_whitespace = source[parent.open_brace + 1 : members[0].start] if members else newline + "  "
    serialized = _serialize_value(value, leading_whitespace, newline)
    if (index := parent.find_member_index(key_path[-1])) is not None:
        return source[: members[index].value_start] + serialized + source[members[index].end :]
    member = f"{leading_whitespace}{json.dumps(key_path[-1])}: {serialized}"
    if members:
        return f"{source[: members[-1].end]},{member}{source[members[-1].end :]}"
    return source[: parent.open_brace + 1] + member + newline + source[parent.close_brace :]


def remove_member(source: str, key_path: tuple[str, ...]) -> str:
    """Return the valid JSON `source` without the member at `key_path`. Every parent object must exist."""
    parent = _find_parent(source, key_path)
    members = parent.members
    index = parent.find_member_index(key_path[-1])
    if index is None:
        return source
    if index > 0:
        return source[: members[index - 1].end] + source[members[index].end :]
    if len(members) > 1:
        return source[: members[0].start] + source[members[1].start :]
    return source[: parent.open_brace + 1] + source[parent.close_brace :]


def _serialize_value(value: object, leading_whitespace: str, newline: str) -> str:
    """Return `value` as JSON, indented like the sibling member that `leading_whitespace` precedes."""
    indent = leading_whitespace.rpartition("\n")[2] if "\n" in leading_whitespace else None
    return json.dumps(value, indent=indent, ensure_ascii=False).replace("\n", newline + (indent or ""))


def _find_parent(source: str, key_path: tuple[str, ...]) -> ObjectSpan:
    parent = _scan_object(source, _skip_whitespace(source, 0))
    for key in key_path[:-1]:
        parent = _scan_object(source, parent.members[parent.find_member_index(key) or 0].value_start)
    return parent


def _scan_object(source: str, open_brace: int) -> ObjectSpan:
    members = []
    offset = _skip_whitespace(source, open_brace + 1)
    while source[offset] != "}":
        key, key_end = _DECODER.raw_decode(source, offset)
        colon = _skip_whitespace(source, key_end)
        value_start = _skip_whitespace(source, colon + 1)
        _, end = _DECODER.raw_decode(source, value_start)
        members.append(MemberSpan(key, offset, value_start, end))
        offset = _skip_whitespace(source, end)
        if source[offset] == ",":
            offset = _skip_whitespace(source, offset + 1)
    return ObjectSpan(open_brace, members, offset)


def _skip_whitespace(source: str, offset: int) -> int:
    match = _WHITESPACE.match(source, offset)
    return match.end() if match else offset


def _read_text(path: str) -> str | None:
    """Return the text of `path`, or None if it does not exist. Raise SetupError if it is unreadable or not UTF-8."""
    try:
        return read_small_file(path).decode()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {text.describe_error(error)}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text") from None
