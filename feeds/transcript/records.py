"""The records that the parser produces: a session's requests, and the items in each request's window.

These structs are digest format 1. The field names of `ParsedSession` are JSON keys, and the other structs are stored as
arrays: add fields at the end, with a default.
"""

import re
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from ctxlens_tui.feeds.values import MAX_EPOCH_SECONDS, MAX_NUMBER

MESSAGES = "messages"  # the category that contains all MESSAGE_TYPES

NO_INDEX = -1  # a missing index or byte offset
TTL_SECONDS = {"5m": 300, "1h": 3600}
ID_SUFFIX_SEPARATOR = "@"  # precedes the suffix that makes a gateway's repeated message id unique
_RANGE_SUFFIX = re.compile(r"#(?:\d+|None)\+(?:\d+|None)$")

# The types of extension.
SERVER = "server"
SKILL = "skill"
AGENT = "agent"

Tokens = Annotated[int, Meta(ge=0, le=2**53)]
Time = Annotated[float, Meta(gt=0, lt=MAX_EPOCH_SECONDS)]
Offset = Annotated[int, Meta(ge=NO_INDEX, lt=2**62)]
StoredReadPosition = tuple[Annotated[int, Meta(ge=0, lt=2**62)], int]  # tail.ReadPosition, with validation


class ItemType(StrEnum):
    """A category of the fixed part of the window, or a type of message."""

    SYSTEM_PROMPT = "system prompt"
    SYSTEM_TOOLS = "system tools"
    MCP_TOOLS = "mcp tools"
    CUSTOM_AGENTS = "custom agents"
    MEMORY_FILES = "memory files"
    SKILLS = "skills"
    SYSTEM_AND_TOOLS = "system and tools"
    UNATTRIBUTED = "unattributed"
    PROMPT = "prompt"
    REPLY = "reply"
    THINKING = "thinking"
    CALL = "call"
    RESULT = "result"
    IMAGE = "image"
    REMINDER = "reminder"
    SUMMARY = "summary"
    EVENT = "event"  # has no tokens; marks the position of a compaction or of cleared tool results


# Module-level aliases avoid an enum attribute lookup for every row that is parsed.
SYSTEM_PROMPT, SYSTEM_TOOLS, MCP_TOOLS = ItemType.SYSTEM_PROMPT, ItemType.SYSTEM_TOOLS, ItemType.MCP_TOOLS
CUSTOM_AGENTS, MEMORY_FILES, SKILLS = ItemType.CUSTOM_AGENTS, ItemType.MEMORY_FILES, ItemType.SKILLS
SYSTEM_AND_TOOLS, UNATTRIBUTED, EVENT = ItemType.SYSTEM_AND_TOOLS, ItemType.UNATTRIBUTED, ItemType.EVENT
PROMPT, REPLY, THINKING, CALL = ItemType.PROMPT, ItemType.REPLY, ItemType.THINKING, ItemType.CALL
RESULT, IMAGE, REMINDER, SUMMARY = ItemType.RESULT, ItemType.IMAGE, ItemType.REMINDER, ItemType.SUMMARY

FIXED_CATEGORIES = (SYSTEM_PROMPT, SYSTEM_TOOLS, MCP_TOOLS, CUSTOM_AGENTS, MEMORY_FILES, SKILLS)
MESSAGE_TYPES = frozenset((PROMPT, REPLY, THINKING, CALL, RESULT, IMAGE, REMINDER, SUMMARY))


class Item(Struct, array_like=True, gc=False):
    """One piece of content in the window, such as a prompt, a tool result or a tool definition."""

    type: ItemType
    group: str
    label: str
    estimate: int
    row: Offset = NO_INDEX  # byte offset of its transcript row; for a result, that of its call's row
    previous_item: int = NO_INDEX  # index of the preceding item, among those added since the last request
    tool_use_id: str = ""
    file: str = ""  # the path of the file in a result, with `#` and the range for a partial read
    is_partial: bool = False  # the transcript has only part of its content, so `estimate` is unreliable
    checksum: int = 0  # distinguishes versions of a tool definition or a system prompt section
    request_index: int = NO_INDEX  # index of the first request that included it
    text_row: Offset = NO_INDEX  # byte offset of the row that contains its own text
    block: int = 0  # index of its content block in that row
    is_unbounded: bool = False  # its size has no plausible upper bound, as with a PDF
    server: str = ""  # its MCP server, if `label` does not name it
    skill: str = ""  # the skill that it lists, or that it invokes as a slash command
    subcommand: str = ""  # of a shell call or its result, such as `git diff`; "" if none or unknown

    @property
    def path(self) -> str:
        """The path in `file`, without the range suffix."""
        return _RANGE_SUFFIX.sub("", self.file) if "#" in self.file else self.file


