"""Resolve the effective context window and its compaction limit, and compute how much of it is used.

The inputs are the model, the client version, the settings, the engine limit and the reported percentages.
"""

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.payload.fields import is_same_model, parse_model_family, parse_model_version
from ctxlens_tui.feeds.payload.turns import GrowthTrend, estimate_turns_left
from ctxlens_tui.feeds.storage.claude_settings import ClaudeSettings
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.storage.slots_record import SlotsRecord
from ctxlens_tui.feeds.values import JsonDict

MIN_WINDOW = 100_000
NO_UPPER_BOUND = values.MAX_NUMBER

SOURCE_ENGINE = "Claude Code's own"
ENGINE_SOURCE_DESCRIPTIONS = frozendict(env="from a variable", settings="from a setting or a flag")
NO_BUFFER_AUTOCOMPACT_SOURCE = "auto"  # with this `autocompactSource`, the client reserves no buffer

WINDOW_SETTING, ENABLED_SETTING = "autoCompactWindow", "autoCompactEnabled"
WINDOW_VARIABLE, OVERRIDE_VARIABLE = "CLAUDE_CODE_AUTO_COMPACT_WINDOW", "CLAUDE_AUTOCOMPACT_PCT_OVERRIDE"
FIRST_CLIENT_WITH_DEFAULT_WINDOW = (2, 1, 358)


class WindowBounds(SlotsRecord):
    """The range of window sizes that is consistent with every rounded percentage that the client has reported."""

    __slots__ = ("high", "low")

    def __init__(self, low: float = 0.0, high: float = NO_UPPER_BOUND) -> None:
        self.low, self.high = low, high

    def __contains__(self, window: int) -> bool:
        return self.low <= window <= self.high

    def raise_lower_bound(self, used: int) -> WindowBounds:
        """Return the bounds with `low` raised to `used`, but not above `high`."""
        return WindowBounds(max(self.low, min(used, self.high)), self.high)

    def apply_percent(self, used: int, percent: int, model_window: int | None) -> WindowBounds | None:
        """Return the bounds narrowed by a report of `used` tokens as `percent`, or None if no window size fits it."""
        if percent >= 100:  # the client caps the percentage at 100
            return self if percent == 100 else None
        low, high = 100 * used / (percent + 0.5), 100 * used / (percent - 0.5) if percent else NO_UPPER_BOUND
        max_window = model_window or NO_UPPER_BOUND
        if low > max_window or high < min(max_window, MIN_WINDOW):
            return None
        if low > self.high or high < self.low:  # the window size has changed
            return WindowBounds(low, high)
        return WindowBounds(max(low, self.low), min(high, self.high))

    def estimate_size(self) -> int:
        """Return the midpoint, rounded to the coarsest step that keeps it within the bounds."""
        middle = (self.low + self.high) / 2
        rounded = (round(middle / step) * step for step in (100_000, 50_000, 10_000, 1000, 100))
        return next((size for size in rounded if size in self), round(middle))


UNBOUNDED = WindowBounds()


class EngineLimit(SlotsRecord):
    """The window and limit that Claude Code's engine reports through the plugin.

    `limit` is None if auto-compaction is disabled.
    """

    __slots__ = ("limit", "model", "process", "source", "window")

    def __init__(self, model: str, process: str, window: int, limit: int | None, source: str) -> None:
        self.model, self.process, self.window, self.limit, self.source = model, process, window, limit, source

    @property
    def source_description(self) -> str:
        detail = "auto-compaction is off" if self.limit is None else ENGINE_SOURCE_DESCRIPTIONS.get(self.source)
        return f"{SOURCE_ENGINE}, {detail}" if detail else SOURCE_ENGINE


class CompactionConfig(SlotsRecord):
    """The environment variables and settings that affect auto-compaction."""

    __slots__ = ("enabled", "max_output", "percent_override", "short_context", "window", "window_source")

    def __init__(self, env: JsonDict, settings: JsonDict) -> None:
        env_window = _parse_quantity(env.get(WINDOW_VARIABLE))
        window = env_window or values.parse_number(settings.get(WINDOW_SETTING))
        self.window = max(MIN_WINDOW, round(window)) if window else None
        self.window_source = WINDOW_VARIABLE if env_window else f"{WINDOW_SETTING} setting"
        self.percent_override = _parse_percent(env.get(OVERRIDE_VARIABLE))
        self.max_output = values.parse_count(_parse_quantity(env.get("CLAUDE_CODE_MAX_OUTPUT_TOKENS")))
        is_disabled = is_enabled(env.get("DISABLE_AUTO_COMPACT")) or is_enabled(env.get("DISABLE_COMPACT"))
        self.enabled = not is_disabled and settings.get(ENABLED_SETTING) is not False
        self.short_context = is_enabled(env.get("CLAUDE_CODE_DISABLE_1M_CONTEXT"))


