"""Attributes each request's measured growth to the items that were added since the previous request.

It also tracks the fixed part of the window through compactions and shape changes, and infers from sizes alone when
thinking leaves or re-enters the window, which no row records.
"""

from msgspec import Struct

from ctxlens_tui.feeds.payload import fields
from ctxlens_tui.feeds.transcript.estimation import (
    CLEARED_RESULT_TOKENS,
    MAX_GROWTH_RATIO,
    MIN_GROWTH_RATIO,
    WindowDraft,
    distribute_remaining,
    distribute_tokens,
)
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    CUSTOM_AGENTS,
    IMAGE,
    MCP_TOOLS,
    MEMORY_FILES,
    NO_INDEX,
    REPLY,
    RESULT,
    SKILLS,
    SYSTEM_AND_TOOLS,
    SYSTEM_PROMPT,
    SYSTEM_TOOLS,
    THINKING,
    UNATTRIBUTED,
    Item,
    ParsedSession,
    RequestRecord,
)
from ctxlens_tui.feeds.transcript.shapes import ShapePart

TOOL_TYPES = (SYSTEM_TOOLS, MCP_TOOLS)
LISTING_TYPES = (MEMORY_FILES, SKILLS, CUSTOM_AGENTS)

OLD_TOKENIZER_SCALE = 0.8
PRIOR_WEIGHT_TOKENS = 2000
MIN_CALIBRATION_TOKENS = 300
MIN_FINAL_OUTPUT_RATIO = 0.4
TOKENIZER_TOLERANCE = 0.03


class Removal(Struct, array_like=True):
    """An event that removed items from the window: a compaction, a `/clear` or a clearing of tool results."""

    restarts_window: bool
    compaction: int = NO_INDEX
    preserved: list[int] = []
    cleared_results: list[str] = []


class Calibration(Struct, array_like=True):
    """The running totals of measured and estimated tokens for one model."""

    measured: float
    estimated: float

    def add_sample(self, draft: WindowDraft) -> None:
        """Add the growth of `draft` to the totals, if it is large enough and close to its estimate."""
        measured, expected = draft.remaining, draft.expected
        if expected > MIN_CALIBRATION_TOKENS and MIN_GROWTH_RATIO < measured / expected < MAX_GROWTH_RATIO:
            self.measured += measured
            self.estimated += expected / draft.scale


class TokenAttributor:
    """Computes the `changes` of each request, so that its items sum to the API's input token count."""

    def __init__(self, parsed: ParsedSession, calibrations: dict[str, Calibration]) -> None:
        self._parsed, self._items, self._calibrations = parsed, parsed.items, calibrations
        self._window: dict[int, int] = {}
        self._window_request_index: int | None = None

    def invalidate_window(self) -> None:
        self._window_request_index = None

    def attribute_request(
        self,
        index: int,
        added_indexes: list[int],
        removals: list[Removal],
        shape: list[ShapePart] | None,
        *,
        is_history_missing: bool,
    ) -> None:
        """Set `changes` of the request at `index`. `shape` is None unless the fixed part may have changed."""
        request = self._parsed.requests[index]
        previous = self._parsed.requests[request.previous_index] if request.previous_index != NO_INDEX else None
        draft = self._create_draft(index, previous, added_indexes)
        for removal in removals:
            if removal.restarts_window:
                _restart_window(draft, set(removal.preserved))
            else:
                _clear_results(draft, set(removal.cleared_results))
        if shape is not None:
            _apply_shape(draft, shape)
        if previous is None or request.starts_window:
            _attribute_new_window(draft, previous, is_history_missing=is_history_missing)
        else:
            self._attribute_growth(draft, previous)
        self._window, self._window_request_index = draft.window, index

    def _create_draft(self, index: int, previous: RequestRecord | None, added_indexes: list[int]) -> WindowDraft:
        request = self._parsed.requests[index]
        is_cached = self._window_request_index == request.previous_index
        window = self._window if is_cached else self._parsed.compute_window(request.previous_index)
        if request.model not in self._calibrations:
            prior = Calibration(PRIOR_WEIGHT_TOKENS * _get_tokenizer_scale(request.model), PRIOR_WEIGHT_TOKENS)
            self._calibrations[request.model] = prior
        calibration = self._calibrations[request.model]
        request.changes = {}
        draft = WindowDraft(self._parsed, index, window, previous.used if previous else 0)
        draft.unsized = {
            item_index: self._items[item_index].estimate for item_index in added_indexes if item_index not in window
        }
        draft.scale = calibration.measured / calibration.estimated
        return draft

    def _attribute_growth(self, draft: WindowDraft, previous: RequestRecord) -> None:
        request = draft.request
        reply = _extract_reply(draft, previous)
        # The cache matches by prefix, so a read of everything cached proves that nothing was removed.
        is_prefix_intact = request.read >= previous.cached > 0 and draft.remaining >= 0
        has_new_model = previous.model != request.model
        has_new_shape = has_new_model or request.miss_reason in ("system_changed", "tools_changed")
        if has_new_model:
            reply = self._switch_model(draft, reply, previous)
        resizable = draft.select_by_type(SYSTEM_AND_TOOLS) if has_new_shape else {}
        if request.opens_turn and not (resizable or has_new_model):
            _drop_thinking(draft, reply, latest_only=is_prefix_intact)
        self._attribute_reply(draft, reply, is_prefix_intact=is_prefix_intact)
        distribute_remaining(draft, resizable, may_shrink=not is_prefix_intact)

    def _switch_model(self, draft: WindowDraft, reply: dict[int, int], previous: RequestRecord) -> dict[int, int]:
        """Convert `draft` to the new model's tokenizer, and return `reply` converted likewise."""
        factor = _get_tokenizer_scale(draft.request.model) / _get_tokenizer_scale(previous.model)
        reply = {index: round(tokens * factor) for index, tokens in reply.items()}
        _scale_window(draft, factor)
        _drop_thinking(draft, reply, latest_only=False)
        _restore_thinking(self._parsed, draft, reply)
        _scale_to_measured_size(draft, sum(reply.values()))
        return reply

    def _attribute_reply(self, draft: WindowDraft, reply: dict[int, int], *, is_prefix_intact: bool) -> None:
        remaining = draft.remaining - sum(reply.values())
        if reply and remaining < MIN_GROWTH_RATIO * draft.expected and (is_prefix_intact or remaining < 0):
            # The reply is smaller in the window than as output, so treat it as one more unsized item.
            draft.unsized |= {index: round(tokens / draft.scale) for index, tokens in reply.items()}
        else:
            draft.assign_tokens(reply)
            self._calibrations[draft.request.model].add_sample(draft)


