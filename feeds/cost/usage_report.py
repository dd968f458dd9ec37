"""Define the result of a usage query: its totals, its rows for each dimension, and the gaps in its data."""

from collections.abc import Callable, Iterable
from datetime import date, timedelta

from msgspec import Struct

from ctxlens_tui.feeds.cost.charges import CostSource
from ctxlens_tui.feeds.cost.dimensions import DIMENSIONS, LOADED_DIMENSIONS
from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.periods import Step
from ctxlens_tui.feeds.quota.weights import ReadWeight

REMAINDER_NAME = "everything else"
EXTERNAL_NAME = "external"
DIMENSION_LABELS = frozendict(server="MCP server", agent="subagent")
MIN_DAYS_PER_UNIT = frozendict(day=1, week=7, month=28)

type CostByKind = dict[str, float]


class SessionRow(Struct, eq=False, kw_only=True):
    """One session's share of a report."""

    session_id: str
    usd: float
    quota_percent: float | None = None
    estimated_percent: float = 0.0  # the part of `quota_percent` that no readings bracket
    project: str  # the repository with the highest cost
    project_label: str
    read_name: Callable[[], str]  # reads the transcript, so it is called only for the sessions that are shown
    lacks_fixed_part: bool  # the system prompt and tool definitions are not itemised
    lacks_calls: bool  # some tool calls or other uses are not recorded
    has_corrupt_lines: bool

    def get_label(self, *, with_id: bool = False) -> str:
        """Return the project label and the session's name, or its short id if it has no name.

        `with_id` distinguishes sessions with the same name. The id comes first, because a label may be truncated.
        """
        name, short_id = self.read_name(), self.session_id[:8]
        parts = (short_id if with_id and name else "", self.project_label, name or short_id)
        return " · ".join(filter(None, parts))


class ReportRow(Struct):
    """One group of a dimension. `Dimension.columns` refers to these fields by name, as JSON keys and CSV columns."""

    name: str
    label: str  # a shorter form of `name`, for display
    usd: float = 0.0
    quota_percent: float | None = None
    estimated_percent: float = 0.0  # the part of `quota_percent` that no readings bracket
    sessions: int | None = None
    calls: int | None = None
    tokens: int | None = None
    unused: bool = False
    session_row: SessionRow | None = None  # set only in the session dimension

    def get_cost(self, unit: Unit) -> float | None:
        return self.usd if unit is Unit.USD else self.quota_percent

    @property
    def title(self) -> str:
        """The display name. It can contain conversation text, so it must not be written to Markdown."""
        return self.session_row.get_label() if self.session_row else self.label


class Charge(Struct, gc=False):
    """The cost of one source in one segment of a session."""

    source: CostSource
    session_row: SessionRow
    project_label: str
    day: str
    agent_id: str  # empty for the main conversation
    cost: float  # in the report's unit
    call_count: int
    request_index: int  # of the request that added the source's largest item


class UnpricedUsage(Struct, gc=False):
    """The usage of a model that has no list price."""

    requests: int = 0
    tokens: int = 0


class QuotaUsage(Struct, frozen=True):
    """What a subscriber's requests used of one quota. The percentages are None until there are enough readings."""

    unit: Unit
    read_weight: ReadWeight
    percent: float | None = None
    external_percent: float | None = None  # used elsewhere; None for a report of one project or session
    estimated_percent: float = 0  # the part of `percent` that no readings bracket
    uncounted_sessions: int = 0  # those on another login or an API key
    falls: tuple[Step, ...] = ()  # of the meter, before its reset time
    is_exhausted: bool = False  # the meter reached 100%, after which requests use none of it


