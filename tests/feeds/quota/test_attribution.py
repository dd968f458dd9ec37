"""Attribution on made-up requests and readings, whose true percentages are known."""

import random
from collections import Counter
from math import inf
from statistics import median

import pytest

from ctxlens_tui.app.demo.plan import INPUT_PRICE, WEEK, Plan
from ctxlens_tui.feeds.pricing import Unit
from ctxlens_tui.feeds.quota.attribution import QuotaInput, WeightedRequest, attribute_quotas
from ctxlens_tui.feeds.quota.periods import Reading
from ctxlens_tui.feeds.quota.weights import DEFAULT_READ_WEIGHT, Evidence

START_AT = 1_800_000_000


class History:
    """One login's requests and readings. A request's segment id is the number of its session."""

    def __init__(self, seed=0):
        self.rng, self.at, self.session_count = random.Random(seed), START_AT, 0
        self.input = QuotaInput([], {Unit.FIVE_HOURS: [], Unit.WEEK: []})

    def add_sessions(self, plan, count, *, has_readings=True, external_chance=0.0, noise=0.0, pause_seconds=900):
        """Add `count` sessions of about 2% each. `noise` is the deviation of a request's true weight."""
        for _ in range(count):
            self.at += self.rng.uniform(1, 5) * 3600
            self.session_count, window = self.session_count + 1, 20_000
            session_factor = self.rng.lognormvariate(0, noise / 2)
            for _ in range(self.rng.randint(10, 50)):
                is_pause = self.rng.random() < 0.05
                self.at += pause_seconds if is_pause else 15
                if is_pause and self.rng.random() < external_chance:
                    plan.add_external_use(self.at - 100, self.rng.uniform(1, 4))
                added = self.rng.choice((300, 1000, 8000))
                written, read = (window + added, 0) if is_pause else (added, window)
                factor = session_factor * self.rng.lognormvariate(0, noise)
                self.add_request(plan, written, read, self.rng.choice((50, 1000)), has_readings, factor)
                window += added

    def add_request(self, plan, written, read=0, output=0, has_readings=True, factor=1.0):
        for name, reading in plan.read_quotas(self.at).items() if has_readings else ():
            self.add_reading(Unit(name), reading["used_percentage"], reading["resets_at"])
        plan.add_request(self.session_count, self.at, factor * written, factor * read, factor * output)
        base_weight = INPUT_PRICE * (1.25 * written + 5 * output)
        self.input.requests.append(WeightedRequest(self.at, self.session_count, base_weight, INPUT_PRICE * read))

    def add_reading(self, unit, percent, resets_at):
        self.input.readings[unit].append(Reading(self.at, self.at, percent, resets_at))

    def attribute(self, unit=Unit.WEEK, evidence=None):
        """Return each session's percentage and the external one, and store the attribution."""
        self.attribution, by_session = attribute_quotas([self.input]), Counter()
        scale = self.attribution.scales[unit]
        for request in self.input.requests:
            interval = scale.get_interval(request.at)
            weight = request.compute_weight(scale.read_weight)
            if evidence in (None, interval.evidence):
                by_session[request.segment_id] += weight * interval.factor
        return by_session, sum(use.percent for use in self.attribution.external_uses[unit])


def assert_matches_truth(by_session, truth, tolerance=0.1):
    assert by_session.total() == pytest.approx(truth.total(), rel=0.03)
    for session, percent in truth.most_common(8):
        assert by_session[session] == pytest.approx(percent, rel=tolerance)


@pytest.mark.parametrize("has_five_hours", [True, False])
@pytest.mark.parametrize("read_weight", [0.008, 0.025, 0.1])
@pytest.mark.parametrize("seed", range(3))
def test_sessions_and_read_weight_match_the_truth(seed, read_weight, has_five_hours):
    history, plan = History(seed), Plan(1.5, read_weight, has_five_hours=has_five_hours)
    history.add_sessions(plan, 90)
    by_session, external = history.attribute()
    assert_matches_truth(by_session, plan.percent_by_session)
    assert external == 0
    assert history.attribution.read_weight.typical == pytest.approx(read_weight, rel=0.6)


