"""Lines of styled text and horizontal bars, measured in terminal cells, and their styles in the current theme.

Text is never parsed as markup, so a user's text is displayed literally.
"""

import textwrap
from collections.abc import Iterable, Sequence
from enum import Enum, StrEnum, auto
from functools import lru_cache

from msgspec import Struct
from rich.cells import cell_len, set_cell_size
from rich.color import Color as RichColor
from rich.segment import Segment
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.app import App
from textual.color import Color
from textual.strip import Strip

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.transcript.labels import Kind

BAR_GLYPH = "▆"  # shorter than a cell, so that bars on adjacent rows do not touch
HALF_BAR_GLYPH = "▖"
TRACK_GLYPH = "░"
BUFFER_GLYPH = "╱"
SWATCH_GLYPH = "■"


class StyleRole(StrEnum):
    """The semantic colours, other than those of `Kind`. Each has exactly one meaning."""

    PLAIN = "plain"
    STRONG = "strong"
    MUTED = "muted"
    FAINT = "faint"
    TRACK = "track"
    INVERSE = "inverse"
    WARNING = "warning"  # needs action soon
    ERROR = "error"  # needs action now, or has failed
    SUCCESS = "good"
    MISS = "miss"
    UNRECORDED = "unrecorded"
    CACHE_READ = "cache read"
    CACHE_WRITTEN = "cache written"
    FAN = "fan"  # the range band of a fan chart
    FAN_LINE = "fan line"


type Colour = StyleRole | Kind
URGENCY_ROLES = (StyleRole.STRONG, StyleRole.WARNING, StyleRole.ERROR)  # indexed by urgency


class Span(Struct, frozen=True, gc=False):
    """A string with one style."""

    text: str
    colour: Colour = StyleRole.PLAIN
    background: Colour | None = None
    is_faded: bool = False


type Line = list[Span]


class BarSegment(Struct, frozen=True):
    """One coloured part of a stacked bar."""

    amount: float
    colour: Colour


def render_muted(string: str) -> Span:
    return Span(string, StyleRole.MUTED)


def render_strong(string: str) -> Span:
    return Span(string, StyleRole.STRONG)


def measure_width(line: Line) -> int:
    """Return the width of `line` in cells."""
    return sum(cell_len(span.text) for span in line)


def truncate_end(string: str, width: int) -> str:
    """Return `string` without control characters, cut to `width` cells with a trailing ellipsis if it is wider."""
    string = text.sanitize_line(string)
    if cell_len(string) <= width:
        return string
    return set_cell_size(string, width - 1) + "…" if width > 0 else ""


def truncate_middle(string: str, width: int) -> str:
    """Return `string` cut to `width` cells, preserving the suffix that distinguishes paths and commands."""
    string = text.sanitize_line(string)
    if cell_len(string) <= width or width < 8:
        return truncate_end(string, width)
    prefix_width = 0 if "/" in string and " " not in string else width // 2
    suffix = set_cell_size(string[::-1], width - prefix_width - 1)[::-1]
    return f"{set_cell_size(string, prefix_width)}…{suffix}"


def align_left(string: str, width: int) -> str:
    """Return `string` truncated, or padded on the right, to exactly `width` cells."""
    string = truncate_end(string, width)
    return string + " " * (width - cell_len(string))


def align_right(string: str, width: int) -> str:
    """Return `string` truncated, or padded on the left, to exactly `width` cells."""
    string = truncate_end(string, width)
    return " " * (width - cell_len(string)) + string


def select_fitting(candidates: Sequence[str], width: int) -> str:
    """Return the first of `candidates` that fits in `width` cells, or else the last one, truncated."""
    if not candidates:
        return ""
    return truncate_end(next((string for string in candidates if cell_len(string) <= width), candidates[-1]), width)


def render_justified(start: Span, end: Span, width: int) -> Line:
    """Return a line with `start` left-aligned and `end` right-aligned. `start` is truncated first."""
    suffix = truncate_end(end.text, width)
    if suffix:
        suffix = " " + suffix
    return [Span(align_left(start.text, width - cell_len(suffix)), start.colour), Span(suffix, end.colour)]


def render_heading(title: str, summaries: Sequence[str], width: int, colour: Colour = StyleRole.STRONG) -> Line:
    """Return a section heading: `title`, a horizontal rule, and the first of `summaries` that fits."""
    available_width = width - len(title) - 1
    summary = select_fitting(summaries, available_width)
    separator = " " if summary else ""
    rule = "─" * (available_width - cell_len(summary) - len(separator))
    return [render_muted(title + " "), Span(rule + separator if rule else "", StyleRole.FAINT), Span(summary, colour)]


