"""Format usage reports, identically for the pane and the command line."""

import time
from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.cost.charges import UNRECORDED
from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.cost.usage_report import EXTERNAL_NAME, QuotaUsage, ReportRow, UsageReport, format_dimension
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.periods import Step
from ctxlens_tui.feeds.quota.weights import MAX_UNMARKED_FRACTION
lazy from ctxlens_tui.feeds.messages.phrases import mark_estimated
lazy from ctxlens_tui.feeds.transcript.labels import Kind

COST_HEADERS = frozendict({Unit.USD: "cost", Unit.FIVE_HOURS: "5 hours", Unit.WEEK: "week"})
QUOTA_NAMES = frozendict({Unit.FIVE_HOURS: "the five-hour limit", Unit.WEEK: "the weekly limit"})
RUNNING_PERIOD_NAMES = frozendict({Unit.FIVE_HOURS: "these 5 hours", Unit.WEEK: "this week"})
MAX_LISTED_PROBLEMS = 3
MAX_SECONDS_WITHOUT_YEAR = 300 * 86_400  # a date that is further than this from now includes its year
NOTE_MARK = "*"
TOTAL_SUBJECT = "total"
LOADED_SUBJECT = "what is loaded"
ERROR_SUBJECT = "errors"  # these notes are always displayed
EXTERNAL_DEFINITION = "External is usage from outside these sessions: another machine, or claude.ai."


class UsageNote(NamedTuple):
    """A sentence that qualifies or explains one figure."""

    subject: str  # the name of the figure's row, or one of the *_SUBJECT constants
    sentence: str


def format_total_cost(report: UsageReport, *, is_short: bool = False) -> str:
    """Format the total of `report`, external use included. `is_short` omits what a percentage is of."""
    if report.quota is None or report.unit is Unit.USD:
        total = mark_estimated(text.format_dollars(report.usd), report.estimated and report.usd > 0)
        return f"{total} at list prices" if report.is_subscription and not is_short else total
    # The meter truncates, so a total that was rounded to a whole number could exceed it.
    percent = report.cost + report.external_cost
    total = f"{percent:,.1f}%" if percent >= 1 else format_cost(percent, report.unit)
    total = mark_estimated(total, _needs_estimate_mark(percent, report.quota.estimated_percent))
    return total if is_short else f"{total} of {QUOTA_NAMES[report.unit]}"


def format_row_cost(row: ReportRow, unit: Unit) -> str:
    return (
        text.format_dollars(row.usd)
        if unit is Unit.USD
        else format_quota_percent(row.quota_percent, row.estimated_percent)
    )


def _needs_estimate_mark(percent: float, estimated_percent: float) -> bool:
    return percent >= 0.05 and estimated_percent > MAX_UNMARKED_FRACTION * percent


def format_share(usd: float, total_usd: float) -> str:
    """Format `usd` as a percentage of `total_usd`. Return `<1%` if it rounds to 0, and "" if `usd` is 0."""
    percent = text.compute_percent(usd, total_usd) if total_usd else 0
    if percent:
        return f"{percent}%"
    return "<1%" if usd > 0 else ""


def format_period(period: Period, now: float) -> str:
    """Format `period` as `since Dec 5 14:02`, `Dec 1 to Dec 31` or `all time`."""
    since = "" if period.since == -inf else _format_period_bound(period.since, period.since, now)
    # `period.until` is exclusive, so the last date is that of the preceding second.
    until = "" if period.until == inf else _format_period_bound(period.until, period.until - 1, now)
    if since and until:
        return since if since == until else f"{since} to {until}"
    if since:
        return f"since {since}"
    return f"until {until}" if until else "all time"


def _format_period_bound(timestamp: float, date_timestamp: float, now: float) -> str:
    """Format the date of `date_timestamp`, followed by the time of `timestamp` unless that is midnight."""
    date, time_of_day = time.localtime(date_timestamp), text.format_time(timestamp)
    label = f"{time.strftime('%b', date)} {date.tm_mday}"
    if abs(now - timestamp) > MAX_SECONDS_WITHOUT_YEAR:
        label += f" {date.tm_year}"
    return label if time_of_day == "00:00" else f"{label} {time_of_day}"


def format_short_date(iso_date: str) -> str:
    """Format `2026-12-05` as `Dec 5`, and `2026-12` as `Dec 2026`."""
    year, month, *day = map(int, iso_date.split("-"))
    month_name = time.strftime("%b", (2000, month, 1, 0, 0, 0, 0, 1, 0))
    return f"{month_name} {day[0] if day else year}"


def format_price_name(name: str) -> str:
    return "uncached input" if name == "uncached" else name


def format_unused_row(grouping: str, row: ReportRow, unit: Unit) -> str:
    """Format the cost of `row`, which was loaded and never used."""
    sessions = text.format_count(row.sessions or 0, "session")
    return f"{format_dimension(grouping)} {row.label}: {format_row_cost(row, unit)} in {sessions}"


def format_caveats(report: UsageReport, *, include_unused: bool = True) -> list[str]:
    """Return sentences on the limitations of `report`.

    `include_unused` adds those that affect only the list of what was loaded and never used.
    """
    notes = [*_iter_total_notes(report), *(_iter_unrecorded_tool_notes(report) if include_unused else ())]
    external = [EXTERNAL_DEFINITION] if report.external_cost >= 0.5 else []
    return [*(note.sentence for note in notes), *external, *_describe_problems(report)]


