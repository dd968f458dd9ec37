"""The read-only checks of `ctxlens-tui doctor`, which diagnose why payloads are not recorded."""

import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from enum import StrEnum

from msgspec import Struct

from ctxlens_tui.app.install import client, plugin
from ctxlens_tui.app.install.settings_file import (
    HOOK_PROGRAM,
    SHIM_PROGRAM,
    STATUS_LINE_KEY,
    SUBAGENT_LINE_KEY,
    SettingsFile,
    SetupError,
    build_shim_command,
    find_program,
    get_command,
    parse_shim_command,
)
from ctxlens_tui.app.shim import child
from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.discovery.origin import read_last_record
from ctxlens_tui.feeds.payload.window import is_enabled, parse_client_version
from ctxlens_tui.feeds.storage.claude_settings import (
    LOCAL_SCOPE,
    MANAGED_SCOPE,
    PROJECT_SCOPE,
    USER_SCOPE,
    list_settings_paths,
    read_settings,
)
from ctxlens_tui.feeds.storage.config import ConfigError, read_config
from ctxlens_tui.feeds.storage.files import get_file_size, list_jsonl_files
from ctxlens_tui.feeds.storage.paths import AppPaths

COMMAND_TIMEOUT_SECONDS = 10
MIN_FREE_BYTES = 2**20
SAMPLE_PAYLOAD = b'{"session_id": "doctor"}'
SAMPLE_TURN_EVENT = b'{"session_id": "doctor", "usage": {"context": {}}}'
# Each feature, by the first version of Claude Code that supports it.
FEATURES_BY_VERSION = frozendict(
    {
        (2, 1, 251): "cache statistics",
        (2, 1, 260): "the causes of cache misses",
        (2, 1, 293): "subagent types",
        (2, 1, 312): "/ctxlens and the exact auto-compact limit",
        (2, 1, 358): "exact counts",
    }
)
_PROGRAM_DECLARATION = re.compile(r'^const PROGRAM = (".*")$', re.MULTILINE)

# Both are keyed by a settings file's path, in descending order of precedence.
type SettingsByPath = dict[str, values.JsonDict]
type ScopeByPath = dict[str, str]


class Severity(StrEnum):
    FAULT = "fault"
    NOTE = "note"
    OK = "ok"


FAULT, NOTE, OK = Severity.FAULT, Severity.NOTE, Severity.OK


class InstallRemedy(StrEnum):
    """The remedies that ctxlens can apply itself."""

    FOR_USER = "Run `ctxlens-tui install`."
    FOR_PROJECT = "Run `ctxlens-tui install --project`."


class CheckResult(Struct, frozen=True):
    level: Severity
    message: str
    remedy: InstallRemedy | str = ""


def run_checks(app_paths: AppPaths, project: str, now: float) -> list[CheckResult]:
    """Run every check for the directory `project`, and return the results in display order."""
    parse_faults = []
    settings_by_path: SettingsByPath = {}
    scope_by_path = list_settings_paths(app_paths, project)
    for path in scope_by_path:
        try:
            settings_by_path[path] = SettingsFile(app_paths, path).settings
        except SetupError as error:
            parse_faults.append(
                CheckResult(FAULT, str(error), "Fix the file: Claude Code ignores all of it until then.")
            )
    is_trusted = _read_workspace_trust(app_paths, project)
    client_version = client.query_version()
    return [
        *parse_faults,
        *_check_status_line(scope_by_path, settings_by_path, is_trusted=bool(is_trusted)),
        _check_agent_rows(scope_by_path, settings_by_path, client_version),
        _check_plugin(settings_by_path),
        *_check_blocking_settings(scope_by_path, settings_by_path),
        *_check_workspace_trust(project, is_trusted),
        *_check_data_directory(app_paths),
        *_check_last_payload(app_paths, now, client_version),
    ]


def _find_defining_path(settings_by_path: SettingsByPath, key: str) -> str | None:
    """Return the path of the highest-precedence file that sets `key`, or None."""
    return next((path for path, settings in settings_by_path.items() if settings.get(key) is not None), None)


def _find_enabling_path(settings_by_path: SettingsByPath, key: str) -> str:
    """Return the path of the file that defines `key` if its value is true, otherwise ""."""
    path = _find_defining_path(settings_by_path, key)
    return path if path and settings_by_path[path][key] is True else ""