class WindowConfig(SlotsRecord):
    """The model, client version and compaction configuration of a session."""

    __slots__ = ("compaction", "engine", "model", "model_window", "version")

    def __init__(
        self,
        model: str,
        model_window: int | None,
        version: str,
        compaction: CompactionConfig,
        engine: EngineLimit | None = None,
    ) -> None:
        self.model, self.model_window, self.version, self.compaction = model, model_window, version, compaction
        self.engine = engine

    def replace_engine_limit(self, engine: EngineLimit | None) -> WindowConfig:
        """Return a copy with `engine`, or with no engine limit if `engine` describes a different model."""
        is_applicable = engine is not None and (not self.model or is_same_model(engine.model, self.model))
        return WindowConfig(
            self.model, self.model_window, self.version, self.compaction, engine if is_applicable else None
        )

    @property
    def is_modern_client(self) -> bool:
        """Whether the client's percentage is relative to the auto-compact window rather than the model's window."""
        return parse_client_version(self.version) >= FIRST_CLIENT_WITH_DEFAULT_WINDOW

    def is_percent_of_model(self, used: int, percent: int | None) -> bool:
        """Return whether a modern client reported `percent` relative to the model's window.

        It does so after a resume, until the next response.
        """
        return (
            self.is_modern_client
            and self.model_window is not None
            and percent == text.compute_percent(used, self.model_window)
        )


def parse_engine_limit(record: FeedRecord, status_line_process: str) -> EngineLimit | None:
    """Parse the engine's limit from `record`. Return None if its window and threshold are missing or inconsistent.

    `status_line_process` is the fallback process id, because on Windows only the status line receives it.
    """
    fields = values.parse_dict(record.payload.get("auto_compact"))
    model = values.parse_dict(record.payload.get("model"))
    window, limit = values.parse_count(fields.get("window")), values.parse_count(fields.get("threshold"))
    is_disabled = fields.get("enabled") is False
    if not window or not (is_disabled or 0 < (limit or 0) <= window):
        return None
    process = values.parse_string(record.env.get("CLAUDE_PID")) or status_line_process
    source = values.parse_string(fields.get("source"))
    return EngineLimit(values.parse_string(model.get("id")), process, window, None if is_disabled else limit, source)


def extract_compaction_settings(settings: ClaudeSettings, model: str) -> JsonDict:
    """Return the `settings` that affect the limit of `model`, in the form that a feed records."""
    recorded: JsonDict = {}
    # Files apply in order of precedence. Within a file, the model's window overrides the general one, even if "auto".
    windows = (
        window
        for file in settings.files
        for window in (_get_model_window_setting(file, model), file.get(WINDOW_SETTING))
    )
    if window := values.parse_count(next(filter(None, windows), None)):
        recorded[WINDOW_SETTING] = window
    if isinstance(enabled := settings.get(ENABLED_SETTING), bool):
        recorded[ENABLED_SETTING] = enabled
    return recorded


def _get_model_window_setting(file_settings: JsonDict, model: str) -> object:
    """Return the window that `/autocompact` saved for `model`, under its id or its family, or None."""
    by_model = values.parse_dict(file_settings.get("modelSettings"))
    keys = [key for key in by_model if is_same_model(key, model)]
    windows = (values.parse_dict(by_model.get(key)).get(WINDOW_SETTING) for key in (*keys, parse_model_family(model)))
    return next(filter(None, windows), None)


def is_enabled(value: object) -> bool:
    """Return whether an environment variable's `value` means true."""
    return value is not None and values.parse_string(value).strip().lower() in ("1", "true", "yes", "on")


def parse_client_version(version: str) -> tuple[int, ...]:
    """Parse `2.1.358` as (2, 1, 358), ignoring any suffix."""
    parts = version.partition("-")[0].partition(" ")[0].split(".")
    return tuple(int(part) for part in parts if part.isascii() and part.isdigit() and len(part) < 10)


def _parse_percent(value: object) -> float | None:
    """Parse `50`, `62.5` or `50%`. Return None unless the value is above 0 and at most 100."""
    percent = None if value is None else _parse_quantity(values.parse_string(value).strip().removesuffix("%"))
    return percent if percent and percent <= 100 else None


