"""The panels on the context window's contents: usage by kind, and the largest items."""

from msgspec import Struct

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.outline import OutlineRow
from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.feeds.messages import phrases
from ctxlens_tui.feeds.messages.kinds import format_kind
from ctxlens_tui.feeds.transcript.labels import Kind
from ctxlens_tui.feeds.transcript.records import MESSAGES
from ctxlens_tui.widgets.layout import Block, Panel, Priority, ViewModel
from ctxlens_tui.widgets.spans import (
    BUFFER_GLYPH,
    SWATCH_GLYPH,
    TRACK_GLYPH,
    URGENCY_ROLES,
    BarSegment,
    Colour,
    Line,
    Span,
    StyleRole,
    align_left,
    align_right,
    pack_lines,
    render_bar,
    render_heading,
    render_justified,
    render_muted,
    render_stacked_bar,
    truncate_middle,
)

TOKENS_WIDTH = 7
PERCENT_WIDTH = 5
# An entry has its own row if it reaches either fraction. The second applies while the window is nearly empty.
MIN_WINDOW_FRACTION = 0.01
MIN_USED_FRACTION = 0.05
MIN_LARGEST_ITEM_COUNT = 2
# The number of largest entries that a variant lists: its priority. Longer variants are LOW.
ROW_COUNTS = frozendict({3: Priority.HIGH, 4: Priority.HIGH, 5: Priority.NORMAL, 6: Priority.NORMAL})


class UsageEntry(Struct, frozen=True):
    """The token count of one message kind or category."""

    name: str
    tokens: int
    colour: Colour
    estimated: bool = False

    @property
    def formatted_tokens(self) -> str:
        return phrases.mark_estimated(text.format_tokens(self.tokens), self.estimated)


