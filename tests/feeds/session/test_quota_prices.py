"""Tests the snapshot of a session that is priced with a quota's scale."""

import time
from math import inf

import pytest
from msgspec.structs import replace

from ctxlens_tui.app.demo.plan import INPUT_PRICE
from ctxlens_tui.feeds.analysis.alerts import AlertMonitor
from ctxlens_tui.feeds.analysis.cache import Suggestion, choose_suggestion
from ctxlens_tui.feeds.messages import notes, phrases
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.weights import DEFAULT_READ_WEIGHT, Evidence, QuotaScale, ScaleInterval
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.storage.config import AlertSettings
from ctxlens_tui.feeds.timeline.quota_prices import SessionQuotaUse
from tests.support.sessions import ResumableSessionBuilder, build_bash_call, load_session


def build_use(past_factor, present_factor, present_since, past_evidence=Evidence.MEASURED):
    """Return a use whose weekly scale is a quarter of its five-hour scale, with no indexed request."""

    def build_scale(unit, ratio):
        past = ScaleInterval(-inf, past_factor * ratio, past_evidence)
        present = ScaleInterval(present_since, present_factor * ratio, Evidence.ESTIMATED)
        return QuotaScale.create(unit, DEFAULT_READ_WEIGHT, [past, present])

    return SessionQuotaUse(build_scale(Unit.FIVE_HOURS, 1), build_scale(Unit.WEEK, 0.25))


def apply_use(session, quota_use):
    return session.replace_context(replace(session.context, quota_use=quota_use))


def build_priced_snapshot(builder, quota_use):
    return build_snapshot(apply_use(load_session(builder.home, builder.id), quota_use), builder.at)


def compute_weight(request):
    record = request.record
    return INPUT_PRICE * (record.uncached + 1.25 * record.written + 0.025 * record.read + 5 * record.output)


@pytest.fixture
def builder(home):
    """A session whose second turn is a cache miss."""
    builder = ResumableSessionBuilder(home, time.time() - 500, seed=1)
    builder.add_turn(build_bash_call("make", 150_000))
    builder.at += 400
    builder.add_turn()
    return builder


def test_each_turn_has_the_scale_of_its_time(builder):
    snapshot = build_priced_snapshot(builder, build_use(2, 3, builder.at - 200))
    *first_turn, last = map(compute_weight, snapshot.requests)
    assert [turn.cost for turn in snapshot.turns] == pytest.approx([2 * sum(first_turn), 3 * last])
    assert [turn.is_cost_estimated for turn in snapshot.turns] == [False, True]
    assert snapshot.cost == pytest.approx(2 * sum(first_turn) + 3 * last)


def test_future_costs_have_the_present_scale(builder):
    snapshot = build_priced_snapshot(builder, build_use(2, 3, builder.at + 60))
    expected = 3 * INPUT_PRICE * (1.25 - 0.025) * snapshot.used
    assert (snapshot.cache.cold_cost, snapshot.action_costs.cold_cost) == pytest.approx((expected, expected))
    assert f"≈{expected:.1f}% of five hours" in phrases.format_break_suggestion(snapshot)


def test_total_is_the_indexed_percent_plus_later_requests(builder):
    quota_use = replace(build_use(2, 2, builder.at + 60), times=(builder.at - 200,), cumulative_percents=(7.0,))
    snapshot = build_priced_snapshot(builder, quota_use)
    expected = 7 + 0.5 * compute_weight(snapshot.requests[-1])
    assert phrases.format_session_cost(snapshot) == f"{expected:.1f}% of the week"


def test_timeline_is_rebuilt_only_for_another_scale(builder):
    session = apply_use(load_session(builder.home, builder.id), build_use(2, 3, builder.at))
    assert apply_use(session, build_use(2, 3, builder.at)).timeline is session.timeline
    assert apply_use(session, build_use(2, 4, builder.at)).timeline is not session.timeline


@pytest.mark.parametrize("factor", [0.001, 1000])
def test_thresholds_do_not_depend_on_the_size_of_the_plan(builder, factor):
    snapshot = build_priced_snapshot(builder, build_use(factor, factor, builder.at + 60))
    assert choose_suggestion(snapshot, builder.at) is not Suggestion.NONE
    assert "of five hours was spent on cache misses" in notes.format_tips(snapshot)[0]
    list_usd = build_priced_snapshot(builder, None).cache.missed_cost
    for miss_usd, expected_count in ((list_usd - 0.01, 1), (list_usd + 0.01, 0)):
        monitor = AlertMonitor(AlertSettings(miss_usd=miss_usd))
        monitor.poll_alerts(snapshot, builder.at)
        assert sum(key.startswith("miss") for key in monitor.active_keys) == expected_count


def test_longer_cache_is_said_to_cost_more_only_in_dollars(builder):
    assert "its writes cost more" in notes.format_tips(build_priced_snapshot(builder, None))[0]
    tip = notes.format_tips(build_priced_snapshot(builder, build_use(2, 3, builder.at)))[0]
    assert tip.endswith(notes.QUOTA_EXPIRY_ADVICE)


def test_miss_at_an_exhausted_quota_is_described_in_dollars(builder):
    snapshot = build_priced_snapshot(builder, build_use(2, 3, builder.at + 60, Evidence.EXHAUSTED))
    (miss,) = snapshot.cache.misses
    assert (miss.cost, phrases.describe_miss_cost(miss, snapshot.unit)) == (0, f"${miss.list_usd:.2f}")
