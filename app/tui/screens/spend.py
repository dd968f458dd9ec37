"""The spend screen: the usage report of a selectable period, and the settings that would have reduced its cost."""

from collections.abc import Iterable
from functools import partial
from math import inf
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.widget import Widget

from ctxlens_tui.app.tui.screens.base import cycle_choice
from ctxlens_tui.app.tui.screens.dashboard import MIN_TWO_COLUMN_WIDTH
from ctxlens_tui.app.tui.screens.usage_tree import BACK_BINDING, NOTES_BINDING, ReportLoaded, UsageTreeScreen
from ctxlens_tui.app.tui.session_worker import NavigationEntry
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.quotas import get_period_start
from ctxlens_tui.feeds.analysis.usage_tree import TreeGrouping, UsageTree
from ctxlens_tui.feeds.cost.dimensions import LOADED_DIMENSIONS
from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.cost.usage_report import UsageReport, list_unused_rows, sum_kinds_by_day
from ctxlens_tui.feeds.index.indexer import SessionIndex
from ctxlens_tui.feeds.index.queries import Query, UsageQueries
from ctxlens_tui.feeds.messages import advice, usage
from ctxlens_tui.feeds.messages.phrases import join_parts
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.attribution import QuotaAttribution
from ctxlens_tui.feeds.simulation.recommendations import REQUIRED_DIMENSIONS, Advice, SettingChange
from ctxlens_tui.widgets.layout import Column, PanelLayout, Spacer
from ctxlens_tui.widgets.panels.quotas import render_title_with_quotas
from ctxlens_tui.widgets.spans import Line
from ctxlens_tui.widgets.tables.advice import AdviceSummary, ChangeCard, ChangeList, FlatCurveNote
from ctxlens_tui.widgets.tables.row_list import RowList
from ctxlens_tui.widgets.tables.usage import Breakdown
from ctxlens_tui.widgets.usage import (
    MAX_STRIP_HEIGHT,
    ErrorPanel,
    SpendTable,
    UsageView,
    UsageViewModel,
    WindowCostChart,
    build_price_breakdown,
    select_displayed_notes,
)

SECONDS_PER_DAY = 86_400
MIN_WIDTH_FOR_LONG_TOTAL = 100
MIN_WIDTH_FOR_CURRENT_HINT = 60
ERROR_TITLE = "Cannot compute the spend"
MAX_BREAKDOWN_ROWS = 50
GROUPINGS = [TreeGrouping.KIND, TreeGrouping.PROJECT, TreeGrouping.LOADED]
BASE_QUERY = Query(group_by=tuple({"price", *LOADED_DIMENSIONS, *REQUIRED_DIMENSIONS}), with_charges=True)


class Scope(Struct, frozen=True):
    """A selectable period, which ends now."""

    name: str
    seconds: float = inf
    quota: Unit | None = None  # if set, the scope is this quota's running period


SESSION_SCOPE = Scope("this session")
FIVE_HOURS_SCOPE = Scope(usage.RUNNING_PERIOD_NAMES[Unit.FIVE_HOURS], quota=Unit.FIVE_HOURS)
WEEK_SCOPE = Scope(usage.RUNNING_PERIOD_NAMES[Unit.WEEK], quota=Unit.WEEK)
DEFAULT_SCOPE = Scope("30 days", 30 * SECONDS_PER_DAY)
ALL_TIME_SCOPE = Scope("all time")
SCOPES = (
    SESSION_SCOPE,
    FIVE_HOURS_SCOPE,
    Scope("24 hours", SECONDS_PER_DAY),
    WEEK_SCOPE,
    Scope("7 days", 7 * SECONDS_PER_DAY),
    DEFAULT_SCOPE,
    ALL_TIME_SCOPE,
)


class SpendOptions(Struct, frozen=True):
    scope: Scope = DEFAULT_SCOPE
    grouping: TreeGrouping = TreeGrouping.KIND
    show_advice: bool = False
    prefers_quota: bool = False


