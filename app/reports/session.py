"""One session as text or Markdown."""

from msgspec import Struct

from ctxlens_tui.app.reports.formats import (
    TableRows,
    escape_markdown,
    find_user_names,
    format_markdown_table,
    format_text_table,
    redact_user_names,
)
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.snapshot import Quota, Snapshot, Turn, WindowItem
from ctxlens_tui.feeds.messages import notes, phrases
from ctxlens_tui.feeds.messages.kinds import format_kind
from ctxlens_tui.feeds.messages.quotas import format_quota, format_quota_exhaustion, format_quota_label
from ctxlens_tui.feeds.messages.turns import describe_turn_cost, format_turn_cost, format_turn_prompt
from ctxlens_tui.feeds.messages.units import format_cost
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.transcript.records import MESSAGES, SYSTEM_AND_TOOLS

MAX_LISTED_ITEMS = 10


class Section(Struct):
    """One table of the text or Markdown report."""

    title: str
    headers: tuple[str, ...]
    alignments: str  # `<` or `>` for each column
    rows: TableRows


def format_session_text(snapshot: Snapshot, now: float, *, with_last_turn: bool = False) -> str:
    """Return the text report. `with_last_turn` describes that turn, and needs a snapshot with turn details."""
    title = phrases.join_parts(snapshot.name, text.get_base_name(snapshot.project), snapshot.session_id)
    blocks = [text.sanitize_line(title) + "\n"]
    for section in _build_sections(snapshot, now, is_public=False, with_last_turn=with_last_turn):
        heading = f"{section.title}\n" if section.title else ""
        rows = [section.headers, *section.rows] if any(section.headers) else section.rows
        blocks.append(heading + format_text_table(rows, section.alignments))
    return "\n".join(blocks)


def format_session_markdown(snapshot: Snapshot, now: float, *, with_last_turn: bool = False) -> str:
    """Return a report that is safe to publish. `with_last_turn` is as for `format_session_text`.

    It omits the session's name, prompts, command arguments, subagents' tasks, home directories and quotas.
    """
    user_names = find_user_names([snapshot.project, snapshot.details.transcript_path])
    blocks = [f"## Claude Code session {escape_markdown(snapshot.session_id)}\n"]
    for section in _build_sections(snapshot, now, is_public=True, with_last_turn=with_last_turn):
        heading = f"### {section.title}\n\n" if section.title else ""
        rows = [[redact_user_names(cell, user_names) for cell in row] for row in section.rows]
        blocks.append(heading + format_markdown_table(section.headers, rows, section.alignments))
    return "\n".join(blocks)


def _build_sections(snapshot: Snapshot, now: float, *, is_public: bool, with_last_turn: bool) -> list[Section]:
    """Return the report's non-empty sections. `is_public` omits conversation text and quotas, and lists the turns."""
    sections = [
        *(_build_last_turn_sections(snapshot, now, is_public=is_public) if with_last_turn and snapshot.turns else ()),
        _build_overview_section(snapshot, now, is_public=is_public, with_last_turn=with_last_turn),
        _build_categories_section(snapshot),
        _build_items_section(snapshot, is_public=is_public),
        _build_findings_section(snapshot),
        *([_build_turns_section(snapshot, now)] if is_public else ()),
        _build_compactions_section(snapshot, now),
        _build_misses_section(snapshot, now),
        _build_subagents_section(snapshot, is_public=is_public),
    ]
    return [section for section in sections if section.rows]


