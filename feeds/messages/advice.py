"""The text of scenario results and advice, shared by the pane and the command line."""

import json
from collections.abc import Iterable

from msgspec import Struct

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.cost.usage_report import ReportRow
from ctxlens_tui.feeds.messages.estimates import EstimateFormatter
from ctxlens_tui.feeds.messages.units import describe_cost
from ctxlens_tui.feeds.messages.usage import ERROR_SUBJECT, UsageNote, format_share
from ctxlens_tui.feeds.quota.weights import WRITE_WEIGHT
from ctxlens_tui.feeds.simulation.history import Scenario, ScenarioResult, SimulationHistory
from ctxlens_tui.feeds.simulation.overhead import OverheadRange
from ctxlens_tui.feeds.simulation.recommendations import Advice, SettingChange, SettingKind
from ctxlens_tui.feeds.simulation.removals import DENYLIST_SETTING
from ctxlens_tui.feeds.simulation.settings import Override, OverrideEffect

MAX_LISTED_SKILLS = 6
MAX_LISTED_PATHS = 2
SAVING_SUBJECT = "saving"
CURVE_SUBJECT = "auto-compact window"
OVERRIDE_TEMPLATES = frozendict(
    {
        OverrideEffect.REPLACED: "{source} overrides {settings}, so the setting to paste assigns that variable.",
        OverrideEffect.BLOCKS: "{source} overrides {settings}, so no saving is counted where it applies.",
        OverrideEffect.MOVES_LIMIT: "{source} moves the limit that {settings} gives. The saving allows for that.",
    }
)


class ChangeDescription(Struct, frozen=True):
    title: str
    reason: str
    drawback: str
    short_title: str = ""  # for a narrow screen, if truncating `title` would remove its value


def summarize_advice(advice: Advice) -> str:
    """Return a sentence with the total saving, or with the reason why there is no advice."""
    if not advice.has_enough_history:
        return f"Too little history for advice: {format_history_size(advice.history)}."
    formatter = build_formatter(advice)
    if not advice.changes:
        baseline = "your usage" if formatter.by_weight else formatter.format_cost(formatter.baseline_cost)
        return f"Nothing worth changing: no setting would have reliably saved much of {baseline}."
    saving = formatter.baseline_cost - advice.combined.typical.get_cost(by_weight=formatter.by_weight)
    subject = "This change" if len(advice.changes) == 1 else f"Together, these {len(advice.changes)} changes"
    return f"{subject} would have saved {_describe_total_saving(saving, formatter)}."


def build_formatter(advice: Advice) -> EstimateFormatter:
    return EstimateFormatter(advice.history, advice.baseline, per_week=True)


def _describe_total_saving(saving: float, formatter: EstimateFormatter) -> str:
    baseline_cost = formatter.baseline_cost
    amount, baseline = formatter.format_approximate(saving), formatter.format_cost(baseline_cost)
    share = format_share(saving, baseline_cost)
    if not formatter.by_weight:
        return f"{amount} of {baseline} ({share})"
    if formatter.is_share:
        return amount + formatter.suffix
    span = f" over {formatter.day_count} days" if formatter.day_count else ""
    return f"{share} of your usage{span}: {amount}{formatter.suffix}, out of {baseline}"


def format_history_size(history: SimulationHistory) -> str:
    requests = text.format_count(history.request_count, "request")
    return f"{requests} in {text.format_count(history.session_count, 'session')}"


def describe_baseline(advice: Advice) -> str:
    """Return the actual cost and the cost under the current settings, or an empty string if they round the same."""
    formatter, actual_cost = build_formatter(advice), advice.history.actual_cost
    actual, baseline = formatter.format_cost(actual_cost), formatter.format_cost(formatter.baseline_cost)
    if actual == baseline:
        return ""
    if not formatter.by_weight:
        return f"These sessions cost {actual}. Under your current settings they would cost {baseline}."
    if formatter.is_share:
        difference = describe_difference(formatter.baseline_cost, actual_cost)
        return f"That is under your current settings, with which these sessions would use {difference} than they did."
    return f"These sessions used {actual}{formatter.suffix}. Under your current settings they would use {baseline}."


