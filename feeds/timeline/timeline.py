"""Merges the requests in a session's feed and transcript into one timeline.

Either file may lag, start late or be missing. This is the only module that matches the requests of the two.
"""

from bisect import bisect_right

from msgspec import Struct
from msgspec.structs import replace

from ctxlens_tui.feeds.payload.fields import is_same_model, parse_model_version
from ctxlens_tui.feeds.payload.state import AWAITING_NEXT_RESPONSE
from ctxlens_tui.feeds.payload.turns import GrowthTrend
from ctxlens_tui.feeds.pricing import (
    Prices,
    PriceSource,
    Unit,
    describe_unpriced,
    list_billed_iterations,
    sum_iteration_costs,
)
from ctxlens_tui.feeds.quota.weights import QuotaScale
from ctxlens_tui.feeds.readers.feed_log import FeedLog, Sample
from ctxlens_tui.feeds.timeline.compactions import CompactionDiff, InitialWindow, compute_initial_window
from ctxlens_tui.feeds.timeline.misses import MissDetector
from ctxlens_tui.feeds.timeline.quota_prices import QuotaPrices
from ctxlens_tui.feeds.timeline.requests import Request, RunningTotals, TimelineCompaction, TurnPosition
from ctxlens_tui.feeds.timeline.shared_history import CounterReading, Lineage, SharedHistory
from ctxlens_tui.feeds.transcript.records import NO_INDEX, Agent, Item, ParsedSession, RequestRecord

CLOCK_TOLERANCE_SECONDS = 5
MAX_MATCH_CANDIDATES = 4
MAX_REVISION_DISTANCE = 50  # in requests; the feed's last sample is assumed to be final if it is further back


class IndexPair(Struct, frozen=True, gc=False):
    """A request's index in the transcript and in the feed. Either is NO_INDEX if that file lacks the request."""

    record_index: int = NO_INDEX
    sample_index: int = NO_INDEX


class RequestMatcher:
    """Incrementally matches the samples of `log` with the request records of `parsed`."""

    def __init__(self, log: FeedLog, parsed: ParsedSession) -> None:
        self.pairs: list[IndexPair] = []
        self._samples, self._records = log.samples, parsed.requests
        self._final_pair_count = 0  # the pairs up to the last match never change
        self._record_indexes_by_size: dict[int, list[int]] = {}
        self._indexed_record_count = 0

    def update_pairs(self) -> int:
        """Match the new samples and records. Return the index of the first pair that is new or has changed."""
        start = self._final_pair_count
        old_pairs = self.pairs[start:]
        del self.pairs[start:]
        self._add_matches()
        self._add_unmatched()
        for index, old_pair in enumerate(old_pairs, start):
            if index >= len(self.pairs) or self.pairs[index] != old_pair:
                return index
        return start + len(old_pairs)

    @property
    def _last_match(self) -> IndexPair:
        return self.pairs[self._final_pair_count - 1] if self._final_pair_count else IndexPair()

    def _add_matches(self) -> None:
        """Match samples with records by size and order, because the clocks of the two files need not agree."""
        for sample_index in range(self._last_match.sample_index + 1, len(self._samples)):
            last_match = self._last_match
            record_index = self._find_record(self._samples[sample_index].request, last_match.record_index)
            if record_index == NO_INDEX:
                continue
            # Between two matches the transcript has every request. Use the feed's samples only if it has none.
            if skipped_records := range(last_match.record_index + 1, record_index):
                self.pairs += [IndexPair(record_index=index) for index in skipped_records]
            else:
                skipped_samples = range(last_match.sample_index + 1, sample_index)
                self.pairs += [IndexPair(sample_index=index) for index in skipped_samples]
            self.pairs.append(IndexPair(record_index, sample_index))
            self._final_pair_count = len(self.pairs)

    def _add_unmatched(self) -> None:
        """Add the records after the last match, and then the samples that are not older than the last of those."""
        last_match = self._last_match
        record_indexes = range(last_match.record_index + 1, len(self._records))
        min_sample_time = (self._records[-1].at or 0) - CLOCK_TOLERANCE_SECONDS if record_indexes else 0
        self.pairs += [IndexPair(record_index=index) for index in record_indexes]
        self.pairs += [
            IndexPair(sample_index=index)
            for index in range(last_match.sample_index + 1, len(self._samples))
            if (self._samples[index].request.at or 0) >= min_sample_time
        ]

    def _find_record(self, sampled: RequestRecord, after_index: int) -> int:
        """Return the index of the first record after `after_index` with the size of `sampled`, or NO_INDEX.

        Sizes recur, so the cache read must also be equal, unless the record is the next or the last one.
        """
        records, same_size = self._records, self._list_records_of_size(sampled.used)
        start = bisect_right(same_size, after_index)
        candidates = [
            index for index in same_size[start : start + MAX_MATCH_CANDIDATES] if records[index].used == sampled.used
        ]
        for index in candidates:
            if records[index].read == sampled.read:
                return index
        return candidates[0] if candidates and candidates[0] in (after_index + 1, len(records) - 1) else NO_INDEX

    def _list_records_of_size(self, used: int) -> list[int]:
        """Return the indexes of the records that have, or had before a revision, `used` input tokens."""
        # The last indexed record is indexed again, because the parser may have revised it.
        for index in range(max(0, self._indexed_record_count - 1), len(self._records)):
            indexes = self._record_indexes_by_size.setdefault(self._records[index].used, [])
            if not indexes or indexes[-1] != index:
                indexes.append(index)
        self._indexed_record_count = len(self._records)
        return self._record_indexes_by_size.get(used, [])


