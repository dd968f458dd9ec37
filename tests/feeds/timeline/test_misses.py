"""Cache misses are detected, priced and attributed to their causes."""

import os
import time

import pytest

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.messages import notes
from ctxlens_tui.feeds.payload.counters import MISS_CAUSES
from ctxlens_tui.feeds.pricing import PriceList
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.widgets.layout import ViewModel
from ctxlens_tui.widgets.panels.cache import CachePanel
from tests.support.commands import send_payloads
from tests.support.payloads import SESSION_ID, build_cache_counters, build_payload
from tests.support.sessions import (
    ResumableSessionBuilder,
    build_bash_call,
    load_json_report,
    load_session,
    record_payloads,
)
from tests.support.transcripts import Transcript


def load_misses(session):
    return load_json_report(session.home, session.id)["cache"]["misses"]


@pytest.mark.parametrize("has_feed", [True, False])
def test_miss_detail_describes_the_change(home, has_feed):
    session = ResumableSessionBuilder(home, time.time() - 3600, feed=has_feed)
    session.add_turn()
    session.tools |= {"mcp__tracker__export": 500, "mcp__tracker__close": 500}
    session.add_turn()
    session.model = "claude-sonnet-5-6"
    session.add_turn()
    session.at += 420
    session.add_turn()
    prefix = "" if has_feed else "likely "
    assert [(miss["causes"], miss["detail"]) for miss in load_misses(session)] == [
        (["tools_changed"], prefix + "tools changed: added mcp__tracker__export, mcp__tracker__close"),
        (["model_changed"], prefix + "model changed: Opus 5.6 to Sonnet 5.6"),
        (["ttl_expired_5m"], prefix + "idle 7m, past the 5m cache"),
    ]
    expected_tokens = session.build_payload()["prompt_cache"]["miss_recache_tokens"]
    assert sum(miss["tokens"] for miss in load_misses(session)) == expected_tokens


@pytest.mark.parametrize(("ttl", "usd_per_million"), [("5m", 5 - 0.2), ("1h", 8 - 0.2)])
def test_miss_cost_is_write_price_minus_read_price(shop, ttl, usd_per_million):
    shop.ttl = ttl
    shop.add_turn(build_bash_call("ls", 80_000))
    shop.at += 4000
    shop.add_turn()
    cache = load_json_report(shop.home, shop.id)["cache"]
    assert cache["misses"][0]["usd"] == pytest.approx((shop.used - 3) * usd_per_million / 1e6)
    assert cache["cold_usd"] == pytest.approx(shop.used * usd_per_million / 1e6)


def test_first_request_and_expected_rebuild_are_not_misses(shop):
    shop.add_turn(build_bash_call("ls", 80_000))
    shop.add_compaction()
    shop.add_turn()
    assert load_misses(shop) == []


@pytest.mark.parametrize("has_transcript", [True, False])
def test_cache_totals_persist_across_resume(shop, has_transcript):
    shop.env = {"CLAUDE_PID": "1001"}
    for process in ("1002", "1003"):
        shop.add_turn(build_bash_call("ls", 9000))
        shop.at += 400
        shop.add_turn()
        shop.resume_in_process(process)
    shop.add_turn()
    requests = load_session(shop.home, shop.id).files.transcript.parsed.requests
    expected_ratio = sum(request.read for request in requests) / sum(request.used for request in requests)
    if not has_transcript:
        os.unlink(shop.transcript)
    cache = load_json_report(shop.home, shop.id)["cache"]
    assert (cache["requests"], len(cache["misses"])) == (7, 2)
    assert cache["hit_ratio"] == pytest.approx(expected_ratio, abs=0.002)


def test_two_misses_between_payloads_are_assigned_to_their_requests(shop):
    shop.add_turn()
    shop.has_feed = False
    shop.tools["Extra"] = 900
    shop.add_turn()
    shop.has_feed, shop.model = True, "claude-sonnet-5-6"
    shop.add_turn()
    assert [(miss["request"], miss["causes"]) for miss in load_misses(shop)] == [
        (2, ["tools_changed"]),
        (3, ["model_changed"]),
    ]


def test_misses_reported_only_by_counters_split_tokens_equally(home):
    cause_fields = {
        "miss_causes": {"effort_changed": 1, "tools_changed": 1},
        "last_miss_cause": {"causes": ["tools_changed"]},
    }
    later_counters = build_cache_counters(4, misses=2, miss_recache_tokens=61_000, **cause_fields)
    record_payloads(
        home,
        build_payload(30_000, prompt_cache=build_cache_counters(1)),
        build_payload(33_000, read=32_000, prompt_cache=later_counters),
    )
    misses = load_json_report(home, SESSION_ID)["cache"]["misses"]
    assert [(miss["causes"], miss["tokens"]) for miss in misses] == [
        (["effort_changed"], 30_500),
        (["tools_changed"], 30_500),
    ]


