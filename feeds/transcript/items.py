"""Builds items from the content blocks of messages and from attachment rows."""

import re
from collections import Counter
from collections.abc import Iterable
from sys import intern
from typing import Any

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.transcript import schema
from ctxlens_tui.feeds.transcript.estimation import (
    estimate_image_tokens,
    estimate_pdf_tokens,
    estimate_text_tokens,
    estimate_utf8_tokens,
    estimate_value_tokens,
)
from ctxlens_tui.feeds.transcript.labels import (
    MAX_LABEL_LENGTH,
    QUEUED_PROMPT_LABEL,
    SKILL_TOOL,
    TYPED_PROMPT_LABEL,
    describe_call,
    make_relative_path,
    normalize_server_name,
    parse_mcp_server,
)
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    CUSTOM_AGENTS,
    IMAGE,
    MEMORY_FILES,
    PROMPT,
    REMINDER,
    REPLY,
    RESULT,
    SKILLS,
    SUMMARY,
    THINKING,
    Item,
)
from ctxlens_tui.feeds.transcript.shapes import build_tool_item
from ctxlens_tui.feeds.values import JsonDict

# The overhead that the API adds to each block.
CALL_TOKENS = 25
RESULT_TOKENS = 12
TEXT_TOKENS = 3
# Thinking is usually recorded only as its signature, which is the encrypted text.
SIGNATURE_CHARACTERS_PER_TOKEN = 5
UNKNOWN_TOOL_TOKENS = 600

GENERATED_TEXT_PREFIXES = ("<local-command", "<system-reminder>", "[Request interrupted", "<bash-std")

AGENT_RETURN_LABEL = "agent's return"
TEAMMATE_MESSAGE_LABEL = "teammate's message"
COMMAND_OUTPUT_LABEL = "command output"
TEAMMATE_PREFIXES = ("<teammate-message", "Another Claude session sent a message")

_SKILL_ENTRY = re.compile(r"^- ([\w.@/-]{1,60}(?::[\w.@/-]{1,60}){0,3})(?: \([^()\n]{1,80}\))?(?::\s|$)", re.MULTILINE)

# Old clients do not record an attachment's rendered text. These types are never sent; the others gain a wrapper.
UNSENT_ATTACHMENT_TYPES = frozenset(
    (
        "prompt_snapshot",
        "command_permissions",
        "already_read_file",
        "edited_image_file",
        "structured_output",
        "hook_system_message",
        "hook_non_blocking_error",
        "hook_error_during_execution",
        "hook_cancelled",
        "hook_permission_decision",
    )
)
CONTEXT_HOOK_EVENTS = ("SessionStart", "UserPromptSubmit", "UserPromptExpansion")
ATTACHMENT_OVERHEAD_TOKENS = 40


def build_response_items(row: schema.Row, project: str) -> list[Item]:
    """Return one item for each content block of the assistant `row`."""
    items = [_build_response_item(block, row, project) for block in row.blocks]
    for index in range(1, len(items)):
        items[index].block = index
    return items


def _classify_prompt(text: str) -> str:
    """Return the label of the user-role message `text`, which may come from a background task or a teammate."""
    if text.startswith("<task-notification>"):
        return AGENT_RETURN_LABEL
    is_teammate = text.lstrip().startswith(TEAMMATE_PREFIXES)
    return TEAMMATE_MESSAGE_LABEL if is_teammate else TYPED_PROMPT_LABEL


def _build_response_item(block: schema.Block, row: schema.Row, project: str) -> Item:
    if block.type == "text":
        return Item(REPLY, "replies", "reply", TEXT_TOKENS + estimate_text_tokens(block.text))
    if block.id:
        call = describe_call(block, row.cwd, project)
        return Item(
            CALL,
            call.group,
            call.label,
            CALL_TOKENS + estimate_utf8_tokens(bytes(block.input)),
            tool_use_id=block.id,
            file=call.file,
            server=call.server,
            subcommand=call.subcommand,
        )
    if "thinking" in block.type:
        estimate = estimate_text_tokens(block.thinking) or len(block.signature) // SIGNATURE_CHARACTERS_PER_TOKEN
        return Item(THINKING, "thinking", "thinking", TEXT_TOKENS + estimate, is_partial=True)
    return Item(REPLY, "replies", block.type.replace("_", " ")[:40], UNKNOWN_TOOL_TOKENS, is_partial=True)


