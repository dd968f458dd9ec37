"""Tests input that arrives faster than the pane handles it."""

import random
import threading
import time

import pytest
from rich.style import Style
from textual import events

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.app.tui import running_tracker
from ctxlens_tui.app.tui.screens import browser, usage_tree
from ctxlens_tui.feeds.index.lookup import resolve_session
from tests.support.pane import open_pane

WIDTH, HEIGHT = 100, 30
SCREEN_KEYS = ["enter", "enter", "escape", "s", "dollar_sign", "question_mark", "ctrl+p"]
OTHER_KEYS = ["down", "up", "left", "right", "tab", "slash", "2", "3", "4", "6", "a", "o", "t", "c", "f", "space"]
POINT_OUTSIDE_PALETTE = (1, HEIGHT - 3)


@pytest.fixture
async def pane(home):
    now = time.time()
    session = scenarios.build_current_sessions(home, now)
    scenarios.build_recent_sessions(home, now, scenarios.create_plan(now))
    async with open_pane(home, session.id, (WIDTH, HEIGHT)) as pane:
        await pane.wait_until_idle()
        yield pane


def send_burst(pane, *inputs):
    """Queue key names and (x, y) clicks as the terminal driver does, without waiting for any to be handled."""
    for entry in inputs:
        if isinstance(entry, str):
            pane.app.post_message(events.Key(entry, entry if len(entry) == 1 else None))
        else:
            for event_type in (events.MouseDown, events.MouseUp):
                pane.app.post_message(event_type(None, *entry, 0, 0, 1, False, False, False, *entry))


def get_screen_names(pane):
    return [type(screen).__name__ for screen in pane.app.screen_stack]


async def wait_for_workers(pane):
    """Wait until the pane is idle and no worker is opening a session."""
    await pane.wait_until_idle()
    await pane.wait_until(lambda: not any(worker.group == "open" for worker in pane.app.workers))
    await pane.wait_until_idle()


async def open_browser(pane):
    await pane.press_keys("s")
    await pane.wait_until(lambda: pane.app.screen.summaries and not pane.app.screen.progress)


async def select_spend_leaf(pane):
    await pane.press_keys("dollar_sign")
    await pane.wait_until(lambda: "by kind" in pane.text and not pane.app.screen.status_text)
    while pane.app.focused.selected.leaf is None:
        await pane.press_keys("enter", "down")


def block_resolve(monkeypatch, module):
    """Block the session lookups of `module` until the returned event is set."""
    released = threading.Event()

    def resolve_when_released(*args, **kwargs):
        assert released.wait(20)
        return resolve_session(*args, **kwargs)

    monkeypatch.setattr(module, resolve_session.__name__, resolve_when_released)
    return released


@pytest.mark.parametrize(
    ("module", "prepare", "close_key"),
    [(browser, open_browser, "escape"), (usage_tree, select_spend_leaf, "dollar_sign")],
)
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["enter", "enter"], ["DashboardScreen"]),
        (["enter", "close"], ["DashboardScreen"]),
        (["enter", "close", "s"], ["DashboardScreen", "BrowserScreen"]),
        (["enter", "close", "question_mark"], ["DashboardScreen", "HelpScreen"]),
    ],
)
async def test_slow_open_closes_only_its_own_screen(pane, monkeypatch, module, prepare, close_key, keys, expected):
    await prepare(pane)
    released = block_resolve(monkeypatch, module)
    await pane.press_keys(*(close_key if key == "close" else key for key in keys))
    released.set()
    await pane.pilot.pause(0.3)  # the worker of a removed screen cannot be awaited
    await wait_for_workers(pane)
    assert get_screen_names(pane) == expected


async def test_covered_screen_closes_when_uncovered(pane, monkeypatch):
    await open_browser(pane)
    released = block_resolve(monkeypatch, browser)
    await pane.press_keys("enter", "question_mark")
    released.set()
    await wait_for_workers(pane)
    assert get_screen_names(pane)[-1] == "HelpScreen"
    await pane.press_keys("escape")
    assert get_screen_names(pane) == ["DashboardScreen"]


@pytest.mark.parametrize("keys", [[], ["question_mark"]])
async def test_double_click_outside_palette_closes_only_palette(pane, keys):
    await pane.press_keys(*keys)
    expected = get_screen_names(pane)
    await pane.press_keys("ctrl+p")
    send_burst(pane, POINT_OUTSIDE_PALETTE, POINT_OUTSIDE_PALETTE)
    await wait_for_workers(pane)
    assert get_screen_names(pane) == expected