def _parse_quantity(value: object) -> float | None:
    """Parse `150000`, `150k` or `1m`. Return None if `value` is missing or invalid."""
    if value is None:
        return None
    digits = values.parse_string(value).strip().lower()
    try:
        return values.parse_number(float(digits.rstrip("km")) * {"k": 1e3, "m": 1e6}.get(digits[-1:], 1))
    except ValueError:
        return None


# Defined last, because CompactionConfig calls the functions above.
DEFAULT_COMPACTION_CONFIG = CompactionConfig({}, {})
EMPTY_WINDOW_CONFIG = WindowConfig("", None, "", DEFAULT_COMPACTION_CONFIG)


DEFAULT_WINDOW = 400_000
OUTPUT_RESERVE = 20_000
EARLY_OUTPUT_RESERVE = 32_000
SAFETY_MARGIN = 13_000
DEFAULT_BUFFER = OUTPUT_RESERVE + SAFETY_MARGIN
LAST_EARLY_CLIENT_VERSION = (2, 1, 20)
SOURCE_DEFAULT, SOURCE_INFERRED = "default", "inferred from the percentages"
SOURCE_NO_BUFFER = "this model keeps no buffer"

URGENCY_LOW, URGENCY_MEDIUM, URGENCY_HIGH = 0, 1, 2


class SourcedTokens:
    """A token count and a description of its source."""

    __slots__ = ("source", "tokens")

    def __init__(self, tokens: int, source: str) -> None:
        self.tokens, self.source = tokens, source


class EffectiveWindow:
    """The effective window: its size in `tokens`, its compaction `limit`, and the `source` of that limit."""

    __slots__ = ("compacts", "estimated", "limit", "source", "tokens")

    def __init__(self, tokens: int, limit: int, source: str, *, compacts: bool, estimated: bool) -> None:
        self.tokens, self.limit, self.source, self.compacts, self.estimated = tokens, limit, source, compacts, estimated


class WindowUsage:
    """The window's utilization and the forecast of remaining turns, shared by the status line and the pane."""

    __slots__ = ("growth", "headroom", "overflows", "percent", "turns_left", "urgency")

    def __init__(
        self, used: int, window: EffectiveWindow | None, reported_percent: int | None, trend: GrowthTrend | None
    ) -> None:
        self.growth = trend.growth if trend else None
        self.percent = reported_percent
        self.headroom: int | None = None
        self.turns_left: int | None = None
        self.overflows = False
        self.urgency = URGENCY_LOW
        if window is None:
            return
        if self.percent is None:
            self.percent = min(100, text.compute_percent(used, window.tokens))
        self.headroom = max(0, window.limit - used)
        # Usage above the window size means that the size is wrong, so omit the forecast.
        self.overflows = used > window.tokens
        self.turns_left = None if self.overflows else estimate_turns_left(self.headroom, trend)
        if used >= 0.9 * window.limit or self.turns_left in (0, 1):
            self.urgency = URGENCY_HIGH
        elif used >= 0.75 * window.limit or self.turns_left in (2, 3, 4, 5):
            self.urgency = URGENCY_MEDIUM


def resolve_window(
    config: WindowConfig, bounds: WindowBounds, reported_window: int | None = None, buffer: int | None = None
) -> EffectiveWindow | None:
    """Return the effective window, or None if neither the engine nor the model's window size determines it.

    `reported_window` is a size that Claude Code stated, and `buffer` is the part of it that `/context` shows as
    reserved.
    """
    engine = config.engine
    # An engine window outside `bounds` is stale, unless the client's percentages are of the model's window.
    if engine and (engine.window in bounds or not config.is_modern_client):
        limit = _correct_engine_limit(config, engine)
        return EffectiveWindow(
            engine.window, limit.tokens, limit.source, compacts=engine.limit is not None, estimated=False
        )
    return _infer_window(config, bounds, reported_window, buffer)


def _correct_engine_limit(config: WindowConfig, engine: EngineLimit) -> SourcedTokens:
    """Return the limit that the engine's threshold implies.

    The threshold ignores the percent override, and is reported even for a model that reserves no buffer.
    """
    if engine.limit is None:
        return SourcedTokens(engine.window, engine.source_description)
    if engine.source == NO_BUFFER_AUTOCOMPACT_SOURCE:
        return SourcedTokens(engine.window, SOURCE_NO_BUFFER)
    # The threshold already excludes the output reserve, which depends on the model.
    return _apply_percent_override(
        config, SourcedTokens(engine.limit, engine.source_description), engine.limit + SAFETY_MARGIN
    )


