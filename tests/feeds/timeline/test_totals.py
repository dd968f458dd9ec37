"""Each request is priced correctly and billed once, to the session that made it."""

import pytest

from ctxlens_tui.feeds.pricing import PriceList
from tests.support.commands import run_report, run_sessions
from tests.support.payloads import SESSION_ID, build_payload
from tests.support.sessions import build_json_report, load_json_report, load_session, record_payloads
from tests.support.transcripts import Transcript, build_tool_use_block, build_usage, compute_list_price

FIRST_USD = compute_list_price(20_000)
SECOND_USD = compute_list_price(30_000, 19_997)
THIRD_USD = compute_list_price(40_000, 29_997)
BACKGROUND_USD = 0.03


def load_cost(home, session_id=SESSION_ID):
    """Return the session's cost in dollars, and whether it is estimated."""
    session_report = load_json_report(home, session_id)
    return session_report["cost_usd"], session_report["cost_estimated"]


def make_exact_cost(usd):
    return pytest.approx(usd), False


def make_estimate(usd):
    return pytest.approx(usd), True


def build_cost_payload(used, usd, prompt="p1", **fields):
    return build_payload(used, prompt, cost={"total_cost_usd": usd}, **fields)


def record_from_process(home, process_id, *payloads):
    record_payloads(home, *payloads, env={"CLAUDE_PID": process_id})


@pytest.fixture
def transcript(home):
    """A transcript with one turn, whose list price is FIRST_USD."""
    builder = Transcript(home)
    builder.add_turn(20_000)
    return builder


def build_cache_creation(tokens_5m, tokens_1h):
    return {"cache_creation": {"ephemeral_5m_input_tokens": tokens_5m, "ephemeral_1h_input_tokens": tokens_1h}}


@pytest.mark.parametrize(
    ("usage_fields", "usd", "ttl"),
    [
        ({"input_tokens": 100_000}, 0.4, None),
        ({"cache_read_input_tokens": 100_000, "output_tokens": 1000}, 0.04, None),
        ({"cache_creation_input_tokens": 100_000} | build_cache_creation(100_000, 0), 0.5, "5m"),
        ({"cache_creation_input_tokens": 100_000} | build_cache_creation(0, 100_000), 0.8, "1h"),
        ({"cache_creation_input_tokens": 100_000} | build_cache_creation(40_000, 60_000), 0.68, "1h"),
        ({"cache_creation_input_tokens": 0} | build_cache_creation(60_000, 40_000), 0.62, "5m"),
        ({"input_tokens": 100_000, "output_tokens": 1000, "inference_geo": "us"}, 0.462, None),
        ({"input_tokens": 100_000, "inference_geo": "global"}, 0.4, None),
    ],
)
def test_request_price(home, usage_fields, usd, ttl):
    Transcript(home).add_turn(100_000, message={"usage": usage_fields})
    session_report = load_json_report(home, SESSION_ID)
    assert (session_report["used"], session_report["cache"]["ttl"]) == (100_000, ttl)
    assert session_report["cost_usd"] == pytest.approx(usd)


def test_long_context_tier_starts_above_200k(home):
    prices = [PriceList(home).get_prices("claude-sonnet-4-5", used).uncached for used in (200_000, 200_001)]
    assert prices == [3e-6, 6e-6]


@pytest.mark.parametrize(
    ("model", "usd_per_million"),
    [
        ("anthropic/claude-sonnet-4.6", 3),
        ("claude-4.6-sonnet", 3),
        ("claude-opus-4-5@20251101", 5),
        ("global.anthropic.claude-opus-4-6-v1:0", 5),
        ("databricks-claude-haiku-4-5", 1),
        ("Claude-Opus-5-6[1M]", 4),
        ("claude-3.5-sonnet", 3),
        ("claude-opus-4-20250514", 15),
    ],
)
def test_gateway_model_id_resolves_to_list_price(home, model, usd_per_million):
    assert PriceList(home).get_prices(model, 1000).uncached == pytest.approx(usd_per_million / 1e6)


def test_fallback_uses_answering_iteration_and_bills_both(home):
    declined = build_usage(54_000, 32_000, 2) | {"type": "message", "model": "claude-sonnet-5-6"}
    answered = build_usage(54_000, 53_997, 900) | {"type": "fallback_message", "model": "claude-opus-5-6"}
    Transcript(home).add_turn(54_000, message={"usage": answered | {"iterations": [declined, answered]}})
    assert load_json_report(home, SESSION_ID)["cache"]["hit_ratio"] == 53_997 / 54_000
    assert load_cost(home) == make_estimate(
        compute_list_price(54_000, 53_997, 900) + compute_list_price(54_000, 32_000, 2) / 2
    )


