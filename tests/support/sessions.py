"""Writes synthetic sessions, and loads their reports in the test process."""

import json
import time
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from ctxlens_tui.app.demo.session_builder import SessionBuilder, ToolCall
from ctxlens_tui.app.reports.session_data import format_session_json
from ctxlens_tui.feeds.analysis.snapshot import REPORT_SNAPSHOT_OPTIONS
from ctxlens_tui.feeds.cost.dimensions import DIMENSIONS
from ctxlens_tui.feeds.cost.period import ALL_TIME
from ctxlens_tui.feeds.index.indexer import SessionIndex, use_index
from ctxlens_tui.feeds.index.lookup import resolve_session
from ctxlens_tui.feeds.index.queries import Query, UsageQueries
from ctxlens_tui.feeds.pricing import PriceList
from ctxlens_tui.feeds.readers.digest import write_digest
from ctxlens_tui.feeds.readers.session_files import OpenSessionFiles
from ctxlens_tui.feeds.session.session import Session, select_conversation
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from ctxlens_tui.feeds.storage import cache, feed_format

CONVERSATION_ATTRIBUTES = ("last_row", "used", "_pending", "_cached", "_usage", "_listings")
FULL_QUERY = Query(group_by=tuple(DIMENSIONS), with_charges=True)
OPEN_INDEXES = ExitStack()  # closed after each test


class ResumableSessionBuilder(SessionBuilder):
    """A SessionBuilder that can also rewind the conversation and resume it in a new process."""

    def create_checkpoint(self):
        """Return the conversation state, which `rewind` restores."""
        return {name: getattr(self, name) for name in CONVERSATION_ATTRIBUTES}

    def rewind_to(self, checkpoint):
        vars(self).update(checkpoint)
        self._prompt_id = self._generate_uuid()
        self.record_status()

    def resume_in_process(self, pid):
        """Continue in the process `pid`, which resets the prompt-cache counters."""
        self.env = {"CLAUDE_PID": pid}
        self._counters, self._read, self._input = {}, 0, 0
        self.record_status()


def build_bash_call(command, result_tokens):
    return ToolCall("Bash", {"command": command}, result_tokens)


def record_payloads(app_paths, *payloads, env=None, settings=None, kind=feed_format.STATUS_KIND, at=None):
    """Append `payloads` to their feeds as the shim does, without starting a process."""
    for payload in payloads:
        record = feed_format.FeedRecord(at or time.time(), kind, env or {}, settings or {}, payload)
        line = feed_format.encode_record(record, json.dumps(payload))
        feed_format.append_record(app_paths, payload["session_id"], line)


def open_source(app_paths, source, prices=None):
    """Return a Session for `source`, not yet refreshed."""
    return Session(OpenSessionFiles(app_paths, source), prices or PriceList(app_paths))


def load_session(app_paths, reference):
    """Return the session or subagent that `reference` identifies, fully read and with its SessionContext."""
    session = open_source(app_paths, resolve_session(app_paths, str(reference)))
    session.read_updates()
    context = use_index(app_paths, lambda index: index.load_context(session.files))
    return select_conversation(session.replace_context(context))


def build_json_report(session, cursor_index=None, now=None):
    """Return the parsed JSON report of `session` at `cursor_index`, by default its latest request."""
    return json.loads(
        format_session_json(build_snapshot(session, now or time.time(), cursor_index, options=REPORT_SNAPSHOT_OPTIONS))
    )


def load_json_report(app_paths, reference):
    """Return the parsed JSON report of the session that `reference` identifies."""
    return build_json_report(load_session(app_paths, reference))


def sum_tokens_by_label(report):
    """Return the total tokens of the items in a JSON report, by label."""
    totals = {}
    for item in report["items"]:
        totals[item["label"]] = totals.get(item["label"], 0) + item["tokens"]
    return totals


def assert_token_totals(report):
    """Assert that a JSON report's categories, items and kinds each sum to `used`, and that no item is empty."""
    used = report["used"] or 0
    assert sum(report["categories"].values()) == used
    assert sum(item["tokens"] for item in report["items"]) == used
    assert sum(report["kinds"].values()) == used
    assert all(item["tokens"] > 0 for item in report["items"])


def open_index(app_paths):
    """Return a SessionIndex that is closed after the test."""
    index = SessionIndex(app_paths)
    OPEN_INDEXES.enter_context(closing(index.database))
    return index


def build_index(app_paths):
    """Return a SessionIndex with the summary and usage of every session up to date."""
    index = open_index(app_paths)
    index.run_operation(lambda _: index.update_all(with_usage=True))
    return index


def query_usage(app_paths, period=ALL_TIME, project=""):
    return UsageQueries.query_index(build_index(app_paths), replace(FULL_QUERY, period=period, project=project))


def load_usage_report(app_paths, period=ALL_TIME):
    """Return the UsageReport of all sessions in `period`."""
    return query_usage(app_paths, period).report


def load_usage_rows(app_paths, dimension, period=ALL_TIME):
    """Return the UsageReport's rows for `dimension`, by name."""
    return {row.name: row for row in load_usage_report(app_paths, period).rows[dimension]}


def assert_dimension_totals(report, expected_usd):
    """Assert that the rows of every dimension are non-negative and sum to `expected_usd`."""
    for dimension in DIMENSIONS:
        amounts = [row.usd for row in report.rows[dimension]]
        assert sum(amounts) == pytest.approx(expected_usd, abs=1e-8), dimension
        assert min(amounts, default=0) >= -1e-9, dimension


def write_old_digest(path, parsed, transcript, position, revision):
    """Write a digest as if the parser of `revision` had produced `parsed`."""
    with patch.object(cache, "REVISION", revision):
        return write_digest(path, parsed, transcript, position)


def generate_varied_turns(shop):
    """Add 12 turns with a rewind, a cache expiry, a new tool, a compaction and a model change. Yield after each."""
    for turn_number in range(1, 13):
        if turn_number == 4:
            shop.at += 400
        if turn_number == 6:
            shop.tools["mcp__tracker__search"] = 800
        if turn_number == 8:
            shop.add_compaction()
        if turn_number == 10:
            shop.model = "claude-sonnet-5-6"
        checkpoint = shop.create_checkpoint()
        shop.add_turn(
            shop.build_read_call(f"{turn_number}.py", 2000 * turn_number),
            build_bash_call("make all", 700),
            thinking_tokens=90 * turn_number,
        )
        yield
        if turn_number == 2:
            shop.rewind_to(checkpoint)
