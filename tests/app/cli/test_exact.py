"""Exact counts, with a fake `claude` script. The end-to-end tests use the real client."""

import json
import os
import shutil
import subprocess
import time

import pytest

from ctxlens_tui.app import exact
from tests.support.commands import TUI_PATH, run_report, write_file, write_script
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder, assert_token_totals, load_session
from tests.support.transcripts import format_context_table

CONTEXT_TABLE = format_context_table(
    {"System prompt": "2k", "System tools": "9k", "Memory files": "2.5k", "Autocompact buffer": "21k"}
)


@pytest.fixture
def shop(home):
    session = ResumableSessionBuilder(home, time.time() - 60, project=os.getcwd())
    session.add_turn()
    return session


@pytest.fixture
def fake_claude(tmp_path, monkeypatch):
    """A function that puts a fake `claude` on PATH and returns the path to which it logs its arguments."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    response_path = write_file(tmp_path / "response.json", {"result": CONTEXT_TABLE})

    def install_script(version="2.1.358", body=f"cat {response_path}"):
        write_script(
            tmp_path / "bin/claude",
            f'[ "$1" = --version ] && exec echo {version}\necho "$PWD $*" > {tmp_path}/invocation; {body}',
        )
        return tmp_path / "invocation"

    return install_script


def test_exact_count_corrects_categories_and_limit(shop, fake_claude):
    invocation_log = fake_claude()
    assert (run_report()["counted"], invocation_log.exists()) == ("estimate", False)
    exact_report = run_report("--exact")
    assert exact_report["counted"] == "exact"
    assert exact_report["categories"]["system prompt"] == 2000
    assert exact_report["limit"]["tokens"] == 379_000
    # Print mode loads fewer tools, so its count of them is ignored.
    assert exact_report["categories"]["system tools"] > 15_000
    assert_token_totals(exact_report)
    assert invocation_log.read_text().startswith(
        f"{shop.project} -p /context --resume {shop.id} --fork-session --no-session-pers"
    )
    assert '{"disableAllHooks":true}' in invocation_log.read_text()
    assert run_report()["counted"] == "exact"


@pytest.mark.parametrize(
    ("behaviour", "reason"),
    [
        ({"version": "2.1.312"}, "needs Claude Code 2.1.358"),
        ({"body": "exit 3"}, "code 3"),
        ({"body": ":"}, "no /context table"),
    ],
)
def test_failed_count_keeps_estimate(shop, fake_claude, behaviour, reason):
    invocation_log = fake_claude(**behaviour)
    result = subprocess.run(
        [TUI_PATH, "report", "--exact", "--format", "json"], capture_output=True, text=True, check=True
    )
    assert (json.loads(result.stdout)["counted"], reason in result.stderr) == ("estimate", True)
    assert invocation_log.exists() == ("body" in behaviour)


def test_count_times_out(shop, fake_claude, monkeypatch):
    fake_claude(body="sleep 100")
    monkeypatch.setattr(exact, "COUNT_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(exact.ExactCountError, match="did not respond"):
        exact.ExactCounter(load_session(shop.home, shop.id)).count_tokens()


async def test_r_key_counts_in_background(shop, fake_claude):
    fake_claude()
    async with open_pane(shop.home, shop.id) as pane:
        assert "press r for exact token counts" in await pane.press_keys("5")
        await pane.press_keys("r", "5")
        await pane.wait_for_text("exactly, by Claude Code", "379k")


async def test_foreign_feed_never_runs_claude(shop, fake_claude, tmp_path):
    invocation_log = fake_claude()
    foreign_feed = shutil.copy(shop.home.get_feed_path(shop.id), tmp_path / "theirs.jsonl")
    async with open_pane(shop.home, foreign_feed) as pane:
        await pane.press_keys("r")
        await pane.wait_until(lambda: "only a session recorded on this machine" in str(pane.notifications))
    assert (run_report(foreign_feed, "--exact")["counted"], invocation_log.exists()) == ("estimate", False)
