from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.color import ColorSystem
from textual.color import Color

from ctxlens_tui.feeds.transcript.labels import KINDS, Kind
from ctxlens_tui.widgets.charts import plot
from ctxlens_tui.widgets.spans import (
    SERIES_STYLES,
    BarSegment,
    ColourDepth,
    Palette,
    Span,
    measure_width,
    render_bar,
    render_stacked_bar,
    truncate_middle,
)


def get_text(line):
    return "".join(span.text for span in line)


def test_areas_are_stacked_in_half_blocks():
    plot.load_plotext()
    areas = [plot.Area(Kind.SKILLS, [25, 50, 0]), plot.Area(Kind.EDITS, [100, 75, 0])]
    upper, lower = plot.render_stacked_areas(areas, 100, 3, 2)
    assert (get_text(upper), get_text(lower)) == ("█▄ ", "▀█ ")
    assert [(span.colour, span.background) for span in lower[:2]] == [
        (Kind.EDITS, Kind.SKILLS),
        (Kind.SKILLS, Kind.SKILLS),
    ]


@pytest.mark.parametrize(("value", "expected"), [(0, "    "), (1, "▖   "), (5000, "▆▆  "), (99_999, "▆▆▆▆")])
def test_bar_shows_any_positive_value_without_overflow(value, expected):
    assert get_text(render_bar(value, 10_000, 4, Kind.EDITS)) == expected


@given(st.lists(st.integers(0, 500)), st.integers(1, 1000), st.integers(0, 200), st.integers(0, 1000))
def test_stacked_bar_has_requested_width(amounts, total, width, limit):
    assert (
        measure_width(render_stacked_bar([BarSegment(amount, Kind.EDITS) for amount in amounts], total, width, limit))
        == width
    )


@given(st.integers(1000, 10**6), st.integers(2, 60))
def test_tick_interval_is_1_2_or_5_times_a_power_of_ten(y_max, row_count):
    labels = [line[0].text.strip() for line in plot.add_y_axis([[]] * row_count, y_max)]
    first_label = next(filter(None, reversed(labels)))
    assert first_label.rstrip("kM").strip("0") in ("1", "2", "5")


@given(st.integers(1, 500), st.integers(1, 200), st.data())
def test_marker_column_contains_its_request(value_count, column_count, data):
    index = data.draw(st.integers(0, value_count - 1))
    assert (
        index
        in plot.split_into_columns(value_count, column_count)[plot.get_first_column(index, value_count, column_count)]
    )


def test_truncation_preserves_suffix():
    assert truncate_middle("cmd/entire/cli/strategy/hooks.go", 18) == "…strategy/hooks.go"
    assert truncate_middle("go test -run TestCheckpoint ./cli/strategy", 21) == "go test -r…i/strategy"


def test_kinds_are_distinguishable_at_every_colour_depth():
    # SYSTEM_AND_TOOLS replaces the kinds of the fixed prefix, so it may share a style with one of them.
    styles = [SERIES_STYLES[kind] for kind in KINDS if kind != Kind.SYSTEM_AND_TOOLS]
    for field_name in ("dark_theme", "light_theme", "texture"):
        assert len({getattr(style, field_name) for style in styles}) == len(styles)
    assert all(lower.ansi != upper.ansi for lower, upper in pairwise(styles))


def test_ansi_colour_survives_downgrade():
    palette = Palette(ColourDepth.ANSI, Color(0, 0, 0), Color(255, 255, 255), {})
    (segment, *_) = palette.render_strip([Span("█", Kind.THINKING)], 1)
    assert segment.style.color.downgrade(ColorSystem.STANDARD).number == 5
