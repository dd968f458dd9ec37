"""Select and move a position in a timeline. A `cursor_index` is the index of a request, or None for the present."""

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from math import inf

from ctxlens_tui.feeds.payload.window import EMPTY_WINDOW_CONFIG
from ctxlens_tui.feeds.readers.feed_log import PayloadSnapshot
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.timeline import Timeline, TimelineHead
from ctxlens_tui.feeds.transcript.records import NO_INDEX


class CursorStop(StrEnum):
    """A type of position that the cursor can move to."""

    REQUEST = "request"
    TURN = "turn"
    MISS = "miss"
    COMPACTION = "compaction"
    LARGEST_TURN = "biggest"
    START = "start"
    END = "end"


class TimelineCursor:
    """The state of `timeline` at `cursor_index`. An index past the last request selects the present."""

    def __init__(self, timeline: Timeline, cursor_index: int | None) -> None:
        self.timeline = timeline
        self.request_index = (
            cursor_index if cursor_index is not None and cursor_index < len(timeline.requests) else None
        )
        if self.request_index is None:
            self.requests = tuple(timeline.requests)
            head = timeline.compute_head()
            self.payload_snapshot = timeline.log.latest
            self.until_time = self.until_offset = inf
        else:
            self.requests = tuple(timeline.requests[: self.request_index + 1])
            head = TimelineHead(self.requests[-1], self.requests[-1].used)
            self.payload_snapshot = self._find_last_payload()
            self.until_time = self.requests[-1].at or 0
            self.until_offset = self.payload_snapshot.offset if self.payload_snapshot else -1
        self.tip, self.used, self.wait_reason = head.tip, head.used, head.wait_reason
        self.pending_compactions = head.compactions
        self.window_config = (
            timeline.log.window_configs[self.payload_snapshot.config_index]
            if self.payload_snapshot
            else EMPTY_WINDOW_CONFIG
        )

    @property
    def is_past(self) -> bool:
        return self.request_index is not None

    @property
    def reported_percent(self) -> int | None:
        return (
            self.payload_snapshot.percent
            if self.payload_snapshot and self.tip and self.tip.sample_index != NO_INDEX
            else None
        )

    def _find_last_payload(self) -> PayloadSnapshot | None:
        """Return the payload of the last request up to the cursor that the feed records."""
        for request in reversed(self.requests):
            if request.sample_index != NO_INDEX:
                return self.timeline.log.samples[request.sample_index].snapshot
        return None


def move_cursor(requests: Sequence[Request], cursor_index: int | None, stop: CursorStop, direction: int) -> int | None:
    """Return the cursor index of the next `stop` in `direction` (1 or -1).

    If there is none, moving forward by turn or request returns None, and any other move returns `cursor_index`.
    """
    if stop == CursorStop.END or not requests:
        return None
    if stop == CursorStop.START:
        return 0
    if stop == CursorStop.LARGEST_TURN:
        turn_ends = _filter_stops(requests, CursorStop.TURN, range(len(requests)))
        return max(turn_ends, key=lambda index: _compute_turn_growth(requests, requests[index]))
    next_index = _find_next_stop(requests, cursor_index, stop, direction)
    if next_index is None and (direction < 0 or stop in (CursorStop.MISS, CursorStop.COMPACTION)):
        return cursor_index
    return next_index


def find_turn_end(requests: Sequence[Request], request_index: int) -> int | None:
    """Return the index of the last request in the turn of `request_index`, or None if that is the present."""
    return next(_filter_stops(requests, CursorStop.TURN, range(request_index, len(requests) - 1)), None)


def _find_next_stop(
    requests: Sequence[Request], cursor_index: int | None, stop: CursorStop, direction: int
) -> int | None:
    last_index = len(requests) - 1
    current_index = last_index if cursor_index is None else min(cursor_index, last_index)
    candidates: Sequence[int]
    if stop in (CursorStop.TURN, CursorStop.REQUEST):
        candidates = range(current_index + direction, last_index if direction > 0 else -1, direction)
    else:  # wrap around, so that one key visits every stop
        distances = range(1, len(requests) + 1)
        candidates = [(current_index + direction * distance) % len(requests) for distance in distances]
    return next(_filter_stops(requests, stop, candidates), None)


def _filter_stops(requests: Sequence[Request], stop: CursorStop, indexes: Iterable[int]) -> Iterator[int]:
    return (index for index in indexes if _is_stop(requests, index, stop))


def _is_stop(requests: Sequence[Request], index: int, stop: CursorStop) -> bool:
    request = requests[index]
    if stop == CursorStop.TURN:
        is_last = index == len(requests) - 1
        return is_last or not request.turn.number or requests[index + 1].turn.start_index != request.turn.start_index
    return stop == CursorStop.REQUEST or bool(request.misses if stop == CursorStop.MISS else request.compactions)


def _compute_turn_growth(requests: Sequence[Request], turn_end: Request) -> int:
    """Return the growth up to `turn_end` since the previous turn, or else since the turn's own first request."""
    return turn_end.used - (turn_end.trend.previous_used or requests[turn_end.turn.start_index].used)
