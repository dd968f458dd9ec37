"""Add the shim and the plugin to Claude Code's settings, and remove them again."""

import os
import subprocess

from msgspec import Struct, structs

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
    parse_settings,
    parse_shim_command,
    reject_temporary_environment,
    remove_member,
    set_member,
)
from ctxlens_tui.app.shim.line import describe_unknown_segments
from ctxlens_tui.app.shim.main import Options
from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.storage.claude_settings import (
    LOCAL_SETTINGS_FILE,
    ClaudeSettings,
    get_local_settings_path,
    get_user_settings_path,
    list_settings_paths,
    read_settings,
)
from ctxlens_tui.feeds.storage.files import read_small_file, replace_file
from ctxlens_tui.feeds.storage.paths import AppPaths

STATUS_LINE_KEYS = (STATUS_LINE_KEY, SUBAGENT_LINE_KEY)
EXCLUDE_PATTERN = "**/.claude/settings.local.json"
# Uninstall finds the rule in `.git/info/exclude` by these exact bytes, so they must not change between releases.
EXCLUDE_RULE = f"# Added by `ctxlens-tui install --project`\n{EXCLUDE_PATTERN}\n".encode()
GIT_TIMEOUT_SECONDS = 10


class InstallOptions(Struct, frozen=True):
    """The flags of `ctxlens-tui install`. None keeps the installed value."""

    segments: str | None = None
    ascii_only: bool | None = None
    rows: bool | None = None
    plugin: bool | None = None

    def update_shim_options(self, shim_options: Options, key: str) -> None:
        """Copy the fields that apply to the status line `key` into `shim_options`. `rows` applies to either key."""
        shim_options.subagents = key == SUBAGENT_LINE_KEY
        if self.ascii_only is not None:
            shim_options.ascii = self.ascii_only
        if self.rows is not None:
            shim_options.rows = self.rows
        if not shim_options.subagents and self.segments is not None:
            shim_options.segments = self.segments


DEFAULT_OPTIONS = InstallOptions()


def install_integration(app_paths: AppPaths, project: str = "", options: InstallOptions = DEFAULT_OPTIONS) -> list[str]:
    """Install into the local settings of the directory `project`, or into the user's settings if it is "".

    Return the messages to print. Raise SetupError on failure.
    """
    if error_message := describe_unknown_segments(options.segments or ""):
        raise SetupError(error_message)
    file = SettingsFile(app_paths, _get_settings_path(app_paths, project))
    inherited = _read_inherited_entries(app_paths, project)
    program = find_program(SHIM_PROGRAM)
    reject_temporary_environment(program, file.path)
    messages: list[str] = []
    has_plugin_rows = _can_plugin_draw_rows(file, app_paths, project, options.plugin)
    source = _configure_status_lines(file, inherited, program, options, messages, has_plugin_rows=has_plugin_rows)
    source = _configure_plugin(source or "{}\n", file, app_paths, options.plugin, messages)
    if source == file.text:
        messages.insert(0, f"Already installed in {file.path}.")
    else:
        messages += _write_with_backup(file, app_paths, source, inherited, is_project=bool(project))
        messages.insert(0, f"Installed in {file.path}.")
    if options.plugin is not None:
        file.save_plugin_preference(is_enabled=options.plugin)
    return messages


def uninstall_integration(app_paths: AppPaths, project: str = "") -> list[str]:
    """Revert `install_integration` for `project`. Return the messages to print. Raise SetupError on failure."""
    file = SettingsFile(app_paths, _find_installed_path(app_paths, project))
    messages = [
        f"{key} runs {SHIM_PROGRAM} in a command of your own: edit that by hand."
        for key in STATUS_LINE_KEYS
        if _is_custom_shim_command(get_command(file.settings, key))
    ]
    source = _build_uninstalled_text(file, app_paths, _read_inherited_entries(app_paths, project))
    if source == file.text and messages:
        return messages
    try:
        if source != file.text:
            file.replace_content(source)
        file.delete_backup()
        git_messages = _remove_unused_exclude_rule(file.path) if project else []
    except OSError as error:
        raise SetupError(f"cannot write {file.path}: {text.describe_error(error)}") from None
    if source == file.text:
        return [f"Not installed in {file.path}."]
    messages += [
        f"{key} ran {SHIM_PROGRAM} before the install, and still does. Uninstall again to remove it."
        for key in STATUS_LINE_KEYS
        if parse_shim_command(get_command(parse_settings(source), key))
    ]
    return [
        f"Removed from {file.path}. Recorded sessions stay in {app_paths.data_directory}.",
        *messages,
        *git_messages,
    ]


