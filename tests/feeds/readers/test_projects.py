"""Sessions are grouped into projects by their repository."""

import json
import os
import shutil
from pathlib import Path

import pytest

from ctxlens_tui.feeds.analysis.usage_tree import TreeGrouping, UsageTree
from ctxlens_tui.feeds.cost.period import ALL_TIME
from ctxlens_tui.feeds.readers.environment import label_paths
from ctxlens_tui.feeds.storage.paths import find_repository
from tests.support.commands import run_report, run_sessions, run_shim, run_spend, run_tui, write_file
from tests.support.payloads import build_payload
from tests.support.sessions import load_usage_report, load_usage_rows, query_usage
from tests.support.transcripts import Transcript, build_tool_use_block, compute_list_price


def write_session(home, directory, session_id="one", used=20_000):
    transcript = Transcript(home, session_id=session_id)
    transcript.extra_fields = {"cwd": str(directory)}
    transcript.add_turn(used)
    return transcript


@pytest.mark.parametrize(
    ("files", "directory", "repository", "subdirectory"),
    [
        ({"shop/.git/HEAD": ""}, "shop/web/removed", "shop", "web/removed"),
        ({"shop/.git/HEAD": ""}, "shop/.claude/worktrees/removed/web", "shop", "web"),
        ({"fix/.git": "gitdir: ../shop/.git/worktrees/fix\n"}, "fix/web", "shop", "web"),
        ({"shop/main/.git": "gitdir: ../.bare/worktrees/main"}, "shop/main", "shop", ""),
        ({"shop/.bare/HEAD": ""}, "shop/removed", "shop", "removed"),
        ({"main/.git": "gitdir: ../shop.git/worktrees/main"}, "main", "shop.git", ""),
        ({"shop/lib/.git": "gitdir: ../.git/modules/lib"}, "shop/lib", "shop/lib", ""),
        ({".git/HEAD": ""}, "notes", "notes", ""),
    ],
    ids=["subdirectory", "own worktree", "worktree", "bare", "bare, removed", "bare beside", "submodule", "dotfiles"],
)
def test_find_repository(tmp_path, files, directory, repository, subdirectory):
    for name, content in files.items():
        write_file(tmp_path / name, content)
    assert find_repository(str(tmp_path / directory)) == (str(tmp_path / repository), subdirectory)


def test_equivalent_windows_paths_are_one_project(home):
    for index, directory in enumerate(("c:\\work\\shop", "C:\\work\\shop\\", "C:/work/shop")):
        write_session(home, directory, f"{index}-session")
    assert {name: row.sessions for name, row in load_usage_rows(home, "project").items()} == {"C:\\work\\shop": 3}
    assert run_spend("--project", "c:\\work\\shop")["sessions"] == 3


def test_files_in_subdirectory_retain_their_path(home, tmp_path):
    write_file(tmp_path / "shop/.git/HEAD", "")
    transcript = write_session(home, tmp_path / "shop/web")
    transcript.add_response(21_000, build_tool_use_block("r", "Read", file_path=str(tmp_path / "shop/web/a.py")))
    assert str(tmp_path / "shop/web/a.py") in load_usage_rows(home, "file")
    assert [run_spend("--project", project)["sessions"] for project in (".", "shop", "web", "./docs")] == [1] * 4


def test_removed_worktree_is_resolved_from_transcript(home):
    transcript = write_session(home, "/work/shop-fix")
    transcript.add_raw_row(
        type="worktree-state", worktreeSession={"originalCwd": "/work/shop", "worktreePath": "/work/shop-fix"}
    )
    assert list(load_usage_rows(home, "project")) == ["/work/shop"]


@pytest.mark.parametrize("has_transcript", [True, False])
def test_removed_worktree_is_resolved_from_feed(home, tmp_path, has_transcript):
    worktree = write_file(tmp_path / "fix/.git", "gitdir: /work/shop/.git/worktrees/fix").parent
    transcript = write_session(home, worktree)
    status_payload = build_payload(20_000, session_id="one", cwd=str(worktree), cost={"total_cost_usd": 1})
    run_shim(status_payload | {"transcript_path": str(transcript.path)})
    shutil.rmtree(worktree)
    if not has_transcript:
        transcript.path.unlink()
    assert list(load_usage_rows(home, "project")) == ["/work/shop"]


def test_cd_reassigns_only_later_requests(home):
    transcript = write_session(home, "/work/shop")
    transcript.add_raw_row(type="relocated", relocatedCwd="/work/billing")
    transcript.add_turn(50_000)
    expected = {"/work/shop": compute_list_price(20_000), "/work/billing": compute_list_price(50_000, 19_997)}
    assert {name: row.usd for name, row in load_usage_rows(home, "project").items()} == pytest.approx(expected)
    for project, usd in expected.items():
        queries = query_usage(home, ALL_TIME, project)
        history = queries.load_history()
        assert (queries.report.usd, history.actual_usd, history.request_count) == pytest.approx((usd, usd, 1))
    assert [run_report("--turn", 1)["project"], run_report()["project"]] == list(expected)
    assert list(run_sessions("--project", "shop")) == ["one"]


def test_label_paths_uses_shortest_unique_suffix():
    paths = ["/work/acme/api", "/work/globex/api", "/old/acme/api", "C:\\work\\shop", "/api", ""]
    expected = ["work/acme/api", "globex/api", "old/acme/api", "shop", "/api", ""]
    assert list(label_paths(paths).values()) == expected


def test_projects_with_same_name_have_distinct_labels(home):
    write_session(home, "/work/acme/api", "one")
    write_session(home, "/work/globex/api", "two", 10_000)
    for arguments in (["spend", "--since", "all", "--by", "project"], ["sessions"]):
        output = run_tui(*arguments)
        assert "acme/api" in output and "globex/api" in output
    assert [row.label for row in UsageTree(load_usage_report(home), TreeGrouping.PROJECT).iter_rows(frozenset())] == [
        "acme/api",
        "globex/api",
    ]
    assert run_spend("--project", "acme/api")["usd"] == pytest.approx(compute_list_price(20_000))
    assert (
        "--project matches acme/api, globex/api. Give a path to select one." in run_spend("--project", "api")["notes"]
    )
    assert "several projects" in run_tui("advise", "--project", "api", exit_code=1)


def test_sessions_with_same_name_have_distinct_labels(home):
    for session_id in ("11111111", "22222222"):
        write_session(home, "/work/shop", session_id)
    overview = run_tui("spend", "--since", "all")
    assert "11111111 · shop" in overview and "22222222 · shop" in overview
    tree_rows = list(UsageTree(load_usage_report(home), TreeGrouping.PROJECT).iter_rows(frozenset({("shop",)})))
    assert sorted(row.label[:8] for row in tree_rows[1:]) == ["11111111", "22222222"]


def test_advice_for_bare_repository_targets_worktree_settings(home, tmp_path):
    worktree = write_file(tmp_path / "bare/main/.git", "gitdir: ../.bare/worktrees/main").parent
    write_session(home, worktree)
    advice = json.loads(run_tui("advise", "--since", "all", "--project", "bare", "--format", "json"))
    assert Path(advice["settings_file"]) == worktree / ".claude/settings.local.json"


def test_advice_for_network_project_never_targets_user_settings(home):
    write_session(home, "//server/share/shop")
    assert "network path" in run_tui("advise", "--since", "all", "--project", "shop", exit_code=1)
    assert not os.path.exists(os.path.join(home.claude_directory, "settings.json"))
