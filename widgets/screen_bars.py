"""The bars around a screen's body: the title, the notifications and the key hints.

Notifications have their own rows above the key hints, so they never cover the content that they describe.
"""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct
from textual import events
from textual.app import App
from textual.binding import Binding

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.feeds.messages import notes, phrases
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.readers.source import ClientState, SessionStatus
from ctxlens_tui.widgets.layout import Canvas
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    align_left,
    measure_width,
    render_muted,
    render_strong,
    select_fitting,
    truncate_end,
    wrap_text,
)

HELP_ACTION, PALETTE_ACTION, BROWSER_ACTION = "help", "command_palette", "open_browser"
TRAILING_ACTIONS = (PALETTE_ACTION, HELP_ACTION)  # displayed last, as these two list every other binding
MIN_DESCRIPTION_WIDTHS = frozendict({PALETTE_ACTION: 72, HELP_ACTION: 80})  # a narrower bar shows only the key
OTHER_ACTIONS = "*"
# The order in which optional hints are given room. OTHER_ACTIONS stands for all unlisted ones, in binding order.
HINT_PRIORITIES = (
    *("show_view('lens')", "open_search", "cycle_order", OTHER_ACTIONS),
    *("show_view('contents')", "show_view('cache')", "app.open_spend", "app.open_limits", "show_view('turns')"),
    *("move_cursor('turn', -1)", "show_view('agents')", "show_view('details')", "toggle_turn_filter"),
    *(BROWSER_ACTION, "quit", "toggle_unit", PALETTE_ACTION),
)
ESCAPE_KEY_NAME = "Esc"
HINT_SEPARATOR = "  "
MAX_NOTIFICATION_LINES = 3
SCREEN_ROWS_PER_NOTIFICATION = 12
STATE_BADGES = frozendict(
    {
        ClientState.WAITING: Span("▲ waiting", StyleRole.WARNING),
        ClientState.BUSY: Span("● working", StyleRole.SUCCESS),
        ClientState.IDLE: render_muted("○ idle"),
    }
)
STATUS_BADGES = frozendict(
    {
        SessionStatus.LIVE: Span("● live", StyleRole.SUCCESS),
        SessionStatus.IDLE: render_muted("◐ idle"),
        SessionStatus.ENDED: render_muted("○ ended"),
    }
)
PREFERRED_NAME_WIDTH = 32  # the model and the duration are omitted before a name is truncated below this
MIN_NAME_WIDTH = 16  # and the project before it is truncated below this
MIN_WIDTH_FOR_SOURCE_LABEL = 50


class KeyHint(Struct):
    binding: Binding
    key_name: str
    is_current: bool = False
    is_key_only: bool = False

    @property
    def spans(self) -> Line:
        description = "" if self.is_key_only else f" {self.binding.description}"
        if self.is_current:
            return [Span(self.key_name + description, StyleRole.INVERSE), Span(HINT_SEPARATOR)]
        return [render_strong(self.key_name), render_muted(description + HINT_SEPARATOR)]


class KeyBar(Canvas):
    """The bottom line: a clickable hint for each active binding that fits."""

    DEFAULT_CSS = "KeyBar { height: 1; }"

    def __init__(self) -> None:
        super().__init__()
        self._hints: list[KeyHint] = []

    def render_hints(self, bindings: Iterable[Binding], width: int, current_action: str = "") -> Line:
        """Return the hints that fit in `width`, and store them for `on_click`.

        `bindings` is in display order. `current_action` is the action of the open view.
        """
        by_action = {binding.action: binding for binding in reversed(list(bindings)) if binding.show}
        hints = _select_fitting_hints(
            [
                KeyHint(binding, format_key(binding, get_back_key_name(self.app)), action == current_action)
                for action, binding in reversed(by_action.items())
            ],
            width,
        )
        self._hints = sorted(hints, key=_get_hint_sort_key)
        return [span for hint in self._hints for span in hint.spans]

    def on_click(self, event: events.Click) -> None:
        end = 0
        for hint in self._hints:
            end += measure_width(hint.spans)
            if event.x < end:
                self.app.simulate_key(hint.binding.key)
                return


class Notification(Struct, frozen=True):
    message: str
    title: str = ""
    role: StyleRole = StyleRole.STRONG
    alert_key: str = ""  # the notification is removed when this alert clears
    expires_at: float = 0  # on the time.monotonic() clock

    @property
    def full_text(self) -> str:
        return f"{self.title}: {self.message}" if self.title else self.message


def get_back_key_name(app: App[Any]) -> str:
    """Return the name of the key that goes back in `app`."""
    return getattr(app, "BACK_KEY_NAME", ESCAPE_KEY_NAME)


def format_key(binding: Binding, back_key_name: str) -> str:
    """Return the name of the key of `binding`, with `back_key_name` in place of Escape's."""
    name = binding.key_display or binding.key.partition(",")[0]
    return back_key_name if name == ESCAPE_KEY_NAME else name


def _select_required_hints(hints: list[KeyHint]) -> list[KeyHint]:
    """Return the hints that are always displayed: the help, the open view, and the key that leaves the screen."""
    back_hints = [hint for hint in hints if hint.binding.key_display == ESCAPE_KEY_NAME]
    actions = (HELP_ACTION,) if back_hints else (HELP_ACTION, BROWSER_ACTION)
    return back_hints + [hint for hint in hints if hint.is_current or hint.binding.action in actions]


