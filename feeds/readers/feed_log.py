"""Reads a feed incrementally into a `FeedLog`: its requests, cost readings, subagent ticks and latest state.

The records are cached, so a field's `name` is a key of the cache format.
"""

from msgspec import Struct, field
from msgspec.structs import replace

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.payload import turns
from ctxlens_tui.feeds.payload.fields import parse_subagent_tasks
from ctxlens_tui.feeds.payload.state import AWAITING_FIRST_RESPONSE, PayloadState
from ctxlens_tui.feeds.payload.window import WindowConfig
from ctxlens_tui.feeds.readers.quota_log import QuotaLog
from ctxlens_tui.feeds.storage import feed_format, tail
from ctxlens_tui.feeds.storage.cache import CacheFile
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.storage.files import FileSignature, read_signature
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.storage.typed_cache import TypedCache
from ctxlens_tui.feeds.transcript.records import NO_INDEX, TTL_SECONDS, RequestRecord
from ctxlens_tui.feeds.transcript.schema import is_blank

REORDERING_WINDOW = 4  # how many recent readings an out-of-order payload is compared with


class CostReading(Struct, array_like=True, frozen=True, gc=False):
    """Claude Code's cumulative cost, as reported by one payload. Each process has its own total."""

    offset: int
    sample_index: int  # the index of the latest sample at that offset
    at: float | None
    process: str
    usd: float
    cumulative_increase_usd: float  # the sum of all processes' increases so far, excluding each one's initial total
    is_first: bool  # whether this is the first reading of its process


class CostLog(Struct):
    """The cost readings of a feed, in order."""

    readings: list[CostReading] = field(default_factory=list, name="all")
    first_reading_indices: list[int] = field(default_factory=list, name="openings")  # one per process
    latest_usd_by_process: dict[str, float] = field(default_factory=dict, name="latest")

    def add_reading(self, offset: int, sample_index: int, at: float | None, process: str, usd: float) -> None:
        """Append a reading of `usd` from `process`, unless it is a duplicate."""
        previous_usd = self.latest_usd_by_process.get(process)
        if previous_usd is None:
            self.first_reading_indices.append(len(self.readings))
        elif self._is_duplicate(sample_index, process, usd, previous_usd):
            return
        if previous_usd is None:
            increase = 0.0
        elif usd >= previous_usd:
            increase = usd - previous_usd
        else:  # a lower total means that the counter was reset
            increase = usd
        cumulative_increase = increase + (self.readings[-1].cumulative_increase_usd if self.readings else 0)
        self.readings.append(
            CostReading(offset, sample_index, at, process, usd, cumulative_increase, previous_usd is None)
        )
        self.latest_usd_by_process[process] = usd

    def _is_duplicate(self, sample_index: int, process: str, usd: float, previous_usd: float) -> bool:
        """Return whether the reading repeats the previous one, or is a recent one delivered out of order."""
        if usd == previous_usd:
            return sample_index == self.readings[-1].sample_index
        recent = self.readings[-REORDERING_WINDOW:]
        return 0 < usd < previous_usd and any(reading.usd == usd and reading.process == process for reading in recent)


class PayloadSnapshot(Struct, array_like=True, frozen=True, gc=False):
    """The `PayloadState` after one payload."""

    offset: int  # of the feed record, from which the other payload fields are read on demand
    config_index: int  # an index into FeedLog.window_configs
    min_window: float
    max_window: float
    percent: int | None
    requests: int
    hit_ratio: float | None
    expires_at: float | None
    warm: bool | None


class ReportedMisses(Struct, array_like=True):
    """The cache misses that Claude Code counted between two payloads."""

    count: int
    tokens: int | None
    causes: dict[str, int]
    last_causes: tuple[str, ...]
    last_at: float | None
    last_changed: dict[str, str]


class Sample(Struct, array_like=True, gc=False):
    """A request observed in a payload."""

    request: RequestRecord
    snapshot: PayloadSnapshot
    in_turn: bool  # old clients do not report a request's turn
    request_count_delta: int | None = (
        None  # the increase of the request counter, or None if the payload has no counters
    )
    reported_misses: tuple[ReportedMisses, ...] = ()


class Tick(Struct, array_like=True, frozen=True, gc=False):
    """A subagent's status and token count in one feed record."""

    offset: int
    status: str
    tokens: int | None


class TaskLog(Struct, array_like=True):
    """The history of one subagent."""

    kind: str = ""
    task: str = ""
    model: str = ""
    window: int | None = None
    ticks: list[Tick] = []  # one per change of status or tokens


