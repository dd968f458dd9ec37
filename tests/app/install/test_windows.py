"""Windows quoting and file locks. Commands run in bash, and in PowerShell if it is installed."""

import os
import shutil
import subprocess
import threading

import pytest

from ctxlens_tui.app.install import settings_file
from ctxlens_tui.app.shim.main import Options
from ctxlens_tui.feeds.storage import files
from tests.support.commands import write_file, write_script

SHELLS = {"bash": shutil.which("bash"), "PowerShell": shutil.which("pwsh")}
WRAPPED_COMMAND = "my line 'a b' $HOME; x"


@pytest.mark.skipif(os.name == "nt", reason="the fake shim is a shell script")
@pytest.mark.parametrize("shell", SHELLS)
@pytest.mark.parametrize("directory", ["plain", "Ana Lú", "Zoë", "O'Neil (work) $x & ’co"])
def test_installed_command_runs_in_bash_and_powershell(tmp_path, monkeypatch, shell, directory):
    if not SHELLS[shell]:
        pytest.skip(f"needs {shell}")
    monkeypatch.setattr(settings_file, "IS_WINDOWS", True)
    program = write_script(tmp_path / directory / settings_file.SHIM_PROGRAM, 'printf "%s\\n" "$@"')
    options = Options(["--ascii", "--segments", "git,/,default", "--wrap", WRAPPED_COMMAND])
    shell_command = settings_file.build_shim_command(str(program), options)
    env = os.environ | {"DOTNET_SYSTEM_GLOBALIZATION_INVARIANT": "1", "POWERSHELL_TELEMETRY_OPTOUT": "1"}
    result = subprocess.run([SHELLS[shell], "-c", shell_command], capture_output=True, text=True, env=env)
    assert result.stdout.splitlines() == ["--ascii", "--segments=git,/,default", f"--wrap={WRAPPED_COMMAND}"], (
        result.stderr
    )
    shim = settings_file.parse_shim_command(shell_command)
    assert (shim.program, shim.options.wrap) == (str(program), WRAPPED_COMMAND)


@pytest.fixture
def open_reader(tmp_path, monkeypatch):
    """A file that is open for reading. On other platforms, Windows's sharing lock is simulated."""
    path, original_replace = write_file(tmp_path / "file", "old and longer"), os.replace
    monkeypatch.setattr(files, "SHARING_VIOLATION_TIMEOUT_SECONDS", 0.5)
    with path.open() as reader:

        def replace_unless_open(source, destination):
            if not reader.closed:
                raise PermissionError(13, "Access is denied")
            original_replace(source, destination)

        if os.name != "nt":
            monkeypatch.setattr(files, "HAS_SHARING_LOCKS", True)
            monkeypatch.setattr(os, "replace", replace_unless_open)
        yield reader


def test_replace_file_waits_for_reader_to_close(open_reader, tmp_path):
    contents_read = []

    def read_and_close():
        contents_read.append(open_reader.read())
        open_reader.close()

    threading.Timer(0.05, read_and_close).start()
    files.replace_file(open_reader.name, b"new")
    assert (contents_read, (tmp_path / "file").read_text()) == (["old and longer"], "new")


def test_replace_file_overwrites_file_that_stays_open(open_reader, tmp_path):
    files.replace_file(open_reader.name, b"new")
    assert [path.read_text() for path in tmp_path.glob("file*")] == ["new"]
