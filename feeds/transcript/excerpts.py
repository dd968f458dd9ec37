"""Reads conversation text from a transcript on demand, at the offsets in a ParsedSession.

The text is cached in memory, and never written to disk.
"""

import json
import re
from collections.abc import Callable
lazy import difflib

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.storage.tail import read_line_at
from ctxlens_tui.feeds.transcript import labels, schema
from ctxlens_tui.feeds.transcript.masking import mask_secrets
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    MCP_TOOLS,
    MEMORY_FILES,
    PROMPT,
    SYSTEM_PROMPT,
    SYSTEM_TOOLS,
    Agent,
    Item,
)
lazy from ctxlens_tui.feeds.transcript import shapes
lazy from ctxlens_tui.feeds.transcript.items import parse_skill_entries

MAX_LINE_LENGTH = 400
MAX_NAME_LENGTH = 120
MAIN_ARGUMENTS = ("command", "pattern", "url", "query")
_COMMAND_NAME = re.compile(r"<command-name>([^<]{1,200})</command-name>")
_TAGGED_TEXT = re.compile(r"<(command-args|bash-input|summary)>(?!</)(.+?)(?:</\1>|\Z)", re.DOTALL)
_LEADING_TAGS = re.compile(r"\s*(?:<[^>\n]{1,200}>\s*)*")

DIFF_CONTEXT_LINES = 2


def _read_row(transcript_path: str, offset: int) -> schema.Row | None:
    """Return the row at byte `offset`, or None if `offset` is negative or the row cannot be read."""
    try:
        return schema.decode_row(read_line_at(transcript_path, offset)) if offset >= 0 else None
    except OSError:
        return None


def read_title(transcript_path: str, row_offset: int) -> str:
    """Return the session title in the row at `row_offset`, or ""."""
    row = _read_row(transcript_path, row_offset)
    return format_label(row.custom_title or row.ai_title, MAX_NAME_LENGTH) if row else ""


def read_session_name(transcript_path: str, title_row: int, prompt_row: int, prompt_block: int) -> str:
    """Return the session's title or, if it has none, the first line of the prompt at `prompt_row`."""
    if name := read_title(transcript_path, title_row):
        return name
    return truncate_label(read_prompt_preview(transcript_path, prompt_row, prompt_block), MAX_NAME_LENGTH)


def read_call_arguments(transcript_path: str, row_offset: int, tool_use_id: str) -> values.JsonDict:
    """Return the input of the call `tool_use_id`, or {} if the transcript no longer has it."""
    row = _read_row(transcript_path, row_offset)
    if row is None or not tool_use_id:
        return {}
    for block in row.blocks:
        if block.id == tool_use_id:
            try:
                return values.parse_dict(values.parse_json(bytes(block.input).decode(errors="replace")))
            except ValueError:
                break
    return {}


def get_main_argument(arguments: values.JsonDict, *, is_agent_call: bool) -> str:
    """Return the argument that best identifies a call: an agent's description, or the first of MAIN_ARGUMENTS."""
    names = ("description",) if is_agent_call else MAIN_ARGUMENTS
    candidates = (values.parse_string(arguments.get(name)) for name in names)
    return next(filter(None, candidates), "")


def read_prompt_preview(transcript_path: str, row_offset: int, block_index: int = 0) -> str:
    """Return the first line of a prompt, without the tags in which Claude Code wraps a command or a notification."""
    row = _read_row(transcript_path, row_offset)
    if row is None:
        return ""
    if block_index < len(row.blocks):
        prompt = row.blocks[block_index].text
    else:
        prompt = values.parse_string((row.attachment or {}).get("prompt"))
    prompt = _truncate_for_masking(prompt)
    if not prompt.startswith("<"):
        return format_label(prompt.strip().partition("\n")[0])
    command, tagged = _COMMAND_NAME.search(prompt), _TAGGED_TEXT.search(prompt)
    if command or tagged:
        return format_label(f"{command[1] if command else ''} {tagged[2] if tagged else ''}")
    return format_label(_LEADING_TAGS.sub("", prompt, 1).partition("\n")[0])


