"""The state from which the parser resumes, and the checks on it that distinguish a rewind from similar parent links.

The state is cached on disk, so it must not contain conversation text.
"""

from msgspec import Struct

from ctxlens_tui.feeds.transcript.attribution import Calibration, Removal, is_persistent
from ctxlens_tui.feeds.transcript.context_table import ContextTable
from ctxlens_tui.feeds.transcript.records import EVENT, NO_INDEX, ParsedSession, RequestRecord
from ctxlens_tui.feeds.transcript.shapes import ShapePart


class ConversationPoint(Struct, array_like=True, frozen=True, gc=False):
    """A position in the conversation tree."""

    request_index: int = NO_INDEX  # index of the last request before this point
    turn: int = 0
    item: int = NO_INDEX  # index of the last item since that request

    def is_sibling_of(self, other: ConversationPoint) -> bool:
        """Return whether `other` has the same request and turn, as the branches of parallel tool results do."""
        return self.request_index == other.request_index and self.turn == other.turn


class ItemRange(Struct, array_like=True, frozen=True, gc=False):
    """The range of item indexes that one row produced."""

    start: int
    stop: int


class SentRequest(Struct, array_like=True, gc=False):
    """The shape hash, beta headers and timestamp of an `api-request` row."""

    shape: str
    betas: list[str]
    at: float | None = None


class ParserState(Struct, forbid_unknown_fields=True):
    """The parser's working state. A cached state with other field names is rejected, not filled with defaults."""

    # The current position in the conversation.
    point: ConversationPoint = ConversationPoint()
    points: dict[str, ConversationPoint | None] = {}  # by row uuid; None attaches its children to `point`
    row_items: dict[str, ItemRange] = {}  # by row uuid, for the rows since the last compaction
    prompt_id: str = ""
    turn_count: int = 0
    calls: dict[str, int] = {}  # tool call id → item index
    launches: dict[str, int] = {}  # tool call id, background task id or teammate name → request index
    returns: dict[int, int] = {}  # item index of a return → index of the launching request, or NO_INDEX
    slash_commands: dict[int, str] = {}  # item index of a prompt → the slash command that it invokes
    removals: dict[int, Removal] = {}
    is_history_missing: bool = False
    last_timestamp: str = ""  # of the latest row that is not part of a response

    # All requests so far.
    request_turns: list[int] = []
    request_shapes: list[str] = []
    response_keys: set[str] = set()  # the message id and input size of each response
    unrecorded_count: int = 0  # the number of leading requests whose `api-request` row is missing

    # The latest request.
    request_point: ConversationPoint = ConversationPoint()  # the point at which it was sent
    message_id: str = ""
    request_id: str | None = None
    first_unsent_item: int = 0  # index of the first item added after it
    has_calls: bool = False
    has_results: bool = False

    # The fixed part of the window.
    shapes: dict[str, list[ShapePart]] = {}
    shape_rows: dict[str, int] = {}
    sent_requests: dict[str, SentRequest] = {}  # by request ref
    latest_shape: str = ""
    betas: list[str] | None = None
    effort: str | None = None
    calibrations: dict[str, Calibration] = {}
    pending_table: ContextTable | None = None

    rendering_version: str | None = None  # the client version known to record rendered attachments
    main_agent: str = ""  # set with `--agent`
    pending_uses: list[str] = []  # extension keys since the latest request
    has_custom_title: bool = False
    sidechains: dict[str, str] = {}  # row uuid → agent id, for subagent rows in the main transcript


# The maximum error in the expected size of a request that is rewound past two or more compactions.
SIZE_TOLERANCE_TOKENS = 200
SIZE_TOLERANCE_RATIO = 0.25


def is_rewind(parsed: ParsedSession, state: ParserState, request: RequestRecord, point: ConversationPoint) -> bool:
    """Return whether `request`, whose parent links bypass the latest request or a compaction, really discarded it."""
    ancestor = parsed.requests[point.request_index] if point.request_index != NO_INDEX else None
    restarts = [
        removal.compaction for removal in _list_pending_removals(parsed, state, point) if removal.restarts_window
    ]
    if is_compaction_bypassed(parsed, state, point):
        if ancestor is None or restarts:
            return False
    elif parsed.has_pending_compaction and parsed.compactions[-1].tokens_before:
        return _is_compaction_of_ancestor(parsed, state, ancestor, point)
    if ancestor and not restarts and (undone_count := _count_compactions_after(parsed, point)):
        return _is_old_window_restored(parsed, state, request, point, undone_count)
    return _is_latest_discarded(parsed, state, request, ancestor, point)


