"""Generates random sessions for the property tests."""

import random
import time
from contextlib import contextmanager

from hypothesis import strategies as st

from ctxlens_tui.app.demo.scenarios import create_temporary_paths
from tests.support.sessions import ResumableSessionBuilder

SEEDS = st.integers(0, 2**32)


@contextmanager
def create_random_session(seed, turn_count=10):
    """Yield the builder of a session in a temporary directory, with a random event before each turn."""
    rng = random.Random(seed)
    with create_temporary_paths() as app_paths:
        builder = ResumableSessionBuilder(app_paths, time.time() - 86_400, seed=seed)
        checkpoints = []
        for turn_index in range(turn_count):
            event = rng.choice(("compact", "rewind", "resume", "idle", "tools", "model", "agent", "", "", ""))
            if event == "compact" and turn_index > 0:
                builder.add_compaction()
                checkpoints.clear()
            elif event == "rewind" and len(checkpoints) > 1:
                del checkpoints[rng.randrange(1, len(checkpoints)) :]
                builder.rewind_to(checkpoints[-1])
            elif event == "resume":
                builder.resume_in_process(str(99_999_000 + turn_index))
            elif event == "tools":
                builder.tools[f"mcp__server__tool{turn_index}"] = 700
                checkpoints.clear()
            elif event == "model":
                builder.model = rng.choice(("claude-opus-5-6", "claude-sonnet-5-6"))
            elif event == "agent":
                builder.add_subagent("Explore", "Look", [9000, 12_000])
            elif event == "idle":
                builder.at += 400
            calls = [
                builder.build_read_call(f"{rng.randrange(5)}.py", rng.randint(20, 3000))
                for _ in range(rng.randrange(3))
            ]
            builder.add_turn(*calls, text_tokens=rng.randint(10, 400), thinking_tokens=rng.choice((0, 200)))
            checkpoints.append(builder.create_checkpoint())
        yield builder
