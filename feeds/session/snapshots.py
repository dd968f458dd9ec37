"""Builds the snapshot of a session at one moment. Each snapshot is constructed once, and never changed."""

from collections.abc import Iterator
from math import inf

from msgspec import Struct

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.analysis.cache import compute_action_costs, compute_cache_state
from ctxlens_tui.feeds.analysis.contents import WindowContents, collect_findings, compute_compaction_effect
from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.limit import build_effective_window
from ctxlens_tui.feeds.analysis.outline import Outline, OutlineBuilder, OutlineQuery, OutlineRow
from ctxlens_tui.feeds.analysis.quotas import add_forecast, extract_quotas
from ctxlens_tui.feeds.analysis.snapshot import (
    DEFAULT_SNAPSHOT_OPTIONS,
    CacheState,
    Category,
    CompactionEffect,
    CountSource,
    Finding,
    Growth,
    Headroom,
    KindShare,
    Limit,
    Note,
    NoteKind,
    Quota,
    QuotaTotal,
    SessionDetails,
    Snapshot,
    SnapshotOptions,
    Subagent,
    WindowItem,
)
from ctxlens_tui.feeds.analysis.subagents import SubagentListBuilder
from ctxlens_tui.feeds.analysis.turns import (
    TurnDetails,
    build_turns,
    build_window_history,
    compute_growth,
    compute_headroom,
)
from ctxlens_tui.feeds.payload.turns import GrowthTrend
from ctxlens_tui.feeds.payload.window import URGENCY_LOW, WindowUsage, parse_client_version
from ctxlens_tui.feeds.pricing import NoPrices, Unit
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.readers.source import SessionSource, SessionStatus
from ctxlens_tui.feeds.session.session import Session, SubagentSession
from ctxlens_tui.feeds.simulation.overhead import ActionCosts, estimate_overhead
from ctxlens_tui.feeds.simulation.traces import FIRST_CLIENT_WITH_IDLE_COMPACTION
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.storage.files import read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.timeline.quota_prices import is_sum_estimated
from ctxlens_tui.feeds.timeline.totals import CostReconciler
from ctxlens_tui.feeds.transcript.masking import mask_secrets

LARGEST_ITEM_COUNT = 24


class ContentFigures(Struct, frozen=True, kw_only=True):
    """The fields of a snapshot that describe what the window holds."""

    categories: tuple[Category, ...] = ()
    counted: CountSource | None = None
    compaction_effect: CompactionEffect | None = None
    kinds: tuple[KindShare, ...] = ()
    items: tuple[WindowItem, ...] | None = None
    findings: tuple[Finding, ...] = ()
    largest: OutlineRow | None = None
    largest_items: tuple[OutlineRow, ...] = ()
    outline: Outline | None = None


class SessionCost(Struct, frozen=True):
    amount: float  # in the timeline's unit
    is_estimated: bool