class FeedLog(Struct):
    session_id: str = ""
    transcript: str = ""
    project: str = ""
    process: str = ""
    window_configs: list[WindowConfig] = field(default_factory=list, name="setups")
    samples: list[Sample] = []
    tasks: dict[str, TaskLog] = {}
    # The samples that a later tick identified as responses to a subagent's result.
    return_sample_indices: list[int] = field(default_factory=list, name="returns")
    cost_log: CostLog = field(default_factory=CostLog, name="tallies")
    quota_log: QuotaLog = field(default_factory=QuotaLog)
    includes_start: bool = field(default=False, name="saw_start")  # samples[0] is the first request
    written_at: float | None = None
    active_at: float | None = None
    corrupt_lines: int = 0
    other_sessions: set[str] = set()

    # The state since the last sample.
    latest: PayloadSnapshot | None = None
    waiting: str = AWAITING_FIRST_RESPONSE
    compacted: bool = False
    rewound_to: int | None = None
    prompt: str = ""
    # Maps a miss cause to the current value of the setting whose change would trigger it.
    cache_settings: dict[str, str] = field(default_factory=dict, name="switches")


MIN_UNSAVED_BYTES = 2**20


class FeedLogBuilder:
    """Folds feed records into `state`, and records the resulting events in `log`."""

    def __init__(self, log: FeedLog, state: PayloadState) -> None:
        self.log, self.state = log, state

    def add_lines(self, lines: list[bytes], offset: int) -> None:
        """Parse complete `lines`, the first of which starts at byte `offset`. Raise NewerFormatError."""
        log = self.log
        for line in lines:
            record = feed_format.decode_record(line)
            if record is None:
                if not is_blank(line):
                    log.corrupt_lines += 1
            elif log.session_id and record.session_id != log.session_id:
                log.other_sessions.add(record.session_id)
            elif record.has_reading:
                self._add_status_record(record, offset)
            elif record.kind == feed_format.ENGINE_KIND:
                self._add_engine_record(record)
            else:
                self._add_tick_record(record, offset)
            offset += len(line) + 1

    def _add_status_record(self, record: FeedRecord, offset: int) -> None:
        log = self.log
        events = self.state.apply_record(record)
        self._update_session_fields(record)
        log.latest = snapshot = self._build_snapshot(offset)
        sample_count = len(log.samples)
        for event in events:
            self._apply_event(event, record, snapshot)
        log.quota_log.add_record(record, sample_count if len(log.samples) > sample_count else NO_INDEX)
        if log.samples:
            self._update_sample(log.samples[-1], record, snapshot)
        if (
            usd := values.parse_number(values.parse_dict(record.payload.get("cost")).get("total_cost_usd"))
        ) is not None:
            log.cost_log.add_reading(offset, len(log.samples) - 1, record.at, log.process, usd)

    def _add_engine_record(self, record: FeedRecord) -> None:
        """Update the window configuration.

        The record is written at the end of a turn, so it also applies to the last sample.
        """
        log = self.log
        self.state.apply_record(record)
        if log.latest:
            previous_index, config_index = log.latest.config_index, self._register_window_config()
            log.latest = replace(log.latest, config_index=config_index)
            if log.samples and log.samples[-1].snapshot.config_index == previous_index:
                log.samples[-1].snapshot = replace(log.samples[-1].snapshot, config_index=config_index)

    def _register_window_config(self) -> int:
        """Append the current window configuration to the log if it has changed, and return its index."""
        configs = self.log.window_configs
        if configs[-1:] != [self.state.window_config]:
            configs.append(self.state.window_config)
        return len(configs) - 1

    def _update_session_fields(self, record: FeedRecord) -> None:
        log = self.log
        log.session_id = log.session_id or record.session_id
        log.transcript = values.parse_string(record.payload.get("transcript_path")) or log.transcript
        log.project, log.process = log.project or record.project, values.parse_string(record.env.get("CLAUDE_PID"))
        log.written_at, log.waiting = record.at, self.state.wait_reason
        log.active_at = log.active_at if log.latest else record.at
        log.includes_start = log.includes_start or log.waiting == AWAITING_FIRST_RESPONSE

    def _build_snapshot(self, offset: int) -> PayloadSnapshot:
        state = self.state
        totals = state.counters.compute_totals()
        return PayloadSnapshot(
            offset=offset,
            config_index=self._register_window_config(),
            min_window=state.bounds.low,
            max_window=state.bounds.high,
            percent=state.percent,
            requests=totals.requests,
            hit_ratio=totals.hit_ratio,
            expires_at=state.expires_at,
            warm=state.warm,
        )

    def _apply_event(self, event: turns.PayloadEvent, record: FeedRecord, snapshot: PayloadSnapshot) -> None:
        log = self.log
        match event:
            case turns.CompactionEvent():
                log.compacted = True
            case turns.ResponseEvent():
                log.samples.append(Sample(self._build_request(event, record), snapshot, event.in_turn))
                log.compacted, log.rewound_to, log.active_at = False, None, record.at
            case turns.RewindEvent():
                log.compacted, log.rewound_to, log.active_at = False, event.used, record.at
            case turns.CounterEvent() if log.samples:
                _apply_counters(log.samples[-1], event, is_new=log.samples[-1].snapshot is snapshot)
            case turns.CacheMissEvent() if log.samples:
                misses = _parse_reported_misses(event, values.parse_dict(record.payload.get("prompt_cache")))
                log.samples[-1].reported_misses += (misses,)

    def _build_request(self, event: turns.ResponseEvent, record: FeedRecord) -> RequestRecord:
        log, usage, payload = self.log, event.usage, record.payload
        ttl = values.parse_string(values.parse_dict(payload.get("prompt_cache")).get("ttl"))
        previous_settings, log.cache_settings = log.cache_settings, _parse_cache_settings(payload)
        log.prompt = values.parse_string(payload.get("prompt_id")) or log.prompt
        return RequestRecord(
            id="",
            at=_estimate_request_time(self.state.expires_at, ttl, record.at),
            model=self.state.window_config.model,
            uncached=usage.uncached,
            written=usage.written,
            read=usage.read,
            output=usage.output,
            ttl=ttl,
            fast=payload.get("fast_mode") is True,
            previous_index=event.previous_index,
            opens_turn=event.opens_turn,
            starts_window=log.compacted,
            is_expected_rebuild=log.compacted,
            change_descriptions=_describe_setting_changes(previous_settings, log.cache_settings) or None,
        )

    def _update_sample(self, sample: Sample, record: FeedRecord, snapshot: PayloadSnapshot) -> None:
        """Update `sample` from a later payload for the same request and prompt."""
        usage = self.state.usage
        if usage is None or self.state.used != sample.request.used:
            return
        if usage.output > sample.request.output:
            sample.request.output, self.log.active_at = usage.output, record.at
        is_same_prompt = values.parse_string(record.payload.get("prompt_id")) == self.log.prompt
        if is_same_prompt and snapshot.config_index == sample.snapshot.config_index and snapshot.warm is not False:
            sample.snapshot = snapshot

    def _add_tick_record(self, record: FeedRecord, offset: int) -> None:
        self.log.written_at = record.at
        for event in self.state.apply_record(record):
            if isinstance(event, turns.SubagentReturnEvent):
                self.log.samples[event.response_index].request.is_return = True
                self.log.return_sample_indices.append(event.response_index)
        for task in parse_subagent_tasks(record.payload):
            task_log = self.log.tasks.setdefault(task.id, TaskLog())
            task_log.kind, task_log.task = task.kind or task.name or task_log.kind, task.description or task_log.task
            task_log.model, task_log.window = task.model or task_log.model, task.window or task_log.window
            ticks = task_log.ticks
            if not ticks or (ticks[-1].status, ticks[-1].tokens) != (task.status, task.tokens):
                ticks.append(Tick(offset, task.status, task.tokens))
                self.log.active_at = record.at


