"""Selects and prices usage in temporary tables, and groups it by any dimension."""

import sqlite3
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ctxlens_tui.feeds.cost.charges import CACHE_MISSES, UNRECORDED, CostSource
from ctxlens_tui.feeds.cost.dimensions import (
    CHARGE_VIEW,
    DIMENSIONS,
    PRICE_PART_VIEW,
    SEGMENT_VIEW,
    UNKNOWN_PROJECT,
    Dimension,
)
from ctxlens_tui.feeds.cost.usage_report import REMAINDER_NAME, Charge, ReportRow, SessionRow, UnpricedUsage, sum_known
from ctxlens_tui.feeds.index.database import USAGE_FIELDS, USD_PRICES, WEIGHTS, CorruptIndexError
from ctxlens_tui.feeds.index.quota_usage import SegmentQuota
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.transcript.records import AGENT, format_extension_key

MAX_ROUNDING_ERROR = 1e-6  # relative to one dollar more than the total
# A selected segment has two prices for each of these columns: `{name}_usd` and `{name}_percent`.
PRICED_COLUMNS = (*USAGE_FIELDS, "client_usd")
COST_SQL = " + ".join(f"{{table}}.{name} * {name}_{{unit}}" for name in PRICED_COLUMNS)  # `pricing.compute_cost`
MISSED_SQL = "missed_5m * (write_5m_{unit} - cache_read_{unit}) + missed_1h * (write_1h_{unit} - cache_read_{unit})"
WEB_SEARCHES = "web searches"
PRICE_PART_SQL = frozendict(
    {
        "cache reads": "cache_read * cache_read_{unit}",
        "cache writes": f"write_5m * write_5m_{{unit}} + write_1h * write_1h_{{unit}} - ({MISSED_SQL})",
        CACHE_MISSES: MISSED_SQL,
        "uncached": "uncached * uncached_{unit}",
        "output": "output * output_{unit}",
        UNRECORDED: "client_usd * client_usd_{unit}",
        WEB_SEARCHES: "web_searches * web_searches_{unit}",
    }
)
type SegmentFilter = Callable[[str, str, str, float], bool]  # of session_key, directory, repository and first_at


class SelectedSegment(NamedTuple):
    """The columns of a selected segment that a report needs beside its rows."""

    session_key: str
    repository: str
    usd: float
    quota_percent: float | None
    estimated_share: float | None  # of `quota_percent`
    model: str
    unpriced_requests: int
    unpriced_tokens: int
    missing_agents: int
    agent_type: str
    uses: str


def select_segments(
    connection: sqlite3.Connection, is_selected: SegmentFilter, quotas: dict[int, SegmentQuota], read_weight: float
) -> None:
    """Create SEGMENT_VIEW and PRICE_PART_VIEW from the segments that pass `is_selected`.

    A segment's weights are scaled so that it adds up to its entry in `quotas`. Without one, its percentages are NULL.
    """
    _insert_quota_factors(connection, quotas)
    prices = ", ".join(
        f"usd.{name} * cost_factor AS {name}_usd, "
        f"weight.{name} * {':read_weight' if name == 'cache_read' else 1} * factor AS {name}_percent"
        for name in USAGE_FIELDS
    )
    select = f"""SELECT *, {_format_costs_sql(COST_SQL, table="priced")} FROM (
        SELECT segment.*, model, {prices}, 1 AS client_usd_usd, estimated_share,
            iif(segment.client_usd, percent / segment.client_usd, 0 * factor) AS client_usd_percent
        FROM segment JOIN rate ON rate.id = segment.rate_id
        JOIN price AS usd ON usd.rate_id = segment.rate_id AND usd.unit = '{USD_PRICES}'
        JOIN price AS weight ON weight.rate_id = segment.rate_id AND weight.unit = '{WEIGHTS}'
        LEFT JOIN quota_factor USING (id)) AS priced"""
    _replace_table(connection, SEGMENT_VIEW, select, read_weight=read_weight)
    _verify_segments(connection)
    connection.create_function("is_selected", 4, is_selected)
    connection.execute(
        f"DELETE FROM {SEGMENT_VIEW} WHERE NOT is_selected(session_key, directory, repository, first_at)"
    )
    parts = (
        f"SELECT '{part}' AS part, {_format_costs_sql(sql)}, estimated_share FROM {SEGMENT_VIEW}"
        + (" WHERE web_searches * web_searches_usd > 0" if part == WEB_SEARCHES else "")
        for part, sql in PRICE_PART_SQL.items()
    )
    connection.execute(f"CREATE TEMP VIEW IF NOT EXISTS {PRICE_PART_VIEW} AS {' UNION ALL '.join(parts)}")


