"""Snapshots of past requests, of compactions and of requests that are later revised."""

from ctxlens_tui.feeds.analysis.cursor import move_cursor
from ctxlens_tui.feeds.analysis.snapshot import REPORT_SNAPSHOT_OPTIONS
from ctxlens_tui.feeds.session.inspection import inspect_compaction
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from tests.support.sessions import (
    build_json_report,
    generate_varied_turns,
    load_json_report,
    load_session,
)
from tests.support.transcripts import Transcript


def test_historical_snapshot_equals_live_snapshot_at_each_turn(shop):
    live_states, session = [], load_session(shop.home, shop.id)
    for _ in generate_varied_turns(shop):
        session.read_updates()
        live_states.append(build_json_report(session, now=shop.at))
    session, cursor_index = load_session(shop.home, shop.id), None
    for expected in reversed(live_states):
        assert build_json_report(session, cursor_index, shop.at) == expected
        cursor_index = move_cursor(session.timeline.requests, cursor_index, "turn", -1)


def test_compaction_reports_dropped_and_retained_tokens(shop):
    shop.add_turn(shop.build_read_call("a.py", 50_000))
    before = load_json_report(shop.home, shop.id)["categories"]
    shop.add_compaction()
    shop.add_turn()
    session = load_session(shop.home, shop.id)
    effect, report = build_snapshot(session, shop.at).compaction_effect, inspect_compaction(session, None).report
    assert (effect.dropped, effect.retained) == (before["messages"], 0)
    assert (sum(row.tokens for row in report.dropped), report.kept) == (effect.dropped, ())


def test_snapshot_is_unchanged_when_its_request_is_revised(home):
    transcript = Transcript(home)
    transcript.add_prompt()
    transcript.add_response(20_000, output=1, message={"id": "msg_1"})
    session = load_session(home, transcript.id)
    snapshot = build_snapshot(session, 0, options=REPORT_SNAPSHOT_OPTIONS)
    original_repr = repr(snapshot)
    transcript.add_response(21_000, output=900, read=0, message={"id": "msg_1"})
    session.read_updates()
    assert (build_snapshot(session, 0).used, repr(snapshot)) == (21_000, original_repr)
