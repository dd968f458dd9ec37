"""Navigation between past requests."""

from ctxlens_tui.feeds.analysis.cursor import move_cursor
from tests.support.sessions import (
    build_bash_call,
    generate_varied_turns,
    load_session,
)


def test_cursor_moves_to_each_kind_of_stop(shop):
    list(generate_varied_turns(shop))
    requests = load_session(shop.home, shop.id).timeline.requests
    assert [move_cursor(requests, None, stop, -1) for stop in ("request", "turn", "miss", "compaction")] == [
        34,
        32,
        27,
        21,
    ]
    assert [move_cursor(requests, 0, stop, 1) for stop in ("request", "turn", "miss", "biggest", "end")] == [
        1,
        2,
        9,
        35,
        None,
    ]
    assert (
        move_cursor(requests, 32, "turn", 1),
        move_cursor(requests, 0, "turn", -1),
        move_cursor(requests, 20, "start", 1),
    ) == (
        None,
        0,
        0,
    )


def test_cursor_finds_largest_turn_when_it_is_first(shop):
    shop.add_turn(build_bash_call("ls", 90_000))
    shop.add_turn(build_bash_call("ls", 5000))
    assert move_cursor(load_session(shop.home, shop.id).timeline.requests, None, "biggest", 1) == 1
