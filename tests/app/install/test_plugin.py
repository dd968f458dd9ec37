"""Installing, disabling and diagnosing the plugin."""

import json
import shutil
from pathlib import Path

import pytest

from ctxlens_tui.app.install import plugin
from tests.support.commands import HOOK_PATH, run_tui, write_file

OTHER_PLUGIN_SETTINGS = '{\r\n\t"enabledPlugins": {"other@shop": true},\r\n\t"extraKnownMarketplaces": {}\r\n}'


@pytest.fixture
def settings_path(home):
    return Path(home.claude_directory, "settings.json")


def read_enabled_plugins(settings_path):
    return json.loads(settings_path.read_text()).get("enabledPlugins", {})


@pytest.mark.parametrize(
    "original", [OTHER_PLUGIN_SETTINGS, '{"enabledPlugins": null}', "{}"], ids=["others", "null", "empty"]
)
def test_install_enables_plugin_and_uninstall_restores_settings(home, settings_path, original):
    write_file(settings_path, original)
    run_tui("install")
    assert plugin.get_directory(json.loads(settings_path.read_text())) == home.plugin_directory
    assert read_enabled_plugins(settings_path)["ctxlens@ctxlens"] is True
    assert HOOK_PATH.replace("\\", "\\\\") in Path(home.plugin_directory, plugin.MODULE_PATH).read_text()
    run_tui("uninstall")
    assert settings_path.read_bytes() == original.encode()


def test_uninstall_keeps_plugins_added_later(settings_path):
    run_tui("install")
    write_file(
        settings_path, settings_path.read_text().replace('"ctxlens@ctxlens"', '"other@shop": true, "ctxlens@ctxlens"')
    )
    run_tui("uninstall")
    assert json.loads(settings_path.read_text()) == {"enabledPlugins": {"other@shop": True}}


def test_no_plugin_persists_until_plugin_flag(home, settings_path):
    run_tui("install", "--no-plugin")
    assert not Path(home.data_directory).exists()
    assert "`--plugin` adds it" in run_tui("install", "--segments", "minimal")
    assert read_enabled_plugins(settings_path) == {}
    run_tui("install", "--plugin")
    assert "is not installed" not in run_tui("install")
    run_tui("install", "--no-plugin")
    assert set(json.loads(settings_path.read_text())) == {"statusLine", "subagentStatusLine"}


def test_reinstall_keeps_disabled_plugin_disabled(settings_path):
    run_tui("install")
    write_file(settings_path, settings_path.read_text().replace('@ctxlens": true', '@ctxlens": false'))
    run_tui("install")
    assert read_enabled_plugins(settings_path) == {"ctxlens@ctxlens": False}
    assert "The plugin is not enabled" in run_tui("doctor")


def test_doctor_reports_broken_plugin_and_reinstall_repairs_it(home):
    run_tui("install")
    assert "records a sample turn" in run_tui("doctor")
    module_path = Path(home.plugin_directory, plugin.MODULE_PATH)
    write_file(module_path, module_path.read_text() + "// older")
    assert "is from another installation" in run_tui("doctor")
    write_file(module_path, module_path.read_text().replace("ctxlens-hook", "gone"))
    assert "no longer exists" in run_tui("doctor", exit_code=1)
    shutil.rmtree(home.plugin_directory)
    assert "files are missing" in run_tui("doctor", exit_code=1)
    run_tui("install")
    assert "records a sample turn" in run_tui("doctor")
