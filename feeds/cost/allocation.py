"""Allocate each request's billed tokens to their cost sources.

Output is charged to the items that the request produced, cache writes to the items that it added to the context
window, and cache reads to the items that it carried over from the previous request.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from ctxlens_tui.feeds.cost.charges import (
    CACHE_MISSES,
    DEFAULT_AGENT_TYPE,
    UNRECORDED,
    CostSource,
    Segment,
    SegmentKey,
    SourceUsage,
    get_cost_source,
    is_invocation,
)
from ctxlens_tui.feeds.cost.client_totals import ClientTotals
from ctxlens_tui.feeds.cost.period import Period, get_local_day
from ctxlens_tui.feeds.pricing import BilledIteration, Prices, TokenUsage
from ctxlens_tui.feeds.readers.environment import ProjectSpan, get_span_at
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.timeline import Conversation
from ctxlens_tui.feeds.timeline.totals import find_missing_agents
from ctxlens_tui.feeds.transcript.commands import WEB_SEARCH_TOOL
from ctxlens_tui.feeds.transcript.labels import Kind
from ctxlens_tui.feeds.transcript.records import CALL, NO_INDEX, REPLY, THINKING, ParsedSession

UNATTRIBUTED = NO_INDEX  # the item index of the tokens that the transcript does not show
NO_PRICES = Prices()

type TokensByItem = dict[int, int]  # token counts by index in `ParsedSession.items`


def allocate_session(
    conversations: Iterable[Conversation],
    totals: ClientTotals,
    spans: list[ProjectSpan],
    period: Period,
    default_at: float,
) -> list[Segment]:
    """Return the segments of a session's requests in `period`. `default_at` replaces a missing timestamp."""
    allocators = (CostAllocator(conversation, totals, spans) for conversation in conversations)
    segments = [segment for allocator in allocators for segment in allocator.allocate(period, default_at)]
    for cost in totals.costs_without_request:
        if cost.at in period:
            key = SegmentKey(_format_day(cost.at), get_span_at(spans, cost.at), UNRECORDED, NO_PRICES)
            segments.append(Segment(key, cost.at, cost.at))
            _add_client_cost(segments[-1], cost.usd)
            segments[-1].dated_client_costs.append((cost.at, max(0, cost.usd)))
    return segments


class WindowTracker:
    """Tracks the items in a conversation's context window from one request to the next."""

    def __init__(self, parsed: ParsedSession) -> None:
        self._parsed = parsed
        self.window: TokensByItem = {}
        self._total_tokens = 0
        self._record_index: int | None = NO_INDEX  # of the record that `window` matches, if any

    def advance_window(self, request: Request) -> tuple[TokensByItem, TokensByItem]:
        """Update `window` to that of `request`. Return each item's size delta, and the sizes of the added items."""
        changes, items = self._list_changes(request), self._parsed.items
        deltas = self._resize(changes, {})
        if self._attributed_tokens > request.used:  # the attributed tokens exceed the API's count, so discard them
            self._record_index, changes = None, {}
            self._resize(self._list_removals(), deltas)
        added = {
            item_index: size
            for item_index, size in changes.items()
            if size and items[item_index].request_index == request.record_index
        }
        if residual := request.used - self._total_tokens:
            self._resize({UNATTRIBUTED: self.window.get(UNATTRIBUTED, 0) + residual}, deltas)
        if residual > 0:
            added[UNATTRIBUTED] = residual
        return deltas, added

    @property
    def _attributed_tokens(self) -> int:
        return self._total_tokens - self.window.get(UNATTRIBUTED, 0)

    def _list_changes(self, request: Request) -> TokensByItem:
        """Return the new size of each item that changes at `request`. A removed item has size 0."""
        if request.record_index == NO_INDEX:
            # Only the feed records this request. It extends the previous window, unless it is smaller or compacted.
            if request.used >= self._attributed_tokens and not request.compactions:
                return {}
            self._record_index = None
            return self._list_removals()
        previous_index, self._record_index = self._record_index, request.record_index
        if request.record.previous_index == previous_index and not request.record.starts_window:
            return request.record.changes
        return self._list_removals() | self._parsed.compute_window(request.record_index)

    def _list_removals(self) -> TokensByItem:
        return {item_index: 0 for item_index in self.window if item_index != UNATTRIBUTED}

    def _resize(self, sizes: TokensByItem, deltas: TokensByItem) -> TokensByItem:
        """Apply `sizes` to `window`. Add each item's change to `deltas`, and return `deltas`."""
        for item_index, tokens in sizes.items():
            if delta := tokens - self.window.pop(item_index, 0):
                deltas[item_index] = deltas.get(item_index, 0) + delta
                self._total_tokens += delta
            if tokens:
                self.window[item_index] = tokens
        return deltas