def list_total_notes(report: UsageReport) -> list[UsageNote]:
    """Return the notes on the total of `report`, followed by its errors."""
    return [*_iter_total_notes(report), *(UsageNote(ERROR_SUBJECT, error) for error in _describe_problems(report))]


def list_usage_notes(report: UsageReport) -> list[UsageNote]:
    """Return the notes on the total of `report`, its errors, and the notes on every row that it can have."""
    return [
        *list_total_notes(report),
        UsageNote(Kind.SYSTEM_AND_TOOLS, "The system prompt and tools, where no transcript itemizes them."),
        *_iter_unrecorded_tool_notes(report),
        UsageNote(EXTERNAL_NAME, EXTERNAL_DEFINITION),
        UsageNote(UNRECORDED, "Claude Code counted this cost but recorded no request, as for a compaction."),
        UsageNote(Kind.UNATTRIBUTED, "Tokens that the API counted, but that nothing in the transcript explains."),
    ]


def group_notes(notes: Iterable[UsageNote]) -> dict[str, list[str]]:
    """Return the distinct sentences of `notes` by subject, in order of first occurrence."""
    sentences: dict[str, list[str]] = {}
    for note in dict.fromkeys(notes):
        sentences.setdefault(note.subject, []).append(note.sentence)
    return sentences


def get_note_mark(notes: Iterable[UsageNote], subject: str) -> str:
    """Return NOTE_MARK if any of `notes` concerns `subject`, and otherwise ""."""
    return NOTE_MARK if any(note.subject == subject for note in notes) else ""


def _iter_total_notes(report: UsageReport) -> Iterator[UsageNote]:
    sentences = list(_describe_quota(report.quota)) if report.quota and report.prefers_quota else []
    for model, unpriced in report.unpriced.items():
        requests, tokens = text.format_count(unpriced.requests, "request"), text.format_tokens(unpriced.tokens)
        sentences.append(f"{model} has no list price: {requests}, {tokens} tokens.")
    return (UsageNote(TOTAL_SUBJECT, sentence) for sentence in (*sentences, *_describe_coverage(report)))


def _describe_quota(quota: QuotaUsage) -> Iterator[str]:
    name = QUOTA_NAMES[quota.unit]
    if quota.percent is None:
        yield f"There are too few readings of {name} for percentages yet: it has to rise by about 4% first."
        return
    if _needs_estimate_mark(quota.percent, quota.estimated_percent):
        yield f"≈{format_cost(quota.estimated_percent, quota.unit)} is estimated: no reading covers it."
    yield from describe_falls(quota.falls)
    if quota.is_exhausted:
        yield f"Requests made while {name} was at 100% used none of it. They may have been billed in dollars."
    if quota.uncounted_sessions:
        yield f"{text.format_count(quota.uncounted_sessions, 'session')} on another login or an API key used none."


def describe_falls(falls: Iterable[Step]) -> Iterator[str]:
    for fall in list(falls)[-MAX_LISTED_PROBLEMS:]:
        when = text.format_time(fall.at, 0)
        yield f"Reported usage fell from {fall.before}% to {fall.after}% on {when}. Earlier usage still counts."


def _describe_coverage(report: UsageReport) -> Iterator[str]:
    if report.missing_agents:
        agents = text.format_count(report.missing_agents, "subagent")
        yield f"The cost of {agents} is missing, in whole or in part: no transcript or total records it."
    if report.profiles:
        yield f"This covers the sessions of {', '.join(map(text.collapse_home, report.profiles))}."
    if report.project and len(report.project_labels) > 1:
        yield f"--project matches {', '.join(sorted(report.project_labels.values()))}. Give a path to select one."


def _iter_unrecorded_tool_notes(report: UsageReport) -> Iterator[UsageNote]:
    """Yield notes on the sessions that do not record their tool definitions or their subagents' calls."""
    if session_count := sum(session_row.lacks_fixed_part for session_row in report.session_rows):
        sessions = text.format_count(session_count, "session")
        sentence = f"Tools and MCP servers are not itemized in {sessions}: the transcript does not list them."
        yield UsageNote(LOADED_SUBJECT, sentence)
    if session_count := sum(session_row.lacks_calls for session_row in report.session_rows):
        sessions = text.format_count(session_count, "session")
        sentence = f"Subagents' calls are not recorded in {sessions}, so nothing loaded there counts as unused."
        yield UsageNote(LOADED_SUBJECT, sentence)


def _describe_problems(report: UsageReport) -> Iterator[str]:
    yield from report.read_errors[:MAX_LISTED_PROBLEMS]
    if (hidden_count := len(report.read_errors) - MAX_LISTED_PROBLEMS) > 0:
        yield f"And {hidden_count} more with a problem, which `ctxlens-tui sessions` lists."
    if session_count := sum(session_row.has_corrupt_lines for session_row in report.session_rows):
        sessions = text.format_count(session_count, "session")
        yield f"Unreadable lines were skipped in {sessions}, so some cost may be missing."


def format_quota_percent(percent: float | None, estimated_percent: float) -> str:
    return mark_estimated(format_cost(percent, Unit.WEEK), _needs_estimate_mark(percent or 0, estimated_percent))