def test_unpriced_model_is_reported_and_excluded_from_cost(transcript):
    transcript.model = "zephyr-9"
    transcript.add_turn(30_000)
    assert load_cost(transcript.home) == make_estimate(FIRST_USD)
    assert "no list price for zephyr-9" in load_json_report(transcript.home, SESSION_ID)["notes"]


def test_requests_after_transcript_total_use_list_prices(transcript):
    transcript.add_cost_state(FIRST_USD + BACKGROUND_USD)
    assert load_cost(transcript.home) == make_exact_cost(FIRST_USD + BACKGROUND_USD)
    transcript.add_turn(30_000)
    assert load_cost(transcript.home) == make_estimate(FIRST_USD + BACKGROUND_USD + SECOND_USD)


@pytest.mark.parametrize(
    ("since", "total_usd"),
    [
        (None, 2 * BACKGROUND_USD + FIRST_USD + SECOND_USD),
        (None, BACKGROUND_USD + SECOND_USD),
        (1_790_000_003, BACKGROUND_USD + SECOND_USD),
    ],
    ids=["continues", "restarts", "restarts at a known time"],
)
def test_second_total_continues_or_restarts(transcript, since, total_usd):
    transcript.add_cost_state(FIRST_USD + BACKGROUND_USD, 1_789_999_000 if since else None)
    transcript.add_turn(30_000)
    transcript.add_cost_state(total_usd, since)
    transcript.add_cost_state(total_usd, since)
    assert load_cost(transcript.home) == make_exact_cost(FIRST_USD + SECOND_USD + 2 * BACKGROUND_USD)


def test_requests_of_killed_process_use_list_prices(transcript):
    transcript.add_turn(30_000)
    transcript.add_cost_state(SECOND_USD + BACKGROUND_USD, since=1_790_000_003)
    assert load_cost(transcript.home) == make_estimate(FIRST_USD + SECOND_USD + BACKGROUND_USD)


def test_client_total_for_unknown_model_is_estimated(transcript):
    transcript.add_cost_state(0.5, hasUnknownModelCost=True)
    record_payloads(transcript.home, build_cost_payload(1000, 0.5, session_id="other", model="zephyr-9"))
    assert load_cost(transcript.home) == load_cost(transcript.home, "other") == make_estimate(0.5)


def test_requests_after_feed_ends_use_list_prices(transcript):
    record_from_process(transcript.home, "1", build_cost_payload(20_000, FIRST_USD + BACKGROUND_USD))
    transcript.add_turn(30_000)
    assert load_cost(transcript.home) == make_estimate(FIRST_USD + BACKGROUND_USD + SECOND_USD)


@pytest.mark.parametrize("restored_usd", [0, FIRST_USD + BACKGROUND_USD])
@pytest.mark.parametrize("process_id", ["1", "2"])
def test_resume_restarts_or_continues_total(transcript, restored_usd, process_id):
    record_from_process(transcript.home, "1", build_cost_payload(20_000, FIRST_USD + BACKGROUND_USD))
    transcript.add_turn(30_000)
    record_from_process(
        transcript.home,
        process_id,
        build_cost_payload(20_000, restored_usd),
        build_cost_payload(30_000, restored_usd + SECOND_USD, "p2", read=19_997),
    )
    assert load_cost(transcript.home) == make_exact_cost(FIRST_USD + BACKGROUND_USD + SECOND_USD)


@pytest.mark.parametrize(("restored_usd", "is_estimated"), [(FIRST_USD, True), (FIRST_USD + SECOND_USD, False)])
def test_gap_in_feed_is_estimated_unless_total_covers_it(transcript, restored_usd, is_estimated):
    record_from_process(transcript.home, "1", build_cost_payload(20_000, FIRST_USD))
    transcript.add_turn(30_000)
    transcript.add_turn(40_000)
    record_from_process(
        transcript.home,
        "2",
        build_cost_payload(30_000, restored_usd, read=19_997),
        build_cost_payload(40_000, restored_usd + THIRD_USD, "p3", read=29_997),
    )
    assert load_cost(transcript.home) == (pytest.approx(FIRST_USD + SECOND_USD + THIRD_USD), is_estimated)


def test_total_that_restarted_before_feed_began_is_estimated(transcript):
    transcript.add_turn(30_000)
    record_from_process(transcript.home, "1", build_cost_payload(30_000, SECOND_USD, read=19_997))
    assert load_cost(transcript.home) == make_estimate(FIRST_USD + SECOND_USD)


def test_out_of_order_payload_is_not_a_restart(home):
    record_from_process(
        home,
        "1",
        build_cost_payload(20_000, 1.0),
        build_cost_payload(30_000, 1.5),
        build_cost_payload(20_000, 1.0),
        build_cost_payload(30_000, 1.5),
    )
    assert load_cost(home) == make_exact_cost(1.5)


