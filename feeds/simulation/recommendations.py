"""Selects the changes to the user's current settings that would have saved enough to recommend."""

import os
from collections.abc import Iterable, Iterator
from enum import StrEnum
from math import inf

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.cost.usage_report import REMAINDER_NAME, ReportRow, UsageReport, list_unused_rows
from ctxlens_tui.feeds.payload.window import WINDOW_SETTING
from ctxlens_tui.feeds.simulation.history import (
    ConfigResolver,
    CostEstimate,
    CostRange,
    SimulationHistory,
    SimulationResult,
)
from ctxlens_tui.feeds.simulation.removals import (
    build_skill_setting,
    get_server_keys,
    has_attributable_calls,
    is_user_skill,
)
from ctxlens_tui.feeds.simulation.settings import (
    AGENT_TTL_SETTING,
    TTL_SETTING,
    EffectiveSettings,
    Override,
    OverrideEffect,
)
from ctxlens_tui.feeds.simulation.simulator import IDLE_SETTING
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.transcript.records import SERVER, SKILL, TTL_SECONDS, format_extension_key
from ctxlens_tui.feeds.values import JsonDict

CANDIDATE_WINDOWS = (100_000, 125_000, 150_000, 175_000, 200_000, 250_000, 300_000, 400_000, 600_000, 1_000_000)
REQUIRED_DIMENSIONS = ("command", SERVER, SKILL)  # of the usage report that advice is computed from

# Advice needs MIN_REQUESTS in MIN_SESSIONS, or SUFFICIENT_REQUESTS in any number of sessions.
MIN_SESSIONS = 3
MIN_REQUESTS = 30
SUFFICIENT_REQUESTS = 100

# A cost is in dollars or, for a subscriber, in weight, which is in dollars of uncached input.
MIN_SAVING = 0.10
MIN_SAVING_RATIO = 0.01  # of the baseline cost
MIN_SAVING_RATIO_WITH_COMPACTIONS = 0.05  # for a change that adds compactions, which lose information
MIN_RATIO_OF_BEST_SAVING = 0.75  # for a larger window to be preferred to the cheapest one
MIN_BUILT_IN_SKILL_COST = 1.0
MIN_PLANNED_BREAK_SECONDS = 3600  # a user cannot predict that a pause will exceed five minutes
MIN_COMMAND_COST_RATIO = 0.02  # of the total cost, for a command to be listed
MAX_COMMANDS = 2
MAX_SERVERS = 5


class SettingKind(StrEnum):
    WINDOW = "window"
    TTL = "ttl"
    AGENT_TTL = "subagent-ttl"
    BREAKS = "breaks"
    IDLE = "idle"
    SERVER = "server"
    SKILL = "skill"


SETTING_KEYS = frozendict(
    {
        SettingKind.WINDOW: WINDOW_SETTING,
        SettingKind.TTL: TTL_SETTING,
        SettingKind.AGENT_TTL: AGENT_TTL_SETTING,
        SettingKind.IDLE: IDLE_SETTING,
    }
)


class SettingOption(Struct, frozen=True):
    """A candidate change to the user's settings or habits."""

    kind: SettingKind
    setting: JsonDict = {}  # to paste; empty for BREAKS
    window: int = 0
    ttl: str = ""
    unused_rows: tuple[ReportRow, ...] = ()  # of the server or the skills to turn off
    overrides: tuple[Override, ...] = ()


class SettingChange(Struct, frozen=True):
    """An option, with the estimated cost without and with it."""

    option: SettingOption
    before: CostEstimate
    after: CostEstimate
    by_weight: bool  # it is judged by weight, and not by dollars

    def compute_saving(self, *, by_weight: bool) -> CostRange:
        return self.before.get_range(by_weight=by_weight) - self.after.get_range(by_weight=by_weight)

    @property
    def saving(self) -> CostRange:
        """The saving in the unit that the change is judged by."""
        return self.compute_saving(by_weight=self.by_weight)

    @property
    def typical_saving(self) -> float:
        return self.saving.typical

    @property
    def added_compaction_count(self) -> int:
        return self.after.typical.compaction_count - self.before.typical.compaction_count


