"""Converts Textual's terminal output to frames: rows of styled text that the plugin draws in Claude Code's pane."""

import json
import re
from functools import lru_cache

import msgspec
from msgspec import Struct
from rich.color import Color
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.geometry import Size
from textual.strip import Strip

# Claude Code unmounts an element tree whose JSON exceeds 100,000 UTF-16 code units.
MAX_TREE_LENGTH = 95_000
ELEMENT_LENGTH = len('{"type":"Text","props":{"wrap":"clip"},"children":[]},')
# At this size, unstyled text is within MAX_TREE_LENGTH even if every cell takes two code units.
MAX_SIZE = Size(320, 120)

_CURSOR_POSITION = re.compile(r"\x1b\[(\d+);(\d+)H")
_OPERATING_SYSTEM_COMMAND = re.compile(r"\x1b\].*?(?:\x07|\x1b\\)")
_STYLED_TEXT = re.compile(r"(?:\x1b\[([\d;]*)m)?([^\x1b]*)")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1a\x1c-\x1f\x7f-\x9f]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class TextStyle(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The props of Claude Code's `Text` element."""

    color: str | None = None
    background_color: str | None = None
    weight: str | None = None
    dim_color: bool = False
    italic: bool = False
    underline: bool = False
    inverse: bool = False

    @property
    def is_visible_on_spaces(self) -> bool:
        return bool(self.background_color or self.underline or self.inverse)


class TextRun(Struct, array_like=True):
    text: str
    style: TextStyle | None = None  # None is drawn as a string, without an element


class Frame(Struct, tag="frame"):
    rows: list[list[TextRun]]
    background: str | None
    handles_escape: bool  # if False, the plugin leaves Escape to Claude Code, which returns to the prompt


class EncodedRow(Struct):
    runs: list[TextRun]
    tree_length: int  # an upper bound of the length of its elements as JSON


class ScreenBuffer:
    """The screen that results from Textual's output, in which every update starts with a cursor position."""

    def __init__(self, size: Size) -> None:
        self._size = size
        self._strips = [Strip.blank(size.width)] * size.height
        self._encoded_rows: dict[int, EncodedRow] = {}  # by row index, until the row changes
        self._background: str | None = None

    def resize(self, size: Size) -> None:
        """Crop or pad the screen to `size`. It keeps its content, so that it does not flicker before the redraw."""
        strips = [*self._strips, *[Strip.blank(0)] * size.height][: size.height]
        self._size, self._strips = size, [strip.adjust_cell_length(size.width) for strip in strips]
        self._encoded_rows.clear()

    def apply_output(self, output: str) -> None:
        _, *fields = _CURSOR_POSITION.split(_OPERATING_SYSTEM_COMMAND.sub("", output))
        for row, column, content in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
            x, y, strip = int(column) - 1, int(row) - 1, _parse_strip(content)
            if strip.cell_length and x < self._size.width and y < self._size.height:
                previous = self._strips[y]
                parts = (previous.crop(0, x), strip, previous.crop(x + strip.cell_length))
                self._strips[y] = Strip.join(parts).crop(0, self._size.width)
                self._encoded_rows.pop(y, None)

    def build_rows(self, background: str | None) -> list[list[TextRun]]:
        """Return the rows to draw on `background`. Above MAX_TREE_LENGTH, the longest rows lose their styles."""
        if background != self._background:
            self._background, self._encoded_rows = background, {}
        for y, strip in enumerate(self._strips):
            if y not in self._encoded_rows:
                self._encoded_rows[y] = _encode_row(_merge_segments(strip, background))
        rows = [self._encoded_rows[y] for y in range(len(self._strips))]
        excess_length = sum(row.tree_length for row in rows) - MAX_TREE_LENGTH
        for y, row in sorted(enumerate(rows), key=lambda item: -item[1].tree_length):
            if excess_length <= 0:
                break
            color = next((run.style.color for run in row.runs if run.style), None)
            plain_text = "".join(run.text for run in row.runs)[: self._size.width]  # limits zero-width characters
            rows[y] = _encode_row([TextRun(plain_text, TextStyle(color))])
            excess_length -= row.tree_length - rows[y].tree_length
        return [row.runs for row in rows]


def format_color(color: Color | None) -> str | None:
    """Return `color` in hexadecimal, or None for the terminal's default."""
    return None if color is None or color.is_default else color.get_truecolor().hex


def _parse_strip(content: str) -> Strip:
    """Parse `content`, whose style is reset after every segment. Drop control characters, which the client refuses."""
    content = _SURROGATE.sub("\ufffd", _CONTROL_CHARACTER.sub("", content))
    return Strip([Segment(text, _parse_style(codes)) for codes, text in _STYLED_TEXT.findall(content) if text])


@lru_cache(maxsize=4096)
def _parse_style(codes: str) -> Style:
    spans = Text.from_ansi(f"\x1b[{codes}m ").spans
    return spans[0].style if spans and isinstance(spans[0].style, Style) else Style.null()


@lru_cache(maxsize=4096)
def _convert_style(style: Style, background: str | None) -> TextStyle:
    background_color = format_color(style.bgcolor)
    return TextStyle(
        color=format_color(style.color),
        background_color=None if background_color == background else background_color,
        weight="bold" if style.bold else None,
        dim_color=bool(style.dim),
        italic=bool(style.italic),
        underline=bool(style.underline),
        inverse=bool(style.reverse),
    )


def _merge_segments(strip: Strip, background: str | None) -> list[TextRun]:
    """Return `strip` as few runs: spaces on `background` join the previous run, and trailing ones are omitted."""
    runs: list[TextRun] = []
    for segment in strip:
        style = _convert_style(segment.style or Style.null(), background)
        previous = runs[-1] if runs else None
        if not (segment.text.strip(" ") or style.is_visible_on_spaces):
            if previous and not (previous.style and previous.style.is_visible_on_spaces):
                previous.text += segment.text
            else:
                runs.append(TextRun(segment.text))
        elif previous and previous.style == style:
            previous.text += segment.text
        else:
            runs.append(TextRun(segment.text, style))
    if runs and not (runs[-1].style and runs[-1].style.is_visible_on_spaces):
        runs[-1].text = runs[-1].text.rstrip(" ") or " "  # a row without text would have no height
    return runs


def _encode_row(runs: list[TextRun]) -> EncodedRow:
    text_length = sum(len(json.dumps(run.text, ensure_ascii=False).encode("utf-16-le")) // 2 + 1 for run in runs)
    style_length = sum(ELEMENT_LENGTH + len(msgspec.json.encode(run.style)) for run in runs if run.style)
    return EncodedRow(runs, ELEMENT_LENGTH + text_length + style_length)
