"""Generates synthetic sessions of a given size from a seed."""

import json
import os
import random
import shutil
import time

from ctxlens_tui.app.demo.session_builder import SessionBuilder, ToolCall
from ctxlens_tui.feeds.storage.paths import AppPaths
from tests.support.commands import read_start_ticks

DAY_SECONDS = 86_400
MAX_RESULT_TOKENS = 25_000
COMPACTION_TOKENS = 330_000
SHORT_SESSION_COUNT = 1000
HISTORY_SESSION_COUNTS = (10, 170)
HUGE_HISTORY_SESSION_COUNT = 1700


class RealisticSessionBuilder(SessionBuilder):
    """Also copies each tool result into `toolUseResult`, as Claude Code does."""

    def add_row(self, kind, **fields):
        content = fields.get("message", {}).get("content")
        if kind == "user" and isinstance(content, list):
            fields["toolUseResult"] = {"stdout": content[0].get("content"), "stderr": "", "interrupted": False}
        super().add_row(kind, **fields)


def build_app_paths(home_directory):
    data_directory = os.path.join(home_directory, ".local", "share", "ctxlens-tui")
    return AppPaths(data_directory, os.path.join(home_directory, ".claude"))


def add_random_turns(session, rng, *, min_requests=1, min_megabytes=0, result_tokens=650, compacts=True):
    """Append turns until `session` has `min_requests` more requests and a transcript of `min_megabytes`."""
    request_count = 0
    while request_count < min_requests or os.path.getsize(session.transcript) < min_megabytes * 1e6:
        session.add_prompt(rng.randint(10, 200))
        for _ in range(rng.randint(1, 12)):
            calls = _build_random_calls(session, rng, result_tokens)
            text_tokens, thinking_tokens = rng.randint(5, 40), rng.choice((0, 0, result_tokens // 3))
            session.add_response(*calls, text_tokens=text_tokens, thinking_tokens=thinking_tokens)
            request_count += 1
            if compacts and session.used > COMPACTION_TOKENS:
                session.add_compaction()
        if rng.random() < 0.02:
            session.at += 400  # longer than the cache TTL
        session.add_response(text_tokens=rng.randint(20, 20 + result_tokens // 2))
        request_count += 1


def _build_random_calls(session, rng, median_tokens):
    """Return one or two Read or Bash calls with log-normal result sizes."""
    call_count = rng.choice((1, 1, 1, 2))
    sizes = [min(round(median_tokens * rng.lognormvariate(0, 1)) + 15, MAX_RESULT_TOKENS) for _ in range(call_count)]
    return [
        session.build_read_call(f"src/module{rng.randrange(400)}.py", size)
        if rng.random() < 0.5
        else ToolCall("Bash", {"command": f"pytest -k case{rng.randrange(999)}"}, size)
        for size in sizes
    ]


def create_session(home_directory, seed, *, feed=True, **turn_options):
    """Write a session that started 29 days ago. Return its builder, whose further rows have the current time."""
    started_at = time.time() - 29 * DAY_SECONDS
    session = RealisticSessionBuilder(build_app_paths(home_directory), started_at, seed=seed, feed=feed)
    add_random_turns(session, random.Random(seed), **turn_options)
    session.clock = time.time
    return session


def build_pane_command(context, home_directory):
    """Return the command that opens the newest session's lens. With no client running it would open the browser."""
    session = SessionBuilder(build_app_paths(home_directory), time.time(), seed=2**40, feed=False)
    session.record_client_state("idle", time.time(), procStart=read_start_ticks(os.getpid()))
    return [context.tui]


def create_short_sessions(home_directory, seed):
    """Write SHORT_SESSION_COUNT sessions, half of them with a feed, and return their builders."""
    return [
        create_session(home_directory, seed + index, min_requests=8, feed=index % 2 == 0)
        for index in range(SHORT_SESSION_COUNT)
    ]


def delete_derived_data(home_directory):
    """Delete the digests and the cache directory, which contains the index, so that the next run is cold."""
    app_paths = build_app_paths(home_directory)
    for directory in (app_paths.digests_directory, app_paths.cache_directory):
        shutil.rmtree(directory, ignore_errors=True)


def generate_histories(context, *, include_huge):
    """Yield (label, home directory) for each synthetic history, then for a copy of the `--history` directories."""
    session_counts = list(HISTORY_SESSION_COUNTS)
    if include_huge:
        session_counts.append(HUGE_HISTORY_SESSION_COUNT)
    for session_count in session_counts:
        home_directory = context.create_home_directory()
        _write_history(build_app_paths(home_directory), context.seed, session_count)
        yield f"{session_count} synthetic sessions", home_directory
    if context.options.history:
        home_directory = context.create_home_directory()
        for directory in context.options.history:
            shutil.copytree(directory, build_app_paths(home_directory).projects_directory, dirs_exist_ok=True)
        yield "real sessions", home_directory


def _write_history(app_paths, seed, session_count):
    rng = random.Random(seed)
    for index in range(session_count):
        started_at, project = time.time() - rng.uniform(1, 28) * DAY_SECONDS, f"/work/p{index % 9}"
        session = RealisticSessionBuilder(app_paths, started_at, seed=seed + index, project=project, feed=False)
        min_requests = 1 + min(900, round(rng.lognormvariate(3.6, 1.1)))
        add_random_turns(session, rng, min_requests=min_requests, result_tokens=600)


def resize_feed(session, line_count):
    """Give the feed exactly `line_count` lines, by repeating its last record or dropping its oldest ones."""
    path = session.home.get_feed_path(session.id)
    with open(path, "rb") as file:
        lines = file.readlines()
    lines += [lines[-1]] * max(0, line_count - len(lines))
    with open(path, "wb") as file:
        file.writelines(lines[-line_count:])


def encode_payload(session, project_directory):
    """Return the current payload of `session` as JSON bytes, with `project_directory` as its workspace."""
    directory = str(project_directory)
    workspace_fields = {"cwd": directory, "workspace": {"current_dir": directory, "project_dir": directory}}
    return json.dumps(session.build_payload() | workspace_fields).encode()
