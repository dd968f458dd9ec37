"""The commands on recorded sessions: `report`, `prune`, `spend`, `limits`, `what-if` and `advise`."""

import gc
import re
import time

import click
lazy from msgspec.structs import replace

from ctxlens_tui.app.cli import options
from ctxlens_tui.app.cli.options import UsageSelection, run_query, write_output
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.cost.dimensions import DIMENSIONS, LOADED_DIMENSIONS
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.app.exact import WINDOW_MISMATCH_MESSAGE, ExactCounter, ExactCountError
lazy from ctxlens_tui.app.reports.advice import (
    format_advice_json,
    format_advice_markdown,
    format_advice_text,
    format_scenario_json,
    format_scenario_text,
)
lazy from ctxlens_tui.app.reports.limits import LIMITS_DIMENSIONS, format_limits_json, format_limits_text
lazy from ctxlens_tui.app.reports.session import format_session_markdown, format_session_text
lazy from ctxlens_tui.app.reports.session_data import format_session_csv, format_session_json
lazy from ctxlens_tui.app.reports.usage import (
    OVERVIEW_DIMENSIONS,
    format_usage_csv,
    format_usage_json,
    format_usage_markdown,
    format_usage_text,
)
lazy from ctxlens_tui.feeds.analysis.cursor import TimelineCursor
lazy from ctxlens_tui.feeds.analysis.snapshot import SnapshotOptions
lazy from ctxlens_tui.feeds.analysis.turns import build_turns
lazy from ctxlens_tui.feeds.cost.period import parse_age
lazy from ctxlens_tui.feeds.discovery.prune import delete_prune_candidate, find_prune_candidates
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex, use_index
lazy from ctxlens_tui.feeds.index.queries import ProjectError, Query
lazy from ctxlens_tui.feeds.index.quota_report import QuotaQueries
lazy from ctxlens_tui.feeds.index.session_quota import load_quota_use
lazy from ctxlens_tui.feeds.messages.notes import NO_QUOTA_USE_MESSAGE
lazy from ctxlens_tui.feeds.messages.usage import format_caveats
lazy from ctxlens_tui.feeds.pricing import Unit
lazy from ctxlens_tui.feeds.session.session import Session, select_conversation
lazy from ctxlens_tui.feeds.session.snapshots import build_snapshot
lazy from ctxlens_tui.feeds.simulation.history import Scenario, SimulationHistory, simulate_scenario
lazy from ctxlens_tui.feeds.simulation.recommendations import REQUIRED_DIMENSIONS
lazy from ctxlens_tui.feeds.transcript.labels import normalize_server_name


@click.command("report")
@options.session_argument
@options.build_format_option("text", "json", "markdown", "csv")
@click.option(
    "--exact",
    is_flag=True,
    help="Run `claude` to count the system prompt, tools and memory exactly. It sends no prompt.",
)
@click.option(
    "--turn",
    type=click.IntRange(1),
    metavar="N",
    help="Show turn N's prompt, what it added, and the session at its end.",
)
@options.unit_option
def run_report(session: str | None, output_format: str, exact: bool, turn: int | None, unit: str | None) -> None:
    """Print the context, cache and cost figures of SESSION. JSON and CSV are always in dollars."""
    gc.disable()  # parsing allocates many objects and no reference cycles
    app_paths = AppPaths.from_environment()
    main_conversation = options.read_session(app_paths, options.select_session(app_paths, session))
    if exact:
        _apply_exact_count(main_conversation)
    is_for_reading = output_format in ("text", "markdown")
    if is_for_reading and options.check_quota_preference(app_paths, unit):
        main_conversation = _apply_quota_use(main_conversation)
    conversation, now = select_conversation(main_conversation), time.time()
    request_index = None if turn is None else _find_last_request_index(conversation, turn)
    with_turn = is_for_reading and turn is not None
    snapshot_options = SnapshotOptions(
        with_items=output_format != "csv", with_history=with_turn, with_turn_details=with_turn
    )
    snapshot = build_snapshot(conversation, now, request_index, snapshot_options)
    if is_for_reading and unit == "quota" and snapshot.unit is Unit.USD:
        click.echo(NO_QUOTA_USE_MESSAGE, err=True)
    report_time = snapshot.at if turn and snapshot.at else now
    match output_format:
        case "json":
            output = format_session_json(snapshot)
        case "csv":
            output = format_session_csv(snapshot)
        case "markdown":
            output = format_session_markdown(snapshot, report_time, with_last_turn=with_turn)
        case _:
            output = format_session_text(snapshot, report_time, with_last_turn=with_turn)
    options.write_output(output)


def _apply_quota_use(session: Session) -> Session:
    """Return `session` priced in percent of its login's quotas, if it used them and they have enough readings."""
    quota_use = options.query_login(session, lambda queries: load_quota_use(queries, session.source.session_id))
    return session.replace_context(replace(session.context, quota_use=quota_use))


