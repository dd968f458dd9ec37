"""The index gives the same totals after concurrent use, a kill, corruption, and a disk that cannot be written."""

import json
import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ctxlens_tui.feeds.cost.dimensions import CHARGE_VIEW, DIMENSIONS, Dimension
from ctxlens_tui.feeds.index import database, grouping, queries
from ctxlens_tui.feeds.index.database import get_index_path
from ctxlens_tui.feeds.index.indexer import use_index
from ctxlens_tui.feeds.index.queries import Query, UsageQueries
from tests.support.commands import TUI_PATH
from tests.support.sessions import FULL_QUERY, assert_dimension_totals, open_index
from tests.support.transcripts import Transcript, build_tool_use_block, compute_list_price

SESSION_COUNT = 20
SESSION_USD = compute_list_price(20_000) + compute_list_price(21_000, 19_997)
FORK_USD = compute_list_price(22_000, 20_997)
TOTAL_USD = SESSION_COUNT * SESSION_USD + FORK_USD
SPEND = [TUI_PATH, "spend", "--since", "all", "--format", "json"]
KILLED_WRITER = """
import os, sys
from ctxlens_tui.app.cli.main import main
from ctxlens_tui.feeds.index.database import Database

insert_rows, remaining = Database.insert_rows, iter(range(int(sys.argv.pop(1))))

def insert_or_exit(self, rows):
    insert_rows(self, rows)
    if next(remaining, None) is None:
        os._exit(9)

Database.insert_rows = insert_or_exit
main()
"""


@pytest.fixture(autouse=True)
def write_history(home):
    for number in range(SESSION_COUNT):
        transcript = Transcript(home, session_id=f"{number:02}-session")
        transcript.add_prompt()
        transcript.add_response(20_000, build_tool_use_block("c", "Bash", command="git diff"), gitBranch="main")
        transcript.add_tool_result("c", 900)
        transcript.add_response(21_000, gitBranch="topic")
    transcript.create_fork("fork").add_turn(22_000)


def query_report(home, query=FULL_QUERY):
    def read_report(index):
        index.update_all(with_usage=True)
        return UsageQueries.query_index(index, query).report

    return use_index(home, read_report)


def assert_total(home):
    assert_dimension_totals(query_report(home), TOTAL_USD)


def assert_index_is_current(home):
    assert open_index(home).scan_sessions(with_usage=True) == []


def test_concurrent_commands_agree(home):
    processes = [subprocess.Popen(SPEND, stdout=subprocess.PIPE) for _ in range(4)]
    totals = [json.loads(process.communicate()[0])["usd"] for process in processes]
    assert totals == pytest.approx([TOTAL_USD] * 4)
    assert_total(home)


# In the first transaction, in the second, and while the fork is deduplicated.
@pytest.mark.parametrize("completed_inserts", [3, 18, SESSION_COUNT + 1])
def test_kill_during_write_loses_nothing(home, completed_inserts):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, str(completed_inserts), *SPEND[1:]]).returncode == 9
    assert_total(home)
    assert_index_is_current(home)


@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.5])
def test_truncated_file_is_rebuilt(home, kept_fraction):
    query_report(home)
    path = Path(get_index_path(home))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    assert_total(home)
    assert_index_is_current(home)


@pytest.mark.parametrize("seed", range(6))
def test_flipped_bits_do_not_change_the_total(home, seed):
    query_report(home)
    generator, path = random.Random(seed), Path(get_index_path(home))
    original = path.read_bytes()
    for offset in generator.sample([offset for offset, byte in enumerate(original) if byte], 12):
        path.write_bytes(original[:offset] + bytes([original[offset] ^ 0x10]) + original[offset + 1 :])
        assert query_report(home).usd == pytest.approx(TOTAL_USD), offset


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE segment SET output = output + 64",
        "UPDATE charge SET cache_read = cache_read + 64",
        "UPDATE price SET output = 2 * output",
        "UPDATE session SET summary = summary || x'00'",
        "DELETE FROM segment WHERE branch = 'topic'",
        "DROP TABLE charge",
    ],
)
def test_altered_rows_are_rebuilt(home, statement):
    query_report(home)
    with closing(sqlite3.connect(get_index_path(home), autocommit=True)) as connection:
        connection.execute(statement)
    assert_total(home)


@pytest.mark.parametrize("pragma", ["query_only = ON", "max_page_count = 12"], ids=["read-only", "full"])
def test_unwritable_disk_falls_back_to_memory(home, monkeypatch, pragma):
    connect, paths = sqlite3.connect, []

    def connect_with_fault(path, **options):
        paths.append(path)
        connection = connect(path, **options)
        if path != ":memory:":
            connection.execute(f"PRAGMA {pragma}")
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_fault)
    assert_total(home)
    assert paths == [get_index_path(home), ":memory:"]


def test_stuck_writer_does_not_block_a_command(home, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT_SECONDS", 0.01)
    with open_index(home).database.begin_transaction(writes=True):
        assert_total(home)


def test_index_is_private_and_replaces_unused_caches(home):
    home.create_directory(home.cache_directory)
    Path(home.cache_directory, "a.bill").write_text("labels")
    query_report(home)
    assert (Path(get_index_path(home)).stat().st_mode & 0o077, list(Path(home.cache_directory).glob("*.bill"))) == (
        0,
        [],
    )


def test_new_dimension_is_one_table_entry(home, monkeypatch):
    dimensions = {**DIMENSIONS, "branch": Dimension("branch"), "subcommand": Dimension("subcommand", CHARGE_VIEW)}
    for module in (queries, grouping):
        monkeypatch.setattr(module, "DIMENSIONS", dimensions)
    rows = query_report(home, Query(group_by=("branch", "subcommand"))).rows
    main_usd = SESSION_COUNT * compute_list_price(20_000)
    expected = {"main": main_usd, "topic": TOTAL_USD - main_usd - FORK_USD, "everything else": FORK_USD}
    assert {row.name: row.usd for row in rows["branch"]} == pytest.approx(expected)
    assert [row.name for row in rows["subcommand"]] == ["git diff", "everything else"]
