"""Input that exceeds a documented limit is rejected with bounded memory use."""

import gc
import json
import os
import resource
import subprocess
import weakref

import pytest

from ctxlens_tui.feeds.session.snapshots import build_snapshot
from tests.support.commands import SHIM_PATH, TUI_PATH, run_report, run_shim, run_tui
from tests.support.pane import capture_screen
from tests.support.payloads import SESSION_ID, build_payload
from tests.support.sessions import load_session
from tests.support.transcripts import Transcript


def run_with_memory_limit(command, stdin=None):
    """Run `command` with its data segment limited to 300 MB, and return its stdout."""

    def set_limit():
        resource.setrlimit(resource.RLIMIT_DATA, (300 * 2**20, 300 * 2**20))

    return subprocess.run(
        command, stdin=stdin, capture_output=True, text=True, preexec_fn=set_limit, timeout=60, check=True
    ).stdout


def test_infinite_payload_is_rejected():
    with open("/dev/zero", "rb") as infinite_stream:
        assert run_with_memory_limit([SHIM_PATH], infinite_stream) == "ctx bad payload: larger than 4 MB\n"


def test_large_payload_within_limit_is_accepted():
    assert run_shim(build_payload(40_000, padding="x" * 4_000_000)) == "ctx 10% · 40.0k/400k"
    assert run_report()["used"] == 40_000


@pytest.mark.parametrize(
    ("depth", "expected_suffix"),
    [(99, "ctx 10% · 40.0k/400k"), (100, "nested too deeply"), (10**6, "nested too deeply")],
)
def test_payload_nesting_depth_is_limited(depth, expected_suffix):
    data = json.dumps(build_payload(40_000, deep="DEEP")).replace('"DEEP"', "[" * depth + "]" * depth)
    assert run_shim(data.encode()).endswith(expected_suffix)


def test_overlong_or_deeply_nested_row_is_skipped_and_counted(home):
    transcript = Transcript(home)
    transcript.add_turn(20_000)
    os.truncate(transcript.path, 500 * 2**20)
    transcript.append_bytes(b'\n{"attachment":{"a":' + b"[" * 10**6 + b"]" * 10**6 + b"}}\n")
    transcript.add_turn(20_090)
    result = json.loads(run_with_memory_limit([TUI_PATH, "report", "--format", "json"]))
    assert (result["used"], result["notes"][-1]) == (20_090, "skipped 2 unreadable lines in the transcript")


@pytest.mark.parametrize("kind", ["pipe", "device", "directory"])
def test_non_regular_transcript_file_does_not_block(home, tmp_path, kind):
    os.mkfifo(tmp_path / "pipe")
    path = {"pipe": str(tmp_path / "pipe"), "device": "/dev/zero", "directory": str(tmp_path)}[kind]
    assert run_shim(build_payload(40_000, transcript_path=path)) == "ctx 10% · 40.0k/400k"
    assert (run_report()["used"], run_report()["notes"]) == (40_000, ["cannot read the transcript: not a regular file"])
    assert "not a regular file" in capture_screen(home, SESSION_ID)
    assert "not a regular file" in run_tui("report", path, exit_code=1)


def test_session_is_freed_without_garbage_collection(shop):
    shop.add_turn()
    gc.disable()
    try:
        session = load_session(shop.home, shop.id)
        build_snapshot(session, 0)
        session_reference = weakref.ref(session)
        del session
        assert session_reference() is None
    finally:
        gc.enable()