def _apply_exact_count(session: Session) -> None:
    """Replace the estimates of `session` with Claude Code's token counts. On failure, print a warning to stderr."""
    try:
        if not session.files.apply_exact_count(ExactCounter(session).count_tokens()):
            raise ExactCountError(WINDOW_MISMATCH_MESSAGE)
    except ExactCountError as error:
        click.echo(f"The exact count failed, so these are estimates: {error}.", err=True)
    session.files.save_state()


def _find_last_request_index(session: Session, turn_number: int) -> int:
    """Return the index of the last request of turn `turn_number`. Raise ClickException if there is no such turn."""
    cursor = TimelineCursor(session.timeline, None)
    turns = build_turns(session.timeline.requests, cursor.tip, session.agent_costs)
    for turn in turns:
        if turn.number == turn_number:
            return turn.request_index
    turn_count = text.format_count(len(turns), "turn")
    raise click.ClickException(f"there is no turn {turn_number}: this session has {turn_count}.")


def _parse_age_option(ctx: click.Context, param: click.Parameter, value: str) -> float:
    """Return the age in `value` as seconds, or raise BadParameter."""
    if (seconds := parse_age(value)) is None:
        raise click.BadParameter("give a number and one of s, h, d, w or y, such as 90d")
    return seconds


@click.command("prune")
@click.option(
    "--older-than",
    "min_age_seconds",
    default="90d",
    show_default=True,
    callback=_parse_age_option,
    metavar="AGE",
    help="The minimum age, such as 12h or 8w.",
)
@click.option("--yes", "is_confirmed", is_flag=True, help="Delete without asking for confirmation.")
def run_prune(min_age_seconds: float, is_confirmed: bool) -> None:
    """List old sessions, then delete ctxlens's data on them."""
    app_paths = AppPaths.from_environment()
    candidates = find_prune_candidates(app_paths, min_age_seconds, time.time())
    if not candidates:
        click.echo("No session is that old.")
        return
    for candidate in candidates:
        date = time.strftime("%Y-%m-%d", time.localtime(candidate.modified_at))
        size = text.format_bytes(candidate.size)
        click.echo(f"{date}  {size:>9}  {text.sanitize_line(candidate.name)}")
    if not is_confirmed:
        total_size = text.format_bytes(sum(candidate.size for candidate in candidates))
        click.confirm(f"Delete {text.format_count(len(candidates), 'session')} ({total_size})?", abort=True)
    deleted = [candidate for candidate in candidates if delete_prune_candidate(candidate)]
    use_index(app_paths, SessionIndex.scan_sessions)  # removes the deleted sessions' rows from the index
    freed_size = text.format_bytes(sum(candidate.size for candidate in deleted))
    click.echo(f"Deleted {len(deleted)}, freeing {freed_size}.")


MIN_WINDOW_TOKENS, MAX_WINDOW_TOKENS = 100_000, 1_000_000
SUFFIX_MULTIPLIERS = frozendict({"": 1, "k": 1e3, "m": 1e6})
TTL_ALIASES = frozendict(
    dict.fromkeys(("5m", "5min", "300", "300s"), "5m") | dict.fromkeys(("1h", "1hr", "60m", "3600"), "1h")
)

since_option = options.build_since_option("The default is 30d, or all of a SESSION.")


@click.command("spend")
@options.session_argument
@since_option
@options.until_option
@options.project_option
@click.option(
    "--by",
    "dimension",
    type=click.Choice(tuple(DIMENSIONS), case_sensitive=False),
    help="Group by this. The default is an overview.",
)
@options.unit_option
@options.build_format_option("text", "json", "csv", "markdown")
def run_spend(
    session: str | None,
    since: str | None,
    until: str | None,
    project: str,
    dimension: str | None,
    unit: str | None,
    output_format: str,
) -> None:
    """Show what used your money or your plan's limit, in every session or in SESSION."""
    is_overview = not dimension and output_format in ("text", "markdown")
    group_by = OVERVIEW_DIMENSIONS if is_overview else (dimension or "kind",)
    report = run_query(UsageSelection(session, since, until, project, unit), group_by, lambda queries: queries.report)
    match output_format:
        case "json":
            write_output(format_usage_json(report, group_by[0]))
        case "csv":
            write_output(format_usage_csv(report, group_by[0]))
            for note in format_caveats(report, include_unused=dimension in LOADED_DIMENSIONS):
                click.echo(text.sanitize_line(note), err=True)
        case "markdown":
            write_output(format_usage_markdown(report, dimension, time.time()))
        case _:
            write_output(format_usage_text(report, dimension, time.time()))