@pytest.mark.parametrize("cause", MISS_CAUSES)
def test_every_cause_has_description_and_advice(home, cause):
    later_counters = build_cache_counters(2, misses=1, last_miss_cause={"causes": [cause]})
    record_payloads(
        home,
        build_payload(30_000, prompt_cache=build_cache_counters(1)),
        build_payload(31_000, prompt_cache=later_counters),
    )
    (miss,) = load_json_report(home, SESSION_ID)["cache"]["misses"]
    assert miss["advice"]
    assert "_" not in miss["detail"]


@pytest.mark.parametrize(
    ("diagnosis", "cause", "source"),
    [
        ("messages_changed", "messages_rewritten", "server"),
        ("system_changed", "system_prompt_changed", "server"),
        ("previous_message_not_found", "unknown", "inferred"),
        ("unavailable", "unknown", "inferred"),
    ],
)
def test_server_diagnosis_maps_to_cause(home, diagnosis, cause, source):
    transcript = Transcript(home)
    transcript.add_turn(50_000)
    transcript.add_turn(50_100, read=20_000, message={"diagnostics": {"cache_miss_reason": {"type": diagnosis}}})
    (miss,) = load_misses(transcript)
    assert (miss["causes"], miss["source"], miss["tokens"]) == ([cause], source, 30_097)


@pytest.mark.parametrize(
    ("cached", "read", "miss_count"), [(20_003, 18_001, 0), (20_003, 18_000, 1), (100_003, 95_000, 0)]
)
def test_miss_threshold_is_2000_tokens_and_over_5_percent(home, cached, read, miss_count):
    transcript = Transcript(home)
    transcript.add_turn(cached)
    transcript.add_turn(cached + 100, read=read)
    assert len(load_misses(transcript)) == miss_count


def test_ttl_change_is_reported(shop):
    shop.add_turn()
    shop.ttl = "1h"
    shop.add_turn()
    assert load_json_report(shop.home, shop.id)["cache"]["ttl_changes"] == [{"request": 2, "from": "5m", "to": "1h"}]


def test_prices_resolve_model_id_variants_and_reject_unknown_models(home):
    prices = PriceList(home)
    model_ids = ("claude-sonnet-4-5-20250929", "global.anthropic.claude-sonnet-4-5-v1:0", "claude-sonnet-4-5[1m]")
    assert [prices.get_prices(model, 1000).cache_read for model in model_ids] == pytest.approx([0.3e-6] * 3)
    assert [prices.get_prices(model, 1000) for model in ("zephyr-9", "claude-opus-5-99", "")] == [None] * 3


@pytest.mark.parametrize("has_request_row", [True, False])
def test_ttl_starts_when_the_request_is_sent(home, has_request_row):
    transcript = Transcript(home)
    transcript.add_prompt()
    if has_request_row:
        transcript.add_raw_row(type="api-request", id="r1", timestamp="2026-09-21T14:13:31Z")
    transcript.at += 200
    transcript.add_response(50_000, requestRef="r1" if has_request_row else "")
    assert load_json_report(home, SESSION_ID)["cache"]["expires_at"] == (
        1_790_000_311 if has_request_row else 1_790_000_301
    )
    transcript.at += 150
    transcript.add_turn(50_100, read=0)
    assert load_misses(transcript)[0]["causes"] == ["ttl_expired_5m"]


@pytest.mark.parametrize("has_feed", [True, False])
def test_model_switch_makes_cache_cold_at_new_model_price(home, has_feed):
    session = ResumableSessionBuilder(home, time.time() - 60, feed=has_feed)
    session.add_turn()
    for model, name, usd_per_million in (
        ("claude-sonnet-5-6", "Sonnet 5.6", 2.4),
        ("claude-opus-5-6", "Opus 5.6", 4.8),
    ):
        session.model = model
        session.add_row(
            "user", message={"content": f"<local-command-stdout>Set model to `{name}`</local-command-stdout>"}
        )
        session.record_status()
        cache = build_snapshot(load_session(home, session.id), session.at).cache
        assert (cache.get_seconds_left(session.at) == 0) == (name == "Sonnet 5.6")
        assert cache.cold_cost == pytest.approx(session.used * usd_per_million / 1e6)


def test_status_line_shows_cold_cache_after_model_switch():
    warm_counters = build_cache_counters(1, expires_at=time.time() + 300)
    line = send_payloads(
        build_payload(30_000, prompt_cache=warm_counters),
        build_payload(30_000, "/model", model="claude-sonnet-5-6", prompt_cache=warm_counters),
    )
    assert line.endswith("cache 94% cold")