def build_result_items(block: schema.Block, call: Item | None) -> list[Item]:
    """Return the item for the tool result in `block`, followed by one for each deferred tool that it loads."""
    result = Item(RESULT, "tool results", "tool result", RESULT_TOKENS, tool_use_id=block.tool_use_id)
    if call:
        result.group, result.label, result.file, result.row = call.group, call.label, call.file, call.row
        result.server, result.subcommand = call.server, call.subcommand
    if isinstance(block.content, str):
        result.estimate += estimate_text_tokens(block.content)
        return [result]
    items = [result]
    for nested_block in block.content or ():
        if nested_block.type == "tool_reference":
            items.append(build_tool_item(nested_block.tool_name, UNKNOWN_TOOL_TOKENS))
            items[-1].is_partial = True
        elif nested_block.source:
            result.is_partial = True
            if nested_block.type == "image":
                result.type = IMAGE
            else:
                result.is_unbounded = True
            result.estimate += _estimate_media_tokens(nested_block.type, nested_block.source)
        else:
            result.estimate += estimate_text_tokens(nested_block.text)
    return items


def build_user_item(block: schema.Block, row: schema.Row, call: Item | None) -> Item:
    """Return the item for a text or media `block` of a user row. `call` is the tool call that produced it, if any."""
    if block.source:
        label, tokens = f"pasted {block.type[:20]}", _estimate_media_tokens(block.type, block.source)
        return Item(IMAGE, "images", label, tokens, is_partial=True, is_unbounded=block.type != "image")
    tokens = TEXT_TOKENS + estimate_text_tokens(block.text)
    if row.is_compact_summary:
        return Item(SUMMARY, "summaries", "compaction summary", tokens)
    if call:  # such as the body of a skill
        return Item(REMINDER, call.group, call.label, tokens)
    if row.is_meta or block.text.startswith(GENERATED_TEXT_PREFIXES):
        is_output = block.text.startswith(("<local-command", "<bash-std", "## Context Usage"))
        return Item(REMINDER, "reminders", COMMAND_OUTPUT_LABEL if is_output else "note from Claude Code", tokens)
    return Item(PROMPT, "prompts", _classify_prompt(block.text), tokens)


def build_skill_item(block: schema.Block, name: str) -> Item:
    """Return the item for the body of the skill `name`, labeled as if the model had called the Skill tool."""
    return Item(REMINDER, SKILL_TOOL, f"{SKILL_TOOL} {name}", TEXT_TOKENS + estimate_text_tokens(block.text))


def build_document_item(block: schema.Block, result: Item) -> Item:
    """Return the item for a PDF that was read. It follows the one-line `result` in a separate row."""
    tokens = estimate_pdf_tokens(block.source.data if block.source else "")
    return Item(
        RESULT, result.group, result.label, tokens, result.row, file=result.file, is_partial=True, is_unbounded=True
    )


def _estimate_media_tokens(block_type: str, source: schema.Media) -> int:
    return estimate_image_tokens(source.data) if block_type == "image" else estimate_pdf_tokens(source.data)


def build_listing_items(attachment_type: str, attachment: JsonDict, project: str) -> list[Item]:
    """Return one item for each memory file, skill, MCP server or custom agent that `attachment` lists."""
    match attachment_type:
        case "instructions":
            return _build_memory_items(attachment, project)
        case "skill_listing":
            entries = parse_skill_entries(attachment).items()
            return [Item(SKILLS, "", name, estimate_text_tokens(entry), skill=name) for name, entry in entries]
        case "deferred_tools_delta":
            tool_lines = _iter_added_entries(attachment, "addedNames", "addedLines")
            return _build_server_items("deferred tools", ((parse_mcp_server(tool), line) for tool, line in tool_lines))
        case "mcp_instructions_delta":
            instructions = _iter_added_entries(attachment, "addedNames", "addedBlocks")
            return _build_server_items(
                "mcp instructions", ((normalize_server_name(server), text) for server, text in instructions)
            )
    return _build_agent_items(attachment)


def parse_skill_entries(listing: JsonDict) -> dict[str, str]:
    """Return skill name → its text in `listing`, or {} if a list in a description could be mistaken for skills."""
    content, names = listing.get("content"), set(values.parse_strings(listing.get("names")))
    if not isinstance(content, str):
        return {}
    matches = [match for match in _SKILL_ENTRY.finditer(content) if match[1] in names or not names]
    if not matches or len(matches) > (values.parse_count(listing.get("skillCount")) or len(matches)):
        return {}
    ends = [*(match.start() for match in matches[1:]), len(content)]
    return {match[1]: content[match.start() : end] for match, end in zip(matches, ends, strict=True)}