def render_paragraph(string: str, width: int, colour: Colour = StyleRole.PLAIN) -> list[Line]:
    return [[Span(line, colour)] for line in wrap_text(string, width)]


def render_definition(
    term: str, definition: str, width: int, indent: int, colour: Colour = StyleRole.MUTED
) -> list[Line]:
    """Return `term`, with `definition` wrapped in a column that starts `indent` cells from the left."""
    lines = wrap_text(definition, width - indent)
    return [[Span(align_left("" if index else term, indent), colour), Span(line)] for index, line in enumerate(lines)]


def pack_lines(items: Sequence[Line], width: int, separator: str = "  ") -> list[Line]:
    """Pack `items` in order into lines of at most `width` cells. An item is never split."""
    lines: list[Line] = []
    for item in items:
        if lines and measure_width(lines[-1]) + len(separator) + measure_width(item) <= width:
            lines[-1] += [render_muted(separator), *item]
        else:
            lines.append(list(item))
    return lines


def wrap_text(string: str, width: int) -> list[str]:
    """Return the lines of `string` wrapped at `width`, or no lines if it is empty."""
    string = text.sanitize_line(string)
    if cell_len(string) > width:
        return textwrap.wrap(string, max(1, width), break_on_hyphens=False)
    return [string] if string else []


def render_error(component_name: str, error: Exception) -> Line:
    return [Span(f"{component_name} failed: {text.describe_error(error)}", StyleRole.ERROR)]


def render_bar(value: float, total: float, width: int, colour: Colour, *, show_track: bool = False) -> Line:
    """Return a bar of `width` cells for `value / total`. Any positive value is visible, and none overflows."""
    width = max(0, width)
    exact_width = min(width, width * value / total) if total else 0
    filled = BAR_GLYPH * round(exact_width)
    if not filled and exact_width > 0:
        filled = HALF_BAR_GLYPH
    empty_width = width - len(filled)
    return [
        Span(filled, colour),
        Span(BAR_GLYPH * empty_width, StyleRole.TRACK) if show_track else Span(" " * empty_width),
    ]


def render_segments(segments: Iterable[BarSegment], total: float, width: int, glyph: str = "█") -> Line:
    """Return consecutive `segments`, scaled so that `total` is `width` cells and clipped at `width`."""
    line: Line = []
    cumulative, start = 0.0, 0
    for segment in segments:
        cumulative += segment.amount
        end = min(width, round(width * cumulative / total)) if total else 0
        line.append(Span(glyph * (end - start), segment.colour))
        start = max(start, end)
    return line


def render_stacked_bar(segments: Iterable[BarSegment], total: float, width: int, limit: float | None = None) -> Line:
    """Return a bar of exactly `width` cells: `segments`, an empty track up to `limit`, then hatching."""
    line = render_segments(segments, total, width)
    used_width = measure_width(line)
    limit_column = width if limit is None else min(width, round(width * limit / total))
    free_width = max(0, limit_column - used_width)
    return [
        *line,
        Span(TRACK_GLYPH * free_width, StyleRole.TRACK, StyleRole.TRACK),
        Span(BUFFER_GLYPH * (width - used_width - free_width), StyleRole.FAINT, StyleRole.TRACK),
    ]


THEME_VARIABLES = ("background", "foreground", "text-warning", "text-error", "text-success")
OPACITIES = frozendict({StyleRole.MUTED: 0.64, StyleRole.FAINT: 0.28, StyleRole.TRACK: 0.1})
BOLD_ROLES = (StyleRole.STRONG, StyleRole.WARNING, StyleRole.ERROR)
# The VGA palette. Bits 0, 1 and 2 of a colour's number are red, green and blue.
ANSI_THEME = TerminalTheme(
    (0, 0, 0),
    (170, 170, 170),
    [(170 * (n & 1), 170 * (n >> 1 & 1), 170 * (n >> 2)) for n in range(8)],
    [(85 + 170 * (n & 1), 85 + 170 * (n >> 1 & 1), 85 + 170 * (n >> 2)) for n in range(8)],
)
ANSI_COLOUR_NAMES: frozendict[Colour, str] = frozendict(
    {
        StyleRole.WARNING: "bright_yellow",
        StyleRole.ERROR: "red",
        StyleRole.SUCCESS: "green",
        StyleRole.FAINT: "bright_black",
    }
)
FADED_OPACITY, CURSOR_OPACITY = 0.25, 0.14
FILL_GLYPHS = ("█", "▀", "▄", BAR_GLYPH, HALF_BAR_GLYPH, SWATCH_GLYPH)