def test_hit_ratio_includes_reads_before_resume(home):
    earlier_counters = build_cache_counters(5, hit_ratio=0.9, cache_write_tokens=29_997)
    record_payloads(home, build_payload(30_000, prompt_cache=earlier_counters))
    later_counters = build_cache_counters(1, hit_ratio=0.0, cache_write_tokens=99_997)
    record_payloads(home, build_payload(100_000, "p2", prompt_cache=later_counters))
    assert load_json_report(home, SESSION_ID)["cache"]["hit_ratio"] == pytest.approx(270_000 / 400_000)


@pytest.mark.parametrize("has_transcript", [True, False])
def test_hit_ratio_of_resumed_session_is_estimated_without_its_start(home, has_transcript):
    session = ResumableSessionBuilder(home, time.time() - 3600, feed=False)
    session.add_turn(build_bash_call("ls", 9000))
    session.resume_in_process("1002")
    session.has_feed = True
    session.add_turn(build_bash_call("ls", 9000))
    if not has_transcript:
        os.unlink(session.transcript)
    assert build_snapshot(load_session(home, session.id), session.at).cache.estimated is not has_transcript


def record_counted_misses(home, miss_count, causes, last_causes, at=None):
    """Append a payload whose counters increase by `miss_count` misses, none of which the usage shows."""
    miss_fields = {"misses": miss_count, "miss_causes": causes, "last_miss_cause": {"causes": last_causes}}
    record_payloads(
        home, build_payload(33_000, read=32_000, prompt_cache=build_cache_counters(9, **miss_fields)), at=at
    )


def test_every_counted_cause_is_assigned_to_a_miss(home):
    record_payloads(home, build_payload(30_000, prompt_cache=build_cache_counters(1)))
    record_counted_misses(home, 3, {"model_changed": 2, "betas_changed": 2, "tools_changed": 1}, ["tools_changed"])
    causes = [sorted(miss["causes"]) for miss in load_json_report(home, SESSION_ID)["cache"]["misses"]]
    assert causes == [["betas_changed", "model_changed"], ["betas_changed", "model_changed"], ["tools_changed"]]


def test_idle_time_of_last_miss_is_not_assigned_to_earlier_misses(home):
    record_payloads(home, build_payload(30_000, prompt_cache=build_cache_counters(1)), at=time.time() - 1800)
    record_counted_misses(home, 3, {"ttl_expired_5m": 3}, ["ttl_expired_5m"])
    details = [miss["detail"] for miss in load_json_report(home, SESSION_ID)["cache"]["misses"]]
    assert details == ["idle past the 5m cache"] * 3


def test_miss_without_evidence_does_not_claim_cause_of_later_miss(home):
    transcript = Transcript(home)
    transcript.add_turn(50_000)
    transcript.add_turn(50_100, read=0)
    transcript.at += 400
    transcript.add_turn(50_200, read=0)
    transcript.add_turn(50_300, read=0)
    causes = {"ttl_expired_5m": 1, "effort_changed": 1, "tools_changed": 1}
    cache_counters = build_cache_counters(
        4, misses=3, miss_causes=causes, last_miss_cause={"causes": ["tools_changed"]}
    )
    record_payloads(home, build_payload(50_300, prompt_cache=cache_counters))
    assert [miss["causes"] for miss in load_misses(transcript)] == [
        ["effort_changed"],
        ["ttl_expired_5m"],
        ["tools_changed"],
    ]


def build_snapshot_with_two_misses(session, last_cause):
    """Return a snapshot with an expiry on Opus, then a larger miss of `last_cause` (on Sonnet for a model change)."""
    session.add_turn(build_bash_call("ls", 80_000))
    session.at += 400
    session.add_turn(build_bash_call("ls", 20_000))
    if last_cause == "model_changed":
        session.model = "claude-sonnet-5-6"
    else:
        session.at += 400
    session.add_turn()
    return build_snapshot(load_session(session.home, session.id), session.at)


@pytest.mark.parametrize("last_cause", ["model_changed", "ttl_expired_5m"])
def test_cache_panel_labels_last_cause_unless_all_misses_share_it(shop, last_cause):
    view_model = ViewModel(build_snapshot_with_two_misses(shop, last_cause), shop.at)
    lines = {
        "".join(span.text for span in CachePanel().build_variants(view_model, width)[-1].lines[-1])
        for width in range(20, 90)
    }
    unlabelled = {line.partition(" · ")[2] for line in lines if "last" not in line}
    assert unlabelled == ({""} if last_cause == "model_changed" else {"", "idle past the 5m cache"})


def test_summary_names_most_expensive_cause_and_its_share(shop):
    snapshot = build_snapshot_with_two_misses(shop, "model_changed")
    first_cost = text.format_dollars(snapshot.cache.misses[0].cost)
    total_cost = text.format_dollars(snapshot.cache.missed_cost)
    advice = MISS_CAUSES["ttl_expired_5m"][1]
    expected = f"1 of 2 misses cost {first_cost} of {total_cost}: idle past the 5m cache. {advice}"
    assert notes.format_tips(snapshot)[0] == expected