def select_charges(connection: sqlite3.Connection) -> None:
    """Create CHARGE_VIEW from the charges of SEGMENT_VIEW. Their costs are computed once, in a narrow table."""
    select = f"""SELECT {SEGMENT_VIEW}.rowid AS segment_row, source_id, added_tokens, call_count, request_index,
        {_format_costs_sql(COST_SQL, table="charge")}, estimated_share
        FROM {SEGMENT_VIEW} CROSS JOIN charge ON segment_id = id"""
    _replace_table(connection, "priced_charge", select)
    connection.execute(
        f"""CREATE TEMP VIEW IF NOT EXISTS {CHARGE_VIEW} AS SELECT priced_charge.*, cost_source.*,
            session_key, file_directory, branch, slash_command, repository, day, agent_id
        FROM priced_charge CROSS JOIN cost_source ON cost_source.id = source_id
        LEFT JOIN {SEGMENT_VIEW} ON {SEGMENT_VIEW}.rowid = segment_row"""
    )
    actual, expected = (_sum_usd(connection, table) for table in (CHARGE_VIEW, SEGMENT_VIEW))
    if actual is None or not abs(actual - expected) <= MAX_ROUNDING_ERROR * (1 + expected):
        raise CorruptIndexError(f"the charges add up to {actual}, expected {expected}")


def load_segments(connection: sqlite3.Connection) -> Iterator[SelectedSegment]:
    select = f"SELECT {', '.join(SelectedSegment._fields)} FROM {SEGMENT_VIEW} ORDER BY first_at"
    return map(SelectedSegment._make, connection.execute(select))


class RowGrouper:
    """Groups the selected usage by any dimension. Every dimension's rows add up to the same total."""

    def __init__(
        self,
        connections: list[sqlite3.Connection],
        session_rows: dict[str, SessionRow],
        segments: list[SelectedSegment],
        unit: Unit,
    ) -> None:
        """Each session of `session_rows` must be selected in just one of `connections`. Rows are ranked in `unit`."""
        self._connections, self._session_rows, self._unit = connections, session_rows, unit
        self._agent_types = {segment.agent_type for segment in segments}
        self._uses = {(segment.session_key, use) for segment in segments for use in segment.uses.split("\n")}
        self.unpriced: dict[str, UnpricedUsage] = {}
        for segment in segments:
            if segment.unpriced_requests:
                unpriced = self.unpriced.setdefault(segment.model, UnpricedUsage())
                unpriced.requests += segment.unpriced_requests
                unpriced.tokens += segment.unpriced_tokens

    def list_rows(self, name: str) -> list[ReportRow]:
        """Return the rows of the dimension `name`: dates in order, and otherwise the most expensive first."""
        dimension = DIMENSIONS[name]
        rows = self._sum_rows(dimension)
        if "unused" in dimension.columns:
            self._mark_unused(name, dimension, rows)
        if dimension.format_labels:
            for row_name, label in dimension.format_labels(rows).items():
                rows[row_name].label = label
        for model, usage in self.unpriced.items() if name == "model" else ():
            row = rows.setdefault(model, ReportRow(model, model))
            row.label, row.sessions, row.tokens = f"{model} (no price)", None, usage.tokens
        result = [*rows.values(), *self._list_remainder(dimension, rows)]
        if dimension.is_chronological:
            return sorted(result, key=lambda row: row.name)
        return sorted(
            result, key=lambda row: (row.name == REMAINDER_NAME, -round(row.get_cost(self._unit) or 0, 12), row.name)
        )

    def list_charges(self, project_labels: dict[str, str]) -> list[Charge]:
        sources = {row[0]: CostSource(*row[1:]) for row in self._execute("SELECT * FROM cost_source")}
        cost = "usd" if self._unit is Unit.USD else "quota_percent"
        select = f"""SELECT id, session_key, repository, day, agent_id, {cost}, call_count, request_index
            FROM {CHARGE_VIEW} WHERE {cost} IS NOT NULL"""
        return [
            Charge(sources[source_id], self._session_rows[key], project_labels[repository] or UNKNOWN_PROJECT, *columns)
            for source_id, key, repository, *columns in self._execute(select)
        ]

    def _execute(self, select: str) -> list[Any]:
        return [row for connection in self._connections for row in connection.execute(select)]

    def _sum_rows(self, dimension: Dimension) -> dict[str, ReportRow]:
        columns = dimension.columns
        aggregates = (
            "max(session_key)" if "title" in columns else "NULL",
            "count(DISTINCT session_key)" if "sessions" in columns else "NULL",
            f"sum({dimension.calls_sql}), sum(added_tokens)" if "calls" in columns else "NULL, NULL",
        )
        select = f"""SELECT {dimension.name_sql} AS name, {dimension.label_sql or "NULL"}, total(usd),
            sum(quota_percent), total(quota_percent * estimated_share), {", ".join(aggregates)}
            FROM {dimension.view} WHERE name != '' GROUP BY name"""
        rows: dict[str, ReportRow] = {}
        for name, label, usd, percent, estimated_percent, key, *counts in self._execute(select):
            row = ReportRow(name, label or name, usd, percent, estimated_percent, *counts)
            row.session_row = self._session_rows.get(key)
            rows[name] = _merge_rows(rows[name], row) if name in rows else row
        return rows

    def _mark_unused(self, dimension_name: str, dimension: Dimension, rows: dict[str, ReportRow]) -> None:
        """Set `unused` on each of `rows`, and count a session's use without a tool call as one call."""
        select = f"""SELECT {dimension.name_sql} AS name, session_key FROM {dimension.view}
            WHERE name != '' GROUP BY name, session_key HAVING sum({dimension.calls_sql}) = 0"""
        prefix = format_extension_key(dimension_name, "")
        used = {use.removeprefix(prefix) for _, use in self._uses if use.startswith(prefix)}
        has_hidden_calls = used or any(session_row.lacks_calls for session_row in self._session_rows.values())
        for name, key in self._execute(select) if has_hidden_calls else ():
            if (key, prefix + name) in self._uses:
                rows[name].calls = (rows[name].calls or 0) + 1
            if self._session_rows[key].lacks_calls:  # it may have been called without a record
                used.add(name)
        used |= {name for name, row in rows.items() if row.calls}
        if dimension_name == AGENT:  # a workflow launches agents without a call
            used |= self._agent_types
        short_names = {name.rpartition(":")[2] for name in used}  # a call may omit the plugin's prefix
        for name, row in rows.items():
            row.unused = name.rpartition(":")[2] not in short_names

    def _list_remainder(self, dimension: Dimension, rows: dict[str, ReportRow]) -> list[ReportRow]:
        """Return the row of what has no name in `dimension`, if there is any or the dimension always has one."""
        total_usd = sum(session_row.usd for session_row in self._session_rows.values())
        rest = ReportRow(REMAINDER_NAME, REMAINDER_NAME, max(0.0, total_usd - sum(row.usd for row in rows.values())))
        if (total_percent := sum_known(row.quota_percent for row in self._session_rows.values())) is not None:
            rest.quota_percent = max(0.0, total_percent - sum(row.quota_percent or 0 for row in rows.values()))
            estimated_percent = sum(session_row.estimated_percent for session_row in self._session_rows.values())
            rest.estimated_percent = estimated_percent - sum(row.estimated_percent for row in rows.values())
        has_rest = rest.usd + (rest.quota_percent or 0) > MAX_ROUNDING_ERROR * (1 + total_usd + (total_percent or 0))
        return [rest] if "calls" in dimension.columns or has_rest else []


