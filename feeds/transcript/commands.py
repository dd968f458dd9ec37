"""Records what rows reveal outside tool calls: slash commands, uses of servers, skills and agents, and web searches."""

import re
from sys import intern

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.payload import fields
from ctxlens_tui.feeds.transcript import parser_state, schema
from ctxlens_tui.feeds.transcript.labels import (
    MAX_LABEL_LENGTH,
    TYPED_PROMPT_LABEL,
    normalize_server_name,
    parse_mcp_server,
)
from ctxlens_tui.feeds.transcript.parser_state import ConversationPoint, ParserState
from ctxlens_tui.feeds.transcript.records import AGENT, NO_INDEX, SERVER, SKILL, ParsedSession, format_extension_key

_MODEL_SET = re.compile(r"<local-command-stdout>Set model to (?:\x1b\[1m|`)?([^`\x1b<]{1,200})")
# A skill's row starts with <command-message>, and a built-in command's with <command-name>.
_SKILL_INVOKED = re.compile(r"<command-message>[^<]{0,300}</command-message>\s*<command-name>/?([\w.:@/-]{1,120})<")

WEB_SEARCH_TOOL = "WebSearch"
_FORKED_SKILL = re.compile(r'<forked-skill-launch>\{[^\n]{0,300}?"skillName": ?"([\w.:@/-]{1,120})"')
_MCP_PROMPT = re.compile(r"<command-name>/?(mcp__[\w.:@-]{1,120})")


def parse_skill_name(text: str) -> str:
    """Return the name of the skill that the prompt `text` invokes as a slash command, or ""."""
    match = _SKILL_INVOKED.match(text)
    return match[1] if match and not match[1].startswith("mcp__") else ""  # an MCP prompt is not a skill


def parse_selected_model(output: str) -> str:
    """Return the model id in the `output` of `/model`, or "" for any other output."""
    match = _MODEL_SET.match(output)
    return fields.get_canonical_model_id(match[1]) if match else ""


def record_command_use(state: ParserState, text: str) -> None:
    """Record a use of the forked skill or the MCP server that the slash command row `text` invokes, if any."""
    if not text.startswith(("<command-", "<local-command")):
        return
    if match := _FORKED_SKILL.search(text):
        state.pending_uses.append(format_extension_key(SKILL, match[1]))
    elif match := _MCP_PROMPT.search(text):
        state.pending_uses.append(format_extension_key(SERVER, normalize_server_name(parse_mcp_server(match[1]))))


def record_slash_command(state: ParserState, item_index: int, text: str) -> None:
    """Record the skill, custom command or MCP prompt that the prompt at `item_index` invokes with `text`, if any."""
    if match := _SKILL_INVOKED.match(text):
        state.slash_commands[item_index] = intern(f"/{match[1]}")


def record_forked_skill(parsed: ParsedSession, state: ParserState, point: ConversationPoint, output: str) -> None:
    """If a local command's `output` launches a forked skill, record it for the last prompt before `point`.

    That prompt has no command tags, so its own text cannot be distinguished from conversation text.
    """
    if match := _FORKED_SKILL.search(output):
        for item_index in parser_state.list_pending_items(parsed, point):
            if parsed.items[item_index].label == TYPED_PROMPT_LABEL:
                state.slash_commands[item_index] = intern(f"/{match[1]}")
                return


def record_attachment(parsed: ParsedSession, state: ParserState, attachment: values.JsonDict) -> None:
    """Record a mention of an MCP resource, and the server names that come with MCP instructions."""
    attachment_type = attachment.get("type")
    if attachment_type == "mcp_resource":
        state.pending_uses.append(
            format_extension_key(SERVER, normalize_server_name(values.parse_string(attachment.get("server"))))
        )
    elif attachment_type == "mcp_instructions_delta":
        names = (name[:MAX_LABEL_LENGTH] for name in values.parse_strings(attachment.get("addedNames")))
        parsed.server_names = list(dict.fromkeys([*parsed.server_names, *names]))


def pop_uses(state: ParserState, row: schema.Row) -> tuple[str, ...]:
    """Return the extension keys used by the request that `row` answers, and clear `state.pending_uses`."""
    uses, state.pending_uses = state.pending_uses, []
    if skill := row.attribution_skill[:MAX_LABEL_LENGTH]:
        server = parse_mcp_server(skill)
        uses.append(
            format_extension_key(SERVER, normalize_server_name(server))
            if server
            else format_extension_key(SKILL, skill)
        )
    if row.attribution_mcp_server:
        uses.append(format_extension_key(SERVER, normalize_server_name(row.attribution_mcp_server)))
    uses += [
        format_extension_key(AGENT, name[:MAX_LABEL_LENGTH])
        for name in (state.main_agent, row.attribution_agent)
        if name
    ]
    return tuple(dict.fromkeys(uses)) if uses else ()


def record_web_searches(parsed: ParsedSession, state: ParserState, row: schema.Row) -> None:
    """Add the search count of a WebSearch result to the calling request, whose usage omits it."""
    result = row.decode_tool_result()
    count = values.parse_count(result.get("searchCount"))
    if count is None:  # older clients have no count, but one entry in `results` for each search
        count = sum("tool_use_id" in entry for entry in values.parse_dicts(result.get("results")))
    if state.point.request_index != NO_INDEX:
        parsed.requests[state.point.request_index].web_searches += count
