"""Allocation of session costs to report rows. The rows of every dimension must sum to the same total."""

import random
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given, settings

from ctxlens_tui.app.demo.session_builder import ToolCall, generate_filler
from ctxlens_tui.feeds.cost.period import Period
from ctxlens_tui.feeds.index import indexer
from ctxlens_tui.feeds.index.queries import UsageQueries
from ctxlens_tui.feeds.index.summary import sum_summaries
from ctxlens_tui.feeds.session.snapshots import build_snapshot
from tests.support.commands import read_file_tree, write_file
from tests.support.payloads import build_payload
from tests.support.random_sessions import SEEDS, create_random_session
from tests.support.sessions import (
    FULL_QUERY,
    assert_dimension_totals,
    build_bash_call,
    build_index,
    load_session,
    load_usage_report,
    load_usage_rows,
    record_payloads,
)
from tests.support.transcripts import (
    Transcript,
    build_text_block,
    build_thinking_block,
    build_tool_use_block,
    compute_list_price,
)

READ, WRITE, OUTPUT = 0.2e-6, 5e-6, 20e-6
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "readers" / "formats" / "1"


def approx_usd(expected):
    """Return a value that equals `expected` within 2%."""
    return pytest.approx(expected, rel=0.02)


@pytest.fixture
def transcript(home):
    """A transcript of four requests. The second adds a 30,000-token file to the context window."""
    transcript = Transcript(home)
    transcript.add_prompt()
    transcript.add_response(20_000, build_tool_use_block("r", "Read", file_path="/work/shop/big.py"), output=50)
    transcript.add_tool_result("r", 30_000)
    transcript.add_response(50_050)
    transcript.add_turn(50_150)
    transcript.add_turn(50_250)
    return transcript


def test_file_costs_one_cache_write_then_one_read_per_request(transcript):
    assert load_usage_rows(transcript.home, "kind")["files read"].usd == approx_usd(30_000 * (WRITE + 2 * READ))
    row = load_usage_rows(transcript.home, "file")["/work/shop/big.py"]
    assert (row.label, row.calls, row.sessions, row.tokens) == ("big.py", 1, 1, 30_050)
    assert load_usage_rows(transcript.home, "tool")["Read"].usd == pytest.approx(row.usd)


def test_price_rows_match_api_usage(transcript):
    usd_by_price = {name: row.usd for name, row in load_usage_rows(transcript.home, "price").items() if row.usd}
    reads, writes = (19_997 + 50_047 + 50_147) * READ, 50_247 * WRITE
    assert usd_by_price == pytest.approx(
        {"cache reads": reads, "cache writes": writes, "output": 200 * OUTPUT, "uncached": 48e-6}
    )


def test_output_of_last_response_is_allocated_to_its_items(home):
    transcript = Transcript(home)
    transcript.add_prompt()
    transcript.add_response(20_000, build_thinking_block(3000), build_text_block(1000), output=4000)
    kinds = load_usage_rows(home, "kind")
    assert (kinds["thinking"].usd, kinds["replies"].usd) == (approx_usd(3000 * OUTPUT), approx_usd(1000 * OUTPUT))


def test_write_cost_above_read_cost_is_allocated_to_cache_misses(transcript):
    transcript.at += 400
    transcript.add_turn(50_350, read=0)
    kinds = load_usage_rows(transcript.home, "kind")
    assert (
        kinds["cache misses"].usd
        == load_usage_rows(transcript.home, "price")["cache misses"].usd
        == approx_usd(50_347 * (WRITE - READ))
    )
    assert kinds["files read"].usd == approx_usd(30_000 * (WRITE + 3 * READ))


@pytest.mark.parametrize("removal", ["compaction", "rewind"])
def test_item_removed_from_window_accrues_no_more_cost(transcript, removal):
    if removal == "compaction":
        transcript.add_compaction(50_300)
    else:
        transcript.last_row = None
    for used in (21_000, 21_100):
        transcript.add_turn(used, read=19_000)
    assert load_usage_rows(transcript.home, "kind")["files read"].usd == approx_usd(30_000 * (WRITE + 2 * READ))


@pytest.mark.parametrize(("factor", "unrecorded_share"), [(1.5, 0.5), (0.95, 0)])
def test_report_total_equals_client_total(transcript, factor, unrecorded_share):
    list_price_usd = load_usage_report(transcript.home).usd
    transcript.add_cost_state(list_price_usd * factor)
    assert_dimension_totals(load_usage_report(transcript.home), list_price_usd * factor)
    assert load_usage_rows(transcript.home, "price")["not in the transcript"].usd == pytest.approx(
        list_price_usd * unrecorded_share
    )


