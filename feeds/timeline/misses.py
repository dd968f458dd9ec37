"""Detects cache misses and determines their causes."""

from collections import Counter

from msgspec.structs import replace

from ctxlens_tui.feeds.payload.fields import format_model_name, is_same_model
from ctxlens_tui.feeds.pricing import PriceSource, TokenUsage, compute_cost, find_prices
from ctxlens_tui.feeds.readers.feed_log import ReportedMisses, Sample
from ctxlens_tui.feeds.timeline.requests import CacheMiss, CauseDetail, CauseSource, Request
from ctxlens_tui.feeds.transcript.estimation import distribute_tokens
from ctxlens_tui.feeds.transcript.records import NO_INDEX, TTL_SECONDS, RequestRecord
from ctxlens_tui.feeds.transcript.shapes import TOOLS_SUMMARY_KEY

# Claude Code's own thresholds for a miss. Both apply to the cached tokens that a request did not read.
MIN_MISSED_TOKENS = 2000
MIN_MISSED_FRACTION = 0.05
CAUSE_BY_MISS_REASON = frozendict(messages_changed="messages_rewritten", system_changed="system_prompt_changed")
INCONCLUSIVE_MISS_REASONS = ("", "previous_message_not_found", "unavailable")


class MissDetector:
    """Sets the `misses` of the timeline's `requests`, by replacing elements of that list."""

    def __init__(self, requests: list[Request], list_prices: PriceSource) -> None:
        self._requests, self._list_prices = requests, list_prices

    def check_last_request(self, sample: Sample | None) -> None:
        """Detect the misses of the newest request. Claude Code's counters in `sample` take precedence over usage."""
        last_index = len(self._requests) - 1
        if sample and sample.request_count_delta is not None:
            self._apply_counters(sample, self._find_counted_range(sample.request_count_delta))
        elif self._has_miss_in_usage(last_index) and not self._requests[last_index].is_copy:
            miss = self._build_miss_from_usage(last_index)
            self._requests[last_index] = replace(self._requests[last_index], misses=(miss,))

    def _has_miss_in_usage(self, index: int) -> bool:
        request = self._requests[index]
        return request.previous_index != NO_INDEX and _is_cache_miss(
            request.record, self._requests[request.previous_index].record
        )

    def _find_counted_range(self, request_count: int) -> range:
        """Return the indexes of the last `request_count` requests, stopping at one that has an earlier sample."""
        end = len(self._requests)
        start = end - 1
        while start > max(0, end - request_count) and self._requests[start - 1].sample_index == NO_INDEX:
            start -= 1
        return range(start, end)

    def _apply_counters(self, sample: Sample, counted_range: range) -> None:
        """Replace the misses of the requests in `counted_range` with those that `sample` reports."""
        descriptions = sample.request.change_descriptions or {}
        all_misses = [
            miss
            for reported in sample.reported_misses
            for miss in self._build_reported_misses(reported, counted_range, descriptions)
        ]
        for index in counted_range:
            misses = tuple(miss for miss in all_misses if miss.request_index == index)
            if misses != self._requests[index].misses:
                self._requests[index] = replace(self._requests[index], misses=misses)

    def _build_miss_from_usage(self, index: int) -> CacheMiss:
        record = self._requests[index].record
        if record.miss_reason in INCONCLUSIVE_MISS_REASONS:
            return self._build_miss(index, self._infer_causes(index), record.written, CauseSource.INFERRED, {})
        cause = CAUSE_BY_MISS_REASON.get(record.miss_reason, record.miss_reason)
        return self._build_miss(index, (cause,), record.written, CauseSource.SERVER, {})

    def _build_reported_misses(
        self, reported: ReportedMisses, counted_range: range, descriptions: dict[str, str]
    ) -> list[CacheMiss]:
        """Assign each `reported` miss to a request whose usage shows a miss, or else to the last in `counted_range`."""
        matched_indexes = list(filter(self._has_miss_in_usage, counted_range))[-reported.count :]
        unmatched_count = reported.count - len(matched_indexes)
        indexes = [NO_INDEX] * unmatched_count + matched_indexes
        written_tokens = [None if index == NO_INDEX else self._requests[index].record.written for index in indexes]
        miss_tokens = _split_missed_tokens(reported.tokens, written_tokens)
        last_descriptions = descriptions | {cause: text for cause, text in reported.last_changed.items() if text}
        misses = []
        for position, causes in enumerate(self._distribute_causes(reported, indexes)):
            is_last, is_unmatched = position == reported.count - 1, position < unmatched_count
            index = counted_range[-1] if is_unmatched else indexes[position]
            miss = self._build_miss(
                index, causes, miss_tokens[position], CauseSource.CLIENT, last_descriptions if is_last else descriptions
            )
            if is_unmatched:
                miss = replace(miss, at=reported.last_at if is_last else None, has_estimated_tokens=unmatched_count > 1)
                if reported.count > 1:
                    miss = _drop_ambiguous_details(miss, reported)
            misses.append(miss)
        return misses

    def _distribute_causes(self, reported: ReportedMisses, indexes: list[int]) -> list[tuple[str, ...]]:
        """Return the causes of the miss at each of `indexes`.

        The counters name the causes of the last miss, but give only a count per cause for the others.
        """
        last_causes = reported.last_causes or (tuple(reported.causes) if reported.count == 1 else ())
        unclaimed = Counter(reported.causes) - Counter(last_causes)
        # Misses with evidence claim their causes first, so that a miss without any cannot take them.
        assigned = [self._claim_causes(index, unclaimed) for index in (indexes[:-1] if last_causes else indexes)]
        for cause, count in unclaimed.items():
            candidates = (causes for causes in assigned if cause not in causes)
            for causes in sorted(candidates, key=len)[:count]:
                causes.append(cause)
        causes_per_miss = [tuple(causes) or ("unknown",) for causes in assigned]
        return [*causes_per_miss, last_causes] if last_causes else causes_per_miss

    def _claim_causes(self, index: int, unclaimed: Counter[str]) -> list[str]:
        """Remove from `unclaimed` the causes for which the request at `index` has evidence, and return them."""
        claimed = [cause for cause in self._infer_causes(index) if unclaimed[cause]] if index != NO_INDEX else []
        unclaimed.subtract(claimed)
        return claimed

    def _infer_causes(self, index: int) -> tuple[str, ...]:
        """Return the likely causes of a miss at `index`, by comparing that request with the preceding one."""
        request, preceding = self._requests[index], self._requests[index - 1]
        ttl, idle_seconds = preceding.ttl or "5m", self._compute_idle_seconds(index)
        if not is_same_model(request.model, preceding.model):
            return ("model_changed",)
        if idle_seconds is not None and idle_seconds > TTL_SECONDS.get(ttl, idle_seconds):
            return (f"ttl_expired_{ttl}",)
        recorded = tuple(cause for cause in request.record.change_descriptions or () if cause != TOOLS_SUMMARY_KEY)
        return recorded or (self._infer_unrecorded_cause(index),)

    def _infer_unrecorded_cause(self, index: int) -> str:
        request, preceding = self._requests[index], self._requests[index - 1]
        record = request.record
        if record.fast != preceding.record.fast:
            return "fast_mode_changed"
        if preceding.ttl and record.ttl not in ("", preceding.ttl):
            return "cache_scope_or_ttl_changed"
        if record.used < self._requests[request.previous_index].used or 0 in record.changes.values():
            return "messages_rewritten"
        return "likely_server_side" if record.shape_is_known else "unknown"

    def _compute_idle_seconds(self, index: int) -> float | None:
        """Return the time between the starts of the request at `index` and the preceding one, if both are known."""
        started_at, preceding_started_at = self._requests[index].started_at, self._requests[index - 1].started_at
        return started_at - preceding_started_at if index and started_at and preceding_started_at else None

    def _build_miss(
        self, index: int, causes: tuple[str, ...], tokens: int | None, source: CauseSource, descriptions: dict[str, str]
    ) -> CacheMiss:
        request, preceding = self._requests[index], self._requests[max(0, index - 1)]
        descriptions = descriptions | (request.record.change_descriptions or {})
        descriptions |= _describe_setting_changes(preceding, request)
        short_descriptions = {"tools_changed": descriptions.get(TOOLS_SUMMARY_KEY, "")}
        return CacheMiss(
            request_index=index,
            at=request.at,
            causes=causes,
            tokens=tokens,
            cost=None if tokens is None else request.compute_rewrite_cost(tokens),
            cause_source=source,
            list_usd=None if tokens is None else self._compute_list_price(request, tokens),
            is_cost_estimated=request.is_cost_estimated,
            cause_details=tuple(
                CauseDetail(cause, descriptions[cause], short_descriptions.get(cause, ""))
                for cause in causes
                if descriptions.get(cause)
            ),
            idle_seconds=self._compute_idle_seconds(index),
            previous_ttl=preceding.ttl,
            diagnosis=request.record.miss_reason,
        )

    def _compute_list_price(self, request: Request, tokens: int) -> float | None:
        prices = find_prices(self._list_prices, request.record, request.used)
        return compute_cost(TokenUsage.build_rewrite(tokens, request.ttl), prices) if prices else None


