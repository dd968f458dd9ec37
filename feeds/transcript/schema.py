"""Decodes transcript lines into typed rows.

Field names are Claude Code's JSON keys. Only those that ctxlens uses are declared; other rows and fields are ignored.
"""

import json
import re
from collections.abc import Container
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Struct, field

from ctxlens_tui.feeds import values

Count = Annotated[float, msgspec.Meta(ge=0, lt=values.MAX_NUMBER)]
INPUT_TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
MAX_REPAIRS = 8

BLOB_ROW_PREFIX = b'{"type":"api-request-blob"'
MAX_LOOKAHEAD_ROWS = 8


class CacheCreation(Struct, gc=False):
    ephemeral_1h_input_tokens: Count = 0
    ephemeral_5m_input_tokens: Count = 0


class ServerToolUse(Struct, gc=False):
    web_search_requests: Count = 0


class UsageCounts(Struct, gc=False):
    type: str = ""
    model: str | None = None  # set only for an iteration
    input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens: Count = 0
    cache_creation: CacheCreation | None = None
    iterations: list[UsageCounts] | None = None
    speed: str | None = None
    inference_geo: str | None = None
    service_tier: str | None = None
    server_tool_use: ServerToolUse | None = None


class Media(Struct, gc=False):
    data: str = ""


class Block(Struct, gc=False):
    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str = ""
    input: msgspec.Raw = msgspec.Raw(b"{}")
    tool_use_id: str = ""
    tool_name: str = ""
    content: str | list[Block] | None = None
    source: Media | None = None


class MissReason(Struct, gc=False):
    type: str = ""


class Diagnostics(Struct, gc=False):
    cache_miss_reason: MissReason | None = None


class Message(Struct, gc=False):
    id: str = ""
    model: str = ""
    content: str | list[Block] = ""
    usage: UsageCounts | None = None
    stop_reason: str | None = None
    diagnostics: Diagnostics | None = None


class PreservedRows(Struct, gc=False, rename="camel"):
    uuids: list[str] = []
    head_uuid: str = ""
    tail_uuid: str = ""


class CompactMetadata(Struct, gc=False, rename="camel"):
    trigger: str | None = None
    pre_tokens: Count | None = None
    duration_ms: Count | None = None
    preserved_messages: PreservedRows | None = None
    preserved_segment: PreservedRows | None = None
    compacted_tool_ids: list[str] = []


class Shape(Struct, gc=False):
    system: str | list[Block] = ""
    tools: list[dict[str, Any]] = []


class Params(Struct, gc=False):
    betas: list[str] = []


class ForkOrigin(Struct, gc=False):
    """The `forkedFrom` object of a copied row. Only its presence is used."""


class WorktreeSession(Struct, gc=False, rename="camel"):
    original_cwd: str = ""
    worktree_path: str = ""


class NestedRow(Struct, gc=False):
    """One row of a subagent's transcript. `message` is decoded only for a response, as tool results are large."""

    type: str = ""
    uuid: str = ""
    timestamp: str = ""
    message: msgspec.Raw = msgspec.Raw(b"null")


class ProgressData(Struct, gc=False, rename="camel"):
    type: str = ""
    agent_id: str = ""
    message: NestedRow | str | None = None


class Row(Struct, gc=False, rename="camel"):
    """One line of a transcript, with the fields of every row type."""

    type: str = ""
    subtype: str = ""
    uuid: str = ""
    parent_uuid: str | None = ""  # null starts a chain; an absent key continues from the previous row
    session_id: str = ""
    prompt_id: str | None = None
    timestamp: str = ""
    cwd: str = ""
    git_branch: str | None = None
    version: str = ""
    is_sidechain: bool = False
    agent_id: str = ""
    forked_from: ForkOrigin | None = None
    is_meta: bool = False
    is_compact_summary: bool = False
    is_api_error_message: bool = False
    source_tool_use_id: str = field(default="", name="sourceToolUseID")
    message: Message | None = None
    effort: str | None = None
    request_ref: str = ""
    request_id: str | None = None
    tool_use_result: msgspec.Raw = msgspec.Raw(b"null")  # large, so it is decoded only on demand
    attachment: dict[str, Any] | None = None
    rendered: list[Block] | None = None
    content: str | None = None
    tag: str = ""
    compact_metadata: CompactMetadata | None = None
    microcompact_metadata: CompactMetadata | None = None
    id: str = ""
    shape_hash: str = ""
    shape: Shape | None = None
    params: Params | None = None
    custom_title: str = ""
    ai_title: str = ""
    total_cost_usd: Count | None = field(default=None, name="totalCostUSD")
    start_time: float | None = None
    total_duration: float | None = None
    has_unknown_model_cost: bool = False
    relocated_cwd: str = ""
    worktree_session: WorktreeSession | None = None
    agent_setting: str = ""
    attribution_skill: str = ""
    attribution_agent: str = ""
    attribution_mcp_server: str = ""
    data: ProgressData | None = None
    parent_tool_use_id: str = field(default="", name="parentToolUseID")

    @property
    def blocks(self) -> list[Block]:
        content = self.message.content if self.message else []
        return [Block(type="text", text=content)] if isinstance(content, str) else content

    def decode_tool_result(self) -> values.JsonDict:
        """Return `tool_use_result` as a dict, which is empty if it is not a valid JSON object."""
        try:
            return values.parse_dict(msgspec.json.decode(self.tool_use_result))
        except ValueError, RecursionError:
            return {}