class TimelineHead(Struct, frozen=True):
    """The current state of a conversation, including any rewind or compaction since its last request."""

    tip: Request | None  # the request from which the window continues
    used: int | None
    wait_reason: str = ""  # why `used` is None
    compactions: tuple[TimelineCompaction, ...] = ()  # those that no request has followed yet


class Timeline:
    """The requests of one conversation, in order. Call `update_requests` after `log` or `parsed` changes."""

    def __init__(
        self,
        log: FeedLog,
        parsed: ParsedSession,
        list_prices: PriceSource,
        shared_history: SharedHistory,
        scale: QuotaScale | None = None,
    ) -> None:
        """Costs are in percent of the quota of `scale`, or in dollars if it is None."""
        self.log, self.parsed, self.shared_history = log, parsed, shared_history
        self.unit = scale.unit if scale else Unit.USD
        self._quota_prices = QuotaPrices(list_prices, scale) if scale else None
        self.prices = self._quota_prices or list_prices
        self.requests: list[Request] = []
        self.request_index_by_record: dict[int, int] = {}
        self.model_by_alias: dict[str, str] = {}  # the model name in payloads → the model that responds to it
        self._request_index_by_sample: dict[int, int] = {}
        self._compaction_diffs: dict[int, CompactionDiff] = {}  # by the index of the request that follows
        self._seen_return_count = 0
        self._matcher = RequestMatcher(log, parsed)
        self._miss_detector = MissDetector(self.requests, list_prices)

    def update_requests(self) -> None:
        """Rebuild the requests from the first one that is new or may have changed."""
        start = min(self._matcher.update_pairs(), self._find_first_revisable(), *self._consume_late_returns())
        for request in self.requests[start:]:
            self.request_index_by_record.pop(request.record_index, None)
            self._request_index_by_sample.pop(request.sample_index, None)
            self._compaction_diffs.pop(request.index, None)
        del self.requests[start:]
        compactions_by_record = self._group_recorded_compactions()
        for pair in self._matcher.pairs[start:]:
            self._add_request(pair, compactions_by_record.get(pair.record_index, ()))

    def compute_head(self) -> TimelineHead:
        """Return the state of the conversation after everything that the two files record."""
        if not self.requests:
            return TimelineHead(None, None, self.log.waiting or AWAITING_NEXT_RESPONSE)
        last, log = self.requests[-1], self.log
        is_feed_current = last.sample_index != NO_INDEX and last.sample_index == len(log.samples) - 1
        pending = self._list_pending_compactions(last)
        if is_feed_current and not log.waiting and log.rewound_to not in (None, last.used):
            return TimelineHead(self._find_rewind_target(log.rewound_to or 0), log.rewound_to, "", pending)
        if is_feed_current and log.waiting:
            unrecorded = (TimelineCompaction(None, None, last.used, None),) if log.compacted else ()
            return TimelineHead(last, None, AWAITING_NEXT_RESPONSE, pending or unrecorded)
        return TimelineHead(last, None, AWAITING_NEXT_RESPONSE, pending) if pending else TimelineHead(last, last.used)

    def find_index_at_sample(self, sample_index: int, at: float | None) -> int:
        """Return the index of the latest request as of `sample_index`, or as of time `at` before the first sample."""
        while sample_index != NO_INDEX and sample_index not in self._request_index_by_sample:
            sample_index -= 1
        if sample_index != NO_INDEX:
            return self._request_index_by_sample[sample_index]
        first_sampled_index = next(iter(self._request_index_by_sample.values()), len(self.requests))
        if self.log.includes_start and first_sampled_index <= 1:
            return NO_INDEX
        return min(self.find_index_at_time(at or 0), first_sampled_index - 1)

    def find_index_at_time(self, at: float) -> int:
        """Return the index of the latest request as of time `at`, or NO_INDEX."""
        return bisect_right(self.requests, at, key=lambda request: request.at or 0) - 1

    def find_last_record_index(self, request: Request) -> int:
        """Return the index of the latest record in the window of `request`. The transcript may lag or be missing."""
        while request.record_index == NO_INDEX and request.previous_index != NO_INDEX and not request.compactions:
            request = self.requests[request.previous_index]
        return request.record_index

    def get_introducing_request(self, item: Item) -> Request:
        """Return the first request that included `item`."""
        return self.requests[self.request_index_by_record[item.request_index]]

    def find_initial_window(self) -> InitialWindow | None:
        """Return the window that precedes the first prompt, or None if the recording begins mid-conversation."""
        return compute_initial_window(self.parsed, self.requests[0], feed_includes_start=self.log.includes_start)

    def get_compaction_diff(self, request: Request) -> CompactionDiff:
        """Return the diff of the compaction that directly precedes `request`."""
        if request.index not in self._compaction_diffs:
            self._compaction_diffs[request.index] = CompactionDiff(self.parsed, self.requests, request, self.prices)
        return self._compaction_diffs[request.index]

    def is_copy(self, record: RequestRecord) -> bool:
        """Return whether `record` is billed to another session or agent."""
        copied_keys = self.shared_history.copied_keys
        return record.is_copy or (bool(copied_keys) and record.key in copied_keys)

    def is_cost_estimated(self, at: float | None) -> bool:
        """Return whether costs are in percent of a quota, and no readings bracket a request at time `at`."""
        return self._quota_prices is not None and self._quota_prices.is_estimated(at)

    def _find_first_revisable(self) -> int:
        """Return the index of the first request that may be stale, because each file can revise its last request."""
        request_count = len(self.requests)
        if request_count and self.requests[0].record.is_copy and not self.requests[0].is_copy:
            return 0  # a fork's first own request has shown that the earlier ones are copies
        last_sampled_index = next(reversed(self._request_index_by_sample.values()), request_count)
        # A feed that stopped long ago revises nothing, and rebuilding from its end at every update would be slow.
        if request_count - last_sampled_index >= MAX_REVISION_DISTANCE:
            last_sampled_index = request_count
        return min(last_sampled_index, next(reversed(self.request_index_by_record.values()), request_count))

    def _consume_late_returns(self) -> list[int]:
        """Return the indexes of the requests that a subagent tick has identified as returns since the last call."""
        sample_indexes = self.log.return_sample_indices[self._seen_return_count :]
        self._seen_return_count = len(self.log.return_sample_indices)
        index_by_sample = self._request_index_by_sample
        return [index_by_sample[index] for index in sample_indexes if index in index_by_sample]

    def _group_recorded_compactions(self) -> dict[int, tuple[TimelineCompaction, ...]]:
        """Return the transcript's compactions, by the index of the record that follows each."""
        records = self.parsed.requests
        by_record: dict[int, tuple[TimelineCompaction, ...]] = {}
        for compaction in self.parsed.compactions:
            if compaction.request_index == NO_INDEX:
                continue
            record = records[compaction.request_index]
            previous_used = records[record.previous_index].used if record.previous_index != NO_INDEX else None
            tokens_before = compaction.tokens_before or previous_used
            completed = TimelineCompaction(
                compaction.at, compaction.trigger, tokens_before, record.used, compaction.idle, compaction.seconds
            )
            by_record[compaction.request_index] = (*by_record.get(compaction.request_index, ()), completed)
        return by_record

    def _list_pending_compactions(self, last_request: Request) -> tuple[TimelineCompaction, ...]:
        """Return the transcript's compactions that follow `last_request`."""
        if last_request.record_index != len(self.parsed.requests) - 1:
            return ()
        return tuple(
            TimelineCompaction(
                pending.at, pending.trigger, pending.tokens_before or last_request.used, None, pending.idle
            )
            for pending in self.parsed.compactions
            if pending.request_index == NO_INDEX
        )

    def _find_rewind_target(self, used: int) -> Request:
        """Return the request to which a rewind that left `used` tokens in the window went back."""
        request = self.requests[-1]
        while request.previous_index != NO_INDEX and request.used != used:
            request = self.requests[request.previous_index]
        if request.used == used:
            return request
        # Neither file records the target, so use the latest smaller request.
        return next((other for other in reversed(self.requests) if other.used < used), request)

    def _add_request(self, pair: IndexPair, compactions: tuple[TimelineCompaction, ...]) -> None:
        index = len(self.requests)
        sample = self.log.samples[pair.sample_index] if pair.sample_index != NO_INDEX else None
        record = self._resolve_record(pair, sample)
        # The feed links a request that the transcript lacks, and the first request of a transcript that begins late.
        if sample and (pair.record_index == NO_INDEX or (pair.record_index == 0 and index > 0)):
            link_record = sample.request
            previous_index = self._request_index_by_sample.get(link_record.previous_index, index - 1)
            compactions = compactions or self._infer_compactions(link_record, previous_index)
        else:
            link_record = record
            previous_index = self.request_index_by_record.get(record.previous_index, NO_INDEX)
        self.requests.append(self._build_request(pair, record, link_record, previous_index, compactions))
        if pair.record_index != NO_INDEX:
            self.request_index_by_record[pair.record_index] = index
        if sample:
            self._request_index_by_sample[pair.sample_index] = index
        self._miss_detector.check_last_request(sample)

    def _resolve_record(self, pair: IndexPair, sample: Sample | None) -> RequestRecord:
        """Return the transcript's record of `pair`, or else the feed's. Remember and resolve model aliases."""
        if pair.record_index == NO_INDEX:
            sampled = self.log.samples[pair.sample_index].request
            return (
                replace(sampled, model=self.model_by_alias[sampled.model])
                if sampled.model in self.model_by_alias
                else sampled
            )
        record = self.parsed.requests[pair.record_index]
        if sample and _is_alias(sample.request.model, record.model):
            self.model_by_alias[sample.request.model] = record.model
        return record

    def _infer_compactions(self, sampled: RequestRecord, previous_index: int) -> tuple[TimelineCompaction, ...]:
        """Return the compaction that the feed shows before `sampled`, if any."""
        tokens_before = self.requests[previous_index].used if previous_index != NO_INDEX else None
        return (TimelineCompaction(sampled.at, None, tokens_before, sampled.used),) if sampled.starts_window else ()

    def _build_request(
        self,
        pair: IndexPair,
        record: RequestRecord,
        link_record: RequestRecord,
        previous_index: int,
        compactions: tuple[TimelineCompaction, ...],
    ) -> Request:
        """Return the next request, with the usage of `record` and the turn and window boundaries of `link_record`."""
        previous = self.requests[previous_index] if previous_index != NO_INDEX else None
        used, ttl, is_copy = record.used, self._resolve_ttl(pair, record), self.is_copy(record)
        iterations = list_billed_iterations(self.prices, record, ttl)
        cost = sum_iteration_costs(iterations)
        opens_turn = link_record.opens_turn and not link_record.is_return
        turn = self._compute_turn_position(pair, previous, opens_turn=opens_turn)
        if previous and not link_record.starts_window:
            trend = previous.trend.advance(used, new_turn=opens_turn)
        else:
            trend = GrowthTrend(used)
        return Request(
            index=len(self.requests),
            record_index=pair.record_index,
            sample_index=pair.sample_index,
            previous_index=previous_index,
            # The parser revises the latest record in place, and a posted snapshot must not change.
            record=replace(record) if pair.record_index == len(self.parsed.requests) - 1 else record,
            iterations=iterations,
            used=used,
            ttl=ttl,
            is_copy=is_copy,
            cost=cost,
            is_cost_estimated=self.is_cost_estimated(record.at),
            unpriced_model=describe_unpriced(self.prices, record, iterations) if cost is None else "",
            turn=turn,
            billed_turn=self._find_billed_turn(link_record, previous) if previous and not opens_turn else turn,
            trend=trend,
            totals=self._compute_totals(
                record, iterations[0].prices, cost, is_copy=is_copy, is_compacted=bool(compactions)
            ),
            compactions=compactions,
        )

    def _resolve_ttl(self, pair: IndexPair, record: RequestRecord) -> str:
        """Return the request's TTL. A request that wrote nothing records none, and inherits the preceding one's."""
        sampled_ttl = self.log.samples[pair.sample_index].request.ttl if pair.sample_index != NO_INDEX else ""
        return sampled_ttl or record.ttl or (self.requests[-1].ttl if self.requests else "")

    def _compute_turn_position(self, pair: IndexPair, previous: Request | None, *, opens_turn: bool) -> TurnPosition:
        if previous and not opens_turn:
            return TurnPosition(previous.turn.number, previous.turn.start_index, previous.turn.request_count + 1)
        number = previous.turn.number if previous else 0
        is_turn_known = pair.record_index != NO_INDEX or self.log.samples[pair.sample_index].in_turn
        return TurnPosition(number + 1 if is_turn_known else number, len(self.requests), 1)

    def _find_billed_turn(self, record: RequestRecord, previous: Request) -> TurnPosition:
        """Return the turn to which `record` is billed, given that it follows `previous` without a user prompt."""
        if not record.is_return:
            return previous.billed_turn
        if record.launched_by not in self.request_index_by_record:
            return previous.turn
        launch_turn, turn = self.requests[self.request_index_by_record[record.launched_by]].billed_turn, previous.turn
        while (
            turn.start_index > launch_turn.start_index
            and (earlier_index := self.requests[turn.start_index].previous_index) != NO_INDEX
        ):
            turn = self.requests[earlier_index].turn
        # If `launch_turn` is not an ancestor, a rewind has undone the launch.
        return launch_turn if turn.start_index == launch_turn.start_index else previous.turn

    def _compute_totals(
        self, record: RequestRecord, prices: Prices | None, cost: float | None, *, is_copy: bool, is_compacted: bool
    ) -> RunningTotals:
        """Return the totals of the last request, with `record` added."""
        last = self.requests[-1] if self.requests else None
        totals, used = last.totals if last else RunningTotals(), record.used
        max_used, max_uncompacted_used = used, 0
        if last and last.model == record.model:
            max_used = max(used, totals.max_used)
            max_uncompacted_used = (
                totals.max_uncompacted_used if is_compacted else max(totals.max_uncompacted_used, last.used)
            )
        read_cost_per_token = None
        if prices and totals.read_cost_per_token is not None:
            read_cost_per_token = totals.read_cost_per_token + (prices.cache_read if record.read > 0 else 0)
        return RunningTotals(
            read_tokens=totals.read_tokens + record.read,
            input_tokens=totals.input_tokens + used,
            spent_cost=totals.spent_cost if is_copy else totals.spent_cost + (cost or 0),
            copied_cost=totals.copied_cost + (cost or 0) if is_copy else totals.copied_cost,
            unpriced_count=totals.unpriced_count + 1 if cost is None and not is_copy else totals.unpriced_count,
            read_cost_per_token=read_cost_per_token,
            max_used=max_used,
            max_uncompacted_used=max_uncompacted_used,
        )


