"""Analyze the contents of the window: tokens by category, kind and item, and findings about wasted tokens.

A `window` maps the index of each item in `ParsedSession.items` to the tokens that it occupies.
"""

from collections import Counter
from collections.abc import Callable
from heapq import nlargest
from operator import attrgetter

from ctxlens_tui.feeds.analysis.outline import MAX_FULL_LABELS, OutlineRow, RowLevel
from ctxlens_tui.feeds.analysis.snapshot import (
    Category,
    CompactionEffect,
    CountSource,
    Finding,
    FindingKind,
    KindShare,
    TokensByKind,
    WindowItem,
)
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.timeline import Timeline
from ctxlens_tui.feeds.transcript.labels import EDITING_TOOLS, KINDS, SHELL_TOOLS, Kind, classify_item
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    IMAGE,
    MCP_TOOLS,
    MEMORY_FILES,
    MESSAGE_TYPES,
    MESSAGES,
    NO_INDEX,
    RESULT,
    SERVER,
    SYSTEM_AND_TOOLS,
    SYSTEM_TOOLS,
    UNATTRIBUTED,
    Item,
    ParsedSession,
    format_extension_key,
)

MIN_LARGE_RESULT_TOKENS = 15_000
MIN_LARGE_MEMORY_TOKENS = 5000
MIN_REPEATED_FILE_TOKENS = 200
MAX_FINDINGS = 5
MAX_LARGE_RESULTS = 2
USER_EDIT_LABEL_PREFIX = "edited text file "

ZERO_TOKENS_BY_KIND: TokensByKind = (0,) * len(KINDS)
INDEX_BY_KIND = frozendict((kind, index) for index, kind in enumerate(KINDS))


class WindowContents:
    """The contents of the window at `request`, whose tokens sum to `used`."""

    def __init__(self, timeline: Timeline, request: Request, used: int, load_label: Callable[[Item], str]) -> None:
        self._timeline, self._request, self._used, self._load_label = timeline, request, used, load_label
        parsed, record_index = timeline.parsed, timeline.find_last_record_index(request)
        self._items = parsed.items
        self.window = parsed.compute_window(record_index) if record_index != NO_INDEX else {}
        recorded_tokens = sum(self.window.values())
        if record_index == NO_INDEX or recorded_tokens > used:
            self.window = {}
            self._unrecorded_items = self._build_feed_items()
            self.count_source = CountSource.FEED
        else:
            self._unrecorded_items = self._build_remainder_items(recorded_tokens)
            count_source = parsed.requests[record_index].count_source
            self.count_source = CountSource(count_source) if count_source in CountSource else CountSource.ESTIMATE

    def list_categories(self) -> tuple[Category, ...]:
        """Return the non-empty categories, largest first."""
        if self.count_source == CountSource.FEED:
            categories = [Category(item.category, item.tokens, False, item.label) for item in self._unrecorded_items]
        else:
            totals = _sum_by_category(self._timeline.parsed, self.window)
            totals[UNATTRIBUTED] += sum(item.tokens for item in self._unrecorded_items)
            categories = [
                Category(name, tokens, self._is_estimated(name), name) for name, tokens in totals.items() if tokens
            ]
        return tuple(sorted(categories, key=lambda category: -category.tokens))

    def list_items(self) -> tuple[WindowItem, ...]:
        """Return all items, largest first."""
        largest_indexes = set(sorted(self.window, key=self.window.__getitem__, reverse=True)[:MAX_FULL_LABELS])
        items = [self._describe_item(index, with_full_label=index in largest_indexes) for index in self.window]
        return tuple(sorted(items + self._unrecorded_items, key=attrgetter("tokens"), reverse=True))

    def list_kinds(self) -> tuple[KindShare, ...]:
        """Return the tokens of each non-empty kind, in the order of KINDS."""
        totals, items = dict.fromkeys(KINDS, 0), self._items
        for index, tokens in self.window.items():
            totals[classify_item(items[index])] += tokens
        for row in self.list_unrecorded_rows():
            totals[row.kind] += row.tokens
        return tuple(KindShare(kind, tokens) for kind, tokens in totals.items() if tokens)

    def list_unrecorded_rows(self) -> list[OutlineRow]:
        """Return group rows for the tokens that the transcript does not record."""
        rows = []
        for item in self._unrecorded_items:
            kind = Kind.SYSTEM_AND_TOOLS if item.category == SYSTEM_AND_TOOLS else Kind.UNATTRIBUTED
            rows.append(OutlineRow(RowLevel.GROUP, item.label, item.label, kind, item.tokens))
        return rows

    def get_turn_additions(self) -> dict[int, int]:
        """Return the entries of `window` that the request's turn added."""
        first_record_index, items = self._timeline.requests[self._request.turn.start_index].record_index, self._items
        if first_record_index == NO_INDEX:
            return {}
        return {
            index: tokens for index, tokens in self.window.items() if items[index].request_index >= first_record_index
        }

    def _is_estimated(self, category: str) -> bool:
        if self.count_source == CountSource.EXACT:
            return category == SYSTEM_TOOLS
        return self.count_source != CountSource.CONTEXT and category not in (MESSAGES, UNATTRIBUTED)

    def _describe_item(self, index: int, *, with_full_label: bool) -> WindowItem:
        item, tokens = self._items[index], self.window[index]
        first_request = self._timeline.get_introducing_request(item)
        prefix = "call: " if item.type == CALL else ""
        return WindowItem(
            category=MESSAGES if item.type in MESSAGE_TYPES else item.type,
            group=item.group,
            label=prefix + (self._load_label(item) if with_full_label and item.tool_use_id else item.label),
            safe_label=prefix + item.label,
            tokens=tokens,
            turn=first_request.turn.number,
            carried_cost=first_request.compute_read_cost(tokens, self._request),
            tool_use_id=item.tool_use_id if item.type in (RESULT, IMAGE) else "",
            index=index,
        )

    def _build_remainder_items(self, recorded_tokens: int) -> list[WindowItem]:
        """Return an item for the tokens above `recorded_tokens`, if there are any."""
        label, tokens = "not in the transcript", self._used - recorded_tokens
        return [WindowItem(UNATTRIBUTED, "", label, label, tokens, self._request.turn.number)] if tokens else []

    def _build_feed_items(self) -> list[WindowItem]:
        """Return the only breakdown that the feed supports: the first request's tokens, and the growth since."""
        initial_tokens = min(self._timeline.requests[0].used, self._used)
        # The first request approximates the fixed part of the window only if the feed includes the session's start.
        category = SYSTEM_AND_TOOLS if self._timeline.log.includes_start else UNATTRIBUTED
        rows = ((category, "first request", initial_tokens), (MESSAGES, "growth since", self._used - initial_tokens))
        return [WindowItem(name, "", label, label, tokens) for name, label, tokens in rows if tokens]


