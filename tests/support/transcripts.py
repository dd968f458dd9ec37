"""Writes a transcript row by row, for edge cases that SessionBuilder cannot produce."""

import json
from datetime import UTC, datetime
from pathlib import Path

from ctxlens_tui.app.demo.session_builder import generate_filler
from tests.support.payloads import SESSION_ID


class Transcript:
    """Appends rows to a transcript file. Keyword `fields` are merged into the row."""

    def __init__(self, home, model="claude-opus-5-6", version="2.1.358", session_id=SESSION_ID):
        self.home, self.model, self.version, self.id = home, model, version, session_id
        self.path = Path(home.projects_directory, "-work-shop", f"{session_id}.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.at = 1_790_000_000  # advances by one second for each row
        self.last_row = None  # the uuid that becomes the next row's parent
        self.cached_tokens = 0  # tokens in the prompt cache
        self.extra_fields = {}  # merged into every conversation row
        self._row_count = 0

    def append_bytes(self, data):
        with self.path.open("ab") as file:
            file.write(data)

    def add_raw_row(self, **row):
        """Append `row` unchanged, without adding a uuid, a parent or a timestamp."""
        self.append_bytes(json.dumps(row, separators=(",", ":")).encode() + b"\n")

    def add_row(self, kind, **fields):
        """Append a row of type `kind`, as a child of the previous row, and return it."""
        self._row_count, self.at = self._row_count + 1, self.at + 1
        timestamp = datetime.fromtimestamp(self.at, UTC).isoformat()
        row = {
            "type": kind,
            "uuid": f"u{self._row_count}",
            "parentUuid": self.last_row,
            "timestamp": timestamp,
            "cwd": "/work/shop",
            "sessionId": self.id,
            "version": self.version,
        }
        row |= self.extra_fields | fields
        self.add_raw_row(**row)
        if not fields.get("isSidechain"):
            self.last_row = row["uuid"]
        return row

    def add_prompt(self, tokens=40, **fields):
        """Append a user row and return it. `tokens` is the size of filler text, or else the content itself."""
        content = generate_filler(tokens) if isinstance(tokens, int) else tokens
        return self.add_row("user", message={"role": "user", "content": content}, **fields)

    def add_response(self, used, *blocks, output=50, read=None, message=None, **fields):
        """Append an assistant row with `used` input tokens and return it. `message` overrides message fields.

        `read` is the tokens read from the cache, by default all that the previous request cached.
        """
        read = min(self.cached_tokens, used - 3) if read is None else read
        if not fields.get("isSidechain"):
            self.cached_tokens = used - 3
        body = {"id": f"msg_{self.id[:8]}{self._row_count}", "model": self.model, "stop_reason": "end_turn"}
        body |= {"content": list(blocks) or [{"type": "text", "text": generate_filler(output)}]}
        return self.add_row(
            "assistant", message=body | {"usage": build_usage(used, read, output)} | (message or {}), **fields
        )

    def add_turn(self, used, **fields):
        """Append a prompt and a response, and return the response row."""
        self.add_prompt()
        return self.add_response(used, **fields)

    def add_tool_result(self, call_id, content, **fields):
        """Append a tool result and return its row. An integer `content` is the size of filler text, in tokens."""
        content = generate_filler(content) if isinstance(content, int) else content
        return self.add_prompt([{"type": "tool_result", "tool_use_id": call_id, "content": content}], **fields)

    def add_compaction(self, before, trigger="auto", summary=1000, **fields):
        """Append a compaction of `before` tokens and a summary of `summary` tokens. Return the summary row."""
        metadata = {"trigger": trigger, "preTokens": before}
        self.add_row("system", subtype="compact_boundary", parentUuid=None, compactMetadata=metadata, **fields)
        self.cached_tokens = 0
        return self.add_prompt(summary, isCompactSummary=True)

    def add_cost_state(self, usd, since=None, **fields):
        """Append a `cost-state` row with the cumulative cost `usd`, counted from the Unix time `since`."""
        start_fields = {"startTime": 1000 * since} if since else {}
        self.add_raw_row(type="cost-state", totalCostUSD=usd, **start_fields, **fields)

    def read_rows(self):
        return [json.loads(line) for line in self.path.read_bytes().splitlines()]

    def create_fork(self, session_id, **fields):
        """Return a new Transcript with a copy of the conversation rows, each merged with `fields`."""
        fork = Transcript(self.home, self.model, self.version, session_id)
        for row in self.read_rows():
            if "uuid" in row:
                fork.add_raw_row(**row | {"sessionId": session_id} | fields)
        fork.at = self.at
        fork.last_row = self.last_row
        fork.cached_tokens = self.cached_tokens
        fork._row_count = self._row_count
        return fork

    def add_subagent(self, agent_id, subdirectory="", kind="Explore", **meta):
        """Return the Transcript of a new subagent of type `kind`. `meta` is merged into its metadata file."""
        agent = Transcript(self.home, self.model, self.version, agent_id)
        agent.path = self.path.with_suffix("") / "subagents" / subdirectory / f"agent-{agent_id}.jsonl"
        agent.at = self.at
        agent.path.parent.mkdir(parents=True, exist_ok=True)
        agent.path.with_suffix(".meta.json").write_text(json.dumps({"agentType": kind, "description": "Look"} | meta))
        agent.extra_fields = {"isSidechain": True, "agentId": agent_id}
        return agent

    def add_request_shape(self, tools, system=2000, deferred=()):
        """Append an `api-request-shape` row. `tools` maps names to tokens, and `system` is the prompt's tokens."""
        definitions = [{"name": name, "description": generate_filler(tokens)} for name, tokens in tools.items()]
        definitions = [tool | {"defer_loading": True} if tool["name"] in deferred else tool for tool in definitions]
        shape = {"system": [{"type": "text", "text": generate_filler(system)}], "tools": definitions}
        self.add_raw_row(type="api-request-shape", shapeHash=f"{sorted(tools.items())}{system}", shape=shape)


def build_usage(used, read=0, output=50):
    """Return an API usage object in which 3 of `used` are uncached, `read` are read, and the rest are written."""
    counts = {"input_tokens": 3, "cache_creation_input_tokens": used - read - 3, "cache_read_input_tokens": read}
    return counts | {"output_tokens": output, "cache_creation": {"ephemeral_5m_input_tokens": used - read - 3}}


def compute_list_price(used, read=0, output=50):
    """Return the USD cost of one request at Opus 5.6's list prices with a 5m cache TTL."""
    return (3 * 4 + (used - read - 3) * 5 + read * 0.2 + output * 20) / 1e6


def build_thinking_block(tokens):
    return {"type": "thinking", "thinking": "", "signature": "c2lnX" * tokens}


def build_text_block(tokens):
    return {"type": "text", "text": generate_filler(tokens)}


def build_tool_use_block(call_id, name, **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def format_context_table(categories, model="claude-opus-5-6", window="400k"):
    """Return the Markdown that `/context` prints. `categories` maps names to formatted token counts."""
    rows = "".join(f"| {name} | {tokens} | 1.0% |\n" for name, tokens in categories.items())
    return (
        f"## Context Usage\n\n**Model:** {model}  \n**Tokens:** 30k / {window} (8%)\n\n"
        f"| Category | Tokens | Percentage |\n|---|---|---|\n{rows}"
    )
