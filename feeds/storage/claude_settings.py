"""Locate and read Claude Code's settings files in order of precedence."""

import os
import sys

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.storage.files import read_small_file
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.values import JsonDict

MANAGED_SCOPE, LOCAL_SCOPE, PROJECT_SCOPE, USER_SCOPE = "managed", "local", "project", "user"
MANAGED_DIRECTORY = {"win32": "C:\\Program Files\\ClaudeCode", "darwin": "/Library/Application Support/ClaudeCode"}.get(
    sys.platform, "/etc/claude-code"
)
LOCAL_SETTINGS_FILE = os.path.join(".claude", "settings.local.json")


class ClaudeSettings:
    """The settings files that apply to one project."""

    def __init__(self, app_paths: AppPaths, project: str) -> None:
        self.by_path = {path: read_settings(path) for path in list_settings_paths(app_paths, project)}

    @classmethod
    def from_files(cls, by_path: dict[str, JsonDict]) -> ClaudeSettings:
        """Build an instance from `by_path`, which maps each path to its settings, highest precedence first."""
        settings = object.__new__(cls)
        settings.by_path = by_path
        return settings

    @property
    def files(self) -> list[JsonDict]:
        """The contents of the non-empty files, highest precedence first."""
        return list(filter(None, self.by_path.values()))

    def get(self, key: str) -> object:
        """Return the non-null value of `key` with the highest precedence, or None."""
        return next((settings[key] for settings in self.files if settings.get(key) is not None), None)

    def get_env_variables(self, names: tuple[str, ...]) -> JsonDict:
        """Return the effective value of each variable in `names` that an `env` block sets."""
        blocks = [values.parse_dict(settings.get("env")) for settings in reversed(self.files)]
        return {name: str(block[name]) for block in blocks for name in names if name in block}


def get_user_settings_path(app_paths: AppPaths) -> str:
    return os.path.join(app_paths.claude_directory, "settings.json")


def get_local_settings_path(project: str) -> str:
    return os.path.join(find_repository_root(project) or project, LOCAL_SETTINGS_FILE)


def list_settings_paths(app_paths: AppPaths, project: str) -> dict[str, str]:
    """Return a mapping from each settings file's path to its scope, highest precedence first."""
    paths = dict.fromkeys(
        [*_list_managed_drop_ins(), os.path.join(MANAGED_DIRECTORY, "managed-settings.json")], MANAGED_SCOPE
    )
    if project:
        paths |= dict.fromkeys(
            [get_local_settings_path(project), os.path.join(project, LOCAL_SETTINGS_FILE)], LOCAL_SCOPE
        )
        paths[os.path.join(project, ".claude", "settings.json")] = PROJECT_SCOPE
    return paths | {get_user_settings_path(app_paths): USER_SCOPE}


def _list_managed_drop_ins() -> list[str]:
    """Return the paths of the managed drop-in files, highest precedence first."""
    directory = os.path.join(MANAGED_DIRECTORY, "managed-settings.d")
    try:
        names = [name for name in os.listdir(directory) if name.endswith(".json") and not name.startswith(".")]
    except OSError:
        return []
    return [os.path.join(directory, name) for name in sorted(names, reverse=True)]


def find_repository_root(directory: str) -> str:
    """Return the root of the main checkout of the git repository that contains `directory`, or "" if there is none."""
    while not os.path.exists(git_path := os.path.join(directory, ".git")):
        if os.path.dirname(directory) == directory:
            return ""
        directory = os.path.dirname(directory)
    try:
        gitdir = read_small_file(git_path).decode().removeprefix("gitdir:").strip().replace("\\", "/")
    except OSError, ValueError:
        return directory
    main_checkout, is_worktree, _ = gitdir.rpartition("/.git/worktrees/")
    return os.path.normpath(os.path.join(directory, main_checkout)) if is_worktree else directory


def read_settings(path: str) -> JsonDict:
    """Return the settings in `path`. A missing or invalid file is empty, as it is for Claude Code."""
    try:
        return values.parse_dict(values.parse_json(read_small_file(path).decode()))
    except OSError, ValueError:
        return {}


def is_malformed_settings_file(path: str) -> bool:
    """Return whether `path` has content that is not a JSON object. A blank or unreadable file is not malformed."""
    try:
        content = read_small_file(path).decode()
        return bool(content.strip("\ufeff \t\r\n")) and not isinstance(values.parse_json(content), dict)
    except (OSError, ValueError) as error:
        return isinstance(error, ValueError)
