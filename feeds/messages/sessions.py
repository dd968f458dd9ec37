"""Format the list of sessions, identically for the pane and the command line."""

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.index.summary import SessionSummary, SummaryTotals
from ctxlens_tui.feeds.messages.phrases import join_parts, mark_estimated
from ctxlens_tui.feeds.messages.running import format_state
from ctxlens_tui.feeds.messages.usage import format_quota_percent
from ctxlens_tui.feeds.payload.counters import describe_miss_causes
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.pricing import Unit

# A total spans many periods, so it is no share of the current one.
LIMIT_NAMES = frozendict({Unit.FIVE_HOURS: "a 5h limit", Unit.WEEK: "a weekly limit"})


def build_session_cells(summary: SessionSummary, now: float) -> dict[str, str]:
    """Return the cells of one row of the session list, keyed by column name."""
    hit_percent = None if summary.hit_ratio is None else text.compute_percent(summary.hit_ratio)
    return {
        "session": summary.session_id[:8],
        "status": format_state(summary.running, now) if summary.running and summary.running.state else summary.status,
        "project": summary.project_label,
        "model": format_model_name(summary.model),
        "active": text.format_relative_date(summary.active_at, now),
        "turns": _format_optional_number(summary.turn_count),
        "peak": _format_optional_number(summary.peak_percent, "%"),
        "compactions": _format_optional_number(summary.compaction_count),
        "cache hit": _format_optional_number(hit_percent, "%"),
        "misses": _format_optional_number(summary.miss_count),
        "cost": format_quota_percent(summary.quota_percent, summary.estimated_percent)
        or mark_estimated(text.format_dollars(summary.cost_usd), summary.cost_estimated),
        "name": summary.error_message or summary.name,
    }


def _format_optional_number(number: int | None, unit: str = "") -> str:
    return "" if number is None else f"{number}{unit}"


def format_session_totals(session_totals: SummaryTotals, unit: Unit = Unit.USD) -> tuple[str, str]:
    """Return an overview of the sessions, and the cost of their cache misses or "" if there are none.

    The cost of the misses is known only in dollars, so it is left out in percent.
    """
    hit_ratio, usd_by_causes = session_totals.hit_ratio, session_totals.missed_usd
    if unit is Unit.USD:
        total = mark_estimated(text.format_dollars(session_totals.cost_usd), session_totals.cost_estimated)
    else:
        percent = format_quota_percent(session_totals.quota_percent, session_totals.estimated_percent)
        total, usd_by_causes = f"{percent} of {LIMIT_NAMES[unit]}", {}
    overview = join_parts(
        text.format_count(session_totals.session_count, "session"),
        total,
        None if hit_ratio is None else f"{text.compute_percent(hit_ratio)}% cache hit",
    )
    miss_cost = f"{text.format_dollars(sum(usd_by_causes.values()))} lost to misses" if usd_by_causes else ""
    return overview, miss_cost


def label_miss_costs(usd_by_causes: dict[tuple[str, ...], float]) -> dict[str, float]:
    """Return `usd_by_causes` with each tuple of causes replaced by its description."""
    return {describe_miss_causes(causes): usd for causes, usd in usd_by_causes.items()}


def format_miss_costs(session_totals: SummaryTotals) -> list[str]:
    """Format the cost of the sessions' cache misses, with one entry for each cause."""
    return [f"{text.format_dollars(usd)} {cause}" for cause, usd in label_miss_costs(session_totals.missed_usd).items()]