@pytest.mark.parametrize("has_initial_payload", [True, False])
def test_feed_total_continuing_across_clear_is_split(home, has_initial_payload):
    record_from_process(home, "1", build_cost_payload(90_000, 10.0, session_id="first"))
    if has_initial_payload:
        record_from_process(home, "1", build_cost_payload(None, 10.0, session_id="second"))
    record_from_process(home, "1", build_cost_payload(20_000, 10.5, session_id="second"))
    assert [load_cost(home, name) for name in ("first", "second")] == [make_exact_cost(10), make_exact_cost(0.5)]
    assert sum(row["cost_usd"] for row in run_sessions().values()) == pytest.approx(10.5)


def test_transcript_total_continuing_across_clear_is_split(transcript):
    transcript.add_cost_state(5.0, since=1_789_999_000)
    cleared = Transcript(transcript.home, session_id="cleared")
    cleared.at += 60
    cleared.add_turn(20_000)
    cleared.add_cost_state(5.0 + FIRST_USD + BACKGROUND_USD, since=1_789_999_000)
    assert [load_cost(transcript.home, name) for name in (SESSION_ID, "cleared")] == [
        make_exact_cost(5),
        make_exact_cost(FIRST_USD + BACKGROUND_USD),
    ]


def test_historical_snapshot_has_historical_cost(transcript):
    transcript.add_turn(30_000)
    record_from_process(
        transcript.home,
        "1",
        build_cost_payload(20_000, 1.0),
        build_cost_payload(20_000, 1.2, "/compact"),
        build_cost_payload(30_000, 2.0, "p2", read=19_997),
    )
    assert build_json_report(load_session(transcript.home, SESSION_ID), cursor_index=0)["cost_usd"] == 1.0


@pytest.mark.parametrize("fork_fields", [{}, {"forkedFrom": {"sessionId": SESSION_ID}}], ids=["fork", "branch"])
def test_copied_requests_are_billed_to_parent(transcript, fork_fields):
    transcript.at += 400
    transcript.add_turn(20_100, read=0)
    fork = transcript.create_fork("0-sorts-first", **fork_fields)
    fork.add_turn(30_000, read=19_997)
    expected = {SESSION_ID: FIRST_USD + compute_list_price(20_100), fork.id: SECOND_USD}
    assert {name: run_report(name)["cost_usd"] for name in expected} == pytest.approx(expected)
    assert {name: row["cost_usd"] for name, row in run_sessions().items()} == pytest.approx(expected)
    assert [bool(run_sessions()[name]["missed_usd"]) for name in expected] == [True, False]


@pytest.mark.parametrize("source", ["feed", "transcript"])
def test_fork_cost_excludes_parent_total(transcript, source):
    fork, parent_usd = transcript.create_fork("fork"), FIRST_USD + BACKGROUND_USD
    fork.add_turn(30_000)
    if source == "feed":
        record_from_process(transcript.home, "1", build_cost_payload(None, 0), build_cost_payload(20_000, parent_usd))
        later_payload = build_cost_payload(30_000, parent_usd + SECOND_USD + 0.01, "p2", read=19_997, session_id="fork")
        record_from_process(
            transcript.home, "2", build_cost_payload(20_000, parent_usd, None, session_id="fork"), later_payload
        )
    else:
        transcript.add_cost_state(parent_usd, since=1_789_999_000)
        fork.add_cost_state(parent_usd + SECOND_USD + 0.01, since=1_789_999_000)
    assert [load_cost(transcript.home, name) for name in (SESSION_ID, "fork")] == [
        make_exact_cost(parent_usd),
        make_exact_cost(SECOND_USD + 0.01),
    ]


def test_fork_without_parent_detects_copies_by_missing_request_rows(home):
    fork = Transcript(home)
    fork.add_turn(20_000, requestRef="the parent's")
    session = load_session(home, SESSION_ID)
    fork.add_raw_row(type="api-request", id="own")
    fork.add_turn(30_000, requestRef="own")
    fork.add_cost_state(FIRST_USD + BACKGROUND_USD + SECOND_USD, since=1_789_999_000)
    session.read_updates()
    assert (build_json_report(session)["cost_usd"], True) == load_cost(home) == make_estimate(SECOND_USD)


def test_repeated_gateway_message_id_does_not_merge_requests(home):
    for name, delay_seconds in (("one", 0), ("two", 60)):
        transcript = Transcript(home, session_id=name)
        transcript.at += delay_seconds
        transcript.add_prompt()
        transcript.add_response(20_000, build_tool_use_block("a", "Read"), message={"id": "msg_relay"})
        transcript.add_tool_result("a", 9900)
        transcript.add_response(30_000, message={"id": "msg_relay"})
        transcript.add_turn(40_000, message={"id": "msg_relay"})
    assert [(row["turns"], row["cost_usd"]) for row in run_sessions().values()] == [
        (2, pytest.approx(FIRST_USD + SECOND_USD + THIRD_USD))
    ] * 2


