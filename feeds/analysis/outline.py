"""Arrange a window's items in collapsible groups. Labels are loaded only for the rows that need them."""

from collections.abc import Callable
from enum import StrEnum
from heapq import nlargest
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.analysis.kind_labels import KIND_LABELS
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.timeline import Timeline
from ctxlens_tui.feeds.transcript.labels import Kind, classify_item
from ctxlens_tui.feeds.transcript.records import MESSAGE_TYPES, NO_INDEX, PROMPT, Item

DEFAULT_OPEN_ROW_COUNT = 3  # rows of a group that is open by default
USER_OPENED_ROW_COUNT = 10
MIN_DEFAULT_OPEN_FRACTION = 0.03  # of the outline's tokens
MAX_UNTRUNCATED_ITEMS = 20  # in an outline of up to this many items, an open group lists all of its items
MAX_FULL_LABELS = 1000  # each full label requires a read of the transcript
UNIFORM_KINDS = (Kind.THINKING, Kind.REPLIES)  # their rows differ only in size


class OutlineOrder(StrEnum):
    SIZE = "size"
    NEWEST = "newest"
    COST = "cost"
    NAME = "name"


class OutlineQuery(Struct, frozen=True):
    order: OutlineOrder = OutlineOrder.SIZE
    filter_text: str = ""  # whitespace-separated terms, all of which an item must match
    turn_only: bool = False
    toggled_groups: frozenset[str] = frozenset()  # groups whose default open state the user has inverted
    expanded_groups: frozenset[str] = frozenset()  # groups that list every item


class RowLevel(StrEnum):
    GROUP = "group"
    ITEM = "item"
    MORE = "more"  # the total of a group's unlisted items


class OutlineRow(Struct, frozen=True, gc=False):
    level: RowLevel
    group: str
    label: str
    kind: Kind
    tokens: int
    turn: int = 0
    carried_cost: float | None = None
    count: int = 1
    is_open: bool = False
    item_index: int = NO_INDEX  # into `ParsedSession.items`; for a group, its largest item


class Outline(Struct, frozen=True):
    query: OutlineQuery
    rows: tuple[OutlineRow, ...] = ()
    item_count: int = 0
    tokens: int = 0


class OutlineEntry(Struct, gc=False):
    """An item, or a tool call combined with its result."""

    item_index: int  # of the larger part
    tokens: int
    turn: int
    carried_cost: float