async def test_palette_command_runs_once(pane, monkeypatch):
    calls = []
    monkeypatch.setattr(pane.app, "action_save_screenshot", lambda: calls.append("save"))
    await pane.press_keys("ctrl+p", *"picture")
    await pane.wait_until(lambda: "Save a picture" in pane.text and "Quit" not in pane.text)
    send_burst(pane, "enter", "enter", "enter")
    await pane.wait_until(lambda: calls)
    await wait_for_workers(pane)
    assert (calls, get_screen_names(pane)) == (["save"], ["DashboardScreen"])


async def test_click_on_removed_palette_option_is_ignored(pane):
    await pane.press_keys("ctrl+p")
    await pane.wait_for_text("Cache usage of every request")
    option_list = pane.app.screen.query_one("CommandList")
    click = events.Click(option_list, 2, 1, 0, 0, 1, False, False, False, style=Style(meta={"option": 0}))
    option_list.clear_options()
    option_list.post_message(click)
    await wait_for_workers(pane)
    assert pane.app.return_code is None


async def test_click_on_removed_search_box_is_ignored(pane):
    await pane.press_keys("slash", "a")
    search_box = pane.app.focused
    position = search_box.region.offset
    with pane.app.batch_update():  # defers the layout
        await search_box.remove()
        await pane.app.on_event(events.MouseDown(None, *position, 0, 0, 1, False, False, False, *position))
    await wait_for_workers(pane)
    assert not pane.app.screen.query("SearchBox")


async def test_removed_search_box_cannot_take_focus(pane):
    await pane.press_keys("slash")
    search_box = pane.app.focused
    await pane.press_keys("enter")
    pane.app.screen.set_focus(search_box)
    assert pane.app.focused is not search_box


@pytest.mark.parametrize(("key", "expected"), [("enter", "DetailScreen"), ("s", "BrowserScreen")])
async def test_slow_detail_opens_once_and_only_over_dashboard(pane, key, expected):
    await pane.press_keys("3")
    released = threading.Event()
    pane.app.session_worker.inspect_entry(lambda _: released.wait(20))
    await pane.pilot.press("enter", key)
    released.set()
    await wait_for_workers(pane)
    assert get_screen_names(pane) == ["DashboardScreen", expected]


async def test_double_enter_opens_subagent_once(pane):
    await pane.press_keys("4")
    send_burst(pane, "enter", "enter")
    await pane.wait_until(lambda: pane.snapshot.parent_id)
    await wait_for_workers(pane)
    await pane.press_keys("escape")
    assert not pane.snapshot.parent_id


async def test_tick_during_shutdown_does_not_raise(shop):
    shop.add_turn()
    async with open_pane(shop.home, shop.id, clock=lambda: shop.at + 1) as pane:
        await pane.wait_until_idle()
    assert pane.app.screen_stack == []
    shop.at += 5  # the cache's countdown has advanced
    pane.app._update_countdown()
    pane.app.redraw_screen()


def generate_burst(rng):
    inputs = []
    for _ in range(rng.randint(2, 6)):
        click = (rng.randrange(WIDTH), rng.choice([rng.randrange(HEIGHT), HEIGHT - 1]))
        entry = rng.choice([rng.choice(SCREEN_KEYS), rng.choice(SCREEN_KEYS), rng.choice(OTHER_KEYS), click])
        inputs += [entry] * rng.choice([1, 1, 2, 3])
    return inputs


@pytest.mark.parametrize("seed", range(4))
async def test_random_bursts_leave_valid_screen_stack(pane, monkeypatch, seed):
    for action in ("quit", "count_tokens", "save_screenshot"):  # reachable by a click on the key bar or the palette
        monkeypatch.setattr(pane.app, f"action_{action}", lambda: None)
    monkeypatch.setattr(running_tracker, "jump_to_pane", lambda *_: None)
    rng = random.Random(seed)
    for _ in range(30):
        burst = generate_burst(rng)
        send_burst(pane, *burst)
        await wait_for_workers(pane)
        stack = get_screen_names(pane)
        assert pane.app.return_code is None, burst
        assert (stack[0], len(set(stack))) == ("DashboardScreen", len(stack)), burst
        assert all(len(screen.query("SearchBox")) <= 1 for screen in pane.app.screen_stack), burst
        assert sum(view.display for view in pane.app.dashboard.query("PanelLayout")) == 1, burst