def _check_status_line(
    scope_by_path: ScopeByPath, settings_by_path: SettingsByPath, *, is_trusted: bool
) -> Iterator[CheckResult]:
    path = _find_defining_path(settings_by_path, STATUS_LINE_KEY)
    if path is None:
        yield CheckResult(FAULT, "No settings file has a status line.", InstallRemedy.FOR_USER)
        return
    scope = scope_by_path[path]
    command = get_command(settings_by_path[path], STATUS_LINE_KEY)
    if SHIM_PROGRAM not in command:
        remedies = {
            USER_SCOPE: InstallRemedy.FOR_USER,
            MANAGED_SCOPE: f"Ask your administrator to add {SHIM_PROGRAM}.",
        }
        message = f"The status line in {path} takes precedence, and does not run {SHIM_PROGRAM}."
        yield CheckResult(FAULT, message, remedies.get(scope, InstallRemedy.FOR_PROJECT))
        return
    yield CheckResult(OK, f"The status line in {path} is in effect, and runs {SHIM_PROGRAM}.")
    if values.parse_dict(settings_by_path[path][STATUS_LINE_KEY]).get("type") != "command":
        yield CheckResult(FAULT, "Its type is not `command`.", 'Set "type": "command" beside it.')
    # The settings of an untrusted project could contain an arbitrary command, which must not be executed.
    if is_trusted or scope not in (PROJECT_SCOPE, LOCAL_SCOPE) or _is_installed_shim(command):
        yield from _check_command(command)


def _check_agent_rows(
    scope_by_path: ScopeByPath, settings_by_path: SettingsByPath, client_version: tuple[int, ...]
) -> CheckResult:
    """Check that subagents are recorded by whichever of the plugin and `subagentStatusLine` suits `client_version`."""
    path = _find_defining_path(settings_by_path, SUBAGENT_LINE_KEY)
    is_plugin_enabled = plugin.is_enabled(settings_by_path.values())
    has_plugin_rows = is_plugin_enabled and client_version >= client.AGENT_ROWS_VERSION
    client_name = f"Claude Code {client.format_version(client_version) or 'of an unknown version'}"
    if path and SHIM_PROGRAM in get_command(settings_by_path[path], SUBAGENT_LINE_KEY):
        if not has_plugin_rows:
            return CheckResult(OK, f"{SUBAGENT_LINE_KEY} records subagents.")
        remedies = {USER_SCOPE: InstallRemedy.FOR_USER, LOCAL_SCOPE: InstallRemedy.FOR_PROJECT}
        message = f"{client_name} warns that {SUBAGENT_LINE_KEY} in {path} is deprecated. The plugin can replace it."
        return CheckResult(NOTE, message, remedies.get(scope_by_path[path], "Remove that setting."))
    if has_plugin_rows:
        return CheckResult(OK, "The plugin records subagents.")
    message = f"{SUBAGENT_LINE_KEY} does not run {SHIM_PROGRAM}, so subagents' live status is missing."
    if is_plugin_enabled:
        required_version = client.format_version(client.AGENT_ROWS_VERSION)
        message += f" The plugin needs {required_version} to record it, and this is {client_name}."
    scope = scope_by_path.get(_find_defining_path(settings_by_path, STATUS_LINE_KEY) or "")
    is_project = scope in (PROJECT_SCOPE, LOCAL_SCOPE)
    return CheckResult(NOTE, message, InstallRemedy.FOR_PROJECT if is_project else InstallRemedy.FOR_USER)


def _is_installed_shim(command: str) -> bool:
    """Return whether `command` runs only the shim of this installation."""
    shim = parse_shim_command(command)
    try:
        return shim is not None and shim.program == find_program(SHIM_PROGRAM).replace(os.sep, "/")
    except SetupError:
        return False


def _check_command(command: str) -> Iterator[CheckResult]:
    """Check that the programs in the status line `command` exist, then run it on SAMPLE_PAYLOAD."""
    if shim := parse_shim_command(command):
        program, options = shim
        if not _is_executable(program):
            yield CheckResult(FAULT, f"{program} no longer exists, or cannot be run.", InstallRemedy.FOR_USER)
            return
        wrapped_program = _extract_program_path(options.wrap)
        if wrapped_program and not _is_executable(wrapped_program):
            message = f"The wrapped command {wrapped_program} no longer exists."
            yield CheckResult(NOTE, message, "Remove --wrap from the status line.")
        options.wrap = ""  # the user's command might have side effects, such as logging the sample
        command = build_shim_command(os.path.expanduser(os.path.expandvars(program)), options)
    yield _check_sample_payload(command)


