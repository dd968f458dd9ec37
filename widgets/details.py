"""The content of the detail screen for an item, a cache miss or a compaction, and the pager that displays it."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import ClassVar

from msgspec import Struct
from rich.cells import cell_len
from textual.binding import Binding, BindingType

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.messages import notes, phrases
from ctxlens_tui.feeds.messages.kinds import format_kind
from ctxlens_tui.feeds.messages.units import describe_cost, format_cost
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.session.inspection import (
    CompactionInspection,
    CompactionReport,
    CompactionReportRow,
    Inspection,
    ItemInspection,
    MissInspection,
)
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.transcript.labels import Kind
from ctxlens_tui.widgets.layout import Canvas
from ctxlens_tui.widgets.spans import (
    SWATCH_GLYPH,
    Line,
    Span,
    StyleRole,
    align_left,
    align_right,
    pack_lines,
    render_definition,
    render_heading,
    render_muted,
    render_paragraph,
    truncate_middle,
)

MAX_LOOKBEHIND_ROWS = 50  # bounds the text that is wrapped again to scroll up within one very long line
ROWS_PER_WHEEL_EVENT = 3
FIELD_LABEL_WIDTH = 9
MAX_SUBJECT_LENGTH = 4000
MIN_TEXT_LENGTH_FOR_SIZE = 1000
MAX_SECTION_ROWS = 12
MAX_OVERFLOW_ROWS = 500  # the dropped items beyond MAX_SECTION_ROWS are listed after the summary
MAX_LEGEND_KINDS = 6
MIN_WIDTH_FOR_TURN_COLUMN = 50
TRANSCRIPT_DELETED_MESSAGE = "The transcript was deleted. Its figures were saved, but not its text."
DIFF_ROLES = frozendict({"+": StyleRole.STRONG, "-": StyleRole.MUTED, "@": StyleRole.INVERSE})


class DetailContent(Struct):
    """The content of a detail screen: styled lines, followed by plain text of any length."""

    title: str
    header_lines: list[Line]
    text: str = ""


class Pager(Canvas, can_focus=True):
    """Scrolls through header lines and then a text of any length. Only the visible rows are wrapped.

    A row's position is its character offset in the text or, if negative, its index from the end of the header lines.
    """

    DEFAULT_CSS = "Pager { height: 1fr; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move(1)", "scroll", key_display="↑↓"),
        Binding("up,k", "move(-1)", show=False),
        Binding("pagedown,space", "page(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("g,home", "go_to_start", show=False),
        Binding("G,end", "go_to_end", "end"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._header_lines: list[Line] = []
        self._text = ""
        self._width, self._height = 1, 1
        self._top_position: int | None = None  # the position of the first visible row

    def set_content(self, header_lines: list[Line], text: str, width: int, height: int) -> None:
        """Replace the content and its size, preserving the scroll position."""
        self._header_lines, self._text = header_lines, text
        self._width, self._height = max(2, width), max(1, height)
        first_position = -len(header_lines)
        self._draw_from(first_position if self._top_position is None else max(self._top_position, first_position))

    def action_move(self, row_offset: int) -> None:
        position = self._top_position or 0
        for _ in range(abs(row_offset)):
            position = self._find_next_row(position) if row_offset > 0 else self._find_previous_row(position)
        self._draw_from(position)

    def action_page(self, page_offset: int) -> None:
        self.action_move(page_offset * max(1, self._height - 1))

    def action_go_to_start(self) -> None:
        self._draw_from(-len(self._header_lines))

    def action_go_to_end(self) -> None:
        self._draw_from(len(self._text))

    def on_mouse_scroll_down(self) -> None:
        self.action_move(ROWS_PER_WHEEL_EVENT)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-ROWS_PER_WHEEL_EVENT)

    def _draw_from(self, position: int) -> None:
        """Draw the rows from `position`, or from an earlier one if the rest of the text does not fill the height."""
        positions = [position]
        while len(positions) <= self._height and positions[-1] < len(self._text):
            positions.append(self._find_next_row(positions[-1]))
        while len(positions) <= self._height and positions[0] > -len(self._header_lines):
            positions.insert(0, self._find_previous_row(positions[0]))
        self._top_position = positions[0]
        self.draw_lines(lambda: [self._build_row(start, end) for start, end in pairwise(positions)])

    def _build_row(self, start: int, end: int) -> Line:
        return self._header_lines[start] if start < 0 else [Span(self._text[start:end].rstrip())]

    def _find_next_row(self, position: int) -> int:
        """Return the position of the row after `position`. A long line wraps at a space in the row's second half."""
        if position < 0:
            return position + 1
        row, newline, _ = self._text[position : position + self._width + 1].partition("\n")
        if cell_len(row) <= self._width:
            return position + len(row) + len(newline)
        while cell_len(row) > self._width:
            row = row[:-1]
        space_index = row.rfind(" ", len(row) // 2)
        return position + (space_index + 1 if space_index >= 0 else len(row))

    def _find_previous_row(self, position: int) -> int:
        """Return the position of the row before `position`, by wrapping forwards from the start of its line."""
        if position <= 0:
            return max(position - 1, -len(self._header_lines))
        min_position = max(0, position - MAX_LOOKBEHIND_ROWS * self._width)
        newline_index = self._text.rfind("\n", min_position, position - 1)
        row_start = newline_index + 1 if newline_index >= 0 else min_position
        while (next_start := self._find_next_row(row_start)) < position:
            row_start = next_start
        return row_start


def build_detail_content(inspection: Inspection, now: float, width: int) -> DetailContent:
    match inspection:
        case ItemInspection():
            return _build_item_content(inspection, now, width)
        case MissInspection():
            return _build_miss_content(inspection, now, width)
        case CompactionInspection():
            return _build_compaction_content(inspection, now, width)


def _render_fields(fields: dict[str, str], width: int) -> list[Line]:
    """Return `fields` as a definition list, omitting those with an empty value."""
    return [
        line for label, value in fields.items() for line in render_definition(label, value, width, FIELD_LABEL_WIDTH)
    ]


def _render_missing_text(message: str, width: int, *, has_transcript: bool) -> list[Line]:
    """Return the reason that a text is unavailable: `message`, or else that the transcript was deleted."""
    return render_paragraph(message if has_transcript else TRANSCRIPT_DELETED_MESSAGE, width, StyleRole.MUTED)


def _format_request_position(request: Request, now: float) -> str:
    """Format the position of `request` as `turn 2 · request 3 · 14:02`."""
    turn = f"turn {request.turn.number}" if request.turn.number else ""
    request_time = text.format_time(request.at, now) if request.at else ""
    return phrases.join_parts(turn, f"request {request.index + 1}", request_time)


def _build_item_content(item: ItemInspection, now: float, width: int) -> DetailContent:
    percent = text.compute_percent(item.tokens, item.used)
    total_cost, cache_read_cost = (
        describe_cost(item.total_cost, item.unit),
        format_cost(item.cache_read_cost, item.unit),
    )
    fields = {
        "tokens": f"{text.format_tokens(item.tokens)} of {format_kind(item.kind)}, {percent}% of the context",
        "cost": "" if item.total_cost is None else f"{total_cost} so far, {cache_read_cost} of it for cache reads",
        "added": _format_request_position(item.first_request, now),
        "prompt": item.prompt,
    }
    paragraphs = item.subject[:MAX_SUBJECT_LENGTH].splitlines()
    lines = [line for paragraph in paragraphs for line in render_paragraph(paragraph, width, item.kind)]
    lines += [*_render_fields(fields, width), []]
    if item.text:
        summaries = [text.format_bytes(len(item.text))] if len(item.text) >= MIN_TEXT_LENGTH_FOR_SIZE else []
        lines.append(render_heading("text", summaries, width, StyleRole.MUTED))
    else:
        message = "The transcript does not record its text."
        lines += _render_missing_text(message, width, has_transcript=item.has_transcript)
    return DetailContent(item.label, lines, item.text)


def _build_miss_content(inspection: MissInspection, now: float, width: int) -> DetailContent:
    miss = inspection.miss
    tokens = phrases.format_miss_tokens(miss)
    rewritten_tokens = f"{tokens} written again" if tokens else ""
    extra_cost = (
        f"{phrases.describe_miss_cost(miss, inspection.unit)} more than reading it"
        if miss.cost or miss.list_usd
        else ""
    )
    previous_usage = ""
    if inspection.previous_request:
        idle_time = f"{text.format_duration(miss.idle_seconds or 0)} earlier"
        previous_usage = phrases.join_parts(_format_request_usage(inspection.previous_request), idle_time)
    fields = {
        "when": _format_request_position(inspection.request, now),
        "cause": f"{notes.format_miss_details(miss)} ({notes.CAUSE_SOURCE_LABELS[miss.cause_source]})",
        "cost": phrases.join_parts(rewritten_tokens, extra_cost),
        "request": _format_request_usage(inspection.request),
        "previous": previous_usage,
        "to avoid": notes.format_miss_advice(miss.causes, inspection.unit),
    }
    return DetailContent("Cache miss", [*_render_fields(fields, width), [], *_render_diff(inspection, width)])


def _format_request_usage(request: Request) -> str:
    usage = request.usage
    read, written, uncached = map(text.format_tokens, (usage.cache_read, usage.written, usage.uncached))
    return phrases.join_parts(format_model_name(request.model), f"{read} read, {written} written, {uncached} uncached")


def _render_diff(inspection: MissInspection, width: int) -> list[Line]:
    """Return the diff of the system prompt and tools, or the reason it is missing if they caused the miss."""
    if inspection.diff_lines:
        lines = [render_heading("what changed", (), width)]
        for diff_line in inspection.diff_lines:
            role = DIFF_ROLES.get(diff_line[:1], StyleRole.MUTED)
            lines += render_paragraph(diff_line.removeprefix("@@ "), width, role)
        return lines
    if {"system_prompt_changed", "tools_changed"}.isdisjoint(inspection.miss.causes):
        return []
    message = "This transcript does not record what changed."
    return _render_missing_text(message, width, has_transcript=inspection.has_transcript)


def _build_compaction_content(inspection: CompactionInspection, now: float, width: int) -> DetailContent:
    report, unit = inspection.report, inspection.unit
    lines = _render_fields(_build_compaction_fields(report, unit, now), width)
    if not report.dropped:
        lines += render_paragraph("The dropped messages are not in this session's files.", width, StyleRole.MUTED)
    lines += _render_section(
        "messages dropped", report.dropped, unit, width, legend=_render_kind_totals(report.dropped, width)
    )
    lines += _render_section("files read again", report.read_again, unit, width)
    lines += _render_section("messages kept", report.kept, unit, width)
    lines += _render_summary(inspection, width)
    lines += _render_section("also dropped", report.dropped[MAX_SECTION_ROWS:], unit, width, max_rows=MAX_OVERFLOW_ROWS)
    return DetailContent(f"Compaction in turn {report.turn}", lines)


def _build_compaction_fields(report: CompactionReport, unit: Unit, now: float) -> dict[str, str]:
    compaction = report.compaction
    compaction_time = text.format_time(compaction.at, now) if compaction.at else ""
    seconds = compaction.duration_seconds or 0
    duration = f"took {text.format_duration(seconds)}" if seconds >= 1 else ""
    cost_by_label = {
        "the summary": report.summary_cost,
        "caching the new context": report.rewrite_cost,
        "reading files again": sum(row.cost or 0 for row in report.read_again),
    }
    breakdown = ", ".join(f"{format_cost(cost, unit)} for {label}" for label, cost in cost_by_label.items() if cost)
    total_cost = describe_cost(sum(filter(None, cost_by_label.values())), unit)
    return {
        "context": phrases.join_parts(phrases.format_compaction(compaction), compaction_time, duration),
        "cost": f"{phrases.mark_cost(total_cost, True)}: {breakdown}" if breakdown else "",
    }


def _render_summary(inspection: CompactionInspection, width: int) -> list[Line]:
    """Return the section with the compaction's summary. Its blank lines are preserved."""
    tokens = inspection.report.summary_tokens
    lines = [[], render_heading("summary", [text.format_tokens(tokens)] if tokens else [], width)]
    if not inspection.summary:
        message = "The transcript does not record it."
        return lines + _render_missing_text(message, width, has_transcript=inspection.has_transcript)
    for paragraph in inspection.summary.splitlines():
        lines += render_paragraph(paragraph, width) or [[]]
    return lines


def _render_kind_totals(rows: Sequence[CompactionReportRow], width: int) -> list[Line]:
    """Return a legend of the largest kinds in `rows`, with their token totals."""
    tokens_by_kind: Counter[Kind] = Counter()
    for row in rows:
        tokens_by_kind[row.kind] += row.tokens
    entries = [
        [Span(SWATCH_GLYPH, kind), render_muted(f" {format_kind(kind)} {text.format_tokens(tokens)}")]
        for kind, tokens in tokens_by_kind.most_common(MAX_LEGEND_KINDS)
    ]
    return pack_lines(entries, width)


def _render_section(
    title: str,
    rows: Sequence[CompactionReportRow],
    unit: Unit,
    width: int,
    *,
    legend: Sequence[Line] = (),
    max_rows: int = MAX_SECTION_ROWS,
) -> list[Line]:
    """Return a heading with the totals of `rows`, `legend` and up to `max_rows` rows, or nothing if `rows` is empty."""
    if not rows:
        return []
    totals = phrases.join_parts(
        text.format_count(len(rows), "item"),
        text.format_tokens(sum(row.tokens for row in rows)),
        describe_cost(sum(row.cost or 0 for row in rows) or None, unit),
    )
    lines = [[], render_heading(title, [totals], width), *legend]
    lines += [_render_report_row(row, unit, width) for row in rows[:max_rows]]
    if len(rows) > max_rows:
        lines.append([render_muted(f"  {len(rows) - max_rows:,} more")])
    return lines


def _render_report_row(row: CompactionReportRow, unit: Unit, width: int) -> Line:
    swatch = f"{SWATCH_GLYPH} "
    turn = align_right(f"turn {row.turn}", 9) if width >= MIN_WIDTH_FOR_TURN_COLUMN else ""
    tokens = align_right(text.format_tokens(row.tokens), 7)
    cost = align_right(format_cost(row.cost, unit), 7) if row.cost else ""
    label_width = width - len(swatch + turn + tokens + cost)
    label = align_left(truncate_middle(row.label, label_width), label_width)
    return [Span(swatch, row.kind), Span(label), render_muted(turn), Span(tokens + cost)]
