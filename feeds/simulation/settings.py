"""Resolves the user's current settings to a simulation config, and finds what overrides an advised setting."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from copy import copy
from enum import StrEnum
from typing import NamedTuple

from msgspec import Struct

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.payload.fields import SHORT_WINDOW
from ctxlens_tui.feeds.payload.window import (
    ENABLED_SETTING,
    OUTPUT_RESERVE,
    WINDOW_SETTING,
    WINDOW_VARIABLE,
    CompactionConfig,
    extract_compaction_settings,
    is_enabled,
)
from ctxlens_tui.feeds.simulation.history import SimulationHistory, compute_limit
from ctxlens_tui.feeds.simulation.removals import McpServers, find_removed_skills, read_server_names
from ctxlens_tui.feeds.simulation.simulator import IDLE_SETTING, SimulationConfig
from ctxlens_tui.feeds.simulation.traces import ConversationTrace
from ctxlens_tui.feeds.storage.claude_settings import (
    ClaudeSettings,
    find_repository_root,
    get_local_settings_path,
    get_user_settings_path,
    is_malformed_settings_file,
    read_settings,
)
from ctxlens_tui.feeds.storage.feed_format import WINDOW_VARIABLES
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.transcript.records import TTL_SECONDS
from ctxlens_tui.feeds.values import JsonDict

TTL_SETTING = "promptCacheTtl"
AGENT_TTL_SETTING = "subagentPromptCacheTtl"
FORCE_5M_VARIABLE = "FORCE_PROMPT_CACHING_5M"
ENABLE_1H_VARIABLE = "ENABLE_PROMPT_CACHING_1H"
TTL_VARIABLES = frozendict(
    {TTL_SETTING: "CLAUDE_CODE_PROMPT_CACHE_TTL", AGENT_TTL_SETTING: "CLAUDE_CODE_SUBAGENT_PROMPT_CACHE_TTL"}
)
RELEVANT_VARIABLES = (*WINDOW_VARIABLES, FORCE_5M_VARIABLE, *TTL_VARIABLES.values(), ENABLE_1H_VARIABLE)
RECENT_SESSION_COUNT = 5  # of the sessions from which the default TTL is inferred


class OverrideEffect(StrEnum):
    REPLACED = "replaced"  # the advised setting assigns the variable too
    BLOCKS = "blocks"  # the advised setting does nothing where this applies
    MOVES_LIMIT = "moves-limit"  # the advised window applies, but compaction starts at another size


class Override(Struct, frozen=True, order=True):
    """A variable or a settings key that takes precedence over an advised setting."""

    setting: str  # the key that is overridden
    name: str  # of the variable or the key that overrides it
    value: str  # empty for a key
    path: str  # of the settings file that sets it; empty for the process environment
    effect: OverrideEffect


class SettingsScope(NamedTuple):
    """The directories that determine which settings files a conversation reads."""

    profile: str  # its Claude Code configuration directory
    project: str


class EffectiveSettings:
    """The user's current settings in each scope of a history, optionally with advised settings pasted into `path`."""

    def __init__(
        self,
        history: SimulationHistory,
        app_paths: AppPaths,
        environment: Mapping[str, str],
        project: str = "",
        *,
        is_subscription: bool = False,
    ) -> None:
        """Read the settings files. `path` is the local settings file of `project`, or without one the user's file."""
        self._environment: JsonDict = {name: environment[name] for name in RELEVANT_VARIABLES if name in environment}
        # `ConversationTrace.profile` has its symbolic links resolved.
        current_profile = app_paths.claude_directory
        self._profile_aliases = dict.fromkeys(("", os.path.realpath(current_profile)), current_profile)
        scopes = {
            self._get_scope(conversation.simulation_input.project, conversation.trace)
            for conversation in history.conversations
        }
        profiles = sorted({scope.profile for scope in scopes})
        target_scope = SettingsScope(profiles[0] if len(profiles) == 1 else current_profile, project)
        if project:
            self.path = get_local_settings_path(project)
        else:
            self.path = get_user_settings_path(AppPaths(app_paths.data_directory, target_scope.profile))
        self.other_profiles = [] if project else [profile for profile in profiles if profile != target_scope.profile]
        self._settings_by_scope = {
            scope: ClaudeSettings(AppPaths(app_paths.data_directory, scope.profile), scope.project)
            for scope in {*scopes, target_scope}
        }
        self._target_settings = self._settings_by_scope[target_scope]
        projects = _list_project_directories(scopes)
        self.claude_directories = [*profiles, *(os.path.join(directory, ".claude") for directory in projects)]
        recorded_names = {
            name for conversation in history.conversations for name in conversation.simulation_input.server_names
        }
        self.mcp_servers = McpServers(history.list_servers(), {*recorded_names, *read_server_names(profiles, projects)})
        self._default_ttls = {
            profile: "1h" if is_subscription and len(profiles) == 1 else self._find_recent_ttl(history, profile)
            for profile in profiles
        }
        self._pasted: JsonDict = {}
        self._config_cache: dict[object, SimulationConfig] = {}

    def copy_with_setting(self, setting: JsonDict) -> EffectiveSettings:
        """Return a copy that behaves as if `setting` were also merged into the file at `path`."""
        changed = copy(self)
        changed._pasted = merge_json(self._pasted, setting)
        changed._config_cache = {}
        return changed

    def resolve_config(self, project: str, trace: ConversationTrace) -> SimulationConfig:
        """Return the config that these settings give `trace` in `project`."""
        key = (trace.profile, project, trace.model, trace.model_window, trace.is_main)
        if key not in self._config_cache:
            self._config_cache[key] = self._build_config(self._get_scope(project, trace), trace)
        return self._config_cache[key]

    def find_malformed_files(self) -> list[str]:
        """Return the paths of the settings files that are not valid JSON, which a mistake in pasting can cause."""
        paths = {path for settings in self._settings_by_scope.values() for path in settings.by_path}
        return sorted(filter(is_malformed_settings_file, paths))

    def find_overrides(self, key: str, pasted: JsonDict) -> list[Override]:
        """Return what overrides the setting `key`, pasted as `pasted`, in any scope that reads `self.path`."""
        overrides: set[Override] = set()
        for settings in self._settings_by_scope.values():
            if self.path in settings.by_path:
                overrides.update(_find_overrides(key, pasted, self.path, settings, self._environment))
        return sorted(overrides)

    def build_window_setting(self, window: int) -> JsonDict:
        """Return the setting for `window`, in a form that takes precedence over how the window is set now."""
        if self._is_overridden(WINDOW_SETTING, WINDOW_VARIABLE):
            return {"env": {WINDOW_VARIABLE: str(window)}}
        by_model = values.parse_dict(read_settings(self.path).get("modelSettings"))
        setting: JsonDict = {WINDOW_SETTING: window}
        if models := [model for model in by_model if WINDOW_SETTING in values.parse_dict(by_model[model])]:
            setting["modelSettings"] = {model: {WINDOW_SETTING: window} for model in models}
        return setting

    def build_ttl_setting(self, ttl: str, *, is_main: bool) -> JsonDict:
        """Return the setting for `ttl`, with an assignment for each variable that would override it."""
        key = TTL_SETTING if is_main else AGENT_TTL_SETTING
        # FORCE_5M_VARIABLE sets both TTLs, so clearing it for subagents must not change the main conversation's.
        clears_force = ttl == "1h" and (is_main or not self._has_unforced_1h())
        assignments = ({FORCE_5M_VARIABLE: "0"} if clears_force else {}) | {TTL_VARIABLES[key]: ttl}
        variables = {name: value for name, value in assignments.items() if self._is_overridden(key, name)}
        return {key: ttl, "env": variables} if variables else {key: ttl}

    def _has_unforced_1h(self) -> bool:
        """Return whether a main conversation would have a 1h cache without FORCE_5M_VARIABLE."""
        variables = self._get_variables(self._target_settings) | {FORCE_5M_VARIABLE: "0"}
        configured_ttl = _resolve_ttl(self._target_settings, variables, is_main=True)
        return configured_ttl == "1h" if configured_ttl else "1h" in self._default_ttls.values()

    def _is_overridden(self, key: str, variable: str) -> bool:
        return _get_variable_effect(key, variable, self._get_variables(self._target_settings).get(variable)) is not None

    def _get_scope(self, project: str, trace: ConversationTrace) -> SettingsScope:
        return SettingsScope(self._profile_aliases.get(trace.profile, trace.profile), project)

    def _find_recent_ttl(self, history: SimulationHistory, profile: str) -> str:
        """Return the most common TTL among the newest sessions of `profile`. The newest session breaks a tie."""
        last_requests = [
            conversation.counted_requests[-1]
            for conversation in history.conversations
            if conversation.trace.is_main and self._get_scope("", conversation.trace).profile == profile
        ]
        newest_requests = sorted(last_requests, key=lambda request: -request.at)[:RECENT_SESSION_COUNT]
        counts = Counter(request.ttl for request in newest_requests)
        return max(counts, key=lambda ttl: counts[ttl], default="")

    def _apply_pasted_settings(self, scope: SettingsScope) -> ClaudeSettings:
        """Return a copy of the settings of `scope`, with the pasted ones merged in if `scope` reads `self.path`."""
        settings = copy(self._settings_by_scope[scope])
        if self.path in settings.by_path:
            settings.by_path = settings.by_path | {self.path: merge_json(settings.by_path[self.path], self._pasted)}
        return settings

    def _get_variables(self, settings: ClaudeSettings) -> JsonDict:
        return self._environment | settings.get_env_variables(RELEVANT_VARIABLES)

    def _build_config(self, scope: SettingsScope, trace: ConversationTrace) -> SimulationConfig:
        settings = self._apply_pasted_settings(scope)
        variables = self._get_variables(settings)
        compaction = CompactionConfig(variables, extract_compaction_settings(settings, trace.model))
        model_window = min(trace.model_window, SHORT_WINDOW) if compaction.short_context else trace.model_window
        default_ttl = self._default_ttls[scope.profile] if trace.is_main else ""
        removed_keys = (*self.mcp_servers.find_removed_keys(settings), *find_removed_skills(settings))
        return SimulationConfig(
            limit=compute_limit(trace.model, model_window, compaction),
            ttl=_resolve_ttl(settings, variables, is_main=trace.is_main) or default_ttl,
            idle_compaction=compaction.enabled and settings.get(IDLE_SETTING) is not False,
            removed_extensions=frozenset(removed_keys),
        )


