"""`uninstall` removes what `install` added, and nothing else."""

import json
import shutil
import subprocess
from pathlib import Path
from zlib import crc32

import pytest

from ctxlens_tui.app.install.installer import EXCLUDE_RULE, InstallOptions, install_integration, uninstall_integration
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import SHIM_PATH, read_file_tree, write_file

MARKETPLACE = {"extraKnownMarketplaces": {"ctxlens": {"source": {"source": "github", "repo": "me/ctxlens"}}}}
ENABLED, DISABLED = ({"enabledPlugins": {"ctxlens@ctxlens": state}} for state in (True, False))
USER_SHIM = {"statusLine": {"type": "command", "command": "ctxlens-statusline --segments minimal"}}
USER_ENTRIES = [MARKETPLACE | ENABLED, MARKETPLACE | DISABLED, MARKETPLACE, ENABLED, DISABLED, USER_SHIM]
PLUGIN_CHOICES = [[None], [None, None], [False], [False, None], [True], [None, False], [False, True], [True, False]]
LOCAL_FILE = Path(".claude/settings.local.json")


@pytest.fixture
def settings_path(home):
    return Path(home.claude_directory, "settings.json")


def read_json(path):
    return json.loads(path.read_text())


def merge_settings(path, entries):
    write_file(path, read_json(path) | entries)


@pytest.mark.parametrize("plugin_choices", PLUGIN_CHOICES, ids=str)
@pytest.mark.parametrize("entries", USER_ENTRIES)
def test_preexisting_entries_are_restored(home, settings_path, entries, plugin_choices):
    original = write_file(settings_path, entries).read_bytes()
    for choice in plugin_choices:
        install_integration(home, options=InstallOptions(plugin=choice))
    uninstall_integration(home)
    assert read_file_tree(settings_path.parent) == {settings_path: original}


@pytest.mark.parametrize("reinstall", [False, True])
@pytest.mark.parametrize("entries", USER_ENTRIES)
def test_preexisting_entries_are_restored_alongside_later_changes(home, settings_path, entries, reinstall):
    write_file(settings_path, entries)
    install_integration(home)
    merge_settings(settings_path, {"model": "haiku"})
    if reinstall:
        install_integration(home, options=InstallOptions(ascii_only=True))
    uninstall_integration(home)
    assert read_json(settings_path) == entries | {"model": "haiku"}


def test_no_plugin_keeps_user_plugin_entries(home, settings_path):
    write_file(settings_path, MARKETPLACE | ENABLED)
    install_integration(home, options=InstallOptions(plugin=False))
    assert read_json(settings_path).items() >= (MARKETPLACE | ENABLED).items()


@pytest.mark.parametrize(
    ("original", "plugin", "change"),
    [({}, None, MARKETPLACE | ENABLED), ({}, False, DISABLED), (MARKETPLACE | ENABLED, None, DISABLED)],
)
def test_plugin_entries_changed_by_user_are_kept(home, settings_path, original, plugin, change):
    write_file(settings_path, original)
    install_integration(home, options=InstallOptions(plugin=plugin))
    merge_settings(settings_path, change)
    uninstall_integration(home)
    assert read_json(settings_path) == original | change


@pytest.mark.parametrize("entries", [MARKETPLACE | ENABLED, DISABLED])
def test_uninstall_without_install_removes_nothing(home, settings_path, entries):
    write_file(settings_path, entries)
    assert ("Not installed" in uninstall_integration(home)[0], read_json(settings_path)) == (True, entries)


def test_restored_shim_is_reported_and_removed_by_second_uninstall(home, settings_path):
    write_file(settings_path, USER_SHIM)
    install_integration(home)
    assert "Uninstall again" in uninstall_integration(home)[-1]
    uninstall_integration(home)
    assert read_json(settings_path) == {}


@pytest.mark.parametrize("reinstall", [False, True])
def test_uninstall_without_backup(home, settings_path, reinstall):
    write_file(settings_path, {"model": "opus"})
    install_integration(home)
    shutil.rmtree(Path(home.claude_directory, "ctxlens-backups"))
    if reinstall:
        install_integration(home, options=InstallOptions(ascii_only=True))
    uninstall_integration(home)
    assert read_json(settings_path) == {"model": "opus"}


def test_uninstall_with_different_data_directory(home, settings_path, tmp_path):
    install_integration(AppPaths(str(tmp_path / "data"), home.claude_directory))
    uninstall_integration(home)
    assert not settings_path.exists()


@pytest.mark.parametrize(("suffix", "backup"), [("", '{ "model":"opus" }'), (".absent", "")])
def test_backup_from_previous_release_is_restored(home, settings_path, suffix, backup):
    installed = {
        "statusLine": {"type": "command", "command": SHIM_PATH},
        "subagentStatusLine": {"type": "command", "command": f"{SHIM_PATH} --subagents"},
        "extraKnownMarketplaces": {"ctxlens": {"source": {"source": "directory", "path": home.plugin_directory}}},
    }
    write_file(settings_path, json.loads(backup or "{}") | installed | ENABLED)
    write_file(
        Path(home.claude_directory, "ctxlens-backups", f"{crc32(bytes(settings_path)):08x}-settings.json{suffix}"),
        backup,
    )
    uninstall_integration(home)
    assert read_file_tree(home.claude_directory) == ({settings_path: backup.encode()} if backup else {})


def run_git(*arguments):
    command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def has_exclude_rule():
    return EXCLUDE_RULE in Path(".git/info/exclude").read_bytes()


@pytest.fixture
def project():
    run_git("init", "-q")
    run_git("commit", "-q", "--allow-empty", "-m", "Start")
    return str(Path.cwd())


@pytest.mark.parametrize("file_existed", [False, True])
def test_exclude_rule_is_kept_while_local_file_exists(home, project, file_existed):
    if file_existed:
        write_file(LOCAL_FILE, {"model": "opus"})
    install_integration(home, project)
    merge_settings(LOCAL_FILE, {"env": {"API_TOKEN": "hunter2"}})
    assert "Git still ignores" in uninstall_integration(home, project)[-1]
    assert run_git("status", "--porcelain") == ""
    LOCAL_FILE.unlink()
    uninstall_integration(home, project)
    assert not has_exclude_rule()


@pytest.mark.parametrize("directory", ["../feature", "../feature/api", "api"])
def test_exclude_rule_is_kept_for_file_in_any_worktree(home, project, directory):
    run_git("worktree", "add", "-q", "../feature")
    install_integration(home, project)
    write_file(directory / LOCAL_FILE, {"env": {"API_TOKEN": "hunter2"}})
    uninstall_integration(home, project)
    assert (LOCAL_FILE.exists(), run_git("-C", directory, "status", "--porcelain")) == (False, "")


def test_exclude_rule_is_removed_when_no_worktree_needs_it(home, project):
    for name in ("../feature", "../deleted"):
        run_git("worktree", "add", "-q", name)
    shutil.rmtree("../deleted")
    install_integration(home, project)
    assert has_exclude_rule()
    uninstall_integration(home, project)
    assert not has_exclude_rule()