def _restart_window(draft: WindowDraft, preserved: set[int]) -> None:
    """Empty `draft` except for the fixed part and the `preserved` items. A repeated listing keeps its known size."""
    items = draft.items
    retained = {
        index: tokens for index, tokens in draft.window.items() if index in preserved or is_persistent(items[index])
    }
    listing_tokens = {
        (items[index].label, items[index].estimate): tokens
        for index, tokens in draft.select_by_type(*LISTING_TYPES).items()
    }
    for index in list(draft.unsized):
        if tokens := listing_tokens.get((items[index].label, items[index].estimate)):
            retained[index] = tokens
            del draft.unsized[index]
    draft.clear_window()
    draft.assign_tokens(retained)


def is_persistent(item: Item) -> bool:
    """Return whether `item` stays in the window through a compaction."""
    return item.type in TOOL_TYPES or (item.row == NO_INDEX and item.type != UNATTRIBUTED)


def _apply_shape(draft: WindowDraft, shape: list[ShapePart]) -> None:
    """Remove the fixed items that are not in `shape` from `draft`, and add its new parts as unsized items."""
    parts = {(part.is_tool, part.name): part for part in shape}
    present = _remove_changed_parts(draft, parts)
    _estimate_loaded_tools(draft, parts, present)
    for key, part in parts.items():
        if key not in present and not part.deferred:
            draft.items.append(part.build_item())
            draft.unsized[len(draft.items) - 1] = part.estimate


def _remove_changed_parts(draft: WindowDraft, parts: dict[tuple[bool, str], ShapePart]) -> set[tuple[bool, str]]:
    """Remove the fixed items that differ from `parts`, and return the keys of those that remain."""
    present = set()
    removed = draft.select_by_type(SYSTEM_AND_TOOLS)
    for index, tokens in draft.select_by_type(SYSTEM_PROMPT, *TOOL_TYPES).items():
        item = draft.items[index]
        key = (item.type != SYSTEM_PROMPT, item.label)
        if key in parts and item.checksum in (0, parts[key].checksum):
            present.add(key)
        else:
            removed[index] = tokens
    draft.remove_items(removed)
    return present


def _estimate_loaded_tools(
    draft: WindowDraft, parts: dict[tuple[bool, str], ShapePart], present: set[tuple[bool, str]]
) -> None:
    """Take the estimate of each newly loaded deferred tool from `parts`. Until then, only its name is known."""
    for index in [index for index in draft.unsized if draft.items[index].type in TOOL_TYPES]:
        key = (True, draft.items[index].label)
        if key in present:
            del draft.unsized[index]
        elif key in parts:
            draft.unsized[index], draft.items[index].is_partial = parts[key].estimate, False
        present.add(key)


