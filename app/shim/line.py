"""Renders the status line: selects the segments, defines the default ones, and fits them to the terminal's width."""

from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.payload.counters import describe_miss_causes, is_initial_write
from ctxlens_tui.feeds.payload.fields import PayloadQuota, parse_quotas
from ctxlens_tui.feeds.payload.state import PayloadState
from ctxlens_tui.feeds.payload.window import (
    OVERRIDE_VARIABLE,
    SOURCE_ENGINE,
    EffectiveWindow,
    WindowUsage,
    format_forecast,
    resolve_window,
)
from ctxlens_tui.feeds.storage.feed_format import FeedRecord
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.text import RED, YELLOW, apply_style, convert_to_ascii, measure_width, truncate_to_width
lazy from ctxlens_tui.app.shim.segments import OPTIONAL_SEGMENTS

URGENCY_COLOURS = ("", YELLOW, RED)
ROW_BREAK = "/"
PRESETS = frozendict(
    default="context,growth,headroom,cache,high-limits",
    minimal="context,headroom",
    amplihack="dir,git,model,tokens,cost,duration,steering,lock",
    full="amplihack,name,agent,worktree,pr,lines,effort,vim,/,default,limits",
)
# Claude Code indents the line, and truncates text that reaches the last columns.
MARGIN_WIDTH = 4
QUOTA_LABELS = frozendict(five_hour="5h", seven_day="week", spend_limit="spend")
HIGH_QUOTA_PERCENT = 60


class StatusLineView:
    """The input of every segment: the latest feed record and the session state accumulated up to it."""

    def __init__(self, record: FeedRecord, state: PayloadState, now: float, paths: AppPaths) -> None:
        self.record = record
        self.state = state
        self.now = now
        self.app_paths = paths
        self.window = resolve_window(state.window_config, state.bounds)
        self.window_usage = (
            None if state.used is None else WindowUsage(state.used, self.window, state.percent, state.trend)
        )

    def get_field(self, *keys: str) -> object:
        """Return the payload's value at the nested `keys`, or None if it is missing."""
        value: object = self.record.payload
        for key in keys:
            value = values.parse_dict(value).get(key)
        return value

    def get_text(self, *keys: str) -> str:
        """Return the payload's string at the nested `keys`, or "" if it is missing or has another type."""
        return values.parse_string(self.get_field(*keys))

    @property
    def is_cache_cold(self) -> bool:
        state = self.state
        return state.warm is False or state.has_switched_model or 0 < (state.expires_at or 0) <= self.now

    @property
    def is_hit_ratio_estimated(self) -> bool:
        """Whether the session may have requests that the cache counters, which restart at a resume, omit."""
        counters = self.state.counters
        has_cost = bool(values.parse_number(self.get_field("cost", "total_cost_usd")))
        return counters.has_gap or (counters.missed_start and has_cost)

    @property
    def working_directory(self) -> str:
        return self.get_text("workspace", "current_dir") or self.get_text("cwd")


class LinePart:
    """A unit of a segment's output. When a row is too wide, the part with the lowest `priority` is dropped first.

    Two adjacent parts are joined by a space instead of a dot if both have `use_separator` false.
    """

    def __init__(
        self, content: str, priority: int, colour: str = "", *, link: str = "", use_separator: bool = True
    ) -> None:
        self.content = text.sanitize_line(content)
        self.priority = priority
        self.colour = colour
        self.link = link
        self.use_separator = use_separator


def render_context(view: StatusLineView) -> list[LinePart]:
    if view.window_usage is None or view.state.used is None:
        return [LinePart(f"ctx {view.state.wait_reason}", 100)]
    colour, amount = URGENCY_COLOURS[view.window_usage.urgency], text.format_tokens(view.state.used)
    if view.window:
        amount += "/" + _mark_estimate(text.format_tokens(view.window.tokens), view.window.estimated)
    if view.window_usage.percent is None:
        return [LinePart(f"ctx {amount}", 100, colour)]
    parts = [LinePart(f"ctx {view.window_usage.percent}%", 100, colour), LinePart(amount, 80, colour)]
    if view.window_usage.overflows:
        parts.append(LinePart("over the reported window", 78, RED))
    return parts


def render_growth(view: StatusLineView) -> list[LinePart]:
    if view.window_usage is None or view.window_usage.growth is None:
        return []
    return [
        LinePart(
            f"{text.format_token_delta(view.window_usage.growth)} last turn",
            55,
            URGENCY_COLOURS[view.window_usage.urgency],
        )
    ]


def render_headroom(view: StatusLineView) -> list[LinePart]:
    if view.window_usage is None or view.window is None:
        return []
    limit_parts, remaining_turns = _render_limit(view.window), view.window_usage.turns_left
    if remaining_turns is None:
        return limit_parts
    is_estimated = view.window.estimated and remaining_turns > 0
    content = _mark_estimate(format_forecast(remaining_turns, compacts=view.window.compacts), is_estimated)
    return [LinePart(content, 75, URGENCY_COLOURS[view.window_usage.urgency]), *limit_parts]


def render_cache(view: StatusLineView) -> list[LinePart]:
    state = view.state
    totals = state.counters.compute_totals()
    hit_ratio = totals.hit_ratio
    if view.window_usage is None or hit_ratio is None or view.get_field("prompt_cache", "caching_observed") is False:
        return []
    if is_initial_write(totals.requests, hit_ratio):
        content = "cache" if view.is_cache_cold else "cache warm"
    else:
        content = "cache " + _mark_estimate(f"{text.compute_percent(hit_ratio)}%", view.is_hit_ratio_estimated)
    if view.is_cache_cold:
        return [LinePart(f"{content} cold", 60)]
    parts = [LinePart(f"{content} until {text.format_time(state.expires_at)}" if state.expires_at else content, 60)]
    if state.turn_miss_causes:
        parts.append(LinePart(f"miss: {describe_miss_causes(state.turn_miss_causes)}", 70, YELLOW))
    return parts


