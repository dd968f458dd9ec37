"""Answers what used a login's quotas: each one's current reading, and one period of it with its curve and usage."""

from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.analysis.quota_curve import QuotaCurve, build_meter_curve, build_project_curve, sum_uses_since
from ctxlens_tui.feeds.analysis.snapshot import Quota
from ctxlens_tui.feeds.cost.period import Period, get_local_day
from ctxlens_tui.feeds.cost.usage_report import UsageReport
from ctxlens_tui.feeds.discovery.quotas import QuotaTracker
from ctxlens_tui.feeds.index.indexer import SessionIndex
from ctxlens_tui.feeds.index.queries import Query, UsageQueries
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.periods import (
    PERIOD_SECONDS,
    RESET_TOLERANCE_SECONDS,
    QuotaPeriod,
    Reading,
    Step,
    build_periods,
)


class PeriodReport(Struct, eq=False):
    """One period of the five-hour or weekly quota."""

    unit: Unit
    period: QuotaPeriod
    quota: Quota | None  # the current reading; None unless this is the running period
    curve: QuotaCurve
    usage: UsageReport | None = None  # in percent; None with too few readings, or a partly read index
    today_percent: float | None = None  # set only for the running week

    @property
    def falls(self) -> list[Step]:
        return [step for step in self.period.steps if step.after < step.before]

    def compute_even_percent(self, at: float) -> float:
        """Return the level at time `at` of a meter that rises evenly to 100% at the reset."""
        return min(100, max(0, 100 * (at - self.period.start) / (self.period.resets_at - self.period.start)))


class QuotaQueries:
    """The quotas of one login at `now`. Use it inside `SessionIndex.run_operation`. It attributes them only once."""

    def __init__(self, index: SessionIndex, query: Query, now: float, *, is_partial: bool = False) -> None:
        """`query` gives the login and the groupings. If `is_partial`, unread sessions prevent any attribution."""
        self._index, self._query, self._is_partial, self.now = index, query, is_partial, now
        self._login_queries = UsageQueries.query_index(index, query)
        self.quotas = QuotaTracker(index.app_paths).get_quotas(now, query.login_transcript or "")

    @property
    def read_weight(self) -> float | None:
        attribution = self._login_queries.attribution
        return attribution.read_weight.typical if attribution else None

    @cached_property
    def periods(self) -> dict[Unit, list[QuotaPeriod]]:
        """The periods of each quota that has any, the week first. Each list ends with the running one, if any is."""
        periods = {unit: self._list_periods(unit) for unit in (Unit.WEEK, Unit.FIVE_HOURS)}
        return {unit: unit_periods for unit, unit_periods in periods.items() if unit_periods}

    def get_quota(self, unit: Unit) -> Quota | None:
        return next((quota for quota in self.quotas if quota.name == unit and quota.resets_at), None)

    def iter_running_reports(self, excluded_unit: Unit | None = None) -> Iterator[PeriodReport]:
        for unit in self.periods:
            if unit is not excluded_unit and self.get_quota(unit):
                yield self.build_report(unit)

    def build_report(self, unit: Unit, periods_back: int = 0) -> PeriodReport:
        """Return the report of the period that is `periods_back` before the last of `periods[unit]`."""
        period, quota = self.periods[unit][-1 - periods_back], None if periods_back else self.get_quota(unit)
        report = PeriodReport(unit, period, quota, build_meter_curve(period))
        attribution = self._login_queries.attribution
        if self._is_partial or attribution is None or period not in attribution.periods[unit]:
            return report
        query = replace(
            self._query, period=Period(period.start, period.resets_at), quota_period=unit, prefers_quota=True
        )
        queries = UsageQueries.query_index(self._index, query)
        queries.attribution, queries.quota_inputs = attribution, self._login_queries.quota_inputs
        if queries.quota_converter is None or queries.report.unit is not unit:
            return report
        uses, is_running_week = queries.list_quota_uses(), quota and unit is Unit.WEEK
        today_percent = sum_uses_since(period, uses, get_local_day(self.now).since) if is_running_week else None
        curve = build_project_curve(period, uses)
        return replace(report, curve=curve, usage=queries.report, today_percent=today_percent)

    def _list_periods(self, unit: Unit) -> list[QuotaPeriod]:
        attribution, quota = self._login_queries.attribution, self.get_quota(unit)
        periods = attribution.periods[unit] if attribution else []
        if quota is None or (resets_at := quota.resets_at) is None:
            return periods
        running = [period for period in periods if abs(period.resets_at - resets_at) < RESET_TOLERANCE_SECONDS]
        earlier = [period for period in periods if period not in running]
        read_at = max(quota.read_at or self.now, resets_at - PERIOD_SECONDS[unit])
        reading = Reading(read_at, read_at, int(quota.used_percentage), resets_at)
        return [*earlier, *(running or build_periods([reading], unit))]
