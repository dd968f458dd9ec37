"""Tests how an advised setting combines with the user's settings."""

import pytest

from ctxlens_tui.feeds.simulation.settings import EffectiveSettings, merge_json
from ctxlens_tui.feeds.storage.claude_settings import get_user_settings_path
from tests.support.commands import write_file
from tests.support.traces import build_history, build_request, build_trace


@pytest.mark.parametrize(
    ("existing", "pasted", "expected"),
    [
        ({"a": [1, 2]}, {"a": [3]}, {"a": [1, 2, 3]}),
        ({"a": {"b": [1], "c": 2}, "d": 4}, {"a": {"b": [3]}}, {"a": {"b": [1, 3], "c": 2}, "d": 4}),
        ({"a": 1}, {"a": 2, "b": [3]}, {"a": 2, "b": [3]}),
        ({"a": "text", "b": [1]}, {"a": [2], "b": "text"}, {"a": [2], "b": "text"}),
        ({"a": {"b": 1}, "c": None}, {"a": 2, "c": {"d": 3}}, {"a": 2, "c": {"d": 3}}),
    ],
)
def test_lists_and_objects_are_extended_and_other_values_replaced(existing, pasted, expected):
    original = repr(existing)
    assert merge_json(existing, pasted) == expected
    assert repr(existing) == original


def test_denying_another_server_keeps_the_denied_ones(home):
    write_file(
        get_user_settings_path(home), {"deniedMcpServers": [{"serverName": "a"}], "permissions": {"deny": ["mcp__b"]}}
    )
    trace = build_trace(build_request(30_000, extension_tokens={f"server {name}": 1000 for name in "abcde"}))
    effective = EffectiveSettings(build_history(trace), home, {})
    changed = effective.copy_with_setting({"deniedMcpServers": [{"serverName": "c"}]})
    changed = changed.copy_with_setting({"permissions": {"deny": ["mcp__d"]}})
    already_removed = {"server a", "instructions a", "server b"}
    assert changed.resolve_config("", trace).removed_extensions == already_removed | {
        "server c",
        "instructions c",
        "server d",
    }
    assert effective.resolve_config("", trace).removed_extensions == already_removed


@pytest.mark.parametrize(
    ("settings", "environment", "expected"),
    [
        ({}, {}, ("5m", "")),
        ({}, {"ENABLE_PROMPT_CACHING_1H": "1"}, ("1h", "1h")),
        ({"subagentPromptCacheTtl": "5m"}, {"ENABLE_PROMPT_CACHING_1H": "1"}, ("1h", "5m")),
        ({"promptCacheTtl": "5m"}, {"CLAUDE_CODE_PROMPT_CACHE_TTL": "1h"}, ("1h", "")),
        ({"promptCacheTtl": "1h"}, {"CLAUDE_CODE_PROMPT_CACHE_TTL": "2h"}, ("1h", "")),
        ({}, {"CLAUDE_CODE_PROMPT_CACHE_TTL": "1h", "FORCE_PROMPT_CACHING_5M": "1"}, ("5m", "5m")),
    ],
)
def test_ttl_precedence_for_main_conversation_and_subagent(home, settings, environment, expected):
    write_file(get_user_settings_path(home), settings)
    traces = [build_trace(build_request(30_000), is_main=is_main) for is_main in (True, False)]
    effective = EffectiveSettings(build_history(*traces), home, environment)
    assert tuple(effective.resolve_config("", trace).ttl for trace in traces) == expected


@pytest.mark.parametrize(("is_subscription", "expected"), [(False, "5m"), (True, "1h")])
def test_default_ttl_is_1h_for_a_subscription_and_otherwise_the_recent_ttl(home, is_subscription, expected):
    traces = [build_trace(build_request(30_000, at=at, ttl=ttl)) for at, ttl in enumerate(["1h"] * 6 + ["5m"] * 3)]
    effective = EffectiveSettings(build_history(*traces), home, {}, is_subscription=is_subscription)
    assert effective.resolve_config("", traces[0]).ttl == expected
