"""Read complete lines incrementally from a growing file."""

import os
from _io import FileIO
from zlib import crc32

from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.errors import CtxlensError
from ctxlens_tui.feeds.storage.files import open_regular_file

MAX_LINE_BYTES = 64 * 2**20
CHUNK_BYTES = 2**19
FINGERPRINT_BYTES = 1024
OVERLONG_LINE = b"<overlong line>"  # replaces a line longer than MAX_LINE_BYTES; not valid JSON

# (offset, fingerprint): the number of bytes read, and a checksum of both ends of that range. Digests store this pair.
ReadPosition = tuple[int, int]
START_POSITION: ReadPosition = (0, 0)


class FileReplacedError(CtxlensError):
    """The file's content before the read position has changed."""


def get_offset(position: ReadPosition) -> int:
    offset, _ = position
    return offset


def read_lines(path: str, position: ReadPosition) -> tuple[list[bytes], ReadPosition]:
    """Return the next chunk of lines after `position`, without line feeds, and the position after them.

    The list is empty if there is no new complete line. Raise FileReplacedError if the fingerprint does not match.
    """
    offset, fingerprint = position
    with open_regular_file(path) as file:
        if _compute_fingerprint(file, offset) != fingerprint:
            raise FileReplacedError
        file.seek(offset)
        chunk = file.read(CHUNK_BYTES)
        lines = chunk.split(b"\n")
        partial_line = lines.pop()
        if lines:
            offset += len(chunk) - len(partial_line)
        elif partial_line:
            lines, offset = _read_complete_line(file, offset)
        return lines, (offset, _compute_fingerprint(file, offset))


def read_to_end(path: str, position: ReadPosition) -> tuple[list[bytes], ReadPosition]:
    """Return all lines after `position`, and the final position. Unbounded, so `position` should be near the end."""
    lines: list[bytes] = []
    while True:
        new_lines, position = read_lines(path, position)
        if not new_lines:
            return lines, position
        lines += new_lines


def find_position_near_end(path: str, max_bytes: int) -> ReadPosition:
    """Return a position at most `max_bytes` before the end of the file. It may be in the middle of a line."""
    with open_regular_file(path) as file:
        offset = max(0, os.fstat(file.fileno()).st_size - max_bytes)
        return offset, _compute_fingerprint(file, offset)


def find_position_near_end_or_start(path: str, max_bytes: int) -> ReadPosition:
    """Return a position at most `max_bytes` before the end of the file, or START_POSITION if it is unreadable."""
    try:
        return find_position_near_end(path, max_bytes)
    except OSError:
        return START_POSITION  # the first read raises the error again


def read_line_at(path: str, offset: int) -> bytes:
    """Return the line that starts at `offset`, or b"" if it is incomplete."""
    with open_regular_file(path) as file:
        lines, _ = _read_complete_line(file, offset)
    return lines[0] if lines else b""


def _compute_fingerprint(file: FileIO, offset: int) -> int:
    """Return the CRC-32 of the first and last FINGERPRINT_BYTES before `offset`."""
    length = min(offset, FINGERPRINT_BYTES)
    file.seek(0)
    head = file.read(length)
    file.seek(offset - length)
    return crc32(head + file.read(length))


def _read_complete_line(file: FileIO, start: int) -> tuple[list[bytes], int]:
    """Return `([line], end_offset)` for the line at `start`, or `([], start)` if it is incomplete.

    The line may span several chunks. A last line without a line feed is complete if it is a valid JSON object.
    """
    file.seek(start)
    line, length, line_feed = bytearray(), 0, b""
    while not line_feed and (chunk := file.read(min(CHUNK_BYTES, 4096 + length))):
        part, line_feed, _ = chunk.partition(b"\n")
        length += len(part)
        if length <= MAX_LINE_BYTES:
            line += part
    if length > MAX_LINE_BYTES:
        return [OVERLONG_LINE], start + length + len(line_feed)
    if line_feed or _is_complete_json(line):
        return [bytes(line)], start + length + len(line_feed)
    return [], start


def _is_complete_json(line: bytearray) -> bool:
    if not line[-8:].rstrip().endswith(b"}"):
        return False
    try:
        values.parse_json(line.decode(errors="replace"))
    except ValueError:
        return False
    return True