def _build_last_turn_sections(snapshot: Snapshot, now: float, *, is_public: bool) -> list[Section]:
    """Return the prompt and figures of the last turn of `snapshot`, and the largest messages that it added."""
    turn = snapshot.turns[-1]
    added_kinds = sorted(turn.added_kinds, key=lambda share: -share.tokens)
    values = {
        "prompt": "" if is_public else format_turn_prompt(turn),
        "started": _format_time(turn.started_at, now),
        "requests": phrases.join_parts(str(turn.requests), _format_turn_events(turn)),
        "cost": describe_turn_cost(turn, snapshot.unit),
        "added": f"{text.format_token_delta(turn.growth)} tokens",
        **{f"· {format_kind(share.kind)}": text.format_token_delta(share.tokens) for share in added_kinds},
    }
    items = [item for item in snapshot.items or () if item.turn == turn.number and item.category == MESSAGES]
    item_rows = [
        (text.format_tokens(item.tokens), _format_item_label(item, is_public=is_public))
        for item in items[:MAX_LISTED_ITEMS]
    ]
    return [
        Section(f"Turn {turn.number}", ("", ""), "<<", [(label, value) for label, value in values.items() if value]),
        Section(f"Largest items added in turn {turn.number}", ("tokens", "item"), "><", item_rows),
    ]


def _build_turns_section(snapshot: Snapshot, now: float) -> Section:
    rows = [
        (
            str(turn.number),
            _format_time(turn.started_at, now),
            str(turn.requests),
            text.format_token_delta(turn.growth),
            text.format_tokens(turn.used),
            format_turn_cost(turn, snapshot.unit),
            _format_turn_events(turn),
        )
        for turn in snapshot.turns
    ]
    headers = ("turn", "time", "requests", "added", "context", phrases.COST_HEADERS[snapshot.unit], "events")
    return Section("Turns", headers, "><>>>><", rows)


def _format_turn_events(turn: Turn) -> str:
    return phrases.join_parts("compaction" if turn.has_compaction else "", "cache miss" if turn.has_miss else "")


def _build_overview_section(snapshot: Snapshot, now: float, *, is_public: bool, with_last_turn: bool) -> Section:
    rows = [*_build_metric_rows(snapshot, now), *_build_next_cost_rows(snapshot, now)]
    if not is_public:
        rows += [_build_quota_row(quota, now) for quota in snapshot.quotas]
    rows += [("warning", notes.format_note(note)) for note in snapshot.notes if note.kind in notes.WARNING_NOTE_KINDS]
    return Section("Session at the end of that turn" if with_last_turn else "", ("", ""), "<<", rows)


def _format_session_cost(snapshot: Snapshot) -> str:
    """Format the session's total, with the notes that qualify it in parentheses."""
    cost, caveats = phrases.format_session_cost(snapshot), map(notes.format_note, notes.list_cost_notes(snapshot))
    return f"{cost} ({joined})".lstrip() if (joined := "; ".join(caveats)) else cost


def _build_metric_rows(snapshot: Snapshot, now: float) -> TableRows:
    """Return a label and a value for each metric that is known."""
    cache = snapshot.cache
    client_version = f"Claude Code {snapshot.version}" if snapshot.version else ""
    turn_count = text.format_count(len(snapshot.turns), "turn") if snapshot.turns else ""
    expiry_cost = _get_longest_variant(phrases.format_expiry_cost(cache, snapshot.unit, now))
    values = {
        "model": phrases.join_parts(format_model_name(snapshot.model), client_version),
        "session": phrases.join_parts(snapshot.status, turn_count, *notes.list_source_labels(snapshot)),
        "cost": _format_session_cost(snapshot),
        "window": phrases.format_window_usage(snapshot),
        "growth": _get_longest_variant(phrases.format_growth(snapshot)),
        "last turn": phrases.format_last_turn_cost(snapshot),
        "headroom": _get_longest_variant(phrases.format_headroom(snapshot)),
        "limit": _get_longest_variant(phrases.format_limit(snapshot)),
        "counted": phrases.COUNT_SOURCE_LABELS.get(snapshot.count_source, ""),
        "cache": phrases.join_parts(phrases.format_hit_ratio(cache), phrases.format_countdown(cache, now), expiry_cost),
        "misses": _get_longest_variant(phrases.format_miss_totals(cache, snapshot.unit)),
    }
    return [(label, value) for label, value in values.items() if value]


