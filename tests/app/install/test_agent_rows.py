"""Moving agent rows between `subagentStatusLine` and the plugin, according to the client's version."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest

from ctxlens_tui.app.install.doctor import run_checks
from ctxlens_tui.app.install.installer import InstallOptions, install_integration, uninstall_integration
from tests.support.commands import SHIM_PATH, run_tui, write_file, write_script

OLD_CLIENT, NEW_CLIENT = "echo '2.1.325 (Claude Code)'", "echo '2.1.326 (Claude Code)'"
SUBAGENT_COMMAND = f"{SHIM_PATH} --subagents"
OWN_SETTINGS = '{\r\n\t"subagentStatusLine": {"type": "command", "command": "echo mine"},\r\n\t"n": 1.50\r\n}'
LOCAL_SETTINGS = Path(".claude/settings.local.json")


@pytest.fixture(autouse=True)
def set_client(home, tmp_path, monkeypatch):
    """Put NEW_CLIENT on PATH as `claude`, and return a function that replaces its script."""
    path = write_script(tmp_path / "bin/claude", NEW_CLIENT)
    monkeypatch.setenv("PATH", f"{path.parent}{os.pathsep}{os.environ['PATH']}")
    return lambda script: write_script(path, script)


@pytest.fixture
def settings_path(home):
    return Path(home.claude_directory, "settings.json")


def read_commands(path):
    settings = json.loads(path.read_text())
    return tuple(settings.get(key, {}).get("command") for key in ("statusLine", "subagentStatusLine"))


def get_subagent_check(home):
    checks = run_checks(home, os.getcwd(), time.time())
    (check,) = (check for check in checks if "subagent" in check.message.replace(os.environ["HOME"], ""))
    return f"{check.level} {check.message} {check.remedy}"


def test_rows_choice_survives_upgrade_and_downgrade(home, settings_path, set_client):
    set_client(OLD_CLIENT)
    install_integration(home, options=InstallOptions(rows=True))
    assert read_commands(settings_path) == (SHIM_PATH, f"{SUBAGENT_COMMAND} --rows")
    set_client(NEW_CLIENT)
    assert "Subagent rows now come from the plugin" in " ".join(install_integration(home))
    assert install_integration(home)[0].startswith("Already installed")
    install_integration(home, options=InstallOptions(ascii_only=True))
    assert read_commands(settings_path) == (f"{SHIM_PATH} --rows --ascii", None)
    set_client(OLD_CLIENT)
    install_integration(home)
    assert read_commands(settings_path) == (f"{SHIM_PATH} --ascii", f"{SUBAGENT_COMMAND} --rows --ascii")
    set_client(NEW_CLIENT)
    install_integration(home, options=InstallOptions(rows=False, ascii_only=False))
    assert read_commands(settings_path) == (SHIM_PATH, None)


@pytest.mark.parametrize("script", [OLD_CLIENT, "echo unknown", f"{NEW_CLIENT}; exit 1"])
def test_old_or_unknown_version_keeps_setting(home, settings_path, set_client, script):
    set_client(script)
    install_integration(home)
    assert read_commands(settings_path) == (SHIM_PATH, SUBAGENT_COMMAND)


def test_no_plugin_keeps_setting_until_plugin_flag(home, settings_path):
    for flag, expected in ((None, None), (False, SUBAGENT_COMMAND), (None, SUBAGENT_COMMAND), (True, None)):
        install_integration(home, options=InstallOptions(plugin=flag))
        assert read_commands(settings_path) == (SHIM_PATH, expected)


@pytest.mark.parametrize("path", [".claude/settings.json", "managed/managed-settings.json"])
def test_disabled_plugin_keeps_setting(home, settings_path, tmp_path, path):
    write_file(tmp_path / path, {"enabledPlugins": {"ctxlens@ctxlens": False}})
    install_integration(home)
    assert read_commands(settings_path) == (SHIM_PATH, SUBAGENT_COMMAND)


@pytest.mark.parametrize("scripts", [[NEW_CLIENT], [OLD_CLIENT, NEW_CLIENT], [NEW_CLIENT, OLD_CLIENT, NEW_CLIENT]])
@pytest.mark.parametrize(
    ("original", "own_command"), [(OWN_SETTINGS, "echo mine"), ('{ "n": 1.50 }', None)], ids=["own", "none"]
)
def test_own_command_is_unwrapped_and_uninstall_restores_every_byte(
    home, settings_path, set_client, scripts, original, own_command
):
    write_file(settings_path, original)
    for script in scripts:
        set_client(script)
        install_integration(home, options=InstallOptions(rows=True))
    assert read_commands(settings_path) == (f"{SHIM_PATH} --rows", own_command)
    uninstall_integration(home)
    assert settings_path.read_bytes() == original.encode()


def test_install_without_backup_is_not_taken_for_original(home, settings_path):
    install_integration(home)
    shutil.rmtree(Path(home.claude_directory, "ctxlens-backups"))
    install_integration(home, options=InstallOptions(rows=True))
    uninstall_integration(home)
    assert json.loads(settings_path.read_text()) == {}


@pytest.mark.parametrize(
    ("key", "command", "reason"),
    [
        ("subagentStatusLine", "ctxlens-statusline --subagents", "you wrote it"),
        ("subagentStatusLine", "ctxlens-statusline --subagents | cat", "you wrote it"),
        ("statusLine", "ctxlens-statusline | cat", "--rows cannot be saved"),
    ],
)
def test_hand_written_shim_command_keeps_setting(home, settings_path, key, command, reason):
    original = write_file(settings_path, {key: {"type": "command", "command": command}}).read_bytes()
    for options in (InstallOptions(rows=True), InstallOptions()):
        assert reason in " ".join(install_integration(home, options=options))
        assert "--subagents" in read_commands(settings_path)[1]
    uninstall_integration(home)
    assert settings_path.read_bytes() == original


def test_project_drops_inherited_command_and_names_remaining_setting(home, settings_path, set_client):
    write_file(settings_path, OWN_SETTINGS)
    set_client(OLD_CLIENT)
    install_integration(home, options=InstallOptions(rows=True))
    install_integration(home, os.getcwd())
    set_client(NEW_CLIENT)
    assert "install --project" in get_subagent_check(home)
    assert "Another settings file still has" in " ".join(install_integration(home, os.getcwd()))
    assert read_commands(LOCAL_SETTINGS) == (f"{SHIM_PATH} --rows", None)
    uninstall_integration(home, os.getcwd())
    assert not LOCAL_SETTINGS.exists()


@pytest.mark.parametrize(
    ("before", "after", "note", "repaired"),
    [
        (OLD_CLIENT, NEW_CLIENT, "2.1.326 warns that", "The plugin records"),
        (NEW_CLIENT, OLD_CLIENT, "this is Claude Code 2.1.325", "subagentStatusLine records"),
        (NEW_CLIENT, "exit 1", "unknown version", "subagentStatusLine records"),
    ],
)
def test_doctor_asks_for_install_after_version_change(home, set_client, before, after, note, repaired):
    set_client(before)
    install_integration(home)
    assert get_subagent_check(home).startswith("ok")
    set_client(after)
    check = get_subagent_check(home)
    assert check.startswith("note") and note in check and check.endswith("Run `ctxlens-tui install`.")
    install_integration(home)
    assert get_subagent_check(home).startswith(f"ok {repaired}")


def test_install_ends_with_next_steps():
    assert "/reload-plugins" in run_tui("install").splitlines()[-1]
    next_steps = run_tui("install", "--no-plugin").partition("Next: ")[2]
    assert "`ctxlens-tui` in another terminal" in next_steps and "/" not in next_steps
