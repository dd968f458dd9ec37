"""Describe each subagent by combining the feed's ticks, its own transcript and its parent's transcript."""

from collections.abc import Callable

from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
from ctxlens_tui.feeds.analysis.limit import LimitFinder
from ctxlens_tui.feeds.analysis.snapshot import Subagent
from ctxlens_tui.feeds.readers.feed_log import TaskLog, Tick
from ctxlens_tui.feeds.timeline.totals import AgentCosts, find_missing_agents, is_launch_of
from ctxlens_tui.feeds.transcript.masking import mask_secrets
from ctxlens_tui.feeds.transcript.records import NO_INDEX, Agent, ParsedSession, RequestRecord

UNFINISHED_STATUSES = ("running", "pending", "paused", "")


class SubagentListBuilder:
    """Builds the descriptions of the subagents at `cursor`."""

    def __init__(
        self, cursor: TimelineCursor, limit_finder: LimitFinder, costs: AgentCosts, *, has_session_ended: bool
    ) -> None:
        self._cursor, self._limit_finder, self._costs = cursor, limit_finder, costs
        self._has_session_ended = has_session_ended
        self._agents, self._tasks = cursor.timeline.parsed.agents, cursor.timeline.log.tasks
        self._missing_ids = {agent.id for agent in find_missing_agents(cursor.timeline)}

    def list_subagents(self, load_task: Callable[[Agent], str]) -> tuple[Subagent, ...]:
        """Return the subagents that had started by the cursor: those in the feed first, then the rest by start time."""
        agent_ids = dict.fromkeys([*self._tasks, *sorted(self._agents, key=self._get_sort_key)])
        return tuple(filter(None, (self._describe_agent(agent_id, load_task) for agent_id in agent_ids)))

    def _get_sort_key(self, agent_id: str) -> tuple[float, str]:
        """Return the start time and id, because the order of `ParsedSession.agents` depends on when files were read."""
        agent, parent_records = self._agents[agent_id], self._cursor.timeline.parsed.requests
        records = agent.requests or parent_records[agent.launched_by : agent.launched_by + 1]
        started_at = records[0].at if records else None
        return started_at or 0, agent_id

    def _describe_agent(self, agent_id: str, load_task: Callable[[Agent], str]) -> Subagent | None:
        """Return the subagent's state at the cursor, or None if it has no activity up to the cursor."""
        cursor = self._cursor
        task, agent = self._tasks.get(agent_id, TaskLog()), self._agents.get(agent_id, Agent(agent_id))
        ticks = [tick for tick in task.ticks if tick.offset <= cursor.until_offset]
        records = [record for record in agent.requests if (record.at or 0) <= cursor.until_time]
        if not (ticks or records or self._has_only_launch_record(agent)):
            return None
        trend, model = _build_trend(records, ticks), _get_model(agent, task, records)
        tokens = trend[-1] if trend else agent.tokens
        if agent.from_progress and not cursor.is_past:
            tokens = agent.tokens or tokens  # the size of the last request, which `progress` rows omit
        cost = self._costs.sum_for_agent(agent_id, cursor.until_time) if records else None
        return Subagent(
            id=agent_id,
            kind=task.kind or agent.kind,
            task=mask_secrets(task.task) or load_task(agent),
            status=self._get_status(agent, ticks, records) or None,
            model=model,
            tokens=tokens,
            window=self._resolve_window(task, model, tokens),
            trend=trend,
            cost=cost,
            is_recorded=bool(records),
            is_cost_missing=cost is None or agent_id in self._missing_ids,
        )

    def _has_only_launch_record(self, agent: Agent) -> bool:
        """Return whether this session launched `agent` by the cursor, and no transcript has the agent's requests."""
        requests = self._cursor.requests
        launch_index = self._cursor.timeline.request_index_by_record.get(agent.launched_by, NO_INDEX)
        if agent.requests or not 0 <= launch_index < len(requests) or requests[launch_index].is_copy:
            return False
        return not any(is_launch_of(agent, other) for other in self._agents.values() if other.requests)

    def _resolve_window(self, task: TaskLog, model: str, tokens: int | None) -> int | None:
        """Return the subagent's window size, or None if it is unknown or smaller than `tokens`."""
        window = self._limit_finder.resolve_agent_window(task.model or model, task.window)
        return window if window and window >= (tokens or 0) else None

    def _get_status(self, agent: Agent, ticks: list[Tick], records: list[RequestRecord]) -> str:
        tick_status = ticks[-1].status if ticks else ""
        is_cursor_before_end = self._cursor.is_past and (tick_status or len(records) < len(agent.requests))
        if tick_status not in UNFINISHED_STATUSES or is_cursor_before_end:
            return tick_status
        # After the session has ended, an unfinished status is stale and the outcome is unknown.
        is_tick_stale = self._has_session_ended and not self._cursor.is_past
        return get_final_status(agent, self._cursor.timeline.parsed) or ("" if is_tick_stale else tick_status)


def get_final_status(agent: Agent, parent: ParsedSession) -> str:
    """Return the final status of `agent` according to the transcripts, or "" if they record none."""
    workflow = parent.agents.get(agent.workflow)
    return agent.status or ("completed" if agent.finished or (workflow and workflow.status == "completed") else "")


def _get_model(agent: Agent, task: TaskLog, records: list[RequestRecord]) -> str:
    return (records[-1].model if records else "") or task.model or agent.model


def _build_trend(records: list[RequestRecord], ticks: list[Tick]) -> tuple[int, ...]:
    """Return the context size after each request.

    The last tick may be ahead of the transcript or predate a compaction, so it is appended only if it is the maximum.
    """
    sizes = [record.used + record.output for record in records]
    tick_sizes = [tick.tokens for tick in ticks if tick.tokens]
    if not sizes:
        return tuple(tick_sizes)
    return (*sizes, tick_sizes[-1]) if tick_sizes and tick_sizes[-1] > max(sizes) else tuple(sizes)
