"""The widgets of the advice view: the summary, the list of recommended changes and the selected change's details."""

from collections.abc import Hashable
from typing import ClassVar

from textual.binding import Binding, BindingType

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.messages.advice import (
    SAVING_SUBJECT,
    build_formatter,
    describe_baseline,
    describe_change,
    describe_expensive_commands,
    describe_overrides,
    format_setting,
    summarize_advice,
)
from ctxlens_tui.feeds.messages.usage import get_note_mark
from ctxlens_tui.feeds.simulation.recommendations import Advice, SettingChange
from ctxlens_tui.widgets.layout import BLANK_ROW, Block, Filler, Panel, Priority, accumulate_blocks
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    align_left,
    align_right,
    render_definition,
    render_muted,
    render_paragraph,
    select_fitting,
)
from ctxlens_tui.widgets.tables.row_list import RowList
from ctxlens_tui.widgets.usage import UsageViewModel

TERM_WIDTH = 7
SAVING_WIDTH = 11


class AdviceSummary(Panel[UsageViewModel]):
    def build_variants(self, view_model: UsageViewModel, width: int) -> list[Block]:
        advice = view_model.advice
        if advice is None:
            return [Block(Priority.REQUIRED, [[render_muted("replaying…")]])]
        summary = summarize_advice(advice) + get_note_mark(view_model.notes, SAVING_SUBJECT)
        hint = "" if advice.has_enough_history else "Press → for a longer period."
        return accumulate_blocks(
            Block(Priority.REQUIRED, render_paragraph(summary, width, StyleRole.STRONG)),
            Block(Priority.NORMAL, render_paragraph(hint or describe_baseline(advice), width, StyleRole.MUTED)),
            Block(Priority.LOW, BLANK_ROW.lines),
        )


class ChangeList(Filler[UsageViewModel], RowList[SettingChange]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "choose", "copy", key_display="Enter", tooltip="Copy the selected setting")
    ]

    def __init__(self) -> None:
        super().__init__()
        self._advice: Advice | None = None

    def request_heights(self, view_model: UsageViewModel) -> dict[Priority, int]:
        # Set the items here and not in `draw_content`, because `ChangeCard` needs the selection to measure itself.
        if view_model.advice is not self._advice:
            self._advice = view_model.advice
            self.set_items(view_model.advice.changes if view_model.advice else ())
        self.max_height = len(self.items) + 1
        return {Priority.REQUIRED: 2, Priority.HIGH: self.max_height} if self.items else {}

    def draw_content(self, view_model: UsageViewModel, width: int, height: int) -> None:
        """Do nothing: the table renders its rows on demand."""

    def get_row_key(self, item: SettingChange) -> Hashable:
        return format_setting(item)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return action != "choose" or bool(self.items)

    def render_header(self, width: int) -> Line:
        return [render_muted(align_left("change", self._measure_titles(width)) + align_right("saves", SAVING_WIDTH))]

    def render_row(self, item: SettingChange, width: int) -> Line:
        assert self._advice
        description, title_width = describe_change(item), self._measure_titles(width)
        title = select_fitting([description.title, description.short_title or description.title], title_width)
        saving = build_formatter(self._advice).format_approximate(item.typical_saving)
        return [Span(align_left(title, title_width)), Span(align_right(saving, SAVING_WIDTH), StyleRole.SUCCESS)]

    def _measure_titles(self, width: int) -> int:
        return min(width - SAVING_WIDTH, max(text.measure_width(describe_change(item).title) for item in self.items))


class ChangeCard(Panel[UsageViewModel]):
    """The details of the change that is selected in `change_list`, followed by the tip on commands."""

    def __init__(self, change_list: ChangeList) -> None:
        super().__init__()
        self._change_list = change_list

    def build_variants(self, view_model: UsageViewModel, width: int) -> list[Block]:
        change, advice = self._change_list.selected, view_model.advice
        if advice is None:
            return []
        blocks = _build_change_blocks(change, advice, width) if change else []
        if tip_lines := render_definition("tip", describe_expensive_commands(advice), width, TERM_WIDTH):
            blocks.append(Block(Priority.LOW, [[], *tip_lines] if change else tip_lines))
        return accumulate_blocks(*blocks)


class FlatCurveNote(Panel[UsageViewModel]):
    """The sentence that replaces a curve with the same cost at every point."""

    def build_variants(self, view_model: UsageViewModel, width: int) -> list[Block]:
        advice = view_model.advice
        if advice is None or not advice.curve or advice.has_varying_curve:
            return []
        sentence = "The auto-compact window makes no difference: these sessions cost the same at every size."
        return [Block(Priority.NORMAL, render_paragraph(sentence, width, StyleRole.MUTED))]


def _build_change_blocks(change: SettingChange, advice: Advice, width: int) -> list[Block]:
    def build_definition(priority: Priority, term: str, definition: str) -> Block:
        return Block(priority, render_definition(term, definition, width, TERM_WIDTH))

    description, has_setting = describe_change(change), bool(change.option.setting)
    return [
        Block(Priority.LOW, BLANK_ROW.lines),
        build_definition(Priority.HIGH, "saves", build_formatter(advice).format_range(change.saving)),
        build_definition(Priority.REQUIRED, "paste" if has_setting else "type", format_setting(change)),
        build_definition(Priority.NORMAL, "into", text.collapse_home(advice.settings_path) if has_setting else ""),
        build_definition(Priority.NORMAL, "why", description.reason),
        build_definition(Priority.HIGH, "catch", description.drawback),
        build_definition(Priority.HIGH, "note", " ".join(describe_overrides(change.option.overrides))),
    ]
