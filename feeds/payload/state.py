"""Reduce a feed's records to the session's current state, and cache that state between calls of the shim.

The shim and the pane share this module, so it must be fast to import and its state fast to serialize.
"""

import time

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.payload.counters import CacheCounters
from ctxlens_tui.feeds.payload.fields import PayloadUsage, StatusPayload, is_same_model
from ctxlens_tui.feeds.payload.turns import (
    CompactionEvent,
    CounterEvent,
    GrowthTrend,
    PayloadEvent,
    RewindEvent,
    TurnTracker,
)
from ctxlens_tui.feeds.payload.window import (
    EMPTY_WINDOW_CONFIG,
    UNBOUNDED,
    CompactionConfig,
    WindowConfig,
    parse_engine_limit,
)
from ctxlens_tui.feeds.storage import feed_format, slots_record, tail
from ctxlens_tui.feeds.storage.cache import CacheFile
from ctxlens_tui.feeds.storage.feed_format import ENGINE_KIND, SUBAGENTS_KIND, FeedRecord
from ctxlens_tui.feeds.storage.files import get_file_size
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.storage.slots_record import SlotsRecord

AWAITING_FIRST_RESPONSE = "waiting for the first response"
AWAITING_NEXT_RESPONSE = "waiting for the next response"
NOT_REPORTED = "not reported"
# For a client without cache counters, usage below this fraction of the previous usage indicates a compaction.
COMPACTION_RATIO = 0.8
STATUS_LINE_TIMEOUT_SECONDS = 600

MAX_CACHED_TURNS = 50  # the number of turns through which the status line can track a rewind
CATCH_UP_TIMEOUT_SECONDS = 0.25  # Claude Code cancels a status line that is still running at its next update


