"""Invariants that hold for randomly generated sessions and inputs."""

import json
import random
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxlens_tui.app.shim.line import StatusLineView, render_line
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.discovery.origin import read_last_record
from ctxlens_tui.feeds.payload import window
from ctxlens_tui.feeds.payload.state import load_payload_state
from ctxlens_tui.feeds.payload.window import DEFAULT_COMPACTION_CONFIG, UNBOUNDED, WindowConfig
from ctxlens_tui.feeds.pricing import PriceList
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.storage import tail
from ctxlens_tui.feeds.transcript.estimation import distribute_tokens
from tests.support.commands import write_file
from tests.support.exercise import check_session_invariants
from tests.support.mutation import mutate_documents
from tests.support.pane import capture_screen
from tests.support.random_sessions import SEEDS, create_random_session
from tests.support.sessions import assert_token_totals, build_json_report, load_json_report, load_session, open_source


@given(SEEDS)
def test_incremental_read_equals_full_read(seed):
    rng = random.Random(seed)
    with create_random_session(seed) as shop:
        expected = load_json_report(shop.home, shop.id)
        assert_token_totals(expected)
        unwritten = {path: path.read_bytes() for path in map(Path, (shop.transcript, shop.home.get_feed_path(shop.id)))}
        for path in unwritten:
            path.write_bytes(b"")
        session = load_session(shop.home, shop.id)
        while pending_paths := [path for path, data in unwritten.items() if data]:
            path = rng.choice(pending_paths)
            size = rng.choice((1, 300, 3000, 30_000))
            with path.open("ab") as file:
                file.write(unwritten[path][:size])
            unwritten[path] = unwritten[path][size:]
            session.read_updates()
            assert_token_totals(build_json_report(session))
        assert build_json_report(session) == expected


@given(st.lists(st.binary(max_size=30).map(lambda data: data.replace(b"\n", b""))), st.integers(1, 40))
def test_read_lines_returns_every_line_once(lines, chunk_bytes):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(tail, "CHUNK_BYTES", chunk_bytes)
        path = str(write_file(Path(directory, "file"), b"".join(line + b"\n" for line in lines)))
        actual = []
        chunk, position = tail.read_lines(path, tail.START_POSITION)
        while chunk:
            actual += chunk
            chunk, position = tail.read_lines(path, position)
    assert actual == lines


@settings(max_examples=15)
@given(SEEDS)
def test_status_line_pane_and_report_agree(seed):
    with create_random_session(seed) as shop:
        record = read_last_record(shop.home.get_feed_path(shop.id))
        view = StatusLineView(record, load_payload_state(shop.home, shop.id), time.time(), shop.home)
        report = load_json_report(shop.home, shop.id)
        pane_text = capture_screen(shop.home, shop.id, size=(90, 50), clock=lambda: shop.at)
    used, growth = text.format_tokens(shop.used), report["growth"]["last"]
    percent = shop.build_payload()["context_window"]["used_percentage"]
    hit_percent = text.compute_percent(report["cache"]["hit_ratio"])
    assert (report["used"], report["percent"]) == (shop.used, percent)
    assert (view.window_usage.growth, view.window_usage.turns_left) == (growth, report["headroom"]["turns"])
    for expected in (f"ctx {percent}%", f"{used}/400k", f"cache {hit_percent}%"):
        assert expected in render_line(view, "")
    for expected in (f"{used} of 400k · {percent}%", f"{hit_percent}% hit"):
        assert expected in pane_text
    assert growth is None or f"{text.format_token_delta(growth)} last turn" in pane_text


@given(SEEDS)
def test_duplicate_payloads_do_not_change_the_report(seed):
    rng = random.Random(seed)
    with create_random_session(seed) as shop:
        expected, feed = load_json_report(shop.home, shop.id), Path(shop.home.get_feed_path(shop.id))
        feed.write_bytes(b"".join(line * rng.randint(1, 3) for line in feed.read_bytes().splitlines(keepends=True)))
        assert load_json_report(shop.home, shop.id) == expected


@settings(max_examples=150)
@given(SEEDS, st.integers(1, 60))
def test_invariants_hold_for_mutated_files(seed, mutation_count):
    rng = random.Random(seed)
    with create_random_session(seed, 5) as shop:
        for path in map(Path, (shop.transcript, shop.home.get_feed_path(shop.id))):
            documents = mutate_documents(
                [json.loads(line) for line in path.read_bytes().splitlines()], rng, mutation_count
            )
            path.write_text("".join(json.dumps(document) + "\n" for document in documents))
        source = SessionSource.create_local(shop.home, shop.id, shop.transcript)
        check_session_invariants(open_source(shop.home, source, PriceList(shop.home)))


@given(st.integers(0, 10**7), st.lists(st.integers(0, 10**6), min_size=1))
def test_distributed_tokens_sum_to_the_total_and_are_proportional(total, weights):
    shares = list(distribute_tokens(total, dict(enumerate(weights))).values())
    assert sum(shares) == total
    for share, weight in zip(shares, weights, strict=True):
        assert abs(share * sum(weights) - total * weight) <= sum(weights)


@given(st.integers(100_000, 1_000_000), st.lists(st.floats(0.001, 0.99), min_size=1))
def test_inferred_window_reproduces_every_percentage(window_tokens, fractions):
    readings, bounds = [int(window_tokens * fraction) for fraction in fractions], UNBOUNDED
    for used in readings:
        bounds = bounds.apply_percent(used, text.compute_percent(used, window_tokens), 1_000_000)
    config = WindowConfig("claude-opus-5-6", 1_000_000, "2.1.358", DEFAULT_COMPACTION_CONFIG)
    inferred = window.resolve_window(config, bounds)
    for used in readings:
        assert text.compute_percent(used, inferred.tokens) == text.compute_percent(used, window_tokens)