def format_label(content: str, max_length: int = MAX_LINE_LENGTH) -> str:
    """Return `content` with secrets masked, on one line of at most `max_length` characters."""
    return truncate_label(mask_secrets(_truncate_for_masking(content)), max_length)


def truncate_label(label: str, max_length: int) -> str:
    """Return `label`, which must need no masking, on one line of at most `max_length` characters."""
    label = " ".join(text.sanitize_line(label[: 4 * max_length]).split())
    return label if len(label) <= max_length else label[: max_length - 1] + "…"


def _truncate_for_masking(content: str) -> str:
    """Truncate `content` to the maximum text length, and drop a final `user:password` that may have lost its `@`."""
    if len(content) < values.MAX_TEXT_LENGTH:
        return content
    content = content[: values.MAX_TEXT_LENGTH]
    token_start = max(map(content.rfind, " \t\n")) + 1
    colon = content.find(":", token_start)
    return content if colon < 0 else content[: colon + 1] + "…"


def read_item_text(transcript_path: str, item: Item, shape_row: int) -> str:
    """Return the full text of `item` with tabs expanded, or "" if the transcript does not have it."""
    return _read_raw_item_text(transcript_path, item, shape_row).replace("\t", "    ")


def _read_raw_item_text(transcript_path: str, item: Item, shape_row: int) -> str:
    if item.type in (SYSTEM_PROMPT, SYSTEM_TOOLS, MCP_TOOLS):
        part_name = _format_part_name(item.label, is_tool=item.type != SYSTEM_PROMPT)
        return _read_shape_texts(transcript_path, shape_row).get(part_name, "")
    if item.type == CALL:
        return _format_fields(read_call_arguments(transcript_path, item.row, item.tool_use_id))
    row = _read_row(transcript_path, item.text_row)
    if row and row.attachment:
        return _extract_attachment_text(row, row.attachment, item)
    return _extract_block_text(row.blocks[item.block]) if row and item.block < len(row.blocks) else ""


def read_shape_diff(transcript_path: str, old_row: int, new_row: int) -> list[str]:
    """Return a unified diff of the shapes at `old_row` and `new_row`, with a header line for each changed part."""
    old, new = _read_shape_texts(transcript_path, old_row), _read_shape_texts(transcript_path, new_row)
    if not (old and new):
        return []
    lines = []
    for name in dict.fromkeys([*old, *new]):
        before, after = (texts.get(name, "").splitlines() for texts in (old, new))
        if changes := list(difflib.unified_diff(before, after, n=DIFF_CONTEXT_LINES, lineterm=""))[3:]:
            lines += [f"@@ {name}", *("  …" if line.startswith("@@") else line for line in changes)]
    return lines


def _format_part_name(name: str, *, is_tool: bool) -> str:
    return f"tool {name}" if is_tool else f"system prompt: {name}"


def _read_shape_texts(transcript_path: str, shape_row: int) -> dict[str, str]:
    """Return part name → text for the system prompt sections and tools of the shape at `shape_row`."""
    row = _read_row(transcript_path, shape_row)
    if row is None or row.shape is None:
        return {}
    sections = {
        _format_part_name(name, is_tool=False): body for name, body in shapes.split_system_prompt(row.shape).items()
    }
    tools = {
        _format_part_name(values.parse_string(tool.get("name")), is_tool=True): shapes.strip_tool_metadata(tool)
        for tool in row.shape.tools
    }
    return sections | {name: _format_fields(tool) for name, tool in tools.items()}


def _format_fields(fields: values.JsonDict) -> str:
    """Format `fields` as `name: value` entries. Strings keep their newlines, which JSON would escape."""
    entries = []
    for name, value in fields.items():
        formatted = value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False)
        separator = "\n" if "\n" in formatted else " "
        entries.append(f"{name}:{separator}{formatted}")
    return "\n".join(entries)