def _drop_thinking(draft: WindowDraft, reply: dict[int, int], *, latest_only: bool) -> None:
    """Remove thinking from `draft` and `reply` if that better explains the request's measured size.

    Older models drop their thinking at each prompt, and one model's thinking is not sent to another.
    """
    shortfall = sum(reply.values()) + draft.expected - draft.remaining
    if shortfall <= 0:
        return
    latest = {index: tokens for index, tokens in (draft.unsized | reply).items() if draft.items[index].type == THINKING}
    earlier = {} if latest_only else draft.select_by_type(THINKING)
    if shortfall > (sum(latest.values()) + sum(earlier.values())) / 2:
        draft.remove_items(earlier)
        for index in latest:
            if index in reply:
                del reply[index]
            else:
                del draft.unsized[index]


def _restore_thinking(parsed: ParsedSession, draft: WindowDraft, reply: dict[int, int]) -> None:
    """Restore a model's earlier thinking when the session switches back to it, if the measured size supports that."""
    request_index = draft.request.previous_index
    while parsed.requests[request_index].model != draft.request.model:
        request = parsed.requests[request_index]
        if request.starts_window or request.previous_index == NO_INDEX:
            return
        request_index = request.previous_index
    earlier_window = parsed.compute_window(request_index)
    missing = {
        index: tokens
        for index, tokens in earlier_window.items()
        if draft.items[index].type == THINKING and index not in draft.window
    }
    surplus = draft.remaining - sum(reply.values()) - draft.expected
    if surplus > sum(missing.values()) / 2:
        draft.assign_tokens(missing)


def _clear_results(draft: WindowDraft, tool_use_ids: set[str]) -> None:
    results = draft.select_by_type(RESULT, IMAGE).items()
    draft.assign_tokens(
        {
            index: min(tokens, CLEARED_RESULT_TOKENS)
            for index, tokens in results
            if draft.items[index].tool_use_id in tool_use_ids
        }
    )


def _attribute_new_window(draft: WindowDraft, previous: RequestRecord | None, *, is_history_missing: bool) -> None:
    """Attribute the first request of a session, or the first after a compaction."""
    if any(draft.items[index].type in (SYSTEM_PROMPT, SYSTEM_AND_TOOLS) for index in (*draft.window, *draft.unsized)):
        if previous and previous.model != draft.request.model:
            _scale_window(draft, _get_tokenizer_scale(draft.request.model) / _get_tokenizer_scale(previous.model))
            _scale_to_measured_size(draft, 0)
        distribute_remaining(draft, draft.select_by_type(SYSTEM_AND_TOOLS), may_shrink=True)
        return
    # The transcript does not record the fixed part, so it is the remainder after the visible content.
    draft.reduce_items(dict(draft.window), max(0, -draft.remaining))
    draft.assign_tokens(distribute_tokens(min(draft.remaining, round(draft.expected)), draft.unsized))
    if is_history_missing:
        draft.add_item(Item(UNATTRIBUTED, "", "from before this transcript begins", 0), draft.remaining)
    else:
        draft.add_item(Item(SYSTEM_AND_TOOLS, "", "system prompt, tools and memory", 0), draft.remaining)


def _extract_reply(draft: WindowDraft, previous: RequestRecord) -> dict[int, int]:
    """Remove the previous reply from the unsized items, and return item index → its share of `previous.output`.

    Return {} if that output count was recorded before the response was complete.
    """
    if not previous.output_is_final:
        return {}
    visible, thinking = {}, {}
    for index, estimate in draft.unsized.items():
        if (item_type := draft.items[index].type) == THINKING:
            thinking[index] = estimate
        elif item_type in (CALL, REPLY):
            visible[index] = estimate
    visible_estimate = round(draft.scale * sum(visible.values()))
    if previous.output < visible_estimate * MIN_FINAL_OUTPUT_RATIO:  # some clients record only the initial count
        return {}
    visible_tokens = min(visible_estimate, previous.output) if thinking else previous.output
    reply = distribute_tokens(visible_tokens, visible)
    if thinking:
        reply |= distribute_tokens(previous.output - visible_tokens, thinking)
    for index in reply:
        del draft.unsized[index]
    return reply


def _scale_window(draft: WindowDraft, factor: float) -> None:
    """Multiply the size of every item by `factor`, the ratio between two models' tokenizers."""
    if factor != 1:
        draft.assign_tokens(distribute_tokens(round(draft.assigned * factor), draft.window))


def _scale_to_measured_size(draft: WindowDraft, reply_tokens: int) -> None:
    """Scale the window to the request's input count, if the whole fixed part is recorded and the two disagree."""
    if draft.assigned and not draft.select_by_type(SYSTEM_AND_TOOLS):
        factor = draft.request.used / (draft.assigned + reply_tokens + draft.expected)
        if abs(factor - 1) > TOKENIZER_TOLERANCE:
            _scale_window(draft, factor)


def _get_tokenizer_scale(model: str) -> float:
    return OLD_TOKENIZER_SCALE if fields.has_old_tokenizer(model) else 1.0
