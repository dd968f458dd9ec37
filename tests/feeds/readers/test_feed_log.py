"""Feeds remain readable when they are copied, reformatted, partially written, replaced or deleted."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.commands import run_report, run_shim, run_tui, write_file
from tests.support.pane import capture_screen, open_pane
from tests.support.payloads import SESSION_ID, build_payload, build_turn_payloads
from tests.support.sessions import build_bash_call, record_payloads

VARIATIONS = {
    "unchanged": lambda data: data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "no last line feed": lambda data: data.rstrip(),
    "spacing": lambda data: b"".join(b" %s \n" % json.dumps(json.loads(line)).encode() for line in data.splitlines()),
    "bare payloads": lambda data: b"\n".join(
        json.dumps(json.loads(line)["payload"]).encode() for line in data.splitlines()
    ),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_copied_feed_gives_same_report(shop, tmp_path, variation):
    shop.add_turn(build_bash_call("ls", 9000))
    shop.at += 400
    shop.add_turn(build_bash_call("ls", 4000))
    shutil.rmtree(shop.home.projects_directory)
    expected = run_report(shop.id)
    content = Path(shop.home.get_feed_path(shop.id)).read_bytes()
    copy_path = write_file(tmp_path / "from a café.txt", VARIATIONS[variation](content))
    shutil.rmtree(shop.home.data_directory)
    assert run_report(copy_path) == expected
    assert "idle 7m, past the 5m cache" in capture_screen(shop.home, copy_path)
    assert run_tui("sessions") == "No sessions.\n"


def test_non_utf8_feed_is_rejected(home, tmp_path):
    copy_path = write_file(tmp_path / "feed.jsonl", json.dumps(build_payload(1000)).encode("utf-16"))
    assert "expected UTF-8 text" in run_tui("report", copy_path, exit_code=1)


def test_partial_line_does_not_corrupt_next_record(home):
    run_shim(build_payload(30_000))
    with open(home.get_feed_path(SESSION_ID), "ab") as feed:
        feed.write(b'{"v":1,"at":1790000000.0,"kind":"status","payl')
    assert run_shim(build_payload(40_000, "p2")).startswith("ctx 10% · 40.0k/400k · +10.0k")
    assert "skipped 1 unreadable line in the feed" in run_report()["notes"]


def test_record_of_unknown_kind_counts_as_unreadable(home):
    record_payloads(home, build_payload(30_000))
    record_payloads(home, build_payload(40_000), kind="Status")
    assert (run_report()["used"], run_report()["notes"][-1]) == (30_000, "skipped 1 unreadable line in the feed")


def test_large_feed_gives_same_report_from_cache(shop):
    for _ in range(600):
        shop.add_turn(build_bash_call("ls", 100))
    run_report()
    assert os.path.exists(shop.home.get_cache_path(shop.id, "feed"))
    shop.add_turn(build_bash_call("ls", 5000))
    cached_report = run_report()
    shutil.rmtree(shop.home.cache_directory)
    assert (run_report(), cached_report["used"]) == (cached_report, shop.used)


def test_feed_of_newer_format_is_not_modified(home):
    content = b'{"v":2,"anything":1}\n'
    feed_path = write_file(home.get_feed_path(SESSION_ID), content)
    assert run_shim(build_payload(40_000)) == "ctx 10% · 40.0k/400k · ! not recorded: upgrade ctxlens-tui"
    assert all("upgrade ctxlens-tui" in run_tui("report", target, exit_code=1) for target in (SESSION_ID, feed_path))
    assert "upgrade ctxlens-tui" in capture_screen(home, SESSION_ID, size=(100, 30))
    assert feed_path.read_bytes() == content


@pytest.mark.parametrize("file_event", ["truncated", "replaced", "deleted", "directory recreated"])
async def test_pane_recovers_when_feed_is_recreated(home, tmp_path, file_event):
    record_payloads(home, *build_turn_payloads(30_000, 40_000))
    async with open_pane(home, SESSION_ID) as pane:
        await pane.wait_for_text("40.0k of 400k")
        if file_event == "directory recreated":
            shutil.rmtree(home.data_directory, ignore_errors=True)  # the pane may be writing to its cache
            assert not os.path.exists(home.feeds_directory)
        elif file_event == "replaced":
            os.replace(write_file(tmp_path / "new", ""), home.get_feed_path(SESSION_ID))
        elif file_event == "deleted":
            os.unlink(home.get_feed_path(SESSION_ID))
        else:
            os.truncate(home.get_feed_path(SESSION_ID), 0)
        record_payloads(home, *build_turn_payloads(50_000, 51_000, 53_000))
        await pane.wait_for_text("53.0k of 400k", "+1.5k average")
        record_payloads(home, build_payload(60_000, "p4"))
        await pane.wait_for_text("60.0k of 400k")
