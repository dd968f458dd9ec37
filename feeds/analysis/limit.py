"""Resolve the window size and compaction limit at a cursor: from the feed if it covers the request, else inferred."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.snapshot import Limit
from ctxlens_tui.feeds.payload import fields
from ctxlens_tui.feeds.payload.fields import LONG_WINDOW, SHORT_WINDOW
from ctxlens_tui.feeds.payload.window import (
    DEFAULT_BUFFER,
    DEFAULT_WINDOW,
    SOURCE_DEFAULT,
    UNBOUNDED,
    CompactionConfig,
    EffectiveWindow,
    WindowBounds,
    WindowConfig,
    resolve_window,
)
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.transcript.records import NO_INDEX, WindowNotice

STANDARD_WINDOWS = (LONG_WINDOW, DEFAULT_WINDOW, SHORT_WINDOW)
MAX_OVERSHOOT_TOKENS = 5000  # Claude Code checks its own estimate, so a request can slightly exceed the limit
MIN_AUTO_COMPACTION_TOKENS = 60_000  # no window compacts automatically below this size
MIN_LIMIT_FRACTION = 0.9  # a compaction's recorded size can be as low as this fraction of the limit that triggered it
SOURCE_OBSERVED_COMPACTION = "its own compaction"

type ConfigLoader = Callable[[str], CompactionConfig]  # returns this machine's settings for a model


class ObservedBounds(Struct):
    """The bounds on the limit that an automatic compaction implies, in tokens."""

    continued_at: int = 0  # the largest size at which the session continued without compacting
    compacted_at: int = 0


class LimitFinder:
    """The model and limit at `cursor`. A subagent has a `parent`, whose limit it inherits if their models match."""

    def __init__(
        self, cursor: TimelineCursor, load_local_config: ConfigLoader, parent: LimitFinder | None = None
    ) -> None:
        self._cursor, self._parsed, self._load_local_config = cursor, cursor.timeline.parsed, load_local_config
        feed_model = cursor.timeline.model_by_alias.get(cursor.window_config.model, cursor.window_config.model)
        tip = cursor.tip
        # The feed is stale if the session continued with another model in a client that runs no status line.
        self._is_feed_stale = (
            tip is not None
            and tip.sample_index == NO_INDEX
            and bool(cursor.timeline.log.samples)
            and not fields.can_resolve_to(feed_model, tip.model)
        )
        self.model: str = tip.model if tip and (self._is_feed_stale or not feed_model) else feed_model
        inherits_limit = parent and parent.limit and fields.is_same_model(self.model, parent.model)
        self.limit: Limit | None = parent.limit if parent and inherits_limit else self._find_limit()

    def resolve_agent_window(self, model: str, model_window: int | None) -> int | None:
        """Return the effective window of a subagent that runs `model`.

        A tick reports only `model_window`, but a subagent compacts by the same rules as its parent.
        """
        parent_limit = self.limit
        if parent_limit and (not model or fields.is_same_model(model, self.model)):
            return parent_limit.window
        config = self._build_config(model, model_window or fields.get_default_model_window(model))
        window = resolve_window(config, UNBOUNDED)
        if window and parent_limit and parent_limit.window < parent_limit.model_window:
            return min(window.tokens, parent_limit.window)
        return window.tokens if window else None

    def _find_limit(self) -> Limit | None:
        cursor, notice = self._cursor, self._find_latest_notice()
        if cursor.tip and (self._is_feed_stale or not cursor.window_config.model_window):
            limit = self._infer_limit(cursor.tip, notice)
            return self._apply_observed_bounds(limit) if limit else None
        payload = cursor.payload_snapshot
        bounds = WindowBounds(payload.min_window, payload.max_window) if payload else UNBOUNDED
        config = self._build_config(self.model, cursor.window_config.model_window)
        config.engine = cursor.window_config.engine
        limit = _resolve_limit(config, bounds, notice)
        # The percentage that an older client reports does not reflect its limit.
        if limit and limit.source == SOURCE_DEFAULT and not cursor.window_config.is_modern_client:
            return self._apply_observed_bounds(limit)
        return limit

    def _build_config(self, model: str, model_window: int | None) -> WindowConfig:
        recorded_config = self._cursor.window_config
        compaction = recorded_config.compaction if self._cursor.payload_snapshot else self._load_local_config(model)
        return WindowConfig(model, model_window, recorded_config.version or self._parsed.version, compaction)

    def _infer_limit(self, request: Request, notice: WindowNotice | None) -> Limit | None:
        """Return the limit at `request` without using the feed. It is marked as assumed unless `notice` confirms it."""
        peak, notice_window = request.totals.max_used, notice.window if notice else 0
        model_window = self._infer_model_window(max(peak, notice_window)) or notice_window
        bounds = WindowBounds(peak) if peak <= model_window else UNBOUNDED
        limit = _resolve_limit(self._build_config(self.model, model_window), bounds, notice)
        if limit and _needs_long_window(request, limit):
            limit = _resolve_limit(self._build_config(self.model, LONG_WINDOW), WindowBounds(limit.window + 1), notice)
        if limit is None or notice_window == limit.window:
            return limit
        return replace(limit, source=f"assumed: {limit.source}", assumed=True)

    def _infer_model_window(self, min_tokens: int) -> int | None:
        default_window = fields.get_default_model_window(self.model)
        if default_window is None:
            return None
        if self._build_config(self.model, None).compaction.short_context:
            default_window = SHORT_WINDOW
        return LONG_WINDOW if self._parsed.long_context or min_tokens > default_window else default_window

    def _apply_observed_bounds(self, limit: Limit) -> Limit:
        """Return `limit`, lowered if the session compacted automatically well below it."""
        observed = self._find_observed_bounds()
        min_tokens = max(MIN_AUTO_COMPACTION_TOKENS, observed.continued_at)
        if not min_tokens <= observed.compacted_at < MIN_LIMIT_FRACTION * limit.tokens:
            return limit
        window = _estimate_window(observed)
        return replace(
            limit,
            window=window if limit.assumed else limit.window,
            tokens=window - DEFAULT_BUFFER,
            source=SOURCE_OBSERVED_COMPACTION,
            estimated=True,
            compacts=True,
        )

    def _find_observed_bounds(self) -> ObservedBounds:
        """Return the bounds from the current model's last automatic compaction and the requests before and after it."""
        requests, observed = self._cursor.requests, ObservedBounds()
        for request in reversed(requests):
            if request.model != requests[-1].model or (request.compactions and observed.compacted_at):
                break
            if request.compactions:
                observed.compacted_at = _get_auto_compaction_size(request)
            elif request.previous_index != NO_INDEX and requests[request.previous_index].used > observed.continued_at:
                observed.continued_at = requests[request.previous_index].used
        return observed

    def _find_latest_notice(self) -> WindowNotice | None:
        tip = self._cursor.tip
        record_index = tip.record_index if tip and tip.record_index != NO_INDEX else len(self._parsed.requests)
        for notice in reversed(self._parsed.notices):
            if notice.request <= record_index and fields.can_resolve_to(notice.model, self.model):
                return notice
        return None