def is_plugin_enabled(app_paths: AppPaths, project: str = "") -> bool:
    """Return whether the settings that apply to `project`, or the user's if it is "", enable the plugin."""
    return plugin.is_enabled(ClaudeSettings(app_paths, project).files)


def _get_settings_path(app_paths: AppPaths, project: str) -> str:
    return get_local_settings_path(project) if project else get_user_settings_path(app_paths)


def _find_installed_path(app_paths: AppPaths, project: str) -> str:
    """Return the settings file to uninstall from.

    Claude Code reads a local file in `project` as well as the one at the git root, and either may run the shim.
    """
    candidate = os.path.join(project, LOCAL_SETTINGS_FILE)
    if project and SHIM_PROGRAM in get_command(read_settings(candidate), STATUS_LINE_KEY):
        return candidate
    return _get_settings_path(app_paths, project)


def _read_inherited_entries(app_paths: AppPaths, project: str) -> values.JsonDict:
    """Return the status line entries of lower-precedence files, which those in the edited file would override."""
    paths = list(list_settings_paths(app_paths, project))
    edited_index = paths.index(_get_settings_path(app_paths, project))
    lower_settings = [read_settings(path) for path in reversed(paths[edited_index + 1 :])]
    return {
        key: entry for settings in lower_settings for key in STATUS_LINE_KEYS if (entry := _get_entry(settings, key))
    }


def _get_entry(settings: values.JsonDict, key: str) -> values.JsonDict:
    """Return `settings[key]` if it has a command, otherwise {}."""
    return values.parse_dict(settings.get(key)) if get_command(settings, key) else {}


def _is_custom_shim_command(command: str) -> bool:
    """Return whether `command` runs the shim in a form that an install never writes, such as a pipeline."""
    return SHIM_PROGRAM in command and not parse_shim_command(command)


def _is_first_install(file: SettingsFile) -> bool:
    """Return False if `file` has a backup, or has what an install writes.

    That is the shim by an absolute path in `statusLine`, and either the same in `subagentStatusLine` or the plugin.
    """
    shims = (parse_shim_command(get_command(file.settings, key)) for key in STATUS_LINE_KEYS)
    has_status_line, has_subagent_line = (shim and os.path.isabs(shim.program) for shim in shims)
    return not file.has_backup and not (has_status_line and (has_subagent_line or plugin.get_directory(file.settings)))


def _is_plugin_omitted(file: SettingsFile, enable: bool | None) -> bool:
    """Return whether `--no-plugin` applies. If `enable` is None, the choice of an earlier install does."""
    return enable is False or (enable is None and file.has_plugin_opt_out)


def _can_plugin_draw_rows(file: SettingsFile, app_paths: AppPaths, project: str, enable: bool | None) -> bool:
    """Return whether the plugin will be enabled after this install, in a client that lets it draw agent rows."""
    if _is_plugin_omitted(file, enable):
        return False
    installed = parse_settings(plugin.add_entries(_get_editable_text(file.text), app_paths, force_enable=bool(enable)))
    settings_by_path = ClaudeSettings(app_paths, project).by_path | {file.path: installed}
    return plugin.is_enabled(settings_by_path.values()) and client.query_version() >= client.AGENT_ROWS_VERSION