class SeriesStyle(Struct, frozen=True):
    """The appearance of one data series at each colour depth."""

    dark_theme: str
    light_theme: str
    ansi: str
    texture: str  # the fill glyph in monochrome


# Red and yellow are reserved for errors and warnings. The fixed prefix is grey, as the user can barely change it.
SERIES_STYLES: frozendict[Colour, SeriesStyle] = frozendict(
    {
        Kind.SYSTEM_AND_TOOLS: SeriesStyle("#68738a", "#9aa3b5", "bright_black", "="),
        Kind.SYSTEM_PROMPT: SeriesStyle("#525b6e", "#7d8699", "white", "≡"),
        Kind.SYSTEM_TOOLS: SeriesStyle("#68738a", "#9aa3b5", "bright_black", "="),
        Kind.MCP_TOOLS: SeriesStyle("#8d7fae", "#8f7fb8", "white", "+"),
        Kind.CUSTOM_AGENTS: SeriesStyle("#6f938c", "#7aa69d", "bright_black", "~"),
        Kind.MEMORY_FILES: SeriesStyle("#a3afc7", "#66718a", "white", "%"),
        Kind.SKILLS: SeriesStyle("#5f82a6", "#86a8cc", "blue", "*"),
        Kind.UNATTRIBUTED: SeriesStyle("#5a5a5a", "#b5b5b5", "white", "?"),
        Kind.SUMMARY: SeriesStyle("#cbb8a3", "#9c8266", "bright_white", "§"),
        Kind.REMINDERS: SeriesStyle("#9a9c70", "#8f9152", "white", "-"),
        Kind.PROMPTS: SeriesStyle("#f0ece0", "#3d3a33", "bright_white", "@"),
        Kind.REPLIES: SeriesStyle("#a5e1f7", "#3aa5cf", "bright_cyan", "o"),
        Kind.THINKING: SeriesStyle("#b48cff", "#8250df", "magenta", "▒"),
        Kind.OTHER_CALLS: SeriesStyle("#42899c", "#23697a", "green", "x"),
        Kind.EDITS: SeriesStyle("#a4d65e", "#62981c", "bright_green", "▚"),
        Kind.AGENT_RESULTS: SeriesStyle("#f28fcf", "#cc4a9e", "bright_magenta", "#"),
        Kind.OTHER_RESULTS: SeriesStyle("#6b70e8", "#474cc2", "blue", "╬"),
        Kind.COMMAND_OUTPUT: SeriesStyle("#38cfb2", "#0f9e85", "cyan", "▓"),
        Kind.IMAGES: SeriesStyle("#dcc6ee", "#b48ed1", "white", "▞"),
        Kind.FILES_READ: SeriesStyle("#4fa3ff", "#1f78e0", "bright_blue", "█"),
        StyleRole.MISS: SeriesStyle("#e8957c", "#c4603f", "bright_red", "█"),
        StyleRole.UNRECORDED: SeriesStyle("#7d6f63", "#c2b3a6", "white", ":"),
        StyleRole.CACHE_READ: SeriesStyle("#3d5552", "#b9d1cc", "bright_black", "░"),
        StyleRole.CACHE_WRITTEN: SeriesStyle("#b9d9d2", "#3f6660", "white", "▓"),
        StyleRole.FAN: SeriesStyle("#262b36", "#cfd3dc", "bright_black", "·"),
        StyleRole.FAN_LINE: SeriesStyle("#4a5366", "#a4abbb", "white", "•"),
    }
)


class ColourDepth(Enum):
    FULL = auto()
    ANSI = auto()
    MONOCHROME = auto()


