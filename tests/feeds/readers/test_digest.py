"""Persistence of a session in its digest."""

import os
import shutil
from pathlib import Path

import pytest

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.feeds.readers import digest
from ctxlens_tui.feeds.transcript.parser import TranscriptParser
from tests.support.commands import run_report, run_tui
from tests.support.sessions import (
    build_bash_call,
    generate_varied_turns,
    load_json_report,
    load_session,
)

PERSISTENT_KEYS = ("used", "categories", "turns", "compactions", "cache", "findings")


def test_report_uses_digest_after_transcript_is_deleted(home):
    shop = scenarios.build_main_session(home, 1_790_000_000)
    before = run_report(shop.id)
    shutil.rmtree(home.projects_directory)
    after = run_report(shop.id)
    assert [after[key] for key in (*PERSISTENT_KEYS, "subagents")] == [
        before[key] for key in (*PERSISTENT_KEYS, "subagents")
    ]
    assert [item["tokens"] for item in after["items"]] == [item["tokens"] for item in before["items"]]
    assert after["notes"] == ["transcript deleted: the figures were saved, but not the text"]
    shutil.rmtree(home.feeds_directory)
    assert run_report(shop.id)["categories"] == before["categories"]


def test_reopening_parses_only_new_lines_and_matches_full_parse(shop, monkeypatch):
    lines_read, parse_lines = [], TranscriptParser.parse_lines

    def record_lines(parser, lines, *arguments):
        lines_read.extend(lines)
        return parse_lines(parser, lines, *arguments)

    monkeypatch.setattr(TranscriptParser, "parse_lines", record_lines)
    for _ in generate_varied_turns(shop):
        load_session(shop.home, shop.id).files.save_state()
    assert lines_read == Path(shop.transcript).read_bytes().splitlines()
    resumed = load_json_report(shop.home, shop.id)
    shutil.rmtree(shop.home.digests_directory)
    assert load_json_report(shop.home, shop.id) == resumed


def test_report_is_correct_after_cache_is_deleted(shop):
    shop.add_turn(build_bash_call("ls", 900))
    run_report(shop.id)
    shutil.rmtree(shop.home.cache_directory)
    shop.add_turn(build_bash_call("ls", 900))
    assert (run_report(shop.id)["used"], len(run_report(shop.id)["turns"])) == (shop.used, 2)


def test_stale_session_does_not_overwrite_longer_digest(shop):
    shop.add_turn()
    stale_session = load_session(shop.home, shop.id)
    shop.add_turn()
    load_session(shop.home, shop.id).files.save_state()
    stale_session.files.save_state()
    os.unlink(shop.transcript)
    stale_session.files.save_state()
    assert digest.read_header(shop.home.get_digest_path(shop.id)).request_count == 2


@pytest.mark.parametrize("line_count", [0, 6], ids=["emptied", "truncated"])
def test_digest_is_preserved_when_transcript_shrinks(shop, line_count):
    list(generate_varied_turns(shop))
    run_report(shop.id)
    original_digest = Path(shop.home.get_digest_path(shop.id)).read_bytes()
    transcript = Path(shop.transcript)
    transcript.write_bytes(b"".join(transcript.read_bytes().splitlines(keepends=True)[:line_count]))
    run_report(shop.id)
    assert original_digest in [path.read_bytes() for path in Path(shop.home.digests_directory).iterdir()]


def test_corrupt_digest_is_rebuilt_or_reported(shop):
    shop.add_turn(build_bash_call("ls", 900))
    expected, path = run_report(shop.id)["categories"], Path(shop.home.get_digest_path(shop.id))
    path.write_bytes(path.read_bytes()[:-50])
    assert run_report(shop.id)["categories"] == expected
    path.write_bytes(path.read_bytes()[:-50])
    os.unlink(shop.transcript)
    assert "the digest is damaged" in run_tui("report", shop.id)