_decode_strict = msgspec.json.Decoder(Row).decode


class OffsetRow(Struct, gc=False):
    row: Row
    offset: int  # in bytes from the start of the transcript


class Chunk(Struct):
    rows: list[OffsetRow] = []
    corrupt_lines: int = 0


def decode_row(line: bytes) -> Row | None:
    """Return the row in `line`, or None if the line is corrupt."""
    try:
        return _decode_strict(line)
    except ValueError, RecursionError:
        return _repair_row(line)


def is_blank(line: bytes) -> bool:
    """Return whether `line` contains only whitespace or a byte order mark."""
    return not line.strip(b"\xef\xbb\xbf \t\r\n")


def parse_timestamp(timestamp: str) -> float | None:
    """Return the ISO 8601 `timestamp` in seconds since the epoch, or None if it is invalid or out of range."""
    try:
        epoch_seconds = datetime.fromisoformat(timestamp).timestamp()
    except ValueError, OverflowError, OSError:
        return None
    return epoch_seconds if 0 < epoch_seconds < values.MAX_EPOCH_SECONDS else None


def _repair_row(line: bytes) -> Row | None:
    """Decode `line` without its invalid parts, or return None.

    msgspec rejects a whole row for one lone surrogate or one field of an unexpected type.
    """
    try:
        fields = values.parse_json(line.decode(errors="replace"))
        if not isinstance(fields, dict):
            return None
        for _ in range(MAX_REPAIRS):
            try:
                return _decode_strict(json.dumps(fields, ensure_ascii=False).encode(errors="replace"))
            except msgspec.ValidationError as error:
                _delete_field(fields, str(error).rpartition("`$")[2])
    except ValueError, LookupError, TypeError, RecursionError:
        pass
    return None


def _delete_field(fields: Any, path: str) -> None:
    """Delete the value at `path`, a location from a msgspec error such as `.message.content[0]`, from `fields`."""
    keys = [int(index) if index else name for name, index in re.findall(r"\.(\w+)|\[(\d+)\]", path)]
    if keys[-1] in INPUT_TOKEN_FIELDS:  # a partial sum would be wrong, so delete the whole usage
        keys.pop()
    for key in keys[:-1]:
        fields = fields[key]
    del fields[keys[-1]]


def decode_lines(lines: list[bytes], offset: int) -> Chunk:
    """Decode `lines`, the first of which starts at byte `offset`, and count the corrupt ones."""
    chunk = Chunk()
    for line in lines:
        if not line.startswith(BLOB_ROW_PREFIX):  # these rows are large and only duplicate others
            if row := decode_row(line):
                chunk.rows.append(OffsetRow(row, offset))
            elif not is_blank(line):
                chunk.corrupt_lines += 1
        offset += len(line) + 1
    return chunk


def move_ancestor_forward(rows: list[OffsetRow], index: int, parsed_uuids: Container[str]) -> None:
    """Move an unparsed ancestor of `rows[index]` to `index`, if it is within the next MAX_LOOKAHEAD_ROWS rows."""
    for _ in range(MAX_LOOKAHEAD_ROWS):  # bounded, because parent links may form a cycle
        parent = rows[index].row.parent_uuid
        if not parent or parent in parsed_uuids:
            return
        next_uuids = [other.row.uuid for other in rows[index + 1 : index + 1 + MAX_LOOKAHEAD_ROWS]]
        if parent not in next_uuids:
            return
        rows.insert(index, rows.pop(index + 1 + next_uuids.index(parent)))
