"""Format cache misses, notes, findings and alerts for display."""

from msgspec import Struct

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.alerts import Alert, AlertKind
from ctxlens_tui.feeds.analysis.snapshot import (
    CacheState,
    CauseTotal,
    Finding,
    FindingKind,
    Note,
    NoteKind,
    Snapshot,
)
from ctxlens_tui.feeds.messages import phrases
from ctxlens_tui.feeds.messages.units import describe_cost, format_cost
from ctxlens_tui.feeds.payload.counters import describe_miss_causes, get_miss_advice
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.timeline.requests import CacheMiss, CauseSource
from ctxlens_tui.feeds.transcript.records import TTL_SECONDS

EXPIRY_CAUSE_PREFIX = "ttl_expired_"
MIN_IDLE_FRACTION_OF_TTL = 0.9  # below 1, because our clock and Claude Code's differ slightly
MIN_TIP_USD = 0.1
MIN_TIP_COST_FRACTION = 0.05
MAX_FINDING_TIPS = 2
NO_QUOTA_USE_MESSAGE = (
    "This session is in dollars: it did not run on this machine's subscription, "
    "or too little usage has been recorded to convert it to percent."
)
# A subscription weighs the writes of both cache lifetimes alike, so the advice for dollars does not apply.
QUOTA_EXPIRY_ADVICE = (
    'Reply within five minutes, or set "promptCacheTtl": "1h": a plan seems to weigh its writes the same.'
)
CAUSE_SOURCE_LABELS = frozendict(
    {
        CauseSource.CLIENT: "reported by Claude Code",
        CauseSource.SERVER: "reported by the API",
        CauseSource.INFERRED: "cause inferred",
    }
)
# `{s}` is the plural suffix for `count`, and `{tokens}` is `count` formatted as tokens.
NOTE_TEMPLATES = frozendict(
    {
        NoteKind.FAULT: "{subject}",
        NoteKind.COPIED_REQUESTS: "the cost excludes {count:,} request{s} copied from another session",
        NoteKind.UNPRICED: "no list price for {subject}",
        NoteKind.AGENT_COST_MISSING: "the cost of {count:,} subagent{s} is missing or incomplete",
        NoteKind.OVERFLOW: "the context is larger than the reported {tokens} window",
        NoteKind.ARCHIVED_DIGEST: "archived: shown as it was before its transcript was truncated",
        NoteKind.TRANSCRIPT_DELETED: "transcript deleted: the figures were saved, but not the text",
        NoteKind.NO_TRANSCRIPT: "no transcript: categories are missing",
        NoteKind.WINDOW_ASSUMED: "transcript only: window and limit are assumed",
        NoteKind.WINDOW_UNKNOWN: "transcript only: the window is not known",
        NoteKind.CORRUPT_LINES: "skipped {count:,} unreadable line{s} in the {subject}",
        NoteKind.OTHER_SESSIONS: "skipped {count:,} other session{s} in this file",
    }
)
# Each note is a warning, qualifies the session's cost, or has a label that describes the source of the figures.
WARNING_NOTE_KINDS = (NoteKind.FAULT, NoteKind.OVERFLOW)
COST_NOTE_KINDS = (NoteKind.COPIED_REQUESTS, NoteKind.UNPRICED, NoteKind.AGENT_COST_MISSING)
SOURCE_LABELS = frozendict(  # in descending order of importance
    {
        NoteKind.CORRUPT_LINES: "lines skipped",
        NoteKind.OTHER_SESSIONS: "lines skipped",
        NoteKind.ARCHIVED_DIGEST: "archived",
        NoteKind.TRANSCRIPT_DELETED: "transcript deleted",
        NoteKind.NO_TRANSCRIPT: "no transcript",
        NoteKind.WINDOW_ASSUMED: "transcript only",
        NoteKind.WINDOW_UNKNOWN: "transcript only",
    }
)
NOTE_MARKER = "*"  # follows a figure that a note in the details view qualifies
FINDING_TEMPLATES = frozendict(
    {
        FindingKind.LARGE_MEMORY: "{subject} is sent with every request: trim it, or move parts to skills",
        FindingKind.LARGE_RESULT: "{subject} is one large result: ask for a part, or use a subagent",
        FindingKind.REPEATED_FILE: "{subject} is in the context {copies} times, although it did not change",
        FindingKind.UNUSED_SERVER: (
            "MCP server {subject} was never called: disable it before the next session (now would cause a cache miss)"
        ),
    }
)


