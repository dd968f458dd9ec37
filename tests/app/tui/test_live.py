"""Tests the pane while its session's files change: following, alerts, the catch-up and error recovery."""

import json
import os
import time
from pathlib import Path

import pytest

from ctxlens_tui.app.tui import jobs, watcher
from ctxlens_tui.app.tui.app import LensApp
from ctxlens_tui.app.tui.screens.dashboard import DashboardScreen
from ctxlens_tui.app.tui.session_worker import SessionWorker
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.readers.source import SessionSource
from ctxlens_tui.feeds.session.session import Session
from ctxlens_tui.feeds.storage.config import ConfigError, PaneConfig
from ctxlens_tui.widgets.charts.requests import WindowChart
from ctxlens_tui.widgets.panels.headroom import HeadroomPanel
from ctxlens_tui.widgets.screen_bars import KeyBar
from ctxlens_tui.widgets.tables.agents import AgentTable
from ctxlens_tui.widgets.tables.contents import ContentsTable
from tests.support.commands import write_file
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder, build_bash_call


@pytest.fixture
def live_session(home):
    """A running session with one turn."""
    session = ResumableSessionBuilder(home, time.time())
    session.clock, session.env = time.time, {"CLAUDE_PID": str(os.getpid())}
    session.add_turn(build_bash_call("ls", 9000))
    return session


def format_window_usage(session):
    return f"{text.format_tokens(session.used)} of 400k"


async def test_pane_follows_growth_rewind_compaction_and_clear(live_session):
    async with open_pane(live_session.home) as pane:
        await pane.wait_for_text(format_window_usage(live_session), "● live")
        checkpoint, initial_usage = live_session.create_checkpoint(), format_window_usage(live_session)
        live_session.add_turn(live_session.build_read_call("big.py", 48_000))
        await pane.wait_for_text(format_window_usage(live_session), "+48.2k last turn", "mostly Read big.py")
        live_session.rewind_to(checkpoint)
        assert "big.py" not in await pane.wait_for_text(initial_usage)
        live_session.add_compaction()
        await pane.wait_for_text("waiting for the next response")
        live_session.add_turn()
        await pane.wait_for_text(format_window_usage(live_session), "dropped")
        cleared = ResumableSessionBuilder(live_session.home, time.time(), seed=2)
        cleared.clock, cleared.env = time.time, live_session.env
        cleared.add_turn(build_bash_call("ls", 70_000))
        await pane.wait_for_text(format_window_usage(cleared))


async def test_cache_countdown_runs_until_expiry(live_session):
    now = live_session.build_payload()["prompt_cache"]["expires_at"] - 192
    async with open_pane(live_session.home, live_session.id, clock=lambda: now) as pane:
        await pane.wait_for_text("3:12 left")
        now += 150
        await pane.wait_for_text("0:42 left")
        now += 900  # as after a system suspend
        await pane.wait_for_text("hit · cold", "◐ idle")


async def test_welcome_screen_installs_then_follows_session(home):
    async with open_pane(home) as pane:
        await pane.wait_for_text("Nothing has been recorded yet", "No settings file has a status line")
        await pane.pilot.press("i")
        await pane.wait_for_text("Start Claude Code, and this pane will follow it")
        assert "statusLine" in json.loads(Path(home.claude_directory, "settings.json").read_text())
        ResumableSessionBuilder(home, time.time()).add_turn()
        await pane.wait_for_text("of 400k")


async def test_alert_notifies_rings_bell_and_runs_command(live_session, tmp_path, monkeypatch):
    write_file(
        live_session.home.config_path,
        f"[alerts]\nbell = true\ncommand = 'echo \"$CTXLENS_ALERT_KIND $CTXLENS_ALERT\" >> {tmp_path}/alerts.log'",
    )
    output_path, bells = write_file(tmp_path / "alerts.log", ""), []
    monkeypatch.setattr(LensApp, "bell", lambda _: bells.append(1))
    async with open_pane(live_session.home, live_session.id) as pane:
        await pane.wait_until_idle()
        for tokens in (320_000, 100):
            live_session.add_turn(build_bash_call("ls", tokens))
            await pane.wait_for_text(format_window_usage(live_session))
        await pane.wait_until(output_path.read_text)
        assert [message.partition(":")[0] for message in pane.notifications] == ["Auto-compact is near"]
        assert bells == [1]
    assert output_path.read_text().startswith("compaction Auto-compact is near: ")


