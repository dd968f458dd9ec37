"""The screen that shows the details of an item, a cache miss or a compaction."""

from collections.abc import Callable, Iterable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.widget import Widget

from ctxlens_tui.app.tui.screens.base import PaneScreen
from ctxlens_tui.app.tui.session_worker import NavigationEntry
from ctxlens_tui.feeds.session.inspection import Inspection
from ctxlens_tui.widgets.details import DetailContent, Pager, build_detail_content
from ctxlens_tui.widgets.spans import Line, render_strong, truncate_middle

MAX_CONTENT_WIDTH = 140


class DetailScreen(PaneScreen):
    AUTO_FOCUS = "Pager"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,enter", "dismiss", "back", key_display="Esc", tooltip="Go back")
    ]

    def __init__(self, detail: Inspection, load_detail: Callable[[NavigationEntry], Inspection | None]) -> None:
        """`load_detail` returned `detail`. It is called again, on the session worker's thread, for another unit."""
        super().__init__()
        self._detail, self._load_detail = detail, load_detail
        self._pager = Pager()
        self._content_by_width: dict[int, DetailContent] = {}  # caches only the most recent width

    def compose_body(self) -> Iterable[Widget]:
        return [self._pager]

    def render_title(self, width: int) -> Line:
        return [render_strong(truncate_middle(self._get_content(width).title, width))]

    def draw_body(self, size: Size) -> None:
        content = self._get_content(size.width)
        self._pager.set_content(content.header_lines, content.text, min(MAX_CONTENT_WIDTH, size.width), size.height)

    def handle_unit_change(self) -> None:
        self.app.session_worker.inspect_entry(
            lambda entry: self.call_later(self._replace_detail, self._load_detail(entry))
        )

    def _replace_detail(self, detail: Inspection | None) -> None:
        if detail:
            self._detail, self._content_by_width = detail, {}
            self.redraw_screen()

    def _get_content(self, width: int) -> DetailContent:
        if width not in self._content_by_width:
            content = build_detail_content(self._detail, self.app.clock(), min(MAX_CONTENT_WIDTH, width))
            self._content_by_width = {width: content}
        return self._content_by_width[width]
