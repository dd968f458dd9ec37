"""Drives the process behind Claude Code's own pane through its stdin and stdout."""

import json
import sys
import time

import msgspec
import pytest
from textual.geometry import Size

from ctxlens_tui.app.tui.client.frames import MAX_SIZE, ScreenBuffer, TextRun, TextStyle
from ctxlens_tui.feeds import text
from tests.support.advice import write_long_sessions
from tests.support.client_pane import ClientPane
from tests.support.commands import write_file
from tests.support.pane import capture_screen
from tests.support.sessions import ResumableSessionBuilder

CLIENT_TREE_LIMIT = 100_000
CRASHING_PROGRAM = """
from ctxlens_tui.app.cli.main import main
from ctxlens_tui.app.tui.app import LensApp
def fail(self): raise KeyError("a secret from the conversation")
LensApp.action_help = fail
main()
"""


@pytest.fixture
def session(shop):
    for index in range(6):
        shop.add_turn(shop.build_read_call(f"src/part{index}.py", 4000 + index))
    return shop


@pytest.fixture
def pane(session):
    with ClientPane(session.id) as pane:
        pane.wait_for_text(f"{text.format_tokens(session.used)} of 400k", "auto-compact at")
        yield pane


def measure_tree_length(rows):
    """Return the length, as JavaScript counts it, of the JSON of the elements that cells.js builds from `rows`."""

    def build_element(props, children):
        return {"type": "Text", "props": props, "children": children}

    elements = [
        build_element({"wrap": "clip"}, [build_element(style, [run]) if style else run for run, style in runs])
        for runs in rows
    ]
    return len(json.dumps(elements, ensure_ascii=False, separators=(",", ":")).encode("utf-16-le")) // 2


def test_frames_match_standalone_pane_after_partial_updates(pane, session):
    expected = capture_screen(session.home, session.id, "2", "j", "j", size=(66, 40)).splitlines()[1:]
    pane.press_keys("3", "6", "2")
    pane.wait_for_text("part5.py", "by size")
    pane.press_keys("j", "j")
    pane.wait_until(lambda: [line.rstrip() for line in pane.lines[1:]] == expected)


def test_pane_follows_new_turn_and_new_session_id(pane, session):
    session.add_turn(session.build_read_call("more.py", 9000))
    pane.wait_for_text(f"{text.format_tokens(session.used)} of 400k")
    pane.send_state(session_id="cleared")
    pane.wait_for_text("waiting for the first response")
    other = ResumableSessionBuilder(session.home, time.time() - 9000, seed=7)
    other.add_turn(other.build_read_call("old.py", 70_000))
    pane.send_state(session_id=other.id, transcript_path=other.transcript)
    pane.wait_for_text(f"{text.format_tokens(other.used)} of 400k")


@pytest.mark.parametrize(
    ("key", "expected"), [("2", "by size"), ("$", "Bksp back"), ("?", "Keys and figures"), ("left", "back at turn")]
)
@pytest.mark.parametrize("back_key", ["escape", "backspace"])
def test_escape_is_claimed_only_below_top_level(pane, key, expected, back_key):
    assert not pane.frame["handles_escape"]
    pane.press_keys(key)
    pane.wait_until(lambda: expected in pane.text and pane.frame["handles_escape"])
    pane.press_keys(back_key)
    pane.wait_until(lambda: expected not in pane.text and not pane.frame["handles_escape"])


def test_backspace_deletes_filter_text_before_closing_input(pane):
    pane.press_keys("/")
    pane.wait_for_text("Bksp clears it")
    pane.press_keys("part3Z")  # keys that are read at once arrive as one
    pane.wait_for_text("Nothing matches. Bksp clears the filter.")
    pane.press_keys("backspace")
    pane.wait_until(lambda: "part3.py" in pane.text and "part4.py" not in pane.text)
    pane.press_keys(*["backspace"] * 5)
    pane.wait_for_text("Bksp clears it")
    pane.press_keys("backspace")
    pane.wait_for_text("part4.py", "2 contents")


def test_modifiers_and_named_keys(pane):
    pane.press_keys("tab", shift=True)
    pane.wait_for_text("turns ─")
    pane.press_keys("p", ctrl=True)
    pane.wait_for_text("Search for commands")
    pane.press_keys("every", "space", "session")
    pane.wait_until(lambda: "Browse every session" in pane.text and "Cache usage of every" not in pane.text)
    pane.press_keys("return")
    pane.wait_for_text("Bksp back", "/ search")


def test_click_and_wheel(pane):
    position = pane.find_text("?")
    for action in ("down", "up"):
        pane.send_message(type="pointer", action=action, button="left", **position)
    pane.wait_for_text("Keys and figures", "anywhere")
    pane.send_message(type="wheel", x=10, y=10, rows=3)
    pane.wait_until(lambda: "Keys and figures" in pane.text and "anywhere" not in pane.text)


@pytest.mark.parametrize(("columns", "rows"), [(76, 11), (1, 1), (200, 54), (5000, 2000)])
def test_frame_has_requested_size_within_client_limit(pane, columns, rows):
    pane.send_state(columns=columns, rows=rows)
    width, height = min(columns, MAX_SIZE.width), min(rows, MAX_SIZE.height)
    pane.wait_until(lambda: len(pane.lines) == height and max(map(len, pane.lines)) in (width - 1, width))
    assert measure_tree_length(pane.frame["rows"]) < CLIENT_TREE_LIMIT
    if rows == 11:
        pane.wait_for_text("window", "headroom", "auto-compact at", "cache", "1 lens")


