"""Builds one RequestRecord for each API response, and links it to its turn and to the items that it added."""

from collections.abc import Sequence
from itertools import pairwise
from sys import intern

from msgspec import Struct

from ctxlens_tui.feeds.payload.fields import can_resolve_to
from ctxlens_tui.feeds.transcript import commands, context_table, parser_state, schema, shapes
from ctxlens_tui.feeds.transcript.attribution import TOOL_TYPES, Removal, TokenAttributor
from ctxlens_tui.feeds.transcript.context_table import ContextTable
from ctxlens_tui.feeds.transcript.items import AGENT_RETURN_LABEL, COMMAND_OUTPUT_LABEL, TEAMMATE_MESSAGE_LABEL
from ctxlens_tui.feeds.transcript.labels import MAX_LABEL_LENGTH, QUEUED_PROMPT_LABEL, TYPED_PROMPT_LABEL
from ctxlens_tui.feeds.transcript.parser_state import ConversationPoint, ParserState, SentRequest
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    EVENT,
    ID_SUFFIX_SEPARATOR,
    NO_INDEX,
    PROMPT,
    Item,
    Iteration,
    ParsedSession,
    RequestRecord,
    WindowNotice,
)

FINAL_ITERATION_TYPES = ("message", "fallback_message")
PRICED_SPEEDS = ("standard", "fast")
PRICED_TIERS = ("standard",)
PRICED_REGIONS = ("us", "global", "not_available")


class PendingContent(Struct):
    """The item indexes and removals between two requests. `restart` is the last removal that restarts the window."""

    items: list[int] = []
    removals: list[Removal] = []
    restart: Removal | None = None


