"""Write the plugin's files to the data directory, and edit the two settings that enable it."""

import json
import os
from collections.abc import Iterable
from importlib.resources import files
from zlib import crc32

from ctxlens_tui.app.install import client
from ctxlens_tui.app.install.settings_file import HOOK_PROGRAM, parse_settings, quote_program, remove_member, set_member
from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.storage.files import read_small_file, replace_file
from ctxlens_tui.feeds.storage.paths import AppPaths

NAME = "ctxlens"
DESCRIPTION = "Opens the ctxlens pane, records the exact auto-compact limit, and saves session history"
MARKETPLACES_KEY = "extraKnownMarketplaces"
ENABLED_PLUGINS_KEY = "enabledPlugins"
# The name of the plugin's member in each of those two objects.
MEMBER_NAMES = frozendict({MARKETPLACES_KEY: NAME, ENABLED_PLUGINS_KEY: f"{NAME}@{NAME}"})
MODULE_PATH = os.path.join(NAME, "hooks", "register.js")
HOOK_TIMEOUT_SECONDS = 5


def build_files(hook_program: str) -> dict[str, str]:
    """Return the content of each plugin file, keyed by its path relative to the plugin directory."""
    scripts = {
        os.path.join(NAME, "hooks", file.name): file.read_text("utf-8").replace('"@PROGRAM@"', json.dumps(hook_program))
        for file in sorted(files("ctxlens_tui.app.plugin").iterdir(), key=lambda file: file.name)
        if file.name.endswith(".js")
    }
    key_hook_script = scripts.pop(os.path.join(NAME, "hooks", "key_hook.js"))
    if client.query_version() >= client.KEY_HOOK_VERSION:
        scripts[os.path.join(NAME, "hooks", "keys.js")] = key_hook_script
    # `exit 0` is valid in both sh and PowerShell, and stops Claude Code from reporting a deleted `hook_program`.
    command = f"{quote_program(hook_program)} catch-up; exit 0"
    catch_up_hooks = [{"hooks": [{"type": "command", "command": command, "timeout": HOOK_TIMEOUT_SECONDS}]}]
    version = f"1.0.{crc32(''.join(scripts.values()).encode())}"  # Claude Code may cache a plugin by its version
    documents = {
        os.path.join(".claude-plugin", "marketplace.json"): {
            "name": NAME,
            "owner": {"name": NAME},
            "plugins": [{"name": NAME, "source": f"./{NAME}"}],
        },
        os.path.join(NAME, ".claude-plugin", "plugin.json"): {
            "name": NAME,
            "version": version,
            "description": DESCRIPTION,
        },
        os.path.join(NAME, "hooks", "hooks.json"): {
            "modules": ["./register.js"],
            "hooks": {"SessionStart": catch_up_hooks, "SessionEnd": catch_up_hooks},
        },
    }
    return scripts | {path: json.dumps(document, indent=2) + "\n" for path, document in documents.items()}


def write_files(app_paths: AppPaths, hook_program: str) -> bool:
    """Write the plugin files that are missing or outdated, and return whether there were any. May raise OSError."""
    outdated = {
        relative_path: content
        for relative_path, content in build_files(hook_program).items()
        if read_file(app_paths.plugin_directory, relative_path) != content
    }
    for relative_path, content in outdated.items():
        app_paths.create_directory(app_paths.plugin_directory)
        path = os.path.join(app_paths.plugin_directory, relative_path)
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        replace_file(path, content.encode())
    return bool(outdated)


def read_file(directory: str, relative_path: str) -> str:
    """Return the text of a plugin file, or "" if it cannot be read."""
    try:
        return read_small_file(os.path.join(directory, relative_path)).decode(errors="replace")
    except OSError:
        return ""


def get_directory(settings: values.JsonDict) -> str:
    """Return the path of the plugin's marketplace in `settings`, or "" if there is none."""
    source = values.parse_dict(values.parse_dict(settings.get(MARKETPLACES_KEY)).get(NAME)).get("source")
    return values.parse_string(values.parse_dict(source).get("path"))


def get_enabled_state(settings: values.JsonDict) -> object:
    """Return the plugin's value in `enabledPlugins`: True, False if the user disabled it, or None if it is unset."""
    return values.parse_dict(settings.get(ENABLED_PLUGINS_KEY)).get(MEMBER_NAMES[ENABLED_PLUGINS_KEY])


def is_enabled(settings_files: Iterable[values.JsonDict]) -> bool:
    """Return whether the plugin is enabled by `settings_files`, which are in descending order of precedence."""
    return bool(next((state for state in map(get_enabled_state, settings_files) if state is not None), False))


def add_entries(source: str, app_paths: AppPaths, *, force_enable: bool) -> str:
    """Return `source` with the plugin's entries. A plugin that the user disabled stays so, unless `force_enable`."""
    entries: values.JsonDict = {
        MARKETPLACES_KEY: {"source": {"source": "directory", "path": app_paths.plugin_directory}}
    }
    if force_enable or get_enabled_state(parse_settings(source)) is None:
        entries[ENABLED_PLUGINS_KEY] = True
    for key, value in entries.items():
        current = parse_settings(source).get(key)
        if not isinstance(current, dict):
            source = set_member(source, (key,), {MEMBER_NAMES[key]: value})
        elif current.get(MEMBER_NAMES[key]) != value:
            source = set_member(source, (key, MEMBER_NAMES[key]), value)
    return source


def restore_entries(source: str, original: values.JsonDict, app_paths: AppPaths, *, was_installed: bool) -> str:
    """Return `source` with the plugin's two entries as they are in `original`. Entries that the user wrote are kept.

    `was_installed` is True if an install is known to have enabled the plugin in this file.
    """
    settings = parse_settings(source)
    if NAME in values.parse_dict(settings.get(MARKETPLACES_KEY)):
        if not _is_plugin_directory(get_directory(settings), app_paths):
            return source
        source = _restore_member(source, MARKETPLACES_KEY, original)
    elif not was_installed:
        return source
    had_entry = MEMBER_NAMES[ENABLED_PLUGINS_KEY] in values.parse_dict(original.get(ENABLED_PLUGINS_KEY))
    if had_entry and get_enabled_state(settings) is not True:  # an install only writes True, so the user set this
        return source
    return _restore_member(source, ENABLED_PLUGINS_KEY, original)


def _is_plugin_directory(path: str, app_paths: AppPaths) -> bool:
    """Return whether an install wrote `path`, possibly under another data directory or on another machine."""
    if path == app_paths.plugin_directory or path.replace("\\", "/").endswith("/ctxlens-tui/plugin"):
        return True
    return os.path.isabs(path) and HOOK_PROGRAM in read_file(path, MODULE_PATH)


def _restore_member(source: str, key: str, original: values.JsonDict) -> str:
    """Restore the plugin's member of the object `key`. Remove the object if it was added only for that member."""
    member = MEMBER_NAMES[key]
    current = values.parse_dict(parse_settings(source).get(key))
    previous = values.parse_dict(original.get(key))
    if member not in current:
        return source
    if member in previous:
        is_unchanged = repr(current[member]) == repr(previous[member])  # not `==`, because 1 == True
        return source if is_unchanged else set_member(source, (key, member), previous[member])
    if len(current) > 1:
        return remove_member(source, (key, member))
    if key in original and not previous:
        return set_member(source, (key,), original[key])
    return remove_member(source, (key,))