class PayloadState(SlotsRecord):
    """The state of a session after the feed records that have been applied so far."""

    __slots__ = (
        "bounds",
        "compacted",
        "counters",
        "expires_at",
        "had_cache",
        "percent",
        "response_model",
        "status_line_at",
        "status_line_process",
        "turn_miss_causes",
        "turns",
        "usage",
        "wait_reason",
        "warm",
        "window_config",
    )

    def __init__(self) -> None:
        self.window_config, self.bounds = EMPTY_WINDOW_CONFIG, UNBOUNDED
        self.usage: PayloadUsage | None = None
        self.percent: int | None = None
        self.wait_reason = AWAITING_FIRST_RESPONSE  # why `used` is unknown, or "" if it is known
        self.turns, self.counters = TurnTracker(), CacheCounters()
        self.response_model = ""
        self.expires_at: float | None = None
        self.warm: bool | None = None
        self.turn_miss_causes: tuple[str, ...] = ()
        self.had_cache = False
        self.compacted = False  # since the last request
        self.status_line_at, self.status_line_process = 0.0, ""  # of the last status line payload

    @property
    def used(self) -> int | None:
        return None if self.wait_reason or self.usage is None else self.usage.used

    @property
    def trend(self) -> GrowthTrend | None:
        return self.turns.last.trend if self.turns.last and not self.wait_reason else None

    @property
    def has_switched_model(self) -> bool:
        """Whether the model has changed since the last response. Each model has a separate prompt cache."""
        return bool(self.response_model) and not is_same_model(self.response_model, self.window_config.model)

    def has_status_line(self, process: str, now: float) -> bool:
        """Return whether a status line is running for `process`. A running status line reports in every turn."""
        is_other_process = bool(process and self.status_line_process) and process != self.status_line_process
        return now - self.status_line_at < STATUS_LINE_TIMEOUT_SECONDS and not is_other_process

    def apply_record(self, record: FeedRecord) -> list[PayloadEvent]:
        """Update the state from `record`, and return the events that it implies, in order."""
        if record.kind == SUBAGENTS_KIND:
            return self.turns.apply_tick(record.payload, record.at or 0)
        events = self._apply_reading(record) if record.has_reading else []
        if record.kind == ENGINE_KIND:
            self.window_config = self.window_config.replace_engine_limit(
                parse_engine_limit(record, self.status_line_process)
            )
        elif record.has_reading:
            self.status_line_at = record.at or 0
            self.status_line_process = values.parse_string(record.env.get("CLAUDE_PID"))
        return events

    def _apply_reading(self, record: FeedRecord) -> list[PayloadEvent]:
        status = StatusPayload(record)
        self._update_window_config(record, status)
        process_counters = self.counters.track_process(status.process, status.prompt_cache)
        counter_event = process_counters.update_requests(status.prompt_cache) if process_counters else None
        is_new = self._is_new_request(status.usage, counter_event)
        events = self._update_cache(status, is_new=is_new) + self._update_usage(status, counter_event, is_new=is_new)
        if counter_event:
            events.append(counter_event)
        if miss_event := process_counters and process_counters.update_misses(status.prompt_cache):
            causes = values.parse_strings(values.parse_dict(status.prompt_cache.get("last_miss_cause")).get("causes"))
            causes = (*miss_event.causes, *causes) or ("unknown",)
            self.turn_miss_causes = tuple(dict.fromkeys((*self.turn_miss_causes, *causes)))
            events.append(miss_event)
        return events

    def _update_window_config(self, record: FeedRecord, status: StatusPayload) -> None:
        """Update the window configuration. A change discards the inferred bounds and the engine's limit."""
        previous = self.window_config
        model = status.model or previous.model
        model_window = values.parse_count(status.context_window.get("context_window_size"))
        current = WindowConfig(
            model,
            model_window or (previous.model_window if model == previous.model else None),
            status.version or previous.version,
            CompactionConfig(record.env, record.settings),
            previous.engine,
        )
        if current != previous:
            self.window_config, self.bounds, self.percent = current.replace_engine_limit(None), UNBOUNDED, None
        elif previous.engine and previous.engine.process not in ("", status.process):  # flags can differ by process
            self.window_config = previous.replace_engine_limit(None)

    def _is_new_request(self, usage: PayloadUsage | None, counter_event: CounterEvent | None) -> bool:
        """Return whether `usage` belongs to a request that no earlier payload reported."""
        if usage is None or not usage.used:
            return False
        if self.usage is None or not usage.is_same_request(self.usage):
            return True
        return self.compacted and counter_event is not None and counter_event.rebuilds > 0

    def _update_cache(self, status: StatusPayload, *, is_new: bool) -> list[PayloadEvent]:
        """Update the prompt cache's state. Return a CompactionEvent if the cached prefix was cleared."""
        cache = status.prompt_cache
        if not cache:
            return []
        self.expires_at = values.parse_epoch(cache.get("expires_at"))
        self.warm = warm if isinstance(warm := cache.get("warm"), bool) else None
        # Some clients repeat the old usage after a compaction. The reliable signal is this field becoming null.
        is_cache_cleared = self.had_cache and cache.get("recache_tokens_if_cold", 0) is None
        self.had_cache = cache.get("recache_tokens_if_cold") is not None
        if is_new or not (is_cache_cleared and self.usage):
            return []
        self.wait_reason, self.compacted = AWAITING_NEXT_RESPONSE, True
        return [CompactionEvent()]

    def _update_usage(
        self, status: StatusPayload, counter_event: CounterEvent | None, *, is_new: bool
    ) -> list[PayloadEvent]:
        usage = status.usage
        if usage is None or not usage.used:
            self._handle_missing_usage(status)
            return []
        if not is_new and not self.compacted:
            self._update_output_tokens(usage)
        events = self._apply_new_usage(usage, status, counter_event) if is_new else []
        self._update_percent(
            usage.used, status, is_restored=not status.prompt_cache and not (is_new and status.prompt_id)
        )
        return events

    def _update_percent(self, used: int, status: StatusPayload, *, is_restored: bool) -> None:
        """Narrow the window's bounds with the reported percentage. `is_restored` marks usage restored by a resume."""
        percent = values.parse_count(status.context_window.get("used_percentage"))
        if is_restored and percent != self.percent and self.window_config.is_percent_of_model(used, percent):
            self.bounds, self.percent = self.bounds.raise_lower_bound(used), None
            return
        bounds = None if percent is None else self.bounds.apply_percent(used, percent, self.window_config.model_window)
        self.bounds, self.percent = bounds or self.bounds, percent if bounds else None

    def _handle_missing_usage(self, status: StatusPayload) -> None:
        if self.usage is None:
            self.wait_reason = NOT_REPORTED if self._should_have_usage(status) else self.wait_reason
            if status.usage:  # zeros follow a compaction, so the feed has missed earlier requests
                self.counters.has_gap = True
        elif status.usage:  # zeros follow a compaction, whereas null can occur while a response streams
            self.wait_reason = AWAITING_NEXT_RESPONSE

    def _should_have_usage(self, status: StatusPayload) -> bool:
        context, has_zeros = status.context_window, status.usage is not None
        is_malformed = not has_zeros and context.get("current_usage") is not None
        if is_malformed or not context or self.counters.compute_totals().requests:
            return True
        has_called_api = bool(values.parse_number(status.cost.get("total_api_duration_ms")))
        return has_called_api and (has_zeros or "current_usage" not in context)

    def _update_output_tokens(self, usage: PayloadUsage) -> None:
        """Handle another payload for the last request, whose output count may have increased."""
        if self.usage and usage.output > self.usage.output:
            self.counters.output_tokens += usage.output - self.usage.output
            self.usage = usage
        self.wait_reason = ""

    def _apply_new_usage(
        self, usage: PayloadUsage, status: StatusPayload, counter_event: CounterEvent | None
    ) -> list[PayloadEvent]:
        """Apply the `usage` of a different request from the last: either a rewind or a new response."""
        previous_used = self.usage.used if self.usage else 0
        is_rewind = self._is_rewind(usage, counter_event, has_decreased=usage.used < previous_used)
        is_compaction = not self.compacted and self._is_compaction(usage.used, previous_used, counter_event)
        resets_trend = self.compacted or is_compaction
        self.usage, self.wait_reason, self.compacted = usage, "", False
        if is_rewind:
            self.turns.rewind(usage)
            self.turn_miss_causes = ()
            return [RewindEvent(usage.used)]
        self.response_model = self.window_config.model
        self.counters.record_request(status.process, usage)
        response_event = self.turns.add_response(usage, status.prompt_id, resets_trend=resets_trend)
        if response_event.opens_turn:
            self.turn_miss_causes = ()
        return [CompactionEvent(), response_event] if is_compaction else [response_event]

    def _is_compaction(self, used: int, previous_used: int, counter_event: CounterEvent | None) -> bool:
        """Return whether the decrease from `previous_used` to `used` is the first reliable evidence of a compaction."""
        if used >= previous_used:
            return False
        if self.wait_reason == AWAITING_NEXT_RESPONSE:
            return True
        return counter_event.rebuilds > 0 if counter_event else used < previous_used * COMPACTION_RATIO

    def _is_rewind(self, usage: PayloadUsage, counter_event: CounterEvent | None, *, has_decreased: bool) -> bool:
        if counter_event and counter_event.requests:
            return False
        if counter_event and has_decreased and not self.compacted:
            return True
        return (has_decreased or self.compacted) and self.turns.has_turn_ending_at(usage)