def _select_fitting_hints(hints: list[KeyHint], width: int) -> list[KeyHint]:
    for hint in hints:
        hint.is_key_only = width < MIN_DESCRIPTION_WIDTHS.get(hint.binding.action, 0)
    selected = _select_required_hints(hints)
    free_width = width + len(HINT_SEPARATOR) - sum(measure_width(hint.spans) for hint in selected)
    for hint in sorted(hints, key=_get_hint_priority):
        if hint not in selected and measure_width(hint.spans) <= free_width:
            selected.append(hint)
            free_width -= measure_width(hint.spans)
    return [hint for hint in hints if hint in selected]


def _get_hint_priority(hint: KeyHint) -> int:
    action = hint.binding.action
    return HINT_PRIORITIES.index(action if action in HINT_PRIORITIES else OTHER_ACTIONS)


def _get_hint_sort_key(hint: KeyHint) -> tuple[int, str]:
    """Return a key that sorts numbered views first, then other hints in their order, then TRAILING_ACTIONS."""
    key, action = hint.binding.key, hint.binding.action
    if key.isdigit():
        return 0, key
    if action in TRAILING_ACTIONS:
        return 2 + TRAILING_ACTIONS.index(action), ""
    return 1, ""


def render_notifications(notifications: list[Notification], width: int, height: int) -> list[Line]:
    """Return the lines of the newest `notifications` that a screen of `height` rows allows."""
    visible = notifications[-max(1, height // SCREEN_ROWS_PER_NOTIFICATION) :]
    return [
        [Span("▌ ", notification.role), Span(line, notification.role)]
        for notification in visible
        for line in wrap_text(notification.full_text, width - 2)[:MAX_NOTIFICATION_LINES]
    ]


def render_current_title(snapshot: Snapshot, width: int) -> Line:
    """Return the title bar for the latest snapshot: the session's identity, cost and status."""
    status = [
        (STATE_BADGES[snapshot.client_state] if snapshot.client_state else STATUS_BADGES[snapshot.status])
        if snapshot.load_progress is None
        else render_muted(f"reading {text.compute_percent(snapshot.load_progress)}%")
    ]
    labels = notes.list_source_labels(snapshot)
    if labels and width >= MIN_WIDTH_FOR_SOURCE_LABEL:
        status.insert(0, render_muted(f"{labels[0]}  "))
    elif labels and not notes.format_marked_cost(snapshot).endswith(notes.NOTE_MARKER):
        status.insert(0, render_muted(f"{notes.NOTE_MARKER} "))
    free_width = width - measure_width(status) - 1
    return [render_strong(align_left(_format_identity(snapshot, free_width), free_width + 1)), *status]


def _format_identity(snapshot: Snapshot, width: int) -> str:
    """Return the session's name and cost, with as many of its project, model and duration as fit in `width`."""
    cost = notes.format_marked_cost(snapshot)
    if snapshot.parent_id:
        return phrases.join_parts(f"↳ {truncate_end(snapshot.name, width - len(cost) - 5)}", cost)
    project, model = text.get_base_name(snapshot.project), format_model_name(snapshot.model)
    duration = None if snapshot.elapsed_seconds is None else text.format_duration(snapshot.elapsed_seconds)
    layouts = (  # the text before the name, the text after it, and the width that the name needs
        (project, phrases.join_parts(model, cost, duration), PREFERRED_NAME_WIDTH),
        (project, phrases.join_parts(model, cost), PREFERRED_NAME_WIDTH),
        (project, cost, MIN_NAME_WIDTH),
        ("", cost, MIN_NAME_WIDTH // 2),
    )
    for prefix, suffix, min_name_width in layouts:
        name_width = (
            width - text.measure_width(phrases.join_parts(prefix, suffix)) - len(" · " if snapshot.name else "")
        )
        if name_width >= min(text.measure_width(snapshot.name), min_name_width):
            return phrases.join_parts(prefix, truncate_end(snapshot.name, name_width), suffix)
    return snapshot.name or cost


def render_historical_title(snapshot: Snapshot, now: float, width: int, *, is_playing: bool) -> Line:
    """Return the title bar for a historical snapshot: its position in the session."""
    last_turn = snapshot.later_turns[-1].number if snapshot.later_turns else snapshot.turn_number
    turn = f"turn {snapshot.turn_number} of {last_turn}" if snapshot.turn_number else ""
    request = f"request {len(snapshot.requests)} of {snapshot.total_request_count}"
    timestamp = text.format_time(snapshot.at, now) if snapshot.at else ""
    candidates = (
        (turn, request, timestamp, "End returns"),
        (turn or request, timestamp, "End returns"),
        (turn or request, "End returns"),
        (turn or request,),
    )
    prefix = " ▶ replaying" if is_playing else " ◀ back at"
    return [
        Span(
            align_left(
                select_fitting([f"{prefix} {phrases.join_parts(*parts)}" for parts in candidates], width), width
            ),
            StyleRole.INVERSE,
        )
    ]
