"""Footnotes for text and Markdown output. A note is printed only if its subject has been marked."""

from collections.abc import Iterable
from textwrap import wrap

from ctxlens_tui.app.reports.formats import escape_markdown
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.messages.usage import ERROR_SUBJECT, UsageNote, group_notes

MARKS = "*†‡§¶‖"  # one for each subject that a report can have


class Footnotes:
    def __init__(self, notes: Iterable[UsageNote]) -> None:
        self._texts = group_notes(notes)
        self._errors = self._texts.pop(ERROR_SUBJECT, [])
        self._marks: dict[str, str] = {}

    def assign_mark(self, subject: str) -> str:
        """Return the mark of `subject`, or "" if it has no note. Marks are assigned in order of first use."""
        if subject not in self._texts:
            return ""
        if subject not in self._marks:
            self._marks[subject] = MARKS[len(self._marks)]
        return self._marks[subject]

    def list_paragraphs(self) -> list[str]:
        """Return the footnote of each marked subject, followed by every error."""
        return [*(f"{mark} {' '.join(self._texts[subject])}" for subject, mark in self._marks.items()), *self._errors]

    def render_text(self, width: int) -> list[str]:
        return [
            line
            for paragraph in self.list_paragraphs()
            for line in wrap(
                text.sanitize_line(paragraph),
                width,
                subsequent_indent="  ",
                break_on_hyphens=False,
                break_long_words=False,
            )
        ]

    def render_markdown(self) -> list[str]:
        return [f"{escape_markdown(paragraph)}\n" for paragraph in self.list_paragraphs()]
