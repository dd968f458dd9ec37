"""The usage report of `spend`: one dimension as JSON, CSV or a table, or an overview as text or Markdown."""

from collections import Counter
from itertools import zip_longest
from math import isfinite

from ctxlens_tui.app.reports.footnotes import Footnotes
from ctxlens_tui.app.reports.formats import (
    JsonObject,
    escape_markdown,
    find_user_names,
    format_csv,
    format_json,
    format_markdown_table,
    format_text_table,
    redact_user_names,
)
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.cost.dimensions import DIMENSIONS, LOADED_DIMENSIONS
from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.cost.usage_report import (
    EXTERNAL_NAME,
    REMAINDER_NAME,
    ReportRow,
    UsageReport,
    build_cost_series,
    format_dimension,
    list_unused_rows,
)
from ctxlens_tui.feeds.messages import usage
from ctxlens_tui.feeds.messages.kinds import format_kind
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.text import measure_width, truncate_to_width

JSON_FORMAT_VERSION = 1

# Widths are in terminal cells.
REPORT_WIDTH = 80
MAX_LABEL_WIDTH = 60
BLOCK_WIDTH = 38  # of each of the overview's two columns
COST_WIDTH, SHARE_WIDTH = 10, 5  # at the end of a block's row
CHART_MARGIN_WIDTH = 9
MAX_BAR_WIDTH = 4  # including the gap after the bar
CHART_HEIGHT = 4
BAR_CHARACTERS = " ▁▂▃▄▅▆▇█"  # indexed by height in eighths of a cell
MAX_UNUSED_ROWS = 3
MAX_MARKDOWN_ROWS = 10

# Each entry is two dimensions that are shown side by side, and their maximum row count.
OVERVIEW_LAYOUT = (("price", "kind", 6), ("project", "session", 4), ("file", "command", 4))
BLOCK_DIMENSIONS = tuple(dimension for left, right, _ in OVERVIEW_LAYOUT for dimension in (left, right))
OVERVIEW_DIMENSIONS = ("day", *LOADED_DIMENSIONS, *BLOCK_DIMENSIONS)


def format_usage_json(report: UsageReport, dimension: str) -> str:
    return format_json(
        {
            "format": JSON_FORMAT_VERSION,
            **serialize_period(report.period),
            "by": dimension,
            "unit": "usd" if report.unit is Unit.USD else "quota",
            "usd": float(report.usd),
            "quota_percent": report.quota and report.quota.percent,
            "external_quota_percent": report.quota and report.quota.external_percent,
            "estimated": report.estimated,
            "sessions": len(report.session_rows),
            "unpriced_requests": report.unpriced_requests,
            "unpriced": {
                model: {"requests": unpriced.requests, "tokens": unpriced.tokens}
                for model, unpriced in report.unpriced.items()
            },
            "rows": [_serialize_row(row, dimension) for row in report.rows[dimension]],
            "notes": usage.format_caveats(report),
        }
    )


def format_usage_csv(report: UsageReport, dimension: str) -> str:
    """A subscriber's has a last column `quota_percent` and, in percent, a last row for any external use."""
    headers = ("name", "usd", *DIMENSIONS[dimension].columns, *(("quota_percent",) if report.quota else ()))
    rows = [_serialize_row(row, dimension) for row in report.rows[dimension]]
    if report.external_cost:
        rows.append({"name": EXTERNAL_NAME, "usd": 0.0, "quota_percent": report.external_cost})
    return format_csv(headers, (map(row.get, headers) for row in rows))


def serialize_period(period: Period) -> dict[str, float | None]:
    """Return the `since` and `until` fields of a JSON report. An unbounded end of `period` is None."""
    return {
        "since": period.since if isfinite(period.since) else None,
        "until": period.until if isfinite(period.until) else None,
    }


def _serialize_row(row: ReportRow, dimension: str) -> JsonObject:
    """Return the name and cost of `row`, followed by the columns of `dimension`."""
    columns = DIMENSIONS[dimension].columns
    values: JsonObject
    if "title" in columns:
        session_row = row.session_row
        values = {"project": session_row and session_row.project, "title": session_row and session_row.read_name()}
    else:
        values = {"sessions": row.sessions, "calls": row.calls, "tokens": row.tokens, "unused": row.unused}
    costs = {"name": row.name, "usd": row.usd, "quota_percent": row.quota_percent}
    return costs | {column: values[column] for column in columns}


