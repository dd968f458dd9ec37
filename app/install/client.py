"""Find the version of the installed Claude Code."""

import shutil

from ctxlens_tui.app.shim import child
from ctxlens_tui.feeds.payload.window import parse_client_version

VERSION_TIMEOUT_SECONDS = 10
# The first version in which a plugin can draw agent rows, and which warns that `subagentStatusLine` is deprecated.
AGENT_ROWS_VERSION = (2, 1, 326)
# The oldest version that is known to have the event `ui.key`. One that lacks it refuses a module that names it.
KEY_HOOK_VERSION = (2, 1, 359)


def query_version() -> tuple[int, ...]:
    """Return the version that `claude --version` prints, or () if it fails."""
    try:
        process = child.start_process([shutil.which("claude") or "claude", "--version"])
    except OSError:
        return ()
    stdout, exit_code = child.wait_for_process(process, VERSION_TIMEOUT_SECONDS)
    return parse_client_version(stdout.decode(errors="replace").strip()) if exit_code == 0 else ()


def format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
