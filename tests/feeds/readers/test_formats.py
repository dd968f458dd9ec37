"""Every later release must open the files of each released format. Never regenerate the fixtures."""

import json
from pathlib import Path
from zlib import crc32

import pytest

from tests.support.commands import run_report, write_file
from tests.support.sessions import assert_token_totals

FORMAT_1_DIRECTORY = Path(__file__).with_name("formats") / "1"
SESSION = "21636369-8b52-9b4a-97b7-50923ceb3ffd"
EXPECTED_CATEGORIES = {
    "system tools": 17_023,
    "messages": 9791,
    "system prompt": 2300,
    "memory files": 2278,
    "skills": 2183,
    "mcp tools": 1335,
}


@pytest.mark.parametrize("file_names", [["feed"], ["digest"], ["feed", "digest"]], ids="+".join)
def test_format_1_files_are_readable(home, file_names):
    paths = {"feed": home.get_feed_path(SESSION), "digest": home.get_digest_path(SESSION)}
    for name in file_names:
        write_file(paths[name], (FORMAT_1_DIRECTORY / f"{name}.jsonl").read_bytes())
    session_report = run_report(SESSION)
    assert (session_report["used"], session_report["window"]) == (34_910, 400_000)
    assert session_report["limit"]["tokens"] == 367_000
    assert [turn["used"] for turn in session_report["turns"]] == [31_070, 32_170, 34_910]
    assert [compaction["after"] for compaction in session_report["compactions"]] == [28_790]
    (miss,) = session_report["cache"]["misses"]
    assert (miss["causes"], miss["tokens"]) == (["tools_changed"], 32_827)
    assert [(agent["type"], agent["tokens"]) for agent in session_report["subagents"]] == [("Explore", 12_200)]
    if "digest" in file_names:
        assert session_report["categories"] == EXPECTED_CATEGORIES
        assert session_report["items"][3]["label"] == "Read src/tax.py"
        assert miss["detail"].endswith("added mcp__tracker__close")


def test_digest_of_newer_format_is_not_modified(shop):
    shop.add_turn()
    digest_path = write_file(shop.home.get_digest_path(shop.id), '{"v":2}\n')
    assert "upgrade ctxlens-tui" in run_report()["notes"][0]
    assert digest_path.read_text() == '{"v":2}\n'


@pytest.mark.parametrize(
    ("field_index", "value", "is_damaged"),
    [(1, 1e308, True), (3, -5, True), (9, 5, True), (12, {"999": 1}, True), (12, {"6": 10**9}, False), (12, {}, False)],
    ids=["time", "count", "loop", "no such item", "too many tokens", "too few"],
)
def test_digest_with_valid_checksum_and_invalid_contents(home, field_index, value, is_damaged):
    header, parsed = map(json.loads, (FORMAT_1_DIRECTORY / "digest.jsonl").read_text().splitlines())
    parsed["requests"][5][field_index] = value
    body = json.dumps(parsed)
    write_file(home.get_digest_path(SESSION), json.dumps(header | {"checksum": crc32(body.encode())}) + f"\n{body}\n")
    write_file(home.get_feed_path(SESSION), (FORMAT_1_DIRECTORY / "feed.jsonl").read_bytes())
    session_report = run_report(SESSION)
    assert_token_totals(session_report)
    assert (session_report["used"], "the digest is damaged" in session_report["notes"]) == (34_910, is_damaged)