class Advice(Struct, frozen=True):
    history: SimulationHistory
    settings_path: str  # of the file to paste into
    baseline: CostEstimate  # under the current settings
    combined: CostEstimate  # with all of `changes`
    has_enough_history: bool
    malformed_paths: list[str]  # of the settings files that are not valid JSON
    changes: list[SettingChange] = []
    results_by_window: dict[int, SimulationResult] = {}
    curve: list[SettingChange] = []  # the same windows with their ranges, if requested
    expensive_commands: list[ReportRow] = []  # the saving from less output cannot be simulated
    blockers: list[Override] = []  # what overrides the settings that are not among `changes`
    other_profiles: list[str] = []  # the configuration directories whose sessions do not read `settings_path`

    @property
    def has_varying_curve(self) -> bool:
        return any(point.after != self.curve[0].after for point in self.curve)


class Adviser:
    """Simulates each option against the current settings, and selects the changes to recommend."""

    def __init__(self, history: SimulationHistory, report: UsageReport, settings: EffectiveSettings) -> None:
        self._history = history
        self._report = report
        self._settings = settings
        self._baseline = self._estimate_cost([])
        self._baseline_cost = self._get_cost(self._baseline.typical)

    def build_advice(self, *, with_curve: bool) -> Advice:
        history, settings = self._history, self._settings
        has_enough_sessions = history.session_count >= MIN_SESSIONS and history.request_count >= MIN_REQUESTS
        advice = Advice(
            history=history,
            settings_path=settings.path,
            baseline=self._baseline,
            combined=self._baseline,
            has_enough_history=has_enough_sessions or history.request_count >= SUFFICIENT_REQUESTS,
            malformed_paths=settings.find_malformed_files(),
        )
        if not advice.has_enough_history:
            return advice
        window_options = [
            self._build_option(SettingKind.WINDOW, settings.build_window_setting(window), window=window)
            for window in CANDIDATE_WINDOWS
        ]
        other_options = list(self._iter_other_options())
        results_by_window = {option.window: self._estimate_typical_cost(option) for option in window_options}
        candidates = list(self._iter_worthwhile_changes(other_options))
        if window_change := self._select_window(window_options, results_by_window):
            candidates.insert(0, window_change)
        changes, combined = self._combine_changes(sorted(candidates, key=lambda change: -change.typical_saving))
        return replace(
            advice,
            combined=combined,
            changes=changes,
            results_by_window=results_by_window,
            curve=list(map(self._evaluate_option, window_options)) if with_curve else [],
            expensive_commands=self._find_expensive_commands(),
            blockers=_find_blockers([*window_options, *other_options], changes),
            other_profiles=settings.other_profiles,
        )

    def _build_option(self, kind: SettingKind, setting: JsonDict, *, window: int = 0, ttl: str = "") -> SettingOption:
        overrides = self._settings.find_overrides(SETTING_KEYS[kind], setting)
        return SettingOption(kind, setting, window, ttl, overrides=tuple(overrides))

    def _build_resolver(self, options: list[SettingOption]) -> ConfigResolver:
        """Return the resolver for the current settings with `options` applied."""
        settings, break_seconds = self._settings, inf
        for option in options:
            settings = settings.copy_with_setting(option.setting)
            if option.kind is SettingKind.BREAKS:
                break_seconds = MIN_PLANNED_BREAK_SECONDS
        return lambda project, trace: replace(settings.resolve_config(project, trace), min_break_seconds=break_seconds)

    def _estimate_cost(self, options: list[SettingOption]) -> CostEstimate:
        return self._history.estimate_cost(self._build_resolver(options))

    def _estimate_typical_cost(self, option: SettingOption) -> SimulationResult:
        return self._history.estimate_typical_cost(self._build_resolver([option]))

    def _get_cost(self, result: SimulationResult) -> float:
        return result.get_cost(by_weight=self._history.by_weight)

    def _compute_row_cost(self, row: ReportRow) -> float:
        """Return the cost of `row`. Without percentages, its weight is estimated from its share of the dollars."""
        history, quota = self._history, self._report.quota
        if not history.by_weight:
            return row.usd
        if quota and quota.percent:
            return history.actual_cost * (row.quota_percent or 0) / quota.percent
        return history.actual_cost * row.usd / history.actual_usd

    def _evaluate_option(self, option: SettingOption) -> SettingChange:
        return SettingChange(option, self._baseline, self._estimate_cost([option]), self._history.by_weight)

    def _is_worthwhile(self, change: SettingChange) -> bool:
        """Return whether `change` saves throughout its range, and its typical saving reaches the minimum."""
        min_ratio = MIN_SAVING_RATIO_WITH_COMPACTIONS if change.added_compaction_count > 0 else MIN_SAVING_RATIO
        min_saving = max(MIN_SAVING, min_ratio * self._baseline_cost)
        return change.saving.low > 0 and change.typical_saving >= min_saving

    def _iter_worthwhile_changes(self, options: Iterable[SettingOption]) -> Iterator[SettingChange]:
        """Yield the worthwhile changes lazily. Simulate an option's range only if it typically saves MIN_SAVING."""
        for option in options:
            if self._baseline_cost - self._get_cost(self._estimate_typical_cost(option)) >= MIN_SAVING:
                change = self._evaluate_option(option)
                if self._is_worthwhile(change):
                    yield change

    def _select_window(
        self, options: list[SettingOption], results: dict[int, SimulationResult]
    ) -> SettingChange | None:
        """Return the largest window with MIN_RATIO_OF_BEST_SAVING of the best saving, or None if none is worthwhile."""
        by_cost = sorted(options, key=lambda option: self._get_cost(results[option.window]))
        best = next(self._iter_worthwhile_changes(by_cost), None)
        if best is None:
            return None
        max_cost = self._baseline_cost - MIN_RATIO_OF_BEST_SAVING * best.typical_saving
        acceptable = (option for option in reversed(options) if self._get_cost(results[option.window]) <= max_cost)
        largest = next(self._iter_worthwhile_changes(acceptable))
        # All windows at or above the model's own size are equivalent, and the smallest is the clearest to set.
        equivalent = (option for option in options if results[option.window] == largest.after.typical)
        return next(change for change in map(self._evaluate_option, equivalent) if change.after == largest.after)

    def _combine_changes(self, candidates: list[SettingChange]) -> tuple[list[SettingChange], CostEstimate]:
        """Return the `candidates` that still save once the earlier ones are applied, and the cost with all of them."""
        selected: list[SettingChange] = []
        combined = self._baseline
        for candidate in candidates:
            options = [change.option for change in selected]
            increment = replace(candidate, before=combined, after=self._estimate_cost([*options, candidate.option]))
            has_conflicting_ttl = any(option.kind is candidate.option.kind and option.ttl for option in options)
            if self._is_worthwhile_increment(increment) and not has_conflicting_ttl:
                selected.append(candidate)
                combined = increment.after
        return selected, combined

    def _is_worthwhile_increment(self, increment: SettingChange) -> bool:
        # Removing an unused extension has no drawback, so any saving is enough. There may be none: the removal
        # moves compactions, which can raise the combined cost.
        return increment.typical_saving > 0 if increment.option.unused_rows else self._is_worthwhile(increment)

    def _iter_other_options(self) -> Iterator[SettingOption]:
        """Yield the options of every kind except WINDOW."""
        settings = self._settings
        # A plan weighs the writes of both TTLs alike, so the shorter one has no advantage there.
        for ttl in ("1h",) if self._history.by_weight else TTL_SECONDS:
            yield self._build_option(SettingKind.TTL, settings.build_ttl_setting(ttl, is_main=True), ttl=ttl)
            yield self._build_option(SettingKind.AGENT_TTL, settings.build_ttl_setting(ttl, is_main=False), ttl=ttl)
        yield SettingOption(SettingKind.BREAKS)
        yield self._build_option(SettingKind.IDLE, {IDLE_SETTING: True})
        active_keys = self._history.find_active_extensions(settings.resolve_config)
        for row in self._select_servers(active_keys):
            yield SettingOption(SettingKind.SERVER, settings.mcp_servers.build_setting(row.name), unused_rows=(row,))
        if rows := self._select_skills(active_keys):
            yield SettingOption(SettingKind.SKILL, build_skill_setting(row.name for row in rows), unused_rows=rows)

    def _find_unused_rows(self, dimension: str) -> list[ReportRow]:
        """Return the rows of `dimension` that at least MIN_SESSIONS loaded and none used, the most expensive first."""
        rows = (row for _, row in list_unused_rows(self._report, (dimension,)) if (row.sessions or 0) >= MIN_SESSIONS)
        return sorted(rows, key=self._compute_row_cost, reverse=True)

    def _select_servers(self, active_keys: set[str]) -> list[ReportRow]:
        """Return the most expensive unused servers among `active_keys`."""
        rows = (row for row in self._find_unused_rows(SERVER) if has_attributable_calls(row.name))
        return [row for row in rows if get_server_keys(row.name) & active_keys][:MAX_SERVERS]

    def _select_skills(self, active_keys: set[str]) -> tuple[ReportRow, ...]:
        """Return the unused skills among `active_keys` that each cost enough where the setting would turn them off."""
        rows = [row for row in self._find_unused_rows(SKILL) if format_extension_key(SKILL, row.name) in active_keys]
        changed_settings = self._settings.copy_with_setting(build_skill_setting(row.name for row in rows))
        return tuple(
            row
            for row in rows
            if self._compute_row_cost(row)
            * self._compute_removed_fraction(format_extension_key(SKILL, row.name), changed_settings)
            >= self._get_skill_threshold(row.name)
        )

    def _compute_removed_fraction(self, key: str, changed_settings: EffectiveSettings) -> float:
        """Return the fraction of the requests with the extension `key` that lose it under `changed_settings`.

        This stands in for one simulation per skill, which is slow.
        """
        total_count = removed_count = 0
        for conversation in self._history.conversations:
            if key in conversation.extension_keys:
                project, trace = conversation.simulation_input.project, conversation.trace
                before = self._settings.resolve_config(project, trace)
                after = changed_settings.resolve_config(project, trace)
                total_count += len(conversation.counted_requests)
                if key in after.removed_extensions and key not in before.removed_extensions:
                    removed_count += len(conversation.counted_requests)
        return removed_count / total_count

    def _get_skill_threshold(self, name: str) -> float:
        """Return what the skill `name` must cost. A skill without a user's file counts as built in."""
        if is_user_skill(name, self._settings.claude_directories):
            return MIN_SAVING
        if ":" in name:  # a plugin's skill, which `skillOverrides` does not affect
            return inf
        return max(MIN_BUILT_IN_SKILL_COST, MIN_SAVING_RATIO * self._baseline_cost)

    def _find_expensive_commands(self) -> list[ReportRow]:
        min_cost = max(MIN_SAVING, MIN_COMMAND_COST_RATIO * self._history.actual_cost)
        rows = (row for row in self._report.rows["command"] if row.name != REMAINDER_NAME)
        expensive_rows = (row for row in rows if self._compute_row_cost(row) >= min_cost)
        return sorted(expensive_rows, key=self._compute_row_cost, reverse=True)[:MAX_COMMANDS]


def recommend_changes(
    history: SimulationHistory, report: UsageReport, app_paths: AppPaths, project: str = "", *, with_curve: bool = False
) -> Advice:
    """Return the advice for the user's settings file or, with `project`, for that directory's local settings file."""
    settings = EffectiveSettings(history, app_paths, os.environ, project, is_subscription=report.is_subscription)
    return Adviser(history, report, settings).build_advice(with_curve=with_curve)


def _find_blockers(options: list[SettingOption], changes: list[SettingChange]) -> list[Override]:
    """Return the overrides that cancel one of `options` whose setting is not among `changes`."""
    advised_kinds = {change.option.kind for change in changes}
    overrides = {override for option in options if option.kind not in advised_kinds for override in option.overrides}
    return sorted(override for override in overrides if override.effect is OverrideEffect.BLOCKS)