def _infer_window(
    config: WindowConfig, bounds: WindowBounds, reported_window: int | None, buffer: int | None
) -> EffectiveWindow | None:
    if not config.model_window:
        return None
    consistent_windows = (
        window
        for window in _list_candidate_windows(config, config.model_window, bounds, reported_window)
        if window.tokens in bounds
    )
    window = next(consistent_windows, None) or SourcedTokens(bounds.estimate_size(), SOURCE_INFERRED)
    is_estimated = window.source == SOURCE_INFERRED
    if not config.compaction.enabled:
        return EffectiveWindow(
            window.tokens, window.tokens, "auto-compaction is off", compacts=False, estimated=is_estimated
        )
    limit = _compute_limit(config, window, buffer if reported_window == window.tokens else None)
    tokens = limit.tokens if limit.tokens > 0 else window.tokens
    return EffectiveWindow(window.tokens, tokens, limit.source, compacts=True, estimated=is_estimated)


def _list_candidate_windows(
    config: WindowConfig, model_window: int, bounds: WindowBounds, reported_window: int | None
) -> list[SourcedTokens]:
    """Return the possible windows, most likely first."""
    compaction = config.compaction
    default = SourcedTokens(min(DEFAULT_WINDOW, model_window), SOURCE_DEFAULT)
    full = SourcedTokens(model_window, SOURCE_DEFAULT)
    candidates = [default, full] if _has_default_window(config) else [full, default]
    if compaction.window:
        candidates.insert(0, SourcedTokens(min(compaction.window, model_window), compaction.window_source))
    if reported_window and reported_window != candidates[0].tokens:
        # `reported_window` may be stale, so it ranks last once percentages have bounded the window.
        index = len(candidates) if bounds.high < NO_UPPER_BOUND else 0
        candidates.insert(index, SourcedTokens(reported_window, "as Claude Code reported"))
    return candidates


def _has_default_window(config: WindowConfig) -> bool:
    has_default_compaction = (
        config.compaction.enabled and not config.compaction.percent_override and not _has_no_buffer(config)
    )
    return config.is_modern_client and has_default_compaction and bool(parse_model_version(config.model))


def _has_no_buffer(config: WindowConfig) -> bool:
    """Return whether the client reserves no buffer for this model, and so compacts only at a full window."""
    version = parse_model_version(config.model)
    is_old = () < version < (4, 6) or (version == (4, 6) and (config.model_window or 0) > 200_000)
    return is_old and config.is_modern_client and not config.compaction.window


def _compute_limit(config: WindowConfig, window: SourcedTokens, buffer: int | None) -> SourcedTokens:
    compaction_window, reserve = _get_compaction_window(config, window), _get_output_reserve(config)
    limit = SourcedTokens(compaction_window.tokens - reserve - SAFETY_MARGIN, compaction_window.source)
    if buffer is not None and compaction_window is window:
        limit = SourcedTokens(window.tokens - buffer, "/context" if window.source == SOURCE_DEFAULT else window.source)
    elif _has_no_buffer(config) and window.tokens == config.model_window:
        return SourcedTokens(window.tokens, SOURCE_NO_BUFFER)  # the percent override has no effect on such a model
    return _apply_percent_override(config, limit, compaction_window.tokens - reserve)


def _apply_percent_override(config: WindowConfig, limit: SourcedTokens, usable_tokens: int) -> SourcedTokens:
    """Return the lower of `limit` and the override's share of `usable_tokens` (the window minus the output reserve)."""
    override = config.compaction.percent_override
    if override and 0 < (lowered := int(usable_tokens * override / 100)) < limit.tokens:
        return SourcedTokens(lowered, f"{OVERRIDE_VARIABLE}={override:g}")
    return limit


def _get_compaction_window(config: WindowConfig, window: SourcedTokens) -> SourcedTokens:
    """Return the window that determines the limit.

    An older client compacts at the configured window, although its percentage is relative to the model's window.
    """
    compaction = config.compaction
    if compaction.window and compaction.window < window.tokens and not config.is_modern_client:
        return SourcedTokens(compaction.window, compaction.window_source)
    return window


def _get_output_reserve(config: WindowConfig) -> int:
    is_early = () < parse_client_version(config.version) <= LAST_EARLY_CLIENT_VERSION
    reserve = EARLY_OUTPUT_RESERVE if is_early else OUTPUT_RESERVE
    return min(config.compaction.max_output or reserve, reserve)


def format_forecast(turn_count: int, *, compacts: bool) -> str:
    """Format the turns left before compaction, or before the window is full if `compacts` is false."""
    event = "compact" if compacts else "full"
    if not turn_count:
        return f"{event} next turn"
    noun = "turn" if turn_count == 1 else "turns"
    return f"{text.format_capped_turns(turn_count)} {noun} to {event}"
