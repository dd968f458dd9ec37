"""Only the program name of a shell command is stored or written to Markdown."""

import json
import os
from pathlib import Path
from zlib import crc32

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxlens_tui.feeds.transcript.labels import parse_program
from tests.support.commands import read_file_tree, run_report, run_sessions, run_tui, write_file
from tests.support.sessions import build_bash_call

SECRET = "hunter2"
# Each function encloses a space-separated sequence of shell tokens in a single token.
QUOTING_FUNCTIONS = (
    lambda inner: "'" + inner.replace("'", "'\\''") + "'",
    lambda inner: '"' + inner.replace("\\", "\\\\").replace('"', '\\"') + '"',
    lambda inner: "$'" + inner.replace("\\", "\\\\").replace("'", "\\'") + "'",
    lambda inner: '"' + inner.replace("`", "``").replace('"', '`"') + '"',
    lambda inner: f"$(curl -H {inner} host)",
    lambda inner: f'"$(curl -H {inner} host)"',
    lambda inner: f"`echo {inner} x`",
    lambda inner: f'"${{UNSET:-{inner}}}"',
    lambda inner: f"<(echo {inner} x)",
    lambda inner: f"(a {inner} b)",
)
SIMPLE_SHELL_TOKENS = st.sampled_from(
    [SECRET, f"a\\ {SECRET}\\ b", f"a\xa0{SECRET}\xa0b", f'"Key: {SECRET} x"', f"'a {SECRET} b'"]
)
SHELL_TOKENS = st.recursive(
    SIMPLE_SHELL_TOKENS,
    lambda inner: st.builds(
        lambda quote, tokens: quote(" ".join(tokens)),
        st.sampled_from(QUOTING_FUNCTIONS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=4,
)
PREAMBLES = st.sampled_from(["KEY={} ", "KEY={}; ", "KEY=a{}\n", "cd {} && ", "cd {}\n", "# {}\n", "export KEY={} && "])


@settings(max_examples=1500)
@given(st.lists(st.builds(str.format, PREAMBLES, SHELL_TOKENS), max_size=3), SHELL_TOKENS)
def test_argument_is_never_parsed_as_program(preambles, argument):
    assert parse_program(f"{''.join(preambles)}run {argument}") in ("", "run", "cd", "export")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("pytest -q", "pytest"),
        ("cd \"$HOME/my shop\" && CI=1 KEY='a b' ./node_modules/.bin/jest", "jest"),
        ("cd D:\\work\\shop; go test", "go"),
        (f'T="$(curl -H "Authorization: {SECRET} x" host)"; run', ""),
    ],
)
def test_program_is_extracted_from_command(command, expected):
    assert parse_program(command) == expected


@pytest.fixture
def session_with_leak(shop):
    """A session whose digest has SECRET in a label, as parser revision 1 could store it."""
    shop.add_turn(
        build_bash_call(f'T="$(curl -H "Authorization: {SECRET} x" host)"; run', 9000),
        build_bash_call("git status", 8000),
    )
    run_report()
    header, body = Path(shop.home.get_digest_path(shop.id)).read_text().splitlines()
    body = body.replace('"Bash","Bash",', f'"Bash","Bash {SECRET}",')
    header = json.loads(header) | {"reader": 1, "checksum": crc32(body.encode())}
    assert SECRET in write_file(shop.home.get_digest_path(shop.id), f"{json.dumps(header)}\n{body}\n").read_text()
    return shop


def test_stored_label_is_repaired_if_transcript_exists(session_with_leak):
    run_sessions()
    assert [
        path for path, data in read_file_tree(session_with_leak.home.data_directory).items() if SECRET.encode() in data
    ] == []


@pytest.mark.parametrize(
    "discard_transcript", [os.unlink, lambda path: write_file(path, "")], ids=["deleted", "emptied"]
)
def test_digest_without_transcript_is_kept_and_shows_only_known_programs(session_with_leak, discard_transcript):
    discard_transcript(session_with_leak.transcript)
    session_with_leak.add_subagent("Explore", "Look", [9000])
    stored = read_file_tree(session_with_leak.home.digests_directory)
    assert [item["label"] for item in run_report()["items"][:2]] == ["Bash", "Bash git"]
    assert (
        SECRET in run_tui("report", "--format", "markdown"),
        read_file_tree(session_with_leak.home.digests_directory),
    ) == (
        False,
        stored,
    )