def test_client_total_is_reported_without_a_transcript(home):
    record_payloads(home, build_payload(20_000, model="mystery", cost={"total_cost_usd": 3}))
    assert_dimension_totals(load_usage_report(home), 3)


def test_period_filters_individual_requests(transcript):
    last_request_report = load_usage_report(transcript.home, Period(transcript.at - 0.5))
    assert last_request_report.usd == pytest.approx(compute_list_price(50_250, 50_147))
    assert load_usage_rows(transcript.home, "kind", last_request_report.period)["files read"].usd == approx_usd(
        30_000 * READ
    )


def test_date_dimensions_use_local_time_zone(transcript, monkeypatch):
    assert list(load_usage_rows(transcript.home, "day")) == ["2026-09-21"]
    monkeypatch.setenv("TZ", "XXX-12")
    time.tzset()
    assert [list(load_usage_rows(transcript.home, dimension)) for dimension in ("day", "week", "month")] == [
        ["2026-09-22"],
        ["2026-09-21"],
        ["2026-09"],
    ]


def test_fork_cost_excludes_copied_requests(transcript):
    transcript.create_fork("fork").add_turn(50_350)
    assert load_usage_rows(transcript.home, "session")["fork"].usd == pytest.approx(compute_list_price(50_350, 50_247))
    assert load_usage_rows(transcript.home, "file")["/work/shop/big.py"].calls == 1


def test_unpriced_model_is_counted_in_tokens(transcript):
    transcript.model = "mystery"
    transcript.add_turn(50_350)
    assert (
        load_usage_report(transcript.home).unpriced_requests,
        load_usage_rows(transcript.home, "model")["mystery"].tokens,
    ) == (1, 50_400)


def test_worktrees_are_grouped_under_their_repository(home, tmp_path):
    write_file(tmp_path / "fix" / ".git", "gitdir: /work/shop/.git/worktrees/fix")
    for index, directory in enumerate(("/work/shop", "/work/shop/.claude/worktrees/gone", tmp_path / "fix")):
        transcript = Transcript(home, session_id=f"s{index}")
        transcript.extra_fields["cwd"] = str(directory)
        transcript.add_turn(9000)
    assert {name: row.sessions for name, row in load_usage_rows(home, "project").items()} == {"/work/shop": 3}


def test_commands_are_grouped_by_program(shop):
    shop.add_turn(
        build_bash_call("cd src && git log", 900),
        build_bash_call("git diff", 900),
        build_bash_call("cat a.py", 900),
        build_bash_call("$(x) y", 50),
    )
    calls = {name: row.calls for name, row in load_usage_rows(shop.home, "command").items()}
    assert calls == {"git": 2, "cat": 1, "(unnamed)": 1, "everything else": None}


@pytest.fixture
def extension_transcript(home):
    """A transcript that loads MCP servers, skills, agents and a memory file, and uses only some of them."""
    transcript = Transcript(home)
    transcript.add_request_shape(
        {"mcp__idle__a": 2000, "mcp__busy__a": 500, "mcp__lazy__a": 9000}, deferred=["mcp__lazy__a"]
    )
    transcript.add_prompt("<command-message>typed</command-message>\n<command-name>/typed</command-name>")
    attachments = (
        {
            "type": "skill_listing",
            "content": "".join(f"- {name}: {generate_filler(99)}\n" for name in ("idle", "typed", "kit:called")),
        },
        {"type": "instructions", "files": [{"path": "/work/shop/CLAUDE.md", "content": generate_filler(900)}]},
        {"type": "deferred_tools_delta", "addedNames": ["mcp__lazy__a"], "addedLines": ["mcp__lazy__a"]},
        {
            "type": "agent_listing_delta",
            "builtInTypes": [],
            "addedTypes": ["idle", "busy"],
            "addedLines": ["does one thing"] * 2,
        },
    )
    for attachment in attachments:
        transcript.add_row("attachment", attachment=attachment, rendered=[{"content": "a few words"}])
    transcript.add_response(
        6000,
        build_tool_use_block("s", "Skill", skill="called"),
        build_tool_use_block("a", "Agent", subagent_type="busy"),
    )
    subagent = transcript.add_subagent("helper", kind="busy", toolUseId="a")
    subagent.add_prompt()
    subagent.add_response(5000, build_tool_use_block("m", "mcp__busy__a"))
    return transcript


