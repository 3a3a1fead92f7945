"""Durations copied from HAProxy, where a bare number is milliseconds."""

import re

import pytest

from lbservice.base.errors import BadInput
from lbservice.cli.commands import COMMANDS, WITH_SERVICE_FLAGS, make_parser
from lbservice.config.load import SettingsLoader
from lbservice.fleet.orders import parse_order

BRIEF = ["check.interval", "check.timeout", "connect_timeout"]
SHORT = ["check.rest_interval", "discovery.interval", "stop_grace"]
LONG = [
    *("return_after", "hold_down", "warm_up", "drain_timeout"),
    *("half_close_timeout", "idle_timeout", "dead_peer_timeout"),
]


@pytest.fixture
def read(tmp_path):
    def read(key, typed):
        path = key if key == "stop_grace" else f"pools.api.{key}"
        (file := tmp_path / "lbservice.toml").write_text(
            f'pools.api.servers = "127.0.0.1:1"\n{path} = {typed}\n'
        )
        found = SettingsLoader(file, tmp_path).load()
        for name in path.split("."):
            found = found[name] if isinstance(found, dict) else getattr(found, name)
        return found

    return read


@pytest.mark.parametrize("typed", ["2000", '"2000"', "2000.0"])
@pytest.mark.parametrize("key", BRIEF + SHORT + LONG)
def test_every_setting_refuses_milliseconds_and_both_spellings_that_it_offers_work(key, typed, read):
    with pytest.raises(BadInput, match=f"{key}: 2000 has no unit") as refusal:
        read(key, typed)
    assert [read(key, spelling) for spelling in re.findall(r'"\w+"', refusal.value.fix)] == [2, 2000]


@pytest.mark.parametrize(
    ("keys", "seconds", "milliseconds"),
    [
        (BRIEF, [2, 60], [100, 300, 1800]),
        (SHORT, [100, 300, 3600], [250, 500, 3000]),
        (LONG, [500, 1800, 3600, 86400], [1000, 1250, 30000, 3600000]),
    ],
)
def test_the_line_between_seconds_and_milliseconds(keys, seconds, milliseconds, read):
    for key in keys:
        assert [read(key, number) for number in seconds] == seconds
        for number in milliseconds:
            with pytest.raises(BadInput, match=f'write "{number}ms"'):
                read(key, number)


def test_every_flag_that_takes_a_duration_refuses_milliseconds():
    commands = make_parser(set(COMMANDS) - set(WITH_SERVICE_FLAGS))._subparsers._group_actions[0].choices
    tried = set()
    for parser in commands.values():
        for flag in (action for action in parser._actions if action.type):
            try:
                takes_duration = flag.type("1m30s") == 90
            except Exception:
                continue
            if takes_duration:
                tried.add(flag.dest)
                with pytest.raises(Exception, match='write "30000ms"'):
                    flag.type("30000")
    assert tried >= {"timeout", "over", "wait_timeout", "soak", "exec_timeout"}


def test_a_fleet_order_holds_any_number_of_seconds():
    assert parse_order('{"server": "127.0.0.1:1", "timeout": 3000}').timeout == 3000


def test_the_api_and_a_reload_refuse_them_but_a_command_may_give_any_duration(balance, make_server):
    server, other = make_server(), make_server()
    service = balance(server, other)
    for answer in (
        service.act(server, "drain", timeout=30000),
        service.act(server, "drain", over="30000"),
        service.post("/api/pools/api/failback", {"over": 30000}),
    ):
        assert answer.status == 400 and '"30000ms"' in answer.json["error"]
    assert service.server(server)["drain"] is None
    assert service.command("drain", server, "--timeout", "50m").returncode == 0

    service.settings["pools"]["api"]["connect_timeout"] = 5000
    assert '"5000ms"' in service.reload().json["error"]