def _configure_status_lines(
    file: SettingsFile,
    inherited: values.JsonDict,
    program: str,
    options: InstallOptions,
    messages: list[str],
    *,
    has_plugin_rows: bool,
) -> str | None:
    """Return the text of `file` with the shim in `statusLine`, and in `subagentStatusLine` unless `has_plugin_rows`.

    `--rows` goes in the last of those commands, from which the plugin also reads it. Append to `messages`.
    """
    entries = inherited | {key: entry for key in STATUS_LINE_KEYS if (entry := _get_entry(file.settings, key))}
    if options.rows is None:
        options = structs.replace(options, rows=_has_installed_rows(file.settings, inherited))
    if has_plugin_rows and (reason := _explain_kept_subagent_line(file, entries, has_rows=bool(options.rows))):
        messages.append(f"Claude Code will warn that {SUBAGENT_LINE_KEY} is deprecated. It stays because {reason}.")
        has_plugin_rows = False
    status_options = options if has_plugin_rows else structs.replace(options, rows=False)
    source = _add_shim(
        file.text, STATUS_LINE_KEY, _get_entry(entries, STATUS_LINE_KEY), program, status_options, messages
    )
    if not has_plugin_rows:
        status_shim = parse_shim_command(get_command(parse_settings(source), STATUS_LINE_KEY))
        if status_shim and not parse_shim_command(get_command(entries, SUBAGENT_LINE_KEY)):  # a new command
            options = structs.replace(options, ascii_only=status_shim.options.ascii)
        return _add_shim(source, SUBAGENT_LINE_KEY, _get_entry(entries, SUBAGENT_LINE_KEY), program, options, messages)
    if SHIM_PROGRAM in get_command(inherited, SUBAGENT_LINE_KEY):
        messages.append(f"Another settings file still has {SUBAGENT_LINE_KEY}: run `ctxlens-tui install` to remove it.")
    if source and parse_shim_command(get_command(file.settings, SUBAGENT_LINE_KEY)):
        messages.append(
            f"Subagent rows now come from the plugin, so {SUBAGENT_LINE_KEY} no longer runs {SHIM_PROGRAM}."
        )
        return _restore_entry(source, file, SUBAGENT_LINE_KEY, inherited)
    return source


def _has_installed_rows(settings: values.JsonDict, inherited: values.JsonDict) -> bool:
    """Return whether an earlier install saved `--rows`, in either command of `settings` or else of `inherited`."""
    for entries in (settings, inherited):
        if shims := [shim for key in STATUS_LINE_KEYS if (shim := parse_shim_command(get_command(entries, key)))]:
            return any(shim.options.rows for shim in shims)
    return False


def _explain_kept_subagent_line(file: SettingsFile, entries: values.JsonDict, *, has_rows: bool) -> str:
    """Return why `subagentStatusLine` must run the shim although the plugin could replace it, or "" if it need not."""
    command = get_command(file.settings, SUBAGENT_LINE_KEY)
    original = file.settings if _is_first_install(file) else _read_original_settings(file)
    if SHIM_PROGRAM in command and (
        _is_custom_shim_command(command) or SHIM_PROGRAM in get_command(original, SUBAGENT_LINE_KEY)
    ):
        return "you wrote it: remove it by hand, and the plugin takes over"
    if has_rows and _is_custom_shim_command(get_command(entries, STATUS_LINE_KEY)):
        return f"--rows cannot be saved in a {STATUS_LINE_KEY} command of your own"
    return ""


def _add_shim(
    source: str | None, key: str, entry: values.JsonDict, program: str, options: InstallOptions, messages: list[str]
) -> str | None:
    """Return `source` with `key` running the shim, which wraps any other command in `entry`. Append to `messages`."""
    command = get_command({key: entry}, key)
    if _is_custom_shim_command(command):
        messages.append(f"Did not change {key}: it already runs {SHIM_PROGRAM} in a command of your own.")
        return source
    shim = parse_shim_command(command)
    shim_options = shim.options if shim else Options(["--wrap", command] if command else [])
    options.update_shim_options(shim_options, key)
    if shim_options.wrap:
        messages.append(f"Your own {key} stays: {shim_options.wrap}")
    return _set_command(source, key, entry, build_shim_command(program, shim_options))


def _get_editable_text(source: str | None) -> str:
    """Return `source`, or an empty JSON object if it is None or blank."""
    return source if source and source.strip("\ufeff \t\r\n") else "{}\n"


