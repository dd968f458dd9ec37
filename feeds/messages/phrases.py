"""Format the values of a snapshot, identically for the pane and the reports.

A function that returns `Variants` gives alternative texts, longest first, so that the caller can choose one that fits.
An unknown value gives "" or no variants.
"""

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.messages.units import UNIT_SUFFIXES, describe_cost, format_cost
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.pricing import Unit
lazy from ctxlens_tui.feeds.analysis.cache import Suggestion, choose_break_suggestion, choose_suggestion
lazy from ctxlens_tui.feeds.analysis.snapshot import CacheState, SessionDetails, Snapshot
lazy from ctxlens_tui.feeds.payload.counters import is_initial_write
lazy from ctxlens_tui.feeds.payload.window import format_forecast
lazy from ctxlens_tui.feeds.simulation.overhead import ActionCosts
lazy from ctxlens_tui.feeds.timeline.requests import CacheMiss, TimelineCompaction

MAX_PAYBACK_REQUESTS = 999
NEAR_LIMIT_PERCENT = 25  # of the limit left; the same point at which the urgency rises
MAX_DISPLAYED_TURNS = 99  # the cap of `text.format_capped_turns`
COUNT_SOURCE_LABELS: frozendict[str | None, str] = frozendict(
    {
        "estimate": "locally, as an estimate",
        "context": "by your /context, and locally since",
        "exact": "exactly, by Claude Code",
        "feed": "from the status line's data only",
    }
)

COST_HEADERS = frozendict({Unit.USD: "cost", Unit.FIVE_HOURS: "of 5h", Unit.WEEK: "of week"})
MIN_REQUEST_PERCENT = 0.5  # a smaller cost per request is given as the number of requests that use 1%

type Variants = tuple[str, ...]


def mark_estimated(value: str, is_estimated: bool) -> str:
    """Return `value` prefixed with `≈` if `is_estimated`. An empty `value` stays empty."""
    return "≈" + value if is_estimated and value else value


def mark_cost(cost: str, is_estimated: bool) -> str:
    """Mark the formatted `cost` as `mark_estimated` does, unless it is an upper bound such as `<0.1%`."""
    return mark_estimated(cost, is_estimated and not cost.startswith("<"))


def join_parts(*parts: str | None) -> str:
    """Join the non-empty `parts` with ` · `."""
    return " · ".join(part for part in parts if part)


def format_window_usage(snapshot: Snapshot) -> str:
    """Format the window usage as `45.9k of 200k used · 23%`, or return the reason that it is not known yet."""
    if snapshot.used is None:
        return snapshot.wait_reason
    tokens = text.format_tokens(snapshot.used)
    if snapshot.limit:
        window_size = mark_estimated(text.format_tokens(snapshot.limit.window), snapshot.limit.is_approximate)
        tokens += f" of {window_size}"
    return join_parts(f"{tokens} used", None if snapshot.percent is None else f"{snapshot.percent}%")


def format_window_heading(snapshot: Snapshot) -> Variants:
    """Format the window usage for a heading, which omits `used` if the window size is known."""
    window_usage = format_window_usage(snapshot)
    return (window_usage.replace(" used", "") if snapshot.limit else window_usage,)


def format_window_status(snapshot: Snapshot) -> Variants:
    """Format the window usage for the lens. Near the limit, Claude Code's own figure has priority over the rest."""
    (window_usage,) = format_window_heading(snapshot)
    percent = snapshot.headroom.percent
    if percent is None or percent > NEAR_LIMIT_PERCENT or snapshot.is_final:
        return (window_usage,)
    remaining, tokens = format_percent_left(snapshot), text.format_tokens(snapshot.used or 0)
    return join_parts(window_usage, remaining), join_parts(tokens, remaining), remaining, window_usage


def format_percent_left(snapshot: Snapshot) -> str:
    """Format the share of the limit that is left as Claude Code does: `9% until auto-compact`."""
    if snapshot.headroom.percent is None or snapshot.limit is None:
        return ""
    return mark_estimated(f"{snapshot.headroom.percent}% until auto-compact", snapshot.limit.is_approximate)


def format_session_cost(snapshot: Snapshot) -> str:
    """Format the session's total. A subscriber's is in percent of the week, if that is known."""
    if total := snapshot.quota_total:
        return mark_cost(describe_cost(total.percent, total.unit), snapshot.cost_estimated)
    if snapshot.unit is Unit.USD:
        return mark_estimated(text.format_dollars(snapshot.cost), snapshot.cost_estimated)
    return mark_cost(describe_cost(snapshot.cost, snapshot.unit), snapshot.cost_estimated)


