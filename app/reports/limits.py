"""The output of `limits`: a login's quotas as JSON, or as text with the week's curve and what used each."""

from textwrap import wrap

from ctxlens_tui.app.reports.footnotes import Footnotes
from ctxlens_tui.app.reports.formats import format_json
from ctxlens_tui.app.reports.usage import BAR_CHARACTERS, REPORT_WIDTH, render_block_pair
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.quota_curve import Layer
from ctxlens_tui.feeds.analysis.quotas import compute_daily_allowance
from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.index.quota_report import PeriodReport, QuotaQueries
from ctxlens_tui.feeds.messages import quota_report, usage
from ctxlens_tui.feeds.messages.phrases import join_parts
from ctxlens_tui.feeds.messages.quotas import QUOTA_LABELS, format_quota, format_quota_exhaustion, format_quota_label
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.pricing import Unit

JSON_FORMAT_VERSION = 1
LIMITS_DIMENSIONS = ("session", "kind")
MAX_ROWS = 6
CHART_HEIGHT = 5
AXIS_WIDTH = 6
COLUMN_COUNT = REPORT_WIDTH - AXIS_WIDTH


def format_limits_json(queries: QuotaQueries) -> str:
    limits = {
        quota.name: {
            "used_percentage": quota.used_percentage,
            "resets_at": quota.resets_at,
            "runs_out_at": quota.runs_out_at,
            "daily_allowance_percent": compute_daily_allowance(quota, queries.now),
        }
        for quota in queries.quotas
    }
    return format_json({"format": JSON_FORMAT_VERSION, "cache_read_weight": queries.read_weight, "limits": limits})


def format_limits_text(queries: QuotaQueries) -> str:
    """Return a section for each quota, then the footnotes. `queries` must group by LIMITS_DIMENSIONS."""
    sections, now = [], queries.now
    reports = {
        unit: queries.build_report(unit) for unit in queries.periods if unit is Unit.WEEK or queries.get_quota(unit)
    }
    footnotes = Footnotes(note for report in reports.values() for note in _list_notes(report, now))
    for unit in queries.periods:
        if queries.get_quota(unit) is None:
            sections.append([_render_heading(QUOTA_LABELS[unit], quota_report.NOT_RUNNING_MESSAGES[unit])])
        if unit in reports:
            sections.append(_render_period(reports[unit], now, footnotes))
    other_quotas = (quota for quota in queries.quotas if not (quota.is_subscription and quota.resets_at))
    sections += [_render_other_quota(quota, now) for quota in other_quotas]
    sections.append(footnotes.render_text(REPORT_WIDTH))
    return ("\n\n".join("\n".join(lines) for lines in sections if lines) or quota_report.NO_LIMITS_MESSAGE) + "\n"


def _list_notes(report: PeriodReport, now: float) -> list[usage.UsageNote]:
    """Return the notes of `report`. Those on its total have its unit as their subject, as each quota has a total."""
    notes = quota_report.list_notes(report, now)
    return [note._replace(subject=report.unit) if note.subject == usage.TOTAL_SUBJECT else note for note in notes]


def _format_layer(layer: Layer, unit: Unit, footnotes: Footnotes) -> str:
    mark = "" if layer.is_project else footnotes.assign_mark(layer.name)
    return f"{layer.name}{mark} {format_cost(layer.percent, unit)}"


def _wrap_line(line: str) -> list[str]:
    return wrap(text.sanitize_line(line), REPORT_WIDTH)


def _render_heading(title: str, summary: str) -> str:
    title, summary = text.sanitize_line(title), text.sanitize_line(summary)
    return f"{title} ".ljust(REPORT_WIDTH - len(summary) - 1, "─") + f" {summary}"


def _render_other_quota(quota: Quota, now: float) -> list[str]:
    facts = join_parts(quota_report.format_allowance(quota, now), format_quota_exhaustion(quota, now))
    return [_render_heading(format_quota_label(quota), format_quota(quota, now)[0]), *_wrap_line(facts)]


def _render_period(report: PeriodReport, now: float, footnotes: Footnotes) -> list[str]:
    title = QUOTA_LABELS[report.unit] if report.quota else quota_report.format_period_name(report, now)
    lines = [_render_heading(title + footnotes.assign_mark(report.unit), quota_report.format_reading(report, now)[0])]
    if report.unit is Unit.WEEK:
        layers = (_format_layer(layer, report.unit, footnotes) for layer in report.curve.layers)
        lines += [*_render_chart(report, now), *_wrap_line(join_parts(*layers, "dots: even pace"))]
    lines += _wrap_line(join_parts(*quota_report.list_pace_facts(report, now)))
    if report.quota:
        lines += _wrap_line(format_quota_exhaustion(report.quota, now))
    if report.usage is None:
        lines.append(quota_report.describe_missing_usage(report))
    elif report.usage.cost or report.usage.external_cost:
        lines += ["", *render_block_pair(report.usage, *LIMITS_DIMENSIONS, MAX_ROWS, footnotes)]
    return lines


def _render_chart(report: PeriodReport, now: float) -> list[str]:
    """Return the meter's level up to `now` as bars, with the even pace as dots above them."""
    start, column_seconds = report.period.start, (report.period.resets_at - report.period.start) / COLUMN_COUNT
    columns = []
    for column in range(COLUMN_COUNT):
        since = start + column * column_seconds
        percent = sum(report.curve.get_levels(since + column_seconds)) if since <= now else 0
        eighths = round(8 * CHART_HEIGHT * percent / 100)
        cells = [BAR_CHARACTERS[max(0, min(8, eighths - 8 * row))] for row in range(CHART_HEIGHT)]
        if cells[pace_row := CHART_HEIGHT * column // COLUMN_COUNT] == " ":
            cells[pace_row] = "·"
        columns.append(cells[::-1])
    rows = ["".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    labels = ""
    for column, label in quota_report.iter_time_labels(report, COLUMN_COUNT):
        if column + len(label) <= COLUMN_COUNT:
            labels = labels.ljust(column) + label
    return [f"100% ┤{rows[0]}", *(f"     │{row}" for row in rows[1:]), " " * AXIS_WIDTH + labels]
