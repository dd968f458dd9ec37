"""Renders the shim's opt-in output: the segments outside the default line, and the agent panel's rows.

The shim imports this module only when that output is requested. A segment returns no parts if its data is missing.
"""

import os
import time

from ctxlens_tui.app.shim.line import LinePart, StatusLineView, render_quota
from ctxlens_tui.feeds import text, values
from ctxlens_tui.feeds.payload.fields import SubagentTask, parse_quotas, parse_subagent_tasks
from ctxlens_tui.feeds.storage import slots_record
from ctxlens_tui.feeds.storage.cache import CacheFile
from ctxlens_tui.feeds.storage.files import read_small_file
from ctxlens_tui.feeds.storage.paths import sanitize_file_stem
from ctxlens_tui.feeds.text import (
    BLUE,
    CYAN,
    GRAY,
    GREEN,
    PURPLE,
    RED,
    YELLOW,
    convert_to_ascii,
    measure_width,
    truncate_to_width,
)
lazy from ctxlens_tui.app.shim import child
lazy from ctxlens_tui.feeds.payload import fields
lazy from ctxlens_tui.feeds.pricing import PriceList, TokenUsage, compute_cost

GIT_STATUS_TIMEOUT_SECONDS = 0.07
GIT_BRANCH_TIMEOUT_SECONDS = 0.025
PRICE_BUCKET_TOKENS = 50_000  # every price tier starts at a multiple of this
MIN_LABEL_WIDTH = 8
ROW_SEPARATOR = " · "

DIRTY_STATE_COLOURS = frozendict({True: YELLOW, False: CYAN, None: ""})
MODEL_COLOURS = frozendict(opus=RED, sonnet=GREEN, haiku=BLUE)
REVIEW_COLOURS = frozendict(approved=GREEN, pending=YELLOW, changes_requested=RED, draft=GRAY)


class Prices(slots_record.SlotsRecord):
    """USD per token for reading the prompt cache and for rewriting it."""

    __slots__ = ("read", "rewrite")

    def __init__(self, read: float, rewrite: float) -> None:
        self.read, self.rewrite = read, rewrite


def render_directory(view: StatusLineView) -> list[LinePart]:
    return _build_labelled_parts("", text.collapse_home(view.working_directory), 45, use_separator=False)


def render_git_branch(view: StatusLineView) -> list[LinePart]:
    branch, remote, is_dirty = _read_git_status(view.working_directory)
    if not branch:
        return []
    dirty_marker = "*" if is_dirty else ""
    remote_suffix = f" → {remote}" if remote else ""
    return [
        LinePart(f"({branch}{dirty_marker}{remote_suffix})", 50, DIRTY_STATE_COLOURS[is_dirty], use_separator=False)
    ]


def render_model(view: StatusLineView) -> list[LinePart]:
    display_name, model_id = view.get_text("model", "display_name"), view.get_text("model", "id")
    family = fields.parse_model_family(model_id) or fields.parse_model_family(display_name)
    model_name = family.title() or display_name or model_id
    return _build_labelled_parts("", model_name, 48, MODEL_COLOURS.get(family, GRAY), use_separator=False)


def render_total_tokens(view: StatusLineView) -> list[LinePart]:
    total = view.state.counters.count_total_tokens()
    amount = f"{total / 1000:.0f}K" if 1000 <= total < 999_500 else text.format_tokens(total)
    return [LinePart(f"🎫 {amount}", 30, use_separator=False)] if total else []


def render_cost(view: StatusLineView) -> list[LinePart]:
    usd = values.parse_number(view.get_field("cost", "total_cost_usd"))
    return [] if usd is None else [LinePart(f"💰${usd:.2f}", 40, use_separator=False)]


def render_duration(view: StatusLineView) -> list[LinePart]:
    milliseconds = values.parse_number(view.get_field("cost", "total_duration_ms"))
    if milliseconds is None:
        return []
    return [LinePart(f"⏱{text.format_duration(milliseconds / 1000, approximate=True)}", 25, use_separator=False)]


def render_steering(view: StatusLineView) -> list[LinePart]:
    """Return the number of redirects made by amplihack's power-steering mode."""
    redirect_count = _read_amplihack_counter(view, "power-steering", "session_count")
    return [LinePart(f"🚦×{redirect_count}", 52, PURPLE, use_separator=False)] if redirect_count else []


def render_lock(view: StatusLineView) -> list[LinePart]:
    """Return a marker and an invocation count while amplihack's lock mode is active."""
    if not os.path.exists(os.path.join(view.record.project, ".claude", "runtime", "locks", ".lock_active")):
        return []
    invocation_count = _read_amplihack_counter(view, "locks", "lock_invocations.txt")
    return [LinePart(f"🔒×{invocation_count}" if invocation_count else "🔒", 53, YELLOW, use_separator=False)]