def format_usage_text(report: UsageReport, dimension: str | None, now: float) -> str:
    """Return `report` as a table by `dimension`, or as the overview if `dimension` is None."""
    footnotes = Footnotes(usage.list_usage_notes(report))
    lines = [_format_headline(report, now, footnotes)]
    if not (report.session_rows or report.external_cost):
        hint = " `--since all` covers all time." if report.excludes_all_sessions else ""
        body = [f"Nothing was spent in this period.{hint}"]
    elif dimension:
        rows = report.list_display_rows(dimension)
        table = _build_table(
            report, dimension, rows, _format_labels(rows, dimension, MAX_LABEL_WIDTH, footnotes), footnotes
        )
        body = format_text_table(table, _get_alignments(table[0])).splitlines()
    else:
        body = _render_overview(report, footnotes)
    if body[0]:  # an overview without a chart already starts with a blank line
        lines.append("")
    lines += body
    if note_lines := footnotes.render_text(REPORT_WIDTH):
        lines += ["", *note_lines]
    return "\n".join(lines) + "\n"


def format_usage_markdown(report: UsageReport, dimension: str | None, now: float) -> str:
    """Return `report` as a redacted table by `dimension`, or as the overview's tables if `dimension` is None."""
    footnotes = Footnotes(usage.list_usage_notes(report))
    blocks = [f"# ctxlens: {escape_markdown(_format_headline(report, now, footnotes))}\n"]
    user_names = find_user_names(report.project_labels)
    table_dimensions = (dimension,) if dimension else BLOCK_DIMENSIONS
    max_rows = None if dimension else MAX_MARKDOWN_ROWS
    for table_dimension in table_dimensions:
        rows = report.list_display_rows(table_dimension)[:max_rows]
        labels = [
            redact_user_names(_format_name(row.label, table_dimension), user_names)
            + _assign_row_mark(row, table_dimension, footnotes)
            for row in rows
        ]
        headers, *body = _build_table(report, table_dimension, rows, labels, footnotes)
        blocks.append(format_markdown_table(headers, body, _get_alignments(headers)))
    return "\n".join([*blocks, *footnotes.render_markdown()])


def _format_headline(report: UsageReport, now: float, footnotes: Footnotes) -> str:
    total = usage.format_total_cost(report) + footnotes.assign_mark(usage.TOTAL_SUBJECT)
    session_count = text.format_count(len(report.session_rows), "session")
    return " · ".join((total, usage.format_period(report.period, now), session_count))


def _build_table(
    report: UsageReport, dimension: str, rows: list[ReportRow], labels: list[str], footnotes: Footnotes
) -> list[list[str]]:
    """Return the header row and the cells of `rows`, without empty columns. `labels` is the first column."""
    first_header = format_dimension(dimension)
    if dimension in ("tool", *LOADED_DIMENSIONS):
        first_header += footnotes.assign_mark(usage.LOADED_SUBJECT)
    columns = {
        first_header: labels,
        _get_cost_header(report.unit): [usage.format_row_cost(row, report.unit) for row in rows],
        "share": _format_shares(report, rows),
        "sessions": [_format_optional_count(row.sessions) for row in rows],
        "calls": ["never used" if row.unused else _format_optional_count(row.calls) for row in rows],
        "tokens": ["" if row.tokens is None else text.format_tokens(row.tokens) for row in rows],
        "id": [row.name[:8] if row.session_row else "" for row in rows],
    }
    columns = {header: cells for header, cells in columns.items() if any(cells) or header == first_header}
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def _get_cost_header(unit: Unit) -> str:
    return usage.COST_HEADERS[unit] if unit is Unit.USD else f"of {usage.COST_HEADERS[unit]}"


def _format_shares(report: UsageReport, rows: list[ReportRow]) -> list[str]:
    """Return each row's share of the dollars. Beside a percentage of a quota, a share would only confuse."""
    total_usd = report.usd
    return [usage.format_share(row.usd, total_usd) if report.unit is Unit.USD else "" for row in rows]


def _get_alignments(headers: list[str]) -> str:
    """Return left alignment for the label column, and right alignment for the others."""
    return "<" + ">" * (len(headers) - 1)


def _format_optional_count(count: int | None) -> str:
    return "" if count is None else f"{count:,}"


def _render_overview(report: UsageReport, footnotes: Footnotes) -> list[str]:
    """Return the lines of the chart, the blocks of OVERVIEW_LAYOUT and the most expensive unused rows."""
    lines = _render_chart(report)
    for left_dimension, right_dimension, max_rows in OVERVIEW_LAYOUT:
        lines += ["", *render_block_pair(report, left_dimension, right_dimension, max_rows, footnotes)]
    if unused_rows := list_unused_rows(report):
        unused_cost = format_cost(sum(row.get_cost(report.unit) or 0 for _, row in unused_rows), report.unit)
        mark = footnotes.assign_mark(usage.LOADED_SUBJECT)
        lines += ["", f"loaded and never used: {unused_cost}{mark}. List it with --by server, skill or agent"]
        for dimension, row in unused_rows[:MAX_UNUSED_ROWS]:
            lines.append("  " + text.sanitize_line(usage.format_unused_row(dimension, row, report.unit)))
    return lines


