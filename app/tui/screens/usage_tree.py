"""The base class of the screens that load a usage tree from the index, and open its leaves on the dashboard."""

from collections.abc import Callable
from typing import Any

from textual import work
from textual.binding import Binding
from textual.message import Message

from ctxlens_tui.app.tui.index_worker import is_cancelled, update_index
from ctxlens_tui.app.tui.screens.base import PaneScreen
from ctxlens_tui.app.tui.screens.usage_notes import UsageNotesScreen
from ctxlens_tui.app.tui.session_worker import NavigationStack
from ctxlens_tui.feeds.analysis.usage_tree import TreePath, UsageLeaf, UsageNode, UsageTree
from ctxlens_tui.feeds.cost.charges import CACHE_MISSES
from ctxlens_tui.feeds.index.indexer import SessionIndex
from ctxlens_tui.feeds.index.lookup import SessionLookupError, resolve_session
from ctxlens_tui.feeds.messages.usage import NOTE_MARK, UsageNote
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.widgets.spans import StyleRole
from ctxlens_tui.widgets.tables.row_list import RowList
from ctxlens_tui.widgets.tables.usage import UsageTable

FIRST_REPORT_SECONDS = 0.1
RELOAD_INTERVAL_SECONDS = 20
BACK_BINDING = Binding("escape", "go_back", "back", key_display="Esc", tooltip="Go back one level")
NOTES_BINDING = Binding(
    "asterisk,n", "show_notes", "notes", key_display=NOTE_MARK, tooltip=f"Explain the figures marked {NOTE_MARK}"
)
MIN_WIDTH_FOR_OPEN_HINT = 72  # below it, the hints of the less obvious keys need the room


class ReportLoaded[Options, Model](Message):
    """The report for `options`. A partial report has a `progress` message."""

    def __init__(self, options: Options, view_model: Model, tree: UsageTree | None, progress: str) -> None:
        """Create it on a worker thread, as it computes the first level of `tree`."""
        super().__init__()
        self.options = options
        self.view_model = view_model
        self.tree = tree
        self.progress = progress
        if tree:
            tree.list_top_rows()


class UsageTreeScreen[Options, Model](PaneScreen):
    """Loads a report for its current `Options`, and again periodically."""

    def __init__(self, options: Options, table: UsageTable[Any]) -> None:
        super().__init__()
        self._options = options
        self._usage_table = table
        self._result: ReportLoaded[Options, Model] | None = None
        self._expanded_paths: frozenset[TreePath] = frozenset()

    @property
    def is_of_open_session(self) -> bool:
        """Whether the tree covers only the session that the dashboard displays."""
        return False

    @property
    def login_transcript(self) -> str:
        """A transcript of the open session's login, or "" for the current login."""
        snapshot = self.app.dashboard.snapshot
        return snapshot.details.transcript_path if snapshot else ""

    @property
    def status_text(self) -> str:
        """The progress of the report for the current options, or "" once it is complete."""
        if self._result is None or self._result.options != self._options:
            return "reading"
        return self._result.progress

    @property
    def notes(self) -> list[UsageNote]:
        """The notes on the figures that are marked, and the errors."""
        raise NotImplementedError

    def load_report(self) -> None:
        """Start a job that posts `ReportLoaded` for the current options."""
        raise NotImplementedError

    def show_result(self, result: ReportLoaded[Options, Model]) -> None:
        self._result = result
        self._update_table()

    def apply_options(self, options: Options) -> None:
        self._options = options
        self.load_report()
        self.redraw_screen()

    def collapse_tree(self) -> None:
        self._expanded_paths = frozenset()
        self._usage_table.action_move(-self._usage_table.cursor)

    def submit_query(self, run_query: Callable[[SessionIndex, str], object], error_title: str) -> None:
        """Update the index, calling `run_query` with a progress message at intervals, and with "" at the end."""

        def run_job(index: SessionIndex) -> None:
            for progress in update_index(index, FIRST_REPORT_SECONDS, with_usage=True):
                run_query(index, progress)
            if not is_cancelled():
                run_query(index, "")

        self.app.index_worker.submit_job(self, run_job, error_title)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return action != "show_notes" or bool(self.notes)

    def should_show_hint(self, binding: Binding) -> bool:
        return binding.description != "open" or not self.notes or self.app.size.width >= MIN_WIDTH_FOR_OPEN_HINT

    async def action_show_notes(self) -> None:
        await self.app.open_screen(UsageNotesScreen(self.notes), parent=self)

    def action_go_back(self) -> None:
        """Collapse the innermost open row around the cursor, or else the last open row, or else close the screen."""
        table = self._usage_table
        open_rows = {node.path: index for index, node in enumerate(table.items) if node.is_expanded}
        if not (open_rows and table.selected):
            self.dismiss()
            return
        enclosing_paths = [path for path in open_rows if table.selected.path[: len(path)] == path]
        path = (enclosing_paths or list(open_rows))[-1]
        table.action_move(open_rows[path] - table.cursor)
        self._expanded_paths = frozenset(other for other in self._expanded_paths if other[: len(path)] != path)
        self._update_table()

    def on_mount(self) -> None:
        self.set_interval(RELOAD_INTERVAL_SECONDS, self._reload_report)

    def on_report_loaded(self, message: ReportLoaded[Options, Model]) -> None:
        if message.options == self._options:
            self.show_result(message)

    def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        match message.item:
            case UsageNode(leaf=UsageLeaf() as leaf):
                self._open_leaf(leaf)
            case UsageNode() as branch:
                self._expanded_paths ^= {branch.path}
                self._update_table()

    def _update_table(self) -> None:
        tree = self._result.tree if self._result else None
        self._usage_table.grouping = tree.grouping if tree else ""
        self._usage_table.set_items(list(tree.iter_rows(self._expanded_paths)) if tree else ())
        self.redraw_screen()

    def _reload_report(self) -> None:
        if not self.status_text:
            self.load_report()

    @work(thread=True, exit_on_error=False, group="open")
    def _open_leaf(self, leaf: UsageLeaf) -> None:
        is_open, session_id = self.is_of_open_session, leaf.charge.session_row.session_id
        try:
            source = None if is_open else resolve_session(self.app.app_paths, session_id, is_user_input=False)
        except SessionLookupError:
            self.app.show_notification("That session has just been deleted.", role=StyleRole.WARNING)
        else:
            self.app.call_later(self._show_leaf, leaf, source)

    async def _show_leaf(self, leaf: UsageLeaf, source: SessionSource | None) -> None:
        """Show the turn of `leaf` on the dashboard. `source` is None for the session that is already open."""

        def select_turn(stack: NavigationStack) -> None:
            if leaf.charge.agent_id:
                stack.push_subagent(leaf.charge.agent_id)
            stack.set_cursor(leaf.charge.request_index, by_turn=True)

        if not self.app.close_screen(self):  # an earlier Enter or Esc has closed it
            return
        if source:
            self.app.session_worker.pin_session(source)
        self.app.session_worker.defer_navigation(select_turn)
        await self.app.dashboard.show_turn(is_miss=leaf.charge.source.kind == CACHE_MISSES)
