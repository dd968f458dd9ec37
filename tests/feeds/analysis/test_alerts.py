"""Alert conditions, deduplication and settings."""

import pytest

from ctxlens_tui.feeds.analysis.alerts import AlertMonitor
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.storage.config import AlertSettings, ConfigError, read_config
from tests.support.commands import write_file
from tests.support.sessions import build_bash_call, load_session


def start_monitor(builder, **settings):
    """Start monitoring the session of `builder`, and return a function that polls for the kinds of new alerts."""
    monitor = AlertMonitor(AlertSettings(**settings))

    def poll_alerts(delay_seconds=0, cursor_index=None):
        session, now = load_session(builder.home, builder.id), builder.at + delay_seconds
        snapshot = build_snapshot(session, now, cursor_index)
        return [alert.kind for alert in monitor.poll_alerts(snapshot, now)]

    assert poll_alerts() == []
    return poll_alerts


def test_each_alert_fires_once(shop):
    shop.add_turn(build_bash_call("ls", 60_000))
    poll_alerts = start_monitor(shop)
    assert (poll_alerts(200), poll_alerts(250), poll_alerts(260)) == ([], ["cold"], [])
    shop.at += 400
    shop.add_turn()
    assert (poll_alerts(), poll_alerts()) == (["miss"], [])
    shop.add_turn(build_bash_call("ls", 250_000))
    assert (poll_alerts(), poll_alerts()) == (["compaction"], [])


def test_compaction_alert_fires_again_after_compaction(shop):
    poll_alerts = start_monitor(shop)
    for _ in range(2):
        shop.add_turn(build_bash_call("ls", 320_000))
        assert poll_alerts() == ["compaction"]
        shop.add_compaction()
        shop.add_turn()
        assert poll_alerts() == []


@pytest.mark.parametrize(("window", "result_tokens"), [(100_000, 19_000), (100_000, 27_000), (150_000, 45_000)])
def test_one_alert_precedes_each_mid_turn_compaction(shop, window, result_tokens):
    """The client compacts before the request that would exceed the limit, which restarts the growth average."""
    shop.window, shop.env = window, {"CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(window)}
    shop.add_turn()
    poll_alerts, events = start_monitor(shop), []
    while events.count("compacted") < 4:
        shop.add_prompt()
        shop.add_response(build_bash_call("ls", result_tokens))
        events += poll_alerts()
        if shop.used + result_tokens >= window - 33_000:
            shop.add_compaction()
            events += ["compacted", *poll_alerts()]
            shop.add_response(build_bash_call("ls", result_tokens))
        shop.add_response()
        events += poll_alerts()
    assert [event for event in events if event != "cold"][:8] == ["compaction", "compacted"] * 4


def test_compaction_alert_does_not_repeat_when_the_limit_is_revised(shop):
    poll_alerts = start_monitor(shop)
    shop.add_turn(build_bash_call("ls", 320_000))
    assert poll_alerts() == ["compaction"]
    shop.env = {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": "16000"}
    shop.add_turn()
    assert poll_alerts() == []


@pytest.mark.parametrize("settings", [{"enabled": False}, {"miss_usd": 5}])
def test_settings_suppress_miss_alert(shop, settings):
    shop.add_turn(build_bash_call("ls", 60_000))
    poll_alerts = start_monitor(shop, **settings)
    shop.at += 400
    shop.add_turn()
    assert poll_alerts() == []


def test_alerts_ignore_historical_snapshots(shop):
    shop.add_turn(build_bash_call("ls", 320_000))
    shop.at += 400
    shop.add_turn()
    shop.add_compaction()
    shop.add_turn()
    poll_alerts = start_monitor(shop)
    assert [poll_alerts(cursor_index=index) for index in (0, 1, 2, None)] == [[]] * 4


def test_alerts_ignore_old_miss_read_late(shop):
    shop.add_turn(build_bash_call("ls", 60_000))
    poll_alerts = start_monitor(shop)
    shop.at += 400
    shop.add_turn()
    assert poll_alerts(delay_seconds=1800) == []


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ('[alerts]\nmiss_usd = "lots"', "alerts.miss_usd"),
        ("[alerts]\ncompaction_percent = 120", "alerts.compaction_percent"),
        ("[alerts]\nbel = true", "unknown key `bel`"),
        ("theme = nord", "line 1"),
        ('theme = "nord"'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_config_error_identifies_invalid_setting(home, content, expected_message):
    write_file(home.config_path, content)
    with pytest.raises(ConfigError, match=expected_message):
        read_config(home)


def test_config_accepts_bom_crlf_and_whitespace(home):
    write_file(home.config_path, '\ufeff\r\n  theme="nord"  \r\n\r\n[ alerts ]\r\nmiss_usd=1 # café\r\n')
    assert (read_config(home).theme, read_config(home).alerts.miss_usd) == ("nord", 1)
