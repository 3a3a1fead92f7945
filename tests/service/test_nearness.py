"""``prefer = ["subnet"]`` holds from the first client on, however the pool came to be running."""

import signal
import socket
import sys
from contextlib import suppress

import pytest

from tests.support.servers import free_address, read_all
from tests.support.service import QUICK

# As twistd, on a host with so many interfaces that a client always comes before they have been read.
_SLOW_TO_READ_ADDRESSES = """
import time, ifaddr
from twisted.scripts.twistd import run
read = ifaddr.get_adapters
ifaddr.get_adapters = lambda: time.sleep(0.3) or read()
run()
"""
RUNNER = [sys.executable, "-c", _SLOW_TO_READ_ADDRESSES, "-n", "--pidfile=", "lbservice"]


@pytest.fixture
def pool(network, raw_server):
    """Each server tells a client whether it is near. None answers a check, so none gets ahead by that."""

    def server(host, name):
        def serve(sock):
            if sock.recv(1) == b"?":
                sock.sendall(name)
            else:
                read_all(sock)

        return raw_server(serve, free_address(host))

    # These can be reached, but are on no link of this host.
    network.ip("route", "add", "local", "10.98.0.0/24", "dev", "lo")
    servers = [server("10.98.0.1", b"far"), server("10.98.0.2", b"far"), server("127.0.0.2", b"near")]
    # Under spread, a few clients meet every server that ``prefer`` does not rule out.
    check = {"type": "http", "timeout": "600s"}
    return {"servers": servers, "prefer": ["subnet"], "policy": "spread", "check": check}


def first_clients(service, address):
    def connect():
        with suppress(ConnectionRefusedError):
            return socket.create_connection(address, 20)

    return [service.wait(connect) for _ in range(6)]


def answers(clients):
    for client in clients:
        client.sendall(b"?")
    names = {client.recv(10) for client in clients}
    for client in clients:
        client.close()
    return names


def test_at_a_cold_start_and_in_a_pool_that_a_reload_adds(pool, make_service):
    service = make_service(pool).launch(runner=RUNNER)
    assert answers(first_clients(service, service.listen)) == {b"near"}

    listen = free_address()
    service.wait_up().settings["pools"]["added"] = {"listen": listen, **pool}
    service.write_config()
    service.process.send_signal(signal.SIGHUP)
    assert answers(first_clients(service, listen)) == {b"near"}


def test_after_a_take_over_and_a_reload_that_sets_it(pool, make_service):
    service = make_service(pool | {"prefer": [], "check": QUICK}).start(runner=RUNNER)
    service.wait_good(*pool["servers"]).settings["pools"]["api"]["prefer"] = ["subnet"]
    assert service.reload().status == 200
    assert answers(first_clients(service, service.listen)) == {b"near"}

    old, service.process = service.process, service.launch_successor(runner=RUNNER)
    service.wait(lambda: old.poll() is not None, "the old process to exit", timeout=60)
    assert answers(first_clients(service, service.listen)) == {b"near"}