def render_quotas(view: StatusLineView) -> list[LinePart]:
    return [render_quota(quota, view.now) for quota in parse_quotas(view.record.payload, view.now)]


def render_session_name(view: StatusLineView) -> list[LinePart]:
    return _build_labelled_parts("", view.get_text("session_name"), 22)


def render_effort(view: StatusLineView) -> list[LinePart]:
    return _build_labelled_parts("effort ", view.get_text("effort", "level"), 15)


def render_vim_mode(view: StatusLineView) -> list[LinePart]:
    return _build_labelled_parts("", view.get_text("vim", "mode"), 65)


def render_agent_name(view: StatusLineView) -> list[LinePart]:
    return _build_labelled_parts("agent ", view.get_text("agent", "name") or view.get_text("agent_type"), 24)


def render_worktree(view: StatusLineView) -> list[LinePart]:
    worktree = view.get_text("worktree", "name") or view.get_text("workspace", "git_worktree")
    return _build_labelled_parts("worktree ", worktree, 23)


def render_changed_lines(view: StatusLineView) -> list[LinePart]:
    added = values.parse_count(view.get_field("cost", "total_lines_added"))
    removed = values.parse_count(view.get_field("cost", "total_lines_removed"))
    signed_counts = [f"{sign}{count}" for sign, count in (("+", added), ("-", removed)) if count is not None]
    return [LinePart(" ".join(signed_counts), 10)] if added or removed else []


def render_pull_request(view: StatusLineView) -> list[LinePart]:
    """Return the pull request's number, as a hyperlink if its URL is safe inside an escape sequence."""
    number, url = values.parse_count(view.get_field("pr", "number")), view.get_text("pr", "url")
    if number is None:
        return []
    is_safe_url = url.startswith(("https://", "http://")) and url.isascii() and url.isprintable()
    content = f"MR !{number}" if view.get_text("pr", "kind") == "mr" else f"PR #{number}"
    colour = REVIEW_COLOURS.get(view.get_text("pr", "review_state"), "")
    return [LinePart(content, 28, colour, link=url if is_safe_url else "")]


def render_next_request_cost(view: StatusLineView) -> list[LinePart]:
    """Return the cost of reading the context from the prompt cache, or of rewriting it if the cache is cold."""
    used_tokens = view.state.used
    if not used_tokens or view.state.counters.compute_totals().hit_ratio is None:
        return []
    prices = _load_prices(view, used_tokens)
    if prices is None:
        return []
    if view.is_cache_cold:
        return [LinePart(f"{text.format_cents(used_tokens * prices.rewrite)} next request", 58)]
    return [LinePart(f"{text.format_cents(used_tokens * prices.read)} per request", 58)]


# Keyed by the name that `--segments` accepts.
OPTIONAL_SEGMENTS = frozendict(
    dir=render_directory,
    git=render_git_branch,
    model=render_model,
    tokens=render_total_tokens,
    cost=render_cost,
    duration=render_duration,
    steering=render_steering,
    lock=render_lock,
    limits=render_quotas,
    name=render_session_name,
    effort=render_effort,
    vim=render_vim_mode,
    agent=render_agent_name,
    worktree=render_worktree,
    lines=render_changed_lines,
    pr=render_pull_request,
    next=render_next_request_cost,
)


def render_agent_rows(payload: values.JsonDict, *, ascii_only: bool) -> str:
    """Return one JSON line per row to replace in Claude Code's agent panel, with the agent's window usage and trend.

    A task without a token count is omitted, so it keeps its default row.
    """
    columns = values.parse_count(payload.get("columns")) or 80
    rows = (
        (task.id, _format_agent_row(task, columns, ascii_only)) for task in parse_subagent_tasks(payload) if task.tokens
    )
    return "\n".join(_encode_row(task_id, convert_to_ascii(row) if ascii_only else row) for task_id, row in rows)


def _encode_row(task_id: str, content: str) -> str:
    return f'{{"id":{values.quote_string(task_id)},"content":{values.quote_string(content)}}}'


