"""Snapshot tests of each view's text and styles. To update them: pytest tests/app/tui --update-snapshots"""

from pathlib import Path

import pytest

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import write_file
from tests.support.pane import open_pane

NOW = 1_790_000_000
SIZES = {"narrow": (40, 15), "usual": (64, 36), "strip": (200, 12), "wide": (140, 40)}
KEYS_BY_VIEW = {
    "lens": "1",
    "contents": "2",
    "cache": "3",
    "agents": "4",
    "details": "5",
    "turns": "6",
    "item": "2 down enter",
    "miss": "3 enter",
    "subagent": "4 down enter",
    "past": "b",
    "help": "?",
    "sessions": "s",
    "limits": "l",
    "spend": "$ down enter",
    "advice": "$ a",
}
ALL_SIZE_VIEWS = ("lens", "contents", "cache", "turns", "spend")
SNAPSHOT_CASES = [
    (view, size_name)
    for view in KEYS_BY_VIEW
    for size_name in SIZES
    if view in ALL_SIZE_VIEWS or size_name in ("narrow", "usual")
]


async def assert_matches_snapshot(
    request, name, keys, size_name="usual", *, theme="textual-dark", elapsed_seconds=0, is_subscriber=True
):
    """Assert that the screen after pressing the space-separated `keys` equals snapshots/`name`.txt."""
    home = AppPaths("data", "claude")  # relative, because the details view displays these paths
    write_file(home.config_path, f'theme = "{theme}"')
    session = (scenarios.build_current_sessions if is_subscriber else scenarios.build_main_session)(home, NOW)
    if keys[0] in "sl$":
        scenarios.build_recent_sessions(home, NOW, scenarios.create_plan(NOW) if is_subscriber else None)
    async with open_pane(home, session.id, SIZES[size_name], lambda: NOW + elapsed_seconds) as pane:
        await pane.wait_until_idle()
        await pane.wait_for_quota_use()
        for key in keys.split():
            await pane.press_keys(key)
            await pane.wait_until(lambda: "reading" not in pane.text.partition("\n")[0])
        actual = await pane.wait_until_idle() + pane.style_map
    snapshot_path = Path(__file__).with_name("snapshots") / f"{name}.txt"
    if request.config.getoption("--update-snapshots"):
        snapshot_path.write_text(actual, "utf-8")
    assert actual == snapshot_path.read_text("utf-8")


@pytest.mark.parametrize(("view", "size_name"), SNAPSHOT_CASES)
async def test_view_matches_snapshot(request, view, size_name):
    await assert_matches_snapshot(request, f"{view}-{size_name}", KEYS_BY_VIEW[view], size_name)


@pytest.mark.parametrize("view", ["lens", "contents", "cache", "turns", "sessions", "spend", "advice"])
async def test_api_user_view_matches_snapshot(request, view):
    await assert_matches_snapshot(request, f"{view}-dollars", KEYS_BY_VIEW[view], is_subscriber=False)


@pytest.mark.parametrize("theme", ["textual-light", "ansi-dark"])
async def test_theme_matches_snapshot(request, theme):
    await assert_matches_snapshot(request, f"lens-{theme}", "1", theme=theme)


async def test_no_colour_matches_snapshot(request, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    await assert_matches_snapshot(request, "lens-no-colour", "1")


async def test_ended_session_matches_snapshot(request):
    await assert_matches_snapshot(request, "lens-ended", "1", elapsed_seconds=86_400)
