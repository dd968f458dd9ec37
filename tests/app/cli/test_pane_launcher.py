"""The settings that must be applied before Textual is imported."""

import subprocess
import sys

FRAME_RATE_CODE = """
from ctxlens_tui.app.cli.main import load_pane_launcher
load_pane_launcher()
from textual.constants import MAX_FPS
print(MAX_FPS)
"""


def test_frame_rate_is_set_before_textual_is_imported(monkeypatch):
    monkeypatch.delenv("TEXTUAL_FPS", raising=False)
    assert subprocess.check_output([sys.executable, "-c", FRAME_RATE_CODE], text=True).strip() == "240"
