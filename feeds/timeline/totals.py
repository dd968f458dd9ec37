"""Computes a session's cost from Claude Code's own totals, and from list prices for its subagents and omitted requests.

The totals include compactions and background calls, which have no transcript row. But a total can restart within a
session or continue from another session's, so each is checked against the list price of the requests it should cover.
"""

from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from itertools import accumulate, zip_longest
from math import inf

from msgspec import Struct

from ctxlens_tui.feeds.pricing import PriceSource, Unit, list_billed_iterations, sum_iteration_costs
from ctxlens_tui.feeds.readers.feed_log import CostReading
from ctxlens_tui.feeds.timeline.requests import Request
from ctxlens_tui.feeds.timeline.timeline import Timeline
from ctxlens_tui.feeds.transcript.records import CALL, NO_INDEX, Agent, ClientTotal, ParsedSession, RequestRecord


class RequestCost(Struct, gc=False):
    """The time and the cost of one request of a subagent."""

    at: float
    amount: float | None


class AgentCosts:
    """The costs of the subagents' own requests. The caller must build a new instance whenever an agent changes."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._costs_by_agent = {
            agent.id: [
                _compute_request_cost(record, timeline.prices)
                for record in agent.requests
                if not timeline.is_copy(record)
            ]
            for agent in timeline.parsed.agents.values()
        }
        self._costs = sorted((cost for costs in self._costs_by_agent.values() for cost in costs), key=_get_cost_time)
        self._cumulative_costs = list(accumulate((cost.amount or 0 for cost in self._costs), initial=0.0))

    def sum_all_agents(self, until: float) -> float:
        """Return the cost of all priced requests up to the time `until`."""
        return self._cumulative_costs[bisect_right(self._costs, until, key=_get_cost_time)]

    def sum_for_agent(self, agent_id: str, until: float) -> float | None:
        """Return the cost of `agent_id` up to the time `until`, or None if one of its requests has no price."""
        amounts = [cost.amount for cost in self._costs_by_agent.get(agent_id, ()) if cost.at <= until]
        return None if None in amounts else sum(filter(None, amounts))

    def sum_by_turn(self, until: float) -> dict[int, float]:
        """Return the cost up to the time `until`, by the start index of the turn that launched each agent."""
        return {
            start_index: sum(cost.amount or 0 for cost in costs if cost.at <= until)
            for start_index, costs in self._costs_by_turn.items()
        }

    @cached_property
    def _costs_by_turn(self) -> dict[int, list[RequestCost]]:
        requests, agents = self._timeline.requests, self._timeline.parsed.agents
        if not requests:
            return {}
        costs_by_turn: dict[int, list[RequestCost]] = defaultdict(list)
        for agent_id, costs in self._costs_by_agent.items():
            launches = self._find_launches(agents[agent_id]) if costs and agent_id in agents else []
            for cost in costs:
                # A request that no known launch precedes is billed to the turn that was in progress.
                candidates = launches if launches and _get_start_time(launches[0]) <= cost.at else requests
                index = bisect_right(candidates, cost.at, key=_get_start_time)
                costs_by_turn[candidates[max(0, index - 1)].billed_turn.start_index].append(cost)
        return costs_by_turn

    @cached_property
    def _callers(self) -> dict[str, Agent]:
        """The agent that made each tool call, by the call's id."""
        agents = self._timeline.parsed.agents.values()
        return {item.tool_use_id: agent for agent in agents for item in agent.items if item.type is CALL}

    def _find_launches(self, agent: Agent) -> list[Request]:
        """Return the requests that launched `agent`, its workflow or the agent that it is nested in, oldest first."""
        timeline, visited = self._timeline, {agent.id}
        while agent.launched_by == NO_INDEX and (caller := self._callers.get(agent.call)) and caller.id not in visited:
            agent = caller
            visited.add(agent.id)
        index_by_record = timeline.request_index_by_record
        if agent.launched_by == NO_INDEX:
            launches = [other for other in timeline.parsed.agents.values() if is_launch_of(other, agent)]
        else:
            launches = [agent]
        indexes = {index_by_record[launch.launched_by] for launch in launches if launch.launched_by in index_by_record}
        return [timeline.requests[index] for index in sorted(indexes)]


def find_missing_agents(timeline: Timeline) -> list[Agent]:
    """Return the launched subagents whose usage is unknown or only partly known.

    An agent that a copied request launched belongs to the original session, and is excluded.
    """
    parsed = timeline.parsed
    return [
        agent
        for agent in parsed.agents.values()
        if 0 <= agent.launched_by < len(parsed.requests)
        and not timeline.is_copy(parsed.requests[agent.launched_by])
        and not _has_full_usage(agent, parsed)
    ]


