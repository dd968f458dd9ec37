"""Historical results do not depend on later requests, the cache, CPU load, or current settings and directories."""

import itertools
import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given, settings

from ctxlens_tui.app.demo.scenarios import create_temporary_paths
from ctxlens_tui.app.reports.session_list import format_session_list_json
from ctxlens_tui.app.reports.usage import format_usage_json
from ctxlens_tui.feeds.cost.dimensions import DIMENSIONS
from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.simulation.history import Scenario, simulate_scenario
from ctxlens_tui.feeds.storage import tail
from ctxlens_tui.feeds.storage.claude_settings import get_user_settings_path
from tests.support.commands import run_report, run_sessions, run_spend, run_tui, write_file
from tests.support.random_sessions import SEEDS
from tests.support.sessions import (
    ResumableSessionBuilder,
    build_index,
    build_json_report,
    load_json_report,
    load_session,
    load_usage_report,
    load_usage_rows,
    query_usage,
)
from tests.support.transcripts import Transcript, compute_list_price

DAY_SECONDS = 86_400


def write_settings(home, user_settings, modified_at):
    os.utime(write_file(get_user_settings_path(home), user_settings), (modified_at, modified_at))


def get_usd_by_day(home):
    return [row.usd for row in load_usage_rows(home, "day").values()]


def collect_results(home):
    """Return the usage rows, session list, simulated costs and session reports, rounded to 8 decimal places."""
    index, now = build_index(home), time.time()
    queries = query_usage(home)
    results = {dimension: json.loads(format_usage_json(queries.report, dimension))["rows"] for dimension in DIMENSIONS}
    results["sessions"] = json.loads(format_session_list_json(index.list_summaries(now)))
    results["what-if"] = simulate_scenario(queries.load_history(), Scenario(window=100_000, ttl="1h")).changed.amounts
    results |= {summary.session_id: load_json_report(home, summary.session_id) for summary in index.list_indexed()}
    return json.loads(json.dumps(results), parse_float=lambda digits: round(float(digits), 8))


def write_random_history(home, seed, after_turn=lambda: None):
    """Write sessions with and without feeds, in a repository's subdirectory and its worktree."""
    rng, root = random.Random(seed), Path(home.data_directory).parent
    (root / "shop/.git").mkdir(parents=True)
    write_file(root / "fix/.git", f"gitdir: {root}/shop/.git/worktrees/fix")
    write_settings(home, {"autoCompactWindow": 250_000}, 1)
    for index, directory in enumerate(("shop/web", "fix", "shop")):
        started_at, has_feed = 1_790_000_000 + index * 9 * DAY_SECONDS, rng.random() < 0.5
        session = ResumableSessionBuilder(
            home, started_at, seed=seed + index, project=str(root / directory), feed=has_feed
        )
        for turn_index in range(4):
            event = rng.choice(("compact", "agent", "resume", ""))
            if event == "compact" and turn_index > 0:
                session.add_compaction()
            elif event == "agent":
                session.add_subagent("Explore", "Look", [9000, 12_000])
            elif event == "resume":
                session.at += DAY_SECONDS
                session.resume_in_process(str(99_999_000 + turn_index))
            session.add_turn(session.build_read_call("a.py", rng.randint(100, 40_000)))
            after_turn()


@settings(max_examples=8)
@given(SEEDS)
def test_results_survive_cache_deletion_and_changed_settings_and_directories(seed):
    with create_temporary_paths() as home:
        write_random_history(home, seed)
        expected, root = collect_results(home), Path(home.data_directory).parent
        write_file(get_user_settings_path(home), {"autoCompactWindow": 100_000})
        shutil.rmtree(root / "fix")
        shutil.rmtree(root / "shop")
        (root / ".git").mkdir()
        assert collect_results(home) == expected
        shutil.rmtree(home.cache_directory)
        assert collect_results(home) == expected
        assert [row["name"] for row in expected["project"]] == [str(root / "shop")]


@settings(max_examples=6)
@given(SEEDS)
def test_results_do_not_depend_on_where_reading_is_interrupted(seed):
    rng = random.Random(seed)

    def update_index_randomly():
        if rng.random() < 0.4:
            build_index(home)

    with create_temporary_paths() as home, pytest.MonkeyPatch.context() as monkeypatch:
        # The clock jumps by 60 s at random, so read deadlines expire at arbitrary offsets.
        clock = itertools.accumulate(iter(lambda: rng.choice((0, 0, 60)), None))
        with monkeypatch.context() as clock_patch:
            clock_patch.setattr(time, "monotonic", lambda: next(clock))
            clock_patch.setattr(tail, "CHUNK_BYTES", 20_000)
            write_random_history(home, seed, update_index_randomly)
            interrupted_results = collect_results(home)
        shutil.rmtree(home.cache_directory)
        shutil.rmtree(home.digests_directory)
        assert interrupted_results == collect_results(home)


def test_settings_apply_from_the_first_request_after_they_were_written(home):
    transcript = Transcript(home)
    write_settings(home, {"autoCompactWindow": 250_000, "apiKeyHelper": "hunter2"}, transcript.at - DAY_SECONDS)
    transcript.add_turn(30_000)
    assert run_report()["window"] == 250_000
    write_settings(home, {"autoCompactWindow": 150_000}, transcript.at + DAY_SECONDS)
    assert run_report()["window"] == 250_000
    transcript.at += 2 * DAY_SECONDS
    transcript.add_turn(40_000)
    shutil.rmtree(home.cache_directory)
    assert [run_report("--turn", turn)["window"] for turn in (1, 2)] == [250_000, 150_000]
    assert "hunter2" not in Path(home.get_digest_path(transcript.id)).read_text()