class WindowPanel(Panel[ViewModel]):
    """A stacked bar of the window, then as many rows of its breakdown as fit."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        snapshot = view_model.snapshot
        title = render_heading(
            "window",
            phrases.format_window_status(snapshot),
            width,
            URGENCY_ROLES[0 if snapshot.is_final else snapshot.urgency],
        )
        if snapshot.used is None or not snapshot.categories:
            return [Block(Priority.REQUIRED, [title])]
        renderer = BreakdownRenderer(snapshot, width)
        header = [title, renderer.render_usage_bar()]
        variants = [Block(Priority.REQUIRED, header), Block(Priority.REQUIRED, [*header, *renderer.render_legend()])]
        for count in range(min(ROW_COUNTS), max(*ROW_COUNTS, len(renderer.large_entries)) + 1):
            variants.append(Block(ROW_COUNTS.get(count, Priority.LOW), [*header, *renderer.render_rows(count)]))
        all_rows = renderer.render_rows(len(renderer.large_entries), with_other=True)
        variants.append(Block(Priority.LOW, [*header, *all_rows]))
        for footer in (renderer.render_small_categories(), renderer.render_free_space()):
            variants.append(Block(Priority.LOWEST, [*variants[-1].lines, *footer]))
        return variants


class BreakdownRenderer:
    """Renders the parts of `WindowPanel` for one snapshot and width."""

    def __init__(self, snapshot: Snapshot, width: int) -> None:
        self._snapshot, self._width = snapshot, width
        self._window_tokens = snapshot.limit.window if snapshot.limit else snapshot.used or 1
        self._kinds = [
            UsageEntry(format_kind(entry.kind), entry.tokens, entry.kind) for entry in snapshot.message_kinds
        ]
        self._categories = [
            UsageEntry(
                format_kind(category.label), category.tokens, _get_category_colour(category.name), category.estimated
            )
            for category in snapshot.categories
            if category.name != MESSAGES or not self._kinds
        ]
        self._entries = sorted((*self._kinds, *self._categories), key=lambda entry: -entry.tokens)
        self._min_row_tokens = min(MIN_WINDOW_FRACTION * self._window_tokens, MIN_USED_FRACTION * (snapshot.used or 0))
        self.large_entries = [entry for entry in self._entries if entry.tokens >= self._min_row_tokens]
        self._name_width = 22 if width >= 50 else 19

    def render_usage_bar(self) -> Line:
        limit, used = self._snapshot.limit, self._snapshot.used or 0
        segments = (BarSegment(entry.tokens, entry.kind) for entry in self._snapshot.kinds)
        return render_stacked_bar(
            segments, max(self._window_tokens, used), self._width, limit.tokens if limit else None
        )

    def render_legend(self) -> list[Line]:
        return pack_lines([self._render_legend_item(entry) for entry in self._entries[:4]], self._width)[:1]

    def render_rows(self, count: int, *, with_other: bool = False) -> list[Line]:
        """Return a row for each of the `count` largest entries, with the message kinds under their total."""
        listed = self.large_entries[:count]
        return [
            *self._render_message_rows(sum(entry in listed for entry in self._kinds), with_other=with_other),
            *(self._render_row(entry) for entry in self._categories if entry in listed),
        ]

    def render_small_categories(self) -> list[Line]:
        """Return the categories that are too small for a row, several per line."""
        small = (entry for entry in self._categories if entry not in self.large_entries)
        return pack_lines([self._render_legend_item(entry) for entry in small], self._width)

    def _render_message_rows(self, count: int, *, with_other: bool) -> list[Line]:
        """Return the messages' total, a row for each of the first `count` kinds, and optionally the remainder."""
        if not self._kinds:
            return []
        total = sum(entry.tokens for entry in self._kinds)
        if not count:
            return [self._render_row(UsageEntry(MESSAGES, total, self._kinds[0].colour))]
        entries = self._kinds[:count]
        other_tokens = total - sum(entry.tokens for entry in entries)
        if with_other and other_tokens >= self._min_row_tokens:
            entries.append(UsageEntry("other", other_tokens, StyleRole.FAINT))
        total_row = render_justified(
            Span(MESSAGES), Span(align_right(text.format_tokens(total), TOKENS_WIDTH)), self._width - PERCENT_WIDTH
        )
        return [[*total_row, self._render_percent(total)], *(self._render_row(entry, "  ") for entry in entries)]

    def _render_row(self, entry: UsageEntry, indent: str = "") -> Line:
        bar_width = self._width - self._name_width - TOKENS_WIDTH - PERCENT_WIDTH
        short_name = entry.name.replace(" tool ", " ").replace(" prompt + ", " + ")
        name = entry.name if len(indent + entry.name) < self._name_width else short_name
        return [
            Span(align_left(indent + name, self._name_width)),
            *render_bar(entry.tokens, self._entries[0].tokens, bar_width, entry.colour),
            Span(align_right(entry.formatted_tokens, TOKENS_WIDTH)),
            self._render_percent(entry.tokens),
        ]

    def _render_percent(self, tokens: int) -> Span:
        return render_muted(align_right(self._format_percent(tokens), PERCENT_WIDTH))

    def _format_percent(self, tokens: int) -> str:
        percent = f"{min(100, text.compute_percent(tokens, self._window_tokens))}%"
        return percent.replace("0%", "<1%") if 200 * tokens < self._window_tokens else percent

    def _render_legend_item(self, entry: UsageEntry, glyph: str = SWATCH_GLYPH) -> Line:
        return [Span(glyph, entry.colour), render_muted(f" {entry.name} {entry.formatted_tokens}")]

    def render_free_space(self) -> list[Line]:
        """Return a line that labels the bar's empty track and hatching."""
        limit, free_tokens = self._snapshot.limit, self._snapshot.headroom.tokens
        if limit is None or free_tokens is None:
            return []
        free = UsageEntry("free", free_tokens, StyleRole.FAINT, limit.is_approximate)
        items = [self._render_legend_item(free, TRACK_GLYPH)]
        if buffer_tokens := self._snapshot.buffer_tokens:
            # A limit that is far below the window is not explained by Claude Code's reserve.
            name = "auto-compact buffer" if buffer_tokens < limit.tokens else "past the limit"
            buffer = UsageEntry(name, buffer_tokens, StyleRole.FAINT, limit.is_approximate)
            items.append(self._render_legend_item(buffer, BUFFER_GLYPH))
        return pack_lines(items, self._width)


class LargestItemsPanel(Panel[ViewModel]):
    """The largest messages in the window, displayed only on a large screen."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        items = view_model.snapshot.largest_items
        rows, variants = [_render_item_row(item, width) for item in items], []
        for count in range(min(MIN_LARGEST_ITEM_COUNT, len(items)) or 1, len(items) + 1):
            total = f"{text.format_tokens(sum(item.tokens for item in items[:count]))} total"
            variants.append(
                Block(Priority.LOWEST, [[], render_heading("largest items", [total], width), *rows[:count]])
            )
        return variants


def _get_category_colour(category: str) -> Kind:
    """Return the colour of `category`. MESSAGES is listed only if there is no transcript to split it by kind."""
    return Kind.UNATTRIBUTED if category == MESSAGES else Kind(category)


def _render_item_row(item: OutlineRow, width: int) -> Line:
    turn, label_width = f"turn {item.turn}" if item.turn else "", width - 19
    label = align_left(truncate_middle(item.label, label_width), label_width)
    return [
        Span(f"{SWATCH_GLYPH} ", item.kind),
        Span(label),
        render_muted(align_right(turn, 10)),
        Span(align_right(text.format_tokens(item.tokens), 7)),
    ]