def build_snapshot(
    session: Session,
    now: float,
    cursor_index: int | None = None,
    options: SnapshotOptions = DEFAULT_SNAPSHOT_OPTIONS,
    faults: tuple[str, ...] = (),
) -> Snapshot:
    """Return `session` at the request `cursor_index`, or at `now`. `faults` are added to its notes."""
    cursor = TimelineCursor(session.timeline, cursor_index)
    status = session.get_status(now)
    identity = session.get_identity()
    limits, agent_costs, cache = session.create_limit_finder(cursor), session.agent_costs, compute_cache_state(cursor)
    cost, scale = _compute_session_cost(session, cursor), session.context.scale
    subagents = SubagentListBuilder(
        cursor, limits, agent_costs, has_session_ended=status == SessionStatus.ENDED
    ).list_subagents(session.read_agent_task)
    record, details = _read_payload(session, cursor)
    version = values.parse_string(record and record.payload.get("version")) or session.parsed.version
    trend, window_usage = _get_trend(cursor), _compute_window_usage(cursor, limits.limit)
    history = build_window_history(cursor, session.kind_totals) if options.with_history else None
    all_requests = cursor.timeline.requests
    turn_details = (
        TurnDetails(history, session.prompts, session.text_loader.load_prompt_preview)
        if history and options.with_turn_details
        else None
    )
    turns = build_turns(all_requests, cursor.tip, agent_costs, cursor.until_time, turn_details)
    all_turns = build_turns(all_requests, all_requests[-1], agent_costs, details=turn_details) if cursor.is_past else ()
    contents = _describe_contents(session, cursor, options, has_ended=status == SessionStatus.ENDED)
    return Snapshot(
        session_id=identity.session_id,
        parent_id=identity.parent_id,
        name=details.session_name or identity.name,
        project=_get_directory(session, cursor),
        model=limits.model,
        version=version,
        status=status,
        client_state=None if identity.parent_id else session.context.client_state,
        has_subscription=_has_subscription(session, record),
        unit=cursor.timeline.unit,
        cost_per_usd=scale.get_interval(inf).factor if scale else 1,
        cost=cost.amount if cost else None,
        quota_total=_compute_quota_total(session, cursor),
        cost_estimated=cost.is_estimated if cost else False,
        elapsed_seconds=_get_elapsed_seconds(cursor) if details.wall_seconds is None else details.wall_seconds,
        notes=tuple(_list_notes(session, cursor, cost, subagents, window_usage, limits.limit, faults)),
        cursor_index=cursor.request_index,
        at=cursor.requests[-1].at if cursor.requests else None,
        requests=cursor.requests,
        total_request_count=len(all_requests),
        wait_reason=cursor.wait_reason,
        used=cursor.used,
        percent=window_usage.percent if window_usage else None,
        limit=limits.limit,
        overflows=window_usage.overflows if window_usage else False,
        urgency=window_usage.urgency if window_usage else URGENCY_LOW,
        growth=compute_growth(cursor.requests, cursor.tip) if cursor.tip and trend else Growth(),
        headroom=compute_headroom(window_usage, trend, _compute_percent_left(cursor, limits.limit))
        if window_usage
        else Headroom(),
        turns=turns,
        later_turns=all_turns[len(turns) :],
        has_turn_details=turn_details is not None,
        compactions=(
            *[compaction for request in cursor.requests for compaction in request.compactions],
            *cursor.pending_compactions,
        ),
        compaction_effect=contents.compaction_effect,
        categories=contents.categories,
        count_source=contents.counted,
        largest_new_item=contents.largest,
        items=contents.items,
        findings=contents.findings,
        kinds=contents.kinds,
        history=history,
        largest_items=contents.largest_items,
        outline=contents.outline,
        cache=cache,
        action_costs=_compute_choices(session, cursor, cache, limits.limit, version),
        subagents=subagents,
        quotas=_get_quotas(session, cursor, record, now),
        details=details,
    )


class Preview:
    """The present reading alone, from the ends of a session's files, to show while the rest is read."""

    def __init__(self, app_paths: AppPaths, source: SessionSource, now: float) -> None:
        session = Session(OpenSessionFiles(app_paths, source, preview=True), NoPrices())
        if not source.agent:
            session.files.read_preview()
        self._partial = Snapshot() if source.agent else build_snapshot(session, now)
        self._has_feed = bool(session.log.samples)

    def build_snapshot(self, read_fraction: float) -> Snapshot:
        partial = self._partial
        return Snapshot(
            load_progress=read_fraction,
            session_id=partial.session_id,
            name=partial.details.session_name,
            project=partial.project,
            model=partial.model,
            status=partial.status,
            used=partial.used,
            percent=partial.percent if self._has_feed else None,
            limit=partial.limit if self._has_feed else None,
        )


def _compute_session_cost(session: Session, cursor: TimelineCursor) -> SessionCost | None:
    """Return the cost up to `cursor`, or None if it is unknown. Claude Code's own totals count only in dollars."""
    timeline, last_index, until_time = cursor.timeline, len(cursor.requests) - 1, cursor.until_time
    if timeline.unit is Unit.USD:
        reconciler = CostReconciler(timeline, session.agent_costs)
        cost = reconciler.compute_session_cost(last_index, until_time, cursor.until_offset)
        return SessionCost(cost.usd, cost.is_estimated) if cost else None
    if not cursor.requests:
        return None
    totals = cursor.requests[-1].totals
    is_incomplete = not timeline.parsed.requests or totals.unpriced_count > 0  # the feed alone omits requests
    amount = totals.spent_cost + session.agent_costs.sum_all_agents(until_time)
    return SessionCost(amount, is_incomplete or is_sum_estimated(cursor.requests))


def _compute_quota_total(session: Session, cursor: TimelineCursor) -> QuotaTotal | None:
    """Return the main conversation's total as the usage report has it, plus the requests that are not yet indexed."""
    use = session.context.quota_use
    if use is None or not cursor.requests or isinstance(session, SubagentSession):
        return None
    since, until, agent_costs = min(use.indexed_until, cursor.until_time), cursor.until_time, session.agent_costs
    unindexed_cost = agent_costs.sum_all_agents(until) - agent_costs.sum_all_agents(since)
    unindexed_cost += sum(
        request.cost or 0 for request in cursor.requests if (request.at or 0) > since and not request.is_copy
    )
    return QuotaTotal(use.compute_total(until, unindexed_cost), use.total_scale.unit)