def _is_compaction_of_ancestor(
    parsed: ParsedSession, state: ParserState, ancestor: RequestRecord | None, point: ConversationPoint
) -> bool:
    """Return whether the last compaction, whose boundary descends from `ancestor`, had the size of that window."""
    compaction = parsed.compactions[-1]
    branch_items = [index for index in list_pending_items(parsed, point) if index < compaction.item_index]
    size_if_rewound = (ancestor.used if ancestor else 0) + _sum_estimates(parsed, branch_items)
    linear_items = list(range(state.first_unsent_item, compaction.item_index))
    size_if_linear = parsed.requests[-1].used + _sum_estimates(parsed, linear_items)
    size = compaction.tokens_before or 0
    return abs(size - size_if_rewound) <= abs(size - size_if_linear)


def _count_compactions_after(parsed: ParsedSession, point: ConversationPoint) -> int:
    """Count the compactions that follow `point.request`, except those that a rewind has already undone."""
    return sum(
        compaction.request_index == NO_INDEX
        or (compaction.request_index > point.request_index and parsed.requests[compaction.request_index].starts_window)
        for compaction in parsed.compactions
    )


def _is_old_window_restored(
    parsed: ParsedSession, state: ParserState, request: RequestRecord, point: ConversationPoint, undone_count: int
) -> bool:
    """Return whether `request` has the window of `point`, from before `undone_count` compactions.

    Claude Code can give the rows after a compaction a parent from before an earlier one, without any rewind.
    """
    ancestor = parsed.requests[point.request_index]
    if request.used < ancestor.used:
        return False
    if not ancestor.starts_window and request.read == ancestor.cached > 0:
        return True  # the cache served messages that a compaction would have dropped
    added_tokens = _sum_estimates(parsed, list_pending_items(parsed, point))
    error = abs(request.used - ancestor.used - added_tokens)
    if undone_count > 1 and error > SIZE_TOLERANCE_TOKENS + SIZE_TOLERANCE_RATIO * added_tokens:
        return False
    return error <= abs(request.used - _estimate_size_without_rewind(parsed, state))


def _estimate_size_without_rewind(parsed: ParsedSession, state: ParserState) -> int:
    """Return the expected size of a request that follows all the rows in file order."""
    if not parsed.has_pending_compaction:
        return parsed.requests[-1].used + _sum_estimates(
            parsed, list(range(state.first_unsent_item, len(parsed.items)))
        )
    boundary, window = parsed.compactions[-1].item_index, parsed.compute_window(len(parsed.requests) - 1)
    fixed_tokens = sum(tokens for index, tokens in window.items() if is_persistent(parsed.items[index]))
    return fixed_tokens + _sum_estimates(
        parsed, [*state.removals[boundary].preserved, *range(boundary, len(parsed.items))]
    )


def _is_latest_discarded(
    parsed: ParsedSession,
    state: ParserState,
    request: RequestRecord,
    ancestor: RequestRecord | None,
    point: ConversationPoint,
) -> bool:
    """Return whether the size and cache read of `request` show that it continues `ancestor`, not the latest request."""
    latest, ancestor_size = parsed.requests[-1], ancestor.used if ancestor else 0
    if latest.used <= ancestor_size or request.used < latest.used:
        return True
    if request.read >= latest.cached > 0:
        return False  # the cache served all of the latest request, so it is still in the window
    if ancestor is None or request.read >= ancestor.cached > 0:
        return True
    # The cache is cold, as when a prompt's parent is a retried API error after a break. Compare sizes instead.
    size_if_rewound = ancestor.used + _sum_estimates(parsed, list_pending_items(parsed, point))
    size_if_linear = _estimate_size_without_rewind(parsed, state)
    return abs(request.used - size_if_rewound) <= abs(request.used - size_if_linear)


def is_compaction_bypassed(parsed: ParsedSession, state: ParserState, point: ConversationPoint) -> bool:
    """Return whether there is a compaction since the latest request that is not an ancestor of `point`."""
    if not parsed.has_pending_compaction:
        return False
    last_index = len(parsed.compactions) - 1
    return all(removal.compaction != last_index for removal in _list_pending_removals(parsed, state, point))


def _list_pending_removals(parsed: ParsedSession, state: ParserState, point: ConversationPoint) -> list[Removal]:
    return [state.removals[index] for index in list_pending_items(parsed, point) if parsed.items[index].type == EVENT]


def link_in_file_order(parsed: ParsedSession, state: ParserState) -> ConversationPoint:
    """Relink the unsent items since the latest request in file order, and return the point after the last."""
    previous_index = NO_INDEX
    for index in range(state.first_unsent_item, len(parsed.items)):
        if parsed.items[index].request_index == NO_INDEX:
            parsed.items[index].previous_item = previous_index
            previous_index = index
    return ConversationPoint(len(parsed.requests) - 1, state.turn_count, previous_index)


def list_pending_items(parsed: ParsedSession, point: ConversationPoint) -> list[int]:
    """Return the indexes of the items between `point` and the request before it, latest first."""
    indexes, index = [], point.item
    while index != NO_INDEX:
        indexes.append(index)
        index = parsed.items[index].previous_item
    return indexes


def _sum_estimates(parsed: ParsedSession, indexes: list[int]) -> int:
    return sum(parsed.items[index].estimate for index in indexes)
