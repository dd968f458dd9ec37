"""Parses the Markdown table that `/context` prints, and corrects a request's fixed categories to match it."""

import re
from collections import Counter

from msgspec import Struct

from ctxlens_tui.feeds.transcript.estimation import WindowDraft, distribute_tokens
from ctxlens_tui.feeds.transcript.records import (
    FIXED_CATEGORIES,
    MESSAGE_TYPES,
    NO_INDEX,
    SYSTEM_AND_TOOLS,
    SYSTEM_TOOLS,
    UNATTRIBUTED,
    Item,
    ItemType,
    ParsedSession,
)

TABLE_HEADING = "## Context Usage"
MAX_TABLE_LENGTH = 2**16

_AMOUNT = r"~?([0-9]{1,9}(?:\.[0-9]{1,3})?)([km]?)"
_ROW = re.compile(
    rf"^\| *([A-Za-z][A-Za-z ()]{{0,40}}?) *\| *{_AMOUNT} *\| *[0-9.]+% *\|", re.MULTILINE | re.IGNORECASE
)
_WINDOW = re.compile(rf"\*\*Tokens:\*\*[^/\n]{{0,20}}/ *{_AMOUNT}", re.IGNORECASE)
_MODEL = re.compile(r"\*\*Model:\*\* *(\S{1,200})")

# The sources of a corrected count: the user's `/context` command, or one that ctxlens ran.
COUNT_SOURCE_CONTEXT = "context"
COUNT_SOURCE_EXACT = "exact"


class ContextTable(Struct, array_like=True):
    """The model, window size, autocompact buffer and tokens by fixed category in a `/context` table."""

    model: str
    window: int | None
    buffer: int | None
    categories: dict[str, int]


def parse_context_table(markdown: str) -> ContextTable | None:
    """Return the `/context` table in `markdown`, or None if it has no heading or no fixed category."""
    markdown = markdown[:MAX_TABLE_LENGTH]
    rows = {name.lower(): _parse_token_count(digits, unit) for name, digits, unit in _ROW.findall(markdown)}
    categories = {str(name): rows[name] for name in FIXED_CATEGORIES if name in rows}
    if TABLE_HEADING not in markdown or not categories:
        return None
    model, window = _MODEL.search(markdown), _WINDOW.search(markdown)
    return ContextTable(
        model[1] if model else "",
        _parse_token_count(*window.groups()) if window else None,
        rows.get("autocompact buffer"),
        categories,
    )


def parse_window_notice(text: str) -> int | None:
    """Return the token count in a notice such as "now autocompacts near 400k tokens", or None."""
    match = re.search(rf"(?:near|to) {_AMOUNT} tokens", text[:MAX_TABLE_LENGTH], re.IGNORECASE)
    return _parse_token_count(*match.groups()) if match else None


def _parse_token_count(digits: str, unit: str) -> int:
    return round(float(digits) * {"k": 1e3, "m": 1e6}.get(unit.lower(), 1))


def extract_exact_counts(parsed: ParsedSession) -> dict[str, dict[str, int]]:
    """Return request id → tokens by fixed category for each exact count in `parsed`. No transcript has these."""
    counts = {}
    for index, request in enumerate(parsed.requests):
        previous_source = (
            parsed.requests[request.previous_index].count_source if request.previous_index != NO_INDEX else ""
        )
        if request.count_source == COUNT_SOURCE_EXACT and previous_source != COUNT_SOURCE_EXACT:
            totals: Counter[str] = Counter()
            for item_index, tokens in parsed.compute_window(index).items():
                totals[parsed.items[item_index].type] += tokens
            counts[request.id] = {str(name): totals[name] for name in FIXED_CATEGORIES if totals[name]}
    return counts


def apply_category_counts(parsed: ParsedSession, index: int, categories: dict[str, int], count_source: str) -> bool:
    """Set the fixed `categories` of the request at `index`. Return False if their sum exceeds its input tokens."""
    request = parsed.requests[index]
    if sum(categories.values()) > request.used:
        return False
    draft = WindowDraft(parsed, index, parsed.compute_window(index), request.used)
    window_start = index
    while not parsed.requests[window_start].starts_window:
        window_start = parsed.requests[window_start].previous_index
    unrecorded = draft.select_by_type(SYSTEM_AND_TOOLS)
    draft.remove_items(unrecorded)
    for category, tokens in categories.items():
        _set_category(draft, category, tokens, count_source, window_start if unrecorded else NO_INDEX)
    _distribute_difference(draft, window_start, count_source, was_recorded=not unrecorded)
    request.count_source = count_source
    return True


def _set_category(draft: WindowDraft, category: str, tokens: int, count_source: str, first_request: int) -> None:
    """Resize the items of `category` to a total of `tokens`.

    If it has no items, add one that dates from the request at `first_request`, unless that is NO_INDEX.
    """
    if items := draft.select_by_type(category):
        # An exact count runs in print mode, which has fewer built-in tools than the session.
        if (count_source, category) != (COUNT_SOURCE_EXACT, SYSTEM_TOOLS):
            draft.assign_tokens(distribute_tokens(tokens, items))
    elif first_request != NO_INDEX and tokens:
        draft.add_item(
            Item(ItemType(category), "", f"{category}, as /context counts them", 0, request_index=first_request), tokens
        )


def _distribute_difference(draft: WindowDraft, window_start: int, count_source: str, *, was_recorded: bool) -> None:
    """Assign the correction's difference to the first messages, which were estimated together with the fixed part."""
    tools = draft.select_by_type(SYSTEM_TOOLS) if count_source == COUNT_SOURCE_EXACT else {}
    recipients = {
        item_index: tokens
        for item_index, tokens in draft.select_by_type(*MESSAGE_TYPES).items()
        if draft.items[item_index].request_index <= window_start
    } | tools
    recipient_tokens = sum(recipients.values())
    if draft.remaining < 0:
        draft.reduce_items(draft.select_by_type(UNATTRIBUTED), -draft.remaining)
        draft.reduce_items(recipients, min(-draft.remaining, recipient_tokens // 2))
        draft.reduce_items(draft.select_by_type(*MESSAGE_TYPES), -draft.remaining)
        draft.reduce_items(dict(draft.window), -draft.remaining)
    elif recipients and (was_recorded or (tools and draft.remaining <= recipient_tokens)):
        draft.assign_tokens(distribute_tokens(recipient_tokens + draft.remaining, recipients))
    else:
        draft.add_item(
            Item(UNATTRIBUTED, "", "not in the /context table", 0, request_index=window_start), draft.remaining
        )