class RequestCollector:
    """Appends each response to the session once, however many rows it spans, and has its tokens attributed."""

    def __init__(self, parsed: ParsedSession, state: ParserState) -> None:
        self._parsed, self._state = parsed, state
        self._attributor = TokenAttributor(parsed, state.calibrations)
        # Request id → fixed categories, carried over from a digest that is being rebuilt.
        self.exact_counts: dict[str, dict[str, int]] = {}

    def add_response(
        self, row: schema.Row, request: RequestRecord, point: ConversationPoint
    ) -> ConversationPoint | None:
        """Add or update `request`. Return the point that the blocks of `row` follow, or None for a duplicate."""
        state = self._state
        if request.id == state.message_id and self._is_continuation(row, request, point):
            self._update_latest(request)
            return state.point
        if request.id != state.message_id and f"{request.id} {request.used}" in state.response_keys:
            return None
        self._append_request(row, request, point)
        return state.point

    def apply_table(self, table: ContextTable, count_source: str) -> bool:
        """Correct the latest request with a `/context` table. Return False if `table` describes another window."""
        parsed, index = self._parsed, self._state.point.request_index
        if table.window:
            parsed.notices.append(WindowNotice(index, table.model, table.window, table.buffer))
        if (
            index == NO_INDEX
            or parsed.has_pending_compaction
            or not can_resolve_to(table.model, parsed.requests[index].model)
        ):
            return False
        self._attributor.invalidate_window()
        return context_table.apply_category_counts(parsed, index, table.categories, count_source)

    def _is_continuation(self, row: schema.Row, request: RequestRecord, point: ConversationPoint) -> bool:
        """Return whether `row` is another row of the latest response, given that their message ids are equal.

        A gateway may give every response the same id, and a tool result can lie between two rows of one response.
        """
        state = self._state
        if row.request_id and state.request_id:
            return row.request_id == state.request_id
        if point.turn != state.request_turns[-1]:
            return False
        return not state.has_results or request.used == self._parsed.requests[-1].used

    def _update_latest(self, update: RequestRecord) -> None:
        """Copy the usage of `update` to the latest request. Only the last row of a response has its final usage."""
        stored = self._parsed.requests[-1]
        has_new_size = stored.used != update.used
        stored.uncached, stored.written, stored.read = update.uncached, update.written, update.read
        stored.output, stored.output_is_final = update.output, update.output_is_final
        stored.model, stored.ttl, stored.written_1h = update.model, update.ttl, update.written_1h
        stored.extra_iterations, stored.regional, stored.fast = update.extra_iterations, update.regional, update.fast
        stored.web_searches = max(stored.web_searches, update.web_searches)
        stored.unknown_variant = update.unknown_variant
        stored.miss_reason = update.miss_reason or stored.miss_reason
        if has_new_size:
            self._state.response_keys.add(f"{update.id} {update.used}")
            self._attributor.invalidate_window()
            self._attribute_latest(self._state.request_point)

    def _append_request(self, row: schema.Row, request: RequestRecord, point: ConversationPoint) -> None:
        parsed, state = self._parsed, self._state
        point = self._resolve_point(request, point)
        request.previous_index = point.request_index
        request.opens_turn = point.request_index == NO_INDEX or point.turn != state.request_turns[point.request_index]
        added_indexes = parser_state.list_pending_items(parsed, point)[::-1]
        mark_return(parsed, request, added_indexes, state.returns)
        if state.slash_commands:
            request.slash_command = _find_slash_command(parsed, request, added_indexes, state.slash_commands)
        self._record_id(row, request)
        self._record_send_details(row, request)
        request.uses = commands.pop_uses(state, row)
        parsed.requests.append(request)
        parsed.chosen_model = ""
        state.request_turns.append(point.turn)
        state.request_point, state.has_calls, state.has_results = point, False, False
        self._attribute_latest(point)
        state.point = ConversationPoint(len(parsed.requests) - 1, point.turn)
        state.first_unsent_item = len(parsed.items)
        self._apply_pending_counts(request)

    def _resolve_point(self, request: RequestRecord, point: ConversationPoint) -> ConversationPoint:
        """Return `point`, unless it implies a rewind that did not happen; then return the point in file order."""
        parsed, state = self._parsed, self._state
        follows_latest = point.request_index == len(parsed.requests) - 1
        if follows_latest and not parser_state.is_compaction_bypassed(parsed, state, point):
            return point
        if parser_state.is_rewind(parsed, state, request, point):
            return point
        return parser_state.link_in_file_order(parsed, state)

    def _record_id(self, row: schema.Row, request: RequestRecord) -> None:
        """Record the ids of `request`, and add a unique suffix if it repeats the previous message id."""
        state = self._state
        is_repeat = request.id == state.message_id
        state.message_id, state.request_id = request.id, row.request_id
        state.response_keys.add(f"{request.id} {request.used}")
        if is_repeat:
            for repeated in (self._parsed.requests[-1], request):
                repeated.id = f"{state.message_id}{ID_SUFFIX_SEPARATOR}{repeated.at}"

    def _record_send_details(self, row: schema.Row, request: RequestRecord) -> None:
        """Set the send time and shape of `request`, and how its fixed part differs from the previous request's."""
        state = self._state
        recorded = state.sent_requests.get(row.request_ref)
        sent_request = recorded or SentRequest(state.latest_shape, state.betas or [])
        request.sent_at = self._validate_send_time(
            sent_request.at or schema.parse_timestamp(state.last_timestamp), request
        )
        request.shape_row = state.shape_rows.get(sent_request.shape, NO_INDEX)
        request.shape_is_known = request.shape_row != NO_INDEX
        if state.request_shapes:
            request.change_descriptions = self._describe_changes(sent_request, row.effort) or None
        state.betas, state.effort = sent_request.betas, row.effort
        state.request_shapes.append(sent_request.shape)
        if row.request_ref:
            self._mark_unrecorded_as_copies(is_recorded=recorded is not None)

    def _validate_send_time(self, sent_at: float | None, request: RequestRecord) -> float | None:
        """Return `sent_at` if it lies between the previous response and that of `request`, otherwise None."""
        requests = self._parsed.requests
        earliest = (requests[-1].at or 0) if requests else 0
        return sent_at if sent_at and earliest <= sent_at <= (request.at or 0) else None

    def _mark_unrecorded_as_copies(self, *, is_recorded: bool) -> None:
        """Mark the leading requests that lack an `api-request` row as copies, once a request has such a row.

        A fork copies its parent's responses without a marker, but omits their `api-request` rows.
        """
        state, requests = self._state, self._parsed.requests
        if state.unrecorded_count != len(requests):
            return
        if is_recorded:
            for copy in requests:
                copy.is_copy = True
        else:
            state.unrecorded_count += 1

    def _describe_changes(self, sent_request: SentRequest, effort: str | None) -> dict[str, str]:
        state = self._state
        descriptions = {}
        if sent_request.shape != state.request_shapes[-1]:
            old, new = state.shapes.get(state.request_shapes[-1]), state.shapes.get(sent_request.shape)
            descriptions = shapes.describe_shape_changes(old, new) if old and new else {}
        if state.betas and sent_request.betas and set(sent_request.betas) != set(state.betas):
            descriptions["betas_changed"] = shapes.describe_change(state.betas, sent_request.betas, [])
        if state.effort and effort and effort != state.effort:
            descriptions["effort_changed"] = f"{state.effort[:20]} to {effort[:20]}"
        return descriptions

    def _apply_pending_counts(self, request: RequestRecord) -> None:
        state = self._state
        if table := state.pending_table:
            state.pending_table = None
            self.apply_table(table, context_table.COUNT_SOURCE_CONTEXT)
        if categories := self.exact_counts.get(request.id):
            self.apply_table(ContextTable(request.model, None, None, categories), context_table.COUNT_SOURCE_EXACT)

    def _attribute_latest(self, point: ConversationPoint) -> None:
        """Attribute the growth of the latest request to the items that precede `point`."""
        parsed, state = self._parsed, self._state
        index, request = len(parsed.requests) - 1, parsed.requests[-1]
        pending = self._collect_pending(point)
        self._link_compactions(index)
        previous, shape = request.previous_index, state.request_shapes[index]
        request.starts_window = previous == NO_INDEX or pending.restart is not None
        request.is_expected_rebuild = bool(pending.removals)
        has_new_shape = previous == NO_INDEX or shape != state.request_shapes[previous]
        if not has_new_shape and parsed.requests[previous].model == request.model:
            request.count_source = parsed.requests[previous].count_source
        loads_tools = any(parsed.items[item_index].type in TOOL_TYPES for item_index in pending.items)
        self._attributor.attribute_request(
            index,
            pending.items,
            pending.removals,
            state.shapes.get(shape) if has_new_shape or loads_tools else None,
            is_history_missing=state.is_history_missing and index == 0 and pending.restart is None,
        )

    def _link_compactions(self, index: int) -> None:
        """Link every pending compaction to the request at `index`, including any that a rewind has undone."""
        for compaction in reversed(self._parsed.compactions):
            if compaction.request_index != NO_INDEX:
                break
            compaction.request_index = index

    def _collect_pending(self, point: ConversationPoint) -> PendingContent:
        """Return the content between the previous request and `point`. Before a restart, only preserved items count."""
        pending, items = PendingContent(), self._parsed.items
        for index in parser_state.list_pending_items(self._parsed, point):
            if items[index].type != EVENT:
                if pending.restart is None or index in pending.restart.preserved:
                    pending.items.append(index)
            elif pending.restart is None:
                removal = self._state.removals[index]
                pending.removals.append(removal)
                pending.restart = removal if removal.restarts_window else None
        pending.items.reverse()
        return pending


