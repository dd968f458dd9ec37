"""The faults and notes that `doctor` reports."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from ctxlens_tui.app.install.doctor import run_checks
from ctxlens_tui.app.install.installer import install_integration
from tests.support.commands import SHIM_PATH, read_file_tree, run_tui, write_file, write_script
from tests.support.payloads import build_payload
from tests.support.sessions import record_payloads

USER_SETTINGS = ".claude/settings.json"
LOCAL_SETTINGS = "shop/.claude/settings.local.json"
PROJECT_SETTINGS = "shop/.claude/settings.json"
MANAGED_SETTINGS = "managed/managed-settings.json"


def build_settings(command):
    return {"statusLine": {"type": "command", "command": command}}


def set_workspace_trust(tmp_path, is_accepted):
    write_file(tmp_path / ".claude.json", {"projects": {os.getcwd(): {"hasTrustDialogAccepted": is_accepted}}})


def get_messages(home, level):
    return [
        f"{check.message} {check.remedy}"
        for check in run_checks(home, os.getcwd(), time.time())
        if check.level == level
    ]


@pytest.fixture(autouse=True)
def healthy_install(home, tmp_path):
    install_integration(home)
    set_workspace_trust(tmp_path, True)
    record_payloads(home, build_payload(1000), at=time.time() - 300)


def test_healthy_install_passes_without_modifying_files(tmp_path):
    before, output = read_file_tree(tmp_path), run_tui("doctor")
    assert {row.split()[0] for row in output.splitlines()} == {"ok"}
    assert all(expected in output for expected in ("settings.json is in effect", "update was 5m ago", "kB of disk"))
    assert read_file_tree(tmp_path) == before


def test_fault_exits_with_code_1(tmp_path):
    write_file(tmp_path / USER_SETTINGS, {})
    assert "fault  No settings file has a status line.\n       Run `ctxlens-tui install`." in run_tui(
        "doctor", exit_code=1
    )


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        (USER_SETTINGS, build_settings("echo mine"), "does not run ctxlens-statusline. Run `ctxlens-tui install`"),
        (PROJECT_SETTINGS, build_settings("echo mine"), "shop/.claude/settings.json takes precedence"),
        (LOCAL_SETTINGS, build_settings("echo mine"), "install --project"),
        (MANAGED_SETTINGS, build_settings("echo mine"), "your administrator"),
        (LOCAL_SETTINGS, "{,}", "line 1, column 2"),
        (USER_SETTINGS, {"statusLine": {"command": SHIM_PATH}}, "type is not `command`"),
        (PROJECT_SETTINGS, {"disableAllHooks": True}, "disableAllHooks in"),
        (MANAGED_SETTINGS, {"allowManagedHooksOnly": True}, "allowManagedHooksOnly in"),
        (LOCAL_SETTINGS, {"env": {"CLAUDE_CODE_SAFE_MODE": "1"}}, "Safe mode is on"),
        (USER_SETTINGS, build_settings("/gone/ctxlens-statusline"), "no longer exists"),
        (USER_SETTINGS, build_settings(f"{SHIM_PATH} --segments weather"), "no segment weather"),
        (USER_SETTINGS, build_settings(f"{SHIM_PATH} | false"), "fails on sample input: exit code 1"),
        (".local/share/ctxlens-tui/config.toml", "colour = 1", "unknown key `colour`"),
    ],
)
def test_invalid_configuration_reports_one_fault(home, tmp_path, path, content, expected):
    write_file(tmp_path / path, content)
    (fault,) = get_messages(home, "fault")
    assert expected in fault


def test_declined_trust_is_fault_and_unknown_trust_is_note(home, tmp_path):
    set_workspace_trust(tmp_path, False)
    assert "not a trusted workspace" in get_messages(home, "fault")[0]
    write_file(tmp_path / ".claude.json", {})
    assert (get_messages(home, "fault"), "not a trusted workspace" in get_messages(home, "note")[0]) == ([], True)


def test_command_of_untrusted_project_is_not_executed(home, tmp_path):
    set_workspace_trust(tmp_path, False)
    write_file(tmp_path / PROJECT_SETTINGS, build_settings(f"touch {tmp_path}/ran # ctxlens-statusline"))
    get_messages(home, "fault")
    assert not (tmp_path / "ran").exists()


def test_unwritable_data_directory_is_fault(home):
    shutil.rmtree(home.data_directory)
    write_file(home.data_directory, "a file")
    assert "cannot be written" in get_messages(home, "fault")[-1]


def test_full_disk_is_fault(home, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert "is full" in get_messages(home, "fault")[0]


def test_missing_wrapped_command_and_subagent_line_are_notes(home, tmp_path):
    write_file(tmp_path / USER_SETTINGS, build_settings(f"{SHIM_PATH} --wrap /gone/line.sh"))
    wrap_note, subagent_note, _ = get_messages(home, "note")
    assert "/gone/line.sh no longer exists" in wrap_note
    assert "subagentStatusLine does not run" in subagent_note


def test_old_client_is_detected_from_payload_or_version_flag(home, tmp_path, monkeypatch):
    record_payloads(home, build_payload(1000, version="2.1.312"))
    assert get_messages(home, "note") == ["Claude Code 2.1.312 is too old for exact counts. Run `claude update`."]
    shutil.rmtree(Path(home.feeds_directory))
    monkeypatch.setenv("PATH", str(write_script(tmp_path / "bin/claude", "echo '2.1.200 (Claude Code)'").parent))
    payload_note, version_note = get_messages(home, "note")
    assert "No status line update has been" in payload_note
    assert "too old for cache statistics" in version_note


@pytest.mark.parametrize("path", [LOCAL_SETTINGS, "managed/managed-settings.d/10-line.json"])
def test_overriding_status_line_is_found_in_git_root_or_managed_drop_in(home, tmp_path, monkeypatch, path):
    os.mkdir(".git")
    os.mkdir("src")
    monkeypatch.chdir("src")
    write_file(tmp_path / path, build_settings("echo theirs"))
    assert f"{tmp_path / path} takes precedence, and does not run" in get_messages(home, "fault")[0]