def _check_sample_payload(command: str) -> CheckResult:
    with tempfile.TemporaryDirectory() as data_directory:
        env = os.environ | {"CTXLENS_HOME": data_directory}
        process = child.start_process(child.build_shell_command(command), env=env, stdin=subprocess.PIPE)
        stdout, exit_code = child.wait_for_process(process, COMMAND_TIMEOUT_SECONDS, SAMPLE_PAYLOAD)
    output = text.sanitize_line(stdout.decode(errors="replace")).strip()
    if exit_code == 0 and output and "! " not in output and "ctx error" not in output:
        return CheckResult(OK, "The status line command works on sample input.")
    if exit_code is None:
        reason = "it hangs"
    elif exit_code:
        reason = f"exit code {exit_code}"
    else:
        reason = output[:120] or "it prints nothing"
    remedy = f"Reinstall ctxlens-tui. {InstallRemedy.FOR_USER}"
    return CheckResult(FAULT, f"The status line command fails on sample input: {reason}.", remedy)


def _extract_program_path(command: str) -> str:
    """Return the program of `command` if it is an absolute or `~` path without shell syntax, otherwise ""."""
    try:
        program = next(iter(shlex.split(command)), "")
    except ValueError:
        return ""
    return program if program.startswith(("/", "~")) and not set(program) & set("$;|&<>") else ""


def _is_executable(program: str) -> bool:
    return shutil.which(os.path.expanduser(os.path.expandvars(program))) is not None


def _check_plugin(settings_by_path: SettingsByPath) -> CheckResult:
    """Check that the plugin is enabled and works. Claude Code itself never displays the plugin's failures."""
    directory = next(filter(None, map(plugin.get_directory, settings_by_path.values())), "")
    if not (plugin.is_enabled(settings_by_path.values()) and directory):
        message = (
            "The plugin is not enabled, so there is no /ctxlens, and history is saved only when ctxlens is opened."
        )
        return CheckResult(NOTE, message, "Run `ctxlens-tui install --plugin`.")
    match = _PROGRAM_DECLARATION.search(plugin.read_file(directory, plugin.MODULE_PATH))
    if not match:
        return CheckResult(FAULT, f"The plugin's files are missing from {directory}.", InstallRemedy.FOR_USER)
    return _check_hook_program(directory, match[1])


def _check_hook_program(directory: str, program_literal: str) -> CheckResult:
    """Check the program that the plugin in `directory` runs, whose path is the JSON string `program_literal`.

    Execute only this installation's hook program, because a project's settings could name any other.
    """
    try:
        program = json.loads(program_literal)
        installed_program = find_program(HOOK_PROGRAM)
    except ValueError, SetupError:
        return CheckResult(
            FAULT, f"The plugin cannot find {HOOK_PROGRAM}.", f"Reinstall ctxlens-tui. {InstallRemedy.FOR_USER}"
        )
    if not os.access(program, os.X_OK):
        return CheckResult(
            FAULT, f"The plugin runs {program}, which no longer exists or cannot be run.", InstallRemedy.FOR_USER
        )
    expected_files = plugin.build_files(installed_program)
    if any(plugin.read_file(directory, path) != content for path, content in expected_files.items()):
        return CheckResult(
            NOTE,
            f"The plugin in {directory} is from another installation of ctxlens, and runs {program}.",
            InstallRemedy.FOR_USER,
        )
    if not _can_record_sample_turn(installed_program):
        message = f"The plugin's program {installed_program} fails on a sample turn."
        return CheckResult(FAULT, message, "Reinstall ctxlens-tui.")
    return CheckResult(OK, "The plugin is enabled, and records a sample turn.")


def _can_record_sample_turn(program: str) -> bool:
    with tempfile.TemporaryDirectory() as data_directory:
        env = os.environ | {"CTXLENS_HOME": data_directory}
        try:
            process = child.start_process([program, "turn"], env=env, stdin=subprocess.PIPE)
        except OSError:
            return False
        _, exit_code = child.wait_for_process(process, COMMAND_TIMEOUT_SECONDS, SAMPLE_TURN_EVENT)
        return exit_code == 0 and bool(os.listdir(data_directory))


