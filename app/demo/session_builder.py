"""Builds a synthetic session: writes the transcript and the feed that Claude Code and the shim would write."""

import os
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from zlib import crc32

import msgspec

from ctxlens_tui.app.demo.plan import Plan
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.readers.clients import get_state_directory
from ctxlens_tui.feeds.storage import feed_format
from ctxlens_tui.feeds.storage.files import replace_file
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.transcript.records import TTL_SECONDS

type Json = dict[str, Any]

CLAUDE_CODE_VERSION = "2.1.358"
FILLER_SENTENCE = "the cart adds tax to each order line, then rounds the total once.\n"
CHARACTERS_PER_TOKEN = 3.65
BUILT_IN_TOOL_TOKENS = frozendict(Bash=4200, Agent=3900, Skill=2600, Edit=1900, Read=1700, Grep=1500, Write=900)
SKILL_TOKENS = frozendict(release=900, migrations=800, slides=600)
SUBAGENT_FILES = ("src/totals.py", "src/invoices.py", "tests/test_totals.py")
CACHE_WRITE_PRICES = frozendict({"5m": 5, "1h": 8})  # USD per million tokens, by TTL
SUMMARY_TOKENS = 4200
TOOL_CALL_TOKENS = 60


@dataclass
class ToolCall:
    tool: str
    arguments: Json
    result_tokens: int


