"""Tests the y axis that does not start at 0."""

import pytest

from ctxlens_tui.widgets.charts import plot


@pytest.mark.parametrize("row_count", [5, 12, 30])
@pytest.mark.parametrize(("low", "high"), [(770, 1130), (1.2, 1.21), (0.31, 0.52), (9.7, 10.4), (99, 99), (0, 14_200)])
def test_range_encloses_the_values_and_has_complete_distinct_labels(low, high, row_count):
    y_range = plot.fit_y_range(low, high, row_count)
    assert 0.8 * low <= y_range.minimum <= low <= high <= y_range.maximum <= 1.2 * high
    lines = plot.add_y_range_axis([[]] * row_count, y_range, plot.format_dollar_tick)
    labels = [line[0].text.strip() for line in lines if line[1].text == "┤"]
    labels.append(plot.format_dollar_tick(y_range.minimum))
    assert len(set(labels)) == len(labels) > 1
    assert all(len(label) < plot.Y_AXIS_WIDTH and "…" not in label for label in labels)
