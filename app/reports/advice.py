"""Formats the output of the `what-if` and `advise` commands."""

import os
import re
from textwrap import fill

from ctxlens_tui.app.reports.footnotes import Footnotes
from ctxlens_tui.app.reports.formats import escape_markdown, format_json, format_markdown_code
from ctxlens_tui.app.reports.usage import serialize_period
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.cost.usage_report import UsageReport
from ctxlens_tui.feeds.messages import usage
from ctxlens_tui.feeds.messages.advice import (
    SAVING_SUBJECT,
    build_formatter,
    describe_baseline,
    describe_change,
    describe_difference,
    describe_expensive_commands,
    describe_overrides,
    describe_scenario,
    format_history_size,
    format_setting,
    list_advice_notes,
    list_assumptions,
    summarize_advice,
)
from ctxlens_tui.feeds.messages.estimates import EstimateFormatter
from ctxlens_tui.feeds.simulation.history import CostEstimate, CostRange, ScenarioResult, SimulationHistory
from ctxlens_tui.feeds.simulation.recommendations import Advice, SettingChange
from ctxlens_tui.feeds.simulation.settings import Override

JSON_FORMAT_VERSION = 1
LINE_WIDTH = 80


def format_scenario_json(result: ScenarioResult, report: UsageReport, now: float) -> str:
    history, estimate = result.history, result.changed
    weights = estimate.get_range(by_weight=True) if history.weight else None
    return format_json(
        {
            **_serialize_history(history),
            "usd": estimate.typical.usd,
            "usd_low": min(estimate.amounts),
            "usd_high": max(estimate.amounts),
            "actual_quota_percent": history.weight.quota.percent if history.weight else None,
            **_serialize_percent_range("quota_percent", weights, history),
            "compactions": estimate.typical.compaction_count,
            "actual_compactions": result.baseline.typical.compaction_count,
            "assumptions": [*list_assumptions(result), *_list_report_notes(report)],
        }
    )


def format_scenario_text(result: ScenarioResult, report: UsageReport, now: float) -> str:
    history, estimate = result.history, result.changed
    formatter, cost = (
        EstimateFormatter(history, result.baseline, per_week=False),
        estimate.get_range(by_weight=history.by_weight),
    )
    replayed = ", ".join(
        filter(None, (formatter.format_range(cost), describe_difference(cost.typical, history.actual_cost)))
    )
    actual = (
        formatter.describe_cost(history.actual_cost) if history.by_weight else text.format_dollars(history.actual_usd)
    )
    actual_compactions = text.format_count(result.baseline.typical.compaction_count, "compaction")
    simulated_compactions = text.format_count(estimate.typical.compaction_count, "compaction")
    footnotes = Footnotes(usage.list_total_notes(report))
    lines = [
        _wrap_paragraph(f"With {describe_scenario(result.scenario)}"),
        _format_heading(history, now),
        "",
        f"actual       {actual}{footnotes.assign_mark(usage.TOTAL_SUBJECT)}, {actual_compactions}",
        f"replayed     {replayed}, {simulated_compactions}",
        *_format_weekly_averages(result, cost.typical),
        "",
        "The replay assumes:",
        *(_wrap_paragraph(sentence, "- ") for sentence in list_assumptions(result)),
    ]
    if note_lines := footnotes.render_text(LINE_WIDTH):
        lines += ["", *note_lines]
    return "\n".join(lines) + "\n"


def _format_weekly_averages(result: ScenarioResult, simulated_cost: float) -> list[str]:
    """Return a line with the average week, or none unless the percentages span several weeks."""
    formatter = EstimateFormatter(result.history, result.baseline, per_week=True)
    if not formatter.day_count:
        return []
    actual, simulated = map(formatter.format_cost, (result.history.actual_cost, simulated_cost))
    return [f"per week     {actual} actual and ≈{simulated} replayed, on average over {formatter.day_count} days"]


def format_advice_json(advice: Advice, report: UsageReport, now: float) -> str:
    history = advice.history
    return format_json(
        {
            **_serialize_history(history),
            "unit": "quota" if history.by_weight else "usd",
            "baseline_quota_percent": _compute_typical_percent(advice.baseline, history),
            "baseline_usd": advice.baseline.typical.usd,
            "together_usd": advice.combined.typical.usd,
            "enough_history": advice.has_enough_history,
            "verdict": summarize_advice(advice),
            "settings_file": advice.settings_path,
            "changes": [_serialize_change(change, history) for change in advice.changes],
            "windows": [{"window": window, "usd": result.usd} for window, result in advice.results_by_window.items()],
            "notes": _list_closing_notes(advice, report),
        }
    )


def format_advice_text(advice: Advice, report: UsageReport, now: float) -> str:
    summary, footnotes = _summarize_with_footnotes(advice, report)
    sections = [_format_heading(advice.history, now), _wrap_paragraph(summary)]
    for number, change in enumerate(advice.changes, 1):
        description = describe_change(change)
        action = "paste" if change.option.setting else "type "
        lines = (
            _wrap_paragraph(description.title, f"{number}. "),
            f"   saves  {build_formatter(advice).format_range(change.saving)}",
            f"   {action}  {text.sanitize_line(format_setting(change))}",
            _wrap_paragraph(description.reason, "   why    "),
            _wrap_paragraph(description.drawback, "   catch  "),
            *(_wrap_paragraph(note, "   note   ") for note in describe_overrides(change.option.overrides)),
        )
        sections.append("\n".join(lines))
    if any(change.option.setting for change in advice.changes):
        sections.append(f"Merge what you paste into {text.sanitize_line(advice.settings_path)}")
    sections += [_wrap_paragraph(describe_expensive_commands(advice)), "\n".join(footnotes.render_text(LINE_WIDTH))]
    return "\n\n".join(filter(None, sections)) + "\n"


