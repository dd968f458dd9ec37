"""A stdio MCP server. Its one tool's name and its instructions contain `sys.argv[1]`, which tests search for."""

import json
import sys


def build_result(request, marker):
    if request["method"] == "initialize":
        return {
            "protocolVersion": request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": marker, "version": "1"},
            "instructions": f"instructions-{marker}",
        }
    return {"tools": [{"name": f"tool-{marker}", "description": "Searches.", "inputSchema": {"type": "object"}}]}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            response = {"jsonrpc": "2.0", "id": request["id"], "result": build_result(request, sys.argv[1])}
            print(json.dumps(response), flush=True)