def test_subagent_responses_are_billed_once_in_any_directory(transcript):
    for agent in (transcript.add_subagent("a1"), transcript.add_subagent("a2", "workflows/wf_1")):
        agent.add_prompt()
        for output in (1, 50):
            agent.add_response(20_000, read=0, output=output, message={"id": f"msg_{agent.id}"})
    assert [agent["usd"] for agent in load_json_report(transcript.home, SESSION_ID)["subagents"]] == pytest.approx(
        [FIRST_USD] * 2
    )
    assert load_cost(transcript.home) == make_estimate(3 * FIRST_USD)
    transcript.add_cost_state(3 * FIRST_USD + BACKGROUND_USD)
    assert load_cost(transcript.home) == make_exact_cost(3 * FIRST_USD + BACKGROUND_USD)


def test_forked_subagent_is_not_billed_for_launching_response(transcript):
    agent = transcript.add_subagent("a1")
    agent.add_raw_row(type="fork-context-ref")
    agent.add_raw_row(**transcript.read_rows()[-1] | agent.extra_fields | {"uuid": "copy", "parentUuid": None})
    agent.last_row, agent.cached_tokens = "copy", transcript.cached_tokens
    agent.add_turn(30_000)
    assert load_cost(transcript.home) == make_estimate(FIRST_USD + SECOND_USD)


def test_sidechain_rows_in_main_transcript_are_billed_once(transcript):
    row = transcript.add_prompt(isSidechain=True, parentUuid=None)
    for _ in range(2):
        row = transcript.add_response(
            20_000, read=0, isSidechain=True, parentUuid=row["uuid"], message={"id": "msg_side"}
        )
    assert load_cost(transcript.home) == make_estimate(2 * FIRST_USD)


def test_subagents_without_transcripts_are_listed_from_results(transcript):
    transcript.add_prompt()
    calls = [build_tool_use_block(name, "Agent", subagent_type="Explore", description=f"Task {name}") for name in "ab"]
    transcript.add_response(20_100, *calls)
    transcript.add_tool_result("a", 50, toolUseResult={"status": "completed", "agentId": "a1", "totalTokens": 43_000})
    transcript.add_tool_result("b", 50, toolUseResult={"status": "async_launched", "agentId": "a2"})
    notification = "<task-id>a2</task-id><status>failed</status><usage><subagent_tokens>900</subagent_tokens></usage>"
    transcript.add_prompt(f"<task-notification>\n{notification}")
    session_report = load_json_report(transcript.home, SESSION_ID)
    agents = session_report["subagents"]
    assert [(agent["type"], agent["task"], agent["status"], agent["tokens"], agent["usd"]) for agent in agents] == [
        ("Explore", "Task a", "completed", 43_000, None),
        ("Explore", "Task b", "failed", 900, None),
    ]
    assert "the cost of 2 subagents is missing or incomplete" in session_report["notes"]


def test_workflow_is_replaced_by_its_agents_when_their_transcripts_exist(transcript):
    transcript.add_prompt()
    transcript.add_response(20_100, build_tool_use_block("w", "Workflow"))
    transcript.add_tool_result("w", 50, toolUseResult={"status": "async_launched", "runId": "wf_1"})
    transcript.add_prompt(
        "<task-notification><task-id>t1</task-id><tool-use-id>w</tool-use-id><status>completed</status>"
    )
    assert [agent["type"] for agent in load_json_report(transcript.home, SESSION_ID)["subagents"]] == ["workflow"]
    transcript.add_subagent("a1", "workflows/wf_1").add_turn(9000)
    agents = load_json_report(transcript.home, SESSION_ID)["subagents"]
    assert [(agent["id"], agent["status"]) for agent in agents] == [("a1", "completed")]


def test_session_is_listed_under_its_most_used_model(transcript):
    transcript.add_turn(30_000)
    transcript.model = "claude-haiku-4-5"
    transcript.add_turn(24_000, read=0)
    assert run_sessions()[SESSION_ID]["model"] == "claude-opus-5-6"


@pytest.mark.parametrize("has_exited", [False, True])
def test_total_written_ahead_of_its_request_is_counted_once(home, has_exited):
    transcript = Transcript(home)
    started_at = transcript.at
    transcript.add_prompt()
    transcript.add_cost_state(FIRST_USD, since=started_at, totalDuration=2500)
    transcript.add_response(20_000)
    if has_exited:
        transcript.add_cost_state(FIRST_USD, since=started_at, totalDuration=9000)
    assert load_cost(transcript.home, SESSION_ID) == make_exact_cost(FIRST_USD)