class StateCheckpoint(SlotsRecord):
    """A PayloadState and the feed position that it reflects, so that each call reads only new records."""

    __slots__ = ("position", "state")

    def __init__(self) -> None:
        self.state, self.position = PayloadState(), tail.START_POSITION

    def read_chunk(self, feed_path: str) -> bool:
        """Apply the next chunk of the feed. Return whether more records may follow."""
        try:
            lines, self.position = tail.read_lines(feed_path, self.position)
        except tail.FileReplacedError:
            self.state, self.position = PayloadState(), tail.START_POSITION
            return True
        for line in lines:
            if record := feed_format.decode_record(line):
                self.state.apply_record(record)
                self.state.turns.trim_history(MAX_CACHED_TURNS)
        return bool(lines)


def load_payload_state(app_paths: AppPaths, session_id: str) -> PayloadState | None:
    """Return the state at the end of the session's feed, and save a checkpoint.

    Return None if the end is not reached within CATCH_UP_TIMEOUT_SECONDS; the next call continues from the checkpoint.
    Raise NewerFormatError if the feed's format is unsupported.
    """
    feed_path, cache = app_paths.get_feed_path(session_id), CacheFile(app_paths, session_id, "line")
    checkpoint, feed_size = _load_checkpoint(cache), get_file_size(feed_path)
    deadline = time.monotonic() + CATCH_UP_TIMEOUT_SECONDS
    while True:
        has_more = checkpoint.read_chunk(feed_path) and tail.get_offset(checkpoint.position) < feed_size
        if not has_more or time.monotonic() >= deadline:
            break
    cache.write(slots_record.serialize_record(checkpoint))
    return None if has_more else checkpoint.state


def _load_checkpoint(cache: CacheFile) -> StateCheckpoint:
    data = cache.read()
    try:
        checkpoint = slots_record.deserialize_record(data) if data else None
    except ValueError:
        checkpoint = None
    return checkpoint if isinstance(checkpoint, StateCheckpoint) else StateCheckpoint()
