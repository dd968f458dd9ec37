"""The panels on a session's outlook: its headroom and next step or, once it has ended, its summary."""

from heapq import nlargest

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.cache import Suggestion, choose_suggestion
from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.feeds.messages import notes, phrases
from ctxlens_tui.feeds.messages.units import describe_cost, format_cost
from ctxlens_tui.widgets.layout import BLANK_ROW, Block, Panel, Priority, ViewModel, accumulate_blocks
from ctxlens_tui.widgets.spans import (
    URGENCY_ROLES,
    Line,
    Span,
    pack_lines,
    render_heading,
    render_muted,
    render_paragraph,
    select_fitting,
    truncate_middle,
)

MIN_LABEL_WIDTH = 20
TOP_TURN_COUNT = 3


class HeadroomPanel(Panel[ViewModel]):
    """The turns left before compaction and the recent growth. For an ended session, the peak usage."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        snapshot = view_model.snapshot
        if not snapshot.requests:
            return []
        if snapshot.is_final:
            return accumulate_blocks(
                Block(Priority.REQUIRED, [render_heading("growth", _format_growth_summaries(snapshot), width)])
            )
        urgency = max(snapshot.urgency, snapshot.headroom.may_compact_next)
        summaries = phrases.format_remaining_turns(snapshot) or _format_headroom_without_forecast(snapshot)
        return accumulate_blocks(
            Block(Priority.REQUIRED, [render_heading("headroom", summaries, width, URGENCY_ROLES[urgency])]),
            Block(Priority.HIGH, _render_growth(snapshot, width)),
            Block(Priority.HIGH, _render_turn_cost(snapshot, width)),
            Block(Priority.HIGH, _render_compaction(snapshot, width)),
            Block(Priority.NORMAL, _render_compaction_effect(snapshot, width)),
        )


class SuggestionPanel(Panel[ViewModel]):
    """The cost per request of the current context, and one suggestion."""

    has_countdown = True

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        snapshot = view_model.snapshot
        if snapshot.action_costs is None or snapshot.is_final or snapshot.parent_id:
            return []
        costs, unit = snapshot.action_costs, snapshot.unit
        # Every other suggestion already says what compacting would do.
        shows_choices = choose_suggestion(snapshot, view_model.now) is Suggestion.BREAK_COST
        choices = select_fitting(phrases.format_restart_costs(costs, unit), width) if shows_choices else ""
        request_cost = select_fitting(phrases.format_request_cost(costs, unit), width - len("next ─ "))
        return accumulate_blocks(
            Block(Priority.LOW, BLANK_ROW.lines),
            Block(Priority.HIGH, [render_heading("next", [request_cost], width)]),
            Block(Priority.HIGH, render_paragraph(phrases.format_suggestion(snapshot, view_model.now), width)),
            Block(Priority.NORMAL, [[render_muted(choices)]] if choices else []),
        )


class SummaryPanel(Panel[ViewModel]):
    """An ended session's cost, its most expensive turns and the possible savings."""

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        snapshot = view_model.snapshot
        if not (snapshot.is_final and snapshot.requests):
            return []
        turns = text.format_count(len(snapshot.turns), "turn") if snapshot.turns else ""
        requests, cost = text.format_count(snapshot.cache.requests, "request"), notes.format_marked_cost(snapshot)
        paragraphs = [render_paragraph(sentence, width) for sentence in notes.format_tips(snapshot)]
        return accumulate_blocks(
            BLANK_ROW,
            Block(
                Priority.REQUIRED,
                [
                    render_heading(
                        "summary", (phrases.join_parts(cost, turns, requests), phrases.join_parts(cost, turns)), width
                    )
                ],
            ),
            Block(Priority.HIGH, _render_most_expensive_turns(snapshot, width)),
            Block(Priority.NORMAL, paragraphs[0] if paragraphs else []),
            *(Block(Priority.LOW, lines) for lines in paragraphs[1:]),
        )