def _build_next_cost_rows(snapshot: Snapshot, now: float) -> TableRows:
    """Return the costs of continuing, compacting and clearing, followed by the suggestion if there is one."""
    if snapshot.action_costs is None:
        return []
    request_cost = _get_longest_variant(phrases.format_request_cost(snapshot.action_costs, snapshot.unit))
    restart_costs = _get_longest_variant(phrases.format_choice_costs(snapshot.action_costs, snapshot.unit))
    rows = [("next", phrases.join_parts(request_cost, restart_costs))]
    if not snapshot.is_final and (suggestion := phrases.format_suggestion(snapshot, now)):
        rows.append(("", suggestion))
    return rows


def _build_quota_row(quota: Quota, now: float) -> tuple[str, str]:
    label = format_quota_label(quota)
    return label, phrases.join_parts(
        _get_longest_variant(format_quota(quota, now)), format_quota_exhaustion(quota, now)
    )


def _build_categories_section(snapshot: Snapshot) -> Section:
    def build_row(label: str, tokens: int, *, is_estimated: bool = False) -> tuple[str, ...]:
        percent = text.compute_percent(tokens, snapshot.used or 1)
        return label, phrases.mark_estimated(text.format_tokens(tokens), is_estimated), f"{percent}%"

    rows = []
    for category in snapshot.categories:
        rows.append(build_row(format_kind(category.label), category.tokens, is_estimated=category.estimated))
        if category.name == MESSAGES:
            rows += [build_row(f"· {format_kind(share.kind)}", share.tokens) for share in snapshot.message_kinds]
    return Section("Categories", ("category", "tokens", "share"), "<>>", rows)


def _build_items_section(snapshot: Snapshot, *, is_public: bool) -> Section:
    rows = [
        (text.format_tokens(item.tokens), str(item.turn or ""), _format_item_label(item, is_public=is_public))
        for item in (snapshot.items or ())[:MAX_LISTED_ITEMS]
    ]
    return Section("Largest items", ("tokens", "turn", "item"), ">><", rows)


def _format_item_label(item: WindowItem, *, is_public: bool) -> str:
    """Return the label of `item` with its category, unless it is a message or the label already names that."""
    label = item.safe_label if is_public else item.label
    return label if item.category in (MESSAGES, SYSTEM_AND_TOOLS) else f"{label} ({format_kind(item.category)})"


def _build_findings_section(snapshot: Snapshot) -> Section:
    rows = [(text.format_tokens(finding.tokens), notes.format_finding(finding)) for finding in snapshot.findings]
    return Section("Suggestions", ("tokens", "suggestion"), "><", rows)


def _build_compactions_section(snapshot: Snapshot, now: float) -> Section:
    rows = [
        (_format_time(compaction.at, now), phrases.format_compaction(compaction)) for compaction in snapshot.compactions
    ]
    return Section("Compactions", ("time", "compaction"), "<<", rows)


def _build_misses_section(snapshot: Snapshot, now: float) -> Section:
    rows = [
        (
            _format_time(miss.at, now),
            phrases.format_miss_tokens(miss),
            phrases.format_miss_cost(miss, snapshot.unit),
            notes.format_miss_details(miss),
        )
        for miss in snapshot.cache.misses
    ]
    return Section("Cache misses", ("time", "tokens", phrases.COST_HEADERS[snapshot.unit], "cause"), "<>><", rows)


def _build_subagents_section(snapshot: Snapshot, *, is_public: bool) -> Section:
    rows = [
        (
            phrases.join_parts(subagent.kind or subagent.id, "" if is_public else subagent.task),
            subagent.status or "",
            format_model_name(subagent.model),
            "" if subagent.tokens is None else text.format_tokens(subagent.tokens),
            format_cost(subagent.cost, snapshot.unit) or "?",
        )
        for subagent in snapshot.subagents
    ]
    return Section(
        "Subagents", ("subagent", "status", "model", "tokens", phrases.COST_HEADERS[snapshot.unit]), "<<<>>", rows
    )


def _get_longest_variant(variants: tuple[str, ...]) -> str:
    """Return the first of a phrase's `variants`, which are ordered longest first, or "" if there is none."""
    return variants[0] if variants else ""


def _format_time(timestamp: float | None, now: float) -> str:
    return text.format_time(timestamp, now) if timestamp else ""
