"""The arguments and options that several commands share, and the session or query that they select."""

import errno
import gc
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any, NamedTuple

import click
lazy from msgspec.structs import replace

from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.storage.paths import AppPaths, find_repository
lazy from ctxlens_tui.app.terminals.panes import detect_pane_location
lazy from ctxlens_tui.feeds.analysis.quotas import get_period_start
lazy from ctxlens_tui.feeds.cost.period import ALL_TIME, Period, parse_period
lazy from ctxlens_tui.feeds.cost.quota_input import check_quota_use
lazy from ctxlens_tui.feeds.discovery.catalog import SessionFollower, list_sessions
lazy from ctxlens_tui.feeds.discovery.origin import is_superseded
lazy from ctxlens_tui.feeds.discovery.quotas import QuotaTracker
lazy from ctxlens_tui.feeds.discovery.running import read_client_state
lazy from ctxlens_tui.feeds.index.indexer import SessionIndex, use_index
lazy from ctxlens_tui.feeds.index.lookup import SessionLookupError, resolve_session
lazy from ctxlens_tui.feeds.index.queries import Query, UsageQueries
lazy from ctxlens_tui.feeds.index.summary import SessionSummary
lazy from ctxlens_tui.feeds.pricing import PriceList, Unit
lazy from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
lazy from ctxlens_tui.feeds.readers.source import SessionSource
lazy from ctxlens_tui.feeds.session.session import Session, select_conversation
lazy from ctxlens_tui.feeds.storage.config import ConfigError, read_config

MIN_SESSIONS_FOR_PROGRESS_BAR = 10
MAX_SUGGESTED_PROJECTS = 12
SINCE_ALL, DEFAULT_SINCE = "all", "30d"
QUOTAS_BY_SINCE = frozendict(reset="five_hour", week="seven_day")  # each means the current period of that quota

type Decorator = Callable[[Any], Any]


class UsageSelection(NamedTuple):
    """The unparsed arguments that select the sessions and the period of a usage command."""

    session: str | None
    since: str | None
    until: str | None
    project: str
    unit: str | None


def complete_session_name(ctx: click.Context, param: click.Parameter | None, incomplete: str) -> list[str]:
    """Return the session names that start with `incomplete`, for shell completion."""
    sessions = list_sessions(AppPaths.from_environment())
    return [session.name for session in sessions if session.name.startswith(incomplete)]


session_argument = click.argument("session", required=False, shell_complete=complete_session_name)
project_option = click.option(
    "--project", default="", metavar="NAME", help="Only this project: its directory, or the end of that path."
)
until_option = click.option(
    "--until",
    metavar="WHEN",
    help="The end of the period: an age or a date, inclusive. Without --since, the period has no start.",
)
unit_option = click.option(
    "--unit",
    type=click.Choice(("usd", "quota"), case_sensitive=False),
    help="Dollars, or percent of your plan's limit. A subscriber's default is quota.",
)


def build_format_option(*formats: str) -> Decorator:
    return click.option("--format", "output_format", type=click.Choice(formats), default="text", show_default=True)


def build_since_option(help_suffix: str) -> Decorator:
    return click.option(
        "--since",
        metavar="WHEN",
        help="The start of the period: an age (30d, 2w), a date (2027-01-01), reset (the current five-hour limit), "
        f"week (the current weekly limit) or all. {help_suffix}",
    )


def write_output(output: str) -> None:
    """Write `output` to stdout. Raise BrokenPipeError for a closed pipe, which click turns into a silent exit."""
    try:
        sys.stdout.write(output)
        sys.stdout.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # Windows reports a closed pipe as EINVAL
            raise BrokenPipeError(errno.EPIPE, error.strerror) from error
        raise


def show_progress[T](results: Iterable[T], session_count: int) -> Iterator[T]:
    """Yield `results`, with a progress bar if stderr is a terminal and `session_count` is large enough."""
    if session_count < MIN_SESSIONS_FOR_PROGRESS_BAR or not sys.stderr.isatty():
        yield from results
        return
    with click.progressbar(results, session_count, label="Reading sessions", file=sys.stderr) as progress_bar:
        yield from progress_bar


def resolve_session_argument(app_paths: AppPaths, argument: str) -> SessionSource:
    """Return the session that the SESSION `argument` identifies. Raise ClickException if there is not exactly one."""
    try:
        return resolve_session(app_paths, argument)
    except SessionLookupError as error:
        raise click.ClickException(str(error)) from None


def select_session(app_paths: AppPaths, argument: str | None) -> SessionSource:
    """Return the session that `argument` identifies or, without it, the session that the pane would follow."""
    if argument:
        return resolve_session_argument(app_paths, argument)
    source = SessionFollower(app_paths, detect_pane_location()).pick_session()
    if source is None:
        raise click.ClickException("no session has been recorded yet. Run `ctxlens-tui doctor` to check the setup.")
    return source


def read_session(app_paths: AppPaths, source: SessionSource) -> Session:
    """Return the main conversation, even if `source` names a subagent. Raise ClickException if it is unreadable."""
    files = OpenSessionFiles(app_paths, source)
    files.read_new_data(inf)
    files.save_state()
    context = replace(
        use_index(app_paths, lambda index: index.load_context(files, reads_newest=True)),
        quotas=QuotaTracker(app_paths).get_quotas(time.time(), files.transcript_path),
        is_superseded=is_superseded(app_paths, source),
        client_state=None if source.is_external else read_client_state(app_paths, source.session_id),
    )
    session = Session(files, PriceList(app_paths), context)
    if error_message := session.get_read_error():
        raise click.ClickException(error_message)
    return session


