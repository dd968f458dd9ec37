"""Measures the accuracy of the estimates on real transcripts: python -m tests.benchmarks.accuracy TRANSCRIPT...

The transcripts are only read.
"""

import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ctxlens_tui.feeds.analysis.turns import estimate_turn_range
from ctxlens_tui.feeds.index.lookup import resolve_session
from ctxlens_tui.feeds.payload.turns import estimate_turns_left
from ctxlens_tui.feeds.pricing import NoPrices
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.simulation.overhead import CompactionOverhead, CompactionSample, estimate_overhead
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.feeds.timeline.requests import Request
from tests.support.sessions import open_source

LIMITS_PER_TURN = 10
SPLIT_COUNT = 200


class Forecast(NamedTuple):
    """A predicted number and range of turns left, and the actual number."""

    turns: int
    low: int
    high: int
    actual: int


def split_at_compactions(requests: Sequence[Request]):
    """Yield (the last request of each turn, the size at automatic compaction or None) for each window."""
    turn_ends = []
    for request, next_request in zip(requests, [*requests[1:], None], strict=True):
        if next_request is None or next_request.turn.start_index != request.turn.start_index:
            turn_ends.append(request)
        if next_request is None or next_request.record.starts_window:
            compactions = next_request.compactions if next_request else ()
            sizes = (compaction.tokens_before for compaction in compactions if compaction.trigger == "auto")
            yield turn_ends, next(sizes, None)
            turn_ends = []


def evaluate_forecast(turn_ends, limit):
    """Return the Forecast after `turn_ends[0]` of the whole turns that fit below `limit`, or None if there is none."""
    current, *later = turn_ends
    turn_range = estimate_turn_range(limit - current.used, current.trend)
    if turn_range is None:
        return None
    actual = next((index for index, request in enumerate(later) if request.used >= limit), len(later))
    return Forecast(estimate_turns_left(limit - current.used, current.trend), turn_range.low, turn_range.high, actual)


def generate_synthetic_limits(turn_ends):
    """Return LIMITS_PER_TURN limits, evenly spaced over the growth after `turn_ends[0]`, if there is enough."""
    used = turn_ends[0].used
    growth = max(request.used for request in turn_ends) - used
    if growth <= LIMITS_PER_TURN:
        return []
    return [used + round(growth * (index + 0.5) / LIMITS_PER_TURN) for index in range(LIMITS_PER_TURN)]


def print_forecast_accuracy(label, forecasts):
    forecasts = [forecast for forecast in forecasts if forecast is not None]
    if forecasts:
        inside = statistics.mean(low <= actual <= high for _, low, high, actual in forecasts)
        sooner = statistics.mean(actual < low for _, low, _, actual in forecasts)
        width = statistics.median((high + 1) / (low + 1) for _, low, high, _ in forecasts)
        ratios = ((forecast.turns + 1) / (forecast.actual + 1) for forecast in forecasts)
        error = statistics.median(max(ratio, 1 / ratio) for ratio in ratios)
        coverage = f"{inside:.0%} inside, {sooner:.0%} sooner"
        print(f"{label}: {len(forecasts)} cases, {coverage}, median width {width:.1f}x, median error {error:.1f}x")


def get_overhead_metrics(overhead: CompactionOverhead | CompactionSample):
    """Return the token counts to validate, by label. A count that was not measured is None."""
    after, reread = overhead.retained_tokens, overhead.reread_tokens
    combined = None if after is None or reread is None else after + reread
    return {"summary": overhead.summary_tokens, "after": after, "read_again": reread, "after + read_again": combined}


def print_overhead_accuracy(samples_by_session):
    """Cross-validate the overhead range on SPLIT_COUNT random halvings of the sessions that compacted."""
    sessions = [samples for samples in samples_by_session if samples]
    hits_by_metric = defaultdict(list)
    for seed in range(SPLIT_COUNT if len(sessions) > 1 else 0):
        random.Random(seed).shuffle(sessions)
        estimate = estimate_overhead(sample for samples in sessions[::2] for sample in samples)
        low, high = get_overhead_metrics(estimate.low), get_overhead_metrics(estimate.high)
        for sample in (sample for samples in sessions[1::2] for sample in samples):
            for metric, actual in get_overhead_metrics(sample).items():
                if actual is not None:
                    hits_by_metric[metric].append(low[metric] <= actual <= high[metric])
    coverage = ", ".join(f"{metric} {statistics.mean(hits):.0%}" for metric, hits in hits_by_metric.items())
    print(f"compactions: {sum(map(len, sessions))} in {len(sessions)} sessions, inside the learned range: {coverage}")


def main(paths):
    unattributed_shares, real_forecasts, synthetic_forecasts, samples_by_session = [], [], [], []
    with tempfile.TemporaryDirectory() as directory:
        app_paths = AppPaths(directory, directory)
        for path in paths:
            session = open_source(app_paths, resolve_session(app_paths, path), NoPrices())
            session.read_updates()
            snapshot = build_snapshot(session, time.time())
            samples_by_session.append(session.list_compaction_samples())
            if snapshot.used:
                tokens = sum(category.tokens for category in snapshot.categories if category.name == "unattributed")
                unattributed_shares.append(tokens / snapshot.used)
            for turn_ends, compaction_tokens in split_at_compactions(snapshot.requests) if snapshot.requests else ():
                for index, request in enumerate(turn_ends):
                    remaining = turn_ends[index:]
                    if compaction_tokens and compaction_tokens > request.used:
                        real_forecasts.append(evaluate_forecast(remaining, compaction_tokens))
                    for limit in generate_synthetic_limits(remaining):
                        synthetic_forecasts.append(evaluate_forecast(remaining, limit))
    median, worst = statistics.median(unattributed_shares), max(unattributed_shares)
    print(f"unattributed: {len(unattributed_shares)} sessions, median {median:.1%}, worst {worst:.1%}")
    print_forecast_accuracy("range, limits placed evenly in the growth that followed", synthetic_forecasts)
    print_forecast_accuracy("range, real automatic compactions", real_forecasts)
    print_overhead_accuracy(samples_by_session)


if __name__ == "__main__":
    main(sys.argv[1:])