def describe_difference(cost: float, reference_cost: float) -> str:
    """Return `12% less` or `12% more`, or an empty string if the costs are equal or `reference_cost` is 0."""
    if not reference_cost or cost == reference_cost:
        return ""
    return f"{abs(cost / reference_cost - 1):.0%} {'less' if cost < reference_cost else 'more'}"


def format_window_size(tokens: int) -> str:
    return f"{tokens / 1e6:g}M" if tokens >= 1e6 else f"{tokens / 1e3:g}k"


def format_setting(change: SettingChange) -> str:
    """Return the JSON to paste for `change`, or the command to type if it has no setting."""
    return json.dumps(change.option.setting, ensure_ascii=False) if change.option.setting else "/compact"


def describe_scenario(scenario: Scenario) -> str:
    parts = []
    if scenario.ttl:
        parts.append(f"a {scenario.ttl} cache")
    if scenario.agent_ttl:
        parts.append(f"a {scenario.agent_ttl} cache for subagents")
    if scenario.window:
        parts.append(f"a {format_window_size(scenario.window)} auto-compact window")
    parts += [f"no MCP server {name}" for name in scenario.without_servers]
    if scenario.compacts_before_breaks:
        parts.append("a compaction before each break")
    return ", ".join(parts) or "no setting changed"


def list_assumptions(result: ScenarioResult) -> list[str]:
    """Return a sentence for each assumption of the simulation that affects `result`."""
    scenario = result.scenario
    has_new_count = result.changed.typical.compaction_count != result.baseline.typical.compaction_count
    changes_compactions = has_new_count or scenario.window
    sentences = ["The same requests are sent at the same times, and add the same tokens."]
    if changes_compactions or scenario.compacts_before_breaks:
        sentences.append(_describe_overhead(result.history.overhead_range))
    if changes_compactions:
        sentences.append("The detail that a compaction loses is not counted as a cost.")
    if scenario.window:
        sentences.append("The window is at most the model's, and auto-compact runs 33k tokens below it.")
    if scenario.ttl:
        sentences.append("Only the main conversation's cache changes. --subagent-ttl changes subagents'.")
    if scenario.compacts_before_breaks:
        sentences.append("You run /compact before every break that outlasts the cache, from 100k tokens up.")
    if scenario.without_servers:
        sentences.append("The MCP server's tools and instructions are removed. Any calls to it remain.")
    return [*sentences, *_describe_weights(result.history)]


def _describe_weights(history: SimulationHistory) -> list[str]:
    """Return sentences on how `history` is weighed, or none if it is judged by dollars."""
    if not (history.weight and history.by_weight):
        return []
    quota = history.weight.quota
    read = quota.read_weight
    sentences = [
        f"A cache read counts as {read.typical:.2g} of an input token ({read.low:.2g} to {read.high:.2g}), "
        f"and a write of either lifetime as {WRITE_WEIGHT}. These weights are unofficial."
    ]
    if history.has_uncounted_sessions and not quota.uncounted_sessions:  # else the report's caveats say it
        sentences.append("Sessions on another login or an API key are left out of these shares.")
    return sentences


def _describe_overhead(overhead_range: OverheadRange) -> str:
    low, typical, high = overhead_range.low, overhead_range.typical, overhead_range.high
    summary = _format_token_range(low.summary_tokens, typical.summary_tokens, high.summary_tokens)
    retained = _format_token_range(low.retained_tokens, typical.retained_tokens, high.retained_tokens)
    reread = _format_token_range(low.reread_tokens, typical.reread_tokens, high.reread_tokens)
    sources = "published sessions"
    if overhead_range.sample_count:
        sources += f" and {text.format_count(overhead_range.sample_count, 'compaction')} of your own"
    return (
        f"In tokens, a compaction writes a summary of {summary}, leaves {retained} more context than a new session, "
        f"and makes Claude re-read {reread}. That is from {sources}."
    )