class CostAllocator:
    """Allocates one conversation's usage, without visiting every item at every request.

    A request bills all its carried tokens at the same rate. The allocator therefore accumulates the usage of a single
    carried token, and charges an item only when the item's size or the current segment changes.
    """

    def __init__(self, conversation: Conversation, totals: ClientTotals, spans: list[ProjectSpan]) -> None:
        agent, self._timeline = conversation.agent, conversation.timeline
        self._conversation = conversation
        self._totals = totals
        self._spans = spans
        self._agent_id = agent.id if agent else ""
        self._agent_type = (agent.definition or agent.kind or DEFAULT_AGENT_TYPE) if agent else ""
        self._items = self._timeline.parsed.items
        self._tracker = WindowTracker(self._timeline.parsed)
        self._output_items = _group_output_items(self._timeline.parsed)
        self._missing_agents = Counter(missing.launched_by for missing in find_missing_agents(self._timeline))
        self._sources = {UNATTRIBUTED: CostSource(Kind.UNATTRIBUTED.value, agent=self._agent_type)}  # by item index
        self._segments: dict[SegmentKey, Segment] = {}
        self._segment: Segment | None = None  # the segment that `_carried_usage` belongs to
        self._carried_usage = TokenUsage()

    def allocate(self, period: Period, default_at: float) -> Iterable[Segment]:
        """Return the segments of the requests in `period`, excluding those copied from another session."""
        at, day, day_period = default_at, "", Period(0, 0)
        for request in self._timeline.requests:
            at = request.at or at
            deltas, added = self._tracker.advance_window(request)
            if self._segment:  # offset the usage that accumulated before each item was resized
                self._charge_items(self._segment, deltas, self._carried_usage, -1)
            if at in period and not request.is_copy:
                if at not in day_period:
                    day, day_period = _format_day(at), get_local_day(at)
                self._allocate_request(request, added, day, at)
        self._select_segment(None)
        return self._segments.values()

    def _allocate_request(self, request: Request, added: TokensByItem, day: str, at: float) -> None:
        adjustment = self._totals.get_adjustment(self._conversation, request)
        is_priced = request.cost is not None
        for iteration in reversed(request.iterations):
            if is_priced:
                segment = self._get_segment(request, day, at, iteration.model, iteration.prices, adjustment.scale)
            else:
                segment = self._get_segment(request, day, at, request.unpriced_model, None)
            self._allocate_iteration(segment, request, iteration, added)
            segment.dated_usages.append((at, iteration.usage))
        if not is_priced:
            segment.unpriced_requests += 1
            segment.unpriced_tokens += request.used + request.record.output
        self._count_uses(segment, request, added)
        if adjustment.unrecorded_usd:
            segment = self._get_segment(request, day, at, UNRECORDED, NO_PRICES)
            _add_client_cost(segment, adjustment.unrecorded_usd)
            if is_priced:  # otherwise this is the cost of the tokens above
                segment.dated_client_costs.append((at, adjustment.unrecorded_usd))

    def _get_segment(
        self, request: Request, day: str, at: float, model: str, prices: Prices | None, scale: float = 1.0
    ) -> Segment:
        record, span = request.record, get_span_at(self._spans, at)
        key = SegmentKey(
            day, span, model, prices, scale, record.branch, record.slash_command, self._agent_id, self._agent_type
        )
        segment = self._segment if self._segment and self._segment.key == key else self._segments.get(key)
        if segment is None:
            segment = self._segments[key] = Segment(key, at, at)
        segment.first_at, segment.last_at = min(segment.first_at, at), max(segment.last_at, at)
        return segment

    def _select_segment(self, segment: Segment | None) -> None:
        """Charge the accumulated carried usage to the current segment, then make `segment` current."""
        if self._segment:
            self._charge_items(self._segment, self._tracker.window, self._carried_usage)
        self._segment, self._carried_usage = segment, TokenUsage()

    def _allocate_iteration(
        self, segment: Segment, request: Request, iteration: BilledIteration, added: TokensByItem
    ) -> None:
        if segment is not self._segment:
            self._select_segment(segment)
        usage = iteration.usage
        is_response = iteration is request.iterations[0]  # this iteration produced the response
        segment.usage.add(usage)
        input_usage = TokenUsage(usage.uncached, usage.cache_read, usage.write_5m, usage.write_1h)
        if is_response and request.misses:
            input_usage.add(self._allocate_miss(segment, request), -1)
        self._allocate_input(segment, request, input_usage, added, is_response=is_response)
        output_items = self._output_items.get(request.record_index) or {UNATTRIBUTED: 1}
        output_per_token = usage.output / sum(output_items.values())
        for item_index, tokens in output_items.items():
            self._get_source_usage(segment, item_index).usage.output += tokens * output_per_token
        if usage.web_searches:
            calls = [
                index for index in output_items if index != UNATTRIBUTED and self._items[index].group == WEB_SEARCH_TOOL
            ]
            searches_per_item = usage.web_searches / len(calls or output_items)
            for item_index in calls or output_items:
                self._get_source_usage(segment, item_index).usage.web_searches += searches_per_item

    def _allocate_miss(self, segment: Segment, request: Request) -> TokenUsage:
        """Charge the cache misses of `request` their writes minus the equivalent reads, and return that usage."""
        usage, missed_tokens = request.usage, sum(miss.tokens or 0 for miss in request.misses)
        # A feed's miss count can include requests that the feed skipped, so cap it at this request's writes.
        if missed_tokens >= usage.written:
            missed = TokenUsage(0, -usage.written, usage.write_5m, usage.write_1h)
        else:
            missed = TokenUsage.build_rewrite(missed_tokens, request.ttl)
        if missed.written:
            source_usage = segment.sources.setdefault(CostSource(CACHE_MISSES, agent=self._agent_type), SourceUsage())
            source_usage.usage.add(missed)
            source_usage.record_size(round(missed.written), request.index)
            segment.missed.add(missed)
        return missed

    def _allocate_input(
        self, segment: Segment, request: Request, input_usage: TokenUsage, added: TokensByItem, *, is_response: bool
    ) -> None:
        """Split `input_usage` between the `added` items and the carried ones. `input_usage` is modified."""
        new_tokens = sum(added.values())
        if new_tokens >= request.used:
            self._charge_items(segment, added or {UNATTRIBUTED: 1}, input_usage, 1 / (new_tokens or 1))
            return
        carried_tokens = request.used - new_tokens
        per_new_token = (
            _compute_new_token_usage(request, input_usage, new_tokens) if is_response and new_tokens else TokenUsage()
        )
        input_usage.add(per_new_token, -new_tokens)
        self._carried_usage.add(input_usage, 1 / carried_tokens)
        # `_carried_usage` is charged to the added items too, so charge them only the difference here.
        per_new_token.add(input_usage, -1 / carried_tokens)
        self._charge_items(segment, added, per_new_token)

    def _count_uses(self, segment: Segment, request: Request, added: TokensByItem) -> None:
        """Add the added tokens, calls, other uses and missing subagents of `request` to `segment`."""
        items = self._items
        for item_index, tokens in added.items():
            source_usage = self._get_source_usage(segment, item_index)
            source_usage.added_tokens += tokens
            if item_index != UNATTRIBUTED and items[item_index].skill and is_invocation(items[item_index]):
                source_usage.call_count += 1
        for item_index in self._output_items.get(request.record_index, ()):
            if items[item_index].type is CALL:
                self._get_source_usage(segment, item_index).call_count += 1
        segment.uses.update(request.record.uses)
        if request.record_index in self._missing_agents and not self._totals.includes_subagents(request.index):
            segment.missing_agents += self._missing_agents[request.record_index]

    def _charge_items(self, segment: Segment, sizes: TokensByItem, per_token: TokenUsage, factor: float = 1) -> None:
        for item_index, tokens in sizes.items():
            source_usage = self._get_source_usage(segment, item_index)
            source_usage.usage.add(per_token, tokens * factor)
            if tokens > source_usage.largest_tokens:
                source_usage.record_size(tokens, self._find_adding_request(item_index))

    def _get_source_usage(self, segment: Segment, item_index: int) -> SourceUsage:
        source = self._sources.get(item_index)
        if source is None:
            source = self._sources[item_index] = get_cost_source(self._items[item_index], self._agent_type)
        return segment.sources.get(source) or segment.sources.setdefault(source, SourceUsage())

    def _find_adding_request(self, item_index: int) -> int:
        """Return the index of the request that added the item, or of the last request if that is unknown."""
        record_index = NO_INDEX if item_index == UNATTRIBUTED else self._items[item_index].request_index
        return self._timeline.request_index_by_record.get(record_index, len(self._timeline.requests) - 1)


