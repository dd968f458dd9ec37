"""The running sessions in the pane: the browser's table, the attention line, its key and the alert."""

import os
import time

import pytest

from ctxlens_tui.app.demo.session_builder import SessionBuilder
from tests.support.commands import run_report, write_file
from tests.support.pane import open_pane

PERMISSION = frozendict(waitingFor="permission prompt")


def build_session(home, seed, project, age_seconds=120, **options):
    session = SessionBuilder(home, time.time() - age_seconds, seed=seed, project=f"/work/{project}", **options)
    session.add_turn(session.build_read_call("cart.py", 20_000), prompt=f"Look at {project}")
    return session


@pytest.fixture
def api(home):
    session = build_session(home, 1, "api", feed=False)
    session.record_client_state("idle", time.time() - 100)
    return session


@pytest.fixture
def shop(home):
    session = build_session(home, 2, "shop")
    session.record_client_state("busy", time.time() - 100)
    return session


def get_row(pane, project):
    return next(" ".join(line.split()) for line in pane.text.splitlines() if f" {project} · " in line)


def find_row_index(pane, substring):
    return next(index for index, line in enumerate(pane.text.splitlines()) if substring in line)


async def test_browser_follows_each_clients_state(home, shop, api):
    build_session(home, 3, "docs", age_seconds=9000)
    async with open_pane(home, shop.id, size=(100, 24)) as pane:
        await pane.press_keys("s")
        await pane.wait_for_text("2 running", "Look at api", "Look at docs", "3 sessions")
        assert get_row(pane, "shop").startswith("● working 1m shop · Look at shop 11%")
        await pane.wait_until(lambda: "%" in get_row(pane, "api"))  # from its transcript
        assert [find_row_index(pane, name) for name in ("● working", "○ idle")] == [2, 3]
        assert (
            find_row_index(pane, "Look at api")
            < find_row_index(pane, "past sessions")
            < find_row_index(pane, "Look at docs")
        )
        state_path = api.record_client_state("waiting", time.time(), **PERMISSION)
        await pane.wait_for_text("2 running · 1 waiting")
        assert [find_row_index(pane, name) for name in ("▲ needs permission", "● working")] == [2, 3]
        os.unlink(state_path)
        await pane.wait_for_text("1 running")
        assert find_row_index(pane, "Look at api") > find_row_index(pane, "past sessions")


@pytest.mark.parametrize(
    ("keys", "expected_project"),
    [((), "shop"), (("down",), "api"), (("down", "down"), "docs"), (("G", "up"), "api"), (("G", "g"), "shop"),
     (("slash", *"docs", "enter"), "docs")],
)  # fmt: skip
async def test_one_cursor_moves_through_both_tables(home, shop, api, keys, expected_project):
    build_session(home, 3, "docs", age_seconds=9000)
    async with open_pane(home, build_session(home, 4, "old", age_seconds=90_000).transcript) as pane:
        await pane.press_keys("s")
        await pane.wait_for_text("2 running", "4 sessions")
        await pane.press_keys(*(key for name in keys for key in (("G", "up") if name == "G" else (name,))), "enter")
        await pane.wait_until(lambda: pane.snapshot.project == f"/work/{expected_project}")


async def test_row_of_a_session_without_a_feed_follows_its_transcript(home, shop, api):
    async with open_pane(home, shop.id, size=(100, 24)) as pane:
        await pane.press_keys("s")
        await pane.wait_until(lambda: "Look at api" in pane.text and " 11% " in get_row(pane, "api"))
        browser = pane.app.screen
        await pane.wait_until(lambda: not browser._has_changes and pane.app.index_worker.is_idle)
        api.add_turn(api.build_read_call("orders.py", 100_000))
        await pane.wait_until(lambda: " 36% " in get_row(pane, "api"))


async def test_recent_transcript_of_an_old_client_is_listed_as_running(home):
    session = build_session(home, 1, "api", age_seconds=20, feed=False)
    async with open_pane(home, session.id, size=(100, 24)) as pane:
        await pane.press_keys("s")
        await pane.wait_for_text("1 running", "◐ live")