def parse_request(row: schema.Row) -> RequestRecord | None:
    """Return the request that `row` answers, or None for an API error, an interruption or all-zero usage."""
    message = row.message
    if message is None or message.usage is None or row.is_api_error_message or message.model == "<synthetic>":
        return None
    request = _build_request(row, message, message.usage)
    if message.diagnostics and message.diagnostics.cache_miss_reason:
        request.miss_reason = message.diagnostics.cache_miss_reason.type
    return request if request.used else None


def _build_request(row: schema.Row, message: schema.Message, usage: schema.UsageCounts) -> RequestRecord:
    final_usage, extra_iterations = _split_iterations(usage, message.model) if usage.iterations else (usage, ())
    counts = _parse_usage(final_usage, message.model)
    request = RequestRecord(
        id=message.id or row.uuid,
        at=schema.parse_timestamp(row.timestamp),
        model=counts.model,
        uncached=counts.uncached,
        written=counts.written,
        read=counts.read,
        output=counts.output,
        ttl="",
        fast=usage.speed == "fast",
        output_is_final=message.stop_reason is not None,
        regional=usage.inference_geo == "us",
        extra_iterations=extra_iterations,
        is_copy=row.forked_from is not None,
        web_searches=round(usage.server_tool_use.web_search_requests) if usage.server_tool_use else 0,
        unknown_variant=_find_unknown_variant(usage),
        branch=intern(row.git_branch[:MAX_LABEL_LENGTH]) if row.git_branch else "",
    )
    if final_usage.cache_creation and counts.written:
        request.written_1h = counts.written_1h
        request.ttl = "1h" if 2 * counts.written_1h > counts.written else "5m"
    return request


def _find_unknown_variant(usage: schema.UsageCounts) -> str:
    """Return a description of the speed, tier or region in `usage` that has no known price, or ""."""
    if usage.speed and usage.speed not in PRICED_SPEEDS:
        return f"{usage.speed[:40]} speed"
    if usage.service_tier and usage.service_tier not in PRICED_TIERS:
        return f"{usage.service_tier[:40]} tier"
    if usage.inference_geo and usage.inference_geo not in PRICED_REGIONS:
        return f"{usage.inference_geo[:40]} region"
    return ""


def _split_iterations(usage: schema.UsageCounts, model: str) -> tuple[schema.UsageCounts, tuple[Iteration, ...]]:
    """Return the usage of the iteration that produced the answer, and the other iterations.

    With an advisor call or a fallback, only the former describes the window, but all of them are billed.
    """
    iterations = usage.iterations or []
    for iteration in reversed(iterations):
        if iteration.type in FINAL_ITERATION_TYPES:
            return iteration, tuple([_parse_usage(other, model) for other in iterations if other is not iteration])
    return usage, ()