def _format_agent_row(task: SubagentTask, columns: int, ascii_only: bool) -> str:
    """Return `task`'s label and metrics in `columns` cells. Trailing metrics are dropped to leave MIN_LABEL_WIDTH."""
    used_tokens = task.tokens or 0
    metrics = [text.format_tokens(used_tokens)]
    if task.window:
        percent = min(100, text.compute_percent(used_tokens, task.window))
        metrics = [f"ctx {percent}%", f"{text.format_tokens(used_tokens)}/{text.format_tokens(task.window)}"]
    if len(task.samples) > 1:
        metrics.append(text.render_sparkline(task.samples, 8))
    if task.status not in ("running", ""):
        metrics.append(text.sanitize_line(task.status))
    available_width = columns - len(ROW_SEPARATOR)
    while len(metrics) > 1 and measure_width(ROW_SEPARATOR.join(metrics)) + MIN_LABEL_WIDTH > available_width:
        metrics.pop()
    summary = ROW_SEPARATOR.join(metrics)
    label = text.sanitize_line(": ".join(filter(None, (task.name or task.kind, task.label))))
    label = truncate_to_width(
        convert_to_ascii(label) if ascii_only else label, max(0, available_width - measure_width(summary))
    )
    return truncate_to_width(label + ROW_SEPARATOR + summary if label else summary, columns)


def _build_labelled_parts(
    label: str, value: str, priority: int, colour: str = "", *, use_separator: bool = True
) -> list[LinePart]:
    """Return one part that shows `label` and `value`, or no parts if `value` is empty."""
    return [LinePart(label + value, priority, colour, use_separator=use_separator)] if value else []


def _read_git_status(directory: str) -> tuple[str, str, bool | None]:
    """Return the branch, remote and dirty state of the checkout at `directory`.

    The branch is empty outside a checkout. The dirty state is None if `git status` timed out.
    """
    if not directory:
        return "", "", None
    status_lines, exit_code = _run_git(
        directory, GIT_STATUS_TIMEOUT_SECONDS, "status", "--porcelain=v2", "--branch", "--no-ahead-behind"
    )
    if exit_code is None:
        refs, _ = _run_git(directory, GIT_BRANCH_TIMEOUT_SECONDS, "rev-parse", "--abbrev-ref", "HEAD", "@{upstream}")
        branch = refs[0] if refs else ""
        upstream = refs[1] if len(refs) > 1 else ""
        return branch, _parse_remote(upstream), None
    header_fields = (line.removeprefix("# ").partition(" ") for line in status_lines if line.startswith("# "))
    headers = {key: value for key, _, value in header_fields}
    branch = headers.get("branch.head", "")
    if branch == "(detached)":
        branch = headers.get("branch.oid", "")[:7]
    return branch, _parse_remote(headers.get("branch.upstream", "")), len(status_lines) > len(headers)


def _parse_remote(upstream: str) -> str:
    remote, slash, _ = upstream.partition("/")
    return remote if slash else ""


def _run_git(directory: str, timeout_seconds: float, *arguments: str) -> tuple[list[str], int | None]:
    """Run git in `directory` without optional locks. Return its output lines and exit code (None on timeout)."""
    try:
        # Disable core.fsmonitor, which lets a checkout's config run an arbitrary program.
        process = child.start_process(
            ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", directory, *arguments]
        )
    except OSError, ValueError:
        return [], 1
    output, exit_code = child.wait_for_process(process, timeout_seconds)
    return output.decode(errors="replace").splitlines(), exit_code


def _read_amplihack_counter(view: StatusLineView, mode: str, file_name: str) -> int | None:
    """Return the session's counter for `mode`, stored as a number or as `{"value": number}`. None if unreadable."""
    path = os.path.join(
        view.record.project, ".claude", "runtime", mode, sanitize_file_stem(view.record.session_id), file_name
    )
    try:
        counter = values.parse_json(read_small_file(path).decode())
    except OSError, ValueError:
        return None
    return values.parse_count(values.parse_dict(counter).get("value", counter))


def _load_prices(view: StatusLineView, used_tokens: int) -> Prices | None:
    """Return the session's prices at a context size of `used_tokens`, or None if its model has no price.

    Each result is cached on disk for the day, because importing the price list takes longer than running the shim.
    """
    model = view.state.window_config.model
    ttl = view.get_text("prompt_cache", "ttl")
    is_fast = view.get_field("fast_mode") is True
    cache_key = f"{model} {ttl} {is_fast} {(used_tokens - 1) // PRICE_BUCKET_TOKENS}"
    cache_file = CacheFile(
        view.app_paths, f"line-prices-{sanitize_file_stem(cache_key)}", "list", (cache_key, time.localtime()[:3])
    )
    data = cache_file.read()
    if data is None:
        listed = PriceList(view.app_paths).get_prices(model, used_tokens, fast=is_fast)
        rewrite = TokenUsage.build_rewrite(1, ttl)
        data = slots_record.serialize_record(
            Prices(listed.cache_read, compute_cost(rewrite, listed)) if listed else None
        )
        cache_file.write(data)
    prices = slots_record.deserialize_record(data)
    return prices if isinstance(prices, Prices) else None
