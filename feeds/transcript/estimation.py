"""Estimates the tokens of a request's items, and uses them as weights to distribute the tokens that the API counted.

The distribution is in integers, so that the items sum exactly to the API's input count.
"""

import base64
import io
import math
import re
from zlib import adler32

lazy import imagesize

from ctxlens_tui.feeds.transcript.records import IMAGE, RESULT, THINKING, UNATTRIBUTED, Item, ParsedSession

UNKNOWN_IMAGE_TOKENS = 1500
MAX_IMAGE_TOKENS = 4784
PDF_PAGE_TOKENS = 2250  # the middle of 1,500 to 3,000
IMAGE_PATCH_PIXELS = 28
IMAGE_HEADER_CHARACTERS = 2**17


def _get_byte_weight(byte: int) -> int:
    """Return the cost of a UTF-8 `byte` in tenths of a token, fitted by least squares.

    The fit used prose, code, logs and data.
    """
    if byte >= 0xC0:  # the first byte of a multibyte character
        return 7 if byte < 0xE0 else 10
    char = chr(byte)
    if byte >= 0x80 or char == " ":  # a continuation byte or a space
        return 0
    if char.islower() or char.isspace():
        return 3
    if char.isupper():
        return 10
    return 11 if char.isdigit() else 12


_WEIGHTS = bytes(map(_get_byte_weight, range(256)))
_MAX_CHUNK_BYTES = 65_520 // max(_WEIGHTS)


def estimate_text_tokens(text: str) -> int:
    return estimate_utf8_tokens(text.encode())


def estimate_utf8_tokens(data: bytes) -> int:
    # The low half of Adler-32 is the sum of the bytes modulo 65,521: the quickest sum in the standard library.
    weights = data.translate(_WEIGHTS)
    if len(weights) <= _MAX_CHUNK_BYTES:
        return (adler32(weights, 0) & 0xFFFF) // 10
    starts = range(0, len(weights), _MAX_CHUNK_BYTES)
    return sum(adler32(weights[start : start + _MAX_CHUNK_BYTES], 0) & 0xFFFF for start in starts) // 10


def estimate_json_tokens(source: bytes) -> int:
    """Estimate the tokens in JSON `source`. Any run of punctuation between two values costs about two tokens."""
    content, separator_count = re.subn(rb'"?[\]}]{0,9}[:,] [\[{]{0,9}"', b" ", source)
    return estimate_utf8_tokens(content) + 2 * separator_count


def estimate_value_tokens(value: object) -> int:
    """Estimate the tokens in all the strings nested in the decoded JSON `value`."""
    total, pending = 0, [value]
    while pending:
        node = pending.pop()
        if isinstance(node, str):
            total += estimate_text_tokens(node)
        elif isinstance(node, dict | list):
            pending.extend(node.values() if isinstance(node, dict) else node)
    return total


def estimate_image_tokens(base64_data: str) -> int:
    """Estimate an image's tokens from its dimensions, or return UNKNOWN_IMAGE_TOKENS if they cannot be read."""
    try:
        width, height = imagesize.get(io.BytesIO(base64.b64decode(base64_data[:IMAGE_HEADER_CHARACTERS])))
        patches: int = math.ceil(width / IMAGE_PATCH_PIXELS) * math.ceil(height / IMAGE_PATCH_PIXELS)
    except Exception:  # each image format raises different exceptions
        return UNKNOWN_IMAGE_TOKENS
    return min(patches, MAX_IMAGE_TOKENS) if width > 0 and height > 0 else UNKNOWN_IMAGE_TOKENS


def estimate_pdf_tokens(base64_data: str) -> int:
    """Estimate a PDF's tokens from its page count. Compressed page objects are missed, so this may be too low."""
    try:
        page_count = len(re.findall(rb"/Type\s*/Page\b", base64.b64decode(base64_data)))
    except ValueError:
        page_count = 0
    return PDF_PAGE_TOKENS * max(1, page_count)


# Growth is attributed to the added items while it is within these ratios of their estimate, ± FRAMING_TOKENS.
MIN_GROWTH_RATIO = 0.6
MAX_GROWTH_RATIO = 1.6
MAX_PARTIAL_GROWTH_RATIO = 5.0
FRAMING_TOKENS = 100

CLEARED_RESULT_TOKENS = 20


