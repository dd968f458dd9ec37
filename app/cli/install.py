"""The `install`, `uninstall`, `doctor` and `preview` commands, which set up the status line."""

import os
import time
from collections.abc import Callable
lazy import shutil

import click

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.app.demo.scenarios import create_sample_view
lazy from ctxlens_tui.app.install.doctor import FAULT, NOTE, OK, run_checks
lazy from ctxlens_tui.app.install.installer import (
    InstallOptions,
    install_integration,
    is_plugin_enabled,
    uninstall_integration,
)
lazy from ctxlens_tui.app.install.settings_file import SetupError
lazy from ctxlens_tui.app.shim import line
lazy from ctxlens_tui.app.shim.segments import OPTIONAL_SEGMENTS

NAME_COLUMN_WIDTH = 11
NEXT_STEPS = """
Next: start Claude Code, and type /ctxlens.
In a session that is already running, type /reload-plugins first. No restart is needed."""
NEXT_STEPS_WITHOUT_PLUGIN = """
Next: start Claude Code, and run `ctxlens-tui` in another terminal.
A session that is already running shows the status line without a restart."""

project_option = click.option("--project", is_flag=True, help="Use this directory's .claude/settings.local.json.")


@click.command("install")
@project_option
@click.option("--segments", metavar="LIST", help="Segments or presets, separated by commas. See `preview`.")
@click.option("--ascii/--no-ascii", "ascii_only", default=None, help="Use only ASCII characters.")
@click.option("--rows/--no-rows", default=None, help="Show each subagent's context usage in Claude Code's agent panel.")
@click.option(
    "--plugin/--no-plugin",
    default=None,
    help="Add /ctxlens and alerts, and record the exact auto-compact limit and each session's history.",
)
def run_install(
    project: bool, segments: str | None, ascii_only: bool | None, rows: bool | None, plugin: bool | None
) -> None:
    """Add the status line and the plugin to Claude Code. An existing status line stays visible."""
    project_directory = os.getcwd() if project else ""
    options = InstallOptions(segments, ascii_only, rows, plugin)
    app_paths = AppPaths.from_environment()
    _run_setup_action(lambda: install_integration(app_paths, project_directory, options))
    click.echo(NEXT_STEPS if is_plugin_enabled(app_paths, project_directory) else NEXT_STEPS_WITHOUT_PLUGIN)


@click.command("uninstall")
@project_option
def run_uninstall(project: bool) -> None:
    """Remove the status line and the plugin, and restore Claude Code's settings."""
    project_directory = os.getcwd() if project else ""
    _run_setup_action(lambda: uninstall_integration(AppPaths.from_environment(), project_directory))


@click.command("doctor")
def run_doctor() -> None:
    """Check the installation, and show how to fix each problem."""
    checks = run_checks(AppPaths.from_environment(), os.getcwd(), time.time())
    for check in checks:
        colour = None if os.environ.get("NO_COLOR") else {OK: "green", NOTE: "yellow", FAULT: "red"}[check.level]
        click.echo(f"{click.style(check.level.ljust(5), fg=colour)}  {text.sanitize_line(check.message)}")
        if check.remedy:
            click.echo(f"       {check.remedy}")
    raise SystemExit(1 if any(check.level == FAULT for check in checks) else 0)


@click.command("preview")
@click.option("--segments", metavar="LIST", help="Segments or presets, separated by commas.  [default: show each]")
@click.option("--ascii", "ascii_only", is_flag=True, help="Use only ASCII characters.")
@click.option("--columns", type=click.IntRange(0), help="The width to fit.  [default: this terminal's]")
def run_preview(segments: str | None, ascii_only: bool, columns: int | None) -> None:
    """Show the status line with sample data."""
    if error_message := line.describe_unknown_segments(segments or ""):
        raise click.ClickException(error_message)
    width = shutil.get_terminal_size((0, 0)).columns if columns is None else columns
    with create_sample_view(os.getcwd()) as view:
        if segments:
            click.echo(line.render_line(view, segments, columns=width, ascii_only=ascii_only))
            return
        sample_width = max(1, width - NAME_COLUMN_WIDTH) if width else 0  # 0 means that the width is unknown
        # The empty name prints a blank line between the presets and the segments.
        for name in (*line.PRESETS, "", *line.DEFAULT_SEGMENTS, *OPTIONAL_SEGMENTS):
            sample = ""
            if name and line.render_segment(line.expand_presets(name)[0], view):
                sample = line.render_line(view, name, columns=sample_width, ascii_only=ascii_only)
            row = name.ljust(NAME_COLUMN_WIDTH) + sample
            click.echo(row.replace("\n", "\n" + " " * NAME_COLUMN_WIDTH).rstrip())


def _run_setup_action(action: Callable[[], list[str]]) -> None:
    """Call `action` and print the messages that it returns. Convert a SetupError to a ClickException."""
    try:
        messages = action()
    except SetupError as error:
        raise click.ClickException(text.sanitize_line(str(error))) from None
    for message in messages:
        click.echo(text.sanitize_line(message))


COMMANDS = [run_install, run_uninstall, run_doctor, run_preview]
