"""Reads and writes digests: parsed sessions stored on disk.

A digest lets a session reopen without parsing, and preserves it after its transcript is deleted.
"""

import os
from contextlib import suppress
from itertools import count
from zlib import crc32

import msgspec
from msgspec.structs import replace

from ctxlens_tui.feeds.storage import cache
from ctxlens_tui.feeds.storage.feed_format import NewerFormatError
from ctxlens_tui.feeds.storage.files import open_regular_file, rename_file, replace_file
from ctxlens_tui.feeds.storage.paths import ARCHIVE_SEPARATOR
from ctxlens_tui.feeds.storage.tail import ReadPosition, read_line_at
from ctxlens_tui.feeds.transcript.labels import SHELL_TOOLS, redact_unknown_program
from ctxlens_tui.feeds.transcript.records import Checkout, ParsedSession, StoredReadPosition
from ctxlens_tui.feeds.transcript.requests import mark_stored_returns
from ctxlens_tui.feeds.transcript.shapes import hide_unknown_headings
from ctxlens_tui.feeds.transcript.subagents import mark_copies

FORMAT_VERSION = 1


class _VersionHeader(msgspec.Struct):
    version: int = msgspec.field(name="v")


class DigestHeader(_VersionHeader):
    """The first line of a digest. The second line is the body, a `ParsedSession`."""

    reader_revision: int = msgspec.field(name="reader")
    transcript: str
    position: StoredReadPosition = msgspec.field(name="mark")
    request_count: int = msgspec.field(name="requests")
    last_request_id: str = msgspec.field(name="last_request")
    checksum: int  # CRC-32 of the body


def read_header(path: str) -> DigestHeader:
    """Return the header of the digest at `path`. Raise OSError, ValueError or NewerFormatError."""
    line = read_line_at(path, 0)
    if msgspec.json.decode(line, type=_VersionHeader).version > FORMAT_VERSION:
        raise NewerFormatError
    return msgspec.json.decode(line, type=DigestHeader)


def read_digest(path: str) -> tuple[DigestHeader, ParsedSession]:
    """Return the header and the migrated body of the digest at `path`.

    Raise OSError if it is unreadable, ValueError if it is corrupt, or NewerFormatError.
    """
    read_header(path)
    with open_regular_file(path) as file:
        header_line, _, body = file.readall().partition(b"\n")
    header, body = msgspec.json.decode(header_line, type=DigestHeader), body.strip()
    if (checksum := crc32(body)) != header.checksum:
        raise ValueError(f"{path}: CRC-32 is {checksum:08x}, expected {header.checksum:08x}")
    parsed = msgspec.json.decode(body, type=ParsedSession)
    if not parsed.has_valid_indexes():
        raise ValueError(f"{path}: the body has an out-of-range index or a cycle of requests")
    if header.reader_revision < 2:
        _migrate_to_revision_2(parsed)
    if header.reader_revision < 3:
        _migrate_to_revision_3(parsed)
    return header, parsed


def _migrate_to_revision_3(parsed: ParsedSession) -> None:
    """Apply the changes that need no transcript. This is idempotent, as a migrated session may be saved again."""
    for conversation in (parsed, *(agent.get_session_view() for agent in parsed.agents.values())):
        hide_unknown_headings(conversation)
        mark_stored_returns(conversation)


def _migrate_to_revision_2(parsed: ParsedSession) -> None:
    """Redact shell labels and mark copied requests, in memory. The file is rewritten only from its transcript."""
    for item in parsed.items:
        if item.group in SHELL_TOOLS:
            item.label = redact_unknown_program(item.label)
    mark_copies(parsed)


def write_digest(path: str, parsed: ParsedSession, transcript: str, position: ReadPosition) -> DigestHeader:
    """Write `parsed` to `path` and return its header. Raise OSError or NewerFormatError.

    An existing digest is archived first if it has a request that `parsed` lacks.
    """
    body = msgspec.json.encode(parsed)
    header = DigestHeader(
        FORMAT_VERSION, cache.REVISION, transcript, position, len(parsed.requests), parsed.requests[-1].id, crc32(body)
    )
    if os.path.exists(path) and (archive_tag := _get_archive_tag(path, parsed)):
        _archive_digest(path, _find_unused_path(f"{path.removesuffix('.jsonl')}{ARCHIVE_SEPARATOR}{archive_tag}"))
    _write_file(path, header, body)
    return header


def _write_file(path: str, header: DigestHeader, body: bytes) -> None:
    replace_file(path, msgspec.json.encode(header), b"\n", body, b"\n", durable=True)


def _archive_digest(path: str, archive_path: str) -> None:
    """Move the digest to `archive_path`, without the headings that `read_digest` hides."""
    with suppress(ValueError):  # a damaged digest is archived unchanged
        if read_header(path).reader_revision < 3:
            header, parsed = read_digest(path)
            body = msgspec.json.encode(parsed)
            _write_file(path, replace(header, checksum=crc32(body)), body)
    rename_file(path, archive_path)


def _find_unused_path(stem: str) -> str:
    """Return a path that starts with `stem` and does not exist, so that no archived digest is overwritten."""
    paths = (f"{stem}{f'-{number}' if number else ''}.jsonl" for number in count())
    return next(path for path in paths if not os.path.exists(path))


def _get_archive_tag(path: str, parsed: ParsedSession) -> str:
    """Return the archive name suffix for the digest at `path`, or "" if `parsed` contains all its requests."""
    try:
        existing = read_header(path)
    except ValueError:
        return "damage"
    is_covered = existing.request_count <= len(parsed.requests) and any(
        existing.last_request_id in (request.id, request.message_id) for request in reversed(parsed.requests)
    )
    return "" if is_covered else f"{existing.checksum:08x}"


def add_environment(path: str, expected: DigestHeader, parsed: ParsedSession) -> None:
    """Store the checkouts and settings of `parsed` in the digest at `path`, if its checksum matches `expected`.

    Every other field keeps its bytes, and the header keeps its reader revision. Raise OSError.
    """
    if not parsed.settings and all(checkout == Checkout(directory) for directory, checkout in parsed.checkouts.items()):
        return  # nothing to add, so avoid rewriting the only copy of this session
    with open_regular_file(path) as file:
        body = file.readall().partition(b"\n")[2].strip()
    if crc32(body) != expected.checksum:
        return
    fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    body = msgspec.json.encode({**fields, "checkouts": parsed.checkouts, "settings": parsed.settings})
    _write_file(path, replace(expected, checksum=crc32(body)), body)