def build_effective_window(limit: Limit) -> EffectiveWindow:
    return EffectiveWindow(limit.window, limit.tokens, limit.source, compacts=limit.compacts, estimated=limit.estimated)


def _resolve_limit(config: WindowConfig, bounds: WindowBounds, notice: WindowNotice | None) -> Limit | None:
    window = resolve_window(config, bounds, notice.window if notice else None, notice.buffer if notice else None)
    if window is None:
        return None
    return Limit(
        window=window.tokens,
        model_window=config.model_window or window.tokens,
        tokens=window.limit,
        source=window.source,
        compacts=window.compacts,
        estimated=window.estimated,
        assumed=False,
    )


def _needs_long_window(request: Request, assumed_limit: Limit) -> bool:
    """Return whether the session exceeded `assumed_limit` without compacting, and its model supports LONG_WINDOW."""
    can_grow = assumed_limit.window < LONG_WINDOW and fields.parse_model_version(request.model) >= (4, 6)
    return can_grow and request.totals.max_uncompacted_used > assumed_limit.tokens + MAX_OVERSHOOT_TOKENS


def _get_auto_compaction_size(request: Request) -> int:
    """Return the size at which the limit triggered a compaction directly before `request`, or 0 if it did not."""
    sizes = (
        compaction.tokens_before or 0
        for compaction in request.compactions
        if compaction.trigger == "auto" and not compaction.idle
    )
    return max(sizes, default=0)


def _estimate_window(observed: ObservedBounds) -> int:
    """Return a window size whose limit is consistent with `observed`, preferring one of STANDARD_WINDOWS."""
    lower_bound, upper_bound = observed.continued_at - MAX_OVERSHOOT_TOKENS, observed.compacted_at / MIN_LIMIT_FRACTION
    for window in STANDARD_WINDOWS:
        if lower_bound <= window - DEFAULT_BUFFER <= upper_bound:
            return window
    min_limit = max(observed.continued_at, observed.compacted_at - MAX_OVERSHOOT_TOKENS)
    return WindowBounds(min_limit + DEFAULT_BUFFER, observed.compacted_at + DEFAULT_BUFFER).estimate_size()
