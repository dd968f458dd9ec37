"""The list of sessions as text, JSON or CSV."""

from ctxlens_tui.app.reports.formats import JsonObject, format_csv, format_iso_time, format_json, format_text_table
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.index.summary import SessionSummary, sum_summaries
from ctxlens_tui.feeds.messages import phrases, sessions


def format_session_list_text(summaries: list[SessionSummary], now: float) -> str:
    """Return a table of `summaries`, followed by their totals and the cost of their cache misses by cause."""
    if not summaries:
        return "No sessions.\n"
    rows = [sessions.build_session_cells(summary, now) for summary in summaries]
    table = format_text_table([list(rows[0]), *(list(row.values()) for row in rows)], "<<<<>>>>>>><")
    totals = sum_summaries(summaries)
    totals_line = phrases.join_parts(*sessions.format_session_totals(totals))
    miss_lines = "".join(f"  {text.sanitize_line(line)}\n" for line in sessions.format_miss_costs(totals))
    return f"{table}\n{totals_line}\n{miss_lines}"


def format_session_list_json(summaries: list[SessionSummary]) -> str:
    return format_json([_serialize_summary(summary) for summary in summaries])


def format_session_list_csv(summaries: list[SessionSummary]) -> str:
    """Return the fields of the JSON list as CSV, with `active_at` in ISO 8601 and `missed_usd` as one total."""
    headers = list(_serialize_summary(SessionSummary("", "", 0)))
    rows = []
    for summary in summaries:
        fields = _serialize_summary(summary)
        fields["active_at"] = format_iso_time(summary.active_at)
        fields["missed_usd"] = float(sum(summary.missed_usd.values()))
        rows.append(fields.values())
    return format_csv(headers, rows)


def _serialize_summary(summary: SessionSummary) -> JsonObject:
    return {
        "session_id": summary.session_id or None,
        "name": summary.name or None,
        "project": summary.project or None,
        "model": summary.model or None,
        "status": summary.status,
        "active_at": summary.active_at,
        "turns": summary.turn_count,
        "used": summary.used,
        "peak": summary.peak,
        "window": summary.window,
        "peak_percent": summary.peak_percent,
        "compactions": summary.compaction_count,
        "hit_ratio": summary.hit_ratio,
        "misses": summary.miss_count,
        "missed_usd": sessions.label_miss_costs(summary.missed_usd),
        "cost_usd": summary.cost_usd,
        "cost_estimated": summary.cost_estimated,
        "problem": summary.error_message or None,
        "state": summary.running.state if summary.running else None,
        "waiting_for": (summary.running.waiting_for or None) if summary.running else None,
    }