def test_settings_written_after_a_session_never_apply_to_it(home):
    Transcript(home).add_turn(30_000)
    write_file(get_user_settings_path(home), {"autoCompactWindow": 150_000})
    assert run_report()["window"] == 400_000


def test_deleted_settings_stop_applying(home):
    transcript = Transcript(home)
    write_settings(home, {"autoCompactWindow": 250_000}, transcript.at - DAY_SECONDS)
    transcript.add_turn(30_000)
    run_report()
    os.unlink(get_user_settings_path(home))
    os.utime(home.claude_directory, (transcript.at + 10,) * 2)
    transcript.at += DAY_SECONDS
    transcript.add_turn(40_000)
    assert [run_report("--turn", turn)["window"] for turn in (1, 2)] == [250_000, 400_000]


@pytest.mark.parametrize(("first_factor", "second_factor"), [(1.5, 1), (1, 3), (0.95, 2), (2, 0.95)])
def test_resume_leaves_an_earlier_month_unchanged(home, first_factor, second_factor):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    first_usd, second_usd = first_factor * compute_list_price(20_000), second_factor * compute_list_price(60_000)
    transcript.add_cost_state(first_usd)
    transcript.at += 45 * DAY_SECONDS
    resumed_at = transcript.at
    transcript.add_turn(60_000, read=0)
    transcript.add_cost_state(first_usd + second_usd)
    assert get_usd_by_day(home) == pytest.approx([first_usd, second_usd])
    assert query_usage(home, Period(resumed_at)).load_history().actual_usd == pytest.approx(second_usd)


def test_unpriced_model_cost_is_allocated_to_its_requests(home):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    transcript.model = "claude-opus-9"
    for used in (20_000, 60_000):
        transcript.at += DAY_SECONDS
        transcript.add_turn(used, read=0, output=0)
    transcript.add_cost_state(compute_list_price(20_000) + 8)
    assert get_usd_by_day(home) == pytest.approx([compute_list_price(20_000), 2, 6], rel=1e-3)
    assert query_usage(home).load_history().actual_usd == pytest.approx(compute_list_price(20_000) + 8)


def test_trailing_compaction_is_charged_to_its_own_day(home):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    transcript.add_cost_state(compute_list_price(20_000))
    transcript.at += 45 * DAY_SECONDS
    transcript.add_compaction(20_000, "manual")
    transcript.add_cost_state(compute_list_price(20_000) + 0.5)
    assert get_usd_by_day(home) == pytest.approx([compute_list_price(20_000), 0.5])
    assert load_usage_report(home, Period(transcript.at - DAY_SECONDS)).usd == pytest.approx(0.5)


def test_feed_total_is_reconciled_at_each_idle_gap(home):
    session = ResumableSessionBuilder(home, 1_790_000_000)
    session.add_turn()
    expected = load_usage_report(home).usd
    session.at += 45 * DAY_SECONDS
    session._cost += 2
    session.record_status()
    session.add_turn()
    first_usd, second_usd = get_usd_by_day(home)
    assert first_usd == pytest.approx(expected)
    assert second_usd > 2


@pytest.mark.parametrize("other_file", ["title", "prompt", "stale copy"])
@pytest.mark.parametrize("directory", ["-a", "-z"])
def test_newer_file_with_the_same_id_does_not_hide_the_transcript(home, other_file, directory):
    transcript = Transcript(home)
    prompt = transcript.add_prompt()
    transcript.add_response(20_000)
    contents = {"title": {"type": "ai-title", "aiTitle": "Fix"}, "prompt": prompt}
    content = contents.get(other_file) or transcript.path.read_bytes()
    load_usage_report(home)
    transcript.add_turn(30_000)
    os.utime(transcript.path, (1, 1))
    write_file(Path(home.projects_directory, directory, transcript.path.name), content)
    assert load_usage_report(home).usd == pytest.approx(compute_list_price(20_000) + compute_list_price(30_000, 19_997))
    assert home.find_transcript(transcript.id) == str(transcript.path)


def test_feed_that_names_a_stub_still_reads_the_transcript(shop):
    shop.add_turn(shop.build_read_call("a.py", 5000))
    stub = write_file(
        Path(shop.home.projects_directory, "-fix", f"{shop.id}.jsonl"), {"type": "ai-title", "aiTitle": "Fix"}
    )
    shop.extra_fields = {"transcript_path": str(stub)}
    shop.record_status()
    assert "files read" in build_json_report(load_session(shop.home, shop.id))["kinds"]


def test_prune_uses_the_last_activity_time_instead_of_mtime(home):
    old, recent = (ResumableSessionBuilder(home, time.time() - days * DAY_SECONDS, seed=days) for days in (200, 10))
    for session in (old, recent):
        session.add_turn()
    run_spend()
    for session in (old, recent):
        os.unlink(session.transcript)
    for path in (home.get_digest_path(recent.id), home.get_feed_path(recent.id)):
        os.utime(path, (1, 1))
    run_tui("prune", "--older-than", "90d", "--yes")
    assert list(run_sessions()) == [recent.id]


def test_compaction_estimates_match_with_cold_and_warm_index(home):
    for index in range(4):
        transcript = Transcript(home, session_id=f"{index}-session")
        transcript.add_turn(20_000)
        transcript.add_turn(150_000)
        transcript.add_compaction(150_000, summary=30_000)
        transcript.add_turn(50_000)
    transcript.create_fork("fork").add_turn(60_000)
    cold_estimates = run_report("0-session")["next"]
    run_spend()
    assert run_report("0-session")["next"] == cold_estimates
