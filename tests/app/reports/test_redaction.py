"""Tests that Markdown reports and saved screenshots are safe to share."""

import re
import time
from pathlib import Path

import pytest

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.app.demo.session_builder import ToolCall
from ctxlens_tui.app.reports.formats import format_markdown_code, redact_home
from tests.support.commands import run_tui
from tests.support.pane import open_pane
from tests.support.sessions import ResumableSessionBuilder

SCREENSHOTS_DIRECTORY = Path(__file__).parents[3] / "screenshots"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Read /srv/people/ada/notes.md", "Read ~/notes.md"),
        ("/srv/people/adam/notes.md", "/srv/people/adam/notes.md"),
        ("/scratch/ada/a.py", "/scratch/USER/a.py"),
        ("ada", "USER"),
        ("/home/grace/a.py and /Users/alan/b.py", "~/a.py and ~/b.py"),
        ("/home/grace", "~"),
        ("/home/grace/src/home/index.ts", "~/src/home/index.ts"),
        ("/root/.bashrc", "~/.bashrc"),
        ("/var/home/grace/a", "~/a"),
        ("../../home/grace/a", "~/a"),
        (r"C:\Users\Grace Hopper\a.py", r"~\a.py"),
        (r'"C:\\Users\\grace\\a.py"', r'"~\\a.py"'),
        ("c:/users/grace/a.py", "~/a.py"),
        ("/mnt/c/Users/Grace Hopper", "~"),
        (r"\\wsl$\Ubuntu\home\grace\a", r"~\a"),
        ("/home/g.h/.claude/projects/-home-g-h-shop/memory/a.md", "~/.claude/projects/PROJECT/memory/a.md"),
        ("projects/C--Users-grace-shop/a", "projects/PROJECT/a"),
        ("/tmp/claude/-Users-grace/tasks/a", "/tmp/claude/PROJECT/tasks/a"),
        ("projects/-srv-people-ada-shop/a", "projects/PROJECT/a"),
        ("Read src/home/index.ts", "Read src/home/index.ts"),
        ("/api/users/list.ts, /rooted and --by server", "/api/users/list.ts, /rooted and --by server"),
    ],
)
def test_home_directories_are_redacted(monkeypatch, content, expected):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, "/srv/people/ada")
    assert (redact_home(content), format_markdown_code(content).strip()) == (expected, expected)


@pytest.mark.parametrize("user_home", ["/home/grace", "/Users/grace", "C:\\Users\\grace", None])
def test_markdown_reports_redact_home_directory(home, tmp_path, user_home):
    user_home = user_home or str(tmp_path)
    user_name, encoded_home = re.split(r"[/\\]", user_home)[-1], re.sub(r"[^A-Za-z0-9]", "-", user_home)
    session = ResumableSessionBuilder(home, int(time.time()) - 3600, project=f"{user_home}/shop")
    paths = (f"{user_home}/notes.md", f"{user_home}/.claude/projects/{encoded_home}-shop/memory/MEMORY.md")
    session.add_turn(*(ToolCall("Read", {"file_path": path}, 30_000) for path in paths))
    session.add_turn()
    for command in (["report"], ["spend", "--since", "all"], ["spend", "--since", "all", "--by", "file"]):
        markdown = run_tui(*command, "--format", "markdown").replace("\\", "")
        assert "~/notes.md" in markdown
        assert user_name not in markdown
        assert encoded_home not in markdown


def test_session_markdown_redacts_user_name_in_other_paths(home):
    session = ResumableSessionBuilder(home, int(time.time()) - 3600, project="/home/grace/shop")
    session.add_turn(ToolCall("Read", {"file_path": "/scratch/grace/a.py"}, 30_000))
    assert "Read /scratch/USER/a.py" in run_tui("report", "--format", "markdown")


def test_usage_markdown_redacts_user_name_in_project_labels(home):
    for seed, project in enumerate(("/home/grace", "/home/grace/shop", "/Users/alan/shop")):
        ResumableSessionBuilder(home, int(time.time()) - 3600, seed=seed, project=project).add_turn()
    markdown = run_tui("spend", "--since", "all", "--format", "markdown")
    assert "shop" in markdown
    assert "grace" not in markdown
    assert "alan" not in markdown


def test_session_markdown_omits_quotas(home):
    scenarios.build_main_session(home, time.time(), scenarios.create_plan(time.time(), 50))
    assert "5 hours" in run_tui("report", "--format", "text")
    assert "5 hours" not in run_tui("report", "--format", "markdown")


def find_external_references(svg):
    return re.findall(r"https?://|url\((?!#)|href=|@import", svg.replace('xmlns="http://www.w3.org/2000/svg"', ""))


async def test_saved_screenshot_has_no_external_references(shop):
    shop.add_turn()
    async with open_pane(shop.home, shop.id) as pane:
        await pane.wait_until_idle()
        await pane.press_keys("p")
    (screenshot_path,) = Path().glob("*.svg")
    svg = screenshot_path.read_text("utf-8")
    assert "window" in svg
    assert find_external_references(svg) == []


def test_committed_screenshots_have_no_external_references():
    references = [find_external_references(path.read_text("utf-8")) for path in SCREENSHOTS_DIRECTORY.glob("*.svg")]
    assert references
    assert not any(references)
