"""One request's cost by price category, and the cap on a cache miss's part of it."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ctxlens_tui.feeds.cost.allocation import CostAllocator
from ctxlens_tui.feeds.cost.period import ALL_TIME
from ctxlens_tui.feeds.pricing import compute_cost
from ctxlens_tui.feeds.timeline.timeline import build_conversations
from tests.support.sessions import load_session, load_usage_rows
from tests.support.traces import RATES
from tests.support.transcripts import Transcript


def write_request(home, ttl, written):
    usage = {"input_tokens": 1000, "cache_creation_input_tokens": written, "cache_read_input_tokens": 50_000}
    usage |= {"output_tokens": 2000, "cache_creation": {f"ephemeral_{ttl}_input_tokens": written}}
    transcript = Transcript(home)
    transcript.add_turn(51_000 + written, message={"usage": usage | {"server_tool_use": {"web_search_requests": 3}}})
    return transcript


@pytest.mark.parametrize(("ttl", "expected_writes"), [("5m", 0.5), ("1h", 0.8)])
def test_each_price_category_has_its_cost(home, ttl, expected_writes):
    write_request(home, ttl, 100_000)
    expected = {"cache writes": expected_writes, "cache reads": 0.01, "uncached": 0.004, "output": 0.04}
    actual = {name: row.usd for name, row in load_usage_rows(home, "price").items() if row.usd}
    assert actual == pytest.approx(expected | {"web searches": 0.03})


@pytest.mark.parametrize(
    ("ttl", "written", "missed_tokens", "expected_usd"),
    [
        ("5m", 100_000, [], 0),
        ("5m", 100_000, [20_000, None, 30_000], 0.24),
        # The cap is the cost of the writes minus the cost of reading the same tokens, which is $0.02.
        ("5m", 100_000, [100_001], 0.48),
        ("1h", 100_000, [90_000, 900_000], 0.78),
        ("5m", 0, [900_000], 0),
    ],
)
def test_miss_costs_at_most_the_writes_minus_reads(home, ttl, written, missed_tokens, expected_usd):
    timeline = load_session(home, write_request(home, ttl, written).id).timeline
    misses = tuple(SimpleNamespace(tokens=tokens) for tokens in missed_tokens)
    timeline.requests[0] = replace(timeline.requests[0], misses=misses)
    totals = SimpleNamespace(get_adjustment=lambda *_: SimpleNamespace(scale=1.0, unrecorded_usd=0))
    spans = load_session(home, Transcript(home).id).files.list_project_spans()
    (segment,) = CostAllocator(build_conversations(timeline)[0], totals, spans).allocate(ALL_TIME, 0)
    assert compute_cost(segment.missed, RATES) == pytest.approx(expected_usd)
