"""How `install` edits Claude Code's settings, and that `uninstall` reverts it."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctxlens_tui.app.install import plugin, settings_file
from ctxlens_tui.app.install.installer import STATUS_LINE_KEYS, install_integration, uninstall_integration
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import SHIM_PATH, read_file_tree, run_tui, write_file
from tests.support.mutation import JSON_VALUES
from tests.support.payloads import build_payload

USER_STATUS_LINE = {"type": "command", "command": 'echo "it\'s mine" | tr m M', "padding": 2}


@pytest.fixture
def settings_path(home):
    return Path(home.claude_directory, "settings.json")


def read_json(path):
    return json.loads(path.read_text("utf-8-sig"))


def run_status_line(path):
    shell_command, payload_json = read_json(path)["statusLine"]["command"], json.dumps(build_payload(40_000))
    return subprocess.run(
        shell_command, shell=True, input=payload_json, capture_output=True, text=True, check=True
    ).stdout


def test_install_creates_missing_settings_file(settings_path):
    run_tui("install", "--no-plugin")
    assert read_json(settings_path) == {
        "statusLine": {"type": "command", "command": SHIM_PATH},
        "subagentStatusLine": {"type": "command", "command": f"{SHIM_PATH} --subagents"},
    }
    assert "Removed" in run_tui("uninstall")
    assert not read_file_tree(settings_path.parent)
    assert "Not installed" in run_tui("uninstall")


def test_existing_status_line_is_wrapped_with_its_options(settings_path):
    write_file(settings_path, {"model": "opus", "statusLine": USER_STATUS_LINE, "subagentStatusLine": USER_STATUS_LINE})
    run_tui("install")
    assert (read_json(settings_path)["model"], read_json(settings_path)["statusLine"]["padding"]) == ("opus", 2)
    assert run_status_line(settings_path) == "it's Mine\nctx 10% · 40.0k/400k\n"
    subagent_command = read_json(settings_path)["subagentStatusLine"]["command"]
    assert shlex.split(subagent_command) == [SHIM_PATH, "--subagents", "--wrap", USER_STATUS_LINE["command"]]


@pytest.mark.parametrize(
    "content",
    [
        "",
        " \n",
        "{}",
        '\ufeff{\r\n\t"name": "café",\r\n\t"n": 1.50\r\n}\r\n',
        '{"statusLine":null}',
        json.dumps({"statusLine": USER_STATUS_LINE}),
    ],
)
def test_uninstall_after_repeated_install_restores_every_byte(settings_path, content):
    write_file(settings_path, content)
    run_tui("install")
    first_install = settings_path.read_bytes()
    assert "Already installed" in run_tui("install")
    assert settings_path.read_bytes() == first_install
    assert run_status_line(settings_path).endswith("ctx 10% · 40.0k/400k\n")
    run_tui("install", "--segments", "minimal")
    run_tui("uninstall")
    assert read_file_tree(settings_path.parent) == {settings_path: content.encode()}


@given(
    st.dictionaries(st.text(max_size=5), JSON_VALUES, max_size=3),
    st.dictionaries(
        st.sampled_from([*STATUS_LINE_KEYS, *plugin.MEMBER_NAMES]),
        JSON_VALUES
        | st.fixed_dictionaries({"command": st.text()}, optional={"type": JSON_VALUES, "padding": JSON_VALUES}),
    ),
    st.sampled_from([None, 0, 2, "\t"]),
)
def test_install_uninstall_round_trip(other_settings, entries, indent):
    with tempfile.TemporaryDirectory() as directory:
        path = write_file(Path(directory, "settings.json"), json.dumps(other_settings | entries, indent=indent))
        home = AppPaths(directory, directory)
        before = read_file_tree(directory)
        install_integration(home)
        assert all(settings_file.parse_shim_command(read_json(path)[key]["command"]) for key in STATUS_LINE_KEYS)
        uninstall_integration(home)
        shutil.rmtree(home.plugin_directory)
        assert read_file_tree(directory) == before


def test_uninstall_keeps_later_user_changes(settings_path):
    write_file(settings_path, {"statusLine": USER_STATUS_LINE})
    run_tui("install")
    write_file(settings_path, read_json(settings_path) | {"model": "haiku"})
    run_tui("uninstall")
    assert read_json(settings_path) == {"statusLine": USER_STATUS_LINE, "model": "haiku"}


def test_symlink_and_file_mode_are_preserved(settings_path, tmp_path):
    target = write_file(tmp_path / "dotfiles/claude.json", "{}\n", 0o640)
    settings_path.parent.mkdir()
    settings_path.symlink_to(target)
    run_tui("install")
    assert settings_path.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert "statusLine" in read_json(target)
    run_tui("uninstall")
    assert (settings_path.is_symlink(), read_file_tree(target.parent)) == (True, {target: b"{}\n"})


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{\n  "a": 1,\n  // note\n}', "line 3, column 3"),
        ("[]", "not contain a JSON object"),
        (b"\xff\xfe{\0}\0", "not UTF-8"),
    ],
)
def test_invalid_settings_file_is_rejected_unmodified(settings_path, content, expected):
    before = read_file_tree(write_file(settings_path, content).parent)
    assert all(expected in run_tui(action, exit_code=1) for action in ("install", "uninstall"))
    assert read_file_tree(settings_path.parent) == before


def test_paths_with_special_characters_are_quoted(tmp_path):
    directory, bin_directory = tmp_path / "my \"claude\" 'dir'", tmp_path / "it's a \\ $bin"
    bin_directory.mkdir()
    for name in ("ctxlens-tui", settings_file.SHIM_PROGRAM):
        (bin_directory / name).symlink_to(Path(SHIM_PATH).with_name(name))
    env = os.environ | {"CLAUDE_CONFIG_DIR": str(directory)}
    subprocess.run([bin_directory / "ctxlens-tui", "install"], env=env, check=True, capture_output=True)
    assert shlex.split(read_json(directory / "settings.json")["statusLine"]["command"]) == [
        str(bin_directory / settings_file.SHIM_PROGRAM)
    ]
    assert run_status_line(directory / "settings.json") == "ctx 10% · 40.0k/400k\n"


def test_windows_path_uses_forward_slashes(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(settings_file, "IS_WINDOWS", True)
        shell_command = settings_file.build_shim_command(
            r"C:\Program Files\ctxlens-statusline.exe", settings_file.Options([])
        )
    assert shell_command == "C:'/Program Files/ctxlens-statusline.exe'"


def test_project_install_wraps_user_command_without_editing_user_settings(settings_path):
    before = write_file(settings_path, {"statusLine": USER_STATUS_LINE}).read_bytes()
    local_path = Path(".claude/settings.local.json")
    run_tui("install", "--project")
    assert (run_status_line(local_path).startswith("it's Mine"), settings_path.read_bytes()) == (True, before)
    run_tui("uninstall", "--project")
    assert not local_path.exists()


def test_options_persist_across_installs(settings_path):
    run_tui("install", "--segments", "dir,context", "--rows")
    run_tui("install", "--ascii")
    assert run_status_line(settings_path) == "/work/shop | ctx 10% | 40.0k/400k\n"
    assert "--rows" in read_json(settings_path)["subagentStatusLine"]["command"]


def test_unknown_segment_is_rejected(settings_path):
    output = run_tui("install", "--segments", "weather", exit_code=1)
    assert "unknown segment weather. The segments are context, growth" in output
    assert not settings_path.exists()


@pytest.mark.parametrize(
    "program",
    ["/home/a/.cache/uv/archive-v0/x/bin/s", "/home/a/.cache/pipx/1f/bin/s", f"{tempfile.gettempdir()}/v/bin/s"],
)
def test_temporary_environment_is_rejected(program):
    with pytest.raises(settings_file.SetupError, match="temporary environment"):
        settings_file.reject_temporary_environment(program, "/home/a/.claude/settings.json")


def run_git(*arguments):
    return subprocess.run(["git", *arguments], capture_output=True, text=True, check=True).stdout


def test_project_install_writes_ignored_file_at_git_root(monkeypatch):
    run_git("init", "-q")
    before = read_file_tree(".")
    os.mkdir("src")
    with monkeypatch.context() as patched:
        patched.chdir("src")
        run_tui("install", "--project")
    assert (Path(".claude/settings.local.json").exists(), run_git("status", "--porcelain")) == (True, "")
    run_tui("uninstall", "--project")
    assert read_file_tree(".") == before


def test_project_install_rejects_tracked_file():
    run_git("init", "-q")
    local_path = write_file(".claude/settings.local.json", "{}")
    run_git("add", local_path)
    assert ("git rm --cached" in run_tui("install", "--project", exit_code=1), local_path.read_text()) == (True, "{}")


def test_project_uninstall_leaves_no_stale_user_command(settings_path):
    write_file(settings_path, {"statusLine": USER_STATUS_LINE})
    run_tui("install", "--project")
    write_file(settings_path, {"statusLine": USER_STATUS_LINE | {"command": "echo newer"}})
    run_tui("install", "--project", "--ascii")
    run_tui("uninstall", "--project")
    assert read_file_tree(".") == {}


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="chown requires root")
def test_file_owner_is_preserved(settings_path):
    os.chown(write_file(settings_path, "{}"), 1234, 5678)
    run_tui("install")
    assert (settings_path.stat().st_uid, settings_path.stat().st_gid) == (1234, 5678)