def format_last_turn_cost(snapshot: Snapshot) -> str:
    """Format the last turn's cost as `3.2% of five hours`. Return "" in dollars, or if another session made it."""
    if snapshot.unit is Unit.USD or not snapshot.turns or snapshot.turns[-1].is_copy:
        return ""
    turn = snapshot.turns[-1]
    return mark_cost(describe_cost(turn.cost, snapshot.unit), turn.is_cost_estimated)


def format_growth(snapshot: Snapshot) -> Variants:
    """Format the token growth of the last turn and the average growth per turn."""
    if snapshot.growth.last is None:
        return ()
    last_turn = f"{text.format_token_delta(snapshot.growth.last)} last turn"
    if snapshot.growth.average is None:
        return (last_turn,)
    average = text.format_token_delta(snapshot.growth.average)
    turns = text.format_count(snapshot.growth.turn_count, "turn")
    return f"{last_turn}, {average} average over {turns}", f"{last_turn}, {average} avg", last_turn


def format_remaining_turns(snapshot: Snapshot) -> Variants:
    """Format the forecast of the turns that remain before the limit, with its likely range."""
    headroom, limit = snapshot.headroom, snapshot.limit
    if headroom.turns is None or limit is None:
        return ()
    if headroom.turns == 0:
        return (format_forecast(0, compacts=limit.compacts),)
    noun = "turn" if headroom.turns == 1 else "turns"
    turns = mark_estimated(f"{text.format_capped_turns(headroom.turns)} {noun}", limit.is_approximate)
    if headroom.may_compact_next:
        warning = "the next turn may compact" if limit.compacts else "the next turn may not fit"
        return f"{turns}, but {warning}", warning
    if headroom.turns_low is None or headroom.turns_high is None or headroom.turns_low >= MAX_DISPLAYED_TURNS:
        return (turns,)
    if headroom.turns >= MAX_DISPLAYED_TURNS:  # the upper bound would be displayed as the same number
        return f"{turns} (likely at least {headroom.turns_low})", turns
    low, high = headroom.turns_low, text.format_capped_turns(headroom.turns_high)
    return f"{turns} (likely {low} to {high})", f"{turns} ({low} to {high})", turns


def format_remaining_tokens(snapshot: Snapshot) -> str:
    token_count, limit = snapshot.headroom.tokens, snapshot.limit
    if token_count is None or limit is None:
        return ""
    return mark_estimated(f"{text.format_tokens(token_count)} left", limit.is_approximate)


def format_headroom(snapshot: Snapshot) -> Variants:
    """Format the remaining turns and tokens, or only the tokens if there is no forecast."""
    remaining_tokens = format_remaining_tokens(snapshot)
    if turn_variants := format_remaining_turns(snapshot):
        return tuple(f"{turns}, {remaining_tokens}" for turns in turn_variants)
    return (remaining_tokens,) if remaining_tokens else ()


def format_limit(snapshot: Snapshot) -> Variants:
    """Format the limit with its meaning and its source."""
    limit = snapshot.limit
    if limit is None:
        return ()
    tokens = mark_estimated(text.format_tokens(limit.tokens), limit.is_approximate)
    meaning = "where auto-compact runs" if limit.compacts else "the whole window"
    return f"{tokens}, {meaning} ({limit.source})", f"{tokens} ({limit.source})"


def format_limit_label(snapshot: Snapshot) -> Variants:
    """Format the limit as a label, such as `auto-compact at 167k`."""
    limit = snapshot.limit
    if limit is None:
        return ()
    tokens = mark_estimated(text.format_tokens(limit.tokens), limit.is_approximate)
    label = f"auto-compact at {tokens}" if limit.compacts else f"full at {tokens}"
    return f"{label} ({limit.source})", label, f"limit {tokens}", tokens


def format_hit_ratio(cache: CacheState) -> str:
    if cache.hit_ratio is None:
        return ""
    if is_initial_write(cache.requests, cache.hit_ratio):
        return "first request"
    return mark_estimated(f"{text.compute_percent(cache.hit_ratio)}% hit", cache.estimated)


def format_countdown(cache: CacheState, now: float) -> str:
    """Format the time until `cache` expires as `4:05 left`, or as `cold` once it has expired."""
    remaining_seconds = cache.get_seconds_left(now)
    if remaining_seconds is None:
        return ""
    if remaining_seconds == 0:
        return "cold"
    minutes, seconds = divmod(int(remaining_seconds), 60)
    return f"{minutes}:{seconds:02} left"


def format_expiry_cost(cache: CacheState, unit: Unit, now: float) -> Variants:
    """Format the tokens that must be written again after `cache` expires, and their cost."""
    if not cache.cold_tokens:
        return ()
    if cache.next_model:
        condition = f"next prompt, on {format_model_name(cache.next_model)}"
    elif cache.get_seconds_left(now) == 0:
        condition = "next prompt"
    else:
        condition = "if it goes cold"
    tokens = text.format_tokens(cache.cold_tokens)
    cost_suffix = "" if cache.cold_cost is None else f", {_mark_forecast(describe_cost(cache.cold_cost, unit), unit)}"
    return (
        f"{condition}: {tokens} to write again{cost_suffix}",
        f"{condition}: {tokens}{cost_suffix}",
        f"{condition}: {cost_suffix.removeprefix(', ') or tokens}",
    )