class KindTotals:
    """The tokens by kind in each request's window, updated incrementally as `parsed` grows."""

    def __init__(self, parsed: ParsedSession) -> None:
        self._parsed = parsed
        self._final_totals: list[TokensByKind] = []  # by record index; excludes the newest record, which may be revised
        self._window: dict[int, int] = {}  # the window of the last record in `_final_totals`
        self._newest_totals = ZERO_TOKENS_BY_KIND

    def update_totals(self) -> None:
        """Compute the totals of the records that were added or revised since the last call."""
        records = self._parsed.requests
        newest_index = len(records) - 1
        for index in range(len(self._final_totals), newest_index):
            self._window = self._get_base_window(index)
            self._final_totals.append(self._compute_totals(index, self._window))
            self._window.update(records[index].changes)
        if records:
            self._newest_totals = self._compute_totals(newest_index, self._get_base_window(newest_index))

    def get_totals(self, request: Request, previous_totals: TokensByKind) -> TokensByKind:
        """Return the tokens by kind at `request`.

        If only the feed records `request`, its growth over `previous_totals` is unattributed.
        """
        record_index = request.record_index
        if record_index == NO_INDEX:
            totals = previous_totals
        elif record_index < len(self._final_totals):
            totals = self._final_totals[record_index]
        else:
            totals = self._newest_totals
        if sum(totals) == request.used:
            return totals
        adjusted_totals = list(totals if sum(totals) < request.used else ZERO_TOKENS_BY_KIND)
        adjusted_totals[INDEX_BY_KIND[Kind.UNATTRIBUTED]] += request.used - sum(adjusted_totals)
        return tuple(adjusted_totals)

    def _get_base_window(self, record_index: int) -> dict[int, int]:
        """Return the window that the `changes` of the record at `record_index` apply to."""
        record = self._parsed.requests[record_index]
        if record.starts_window or record.previous_index == NO_INDEX:
            return {}
        return (
            self._window
            if record.previous_index == record_index - 1
            else self._parsed.compute_window(record.previous_index)
        )

    def _compute_totals(self, record_index: int, base_window: dict[int, int]) -> TokensByKind:
        record, items = self._parsed.requests[record_index], self._parsed.items
        starts_empty = record.starts_window or record.previous_index == NO_INDEX
        totals = list(ZERO_TOKENS_BY_KIND if starts_empty else self._final_totals[record.previous_index])
        for index, tokens in record.changes.items():
            totals[INDEX_BY_KIND[classify_item(items[index])]] += tokens - base_window.get(index, 0)
        return tuple(totals)


def _sum_by_category(parsed: ParsedSession, window: dict[int, int]) -> Counter[str]:
    tokens_by_type: dict[str, int] = {}
    items = parsed.items
    for index, tokens in window.items():
        item_type = items[index].type
        tokens_by_type[item_type] = tokens_by_type.get(item_type, 0) + tokens
    totals: Counter[str] = Counter()
    for name, tokens in tokens_by_type.items():
        totals[MESSAGES if name in MESSAGE_TYPES else name] += tokens
    return totals


