"""The text panels: warnings and notes, the contents view's heading and findings, and session details."""

from itertools import batched, zip_longest

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.outline import Outline
from ctxlens_tui.feeds.analysis.snapshot import CountSource, Snapshot
from ctxlens_tui.feeds.messages import notes, phrases
from ctxlens_tui.widgets.layout import BLANK_ROW, GUTTER_WIDTH, Block, Panel, Priority, ViewModel, accumulate_blocks
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    measure_width,
    render_definition,
    render_heading,
    render_paragraph,
)

TOKENS_WIDTH = 7
NAME_WIDTH = 14
MIN_DETAIL_COLUMN_WIDTH = 64
FULL_WIDTH_DETAILS = ("session", "transcript", "feed")  # listed last, and the first to be omitted
TITLE_DETAILS = ("name", "model", "project", "cost")  # also in the title bar, so other fields take precedence
EXACT_COUNT_HINT = "marks an estimate: press r for exact token counts"


class NotesPanel(Panel[ViewModel]):
    """The errors and warnings of a session."""

    def __init__(self, *, include_all: bool = False) -> None:
        """If `include_all` is true, also explain the figures and labels that other views only mark."""
        super().__init__()
        self._include_all = include_all

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        snapshot, blocks = view_model.snapshot, []
        for note in snapshot.notes:
            message = notes.format_note(note)
            if note.kind in notes.WARNING_NOTE_KINDS:
                blocks.append(Block(Priority.REQUIRED, render_paragraph(message, width, StyleRole.WARNING)))
            elif self._include_all:
                blocks.append(Block(Priority.REQUIRED, render_definition(notes.NOTE_MARKER, message, width, 2)))
        if self._include_all and snapshot.count_source == CountSource.ESTIMATE and snapshot.cursor_index is None:
            blocks.append(Block(Priority.NORMAL, render_definition("≈", EXACT_COUNT_HINT, width, 2)))
        return accumulate_blocks(Block(Priority.LOW, BLANK_ROW.lines if blocks else []), *blocks)


class ContentsHeading(Panel[ViewModel]):
    """The heading above the contents table."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        outline = view_model.snapshot.outline
        summaries = _format_outline_summaries(view_model.snapshot, outline) if outline else ()
        return [Block(Priority.REQUIRED, [render_heading("contents", summaries, width)])]


class FindingsPanel(Panel[ViewModel]):
    """The possible token savings, below the contents table."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        snapshot = view_model.snapshot
        if not snapshot.outline or snapshot.outline.query.filter_text or snapshot.outline.query.turn_only:
            return []
        findings = [
            render_definition(text.format_tokens(finding.tokens), notes.format_finding(finding), width, TOKENS_WIDTH)
            for finding in snapshot.findings
        ]
        first_lines = [render_heading("suggestions", (), width), *findings[0]] if findings else []
        other_blocks = (Block(Priority.LOW, lines) for lines in findings[1:])
        return accumulate_blocks(Block(Priority.NORMAL, first_lines), *other_blocks)


class DetailsPanel(Panel[ViewModel]):
    """The remaining payload fields, in as many columns as fit, and the paths of the session's files."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        details = phrases.build_detail_rows(view_model.snapshot)
        if "cost" in details:
            details["cost"] = notes.format_marked_cost(view_model.snapshot)
        column_count = max(1, width // MIN_DETAIL_COLUMN_WIDTH)
        blocks = []
        if next_costs := details.pop("next", ""):  # first, because no other view has these costs
            blocks.append(Block(Priority.HIGH, render_definition("next", next_costs, width, NAME_WIDTH)))
        for names in batched((name for name in details if name not in FULL_WIDTH_DETAILS), column_count, strict=False):
            priority = Priority.NORMAL if all(name in TITLE_DETAILS for name in names) else Priority.HIGH
            fields = {name: details[name] for name in names}
            blocks.append(Block(priority, _render_side_by_side(fields, width // column_count, width)))
        for name in filter(details.__contains__, FULL_WIDTH_DETAILS):
            blocks.append(Block(Priority.LOW, render_definition(name, details[name], width, NAME_WIDTH)))
        return accumulate_blocks(*blocks)


def _render_side_by_side(fields: dict[str, str], column_width: int, width: int) -> list[Line]:
    """Return `fields` as adjacent definitions, each `column_width` cells wide, in a panel of `width` cells."""
    text_width = column_width if column_width == width else column_width - GUTTER_WIDTH
    columns = [render_definition(name, value, text_width, NAME_WIDTH) for name, value in fields.items()]
    return [
        [span for cell in cells for span in (*cell, Span(" " * (column_width - measure_width(cell))))]
        for cells in zip_longest(*columns, fillvalue=list[Span]())
    ]


def _format_outline_summaries(snapshot: Snapshot, outline: Outline) -> phrases.Variants:
    query, items = outline.query, text.format_count(outline.item_count, "item")
    if not (query.turn_only or query.filter_text):
        return phrases.join_parts(*phrases.format_window_heading(snapshot), items), *phrases.format_window_heading(
            snapshot
        )
    prefix = f"turn {snapshot.turn_number} added" if query.turn_only and snapshot.turn_number else "matching"
    total = f"{prefix} {text.format_tokens(outline.tokens)}"
    quoted_query = query.filter_text and f'"{query.filter_text}"'
    return phrases.join_parts(total, items, quoted_query), phrases.join_parts(total, quoted_query)
