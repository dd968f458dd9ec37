"""The agents view. Each subagent has its own context window, which does not count towards the main one."""

from collections.abc import Hashable

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.analysis.snapshot import Snapshot, Subagent
from ctxlens_tui.feeds.messages import phrases
from ctxlens_tui.feeds.messages.units import describe_cost, format_cost
from ctxlens_tui.feeds.payload.fields import format_model_name
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.widgets.layout import BLANK_ROW, Block, Filler, Panel, Priority, ViewModel, accumulate_blocks
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    align_left,
    measure_width,
    render_bar,
    render_heading,
    render_muted,
    render_paragraph,
)
from ctxlens_tui.widgets.tables.row_list import RowList, TableColumn, render_cells, render_column_headers

MAX_CONTENT_WIDTH = 110
COLUMNS = (
    TableColumn("model", 12, 100),
    TableColumn("tokens", 7, 50),
    TableColumn("window", 7),
    TableColumn("cost", 8, role=StyleRole.PLAIN),
    TableColumn("share", 6, 56),
)
STATUS_ICONS = frozendict(
    {
        "running": Span("● ", StyleRole.SUCCESS),
        "completed": render_muted("✓ "),
        "failed": Span("✗ "),
        "killed": Span("✗ "),
    }
)


class AgentsHeading(Panel[ViewModel]):
    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        return [Block(Priority.REQUIRED, [render_heading("agents", _format_summaries(view_model.snapshot), width)])]


class AgentTable(Filler[ViewModel], RowList[Subagent]):
    _session_cost: float | None = None
    _unit = Unit.USD
    _columns: tuple[TableColumn, ...] = COLUMNS

    def request_heights(self, view_model: ViewModel) -> dict[Priority, int]:
        """Update the rows, running agents first and then by descending cost, and return the requested heights."""
        agents = sorted(
            view_model.snapshot.subagents, key=lambda agent: (agent.status != "running", -(agent.cost or 0))
        )
        self._session_cost, self.empty_message = view_model.snapshot.cost, "No subagent has run in this session."
        self._unit = view_model.snapshot.unit
        if agents != self.items:
            self._columns, self.max_content_width = _select_columns(agents), MAX_CONTENT_WIDTH
            self.set_items(agents)
        self.max_height = max(3, len(agents) + 1)
        return {Priority.REQUIRED: min(6, self.max_height)}

    def draw_content(self, view_model: ViewModel, width: int, height: int) -> None:
        """Do nothing: the table renders its rows on demand."""

    def get_row_key(self, item: Subagent) -> Hashable:
        return item.id

    def render_header(self, width: int) -> Line:
        numeric_cells = render_column_headers(self._columns, width, cost=phrases.COST_HEADERS[self._unit])
        return [render_muted(align_left("  subagent", width - measure_width(numeric_cells))), *numeric_cells]

    def render_row(self, item: Subagent, width: int) -> Line:
        has_share = item.cost is not None and self._session_cost
        cells = {
            "model": format_model_name(item.model),
            "tokens": "" if item.tokens is None else text.format_tokens(item.tokens),
            "window": f"{text.compute_percent(item.tokens, item.window)}%" if item.tokens and item.window else "",
            "cost": format_cost(item.cost, self._unit) or "?",
            "share": f"{text.compute_percent(item.cost or 0, self._session_cost or 1)}%" if has_share else "",
        }
        numeric_cells, name = (
            render_cells(self._columns, cells, width),
            phrases.join_parts(item.kind or item.id, item.task),
        )
        return [
            STATUS_ICONS.get(item.status or "", render_muted("· ")),
            Span(align_left(name, width - 2 - measure_width(numeric_cells))),
            *numeric_cells,
        ]


class AgentDetailsPanel(Panel[ViewModel]):
    """The details of the selected subagent."""

    def __init__(self, agents: AgentTable) -> None:
        super().__init__()
        self._agents = agents

    def build_variants(self, view_model: ViewModel, width: int) -> list[Block]:
        agent = self._agents.selected
        if agent is None:
            return []
        summary = phrases.join_parts(agent.status, format_model_name(agent.model))
        missing_cost_note = (
            "Its transcript is missing, so its cost is not known."
            if agent.cost is None and agent.status != "running"
            else ""
        )
        return accumulate_blocks(
            Block(Priority.LOW, BLANK_ROW.lines),
            Block(
                Priority.HIGH,
                [
                    render_heading(text.sanitize_line(agent.kind or "agent")[: width // 2], [summary], width),
                    *_render_usage_bar(agent, width),
                ],
            ),
            Block(Priority.NORMAL, render_paragraph(agent.task, width)),
            Block(Priority.NORMAL, render_paragraph(missing_cost_note, width, StyleRole.MUTED)),
            Block(Priority.LOW, _render_trend(agent, width)),
        )


def _select_columns(agents: list[Subagent]) -> tuple[TableColumn, ...]:
    """Return COLUMNS without those that would be empty for all of `agents`."""
    has_values = {"model": any(agent.model for agent in agents), "share": any(agent.cost for agent in agents)}
    return tuple(column for column in COLUMNS if has_values.get(column.name, True))


def _format_summaries(snapshot: Snapshot) -> phrases.Variants:
    agents = snapshot.subagents
    cost, running_count = sum(agent.cost or 0 for agent in agents), sum(agent.status == "running" for agent in agents)
    count = phrases.join_parts(
        text.format_count(len(agents), "subagent"), f"{running_count} running" if running_count else ""
    )
    if not (cost and snapshot.cost):
        return (count,)
    amount, percent = describe_cost(cost, snapshot.unit), text.compute_percent(cost, snapshot.cost)
    if snapshot.unit is Unit.USD:
        share = f"{amount}, {percent}% of the session"
        return phrases.join_parts(count, share), share
    return phrases.join_parts(count, f"{amount}, {percent}% of the session"), phrases.join_parts(count, amount), amount


def _render_usage_bar(agent: Subagent, width: int) -> list[Line]:
    if not (agent.tokens and agent.window):
        return []
    percent = text.compute_percent(agent.tokens, agent.window)
    label = f" {text.format_tokens(agent.tokens)} of {text.format_tokens(agent.window)} · {percent}%"
    return [
        [*render_bar(agent.tokens, agent.window, width - len(label), StyleRole.MUTED, show_track=True), Span(label)]
    ]


def _render_trend(agent: Subagent, width: int) -> list[Line]:
    label = f" context size over {text.format_count(len(agent.trend), 'request')}"
    return (
        [[render_muted(text.render_sparkline(agent.trend, max(1, width - len(label))) + label)]]
        if len(agent.trend) > 1
        else []
    )
