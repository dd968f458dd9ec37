"""Builds and interprets the settings that turn off an MCP server or a skill.

Tool names hold a normalized name (`my_tracker`). `permissions.deny` matches that one, and removes only the tools.
`deniedMcpServers` matches the configured name (`my.tracker`) exactly, and removes the instructions too.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

import msgspec

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.storage.claude_settings import ClaudeSettings
from ctxlens_tui.feeds.storage.files import read_small_file
from ctxlens_tui.feeds.transcript.labels import MAX_LABEL_LENGTH, normalize_server_name, parse_mcp_server
from ctxlens_tui.feeds.transcript.records import SERVER, SKILL, format_extension_key
from ctxlens_tui.feeds.values import JsonDict

DENYLIST_SETTING = "deniedMcpServers"
OVERRIDES_SETTING = "skillOverrides"
SKILL_OFF = "off"
INSTRUCTIONS = "instructions"  # the kind of extension key for a server's instructions
IDE_SERVER = "ide"  # registered by the client itself, and not from a configuration


class _ServerConfig(msgspec.Struct, rename="camel"):
    """The server names in a configuration file. Definitions stay undecoded, because they hold credentials."""

    mcp_servers: dict[str, msgspec.Raw] = {}
    projects: dict[str, _ServerConfig] = {}


class McpServers:
    """Maps the normalized names of MCP servers to their configured names."""

    def __init__(self, loaded_names: Iterable[str], configured_names: Iterable[str]) -> None:
        """Take the normalized `loaded_names` of a history's servers, and all known `configured_names`."""
        self._configured_names: dict[str, set[str]] = defaultdict(set)
        for name in configured_names:
            if len(name) < MAX_LABEL_LENGTH:  # else a digest may have truncated it
                self._configured_names[normalize_server_name(name)].add(name)
        self._loaded_names = list(loaded_names)

    def build_setting(self, server: str) -> JsonDict:
        """Return the setting that removes the most of `server`, given what is known of its configured name."""
        if names := self._get_configured_names(server):
            return {DENYLIST_SETTING: [{"serverName": name} for name in sorted(names)]}
        return {"permissions": {"deny": [f"mcp__{server}"]}}

    def find_removed_keys(self, settings: ClaudeSettings) -> Iterator[str]:
        """Yield the extension keys that `settings` remove. Both deny lists are merged across its files."""
        entries = (entry for file in settings.files for entry in values.parse_dicts(file.get(DENYLIST_SETTING)))
        denied_names = {values.parse_string(entry.get("serverName")) for entry in entries}
        for server in map(normalize_server_name, denied_names):
            if self._get_configured_names(server) <= denied_names:
                yield from get_server_keys(server)
        for file in settings.files:
            for rule in values.parse_strings(values.parse_dict(file.get("permissions")).get("deny")):
                for server in self._loaded_names:
                    if _matches_all_tools(rule, server):
                        yield format_extension_key(SERVER, server)

    def _get_configured_names(self, server: str) -> set[str]:
        """Return the configured names that normalize to `server`, or an empty set if none is known."""
        # Normalization only inserts underscores, so a name without any is the configured one.
        is_verbatim = "_" not in server and server != IDE_SERVER
        return self._configured_names.get(server) or ({server} if is_verbatim else set())


def get_server_keys(server: str) -> frozenset[str]:
    """Return the extension keys of the tools and the instructions of `server`."""
    return frozenset((format_extension_key(SERVER, server), format_extension_key(INSTRUCTIONS, server)))


def has_attributable_calls(server: str) -> bool:
    """Return False if `__` in a tool's name would end the server's name early, which hides the calls to `server`."""
    return parse_mcp_server(f"mcp__{server}__tool") == server


def read_server_names(profiles: list[str], projects: Iterable[str]) -> Iterator[str]:
    """Yield the server names in the `.claude.json` of each of `profiles`, and the `.mcp.json` of each of `projects`."""
    # The default configuration directory has its `.claude.json` beside it, and any other has it inside.
    directories = [*profiles, *(os.path.dirname(path) for path in profiles if os.path.basename(path) == ".claude")]
    paths = [os.path.join(directory, ".claude.json") for directory in directories]
    for path in (*paths, *(os.path.join(project, ".mcp.json") for project in projects)):
        try:
            config = msgspec.json.decode(read_small_file(path), type=_ServerConfig)
        except OSError, ValueError, RecursionError:
            continue
        for scope in (config, *config.projects.values()):
            yield from scope.mcp_servers


def _matches_all_tools(rule: str, server: str) -> bool:
    """Return whether the `permissions.deny` entry `rule` matches every tool of `server`."""
    is_glob = rule.endswith("*")
    return fnmatchcase(f"mcp__{server}__", rule) if is_glob else rule == f"mcp__{server}"


def is_user_skill(name: str, claude_directories: Iterable[str]) -> bool:
    """Return whether one of `claude_directories` defines `name`. Built-in and plugin skills have no file there.

    A transcript's listing does not give a skill's source, and a list of the built-in names would go out of date.
    """
    skill_file = os.path.join("skills", name, "SKILL.md")
    command_file = os.path.join("commands", *name.split(":")) + ".md"
    paths = (os.path.join(directory, file) for directory in claude_directories for file in (skill_file, command_file))
    return any(map(os.path.isfile, paths))


def build_skill_setting(names: Iterable[str]) -> JsonDict:
    return {OVERRIDES_SETTING: dict.fromkeys(names, SKILL_OFF)}


def find_removed_skills(settings: ClaudeSettings) -> list[str]:
    """Return the extension key of each skill that is off in the highest-precedence file that names it."""
    states: JsonDict = {}
    for file in reversed(settings.files):
        states |= values.parse_dict(file.get(OVERRIDES_SETTING))
    return [format_extension_key(SKILL, name) for name, state in states.items() if state == SKILL_OFF]