def is_launch_of(launch: Agent, recorded: Agent) -> bool:
    """Return whether `recorded` holds requests of `launch`.

    Their ids cannot be compared, because a workflow run and a teammate have other ids than their transcripts.
    """
    name, team_separator, _ = launch.id.partition("@")
    is_same_teammate = bool(team_separator) and recorded.kind in (name, launch.kind)
    return is_same_teammate or recorded.workflow == launch.id or recorded.call == launch.call


def _has_full_usage(agent: Agent, parsed: ParsedSession) -> bool:
    if agent.from_progress and agent.requests:
        # `progress` rows usually omit the last request, whose size the launch's result gives.
        last_record = agent.requests[-1]
        if last_record.used + last_record.output == agent.tokens:
            return True
    return any(
        other.requests and not other.from_progress and (other is agent or is_launch_of(agent, other))
        for other in parsed.agents.values()
    )


def _compute_request_cost(record: RequestRecord, prices: PriceSource) -> RequestCost:
    return RequestCost(record.at or 0, sum_iteration_costs(list_billed_iterations(prices, record, record.ttl)))


def _get_start_time(request: Request) -> float:
    return request.started_at or 0


def _get_cost_time(cost: RequestCost) -> float:
    return cost.at


MIN_COVERAGE = 0.9  # a total below this fraction of the list price omits requests
ESTIMATE_PENALTY_USD = 0.005  # an estimate is preferred to an exact cost only if it is higher by more than this
EPSILON_USD = 1e-9  # a smaller difference is floating-point error
MIN_PAUSE_SECONDS = 300  # a total that is unchanged for longer than this has no request in flight


class Cost(Struct, frozen=True):
    """An amount in dollars, which is estimated if any part of it is."""

    usd: float = 0.0
    is_estimated: bool = False

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.usd + other.usd, self.is_estimated or other.is_estimated)


class CostCheckpoint(Struct, frozen=True):
    """The session's cost up to a request of the main conversation and a time in the subagents' transcripts."""

    request_index: int
    agents_until: float
    at: float | None
    cost: Cost


class ReadingPosition(Struct, frozen=True, order=True):
    """The position in the timeline at which Claude Code reported a total."""

    request_index: int
    at: float
    feed_offset: int  # NO_INDEX for a total in the transcript