class FeedCheckpoint(Struct):
    """The cached result of reading a feed up to `position`."""

    log: FeedLog
    state: PayloadState = field(name="gauge")
    position: tail.ReadPosition = field(default=tail.START_POSITION, name="mark")


class FeedFile:
    """One feed file, and the log of the part that has been read."""

    def __init__(self, app_paths: AppPaths, path: str | None, session_id: str, *, preview_bytes: int = 0) -> None:
        """Resume from the cache or, if `preview_bytes` is not 0, start that many bytes before the end of the file."""
        self.path, self.problem = path, ""
        self._session_id = session_id
        self._signature: FileSignature | None = None
        is_cached = path == app_paths.get_feed_path(session_id) and not preview_bytes
        self._cache = TypedCache(CacheFile(app_paths, session_id, "feed"), FeedCheckpoint) if is_cached else None
        cached = self._cache.load() if self._cache and read_signature(path) else None
        self._checkpoint = cached or self._create_empty_checkpoint()
        if path and preview_bytes:
            self._checkpoint.position = tail.find_position_near_end_or_start(path, preview_bytes)
        self._saved_bytes = self.read_bytes

    @property
    def log(self) -> FeedLog:
        return self._checkpoint.log

    @property
    def read_bytes(self) -> int:
        return tail.get_offset(self._checkpoint.position)

    @property
    def unread_bytes(self) -> int:
        signature = read_signature(self.path)
        if not signature or signature == self._signature or self.problem:
            return 0
        return max(0, signature.size - self.read_bytes)

    def read_chunk(self) -> bool:
        """Read the next chunk, and return whether the log or the error message changed."""
        signature, previous_problem = read_signature(self.path), self.problem
        if not self.path or signature == self._signature:
            return False
        try:
            return self._read_new_lines(self.path, signature)
        except tail.FileReplacedError:
            self._checkpoint, self._signature = self._create_empty_checkpoint(), None
            return True
        except feed_format.NewerFormatError as error:
            self._checkpoint, self._signature = self._create_empty_checkpoint(), signature
            self.problem = f"cannot read the feed: {error}"
        except OSError as error:  # possibly transient, so the next poll retries
            self.problem = f"cannot read the feed: {text.describe_error(error)}"
        return self.problem != previous_problem

    def _read_new_lines(self, path: str, signature: FileSignature | None) -> bool:
        if signature is None:
            raise tail.FileReplacedError
        lines, position = tail.read_lines(path, self._checkpoint.position)
        FeedLogBuilder(self.log, self._checkpoint.state).add_lines(lines, self.read_bytes)
        self._checkpoint.position, self.problem = position, ""
        if not lines:
            self._signature = signature
        return bool(lines)

    def read_record_at(self, offset: int) -> feed_format.FeedRecord | None:
        """Return the record at byte `offset`, or None if it cannot be read."""
        try:
            return feed_format.decode_record(tail.read_line_at(self.path or "", offset))
        except OSError, feed_format.NewerFormatError:
            return None

    def save(self) -> None:
        """Cache the checkpoint if it differs from the cached one by at least MIN_UNSAVED_BYTES."""
        should_save = abs(self.read_bytes - self._saved_bytes) >= MIN_UNSAVED_BYTES
        if self._cache and should_save and self._cache.save(self._checkpoint):
            self._saved_bytes = self.read_bytes

    def _create_empty_checkpoint(self) -> FeedCheckpoint:
        return FeedCheckpoint(FeedLog(self._session_id), PayloadState())