def _set_command(source: str | None, key: str, entry: values.JsonDict, command: str) -> str:
    """Return `source` with `key` running `command`. If it had no command, copy the other fields of `entry` too."""
    source = _get_editable_text(source)
    settings = parse_settings(source)
    if get_command(settings, key) == command:
        return source
    if _get_entry(settings, key):
        return set_member(source, (key, "command"), command)
    return set_member(
        source, (key,), values.parse_dict(settings.get(key)) | entry | {"type": "command", "command": command}
    )


def _configure_plugin(
    source: str, file: SettingsFile, app_paths: AppPaths, enable: bool | None, messages: list[str]
) -> str:
    """Return `source` with the plugin added or removed, and write its files if added. Append to `messages`.

    If `enable` is None, add the plugin unless an earlier install opted out.
    """
    if _is_plugin_omitted(file, enable):
        messages.append("The plugin is not installed, so there is no /ctxlens. `--plugin` adds it.")
        return source if _is_first_install(file) else _remove_plugin(source, file, app_paths)
    try:
        if plugin.write_files(app_paths, find_program(HOOK_PROGRAM)):
            messages.append(f"The plugin is in {app_paths.plugin_directory}.")
    except OSError as error:
        raise SetupError(
            f"cannot write {app_paths.plugin_directory}: {text.describe_error(error)}. Nothing was changed"
        ) from None
    return plugin.add_entries(source, app_paths, force_enable=bool(enable))


def _write_with_backup(
    file: SettingsFile, app_paths: AppPaths, source: str | None, inherited: values.JsonDict, *, is_project: bool
) -> list[str]:
    """Back up `file` as it is without ctxlens, then write `source` to it. Return the messages to print."""
    try:
        original_text = file.text if _is_first_install(file) else _build_uninstalled_text(file, app_paths, inherited)
        messages = _add_exclude_rule(file.path) if is_project else []
        file.write_backup(original_text)
        file.replace_content(source)
    except OSError as error:
        raise SetupError(
            f"cannot write {error.filename or file.path}: {text.describe_error(error)}. Nothing was changed"
        ) from None
    return messages if original_text is None else [*messages, f"Backup: {file.backup_path}"]


def _build_uninstalled_text(file: SettingsFile, app_paths: AppPaths, inherited: values.JsonDict) -> str | None:
    """Return the text of `file` without ctxlens, or None if the file should not exist.

    This is the backup, byte for byte, unless the user has changed a setting since the install.
    """
    original = _read_original_settings(file)
    source = _remove_plugin(file.text or "", file, app_paths)
    for key in STATUS_LINE_KEYS:
        source = _restore_entry(source, file, key, inherited)
    if source == (file.text or ""):
        return file.text
    matches_backup = file.has_backup and repr(parse_settings(source)) == repr(original)
    return file.read_backup() if matches_backup else source


def _restore_entry(source: str, file: SettingsFile, key: str, inherited: values.JsonDict) -> str:
    """Return `source` with `key` as it was before the install, if it runs the shim in `file`."""
    shim = parse_shim_command(get_command(file.settings, key))
    if shim is None:
        return source
    original = _read_original_settings(file)
    is_inherited = _is_inherited_command(file, key, shim.options.wrap, original, inherited)
    return _remove_shim(source, key, "" if is_inherited else shim.options.wrap, original)


def _read_original_settings(file: SettingsFile) -> values.JsonDict:
    return parse_settings(file.read_backup())


def _is_inherited_command(
    file: SettingsFile, key: str, wrapped_command: str, original: values.JsonDict, inherited: values.JsonDict
) -> bool:
    """Return whether an install copied `wrapped_command` into a project's `file` from a lower-precedence file.

    That file may have changed since, so the commands are compared only if there is no backup.
    """
    if not file.path.endswith(LOCAL_SETTINGS_FILE) or _get_entry(original, key):
        return False
    inherited_command = get_command(inherited, key)
    shim = parse_shim_command(inherited_command)
    return file.has_backup or wrapped_command == (shim.options.wrap if shim else inherited_command)


def _remove_plugin(source: str, file: SettingsFile, app_paths: AppPaths) -> str:
    if file.has_plugin_opt_out:  # no install wrote the plugin's entries, so any that exist are the user's
        return source
    return plugin.restore_entries(source, _read_original_settings(file), app_paths, was_installed=file.has_backup)