async def test_digests_are_written_for_open_and_other_sessions(live_session, monkeypatch):
    other = ResumableSessionBuilder(live_session.home, time.time() - 9000, seed=5, feed=False)
    other.add_turn()
    async with open_pane(live_session.home, live_session.id) as pane:
        await pane.wait_until_idle()
    assert os.listdir(live_session.home.digests_directory) == [f"{live_session.id}.jsonl"]
    monkeypatch.setattr(jobs, "CATCH_UP_IDLE_SECONDS", 0)
    async with open_pane(live_session.home, live_session.id, run_catch_up=True) as pane:
        await pane.wait_until(lambda: os.path.exists(live_session.home.get_digest_path(other.id)))


async def test_watch_limit_warns_and_falls_back_to_polling(live_session, monkeypatch):
    def raise_watch_limit(*_, **__):
        raise OSError("OS file watch limit reached")

    monkeypatch.setattr(watcher, "RustNotify", raise_watch_limit)
    async with open_pane(live_session.home, live_session.id) as pane:
        await pane.wait_for_text("out of file watches")
        live_session.add_turn(build_bash_call("ls", 30_000))
        await pane.wait_for_text(format_window_usage(live_session))


@pytest.mark.parametrize(
    ("failing_class", "method_name", "key"),
    [
        (Session, "read_updates", "1"),
        (HeadroomPanel, "build_variants", "1"),
        (WindowChart, "render_chart", "1"),
        (AgentTable, "request_heights", "4"),
        (ContentsTable, "render_row", "2"),
        (DashboardScreen, "render_title", "1"),
        (KeyBar, "render_hints", "1"),
    ],
)
async def test_component_error_is_displayed_and_pane_recovers(
    live_session, monkeypatch, failing_class, method_name, key
):
    def raise_error(*_, **__):
        raise ValueError("text from the conversation")

    async with open_pane(live_session.home, live_session.id) as pane:
        await pane.press_keys(key)
        with monkeypatch.context() as patched:
            patched.setattr(failing_class, method_name, raise_error)
            live_session.add_turn()
            assert "conversation" not in await pane.wait_for_text("failed: ValueError")
        live_session.add_turn(build_bash_call("ls", 30_000))
        await pane.wait_until(lambda: "failed" not in pane.text)
        await pane.press_keys("1")
        await pane.wait_for_text(format_window_usage(live_session))


def test_unknown_theme_raises_config_error(home):
    with pytest.raises(ConfigError, match="theme: choose one of"):
        LensApp(SessionWorker(home, SessionSource("x")), PaneConfig(theme="plaid"))


async def test_repeated_payloads_do_not_postpone_catch_up(live_session, monkeypatch):
    other = ResumableSessionBuilder(live_session.home, time.time() - 9000, seed=5, feed=False)
    other.add_turn()
    monkeypatch.setattr(jobs, "CATCH_UP_IDLE_SECONDS", 1.5)
    async with open_pane(live_session.home, live_session.id, run_catch_up=True) as pane:

        def repeat_payload_and_check_digest():
            live_session.record_status()
            return os.path.exists(live_session.home.get_digest_path(other.id))

        await pane.wait_until(repeat_payload_and_check_digest)


async def test_pane_follows_clear_without_file_events(live_session, monkeypatch):
    monkeypatch.setattr(watcher.DirectoryWatcher, "_run_loop", lambda *_: None)
    async with open_pane(live_session.home) as pane:
        await pane.wait_until_idle()
        await pane.pilot.pause(0.5)
        cleared = ResumableSessionBuilder(live_session.home, time.time(), seed=2)
        cleared.clock, cleared.env = time.time, live_session.env
        cleared.add_turn(build_bash_call("ls", 70_000))
        await pane.wait_until(lambda: format_window_usage(cleared) in pane.text, timeout_seconds=10)


async def test_notification_is_removed_when_alert_clears(live_session):
    async with open_pane(live_session.home, live_session.id) as pane:
        await pane.wait_until_idle()
        live_session.add_turn(build_bash_call("ls", 320_000))
        await pane.wait_until(lambda: pane.notifications)
        live_session.add_compaction()
        await pane.wait_for_text("waiting for the next response")
        assert pane.notifications == []


async def test_miss_on_another_day_shows_date(home):
    live_session = ResumableSessionBuilder(home, 1_790_000_000)
    live_session.add_turn()
    live_session.at += 400
    live_session.add_turn()
    async with open_pane(home, live_session.id) as pane:
        assert "Sep 21 14:20 idle" in await pane.press_keys("3")
