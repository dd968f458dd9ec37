"""A data directory that an earlier release wrote from synthetic sessions gives the same results as in that release.

It has a feed, a subagent, a fork, an archived digest, stale caches and one remaining transcript. Never regenerate it.
"""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest

from ctxlens_tui.feeds.readers.digest import read_digest
from tests.support.commands import get_usd_by_name, run_report, run_sessions, run_spend, write_file

FIXTURE_DIRECTORY = Path(__file__).with_name("formats") / "1" / "data-directory"
RECORDED_HOME = b"/tmp/home"
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())


@pytest.fixture(autouse=True)
def copy_fixture(home, tmp_path):
    shutil.copytree(FIXTURE_DIRECTORY / "data", home.data_directory)
    shutil.copytree(FIXTURE_DIRECTORY / "projects", home.projects_directory)
    for path in Path(home.data_directory).glob("*/*.jsonl"):
        path.write_bytes(path.read_bytes().replace(RECORDED_HOME, tmp_path.as_posix().encode()))


def test_results_match_earlier_release(home):
    for _ in range(2):  # the first pass migrates the digests
        rows = run_sessions()
        assert rows.keys() == EXPECTED["sessions"].keys()
        for session_id, expected in EXPECTED["sessions"].items():
            assert {key: rows[session_id][key] for key in expected} == pytest.approx(expected)
        for grouping, expected in EXPECTED["spend"].items():
            assert get_usd_by_name(run_spend("--by", grouping)) == pytest.approx(expected, abs=1e-8)
        shutil.rmtree(home.cache_directory)
    assert {session_id: run_report(session_id)["categories"] for session_id in rows} == EXPECTED["categories"]


def test_migration_only_adds_fields(home):
    path = Path(home.get_digest_path("bbbbbbbb-fork"))
    old_header, old_body = map(json.loads, path.read_text().splitlines())
    run_spend()
    assert json.loads(path.read_text().splitlines()[1]) == old_body
    settings_path = write_file(Path(home.claude_directory, "settings.json"), {"autoCompactWindow": 250_000})
    os.utime(settings_path, (1, 1))
    shutil.rmtree(home.cache_directory)
    run_spend()
    header, body = map(json.loads, path.read_text().splitlines())
    settings_version = [str(settings_path), ANY, 1, {"autoCompactWindow": 250_000}]
    assert body == old_body | {"checkouts": {"/work/shop": ["/work/shop", ""]}, "settings": [settings_version]}
    assert header == old_header | {"checksum": read_digest(str(path))[0].checksum}


def test_stale_report_cache_is_deleted_when_transcript_is_reparsed(home):
    stale_path = write_file(home.get_cache_path("dddddddd-transcript-remains", "report"), "a heading with a password")
    run_spend()
    assert not stale_path.exists()
