"""Tests what the title bar and the key bar keep in a narrow pane, and how notes on the figures are marked."""

import os
import time

import pytest

from ctxlens_tui.app.demo import scenarios
from ctxlens_tui.app.tui.screens.help import GLOSSARY
from ctxlens_tui.feeds.analysis.snapshot import Note, NoteKind, Snapshot
from ctxlens_tui.feeds.messages import notes
from ctxlens_tui.widgets.layout import ViewModel
from ctxlens_tui.widgets.panels.notes import NotesPanel
from ctxlens_tui.widgets.screen_bars import render_current_title
from ctxlens_tui.widgets.spans import measure_width
from tests.support.pane import capture_screen, open_pane


def join_spans(line):
    return "".join(span.text for span in line)


@pytest.mark.parametrize(("width", "name"), [(64, "Fix tax rounding at checkout"), (40, "Fix tax")])
async def test_name_and_essential_keys_show_in_every_view(home, width, name):
    session = scenarios.build_current_sessions(home, time.time())
    async with open_pane(home, session.id, (width, 20)) as pane:
        await pane.wait_for_quota_use()
        for key in "234561":
            title, *_, key_bar = (await pane.press_keys(key)).splitlines()
            assert name in title
            assert "s sessions" in key_bar
            assert key_bar.endswith("?")
        assert ("l limits" in key_bar) == (width == 64)


@pytest.mark.parametrize("name", ["", "fix", "Fix tax rounding at checkout " * 4, "税の丸めを修正する" * 5])
def test_title_fits_every_width(name):
    snapshot = Snapshot(name=name, project="/work/shop", cost=2.5, notes=(Note(NoteKind.WINDOW_ASSUMED),))
    for width in range(38, 120):
        title = render_current_title(snapshot, width)
        assert measure_width(title) == width
        assert name[:3] in join_spans(title)
        assert "$2.50" in join_spans(title)


@pytest.mark.parametrize("kind", NoteKind)
def test_every_note_is_a_warning_or_is_marked_and_explained(kind):
    snapshot = Snapshot(cost=2.5, notes=(Note(kind, "feed", 2),))

    def render_notes(panel):
        variants = panel.build_variants(ViewModel(snapshot, 0), 200)
        return "".join(join_spans(line) for variant in variants[-1:] for line in variant.lines)

    is_marked = render_current_title(snapshot, 62) != render_current_title(Snapshot(cost=2.5), 62)
    is_warning = kind in (NoteKind.FAULT, NoteKind.OVERFLOW)
    assert (bool(render_notes(NotesPanel())), is_marked) == (is_warning, not is_warning)
    assert notes.format_note(snapshot.notes[0]) in render_notes(NotesPanel(include_all=True))


def test_narrow_title_has_one_marker_for_several_notes():
    snapshot = Snapshot(cost=2.5, notes=(Note(NoteKind.UNPRICED, "zephyr-9"), Note(NoteKind.WINDOW_ASSUMED)))
    assert join_spans(render_current_title(snapshot, 38)).count("*") == 1


async def test_help_shows_every_term_in_full_in_a_narrow_pane(home):
    session = scenarios.build_main_session(home, time.time())
    async with open_pane(home, session.id, (40, 15)) as pane:
        await pane.press_keys("?")
        terms = {line[0].text.strip() for line in pane.app.screen.render_body(37) if line}
    assert terms > GLOSSARY.keys()


def test_details_explain_title_label_in_a_small_pane(home):
    session = scenarios.build_main_session(home, time.time())
    os.remove(home.get_feed_path(session.id))
    assert "* transcript only: window and limit" in capture_screen(home, session.id, "5", size=(40, 15))


def test_wide_details_view_shows_every_field_in_few_rows(home):
    session = scenarios.build_main_session(home, time.time())
    screen_text = capture_screen(home, session.id, "5", size=(200, 12))
    assert all(expected in screen_text for expected in ("/work/shop", "lines changed", "pull request", session.id))