def _compute_new_token_usage(request: Request, input_usage: TokenUsage, new_tokens: int) -> TokenUsage:
    """Return the mean usage of the last `new_tokens` tokens of `request`. Cache reads cover a prefix of its input."""
    read_tokens = request.usage.cache_read
    unread_tokens, usage = request.used - read_tokens, TokenUsage()
    # `input_usage` counts missed tokens as reads, but they follow the prefix that was actually read.
    unread = TokenUsage(
        input_usage.uncached, input_usage.cache_read - read_tokens, input_usage.write_5m, input_usage.write_1h
    )
    usage.add(unread, 1 / max(new_tokens, unread_tokens))
    usage.cache_read += max(0, new_tokens - unread_tokens) / new_tokens
    return usage


def _add_client_cost(segment: Segment, usd: float) -> None:
    segment.client_usd += usd
    segment.sources.setdefault(CostSource(UNRECORDED), SourceUsage()).client_usd += usd


def _format_day(at: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(at))


def _group_output_items(parsed: ParsedSession) -> dict[int, TokensByItem]:
    """Return the items of each response, by the index of the request record that produced them.

    An item that no later request sent is assigned to the latest request that added an input item before it.
    """
    output_items: dict[int, TokensByItem] = defaultdict(dict)
    latest_record_index = NO_INDEX
    for item_index, item in enumerate(parsed.items):
        if not (item.type is CALL or item.type is REPLY or item.type is THINKING):
            latest_record_index = max(latest_record_index, item.request_index)
        elif item.request_index == NO_INDEX:
            output_items[latest_record_index][item_index] = item.estimate or 1
        else:
            sender = parsed.requests[item.request_index]
            output_items[sender.previous_index][item_index] = sender.changes.get(item_index) or item.estimate or 1
    output_items.pop(NO_INDEX, None)
    return output_items
