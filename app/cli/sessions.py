"""The `sessions` command."""

import time

import click

from ctxlens_tui.app.cli import options
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.app.reports.running import format_running_line, format_running_text
lazy from ctxlens_tui.app.reports.session_list import (
    format_session_list_csv,
    format_session_list_json,
    format_session_list_text,
)
lazy from ctxlens_tui.feeds.discovery.running import RunningSession, RunningSessionScanner, sort_by_urgency
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex, use_index
lazy from ctxlens_tui.feeds.index.summary import SessionSummary, merge_running, select_summaries
lazy from ctxlens_tui.feeds.storage.config import AlertSettings, ConfigError, read_config


@click.command("sessions")
@options.build_format_option("text", "json", "csv", "line")
@click.option("--running", "is_running_only", is_flag=True, help="Only sessions whose client runs, most urgent first.")
@click.option("--search", default="", metavar="WORDS", help="Only sessions with these in their name, project or model.")
@options.project_option
@options.build_since_option("Only sessions that were active since then.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N.")
@click.option("--sort", type=click.Choice(["recent", "cost", "fill", "misses", "turns", "project"]))
def run_sessions(
    output_format: str,
    is_running_only: bool,
    search: str,
    project: str,
    since: str | None,
    limit: int | None,
    sort: str | None,
) -> None:
    """List sessions, running ones first.

    `--format line` prints the running ones as one line, for tmux's status bar.
    """
    app_paths, now = AppPaths.from_environment(), time.time()
    settings = _read_alert_settings(app_paths)
    running = sort_by_urgency(RunningSessionScanner(app_paths).list_sessions(now), settings, now)
    is_running_only = is_running_only or output_format == "line"
    shows_state = is_running_only and output_format in ("text", "line")
    summaries: list[SessionSummary] = []
    if not shows_state or search or project or since or sort:
        summaries = _load_summaries(app_paths, running, now, is_running_only=is_running_only)
        period = options.resolve_period(app_paths, since or options.SINCE_ALL)
        in_period = (summary for summary in summaries if max(summary.active_at, summary.last_at) in period)
        order = sort or (None if is_running_only else "recent")
        summaries = select_summaries(in_period, search, options.resolve_project(project, summaries), order)
        running = [summary.running for summary in summaries if summary.running]
    match output_format:
        case "line":
            output = format_running_line(running[:limit], settings, now)
        case "json":
            output = format_session_list_json(summaries[:limit])
        case "csv":
            output = format_session_list_csv(summaries[:limit])
        case _ if shows_state:
            output = format_running_text(running[:limit], now)
        case _:
            output = format_session_list_text(summaries[:limit], now)
    options.write_output(output)


def _read_alert_settings(app_paths: AppPaths) -> AlertSettings:
    try:
        return read_config(app_paths).alerts
    except ConfigError as error:
        click.echo(f"The default thresholds apply, as the configuration is invalid: {error}", err=True)
        return AlertSettings()


def _load_summaries(
    app_paths: AppPaths, running: list[RunningSession], now: float, *, is_running_only: bool
) -> list[SessionSummary]:
    """Return the summaries of `running`, in that order, followed by all others unless `is_running_only`."""

    def load_summaries(index: SessionIndex) -> list[SessionSummary]:
        if not (is_running_only and index.update_selected(session.session_id for session in running)):
            index.update_all(report_progress=options.show_progress)
        return index.list_summaries(now)

    summaries = merge_running(use_index(app_paths, load_summaries), running, now)
    return [summary for summary in summaries if summary.running or not is_running_only]
