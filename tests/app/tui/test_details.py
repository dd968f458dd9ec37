"""Tests the turns view, the detail screens, subagent navigation and the browser's live sessions."""

import shutil
import time

import pytest

from ctxlens_tui.app.demo.session_builder import ToolCall, generate_filler
from ctxlens_tui.feeds.session.inspection import CompactionReportBuilder
from ctxlens_tui.widgets.details import Pager
from tests.support.commands import read_file_tree, run_report, run_sessions, run_tui, write_file
from tests.support.pane import open_pane
from tests.support.payloads import SESSION_ID
from tests.support.sessions import ResumableSessionBuilder, build_bash_call, load_session
from tests.support.transcripts import Transcript, build_tool_use_block, compute_list_price

COMMAND = "cd /work/shop && pytest -k 'tax or rounding' --maxfail 1"


@pytest.fixture
def transcript(home):
    """A transcript with three turns, of which the second is the most expensive."""
    transcript = Transcript(home)
    transcript.add_prompt("<command-name>/model</command-name>")
    transcript.add_prompt("Fix the [bold]tax[/] rounding\nand say why")
    transcript.add_response(20_000)
    transcript.add_prompt("Run the tests")
    transcript.add_response(20_100, build_tool_use_block("a", "Bash", command=COMMAND))
    transcript.add_tool_result("a", "first line\x1b[2J\n" + generate_filler(30_000) + "\nlast line")
    transcript.add_response(50_150)
    transcript.add_prompt("Now commit")
    transcript.add_response(50_250)
    return transcript


async def test_turns_view_sorts_filters_and_opens_turns(transcript):
    async with open_pane(transcript.home, transcript.id) as pane:
        screen_text = await pane.press_keys("6")
        assert all(expected in screen_text for expected in ("3 turns", "Fix the [bold]tax[/]", "Now commit"))
        screen_text = await pane.press_keys("o")
        assert all(expected in screen_text for expected in ("by cost", "turn 2 ─", "command output +30.0k"))
        assert "1 turn ·" in await pane.press_keys("slash", *"TAX", "enter")
        assert "back at turn 1 of 3" in await pane.press_keys("enter")


def test_report_selects_one_turn(transcript):
    turn_report = run_report("--turn", 2)
    assert turn_report["used"] == 50_150
    assert turn_report["turns"][-1]["usd"] == pytest.approx(
        compute_list_price(20_100, 19_997) + compute_list_price(50_150, 20_097)
    )
    assert "this session has 3 turns" in run_tui("report", "--turn", 4, exit_code=1)


def test_session_name_is_first_prompt_but_omitted_from_markdown_and_storage(transcript):
    assert run_sessions("--search", "rounding")[SESSION_ID]["name"] == "Fix the [bold]tax[/] rounding"
    assert run_report("fix the [bold]TAX[/]")["session_id"] == SESSION_ID
    assert "rounding" not in run_tui("report", "--format", "markdown")
    assert not any(b"rounding" in data for data in read_file_tree(transcript.home.data_directory).values())
    other = Transcript(transcript.home, session_id="other")
    other.add_prompt("Fix the login")
    other.add_response(9000)
    assert "2 sessions have a name that contains 'fix the'" in run_tui("report", "fix the", exit_code=1)


async def test_item_detail_shows_command_cost_and_output(transcript):
    async with open_pane(transcript.home, transcript.id) as pane:
        await pane.press_keys("2", "down", "enter")
        screen_text = await pane.wait_for_text(
            COMMAND, "turn 2 · request 3", "Run the tests", "30.1k of command output", "first line"
        )
        assert "$0.16 so far, $0.01 of it for cache reads" in screen_text
        assert "last line" in await pane.press_keys("G")
        assert "by size" in await pane.press_keys("escape")


async def test_item_detail_keeps_tokens_after_transcript_deletion(transcript):
    run_report()
    transcript.path.unlink()
    async with open_pane(transcript.home, transcript.id) as pane:
        assert "transcript deleted" in await pane.press_keys("6")
        await pane.press_keys("2", "down", "enter")
        await pane.wait_for_text("30.1k of command output", "The transcript was deleted")


@pytest.mark.parametrize(
    "text", ["one two three four five six\n\nseven", "界" * 30, "x" * 5000], ids=["wrapped", "wide", "unbroken"]
)
def test_pager_shows_every_character_once(text):
    pager = Pager()
    pager.set_content([], text, 10, 1)
    rows = []
    while not rows or rows[-1][0] != pager._top_position:
        rows.append((pager._top_position, pager.lines[0][0].text))
        pager.action_move(1)
    assert "".join(row_text for _, row_text in rows).replace(" ", "") == "".join(text.split())
    pager.action_move(-len(rows))
    assert pager._top_position == 0


async def test_miss_detail_shows_prompt_diff(home):
    transcript = Transcript(home)
    for index, rule in enumerate(("Be brief.", "Be thorough.")):
        shape = {"system": f"{generate_filler(9000)}\n# Style\n{rule}", "tools": []}
        transcript.add_raw_row(type="api-request-shape", shapeHash=rule, shape=shape)
        transcript.add_turn(9100 + 100 * index, read=0)
    async with open_pane(home, transcript.id) as pane:
        await pane.press_keys("3", "enter")
        await pane.wait_for_text("system prompt: Style", "-Be brief.", "+Be thorough.", "0 read, 9.2k written")


