"""Define the cost sources that usage is allocated to, and the session segments that accumulate it."""

from msgspec import Struct, field

from ctxlens_tui.feeds.pricing import Prices, TokenUsage, compute_cost
from ctxlens_tui.feeds.readers.environment import ProjectSpan
from ctxlens_tui.feeds.transcript.records import (
    CALL,
    CUSTOM_AGENTS,
    MCP_TOOLS,
    MEMORY_FILES,
    NO_INDEX,
    SKILLS,
    SYSTEM_TOOLS,
    Item,
)
lazy from ctxlens_tui.feeds.transcript.labels import (
    AGENT_TOOLS,
    SHELL_TOOLS,
    SKILL_TOOL,
    classify_item,
    parse_mcp_server,
)

CACHE_MISSES = "cache misses"
UNRECORDED = "not in the transcript"
UNNAMED_PROGRAM = "(unnamed)"
DEFAULT_AGENT_TYPE = "general-purpose"


class CostSource(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a cost is attributed to. Each field can be grouped by, and is empty where it does not apply."""

    kind: str  # a Kind, CACHE_MISSES or UNRECORDED
    tool: str = ""
    file: str = ""
    command: str = ""
    server: str = ""
    skill: str = ""
    agent: str = ""
    subcommand: str = ""


class SourceUsage(Struct, gc=False):
    """The usage of one cost source in one segment."""

    usage: TokenUsage = field(default_factory=TokenUsage)
    client_usd: float = 0.0
    added_tokens: int = 0  # tokens that it added to a context window
    call_count: int = 0
    largest_tokens: int = 0
    request_index: int = 0  # of the request that added the source's largest item

    def record_size(self, tokens: int, request_index: int) -> None:
        """Store `tokens` and `request_index` if `tokens` is the largest item size so far."""
        if tokens > self.largest_tokens:
            self.largest_tokens, self.request_index = tokens, request_index


class SegmentKey(Struct, frozen=True, gc=False):
    """The attributes that all requests of a segment share. A query can filter and group by any of them."""

    day: str  # the local date, as YYYY-MM-DD
    span: ProjectSpan
    model: str
    prices: Prices | None
    cost_factor: float = 1.0  # Claude Code's total divided by the list price, if that is below 1
    branch: str = ""
    slash_command: str = ""
    agent_id: str = ""
    agent_type: str = ""


class Segment(Struct):
    """The summed usage of the requests that share `key`, and its allocation to cost sources."""

    key: SegmentKey
    first_at: float
    last_at: float
    usage: TokenUsage = field(default_factory=TokenUsage)
    missed: TokenUsage = field(default_factory=TokenUsage)  # the part of `usage` that cache misses added
    client_usd: float = 0.0  # the part of Claude Code's total that the recorded tokens do not explain
    unpriced_requests: int = 0
    unpriced_tokens: int = 0
    missing_agents: int = 0  # the number of launched subagents with no recorded cost
    uses: set[str] = set()  # the `format_extension_key` of each extension used without a tool call
    sources: dict[CostSource, SourceUsage] = {}
    # The parts of `usage` and of `client_usd`, each with its time, for the attribution of quotas.
    dated_usages: list[tuple[float, TokenUsage]] = []
    dated_client_costs: list[tuple[float, float]] = []

    @property
    def usd(self) -> float:
        return self.key.cost_factor * compute_cost(self.usage, self.key.prices or Prices()) + self.client_usd


def get_cost_source(item: Item, agent_type: str) -> CostSource:
    """Return the cost source of `item`. `agent_type` is empty unless `item` is in a subagent's window."""
    kind = classify_item(item).value
    if item.tool_use_id or item.group == SKILL_TOOL:
        return _get_call_source(item, kind, agent_type)
    name = "" if item.row == NO_INDEX and not item.estimate else item.label  # /context placeholders have no name
    if item.type is SYSTEM_TOOLS or item.type is MCP_TOOLS:
        return CostSource(kind, tool=name, server=item.group, agent=agent_type)
    file = name if item.type is MEMORY_FILES else item.path
    listed_agent = name if item.type is CUSTOM_AGENTS else ""
    return CostSource(kind, file=file, server=item.server, skill=item.skill, agent=agent_type or listed_agent)


def is_invocation(item: Item) -> bool:
    """Return whether `item` is a tool call or a skill's slash command."""
    return item.type is CALL or (bool(item.skill) and item.type is not SKILLS)


def _get_call_source(item: Item, kind: str, agent_type: str) -> CostSource:
    """Return the cost source of a tool call, a tool result or a skill's body."""
    if server := parse_mcp_server(item.label):
        return CostSource(kind, item.label, server=server, agent=agent_type)
    tool, argument = item.group, item.label.partition(" ")[2]
    if tool in SHELL_TOOLS:
        program = argument.partition(" ")[0] or UNNAMED_PROGRAM
        return CostSource(kind, tool, item.path, program, agent=agent_type, subcommand=item.subcommand)
    if tool in AGENT_TOOLS:
        return CostSource(kind, tool, agent=argument or DEFAULT_AGENT_TYPE)
    if tool == SKILL_TOOL:
        return CostSource(kind, tool, skill=argument.removeprefix("/"), agent=agent_type)
    file = argument if item.label.startswith(f"{tool} ") else ""
    return CostSource(kind, tool, file, server=item.server, agent=agent_type)