def test_loaded_extensions_without_calls_are_marked_unused(extension_transcript):
    def list_unused_names(dimension):
        return {name for name, row in load_usage_rows(extension_transcript.home, dimension).items() if row.unused}

    assert [list_unused_names(dimension) for dimension in ("server", "skill", "agent", "file")] == [
        {"idle", "lazy"},
        {"idle"},
        {"idle"},
        set(),
    ]
    servers = load_usage_rows(extension_transcript.home, "server")
    agent = load_usage_rows(extension_transcript.home, "agent")["busy"]
    assert servers["idle"].usd > 0.005
    assert servers["lazy"].tokens < 20
    assert servers["busy"].calls == agent.calls == 1
    assert agent.usd > compute_list_price(5000)
    assert load_usage_rows(extension_transcript.home, "file")["/work/shop/CLAUDE.md"].usd > 0


def test_no_server_is_marked_unused_if_subagent_calls_are_unknown(extension_transcript):
    shutil.rmtree(extension_transcript.path.with_suffix(""))
    extension_transcript.add_tool_result("a", "done", toolUseResult={"agentId": "helper", "status": "completed"})
    assert not any(row.unused for row in load_usage_rows(extension_transcript.home, "server").values())


def test_report_survives_deleted_transcripts_and_corrupt_index(shop):
    shop.add_turn(shop.build_read_call("a.py", 9000), ToolCall("Grep", {}, 900))
    shop.add_subagent("Explore", "Look", [9000])
    before = {name: row.usd for name, row in load_usage_rows(shop.home, "tool").items()}
    shutil.rmtree(shop.home.projects_directory)
    for path in read_file_tree(shop.home.cache_directory):
        path.unlink()
    assert {name: row.usd for name, row in load_usage_rows(shop.home, "tool").items()} == pytest.approx(before)
    next(Path(shop.home.cache_directory).glob("*.sqlite3")).write_bytes(b"damaged")
    assert {name: row.usd for name, row in load_usage_rows(shop.home, "tool").items()} == pytest.approx(before)


def test_requests_in_archived_digest_are_counted_once(transcript):
    expected_usd = load_usage_report(transcript.home).usd
    transcript.path.write_bytes(b"".join(transcript.path.read_bytes().splitlines(keepends=True)[:4]))
    load_usage_report(transcript.home)
    assert_dimension_totals(load_usage_report(transcript.home), expected_usd)


def test_format_1_digest_is_allocated(home):
    write_file(home.get_digest_path("old"), (FORMAT_1_DIRECTORY / "digest.jsonl").read_bytes())
    assert_dimension_totals(load_usage_report(home), build_index(home).list_indexed()[0].cost_usd)
    assert load_usage_rows(home, "file")["/work/shop/src/tax.py"].usd > 0


def test_parallel_indexing_matches_serial_indexing(transcript, monkeypatch):
    transcript.create_fork("fork").add_turn(50_350)
    expected = {name: row.usd for name, row in load_usage_rows(transcript.home, "session").items()}
    shutil.rmtree(transcript.home.data_directory)
    monkeypatch.setattr(indexer, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(indexer.os, "cpu_count", lambda: 2)
    assert {name: row.usd for name, row in load_usage_rows(transcript.home, "session").items()} == expected


@settings(max_examples=40)
@given(SEEDS)
def test_every_dimension_and_period_split_sums_to_session_total(seed):
    rng = random.Random(seed)
    with create_random_session(seed) as shop:
        for path in rng.sample((shop.transcript, shop.home.get_feed_path(shop.id)), rng.randrange(2)):
            Path(path).unlink()
        total = sum_summaries(build_index(shop.home).list_indexed()).cost_usd
        assert_dimension_totals(load_usage_report(shop.home), total)
        split_at = shop.at - rng.uniform(0, 600)
        before = load_usage_report(shop.home, Period(until=split_at))
        after = load_usage_report(shop.home, Period(split_at))
        assert_dimension_totals(after, total - before.usd)


def test_attribution_exceeding_request_size_is_discarded(shop):
    shop.has_feed = False
    for _ in range(5):
        shop.add_turn()
    session = load_session(shop.home, shop.id)
    first_record = session.parsed.requests[0]
    first_record.changes[max(first_record.changes)] += 50_000
    with UsageQueries.query_session(session, FULL_QUERY) as queries:
        usage_report = queries.report
    assert_dimension_totals(usage_report, build_snapshot(session, 0).cost)