@click.command("limits")
@options.build_format_option("text", "json")
def run_limits(output_format: str) -> None:
    """Show your plan's weekly and five-hour limits, and what used them."""
    gc.set_threshold(200_000)  # parsing allocates many objects and few reference cycles
    formatter = format_limits_json if output_format == "json" else format_limits_text

    def format_limits(index: SessionIndex) -> str:
        index.update_all(with_usage=True, report_progress=options.show_progress)
        return formatter(QuotaQueries(index, Query(login_transcript="", group_by=LIMITS_DIMENSIONS), time.time()))

    write_output(use_index(AppPaths.from_environment(), format_limits))


def _parse_window_option(ctx: click.Context, param: click.Parameter, value: str | None) -> int | None:
    """Return the token count in `value`, such as `200k` or `200,000 tokens`, or raise BadParameter."""
    if value is None:
        return None
    without_separators = re.sub(r"[ _]|,(?=[0-9]{3})", "", value.lower())
    match = re.fullmatch(r"(?P<number>[0-9]{1,9}(?:\.[0-9]{1,6})?)(?P<suffix>[km]?)(?:tokens)?", without_separators)
    tokens = round(float(match["number"]) * SUFFIX_MULTIPLIERS[match["suffix"]]) if match else 0
    if not MIN_WINDOW_TOKENS <= tokens <= MAX_WINDOW_TOKENS:
        raise click.BadParameter("give a size from 100k to 1M, such as 200k or 200000")
    return tokens


def _parse_ttl_option(ctx: click.Context, param: click.Parameter, value: str | None) -> str:
    """Return `value` as "5m" or "1h", or "" if it is None. Raise BadParameter for any other TTL."""
    if value is None:
        return ""
    if (ttl := TTL_ALIASES.get(value.lower().replace(" ", ""))) is None:
        raise click.BadParameter("give 5m or 1h")
    return ttl


@click.command("what-if")
@options.session_argument
@since_option
@options.until_option
@options.project_option
@click.option("--ttl", callback=_parse_ttl_option, metavar="5m|1h", help="The main conversation's cache lifetime.")
@click.option("--subagent-ttl", callback=_parse_ttl_option, metavar="5m|1h", help="Subagents' cache lifetime.")
@click.option("--window", callback=_parse_window_option, metavar="SIZE", help="The auto-compact window, such as 200k.")
@click.option("--without-server", "excluded_servers", multiple=True, metavar="NAME", help="Disable this MCP server.")
@click.option(
    "--compact-before-breaks", is_flag=True, help="Run /compact before each break that lets the cache expire."
)
@options.unit_option
@options.build_format_option("text", "json")
def run_what_if(
    session: str | None,
    since: str | None,
    until: str | None,
    project: str,
    ttl: str,
    subagent_ttl: str,
    window: int | None,
    excluded_servers: tuple[str, ...],
    compact_before_breaks: bool,
    unit: str | None,
    output_format: str,
) -> None:
    """Show what every session, or SESSION, would cost with other settings."""
    selection = UsageSelection(session, since, until, project, unit)
    history, report = run_query(selection, (), lambda queries: (queries.load_history(), queries.report))
    scenario = Scenario(
        ttl=ttl,
        agent_ttl=subagent_ttl,
        window=window,
        without_servers=tuple(_resolve_server_name(history, name) for name in excluded_servers),
        compacts_before_breaks=compact_before_breaks,
    )
    formatter = format_scenario_json if output_format == "json" else format_scenario_text
    write_output(formatter(simulate_scenario(history, scenario), report, time.time()))


def _resolve_server_name(history: SimulationHistory, argument: str) -> str:
    """Return the MCP server in `history` that `argument` names, in any letter case, or raise ClickException."""
    server_names = history.list_servers()
    normalized_name = normalize_server_name(argument.removeprefix("mcp__"))
    if normalized_name in server_names:
        return normalized_name
    for name in server_names:
        if name.casefold() == normalized_name.casefold():
            return name
    hint = f"They record: {', '.join(server_names)}." if server_names else "Their transcripts record none."
    raise click.ClickException(text.sanitize_line(f"these sessions loaded no MCP server '{argument}'. {hint}"))


@click.command("advise")
@options.build_since_option("The default is 30d.")
@options.until_option
@options.project_option
@options.unit_option
@options.build_format_option("text", "json", "markdown")
def run_advise(since: str | None, until: str | None, project: str, unit: str | None, output_format: str) -> None:
    """Recommend settings that would have saved money or plan usage. No setting is changed."""
    selection = UsageSelection(None, since, until, project, unit)
    try:
        advice, report = run_query(
            selection, REQUIRED_DIMENSIONS, lambda queries: (queries.compute_advice(), queries.report)
        )
    except ProjectError as error:
        raise click.ClickException(text.sanitize_line(str(error))) from None
    formatters = {"text": format_advice_text, "json": format_advice_json, "markdown": format_advice_markdown}
    write_output(formatters[output_format](advice, report, time.time()))


COMMANDS = [run_report, run_prune, run_spend, run_limits, run_what_if, run_advise]