class AlertText(Struct, frozen=True):
    title: str
    message: str


def format_miss_summary(miss: CacheMiss) -> str:
    """Return the causes of `miss`, each with the short description of what changed."""
    changes_by_cause = {change.cause: change.short_description or change.description for change in miss.cause_details}
    return _format_causes(miss, changes_by_cause)


def format_miss_details(miss: CacheMiss) -> str:
    """Return the causes of `miss` in full. If the server named them, add any idle time that exceeded the TTL."""
    causes = _format_causes(miss, {change.cause: change.description for change in miss.cause_details})
    idle_seconds = miss.idle_seconds
    if miss.cause_source == CauseSource.SERVER and idle_seconds:
        ttl_seconds = TTL_SECONDS.get(miss.previous_ttl)
        if ttl_seconds is not None and idle_seconds > ttl_seconds:
            return f"{causes}; also {_format_idle_expiry(idle_seconds, miss.previous_ttl)}"
    return causes


def format_miss_advice(causes: tuple[str, ...], unit: Unit) -> str:
    """Return how to avoid misses with `causes`, for a user who pays in `unit`."""
    advice = get_miss_advice(causes)
    return advice if unit is Unit.USD else advice.replace(get_miss_advice(("ttl_expired_5m",)), QUOTA_EXPIRY_ADVICE)


def _format_causes(miss: CacheMiss, changes_by_cause: dict[str, str]) -> str:
    prefix = "likely " if miss.cause_source == CauseSource.INFERRED and miss.causes != ("unknown",) else ""
    descriptions = (
        ": ".join(filter(None, (_format_cause(miss, cause), changes_by_cause.get(cause)))) for cause in miss.causes
    )
    return prefix + "; ".join(descriptions)


def _format_cause(miss: CacheMiss, cause: str) -> str:
    """Describe `cause`. A TTL expiry includes the idle time, if that is long enough to explain it."""
    ttl, idle_seconds = cause.removeprefix(EXPIRY_CAUSE_PREFIX), miss.idle_seconds
    is_expiry = cause.startswith(EXPIRY_CAUSE_PREFIX) and ttl in TTL_SECONDS
    if is_expiry and idle_seconds and idle_seconds >= MIN_IDLE_FRACTION_OF_TTL * TTL_SECONDS[ttl]:
        return _format_idle_expiry(idle_seconds, ttl)
    return describe_miss_causes((cause,))


def _format_idle_expiry(idle_seconds: float, ttl: str) -> str:
    return f"idle {text.format_duration(idle_seconds)}, past the {ttl} cache"


def format_note(note: Note) -> str:
    return NOTE_TEMPLATES[note.kind].format(
        subject=note.subject, count=note.count, s="" if note.count == 1 else "s", tokens=text.format_tokens(note.count)
    )


def list_source_labels(snapshot: Snapshot) -> list[str]:
    """Return the distinct labels of the notes on the files of `snapshot`, most important first."""
    kinds = {note.kind for note in snapshot.notes}
    return list(dict.fromkeys(label for kind, label in SOURCE_LABELS.items() if kind in kinds))


def list_cost_notes(snapshot: Snapshot) -> list[Note]:
    return [note for note in snapshot.notes if note.kind in COST_NOTE_KINDS]


def format_marked_cost(snapshot: Snapshot) -> str:
    """Format the session's total, followed by NOTE_MARKER if a note qualifies it."""
    cost = phrases.format_session_cost(snapshot)
    return cost + NOTE_MARKER if cost and list_cost_notes(snapshot) else cost