def format_cache_status(cache: CacheState, now: float) -> Variants:
    """Format the hit ratio and the countdown. The short variant prefers the countdown."""
    ratio, remaining_time = format_hit_ratio(cache), format_countdown(cache, now)
    return join_parts(ratio, remaining_time), remaining_time or ratio


def format_miss_totals(cache: CacheState, unit: Unit) -> Variants:
    """Format the count, tokens and cost of all the misses of `cache`."""
    if not cache.misses:
        return () if cache.hit_ratio is None else ("none",)
    count = str(len(cache.misses))
    tokens, cost = text.format_tokens(cache.missed_tokens), describe_cost(cache.missed_cost, unit)
    return join_parts(count, f"{tokens} written again", cost), join_parts(count, tokens, cost)


def format_miss_cost(miss: CacheMiss, unit: Unit) -> str:
    return mark_cost(format_cost(miss.cost, unit), miss.is_cost_estimated)


def describe_miss_cost(miss: CacheMiss, unit: Unit) -> str:
    """Describe the cost of `miss`. One that used none of an exhausted quota is given at list price."""
    if not miss.cost:
        return text.format_dollars(miss.list_usd)
    return mark_cost(describe_cost(miss.cost, unit), miss.is_cost_estimated)


def format_miss_tokens(miss: CacheMiss) -> str:
    return "" if miss.tokens is None else mark_estimated(text.format_tokens(miss.tokens), miss.has_estimated_tokens)


def format_compaction(compaction: TimelineCompaction) -> str:
    """Format `compaction` as `auto from 167k to 20.1k`, omitting the parts that are unknown."""
    parts = (
        "while idle" if compaction.idle else compaction.trigger,
        f"from {text.format_tokens(compaction.tokens_before)}" if compaction.tokens_before else "",
        f"to {text.format_tokens(compaction.tokens_after)}" if compaction.tokens_after else "",
    )
    return " ".join(filter(None, parts))


def build_detail_rows(snapshot: Snapshot) -> dict[str, str]:
    """Return the values of the details view by label, omitting those that are unknown."""
    details = snapshot.details
    rows = {
        "name": snapshot.name,
        "session": snapshot.session_id,
        "project": snapshot.project,
        "model": snapshot.model,
        "cost": format_session_cost(snapshot),
        "limit": next(iter(format_limit(snapshot)), ""),
        "next": _format_next_costs(snapshot),
        "counted": COUNT_SOURCE_LABELS.get(snapshot.count_source, ""),
        "wall time": _format_optional_duration(details.wall_seconds),
        "API time": _format_optional_duration(details.api_seconds),
        "lines changed": _format_line_counts(details),
        "effort": details.effort,
        "thinking": _format_flag(details.thinking),
        "fast mode": _format_flag(details.fast_mode),
        "output style": details.output_style,
        "agent": details.agent,
        "worktree": " on ".join(filter(None, (details.worktree, details.branch))),
        "pull request": _format_pull_request(details),
        "version": snapshot.version,
        "transcript": details.transcript_path,
        "feed": details.feed_path,
    }
    return {label: value for label, value in rows.items() if value}


def _format_next_costs(snapshot: Snapshot) -> str:
    costs, unit = snapshot.action_costs, snapshot.unit
    if costs is None or snapshot.is_final or snapshot.parent_id:
        return ""
    return join_parts(format_request_cost(costs, unit)[0], format_choice_costs(costs, unit)[0])


def _format_optional_duration(seconds: float | None) -> str:
    return "" if seconds is None else text.format_duration(seconds)


def _format_flag(is_enabled: bool | None) -> str:
    if is_enabled is None:
        return ""
    return "on" if is_enabled else "off"


def _format_line_counts(details: SessionDetails) -> str:
    counts = {"added": details.lines_added, "removed": details.lines_removed}
    return ", ".join(f"{count:,} {label}" for label, count in counts.items() if count is not None)


def _format_pull_request(details: SessionDetails) -> str:
    number = f"#{details.pull_request}" if details.pull_request else ""
    return join_parts(number, details.review_state.replace("_", " "), details.pull_request_url)


