"""The three reports that this product answers, and the faults beside them: real process, default timing."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from lbservice.cli.toy_server import NOT_READY, SHUTTING_DOWN
from tests.support.servers import DISABLED, Repeating, ask_once, free_address


@pytest.fixture
def start(balance, pki):
    return lambda *servers, **pool: balance(*servers, check={"ca": pki.ca}, **pool)


@pytest.fixture
def three(make_server):
    return {name: make_server(name) for name in "abc"}


@pytest.mark.parametrize("with_default", [False, True])
def test_an_overloaded_only_server_keeps_and_gets_its_clients(with_default, start, make_server, hold):
    server, default = make_server("weak"), make_server("default")
    default.readiness = DISABLED
    service = start(server, default=default if with_default else None)
    held = hold(service, 64)
    server.check_gate.clear()
    service.wait_state(server, "FAILED")
    # Past the ten seconds that a slow server is given when there is a better one.
    service.wait_checks(server, 11 if with_default else 2)
    assert {client.ask() for client in [*held, *hold(service, 10)]} == {"weak"}
    assert "Closing" not in service.log and "Refused" not in service.log


def test_clients_stuck_on_the_default_are_freed_with_no_new_dial(start, three, make_server, hold):
    default = make_server("default")
    default.readiness = DISABLED
    service = start(*three.values(), default=default)
    for server in three.values():
        server.stop()
    held = hold(service, 64)
    assert {client.server for client in held} == {"apiserver disabled"}
    three["b"].revive()
    service.wait(lambda: all(client.is_closed for client in held))
    service.wait_log(f"Closing 64 connections to load balancer server {default}@STANDBY*")
    assert hold(service)[0].server == "b"


def test_no_new_connection_is_lost_through_restarts(balance, three, make_server, pki):
    a, b, c = three.values()
    service, trust, between_requests = balance(a, b, c), pki.trusting(), threading.Lock()

    def ask():
        with between_requests:
            return ask_once(service.listen, trust)

    def stop(*servers):
        with between_requests:
            for server in servers:
                server.stop()
        for server in servers:
            service.wait(lambda server=server: not service.server(server).get("good"))

    def revive(*servers):
        for server in servers:
            server.revive()
        service.wait_good(*servers)

    with Repeating(ask, pause=0.005) as before:
        for group in ([c], [b], [a], [a, b], [b, c]):
            stop(*group)
            revive(*group)
    stop(a, b, c)
    b.revive()
    d, e, f = (make_server(name) for name in "def")
    with Repeating(ask, pause=0.005) as after:
        revive(a, b, c)
        service.set_servers(c, d)
        stop(a, b)
        service.wait_good(d).set_servers(e, f)
        stop(c, d)
        service.wait(lambda: after.results[-1:] in (["e"], ["f"]))
        service.wait_good(e, f)
    assert before.results and not before.errors and not after.errors
    for server in (d, e, f):
        path = re.findall(rf"Server {server}@(\w+->\w+) from successful health check", service.log)
        assert path[:2] == ["UNCHECKED->RECOVERING", "RECOVERING->PREFERRED"]
    assert f"Removing server from load balancer api: {a}" in service.log
    assert f"Updated load balancer api server addresses -> [{e} {f}] [default: ]" in service.log


@pytest.mark.parametrize("fault", ["hang", "500", "401 then hang"])
def test_held_connections_leave_a_broken_server(fault, start, three, hold):
    if "401" in fault:
        for server in three.values():
            server.readiness = (401, "")
    service = start(*three.values())
    held = hold(service, 8)
    serving = three[held[0].server]
    if "401" in fault:
        service.wait_warning("lacks credentials")
    if "hang" in fault:
        serving.hang()
    else:
        serving.readiness = NOT_READY
    service.wait(lambda: all(client.is_closed for client in held))
    assert service.closings(serving) == [("failure", 8)]
    assert hold(service)[0].server != serving.name


def test_a_vanished_host_loses_no_new_connection(network, start, make_server, hold, pki):
    servers = {str(n): make_server(str(n), address=free_address(f"127.0.0.{n}")) for n in (2, 3, 4)}
    service = start(*servers.values())
    held, trust = hold(service, 8), pki.trusting()
    network.vanish(servers[held[0].server].address.host)
    with Repeating(lambda: ask_once(service.listen, trust)) as newcomers:
        service.wait(lambda: all(client.is_closed for client in held))
    assert newcomers.results and not newcomers.errors


def test_an_announced_shutdown_cuts_nothing(start, three, hold):
    service = start(*three.values())
    (client,) = hold(service)
    serving = three[client.server]
    serving.readiness = SHUTTING_DOWN
    service.wait_state(serving, "FAILED")
    assert hold(service)[0].server != serving.name
    service.wait_checks(serving, 4)
    assert client.ask() == serving.name


def test_a_request_completes_on_a_server_that_stops_listening(start, three, hold):
    service, finish = start(*three.values()), threading.Event()
    (client,) = hold(service)
    serving = three[client.server]
    serving.routes["/slow"] = lambda request: finish.wait(30) and request.reply(200, "finished")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(client.ask, "/slow")
        serving.stop_listening()
        assert hold(service)[0].server != serving.name
        service.wait_checks(serving, 4)
        assert service.server(serving)["state"] == "FAILED"
        finish.set()
        assert answer.result() == "finished"


def test_slow_checks_cut_nothing_while_the_server_answers(start, three, hold):
    service = start(*three.values())
    (client,) = hold(service)
    serving = three[client.server]
    with Repeating(client.ask, pause=0.1) as asking:
        serving.check_gate.clear()
        service.wait_state(serving, "FAILED")
        service.wait_checks(serving, 2)
        serving.check_gate.set()
        service.wait_good(serving)
    assert not asking.errors and not service.closings(serving)


def test_a_stall_of_the_balancer_blames_no_server(balance, make_server, pki):
    server = make_server()
    service = balance(server, check={"ca": pki.ca, "interval": 0.1, "timeout": 1, "fall": 1})
    server.check_gate.clear()
    seen = len(server.requests)
    service.wait(lambda: len(server.requests) > seen)
    service.process.send_signal(signal.SIGSTOP)
    # The stall itself is the fault, and must outlast the check's timeout.
    threading.Event().wait(1.5)
    server.check_gate.set()
    service.process.send_signal(signal.SIGCONT)
    service.wait_checks(server, 3)
    assert "->FAILED" not in service.log
    assert "lbservice_stalls_total 0.0" not in service.request("GET", "/metrics").text