def merge_json(base: JsonDict, update: JsonDict) -> JsonDict:
    """Return `base` with `update` merged in as a user would: extend objects and lists, and replace other values."""
    result = dict(base)
    for key, new_value in update.items():
        old_value = result.get(key)
        if isinstance(old_value, dict) and isinstance(new_value, dict):
            result[key] = merge_json(old_value, new_value)
        elif isinstance(old_value, list) and isinstance(new_value, list):
            result[key] = [*old_value, *new_value]
        else:
            result[key] = new_value
    return result


def _find_overrides(
    key: str, pasted: JsonDict, target_path: str, settings: ClaudeSettings, environment: JsonDict
) -> list[Override]:
    """Return what overrides the setting `key` in `settings`, once `pasted` is merged into the file at `target_path`."""
    paths = list(settings.by_path)
    overriding_paths = paths[: paths.index(target_path)]
    pasted_variables = values.parse_dict(pasted.get("env"))
    overrides = []
    for name, value in (environment | settings.get_env_variables(RELEVANT_VARIABLES)).items():
        is_same_value = name == FORCE_5M_VARIABLE and pasted.get(key) == "5m"
        if (effect := _get_variable_effect(key, name, value)) and not is_same_value:
            path = next((path for path in paths if name in values.parse_dict(settings.by_path[path].get("env"))), "")
            is_replaced = name in pasted_variables and path not in overriding_paths
            overrides.append(
                Override(
                    key, name, values.parse_string(value), path, OverrideEffect.REPLACED if is_replaced else effect
                )
            )
    if pasted_variables.keys() <= {
        FORCE_5M_VARIABLE
    }:  # any other pasted variable takes precedence over `key` in every file
        blocking_paths = (path for path in overriding_paths if _has_setting(settings.by_path[path], key))
        overrides += [Override(key, key, "", path, OverrideEffect.BLOCKS) for path in blocking_paths]
    return [*overrides, *_find_disabled_compaction(key, settings)]