def _parse_usage(usage: schema.UsageCounts, model: str) -> Iteration:
    written, written_1h = round(usage.cache_creation_input_tokens or 0), 0
    if writes_by_ttl := usage.cache_creation:
        written_1h = round(writes_by_ttl.ephemeral_1h_input_tokens)
        # Before Claude Code 2.1.152, cache writes may be reported only by TTL.
        written = written or written_1h + round(writes_by_ttl.ephemeral_5m_input_tokens)
    return Iteration(
        model=intern(usage.model or model),
        uncached=round(usage.input_tokens or 0),
        written=written,
        read=round(usage.cache_read_input_tokens or 0),
        output=round(usage.output_tokens),
        written_1h=min(written, written_1h),
    )


def mark_return(
    parsed: ParsedSession, request: RequestRecord, added_indexes: Sequence[int], launches: dict[int, int]
) -> None:
    """Set `request.is_return` and `request.launched_by` from the items at `added_indexes`, which precede it.

    A return is a message from a background task or a teammate. `launches` maps its item index to the index of the
    request that launched its sender, or to NO_INDEX if that is unknown. A teammate that this session did not launch is
    absent from `launches`, and its message counts as a prompt.
    """
    launch_indexes = [launches[index] for index in added_indexes if index in launches]
    if not launch_indexes or request.previous_index == NO_INDEX:
        return
    items = [parsed.items[index] for index in added_indexes]
    is_mid_turn = not request.opens_turn and any(item.type is CALL for item in items)
    if not (is_mid_turn or _has_user_prompt(items)):
        request.is_return, request.launched_by = True, max(launch_indexes)


def _has_user_prompt(items: list[Item]) -> bool:
    """Return whether `items` has a user's prompt, other than a local command (`/model`) followed by its output."""
    return any(
        item.type is PROMPT
        and item.label in (TYPED_PROMPT_LABEL, QUEUED_PROMPT_LABEL)
        and not (next_item and next_item.label == COMMAND_OUTPUT_LABEL)
        for item, next_item in pairwise([*items, None])
        if item
    )


def mark_stored_returns(parsed: ParsedSession) -> None:
    """Mark the returns in a `parsed` from before parser revision 3, which did not record their launches."""
    has_teammates = any("@" in agent_id for agent_id in parsed.agents)
    labels = (AGENT_RETURN_LABEL, TEAMMATE_MESSAGE_LABEL) if has_teammates else (AGENT_RETURN_LABEL,)
    launches = {
        index: NO_INDEX for index, item in enumerate(parsed.items) if item.type is PROMPT and item.label in labels
    }
    if not launches:
        return
    items_by_request: dict[int, list[int]] = {}
    unsent: list[int] = []  # such as a message that a compaction dropped before the next request
    for index, item in enumerate(parsed.items):
        unsent.append(index)
        if 0 <= item.request_index < len(parsed.requests):
            items_by_request.setdefault(item.request_index, []).extend(unsent)
            unsent.clear()
    for request_index, added_indexes in items_by_request.items():
        mark_return(parsed, parsed.requests[request_index], added_indexes, launches)


def _find_slash_command(
    parsed: ParsedSession, request: RequestRecord, added_indexes: list[int], slash_commands: dict[int, str]
) -> str:
    """Return the slash command that started the turn in which `request` counts, or "".

    `added_indexes` are the items since the previous request. Of several prompts, the last one starts the turn.
    """
    if request.is_return:
        return parsed.requests[_find_owning_request(parsed.requests, request)].slash_command
    if not request.opens_turn:
        return parsed.requests[request.previous_index].slash_command
    next_label = ""
    for index in reversed(added_indexes):
        label = parsed.items[index].label
        if label == TYPED_PROMPT_LABEL and next_label != COMMAND_OUTPUT_LABEL:
            return slash_commands.get(index, "")
        next_label = label
    return ""


def _find_owning_request(requests: list[RequestRecord], request: RequestRecord) -> int:
    """Return the index of a request of the turn in which the return `request` counts.

    That is the turn of its launch, or the current turn if the launch is unknown or a rewind has undone it.
    """
    current_start = _find_turn_start(requests, request.previous_index)
    if request.launched_by == NO_INDEX:
        return current_start
    launch_start, ancestor = _find_turn_start(requests, request.launched_by), current_start
    while ancestor > launch_start:
        ancestor = requests[ancestor].previous_index
    return request.launched_by if ancestor == launch_start else current_start


def _find_turn_start(requests: list[RequestRecord], index: int) -> int:
    """Return the index of the last request, at or before `index` on its chain, that follows a user's prompt."""
    while requests[index].is_return or not requests[index].opens_turn:
        index = requests[index].previous_index
    return index