def _iter_added_entries(attachment: JsonDict, names_key: str, texts_key: str) -> Iterable[tuple[str, object]]:
    texts = attachment.get(texts_key)
    return zip(values.parse_strings(attachment.get(names_key)), texts if isinstance(texts, list) else (), strict=False)


def _build_server_items(label: str, parts: Iterable[tuple[str, object]]) -> list[Item]:
    tokens_by_server: Counter[str] = Counter()
    for server, text in parts:
        if server:
            tokens_by_server[server] += estimate_value_tokens(text)
    return [
        Item(REMINDER, "reminders", f"{label} of {name}", tokens, server=name)
        for name, tokens in tokens_by_server.items()
    ]


def _build_memory_items(attachment: JsonDict, project: str) -> list[Item]:
    return [
        Item(
            MEMORY_FILES,
            "",
            make_relative_path(values.parse_string(file.get("path")), project),
            estimate_value_tokens(file.get("content")),
        )
        for file in values.parse_dicts(attachment.get("files"))
    ]


def _build_agent_items(attachment: JsonDict) -> list[Item]:
    """Return one item for each user-defined agent. `/context` counts the built-in agents as messages."""
    if "builtInTypes" not in attachment:
        return []
    built_in = set(values.parse_strings(attachment["builtInTypes"]))
    entries = _iter_added_entries(attachment, "addedTypes", "addedLines")
    return [
        Item(CUSTOM_AGENTS, "", name, estimate_value_tokens(line)) for name, line in entries if name not in built_in
    ]


def build_attachment_items(row: schema.Row, attachment: dict[str, Any], project: str) -> list[Item]:
    """Return the items of `attachment`: its listed entries and one for the remainder, or [] if it was not sent."""
    attachment_type = values.parse_string(attachment.get("type"))[:MAX_LABEL_LENGTH]
    total_tokens = (
        _estimate_attachment_tokens(attachment_type, attachment)
        if row.rendered is None
        else sum(map(_estimate_rendered_tokens, row.rendered))
    )
    if not total_tokens:
        return []
    if attachment_type == "queued_command":
        label = _classify_prompt(values.parse_string(attachment.get("prompt")))
        return [Item(PROMPT, "prompts", QUEUED_PROMPT_LABEL if label == TYPED_PROMPT_LABEL else label, total_tokens)]
    items = build_listing_items(attachment_type, attachment, project)
    remainder = _build_remainder_item(
        attachment_type, attachment, project, max(1, total_tokens - sum(item.estimate for item in items))
    )
    remainder.is_partial = row.rendered is None and remainder.type is REMINDER
    return [*items, remainder]


def _estimate_attachment_tokens(attachment_type: str, attachment: dict[str, Any]) -> int:
    """Estimate the size of an `attachment` whose rendered text was not recorded."""
    if attachment_type in UNSENT_ATTACHMENT_TYPES:
        return 0
    adds_context = attachment.get("content") and attachment.get("hookEvent") in CONTEXT_HOOK_EVENTS
    if attachment_type == "hook_success" and not adds_context:
        return 0
    contents = (attachment[name] for name in ("content", "addedLines", "addedBlocks") if name in attachment)
    return ATTACHMENT_OVERHEAD_TOKENS + estimate_value_tokens(next(contents, attachment))


def _estimate_rendered_tokens(block: schema.Block) -> int:
    if isinstance(block.content, list):
        return sum(estimate_text_tokens(nested_block.text) for nested_block in block.content)
    return estimate_text_tokens(block.content or block.text)


def _build_remainder_item(attachment_type: str, attachment: dict[str, Any], project: str, tokens: int) -> Item:
    if attachment_type == "skill_listing":
        return Item(SKILLS, "", "skill listing", tokens)
    path = make_relative_path(values.parse_string(attachment.get("filename") or attachment.get("path")), project)
    label = f"{attachment_type.removesuffix('_delta').replace('_', ' ')} {path}".strip()
    return Item(REMINDER, "reminders", intern(label), tokens, file=path if attachment_type == "file" else "")
