"""The JSON lines that the plugin and the pane's process exchange on its stdin and stdout."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ctxlens_tui.app.tui.client.frames import Frame

READ_BYTES = 2**16
MAX_LINE_BYTES = 2**20

Coordinate = Annotated[int, Meta(ge=-100_000, le=100_000)]
Length = Annotated[int, Meta(ge=1)]


class ClientState(Struct, tag="state"):
    """Sent first, and again whenever a field changes."""

    columns: Length
    rows: Length
    session_id: Annotated[str, Meta(min_length=1)]
    transcript_path: str = ""
    theme: str = ""  # the value of Claude Code's setting
    needs_click: bool = False  # whether keys arrive only after a click in the pane


class KeyInput(Struct, tag="key"):
    key: Annotated[str, Meta(min_length=1, max_length=1000)]  # Claude Code's name of a key, or the typed text
    ctrl: bool = False
    shift: bool = False
    meta: bool = False


class PointerInput(Struct, tag="pointer"):
    action: Literal["down", "move", "up"]
    x: Coordinate
    y: Coordinate
    button: Literal["left", "middle", "right"] | None = None


class WheelInput(Struct, tag="wheel"):
    x: Coordinate
    y: Coordinate
    rows: int  # negative towards the top


class ScreenRequest(Struct, tag="screen"):
    name: str


class CopyRequest(Struct, tag="copy"):
    text: str


class ErrorReport(Struct, tag="error"):
    """The line to display after the process has exited."""

    text: str


type InputMessage = ClientState | KeyInput | PointerInput | WheelInput | ScreenRequest
type OutputMessage = Frame | CopyRequest | ErrorReport


def read_messages() -> Iterator[InputMessage]:
    """Yield the messages on stdin until EOF, skipping invalid lines."""
    decoder: msgspec.json.Decoder[InputMessage] = msgspec.json.Decoder(InputMessage)
    for line in _read_lines():
        try:
            message = decoder.decode(line)
        except ValueError, RecursionError:
            continue
        yield message


def write_message(message: OutputMessage) -> None:
    """Write `message` to stdout. A closed pipe is ignored, because EOF on stdin follows it."""
    data = memoryview(msgspec.json.encode(message) + b"\n")
    with suppress(OSError):
        while data:
            data = data[os.write(1, data) :]


def _read_lines() -> Iterator[bytes]:
    """Read without `sys.stdin`, whose lock a blocked daemon thread would hold while the interpreter exits."""
    pending = b""
    with suppress(OSError):
        while chunk := os.read(0, READ_BYTES):
            *lines, pending = (pending[:MAX_LINE_BYTES] + chunk).split(b"\n")
            yield from lines