def _format_token_range(low: int, typical: int, high: int) -> str:
    return f"{text.format_tokens(typical)} ({text.format_tokens(low)} to {text.format_tokens(high)})"


def list_advice_notes(advice: Advice) -> list[UsageNote]:
    """Return the errors in the settings files, and the notes on the total saving."""
    errors = [f"{path} is not valid JSON, so its settings are ignored." for path in advice.malformed_paths]
    sentences = describe_overrides(advice.blockers)
    if advice.other_profiles:
        sentences.append(_describe_other_profiles(advice))
    if advice.has_enough_history:
        sentences += _describe_weights(advice.history)
    return [
        *(UsageNote(ERROR_SUBJECT, error) for error in errors),
        *(UsageNote(SAVING_SUBJECT, sentence) for sentence in sentences),
    ]


def list_curve_notes(advice: Advice) -> list[UsageNote]:
    if not advice.has_varying_curve:
        return []
    sentence = (
        "The line is these sessions replayed at each auto-compact window, in tokens. "
        "The band is the range from cheap to expensive compactions. The y axis may start above 0."
    )
    return [UsageNote(CURVE_SUBJECT, sentence)]


def describe_overrides(overrides: Iterable[Override]) -> list[str]:
    """Return one sentence for each variable or key among `overrides`."""
    groups: dict[tuple[str, OverrideEffect], list[Override]] = {}
    for override in overrides:
        name = f"{override.name}={override.value}" if override.value else override.name
        groups.setdefault((name, override.effect), []).append(override)
    return [_describe_override(name, effect, group) for (name, effect), group in groups.items()]


def _describe_override(name: str, effect: OverrideEffect, group: list[Override]) -> str:
    locations = _join_paths(override.path or "your environment" for override in group)
    keys = dict.fromkeys(override.setting for override in group)
    settings = "the same key in lower-priority files" if name in keys else " and ".join(keys)
    return text.sanitize_line(OVERRIDE_TEMPLATES[effect].format(source=f"{name} in {locations}", settings=settings))


def _describe_other_profiles(advice: Advice) -> str:
    return (
        f"Sessions under {_join_paths(advice.other_profiles)} do not read {text.collapse_home(advice.settings_path)}, "
        "so no setting's saving includes them. Set CLAUDE_CONFIG_DIR to get advice for another directory."
    )


def describe_expensive_commands(advice: Advice) -> str:
    """Return a tip on the commands whose output cost the most, or "" if none is significant."""
    rows, formatter = advice.expensive_commands, build_formatter(advice)
    if not rows:
        return ""

    def describe_row_cost(row: ReportRow) -> str:
        if formatter.is_share:
            return f"cost {text.format_dollars(row.usd)} at list prices"
        verb = "used" if formatter.by_weight else "cost"
        return f"{verb} {describe_cost(row.get_cost(formatter.unit) or 0, formatter.unit)}"

    costs = (f"{row.name} {describe_row_cost(row)} in {text.format_count(row.calls or 0, 'call')}" for row in rows)
    return f"Shorter command output would cost less: {' and '.join(costs)}."


def _join_paths(paths: Iterable[str]) -> str:
    unique_paths = list(dict.fromkeys(map(text.collapse_home, paths)))
    hidden_count = len(unique_paths) - MAX_LISTED_PATHS
    return ", ".join(unique_paths[:MAX_LISTED_PATHS]) + (f" and {hidden_count} more" if hidden_count > 0 else "")


def describe_change(change: SettingChange) -> ChangeDescription:
    match change.option.kind:
        case SettingKind.WINDOW:
            return _describe_window_change(change)
        case SettingKind.TTL | SettingKind.AGENT_TTL:
            return _describe_ttl_change(change)
        case SettingKind.BREAKS | SettingKind.IDLE:
            return _describe_break_compaction(change)
        case SettingKind.SERVER | SettingKind.SKILL:
            return _describe_removal(change)