class Iteration(Struct, array_like=True, frozen=True, gc=False):
    """The usage of one iteration of a response, such as an advisor call or a declined attempt before a fallback."""

    model: str
    uncached: Tokens
    written: Tokens
    read: Tokens
    output: Tokens
    written_1h: Tokens


class RequestRecord(Struct, array_like=True, gc=False):
    """One API request: its usage, and how its window differs from that of the previous request."""

    id: str
    at: Time | None
    model: str
    uncached: Tokens
    written: Tokens
    read: Tokens
    output: Tokens
    ttl: str
    fast: bool
    previous_index: int = NO_INDEX  # index of its parent request, which after a rewind is not the preceding one
    opens_turn: bool = False  # it follows a new user-role message, which may be a return
    starts_window: bool = False  # it inherits no items, so `changes` is its whole window
    changes: dict[int, Tokens] = {}  # item index → tokens from this request on; 0 removes the item
    is_expected_rebuild: bool = False  # a compaction or a clearing of results invalidated the cache
    miss_reason: str = ""  # the API's reason for a cache miss
    change_descriptions: dict[str, str] | None = None  # miss cause → description of the change
    count_source: str = ""  # the source of the corrected fixed categories; "" if they are estimated
    output_is_final: bool = False
    shape_is_known: bool = False
    sent_at: Time | None = None  # `at` is the time at which the response began to arrive
    written_1h: Tokens | None = None  # the part of `written` with a one-hour TTL, if recorded
    regional: bool = False  # inference was pinned to a region, at a surcharge
    extra_iterations: tuple[Iteration, ...] = ()
    is_copy: bool = False  # another session or agent made this request and paid for it
    shape_row: Offset = NO_INDEX  # byte offset of the row with its system prompt and tools
    web_searches: Tokens = 0  # each is billed in addition to the tokens
    unknown_variant: str = ""  # a speed, service tier or region that has no known price
    uses: tuple[str, ...] = ()  # keys of the extensions that it used without a tool call
    is_return: bool = False  # it answers a background task or a teammate, so it starts no user turn
    launched_by: int = NO_INDEX  # for a return: index of the request that launched the task, if known
    branch: str = ""  # the git branch; "" if none or unknown
    slash_command: str = ""  # the command that started its turn, such as `/review`; "" if none or unknown

    @property
    def used(self) -> int:
        return self.uncached + self.written + self.read

    @property
    def cached(self) -> int:
        """The number of tokens that the next request can read from the cache."""
        return self.written + self.read

    @property
    def cache_started_at(self) -> float | None:
        """The time at which the TTL of this request's cache entry started."""
        return self.sent_at or self.at

    @property
    def message_id(self) -> str:
        return self.id.partition(ID_SUFFIX_SEPARATOR)[0]

    @property
    def key(self) -> str:
        """An id that all copies of this request share. Only the API's own `msg_` ids are known to be unique."""
        return f"{self.id} {self.used}" if self.id.startswith("msg_") else f"{self.id} {self.used} {self.at}"


class Compaction(Struct, array_like=True):
    """A replacement of the conversation by a summary."""

    at: Time | None
    trigger: str | None
    tokens_before: Tokens | None
    request_index: int = NO_INDEX  # index of the first request after it
    item_index: int = 0  # index of the first item after it
    idle: bool = False  # triggered by inactivity, not by the size of the window
    seconds: Time | None = None


class ClientTotal(Struct, array_like=True):
    """The total cost that Claude Code recorded, usually when it left the session."""

    request_count: Tokens  # the number of requests that precede it
    usd: Annotated[float, Meta(ge=0, lt=MAX_NUMBER)]
    since: Time | None  # the start of the period that `usd` covers
    has_unknown_price: bool  # Claude Code had no price for one of the models
    at: Time | None = None  # the timestamp of the preceding row
    counted_until: Time | None = None  # no later than when it was computed, which can precede the writing of a row


class Relocation(Struct, array_like=True):
    """A change of the working directory by `/cd`."""

    request: Tokens  # the index of the first request made there
    directory: str


class Checkout(Struct, array_like=True, frozen=True):
    """The location of a working directory in its repository, at the time when the session was first read."""

    repository: str  # the directory itself if it is not in a repository
    subdirectory: str = ""  # relative to the root of its worktree, with forward slashes


