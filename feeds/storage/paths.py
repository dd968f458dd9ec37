"""The paths of ctxlens's data directory, Claude Code's configuration directory and a project's git repository.

The shim imports this module, so it uses only built-in modules.
"""

import os
import sys
from zlib import crc32

from ctxlens_tui.feeds.storage.files import list_directory, read_small_file
lazy from ctxlens_tui.feeds.storage.profiles import choose_transcript

HASHED_STEM_PREFIX = "x-"  # of the file name of a session whose id is not safe as one
ARCHIVE_SEPARATOR = "-before-"  # in the name of a digest that was archived because its transcript lost requests


class AppPaths:
    def __init__(self, data_directory: str, claude_directory: str, desktop_directory: str = "") -> None:
        """Derive all paths. `desktop_directory` contains the desktop app's local sessions; "" excludes them."""
        self.data_directory = data_directory
        self.claude_directory = claude_directory
        self.desktop_directory = desktop_directory
        self.feeds_directory = os.path.join(data_directory, "feeds")
        self.digests_directory = os.path.join(data_directory, "digests")
        self.cache_directory = os.path.join(data_directory, "cache")
        self.config_path = os.path.join(data_directory, "config.toml")
        self.plugin_directory = os.path.join(data_directory, "plugin")
        self.profiles_directory = os.path.join(data_directory, "profiles")
        self.projects_directory = os.path.join(claude_directory, "projects")

    @classmethod
    def from_environment(cls) -> AppPaths:
        data_home = os.environ.get("XDG_DATA_HOME") or os.path.join("~", ".local", "share")
        data_directory = os.environ.get("CTXLENS_HOME") or os.path.join(data_home, "ctxlens-tui")
        claude_directory = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.join("~", ".claude")
        directories = (data_directory, claude_directory, _get_desktop_directory())
        return cls(*(os.path.abspath(os.path.expanduser(directory)) for directory in directories))

    def get_feed_path(self, session_id: str) -> str:
        return os.path.join(self.feeds_directory, sanitize_file_stem(session_id) + ".jsonl")

    def get_digest_path(self, session_id: str) -> str:
        return os.path.join(self.digests_directory, sanitize_file_stem(session_id) + ".jsonl")

    def find_transcript(self, session_id: str) -> str:
        """Search every project for the transcript of `session_id`. Return its path, or "" if there is none."""
        name = sanitize_file_stem(session_id) + ".jsonl"
        return choose_transcript(
            sorted(os.path.join(project.path, name) for project in list_directory(self.projects_directory))
        )

    def get_cache_path(self, name: str, suffix: str) -> str:
        return os.path.join(self.cache_directory, f"{sanitize_file_stem(name)}.{suffix}")

    def create_directory(self, directory: str) -> None:
        """Create `directory`, a subdirectory of the data directory, with mode 0700."""
        if not os.path.isdir(directory):
            os.makedirs(self.data_directory, 0o700, exist_ok=True)
            os.makedirs(directory, 0o700, exist_ok=True)


def _get_desktop_directory() -> str:
    by_platform = {
        "darwin": "~/Library/Application Support",
        "win32": os.environ.get("APPDATA") or "~/AppData/Roaming",
    }
    application_data = by_platform.get(sys.platform) or os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    return os.path.join(application_data, "Claude", "local-agent-mode-sessions")


def get_archived_session_id(digest_name: str) -> str:
    """Return the session id in the name of an archived digest, or "" if `digest_name` is not such a name."""
    session_id, separator, tag = digest_name.partition(ARCHIVE_SEPARATOR)
    is_valid_tag = tag.startswith("damage") or (len(tag) >= 8 and not tag[:8].strip("0123456789abcdef"))
    return session_id if separator and is_valid_tag else ""


def sanitize_file_stem(name: str) -> str:
    """Return `name` if it is safe as a file name, otherwise a deterministic hash of it."""
    if len(name) <= 128 and name.isascii() and name.replace("-", "").replace("_", "").isalnum():
        return name
    data = name.encode(errors="replace")
    return f"{HASHED_STEM_PREFIX}{crc32(data):08x}{crc32(data[::-1]):08x}"


CLAUDE_WORKTREES_SEGMENT = "/.claude/worktrees/"
BARE_DIRECTORY = ".bare"  # the conventional name of a bare repository whose worktrees are its siblings


def normalize_directory(path: str) -> str:
    """Return `path` without a trailing separator. A Windows path gets an uppercase drive letter and backslashes."""
    if path[1:2] == ":" and path[0].isalpha():
        path = path[0].upper() + path[1:].replace("/", "\\")
        return path.rstrip("\\") if len(path) > len("C:\\") else path
    return path.rstrip("/") or path


def sanitize_local_path(path: str) -> str:
    """Return `path`, or "" if it contains NUL or is a Windows network path. Paths in a feed are untrusted."""
    return "" if "\0" in path or path.replace("\\", "/").startswith("//") else path


def find_repository(directory: str) -> tuple[str, str]:
    """Return the repository of `directory` and its path relative to the worktree root, from the current file system.

    Return `(directory, "")` if it is not in a repository.
    """
    directory = normalize_directory(directory)
    parent_checkout, is_claude_worktree, relative_path = directory.replace("\\", "/").partition(
        CLAUDE_WORKTREES_SEGMENT
    )
    if is_claude_worktree:  # recognizable from the path even after the worktree is removed
        return find_repository(directory[: len(parent_checkout)])[0], relative_path.partition("/")[2]
    root = _find_worktree_root(directory) if os.path.isabs(sanitize_local_path(directory)) else ""
    if not root:
        return directory, ""
    return normalize_directory(_find_main_checkout(root)), directory[len(root) :].replace("\\", "/").strip("/")


def _find_worktree_root(directory: str) -> str:
    """Return the nearest worktree root at or above `directory`, or "" if there is none.

    The search stops below the home directory, so that a dotfiles repository does not contain every project.
    """
    home, root = os.path.expanduser("~"), directory
    while not any(os.path.exists(os.path.join(root, marker)) for marker in (".git", f"{BARE_DIRECTORY}/HEAD")):
        parent = os.path.dirname(root)
        if parent in (root, home):
            return ""
        root = parent
    return root


def _find_main_checkout(root: str) -> str:
    """Return the main checkout of the worktree at `root`, or `root` if it is not a linked worktree.

    The `.git` file of a linked worktree contains the path `GIT_DIRECTORY/worktrees/NAME`.
    """
    try:
        gitdir = read_small_file(os.path.join(root, ".git")).decode().removeprefix("gitdir:").strip()
    except OSError, ValueError:
        return root
    parent = os.path.dirname(os.path.normpath(os.path.join(root, gitdir.replace("\\", "/"))))
    if os.path.basename(parent) != "worktrees":
        return root
    git_directory = os.path.dirname(parent)
    return os.path.dirname(git_directory) if os.path.basename(git_directory).startswith(".") else git_directory