@pytest.fixture
def compacted_session(shop):
    shop.add_turn(
        shop.build_read_call("a.py", 40_000), shop.build_read_call("b.py", 9000), build_bash_call("make", 5000)
    )
    shop.add_compaction()
    shop.add_turn(shop.build_read_call("b.py", 9000), shop.build_read_call("new.py", 700))
    shop.add_turn(shop.build_read_call("b.py", 9000))
    return shop


def test_compaction_report_prices_summary_rewrite_and_rereads(compacted_session):
    timeline = load_session(compacted_session.home, compacted_session.id).timeline
    before, after = timeline.requests[3:5]
    compaction = CompactionReportBuilder(timeline, after, lambda item: item.label).build_report()
    assert [(line.label, line.tokens) for line in compaction.dropped[:2]] == [
        ("Read a.py", 40_000),
        ("Read b.py", 9000),
    ]
    assert [(line.label, line.cost) for line in compaction.read_again] == [
        ("Read b.py", pytest.approx(9000 * (5 + 3 * 0.2) / 1e6))
    ]
    assert compaction.summary_cost == pytest.approx((before.used * 0.2 + 123 * 4 + 4200 * 20) / 1e6, rel=0.02)
    assert compaction.rewrite_cost == pytest.approx(after.usage.written * 4.8 / 1e6)


async def test_compaction_detail_lists_dropped_items(compacted_session):
    async with open_pane(compacted_session.home, compacted_session.id) as pane:
        await pane.press_keys("c", "enter")
        await pane.wait_for_text("Compaction in turn 2", "dropped", "Read a.py", "read again", "for the summary")


@pytest.fixture
def agent_transcripts(home):
    """The main transcript and its most expensive subagent, which is in a workflow and launches a nested subagent."""
    main = Transcript(home)
    main.add_turn(20_000)
    main.add_subagent("cheap").add_turn(5000)
    subagent = main.add_subagent("expensive", "workflows/wf_1", description="Survey the code")
    subagent.add_prompt()
    subagent.add_response(
        9000,
        build_tool_use_block("r", "Read", file_path="/work/shop/big.py"),
        build_tool_use_block("n", "Agent"),
        output=100,
    )
    subagent.add_tool_result("r", 60_000)
    subagent.add_response(69_100)
    main.add_subagent("nested", toolUseId="n", description="Look deeper").add_turn(7000)
    return main, subagent


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_agents_view_opens_nested_subagents(agent_transcripts, is_deleted):
    main, _ = agent_transcripts
    if is_deleted:
        run_report(main.id)
        shutil.rmtree(main.home.projects_directory)
    async with open_pane(main.home, main.id) as pane:
        assert "80% of the session" in await pane.press_keys("4")
        screen_text = await pane.press_keys("enter")
        assert all(expected in screen_text for expected in ("↳ Explore", "69.1k of ≈400k", "files read"))
        assert "big.py" in await pane.press_keys("2")
        assert "1 subagent" in await pane.press_keys("4")
        assert "7.0k of" in await pane.press_keys("enter")
        assert "3 subagents" in await pane.press_keys("escape", "escape", "escape")


async def test_running_subagent_updates_on_screen(agent_transcripts):
    main, subagent = agent_transcripts
    async with open_pane(main.home, subagent.path) as pane:
        await pane.wait_for_text("69.1k of")
        subagent.add_turn(75_000)
        await pane.wait_for_text("75.0k of")


def test_report_accepts_subagent_transcript_at_any_path(agent_transcripts, tmp_path):
    _, subagent = agent_transcripts
    for path in (subagent.path, shutil.copy(subagent.path, tmp_path / "copy.jsonl")):
        assert (run_report(path)["used"], run_report(path)["items"][0]["label"]) == (69_100, "Read big.py")


def build_live_session(home, seed, project):
    session = ResumableSessionBuilder(home, time.time(), seed=seed, project=project)
    session.clock = time.time
    session.add_turn()
    session.add_turn(ToolCall("Grep", {}, 9000))
    session.add_turn(ToolCall("Grep", {}, 9000))
    return session


async def test_browser_alerts_for_every_live_session_and_runs_command_once(home, tmp_path):
    output_path = write_file(tmp_path / "alerts.log", "")
    write_file(home.config_path, f"[alerts]\ncommand = 'echo \"$CTXLENS_ALERT\" >> {output_path}'")
    open_session = build_live_session(home, 1, "/work/shop")
    other = build_live_session(home, 2, "/work/api")
    async with (
        open_pane(home, open_session.id, (100, 20)) as wide_pane,
        open_pane(home, open_session.id) as narrow_pane,
    ):
        for pane in (wide_pane, narrow_pane):
            await pane.wait_until_idle()
            pane.app.call_later(pane.app.action_open_browser)  # in its own context, as two apps share this loop
        for pane in (wide_pane, narrow_pane):
            await pane.wait_for_text("2 running", "11%", "2 sessions · $")
        other.add_turn(build_bash_call("ls", 300_000))
        await wide_pane.wait_until(
            lambda: wide_pane.notifications and narrow_pane.notifications and output_path.read_text()
        )
        await wide_pane.pilot.pause(0.3)
    assert [line.partition(":")[0] for line in output_path.read_text().splitlines()] == ["Auto-compact is near in api"]


async def test_forked_turns_are_marked_as_copied(transcript):
    forked_text = transcript.path.read_text().replace('"type":"assistant"', '"forkedFrom":{},"type":"assistant"')
    transcript.path.write_text(forked_text)
    async with open_pane(transcript.home, transcript.id) as pane:
        screen_text = await pane.press_keys("6")
    assert screen_text.count("copied\n") == 3
    assert "copied from another session" in screen_text
