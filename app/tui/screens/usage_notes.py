"""The screen that explains the marked figures of the spend, advice and limits screens."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from ctxlens_tui.app.tui.screens.base import TextScreen
from ctxlens_tui.feeds.messages.kinds import format_kind
from ctxlens_tui.feeds.messages.usage import ERROR_SUBJECT, NOTE_MARK, UsageNote, group_notes
from ctxlens_tui.widgets.spans import Line, StyleRole, render_paragraph, render_strong


class UsageNotesScreen(TextScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,asterisk,n", "dismiss", "back", key_display="Esc", tooltip="Go back")
    ]

    def __init__(self, notes: list[UsageNote]) -> None:
        super().__init__()
        self._notes = notes

    @property
    def can_switch_unit(self) -> bool:
        return False

    def render_title(self, width: int) -> Line:
        return [render_strong(f"notes on the figures marked {NOTE_MARK}")]

    def render_body(self, width: int) -> list[Line]:
        lines: list[Line] = []
        for subject, sentences in group_notes(self._notes).items():
            role = StyleRole.WARNING if subject == ERROR_SUBJECT else StyleRole.STRONG
            lines += [[], *render_paragraph(format_kind(subject), width, role)]
            lines += [line for sentence in sentences for line in render_paragraph(sentence, width)]
        return lines
