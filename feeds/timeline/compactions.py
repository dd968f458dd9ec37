"""Compares the windows on each side of a compaction: what it dropped, retained and cost, and what was read again."""

from collections.abc import Iterable
from itertools import takewhile

from msgspec import Struct

from ctxlens_tui.feeds.pricing import PriceSource, TokenUsage, compute_cost, find_prices
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.transcript.labels import MESSAGE_KINDS, Kind, classify_item
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    MESSAGE_TYPES,
    NO_INDEX,
    REMINDER,
    SUMMARY,
    TTL_SECONDS,
    ParsedSession,
)

PREFIX_KINDS = (Kind.SYSTEM_AND_TOOLS, Kind.SYSTEM_PROMPT, Kind.SYSTEM_TOOLS, Kind.MCP_TOOLS)  # precede all messages
CONVERSATION_KINDS = (MESSAGE_KINDS - {Kind.REMINDERS}) | {Kind.UNATTRIBUTED}
CONVERSATION_TYPES = MESSAGE_TYPES - {SUMMARY, REMINDER}

type TokensByItem = dict[int, int]  # keyed by an index into ParsedSession.items


class InitialWindow(Struct, frozen=True, array_like=True):
    """The size of a conversation's window before its first prompt."""

    tokens: int
    prefix_tokens: int  # the part that stays cached across a compaction or a `/clear`


class CompactionDiff:
    """The difference between the window of `request`, which is the first after a compaction, and the previous one."""

    def __init__(self, parsed: ParsedSession, requests: list[Request], request: Request, prices: PriceSource) -> None:
        self._parsed, self._items, self._prices = parsed, parsed.items, prices
        self._requests, self._request = requests, request
        self._compaction, self._preceding = request.compactions[0], requests[max(0, request.index - 1)]
        record_index = request.record_index
        is_recorded = record_index != NO_INDEX
        self._new_window = parsed.compute_window(record_index) if is_recorded else {}
        self._old_window = parsed.compute_window(parsed.requests[record_index].previous_index) if is_recorded else {}
        summary_indexes = (index for index in self._new_window if self._items[index].type is SUMMARY)
        self.summary_index = max(summary_indexes, default=NO_INDEX)
        self.summary_tokens = self._new_window.get(self.summary_index, 0)

    @property
    def window_tokens(self) -> int:
        """The size of the summarized window. If it had reached the limit, this includes the pending tool results."""
        compaction = self._compaction
        pending_tokens = self._count_pending_tokens() if compaction.trigger == "auto" and not compaction.idle else 0
        return max(compaction.tokens_before or 0, self._preceding.used + pending_tokens)

    @property
    def idle_seconds(self) -> float:
        """The time from the start of the preceding request to the start of the summary's request."""
        compaction, started_at = self._compaction, self._preceding.started_at
        return compaction.at - (compaction.duration_seconds or 0) - started_at if compaction.at and started_at else 0

    def compute_summary_cost(self) -> float | None:
        """Estimate the cost of the summary's request, which has no transcript row, at the preceding model's prices."""
        preceding, window_tokens = self._preceding, self.window_tokens
        prices = find_prices(self._prices, preceding.record, window_tokens)
        if prices is None or self._request.previous_index == NO_INDEX or not self.summary_tokens:
            return None
        is_warm = self.idle_seconds <= TTL_SECONDS.get(preceding.ttl, TTL_SECONDS["5m"])
        cached_tokens = preceding.record.cached if is_warm else 0
        return compute_cost(TokenUsage.build_summary(window_tokens, cached_tokens, self.summary_tokens), prices)

    def find_dropped_items(self) -> TokensByItem:
        """Return the messages that are in the old window but not in the new one."""
        return self._select_messages(self._old_window, self._old_window.keys() - self._new_window.keys())

    def find_retained_items(self) -> TokensByItem:
        """Return the messages in the new window that were added before the compaction."""
        record_index, compactions = self._request.record_index, self._parsed.compactions
        boundary = max(
            (compaction.item_index for compaction in compactions if compaction.request_index == record_index), default=0
        )
        return self._select_messages(self._new_window, (index for index in self._new_window if index < boundary))

    def list_following_requests(self, max_count: int | None = None) -> list[Request]:
        """Return the requests from this compaction to the next, at most `max_count` of them."""
        first_index = self._request.index
        later_requests = self._requests[first_index + 1 : first_index + max_count if max_count else None]
        return [self._request, *takewhile(lambda request: not request.compactions, later_requests)]

    def find_reread_files(self, requests: list[Request]) -> TokensByItem:
        """Return the first new read of each dropped file in `requests`."""
        items, rereads = self._items, {}
        paths = {items[index].path for index in self.find_dropped_items() if items[index].file}
        for request in requests:
            for index, tokens in request.record.changes.items():
                item = items[index]
                if (
                    item.file
                    and item.type is not CALL
                    and item.request_index == request.record_index
                    and item.path in paths
                ):
                    paths.remove(item.path)
                    rereads[index] = tokens
        return rereads

    def _count_pending_tokens(self) -> int:
        """Return the tokens that the request added, and would also have added without the compaction."""
        record_index = self._request.record_index
        items = ((self._items[index], tokens) for index, tokens in self._new_window.items())
        return sum(
            tokens for item, tokens in items if item.request_index == record_index and item.type in CONVERSATION_TYPES
        )

    def _select_messages(self, window: TokensByItem, item_indexes: Iterable[int]) -> TokensByItem:
        return {index: window[index] for index in sorted(item_indexes) if self._items[index].type in MESSAGE_TYPES}


def compute_initial_window(
    parsed: ParsedSession, first_request: Request, *, feed_includes_start: bool
) -> InitialWindow | None:
    """Return the window that precedes the first prompt, or None if the recording begins mid-conversation.

    `feed_includes_start` means that the feed began before `first_request`.
    """
    window = parsed.compute_window(first_request.record_index)
    if not window:
        is_initial = feed_includes_start and not first_request.compactions
        return InitialWindow(first_request.used, first_request.used) if is_initial else None
    sizes = [(classify_item(parsed.items[index]), tokens) for index, tokens in window.items()]
    prefix_tokens = sum(tokens for kind, tokens in sizes if kind in PREFIX_KINDS)
    initial_tokens = sum(tokens for kind, tokens in sizes if kind not in CONVERSATION_KINDS)
    return InitialWindow(initial_tokens, prefix_tokens) if prefix_tokens else None