async def test_lens_shows_its_clients_state(home):
    session = build_session(home, 1, "api", age_seconds=9000, feed=False)
    async with open_pane(home, session.id) as pane:
        await pane.wait_for_text("○ ended")
        for status, badge in (("waiting", "▲ waiting"), ("busy", "● working"), ("idle", "○ idle")):
            state_path = session.record_client_state(status, time.time())
            await pane.wait_for_text(badge, "headroom")
        assert run_report(session.id)["status"] == "idle"
        os.unlink(state_path)
        await pane.wait_for_text("○ ended")


async def test_attention_line_names_another_session_and_its_key_goes_there(home, shop, api):
    async with open_pane(home, shop.id) as pane:
        shop.record_client_state("waiting", time.time(), **PERMISSION)
        await pane.wait_until(lambda: any(session.waiting_for for session in pane.app.running_tracker.sessions))
        assert "w go" not in await pane.wait_until_idle()
        api.record_client_state("waiting", time.time(), name="refunds", **PERMISSION)
        await pane.wait_for_text("▲ api · refunds needs permission (", "w go there")
        await pane.press_keys("w")  # there is no multiplexer, so its lens opens
        await pane.wait_until(lambda: pane.snapshot.session_id == api.id)
        await pane.wait_for_text("▲ shop · ")
        shop.record_client_state("busy", time.time())
        await pane.wait_until(lambda: "w go" not in pane.text)


@pytest.mark.parametrize(("setting", "expected_count"), [("", 1), ("waiting_seconds = 0", 0), ("enabled = false", 0)])
async def test_wait_of_a_minute_raises_one_alert(home, shop, api, setting, expected_count):
    write_file(home.config_path, f"[alerts]\n{setting}")
    now = int(time.time())
    shop.record_client_state("waiting", now - 600, **PERMISSION)  # it was overdue before the pane opened
    api.record_client_state("waiting", now, name="refunds", **PERMISSION)
    async with open_pane(home, shop.id, clock=lambda: now) as pane:
        await pane.wait_for_text("needs permission (0s)")
        now += 59
        await pane.wait_for_text("needs permission (59s)")
        assert not pane.notifications
        now += 1
        await pane.wait_until(lambda: "(1m)" in pane.text and len(pane.notifications) == expected_count)
        await pane.pilot.pause()
        assert (
            pane.notifications
            == ["Waiting for you: api · refunds needs permission (1m). w goes there."] * expected_count
        )
        assert pane.text.count("refunds") == 1
        api.record_client_state("busy", now)
        await pane.wait_until(lambda: "needs permission (1m)" not in pane.text and not pane.notifications)


async def test_pane_opens_on_history_until_a_session_starts(home):
    build_session(home, 1, "docs", age_seconds=9000)
    async with open_pane(home, opens_on_history=True) as pane:
        await pane.wait_for_text("no session is running", "Look at docs", "past sessions")
        session = SessionBuilder(home, time.time(), seed=2)
        await pane.wait_until(lambda: pane.snapshot.session_id == session.id and pane.app.dashboard.is_shown)


async def test_pane_follows_again_after_returning_to_its_session(home, api):
    first = SessionBuilder(home, time.time() - 30, seed=5, project=os.getcwd())
    first.env = {"CLAUDE_PID": str(os.getppid())}
    first.add_turn()
    async with open_pane(home) as pane:
        await pane.wait_until_idle()
        await pane.wait_until(lambda: len(pane.app.running_tracker.sessions) == 2)
        sessions = {session.session_id: session for session in pane.app.running_tracker.sessions}
        for session_id in (api.id, first.id):
            pane.app.running_tracker.open_lens(sessions[session_id])
            await pane.wait_until(lambda session_id=session_id: pane.snapshot.session_id == session_id)
        after_clear = SessionBuilder(home, time.time(), seed=6, project=os.getcwd(), feed=False)
        after_clear.env, after_clear.has_feed = first.env, True
        after_clear.add_turn()
        await pane.wait_until(lambda: pane.snapshot.session_id == after_clear.id)


async def test_newest_of_several_changed_feeds_is_followed(home, monkeypatch):
    ended = build_session(home, 1, "docs", age_seconds=9000)
    async with open_pane(home) as pane:
        await pane.wait_until_idle()
        changed_paths = []
        monkeypatch.setattr(pane.app.session_worker._watcher, "pop_changed_feeds", changed_paths.copy)
        started = build_session(home, 2, "shop")
        changed_paths += [home.get_feed_path(started.id), home.get_feed_path(ended.id)]
        await pane.wait_until_idle()
        assert pane.snapshot.session_id == started.id
