"""The labels under which kinds are displayed. A kind's own value is a stored name and a JSON key, so it is fixed."""

# Keyed by the value of a Kind, which is also the name of its row in a usage report and of its group in the outline.
KIND_LABELS = frozendict(
    {
        "system and tools": "system prompt + tools",
        "mcp tools": "MCP tools",
        "reminders": "system reminders",
    }
)