def _extract_block_text(block: schema.Block) -> str:
    if isinstance(block.content, list):
        return "\n".join(map(_extract_block_text, block.content))
    return block.content or block.text or block.thinking or block.tool_name


def _extract_attachment_text(row: schema.Row, attachment: values.JsonDict, item: Item) -> str:
    if item.skill:
        return parse_skill_entries(attachment).get(item.skill, "")
    if item.type == MEMORY_FILES:
        for file in values.parse_dicts(attachment.get("files")):
            if values.parse_string(file.get("path")).replace("\\", "/").endswith(item.label):
                return str(file.get("content", ""))
    return "\n".join(map(_extract_block_text, row.rendered)) if row.rendered else _format_fields(attachment)


LEADING_CD_PATTERN = re.compile(r"""^(?:cd (?:"[^"]*"|'[^']*'|[^ ;&]+) ?(?:&&|;) ?)+(?=.)""")


class TextLoader:
    """Loads the names, labels and prompt previews of one transcript."""

    def __init__(self, get_transcript_path: Callable[[], str]) -> None:
        # A callable, because the path can change, for example when the session enters a worktree.
        self._get_transcript_path = get_transcript_path
        self._cache: dict[str, str] = {}

    def load_session_name(self, title_row: int, first_prompt: Item | None) -> str:
        """Return the session's title, or else the start of `first_prompt`, or else ""."""
        if title := read_title(self._get_transcript_path(), title_row):
            return title
        return truncate_label(self.load_prompt_preview(first_prompt), MAX_NAME_LENGTH) if first_prompt else ""

    def load_agent_task(self, agent: Agent, descriptions: dict[str, str]) -> str:
        """Return the task of `agent` from `descriptions`, or else from the tool call that launched it.

        `descriptions` maps each agent ID to the description in that subagent's own files.
        """
        description = format_label(descriptions.get(agent.id, ""))
        return description or self._load_call_argument(agent.call_row, agent.call, is_agent_call=True)

    def load_full_label(self, item: Item) -> str:
        """Return the label of `item` with the main argument of its tool call, truncated to MAX_LABEL_LENGTH."""
        return truncate_label(_build_label(item, self._load_item_argument(item)), labels.MAX_LABEL_LENGTH)

    def load_distinct_label(self, item: Item) -> str:
        """Return a label that distinguishes `item` within its group. A command's leading `cd` is removed."""
        if item.type is PROMPT:
            return self.load_prompt_preview(item) or item.label
        return _build_label(item, LEADING_CD_PATTERN.sub("", self._load_item_argument(item)))

    def load_prompt_preview(self, prompt: Item) -> str:
        return self._load_cached(
            f"{prompt.text_row} {prompt.block} {prompt.estimate}",
            lambda: read_prompt_preview(self._get_transcript_path(), prompt.text_row, prompt.block),
        )

    def _load_item_argument(self, item: Item) -> str:
        """Return the main argument of the tool call of `item`. Return "" if it has no call, or is a file or an edit."""
        if not item.tool_use_id or item.file or item.group in labels.EDITING_TOOLS:
            return ""
        return self._load_call_argument(item.row, item.tool_use_id, is_agent_call=item.group in labels.AGENT_TOOLS)

    def _load_call_argument(self, row_offset: int, tool_use_id: str, *, is_agent_call: bool) -> str:
        def read_argument() -> str:
            arguments = read_call_arguments(self._get_transcript_path(), row_offset, tool_use_id)
            return format_label(get_main_argument(arguments, is_agent_call=is_agent_call))

        return self._load_cached(f"{row_offset} {tool_use_id}", read_argument)

    def _load_cached(self, key: str, read_text: Callable[[], str]) -> str:
        if key not in self._cache:
            self._cache[key] = read_text()
        return self._cache[key]


def _build_label(item: Item, argument: str) -> str:
    if not argument:
        return item.label
    if item.group in labels.AGENT_TOOLS:
        return f"{item.label}: {argument}"
    tool_name = item.label.partition(" ")[0]
    return f"{tool_name} {argument}"
