"""Reads one session and returns its rows for the index. Reading it also brings its digest up to date."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from hashlib import blake2b

import msgspec
from msgspec.structs import astuple

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.limit import build_effective_window
from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.feeds.cost.allocation import allocate_session
from ctxlens_tui.feeds.cost.charges import CostSource, Segment
from ctxlens_tui.feeds.cost.client_totals import ClientTotals
from ctxlens_tui.feeds.cost.period import ALL_TIME, Period
from ctxlens_tui.feeds.cost.quota_input import build_quota_input, check_quota_use
from ctxlens_tui.feeds.discovery.catalog import SessionFiles
from ctxlens_tui.feeds.discovery.origin import read_origin
from ctxlens_tui.feeds.index.database import USD_PRICES, WEIGHTS, TableRows, encode_blob
from ctxlens_tui.feeds.index.summary import IndexRows, IndexTask, SessionSummary, UsageCoverage, get_time_zone
from ctxlens_tui.feeds.payload.fields import get_canonical_model_id, is_same_model
from ctxlens_tui.feeds.pricing import Prices, PriceSource
from ctxlens_tui.feeds.quota.weights import build_weights
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.session.session import Session, SessionContext
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.simulation.traces import SimulationInput, TraceBuilder
from ctxlens_tui.feeds.storage.files import read_signature
from ctxlens_tui.feeds.storage.paths import HASHED_STEM_PREFIX, AppPaths, normalize_directory, sanitize_local_path
from ctxlens_tui.feeds.timeline.shared_history import Lineage
from ctxlens_tui.feeds.timeline.timeline import build_conversations, build_lineage
from ctxlens_tui.feeds.timeline.totals import CostReconciler
from ctxlens_tui.feeds.transcript.records import NO_INDEX, SYSTEM_AND_TOOLS

SLICE_SECONDS = 0.05
MIN_TOKENS = 1e-6  # less is what rounding leaves of nothing


def read_session_rows(
    app_paths: AppPaths, task: IndexTask, prices: PriceSource, is_cancelled: Callable[[], bool] = bool
) -> IndexRows | None:
    """Return None if it was cancelled. A session that cannot be read gets a summary that says so."""
    listed = task.files
    try:
        context = SessionContext(shared_history=task.shared_history)
        session = Session(OpenSessionFiles(app_paths, listed.create_source(app_paths)), prices, context)
        while session.read_updates(SLICE_SECONDS):
            if is_cancelled():
                return None
        session.files.save_state()
        return build_session_rows(session, listed, task.period if task.with_usage else None)
    except Exception as error:
        summary = SessionSummary(
            listed.name, listed.name, listed.modified_at, error_message=f"cannot be read: {text.describe_error(error)}"
        )
        return IndexRows(
            summary, {"session": [(listed.name, 0, encode_blob(summary), encode_blob(Lineage()), None, None)]}
        )


def build_session_rows(session: Session, listed: SessionFiles, period: Period | None) -> IndexRows:
    """With a `period`, the rows include the usage in it and the simulation's input."""
    lineage, usage = build_lineage(session.log, session.parsed), SessionUsage(session) if period else None
    segments = usage.allocate(period) if usage and period else []
    summary = _summarize_session(session, listed, lineage, usage.describe_coverage(segments) if usage else None)
    simulation_input = encode_blob(usage.build_simulation_input()) if usage else None
    segments_by_id = {_hash_id((summary.key, number)): segment for number, segment in enumerate(segments)}
    quota_input = encode_blob(build_quota_input(session.timeline, segments_by_id)) if usage else None
    allocated_usd = sum(segment.usd for segment in segments)
    session_row = (
        summary.key,
        allocated_usd,
        encode_blob(summary),
        encode_blob(lineage),
        simulation_input,
        quota_input,
    )
    return IndexRows(summary, {"session": [session_row], **_convert_segments(summary, segments_by_id)})


class SessionUsage:
    """What one open session used, and the same requests as the simulator takes them."""

    def __init__(self, session: Session) -> None:
        self._session, self._conversations = session, build_conversations(session.timeline)
        checkpoints = CostReconciler(session.timeline, session.agent_costs).list_checkpoints()
        self._is_estimated, self._default_at = checkpoints[-1].cost.is_estimated, self._get_default_time()
        self._totals = ClientTotals(self._conversations, checkpoints, self._default_at)
        self._spans = session.files.list_project_spans()

    def allocate(self, period: Period = ALL_TIME) -> list[Segment]:
        return allocate_session(self._conversations, self._totals, self._spans, period, self._default_at)

    def describe_coverage(self, segments: list[Segment]) -> UsageCoverage:
        parsed, agents = self._session.parsed, self._conversations[1:]
        return UsageCoverage(
            time_zone=get_time_zone(),
            last_at=max((segment.last_at for segment in segments), default=0),
            is_estimated=self._is_estimated,
            lacks_fixed_part=not parsed.items or any(item.type is SYSTEM_AND_TOOLS for item in parsed.items),
            lacks_calls=any(not agent.timeline.parsed.items for agent in agents) or self._may_hide_uses(),
            has_corrupt_lines=bool(parsed.corrupt_lines or self._session.log.corrupt_lines),
            uses_quota=check_quota_use(self._session.timeline),
        )

    def build_simulation_input(self) -> SimulationInput:
        session = self._session
        limit = session.create_limit_finder(TimelineCursor(session.timeline, None)).limit
        window, model_window = build_effective_window(limit) if limit else None, limit.model_window if limit else None
        recorder = TraceBuilder(window, model_window, self._totals, self._default_at, session.files.profile)
        runs = [
            recorder.build_trace(conversation) for conversation in self._conversations if conversation.timeline.requests
        ]
        return SimulationInput(
            sanitize_local_path(self._spans[-1].directory),
            list(recorder.rate_indexes),
            runs,
            session.parsed.server_names,
        )

    def _may_hide_uses(self) -> bool:
        """An older digest records no uses, but shows traces of an MCP resource or prompt and of a forked skill."""
        parsed = self._session.parsed
        return self._session.files.transcript.is_outdated and (
            any(item.label.startswith("mcp resource") or item.skill.startswith("mcp__") for item in parsed.items)
            or any(not (agent.call or agent.workflow) for agent in parsed.agents.values())
        )

    def _get_default_time(self) -> float:
        """Bare payloads have no time but their file's."""
        signature = read_signature(self._session.source.feed) or read_signature(self._session.transcript_path)
        return self._session.get_last_activity() or (signature.modified_at if signature else 0)


