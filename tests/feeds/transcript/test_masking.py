"""Labels show no assigned value, authorization header, or URL credentials or query."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctxlens_tui.app.demo.session_builder import ToolCall
from ctxlens_tui.feeds import values
from ctxlens_tui.feeds.session import inspection
from ctxlens_tui.feeds.transcript.excerpts import format_label
from ctxlens_tui.feeds.transcript.masking import mask_secrets
from tests.feeds.transcript.test_labels import SECRET, SHELL_TOKENS
from tests.support.commands import run_report, run_tui
from tests.support.pane import capture_screen, open_pane
from tests.support.sessions import build_bash_call, load_session

MASKED_BY_LABEL = {
    "PGPASSWORD=hunter2 psql -h db": "PGPASSWORD=*** psql -h db",
    "A='x hunter2' b=\"x hunter2\" make": "A=*** b=*** make",
    "export TOKEN=hunter2; make": "export TOKEN=***; make",
    "cd api && X+=hunter2 && make": "cd api && X+=*** && make",
    "X=$(echo hunter2) npm publish": "X=*** npm publish",
    "X='unterminated hunter2": "X=***",
    "X=a&hunter2 make": "X=*** make",
    "X=“a hunter2” make": "X=***",
    "keys[0]=hunter2": "keys[0]=***",
    'docker run -e "X=a hunter2" --env=Y=hunter2 -eZ=hunter2 db': 'docker run -e "X=***" --env=Y=*** -eZ=*** db',
    "sed s/X=a/X=hunter2/ .env": "sed s/X=*** .env",
    "$env:X = 'a hunter2'; npm test": "$env:X = ***; npm test",
    '$env:X="hunter2"; npm test': "$env:X=***; npm test",
    "${env:x} = 'a' + 'hunter2'; ls": "${env:x} = ***; ls",
    "$p = ConvertTo-SecureString hunter2 -Force; ls": "$p = ***; ls",
    "setx X hunter2": "setx X ***",
    "set -gx X hunter2": "set -gx X ***",
    "use password = hunter2 there": "use password = *** there",
    "login --password=hunter2 --db-pass='a hunter2' -v": "login --password=*** --db-pass=*** -v",
    "login --api-key hunter2 -Password hunter2 -v": "login --api-key *** -Password *** -v",
    "java -Ddb.password=hunter2 App": "java -Ddb.password=*** App",
    "mysql -u root -phunter2 shop": "mysql -u root -p*** shop",
    "sshpass -p hunter2 ssh db": "sshpass -p *** ssh db",
    "curl -u me:hunter2 host": "curl -u me:*** host",
    "curl -u 'me:a hunter2' host": "curl -u 'me:***' host",
    "curl -H 'Authorization: Bearer hunter2' host": "curl -H 'Authorization: ***' host",
    "curl -H'Authorization: Digest a, hunter2' host": "curl -H'Authorization: ***' host",
    'curl -H "x-api-key:hunter2" -H "Cookie: a=1; hunter2" host': 'curl -H "x-api-key:***" -H "Cookie: ***" host',
    "curl -H 'X-Auth-Token: Token hunter2' host": "curl -H 'X-Auth-Token: ***' host",
    "why does authorization: Basic hunter2 fail": "why does authorization: *** fail",
    """curl -d '{"password": "a hunter2", "n": 1}' host""": """curl -d '{"password": *** "n": 1}' host""",
    'irm -Headers @{Authorization = "Bearer hunter2"} host': "irm -Headers @{Authorization = *** host",
    "git clone https://hunter2@host/a.git": "git clone https://***@host/a.git",
    "git clone https://token:hunter2@host/a.git": "git clone https://***@host/a.git",
    "psql postgres://me:a@/?hunter2@db:5432/shop": "psql postgres://***@db:5432/shop",
    "psql postgres://me:a=hunter2@db/shop": "psql postgres://***@db/shop",
    "connect me:hunter2@tcp(db)/shop": "connect me:***@tcp(db)/shop",
    "curl 'https://host/a?q=1&sig=hunter2' -s": "curl 'https://host/a?***' -s",
    "curl 'https://host/a?q=a hunter2' -s": "curl 'https://host/a?***' -s",
    "https://host/a?hunter2": "https://host/a?***",
    "https://host/a#access_token=hunter2": "https://host/a#access_token=***",
    "https://a/b,https://me:hunter2@host": "https://a/b,https://***@host",
    "curl localhost:3000/a?sig=hunter2": "curl localhost:3000/a?sig=***",
}
ORDINARY_LABELS = [
    "git log --pretty=oneline --author=me -n 5",
    "go test -count=1 -run TestToken ./auth/...",
    "grep -rn --include=*.py 'password=' src",
    "ls data/year=2024/month=1",
    "[ $a == b ] && [ $a != c ] && echo 'x => y'",
    "git commit -m 'auth: reset the password form'",
    "docker login --password-stdin registry",
    "docker pull db:16@sha256:0a1b",
    "git clone git@host:me/shop.git",
    "https://host:8080/@scope/name#readme",
    "pytest tests/test_token.py::test_key",
    "mkdir -p build && llm --max-tokens=500",
    "Why is the token count wrong when a = b? It's the key question",
]


@pytest.mark.parametrize(("label", "expected"), MASKED_BY_LABEL.items())
def test_secret_is_masked(label, expected):
    assert mask_secrets(label) == expected


@pytest.mark.parametrize("label", ORDINARY_LABELS)
def test_ordinary_label_is_unchanged(label):
    assert mask_secrets(label) == label


@settings(max_examples=1000)
@given(
    st.sampled_from(["X=", "export x=", "$env:X = ", "run --password=", "run --token ", "-H Authorization:"]),
    SHELL_TOKENS,
)
def test_shell_token_is_masked_completely(prefix, shell_token):
    assert SECRET not in mask_secrets(f"{prefix}{shell_token} run")


@pytest.mark.parametrize("label", MASKED_BY_LABEL)
def test_truncation_reveals_no_part_of_a_secret(label):
    for visible_length in range(len(label)):
        padding = f"X={'x' * (values.MAX_TEXT_LENGTH - visible_length - 3)} "
        assert "hu" not in format_label(padding + label)
        assert "hu" not in format_label(label, visible_length + 1)


@pytest.mark.parametrize(
    "repeated_text",
    [
        "a",
        " ",
        "a=",
        "a='",
        '"a=',
        "a=$(",
        "a:",
        "a[",
        "://",
        "://a:",
        "a://",
        "'a://?",
        "://a?'",
        "-u ",
        "mysql ",
        "secret",
        "$a = ",
    ],
)
def test_masking_runs_in_linear_time(repeated_text):
    start = time.process_time()
    mask_secrets(repeated_text * (200_000 // len(repeated_text)) + "=")
    assert time.process_time() - start < 3  # quadratic time takes minutes


COMMAND = f"PGPASSWORD={SECRET} psql"
URL = f"https://me:{SECRET}@host/a?key={SECRET}"


@pytest.fixture
def session(shop):
    """A session with a secret in each kind of label."""
    shop.has_feed = False
    for prompt in (f"Run {COMMAND}", f"<bash-input>cat <in; {COMMAND}</bash-input>"):
        shop.add_turn(prompt=prompt)
    shop.add_turn(
        build_bash_call(COMMAND, 9000),
        ToolCall("WebFetch", {"url": URL}, 900),
        ToolCall("Read", {"file_path": URL}, 900),
        ToolCall("Read", {"file_path": "year=2024/a.csv"}, 900),
        ToolCall("Agent", {"description": f"Try {COMMAND}"}, 900),
    )
    shop.add_subagent("Explore", f"Check {COMMAND}", [9000])
    shop.add_turn()
    return shop


@pytest.mark.parametrize("has_title", [False, True])
def test_reports_contain_no_secret(session, has_title):
    if has_title:
        session.add_title(f"Run {COMMAND}")
    for command in (["report"], ["sessions"], ["spend", "--since", "all", "--by", "session"]):
        for output_format in ("text", "json", "csv"):
            assert SECRET not in run_tui(*command, "--format", output_format)
    output = json.dumps(run_report()) + run_tui("sessions", "--format", "csv")
    expected = ("Bash PGPASSWORD=*** psql", "Run PGPASSWORD=***", "Check PGPASSWORD=***", "Read year=2024/a.csv")
    assert [label for label in expected if label not in output] == []


def test_names_and_tasks_from_payloads_are_masked(shop):
    shop.extra_fields["session_name"] = f"Run {COMMAND}"
    shop.add_turn()
    shop.add_subagent("Explore", f"Check {COMMAND}", [9000])
    output = json.dumps(run_report()) + run_tui("sessions", "--format", "csv")
    assert ("Run PGPASSWORD=***" in output, "Check PGPASSWORD=***" in output, SECRET in output) == (True, True, False)


@pytest.mark.parametrize("key", ["2", "4", "6"])
def test_pane_lists_contain_no_secret(session, key):
    text = capture_screen(session.home, session.id, key, size=(140, 50))
    assert ("PGPASSWORD=***" in text, SECRET in text) == (True, False)


def test_compaction_report_contains_no_secret(session):
    session.add_compaction()
    session.add_turn()
    labels = [
        line.label
        for line in inspection.inspect_compaction(load_session(session.home, session.id), None).report.dropped
    ]
    assert ("Bash PGPASSWORD=*** psql" in labels, SECRET in str(labels)) == (True, False)


async def test_item_detail_masks_title_but_not_body(session):
    async with open_pane(session.home, session.id, (140, 50)) as pane:
        await pane.wait_until_idle()
        await pane.press_keys("2", "slash", *"psql", "enter", "G", "enter")
        title, _, body = (await pane.wait_for_text("added")).partition("\n")
    assert (SECRET in title, COMMAND in body) == (False, True)
