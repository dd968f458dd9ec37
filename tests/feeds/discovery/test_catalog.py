"""Selection of the session to follow, and detection of its status."""

import os
import time

import pytest

from ctxlens_tui.feeds.discovery.catalog import PaneLocation, SessionFollower
from ctxlens_tui.feeds.discovery.origin import parse_terminal_pane, read_origin
from ctxlens_tui.feeds.readers.source import get_session_status
from tests.support.payloads import build_payload
from tests.support.sessions import record_payloads

TMUX_SERVER = "/tmp/tmux-1/default,77,0"
RUNNING_PID = str(os.getpid())
EXITED_PID = "99999999"


def start_session(home, session_id, age_seconds, project="/elsewhere", **env):
    """Write a feed with one payload that is `age_seconds` old, and return its origin."""
    at = time.time() - age_seconds
    record_payloads(home, build_payload(1000, session_id=session_id, cwd=project), env=env, at=at)
    os.utime(home.get_feed_path(session_id), (at, at))
    return read_origin(home.get_feed_path(session_id))


def test_follower_prefers_same_window_then_same_project_then_newest(home):
    start_session(home, "window", 40, TMUX=TMUX_SERVER, TMUX_PANE="%1")
    start_session(home, "project", 30, "/work/shop")
    start_session(home, "other-server", 20, TMUX="/tmp/tmux-1/other,78,0", TMUX_PANE="%1")
    start_session(home, "newest", 10)
    locations = (
        PaneLocation(
            "/work/shop", parse_terminal_pane({"TMUX": TMUX_SERVER, "TMUX_PANE": "%9"}), lambda: frozenset(["%1"])
        ),
        PaneLocation("/work/shop/src"),
        PaneLocation("/x"),
    )
    assert [SessionFollower(home, location).pick_session().session_id for location in locations] == [
        "window",
        "project",
        "newest",
    ]


def test_follower_keeps_its_process_across_clear(home):
    first = start_session(home, "first", 30, CLAUDE_PID="41")
    follower = SessionFollower(home, PaneLocation("/x"))
    current = follower.pick_session()
    assert (
        follower.handle_payload(start_session(home, "other", 20, CLAUDE_PID="42"), current, current_ended=False) is None
    )
    current = follower.handle_payload(start_session(home, "cleared", 10, CLAUDE_PID="41"), current, current_ended=False)
    assert current.session_id == "cleared"
    assert follower.handle_payload(first, current, current_ended=False) is None
    assert (
        follower.handle_payload(start_session(home, "next", 0, CLAUDE_PID="43"), current, current_ended=True).session_id
        == "next"
    )


@pytest.mark.parametrize(
    ("idle_seconds", "process_id", "expected"),
    [
        (10, RUNNING_PID, "live"),
        (90_000, RUNNING_PID, "idle"),
        (10, EXITED_PID, "ended"),
        (10, "", "live"),
        (900, "", "idle"),
        (9000, "", "ended"),
    ],
    ids=lambda value: "alive" if value == RUNNING_PID else None,
)
def test_status_depends_on_idle_time_and_process(idle_seconds, process_id, expected):
    at = time.time()
    assert get_session_status(at + idle_seconds, at, at if process_id else None, process_id) == expected


def test_session_with_reused_process_id_is_ended():
    assert get_session_status(time.time(), 1e9, 1e9, RUNNING_PID) == "ended"
