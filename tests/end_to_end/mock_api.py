"""A mock of the Messages API on loopback, with a prompt cache.

The prompt selects the response: `read FILE`, `run COMMAND`, `agent FILE` and `delegate FILE` each produce one tool
call, and any other produces text. The subagent of `agent` responds after a delay, and that of `delegate` at once.
"""

import hashlib
import json
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def get_blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def count_tokens(block):
    if block.get("type") == "tool_result":
        return sum(map(count_tokens, get_blocks(block.get("content", ""))))
    return len(block["text"] if block.get("type") == "text" else json.dumps(block)) * 2 // 7


def iter_input_blocks(request):
    yield from (tool for tool in request.get("tools", []) if not tool.get("defer_loading"))
    system_blocks = get_blocks(request.get("system", []))
    yield from (block for block in system_blocks if not block["text"].startswith("x-anthropic-billing"))
    for message in request["messages"]:
        yield from get_blocks(message["content"])


class MockApi(ThreadingHTTPServer):
    def __init__(self, project):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.project, self.cache = project, set()
        self.request_count, self.last_request = 0, b""
        self.requests = []
        self.plan = None  # a Plan, to send its readings as a subscription's headers
        self.input_tokens_by_prompt = {}  # of the latest request for each prompt

    def compute_usage(self, request):
        """Return the input usage of `request`, and cache each prefix that ends at a `cache_control` block."""
        prefix_hash = hashlib.sha1(request["model"].encode())
        total_tokens = read_tokens = cached_tokens = 0
        for block in iter_input_blocks(request):
            cacheable_block = {key: value for key, value in block.items() if key != "cache_control"}
            prefix_hash.update(json.dumps(cacheable_block, sort_keys=True).encode())
            total_tokens += count_tokens(cacheable_block)
            if prefix_hash.digest() in self.cache:
                read_tokens = total_tokens
            if "cache_control" in block:
                self.cache.add(prefix_hash.digest())
                cached_tokens = total_tokens
        written_tokens = max(0, cached_tokens - read_tokens)
        return {
            "input_tokens": total_tokens - read_tokens - written_tokens,
            "cache_creation_input_tokens": written_tokens,
            "cache_read_input_tokens": read_tokens,
        }

    def meter_request(self, usage, output_tokens):
        """Count a request against `plan`, and return the headers of the readings from before it."""
        if self.plan is None:
            return {}
        headers, quotas = {"status": "allowed"}, self.plan.read_quotas(time.time())
        for period, reading in (("5h", quotas["five_hour"]), ("7d", quotas["seven_day"])):
            headers |= {
                f"{period}-utilization": reading["used_percentage"] / 100,
                f"{period}-reset": reading["resets_at"],
            }
        written, read = usage["cache_creation_input_tokens"], usage["cache_read_input_tokens"]
        self.plan.add_request("", time.time(), written + usage["input_tokens"] / 1.25, read, output_tokens)
        return {f"anthropic-ratelimit-unified-{name}": value for name, value in headers.items()}

    def build_reply_block(self, request, usage):
        prompt, is_answered = "", False
        for message in request["messages"]:
            is_answered = is_answered or message["role"] == "assistant"
            for block in get_blocks(message["content"]):
                if block.get("text", "").startswith(("read ", "run ", "agent ", "delegate ", "say ", "slowly ")):
                    prompt, is_answered = block["text"].strip(), False
        verb, _, argument = prompt.partition(" ")
        if not request.get("tools"):
            return {"type": "text", "text": "<summary>The shop's files were read.</summary>"}
        self.input_tokens_by_prompt[prompt] = sum(usage.values())
        if is_answered or verb not in ("read", "run", "agent", "delegate", "slowly"):
            if verb == "slowly":
                time.sleep(8)  # long enough for the client to render the subagent's row
            return {"type": "text", "text": f"Done with {argument}."}
        tool_call = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:20]}"}
        if verb == "run":
            return tool_call | {"name": "Bash", "input": {"command": argument}}
        if verb in ("agent", "delegate"):
            agent_prompt = f"slowly {argument}" if verb == "agent" else f"say {argument}"
            task = {"description": "Look it over", "prompt": agent_prompt, "subagent_type": "general-purpose"}
            return tool_call | {"name": "Agent", "input": task}
        return tool_call | {"name": "Read", "input": {"file_path": f"{self.project}/{argument}"}}


class RequestHandler(BaseHTTPRequestHandler):
    headers_to_send = frozendict()

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            if "count_tokens" in self.path:
                self.send_body(
                    "application/json", json.dumps({"input_tokens": sum(map(count_tokens, iter_input_blocks(request)))})
                )
            else:
                self.send_message(request)
        except ConnectionError:
            pass  # the client disconnected

    def send_message(self, request):
        self.server.request_count += 1
        self.server.requests.append(request)
        self.server.last_request = json.dumps(request).encode()
        usage = self.server.compute_usage(request)
        block = self.server.build_reply_block(request, usage)
        is_tool_call = block["type"] == "tool_use"
        self.headers_to_send = self.server.meter_request(usage, count_tokens(block))
        output_usage = {"output_tokens": count_tokens(block)}
        stop_fields = {"stop_reason": "tool_use" if is_tool_call else "end_turn"}
        message = {"id": f"msg_{uuid.uuid4().hex[:20]}", "type": "message", "role": "assistant"}
        message |= {"model": request["model"], "content": [], "usage": usage | {"output_tokens": 1}}
        if not request.get("stream"):
            self.send_body("application/json", json.dumps(message | stop_fields | {"content": [block]}))
            return
        delta = {"type": "text_delta", "text": block.get("text")}
        if is_tool_call:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events = {
            "message_start": {"message": message},
            "content_block_start": {
                "index": 0,
                "content_block": block | ({"input": {}} if is_tool_call else {"text": ""}),
            },
            "content_block_delta": {"index": 0, "delta": delta},
            "content_block_stop": {"index": 0},
            "message_delta": {"delta": stop_fields, "usage": output_usage},
            "message_stop": {},
        }
        stream = (f"event: {kind}\ndata: {json.dumps({'type': kind} | fields)}\n\n" for kind, fields in events.items())
        self.send_body("text/event-stream", "".join(stream))

    def send_body(self, content_type, body):
        self.send_response(200)
        self.send_header("content-type", content_type)
        for name, value in self.headers_to_send.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())