def _merge_rows(row: ReportRow, other: ReportRow) -> ReportRow:
    """Add `other`, which has the same name and other sessions, to `row`."""
    row.usd += other.usd
    row.quota_percent = sum_known((row.quota_percent, other.quota_percent))
    row.estimated_percent += other.estimated_percent
    if row.sessions is not None:
        row.sessions += other.sessions or 0
    if row.calls is not None and row.tokens is not None:
        row.calls, row.tokens = row.calls + (other.calls or 0), row.tokens + (other.tokens or 0)
    return row


def _format_costs_sql(template: str, table: str = "") -> str:
    """Return the columns `usd` and `quota_percent`, each the cost in `template` at a selected segment's prices."""
    usd, percent = (template.format(table=table, unit=unit) for unit in ("usd", "percent"))
    return f"{usd} AS usd, iif(estimated_share IS NULL, NULL, {percent}) AS quota_percent"


def _insert_quota_factors(connection: sqlite3.Connection, quotas: dict[int, SegmentQuota]) -> None:
    connection.execute("DROP TABLE IF EXISTS temp.quota_factor")
    connection.execute("CREATE TEMP TABLE quota_factor (id INTEGER PRIMARY KEY, percent, factor, estimated_share)")
    rows = (
        (id_, quota.percent, quota.percent / (quota.weight or 1), quota.estimated_percent / (quota.percent or 1))
        for id_, quota in quotas.items()
    )
    connection.executemany("INSERT INTO quota_factor VALUES (?, ?, ?, ?)", rows)


def _replace_table(connection: sqlite3.Connection, name: str, select: str, **parameters: object) -> None:
    connection.execute(f"DROP TABLE IF EXISTS temp.{name}")
    connection.execute(f"CREATE TEMP TABLE {name} AS {select}", parameters)


def _sum_usd(connection: sqlite3.Connection, table: str) -> Any:
    return connection.execute(f"SELECT total(usd) FROM {table}").fetchone()[0]


def _verify_segments(connection: sqlite3.Connection) -> None:
    """Raise CorruptIndexError unless each session has its stored total. SQLite does not checksum values."""
    select = f"""SELECT count(*) FROM session
        LEFT JOIN (SELECT session_key, total(usd) AS usd FROM {SEGMENT_VIEW} GROUP BY session_key)
        ON key = session_key WHERE NOT abs(allocated_usd - ifnull(usd, 0)) <= ? * (1 + abs(allocated_usd))"""
    if count := connection.execute(select, (MAX_ROUNDING_ERROR,)).fetchone()[0]:
        raise CorruptIndexError(f"the segments of {count} sessions do not add up to their allocated_usd")