class SessionBuilder:
    """Appends to a session's transcript, and to its feed while `has_feed` is true. `seed` determines every id."""

    def __init__(
        self, paths: AppPaths, at: float, *, seed: int = 0, project: str = "/work/shop", feed: bool = True
    ) -> None:
        self.home, self.at, self.project, self.has_feed = paths, at, project, feed
        self._rng = random.Random(seed)
        self.id = self._generate_uuid()
        self.transcript = os.path.join(
            paths.projects_directory, re.sub(r"[^A-Za-z0-9]", "-", project), self.id + ".jsonl"
        )
        self.model, self.ttl, self.window = "claude-opus-5-6", "5m", 400_000
        self.tools = dict(BUILT_IN_TOOL_TOKENS)  # the size of each tool's definition, in tokens
        self.clock: Callable[[], float] | None = None  # if set, `at` follows it instead of advancing in fixed steps
        self.plan: Plan | None = None  # if set, each response brings its readings, which exclude that response
        self.env: Json = {}
        self.extra_fields: Json = {}  # merged into every payload
        self.used = 0
        self.last_row: str | None = None  # the uuid that becomes the next row's parent
        self._started_at = self._last_response_at = at
        self._cost = 0.0
        self._prompt_id = self._shape_hash = self._cached_model = ""
        self._prefix_tokens = 0  # the system prompt and the tool definitions
        self._listings = 0  # tokens of the memory file and the skill listing
        self._pending = 0  # tokens added since the last request
        self._cached = 0  # tokens in the prompt cache
        self._usage: Json | None = None
        self._counters: Json = {}  # the payload's `prompt_cache` object
        self._last_subagent_rows: dict[str, str] = {}  # the last row's uuid, by the transcript's path stem
        self._read = self._input = 0  # the numerator and denominator of the hit ratio
        self.record_status()

    def add_prompt(self, tokens: int = 40, text: str = "") -> None:
        """Append a user prompt that counts as `tokens`. Its content is filler unless `text` is given."""
        self._advance_time(20)
        self._prompt_id = self._generate_uuid()
        self.add_row(
            "user", promptId=self._prompt_id, message={"role": "user", "content": text or generate_filler(tokens)}
        )
        self._pending += tokens
        self._attach_listings()

    def add_response(self, *calls: ToolCall, text_tokens: int = 120, thinking_tokens: int = 0) -> list[str]:
        """Append one API response and the results of its tool `calls`. Return their tool-use ids."""
        self._advance_time(6)
        has_new_tools = self._update_request_shape()
        miss_cause = self._find_miss_cause(has_new_tools)
        self.used, self._pending = self.used + self._pending, 0
        read_tokens = 0 if miss_cause else self._cached
        output_tokens = text_tokens + thinking_tokens + TOOL_CALL_TOKENS * len(calls)
        self._usage = _build_usage(self.used, read_tokens, output_tokens)
        self._cached, self._cached_model, self._last_response_at = self.used - 3, self.model, self.at
        self._update_counters(self.used - 3 - read_tokens, read_tokens, output_tokens, miss_cause)

        blocks: list[Json] = (
            [{"type": "thinking", "thinking": "", "signature": "c2ln" * thinking_tokens}] if thinking_tokens else []
        )
        blocks.append({"type": "text", "text": generate_filler(text_tokens)})
        call_ids = [f"toolu_{self._generate_uuid()[:13]}" for _ in calls]
        for call_id, call in zip(call_ids, calls, strict=True):
            blocks.append({"type": "tool_use", "id": call_id, "name": call.tool, "input": call.arguments})
        message = self._build_message(self._usage)
        for block in blocks:
            self.add_row("assistant", message=message | {"content": [block]})
        self.record_status()
        for call_id, call in zip(call_ids, calls, strict=True):
            result = {
                "type": "tool_result",
                "tool_use_id": call_id,
                "content": generate_filler(call.result_tokens - 12),
            }
            self.add_row("user", promptId=self._prompt_id, message={"role": "user", "content": [result]})
        self._pending += output_tokens + sum(call.result_tokens for call in calls)
        return call_ids

    def add_turn(
        self, *calls: ToolCall, text_tokens: int = 120, thinking_tokens: int = 0, prompt: str = ""
    ) -> list[str]:
        """Append a prompt, one response for each of `calls`, and a final response. Return the tool-use ids."""
        self.add_prompt(text=prompt)
        call_ids = [
            call_id
            for call in calls
            for call_id in self.add_response(call, text_tokens=20, thinking_tokens=thinking_tokens)
        ]
        self.add_response(text_tokens=text_tokens)
        return call_ids

    def build_read_call(self, path: str, tokens: int) -> ToolCall:
        """Return a Read call for `path`, relative to the project, with a result of `tokens`."""
        return ToolCall("Read", {"file_path": f"{self.project}/{path}"}, tokens)

    def add_compaction(self, trigger: str = "auto") -> None:
        """Append a compaction boundary and a summary of SUMMARY_TOKENS, which replaces the conversation."""
        self.last_row = None
        metadata = {"trigger": trigger, "preTokens": self.used + self._pending}
        self.add_row("system", subtype="compact_boundary", compactMetadata=metadata)
        self.add_row(
            "user", isCompactSummary=True, message={"role": "user", "content": generate_filler(SUMMARY_TOKENS)}
        )
        self.used = self._cached = self._prefix_tokens
        self._pending, self._listings = SUMMARY_TOKENS, 0
        self._attach_listings()
        self._usage = dict.fromkeys(self._usage or (), 0)
        self._counters["recache_tokens_if_cold"] = None
        self.record_status()

    def add_subagent(
        self, agent_type: str, description: str, context_sizes: list[int], *, finished: bool = True
    ) -> None:
        """Write a subagent's transcript, with one request and one feed record for each of `context_sizes`."""
        agent_id = "a" + self._generate_uuid()[:8]
        stem = os.path.join(self.transcript.removesuffix(".jsonl"), "subagents", f"agent-{agent_id}")
        _append_json_line(
            stem + ".meta.json", {"agentType": agent_type, "description": description, "finished": finished}
        )
        self._append_subagent_row(stem, "user", {"role": "user", "content": description})
        for index, used in enumerate(context_sizes):
            self._advance_time(2)
            result_tokens = context_sizes[index + 1] - used - 200 if index + 1 < len(context_sizes) else 0
            read_tokens = context_sizes[index - 1] if index else 0
            self._add_subagent_response(stem, _build_usage(used, read_tokens, 200), index, result_tokens)
            task = {
                "id": agent_id,
                "agentType": agent_type,
                "description": description,
                "status": "completed" if finished and used == context_sizes[-1] else "running",
                "tokenCount": used + 200,
                "model": self.model,
                "contextWindowSize": 1_000_000,
            }
            self.record_payload(feed_format.SUBAGENTS_KIND, {"session_id": self.id, "columns": 120, "tasks": [task]})

    def add_title(self, title: str) -> None:
        _append_json_line(self.transcript, {"type": "ai-title", "aiTitle": title})

    def add_row(self, kind: str, **fields: Any) -> None:
        """Append a transcript row of type `kind`, as a child of the previous row."""
        row = {"parentUuid": self.last_row, "isSidechain": False, "type": kind, **fields}
        self.last_row = self._generate_uuid()
        metadata = {
            "uuid": self.last_row,
            "timestamp": self._format_timestamp(),
            "cwd": self.project,
            "sessionId": self.id,
            "version": CLAUDE_CODE_VERSION,
        }
        _append_json_line(self.transcript, row | metadata)

    def build_payload(self) -> Json:
        """Return the status-line payload for the current state."""
        used = self._usage and sum(count for name, count in self._usage.items() if name != "output_tokens")
        percent = None if used is None else min(100, int(100 * (used or 0) / self.window + 0.5))
        return {
            "session_id": self.id,
            "transcript_path": self.transcript,
            "cwd": self.project,
            **({"prompt_id": self._prompt_id} if self._prompt_id else {}),
            "model": {"id": self.model, "display_name": format_model_name(self.model)},
            "workspace": {"current_dir": self.project, "project_dir": self.project},
            "version": CLAUDE_CODE_VERSION,
            "cost": {
                "total_cost_usd": self._cost,
                "total_duration_ms": round(1000 * (self.at - self._started_at)),
                "total_api_duration_ms": 5000 * self._counters.get("requests", 0),
                "total_lines_added": 7 * self._counters.get("requests", 0),
                "total_lines_removed": 2 * self._counters.get("requests", 0),
            },
            "context_window": {
                "total_input_tokens": used or 0,
                "total_output_tokens": (self._usage or {}).get("output_tokens", 0),
                "context_window_size": 1_000_000,
                "current_usage": self._usage,
                "used_percentage": percent,
            },
            **({"prompt_cache": self._counters} if self._counters else {}),
            **self.extra_fields,
        }

    def record_status(self) -> None:
        self.record_payload(feed_format.STATUS_KIND, self.build_payload())

    def record_client_state(self, status: str, since: float, **fields: Any) -> str:
        """Write the state file of a client that runs as this process, with `fields` added. Return its path."""
        path = os.path.join(get_state_directory(self.home.claude_directory), f"{crc32(self.id.encode())}.json")
        state = {"pid": os.getpid(), "sessionId": self.id, "cwd": self.project, "status": status}
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_file(path, msgspec.json.encode(state | {"statusUpdatedAt": round(1000 * since)} | fields))
        return path

    def record_payload(self, kind: str, payload: Json) -> None:
        """Append `payload` to the feed, unless `has_feed` is false."""
        if self.has_feed:
            record = feed_format.FeedRecord(self.at, kind, self.env, {}, payload)
            payload_json = msgspec.json.encode(payload).decode()
            feed_format.append_record(self.home, self.id, feed_format.encode_record(record, payload_json))

    def _add_subagent_response(self, stem: str, usage: Json, index: int, result_tokens: int) -> None:
        """Append a subagent's response: a Read call if `result_tokens` is positive, otherwise its final text."""
        self._add_cost(usage["cache_creation_input_tokens"], usage["cache_read_input_tokens"], usage["output_tokens"])
        call_id = f"toolu_{self._generate_uuid()[:13]}"
        path = f"{self.project}/{SUBAGENT_FILES[index % len(SUBAGENT_FILES)]}"
        tool_use = {"type": "tool_use", "id": call_id, "name": "Read", "input": {"file_path": path}}
        content = [tool_use] if result_tokens > 0 else [{"type": "text", "text": generate_filler(200)}]
        self._append_subagent_row(stem, "assistant", self._build_message(usage) | {"content": content})
        if result_tokens > 0:
            result = {"type": "tool_result", "tool_use_id": call_id, "content": generate_filler(result_tokens)}
            self._append_subagent_row(stem, "user", {"role": "user", "content": [result]})

    def _append_subagent_row(self, stem: str, kind: str, message: Json) -> None:
        parent_id = self._last_subagent_rows.get(stem)
        row_id = self._last_subagent_rows[stem] = self._generate_uuid()
        metadata = {"parentUuid": parent_id, "uuid": row_id, "timestamp": self._format_timestamp(), "cwd": self.project}
        _append_json_line(stem + ".jsonl", {"type": kind, "isSidechain": True, "message": message} | metadata)

    def _attach_listings(self) -> None:
        """Append the memory file and the skill listing, unless they are already in the context."""
        if not self._listings:
            memory = {
                "type": "instructions",
                "files": [{"path": f"{self.project}/CLAUDE.md", "content": generate_filler(2400)}],
            }
            listing = "".join(f"- {name}: {generate_filler(tokens - 8)}\n" for name, tokens in SKILL_TOKENS.items())
            for attachment, tokens in ((memory, 2450), ({"type": "skill_listing", "content": listing}, 2300)):
                self.add_row("attachment", attachment=attachment, rendered=[{"content": generate_filler(tokens)}])
                self._listings += tokens
            self._pending += self._listings

    def _update_request_shape(self) -> bool:
        """Append an `api-request-shape` row if `tools` changed since the last request. Return whether it did."""
        shape_hash = f"{crc32(repr(self.tools).encode()):08x}"
        if shape_hash == self._shape_hash:
            return False
        system = [{"type": "text", "text": f"{generate_filler(1400)}\n# Memory\n{generate_filler(900)}"}]
        tools = [{"name": name, "description": generate_filler(tokens)} for name, tokens in self.tools.items()]
        _append_json_line(
            self.transcript,
            {"type": "api-request-shape", "shapeHash": shape_hash, "shape": {"system": system, "tools": tools}},
        )
        prefix_tokens = 2300 + sum(self.tools.values())
        self._pending += prefix_tokens - self._prefix_tokens
        self._shape_hash, self._prefix_tokens = shape_hash, prefix_tokens
        return True

    def _find_miss_cause(self, has_new_tools: bool) -> str:
        """Return why the next request misses the prompt cache, or "" if it hits or nothing is cached yet."""
        if not self._cached:
            return ""
        if self.model != self._cached_model:
            return "model_changed"
        if self.at - self._last_response_at > TTL_SECONDS[self.ttl]:
            return f"ttl_expired_{self.ttl}"
        return "tools_changed" if has_new_tools else ""

    def _add_cost(self, write_tokens: int, read_tokens: int, output_tokens: int) -> None:
        """Add one request's cost at Opus 5.6's prices, or at half of them for Sonnet, and its use of `plan`."""
        factor = 0.5 if "sonnet" in self.model else 1
        micro_usd = 3 * 4 + CACHE_WRITE_PRICES[self.ttl] * write_tokens + 0.2 * read_tokens + 20 * output_tokens
        self._cost += factor * micro_usd / 1e6
        if self.plan:
            self.extra_fields["rate_limits"] = self.plan.read_quotas(self.at)
            self.plan.add_request(self.id, self.at, write_tokens, read_tokens, output_tokens, price_factor=factor)

    def _update_counters(self, write_tokens: int, read_tokens: int, output_tokens: int, miss_cause: str) -> None:
        """Add one request to the cost and to the prompt-cache counters."""
        previous = self._counters
        follows_compaction = previous.get("recache_tokens_if_cold", 0) is None
        self._read += read_tokens
        self._input += self.used
        self._add_cost(write_tokens, read_tokens, output_tokens)
        self._counters = previous | {
            "warm": True,
            "ttl": self.ttl,
            "expires_at": round(self.at) + TTL_SECONDS[self.ttl],
            "requests": previous.get("requests", 0) + 1,
            "misses": previous.get("misses", 0) + (1 if miss_cause else 0),
            "expected_rebuilds": previous.get("expected_rebuilds", 0) + (1 if follows_compaction else 0),
            "hit_ratio": self._read / self._input,
            "cache_write_tokens": previous.get("cache_write_tokens", 0) + write_tokens,
            "miss_recache_tokens": previous.get("miss_recache_tokens", 0) + (write_tokens if miss_cause else 0),
            "recache_tokens_if_cold": self.used,
        }
        if miss_cause:
            cause_counts = previous.get("miss_causes", {})
            self._counters |= {"last_miss_at": round(self.at), "last_miss_cause": {"causes": [miss_cause]}}
            self._counters["miss_causes"] = cause_counts | {miss_cause: cause_counts.get(miss_cause, 0) + 1}

    def _build_message(self, usage: Json) -> Json:
        cache_creation = {f"ephemeral_{self.ttl}_input_tokens": usage["cache_creation_input_tokens"]}
        return {
            "id": f"msg_{self._generate_uuid()[:13]}",
            "role": "assistant",
            "model": self.model,
            "stop_reason": "end_turn",
            "usage": usage | {"cache_creation": cache_creation},
        }

    def _advance_time(self, seconds: float) -> None:
        self.at = self.clock() if self.clock else self.at + seconds

    def _format_timestamp(self) -> str:
        return datetime.fromtimestamp(self.at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def _generate_uuid(self) -> str:
        digits = f"{self._rng.getrandbits(128):032x}"  # the `uuid` module would delay the demo's first frame
        return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def generate_filler(tokens: int) -> str:
    """Return SENTENCE repeated to the length of `tokens` tokens."""
    length = round(tokens * CHARACTERS_PER_TOKEN)
    return (FILLER_SENTENCE * (length // len(FILLER_SENTENCE) + 1))[:length]


def _build_usage(context_tokens: int, read_tokens: int, output_tokens: int) -> Json:
    """Return an API usage object in which 3 of `context_tokens` are uncached and the rest are read or written."""
    return {
        "input_tokens": 3,
        "output_tokens": output_tokens,
        "cache_creation_input_tokens": context_tokens - read_tokens - 3,
        "cache_read_input_tokens": read_tokens,
    }


def _append_json_line(path: str, row: Json) -> None:
    if not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "ab", buffering=0) as file:
        file.write(msgspec.json.encode(row) + b"\n")