class UsageReport(Struct, eq=False, kw_only=True):
    period: Period
    project: str = ""  # as given in the query
    is_subscription: bool = False
    quota: QuotaUsage | None = None  # None without a subscription
    prefers_quota: bool = False  # the user judges by `quota`, even if it has no percentages yet
    session_rows: list[SessionRow] = []
    rows: dict[str, list[ReportRow]] = {}  # by dimension. Each list sums to `usd`
    charges: list[Charge] = []  # empty unless the query sets `with_charges`
    project_labels: dict[str, str] = {}  # by repository
    unpriced: dict[str, UnpricedUsage] = {}  # by model
    estimated: bool = False
    missing_agents: int = 0
    excludes_all_sessions: bool = False  # sessions exist, but none has usage in `period`
    profiles: list[str] = []  # the configuration directories covered; empty if only the current login's
    read_errors: list[str] = []  # one message for each session that could not be read

    @property
    def usd(self) -> float:
        return sum(session_row.usd for session_row in self.session_rows)

    @property
    def unit(self) -> Unit:
        """The unit to display."""
        return select_unit(self.quota, prefers_quota=self.prefers_quota)

    @property
    def cost(self) -> float:
        """The total in `unit`, without external use."""
        return self.usd if self.quota is None or self.unit is Unit.USD else self.quota.percent or 0

    @property
    def external_cost(self) -> float:
        """What was used elsewhere, in `unit`. Dollars cover only this history."""
        return 0 if self.quota is None or self.unit is Unit.USD else self.quota.external_percent or 0

    def list_display_rows(self, dimension: str) -> list[ReportRow]:
        """Return the rows of `dimension` that have a cost in `unit`, and one for external use if there was any."""
        rows = [row for row in self.rows[dimension] if row.get_cost(self.unit) is not None]
        if external := self.external_cost:
            is_ranked = not (DIMENSIONS[dimension].is_chronological or (rows and rows[-1].name == REMAINDER_NAME))
            index = sum((row.quota_percent or 0) >= external for row in rows) if is_ranked else len(rows)
            rows.insert(index, ReportRow(EXTERNAL_NAME, EXTERNAL_NAME, quota_percent=external))
        return rows

    @property
    def unpriced_requests(self) -> int:
        return sum(unpriced.requests for unpriced in self.unpriced.values())


class CostSeries(Struct):
    """Costs over time, in buckets of equal calendar length."""

    unit: str  # "day", "week" or "month"
    buckets: dict[str, CostByKind]  # by `get_bucket_key`, in chronological order, including empty buckets


def format_dimension(dimension: str) -> str:
    return DIMENSION_LABELS.get(dimension, dimension)


def select_unit(quota: QuotaUsage | None, *, prefers_quota: bool) -> Unit:
    return quota.unit if prefers_quota and quota and quota.percent is not None else Unit.USD


def sum_known(amounts: Iterable[float | None]) -> float | None:
    """Return the sum of the `amounts` that are not None, or None if all are."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def list_unused_rows(
    report: UsageReport, dimensions: tuple[str, ...] = LOADED_DIMENSIONS
) -> list[tuple[str, ReportRow]]:
    """Return the unused rows of `dimensions`, each with its dimension, the most expensive first."""
    unused = [(dimension, row) for dimension in dimensions for row in report.rows[dimension] if row.unused]
    return sorted(unused, key=lambda pair: -(pair[1].get_cost(report.unit) or 0))


def sum_kinds_by_day(charges: list[Charge]) -> dict[str, CostByKind]:
    kinds_by_day: dict[str, CostByKind] = {}
    for charge in charges:
        cost_by_kind = kinds_by_day.setdefault(charge.day, {})
        cost_by_kind[charge.source.kind] = cost_by_kind.get(charge.source.kind, 0) + charge.cost
    return kinds_by_day


def build_cost_series(kinds_by_day: dict[str, CostByKind], max_buckets: int) -> CostSeries:
    """Return the costs in the shortest unit that needs at most `max_buckets`, or else the latest months."""
    dates = sorted(kinds_by_day)
    if not dates:
        return CostSeries("day", {})
    first, last = date.fromisoformat(dates[0]), date.fromisoformat(dates[-1])
    day_count = (last - first).days + 1
    if day_count <= max_buckets:
        unit = "day"
    elif day_count // 7 + 2 <= max_buckets:  # a partial week is possible at each end
        unit = "week"
    else:
        unit = "month"
    sample_days = [str(first + timedelta(offset)) for offset in range(0, day_count, MIN_DAYS_PER_UNIT[unit])]
    buckets: dict[str, CostByKind] = {get_bucket_key(unit, day): {} for day in (*sample_days, dates[-1])}
    for day, cost_by_kind in kinds_by_day.items():
        totals = buckets[get_bucket_key(unit, day)]
        for kind, cost in cost_by_kind.items():
            totals[kind] = totals.get(kind, 0) + cost
    return CostSeries(unit, dict(list(buckets.items())[-max_buckets:]))


def get_bucket_key(unit: str, day: str) -> str:
    """Return `day` itself, the Monday of its week, or its month as YYYY-MM, depending on `unit`."""
    if unit == "week":
        parsed_day = date.fromisoformat(day)
        return str(parsed_day - timedelta(parsed_day.weekday()))
    return day[:7] if unit == "month" else day
