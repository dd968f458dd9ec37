"""Writes the sessions of a subscriber on a made-up plan, whose true percentages are known."""

import random

from tests.support.sessions import ResumableSessionBuilder, build_bash_call


class SubscriberSessionBuilder(ResumableSessionBuilder):
    """Each response brings the readings of `plan`, which leave that response out. Write sessions in order of time."""

    def __init__(self, paths, at, plan, **options):
        super().__init__(paths, at, **options)
        self.plan = plan


def write_subscriber_session(app_paths, plan, at, seed, turn_count=12, **options):
    """Write a session of varied turns, some after a pause that expires the cache."""
    rng, session = random.Random(seed), SubscriberSessionBuilder(app_paths, at, plan, seed=seed, **options)
    session.add_title(f"Task {seed}")
    for _ in range(turn_count):
        session.at += rng.choice((0, 0, 0, 0, 0, 400))
        calls = [build_bash_call("pytest", rng.choice((100, 300, 6000))) for _ in range(rng.randint(0, 4))]
        session.add_turn(*calls, text_tokens=rng.choice((50, 200, 2000)))
    return session


def write_subscriber_history(app_paths, plan, until, session_count=6, interval_seconds=3 * 3600):
    """Write `session_count` sessions in two projects, the last beginning an hour before `until`, and return them."""
    first_at = until - 3600 - (session_count - 1) * interval_seconds
    return [
        write_subscriber_session(
            app_paths,
            plan,
            first_at + index * interval_seconds,
            index + 1,
            project=("/work/shop", "/work/api")[index % 2],
        )
        for index in range(session_count)
    ]
