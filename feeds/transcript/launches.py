"""Records what the main transcript contains about subagents and background tasks, whose own files may be missing."""

import re

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.storage import tail
from ctxlens_tui.feeds.transcript import schema
from ctxlens_tui.feeds.transcript.items import AGENT_RETURN_LABEL, TEAMMATE_MESSAGE_LABEL
from ctxlens_tui.feeds.transcript.labels import MAX_LABEL_LENGTH, SHELL_TOOLS
from ctxlens_tui.feeds.transcript.parser_state import ParserState
from ctxlens_tui.feeds.transcript.records import NO_INDEX, Agent, Item, ParsedSession, RequestRecord
from ctxlens_tui.feeds.transcript.requests import parse_request

LAUNCHING_TOOLS = ("Agent", "Task", "Workflow")
BACKGROUND_TOOLS = (*SHELL_TOOLS, "Monitor", "Workflow")
MAX_SEARCH_LENGTH = 4096  # an id is always near the start of a result or a message
FINAL_STATUSES = ("completed", "failed", "killed")
_NOTIFICATION = re.compile(r"<task-notification>\s*<task-id>([\w-]+)</task-id>(?:\s*<tool-use-id>([\w-]+))?")
_TASK_ID = re.compile(rb'"(?:backgroundTaskId|taskId)": ?"([\w-]{1,120})"')
_TEAMMATE = re.compile(r'<teammate-message teammate_id="([^"@]{1,120})')
_STATUS = re.compile(rf"<status>({'|'.join(FINAL_STATUSES)})</status>")
_TOKENS = re.compile(r"<usage>.{0,400}?<(?:subagent|total)_tokens>(\d{1,9})<", re.DOTALL)


def record_launch(parsed: ParsedSession, state: ParserState, row: schema.Row, call: Item) -> None:
    """Create or update the agent that `call` launched, from the tool result in `row`."""
    result = row.decode_tool_result()
    agent_id = values.parse_string(result.get("agentId") or result.get("agent_id") or result.get("runId"))
    if not agent_id and ("totalTokens" not in result or state.sidechains):
        return  # the agent did not start, or an old client writes its rows as a sidechain
    agent_id = (agent_id or call.tool_use_id)[:MAX_LABEL_LENGTH]
    agent = parsed.agents.setdefault(agent_id, Agent(agent_id))
    agent.kind = agent.kind or ("workflow" if "runId" in result else call.label.partition(" ")[2])
    agent.call, agent.call_row, agent.launched_by = call.tool_use_id, call.row, len(parsed.requests) - 1
    state.launches[agent_id.partition("@")[0]] = agent.launched_by
    agent.model = values.parse_string(result.get("resolvedModel"))
    agent.tokens = values.parse_count(result.get("totalTokens"))
    if (status := result.get("status", "completed")) in FINAL_STATUSES:
        agent.status = values.parse_string(status)


def record_background_task(state: ParserState, row: schema.Row, call: Item) -> None:
    """Record the task id in the result of `call`. The notifications of older clients have no other id."""
    if task := _TASK_ID.search(memoryview(row.tool_use_result), 0, MAX_SEARCH_LENGTH):
        state.launches[task[1].decode()] = state.launches.get(call.tool_use_id, NO_INDEX)


def link_return(state: ParserState, index: int, item: Item, text: str) -> None:
    """If the `item` at `index` is a return, record the request that launched the sender named in `text`."""
    launches = state.launches
    if item.label == AGENT_RETURN_LABEL:
        match = _NOTIFICATION.match(text)
        state.returns[index] = launches.get(match[2], launches.get(match[1], NO_INDEX)) if match else NO_INDEX
    elif item.label == TEAMMATE_MESSAGE_LABEL:
        match = _TEAMMATE.search(text, 0, MAX_SEARCH_LENGTH)
        if match and match[1] in launches:
            state.returns[index] = launches[match[1]]


def record_notification(parsed: ParsedSession, text: str) -> None:
    """Update an agent's status and token count if `text` is the notification that it has ended."""
    match = _NOTIFICATION.match(text)
    if match is None:
        return
    agents_by_call = (agent for agent in parsed.agents.values() if agent.call == match[2])  # a workflow has two ids
    if agent := parsed.agents.get(match[1]) or next(agents_by_call, None):
        status, tokens = _STATUS.search(text), _TOKENS.search(text)
        agent.status = status[1] if status else agent.status
        agent.tokens = int(tokens[1]) if tokens else agent.tokens


def record_sidechain_row(parsed: ParsedSession, state: ParserState, row: schema.Row) -> None:
    """Add the request in `row` to its agent. The oldest clients write a subagent's rows to the main transcript."""
    if row.uuid in state.sidechains:
        return
    agent_id = state.sidechains[row.uuid] = row.agent_id or state.sidechains.get(row.parent_uuid or "", row.uuid)
    request = parse_request(row) if row.type == "assistant" else None
    if request is None:
        return
    agent = parsed.agents.setdefault(agent_id, Agent(agent_id, finished=True))
    if agent.position != tail.START_POSITION:  # the agent also has its own transcript
        return
    if agent.from_progress:
        agent.requests, agent.from_progress = [], False
    if agent.requests and agent.requests[-1].id == request.id:
        agent.requests.pop()
    agent.requests.append(request)


def record_progress_row(parsed: ParsedSession, state: ParserState, row: schema.Row, data: schema.ProgressData) -> None:
    """Add the response in `data` to its agent, unless that agent has its own transcript."""
    request = _parse_nested_request(row, data)
    agent_id = (data.agent_id or row.parent_tool_use_id)[:MAX_LABEL_LENGTH]
    if request is None or not agent_id:
        return
    agent = parsed.agents.setdefault(agent_id, Agent(agent_id))
    if not agent.from_progress:
        if agent.requests:
            return
        agent.requests = []
        agent.items = []
        agent.file = ""
        agent.position = tail.START_POSITION
        agent.from_progress = True
        _link_to_call(parsed, state, agent, row.parent_tool_use_id)
    _upsert_request(agent.requests, request)


def _parse_nested_request(row: schema.Row, data: schema.ProgressData) -> RequestRecord | None:
    nested = data.message
    if data.type != "agent_progress" or not isinstance(nested, schema.NestedRow) or nested.type != "assistant":
        return None
    response = schema.decode_row(b'{"message":%b}' % bytes(nested.message))  # repairs it like any other row
    if response is None:
        return None
    response.uuid, response.timestamp = nested.uuid or row.uuid, nested.timestamp or row.timestamp
    response.forked_from, response.git_branch = row.forked_from, row.git_branch
    return parse_request(response)


def _link_to_call(parsed: ParsedSession, state: ParserState, agent: Agent, call_id: str) -> None:
    """Link `agent` to the call `call_id`, because an interrupted agent has no result that does so."""
    if call_id in state.calls and call_id in state.launches:
        call = parsed.items[state.calls[call_id]]
        agent.kind = agent.kind or call.label.partition(" ")[2]
        agent.call, agent.call_row, agent.launched_by = call_id, call.row, state.launches[call_id]


def _upsert_request(requests: list[RequestRecord], request: RequestRecord) -> None:
    """Append `request`, or replace the one with its id. The first row gives the time, and the last the usage."""
    for index in reversed(range(len(requests))):
        if requests[index].id == request.id:
            request.at, request.is_copy = requests[index].at, requests[index].is_copy
            requests[index] = request
            return
    requests.append(request)