def format_request_cost(choices: ActionCosts, unit: Unit) -> Variants:
    """Format the cost of reading the current window from the cache in one more request."""
    cost = choices.request_cost
    if unit is Unit.USD:
        rate = f"{text.format_cents(cost)} per request"
    elif 0 < cost < MIN_REQUEST_PERCENT:
        request_count = int(float(f"{1 / cost:.2g}"))  # the weight of a cache read is too uncertain for more digits
        rate = f"≈1%{UNIT_SUFFIXES[unit]} per {request_count:,} requests"
        return f"{rate} to re-read the context", rate, f"≈1% {COST_HEADERS[unit]} per {request_count:,} requests"
    else:
        rate = f"≈{describe_cost(cost, unit)} per request"
    return f"{rate} to re-read the context", rate


def format_choice_costs(choices: ActionCosts, unit: Unit) -> Variants:
    """Format the costs of `/compact`, of `/clear` and of letting the cache expire, assuming that it is warm now.

    Display it with `format_request_cost`, which names the quota.
    """
    cold = f"cold cache {_mark_forecast(format_cost(choices.cold_cost, unit), unit)}"
    return tuple(join_parts(restarts, cold) for restarts in format_restart_costs(choices, unit) or ("",))


def format_restart_costs(choices: ActionCosts, unit: Unit) -> Variants:
    """Format the costs of `/compact` and of `/clear` on a warm cache."""
    if choices.restarts is None:
        return ()
    compact = f"/compact {_format_estimate(choices.restarts.typical.cost, unit)}"
    clear = f"/clear {_format_estimate(choices.restarts.clear_cost, unit)}"
    request_count = choices.restarts.typical.payback_requests
    paybacks = ["no saving"]
    if request_count and request_count <= MAX_PAYBACK_REQUESTS:
        paybacks = [f"saves after {text.format_count(request_count, 'request')}", f"saves after {request_count} req"]
    return *(join_parts(f"{compact}, {payback}", clear) for payback in paybacks), join_parts(compact, clear), compact


def format_suggestion(snapshot: Snapshot, now: float) -> str:
    """Return a sentence on what to do next, or "" while the session is cheap. It never recommends `/clear`."""
    return _describe_suggestion(choose_suggestion(snapshot, now), snapshot)


def format_break_suggestion(snapshot: Snapshot) -> str:
    """Return a sentence on the cost of a break that outlasts the cache, or "" if that is unknown."""
    return (
        _describe_suggestion(choose_break_suggestion(snapshot.action_costs), snapshot) if snapshot.action_costs else ""
    )


def _describe_suggestion(suggestion: Suggestion, snapshot: Snapshot) -> str:
    choices, unit = snapshot.action_costs, snapshot.unit
    if choices is None or suggestion is Suggestion.NONE:
        return ""
    if suggestion is Suggestion.CACHE_COLD:
        return _describe_cold_choices(choices, unit)
    cold_cost, restarts = _mark_forecast(describe_cost(choices.cold_cost, unit), unit), choices.restarts
    long_break = "break of over an hour" if snapshot.cache.ttl == "1h" else "break of over 5 minutes"
    if suggestion is Suggestion.CLIENT_COMPACTS:
        return f"On a {long_break} Claude Code is likely to compact first, which avoids {cold_cost} for a cold cache."
    if restarts and suggestion is Suggestion.COMPACT:
        compact_cost = mark_cost(describe_cost(restarts.typical.cost, unit), True)
        requests = text.format_count(restarts.typical.payback_requests or 0, "request")
        return f"/compact costs {compact_cost}, and saves after about {requests}."
    if restarts and suggestion is Suggestion.COMPACT_BEFORE_BREAK:
        compact_cost = _format_estimate(restarts.typical.before_break_cost, unit)
        return f"A {long_break} would cost {cold_cost}, or {compact_cost} if you compact first."
    return f"A {long_break} would cost {cold_cost}."


def _describe_cold_choices(choices: ActionCosts, unit: Unit) -> str:
    """Return the costs of continuing, of `/compact` and of `/clear` after the cache has expired."""
    continuation = f"The cache is cold: continuing costs {_mark_forecast(describe_cost(choices.cold_cost, unit), unit)}"
    if choices.restarts is None:
        return f"{continuation}."
    compact_cost = _format_estimate(choices.restarts.typical.cold_cost, unit)
    clear_cost = _format_estimate(choices.restarts.cold_clear_cost, unit)
    return f"{continuation}, /compact {compact_cost} (loses detail), /clear {clear_cost} (loses the conversation)."


def _format_estimate(cost: float, unit: Unit) -> str:
    """Format the estimated `cost`. A percentage of 0 is an upper bound, because every request uses some quota."""
    return mark_cost(format_cost(cost, unit), True) if cost or unit is Unit.USD else "<0.1%"


def _mark_forecast(cost: str, unit: Unit) -> str:
    """Mark the formatted `cost` of a future request, which is exact in dollars but rests on a quota's recent scale."""
    return mark_cost(cost, unit is not Unit.USD)
