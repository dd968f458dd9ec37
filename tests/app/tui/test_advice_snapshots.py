"""Snapshot tests of a recommendation whose setting is overridden by an environment variable."""

import pytest

from tests.app.tui.test_snapshots import assert_matches_snapshot


@pytest.mark.parametrize("size_name", ["narrow", "usual"])
async def test_overridden_recommendation_matches_snapshot(request, monkeypatch, size_name):
    monkeypatch.setenv("CLAUDE_CODE_AUTO_COMPACT_WINDOW", "100k")
    await assert_matches_snapshot(request, f"advice-overridden-{size_name}", "$ a", size_name)