def compute_compaction_effect(timeline: Timeline, request: Request) -> CompactionEffect | None:
    """Return the effect of the last compaction in the turn of `request`, or None if none is in the transcript."""
    while not request.compactions and request.turn.request_count > 1:
        request = timeline.requests[request.previous_index]
    if not request.compactions:
        return None
    diff = timeline.get_compaction_diff(request)
    dropped = sum(diff.find_dropped_items().values())
    return CompactionEffect(dropped, sum(diff.find_retained_items().values())) if dropped else None


def collect_findings(parsed: ParsedSession, window: dict[int, int]) -> tuple[Finding, ...]:
    """Return the MAX_FINDINGS largest findings in `window`. A finding must be valid regardless of the user's task."""
    findings = [
        *_find_large_items(parsed, window),
        *_find_repeated_files(parsed, window),
        *_find_unused_servers(parsed, window),
    ]
    return tuple(nlargest(MAX_FINDINGS, findings, key=attrgetter("tokens")))


def _find_large_items(parsed: ParsedSession, window: dict[int, int]) -> list[Finding]:
    memory_findings, result_findings = [], []
    for index, tokens in window.items():
        if tokens >= MIN_LARGE_MEMORY_TOKENS:
            item = parsed.items[index]
            if item.type == MEMORY_FILES:
                memory_findings.append(Finding(FindingKind.LARGE_MEMORY, item.label, tokens))
            elif item.type == RESULT and tokens >= MIN_LARGE_RESULT_TOKENS:
                result_findings.append(Finding(FindingKind.LARGE_RESULT, item.label, tokens))
    return memory_findings + nlargest(MAX_LARGE_RESULTS, result_findings, key=attrgetter("tokens"))


def _find_repeated_files(parsed: ParsedSession, window: dict[int, int]) -> list[Finding]:
    """Return a finding for each file that was read again without having changed."""
    reads_by_path: dict[str, dict[str, Item]] = {}  # the last read of each range since the file last changed
    wasted_tokens: Counter[str] = Counter()
    repeat_counts: Counter[str] = Counter()
    for index in sorted(window):
        item = parsed.items[index]
        if changed_path := _get_changed_path(item):
            reads_by_path.pop(changed_path, None)
        elif item.file and item.type != CALL and window[index] >= MIN_REPEATED_FILE_TOKENS:
            reads = reads_by_path.setdefault(item.path, {})
            if _is_repeated_read(item, reads):
                wasted_tokens[item.path] += window[index]
                repeat_counts[item.path] += 1
            reads[item.file] = item
    return [
        Finding(FindingKind.REPEATED_FILE, path, tokens, repeat_counts[path] + 1)
        for path, tokens in wasted_tokens.items()
    ]


def _get_changed_path(item: Item) -> str:
    """Return the path of the file whose modification `item` records, or "" if it records none."""
    if item.group in EDITING_TOOLS:
        return item.label.partition(" ")[2]
    return item.label.removeprefix(USER_EDIT_LABEL_PREFIX) if item.label.startswith(USER_EDIT_LABEL_PREFIX) else ""


def _is_repeated_read(item: Item, reads: dict[str, Item]) -> bool:
    """Return whether `reads` has the range of `item` at the same size. A shell command may have changed the file."""
    earlier_read = reads.get(item.file)
    if earlier_read is None:
        return False
    # Sizes are not comparable between tools: Read adds line numbers, and `cat` does not.
    uses_other_tool = (earlier_read.group in SHELL_TOOLS) != (item.group in SHELL_TOOLS)
    return uses_other_tool or earlier_read.estimate == item.estimate


def _find_unused_servers(parsed: ParsedSession, window: dict[int, int]) -> list[Finding]:
    """Return a finding for each MCP server that has tool definitions in `window` and was never called."""
    tokens_by_server: Counter[str] = Counter()
    for index, tokens in window.items():
        item = parsed.items[index]
        if item.type == MCP_TOOLS and item.group:
            tokens_by_server[item.group] += tokens
    if not tokens_by_server or any(not agent.items for agent in parsed.agents.values()):
        return []  # a subagent's calls are unknown without its transcript
    called_groups = _collect_called_groups(parsed, max(parsed.items[index].request_index for index in window))
    return [
        Finding(FindingKind.UNUSED_SERVER, server, tokens)
        for server, tokens in tokens_by_server.items()
        if f"mcp {server}" not in called_groups
    ]


def _collect_called_groups(parsed: ParsedSession, last_record_index: int) -> set[str]:
    """Return the tool groups that any subagent called, or the main conversation up to `last_record_index`."""
    calls, agents = [item for item in parsed.items if item.type == CALL], parsed.agents.values()
    records = [*parsed.requests[: last_record_index + 1], *(record for agent in agents for record in agent.requests)]
    prefix = format_extension_key(SERVER, "")
    servers = {key.removeprefix(prefix) for record in records for key in record.uses if key.startswith(prefix)}
    servers |= {call.server for call in calls if call.server}
    return (
        {call.group for call in calls if NO_INDEX < call.request_index <= last_record_index}
        | {item.group for agent in agents for item in agent.items if item.type == CALL}
        | {f"mcp {server}" for server in servers}
    )
