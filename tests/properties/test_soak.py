"""Soak test of a live pane. --full-soak sends 50,000 payloads, and `-n0 -s` prints the measurements."""

import gc
import random
import sys
import time

import psutil

from tests.support.pane import open_pane
from tests.support.sessions import build_bash_call

ROUND_COUNT = 10
PAYLOADS_PER_TURN = 10
OBJECTS_PER_REQUEST = 80  # allowance for a request's items, feed sample and timeline entry


async def test_memory_growth_is_proportional_to_request_count(shop, request):
    payload_count = 50_000 if request.config.getoption("--full-soak") else 4000
    turns_per_round = payload_count // ROUND_COUNT // PAYLOADS_PER_TURN
    rng, measurements = random.Random(1), []
    async with open_pane(shop.home, shop.id) as pane:
        for round_number in range(1, ROUND_COUNT + 1):
            for turn in range(turns_per_round):
                shop.add_turn(build_bash_call("make", rng.randint(100, 4000)))
                for _ in range(PAYLOADS_PER_TURN - 2):
                    shop.record_status()
                if shop.used > 100_000:
                    shop.add_compaction()
                if turn % 8 == 0:
                    await pane.pilot.resize_terminal(*rng.choice(((40, 15), (64, 36), (200, 50))))
                    pane.app.simulate_key(rng.choice("12345"))
            expected_count = 2 * round_number * turns_per_round  # each turn makes two requests
            await pane.wait_until(
                lambda expected_count=expected_count: pane.snapshot.total_request_count == expected_count
            )
            started_at = time.perf_counter()
            pane.app.simulate_key("left")
            await pane.wait_until(lambda: pane.snapshot.cursor_index is not None)
            key_seconds = time.perf_counter() - started_at
            await pane.pilot.resize_terminal(64, 36)
            assert "failed" not in await pane.press_keys("end", "1")
            gc.collect()
            request_count, block_count = len(pane.snapshot.requests), sys.getallocatedblocks()
            measurements.append((request_count, block_count))
            megabytes = psutil.Process().memory_info().rss // 2**20
            print(f"{request_count} requests, {block_count} objects, {megabytes} MB, step {key_seconds:.3f} s")
    midpoint_requests, midpoint_blocks = measurements[ROUND_COUNT // 2]
    final_requests, final_blocks = measurements[-1]
    assert final_blocks - midpoint_blocks < OBJECTS_PER_REQUEST * (final_requests - midpoint_requests) + 100_000