@pytest.mark.parametrize("seed", range(20))
def test_measured_shares_and_external_use_add_up_to_the_last_reading(seed):
    history, plan = History(seed), Plan(1.5, has_five_hours=seed % 2)
    history.add_sessions(plan, 12, external_chance=0.3, noise=0.5)
    by_session, external = history.attribute(evidence=Evidence.MEASURED)
    assert int(by_session.total() + external + 1e-9) == history.input.readings[Unit.WEEK][-1].percent
    assert min(by_session.values()) >= 0


@pytest.mark.parametrize("has_five_hours", [True, False])
def test_use_during_pauses_is_external(has_five_hours):
    history, plan = History(), Plan(2, has_five_hours=has_five_hours)
    history.add_sessions(plan, 80, external_chance=0.15)
    by_session, external = history.attribute()
    assert by_session.total() == pytest.approx(plan.percent_by_session.total(), rel=0.1)
    assert external == pytest.approx(plan.external_percent, rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_wrong_weights_are_not_taken_for_external_use(seed):
    history, plan = History(seed), Plan(1.5)
    history.add_sessions(plan, 60, noise=0.4)
    by_session, external = history.attribute()
    assert external < 0.02 * by_session.total()
    assert median(abs(by_session[session] / percent - 1) for session, percent in plan.percent_by_session.items()) < 0.05


@pytest.mark.parametrize("shift", [-1, 1])
def test_readings_that_are_one_request_early_or_late_are_not_external(shift):
    history, plan = History(), Plan(0.8)
    history.add_sessions(plan, 30, pause_seconds=30)
    for readings in history.input.readings.values():
        others = readings[shift:] + readings[:shift]
        readings[:] = [
            Reading(own.first_at, own.last_at, other.percent, own.resets_at)
            for own, other in zip(readings, others, strict=True)
            if abs(own.first_at - other.first_at) < 60
        ]
    by_session, external = history.attribute()
    assert external < 0.02 * by_session.total()


def test_large_request_that_its_own_reading_includes_gets_its_percentage():
    history, plan = History(), Plan(1.5)
    history.add_sessions(plan, 10)
    history.at, history.session_count = history.at + 15, 99
    history.add_request(plan, 900_000, has_readings=False)
    for name, reading in plan.read_quotas(history.at).items():
        history.add_reading(Unit(name), reading["used_percentage"], reading["resets_at"])
    history.at, history.session_count = history.at + 15, 100
    history.add_request(plan, 100)
    assert history.attribute(Unit.FIVE_HOURS, Evidence.MEASURED)[0][99] == pytest.approx(12, abs=1)


def test_use_elsewhere_during_light_local_use_is_external():
    history, plan = History(), Plan(1.5)
    history.add_sessions(plan, 20)
    for _ in range(100):
        history.at += 30
        plan.add_external_use(history.at, 0.1)
        history.add_request(plan, 300, 30_000, 50)
    assert history.attribute()[1] == pytest.approx(10, rel=0.15)


def test_scale_follows_a_plan_that_changes_size():
    history, plan = History(), Plan(2)
    history.add_sessions(plan, 40)
    plan.weight_per_point = 1
    history.add_sessions(plan, 40)
    history.add_sessions(plan, 10, has_readings=False)
    by_session, external = history.attribute()
    assert_matches_truth(by_session, plan.percent_by_session)
    assert external < 1


def test_weeks_without_readings_are_estimated():
    history, plan = History(), Plan(1.5)
    history.add_sessions(plan, 10, has_readings=False)
    unread_percent = plan.percent_by_session.total()
    history.at += WEEK
    history.add_sessions(plan, 20)
    estimated, _ = history.attribute(evidence=Evidence.ESTIMATED)
    assert sum(estimated[session] for session in range(1, 11)) == pytest.approx(unread_percent, rel=0.1)
    assert sum(estimated[session] for session in range(11, 31)) < 0.5


def test_use_before_an_early_reset_still_counts():
    history, plan = History(), Plan(1.5)
    history.add_sessions(plan, 15)
    plan.week.percent = 0
    history.add_sessions(plan, 15)
    by_session, external = history.attribute()
    assert_matches_truth(by_session, plan.percent_by_session, tolerance=0.3)
    assert external == 0


def test_late_reading_from_a_concurrent_session_is_not_a_fall():
    history, plan = History(), Plan(1.5)
    history.add_sessions(plan, 10)
    earlier = plan.week.get_reading()["used_percentage"]
    for _ in range(3):
        history.at += 15
        history.add_request(plan, 400_000)
    history.at += 1
    history.add_reading(Unit.WEEK, earlier, plan.week.resets_at)
    history.add_sessions(plan, 2)
    assert_matches_truth(history.attribute()[0], plan.percent_by_session)
    assert all(step.after > step.before for step in history.attribution.periods[Unit.WEEK][0].steps)


def test_requests_at_100_percent_use_none():
    history, plan = History(), Plan(0.15)
    history.add_sessions(plan, 25)
    by_session, external = history.attribute()
    assert by_session.total() + external == pytest.approx(100)
    assert by_session[25] == plan.percent_by_session[25] == 0


def test_request_that_fills_five_hours_counts_in_full_for_the_week():
    history, plan = History(), Plan(1)
    history.add_sessions(plan, 10)
    history.at, history.session_count = history.at + 6 * 3600, 99
    for written in (1000, 4_800_000, 1000, 2_000_000, 1000, 1000):
        history.at += 700
        history.add_request(plan, written)
    by_session, external = history.attribute()
    assert (by_session[99], external) == (pytest.approx(plan.percent_by_session[99], rel=0.05), 0)
    assert history.attribute(Unit.FIVE_HOURS)[0][99] == pytest.approx(100)


def test_each_login_keeps_its_own_meter():
    history, first, second = History(), Plan(1.5), Plan(1.5)
    for plan in (first, second, first):
        history.add_sessions(plan, 10)
    by_session, external = history.attribute()
    assert_matches_truth(by_session, first.percent_by_session + second.percent_by_session, tolerance=0.2)
    assert external == 0
    assert [len(period.spans) for period in history.attribution.periods[Unit.WEEK]] == [1, 2]


def test_level_at_the_first_reading_gives_no_scale():
    history, plan = History(), Plan(100)
    plan.add_external_use(START_AT, 20)
    history.add_sessions(plan, 2)
    attribution = attribute_quotas([history.input])
    assert (attribution.scales, attribution.read_weight) == ({}, DEFAULT_READ_WEIGHT)


@pytest.mark.parametrize("seed", range(10))
def test_arbitrary_readings_give_finite_nonnegative_percentages(seed):
    rng = random.Random(seed)
    for _ in range(20):
        history = History()
        times = [START_AT + rng.choice((0, 1, 50, 700, 20_000, WEEK)) * rng.randint(0, 3) for _ in range(12)]
        history.input.requests += [
            WeightedRequest(at, 1, rng.choice((0, 1e-9, 0.1, 50)), rng.choice((0, 1))) for at in times
        ]
        for readings in history.input.readings.values():
            resets, percent = [START_AT + rng.choice((400, 18_000, 40_000, WEEK, 2 * WEEK)) for _ in range(2)], 0
            for at in sorted(rng.choices(times, k=25)):
                percent = min(100, max(0, percent + rng.choice((0, 1, 1, 1, 3, 40, -1, -50))))
                if (resets_at := rng.choices(resets, (5, 1))[0]) > at:
                    readings.append(Reading(at, at + rng.choice((0, 100, 30_000)), percent, resets_at))
        attribution = attribute_quotas([history.input])
        for unit, scale in attribution.scales.items():
            assert list(scale.start_times) == sorted(set(scale.start_times))
            assert all(0 <= interval.factor < inf for interval in scale.intervals)
            assert all(0 <= use.percent < inf for use in attribution.external_uses[unit])


def test_scale_of_a_few_mistimed_increases_is_their_mean():
    history = History()
    for percent, weight in ((10, 0.06), (16, 0.12), (22, 0.12), (28, 0.06), (46, 0)):  # 100% a unit of weight
        history.at += 15
        history.add_reading(Unit.FIVE_HOURS, percent, START_AT + 18_000)
        history.input.requests.append(WeightedRequest(history.at, 1, weight, 0))
    scale = attribute_quotas([history.input]).scales[Unit.FIVE_HOURS]
    assert scale.get_interval(inf).factor == pytest.approx(100)