class OutlineBuilder:
    """Builds the outline of the window at `request`."""

    def __init__(
        self, timeline: Timeline, request: Request, load_label: Callable[[Item], str], query: OutlineQuery
    ) -> None:
        self._timeline, self._request, self._load_label, self._query = timeline, request, load_label, query
        self._items = timeline.parsed.items
        self._is_priced = request.totals.read_cost_per_token is not None

    def build_outline(self, entries: list[OutlineEntry], unrecorded_rows: list[OutlineRow]) -> Outline:
        """Return the outline of `entries`. It includes `unrecorded_rows` as groups unless the query has a filter."""
        groups = self._group_entries(self._filter_entries(entries))
        headers = [self._build_header(name, group) for name, group in groups.items()]
        if not (self._query.filter_text or self._query.turn_only):
            headers += unrecorded_rows
        item_count, tokens = sum(header.count for header in headers), sum(header.tokens for header in headers)
        totals = Outline(self._query, (), item_count, tokens)
        rows: list[OutlineRow] = []
        for header in self._sort_rows(headers, attrgetter("label")):
            rows += self._build_group_rows(header, groups.get(header.group, []), totals)
        return replace(totals, rows=tuple(rows))

    def list_largest_messages(self, entries: list[OutlineEntry], count: int) -> tuple[OutlineRow, ...]:
        """Return rows for the `count` largest messages in `entries`."""
        messages = [entry for entry in entries if self._items[entry.item_index].type in MESSAGE_TYPES]
        return tuple(map(self._build_item_row, nlargest(count, messages, key=attrgetter("tokens"))))

    def build_entries(self, window: dict[int, int]) -> list[OutlineEntry]:
        """Return the entries of `window`, which maps item indexes to tokens."""
        items, requests, request_indexes = self._items, self._timeline.requests, self._timeline.request_index_by_record
        entries: dict[str | int, OutlineEntry] = {}  # by tool use id, or else by item index
        record_index, turn, cost_per_token = NO_INDEX, 0, 0.0
        for index, tokens in window.items():
            item = items[index]
            if item.request_index != record_index:
                record_index = item.request_index
                first_request = requests[request_indexes[record_index]]
                turn, cost_per_token = first_request.turn.number, self._compute_read_cost_per_token(first_request)
            if (entry := entries.get(item.tool_use_id)) is None:
                entries[item.tool_use_id or index] = OutlineEntry(index, tokens, turn, tokens * cost_per_token)
            else:
                if tokens > entry.tokens:
                    entry.item_index = index
                entry.tokens += tokens
                entry.carried_cost += tokens * cost_per_token
        return list(entries.values())

    def _compute_read_cost_per_token(self, first_request: Request) -> float:
        """Return the cumulative cache read cost of one token that entered the window at `first_request`."""
        return (self._request.totals.read_cost_per_token or 0) - (first_request.totals.read_cost_per_token or 0)

    def _filter_entries(self, entries: list[OutlineEntry]) -> list[OutlineEntry]:
        if self._query.turn_only:
            entries = [entry for entry in entries if entry.turn == self._request.turn.number]
        if not (terms := self._query.filter_text.casefold().split()):
            return entries
        largest_indexes = {entry.item_index for entry in nlargest(MAX_FULL_LABELS, entries, key=attrgetter("tokens"))}
        return [
            entry
            for entry in entries
            if self._matches_terms(entry, terms, with_full_label=entry.item_index in largest_indexes)
        ]

    def _matches_terms(self, entry: OutlineEntry, terms: list[str], *, with_full_label: bool) -> bool:
        item = self._items[entry.item_index]
        label = self._load_label(item) if with_full_label else item.label
        names = (item.group, classify_item(item))
        searchable_text = " ".join((label, *names, *(KIND_LABELS.get(name, "") for name in names))).casefold()
        return all(term in searchable_text for term in terms)

    def _group_entries(self, entries: list[OutlineEntry]) -> dict[str, list[OutlineEntry]]:
        groups: dict[str, list[OutlineEntry]] = {}
        for entry in entries:
            groups.setdefault(_get_group_name(self._items[entry.item_index]), []).append(entry)
        return groups

    def _build_header(self, name: str, entries: list[OutlineEntry]) -> OutlineRow:
        largest_entry = max(entries, key=attrgetter("tokens"))
        return OutlineRow(
            level=RowLevel.GROUP,
            group=name,
            label=KIND_LABELS.get(name, name),
            kind=classify_item(self._items[largest_entry.item_index]),
            tokens=sum([entry.tokens for entry in entries]),
            turn=max([entry.turn for entry in entries]),
            carried_cost=sum([entry.carried_cost for entry in entries]) if self._is_priced else None,
            count=len(entries),
            item_index=largest_entry.item_index,
        )

    def _build_group_rows(self, header: OutlineRow, entries: list[OutlineEntry], totals: Outline) -> list[OutlineRow]:
        visible_count = self._count_visible_entries(header, totals) if entries else 0
        if not visible_count:
            return [header]
        if len(entries) == visible_count + 1:  # a "1 more" row would occupy the same space as the entry
            visible_count += 1
        entries = self._sort_rows(entries, lambda entry: self._items[entry.item_index].label)
        rows = [replace(header, is_open=True)]
        for index, entry in enumerate(entries[:visible_count]):
            rows.append(self._build_item_row(entry, with_full_label=index < MAX_FULL_LABELS))
        if hidden_entries := entries[visible_count:]:
            hidden_tokens = sum([entry.tokens for entry in hidden_entries])
            rows.append(
                OutlineRow(RowLevel.MORE, header.group, "", header.kind, hidden_tokens, count=len(hidden_entries))
            )
        return rows

    def _count_visible_entries(self, header: OutlineRow, totals: Outline) -> int:
        """Return the maximum number of entries to list under `header`, which is 0 if the group is closed."""
        query = self._query
        is_open_by_default = self._is_open_by_default(header, totals)
        is_open = not is_open_by_default if header.group in query.toggled_groups else is_open_by_default
        if not is_open:
            return 0
        if query.filter_text or totals.item_count <= MAX_UNTRUNCATED_ITEMS or header.group in query.expanded_groups:
            return header.count
        return DEFAULT_OPEN_ROW_COUNT if is_open_by_default else USER_OPENED_ROW_COUNT

    def _is_open_by_default(self, header: OutlineRow, totals: Outline) -> bool:
        if self._query.filter_text:
            return True
        has_distinct_rows = header.kind not in UNIFORM_KINDS and header.count > 1
        is_tool_group = bool(self._items[header.item_index].tool_use_id)
        return (has_distinct_rows or is_tool_group) and header.tokens >= MIN_DEFAULT_OPEN_FRACTION * totals.tokens

    def _sort_rows[T: (OutlineRow, OutlineEntry)](self, rows: list[T], get_name: Callable[[T], str]) -> list[T]:
        if self._query.order == OutlineOrder.NAME:
            return sorted(rows, key=lambda row: get_name(row).casefold())
        if self._query.order == OutlineOrder.COST:
            return sorted(rows, key=lambda row: row.carried_cost or 0, reverse=True)
        return sorted(
            rows, key=attrgetter("tokens" if self._query.order == OutlineOrder.SIZE else "turn"), reverse=True
        )

    def _build_item_row(self, entry: OutlineEntry, *, with_full_label: bool = True) -> OutlineRow:
        item = self._items[entry.item_index]
        return OutlineRow(
            level=RowLevel.ITEM,
            group=_get_group_name(item),
            label=self._load_label(item) if with_full_label else item.label,
            kind=classify_item(item),
            tokens=entry.tokens,
            turn=entry.turn,
            carried_cost=entry.carried_cost if self._is_priced else None,
            item_index=entry.item_index,
        )


def _get_group_name(item: Item) -> str:
    """Return the tool or type of a message, and the category of any other item."""
    if item.type is PROMPT:
        return classify_item(item)
    return item.group if item.type in MESSAGE_TYPES else item.type