def _get_variable_effect(key: str, name: str, value: object) -> OverrideEffect | None:
    """Return what the variable `name` does to the setting `key`. None if it is unrelated, or `value` is ignored."""
    if key in TTL_VARIABLES:
        is_forced = name == FORCE_5M_VARIABLE and is_enabled(value)
        return OverrideEffect.BLOCKS if is_forced or (name == TTL_VARIABLES[key] and value in TTL_SECONDS) else None
    config = CompactionConfig({name: value}, {})
    if not config.enabled:
        return OverrideEffect.BLOCKS
    if key != WINDOW_SETTING:
        return None
    if name == WINDOW_VARIABLE:
        return OverrideEffect.BLOCKS if config.window else None
    has_smaller_reserve = (config.max_output or OUTPUT_RESERVE) < OUTPUT_RESERVE
    return (
        OverrideEffect.MOVES_LIMIT if config.percent_override or config.short_context or has_smaller_reserve else None
    )


def _has_setting(file: JsonDict, key: str) -> bool:
    model_settings = values.parse_dict(file.get("modelSettings")).values() if key == WINDOW_SETTING else ()
    return any(values.parse_dict(scope).get(key) is not None for scope in (file, *model_settings))


def _find_disabled_compaction(key: str, settings: ClaudeSettings) -> Iterator[Override]:
    """Yield an override of the compaction setting `key` if `settings` disable auto-compaction."""
    if key not in TTL_VARIABLES and settings.get(ENABLED_SETTING) is False:
        path = next(path for path, file in settings.by_path.items() if file.get(ENABLED_SETTING) is False)
        yield Override(key, ENABLED_SETTING, "", path, OverrideEffect.BLOCKS)


def _resolve_ttl(settings: ClaudeSettings, variables: JsonDict, *, is_main: bool) -> str:
    """Return the valid TTL with the highest precedence in `variables` and `settings`, or an empty string."""
    key = TTL_SETTING if is_main else AGENT_TTL_SETTING
    candidates = (
        "5m" if is_enabled(variables.get(FORCE_5M_VARIABLE)) else "",
        variables.get(TTL_VARIABLES[key]),
        settings.get(key),
        "1h" if is_enabled(variables.get(ENABLE_1H_VARIABLE)) else "",
    )
    return next((ttl for ttl in map(values.parse_string, candidates) if ttl in TTL_SECONDS), "")


def _list_project_directories(scopes: set[SettingsScope]) -> list[str]:
    """Return the project directory of each of `scopes`, and the root of its repository."""
    projects = {scope.project for scope in scopes if scope.project}
    return sorted(projects | {find_repository_root(project) or project for project in projects})
