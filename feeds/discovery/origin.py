"""Identify the process, terminal pane and project that a feed's last payload came from."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.readers.source import SessionSource, is_process_running
from ctxlens_tui.feeds.storage import feed_format, tail
from ctxlens_tui.feeds.storage.files import list_jsonl_files, read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths

MAX_EXAMINED_FEEDS = 100
TAIL_SIZES_BYTES = (2**14, 8 * 2**20)  # tried in order until the tail contains a complete record


class TerminalHost(StrEnum):
    """A terminal emulator or multiplexer that has panes."""

    TMUX = "tmux"
    ZELLIJ = "zellij"
    SCREEN = "GNU screen"
    WEZTERM = "WezTerm"
    KITTY = "kitty"
    ITERM = "iTerm2"
    WINDOWS_TERMINAL = "Windows Terminal"


class TerminalPane(Struct, frozen=True):
    host: TerminalHost
    server: str  # pane ids are unique only within one server
    pane_id: str

    def has_same_server(self, other: TerminalPane) -> bool:
        """Return whether `other` has the same host and server. An unknown server matches any."""
        return self.host is other.host and (self.server == other.server or not (self.server and other.server))


class PayloadOrigin(Struct, frozen=True):
    session_id: str
    at: float
    process_id: str
    pane: TerminalPane | None
    project: str
    transcript_path: str


class PaneVariables(Struct):
    """The names of the environment variables that identify a host's server and pane."""

    server: str
    pane: str


MULTIPLEXERS = (TerminalHost.TMUX, TerminalHost.ZELLIJ, TerminalHost.SCREEN)
# In order of detection. Multiplexers come first, because they run inside the terminal emulators.
PANE_VARIABLES = frozendict(
    {
        TerminalHost.TMUX: PaneVariables("TMUX", "TMUX_PANE"),
        TerminalHost.ZELLIJ: PaneVariables("ZELLIJ_SESSION_NAME", "ZELLIJ_PANE_ID"),
        TerminalHost.SCREEN: PaneVariables("STY", "WINDOW"),
        TerminalHost.WEZTERM: PaneVariables("WEZTERM_UNIX_SOCKET", "WEZTERM_PANE"),
        TerminalHost.KITTY: PaneVariables("KITTY_PID", "KITTY_WINDOW_ID"),
        TerminalHost.ITERM: PaneVariables("", "ITERM_SESSION_ID"),
        TerminalHost.WINDOWS_TERMINAL: PaneVariables("", "WT_SESSION"),
    }
)


def parse_terminal_pane(env: Mapping[str, object]) -> TerminalPane | None:
    """Return the pane that the environment variables `env` identify, or None if there is none."""
    for host, names in PANE_VARIABLES.items():
        server = values.parse_string(env.get(names.server))
        pane_id = values.parse_string(env.get(names.pane))
        if host is TerminalHost.TMUX and (
            server or pane_id
        ):  # a key binding sets no pane id, which means the active pane
            # Drop the tmux session id from `server`, because panes can move between sessions.
            return TerminalPane(host, server.rpartition(",")[0], pane_id)
        if pane_id and (server or host not in MULTIPLEXERS):
            return TerminalPane(host, server, pane_id.rpartition(":")[2] if host is TerminalHost.ITERM else pane_id)
    return None


def read_last_record(feed_path: str) -> feed_format.FeedRecord | None:
    """Return the last record of the feed at `feed_path`, or None if it has none or is unreadable.

    A tick or an engine record has a partial payload. It is replaced by the session's last full payload in the tail.
    """
    for tail_bytes in TAIL_SIZES_BYTES:
        try:
            lines, _ = tail.read_to_end(feed_path, tail.find_position_near_end(feed_path, tail_bytes))
            records = filter(None, map(feed_format.decode_record, reversed(lines)))
            if last := next(records, None):
                if not last.has_reading:
                    reading = next((record for record in records if record.has_reading), last)
                    if reading.session_id == last.session_id:
                        last.payload = reading.payload
                return last
        except OSError, tail.FileReplacedError, feed_format.NewerFormatError:
            break
    return None


def read_origin(feed_path: str) -> PayloadOrigin | None:
    """Return the origin of the feed's last record, or None if it has none or is unreadable."""
    last = read_last_record(feed_path)
    return get_origin(last) if last else None


def get_origin(record: feed_format.FeedRecord) -> PayloadOrigin:
    return PayloadOrigin(
        session_id=record.session_id,
        at=record.at or 0,
        process_id=values.parse_string(record.env.get("CLAUDE_PID")),
        pane=parse_terminal_pane(record.env),
        project=record.project,
        transcript_path=values.parse_string(record.payload.get("transcript_path")),
    )


def is_superseded(app_paths: AppPaths, source: SessionSource) -> bool:
    """Return whether the process of `source` has started a later session, as it does on `/clear`."""
    origin, signature = read_origin(source.feed or ""), read_signature(source.feed)
    if (
        source.is_external
        or origin is None
        or signature is None
        or not is_process_running(origin.process_id, origin.at)
    ):
        return False
    others = _read_origins_since(app_paths, signature.modified_at)
    return any(other.process_id == origin.process_id and other.at > origin.at for other in others)


def _read_origins_since(app_paths: AppPaths, since: float) -> list[PayloadOrigin]:
    """Return the origins of the newest feeds that were modified at or after `since`."""
    feeds = list_jsonl_files(app_paths.feeds_directory)
    paths = [file.path for file in feeds if file.signature.modified_at >= since]
    return list(filter(None, map(read_origin, paths[-MAX_EXAMINED_FEEDS:])))
