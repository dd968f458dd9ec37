"""Format the report of a quota's period, identically for the limits screen and the `limits` command."""

import time
from collections.abc import Iterator

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.quotas import DAY_SECONDS, compute_daily_allowance
from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.cost.period import get_local_day
from ctxlens_tui.feeds.index.quota_report import PeriodReport
from ctxlens_tui.feeds.messages import usage
from ctxlens_tui.feeds.messages.phrases import Variants, join_parts
from ctxlens_tui.feeds.messages.quotas import format_quota
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.pricing import Unit

NO_LIMITS_MESSAGE = "No status line has reported a plan's limits here. On an API key, see `ctxlens-tui spend`."
NOT_RUNNING_MESSAGES = frozendict({Unit.WEEK: "no reading since the reset", Unit.FIVE_HOURS: "no period is running"})
HOUR_SECONDS = 3600


def format_period_name(report: PeriodReport, now: float) -> str:
    """Format the period as `this week`, `Dec 27 to Jan 3`, `these 5 hours` or `Jan 03 09:00 to 14:00`."""
    start, end = report.period.start, report.period.resets_at
    if report.quota:
        return usage.RUNNING_PERIOD_NAMES[report.unit]
    if report.unit is Unit.FIVE_HOURS:
        return f"{text.format_time(start, now)} to {text.format_time(end)}"
    return " to ".join(usage.format_short_date(time.strftime("%Y-%m-%d", time.localtime(at))) for at in (start, end))


def format_reading(report: PeriodReport, now: float) -> Variants:
    """Format the meter's own reading: the current one, or an earlier period's last."""
    if report.quota:
        return format_quota(report.quota, now)
    percent, read_at = f"{report.period.percent}%", text.format_time(report.period.last_read_at, now)
    return join_parts(percent, f"last read {read_at}"), percent


def format_allowance(quota: Quota, now: float) -> str:
    """Format what is left of `quota`, and for each day if more than one remains. Return "" if nothing is left."""
    left = 100 - text.compute_percent(quota.used_percentage, 100)
    allowance = compute_daily_allowance(quota, now)
    if left <= 0 or quota.resets_at is None:
        return ""
    if allowance is None or quota.resets_at - now <= DAY_SECONDS:
        return f"{left}% left for {text.format_duration(quota.resets_at - now)}"
    return f"{left}% left, or {format_cost(allowance, Unit.WEEK)} a day"


def list_pace_facts(report: PeriodReport, now: float) -> list[str]:
    """Return the allowance, today's use and the even pace of a running period, and nothing for an earlier one."""
    if report.quota is None:
        return []
    today = "" if report.today_percent is None else f"{format_cost(report.today_percent, report.unit)} today"
    even_pace = f"an even pace would be at {report.compute_even_percent(now):.0f}%"
    return list(filter(None, (format_allowance(report.quota, now), today, even_pace)))


def describe_missing_usage(report: PeriodReport) -> str:
    return f"There are too few readings of {usage.QUOTA_NAMES[report.unit]} to say what used it."


def format_last_fall(report: PeriodReport, now: float) -> Variants:
    """Format the last time that the meter fell before its reset, if it did."""
    if not report.falls:
        return ()
    fall = report.falls[-1]
    summary = f"Reported usage fell from {fall.before}% to {fall.after}%"
    return (
        f"{summary} ({text.format_time(fall.at, now)}).",
        f"{summary}.",
        f"Usage fell from {fall.before}% to {fall.after}%.",
    )


def list_notes(report: PeriodReport, now: float) -> list[usage.UsageNote]:
    """Return the notes on the period's reading and on every row that it can have, and the errors."""
    sentences = [] if report.usage else list(usage.describe_falls(report.falls))
    if report.quota is None and report.period.resets_at > now:
        sentences.append("This period had not ended when the readings changed to another, as after a login switch.")
    notes = [usage.UsageNote(usage.TOTAL_SUBJECT, sentence) for sentence in sentences]
    return notes + (usage.list_usage_notes(report.usage) if report.usage else [])


def iter_time_labels(report: PeriodReport, column_count: int) -> Iterator[tuple[int, str]]:
    """Yield the column and the label of each midnight of a week, or of each full hour of five hours."""
    start, end = report.period.start, report.period.resets_at
    if report.unit is Unit.WEEK:
        times, time_format = [get_local_day(start, offset).since for offset in range(9)], "%a"
    else:
        first_hour = start - (start + time.localtime(start).tm_gmtoff) % HOUR_SECONDS
        times, time_format = [first_hour + offset * HOUR_SECONDS for offset in range(7)], "%H:%M"
    for at in times:
        if start <= at < end:
            yield int(column_count * (at - start) / (end - start)), time.strftime(time_format, time.localtime(at))
