"""Track turns and their token growth, and define the events that payloads imply."""

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.payload.fields import PayloadUsage
from ctxlens_tui.feeds.storage.slots_record import SlotsRecord

AVERAGED_TURNS = 5
MAX_TREND_SAMPLES = 20

MAX_TICK_GAP_SECONDS = 30  # a tick arrives every five seconds while a subagent is listed
MAX_TURNS_BETWEEN_TICKS = 16
FINISHED_STATUSES = ("completed", "failed", "killed")


class GrowthTrend(SlotsRecord):
    """The growth of the context from turn to turn. Treat instances as immutable."""

    __slots__ = ("earlier_increases", "previous_used", "used")

    def __init__(self, used: int, previous_used: int | None = None, earlier_increases: tuple[int, ...] = ()) -> None:
        self.used = used  # context tokens in the current turn
        self.previous_used = previous_used  # context tokens at the end of the previous turn
        self.earlier_increases = earlier_increases  # oldest first

    def advance(self, used: int, *, new_turn: bool) -> GrowthTrend:
        """Return the trend after a request with `used` tokens."""
        if not new_turn:
            return GrowthTrend(used, self.previous_used, self.earlier_increases)
        return GrowthTrend(used, self.used, self._append_growth())

    @property
    def growth(self) -> int | None:
        return None if self.previous_used is None else self.used - self.previous_used

    @property
    def increases(self) -> tuple[int, ...]:
        """The positive growth values that the forecast uses, oldest first.

        No payload marks the end of a turn, so the current turn's growth is only a lower bound. It is included once it
        exceeds the average of the completed turns.
        """
        average = _compute_average(self.earlier_increases)
        return self._append_growth() if average and (self.growth or 0) > average else self.earlier_increases

    @property
    def average(self) -> float | None:
        """The expected growth of a turn, or None before one is complete. The current turn can only raise it."""
        return max(_compute_average(self.earlier_increases), _compute_average(self.increases)) or None

    def project_headroom(self, headroom: int) -> float:
        """Return the part of `headroom` that remains once the current turn has grown by at least the average."""
        growth = self.growth or 0
        return max(0, headroom + growth - max(growth, self.average or 0))

    def _append_growth(self) -> tuple[int, ...]:
        growth = self.growth or 0
        return (*self.earlier_increases, growth)[-MAX_TREND_SAMPLES:] if growth > 0 else self.earlier_increases


def _compute_average(increases: tuple[int, ...]) -> float:
    """Return the mean of the last AVERAGED_TURNS of `increases`, or 0 if there are none."""
    recent = increases[-AVERAGED_TURNS:]
    return sum(recent) / len(recent) if recent else 0


class CompactionEvent:
    """The context was replaced by a summary."""


class ResponseEvent:
    """A response to a request that no earlier payload reported."""

    def __init__(self, usage: PayloadUsage, previous_index: int, *, opens_turn: bool, in_turn: bool) -> None:
        self.usage = usage
        self.previous_index = previous_index  # the index of the preceding response, or -1 if there is none
        self.opens_turn = opens_turn
        self.in_turn = in_turn  # old clients do not report a request's turn


class SubagentReturnEvent:
    """An earlier response that appeared to start a turn was a response to a subagent's result."""

    def __init__(self, response_index: int) -> None:
        self.response_index = response_index


class RewindEvent:
    """The conversation was rewound to a context of `used` tokens."""

    def __init__(self, used: int) -> None:
        self.used = used


class CounterEvent:
    """The increase in Claude Code's cache counters, which include requests that no payload reports."""

    def __init__(self, requests: int, rebuilds: int) -> None:
        self.requests, self.rebuilds = requests, rebuilds


class CacheMissEvent:
    """The cache misses that Claude Code counted since the previous payload."""

    def __init__(self, count: int, tokens: int | None, causes: dict[str, int]) -> None:
        self.count, self.tokens, self.causes = count, tokens, causes


PayloadEvent = CompactionEvent | ResponseEvent | SubagentReturnEvent | RewindEvent | CounterEvent | CacheMissEvent


class TurnEnd(SlotsRecord):
    """The last response of a turn, which is a possible target of a rewind."""

    __slots__ = ("prompt_id", "response_index", "trend", "usage")

    def __init__(self, prompt_id: str, usage: PayloadUsage, response_index: int, trend: GrowthTrend) -> None:
        self.prompt_id, self.usage, self.response_index, self.trend = prompt_id, usage, response_index, trend


class LastTick(SlotsRecord):
    """The last tick (`subagentStatusLine` payload), and the turns that have started since."""

    __slots__ = ("at", "prompt_id", "running_ids", "turn_starts")

    def __init__(self, at: float = 0.0, prompt_id: str = "", running_ids: tuple[str, ...] = ()) -> None:
        self.at, self.prompt_id, self.running_ids = at, prompt_id, running_ids
        self.turn_starts: tuple[int, ...] = ()  # the index of each turn's first response


