"""The simulator's input: a session's requests, with the data needed to price them under other settings."""

from collections import Counter
from enum import IntEnum
lazy from statistics import median_low

from msgspec import Struct

from ctxlens_tui.feeds.payload.fields import LONG_WINDOW, SHORT_WINDOW, get_default_model_window, is_same_model
from ctxlens_tui.feeds.payload.window import DEFAULT_BUFFER, EffectiveWindow, parse_client_version
from ctxlens_tui.feeds.pricing import Prices, TokenUsage, find_prices
from ctxlens_tui.feeds.readers.environment import ProjectSpan, get_span_at
from ctxlens_tui.feeds.simulation.removals import INSTRUCTIONS
from ctxlens_tui.feeds.transcript.records import (
    MCP_TOOLS,
    NO_INDEX,
    REMINDER,
    SERVER,
    SKILL,
    SKILLS,
    Item,
    ParsedSession,
    format_extension_key,
)
lazy from ctxlens_tui.feeds.cost.client_totals import ClientTotals
lazy from ctxlens_tui.feeds.timeline.compactions import InitialWindow
lazy from ctxlens_tui.feeds.timeline.requests import Request
lazy from ctxlens_tui.feeds.timeline.timeline import Conversation, Timeline

DEFAULT_START_TOKENS = 30_000  # for a conversation whose initial context was not recorded
FIRST_CLIENT_WITH_IDLE_COMPACTION = (2, 1, 286)


class RestartReason(IntEnum):
    AUTO = 0  # a compaction at the limit
    IDLE = 1  # the client's compaction during a break
    MANUAL = 2  # a compaction that the user requested
    CLEARED = 3  # a new window with no summary


class WindowRestart(Struct, array_like=True, gc=False):
    """A recorded compaction or clear."""

    reason: RestartReason
    window_tokens: int  # before the restart
    summary_tokens: int | None
    gap_seconds: float  # from the start of the preceding request to the start of the summary request


class TieredRates(Struct, array_like=True, frozen=True):
    standard: Prices
    long_context: Prices  # equal to `standard` for a model with one tier

    def get_prices(self, input_tokens: int) -> Prices:
        return self.long_context if input_tokens > self.long_context.threshold_tokens else self.standard


class SimulatedRequest(Struct, array_like=True, omit_defaults=True, gc=False):
    """One recorded request, as the simulator reads it."""

    at: float
    gap_seconds: float  # since the start of the preceding request
    used: int
    uncached: int
    read: int
    write_1h: int
    output: int
    ttl: str
    rates_index: int  # into `SimulationInput.rates`; NO_INDEX if the request has no price
    is_counted: bool = True  # False if it has no price, or counts in another session or project
    price_scale: float = 1.0  # Claude Code's prices divided by the list prices, where they were lower
    is_expired: bool = False  # it missed the cache, and TTL expiry was the only cause
    restart: WindowRestart | None = None
    extension_tokens: dict[str, int] | None = None  # by extension key, from this request on; None if unchanged

    @property
    def usage(self) -> TokenUsage:
        write_5m = self.used - self.uncached - self.read - self.write_1h
        return TokenUsage(self.uncached, self.read, write_5m, self.write_1h, self.output)


class ConversationTrace(Struct, array_like=True):
    """The requests of a main conversation or a subagent, and the conditions under which they ran."""

    is_main: bool
    model: str
    model_window: int
    limit: int  # the compaction threshold that was in effect
    start_tokens: int  # the initial context
    prefix_tokens: int  # the part of the initial context that stays cached through a compaction
    shared_prefix_tokens: int  # still cached after an expiry, because other sessions keep them warm
    supports_idle_compaction: bool  # its client compacted by itself during breaks, if it was left running
    requests: list[SimulatedRequest]
    profile: str = ""  # the Claude Code configuration directory that it ran under


