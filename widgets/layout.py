"""The base widgets, and the container that allocates screen rows to them by priority."""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from typing import Any, ClassVar

from msgspec import Struct
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from ctxlens_tui.feeds.analysis.snapshot import Snapshot
from ctxlens_tui.widgets.spans import Line, get_palette, render_error

GUTTER_WIDTH = 3


class Canvas(Widget):
    """A widget that displays a list of lines."""

    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[Line] = []

    def set_lines(self, lines: list[Line]) -> None:
        """Replace the lines, and repaint only those that changed."""
        previous, self.lines = self.lines, lines
        if len(previous) != len(lines):
            self.refresh()
        elif dirty_regions := [Region(0, y, self.size.width, 1) for y, line in enumerate(lines) if line != previous[y]]:
            self.refresh(*dirty_regions)

    def draw_lines(self, build_lines: Callable[[], list[Line]]) -> None:
        """Display the result of `build_lines`, or an error line if it raises, so that the app keeps running."""
        try:
            self.set_lines(build_lines())
        except Exception as error:
            self.set_lines([render_error(type(self).__name__, error)])

    def render_line(self, y: int) -> Strip:
        return render_strip(self, lambda: self.lines[y] if y < len(self.lines) else [], self.size.width)


class SessionShare(Struct, frozen=True):
    """One session's cost within the five-hour quota period."""

    session_id: str
    name: str
    usd: float
    percent: float | None  # of five hours; None with too few readings, or for a session on an API key


class QuotaShares(Struct, frozen=True):
    """What used the current five-hour period."""

    sessions: tuple[SessionShare, ...] = ()  # in descending order of percent
    external_percent: float | None = None


NO_QUOTA_SHARES = QuotaShares()


class ViewModel(Struct, frozen=True):
    """The data that a session's views display."""

    snapshot: Snapshot
    now: float  # for a historical snapshot, the time of the selected request
    quota_shares: QuotaShares = NO_QUOTA_SHARES


class Priority(IntEnum):
    """The order in which rows are allocated. Every widget is served at one priority before any at the next."""

    REQUIRED = 0
    HIGH = 1
    NORMAL = 2
    LOW = 3
    LOWEST = 4


class Block(Struct, frozen=True):
    """Lines that are displayed together or not at all."""

    priority: Priority
    lines: list[Line]


BLANK_ROW = Block(Priority.NORMAL, [[]])


class Panel[T](Canvas):
    """A widget that has several variants of fixed height, built from a view model of type `T`."""

    has_countdown: ClassVar[bool] = False  # whether its lines change every second

    def build_variants(self, view_model: T, width: int) -> list[Block]:
        """Return the alternative renderings, shortest first. An empty list hides the panel."""
        raise NotImplementedError


class Spacer(Panel[object]):
    """A blank row between two sections, if the height allows."""

    def build_variants(self, view_model: object, width: int) -> list[Block]:
        return [BLANK_ROW]


class Filler[T]:
    """A mixin for a widget that can be drawn at any height, and so expands into unallocated rows."""

    max_height = 1000

    def request_heights(self, view_model: T) -> dict[Priority, int]:
        """Return the requested height at each priority. An empty dictionary hides the widget."""
        raise NotImplementedError

    def draw_content(self, view_model: T, width: int, height: int) -> None:
        """Update the widget for its allocated `width` and `height`."""
        raise NotImplementedError


class Column(Struct):
    widgets: Sequence[Widget]
    width: int | None = None  # None means the width that the other columns do not use
    is_optional: bool = False  # it is omitted while its widgets have nothing to display


class HeightOption(Struct):
    """A height that a widget requests at one priority."""

    priority: Priority
    height: int
    variant: Block | None = None  # None for a Filler


class RowAllocation(Struct):
    """One widget's height options, and the height allocated to it so far."""

    widget: Widget
    options: list[HeightOption]
    granted_count: int = 0
    height: int = 0

    def grant_next_option(self, priority: Priority, free_rows: int) -> int | None:
        """Grant the next option and return the rows added, or None if it is below `priority` or exceeds `free_rows`."""
        option = self.options[self.granted_count] if self.granted_count < len(self.options) else None
        if option is None or option.priority > priority or option.height - self.height > free_rows:
            return None
        added_rows, self.height = max(0, option.height - self.height), max(self.height, option.height)
        self.granted_count += 1
        return added_rows


