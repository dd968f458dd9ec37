"""Recovery from killed processes, full disks and unwritable directories."""

import json
import os
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ctxlens_tui.feeds.readers import digest
from ctxlens_tui.feeds.storage import feed_format
from tests.support.commands import SHIM_PATH, TUI_PATH, read_file_tree, run_report, run_shim, run_tui, write_file
from tests.support.payloads import SESSION_ID, build_payload
from tests.support.sessions import build_bash_call

# Runs ctxlens-tui and kills it halfway through its Nth file write, where N is the first argument.
KILL_DURING_WRITE_SCRIPT = """
import os, sys
from ctxlens_tui.feeds.storage import files
write_all, writes_left = files.write_all, [int(sys.argv.pop(1))]
def write_or_kill(file, data):
    writes_left[0] -= 1
    if not writes_left[0]:
        write_all(file, data[: len(data) // 2])
        os.kill(os.getpid(), 9)
    write_all(file, data)
files.write_all = write_or_kill
from ctxlens_tui.app.cli.main import main
main()
"""


def kill_at_each_write(*arguments):
    """Run ctxlens-tui, killing it at its first write, then its second, until it succeeds. Yield after each kill."""
    for write_number in range(1, 20):
        if not subprocess.run(
            [sys.executable, "-c", KILL_DURING_WRITE_SCRIPT, str(write_number), *arguments], capture_output=True
        ).returncode:
            assert write_number > 1
            return
        yield
    pytest.fail(f"{arguments} did not succeed in {write_number} runs")


def run_with_file_size_limit(max_bytes, *command, stdin=b""):
    """Run `command` with files limited to `max_bytes`, to simulate a full disk. Return its stdout and stderr."""

    def set_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    result = subprocess.run(command, input=stdin, capture_output=True, preexec_fn=set_limit)
    return (result.stdout + result.stderr).decode()


def test_killed_concurrent_writers_lose_no_completed_record(home):
    def run_writer(writer_index):
        rng, completed, kill_count, max_delay = random.Random(writer_index), [], 0, 0.2
        while kill_count < 50:
            sent_payload = build_payload(
                30_000, mark=f"{writer_index}-{len(completed)}-{kill_count}", padding="x" * rng.randrange(30_000)
            )
            with subprocess.Popen([SHIM_PATH], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
                process.stdin.write(json.dumps(sent_payload).encode())
                process.stdin.close()
                time.sleep(rng.uniform(0, max_delay))
                process.kill()
            # Adapt the delay so that the kills cover the shim's whole run time on any machine.
            max_delay *= 1.1 if process.returncode else 0.8
            if process.returncode:
                kill_count += 1
            else:
                completed.append(sent_payload)
        return completed

    with ThreadPoolExecutor(20) as pool:
        completed = [sent_payload for payloads in pool.map(run_writer, range(20)) for sent_payload in payloads]
    records = filter(
        None, map(feed_format.decode_record, Path(home.get_feed_path(SESSION_ID)).read_bytes().splitlines())
    )
    recorded = {record.payload["mark"]: record.payload for record in records}
    assert completed
    assert [
        sent_payload["mark"] for sent_payload in completed if recorded.get(sent_payload["mark"]) != sent_payload
    ] == []


def test_digest_survives_kill_during_write(shop):
    shop.add_turn(build_bash_call("ls", 900))
    run_report()
    shop.add_turn(build_bash_call("ls", 900))
    for _ in kill_at_each_write("report"):
        assert len(digest.read_digest(shop.home.get_digest_path(shop.id))[1].requests) in (2, 4)
    assert run_report()["cache"]["requests"] == 4


def test_settings_survive_kill_during_write(home):
    before = '{"statusLine": {"type": "command", "command": "echo mine"}}'
    settings = write_file(Path(home.claude_directory, "settings.json"), before)
    for _ in kill_at_each_write("install"):
        assert settings.read_text() == before
    installed = settings.read_text()
    for _ in kill_at_each_write("uninstall"):
        assert settings.read_text() == installed
    assert settings.read_text() == before


def test_full_disk_drops_one_record_and_warns(home):
    run_shim(build_payload(30_000))
    max_bytes = os.path.getsize(home.get_feed_path(SESSION_ID)) + 100
    line = run_with_file_size_limit(max_bytes, SHIM_PATH, stdin=json.dumps(build_payload(40_000, "p2")).encode())
    assert ("ctx 10% · 40.0k/400k" in line, "! not recorded: file too large" in line) == (True, True)
    run_shim(build_payload(50_000, "p3"))
    assert [turn["used"] for turn in run_report()["turns"]] == [30_000, 50_000]


def test_full_disk_leaves_settings_and_digest_unchanged(shop):
    write_file(Path(shop.home.claude_directory, "settings.json"), "{}")
    shop.add_turn()
    run_report()
    shop.add_turn()
    before = read_file_tree(shop.home.digests_directory), Path(shop.home.claude_directory, "settings.json").read_text()
    assert "file too large. Nothing was changed" in run_with_file_size_limit(20, TUI_PATH, "install")
    assert "cannot save the digest: file too large" in run_with_file_size_limit(20, TUI_PATH, "report")
    assert (
        read_file_tree(shop.home.digests_directory),
        Path(shop.home.claude_directory, "settings.json").read_text(),
    ) == before


def test_uncreatable_data_directory_is_reported(shop, tmp_path):
    env = {"CTXLENS_HOME": str(write_file(tmp_path / "file", "") / "data")}
    shop.add_turn()
    assert run_shim(build_payload(40_000), **env) == "ctx 10% · 40.0k/400k · ! not recorded: not a directory"
    assert "cannot save the digest" in run_tui("report", **env)