class CostReconciler:
    """Reconciles the totals in the feed and in the transcript with the list prices of `timeline` and `agent_costs`."""

    def __init__(self, timeline: Timeline, agent_costs: AgentCosts) -> None:
        assert timeline.unit is Unit.USD, "Claude Code's totals are in dollars"
        self._timeline, self._requests, self._agent_costs = timeline, timeline.requests, agent_costs

    def compute_session_cost(
        self, request_index: int, agents_until: float, feed_offset: float, total_count: int | None = None
    ) -> Cost | None:
        """Return the cost up to `request_index`, or None if it is unknown.

        Subagents count up to the time `agents_until`, the feed up to `feed_offset`, and the transcript's first
        `total_count` totals (default: all).
        """
        list_usd = self._sum_list_prices(request_index, agents_until)
        feed_cost = self._compute_feed_cost(list_usd, feed_offset)
        transcript_cost = self._compute_transcript_cost(request_index, list_usd, total_count)
        candidates = [cost for cost in (feed_cost, transcript_cost) if cost]
        if not candidates:
            return self._estimate_from_list_prices(request_index, list_usd)
        # Either file may omit requests, but neither overcounts, so the higher cost is the more accurate.
        best = max(candidates, key=lambda cost: cost.usd - ESTIMATE_PENALTY_USD if cost.is_estimated else cost.usd)
        return Cost(best.usd, best.is_estimated or self._has_unpriced_requests(request_index))

    def list_checkpoints(self) -> list[CostCheckpoint]:
        """Return the cost at each exit and each pause, and finally at the session's end. It never decreases."""
        last_index, positions = len(self._requests) - 1, self._list_reading_positions()
        final_cost = self.compute_session_cost(last_index, inf, inf) or Cost(is_estimated=True)
        checkpoints: list[CostCheckpoint] = []
        feed_offset, total_count, agents_until, usd = NO_INDEX, 0, -inf, 0.0
        for position, next_position in zip_longest(positions, positions[1:]):
            feed_offset = max(feed_offset, position.feed_offset)
            is_exit = position.feed_offset == NO_INDEX
            if is_exit:
                total_count += 1
            if is_exit or next_position is None or next_position.at - position.at > MIN_PAUSE_SECONDS:
                index = position.request_index
                agents_until = max(agents_until, self._get_covered_until(index, None if is_exit else position.at))
                cost = self.compute_session_cost(index, agents_until, feed_offset, total_count) or Cost(
                    is_estimated=True
                )
                usd = min(final_cost.usd, max(usd, cost.usd))
                checkpoints.append(
                    CostCheckpoint(index, agents_until, position.at or None, Cost(usd, cost.is_estimated))
                )
        return [*checkpoints, CostCheckpoint(last_index, inf, checkpoints[-1].at if checkpoints else None, final_cost)]

    def _list_reading_positions(self) -> list[ReadingPosition]:
        """Return the positions of all totals in the feed and in the transcript, in order."""
        positions = [
            ReadingPosition(self._locate_reading(reading), reading.at or 0, reading.offset)
            for reading in self._timeline.log.cost_log.readings
        ]
        for total in self._timeline.parsed.totals:
            index = self._locate_total(total)
            request_at = self._requests[index].at if index != NO_INDEX else None
            positions.append(ReadingPosition(index, total.at or request_at or 0, NO_INDEX))
        return sorted(positions)

    def _locate_reading(self, reading: CostReading) -> int:
        """Return the index of the last request before the feed's `reading`, or NO_INDEX."""
        return self._timeline.find_index_at_sample(reading.sample_index, reading.at)

    def _locate_total(self, total: ClientTotal) -> int:
        """Return the index of the last request that the transcript's `total` covers, or NO_INDEX.

        A total that is written during a session can come before the row of a response that it includes.
        """
        index = self._timeline.request_index_by_record.get(total.request_count - 1, NO_INDEX)
        return max(index, self._timeline.find_index_at_time(total.counted_until)) if total.counted_until else index

    def _has_unpriced_requests(self, request_index: int) -> bool:
        return request_index != NO_INDEX and self._requests[request_index].totals.unpriced_count > 0

    def _estimate_from_list_prices(self, request_index: int, list_usd: float) -> Cost | None:
        has_transcript = bool(self._timeline.parsed.requests)  # the feed alone omits requests
        has_no_price = not list_usd and self._has_unpriced_requests(request_index)
        return Cost(list_usd, is_estimated=True) if has_transcript and not has_no_price else None

    def _sum_list_prices(self, request_index: int, agents_until: float) -> float:
        main_usd = self._requests[request_index].totals.spent_cost if request_index != NO_INDEX else 0
        return main_usd + self._agent_costs.sum_all_agents(agents_until)

    def _sum_covered_prices(self, request_index: int, at: float | None) -> float:
        """Return the list price of the requests that precede a total reported at time `at`, after `request_index`."""
        return self._sum_list_prices(request_index, self._get_covered_until(request_index, at))

    def _get_covered_until(self, request_index: int, at: float | None) -> float:
        """Return the time up to which a total reported at time `at`, after `request_index`, covers the subagents."""
        next_index = request_index + 1
        next_started_at = self._requests[next_index].started_at if next_index < len(self._requests) else None
        started_at = self._requests[request_index].started_at if request_index != NO_INDEX else None
        clocks_agree = at is not None and at >= (started_at or 0)
        return min(next_started_at or inf, at if at and clocks_agree else inf)

    def _compute_feed_cost(self, list_usd: float, feed_offset: float) -> Cost | None:
        """Return the cost according to the readings up to `feed_offset`, or None if there are none."""
        cost_log = self._timeline.log.cost_log
        readings = cost_log.readings
        reading_count = bisect_right(readings, feed_offset, key=lambda reading: reading.offset)
        if not reading_count:
            return None
        last_reading = readings[reading_count - 1]
        covered_usd = self._sum_covered_prices(self._locate_reading(last_reading), last_reading.at)
        cost = Cost(last_reading.cumulative_increase_usd) + _estimate_uncovered(list_usd - covered_usd)
        for index in cost_log.first_reading_indices:
            if index < reading_count:
                cost += self._compute_cost_between_processes(readings[index], readings[index - 1] if index else None)
        return cost

    def _compute_cost_between_processes(self, reading: CostReading, previous: CostReading | None) -> Cost:
        """Return the cost from `previous`, the last reading of one process, to `reading`, the first of the next."""
        request_index = self._locate_reading(reading)
        expected_usd = self._sum_covered_prices(request_index, reading.at)
        if previous:
            expected_usd -= self._sum_covered_prices(self._locate_reading(previous), previous.at)
            return _compute_increase(reading.usd, previous.usd, expected_usd)
        if self._is_first_reading_inherited():
            return Cost()
        # The reading always includes the latest request, so only the earlier ones can be missing from it.
        latest_usd = (self._requests[request_index].cost or 0) if request_index != NO_INDEX else 0
        return self._compute_initial_cost(reading.usd, request_index, expected_usd, min_usd=expected_usd - latest_usd)

    def _is_first_reading_inherited(self) -> bool:
        """Return whether the first reading precedes the session's own requests, as after `/clear` or in a fork."""
        log = self._timeline.log
        request_index = self._locate_reading(log.cost_log.readings[0])
        if request_index == NO_INDEX:
            return log.includes_start
        request = self._requests[request_index]
        return request.is_copy and not request.totals.spent_cost

    def _compute_transcript_cost(self, request_index: int, list_usd: float, total_count: int | None) -> Cost | None:
        """Return the cost according to the first `total_count` totals, or None if none precedes `request_index`."""
        cost, previous_covered_usd, previous = Cost(), 0.0, None
        for total in self._timeline.parsed.totals[:total_count]:
            total_index = self._locate_total(total)
            if total_index > request_index:
                break
            covered_usd = self._sum_covered_prices(total_index, None)
            increase = self._compute_total_increase(total, previous, total_index, previous_covered_usd, covered_usd)
            cost += increase + Cost(is_estimated=total.has_unknown_price)
            previous_covered_usd, previous = covered_usd, total
        return cost + _estimate_uncovered(list_usd - previous_covered_usd) if previous else None

    def _compute_total_increase(
        self,
        total: ClientTotal,
        previous: ClientTotal | None,
        request_index: int,
        previous_covered_usd: float,
        covered_usd: float,
    ) -> Cost:
        """Return the cost that the `cost-state` row `total` adds to `previous`.

        `previous_covered_usd` and `covered_usd` are the list prices of the requests that precede each of the two.
        """
        added_usd = covered_usd - previous_covered_usd
        if previous and (total.since == previous.since or not total.since):
            return _compute_increase(total.usd, previous.usd, added_usd)
        # The counter started at `total.since`, and a process that was killed before then wrote no total.
        start_index = self._timeline.find_index_at_time(total.since) if total.since else NO_INDEX
        before_start_usd = self._sum_list_prices(start_index, total.since or 0)
        omitted_usd = min(max(0.0, before_start_usd - previous_covered_usd), added_usd)
        expected_usd = added_usd - omitted_usd
        initial_cost = self._compute_initial_cost(total.usd, request_index, expected_usd, min_usd=expected_usd)
        return _estimate_uncovered(omitted_usd) + initial_cost

    def _compute_initial_cost(self, usd: float, request_index: int, expected_usd: float, *, min_usd: float) -> Cost:
        """Return this session's part of `usd`, a counter's first total, which may continue another session's.

        Fall back to `expected_usd` if that part includes copied requests or does not cover `min_usd`.
        """
        candidates = (usd - base_usd for base_usd in self._list_base_totals() if base_usd <= usd)
        own_usd = min(candidates, key=lambda candidate: abs(candidate - expected_usd))
        copied_usd = self._requests[request_index].totals.copied_cost if request_index != NO_INDEX else 0
        includes_copies = copied_usd > 0 and own_usd >= MIN_COVERAGE * copied_usd + expected_usd
        if includes_copies or own_usd < MIN_COVERAGE * min_usd:
            return _estimate_uncovered(expected_usd)
        return Cost(own_usd)

    def _list_base_totals(self) -> list[float]:
        """Return the values that a counter may have had when this session began."""
        readings = self._timeline.log.cost_log.readings
        inherited_usd = [readings[0].usd] if readings and self._is_first_reading_inherited() else []
        return [0.0, *self._timeline.shared_history.earlier_totals, *inherited_usd]


def _compute_increase(usd: float, previous_usd: float, expected_usd: float) -> Cost:
    """Return the cost between the totals `previous_usd` and `usd`, whether the counter continued or restarted.

    Fall back to the list price, `expected_usd`, if neither interpretation covers it.
    """
    if usd - previous_usd >= MIN_COVERAGE * expected_usd:
        return Cost(usd - previous_usd)
    has_restarted = expected_usd > 0 and usd != previous_usd and usd >= MIN_COVERAGE * expected_usd
    return Cost(usd) if has_restarted else _estimate_uncovered(expected_usd)


def _estimate_uncovered(list_usd: float) -> Cost:
    """Return the estimated cost of requests that no total covers, whose list price is `list_usd`."""
    return Cost(list_usd, is_estimated=True) if list_usd > EPSILON_USD else Cost()