class PanelLayout[T](Widget):
    """A container that positions panels and fillers in columns."""

    DEFAULT_CSS = """
    PanelLayout { height: 1fr; }
    PanelLayout > * { position: absolute; width: 0; height: 0; }
    """

    def __init__(self, *widgets: Widget, build_columns: Callable[[Size], list[Column]] | None = None) -> None:
        """Use `build_columns` to assign `widgets` to columns for a size. The default is a single column."""
        super().__init__(*widgets)
        self.widgets = widgets
        self._build_columns = build_columns or (lambda _: [Column(widgets)])
        self._regions: dict[Widget, Region] = {}
        self._allocations: list[RowAllocation] = []

    def draw_widgets(self, view_model: T, size: Size) -> None:
        """Allocate `size` among the widgets, then position and draw them."""
        columns = [column for column in self._build_columns(size) if not _can_omit(column, view_model)]
        flexible_width = size.width - GUTTER_WIDTH * (len(columns) - 1) - sum(column.width or 0 for column in columns)
        regions, self._allocations, x = dict.fromkeys(self.widgets, Region()), [], 0
        for column in columns:
            regions |= self._draw_column(
                column.widgets, view_model, Region(x, 0, column.width or flexible_width, size.height)
            )
            x += (column.width or flexible_width) + GUTTER_WIDTH
        for widget, region in regions.items():
            if region != self._regions.get(widget):
                widget.styles.offset = region.offset
                widget.styles.width, widget.styles.height = region.size
        self._regions = regions

    def redraw_countdowns(self, view_model: T) -> bool:
        """Redraw only the panels with a countdown, so that an idle pane uses little CPU.

        Return False if a height has changed, in which case the caller must call `draw_widgets`.
        """
        for allocation in self._allocations:
            widget = allocation.widget
            if isinstance(widget, Panel) and widget.has_countdown and allocation.granted_count:
                region = self._regions[widget]
                options = _list_height_options(widget, view_model, region.width)
                if [option.height for option in options] != [option.height for option in allocation.options]:
                    return False
                _draw_widget(widget, options[allocation.granted_count - 1], view_model, region)
        return True

    def _draw_column(self, widgets: Sequence[Widget], view_model: T, area: Region) -> dict[Widget, Region]:
        """Draw `widgets` from top to bottom in `area`, and return the region of each."""
        allocations = [
            RowAllocation(widget, _list_height_options(widget, view_model, area.width)) for widget in widgets
        ]
        _expand_fillers(allocations, _allocate_rows(allocations, area.height))
        self._allocations += allocations
        regions, y = {}, area.y
        for allocation in allocations:
            region = regions[allocation.widget] = Region(area.x, y, area.width, allocation.height)
            if allocation.granted_count:
                _draw_widget(allocation.widget, allocation.options[allocation.granted_count - 1], view_model, region)
            y += allocation.height
        return regions


def render_strip(widget: Widget, build_line: Callable[[], Line], width: int, *, is_cursor: bool = False) -> Strip:
    """Return the result of `build_line` as a strip of `width` cells, or an error line if it raises."""
    palette = get_palette(widget.app)
    try:
        return palette.render_strip(build_line(), width, is_cursor=is_cursor)
    except Exception as error:
        return palette.render_strip(render_error(type(widget).__name__, error), width)


def accumulate_blocks(*blocks: Block) -> list[Block]:
    """Return a panel's variants, each adding the next non-empty block by priority. Lines stay in argument order."""
    by_priority = sorted((block for block in blocks if block.lines), key=lambda block: block.priority)
    return [
        Block(last.priority, _join_blocks(blocks, by_priority[:count])) for count, last in enumerate(by_priority, 1)
    ]


def _join_blocks(blocks: Iterable[Block], selected: list[Block]) -> list[Line]:
    return [line for block in blocks if any(block is other for other in selected) for line in block.lines]


def _list_height_options(widget: Widget, view_model: Any, width: int) -> list[HeightOption]:
    if isinstance(widget, Filler):
        return [HeightOption(priority, height) for priority, height in widget.request_heights(view_model).items()]
    try:
        variants = widget.build_variants(view_model, width) if isinstance(widget, Panel) else []
    except Exception as error:  # an error in one panel must not prevent drawing the others
        variants = [Block(Priority.REQUIRED, [render_error(type(widget).__name__, error)])]
    return [HeightOption(variant.priority, len(variant.lines), variant) for variant in variants]


def _can_omit(column: Column, view_model: Any) -> bool:
    options = (_list_height_options(widget, view_model, column.width or 0) for widget in column.widgets)
    return column.is_optional and not any(options)


def _allocate_rows(allocations: list[RowAllocation], free_rows: int) -> int:
    """Grant options by priority, round-robin within each, and return the number of unallocated rows."""
    for priority in Priority:
        pending = allocations
        while pending:
            next_round = []
            for allocation in pending:
                if (added_rows := allocation.grant_next_option(priority, free_rows)) is not None:
                    free_rows -= added_rows
                    next_round.append(allocation)
            pending = next_round
    return free_rows


def _expand_fillers(allocations: list[RowAllocation], free_rows: int) -> None:
    """Divide `free_rows` evenly among the visible fillers, up to the `max_height` of each."""
    fillers = [
        (allocation.widget.max_height, allocation)
        for allocation in allocations
        if isinstance(allocation.widget, Filler) and allocation.granted_count
    ]
    for index, (max_height, allocation) in enumerate(sorted(fillers, key=lambda filler: filler[0])):
        added_rows = max(0, min(free_rows // (len(fillers) - index), max_height - allocation.height))
        allocation.height += added_rows
        free_rows -= added_rows


def _draw_widget(widget: Widget, option: HeightOption, view_model: Any, region: Region) -> None:
    if isinstance(widget, Panel) and option.variant:
        widget.set_lines(option.variant.lines)
    elif isinstance(widget, Filler):
        widget.draw_content(view_model, region.width, region.height)