class SettingsVersion(Struct, array_like=True):
    """The compaction settings in one of Claude Code's settings files, valid from `written_at`."""

    path: str
    rank: int  # a lower rank takes precedence
    written_at: float
    settings: dict[str, object]


class WindowNotice(Struct, array_like=True):
    """A window size that Claude Code reported, in a system notice or a `/context` table."""

    request: int
    model: str
    window: Tokens
    buffer: Tokens | None


class Agent(Struct, array_like=True):
    """A subagent, teammate or workflow that the session launched."""

    id: str
    kind: str = ""
    finished: bool = False
    requests: list[RequestRecord] = []
    position: StoredReadPosition = (0, 0)  # how far its transcript has been read
    items: list[Item] = []
    compactions: list[Compaction] = []
    file: str = ""  # path of its transcript, relative to the session's subagent directory
    workflow: str = ""  # id of the workflow run that it belongs to
    call: str = ""  # the id of the tool call that launched it
    # The remaining fields come from the parent's transcript, so they exist without the agent's own.
    call_row: Offset = NO_INDEX
    launched_by: int = NO_INDEX  # index of the parent's request
    status: str = ""
    model: str = ""
    tokens: Tokens | None = None
    definition: str = ""  # the agent type of a teammate, whose `kind` is its name
    from_progress: bool = False  # `requests` are from the parent's `progress` rows, which can omit some

    def get_session_view(self, project: str = "") -> ParsedSession:
        """Return a ParsedSession that shares this agent's lists of items, requests and compactions."""
        return ParsedSession(project=project, items=self.items, requests=self.requests, compactions=self.compactions)


class ParsedSession(Struct):
    """Everything that the parser extracts from one transcript. It is the body of a digest."""

    session_id: str = ""
    project: str = ""
    version: str = ""
    long_context: bool = False  # the model was chosen with `[1m]`
    title_row: Offset = NO_INDEX
    corrupt_lines: int = 0
    items: list[Item] = []
    requests: list[RequestRecord] = []
    compactions: list[Compaction] = []
    notices: list[WindowNotice] = []
    agents: dict[str, Agent] = {}
    totals: list[ClientTotal] = []
    chosen_model: str = ""  # selected by a `/model` command that no request has followed yet
    relocations: list[Relocation] = []
    worktrees: dict[str, str] = {}  # worktree path → the directory from which the session entered it
    checkouts: dict[str, Checkout] = {}  # by working directory
    settings: list[SettingsVersion] = []
    server_names: list[str] = []  # of MCP servers, as configured and not as spelled in tool names

    @property
    def has_pending_compaction(self) -> bool:
        """Whether the last compaction has not yet been followed by a request."""
        return bool(self.compactions) and self.compactions[-1].request_index == NO_INDEX

    def list_all_requests(self) -> list[RequestRecord]:
        """Return the requests of the main conversation, followed by those of every subagent."""
        return [*self.requests, *(request for agent in self.agents.values() for request in agent.requests)]

    def compute_window(self, request_index: int) -> dict[int, int]:
        """Return item index → tokens for every item in the window of the request at `request_index`."""
        chain = []
        while request_index != NO_INDEX:
            chain.append(self.requests[request_index])
            request_index = NO_INDEX if chain[-1].starts_window else chain[-1].previous_index
        window: dict[int, int] = {}
        for request in reversed(chain):
            window.update(request.changes)
        if 0 in window.values():
            return {item_index: tokens for item_index, tokens in window.items() if tokens}
        return window

    def has_valid_indexes(self) -> bool:
        """Return whether every stored index is in range and no chain of requests has a cycle, including subagents'."""
        return self._has_valid_own_indexes() and all(
            agent.get_session_view()._has_valid_own_indexes() for agent in self.agents.values()
        )

    def _has_valid_own_indexes(self) -> bool:
        request_count = len(self.requests)
        sent_items = {index for index, item in enumerate(self.items) if 0 <= item.request_index < request_count}
        return all(NO_INDEX <= compaction.request_index < request_count for compaction in self.compactions) and all(
            NO_INDEX <= request.previous_index < index
            and request.used > 0
            and (
                sent_items.issuperset(request.changes)
                or all(item_index in sent_items for item_index, tokens in request.changes.items() if tokens)
            )
            for index, request in enumerate(self.requests)
        )

    def add_item(self, item: Item) -> int:
        """Append `item` and return its index."""
        self.items.append(item)
        return len(self.items) - 1


def format_extension_key(extension_type: str, name: str) -> str:
    """Return the key of a SERVER, SKILL or AGENT, which is loaded into every request whether or not it is used."""
    return f"{extension_type} {name}"
