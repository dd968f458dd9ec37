"""Digests preserve history when transcripts change, and summaries are invalidated with their source files."""

import os
import shutil
import time
from pathlib import Path

import pytest

from ctxlens_tui.feeds.readers import digest
from ctxlens_tui.feeds.storage import cache, tail
from ctxlens_tui.feeds.transcript.context_table import parse_context_table
from tests.support.commands import read_file_tree, run_report, run_sessions, run_tui, write_file
from tests.support.payloads import SESSION_ID, build_payload
from tests.support.sessions import ResumableSessionBuilder, load_json_report, load_session, open_index, record_payloads
from tests.support.transcripts import Transcript, compute_list_price, format_context_table

SECONDS_PER_DAY = 86_400


def truncate_file(path, line_count):
    Path(path).write_bytes(b"".join(Path(path).read_bytes().splitlines(keepends=True)[:line_count]))


@pytest.fixture
def transcript(home):
    """A transcript with seven turns."""
    builder = Transcript(home)
    for turn in range(7):
        builder.add_turn(20_000 + 1000 * turn)
    return builder


def list_turn_counts():
    return sorted(row["turns"] for row in run_sessions().values())


def sum_session_costs():
    return sum(row["cost_usd"] for row in run_sessions().values())


def test_archived_digest_is_read_only_and_not_billed_twice(transcript):
    initial_usd = sum_session_costs()
    truncate_file(transcript.path, 8)
    run_sessions()
    digest_files = read_file_tree(transcript.home.digests_directory)
    assert [list_turn_counts() for _ in range(3)] == [[4, 7]] * 3
    (archived_id,) = set(run_sessions()) - {SESSION_ID}
    assert (len(run_report(archived_id)["turns"]), len(run_report(SESSION_ID[:8])["turns"])) == (7, 4)
    assert read_file_tree(transcript.home.digests_directory) == digest_files
    assert sum_session_costs() == pytest.approx(initial_usd)


def test_archived_digest_does_not_increase_client_total(shop):
    for _ in range(7):
        shop.add_turn()
    initial_usd = sum_session_costs()
    truncate_file(shop.transcript, 8)
    run_sessions()
    assert (len(run_sessions()), sum_session_costs()) == (2, pytest.approx(initial_usd))


def test_duplicate_archives_from_first_release_are_ignored(transcript):
    run_sessions()
    digest_path = Path(transcript.home.get_digest_path(SESSION_ID))
    full_digest, suffix = digest_path.read_bytes(), f"-before-{digest.read_header(str(digest_path)).checksum:08x}"
    for repeat_count, line_count in enumerate((6, 6, 8, 8, 8), 1):
        truncated = Transcript(transcript.home, session_id="scratch")
        truncated.append_bytes(b"".join(transcript.path.read_bytes().splitlines(keepends=True)[:line_count]))
        run_report("scratch")
        os.rename(transcript.home.get_digest_path("scratch"), digest_path.with_stem(SESSION_ID + suffix * repeat_count))
        truncated.path.unlink()
    digest_path.unlink()
    write_file(digest_path.with_stem(SESSION_ID + suffix * 6), full_digest)
    truncate_file(transcript.path, 8)
    archive_files = read_file_tree(transcript.home.digests_directory)
    assert [list_turn_counts(), len(run_report(SESSION_ID + suffix)["turns"])] == [[4, 7], 7]
    assert archive_files.items() <= read_file_tree(transcript.home.digests_directory).items()


def test_archiving_never_overwrites_an_archive(transcript):
    for invalid_content in ("one", "two"):
        write_file(transcript.home.get_digest_path(SESSION_ID), f"{invalid_content}\n")
        run_report(SESSION_ID)
    assert {b"one\n", b"two\n"} < set(read_file_tree(transcript.home.digests_directory).values())