@pytest.mark.parametrize("cell", ["x", '"', "𝐱", "e\u0301\u0301\u0301"])
def test_frame_with_a_style_in_every_cell_is_within_client_limit(cell):
    buffer = ScreenBuffer(MAX_SIZE)
    row = "".join(f"\x1b[1;38;2;{x % 256};0;0;48;2;0;0;9m{cell}\x1b[0m" for x in range(MAX_SIZE.width))
    buffer.apply_output("\n".join(f"\x1b[{y + 1};1H{row}" for y in range(MAX_SIZE.height)))
    rows = json.loads(msgspec.json.encode(buffer.build_rows(None)))
    assert measure_tree_length(rows) < CLIENT_TREE_LIMIT
    assert all(runs[0][0].startswith(cell) for runs in rows)


def test_buffer_overwrites_wide_characters_and_ignores_other_sequences():
    buffer = ScreenBuffer(Size(8, 1))
    buffer.apply_output("\x1b[1;1H日本語ab\n\x1b[9;1Hoff screen\x1b[1;1H")
    buffer.apply_output("\x1b]22;text\x07\x1b[1;3H\x1b[1;38;2;255;0;0mx\x1b[0m\x07\x1b[1;1H")
    assert buffer.build_rows(None) == [
        [TextRun("日", TextStyle()), TextRun("x", TextStyle("#ff0000", weight="bold")), TextRun(" 語ab", TextStyle())]
    ]


@pytest.mark.parametrize(
    ("configured_theme", "client_theme", "terminal_colors", "expected"),
    [
        ("textual-dark", "light-daltonized", "", "#e0e0e0"),
        ("nord", "dark", "", "#2e3440"),
        ("nord", "auto", "", "#2e3440"),
        ("nord", "auto", "0;15", "#e0e0e0"),
        ("textual-light", "dark-ansi", "0;15", "#121212"),
    ],
)
def test_theme_follows_client(session, monkeypatch, configured_theme, client_theme, terminal_colors, expected):
    write_file(session.home.config_path, f'theme = "{configured_theme}"')
    monkeypatch.setenv("COLORFGBG", terminal_colors)
    with ClientPane(session.id, theme=client_theme) as pane:
        assert pane.wait_for_message("frame")["background"] == expected
        pane.send_state(theme="dark" if expected == "#e0e0e0" else "light")
        pane.wait_until(lambda: pane.frame["background"] != expected)


def test_named_screens_replace_each_other_and_advice_is_copied(home):
    write_long_sessions(home)
    with ClientPane("new", columns=160) as pane:
        for name in ("spend", "limits", "sessions", "advice"):
            pane.send_message(type="screen", name=name)
            pane.wait_until(lambda name=name: name.removesuffix("s") in "".join(pane.lines[:1]))
        pane.wait_for_text("cost by auto-compact window")
        pane.press_keys("return")
        assert "autoCompactWindow" in json.loads(pane.wait_for_message("copy")["text"])
        pane.press_keys("backspace")
        pane.wait_for_text("waiting for the first response")


def test_invalid_lines_are_skipped(pane):
    lines = [b"", b"{", b"\xff\xfe", b"[" * 100_000, b"null", b'{"type":"other"}', b"x" * 3_000_000]
    for line in lines:
        pane.process.stdin.write(line + b"\n")
    for key in ("", 3, "\ud800", "\x00\x1b", "\U000e0100", "x" * 5000):
        pane.press_keys(key)
    pane.send_message(type="state", columns=0, rows=-1, session_id="x")
    pane.send_message(type="screen", name="other")
    pane.send_message(type="wheel", x=-5, y=9999, rows=-(10**18))
    for action in ("up", "down", "move", "up", "hover"):
        pane.send_message(type="pointer", action=action, x=-3, y=9999, button="right")
    pane.press_keys("?")
    pane.wait_for_text("Keys and figures")
    pane.send_state(session_id="../\x00", transcript_path="/\x00")
    pane.process.stdin.close()
    assert pane.wait_for_exit() == (0, "")


def test_quit_key_ends_process_while_stdin_is_open(pane):
    pane.press_keys("q")
    assert pane.wait_for_exit() == (0, "")


def test_unchanged_screen_sends_no_frame(pane):
    pane.press_keys("?")
    pane.wait_for_text("Keys and figures", "anywhere")
    pane.send_state(rows=41)
    pane.wait_until(lambda: len(pane.lines) == 41 and "Bksp back" in pane.lines[-1])
    for key in "jx" * 10:
        pane.press_keys(key)
        pane.send_state()
    pane.press_keys("d", "d", "backspace")
    while "window" not in "".join(pane.lines[1:2]):
        previous_frame = pane.frame
        assert pane.read_message() != previous_frame


def test_crash_is_reported_in_one_line_without_exception_message(session):
    with ClientPane(session.id, [sys.executable, "-c", CRASHING_PROGRAM, "watch", "--in-client"]) as pane:
        pane.wait_for_text("window")
        pane.press_keys("?")
        expected = "The pane closed after an error (KeyError). /ctxlens opens it again."
        assert pane.wait_for_message("error")["text"] == expected
        assert pane.wait_for_exit() == (1, "")


def test_unknown_theme_is_reported(session):
    write_file(session.home.config_path, 'theme = "plaid"')
    with ClientPane(session.id) as pane:
        assert "config.toml: theme: choose one of" in pane.wait_for_message("error")["text"]
        assert pane.wait_for_exit() == (1, "")


def test_click_hint_is_shown_without_key_hook(session):
    with ClientPane(session.id, needs_click=True) as pane:
        pane.wait_for_text("Click here to use keys")
        for action in ("down", "up"):
            pane.send_message(type="pointer", action=action, button="left", x=5, y=0)
        pane.wait_until(lambda: "Click here" not in pane.text)