def _summarize_session(
    session: Session, listed: SessionFiles, lineage: Lineage, usage: UsageCoverage | None
) -> SessionSummary:
    snapshot, files, prompt = build_snapshot(session, time.time()), session.files, session.find_first_prompt()
    sizes = tuple(request.used for request in snapshot.requests)
    active_at = session.get_last_activity() or listed.modified_at
    has_stand_in_id = session.source.session_id.startswith(HASHED_STEM_PREFIX)  # only its digest knows the real one
    return SessionSummary(
        key=listed.name,
        session_id=snapshot.session_id if has_stand_in_id else session.source.session_id,
        active_at=active_at,
        version="" if files.error_messages else listed.version,  # so that it is read again
        last_at=max([active_at, *lineage.request_times]),
        has_digest=bool(files.parsed.requests),
        usage=usage,
        shared_history=session.context.shared_history,
        name=snapshot.details.session_name,
        title_row=files.parsed.title_row,
        prompt_row=prompt.text_row if prompt else NO_INDEX,
        prompt_block=prompt.block if prompt else 0,
        project=normalize_directory(snapshot.project),
        spans=files.list_project_spans(),
        profile=files.profile,
        model=_find_main_model(snapshot),
        turn_count=len(snapshot.turns) if snapshot.turns or not sizes else None,
        used=snapshot.used,
        peak=max(sizes, default=None),
        window=snapshot.limit.window if snapshot.limit else None,
        compaction_count=len(snapshot.compactions),
        hit_ratio=snapshot.cache.hit_ratio,
        input_tokens=sum(sizes),
        miss_count=len(snapshot.cache.misses),
        missed_usd={total.causes: total.cost for total in snapshot.cache.by_cause if total.cost},
        cost_usd=snapshot.cost,
        cost_estimated=snapshot.cost_estimated,
        compaction_samples=session.list_compaction_samples(),
        origin=read_origin(session.source.feed or ""),
        error_message=session.get_read_error() or "; ".join(files.error_messages),
    )


def _find_main_model(snapshot: Snapshot) -> str:
    """Return the model that read the most tokens."""
    tokens_by_model: Counter[str] = Counter()
    for request in snapshot.requests:
        tokens_by_model[request.model] += request.used
    model = max(tokens_by_model, key=tokens_by_model.__getitem__, default="")
    return model if model and not is_same_model(model, snapshot.model) else snapshot.model


def _convert_segments(summary: SessionSummary, segments: dict[int, Segment]) -> TableRows:
    """Return the rows of `segments`, in the column order of database.TABLES."""
    rows: TableRows = {"rate": [], "price": [], "segment": [], "charge": []}
    source_ids: dict[CostSource, int] = {}
    first_directory = summary.spans[0].main_directory
    session_columns = (summary.key, summary.session_id, f"{first_directory}/" if first_directory else "")
    for segment_id, segment in segments.items():
        key, prices = segment.key, segment.key.prices or Prices()
        model = (key.prices and get_canonical_model_id(key.model)) or key.model
        rate_id = _hash_id((model, key.prices))
        rows["rate"].append((rate_id, model))
        rows["price"].append((rate_id, USD_PRICES, *astuple(prices)[:-1]))
        rows["price"].append((rate_id, WEIGHTS, *astuple(build_weights(key.prices, 1))[:-1]))
        rows["segment"].append(
            (
                *(segment_id, *session_columns, key.day, key.span.directory, key.span.repository, rate_id),
                *(key.cost_factor, key.branch, key.slash_command, key.agent_id, key.agent_type),
                *(segment.first_at, segment.last_at, *astuple(segment.usage)),
                *(segment.missed.write_5m, segment.missed.write_1h, segment.client_usd),
                *(
                    segment.unpriced_requests,
                    segment.unpriced_tokens,
                    segment.missing_agents,
                    "\n".join(sorted(segment.uses)),
                ),
            )
        )
        rows["charge"] += _convert_charges(segment_id, segment, source_ids)
    return rows | {"cost_source": [(source_id, *astuple(cost_source)) for cost_source, source_id in source_ids.items()]}


def _convert_charges(
    segment_id: int, segment: Segment, source_ids: dict[CostSource, int]
) -> Iterable[tuple[object, ...]]:
    for cost_source, source in segment.sources.items():
        usage = astuple(source.usage)
        if source.added_tokens or source.call_count or source.client_usd or max(map(abs, usage)) > MIN_TOKENS:
            source_id = source_ids.get(cost_source) or source_ids.setdefault(cost_source, _hash_id(cost_source))
            yield (
                segment_id,
                source_id,
                *usage,
                source.client_usd,
                source.added_tokens,
                source.call_count,
                source.request_index,
            )


def _hash_id(value: object) -> int:
    return int.from_bytes(blake2b(msgspec.msgpack.encode(value), digest_size=8).digest(), signed=True)