class SimulationInput(Struct, array_like=True):
    """The traces of one session, and the rates that their requests refer to."""

    project: str = ""
    rates: list[TieredRates] = []
    traces: list[ConversationTrace] = []
    server_names: list[str] = []  # the configured names of the MCP servers that sent instructions

    def restrict_to_project(self, spans: list[ProjectSpan], project: str) -> None:
        """Stop counting the cost of requests outside `project`. Those requests still fill the window."""
        included_spans = [span for span in spans if span.matches_project(project)]
        if len(included_spans) == len(spans):
            return
        self.project = included_spans[-1].directory
        for trace in self.traces:
            for request in trace.requests:
                if get_span_at(spans, request.at) not in included_spans:
                    request.is_counted = False


class TraceBuilder:
    """Builds the traces of one session's conversations, and collects their distinct rates in `rate_indexes`."""

    def __init__(
        self,
        window: EffectiveWindow | None,
        model_window: int | None,
        totals: ClientTotals,
        default_at: float,
        profile: str,
    ) -> None:
        """Take the main conversation's final `window` and `model_window`. `default_at` dates undated requests."""
        self._window = window
        self._model_window = model_window
        self._totals = totals
        self._default_at = default_at
        self._profile = profile
        self._main_model = ""
        self.rate_indexes: dict[TieredRates, int] = {}
        self._rates_index_cache: dict[object, int] = {}

    def build_trace(self, conversation: Conversation) -> ConversationTrace:
        """Return the trace of `conversation`. The first call must be for the main conversation."""
        timeline = conversation.timeline
        last_request = timeline.requests[-1]
        self._main_model = self._main_model or last_request.model
        default_start_tokens = min(DEFAULT_START_TOKENS, timeline.requests[0].used)
        start = timeline.find_initial_window() or InitialWindow(default_start_tokens, default_start_tokens)
        model_window = self._infer_model_window(timeline)
        uses_main_model = is_same_model(last_request.model, self._main_model)
        requests = self._build_requests(conversation)
        cold_reads = [request.read for request in requests if request.is_expired] or [requests[0].read]
        client_version = parse_client_version(timeline.parsed.version)
        return ConversationTrace(
            is_main=conversation.agent is None,
            model=last_request.model,
            model_window=model_window,
            limit=self._window.limit if self._window and uses_main_model else model_window - DEFAULT_BUFFER,
            start_tokens=start.tokens,
            prefix_tokens=start.prefix_tokens,
            shared_prefix_tokens=min(start.prefix_tokens, median_low(cold_reads)),
            supports_idle_compaction=client_version >= FIRST_CLIENT_WITH_IDLE_COMPACTION and last_request.ttl == "1h",
            requests=requests,
            profile=self._profile,
        )

    def _infer_model_window(self, timeline: Timeline) -> int:
        model = timeline.requests[-1].model
        peak_tokens = max(request.used for request in timeline.requests)
        recorded_window = self._model_window if is_same_model(model, self._main_model) else None
        model_window = recorded_window or get_default_model_window(model) or SHORT_WINDOW
        return model_window if peak_tokens <= model_window else LONG_WINDOW

    def _build_requests(self, conversation: Conversation) -> list[SimulatedRequest]:
        timeline = conversation.timeline
        tokens_by_record = _compute_extension_tokens(timeline.parsed)
        simulated_requests = []
        at, previous_started_at = self._default_at, None
        extension_tokens: dict[str, int] = {}
        for request in timeline.requests:
            at = request.at or at
            gap_seconds = (
                request.started_at - previous_started_at if request.started_at and previous_started_at else 0.0
            )
            simulated = self._build_request(conversation, request, at, gap_seconds)
            if request.record_index != NO_INDEX and tokens_by_record[request.record_index] != extension_tokens:
                simulated.extension_tokens = extension_tokens = tokens_by_record[request.record_index]
            simulated_requests.append(simulated)
            previous_started_at = request.started_at
        return simulated_requests

    def _build_request(
        self, conversation: Conversation, request: Request, at: float, gap_seconds: float
    ) -> SimulatedRequest:
        timeline, record = conversation.timeline, request.record
        follows_restart = request.index > 0 and (request.compactions or record.starts_window)
        return SimulatedRequest(
            at=at,
            gap_seconds=gap_seconds,
            used=request.used,
            uncached=record.uncached,
            read=record.read,
            write_1h=round(request.usage.write_1h),
            output=record.output,
            ttl=request.ttl or "5m",
            rates_index=NO_INDEX if request.cost is None else self._register_rates(timeline, request),
            is_counted=request.cost is not None and not request.is_copy,
            price_scale=self._totals.get_adjustment(conversation, request).scale,
            is_expired=_is_expiry_miss(request),
            restart=_build_restart(timeline, request) if follows_restart else None,
        )

    def _register_rates(self, timeline: Timeline, request: Request) -> int:
        """Return the index of the rates of `request`, and add them to `rate_indexes` if they are new."""
        day = int((request.at or 0) // 86_400)  # prices change at midnight UTC
        key = (request.model, request.prices, day)
        if key not in self._rates_index_cache:
            standard, long_context = (find_prices(timeline.prices, request.record, tokens) for tokens in (1, 10**7))
            assert standard and long_context
            rates = TieredRates(standard, long_context)
            self._rates_index_cache[key] = self.rate_indexes.setdefault(rates, len(self.rate_indexes))
        return self._rates_index_cache[key]


def _is_expiry_miss(request: Request) -> bool:
    """Return whether `request` missed the cache with TTL expiry as the only cause."""
    causes = [cause for miss in request.misses for cause in miss.causes]
    return bool(causes) and all(cause.startswith("ttl_expired") for cause in causes)


def _build_restart(timeline: Timeline, request: Request) -> WindowRestart:
    """Return the restart that directly precedes `request`."""
    if not request.compactions:
        return WindowRestart(RestartReason.CLEARED, timeline.requests[request.index - 1].used, None, 0)
    compaction = request.compactions[0]
    if compaction.idle:
        reason = RestartReason.IDLE
    elif compaction.trigger == "auto":
        reason = RestartReason.AUTO
    else:
        reason = RestartReason.MANUAL
    diff = timeline.get_compaction_diff(request)
    return WindowRestart(reason, diff.window_tokens, diff.summary_tokens or None, diff.idle_seconds)


def _compute_extension_tokens(parsed: ParsedSession) -> list[dict[str, int]]:
    """Return the tokens of each extension in the window, for each request record of `parsed`."""
    keys_by_item = {index: key for index, item in enumerate(parsed.items) if (key := _get_extension_key(item))}
    item_tokens: list[dict[int, int]] = []
    extension_tokens: list[dict[str, int]] = []
    for record in parsed.requests:
        continues_window = not record.starts_window and record.previous_index != NO_INDEX
        changes = {index: record.changes[index] for index in record.changes.keys() & keys_by_item.keys()}
        item_tokens.append(item_tokens[record.previous_index] if continues_window else {})
        extension_tokens.append(extension_tokens[record.previous_index] if continues_window else {})
        if changes:
            item_tokens[-1] = item_tokens[-1] | changes
            extension_tokens[-1] = _sum_by_extension(item_tokens[-1], keys_by_item)
    return extension_tokens


def _sum_by_extension(item_tokens: dict[int, int], keys_by_item: dict[int, str]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for item_index, tokens in item_tokens.items():
        totals[keys_by_item[item_index]] += tokens
    return {key: tokens for key, tokens in totals.items() if tokens > 0}


def _get_extension_key(item: Item) -> str:
    """Return the key of the server tools, server instructions or skill that `item` holds, or an empty string."""
    if item.type is MCP_TOOLS and item.group:
        return format_extension_key(SERVER, item.group)
    if item.type is REMINDER and item.server:
        return format_extension_key(INSTRUCTIONS if item.label.startswith("mcp instructions") else SERVER, item.server)
    return format_extension_key(SKILL, item.skill) if item.type is SKILLS and item.skill else ""