def _has_subscription(session: Session, record: FeedRecord | None) -> bool:
    """Return whether the login has a current quota, or the payload `record` has one whose period may have ended."""
    recorded_names = values.parse_dict(record.payload.get("rate_limits")) if record else {}
    names = [*(quota.name for quota in session.context.quotas), *recorded_names]
    return not session.source.is_external and (Unit.FIVE_HOURS in names or Unit.WEEK in names)


def _read_payload(session: Session, cursor: TimelineCursor) -> tuple[FeedRecord | None, SessionDetails]:
    """Read the payload of the moment shown back from the feed."""
    record = session.files.feed.read_record_at(cursor.payload_snapshot.offset) if cursor.payload_snapshot else None
    feed = session.source.feed if record else ""
    return record, _parse_details(record.payload if record else {}, session.transcript_path, feed or "")


def _get_trend(cursor: TimelineCursor) -> GrowthTrend | None:
    """There is none after a rewind to a request that neither file shows."""
    return cursor.tip.trend if cursor.tip and cursor.used == cursor.tip.used else None


def _compute_window_usage(cursor: TimelineCursor, limit: Limit | None) -> WindowUsage | None:
    if cursor.tip is None or cursor.used is None:
        return None
    return WindowUsage(
        cursor.used, build_effective_window(limit) if limit else None, cursor.reported_percent, _get_trend(cursor)
    )


def _compute_percent_left(cursor: TimelineCursor, limit: Limit | None) -> int | None:
    """Return Claude Code's "% until auto-compact", which is relative to the limit and counts the last response."""
    if not (limit and limit.compacts and cursor.tip and cursor.used) or cursor.used > limit.window:
        return None
    return text.compute_percent(max(0, limit.tokens - cursor.used - cursor.tip.usage.output), limit.tokens)


def _get_directory(session: Session, cursor: TimelineCursor) -> str:
    """Return the working directory at the request shown."""
    parsed = session.parsed
    if not parsed.relocations:
        return session.log.project or parsed.project
    request = cursor.timeline.find_last_record_index(cursor.requests[-1]) if cursor.is_past else len(parsed.requests)
    return next((move.directory for move in reversed(parsed.relocations) if move.request <= request), parsed.project)


def _get_elapsed_seconds(cursor: TimelineCursor) -> float | None:
    first_at, last_at = (cursor.requests[0].at, cursor.requests[-1].at) if cursor.requests else (None, None)
    return last_at - first_at if first_at and last_at else None


def _get_quotas(session: Session, cursor: TimelineCursor, record: FeedRecord | None, now: float) -> tuple[Quota, ...]:
    """Someone else's feed, and a moment in the past, keep the quotas that were recorded with them."""
    if session.context.quotas and not (session.source.is_external or cursor.is_past):
        return session.context.quotas
    at = (cursor.requests[-1].at or now) if cursor.is_past else now
    return tuple(add_forecast(quota, at) for quota in extract_quotas(record.payload, record.at, at)) if record else ()


def _compute_choices(
    session: Session, cursor: TimelineCursor, cache: CacheState, limit: Limit | None, version: str
) -> ActionCosts | None:
    overhead = estimate_overhead([*session.context.compaction_samples, *session.list_compaction_samples(cursor)])
    can_idle = (limit is None or limit.compacts) and parse_client_version(version) >= FIRST_CLIENT_WITH_IDLE_COMPACTION
    return compute_action_costs(
        cursor, cache, overhead, allows_idle_compaction=can_idle and session.allows_idle_compaction()
    )


def _describe_contents(
    session: Session, cursor: TimelineCursor, options: SnapshotOptions, *, has_ended: bool
) -> ContentFigures:
    if not (cursor.tip and cursor.used):
        return ContentFigures(
            items=() if options.with_items else None,
            outline=Outline(options.outline_query) if options.outline_query else None,
        )
    contents = WindowContents(cursor.timeline, cursor.tip, cursor.used, session.text_loader.load_full_label)
    outliner = OutlineBuilder(
        cursor.timeline, cursor.tip, session.text_loader.load_distinct_label, options.outline_query or OutlineQuery()
    )
    members = outliner.build_entries(contents.window) if options.with_history or options.outline_query else []
    added = outliner.build_entries(contents.get_turn_additions()) if options.with_history else []
    has_findings = options.with_items or options.outline_query or (has_ended and options.with_history)
    return ContentFigures(
        categories=contents.list_categories(),
        counted=contents.count_source,
        compaction_effect=compute_compaction_effect(cursor.timeline, cursor.tip),
        kinds=contents.list_kinds() if options.with_items or options.with_history else (),
        items=contents.list_items() if options.with_items else None,
        findings=collect_findings(cursor.timeline.parsed, contents.window) if has_findings else (),
        largest=next(iter(outliner.list_largest_messages(added, 1)), None),
        largest_items=outliner.list_largest_messages(members, LARGEST_ITEM_COUNT) if options.with_history else (),
        outline=outliner.build_outline(members, contents.list_unrecorded_rows()) if options.outline_query else None,
    )


