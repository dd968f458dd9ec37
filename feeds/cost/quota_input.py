"""Extracts from one session what the attribution of quotas needs: its requests' weights, and its readings."""

from ctxlens_tui.feeds.cost.charges import UNRECORDED, Segment
from ctxlens_tui.feeds.payload.fields import get_canonical_model_id
from ctxlens_tui.feeds.pricing import Unit, compute_cost
from ctxlens_tui.feeds.quota.attribution import QuotaInput, WeightedRequest
from ctxlens_tui.feeds.quota.periods import MAX_DELAY_SECONDS, PERIOD_SECONDS, Reading
from ctxlens_tui.feeds.quota.weights import build_weights
from ctxlens_tui.feeds.readers.quota_log import Observation
from ctxlens_tui.feeds.timeline.timeline import Timeline
from ctxlens_tui.feeds.transcript.records import NO_INDEX


def check_quota_use(timeline: Timeline) -> bool | None:
    """Return whether the session ran on a subscription, or None if no status line saw one of its responses."""
    log = timeline.log.quota_log
    if log.runs.keys() & PERIOD_SECONDS.keys():
        return True
    is_unmetered = log.runs or (log.unmetered_response and _get_reading_time(timeline, log.unmetered_response))
    return False if is_unmetered else None


def build_quota_input(timeline: Timeline, segments: dict[int, Segment]) -> QuotaInput:
    """Return the input of the session whose main conversation is `timeline`. `segments` are by id."""
    uses_quota = check_quota_use(timeline)
    if uses_quota is False:
        return QuotaInput()
    requests = [
        request
        for segment_id, segment in segments.items()
        # Another provider's model is never on the plan.
        if uses_quota or segment.key.model == UNRECORDED or get_canonical_model_id(segment.key.model)
        for request in _list_weighted_requests(segment_id, segment)
    ]
    return QuotaInput(requests, {unit: _list_readings(timeline, unit) for unit in PERIOD_SECONDS})


def _list_weighted_requests(segment_id: int, segment: Segment) -> list[WeightedRequest]:
    """A cost with no recorded tokens, such as a compaction's, weighs as much as its dollars."""
    weights = build_weights(segment.key.prices, 0)
    return [
        *(
            WeightedRequest(at, segment_id, compute_cost(usage, weights), usage.cache_read * weights.uncached)
            for at, usage in segment.dated_usages
        ),
        *(WeightedRequest(at, segment_id, usd, 0) for at, usd in segment.dated_client_costs),
    ]


def _list_readings(timeline: Timeline, unit: Unit) -> list[Reading]:
    readings = []
    for run in timeline.log.quota_log.runs.get(unit, ()):
        if times := list(filter(None, (_get_reading_time(timeline, run.first), _get_reading_time(timeline, run.last)))):
            readings.append(Reading(min(times), max(times), run.percent, run.resets_at))
    return readings


def _get_reading_time(timeline: Timeline, observation: Observation) -> float | None:
    """Return the time of the request that brought `observation`, as a reading leaves that request out.

    Return None for an old response, which a resumed session reports beside its process's newer readings.
    """
    if observation.sample_index == NO_INDEX:
        return observation.at
    request_index = timeline.find_index_at_sample(observation.sample_index, observation.at)
    requested_at = timeline.requests[request_index].at if request_index != NO_INDEX else None
    return requested_at if requested_at and abs(observation.at - requested_at) < MAX_DELAY_SECONDS else None
