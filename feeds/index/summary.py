"""The indexed summary of a session, and filtering, sorting and totalling such summaries."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.cost.period import ALL_TIME, Period
from ctxlens_tui.feeds.discovery.catalog import SessionFiles
from ctxlens_tui.feeds.discovery.origin import PayloadOrigin
from ctxlens_tui.feeds.discovery.running import RunningSession
from ctxlens_tui.feeds.readers.environment import ProjectSpan
from ctxlens_tui.feeds.readers.source import SessionStatus, get_running_status
from ctxlens_tui.feeds.simulation.overhead import CompactionSample
from ctxlens_tui.feeds.timeline.shared_history import NO_SHARED_HISTORY, SharedHistory
from ctxlens_tui.feeds.transcript.records import NO_INDEX


class UsageCoverage(Struct, kw_only=True):
    """How far a session's indexed usage reaches, and what it lacks."""

    time_zone: str  # that its days are in
    last_at: float
    is_estimated: bool
    lacks_fixed_part: bool  # its tools and system prompt are one item
    lacks_calls: bool  # it ran a subagent whose calls are not recorded
    has_corrupt_lines: bool
    uses_quota: bool | None  # whether it ran on a subscription; None if no status line saw a response


class SessionSummary(Struct, omit_defaults=True):
    key: str  # the stem of its files' names
    session_id: str
    active_at: float
    version: str = ""  # of the files that were read; empty until all of them are
    last_at: float = 0  # the time of its last request, including subagents'
    has_digest: bool = False
    usage: UsageCoverage | None = None  # None until a query needs its usage
    shared_history: SharedHistory = NO_SHARED_HISTORY  # that it was computed with
    status: SessionStatus = SessionStatus.ENDED
    name: str = ""
    title_row: int = NO_INDEX  # titles and prompts are conversation text, so only their offsets are stored
    prompt_row: int = NO_INDEX
    prompt_block: int = 0
    project: str = ""
    project_label: str = ""  # its last components, enough to tell it from the other sessions' directories
    spans: list[ProjectSpan] = []
    profile: str = ""
    model: str = ""
    turn_count: int | None = None
    used: int | None = None
    peak: int | None = None
    window: int | None = None
    compaction_count: int | None = None
    hit_ratio: float | None = None
    input_tokens: int = 0
    miss_count: int | None = None
    missed_usd: dict[tuple[str, ...], float] = {}  # by causes
    cost_usd: float | None = None
    cost_estimated: bool = False
    quota_percent: float | None = None  # not stored: the browser adds it for a subscriber
    estimated_percent: float = 0
    running: RunningSession | None = None  # not stored: `merge_running` adds it
    compaction_samples: list[CompactionSample] = []
    origin: PayloadOrigin | None = None
    error_message: str = ""

    @property
    def repository(self) -> str:
        return self.spans[-1].repository if self.spans else ""

    def matches_project(self, project: str) -> bool:
        """Return whether any part of the session is in `project`. An empty `project` matches all."""
        return not project or any(span.matches_project(project) for span in self.spans)

    @property
    def peak_percent(self) -> int | None:
        return min(100, text.compute_percent(self.peak, self.window)) if self.peak and self.window else None


class IndexTask(Struct):
    """A session to read into the index."""

    files: SessionFiles
    shared_history: SharedHistory
    with_usage: bool
    period: Period = ALL_TIME


class IndexRows(Struct):
    summary: SessionSummary
    tables: dict[str, list[tuple[object, ...]]]


class SummaryTotals(Struct):
    session_count: int
    cost_usd: float | None
    cost_estimated: bool
    quota_percent: float
    estimated_percent: float
    hit_ratio: float | None
    missed_usd: dict[tuple[str, ...], float]


SORT_KEYS: frozendict[str, Callable[[SessionSummary], Any]] = frozendict(
    {
        "recent": lambda summary: (list(SessionStatus).index(summary.status), -summary.active_at),
        "cost": lambda summary: (-(summary.quota_percent or 0), -(summary.cost_usd or 0)),
        "fill": lambda summary: -(summary.peak_percent or 0),
        "misses": lambda summary: -(summary.miss_count or 0),
        "turns": lambda summary: -(summary.turn_count or 0),
        "project": lambda summary: (text.get_base_name(summary.project).casefold(), -summary.active_at),
    }
)


def get_time_zone() -> str:
    return f"{time.tzname} {time.timezone} {time.altzone}"


def merge_running(summaries: list[SessionSummary], running: list[RunningSession], now: float) -> list[SessionSummary]:
    """Return a summary for each of `running`, even if it has no file yet, followed by the other `summaries`."""
    running_ids = {session.session_id for session in running}
    # An archived digest has its session's id, and is listed after it.
    by_id = {summary.session_id: summary for summary in reversed(summaries) if summary.session_id in running_ids}
    merged = [_add_running(by_id.get(session.session_id), session, now) for session in running]
    return merged + [summary for summary in summaries if by_id.get(summary.session_id) is not summary]


def _add_running(summary: SessionSummary | None, session: RunningSession, now: float) -> SessionSummary:
    summary = summary or SessionSummary(session.session_id, session.session_id, session.since or now)
    if not summary.spans and session.project:
        span = ProjectSpan(session.project, session.project, "", -inf)
        summary = replace(
            summary, project=session.project, project_label=text.get_base_name(session.project), spans=[span]
        )
    status, name = get_running_status(now, summary.active_at), session.name or summary.name
    return replace(summary, status=status, name=name, running=replace(session, name=name))


def select_summaries(
    summaries: Iterable[SessionSummary], search: str = "", project: str = "", order: str | None = "recent"
) -> list[SessionSummary]:
    """Return the summaries in `project` that contain every term of `search`, sorted by the key `order`, if any."""

    def is_match(summary: SessionSummary) -> bool:
        fields = f"{summary.name} {summary.project} {summary.model} {summary.session_id} {summary.status}".casefold()
        return summary.matches_project(project) and all(term in fields for term in search.casefold().split())

    matches = list(filter(is_match, summaries))
    return sorted(matches, key=SORT_KEYS[order]) if order else matches


def sum_summaries(summaries: list[SessionSummary]) -> SummaryTotals:
    costs = [summary.cost_usd for summary in summaries if summary.cost_usd is not None]
    missed: Counter[tuple[str, ...]] = Counter()
    for summary in summaries:
        missed.update(summary.missed_usd)
    return SummaryTotals(
        session_count=len(summaries),
        cost_usd=sum(costs) if costs else None,
        cost_estimated=len(costs) < len(summaries) or any(summary.cost_estimated for summary in summaries),
        quota_percent=sum(summary.quota_percent or 0 for summary in summaries),
        estimated_percent=sum(summary.estimated_percent for summary in summaries),
        hit_ratio=_compute_hit_ratio(summaries),
        missed_usd=dict(missed.most_common()),
    )


def _compute_hit_ratio(summaries: list[SessionSummary]) -> float | None:
    cached = [summary for summary in summaries if summary.hit_ratio is not None]
    tokens = sum(summary.input_tokens for summary in cached)
    return sum((summary.hit_ratio or 0) * summary.input_tokens for summary in cached) / tokens if tokens else None