class Conversation(Struct):
    """The timeline of a subagent, or of the main conversation if `agent` is None."""

    timeline: Timeline
    agent: Agent | None = None


def build_conversations(main_timeline: Timeline) -> list[Conversation]:
    """Return the main conversation, followed by that of each subagent."""
    conversations = [Conversation(main_timeline)]
    for agent in main_timeline.parsed.agents.values():
        parsed = build_agent_session(agent, main_timeline.parsed.project)
        timeline = Timeline(FeedLog(), parsed, main_timeline.prices, main_timeline.shared_history)
        timeline.update_requests()
        conversations.append(Conversation(timeline, agent))
    return conversations


def build_agent_session(agent: Agent, project: str) -> ParsedSession:
    """Return the conversation of `agent` as a session of its own."""
    if agent.items:
        return agent.get_session_view(project)
    # An agent has only unlinked requests if it comes from reader revision 1 or from rows of the main transcript.
    records = [
        replace(record, previous_index=index - 1, opens_turn=index == 0) for index, record in enumerate(agent.requests)
    ]
    return ParsedSession(project=project, requests=records)


def build_lineage(log: FeedLog, parsed: ParsedSession) -> Lineage:
    """Return what other sessions could have in common with the one that has `log` and `parsed`."""
    own_records = [record for record in parsed.list_all_requests() if not record.is_copy]
    feed_readings = [
        CounterReading(f"process {reading.process}" if reading.process else "", reading.usd, reading.at or 0)
        for reading in log.cost_log.readings
    ]
    transcript_readings = [
        CounterReading(
            f"since {total.since}" if total.since else "", total.usd, parsed.requests[total.request_count - 1].at or 0
        )
        for total in parsed.totals
        if 0 < total.request_count <= len(parsed.requests)
    ]
    last_reading_by_process = {reading.counter_id: reading for reading in feed_readings}
    matcher = RequestMatcher(log, parsed)
    matcher.update_pairs()
    # A fork's first payload repeats its parent's last response, so only the later samples count.
    observed = (pair.record_index for pair in matcher.pairs if pair.sample_index > 0 and pair.record_index != NO_INDEX)
    return Lineage(
        request_keys=[record.key for record in own_records],
        request_times=[record.at or 0 for record in own_records],
        owns_first_request=bool(parsed.requests) and _is_first_request_original(log, parsed, matcher.pairs[0]),
        first_readings=feed_readings[:1] + transcript_readings[:1],
        last_readings=[*last_reading_by_process.values(), *transcript_readings],
        observed_since=next((parsed.requests[index].at for index in observed), None),
    )


def _is_first_request_original(log: FeedLog, parsed: ParsedSession, first_pair: IndexPair) -> bool:
    """Return whether the first request has a recorded shape or a payload that precedes it. A copy has neither."""
    return parsed.requests[0].shape_is_known or (log.includes_start and first_pair.sample_index == 0)


def _is_alias(payload_model: str, response_model: str) -> bool:
    """Return whether `payload_model` is an alias of `response_model`.

    If they are two different Claude models, the payload has only reported a model switch early.
    """
    if is_same_model(payload_model, response_model):
        return False
    return not (parse_model_version(payload_model) and parse_model_version(response_model))
