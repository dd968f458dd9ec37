"""Which lines of a system prompt are stored as headings."""

from pathlib import Path

import pytest

from ctxlens_tui.app.demo.session_builder import generate_filler
from ctxlens_tui.feeds.readers.digest import read_digest
from ctxlens_tui.feeds.storage import cache
from ctxlens_tui.feeds.transcript import shapes
from ctxlens_tui.feeds.transcript.shapes import split_sections
from tests.support.sessions import assert_token_totals, load_json_report, load_session, write_old_digest
from tests.support.transcripts import Transcript

SECRET = "Swordfish"  # a valid title, so only its position shows that it is a comment


def get_headings(prompt):
    sections = list(split_sections(prompt))
    assert "\n".join(text for _, text in sections) == prompt
    return [heading for heading, _ in sections]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "block",
    [
        "```sh\n# {}\n```",
        "~~~\n# {}\n~~~",
        "  ```sh title='a b'\n# {}\n  ```",
        "1. ```\n# {}\n   ```",
        "Run this: ```sh\n# {}\n```",
        "````md\n```\n# {}\n```\n````",
        "```\n~~~\n# {}\n`````",
        "```\n```sh\n# {}\n```",
        "```\n    ```\n# {}\n```",
        "#!/bin/sh\n# {}\npsql",
        "# connect with\n# {}\npsql",
        "# Password is {}\npsql",
        "# Use {}2\npsql",
        "# DB={}\npsql",
        "# connect as {}\npsql",
        "Inline ```code``` and a ``` in a sentence open no block.",
    ],
)
def test_comment_is_not_heading(block, newline):
    prompt = f"You help.\n\n# Database\n\n{block.format(SECRET)}\n\n# Release notes\nBe brief.".replace("\n", newline)
    assert get_headings(prompt) == ["Introduction", "Database", "Release notes"]


def test_unclosed_fence_extends_to_end_of_prompt():
    assert get_headings(f"# Database\n```\npsql\n\n# {SECRET}\npsql") == ["Database"]


def test_known_headings_need_not_look_like_titles():
    assert get_headings("# auto memory\n# Output Style: Pirate") == ["auto memory"]
    assert get_headings("# auto memory\n\n# Output Style: Pirate") == ["auto memory", "Output Style: Pirate"]


@pytest.fixture
def transcript(home):
    """A session whose system prompt gains a fenced comment, and whose subagent has the same prompt."""
    main = Transcript(home)
    base_prompt = f"{generate_filler(2000)}\n# Memory\n{generate_filler(900)}"
    prompts = (base_prompt, f"{base_prompt} More.\n```sh\n# {SECRET}, or {SECRET}\n{generate_filler(500)}\n```")
    for conversation in (main, main.add_subagent("a1")):
        for index, prompt in enumerate(prompts):
            conversation.add_raw_row(
                type="api-request-shape", shapeHash=str(index), shape={"system": prompt, "tools": []}
            )
            conversation.add_turn(3000 + 600 * index, read=0)
    return main


def split_at_every_comment(prompt):
    first, *rest = prompt.split("\n# ")
    return [("Introduction", first), *((section.partition("\n")[0], section) for section in rest)]


@pytest.fixture
def old_digest(transcript, monkeypatch):
    """The path of a digest of revision 2, which has the comment as a heading."""
    with monkeypatch.context() as patched:
        patched.setattr(shapes, "split_sections", split_at_every_comment)
        patched.setattr(cache, "REVISION", 2)
        files = load_session(transcript.home, transcript.id).files
        files.save_state()
        path = files.source.get_digest_path(transcript.home)
        write_old_digest(path, files.parsed, str(transcript.path), files.transcript.position, revision=2)
    assert Path(path).name in find_files_with_secret(path)
    return path


def find_files_with_secret(digest_path):
    files = (path for path in Path(digest_path).parent.parent.rglob("*") if path.is_file())
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("is_shortened", [False, True])
def test_reparsing_removes_comment_from_disk(transcript, old_digest, is_shortened):
    if is_shortened:
        transcript.path.write_bytes(b"".join(transcript.path.read_bytes().splitlines(keepends=True)[:3]))
    load_session(transcript.home, transcript.id).files.save_state()
    assert find_files_with_secret(old_digest) == []
    archived = [read_digest(str(path))[1] for path in Path(old_digest).parent.glob("*-before-*")]
    assert [len(parsed_session.requests) for parsed_session in archived] == ([2] if is_shortened else [])


def test_old_digest_without_transcript_hides_unknown_headings(transcript, old_digest):
    transcript.path.unlink()
    report = load_json_report(transcript.home, transcript.id)
    assert_token_totals(report)
    labels = {item["label"] for item in report["items"] if item["category"] == "system prompt"}
    assert labels == {"Introduction", "Memory", "hidden heading"}

    header, parsed_session = read_digest(old_digest)
    assert SECRET not in repr(parsed_session)
    description = parsed_session.requests[1].change_descriptions["system_prompt_changed"]
    assert description.startswith("added hidden heading, hidden heading; edited Memory (≈+")
    write_old_digest(old_digest, parsed_session, header.transcript, header.position, header.reader_revision)
    assert read_digest(old_digest)[1] == parsed_session