def format_advice_markdown(advice: Advice, report: UsageReport, now: float) -> str:
    summary, footnotes = _summarize_with_footnotes(advice, report)
    sections = [
        f"# ctxlens: {escape_markdown(_format_heading(advice.history, now))}",
        escape_markdown(summary),
    ]
    for change in advice.changes:
        description = describe_change(change)
        bullets = (
            f"Saves {build_formatter(advice).format_range(change.saving)}.",
            f"Why: {description.reason}",
            f"Catch: {description.drawback}",
            *(f"Note: {note}" for note in describe_overrides(change.option.overrides)),
        )
        sections += [f"## {escape_markdown(description.title)}", format_markdown_code(format_setting(change))]
        sections.append("\n".join(f"- {_format_shareable(bullet)}" for bullet in bullets))
    if any(change.option.setting for change in advice.changes):
        sections.append(_format_shareable(f"Merge what you paste into {advice.settings_path}"))
    sections += map(
        _format_shareable, filter(None, (describe_expensive_commands(advice), *footnotes.list_paragraphs()))
    )
    return "\n\n".join(sections) + "\n"


def _format_shareable(sentence: str) -> str:
    """Return `sentence` as Markdown, with `~` for the home directory, as configured or with its links resolved."""
    home_directory = os.path.expanduser("~")
    home_paths = {home_directory.rstrip("/\\"), os.path.realpath(home_directory).rstrip("/\\")} - {""}
    for path in sorted(home_paths, key=len, reverse=True):
        sentence = re.sub(rf"{re.escape(path)}(?![\w-])", "~", sentence)
    return escape_markdown(sentence)


def _list_closing_notes(advice: Advice, report: UsageReport) -> list[str]:
    sentences = (*(note.sentence for note in list_advice_notes(advice)), describe_expensive_commands(advice))
    return [*filter(None, sentences), *_list_report_notes(report)]


def _summarize_with_footnotes(advice: Advice, report: UsageReport) -> tuple[str, Footnotes]:
    footnotes = Footnotes([*list_advice_notes(advice), *usage.list_total_notes(report)])
    marks = footnotes.assign_mark(SAVING_SUBJECT) + footnotes.assign_mark(usage.TOTAL_SUBJECT)
    return f"{summarize_advice(advice)}{marks} {describe_baseline(advice)}".strip(), footnotes


def _list_report_notes(report: UsageReport) -> list[str]:
    return usage.format_caveats(report, include_unused=False)


def _serialize_history(history: SimulationHistory) -> dict[str, object]:
    return {
        "format": JSON_FORMAT_VERSION,
        **serialize_period(history.period),
        "sessions": history.session_count,
        "requests": history.request_count,
        "actual_usd": float(history.actual_usd),
    }


def _compute_typical_percent(estimate: CostEstimate, history: SimulationHistory) -> float | None:
    return history.weight.convert_to_percent(estimate.typical.get_cost(by_weight=True)) if history.weight else None


def _serialize_percent_range(key: str, weights: CostRange | None, history: SimulationHistory) -> dict[str, object]:
    """Return `weights` in percent of the quota, under `key` and its `_low` and `_high`. They are None if unknown."""
    keys = (key, f"{key}_low", f"{key}_high")
    if not (weights and history.weight):
        return dict.fromkeys(keys)
    percents = map(history.weight.convert_to_percent, (weights.typical, weights.low, weights.high))
    return dict(zip(keys, percents, strict=True))


def _serialize_change(change: SettingChange, history: SimulationHistory) -> dict[str, object]:
    description, saving_usd = describe_change(change), change.compute_saving(by_weight=False)
    saving_weights = change.compute_saving(by_weight=True) if history.weight else None
    return {
        "id": change.option.kind,
        "title": description.title,
        "saving_usd": saving_usd.typical,
        "saving_low": saving_usd.low,
        "saving_high": saving_usd.high,
        **_serialize_percent_range("saving_quota_percent", saving_weights, history),
        "setting": format_setting(change),
        "why": description.reason,
        "catch": description.drawback,
        "notes": describe_overrides(change.option.overrides),
        "overrides": list(map(_serialize_override, change.option.overrides)),
    }


def _serialize_override(override: Override) -> dict[str, object]:
    return {
        "setting": override.setting,
        "name": override.name,
        "value": override.value,
        "path": override.path,
        "effect": override.effect,
    }


def _format_heading(history: SimulationHistory, now: float) -> str:
    return f"{format_history_size(history)} · {usage.format_period(history.period, now)}"


def _wrap_paragraph(paragraph: str, prefix: str = "") -> str:
    """Return `paragraph` wrapped to LINE_WIDTH, with `prefix` on the first line and a matching hanging indent."""
    return fill(
        text.sanitize_line(paragraph),
        LINE_WIDTH,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_on_hyphens=False,
        break_long_words=False,
    )
