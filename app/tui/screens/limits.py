"""The limits screen: one period of a subscription's quota against an even pace, and what used it."""

from collections.abc import Iterable
from functools import partial
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.widget import Widget

from ctxlens_tui.app.tui.screens.base import cycle_choice
from ctxlens_tui.app.tui.screens.usage_tree import BACK_BINDING, NOTES_BINDING, ReportLoaded, UsageTreeScreen
from ctxlens_tui.feeds.analysis.usage_tree import TreeGrouping, UsageTree
from ctxlens_tui.feeds.index.indexer import SessionIndex
from ctxlens_tui.feeds.index.queries import Query
from ctxlens_tui.feeds.index.quota_report import QuotaQueries
from ctxlens_tui.feeds.messages import quota_report
from ctxlens_tui.feeds.messages.phrases import join_parts
from ctxlens_tui.feeds.messages.usage import UsageNote
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.widgets.limits import LimitsTable, LimitsViewModel, build_limits_view
from ctxlens_tui.widgets.panels.quotas import render_title_with_quotas
from ctxlens_tui.widgets.spans import Line
from ctxlens_tui.widgets.usage import select_displayed_notes

GROUPINGS = [TreeGrouping.SESSION, TreeGrouping.KIND, TreeGrouping.PROJECT]


class LimitsOptions(Struct, frozen=True):
    unit: Unit = Unit.WEEK  # if the plan lacks this quota, its other one is displayed
    periods_back: int = 0
    grouping: TreeGrouping = TreeGrouping.SESSION


class LimitsScreen(UsageTreeScreen[LimitsOptions, LimitsViewModel | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        BACK_BINDING,
        Binding("l", "dismiss", show=False),
        NOTES_BINDING,
        Binding("left", "move_period(1)", "period", key_display="←→", tooltip="The previous week, or five hours"),
        Binding("right", "move_period(-1)", show=False, key_display="→", tooltip="The next week, or five hours"),
        Binding(
            "w,tab",
            "switch_quota",
            "5h/week",
            key_display="Tab",
            tooltip="Switch between the week and five hours",
        ),
        Binding("o", "cycle_grouping", "group", tooltip="Group by session, by kind or by project"),
        Binding("dollar_sign", "open_spend", "spend", key_display="$", tooltip="Show the spend of any other period"),
    ]

    def __init__(self) -> None:
        table = LimitsTable()
        super().__init__(LimitsOptions(), table)
        self._view = build_limits_view(table)

    @property
    def can_switch_unit(self) -> bool:
        return False

    @property
    def _view_model(self) -> LimitsViewModel | None:
        return self._result.view_model if self._result else None

    @property
    def notes(self) -> list[UsageNote]:
        return self._view_model.notes if self._view_model else []

    def compose_body(self) -> Iterable[Widget]:
        return [self._view]

    def on_mount(self) -> None:
        self.set_focus(self._usage_table, scroll_visible=False)
        self.apply_options(self._options)

    def render_title(self, width: int) -> Line:
        if (view_model := self._view_model) is None:
            return render_title_with_quotas([("limits", self.status_text or "no readings")], (), width)
        title = join_parts("limits", quota_report.format_period_name(view_model.report, view_model.now))
        quotas = () if view_model.report.quota else view_model.quotas  # the body of a running period has them
        return render_title_with_quotas([(title, self.status_text)], quotas, width)

    def draw_body(self, size: Size) -> None:
        self._view.display = self._view_model is not None
        if self._view_model:
            self._view.draw_widgets(self._view_model, size)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if action == "switch_quota":
            return self._view_model is None or len(self._view_model.period_counts) > 1
        return super().check_action(action, parameters)

    def action_move_period(self, offset: int) -> None:
        if (view_model := self._view_model) is None:
            return
        period_count = view_model.period_counts.get(self._options.unit) or max(view_model.period_counts.values())
        periods_back = self._options.periods_back + offset
        if periods_back >= period_count:
            self.app.show_notification("No earlier period has any readings.")
        elif periods_back >= 0:
            self._change_options(replace(self._options, periods_back=periods_back))

    def action_switch_quota(self) -> None:
        unit = cycle_choice([Unit.WEEK, Unit.FIVE_HOURS], self._options.unit)
        self._change_options(replace(self._options, unit=unit, periods_back=0))

    def action_cycle_grouping(self) -> None:
        self._change_options(replace(self._options, grouping=cycle_choice(GROUPINGS, self._options.grouping)))

    async def action_open_spend(self) -> None:
        self.dismiss()
        await self.app.action_open_spend()

    def load_report(self) -> None:
        query = Query(login_transcript=self.login_transcript, with_charges=True)
        self.submit_query(partial(self._post_report, self._options, query), "Cannot read the limits")

    def _change_options(self, options: LimitsOptions) -> None:
        self.collapse_tree()
        self.apply_options(options)

    def _post_report(self, options: LimitsOptions, query: Query, index: SessionIndex, progress: str) -> None:
        """Compute and post the report. Runs on a worker thread."""
        queries = QuotaQueries(index, query, self.app.clock(), is_partial=bool(progress))
        if not queries.periods:
            self.post_message(ReportLoaded(options, None, None, progress))
            return
        counts = {unit: len(periods) for unit, periods in queries.periods.items()}
        unit = options.unit if options.unit in counts else next(iter(counts))
        report = queries.build_report(unit, min(options.periods_back, counts[unit] - 1))
        other_report = next(queries.iter_running_reports(excluded_unit=unit), None)
        second_grouping = TreeGrouping.SESSION if options.grouping is TreeGrouping.KIND else TreeGrouping.KIND
        tree = UsageTree(report.usage, options.grouping) if report.usage else None
        second_rows = UsageTree(report.usage, second_grouping).list_top_rows() if report.usage else []
        rows = [*second_rows, *(tree.list_top_rows() if tree else ())]
        view_model = LimitsViewModel(
            now=queries.now,
            quotas=queries.quotas,
            period_counts=counts,
            report=report,
            is_partial=bool(progress),
            second_grouping=second_grouping,
            second_rows=second_rows,
            notes=select_displayed_notes(quota_report.list_notes(report, queries.now), rows),
            other_quota_rows=(
                UsageTree(other_report.usage, TreeGrouping.SESSION).list_top_rows()
                if other_report and other_report.usage
                else []
            ),
        )
        self.post_message(ReportLoaded(options, view_model, tree, progress))