def _check_blocking_settings(scope_by_path: ScopeByPath, settings_by_path: SettingsByPath) -> Iterator[CheckResult]:
    """Report settings that disable the status line. Only a managed setting can disable a managed status line."""
    is_managed = scope_by_path.get(_find_defining_path(settings_by_path, STATUS_LINE_KEY) or "") == MANAGED_SCOPE
    path = _find_enabling_path(settings_by_path, "disableAllHooks")
    if path and (scope_by_path[path] == MANAGED_SCOPE or not is_managed):
        yield CheckResult(FAULT, f"disableAllHooks in {path} turns the status line off.", "Remove that setting.")
    if is_managed:
        return
    path = _find_enabling_path(settings_by_path, "allowManagedHooksOnly")
    if scope_by_path.get(path) == MANAGED_SCOPE:
        message = f"allowManagedHooksOnly in {path} allows only a managed status line."
        yield CheckResult(FAULT, message, f"Ask your administrator to add {SHIM_PROGRAM} there.")
    if _is_safe_mode(settings_by_path):
        yield CheckResult(FAULT, "Safe mode is on, and it loads no status line.", "Unset CLAUDE_CODE_SAFE_MODE.")


def _is_safe_mode(settings_by_path: SettingsByPath) -> bool:
    environments = [dict(os.environ), *(settings.get("env") for settings in settings_by_path.values())]
    return any(is_enabled(values.parse_dict(env).get("CLAUDE_CODE_SAFE_MODE")) for env in environments)


def _check_workspace_trust(project: str, is_trusted: bool | None) -> Iterator[CheckResult]:
    if not is_trusted:
        severity = NOTE if is_trusted is None else FAULT
        message = f"{project} is not a trusted workspace, so no status line runs there."
        yield CheckResult(severity, message, "Start Claude Code there and accept the trust dialog.")


def _read_workspace_trust(app_paths: AppPaths, project: str) -> bool | None:
    """Return whether `project` or an ancestor is trusted, or None if Claude Code has no record of `project`."""
    state_directory = (
        app_paths.claude_directory
        if os.environ.get("CLAUDE_CONFIG_DIR")
        else os.path.dirname(app_paths.claude_directory)
    )
    projects = values.parse_dict(read_settings(os.path.join(state_directory, ".claude.json")).get("projects"))
    project = project.replace("\\", "/")
    ancestors = (path for path in projects if (project + "/").startswith(path.replace("\\", "/").rstrip("/") + "/"))
    if any(values.parse_dict(projects[path]).get("hasTrustDialogAccepted") is True for path in ancestors):
        return True
    return False if project in projects else None


def _check_data_directory(app_paths: AppPaths) -> Iterator[CheckResult]:
    """Check that the data directory is writable, has free space and has a valid configuration file."""
    existing_path = app_paths.feeds_directory
    while not os.path.lexists(existing_path):
        existing_path = os.path.dirname(existing_path)
    if not os.path.isdir(existing_path) or not os.access(existing_path, os.W_OK | os.X_OK):
        message = f"The data directory cannot be written: {existing_path}"
        yield CheckResult(FAULT, message, "Make it a writable directory, or set CTXLENS_HOME.")
    elif shutil.disk_usage(existing_path).free < MIN_FREE_BYTES:
        message = f"The disk that holds {app_paths.data_directory} is full."
        yield CheckResult(FAULT, message, "Free some space, for example with `ctxlens-tui prune`.")
    else:
        paths = (
            os.path.join(directory, name) for directory, _, names in os.walk(app_paths.data_directory) for name in names
        )
        used_bytes = sum(map(get_file_size, paths))
        yield CheckResult(
            OK, f"{app_paths.data_directory} is writable, and uses {text.format_bytes(used_bytes)} of disk."
        )
    try:
        read_config(app_paths)
    except ConfigError as error:
        yield CheckResult(FAULT, str(error), "Fix that key, or delete the file to use the defaults.")


def _check_last_payload(app_paths: AppPaths, now: float, client_version: tuple[int, ...]) -> Iterator[CheckResult]:
    """Report the age of the last payload, and the features that the client's version does not support."""
    feeds = list_jsonl_files(app_paths.feeds_directory)
    record = read_last_record(feeds[-1].path) if feeds else None
    if record is None:
        yield CheckResult(NOTE, "No status line update has been recorded yet.", "Start Claude Code, and send a prompt.")
    elif record.at:
        yield CheckResult(OK, f"The last status line update was {text.format_duration(now - record.at)} ago.")
    version = parse_client_version(values.parse_string(record.payload.get("version"))) if record else client_version
    if not version:
        return
    if unsupported := [feature for min_version, feature in FEATURES_BY_VERSION.items() if version < min_version]:
        message = f"Claude Code {client.format_version(version)} is too old for {', '.join(unsupported)}."
        yield CheckResult(NOTE, message, "Run `claude update`.")