def render_block_pair(
    report: UsageReport, left_dimension: str, right_dimension: str, max_rows: int, footnotes: Footnotes
) -> list[str]:
    """Return the first `max_rows` rows of two dimensions, side by side."""
    blocks = (_render_block(report, dimension, max_rows, footnotes) for dimension in (left_dimension, right_dimension))
    return [f"{left}    {right}".rstrip() for left, right in zip_longest(*blocks, fillvalue=" " * BLOCK_WIDTH)]


def _render_block(report: UsageReport, dimension: str, max_rows: int, footnotes: Footnotes) -> list[str]:
    """Return a heading and the first `max_rows` rows of `dimension` that have a cost, each BLOCK_WIDTH wide."""
    is_partial = "calls" in DIMENSIONS[dimension].columns  # its rows do not add up to the total without the remainder
    rows = report.rows[dimension] if is_partial else report.list_display_rows(dimension)
    rows = [row for row in rows if row.name != REMAINDER_NAME and row.get_cost(report.unit)][:max_rows]
    share_width = SHARE_WIDTH if report.unit is Unit.USD else 0
    labels = _format_labels(rows, dimension, BLOCK_WIDTH - COST_WIDTH - share_width, footnotes)
    lines = [f"by {dimension} ".ljust(BLOCK_WIDTH, "─")]
    for row, label, share in zip(rows, labels, _format_shares(report, rows), strict=True):
        amounts = usage.format_row_cost(row, report.unit).rjust(COST_WIDTH) + share.rjust(share_width)
        padding = " " * (BLOCK_WIDTH - len(amounts) - measure_width(label))
        lines.append(label + padding + amounts)
    return lines


def _format_name(name: str, dimension: str) -> str:
    if dimension == "price":
        return usage.format_price_name(name)
    return format_kind(name) if dimension == "kind" else name


def _assign_row_mark(row: ReportRow, dimension: str, footnotes: Footnotes) -> str:
    """Return the footnote mark of `row`. A file or command that has the name of a note's subject gets none."""
    is_external = row.name == EXTERNAL_NAME and not row.usd
    return footnotes.assign_mark(row.name) if is_external or dimension in ("kind", "price") else ""


def _format_labels(rows: list[ReportRow], dimension: str, width: int, footnotes: Footnotes) -> list[str]:
    """Return each row's label in at most `width` cells. Sessions with identical labels get their ids."""
    labels = [
        _truncate_label(_format_name(row.title, dimension) + _assign_row_mark(row, dimension, footnotes), row, width)
        for row in rows
    ]
    label_counts = Counter(labels)
    for index, row in enumerate(rows):
        if row.session_row and label_counts[labels[index]] > 1:
            labels[index] = _truncate_label(row.session_row.get_label(with_id=True), row, width)
    return labels


def _truncate_label(label: str, row: ReportRow, width: int) -> str:
    """Truncate the `label` of `row` to `width` cells: a path at its start, and any other label at its end."""
    label = text.sanitize_line(label)
    if measure_width(label) <= width:
        return label
    if "/" in label and not row.session_row:
        return truncate_to_width(label[::-1], width)[::-1]
    return truncate_to_width(label, width)


def _render_chart(report: UsageReport) -> list[str]:
    """Return a bar chart of cost by day, week or month. Return no lines if it would have one bar or no cost."""
    plot_width = REPORT_WIDTH - CHART_MARGIN_WIDTH
    costs_by_day = {row.name: {"": row.get_cost(report.unit) or 0} for row in report.rows["day"]}
    series = build_cost_series(costs_by_day, plot_width)
    costs = [sum(amounts.values()) for amounts in series.buckets.values()]
    max_cost = max(costs, default=0)
    if len(costs) < 2 or not max_cost:
        return []
    bar_width = min(MAX_BAR_WIDTH, plot_width // len(costs))
    # Heights are in eighths of a cell. Every cost above zero gets a visible bar.
    heights = [max(1, round(8 * CHART_HEIGHT * cost / max_cost)) if cost > 0 else 0 for cost in costs]
    is_wide = report.unit is Unit.USD and max_cost >= 100
    axis_labels = {
        CHART_HEIGHT - 1: f"${max_cost:,.0f}" if is_wide else format_cost(max_cost, report.unit),
        0: f"/{series.unit}",
    }
    lines = []
    for row_index in reversed(range(CHART_HEIGHT)):
        characters = (BAR_CHARACTERS[max(0, min(8, height - 8 * row_index))] for height in heights)
        bars = "".join((character * max(1, bar_width - 1)).ljust(bar_width) for character in characters)
        axis_label = axis_labels.get(row_index, "").rjust(CHART_MARGIN_WIDTH - 2)
        lines.append(f"{axis_label} │{bars}".rstrip())
    first_date, *_, last_date = map(usage.format_short_date, series.buckets)
    date_axis = f"{first_date} ".ljust(bar_width * len(costs) - len(last_date)) + last_date
    return [*lines, " " * CHART_MARGIN_WIDTH + date_axis]
