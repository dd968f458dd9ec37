"""Builds payloads in the format that Claude Code sends."""

SESSION_ID = "0b5c1a7e-3d52-4f0a-9c11-5a7e0d9f2b64"


def build_payload(used=None, prompt="p1", *, window=400_000, size=1_000_000, model="claude-opus-5-6", read=0, **fields):
    """Return a status-line payload. `used` is None before the first response, and 0 after a compaction.

    `window` is the denominator of the percentage, `size` the model's window, and `read` the tokens read from the cache.
    """
    usage = {
        "input_tokens": min(3, used or 0),
        "output_tokens": 50 if used else 0,
        "cache_creation_input_tokens": max(0, (used or 0) - read - 3),
        "cache_read_input_tokens": read,
    }
    return {
        "session_id": SESSION_ID,
        "prompt_id": prompt,
        "cwd": "/work/shop",
        "version": "2.1.358",
        "model": {"id": model, "display_name": model},
        "context_window": {
            "context_window_size": size,
            "current_usage": None if used is None else usage,
            "used_percentage": None if used is None else min(100, int(100 * used / window + 0.5)),
        },
        **fields,
    }


def build_turn_payloads(*context_sizes, **fields):
    """Return one payload for each of `context_sizes`, each with a new prompt id."""
    return [build_payload(used, f"p{number}", **fields) for number, used in enumerate(context_sizes, 1)]


def build_cache_counters(requests, **fields):
    """Return a payload's `prompt_cache` object after `requests` requests."""
    defaults = {"warm": True, "ttl": "5m", "misses": 0, "expected_rebuilds": 0, "hit_ratio": 0.94}
    return defaults | {"requests": requests, "cache_write_tokens": 30_000, "recache_tokens_if_cold": 30_000} | fields


def replace_field(fields, path, value):
    """Return a copy of `fields` with `value` at the dotted `path`. A `value` of `...` deletes the key."""
    name, _, rest = path.partition(".")
    fields = fields | {name: replace_field(fields.get(name, {}), rest, value) if rest else value}
    return {key: child for key, child in fields.items() if child is not ...}


def build_turn_event(used=30_000, window=150_000, *, model="claude-opus-5-6", usd=0.5, turn="t1", **breakdown):
    """Return the input of the plugin's `turn` hook. `breakdown` overrides fields of the context breakdown."""
    api_usage = build_payload(used)["context_window"]["current_usage"]
    limit_fields = {"rawMaxTokens": window, "autoCompactThreshold": window - 33_000, "autocompactSource": "settings"}
    skills = {"skillFrontmatter": [{"name": "release", "source": "projectSettings", "tokens": 129}]}
    other_fields = {"model": model, "isAutoCompactEnabled": True, "apiUsage": api_usage, "skills": skills}
    usage = {
        "context": {"tokens": used, "window": 1_000_000, "breakdown": limit_fields | other_fields | breakdown},
        "rateLimits": [{"kind": "five_hour", "percentUsed": 41, "resetsAt": "2099-01-01T00:00:00.000Z"}],
        "cost": {"usd": usd},
        "promptCache": {"isWarm": True, "expiresAt": 4_000_000_000_000, "ttl": "1h", "recacheTokens": used},
    }
    return {"session_id": SESSION_ID, "cwd": "/work/shop", "turn": turn, "usage": usage}
