"""Load the details of one item, cache miss or compaction. Call these functions on the thread that owns the session."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.session.session import Session
from ctxlens_tui.feeds.storage.files import read_signature
from ctxlens_tui.feeds.timeline.requests import CacheMiss, Request, TimelineCompaction
from ctxlens_tui.feeds.timeline.timeline import Timeline
from ctxlens_tui.feeds.transcript import excerpts
from ctxlens_tui.feeds.transcript.labels import EDITING_TOOLS, Kind, classify_item
from ctxlens_tui.feeds.transcript.records import CALL, NO_INDEX, Item

MAX_LOADED_LABELS = 200  # per list; smaller items use their stored label, which needs no transcript read
SUBJECT_ARGUMENT_NAMES = ("command", "file_path", "notebook_path", "pattern", "url", "query", "description", "skill")


class CompactionReportRow(Struct, frozen=True, gc=False):
    """An item that a compaction dropped or kept, or that was read again after it."""

    label: str
    kind: Kind
    tokens: int
    turn: int
    cost: float | None = None


class CompactionReport(Struct, frozen=True, kw_only=True):
    """The cost of a compaction and the items that it affected. Rows are in descending order of tokens."""

    compaction: TimelineCompaction
    turn: int
    summary: Item | None = None
    summary_tokens: int = 0
    summary_cost: float | None = None  # an estimate, because the transcript does not record the summary's request
    rewrite_cost: float | None = None
    dropped: tuple[CompactionReportRow, ...] = ()
    kept: tuple[CompactionReportRow, ...] = ()
    read_again: tuple[CompactionReportRow, ...] = ()


class ItemInspection(Struct, frozen=True, kw_only=True):
    """The details of one item. The tokens and costs of a tool call include its result, and vice versa."""

    label: str
    kind: Kind
    subject: str  # the full command or path
    first_request: Request  # the request that added the item to the window
    prompt: str  # the prompt of the turn of `first_request`
    tokens: int
    used: int  # the tokens in the whole window
    total_cost: float | None
    cache_read_cost: float | None  # the part of `total_cost` that follows the cache write
    text: str
    has_transcript: bool
    unit: Unit


class MissInspection(Struct, frozen=True):
    miss: CacheMiss
    request: Request
    previous_request: Request | None
    diff_lines: tuple[str, ...]  # the changes to the system prompt and the tools between the two requests
    has_transcript: bool
    unit: Unit


class CompactionInspection(Struct, frozen=True):
    report: CompactionReport
    summary: str
    has_transcript: bool
    unit: Unit


type Inspection = ItemInspection | MissInspection | CompactionInspection


class CompactionReportBuilder:
    """Builds the report of the compaction that immediately precedes `request`."""

    def __init__(self, timeline: Timeline, request: Request, load_label: Callable[[Item], str]) -> None:
        self._timeline = timeline
        self._request = request
        self._load_label = load_label
        self._items = timeline.parsed.items
        self._diff = timeline.get_compaction_diff(request)
        self._following_requests = self._diff.list_following_requests()

    def build_report(self) -> CompactionReport:
        request, diff = self._request, self._diff
        return CompactionReport(
            compaction=request.compactions[-1],
            turn=request.turn.number,
            summary=self._items[diff.summary_index] if diff.summary_index != NO_INDEX else None,
            summary_tokens=diff.summary_tokens,
            summary_cost=diff.compute_summary_cost(),
            rewrite_cost=request.compute_rewrite_cost(request.record.written),
            dropped=self._build_rows(diff.find_dropped_items()),
            kept=self._build_rows(diff.find_retained_items()),
            read_again=self._build_rows(diff.find_reread_files(self._following_requests), include_cost=True),
        )

    def _build_rows(
        self, tokens_by_index: dict[int, int], *, include_cost: bool = False
    ) -> tuple[CompactionReportRow, ...]:
        """Return a row for each item index, largest first. `include_cost` adds its cost up to the next compaction."""
        rows, last_request = [], self._following_requests[-1]
        largest_first = sorted(tokens_by_index.items(), key=lambda entry: entry[1], reverse=True)
        for rank, (item_index, tokens) in enumerate(largest_first):
            item = self._items[item_index]
            first_request = self._timeline.get_introducing_request(item)
            label = self._load_label(item) if rank < MAX_LOADED_LABELS else item.label
            if item.type is CALL:
                label = f"call: {label}"
            cost = first_request.compute_write_and_read_cost(tokens, last_request) if include_cost else None
            rows.append(CompactionReportRow(label, classify_item(item), tokens, first_request.turn.number, cost))
        return tuple(rows)


def inspect_item(session: Session, cursor_index: int | None, item_index: int) -> ItemInspection | None:
    """Return the details of the item at `item_index`, or None if it is not in the window at `cursor_index`."""
    timeline, path = session.timeline, session.transcript_path
    last_request = TimelineCursor(timeline, cursor_index).tip
    if last_request is None:
        return None
    window = timeline.parsed.compute_window(timeline.find_last_record_index(last_request))
    if item_index not in window:
        return None
    items = timeline.parsed.items
    item = items[item_index]
    if item.tool_use_id:
        part_indices = [index for index in window if items[index].tool_use_id == item.tool_use_id]
    else:
        part_indices = [item_index]
    tokens = sum(window[index] for index in part_indices)
    displayed_part = _select_displayed_part(item, [items[index] for index in part_indices])
    first_request = timeline.get_introducing_request(item)
    return ItemInspection(
        label=item.label,
        kind=classify_item(item),
        subject=_find_subject(excerpts.read_call_arguments(path, item.row, item.tool_use_id)),
        first_request=first_request,
        prompt=session.read_turn_prompt(first_request),
        tokens=tokens,
        used=last_request.used,
        total_cost=first_request.compute_write_and_read_cost(tokens, last_request),
        cache_read_cost=first_request.compute_read_cost(tokens, last_request),
        text=excerpts.read_item_text(path, displayed_part, last_request.record.shape_row),
        has_transcript=_has_transcript(session),
        unit=timeline.unit,
    )


def inspect_miss(session: Session, miss: CacheMiss) -> MissInspection | None:
    """Return the details of `miss`, or None if its request is no longer in the timeline."""
    requests = session.timeline.requests
    if miss.request_index >= len(requests):
        return None
    request = requests[miss.request_index]
    previous_request = requests[miss.request_index - 1] if miss.request_index else None
    old_row, new_row = (previous_request or request).record.shape_row, request.record.shape_row
    diff_lines = excerpts.read_shape_diff(session.transcript_path, old_row, new_row) if old_row != new_row else []
    # `miss` is from a snapshot, whose unit or scale may have been replaced since.
    priced_miss = replace(
        miss,
        cost=None if miss.tokens is None else request.compute_rewrite_cost(miss.tokens),
        is_cost_estimated=request.is_cost_estimated,
    )
    return MissInspection(
        priced_miss, request, previous_request, tuple(diff_lines), _has_transcript(session), session.timeline.unit
    )


def inspect_compaction(session: Session, cursor_index: int | None) -> CompactionInspection | None:
    """Return the details of the last compaction up to `cursor_index`, or None if there is none."""
    requests = TimelineCursor(session.timeline, cursor_index).requests
    request = next((request for request in reversed(requests) if request.compactions), None)
    if request is None:
        return None
    report = CompactionReportBuilder(session.timeline, request, session.text_loader.load_distinct_label).build_report()
    summary = excerpts.read_item_text(session.transcript_path, report.summary, NO_INDEX) if report.summary else ""
    return CompactionInspection(report, summary, _has_transcript(session), session.timeline.unit)


def _has_transcript(session: Session) -> bool:
    return read_signature(session.transcript_path) is not None


def _find_subject(arguments: values.JsonDict) -> str:
    """Return the first string in `arguments` that SUBJECT_ARGUMENT_NAMES names, or ""."""
    return next((value for name in SUBJECT_ARGUMENT_NAMES if isinstance(value := arguments.get(name), str)), "")


def _select_displayed_part(item: Item, parts: list[Item]) -> Item:
    """Return the call among `parts` for an editing tool, and the result for any other tool. Default to `item`."""
    prefer_call = item.group in EDITING_TOOLS
    return next((part for part in parts if (part.type is CALL) == prefer_call), item)