def _is_cache_miss(record: RequestRecord, previous: RequestRecord) -> bool:
    """Return whether `record` unexpectedly rewrote enough of what `previous` cached to count as a miss."""
    cached_tokens = min(previous.cached, record.used)
    missed_tokens = cached_tokens - record.read
    return (
        missed_tokens >= MIN_MISSED_TOKENS
        and missed_tokens > MIN_MISSED_FRACTION * cached_tokens
        and record.written > 0
        and not record.is_expected_rebuild
    )


def _drop_ambiguous_details(miss: CacheMiss, reported: ReportedMisses) -> CacheMiss:
    """Return `miss` without the details that may describe another miss.

    A miss that matches no request is built from the last request, which several of the `reported` misses can share.
    """
    details = tuple(
        detail
        for detail in miss.cause_details
        if reported.causes.get(detail.cause, 1) == 1 or detail.description == reported.last_changed.get(detail.cause)
    )
    return replace(miss, cause_details=details, idle_seconds=None, diagnosis="")


def _describe_setting_changes(preceding: Request, request: Request) -> dict[str, str]:
    """Return miss cause → description, for a change of model or TTL between `preceding` and `request`."""
    descriptions = {}
    if not is_same_model(request.model, preceding.model):
        descriptions["model_changed"] = f"{format_model_name(preceding.model)} to {format_model_name(request.model)}"
    if preceding.ttl and request.ttl != preceding.ttl:
        descriptions["cache_scope_or_ttl_changed"] = f"{preceding.ttl} to {request.ttl}"
    return descriptions


def _split_missed_tokens(total_tokens: int | None, written_tokens: list[int | None]) -> list[int | None]:
    """Return the tokens of each miss, adjusted so that they sum to Claude Code's `total_tokens`.

    `written_tokens` has each miss's cache write, or None for a miss that matches no request.
    """
    if total_tokens is None:
        return written_tokens
    known_sizes = {position: tokens for position, tokens in enumerate(written_tokens) if tokens is not None}
    unknown_positions = [position for position, tokens in enumerate(written_tokens) if tokens is None]
    remainder = total_tokens - sum(known_sizes.values())
    if unknown_positions and remainder > 0:
        shares = known_sizes | distribute_tokens(remainder, dict.fromkeys(unknown_positions, 1))
    else:
        assumed_size = max(known_sizes.values(), default=1)
        shares = distribute_tokens(total_tokens, known_sizes | dict.fromkeys(unknown_positions, assumed_size))
    return [shares[position] for position in range(len(written_tokens))]