class Palette:
    """The styles of one theme at one colour depth."""

    def __init__(
        self, depth: ColourDepth, background: Color, foreground: Color, status_colours: dict[Colour, Color]
    ) -> None:
        self._depth = depth
        self._background = background
        self._foreground = foreground
        self._status_colours = status_colours
        self._base_style = Style(color=foreground.rich_color, bgcolor=background.rich_color)
        highlight = background.blend(foreground, CURSOR_OPACITY).rich_color
        self._cursor_style = Style(bgcolor=highlight) if depth is ColourDepth.FULL else Style(reverse=True)
        self._style_cache: dict[object, Style] = {}

    def render_strip(self, line: Line, width: int, *, is_cursor: bool = False) -> Strip:
        """Return `line` as a strip of exactly `width` cells, highlighted if `is_cursor`."""
        segments = [
            Segment(self._get_display_text(span), self._get_style(span, is_cursor)) for span in line if span.text
        ]
        return Strip(segments).adjust_cell_length(width, self._get_style(Span(""), is_cursor))

    def _get_display_text(self, span: Span) -> str:
        """Return the text of `span`. In monochrome, fill glyphs are replaced by the series' texture."""
        string = text.sanitize_line(span.text)
        if self._depth is not ColourDepth.MONOCHROME or not string:
            return string
        if span.colour is StyleRole.TRACK or string == TRACK_GLYPH:
            return "·" * len(string)
        series_style = SERIES_STYLES.get(span.background or span.colour) or SERIES_STYLES.get(span.colour)
        if series_style is None or string[0] not in FILL_GLYPHS:
            return string
        return ("·" if span.is_faded else series_style.texture) * len(string)

    def _get_style(self, span: Span, is_cursor: bool) -> Style:
        key = (span.colour, span.background, span.is_faded, is_cursor)
        if key not in self._style_cache:
            style = (
                self._build_full_colour_style(span)
                if self._depth is ColourDepth.FULL
                else self._build_limited_style(span)
            )
            if span.colour in BOLD_ROLES:
                style += Style(bold=True)
            if span.colour is StyleRole.INVERSE:
                style += Style(reverse=True, bold=True)
            self._style_cache[key] = self._base_style + style + (self._cursor_style if is_cursor else None)
        return self._style_cache[key]

    def _build_full_colour_style(self, span: Span) -> Style:
        background = self._resolve_colour(span.background, span).rich_color if span.background else None
        return Style(color=self._resolve_colour(span.colour, span).rich_color, bgcolor=background)

    def _resolve_colour(self, colour: Colour, span: Span) -> Color:
        if colour in SERIES_STYLES:
            series_style, is_dark = SERIES_STYLES[colour], self._background.brightness < 0.5
            resolved = Color.parse(series_style.dark_theme if is_dark else series_style.light_theme)
        else:
            opacity = OPACITIES.get(colour, 1) if isinstance(colour, StyleRole) else 1
            resolved = self._status_colours.get(colour) or self._background.blend(self._foreground, opacity)
        return self._background.blend(resolved, FADED_OPACITY) if span.is_faded else resolved

    def _build_limited_style(self, span: Span) -> Style:
        if self._depth is ColourDepth.MONOCHROME:
            return Style(dim=span.colour in (StyleRole.FAINT, StyleRole.TRACK) or None)
        if span.is_faded or span.colour is StyleRole.TRACK:
            return Style(color=self._resolve_ansi_colour(StyleRole.FAINT))
        return Style(
            color=self._resolve_ansi_colour(span.colour),
            bgcolor=self._resolve_ansi_colour(span.background) if span.background else None,
        )

    def _resolve_ansi_colour(self, colour: Colour) -> RichColor | None:
        name = SERIES_STYLES[colour].ansi if colour in SERIES_STYLES else ANSI_COLOUR_NAMES.get(colour)
        if name is None or self._background.ansi is not None:
            return RichColor.parse(name) if name else None
        # In a non-ANSI theme Textual substitutes named colours. ANSI_THEME's RGB values downgrade to the same names.
        return RichColor.from_triplet(RichColor.parse(name).get_truecolor(ANSI_THEME))


def get_palette(app: App[None]) -> Palette:
    variables = app.theme_variables
    is_ansi_only = app.console.color_system in ("standard", "windows")
    return _build_palette(app.no_color, is_ansi_only, *(variables[name] for name in THEME_VARIABLES))


@lru_cache(maxsize=8)
def _build_palette(no_colour: bool, is_ansi_only: bool, *theme_colours: str) -> Palette:
    background, foreground, warning, error, success = map(Color.parse, theme_colours)
    if no_colour:
        depth = ColourDepth.MONOCHROME
    elif is_ansi_only or background.ansi is not None:  # an ANSI theme's colours cannot be blended
        depth = ColourDepth.ANSI
    else:
        depth = ColourDepth.FULL
    return Palette(
        depth, background, foreground, {StyleRole.WARNING: warning, StyleRole.ERROR: error, StyleRole.SUCCESS: success}
    )
