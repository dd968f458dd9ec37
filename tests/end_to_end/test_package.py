"""Build, install and run the package outside the checkout. Its dependencies come from this environment."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.commands import write_file
from tests.support.payloads import build_payload

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("app", "feeds", "widgets")


def run_command(*command, **options):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True, **options).stdout


def list_source_files(root):
    return {
        path.relative_to(root)
        for name in SOURCE_DIRECTORIES
        for path in (root / name).rglob("*")
        if path.suffix in (".py", ".tcss", ".js")
    }


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_package_installs_and_runs(tmp_path, tmux, origin):
    source, venv, pip = tmp_path / "source", tmp_path / "venv", (sys.executable, "-m", "pip", "-q")
    for name in (*list_source_files(ROOT), "pyproject.toml", "README.md"):
        write_file(source / name, (ROOT / name).read_bytes())
    offline_flags = ("--no-deps", "--no-build-isolation", "--no-index")
    if origin == "git":
        run_command(
            "sh",
            "-c",
            "git init -q && git add . && git -c user.name=a -c user.email=a@example.com commit -qm a",
            cwd=source,
        )
    run_command(*pip, "wheel", *offline_flags, "-w", tmp_path, f"git+{source.as_uri()}" if origin == "git" else source)
    shutil.rmtree(source)
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    run_command(*pip, "--python", venv / "bin/python", "install", *offline_flags, *tmp_path.glob("*.whl"))
    (site_packages,) = venv.glob("lib/*/site-packages")
    write_file(site_packages / "dependencies.pth", sysconfig.get_path("purelib"))

    assert list_source_files(site_packages / "ctxlens_tui") == list_source_files(ROOT)
    module_path = run_command(venv / "bin/python", "-c", "import ctxlens_tui.app as a; print(a.__file__)")
    assert module_path.startswith(str(venv))
    assert (
        run_command(venv / "bin/ctxlens-statusline", input=json.dumps(build_payload(40_000)))
        == "ctx 10% · 40.0k/400k\n"
    )
    run_command(venv / "bin/ctxlens-tui", "install")
    assert str(venv / "bin/ctxlens-hook") in next(tmp_path.glob(".local/**/register.js")).read_text()
    tmux.wait_for_text(tmux.start_session(venv / "bin/ctxlens-tui"), "40.0k of 400k")
