"""Parses and compares shapes. A shape is the fixed part of a request: its system prompt and tool definitions.

The system prompt is split at its headings. Headings are stored, so a comment in a script must not be parsed as one.
"""

import json
import re
from collections.abc import Iterator
from zlib import crc32

from msgspec import Struct

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.transcript import schema
from ctxlens_tui.feeds.transcript.estimation import estimate_json_tokens, estimate_utf8_tokens
from ctxlens_tui.feeds.transcript.labels import parse_mcp_server
from ctxlens_tui.feeds.transcript.records import MCP_TOOLS, SYSTEM_PROMPT, SYSTEM_TOOLS, Item, ParsedSession

MAX_HEADING_LENGTH = 40
MAX_HEADING_WORD_COUNT = 5
INTRODUCTION = "Introduction"
HIDDEN_HEADING = "hidden heading"
SYSTEM_PROMPT_CHANGED = "system_prompt_changed"

# The headings of Claude Code's own system prompt, in current and earlier versions.
KNOWN_HEADINGS = frozenset(
    heading[:MAX_HEADING_LENGTH]
    for heading in (
        INTRODUCTION,
        "Harness",
        "System",
        "Memory",
        "auto memory",
        "Environment",
        "Language",
        "Context management",
        "Session-specific guidance",
        "Doing tasks",
        "Executing actions with care",
        "Using your tools",
        "Tone and style",
        "Output efficiency",
        "Text output (does not apply to tool calls)",
        "Task Management",
        "Tool usage policy",
        "Code References",
        "Code style",
        "Following conventions",
        "Proactiveness",
        "Professional objectivity",
        "MCP Server Instructions",
        "Scratchpad Directory",
        "Custom Agent Instructions",
        "Agent Teammate Communication",
        "Claude in Chrome browser automation",
        "Output Style: Explanatory",
        "Output Style: Learning",
        "Explanatory Style Active",
        "Learning Style Active",
        "Concise Style Active",
        "Proactive Style Active",
    )
)
_CORRECTION_LABEL = f"{SYSTEM_PROMPT}, as /context counts them"

_FENCE = re.compile(r"`{3,}|~{3,}")
_TITLE_WORD = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]+)*,?|&")
_CREDENTIAL_WORD = re.compile(r"(?i)pass(?:w|ph|code|\b)|pwd|secret|token|key\b|credential|log ?in|\bpin\b")
_CHANGED_NAME = re.compile(
    r"((?:^|; )(?:added|removed|edited) |, )(.*?)(?=, |; (?:added|removed|edited) |$)", re.DOTALL
)
_NAME_SUFFIX = re.compile(r"(?: \(≈[^ ()]{1,8} tokens\))?(?: and \d+ more)?$")

MAX_LISTED_NAMES = 8
TOOLS_SUMMARY_KEY = "tools in brief"


class ShapePart(Struct, array_like=True, gc=False):
    """One section of the system prompt, or one tool definition."""

    is_tool: bool
    name: str
    estimate: int
    checksum: int
    deferred: bool = False

    def build_item(self) -> Item:
        if self.is_tool:
            item = build_tool_item(self.name, self.estimate)
        else:
            item = Item(SYSTEM_PROMPT, "", self.name, self.estimate)
        item.checksum = self.checksum
        return item


