"""Builds the simulator's input directly, at round prices, so that expected costs are plain arithmetic."""

import pytest

from ctxlens_tui.feeds.cost.period import ALL_TIME
from ctxlens_tui.feeds.pricing import Prices, compute_cost
from ctxlens_tui.feeds.simulation.history import SimulationHistory
from ctxlens_tui.feeds.simulation.overhead import CompactionOverhead, OverheadRange
from ctxlens_tui.feeds.simulation.traces import ConversationTrace, SimulatedRequest, SimulationInput, TieredRates

# In microdollars per token.
UNCACHED, OUTPUT, READ, WRITE, WRITE_1H = 4, 20, 0.2, 5, 8
RATES = Prices(*(price / 1e6 for price in (UNCACHED, READ, WRITE, WRITE_1H, OUTPUT)), web_searches=0.01)
FLAT_RATES = TieredRates(RATES, RATES)
# With `build_trace`'s `start_tokens`, a compaction leaves 20,000 + 2000 + 3000 = 25,000 tokens.
OVERHEAD = CompactionOverhead(summary_tokens=1000, retained_tokens=2000, reread_tokens=3000)
OVERHEAD_RANGE = OverheadRange(OVERHEAD, OVERHEAD, OVERHEAD)


def approx_microdollars(amount):
    return pytest.approx(amount / 1e6, abs=1e-10)


def build_request(used, read=0, *, gap_seconds=10, ttl="5m", uncached=0, output=0, at=0, **fields):
    write_1h = used - read - uncached if ttl == "1h" else 0
    return SimulatedRequest(at, gap_seconds, used, uncached, read, write_1h, output, ttl, 0, **fields)


def build_trace(*requests, **fields):
    defaults = {"is_main": True, "model": "claude-opus-5-6", "model_window": 1_000_000, "limit": 967_000}
    defaults |= {"start_tokens": 20_000, "prefix_tokens": 15_000, "shared_prefix_tokens": 0}
    defaults |= {"supports_idle_compaction": False}
    return ConversationTrace(requests=list(requests), **defaults | fields)


def build_history(*traces, rates=FLAT_RATES, period=ALL_TIME, overhead_range=OVERHEAD_RANGE, subscription=None):
    """Return a history with one session for each of `traces`."""
    actual_usd = sum(
        request.price_scale * compute_cost(request.usage, rates.get_prices(request.used))
        for trace in traces
        for request in trace.requests
        if request.is_counted and request.at in period
    )
    return SimulationHistory(
        [SimulationInput("", [rates], [trace]) for trace in traces], period, overhead_range, actual_usd, subscription
    )