def _format_headroom_without_forecast(snapshot: Snapshot) -> phrases.Variants:
    tokens = phrases.format_remaining_tokens(snapshot)
    expects_forecast = tokens and snapshot.turns and not (snapshot.overflows or snapshot.parent_id)
    return (phrases.join_parts(tokens, "too few turns to forecast"), tokens) if expects_forecast else (tokens,)


def _format_growth_summaries(snapshot: Snapshot) -> phrases.Variants:
    peak = f"peak {text.format_tokens(max(step.used for step in snapshot.requests))}"
    compactions = text.format_count(len(snapshot.compactions), "compaction") if snapshot.compactions else ""
    return phrases.join_parts(peak, compactions), peak


def _render_growth(snapshot: Snapshot, width: int) -> list[Line]:
    growth, largest = snapshot.growth, snapshot.largest_new_item
    if growth.last is None:
        return []
    last_growth = f"{text.format_token_delta(growth.last)} {'last' if snapshot.cursor_index is None else 'this'} turn"
    average = f" · {text.format_token_delta(growth.average)} average" if growth.average is not None else ""
    label_width = width - len(last_growth) - len(", mostly ")
    if (
        largest is None
        or not 0 < growth.last <= 2 * largest.tokens
        or label_width < min(len(largest.label), MIN_LABEL_WIDTH)
    ):
        return [[Span(last_growth), render_muted(select_fitting([average, ""], width - len(last_growth)))]]
    average = average if label_width - len(average) >= min(len(largest.label), MIN_LABEL_WIDTH + 4) else ""
    return [
        [
            Span(last_growth),
            render_muted(", mostly "),
            Span(truncate_middle(largest.label, label_width - len(average)), largest.kind),
            render_muted(average),
        ]
    ]


def _render_turn_cost(snapshot: Snapshot, width: int) -> list[Line]:
    if not (cost := phrases.format_last_turn_cost(snapshot)):
        return []
    turn = "last turn" if snapshot.cursor_index is None else "this turn"
    return [[Span(select_fitting([f"{turn} used {cost}", cost], width))]]


def _render_compaction(snapshot: Snapshot, width: int) -> list[Line]:
    """Return a line on the latest compaction if it occurred in the current turn, or else no lines."""
    if not snapshot.compactions or not (
        snapshot.wait_reason or any(turn.has_compaction for turn in snapshot.turns[-1:])
    ):
        return []
    return [[Span(select_fitting([f"◆ compacted: {phrases.format_compaction(snapshot.compactions[-1])}"], width))]]


def _render_compaction_effect(snapshot: Snapshot, width: int) -> list[Line]:
    effect = snapshot.compaction_effect
    if effect is None:
        return []
    amounts = f"{text.format_tokens(effect.dropped)} dropped, {text.format_tokens(effect.retained)} kept"
    variants = (f"messages: {amounts} · Enter for details", f"messages: {amounts}", amounts)
    return [[render_muted("  " + select_fitting(variants, width - 2))]]


def _render_most_expensive_turns(snapshot: Snapshot, width: int) -> list[Line]:
    turns = nlargest(TOP_TURN_COUNT, (turn for turn in snapshot.turns if turn.cost), lambda turn: turn.cost or 0)
    # Only the first cost names the quota.
    costs = [describe_cost(turn.cost, snapshot.unit) for turn in turns[:1]]
    costs += [format_cost(turn.cost, snapshot.unit) for turn in turns[1:]]
    items = [
        [Span(f"turn {turn.number}"), render_muted(f" {phrases.mark_cost(cost, turn.is_cost_estimated)}")]
        for turn, cost in zip(turns, costs, strict=True)
    ]
    if len(turns) < 2:
        return []
    lines = pack_lines([[render_muted("most expensive")], *items], width)
    return lines if len(lines) == 1 else pack_lines([[render_muted("top cost")], *items], width)[:1]
