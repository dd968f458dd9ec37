"""The input that filters a table. It has a module of its own, as Textual's Input is slow to import."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Input


class SearchBox(Input):
    """A one-line input that filters `table`. It is removed when it loses the focus."""

    DEFAULT_CSS = "SearchBox { dock: bottom; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "cancel_search", show=False),
        Binding("enter,down", "focus_table", show=False),
    ]

    def __init__(self, search_text: str, table: Widget | None, back_key_name: str) -> None:
        super().__init__(
            search_text,
            placeholder=f"filter · Enter keeps it, {back_key_name} clears it",
            compact=True,
            select_on_focus=False,
        )
        self._table = table

    async def mount_and_focus(self, screen: Screen[None]) -> None:
        await screen.mount(self)
        screen.set_focus(self)

    def action_cancel_search(self) -> None:
        self.screen.post_message(Input.Changed(self, ""))
        self.action_focus_table()

    def action_focus_table(self) -> None:
        self.screen.set_focus(self._table)

    def on_blur(self) -> None:
        """Remove the box when the focus moves within the app, but not when the terminal itself loses the focus."""
        if self.app.app_focus:
            self.disabled = True  # removal is asynchronous, and a click meanwhile must not focus the box again
            self.remove()
