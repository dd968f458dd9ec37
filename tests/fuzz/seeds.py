"""Writes the fuzzer's seed inputs: a small session with one event of each kind."""

import json
import re
from pathlib import Path

from ctxlens_tui.app.demo.session_builder import FILLER_SENTENCE
from ctxlens_tui.app.plugin.main import record_turn
from tests.support.payloads import build_turn_event
from tests.support.sessions import ResumableSessionBuilder, build_bash_call, load_session
from tests.support.transcripts import format_context_table

CONTEXT_TABLE = format_context_table(
    {"System prompt": "2.3k", "System tools": "9k", "Skills": "900", "Autocompact buffer": "33k"}
)


def write_seeds(app_paths):
    """Write the seed session. Return its id and the paths of its feed, transcript and digest, by kind."""
    builder = ResumableSessionBuilder(app_paths, 1_790_000_000)
    builder.extra_fields["rate_limits"] = {"five_hour": {"used_percentage": 80, "resets_at": 1_990_000_000}}
    builder.tools = {"Read": 900, "mcp__tracker__search": 300}
    builder.add_turn(builder.build_read_call("a.py", 300), thinking_tokens=20)
    builder.add_row("user", isMeta=True, message={"content": CONTEXT_TABLE})
    checkpoint = builder.create_checkpoint()
    builder.add_turn()
    builder.rewind_to(checkpoint)
    builder.add_subagent("Explore", "Look", [9000])
    builder.tools["Bash"] = 300
    builder.add_turn(build_bash_call("cat a.py", 300))
    builder.add_row("system", subtype="microcompact_boundary", microcompactMetadata={"compactedToolIds": ["x"]})
    builder.add_row("system", tag="auto_compact_window", content="now autocompacts near 400k tokens")
    builder.add_compaction()
    builder.model = "claude-sonnet-4-5"
    builder.add_turn()
    builder.at += 400
    builder.add_turn()
    record_turn(app_paths, build_turn_event(builder.used, model=builder.model) | {"session_id": builder.id})
    load_session(app_paths, builder.id).files.save_state()
    transcript = Path(builder.transcript)
    filler_pattern = f"({re.escape(json.dumps(FILLER_SENTENCE)[1:-1])})+"
    transcript.write_text(re.sub(filler_pattern, r"\1", transcript.read_text()))  # short inputs fuzz faster
    return builder.id, {
        "feed": Path(app_paths.get_feed_path(builder.id)),
        "transcript": transcript,
        "digest": Path(app_paths.get_digest_path(builder.id)),
    }