def format_finding(finding: Finding) -> str:
    return FINDING_TEMPLATES[finding.kind].format(subject=finding.subject, copies=finding.copy_count)


def format_tips(snapshot: Snapshot) -> list[str]:
    """Return cost-saving tips: the most expensive cause of misses, if it is significant, then the top findings."""
    min_cost = max(MIN_TIP_USD * snapshot.cost_per_usd, MIN_TIP_COST_FRACTION * (snapshot.cost or 0))
    significant_totals = (total for total in snapshot.cache.by_cause if (total.cost or 0) >= min_cost)
    most_expensive = max(significant_totals, key=lambda total: total.cost or 0, default=None)
    tips = [_describe_cause_total(most_expensive, snapshot.cache, snapshot.unit)] if most_expensive else []
    for top_finding in snapshot.findings[:MAX_FINDING_TIPS]:
        tips.append(f"{format_finding(top_finding)} ({text.format_tokens(top_finding.tokens)}).")
    return tips


def _describe_cause_total(total: CauseTotal, cache: CacheState, unit: Unit) -> str:
    """Return the cost of `total` and how to avoid it, with its share of all misses unless it covers them all."""
    cost = f"{describe_cost(total.cost, unit)} was spent on cache misses"
    if total.misses < len(cache.misses) and unit is not Unit.USD:
        cost = f"{total.misses} of {len(cache.misses)} misses cost {describe_cost(total.cost, unit)}"
    elif total.misses < len(cache.misses):
        amounts = " of ".join(filter(None, (text.format_dollars(total.cost), text.format_dollars(cache.missed_cost))))
        cost = f"{total.misses} of {len(cache.misses)} misses cost {amounts}"
    return f"{cost}: {describe_miss_causes(total.causes)}. {format_miss_advice(total.causes, unit)}"


def format_alert(alert: Alert, snapshot: Snapshot, now: float) -> AlertText:
    subject, cache, unit = alert.subject, snapshot.cache, snapshot.unit
    if isinstance(subject, CacheMiss):
        return AlertText(f"A cache miss cost {phrases.describe_miss_cost(subject, unit)}", format_miss_details(subject))
    if alert.kind == AlertKind.CACHE_EXPIRY:
        advice = phrases.format_break_suggestion(snapshot) or next(
            iter(phrases.format_expiry_cost(cache, unit, now)), ""
        )
        return AlertText(
            "The cache is about to go cold", phrases.join_parts(phrases.format_countdown(cache, now), advice)
        )
    title = (
        "Auto-compact is near" if snapshot.limit and snapshot.limit.compacts else "The context window is nearly full"
    )
    return AlertText(title, phrases.format_headroom(snapshot)[0])


def format_cold_notice(snapshot: Snapshot) -> phrases.Variants:
    """Format the cost of the next prompt on the cold cache of `snapshot`, and of `/compact` or `/clear` before it."""
    cache, costs, unit = snapshot.cache, snapshot.action_costs, snapshot.unit
    heading = f"Cold cache on {format_model_name(cache.next_model)}" if cache.next_model else "Cold cache"
    rewrite = f"sending writes {text.format_tokens(cache.cold_tokens or 0)} again"
    if not (costs and costs.cold_cost):  # the model has no list price, or the quota is exhausted
        return (f"{heading}: {rewrite}",)
    cost = phrases.mark_cost(describe_cost(costs.cold_cost, unit), unit is not Unit.USD)
    alternatives = ""
    if restarts := costs.restarts:
        compact_cost = phrases.mark_cost(format_cost(restarts.typical.cold_cost, unit), True)
        clear_cost = phrases.mark_cost(format_cost(restarts.cold_clear_cost, unit), True)
        alternatives = phrases.join_parts(f"/compact {compact_cost}", f"/clear {clear_cost}")
    return (
        phrases.join_parts(f"{heading}: {rewrite}, for {cost}", alternatives),
        phrases.join_parts(f"Cold cache: sending {cost}", alternatives),
        f"Cold cache: sending {cost}",
    )