class WindowDraft:
    """A request's window during attribution: item index → tokens, with each update mirrored in `request.changes`."""

    __slots__ = ("assigned", "changes", "index", "items", "request", "scale", "unsized", "window")

    def __init__(self, parsed: ParsedSession, index: int, window: dict[int, int], assigned: int) -> None:
        self.items, self.index, self.window, self.assigned = parsed.items, index, window, assigned
        self.request = parsed.requests[index]
        self.changes = self.request.changes
        self.unsized: dict[int, int] = {}  # item index → estimate, for added items that have no size yet
        self.scale = 1.0  # measured tokens per estimated token

    @property
    def remaining(self) -> int:
        """The number of input tokens not yet assigned to an item. It is negative if too many are assigned."""
        return self.request.used - self.assigned

    @property
    def expected(self) -> float:
        """The calibrated estimate of the unsized items, in tokens."""
        return self.scale * sum(self.unsized.values())

    def clear_window(self) -> None:
        self.window, self.assigned = {}, 0
        self.changes.clear()

    def assign_tokens(self, tokens_by_item: dict[int, int]) -> None:
        """Set the size of each item in `tokens_by_item`. A size of 0 removes the item from the window."""
        window, items = self.window, self.items
        for item_index, tokens in tokens_by_item.items():
            self.assigned += tokens - window.get(item_index, 0)
            if tokens:
                window[item_index] = tokens
                if items[item_index].request_index < 0:
                    items[item_index].request_index = self.index
            else:
                window.pop(item_index, None)
        self.changes.update(tokens_by_item)

    def add_item(self, item: Item, tokens: int) -> None:
        self.items.append(item)
        self.assign_tokens({len(self.items) - 1: tokens})

    def select_by_type(self, *types: str) -> dict[int, int]:
        """Return item index → tokens for the items in the window that have one of `types`."""
        items = self.items
        return {item_index: tokens for item_index, tokens in self.window.items() if items[item_index].type in types}

    def remove_items(self, tokens_by_item: dict[int, int]) -> None:
        self.assign_tokens(dict.fromkeys(tokens_by_item, 0))

    def reduce_items(self, tokens_by_item: dict[int, int], excess: int) -> int:
        """Remove up to `excess` tokens from `tokens_by_item`, proportionally, and return the excess that remains."""
        total = sum(tokens_by_item.values())
        if reduction := min(total, excess):
            self.assign_tokens(distribute_tokens(total - reduction, tokens_by_item))
        return excess - reduction


def distribute_tokens(total: int, weights: dict[int, int]) -> dict[int, int]:
    """Split `total` into integers proportional to `weights` that sum to it exactly, or evenly if all weights are 0."""
    if len(weights) == 1:
        return dict.fromkeys(weights, total)
    total_weight = sum(weights.values())
    if not total_weight:
        return distribute_tokens(total, dict.fromkeys(weights, 1)) if weights else {}
    shares, cumulative_weight, distributed = {}, 0, 0
    for item_index, weight in weights.items():
        cumulative_weight += weight
        cumulative_share = total * cumulative_weight // total_weight
        shares[item_index] = cumulative_share - distributed
        distributed = cumulative_share
    return shares


def distribute_remaining(draft: WindowDraft, resizable: dict[int, int], *, may_shrink: bool) -> None:
    """Assign the remaining tokens of `draft` to its unsized items.

    `resizable` is an unrecorded fixed part that is known to have changed, so it can absorb a surplus or a deficit.
    `may_shrink` is whether content may have left the window.
    """
    unsized, remaining, expected = draft.unsized, draft.remaining, round(draft.expected)
    partial = {item_index: estimate for item_index, estimate in unsized.items() if draft.items[item_index].is_partial}
    expected_partial = round(draft.scale * sum(partial.values())) if partial else 0
    max_growth = MAX_GROWTH_RATIO * (expected - expected_partial) + MAX_PARTIAL_GROWTH_RATIO * expected_partial
    if unsized:
        max_growth += FRAMING_TOKENS
    if remaining > max_growth:
        _distribute_surplus(draft, resizable)
    elif remaining < 0 or (may_shrink and remaining < MIN_GROWTH_RATIO * expected - FRAMING_TOKENS):
        expected = min(expected, draft.request.used)
        _remove_excess(draft, expected - remaining, resizable)
        draft.assign_tokens(distribute_tokens(expected, unsized))
    elif partial:
        _distribute_with_partial(draft, partial, expected_partial)
    else:
        draft.assign_tokens(distribute_tokens(remaining, unsized))


def _distribute_surplus(draft: WindowDraft, resizable: dict[int, int]) -> None:
    """Assign growth that exceeds the plausible size of the unsized items."""
    draft.assign_tokens(distribute_tokens(round(draft.expected), draft.unsized))
    documents = {
        item_index: draft.window.get(item_index, 0)
        for item_index in draft.unsized
        if draft.items[item_index].is_unbounded
    }
    recipients = documents or ({} if draft.request.starts_window else resizable)
    if recipients:
        draft.assign_tokens(distribute_tokens(sum(recipients.values()) + draft.remaining, recipients))
    else:
        draft.add_item(Item(UNATTRIBUTED, "", "not shown in the transcript", 0), draft.remaining)


def _distribute_with_partial(draft: WindowDraft, partial: dict[int, int], expected_partial: int) -> None:
    """Assign the estimation error to the `partial` items, such as images, because text estimates are more accurate."""
    remaining = draft.remaining
    partial_tokens = remaining - round(draft.expected) + expected_partial
    if expected_partial / 4 <= partial_tokens <= MAX_PARTIAL_GROWTH_RATIO * expected_partial:
        complete = {item_index: estimate for item_index, estimate in draft.unsized.items() if item_index not in partial}
        draft.assign_tokens(
            distribute_tokens(remaining - partial_tokens, complete) | distribute_tokens(partial_tokens, partial)
        )
    else:
        draft.assign_tokens(distribute_tokens(remaining, draft.unsized))


def _remove_excess(draft: WindowDraft, excess: int, resizable: dict[int, int]) -> None:
    """Remove `excess` tokens that left the window unrecorded. Claude Code clears the oldest tool results first."""
    excess = draft.reduce_items(resizable, excess)
    excess = draft.reduce_items(draft.select_by_type(UNATTRIBUTED), excess)
    for item_index, tokens in draft.select_by_type(RESULT, IMAGE).items():
        if reduction := max(0, min(excess, tokens - CLEARED_RESULT_TOKENS)):
            draft.assign_tokens({item_index: tokens - reduction})
            excess -= reduction
    excess = draft.reduce_items(draft.select_by_type(THINKING), excess)
    draft.reduce_items(dict(draft.window), excess)