class SpendScreen(UsageTreeScreen[SpendOptions, UsageViewModel]):
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK_BINDING,
        Binding("dollar_sign", "dismiss", show=False),
        NOTES_BINDING,
        Binding(
            "left", "cycle_scope(-1)", "period", key_display="←→", tooltip="A shorter period, down to this session"
        ),
        Binding("right", "cycle_scope(1)", show=False, key_display="→", tooltip="A longer period"),
        Binding(
            "a,tab",
            "toggle_advice",
            "advice",
            key_display="a",
            tooltip="Switch between spend and advice",
            priority=True,
        ),
        Binding("o", "cycle_grouping", "group", tooltip="Group by kind, by project, or by what is loaded"),
        Binding("l", "app.open_limits", "limits", tooltip="On a subscription, what used the week and the five hours"),
    ]

    def __init__(self, *, show_advice: bool = False) -> None:
        table = SpendTable()
        super().__init__(SpendOptions(show_advice=show_advice), table)
        self._advice_table = ChangeList()
        self._usage_view = UsageView(table)
        self._advice_view = build_advice_view(self._advice_table)
        self._has_selected_scope = False
        self._opened_on_advice = show_advice

    @property
    def is_of_open_session(self) -> bool:
        return self._options.scope == SESSION_SCOPE

    @property
    def notes(self) -> list[usage.UsageNote]:
        return self._result.view_model.notes if self._result else []

    def compose_body(self) -> Iterable[Widget]:
        return self._usage_view, self._advice_view

    def on_mount(self) -> None:
        scope = WEEK_SCOPE if self._compute_period(WEEK_SCOPE) else DEFAULT_SCOPE
        self.apply_options(replace(self._options, scope=scope, prefers_quota=self.app.prefers_quota))

    def on_screen_resume(self) -> None:
        if self._result:  # the unit can be switched on the help screen
            self.handle_unit_change()

    def handle_unit_change(self) -> None:
        if self._options.prefers_quota != self.app.prefers_quota:
            self.apply_options(replace(self._options, prefers_quota=self.app.prefers_quota))

    def render_title(self, width: int) -> Line:
        result, scope, quotas = self._result, self._options.scope, self.app.quotas
        view_name = "advice" if self._options.show_advice else "spend"
        if result is None or result.options.scope != scope:
            return render_title_with_quotas([(join_parts(view_name, scope.name), "reading")], quotas, width)
        report = result.view_model.report
        suffix = " so far" if result.progress else usage.get_note_mark(self.notes, usage.TOTAL_SUBJECT)
        title, short_title = (
            join_parts(view_name, scope.name, usage.format_total_cost(report, is_short=is_short) + suffix)
            for is_short in (report.unit is not Unit.USD and width < MIN_WIDTH_FOR_LONG_TOTAL, True)
        )
        variants = [(title, self.status_text), (short_title, self.status_text)]
        if not self.status_text and width > 50 and scope != SESSION_SCOPE:
            variants.insert(0, (f"{title} ", text.format_count(len(report.session_rows), "session")))
        return render_title_with_quotas(variants, quotas, width)

    def draw_body(self, size: Size) -> None:
        if self._result:
            view = self._advice_view if self._options.show_advice else self._usage_view
            view.draw_widgets(self._result.view_model, size)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return not self._options.show_advice if action == "cycle_grouping" else super().check_action(action, parameters)

    def should_show_hint(self, binding: Binding) -> bool:
        if binding.action == "toggle_advice" and self._options.show_advice:  # Esc also leaves the advice
            return self.app.size.width >= MIN_WIDTH_FOR_CURRENT_HINT
        return super().should_show_hint(binding)

    def action_go_back(self) -> None:
        if not self._options.show_advice:
            super().action_go_back()
        elif self._opened_on_advice:
            self.dismiss()
        else:
            self.action_toggle_advice()

    def action_cycle_scope(self, offset: int) -> None:
        scopes = [scope for scope in SCOPES if self._compute_period(scope) or scope == self._options.scope]
        self._has_selected_scope = True
        self.apply_options(replace(self._options, scope=cycle_choice(scopes, self._options.scope, offset)))

    def action_toggle_advice(self) -> None:
        self.apply_options(replace(self._options, show_advice=not self._options.show_advice))

    def action_cycle_grouping(self) -> None:
        self.collapse_tree()
        self.apply_options(replace(self._options, grouping=cycle_choice(GROUPINGS, self._options.grouping)))

    def on_row_list_chosen(self, message: RowList.Chosen) -> None:
        if isinstance(message.item, SettingChange):
            self.app.copy_to_clipboard(advice.format_setting(message.item))
            self.app.show_notification("Copied, if your terminal allows it.")

    def show_result(self, result: ReportLoaded[SpendOptions, UsageViewModel]) -> None:
        if not self._has_selected_scope and (scope := _select_fallback_scope(result)):
            self.apply_options(replace(self._options, scope=scope))
            return
        self._usage_table.empty_message = result.progress or _explain_empty_table(result)
        super().show_result(result)

    def apply_options(self, options: SpendOptions) -> None:
        """Switch to the view that `options` selects, and start loading its report."""
        self.current_action = "toggle_advice" if options.show_advice else ""
        self._usage_view.display = not options.show_advice
        self._advice_view.display = options.show_advice
        self.set_focus(self._advice_table if options.show_advice else self._usage_table, scroll_visible=False)
        super().apply_options(options)

    def load_report(self) -> None:
        options, query = self._options, self._build_query()
        if options.scope != SESSION_SCOPE:
            self.submit_query(partial(self._query_index, options, query), ERROR_TITLE)
        elif self.app.is_subscriber and options.prefers_quota:
            self.submit_query(partial(self._attribute_session, options, query), ERROR_TITLE)
        else:
            self.app.session_worker.inspect_entry(partial(self._query_session, options, query, None))

    def _compute_period(self, scope: Scope) -> Period | None:
        """Return the period of `scope`, or None if it needs a session or a running quota and there is none."""
        snapshot = self.app.dashboard.snapshot
        if scope.quota:
            started_at = get_period_start(self.app.quotas, scope.quota)
            return None if started_at is None else Period(started_at)
        return None if scope == SESSION_SCOPE and snapshot is None else Period(self.app.clock() - scope.seconds)

    def _build_query(self) -> Query:
        scope = self._options.scope
        return replace(
            BASE_QUERY,
            period=self._compute_period(scope) or Period(self.app.clock()),
            login_transcript=self.login_transcript if scope.quota or scope == SESSION_SCOPE else None,
            prefers_quota=self._options.prefers_quota,
            quota_period=scope.quota,
        )

    def _attribute_session(self, options: SpendOptions, query: Query, index: SessionIndex, progress: str) -> None:
        """Once the index is complete, have the session worker query the open session with its login's attribution."""
        if not progress:
            attribution = UsageQueries.query_index(index, query).attribution
            self.app.session_worker.inspect_entry(partial(self._query_session, options, query, attribution))

    def _query_session(
        self, options: SpendOptions, query: Query, attribution: QuotaAttribution | None, entry: NavigationEntry
    ) -> None:
        with UsageQueries.query_session(entry.session, query, attribution) as queries:
            self._post_report(options, queries)

    def _query_index(self, options: SpendOptions, query: Query, index: SessionIndex, progress: str) -> None:
        self._post_report(options, UsageQueries.query_index(index, query), progress)

    def _post_report(self, options: SpendOptions, queries: UsageQueries, progress: str = "") -> None:
        """Compute and post the report. Runs on a worker thread."""
        report = queries.report
        if progress and report.quota:  # the sessions that are still unread would count as external
            report = replace(report, quota=replace(report.quota, external_percent=None))
        advice_result = queries.compute_advice(with_curve=True) if options.show_advice and not progress else None
        tree = UsageTree(report, options.grouping)
        self.post_message(ReportLoaded(options, _build_view_model(report, tree, advice_result), tree, progress))