def _remove_shim(source: str, key: str, wrapped_command: str, original: values.JsonDict) -> str:
    """Return `source` with the shim in `key` replaced by `wrapped_command`, or by the value in `original`."""
    original_command = get_command(original, key)
    original_shim = parse_shim_command(original_command)
    if original_shim and original_shim.options.wrap == wrapped_command:
        return set_member(source, (key, "command"), original_command)
    if wrapped_command:
        return set_member(source, (key, "command"), wrapped_command)
    if key in original and not _get_entry(original, key):
        return set_member(source, (key,), original[key])
    return remove_member(source, (key,))


def _add_exclude_rule(settings_path: str) -> list[str]:
    """Make git ignore `settings_path`, which will contain a machine-specific path. Return the messages to print.

    Raise SetupError if git already tracks the file.
    """
    exclude_path = _find_exclude_file(settings_path)
    if exclude_path is None:
        return []
    if _run_git(settings_path, "ls-files", "--error-unmatch", settings_path) is not None:
        raise SetupError(
            f"git tracks {settings_path}, and the command contains a path on this machine. "
            "Untrack it with `git rm --cached`, or install without --project"
        )
    if _run_git(settings_path, "check-ignore", settings_path) is not None:
        return []
    rules = read_small_file(exclude_path) if os.path.exists(exclude_path) else b""
    os.makedirs(os.path.dirname(exclude_path), exist_ok=True)
    replace_file(exclude_path, EXCLUDE_RULE + rules, permissions_from=exclude_path)
    return [f"Git now ignores that file, through {exclude_path}."]


def _remove_unused_exclude_rule(settings_path: str) -> list[str]:
    """Remove EXCLUDE_RULE, unless a local settings file still needs it. Return the messages to print."""
    exclude_path = _find_exclude_file(settings_path)
    if not exclude_path or not os.path.exists(exclude_path):
        return []
    rules = read_small_file(exclude_path)
    if EXCLUDE_RULE not in rules:
        return []
    if os.path.lexists(settings_path) or _is_exclude_rule_needed(settings_path):
        return [
            f"Git still ignores .claude/settings.local.json, through {exclude_path}, because such a file still exists."
        ]
    replace_file(exclude_path, rules.replace(EXCLUDE_RULE, b""), permissions_from=exclude_path)
    return []


def _is_exclude_rule_needed(settings_path: str) -> bool:
    """Return True if any worktree of the repository has an untracked match of EXCLUDE_PATTERN, or if git fails."""
    listing = _run_git(settings_path, "worktree", "list", "--porcelain")
    if listing is None:
        return True
    roots = (line.removeprefix("worktree ") for line in listing.splitlines() if line.startswith("worktree "))
    worktrees = {root for root in roots if os.path.exists(os.path.join(root, ".git"))}
    worktrees.add(_get_project_directory(settings_path))
    pathspec = f":(glob){EXCLUDE_PATTERN}"
    return any(_run_git(settings_path, "-C", root, "ls-files", "--others", pathspec) != "" for root in worktrees)


def _find_exclude_file(settings_path: str) -> str | None:
    """Return the path of the repository's `info/exclude`, or None if `settings_path` is not in a repository."""
    git_path = _run_git(settings_path, "rev-parse", "--git-path", "info/exclude")
    return git_path and os.path.realpath(os.path.join(_get_project_directory(settings_path), git_path))


def _get_project_directory(settings_path: str) -> str:
    return os.path.dirname(os.path.dirname(settings_path))


def _run_git(settings_path: str, *arguments: str) -> str | None:
    """Run git in the project of `settings_path`. Return its stdout, or None if it fails, as outside a repository."""
    command = ["git", "-c", "core.fsmonitor=", "-C", _get_project_directory(settings_path), *arguments]
    try:
        result = subprocess.run(command, capture_output=True, timeout=GIT_TIMEOUT_SECONDS, check=True)
    except OSError, subprocess.SubprocessError:
        return None
    return os.fsdecode(result.stdout).strip()