def _list_notes(
    session: Session,
    cursor: TimelineCursor,
    cost: SessionCost | None,
    subagents: tuple[Subagent, ...],
    window_usage: WindowUsage | None,
    limit: Limit | None,
    faults: tuple[str, ...],
) -> Iterator[Note]:
    files = session.files
    yield from (Note(NoteKind.FAULT, fault) for fault in files.error_messages)
    yield from _list_cost_notes(cursor, cost)
    missing_count = sum(agent.is_cost_missing and agent.status != "running" for agent in subagents)
    if missing_count and files.parsed.requests:
        yield Note(NoteKind.AGENT_COST_MISSING, count=missing_count)
    if window_usage and window_usage.overflows and limit:
        yield Note(NoteKind.OVERFLOW, count=limit.window)
    if cursor.requests:
        yield from _list_source_notes(session, limit)
    yield from _list_skipped_line_notes(files)
    yield from (Note(NoteKind.FAULT, fault) for fault in faults)


def _list_cost_notes(cursor: TimelineCursor, cost: SessionCost | None) -> Iterator[Note]:
    if cursor.requests and cursor.requests[0].is_copy:
        yield Note(NoteKind.COPIED_REQUESTS, count=sum(request.is_copy for request in cursor.requests))
    has_unpriced = cost and cursor.requests and cursor.requests[-1].totals.unpriced_count
    if has_unpriced and (
        models := {request.unpriced_model for request in cursor.requests if not request.is_copy} - {""}
    ):
        yield Note(NoteKind.UNPRICED, ", ".join(sorted(models)))


def _list_source_notes(session: Session, limit: Limit | None) -> Iterator[Note]:
    files = session.files
    if files.source.archive_path:
        yield Note(NoteKind.ARCHIVED_DIGEST)
    elif read_signature(session.transcript_path) is None:
        yield Note(NoteKind.TRANSCRIPT_DELETED if files.parsed.requests else NoteKind.NO_TRANSCRIPT)
    if not files.log.window_configs:
        yield Note(NoteKind.WINDOW_ASSUMED if limit else NoteKind.WINDOW_UNKNOWN)


def _list_skipped_line_notes(files: OpenSessionFiles) -> Iterator[Note]:
    for name, count in (("feed", files.log.corrupt_lines), ("transcript", files.parsed.corrupt_lines)):
        if count:
            yield Note(NoteKind.CORRUPT_LINES, name, count)
    if files.log.other_sessions:
        yield Note(NoteKind.OTHER_SESSIONS, count=len(files.log.other_sessions))


def _parse_details(payload: values.JsonDict, transcript: str, feed: str) -> SessionDetails:
    def get_field(group: str, name: str) -> object:
        return values.parse_dict(payload.get(group)).get(name)

    return SessionDetails(
        session_name=mask_secrets(values.parse_string(payload.get("session_name"))),
        wall_seconds=_parse_duration(get_field("cost", "total_duration_ms")),
        api_seconds=_parse_duration(get_field("cost", "total_api_duration_ms")),
        lines_added=values.parse_count(get_field("cost", "total_lines_added")),
        lines_removed=values.parse_count(get_field("cost", "total_lines_removed")),
        effort=values.parse_string(get_field("effort", "level")),
        thinking=_parse_flag(get_field("thinking", "enabled")),
        fast_mode=_parse_flag(payload.get("fast_mode")),
        output_style=values.parse_string(get_field("output_style", "name")),
        agent=values.parse_string(get_field("agent", "name")) or values.parse_string(payload.get("agent_type")),
        worktree=values.parse_string(get_field("worktree", "name"))
        or values.parse_string(get_field("workspace", "git_worktree")),
        branch=values.parse_string(get_field("worktree", "branch")),
        pull_request=values.parse_count(get_field("pr", "number")),
        review_state=values.parse_string(get_field("pr", "review_state")),
        pull_request_url=values.parse_string(get_field("pr", "url")),
        transcript_path=transcript,
        feed_path=feed,
    )


def _parse_duration(milliseconds: object) -> float | None:
    number = values.parse_number(milliseconds)
    return None if number is None else number / 1000


def _parse_flag(value: object) -> bool | None:
    return value if isinstance(value, bool) else None