def _build_view_model(report: UsageReport, tree: UsageTree, advice_result: Advice | None) -> UsageViewModel:
    unused_rows, breakdowns = list_unused_rows(report), _list_breakdowns(report)
    if advice_result:
        notes = [
            *usage.list_total_notes(report),
            *advice.list_advice_notes(advice_result),
            *advice.list_curve_notes(advice_result),
        ]
    else:
        subjects = [usage.LOADED_SUBJECT] if unused_rows or tree.grouping is TreeGrouping.LOADED else []
        rows = [*tree.list_top_rows(), *(row for breakdown in breakdowns for row in breakdown.rows)]
        notes = select_displayed_notes(usage.list_usage_notes(report), rows, *subjects)
    return UsageViewModel(report, unused_rows, sum_kinds_by_day(report.charges), breakdowns, notes, advice_result)


def _list_breakdowns(report: UsageReport) -> list[Breakdown]:
    """Return the non-empty breakdowns by price, by session (if there are several) and by file or command."""
    groupings = [*([TreeGrouping.SESSION] if len(report.session_rows) > 1 else []), TreeGrouping.FILE_OR_COMMAND]
    breakdowns = [
        build_price_breakdown(report),
        *(
            Breakdown(grouping, UsageTree(report, grouping).list_largest_rows(MAX_BREAKDOWN_ROWS))
            for grouping in groupings
        ),
    ]
    return [breakdown for breakdown in breakdowns if breakdown.rows]


def _explain_empty_table(result: ReportLoaded[SpendOptions, UsageViewModel]) -> str:
    if result.view_model.report.cost and result.options.grouping is TreeGrouping.LOADED:
        return "No MCP server, skill, subagent or memory file is recorded in this period."
    hint = "" if result.options.scope == ALL_TIME_SCOPE else " Press → for a longer one."
    return f"Nothing was spent in this period.{hint}"


def _select_fallback_scope(result: ReportLoaded[SpendOptions, UsageViewModel]) -> Scope | None:
    """Return the scope that replaces a default one which is empty, or a week which has too few readings."""
    report, scope = result.view_model.report, result.options.scope
    if scope == WEEK_SCOPE and not result.progress:
        has_percentages = report.quota and (report.quota.percent or report.quota.external_percent)
        return None if has_percentages else DEFAULT_SCOPE
    return ALL_TIME_SCOPE if scope == DEFAULT_SCOPE and report.excludes_all_sessions else None


def build_advice_view(table: ChangeList) -> PanelLayout[UsageViewModel]:
    changes = (ErrorPanel(), AdviceSummary(), table, ChangeCard(table))
    spacer, curve = Spacer(), (FlatCurveNote(), WindowCostChart())

    def build_columns(size: Size) -> list[Column]:
        if size.width < MIN_TWO_COLUMN_WIDTH or size.height > MAX_STRIP_HEIGHT:
            return [Column((*changes, spacer, *curve))]
        return [Column(changes, size.width // 2), Column(curve)]

    return PanelLayout(*changes, spacer, *curve, build_columns=build_columns)
