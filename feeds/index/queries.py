"""Answers a query from the index: the usage report, the history to simulate, and the recommendations."""

import os
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.cost.dimensions import CHARGE_VIEW, DIMENSIONS, UNKNOWN_PROJECT
from ctxlens_tui.feeds.cost.period import ALL_TIME, UNIT_SECONDS, Period
from ctxlens_tui.feeds.cost.usage_report import QuotaUsage, SessionRow, UsageReport, select_unit, sum_known
from ctxlens_tui.feeds.discovery.catalog import SessionFiles
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.index.database import Database, decode_blob
from ctxlens_tui.feeds.index.grouping import RowGrouper, SelectedSegment, load_segments, select_charges, select_segments
from ctxlens_tui.feeds.index.indexer import SessionIndex
from ctxlens_tui.feeds.index.quota_usage import QuotaConverter, load_quota_inputs
from ctxlens_tui.feeds.index.summary import IndexTask, SessionSummary
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.attribution import QuotaAttribution, QuotaInput, attribute_quotas
from ctxlens_tui.feeds.quota.periods import FULL_PERCENT, PERIOD_SECONDS
from ctxlens_tui.feeds.readers.environment import ProjectSpan, label_paths
from ctxlens_tui.feeds.readers.source import get_login_profile
from ctxlens_tui.feeds.simulation.overhead import CompactionSample, estimate_overhead
from ctxlens_tui.feeds.storage.paths import AppPaths, sanitize_local_path
from ctxlens_tui.feeds.storage.profiles import is_desktop_profile
lazy from ctxlens_tui.feeds.analysis.quota_curve import TimedUse
lazy from ctxlens_tui.feeds.index.session_rows import build_session_rows, read_session_rows
lazy from ctxlens_tui.feeds.session.session import Session, SubagentSession
lazy from ctxlens_tui.feeds.simulation.history import SimulationHistory
lazy from ctxlens_tui.feeds.simulation.recommendations import Advice, recommend_changes
lazy from ctxlens_tui.feeds.simulation.traces import SimulationInput
lazy from ctxlens_tui.feeds.simulation.weighting import Subscription


class ProjectError(CtxlensError):
    """The query's project has no one settings file."""


class Query(Struct, frozen=True, kw_only=True):
    period: Period = ALL_TIME
    project: str = ""
    login_transcript: str | None = None  # keeps to the sessions that share their quotas with this transcript's
    group_by: tuple[str, ...] = ()  # keys of DIMENSIONS
    prefers_quota: bool = False  # a subscriber's rows are ranked, and their charges given, in percent
    quota_period: Unit | None = None  # the quota of which `period` is one period. Otherwise percentages are weekly
    with_charges: bool = False


