"""Formatting that all reports share: JSON, CSV, text tables, and Markdown with home directories redacted."""

import io
import os
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
lazy import csv

import msgspec

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.text import measure_width

USER_PLACEHOLDER, PROJECT_PLACEHOLDER = "USER", "PROJECT"

_SEPARATOR = r"[/\\]{1,4}+"  # JSON doubles a backslash, and a UNC path starts with two
_PATH_START, _NAME_END = r"(?<![\w.~/\\-])(?:[A-Za-z]:|(?:\.\.[/\\]){0,16}\.\.)?", r"(?![\w-]|\.\w)"
_NAME = r"""[^\s/\\:*?"<>|,;()]++"""
_NAME_WITH_SPACES = rf"""{_NAME}(?: {_NAME}){{1,3}}(?=[/\\"]|\Z)"""
# Parent directories are allowed for mounts such as /mnt/c/Users, /var/home and //wsl$/Ubuntu/home.
_HOME_PATTERN = re.compile(
    rf"{_PATH_START}{_SEPARATOR}(?:(?:var/)?root{_NAME_END}|(?:[^\s/\\]{{1,64}}+{_SEPARATOR}){{0,4}}?"
    rf"(?:home{_SEPARATOR}(?P<unix>{_NAME})|(?:Users|(?<=:[/\\])(?i:users)){_SEPARATOR}"
    rf"(?P<other>{_NAME_WITH_SPACES}|{_NAME})))"
)
# Claude Code names a project's directory after its path, with each non-alphanumeric character replaced by a dash.
_ENCODED_PATH_PATTERN = re.compile(r"(?<![\w-])(?:[A-Za-z]-)?-[A-Za-z0-9-]++")
_ENCODED_HOME_PATTERN = re.compile(r"-(?:home|[Uu]sers)-.|^-root(?:-|$)")

type JsonObject = dict[str, object]
type TableRows = Sequence[Sequence[str]]


def redact_home(content: str) -> str:
    """Replace every home directory in `content` with `~`, and this machine's user name in other paths."""
    user_home = os.path.expanduser("~").rstrip("/\\")
    if user_home:
        home_pattern = _SEPARATOR.join(map(re.escape, re.split(r"[/\\]", user_home)))
        content = re.sub(rf"(?<![\w.~-]){home_pattern}{_NAME_END}", "~", content)
    encoded_home = re.sub(r"[^A-Za-z0-9]", "-", user_home)

    def redact_encoded_path(match: re.Match[str]) -> str:
        has_home = _ENCODED_HOME_PATTERN.search(match[0]) or (user_home and f"{encoded_home}-" in f"{match[0]}-")
        return PROJECT_PLACEHOLDER if has_home else match[0]

    user_names = {text.get_base_name(user_home), *find_user_names([content])}
    content = _HOME_PATTERN.sub("~", content)
    content = _ENCODED_PATH_PATTERN.sub(redact_encoded_path, content)
    return redact_user_names(content, user_names)


def find_user_names(paths: Iterable[str]) -> set[str]:
    """Return the user names of the home directories in `paths`."""
    matches = (match for path in paths for match in _HOME_PATTERN.finditer(path))
    return {name for match in matches if (name := match["unix"] or match["other"])}


def redact_user_names(content: str, user_names: Iterable[str]) -> str:
    """Replace each of `user_names` where it is a component of a path, or all of `content`.

    Other text is not changed, because a user name can be an ordinary word, such as `agent`.
    """
    for name in map(re.escape, sorted(filter(None, user_names))):
        pattern = rf"\A{name}(?=\Z| \(| · )|(?<=[/\\~]){name}{_NAME_END}|(?<![\w.-]){name}(?=[/\\])"
        content = re.sub(pattern, USER_PLACEHOLDER, content)
    return content


def format_json(value: object) -> str:
    """Return `value` as indented JSON that is safe to print to a terminal."""
    output = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    if not output.isascii():
        # JSON allows unescaped C1 control characters, but a terminal may interpret them.
        output = re.sub("[\x80-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", output)
    return output + "\n"


def format_csv(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(headers)
    writer.writerows(map(_format_csv_cell, row) for row in rows)
    return output.getvalue()


def _format_csv_cell(value: object) -> object:
    """Round a float to six decimals, and escape a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str):
        value = text.sanitize_line(value)
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    return value


def format_text_table(rows: TableRows, alignments: str) -> str:
    """Return `rows` as aligned columns. `alignments` has `<` (left) or `>` (right) for each column."""
    rows = [[text.sanitize_line(cell) for cell in row] for row in rows]
    widths = [max(map(measure_width, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(_pad_cell, row, widths, alignments, strict=False)).rstrip() + "\n" for row in rows)


def _pad_cell(cell: str, width: int, alignment: str) -> str:
    padding = " " * (width - measure_width(cell))
    return cell + padding if alignment == "<" else padding + cell


def format_markdown_table(headers: Sequence[str], rows: TableRows, alignments: str) -> str:
    """Return a table with `rows` redacted and escaped. `alignments` has `<` (left) or `>` (right) for each column."""
    delimiter_row = ["---" if alignment == "<" else "---:" for alignment in alignments]
    escaped_rows = [[escape_markdown(cell) for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in (headers, delimiter_row, *escaped_rows))


def escape_markdown(content: str) -> str:
    """Return `content` as one line, with home directories redacted and Markdown syntax escaped."""
    return re.sub(r"[\\`*_\[\]<>|#~&!@$]|:(?=//)", r"\\\g<0>", redact_home(text.sanitize_line(content)))


def format_markdown_code(content: str) -> str:
    """Return `content` as a redacted code block. It is indented, not fenced, so that `content` cannot close it."""
    return f"    {redact_home(text.sanitize_line(content))}"


def format_iso_time(timestamp: float | None) -> str | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
