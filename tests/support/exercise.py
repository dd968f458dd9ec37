"""Renders a session in every output, and asserts the invariants that hold for any file contents."""

import math
import time
from functools import cache

import msgspec

from ctxlens_tui.app.reports import advice, usage
from ctxlens_tui.app.reports.session import format_session_text
from ctxlens_tui.app.reports.session_data import format_session_csv, format_session_json
from ctxlens_tui.app.shim import line
from ctxlens_tui.app.shim.line import StatusLineView
from ctxlens_tui.app.shim.segments import render_agent_rows
from ctxlens_tui.app.tui.screens.dashboard import VIEW_BUILDERS
from ctxlens_tui.feeds.analysis.outline import OutlineQuery
from ctxlens_tui.feeds.analysis.snapshot import SnapshotOptions
from ctxlens_tui.feeds.analysis.usage_tree import TreeGrouping, UsageTree
from ctxlens_tui.feeds.cost.dimensions import DIMENSIONS
from ctxlens_tui.feeds.index.queries import UsageQueries
from ctxlens_tui.feeds.payload.state import PayloadState
from ctxlens_tui.feeds.session import inspection
from ctxlens_tui.feeds.session.session import SubagentSession
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.simulation.history import Scenario, simulate_scenario
from ctxlens_tui.feeds.storage import feed_format
from ctxlens_tui.feeds.transcript.records import ParsedSession
from ctxlens_tui.widgets.charts import plot
from ctxlens_tui.widgets.charts.plot import Chart
from ctxlens_tui.widgets.details import build_detail_content
from ctxlens_tui.widgets.layout import Panel, ViewModel
from tests.support.sessions import FULL_QUERY

SEGMENTS = ",".join(name for name in line.expand_presets("full,next") if name != "git")
FULL_SNAPSHOT_OPTIONS = SnapshotOptions(
    with_items=True, with_history=True, outline_query=OutlineQuery(), with_turn_details=True
)
SCENARIO = Scenario(ttl="1h", agent_ttl="1h", window=100_000, without_servers=("tracker",), compacts_before_breaks=True)


def check_status_line_invariants(feed_lines, app_paths):
    """Render the status line after each record. It must be non-empty and must not clear the screen."""
    state = PayloadState()
    for feed_line in feed_lines:
        try:
            record = feed_format.decode_record(feed_line)
        except feed_format.NewerFormatError:
            return
        if record:
            state.apply_record(record)
            status_line = line.render_line(StatusLineView(record, state, time.time(), app_paths), SEGMENTS, columns=80)
            assert status_line and "\x1b[2J" not in status_line
            render_agent_rows(record.payload, ascii_only=False)


def check_session_invariants(session):
    """Refresh `session`, then check its digest, status line, snapshots, subagents, usage report and simulation."""
    session.read_updates()
    now, request_count = time.time(), len(session.timeline.requests)
    digest_body = msgspec.json.encode(session.files.transcript.parsed)
    assert msgspec.json.decode(digest_body, type=ParsedSession).has_valid_indexes()  # the digest could be reloaded
    if session.source.feed:
        with open(session.source.feed, "rb") as feed:
            check_status_line_invariants(feed, session.app_paths)
    for cursor_index in (None, request_count // 2):
        snapshot = build_snapshot(session, now, cursor_index, FULL_SNAPSHOT_OPTIONS)
        _check_snapshot(snapshot, now)
        _render_widgets(snapshot, now)
        _check_detail_views(session, snapshot, now)
    for agent_id in session.parsed.agents:
        _render_widgets(build_snapshot(SubagentSession(session, agent_id), now, None, FULL_SNAPSHOT_OPTIONS), now)
    with UsageQueries.query_session(session, FULL_QUERY) as queries:
        _check_usage_report(queries.report, build_snapshot(session, now).cost or 0, now)
        _check_simulation(queries, now)


def _is_close(actual_usd, expected_usd):
    return math.isclose(actual_usd, expected_usd, rel_tol=1e-6, abs_tol=1e-6)


def _check_snapshot(snapshot, now):
    used = snapshot.used or 0
    assert sum(category.tokens for category in snapshot.categories) == used
    assert sum(item.tokens for item in snapshot.items) == used
    assert snapshot.outline.tokens == sum(kind.tokens for kind in snapshot.kinds) == used
    assert all(item.tokens > 0 for item in snapshot.items)
    assert (snapshot.headroom.tokens or 0) >= 0
    assert 0 <= (snapshot.cache.hit_ratio or 0) <= 1
    # Encoding raises if the output contains a lone surrogate.
    format_session_json(snapshot).encode()
    format_session_csv(snapshot).encode()
    format_session_text(snapshot, now).encode()


def _check_usage_report(report, expected_usd, now):
    for dimension in DIMENSIONS:
        amounts = [row.usd for row in report.rows[dimension]]
        assert _is_close(sum(amounts), expected_usd), dimension
        assert min(amounts, default=0) >= 0, (dimension, amounts)
    for root in TreeGrouping:
        list(UsageTree(report, root).iter_rows(frozenset()))
    usage.format_usage_json(report, "file").encode()
    usage.format_usage_csv(report, "session").encode()
    usage.format_usage_text(report, None, now).encode()
    usage.format_usage_markdown(report, None, now).encode()


def _check_simulation(queries, now):
    result = simulate_scenario(queries.load_history(), SCENARIO)
    assert all(_is_close(usd, queries.report.usd) for usd in result.baseline.amounts)
    assert all(0 <= usd < math.inf for usd in result.changed.amounts)
    advice.format_scenario_text(result, queries.report, now).encode()
    advice.format_advice_text(queries.compute_advice(), queries.report, now).encode()


def _check_detail_views(session, snapshot, now):
    items = [inspection.inspect_item(session, snapshot.cursor_index, row.item_index) for row in snapshot.outline.rows]
    misses = [inspection.inspect_miss(session, miss) for miss in snapshot.cache.misses]
    for detail in filter(None, [*items, *misses, inspection.inspect_compaction(session, snapshot.cursor_index)]):
        assert build_detail_content(detail, now, 62).header_lines


@cache
def _create_widgets():
    plot.load_plotext()
    widgets = (widget for build_view in VIEW_BUILDERS.values() for widget in build_view().widgets)
    return [widget for widget in widgets if isinstance(widget, Panel | Chart)]


def _render_widgets(snapshot, now):
    """Render every panel and chart. A non-finite number would abort the process inside plotext."""
    view_model = ViewModel(snapshot, now)
    for widget in _create_widgets():
        if isinstance(widget, Panel):
            widget.build_variants(view_model, 62)
        elif widget.request_heights(view_model):
            assert len(widget.render_chart(view_model, 20, 6)) == 6
