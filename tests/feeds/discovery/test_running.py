"""Which sessions are running, in which state and in which order."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxlens_tui.app.demo.session_builder import SessionBuilder
from ctxlens_tui.feeds.discovery.running import (
    RunningSession,
    RunningSessionScanner,
    WindowFigures,
    select_needing_attention,
    sort_by_urgency,
)
from ctxlens_tui.feeds.messages.running import build_running_cells
from ctxlens_tui.feeds.readers import clients
from ctxlens_tui.feeds.readers.clients import parse_record
from ctxlens_tui.feeds.readers.source import ClientState
from ctxlens_tui.feeds.storage.config import AlertSettings
from tests.support.commands import read_start_ticks, run_report, wait_until, write_file

NOW = 1_800_000_000
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def process():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        yield child
        child.kill()


def list_running(home):
    return RunningSessionScanner(home).list_sessions(time.time())


def build_recent_session(home, seed, process_id, age_seconds=20):
    session = SessionBuilder(home, time.time() - age_seconds, seed=seed, feed=False)
    session.env, session.has_feed = {"CLAUDE_PID": str(process_id)}, True
    session.add_turn()
    return session


@pytest.mark.parametrize(
    ("status", "expected"),
    [("busy", "busy"), ("idle", "idle"), ("shell", "idle"), ("waiting", "waiting"), ("parked", None), (None, None)],
)
def test_state_is_the_clients(home, shop, status, expected):
    shop.record_client_state(status, NOW, waitingFor="permission prompt")
    (session,) = list_running(home)
    assert (session.session_id, session.state) == (shop.id, expected)
    assert session.waiting_for == ("permission prompt" if expected == "waiting" else "")


def test_figures_equal_those_of_the_report(home, shop):
    for _ in range(4):
        shop.add_turn(shop.build_read_call("cart.py", 30_000))
    shop.record_client_state("idle", shop.at)
    figures, report = list_running(home)[0].figures, run_report(shop.id)
    assert (figures.used, figures.percent, figures.limit) == (shop.used, report["percent"], report["limit"]["tokens"])
    assert figures.turns_left == report["headroom"]["turns"] > 0
    assert figures.cache_expires_at == report["cache"]["expires_at"]


def test_scanner_follows_changes_clear_and_exit(home, shop):
    scanner, path = RunningSessionScanner(home), shop.record_client_state("busy", NOW)
    assert scanner.list_sessions(time.time())[0].state == "busy"
    shop.record_client_state("waiting", NOW + 5, sessionId="after-clear")
    sessions = {session.session_id: session for session in scanner.list_sessions(time.time())}
    assert (sessions["after-clear"].state, sessions["after-clear"].since) == ("waiting", NOW + 5)
    os.unlink(path)
    assert "after-clear" not in {session.session_id for session in scanner.list_sessions(time.time())}


def test_time_in_another_unit_is_left_out(home, shop):
    shop.record_client_state("waiting", NOW, statusUpdatedAt=NOW)
    assert list_running(home)[0].since is None


def test_killed_client_is_ignored(home, process):
    build_recent_session(home, 1, process.pid, age_seconds=0).record_client_state("waiting", NOW, pid=process.pid)
    scanner = RunningSessionScanner(home)
    assert len(scanner.list_sessions(time.time())) == 1
    process.kill()  # it stays a zombie until the fixture reaps it
    wait_until(lambda: not scanner.list_sessions(time.time()))
    assert not list_running(home)


@requires_linux
def test_reused_process_id_is_detected_by_start_ticks(home, process):
    session, ticks = build_recent_session(home, 1, process.pid), read_start_ticks(process.pid)
    session.record_client_state("busy", NOW, pid=process.pid, procStart=ticks)
    assert len(list_running(home)) == 1
    session.record_client_state("busy", NOW, pid=process.pid, procStart=str(int(ticks) - 1))
    assert not list_running(home)  # its feed, which names the same process id, does not revive it


def test_reused_process_id_is_detected_by_start_time(home, process):
    session = SessionBuilder(home, NOW, feed=False)
    for age_seconds, expected_count in ((0, 1), (600, 0)):
        started_at = 1000 * (time.time() - age_seconds)
        session.record_client_state(
            "busy", NOW, pid=process.pid, procStart="Fri Jan  8 09:00:00 2027", startedAt=started_at
        )
        assert len(list_running(home)) == expected_count


def test_client_without_a_state_file_is_found_by_its_newest_feed(home, process):
    build_recent_session(home, 1, process.pid, age_seconds=40)
    after_clear = build_recent_session(home, 2, process.pid)
    build_recent_session(home, 3, 2**22 + 1, age_seconds=40)  # above the highest process id
    (session,) = list_running(home)
    assert (session.session_id, session.state, session.figures.used) == (after_clear.id, None, after_clear.used)


def test_feed_overrides_the_stale_session_id_of_an_old_clients_file(home, process):
    build_recent_session(home, 1, process.pid, age_seconds=40).record_client_state(None, NOW, pid=process.pid)
    after_clear = build_recent_session(home, 2, process.pid)
    assert [session.session_id for session in list_running(home)] == [after_clear.id]


def test_feed_of_an_earlier_process_gives_no_figures(home):
    build_recent_session(home, 1, 2**22 + 1, age_seconds=600).record_client_state("idle", NOW)
    assert [session.figures for session in list_running(home)] == [None]


def test_waiting_client_represents_a_session_that_is_open_twice(home, shop):
    state = json.loads(Path(shop.record_client_state("waiting", NOW)).read_text())
    for name in ("1.json", "9999999999.json"):
        write_file(f"{home.claude_directory}/sessions/{name}", state | {"status": "idle"})
    assert [session.state for session in list_running(home)] == ["waiting"]


def test_other_profiles_are_included(home, tmp_path):
    write_file(tmp_path / "work/sessions/7.json", {"pid": os.getpid(), "sessionId": "at-work", "status": "busy"})
    write_file(Path(home.profiles_directory, "work"), str(tmp_path / "work"))
    assert [session.session_id for session in list_running(home)] == ["at-work"]


def test_only_state_files_are_opened(home, shop, monkeypatch):
    path, opened_paths, open_file = shop.record_client_state("idle", NOW), [], clients.open_regular_file
    for name in ("7.0a1b.key", "pid-7.json", "7.json.tmp"):
        write_file(Path(path).with_name(name), {"pid": os.getpid(), "sessionId": name})
    monkeypatch.setattr(clients, "open_regular_file", lambda path: opened_paths.append(path) or open_file(path))
    assert len(list_running(home)) == 1
    assert opened_paths == [path]


def test_file_is_read_again_while_the_client_rewrites_it(home, monkeypatch):
    path = Path(SessionBuilder(home, NOW, feed=False).record_client_state("waiting", NOW))
    content = path.read_bytes()
    path.write_bytes(b"")
    monkeypatch.setattr(clients.time, "sleep", lambda _: path.write_bytes(content))
    assert [session.state for session in list_running(home)] == ["waiting"]


JSON_VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.integers(), max_size=1)
STATE_KEYS = (
    "pid",
    "sessionId",
    "cwd",
    "name",
    "status",
    "waitingFor",
    "statusUpdatedAt",
    "procStart",
    "startedAt",
    "tmux",
)


@given(st.dictionaries(st.sampled_from(STATE_KEYS), JSON_VALUES))
def test_any_field_values_give_a_printable_row_or_no_record(overrides):
    fields = {"pid": os.getpid(), "sessionId": "a", "status": "waiting"} | overrides
    record = parse_record(json.dumps(fields).encode(), "", NOW)
    if not {"pid", "sessionId"} & overrides.keys():
        assert record is not None
    if record:
        assert record.is_running() in (True, False)
        session = RunningSession(
            session_id=record.session_id, project=record.directory, name=record.name, state=record.state,
            waiting_for=record.waiting_for, since=record.state_since,
        )  # fmt: skip
        assert all(cell.isprintable() for cell in build_running_cells(session, NOW).values())


def build_session(name, state, age_seconds=0, *, used=60_000, turns_left=30, cache_seconds=200):
    figures = WindowFigures(
        used=used, percent=30, limit=167_000, compacts=True, is_estimated=False, turns_left=turns_left,
        cache_expires_at=NOW + cache_seconds,
    )  # fmt: skip
    return RunningSession(
        session_id=name, project="", state=ClientState(state), since=NOW - age_seconds, figures=figures
    )


SESSIONS_BY_URGENCY = [
    build_session("waited longest", "waiting", 300),
    build_session("waiting", "waiting", 10, turns_left=0),
    build_session("compacts next", "busy", turns_left=0),
    build_session("abandoned at the limit", "idle", 9000, turns_left=1, cache_seconds=-60),
    build_session("nearly full", "idle", used=160_000, turns_left=None),
    build_session("small and nearly cold", "idle", used=20_000, cache_seconds=5),
    build_session("nearly cold", "idle", cache_seconds=50),
    build_session("busy", "busy", 600, cache_seconds=5),
    build_session("idle", "idle", 20),
    build_session("cold", "idle", 900, cache_seconds=-600),
]


@given(st.permutations(SESSIONS_BY_URGENCY))
def test_sessions_are_sorted_by_urgency(sessions):
    assert sort_by_urgency(sessions, AlertSettings(), NOW) == SESSIONS_BY_URGENCY


def test_only_what_the_user_can_act_on_needs_attention():
    names = [session.session_id for session in select_needing_attention(SESSIONS_BY_URGENCY, AlertSettings(), NOW)]
    assert names == ["waited longest", "waiting", "compacts next", "nearly full", "nearly cold"]
