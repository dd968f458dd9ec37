"""Fixtures that install ctxlens and run the real Claude Code against a mock API."""

import os
import threading
from pathlib import Path

import pytest

from ctxlens_tui.app.demo.session_builder import generate_filler
from tests.end_to_end.mock_api import MockApi
from tests.support.claude import API_KEY, CLAUDE, ClaudeClient
from tests.support.commands import run_tui, write_file


@pytest.fixture
def claude_binary():
    """Return the path of the client to run. A test can parametrize this with another release."""
    return CLAUDE


@pytest.fixture
def api(home, tmp_path, monkeypatch, claude_binary):
    project = os.getcwd()
    write_file("cart.py", generate_filler(12_000))
    write_file("CLAUDE.md", generate_filler(1500))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/claude").symlink_to(claude_binary)
    trusted_projects = {project: {"hasTrustDialogAccepted": True}}
    client_state = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [API_KEY]},
        "projects": trusted_projects,
    }
    write_file(tmp_path / ".claude.json", client_state)
    settings = {
        "permissions": {"allow": ["Read", "Agent"]},
        "statusLine": {"type": "command", "command": "echo mine too"},
    }
    settings["hooks"] = {"SessionStart": [{"hooks": [{"type": "command", "command": f"echo >> {tmp_path}/hooked"}]}]}
    write_file(Path(home.claude_directory, "settings.json"), settings)
    with MockApi(project) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{server.server_port}", "ANTHROPIC_API_KEY": API_KEY}
        env |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        for name, value in (env | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}).items():
            monkeypatch.setenv(name, value)
        run_tui("install", "--rows")  # with the client on PATH, because its version selects the settings
        yield server
        server.shutdown()


@pytest.fixture
def claude(api, tmux, request):
    return ClaudeClient(tmux, api, getattr(request, "param", "claude-opus-5-6"))