class TurnTracker(SlotsRecord):
    """The turns of a session, as inferred from its payloads."""

    __slots__ = ("ends", "response_count", "return_prompt_id", "tick")

    def __init__(self) -> None:
        self.ends: list[TurnEnd] = []
        self.response_count = 0
        self.tick = LastTick()
        self.return_prompt_id = ""  # the `prompt_id` of a subagent's return, if a tick preceded its response

    @property
    def last(self) -> TurnEnd | None:
        return self.ends[-1] if self.ends else None

    def add_response(self, usage: PayloadUsage, prompt_id: str, *, resets_trend: bool) -> ResponseEvent:
        """Record a response, and return its event. `resets_trend` discards the growth history, after a compaction."""
        last = self.last
        opens_turn = last is None or bool(prompt_id and prompt_id not in (last.prompt_id, self.return_prompt_id))
        trend = (
            last.trend.advance(usage.used, new_turn=opens_turn)
            if last and not resets_trend
            else GrowthTrend(usage.used)
        )
        if not opens_turn:
            previous_prompt_id = self.ends.pop().prompt_id
            prompt_id = prompt_id or previous_prompt_id
        elif self.tick.running_ids and prompt_id != self.tick.prompt_id:
            self.tick.turn_starts = (*self.tick.turn_starts, self.response_count)[-MAX_TURNS_BETWEEN_TICKS:]
        self.ends.append(TurnEnd(prompt_id, usage, self.response_count, trend))
        self.response_count += 1
        return ResponseEvent(usage, last.response_index if last else -1, opens_turn=opens_turn, in_turn=bool(prompt_id))

    def apply_tick(self, payload: values.JsonDict, at: float) -> list[PayloadEvent]:
        """Apply a tick, and return an event for each turn that it shows to be a subagent's return.

        A `prompt_id` that first appears between the same two ticks as a subagent's completion is that subagent's
        return.
        """
        prompt_id = values.parse_string(payload.get("prompt_id"))
        tasks = {
            values.parse_string(task.get("id")): task.get("status") for task in values.parse_dicts(payload.get("tasks"))
        }
        running_ids = tuple(task_id for task_id, status in tasks.items() if status == "running")
        previous, self.tick = self.tick, LastTick(at, prompt_id, running_ids)
        if self.last is None or at - previous.at > MAX_TICK_GAP_SECONDS:
            return []
        finished_count = sum(tasks.get(task_id) in FINISHED_STATUSES for task_id in previous.running_ids)
        if finished_count and prompt_id not in ("", previous.prompt_id, self.last.prompt_id):
            self.return_prompt_id, finished_count = prompt_id, finished_count - 1
        merge_count = min(finished_count, len(previous.turn_starts), len(self.ends) - 1)
        if not merge_count:
            return []
        self._merge_last_turns(merge_count)
        return [SubagentReturnEvent(index) for index in previous.turn_starts[-merge_count:]]

    def _merge_last_turns(self, count: int) -> None:
        """Merge the last `count` turns into the preceding turn."""
        first, *returns = self.ends[-count - 1 :]
        trend = first.trend
        for end in returns:
            has_compacted = end.trend.previous_used is None
            trend = end.trend if has_compacted else trend.advance(end.usage.used, new_turn=False)
        last = returns[-1]
        self.ends[-count - 1 :] = [TurnEnd(last.prompt_id, last.usage, last.response_index, trend)]

    def has_turn_ending_at(self, usage: PayloadUsage) -> bool:
        return any(end.usage.is_same_request(usage) for end in self.ends)

    def rewind(self, usage: PayloadUsage) -> None:
        """Discard the turns after the request with `usage`."""
        self.tick.turn_starts = ()
        if self.has_turn_ending_at(usage):
            while not self.ends[-1].usage.is_same_request(usage):
                self.ends.pop()
            return
        # No retained turn ended at `usage`, so the trend restarts from it.
        while self.ends and self.ends[-1].usage.used > usage.used:
            self.ends.pop()
        self.ends.append(TurnEnd("", usage, self.last.response_index if self.last else -1, GrowthTrend(usage.used)))

    def trim_history(self, count: int) -> None:
        del self.ends[:-count]


def estimate_turns_left(headroom: int, trend: GrowthTrend | None) -> int | None:
    """Return how many turns after the current one fit in `headroom` tokens, or None if the growth is unknown.

    The result is constant within a turn until that turn's growth exceeds the average.
    """
    if headroom == 0:
        return 0
    if trend is None:
        return None
    if average := trend.average:
        return int(trend.project_headroom(headroom) // average)
    return 0 if (trend.growth or 0) > headroom else None
