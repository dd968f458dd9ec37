"""Format numbers, times, paths and untrusted text for display, and style, measure and truncate terminal output."""

import os
import time
lazy import re
lazy from unicodedata import category, east_asian_width

SPARKLINE_BLOCKS = "▁▂▃▄▅▆▇█"
ESCAPE_SEQUENCE_PATTERN = r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)"  # CSI or OSC


def format_tokens(count: float) -> str:
    """Format a token count as `950`, `45.9k`, `910k` or `1.0M`."""
    if abs(count) < 999.5:
        return f"{count:.0f}"
    if abs(count) < 99_950:
        return f"{count / 1000:.1f}k"
    if abs(count) < 999_500:
        return f"{count / 1000:.0f}k"
    return f"{count / 1_000_000:.1f}M"


def format_token_delta(delta: float) -> str:
    """Format a signed token count, such as `+1.2k` or `-300`."""
    return ("+" if delta >= 0 else "") + format_tokens(delta)


def compute_percent(part: float, total: float = 1) -> int:
    """Return `part` as a whole percentage of `total`. Halves round up, as in Claude Code."""
    return int(100 * part / total + 0.5)


def format_dollars(usd: float | None) -> str:
    """Format `usd` as `$1,234.56` or `<$0.01`. Return "" for None."""
    if usd is None:
        return ""
    return "<$0.01" if 0 < usd < 0.005 else f"${usd:,.2f}"


def format_duration(seconds: float, *, approximate: bool = False) -> str:
    """Format `seconds` as `45s`, `12m`, `1h`, `2h05m` or `3d`. `approximate` omits the minutes after hours."""
    minutes, hours = int(seconds // 60), int(seconds // 3600)
    if minutes < 1:
        return f"{max(0, int(seconds))}s"
    if hours < 1:
        return f"{minutes}m"
    if hours < 48:
        return f"{hours}h{minutes % 60:02}m" if minutes % 60 and not approximate else f"{hours}h"
    return f"{hours // 24}d"


def format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e3:.0f} kB" if byte_count < 999_500 else f"{byte_count / 1e6:,.1f} MB"


def format_time(timestamp: float, now: float | None = None) -> str:
    """Format `timestamp` as local time, with the date if it is on a different day from `now`."""
    local_time = time.localtime(timestamp)
    is_same_day = now is None or local_time[:3] == time.localtime(now)[:3]
    return time.strftime("%H:%M" if is_same_day else "%b %d %H:%M", local_time)


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Format `count` with its noun, such as `1 turn` or `1,200 turns`. `plural` defaults to `noun` plus "s"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def format_capped_turns(turn_count: int) -> str:
    """Format `turn_count`, capped at `99+`."""
    return "99+" if turn_count > 99 else str(turn_count)


def compute_peaks(series: tuple[int, ...], width: int) -> tuple[int, ...]:
    """Reduce `series` to at most `width` buckets, and return the maximum of each."""
    count = len(series)
    if count <= width:
        return series
    return tuple(max(series[count * column // width : count * (column + 1) // width]) for column in range(width))


def render_sparkline(series: tuple[int, ...], width: int, maximum: int | None = None) -> str:
    """Render `series` in at most `width` block characters, scaled to `maximum` or to its peak if that is higher."""
    samples = compute_peaks(series, width)
    maximum = max((maximum or 1, *samples))
    return "".join(SPARKLINE_BLOCKS[min(7, 8 * value // maximum)] for value in samples)


def sanitize_line(text: str) -> str:
    """Return `text` as one line, without terminal escape sequences or control characters."""
    if text.isprintable():
        return text
    text = re.sub(ESCAPE_SEQUENCE_PATTERN, "", text)
    return "".join(char if char.isprintable() else " " if char.isspace() else "" for char in text)


def collapse_home(path: str) -> str:
    """Replace the user's home directory at the start of `path` with `~`."""
    home = os.path.expanduser("~").rstrip("/\\")
    is_inside = home and path.startswith(home) and path[len(home) : len(home) + 1] in ("", "/", "\\")
    return "~" + path[len(home) :] if is_inside else path


def get_base_name(path: str) -> str:
    """Return the last component of a POSIX or Windows path."""
    return path.replace("\\", "/").rstrip("/").rpartition("/")[2]


def describe_error(error: Exception) -> str:
    """Return the OS error text or the exception's class name. The exception's message could quote user data."""
    return error.strerror.lower() if isinstance(error, OSError) and error.strerror else type(error).__name__


def format_relative_date(timestamp: float, now: float) -> str:
    """Format `timestamp` as `12m ago`, `Mar 3`, or `Mar 2025` if it is in another year and at least 120 days old."""
    if now - timestamp < 86_400:
        return "just now" if now - timestamp < 60 else f"{format_duration(now - timestamp, approximate=True)} ago"
    local_time = time.localtime(timestamp)
    if local_time.tm_year == time.localtime(now).tm_year or now - timestamp < 120 * 86_400:
        return f"{time.strftime('%b', local_time)} {local_time.tm_mday}"
    return time.strftime("%b %Y", local_time)


def format_cents(usd: float) -> str:
    """Format `usd` in cents below one dollar, where two decimals are too coarse, and otherwise in dollars."""
    if usd < 0.0095:
        return f"{100 * usd:.1f}¢"
    return f"{100 * usd:.0f}¢" if usd < 0.995 else format_dollars(usd)


RED, GREEN, YELLOW, BLUE, PURPLE, CYAN, GRAY = "31", "32", "33", "34", "35", "36", "90"
RESET = "\x1b[0m"

_ASCII_REPLACEMENTS = {
    "·": "|", "≈": "~", "→": "->", "×": "x", "…": "~", "🎫": "tok", "💰": "", "⏱": "", "🚦": "steer ", "🔒": "lock ",
    "▁": "_", "▂": ".", "▃": "-", "▄": "-", "▅": "=", "▆": "=", "▇": "#", "█": "#",
}  # fmt: skip


def apply_style(text: str, colour: str = "", link: str = "") -> str:
    """Wrap `text` in the SGR code `colour`, unless NO_COLOR is set, and in an OSC 8 hyperlink to `link`."""
    if colour and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{colour}m{text}{RESET}"
    return f"\x1b]8;;{link}\x07{text}\x1b]8;;\x07" if link else text


def convert_to_ascii(text: str) -> str:
    """Replace the line's symbols with ASCII equivalents, and any other non-ASCII character with `?`."""
    return text.translate(str.maketrans(_ASCII_REPLACEMENTS)).encode("ascii", "replace").decode()


def measure_width(text: str) -> int:
    """Return the width of `text` in terminal cells."""
    if text.replace("·", "").isascii():  # the default line takes this path, and avoids importing unicodedata
        return len(text)
    return sum(map(_measure_character, text))


def truncate_to_width(text: str, width: int) -> str:
    """Truncate `text` to `width` cells, ending with an ellipsis if anything was removed."""
    if measure_width(text) <= width:
        return text
    text = text[:width]
    while text and measure_width(text) >= width:
        text = text[:-1]
    return text + "…" if width > 0 else text


def _measure_character(character: str) -> int:
    if category(character) in ("Mn", "Me"):  # combining marks
        return 0
    return 2 if east_asian_width(character) in ("W", "F") else 1
