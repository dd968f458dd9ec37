"""Tests of the background process that updates digests and the index."""

import os
import threading

from ctxlens_tui.app.plugin import catch_up
from tests.support.commands import run_hook, run_report, wait_until
from tests.support.sessions import open_index


def test_catch_up_saves_digest_of_unopened_session(shop):
    shop.add_turn(shop.build_read_call("a.py", 9000))
    assert run_hook("catch-up") == ""
    wait_until(
        lambda: (
            os.path.exists(shop.home.get_digest_path(shop.id))
            and not open_index(shop.home).scan_sessions(with_usage=True)
        )
    )
    os.unlink(shop.transcript)
    assert run_report()["kinds"]["files read"] == 9000


def test_concurrent_updates_run_one_queue_one_and_skip_the_rest(home, monkeypatch):
    release_event = threading.Event()
    release_states = []  # whether release_event was set when each update started

    def run_blocking_update(app_paths):
        release_states.append(release_event.is_set())
        release_event.wait(20)

    monkeypatch.setattr(catch_up, "START_DELAY_SECONDS", 0)
    monkeypatch.setattr(catch_up, "run_update", run_blocking_update)
    threads = [threading.Thread(target=catch_up.run_exclusively, args=[home]) for _ in range(5)]
    threads[0].start()
    wait_until(lambda: release_states)
    for thread in threads[1:]:
        thread.start()
    wait_until(lambda: sum(thread.is_alive() for thread in threads) == 2)
    release_event.set()
    for thread in threads:
        thread.join()
    assert release_states == [False, True]
