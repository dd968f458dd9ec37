"""The screen shown while no session is recorded: the results of the setup checks, and a key to install."""

import os
import time
from typing import ClassVar

from textual import work
from textual.binding import Binding, BindingType

from ctxlens_tui.app.install.doctor import FAULT, NOTE, OK, CheckResult, InstallRemedy, run_checks
from ctxlens_tui.app.install.installer import install_integration
from ctxlens_tui.app.install.settings_file import SetupError
from ctxlens_tui.app.tui.screens.base import TextScreen
from ctxlens_tui.feeds.storage.paths import AppPaths
from ctxlens_tui.widgets.spans import (
    Line,
    Span,
    StyleRole,
    render_definition,
    render_muted,
    render_paragraph,
    render_strong,
)

LEVEL_SYMBOLS = frozendict(
    {OK: Span("✓", StyleRole.SUCCESS), NOTE: render_muted("·"), FAULT: Span("✗", StyleRole.ERROR)}
)
LEVEL_ORDER = (FAULT, NOTE, OK)
INSTALL_HINT = "Press i to add the status line to Claude Code's settings. One that you already have stays visible."
START_HINT = "Start Claude Code, and this pane will follow it."
DEMO_HINT = "`ctxlens-tui demo` shows the pane on a made-up session."


class WelcomeScreen(TextScreen):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("i", "install", "install", tooltip="Add the status line")]

    def __init__(self, app_paths: AppPaths) -> None:
        super().__init__("welcome")
        self._app_paths = app_paths
        self._check_results: list[CheckResult] = []
        self._install_results: list[CheckResult] = []

    def on_mount(self) -> None:
        self._run_checks()

    @work(thread=True, exclusive=True, exit_on_error=False)
    def _run_checks(self) -> None:
        self._check_results = run_checks(self._app_paths, os.getcwd(), time.time())
        self.app.call_from_thread(self.redraw_screen)

    @work(thread=True, exit_on_error=False, group="install")
    def action_install(self) -> None:
        """Install in the user's settings, or in the project's if those override them."""
        is_overridden = any(result.remedy is InstallRemedy.FOR_PROJECT for result in self._check_results)
        try:
            messages = install_integration(self._app_paths, os.getcwd() if is_overridden else "")
            self._install_results = [CheckResult(OK, message) for message in messages]
        except SetupError as error:
            self._install_results = [CheckResult(FAULT, str(error))]
        self.app.call_from_thread(self._run_checks)

    def render_title(self, width: int) -> Line:
        return [render_strong("Nothing has been recorded yet")]

    def render_body(self, width: int) -> list[Line]:
        results = sorted(self._check_results, key=lambda result: LEVEL_ORDER.index(result.level))
        needs_install = any(result.level == FAULT and isinstance(result.remedy, InstallRemedy) for result in results)
        hint = INSTALL_HINT if needs_install or not results else START_HINT
        lines: list[Line] = [[], *render_paragraph(hint, width), []]
        for result in (*self._install_results, *results):
            symbol = LEVEL_SYMBOLS[result.level]
            lines += render_definition(symbol.text, f"{result.message} {result.remedy}", width, 2, symbol.colour)
        return [*lines, [], *render_paragraph(DEMO_HINT, width)]
