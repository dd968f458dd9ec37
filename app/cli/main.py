"""The `ctxlens-tui` entry point, and the commands that open the pane.

Imports in this package are lazy where they can be, so that no command loads another command's libraries.
"""

import gc
import io
import os
import re
import sys
from collections.abc import Callable
lazy from difflib import get_close_matches

import click
lazy from click.shell_completion import CompletionItem

from ctxlens_tui.app.cli import install, reports
from ctxlens_tui.app.cli.options import complete_session_name, resolve_session_argument, session_argument
from ctxlens_tui.app.cli.sessions import run_sessions
from ctxlens_tui.feeds import text
from ctxlens_tui.feeds.storage.paths import AppPaths
lazy from ctxlens_tui.app.demo.scenarios import run_demo_sessions
lazy from ctxlens_tui.app.terminals.backends import PaneArguments, Side, TerminalError
lazy from ctxlens_tui.app.terminals.panes import detect_pane_location, register_split_process, toggle_pane
lazy from ctxlens_tui.app.tui.app import run_pane
lazy from ctxlens_tui.app.tui.client.app import run_client_pane

MIN_COMMAND_SIMILARITY = 0.75  # for suggesting a command in place of a mistyped one
# Imports and Textual allocate many short-lived objects. By default, garbage collection takes 10% of start-up.
GC_THRESHOLD = 50_000


class SessionCommandGroup(click.Group):
    """A command group that passes its first argument to `watch` as a session, unless that is a command's name."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name in self.commands:
            return super().resolve_command(ctx, args)
        if name.isalpha() and not ctx.resilient_parsing:
            matches = get_close_matches(name, self.commands, n=1, cutoff=MIN_COMMAND_SIMILARITY)
            suggestions = ["--help"] if name == "help" else matches
            if suggestions and not os.path.exists(name):
                ctx.fail(f"No such command '{name}'. Did you mean `ctxlens-tui {suggestions[0]}`?")
        return super().resolve_command(ctx, ["watch", *args])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        session_names = complete_session_name(ctx, None, incomplete) if incomplete else []
        return [*super().shell_complete(ctx, incomplete), *map(CompletionItem, session_names)]


def load_pane_launcher() -> Callable[..., None]:
    """Import and return `run_pane`."""
    _configure_runtime()
    return run_pane


def _configure_runtime() -> None:
    """Call this before importing Textual, which reads its environment variables at import."""
    os.environ.setdefault("TEXTUAL_FPS", "240")  # each layout waits for the next frame; an idle screen draws none


@click.command("watch", hidden=True)
@session_argument
@click.option("--beside", "encoded_arguments", default="", help="From `pane`: whose Claude Code to follow.")
@click.option("--screen", "screen_name", default="", help="From /ctxlens, with --beside: the screen to open on.")
@click.option("--in-client", "is_in_client", is_flag=True, help="From /ctxlens: exchange JSON lines with the plugin.")
def run_watch(
    session: str | None = None, encoded_arguments: str = "", screen_name: str = "", *, is_in_client: bool = False
) -> None:
    """Open the pane."""
    if is_in_client:
        _configure_runtime()
        os.environ["TEXTUAL_COLOR_SYSTEM"] = "truecolor"  # Claude Code reduces the colours to those of its terminal
        run_client_pane(AppPaths.from_environment())
        return
    if encoded_arguments:
        _watch_in_split(encoded_arguments, screen_name)
        return
    app_paths = AppPaths.from_environment()
    source = resolve_session_argument(app_paths, session) if session else None
    _require_terminal()
    launcher = load_pane_launcher()
    launcher(app_paths, source or detect_pane_location(), run_catch_up=not (source and source.is_external))


def _watch_in_split(encoded_arguments: str, screen_name: str) -> None:
    """Run the pane in the split that the `pane` command opened. `encoded_arguments` is its PaneArguments in base64."""
    launcher = load_pane_launcher()  # the slow import must end before the next toggle can terminate this process
    try:
        arguments = PaneArguments.decode_base64(encoded_arguments)
    except ValueError:
        raise click.UsageError("--beside is for `ctxlens-tui pane` to give.") from None
    arguments.apply_environment()
    app_paths = AppPaths.from_environment()
    with register_split_process(app_paths, arguments):
        launcher(app_paths, detect_pane_location(arguments.caller), run_catch_up=True, screen_name=screen_name)


@click.command("demo")
def run_demo() -> None:
    """Watch a sample session, with a month of sample history."""
    _require_terminal()
    launcher = load_pane_launcher()  # the slow import must end before the demo's writer thread competes for the CPU
    with run_demo_sessions() as (app_paths, source):
        launcher(app_paths, source, run_catch_up=False)


def _require_terminal() -> None:
    """Raise ClickException unless both stdin and stdout are terminals."""
    if not (sys.stdout.isatty() and sys.stdin and sys.stdin.isatty()):
        raise click.ClickException("the pane needs a terminal. `ctxlens-tui report` prints the same figures.")


def _validate_size(ctx: click.Context, param: click.Parameter, size: str | None) -> str | None:
    if size is not None and not re.fullmatch(r"[1-9][0-9]{0,3}%?", size):
        raise click.BadParameter("give a number of cells, such as 64, or a share, such as 40%")
    return size


@click.command("pane")
@click.option("--side", type=click.Choice(["right", "left", "below", "above"]), default="right", show_default=True)
@click.option("--size", callback=_validate_size, help="Cells, or a share such as 40%.  [default: 64 wide or 18 high]")
@click.option("--target", metavar="PANE", help="The pane to open beside.  [default: the calling one]")
def run_toggle(side: str, size: str | None, target: str | None) -> None:
    """Open the pane in a split beside this one, or close it."""
    try:
        toggle_pane(AppPaths.from_environment(), Side(side), size, target)
    except TerminalError as error:
        raise click.ClickException(str(error)) from None


@click.group(
    cls=SessionCommandGroup,
    commands=[run_watch, run_demo, run_toggle, run_sessions, *reports.COMMANDS, *install.COMMANDS],
    invoke_without_command=True,
    subcommand_metavar="[SESSION | COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="ctxlens-tui", message="ctxlens-tui %(version)s")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """See inside Claude Code's context window.

    With no command, opens the pane on SESSION: an id or its start, a name, or the path of a feed or a transcript.
    With no SESSION either, follows the session beside it, else this project's newest, else the newest.
    If no session is running, it opens on the list of past ones.
    """
    if ctx.invoked_subcommand is None:
        ctx.invoke(run_watch)


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        cli(prog_name="ctxlens-tui")
    except OSError as error:
        filename_suffix = text.sanitize_line(f": {error.filename}") if error.filename else ""
        sys.exit(f"Error: {text.describe_error(error)}{filename_suffix}")
    finally:
        gc.freeze()  # skips the final garbage collection, which would traverse every object