def resolve_project(argument: str, summaries: list[SessionSummary]) -> str:
    """Return the first interpretation of `argument` that has a session: a path, a path suffix or its repository."""
    if not (argument.startswith((".", "~")) or os.sep in argument):
        return argument
    path = os.path.abspath(os.path.expanduser(argument))
    real_path = os.path.realpath(path)
    for candidate in (path, real_path, argument, find_repository(real_path)[0]):
        if any(summary.matches_project(candidate) for summary in summaries):
            return candidate
    return path


def resolve_period(app_paths: AppPaths, since: str, until: str | None = None) -> Period:
    """Return the period between the values of --since and --until. Raise UsageError if it is empty."""
    now = time.time()
    start = _resolve_since(app_paths, since, now)
    end = ALL_TIME.until if until is None else _parse_time_option(until, "--until", now).until
    if start >= end:
        raise click.UsageError(
            f"--until {text.sanitize_line(until or '')} is not after --since {text.sanitize_line(since)}."
        )
    return Period(start, end)


def _resolve_since(app_paths: AppPaths, since: str, now: float) -> float:
    """Return the timestamp of a --since value: `all`, a key of QUOTAS_BY_SINCE, an age or a date."""
    if since.strip().lower() == SINCE_ALL:
        return ALL_TIME.since
    if (quota := _parse_quota_period(since)) is None:
        return _parse_time_option(since, "--since", now).since
    if (started_at := get_period_start(QuotaTracker(app_paths).get_quotas(now), quota)) is None:
        name, age = ("weekly", "7d") if quota is Unit.WEEK else ("five-hour", "5h")
        raise click.ClickException(
            f"no status line has reported a {name} limit for the current period. Try --since {age}."
        )
    return started_at


def _parse_quota_period(since: str | None) -> Unit | None:
    name = QUOTAS_BY_SINCE.get((since or "").strip().lower())
    return Unit(name) if name else None


def check_quota_preference(app_paths: AppPaths, unit: str | None) -> bool:
    """Return whether a subscriber's costs are to be in percent, by the value of --unit or else the setting."""
    try:
        return (unit or read_config(app_paths).unit) == "quota"
    except ConfigError as error:
        click.echo(f"Using the default unit, because the configuration is invalid: {error}", err=True)
        return True


def query_login[T](session: Session, read_result: Callable[[UsageQueries], T]) -> T | None:
    """Query the login of the main conversation `session`, and return `read_result(queries)`.

    Return None, without opening the index, if `session` did not run on this machine's subscription.
    """
    uses_quota = check_quota_use(session.timeline)
    if session.source.is_external or not (uses_quota or (uses_quota is None and session.context.quotas)):
        return None
    query = Query(login_transcript=session.files.transcript_path)
    return use_index(session.app_paths, lambda index: read_result(_query_index(index, query)))


def _parse_time_option(value: str, option_name: str, now: float) -> Period:
    """Return the period of the age or date in `value`. Raise BadParameter for `option_name` if it is neither."""
    if (period := parse_period(value, now)) is None:
        keywords = ", or reset, week or all" if option_name == "--since" else ""
        hint = f"give an age in h, d, w or y, such as 30d, or a date such as 2027-01-31{keywords}"
        raise click.BadParameter(f"'{text.sanitize_line(value)[:40]}': {hint}", param_hint=option_name)
    return period


def run_query[T](selection: UsageSelection, group_by: tuple[str, ...], read_result: Callable[[UsageQueries], T]) -> T:
    """Query the usage of `selection` and return `read_result(queries)`, which is retried if the index is corrupt."""
    gc.set_threshold(200_000)  # parsing allocates many objects and few reference cycles
    app_paths = AppPaths.from_environment()
    session, since, until, project, unit = selection
    if session and project:
        raise click.UsageError("Give a SESSION or --project, not both.")
    default_since = SINCE_ALL if session or until else DEFAULT_SINCE
    quota_period = _parse_quota_period(since)
    query = Query(
        period=resolve_period(app_paths, since or default_since, until),
        project=project,
        login_transcript="" if quota_period else None,
        group_by=group_by,
        prefers_quota=check_quota_preference(app_paths, unit),
        quota_period=quota_period,
    )

    def read_and_check(queries: UsageQueries) -> T:
        if unit == "quota" and queries.attribution is None:
            click.echo("No status line has reported a subscription's limits here, so this is in dollars.", err=True)
        return read_result(queries)

    if not session:
        return use_index(app_paths, lambda index: read_and_check(_query_index(index, query)))
    main = read_session(app_paths, resolve_session_argument(app_paths, session))
    attribution = query_login(main, lambda queries: queries.attribution)
    with UsageQueries.query_session(select_conversation(main), query, attribution) as queries:
        return read_and_check(queries)


def _query_index(index: SessionIndex, query: Query) -> UsageQueries:
    """Update `index` and run `query` on it. Raise ClickException if `query.project` has no session."""
    index.update_all(with_usage=True, report_progress=show_progress)
    summaries = index.list_indexed()
    project = resolve_project(query.project, summaries)
    queries = UsageQueries.query_index(index, replace(query, project=project))
    if project and not queries.summaries:
        base_names = (text.get_base_name(summary.repository) for summary in summaries)
        suggestions = list(dict.fromkeys(filter(None, base_names)))[:MAX_SUGGESTED_PROJECTS]
        hint = f" The newest are in: {', '.join(suggestions)}." if suggestions else ""
        raise click.ClickException(text.sanitize_line(f"no session is in the project '{project}'.{hint}"))
    return queries
