"""Format a login's quotas, their forecasts and their alerts for display."""

import time

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.quota_alerts import QuotaAlert
from ctxlens_tui.feeds.analysis.quotas import DAY_SECONDS, get_period_seconds
from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.messages.notes import AlertText
from ctxlens_tui.feeds.messages.phrases import Variants, join_parts

QUOTA_LABELS = frozendict({"five_hour": "5 hours", "seven_day": "week", "spend_limit": "spend"})
SHORT_QUOTA_LABELS = frozendict(five_hour="5h", seven_day="wk")
PACE_LABELS = frozendict(
    seven_day="this week's pace", weekly="this week's pace", daily="today's pace", monthly="this month's pace"
)
MAX_WEEKDAY_SECONDS = 6 * DAY_SECONDS  # further ahead, a weekday could be taken for today


def format_quota_label(quota: Quota) -> str:
    return QUOTA_LABELS.get(quota.name, quota.name)


def format_quota_summary(quotas: tuple[Quota, ...]) -> Variants:
    """Format a subscription's `quotas` as `5 hours 38% · week 43%`. The shortest variant has only the fullest one."""
    quotas = tuple(quota for quota in quotas if quota.is_subscription)
    if not quotas:
        return ()
    long_parts = [f"{QUOTA_LABELS[quota.name]} {_format_percentage(quota)}" for quota in quotas]
    short_parts = {quota: f"{SHORT_QUOTA_LABELS[quota.name]} {_format_percentage(quota)}" for quota in quotas}
    fullest = max(quotas, key=lambda quota: quota.used_percentage)
    return (
        join_parts(*long_parts),
        join_parts(*short_parts.values()),
        " ".join(short_parts.values()),
        short_parts[fullest],
    )


def _format_percentage(quota: Quota) -> str:
    return f"{text.compute_percent(quota.used_percentage, 100)}%"


def format_quota(quota: Quota, now: float) -> Variants:
    """Format the usage of `quota`, its reset time, and the age of the reading if that is a minute or more."""
    used = _format_percentage(quota)
    if quota.used_usd is not None and quota.limit_usd:
        used_dollars, limit_dollars = text.format_dollars(quota.used_usd), text.format_dollars(quota.limit_usd)
        used += f", {used_dollars} of {limit_dollars} {quota.period or ''}".rstrip()
    reset_time = f"resets {text.format_time(quota.resets_at, now)}" if quota.resets_at else ""
    age_seconds = now - quota.read_at if quota.read_at else 0
    age = f"as of {text.format_duration(age_seconds)} ago" if age_seconds >= 60 else ""
    return join_parts(used, reset_time, age), join_parts(used, reset_time), used


def format_quota_exhaustion(quota: Quota, now: float) -> str:
    """Format the forecast of `quota` with its basis, or say that the limit is reached. Otherwise return ""."""
    return next(iter(format_quota_warning(quota, now)), "")


def format_quota_warning(quota: Quota, now: float) -> Variants:
    """Return the text of `format_quota_exhaustion`, followed by shorter variants."""
    if quota.used_percentage >= 100:
        return "the limit is reached", "limit reached"
    if not quota.runs_out_at:
        return ()
    if quota.early_reset:
        pace = f"the pace since {text.format_time(quota.early_reset.at, now)}"
    else:
        pace = PACE_LABELS.get(quota.period or quota.name, "this period's pace")
    outcome = f"runs out {_format_forecast_time(quota, quota.runs_out_at, now)}"
    return f"at {pace} it {outcome}", f"at this pace it {outcome}", outcome


def _format_forecast_time(quota: Quota, runs_out_at: float, now: float) -> str:
    """Format `runs_out_at` as a time of day, or only as a day if the period of `quota` is longer than one."""
    local_time = time.localtime(runs_out_at)
    if (get_period_seconds(quota) or 0) <= DAY_SECONDS:
        return time.strftime("at %H:%M", local_time)
    if local_time[:3] == time.localtime(now)[:3]:
        return "today"
    return time.strftime("%a" if runs_out_at - now < MAX_WEEKDAY_SECONDS else "%b %d", local_time)


def format_quota_alert(alert: QuotaAlert, now: float) -> AlertText:
    quota = alert.quota
    if alert.threshold_percent is None:
        title = "A rate limit will run out"
    else:
        title = "A rate limit is reached" if quota.used_percentage >= 100 else "A rate limit is near"
    forecast = format_quota_exhaustion(quota, now) if quota.runs_out_at else ""
    return AlertText(title, join_parts(f"{format_quota_label(quota)} {format_quota(quota, now)[1]}", forecast))