def _apply_counters(sample: Sample, event: turns.CounterEvent, *, is_new: bool) -> None:
    if is_new or event.requests:
        sample.request_count_delta = (sample.request_count_delta or 0) + event.requests
    if is_new and event.rebuilds:
        sample.request.is_expected_rebuild = True


def _estimate_request_time(expires_at: float | None, ttl: str, written_at: float | None) -> float | None:
    """Return `expires_at` minus the TTL if that is plausible, else `written_at`. A payload has no timestamp."""
    at = expires_at - TTL_SECONDS[ttl] if expires_at and ttl in TTL_SECONDS else 0
    return at if 0 < at <= (written_at or at) else written_at


def _parse_cache_settings(payload: values.JsonDict) -> dict[str, str]:
    """Return the settings whose change invalidates the prompt cache, keyed by miss cause."""
    style = values.parse_string(values.parse_dict(payload.get("output_style")).get("name"))
    return {
        "effort_changed": values.parse_string(values.parse_dict(payload.get("effort")).get("level")),
        "fast_mode_changed": "on" if payload.get("fast_mode") is True else "off",
        "thinking_mode_changed": "on" if values.parse_dict(payload.get("thinking")).get("enabled") else "off",
        "system_prompt_changed": style and f"output style {style}",
    }


def _describe_setting_changes(previous: dict[str, str], current: dict[str, str]) -> dict[str, str]:
    return {
        cause: f"{old} to {current[cause]}"
        for cause, old in previous.items()
        if old and current[cause] not in ("", old)
    }


def _parse_reported_misses(event: turns.CacheMissEvent, prompt_cache: values.JsonDict) -> ReportedMisses:
    last_cause = values.parse_dict(prompt_cache.get("last_miss_cause"))
    counts = ((values.parse_count(last_cause.get(f"tools_{verb}")), verb) for verb in ("added", "removed"))
    changed = {"tools_changed": ", ".join(f"{count} {verb}" for count, verb in counts if count)}
    if type(delta := last_cause.get("system_char_delta")) is int and 0 < abs(delta) < values.MAX_NUMBER:
        changed["system_prompt_changed"] = f"{delta:+,} characters"
    at = values.parse_epoch(prompt_cache.get("last_miss_at"))
    return ReportedMisses(
        event.count, event.tokens, event.causes, values.parse_strings(last_cause.get("causes")), at, changed
    )
