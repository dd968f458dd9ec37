"""The immutable records of a timeline: a request as the feed and the transcript together show it, and its parts."""

from enum import StrEnum

from msgspec import Struct

from ctxlens_tui.feeds.payload.turns import GrowthTrend
from ctxlens_tui.feeds.pricing import BilledIteration, Prices, TokenUsage, compute_cost
from ctxlens_tui.feeds.transcript.records import RequestRecord


class TimelineCompaction(Struct, frozen=True):
    """A compaction, with the size of the window on each side of it."""

    at: float | None
    trigger: str | None
    tokens_before: int | None
    tokens_after: int | None  # None until a request follows
    idle: bool = False  # triggered by inactivity, not by the size of the window
    duration_seconds: float | None = None


class CauseSource(StrEnum):
    """The origin of a cache miss's causes."""

    CLIENT = "client"
    SERVER = "server"
    INFERRED = "inferred"


class CauseDetail(Struct, frozen=True):
    """The description of the change behind one cause of a cache miss."""

    cause: str
    description: str
    short_description: str = ""


class CacheMiss(Struct, frozen=True):
    """A request's failure to read tokens that the previous request had cached."""

    request_index: int
    at: float | None
    causes: tuple[str, ...]
    tokens: int | None
    cost: float | None
    cause_source: CauseSource
    list_usd: float | None = None  # `cost` at list price, whatever the timeline's unit
    is_cost_estimated: bool = False  # as in `Request`
    cause_details: tuple[CauseDetail, ...] = ()
    idle_seconds: float | None = None
    previous_ttl: str = ""
    diagnosis: str = ""  # the API's reason for the miss
    has_estimated_tokens: bool = False  # `tokens` is an equal share of the total of several misses


class TurnPosition(Struct, frozen=True, gc=False):
    """A request's position in its turn, which is the requests from one user prompt to the next."""

    number: int  # 0 if turns are unknown
    start_index: int  # index of the turn's first request
    request_count: int  # up to and including this request


class RunningTotals(Struct, frozen=True, gc=False):
    """Cumulative values over all requests up to and including one."""

    read_tokens: int = 0
    input_tokens: int = 0
    spent_cost: float = 0.0  # of the session's own requests
    copied_cost: float = 0.0  # of the requests copied from another session
    unpriced_count: int = 0  # the number of the session's own requests that have no price
    read_cost_per_token: float | None = 0.0  # the cost of reading one token in every request that read the cache
    max_used: int = 0  # the maximum `used` since the last model change
    max_uncompacted_used: int = 0  # the same maximum, over the requests whose next request came without a compaction


class Request(Struct, frozen=True, gc=False, kw_only=True):
    """One request of a conversation, with its price, turn and running totals."""

    index: int
    record_index: int  # an index into ParsedSession.requests, or NO_INDEX
    sample_index: int  # an index into FeedLog.samples, or NO_INDEX
    previous_index: int  # index of its parent request, which after a rewind is not the preceding one
    record: RequestRecord
    iterations: tuple[BilledIteration, ...]  # the iteration that produced the response is first
    used: int
    ttl: str
    is_copy: bool  # it is billed to another session
    cost: float | None  # in the timeline's unit
    is_cost_estimated: bool = False  # `cost` is in percent of a quota, and no readings bracket the request
    unpriced_model: str = ""  # if `cost` is None, the model and variant that have no price
    turn: TurnPosition
    billed_turn: TurnPosition  # `turn`, or the earlier turn that launched the task whose result it answers
    trend: GrowthTrend
    totals: RunningTotals
    compactions: tuple[TimelineCompaction, ...] = ()  # between its parent request and this one
    misses: tuple[CacheMiss, ...] = ()

    @property
    def at(self) -> float | None:
        return self.record.at

    @property
    def started_at(self) -> float | None:
        return self.record.cache_started_at

    @property
    def model(self) -> str:
        return self.record.model

    @property
    def usage(self) -> TokenUsage:
        return self.iterations[0].usage

    @property
    def prices(self) -> Prices | None:
        return self.iterations[0].prices

    def compute_rewrite_cost(self, tokens: int) -> float | None:
        """Return the extra cost of writing `tokens` to the cache in this request instead of reading them."""
        return compute_cost(TokenUsage.build_rewrite(tokens, self.ttl), self.prices) if self.prices else None

    def compute_read_cost(self, tokens: int, last_request: Request) -> float | None:
        """Return the cost of reading `tokens` from the cache in each later request, up to `last_request`."""
        start_cost, end_cost = self.totals.read_cost_per_token, last_request.totals.read_cost_per_token
        return None if start_cost is None or end_cost is None else tokens * (end_cost - start_cost)

    def compute_write_and_read_cost(self, tokens: int, last_request: Request) -> float | None:
        """Return the cost of writing `tokens` to the cache in this request and reading them up to `last_request`."""
        read_cost = self.compute_read_cost(tokens, last_request)
        if self.prices is None or read_cost is None:
            return None
        return read_cost + compute_cost(TokenUsage.build_write(tokens, self.ttl), self.prices)
