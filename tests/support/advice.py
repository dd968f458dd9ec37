"""Builds histories that trigger each kind of advice, and computes that advice in process."""

import os
import time
from pathlib import Path

from ctxlens_tui.app.demo.session_builder import generate_filler
from ctxlens_tui.feeds.simulation.recommendations import recommend_changes
from ctxlens_tui.feeds.simulation.settings import merge_json
from ctxlens_tui.feeds.storage.claude_settings import read_settings
from ctxlens_tui.feeds.transcript.labels import normalize_server_name
from tests.support.commands import write_file
from tests.support.sessions import ResumableSessionBuilder, query_usage


def write_sessions(
    home, *, turn_count=12, growth_tokens=200, pause_seconds=0, ttl="5m", prepare=None, project=None, first_seed=0
):
    """Write three sessions of `project`, by default the working directory. Call `prepare` on each first."""
    for seed in range(first_seed, first_seed + 3):
        start = time.time() - 2 * 10**6 + seed % 6 * 2 * 10**5
        session = ResumableSessionBuilder(home, start, seed=seed, project=str(project or os.getcwd()), feed=False)
        session.ttl = ttl
        if prepare:
            prepare(session)
        for index in range(turn_count):
            session.at += pause_seconds
            session.add_turn(session.build_read_call(f"{index}.py", growth_tokens))


def write_long_sessions(home, **options):
    write_sessions(home, turn_count=55, growth_tokens=6000, **options)


def add_attachment(session, token_count, **attachment):
    session.add_row("attachment", attachment=attachment, rendered=[{"content": generate_filler(token_count)}])
    session._pending += token_count


def add_server(session, name, *, tool_tokens=9000, instruction_tokens=0):
    session.tools[f"mcp__{normalize_server_name(name)}__search"] = tool_tokens
    if instruction_tokens:
        blocks = [generate_filler(instruction_tokens)]
        add_attachment(
            session, instruction_tokens, type="mcp_instructions_delta", addedNames=[name], addedBlocks=blocks
        )


def add_skills(session, tokens_by_name):
    content = "".join(f"- {name}: {generate_filler(token_count)}\n" for name, token_count in tokens_by_name.items())
    add_attachment(session, sum(tokens_by_name.values()), type="skill_listing", content=content)


def add_paused_subagent(session):
    """Add a subagent whose 5m cache expires before each of its requests."""
    for _ in range(8):
        session.at += 400
        usage = {"input_tokens": 3, "output_tokens": 200, "cache_read_input_tokens": 0}
        path_stem = os.path.join(session.transcript.removesuffix(".jsonl"), "subagents", "agent-a1")
        session._add_subagent_response(path_stem, usage | {"cache_creation_input_tokens": 50_000}, 0, 100)


def write_skill(claude_directory, name):
    write_file(Path(claude_directory, "skills", name, "SKILL.md"), "---\ndescription: Does one job\n---\nDo the job.")


def compute_advice(home, project=""):
    queries = query_usage(home)
    return recommend_changes(queries.load_history(), queries.report, home, str(project))


def get_changes(advice):
    """Return the changes of `advice` by the value of their `SettingKind`."""
    return {change.option.kind.value: change for change in advice.changes}


def merge_settings(path, setting):
    write_file(path, merge_json(read_settings(str(path)), setting))