def _describe_window_change(change: SettingChange) -> ChangeDescription:
    size, added_count = format_window_size(change.option.window), change.added_compaction_count
    if added_count <= 0:
        reason = f"It avoids {text.format_count(-added_count, 'compaction')}, and the re-reading of files after each."
        drawback = "Each request sends more context, and an expired cache costs more."
    else:
        reason = "Every request reads the whole context, and every cache miss rewrites it. Less context costs less."
        drawback = _describe_added_compactions(added_count)
    return ChangeDescription(f"Set the auto-compact window to {size}", reason, drawback, f"Auto-compact window: {size}")


def _describe_ttl_change(change: SettingChange) -> ChangeDescription:
    cache = "the cache" if change.option.kind is SettingKind.TTL else "subagents' caches"
    short_title = f"{'Cache' if change.option.kind is SettingKind.TTL else 'Subagent cache'} TTL: {change.option.ttl}"
    old_count, new_count = change.before.typical.expiry_count, change.after.typical.expiry_count
    if change.option.ttl == "1h":
        reason = (
            f"The cache expired {text.format_count(old_count, 'time')}. This avoids {old_count - new_count:,} of those."
        )
        if change.by_weight:
            drawback = "Cache writes use the same share of a plan, but cost 60% more at API prices."
        else:
            drawback = "Every cache write costs 60% more."
        return ChangeDescription(f"Keep {cache} for an hour", reason, drawback, short_title)
    breaks = text.format_count(new_count - old_count, "break")
    reason = f"Cache writes cost 38% less, and only {breaks} would have outlasted the cache."
    drawback = "A pause of over five minutes then causes a cache miss."
    return ChangeDescription(f"Keep {cache} for five minutes", reason, drawback, short_title)


def _describe_break_compaction(change: SettingChange) -> ChangeDescription:
    if change.option.kind is SettingKind.IDLE:
        title, short_title = "Let Claude Code compact during breaks", "Auto-compact during breaks"
    else:
        title, short_title = "Compact before a break of an hour or more, from 100k up", "Compact before 1h+ breaks"
    added_count = change.added_compaction_count
    reason = f"After {text.format_count(added_count, 'long break')}, a large context had to be cached again."
    return ChangeDescription(title, reason, _describe_added_compactions(added_count), short_title)


def _describe_added_compactions(count: int) -> str:
    compactions = text.format_count(count, "more compaction")
    return f"About {compactions}. Each takes about 90 seconds and loses some detail."


def _describe_removal(change: SettingChange) -> ChangeDescription:
    rows = change.option.unused_rows
    sessions = text.format_count(max(row.sessions or 0 for row in rows), "session")
    drawback = "Do it between sessions: in the middle of one it causes a cache miss."
    if change.option.kind is SettingKind.SERVER:
        entries = values.parse_dicts(change.option.setting.get(DENYLIST_SETTING))
        if not entries:
            drawback = f"Its configured name is unknown, so this removes only its tools. {drawback}"
        name = " and ".join(values.parse_string(entry["serverName"]) for entry in entries) or rows[0].name
        return ChangeDescription(
            title=f"Turn off the MCP server {name}",
            reason=f"It was loaded in {sessions}, and never called.",
            drawback=f"Claude can no longer call it. {drawback}",
            short_title=f"Turn off {name}",
        )
    names = ", ".join(row.name for row in rows[:MAX_LISTED_SKILLS])
    if len(rows) > MAX_LISTED_SKILLS:
        names += " and more"
    return ChangeDescription(
        title=f"Turn off {text.format_count(len(rows), 'skill')}",
        reason=f"Listed in up to {sessions}, and never used: {names}.",
        drawback=f"They can no longer be used. {drawback}",
    )
