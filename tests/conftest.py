"""Shared fixtures. Every test runs with a temporary HOME and a clean environment."""

import os
import shutil
import tempfile
import time

import pytest
from hypothesis import HealthCheck, settings

from ctxlens_tui.feeds.storage import claude_settings
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import SCRIPTS_DIRECTORY
from tests.support.sessions import OPEN_INDEXES, ResumableSessionBuilder
from tests.support.tmux import Tmux

# The only directories on a test's PATH besides SCRIPTS_DIRECTORY.
TOOL_DIRECTORIES = sorted({os.path.dirname(path) for name in ("sh", "git", "tmux") if (path := shutil.which(name))})

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--update-snapshots", action="store_true", help="overwrite the screen snapshots with the current output"
    )
    parser.addoption("--full-soak", action="store_true", help="run the soak test with 50,000 payloads")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Isolate the environment and the working directory under `tmp_path`, and return the resulting AppPaths."""
    for name in list(os.environ):
        if not name.startswith(("PYTEST", "SYSTEMROOT")):
            monkeypatch.delenv(name)
    environment = {
        "HOME": tmp_path,
        "USERPROFILE": tmp_path,
        "PATH": os.pathsep.join([str(SCRIPTS_DIRECTORY), *TOOL_DIRECTORIES]),
        "LANG": "C.UTF-8",
        "TZ": "UTC",
        "TERM": "xterm-256color",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, str(value))
    if hasattr(time, "tzset"):  # unavailable on Windows
        time.tzset()
    (tmp_path / "shop").mkdir()
    monkeypatch.chdir(tmp_path / "shop")
    monkeypatch.setattr(claude_settings, "MANAGED_DIRECTORY", str(tmp_path / "managed"))
    return AppPaths.from_environment()


@pytest.fixture
def shop(home):
    """Return the builder of an empty synthetic session in /work/shop that started an hour ago."""
    return ResumableSessionBuilder(home, int(time.time()) - 3600)


@pytest.fixture
def tmux():
    """Yield a tmux server on a private socket. Skip the test if tmux is not installed."""
    if not shutil.which("tmux"):
        pytest.skip("needs tmux")
    with tempfile.TemporaryDirectory() as directory:  # `tmp_path` can exceed the length limit of a socket path
        server = Tmux(os.path.join(directory, "tmux"))
        yield server
        server("kill-server", check=False)


@pytest.fixture(autouse=True)
def close_indexes():
    with OPEN_INDEXES:
        yield
