"""The base class of the tables, which renders only the visible rows, and their right-aligned columns."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

from msgspec import Struct
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ctxlens_tui.widgets.layout import render_strip
from ctxlens_tui.widgets.spans import Line, Span, StyleRole, align_right, render_muted, wrap_text

MAX_ROW_OFFSET = 10**9  # larger than any table, so that moving by it reaches the first or last row


class TableColumn(Struct, frozen=True):
    """A right-aligned column, which is hidden in a table narrower than `min_table_width`."""

    name: str
    width: int
    min_table_width: int = 0
    role: StyleRole = StyleRole.MUTED


class RowList[Item](ScrollView, can_focus=True, inherit_bindings=False):
    """A table with a cursor and a fixed header. Left, Right, Home and End are left unbound for history navigation."""

    DEFAULT_CSS = "RowList { overflow: hidden auto; scrollbar-size-vertical: 1; scrollbar-background: $background; }"
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False, key_display="↑ k", tooltip="Up a row"),
        Binding("down,j", "move(1)", show=False, key_display="↓ j", tooltip="Down a row"),
        Binding("pageup", "page(-1)", show=False, key_display="PgUp", tooltip="Up a page"),
        Binding("pagedown", "page(1)", show=False, key_display="PgDn", tooltip="Down a page"),
        Binding("g", f"move(-{MAX_ROW_OFFSET})", show=False, tooltip="To the first row"),
        Binding("G", f"move({MAX_ROW_OFFSET})", show=False, tooltip="To the last row"),
        Binding("enter", "choose", "open", key_display="Enter", tooltip="Open what is selected"),
    ]

    class Moved(Message):
        pass

    class Chosen(Message):
        def __init__(self, item: object) -> None:
            super().__init__()
            self.item = item

    def __init__(self) -> None:
        super().__init__()
        self.items: Sequence[Item] = ()
        self.cursor = 0
        self.empty_message = ""
        self.max_content_width = sys.maxsize  # keeps figures near their names on a wide screen
        self.has_cursor = True
        self.sibling: RowList[Any] | None = None  # a table that shares one cursor with this one

    def render_header(self, width: int) -> Line:
        raise NotImplementedError

    def render_row(self, item: Item, width: int) -> Line:
        raise NotImplementedError

    def get_row_key(self, item: Item) -> Hashable:
        """Return the key by which the cursor tracks `item` when the rows change."""
        raise NotImplementedError

    def should_open_on_first_click(self, item: Item) -> bool:
        return False

    def action_choose(self) -> None:
        """Post `Chosen` for the selected row, on Enter or a click."""
        if self.selected is not None:
            self.post_message(self.Chosen(self.selected))

    @property
    def selected(self) -> Item | None:
        return self.items[self.cursor] if self.items else None

    def set_items(self, items: Sequence[Item]) -> None:
        """Replace the rows, keeping the cursor on the selected item if it is still present."""
        if self.cursor and self.selected is not None:
            selected_key = self.get_row_key(self.selected)
            if self.cursor >= len(items) or self.get_row_key(items[self.cursor]) != selected_key:
                self.cursor = next(
                    (index for index, item in enumerate(items) if self.get_row_key(item) == selected_key), self.cursor
                )
        self.items, self.cursor = items, max(0, min(self.cursor, len(items) - 1))
        self.virtual_size = Size(0, len(items) + 1)
        self.refresh()

    def action_move(self, row_offset: int) -> None:
        self.select_row(self.cursor + row_offset)

    def select_row(self, index: int) -> None:
        """Move the cursor to the row nearest to `index`, taking it from `sibling`."""
        if self.sibling:
            self.sibling.has_cursor = False
            self.sibling.refresh()
        self.cursor, self.has_cursor = max(0, min(index, len(self.items) - 1)), True
        self.scroll_to_region(Region(0, self.cursor, 1, 2), animate=False, immediate=True)
        self.refresh()
        self.post_message(self.Moved())

    def action_page(self, page_offset: int) -> None:
        self.action_move(page_offset * max(1, self.size.height - 2))

    def on_click(self, event: events.Click) -> None:
        index = self.scroll_offset.y + event.y - 1
        if event.y and index < len(self.items):
            was_selected = self.has_cursor and index == self.cursor
            self.select_row(index)
            if was_selected or self.should_open_on_first_click(self.items[index]):
                self.action_choose()

    def render_line(self, y: int) -> Strip:
        width, index = self.scrollable_content_region.width, self.scroll_offset.y + y - 1
        is_cursor = self.has_cursor and y > 0 and index == self.cursor < len(self.items)
        return render_strip(
            self, lambda: self._build_line(y, index, min(width, self.max_content_width)), width, is_cursor=is_cursor
        )

    def _build_line(self, y: int, index: int, width: int) -> Line:
        if not self.items:
            return [render_muted(line) for line in ["", *wrap_text(self.empty_message, width)][y : y + 1]]
        if y == 0:
            return self.render_header(width)
        return self.render_row(self.items[index], width) if index < len(self.items) else []


def render_cells(columns: Sequence[TableColumn], cells: Mapping[str, str], width: int) -> Line:
    """Return one row's visible `columns`. `cells` maps each column's name to its text."""
    return [
        Span(align_right(cells[column.name], column.width), column.role)
        for column in columns
        if width >= column.min_table_width
    ]


def render_column_headers(columns: Sequence[TableColumn], width: int, **headers: str) -> Line:
    """Return the headers of the visible `columns`: each one's name, unless `headers` has a text for that name."""
    return [
        render_muted(align_right(headers.get(column.name, column.name), column.width))
        for column in columns
        if width >= column.min_table_width
    ]
