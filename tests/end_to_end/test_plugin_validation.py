"""Check the installed plugin with `claude plugin validate`, which parses its modules without a session."""

import os
import subprocess

import pytest

from tests.support.claude import CLAUDE, requires_claude
from tests.support.commands import run_tui


@requires_claude
@pytest.mark.parametrize("subdirectory", ["", "ctxlens"], ids=["marketplace", "plugin"])
def test_installed_plugin_is_valid(home, subdirectory):
    run_tui("install")
    command = [CLAUDE, "plugin", "validate", os.path.join(home.plugin_directory, subdirectory)]
    env = os.environ | {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=90)
    assert result.returncode == 0, result.stdout + result.stderr