def split_sections(prompt: str) -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each section of `prompt`."""
    lines = prompt.split("\n")
    heading, start = INTRODUCTION, 0
    for index in _find_unfenced_lines(lines):
        if title := _parse_heading(lines, index):
            if index > start:
                yield heading, "\n".join(lines[start:index])
            heading, start = title, index
    yield heading, "\n".join(lines[start:])


def _find_unfenced_lines(lines: list[str]) -> Iterator[int]:
    """Yield the indexes of the lines outside fenced blocks. An unclosed block extends to the end."""
    opening: re.Match[str] | None = None
    for index, line in enumerate(lines):
        fence = _FENCE.search(line)
        if opening:
            opening = None if fence and _is_closing_fence(fence, opening) else opening
        elif fence and _is_opening_fence(fence):
            opening = fence
        else:
            yield index


def _is_opening_fence(fence: re.Match[str]) -> bool:
    """Return whether `fence` opens a block. It may follow a list marker or a sentence, but not be inside either.

    A fence in inline code opens nothing.
    """
    prefix, info = fence.string[: fence.start()], fence.string[fence.end() :]
    if "`" in fence[0] and "`" in info:
        return False
    return len(info.split()) <= 1 or not any(map(str.isalpha, prefix))


def _is_closing_fence(fence: re.Match[str], opening: re.Match[str]) -> bool:
    is_bare = fence.string.strip().lstrip("> ") == fence[0]
    return is_bare and fence[0].startswith(opening[0]) and fence.start() < opening.start() + 4


def _parse_heading(lines: list[str], index: int) -> str:
    """Return the title of `lines[index]`, or "" if it is not a heading or may be an unfenced comment."""
    if not lines[index].startswith("# "):
        return ""
    title = lines[index][2:].strip()
    if title[:MAX_HEADING_LENGTH] in KNOWN_HEADINGS:
        return title[:MAX_HEADING_LENGTH]
    neighbors = (*lines[max(0, index - 1) : index], *lines[index + 1 : index + 2])
    is_in_comment = any(line.startswith(("# ", "#!")) or line.rstrip() == "#" for line in neighbors)
    return title if _is_title(title.removeprefix("Output Style: ")) and not is_in_comment else ""


def _is_title(text: str) -> bool:
    """Return whether `text` is a short capitalized phrase with no digit, symbol or mention of a credential."""
    tokens = text.split()
    return (
        0 < len(tokens) <= MAX_HEADING_WORD_COUNT
        and len(text) <= MAX_HEADING_LENGTH
        and not text[0].islower()
        and all(_TITLE_WORD.fullmatch(token) for token in tokens)
        and not _CREDENTIAL_WORD.search(text)
    )


def hide_unknown_headings(parsed: ParsedSession) -> None:
    """Replace each heading that is not in KNOWN_HEADINGS. Before parser revision 3, any of them may be a comment."""
    for item in parsed.items:
        if item.type is SYSTEM_PROMPT and item.label not in KNOWN_HEADINGS and item.label != _CORRECTION_LABEL:
            item.label = HIDDEN_HEADING
    for request in parsed.requests:
        if request.change_descriptions and SYSTEM_PROMPT_CHANGED in request.change_descriptions:
            request.change_descriptions[SYSTEM_PROMPT_CHANGED] = _hide_headings_in_description(
                request.change_descriptions[SYSTEM_PROMPT_CHANGED]
            )


def _hide_headings_in_description(description: str) -> str:
    """Hide the unknown headings in a `description` such as `added Memory; edited Style (≈+9 tokens)`."""

    def hide_name(match: re.Match[str]) -> str:
        name = _NAME_SUFFIX.sub("", match[2], count=1)
        return match[0] if name in KNOWN_HEADINGS else f"{match[1]}{HIDDEN_HEADING}{match[2][len(name) :]}"

    return _CHANGED_NAME.sub(hide_name, description)


def build_tool_item(name: str, estimate: int) -> Item:
    server = parse_mcp_server(name)
    return Item(MCP_TOOLS if server else SYSTEM_TOOLS, server, name, estimate)


def parse_shape(shape: schema.Shape) -> list[ShapePart]:
    sections = {heading: body.encode() for heading, body in split_system_prompt(shape).items()}
    parts = [ShapePart(False, heading, estimate_utf8_tokens(body), crc32(body)) for heading, body in sections.items()]
    for tool in shape.tools:
        body = json.dumps(strip_tool_metadata(tool), ensure_ascii=False).encode()
        name = values.parse_string(tool.get("name"))
        parts.append(ShapePart(True, name, estimate_json_tokens(body), crc32(body), bool(tool.get("defer_loading"))))
    return parts


def split_system_prompt(shape: schema.Shape) -> dict[str, str]:
    """Return heading → text for the system prompt of `shape`. Sections with the same heading are concatenated."""
    blocks = [shape.system] if isinstance(shape.system, str) else [block.text for block in shape.system]
    sections: dict[str, str] = {}
    for block in blocks:
        if block and not block.startswith("x-anthropic-billing"):  # a billing header, which is not sent to the model
            for heading, section in split_sections(block):
                sections[heading] = sections.get(heading, "") + section
    return sections


def strip_tool_metadata(tool: values.JsonDict) -> values.JsonDict:
    """Return the definition of `tool` without the keys that the model does not see."""
    return {key: value for key, value in tool.items() if key not in ("cache_control", "defer_loading")}


def describe_shape_changes(old: list[ShapePart], new: list[ShapePart]) -> dict[str, str]:
    """Return cache miss cause → a description of the change from `old` to `new`, as stored in a digest."""
    old_tools, new_tools = _select_loaded_parts(old, is_tool=True), _select_loaded_parts(new, is_tool=True)
    descriptions = {
        "tools_changed": _describe_part_changes(old_tools, new_tools),
        TOOLS_SUMMARY_KEY: _summarize_tool_changes(set(old_tools), set(new_tools)),
        SYSTEM_PROMPT_CHANGED: _describe_part_changes(
            _select_loaded_parts(old, is_tool=False), _select_loaded_parts(new, is_tool=False)
        ),
    }
    return {cause: description for cause, description in descriptions.items() if description}


def _select_loaded_parts(parts: list[ShapePart], *, is_tool: bool) -> dict[str, ShapePart]:
    return {part.name: part for part in parts if part.is_tool == is_tool and not part.deferred}


def _describe_part_changes(before: dict[str, ShapePart], after: dict[str, ShapePart]) -> str:
    edited = [
        name if part.is_tool else f"{name} (≈{text.format_token_delta(part.estimate - before[name].estimate)} tokens)"
        for name, part in after.items()
        if name in before and before[name].checksum != part.checksum
    ]
    return describe_change(list(before), list(after), edited)


def _summarize_tool_changes(before: set[str], after: set[str]) -> str:
    """Return a summary such as `+2 from tracker` if only MCP tools were added or removed, otherwise ""."""
    servers = sorted({parse_mcp_server(name) for name in before ^ after})
    if not servers or "" in servers:
        return ""
    counts = (f"{sign}{len(names)}" for sign, names in (("+", after - before), ("-", before - after)) if names)
    return f"{' '.join(counts)} from {_format_names(servers)}"


def describe_change(before: list[str], after: list[str], edited: list[str]) -> str:
    """Return a description such as `added a, b; removed c; edited d` of the change from `before` to `after`."""
    old, new = set(before), set(after)
    changes = {
        "added": [name for name in after if name not in old],
        "removed": [name for name in before if name not in new],
        "edited": edited,
    }
    return "; ".join(f"{verb} {_format_names(names)}" for verb, names in changes.items() if names)


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