@pytest.mark.parametrize(("idle_days", "is_deleted"), [(40, False), (95, True)])
def test_prune_uses_last_activity_even_without_feed(home, idle_days, is_deleted):
    session = ResumableSessionBuilder(home, time.time() - 100 * SECONDS_PER_DAY)
    session.add_turn()
    os.utime(home.get_feed_path(session.id), (session.at,) * 2)
    session.has_feed, session.at = False, time.time() - idle_days * SECONDS_PER_DAY
    session.add_turn()
    run_report(session.id)
    shutil.copy(home.get_digest_path(session.id), home.get_digest_path(f"{session.id}-before-0123abcd"))
    os.unlink(session.transcript)
    run_tui("prune", "--older-than", "90d", "--yes")
    assert len(read_file_tree(home.feeds_directory) | read_file_tree(home.digests_directory)) == (
        0 if is_deleted else 3
    )


def test_digest_save_failure_is_reported_and_retried(transcript):
    blocking_file = write_file(transcript.home.digests_directory, "")
    assert "cannot save the digest" in run_tui("sessions")
    blocking_file.unlink()
    assert (run_sessions()[SESSION_ID]["problem"], os.path.exists(transcript.home.get_digest_path(SESSION_ID))) == (
        None,
        True,
    )
    os.unlink(transcript.home.get_digest_path(SESSION_ID))
    run_sessions()
    assert os.path.exists(transcript.home.get_digest_path(SESSION_ID))


@pytest.mark.parametrize("failing_name", [f"{SESSION_ID}.jsonl", "agent-a1.jsonl"])
def test_transient_read_error_is_reported_and_cleared(transcript, monkeypatch, failing_name):
    transcript.add_subagent("a1").add_turn(9000)
    record_payloads(transcript.home, build_payload(26_000))
    read_lines = tail.read_lines

    def read_lines_or_fail(path, position):
        if path.endswith(failing_name):
            raise OSError(5, "Input/output error")
        return read_lines(path, position)

    with monkeypatch.context() as patched:
        patched.setattr(tail, "read_lines", read_lines_or_fail)
        index, session = open_index(transcript.home), load_session(transcript.home, SESSION_ID)
        index.update_session(*index.scan_sessions())
        assert "input/output error" in index.list_summaries(0)[0].error_message
    session.read_updates()
    assert (
        session.files.error_messages,
        run_sessions()[SESSION_ID]["problem"],
        run_sessions()[SESSION_ID]["turns"],
    ) == ([], None, 7)


def test_summary_is_invalidated_by_subagent_file_and_reader_revision(transcript, monkeypatch):
    agent = transcript.add_subagent("a1", "workflows/wf_1")
    agent.add_turn(9000)
    initial_usd = sum_session_costs()
    agent.add_turn(12_000)
    assert sum_session_costs() == pytest.approx(initial_usd + compute_list_price(12_000, 8997))
    assert open_index(transcript.home).scan_sessions() == []
    monkeypatch.setattr(cache, "REVISION", 99)
    assert len(open_index(transcript.home).scan_sessions()) == 1


@pytest.mark.parametrize(("line_count", "has_new_turn"), [(0, False), (2, False), (2, True)])
def test_truncated_subagent_transcript_retains_its_cost(transcript, line_count, has_new_turn):
    agent = transcript.add_subagent("a1")
    agent.add_turn(9000)
    agent.add_turn(12_000)
    initial_usd = sum_session_costs()
    truncate_file(agent.path, line_count)
    if has_new_turn:
        agent.add_turn(15_000, read=0)
    added_usd = compute_list_price(15_000) if has_new_turn else 0
    assert sum_session_costs() == pytest.approx(initial_usd + added_usd)


def test_exact_count_survives_reparsing(home, monkeypatch):
    transcript = Transcript(home)
    transcript.add_request_shape({"Bash": 8000})
    transcript.add_turn(10_040)
    session = load_session(home, SESSION_ID)
    session.files.transcript.apply_exact_count(
        parse_context_table(format_context_table({"System prompt": "2.5k", "Autocompact buffer": "21k"}))
    )
    session.files.save_state()
    monkeypatch.setattr(cache, "REVISION", 99)
    session_report = load_json_report(home, SESSION_ID)
    assert session_report["counted"] == "exact"
    assert (session_report["categories"]["system prompt"], session_report["limit"]["tokens"]) == (2500, 379_000)


def test_title_only_transcript_is_not_a_session(transcript):
    Transcript(transcript.home, session_id="titled").add_raw_row(type="ai-title", aiTitle="Nothing here")
    assert (list(run_sessions()), run_report()["session_id"]) == ([SESSION_ID], SESSION_ID)
