"""Where `/ctxlens` opens the pane, for each terminal, setting, argument and client."""

import json

import pytest

from ctxlens_tui.app.plugin.command import run_command
from ctxlens_tui.app.terminals import backends
from tests.support.commands import run_hook, wait_until, write_file

REQUEST = frozendict(
    session_id="s", arguments="", surfaces=["terminal"], can_draw=True, is_open=False, is_fullscreen=True
)
VARIABLES_BY_TERMINAL = frozendict(plain={}, wezterm={"WEZTERM_PANE": "7"}, screen={"STY": "1.main", "WINDOW": "0"})


def send_request(env=frozendict(), **changes):
    return json.loads(run_hook("command", {**REQUEST, **changes}, **env))


@pytest.mark.parametrize(
    ("terminal", "placement", "can_draw", "expected"),
    [
        ("plain", "auto", True, "client"),
        ("plain", "split", True, "client"),
        ("plain", "client", False, "message"),
        ("wezterm", "auto", True, "client"),
        ("wezterm", "auto", False, "split"),
        ("wezterm", "split", True, "split"),
        ("screen", "auto", True, "split"),
        ("screen", "client", True, "client"),
        ("screen", "client", False, "split"),
    ],
)
def test_placement(home, monkeypatch, terminal, placement, can_draw, expected):
    commands = []
    monkeypatch.setattr(backends, "run_command", lambda *command: commands.append(command) or "")
    for name, value in VARIABLES_BY_TERMINAL[terminal].items():
        monkeypatch.setenv(name, value)
    write_file(home.config_path, f'placement = "{placement}"')
    reply = run_command(home, {**REQUEST, "can_draw": can_draw})
    outcomes = {"client": "open" in reply, "split": bool(commands), "message": "message" in reply}
    assert [name for name, has_occurred in outcomes.items() if has_occurred] == [expected]


def test_failed_split_uses_client_pane_or_says_what_to_run(tmp_path):
    env = {"TMUX": f"{tmp_path}/missing,1,0", "TMUX_PANE": "%0"}
    assert list(send_request(env)) == ["open"]
    assert "run `ctxlens-tui` there" in send_request(env, can_draw=False)["message"]


def test_second_command_closes_pane_unless_it_names_a_screen():
    assert send_request(is_open=True) == {"close": True}
    for is_open in (True, False):
        reply = send_request(arguments=" Spend ", is_open=is_open)["open"]
        assert (reply["input"], reply["options"]["placement"]) == ([{"type": "screen", "name": "spend"}], "full")
        assert ("closeOnEscape" in reply["options"]) is not is_open
    assert "placement" not in send_request(arguments="spend", is_fullscreen=False)["open"]["options"]


def test_unknown_argument_lists_valid_ones():
    expected = 'Unknown argument "bill". Use no argument, or one of: spend, limits, advice, sessions.'
    assert send_request(arguments="bill") == {"message": expected}


def test_invalid_setting_is_named(home):
    write_file(home.config_path, 'placement = "left"')
    assert "config.toml: placement: " in send_request()["message"]


@pytest.mark.parametrize("surfaces", [[], ["vscode"], None])
def test_nothing_opens_without_terminal_surface(tmux, surfaces):
    env = tmux.get_environment(tmux.start_session())
    assert "Run `ctxlens-tui` in a terminal" in send_request(env, surfaces=surfaces)["message"]
    assert len(tmux.list_panes()) == 1


def test_older_client_gets_named_screen_in_split(tmux, shop):
    shop.add_turn()
    env = tmux.get_environment(tmux.start_session())
    for arguments, expected in (("", "headroom"), ("advice", "advice · ")):
        assert send_request(env, arguments=arguments, can_draw=False) == {}
        (split_pane,) = tmux.list_panes()[1:]
        tmux.wait_for_text(split_pane, expected)
    send_request(env, can_draw=False)
    wait_until(lambda: len(tmux.list_panes()) == 1)