class UsageQueries:
    """One query's results. Read them inside `SessionIndex.run_operation`, as they can find the index corrupt."""

    def __init__(
        self,
        app_paths: AppPaths,
        query: Query,
        database: Database,
        summaries: list[SessionSummary],
        samples: list[CompactionSample],
        read_name: Callable[[SessionSummary], str],
        allocate_period: Callable[[SessionSummary, Database], None] | None = None,
    ) -> None:
        """`allocate_period` writes a session's usage in the query's period, where that cuts one of its segments."""
        self._app_paths, self._query, self._database, self._samples = app_paths, query, database, samples
        self._read_name, self._allocate_period = read_name, allocate_period
        self._login = get_login_profile(app_paths, query.login_transcript or "")
        self._of_login = [summary for summary in summaries if summary.profile in ("", self._login)]
        candidates = summaries if query.login_transcript is None else self._of_login
        self.summaries = [summary for summary in candidates if summary.matches_project(query.project)]
        since = query.period.since
        self._in_period = {s.key: s for s in self.summaries if s.usage and s.usage.last_at >= since}

    @classmethod
    def query_index(cls, index: SessionIndex, query: Query) -> UsageQueries:
        """Query every session of the index's last scan."""
        summaries, listed = index.list_indexed(), index.sessions

        def allocate_period(summary: SessionSummary, database: Database) -> None:
            task = IndexTask(listed[summary.key], summary.shared_history, with_usage=True, period=query.period)
            if rows := read_session_rows(index.app_paths, task, index.prices):
                database.insert_rows(rows.tables)

        def read_name(summary: SessionSummary) -> str:
            return index.read_name(summary, listed[summary.key].transcript_path or "")

        samples = [sample for summary in summaries for sample in summary.compaction_samples]
        return cls(index.app_paths, query, index.database, summaries, samples, read_name, allocate_period)

    @classmethod
    @contextmanager
    def query_session(
        cls, session: Session, query: Query, attribution: QuotaAttribution | None = None
    ) -> Iterator[UsageQueries]:
        """Query one open session or subagent, which need not be this machine's. `attribution` is of its login."""
        session = _price_in_dollars(session)
        identity = session.get_identity()
        rows = build_session_rows(session, SessionFiles(identity.session_id), query.period)
        samples = [*session.context.compaction_samples, *rows.summary.compaction_samples]
        with closing(Database()) as database:
            database.insert_rows(rows.tables)
            query = replace(query, login_transcript=session.files.transcript_path)
            queries = cls(
                session.app_paths, query, database, [rows.summary], samples, lambda s: s.name or identity.name
            )
            queries.attribution = attribution
            yield queries

    @cached_property
    def attribution(self) -> QuotaAttribution | None:
        """The login's quotas, shared among its requests. None without a subscription."""
        return attribute_quotas(list(self.quota_inputs.values())) if self._is_subscription else None

    @cached_property
    def quota_inputs(self) -> dict[str, QuotaInput]:
        """The input of each of the login's sessions, by key, whatever the query's period and project."""
        return load_quota_inputs(self._database.connection, (summary.key for summary in self._of_login))

    @cached_property
    def quota_converter(self) -> QuotaConverter | None:
        """None if the query's quota has too few readings."""
        unit = self._query.quota_period
        if self.attribution is None or (scale := self.attribution.scales.get(unit or Unit.WEEK)) is None:
            return None
        resets_at = self._query.period.since + PERIOD_SECONDS[unit] if unit else None
        return QuotaConverter(self.attribution, scale, resets_at)

    @cached_property
    def report(self) -> UsageReport:
        with ExitStack() as stack:
            connections = [stack.enter_context(self._database.begin_transaction())]
            cut_keys = self._find_cut_sessions(connections[0])
            self._select_usage(connections[0], self._in_period.keys() - cut_keys)
            if cut_keys and self._allocate_period:
                cut_database = stack.enter_context(closing(Database()))
                for key in cut_keys:
                    self._allocate_period(self._in_period[key], cut_database)
                connections.append(cut_database.connection)
                self._select_usage(cut_database.connection, cut_keys)
            return self._build_report(connections)

    def list_quota_uses(self) -> list[TimedUse]:
        """Return each request and external use that the report of a whole login counts, in no particular order."""
        converter, period, labels = self.quota_converter, self._query.period, self.report.project_labels
        if converter is None:
            return []
        repositories = dict(self._database.connection.execute("SELECT id, repository FROM segment"))
        uses = [
            TimedUse(request.at, percent, labels.get(repositories[request.segment_id]) or UNKNOWN_PROJECT)
            for key in self._in_period.keys() & self.quota_inputs.keys()
            for request in self.quota_inputs[key].requests
            if request.at in period and (percent := converter.convert_request(request))
        ]
        return [*uses, *(TimedUse(use.at, use.percent, None) for use in converter.list_external_uses(period))]

    def load_history(self) -> SimulationHistory:
        report, inputs, uncounted_inputs = self.report, [], []
        select = "SELECT simulation_input FROM session WHERE key = ? AND simulation_input IS NOT NULL"
        for key, summary in self._in_period.items():
            for (blob,) in self._database.connection.execute(select, (key,)):
                inputs.append(decode_blob(blob, SimulationInput))
                inputs[-1].restrict_to_project(summary.spans, self._query.project)
                if report.quota and not self._uses_quota(key):
                    uncounted_inputs.append(inputs[-1])
        subscription = Subscription(report.quota, report.prefers_quota, uncounted_inputs) if report.quota else None
        return SimulationHistory(inputs, self._query.period, estimate_overhead(self._samples), report.usd, subscription)

    def compute_advice(self, *, with_curve: bool = False) -> Advice:
        """The query must group by `REQUIRED_DIMENSIONS`. Raise ProjectError if its project has no one settings file."""
        directory = self._find_settings_directory() if self._query.project else ""
        return recommend_changes(self.load_history(), self.report, self._app_paths, directory, with_curve=with_curve)

    @cached_property
    def _is_subscription(self) -> bool:
        """Whether the login used a subscription within a day of the last response that a status line saw."""
        usages = [summary.usage for summary in self._of_login if summary.usage and summary.usage.uses_quota is not None]
        since = max((usage.last_at for usage in usages), default=0) - UNIT_SECONDS["d"]
        return any(usage.uses_quota and usage.last_at >= since for usage in usages)

    def _uses_quota(self, key: str) -> bool:
        return key in self.quota_inputs and bool(self.quota_inputs[key].requests)

    def _find_cut_sessions(self, connection: sqlite3.Connection) -> set[str]:
        """Return the sessions with a segment that the period begins or ends within."""
        period = self._query.period
        select = """SELECT session_key FROM segment
            WHERE (first_at < :since AND :since <= last_at) OR (first_at < :until AND :until <= last_at)"""
        rows = connection.execute(select, {"since": period.since, "until": period.until})
        return {key for (key,) in rows} & self._in_period.keys()

    def _select_usage(self, connection: sqlite3.Connection, keys: set[str]) -> None:
        """Fill the temporary tables with the usage of the sessions `keys` that the query covers."""
        query = self._query

        def is_selected(key: str, directory: str, repository: str, first_at: float) -> bool:
            span = ProjectSpan(directory, repository)
            return key in keys and first_at in query.period and span.matches_project(query.project)

        if converter := self.quota_converter:
            is_indexed = connection is self._database.connection
            inputs = self.quota_inputs if is_indexed else load_quota_inputs(connection, keys & self.quota_inputs.keys())
            quotas = converter.sum_segments(inputs[key] for key in keys & inputs.keys())
            select_segments(connection, is_selected, quotas, converter.scale.read_weight.typical)
        else:
            select_segments(connection, is_selected, {}, 0)
        if query.with_charges or any(DIMENSIONS[name].view == CHARGE_VIEW for name in query.group_by):
            select_charges(connection)

    def _build_report(self, connections: list[sqlite3.Connection]) -> UsageReport:
        segments = [segment for connection in connections for segment in load_segments(connection)]
        labels = label_paths({segment.repository for segment in segments})
        session_rows, query = self._list_session_rows(segments, labels), self._query
        quota = self._sum_quota_usage(list(session_rows.values()))
        grouper = RowGrouper(connections, session_rows, segments, select_unit(quota, prefers_quota=query.prefers_quota))
        return UsageReport(
            period=query.period,
            project=query.project,
            is_subscription=quota is not None or self._is_subscription,
            quota=quota,
            prefers_quota=query.prefers_quota and quota is not None,
            session_rows=list(session_rows.values()),
            rows={name: grouper.list_rows(name) for name in query.group_by},
            charges=grouper.list_charges(labels) if query.with_charges else [],
            project_labels=labels,
            unpriced=grouper.unpriced,
            estimated=any(usage.is_estimated for key in session_rows if (usage := self._in_period[key].usage)),
            missing_agents=sum(segment.missing_agents for segment in segments),
            excludes_all_sessions=not session_rows and any(summary.usage for summary in self.summaries),
            profiles=self._name_profiles({self._in_period[key].profile for key in session_rows} - {""}),
            read_errors=[
                f"{summary.session_id[:8]}: {summary.error_message}"
                for summary in self.summaries
                if summary.error_message
            ],
        )

    def _sum_quota_usage(self, session_rows: list[SessionRow]) -> QuotaUsage | None:
        query, converter = self._query, self.quota_converter
        if self.attribution is None:
            return None
        quota = QuotaUsage(query.quota_period or Unit.WEEK, self.attribution.read_weight)
        percent = sum_known(session_row.quota_percent for session_row in session_rows)
        if converter is None or (session_rows and percent is None):
            return quota
        covers_login = self._allocate_period is not None and not query.project
        periods = self.attribution.periods[quota.unit] if covers_login else []
        periods = [period for period in periods if converter.covers_period(period.resets_at)]
        steps = [step for period in periods for step in period.steps if step.at in query.period]
        external_uses = converter.list_external_uses(query.period)
        return replace(
            quota,
            percent=percent or 0.0,
            external_percent=sum((use.percent for use in external_uses), 0.0) if covers_login else None,
            estimated_percent=sum(session_row.estimated_percent for session_row in session_rows),
            uncounted_sessions=sum(session_row.quota_percent is None for session_row in session_rows),
            falls=tuple(step for step in steps if step.after < step.before),
            is_exhausted=any(step.after >= FULL_PERCENT for step in steps),
        )

    def _list_session_rows(self, segments: list[SelectedSegment], labels: dict[str, str]) -> dict[str, SessionRow]:
        """Return the sessions of `segments` by key, newest first."""
        usd_by_project: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        metered: dict[str, list[SelectedSegment]] = defaultdict(list)
        for segment in segments:
            usd_by_project[segment.session_key][segment.repository] += segment.usd
            if segment.quota_percent is not None:
                metered[segment.session_key].append(segment)
        session_rows = {}
        for key, summary in self._in_period.items():
            if (amounts := usd_by_project.get(key)) and summary.usage:
                project = max(amounts, key=amounts.__getitem__)
                session_rows[key] = SessionRow(
                    session_id=summary.session_id,
                    usd=sum(amounts.values()),
                    quota_percent=sum_known(segment.quota_percent for segment in metered[key]),
                    estimated_percent=sum((s.quota_percent or 0) * (s.estimated_share or 0) for s in metered[key]),
                    project=project,
                    project_label=labels[project],
                    read_name=partial(self._read_name, summary),
                    lacks_fixed_part=summary.usage.lacks_fixed_part,
                    lacks_calls=summary.usage.lacks_calls,
                    has_corrupt_lines=summary.usage.has_corrupt_lines,
                )
        return session_rows

    def _name_profiles(self, profiles: set[str]) -> list[str]:
        """Return nothing where every session is the current login's, or the query is of one session."""
        if profiles <= {self._login} or self._allocate_period is None:
            return []
        desktop = {profile for profile in profiles if is_desktop_profile(self._app_paths, profile)}
        return [*sorted(profiles - desktop), *(["the desktop app"] if desktop else [])]

    def _find_settings_directory(self) -> str:
        """Return the project's repository or, for a bare one, which has no settings file, its newest worktree."""
        project = self._query.project
        spans = [span for summary in self.summaries for span in summary.spans if span.matches_project(project)]
        repositories = sorted({span.repository for span in spans})
        if len(repositories) > 1:
            raise ProjectError(f"'{project}' names several projects: {', '.join(repositories)}. Give one path.")
        if not sanitize_local_path(repositories[0]):
            raise ProjectError(f"the settings of '{project}' are on a network path, which is never read.")
        is_bare = not os.path.isdir(os.path.join(repositories[0], ".git"))
        worktrees = (
            span.directory
            for span in spans
            if os.path.isfile(os.path.join(sanitize_local_path(span.directory), ".git"))
        )
        return next(worktrees, repositories[0]) if is_bare else repositories[0]


def _price_in_dollars(session: Session) -> Session:
    """Return `session` priced in dollars, as the index's rows are. The pane prices a subscriber's in percent."""
    if session.context.quota_use is None:
        return session
    if isinstance(session, SubagentSession):
        return SubagentSession(_price_in_dollars(session.parent), session.agent_id)
    return session.replace_context(replace(session.context, quota_use=None))
