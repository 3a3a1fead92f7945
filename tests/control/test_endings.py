"""Every count of the real process, against what its own clients logged."""

import json
import re
import signal
import time
from collections import Counter
from contextlib import suppress

import pytest

from lbservice.base.address import Address
from lbservice.net.sockets import reset
from tests.store.rig import execute
from tests.support.hellos import client_hello
from tests.support.servers import Client, ask_once

PLAINTEXT = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
# Not a wait for anything: how long a client stays is what decides how it counts.
PATIENCE = 0.5


@pytest.fixture
def check(pki):
    return {"ca": pki.ca, "interval": 0.2, "timeout": 0.6}


@pytest.fixture
def pair(make_server):
    return make_server("a"), make_server("b")


def give_up(service, count):
    """TLS and plaintext clients wait in vain, and then close or reset."""
    socks = [service.connect() for _ in range(count)]
    for number, sock in enumerate(socks):
        sock.sendall(PLAINTEXT if number % 2 else client_hello())
    time.sleep(PATIENCE)
    for number, sock in enumerate(socks):
        reset(sock) if number % 3 == 0 else sock.close()
    return count


def counted(service):
    lines = re.findall(
        r'ended_connections_total\{ending="(\w+)".* (\S+)', service.request("GET", "/metrics").text
    )
    return +sum((Counter({ending: int(float(count))}) for ending, count in lines), Counter())


def incidents(service):
    return service.get("/api/pools/api/incidents")["incidents"]


def told(service):
    fields = {
        "moved": "closed",
        "lost": "lost",
        "gave_up": "gave_up",
        "refused": "refused",
        "stopped": "stopped",
    }
    found = incidents(service)
    return +Counter({ending: sum(incident[field] for incident in found) for ending, field in fields.items()})


def wait_until_agreed(service, **logged):
    """The metrics and the incidents say what the clients logged."""
    costs = {ending: count for ending, count in logged.items() if ending != "finished"}
    with suppress(AssertionError):
        service.wait(lambda: (counted(service), told(service)) == (logged, costs))
    assert (counted(service), told(service)) == (logged, costs)


def open_connections(service):
    return sum(server["connections"] for server in service.servers().values())


def test_those_who_gave_up_in_a_total_hang_are_not_moved_when_a_server_returns(
    balance, pair, check, hold, pki
):
    service = balance(*pair, check=check, prefer=[pair[0]])
    for _ in range(3):
        ask_once(service.listen, pki.trusting())
    *patient, impatient = hold(service, 3)
    for server in pair:
        server.hang()
    service.wait(lambda: service.pool()["status"] == "fallback")
    impatient.http.request("GET", "/")
    gave_up = give_up(service, 30)
    impatient.close()
    wait_until_agreed(service, finished=3, gave_up=gave_up)
    assert open_connections(service) == service.get("/api/pools/api/connections")["total"] == 3
    service.take_over()
    pair[1].revive()
    service.wait(lambda: all(client.is_closed for client in patient))
    pair[0].revive()
    service.wait_good(*pair)
    wait_until_agreed(service, finished=4, gave_up=gave_up, moved=2)
    assert len(service.get("/api/pools/api/history?kind=gave-up")["events"]) <= 3


def test_a_node_that_is_cut_off_loses_its_connections(network, balance, make_server, check, hold):
    hosts = ["127.0.0.71", "127.0.0.72"]
    servers = [make_server(host, tls=False, address=Address(host, 6443)) for host in hosts]
    service = balance(*servers, check={"type": "http", "interval": 0.2, "timeout": 0.6}, dead_peer_timeout=3)
    clients = [Client(service.listen) for _ in range(4)]
    assert all(client.ask() for client in clients)
    for host in hosts:
        network.vanish(host)
    service.wait(lambda: all(client.is_closed for client in clients))
    wait_until_agreed(service, lost=4)
    assert "moved" not in incidents(service)[0]["summary"]
    for client in clients:
        client.close()


def test_a_freeze_is_told_with_its_clients_and_blames_no_server(balance, pair, check):
    service = balance(*pair, check=check)
    service.process.send_signal(signal.SIGSTOP)
    frozen = time.monotonic()
    gave_up = sum(give_up(service, 20) for _ in range(4))
    service.process.send_signal(signal.SIGCONT)
    length = time.monotonic() - frozen
    wait_until_agreed(service, gave_up=gave_up)
    service.wait_checks(pair[0], 5)
    (incident,) = incidents(service)
    assert incident["servers"] == [] and incident["stalled"] == pytest.approx(length, abs=1)
    assert "suspect" not in service.log and not open_connections(service)


def test_a_restart_during_an_incident_owns_up_to_what_it_closed(balance, pair, check, hold):
    service = balance(*pair, check=check)
    pair[0].stop()
    service.wait_state(pair[0], "FAILED")
    clients = hold(service, 8)
    service.restart()
    assert all(client.is_closed for client in clients) and told(service) == {"stopped": 8}
    assert "No connection" not in incidents(service)[0]["summary"]


@pytest.mark.parametrize("rounds", [2, pytest.param(55, marks=pytest.mark.long)])
def test_a_kill_during_a_cut_off_loses_nobody_and_counts_nobody_twice(
    balance, pair, check, hold, pki, rounds
):
    """In a long one, give-ups become events only every half minute, and the kill finds them in the census."""
    service = balance(*pair, check=check)
    for _ in range(3):
        ask_once(service.listen, pki.trusting())
    held = hold(service, 5)
    wait_until_agreed(service, finished=3)
    for server in pair:
        server.hang()
    service.wait(lambda: service.pool()["status"] == "fallback")
    gave_up = sum(give_up(service, 6) for _ in range(rounds))
    service.wait(lambda: give_ups_on_disk(service) == gave_up and counted(service)["gave_up"] == gave_up)
    service.restart(signal.SIGKILL)
    assert all(client.is_closed for client in held)
    (incident,) = incidents(service)
    assert incident["at_least"] and f"At least {incident['gave_up']} clients gave up" in incident["summary"]
    assert told(service) == {"gave_up": gave_up, "lost": 5}
    totals = json.loads(service.command("totals", "--json").stdout)["endings"]
    assert +Counter(totals) == {"finished": 3, "gave_up": gave_up, "lost": 5}


def give_ups_on_disk(service):
    """Those in the store, and those in the census, if it agrees on the five that are open."""
    with suppress(ValueError):
        census = json.loads((service.state / "lbservice.open").read_bytes())
        query = "SELECT total(closed * (kind = 'gave-up')), max(id) FROM events"
        ((stored, last_id),) = execute(service.state / "lbservice.db", query)
        if (census["connections"]["api"], census["last_id"]) == (5, last_id):
            waiting = census["unrecorded"]["api"]["counts"]
            return stored + sum(count["closed"] for count in waiting if count["kind"] == "gave-up")
    return None