def render_high_quotas(view: StatusLineView) -> list[LinePart]:
    """Return one part for each of a subscription's quotas that is at least HIGH_QUOTA_PERCENT used."""
    return [
        render_quota(quota, view.now)
        for quota in parse_quotas(view.record.payload, view.now)
        if quota.name in ("five_hour", "seven_day") and quota.used_percentage >= HIGH_QUOTA_PERCENT
    ]


def render_quota(quota: PayloadQuota, now: float) -> LinePart:
    """Return the usage of `quota`. Its priority rises with usage, and from 75% it has a colour and the reset time."""
    used_percent = quota.used_percentage
    content = f"{QUOTA_LABELS.get(quota.name, quota.name)} {text.compute_percent(used_percent, 100)}%"
    if used_percent < 75:
        return LinePart(content, 62 if used_percent >= HIGH_QUOTA_PERCENT else 42)
    if quota.resets_at:
        content += f" until {text.format_time(quota.resets_at, now)}"
    return LinePart(content, 72, RED if used_percent >= 90 else YELLOW)


# Keyed by the name that `--segments` accepts.
DEFAULT_SEGMENTS = frozendict(
    {
        "context": render_context,
        "growth": render_growth,
        "headroom": render_headroom,
        "cache": render_cache,
        "high-limits": render_high_quotas,
    }
)


def expand_presets(selection: str) -> list[str]:
    """Return the segment names in the comma-separated `selection`, with presets expanded. Empty means `default`."""
    names = [name.strip().lower() for name in (selection or "default").split(",") if name.strip()]
    return [segment for name in names for segment in (expand_presets(PRESETS[name]) if name in PRESETS else [name])]


def describe_unknown_segments(selection: str) -> str:
    """Return an error message that lists the unknown names in `selection`, or "" if there are none."""
    valid_names = [*DEFAULT_SEGMENTS, *OPTIONAL_SEGMENTS]
    unknown_names = [name for name in expand_presets(selection) if name not in (*valid_names, ROW_BREAK)]
    hint = f"The segments are {', '.join(valid_names)}. The presets are {', '.join(PRESETS)}."
    return f"unknown segment {', '.join(unknown_names)}. {hint}" if unknown_names else ""


def render_line(
    view: StatusLineView,
    selection: str,
    *,
    columns: int = 0,
    padding: int = 0,
    ascii_only: bool = False,
    error_message: str = "",
) -> str:
    """Return the status line for `selection`. If `columns` is 0, the width is unknown and no part is dropped."""
    rows: list[list[LinePart]] = [[]]
    names = expand_presets(selection)
    for name in names:
        if name == ROW_BREAK:
            rows.append([])
        elif name != "high-limits" or "limits" not in names:  # `limits` includes the high ones
            rows[-1] += render_segment(name, view)
    if error_message:
        rows[-1].append(LinePart(f"! {error_message}", 95, RED))
    rows = [row for row in rows if row] or [render_context(view)]  # an empty line would look like a failure
    margin = MARGIN_WIDTH if columns > 40 else 0
    width = max(1, columns - 2 * padding - margin) if columns else None
    return "\n".join(_fit_row(row, width, ascii_only) for row in rows)


def render_segment(name: str, view: StatusLineView) -> list[LinePart]:
    """Return the parts of the segment `name`, or one error part if there is no such segment."""
    if name in DEFAULT_SEGMENTS:
        return DEFAULT_SEGMENTS[name](view)
    return OPTIONAL_SEGMENTS[name](view) if name in OPTIONAL_SEGMENTS else [LinePart(f"! no segment {name}", 95, RED)]


def _render_limit(window: EffectiveWindow) -> list[LinePart]:
    """Return the compaction limit and its source, if the engine reported it or the percent override lowered it."""
    if not window.source.startswith((SOURCE_ENGINE, OVERRIDE_VARIABLE)):
        return []
    source = SOURCE_ENGINE if window.source.startswith(SOURCE_ENGINE) else window.source
    return [LinePart(f"limit {_mark_estimate(text.format_tokens(window.limit), window.estimated)} ({source})", 27)]


def _mark_estimate(value: str, is_estimated: bool) -> str:
    return f"≈{value}" if is_estimated else value


def _fit_row(parts: list[LinePart], width: int | None, ascii_only: bool) -> str:
    """Return `parts` styled and joined in `width` cells. Drop parts by priority, then truncate the last one left."""
    separator = " | " if ascii_only else " · "

    def join_contents(contents: list[str]) -> str:
        row = contents[0]
        for index in range(1, len(parts)):
            row += separator if parts[index - 1].use_separator or parts[index].use_separator else " "
            row += contents[index]
        return row

    if ascii_only:
        for part in parts:
            part.content = convert_to_ascii(part.content)
    while width and measure_width(join_contents([part.content for part in parts])) > width:
        if len(parts) == 1:
            truncated = truncate_to_width(parts[0].content, width)
            parts[0].content = convert_to_ascii(truncated) if ascii_only else truncated
            break
        parts.remove(min(reversed(parts), key=lambda part: part.priority))
    return join_contents([apply_style(part.content, part.colour, part.link) for part in parts])
