"""The accept loop, on real sockets."""

import os
import resource
import socket
from types import SimpleNamespace

import pytest

from lbservice.base.address import Address
from lbservice.proxy.listener import Listener, bind, bound_address


class HandPoller(dict):
    def watch(self, fd, ready, *, writable):
        self[fd] = ready

    def unwatch(self, fd):
        del self[fd]

    def turn(self):
        for ready in list(self.values()):
            ready()


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("lbservice.proxy.listener.monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def listening(cleanup, clock):
    """Each client takes 0.9 ms."""
    sock = cleanup.enter_context(bind(Address("127.0.0.1", 0), "listen"))
    poller, accepted = HandPoller(), []

    def on_client(client, peer):
        cleanup.callback(client.close)
        accepted.append((client, peer))
        clock.now += 0.0009

    cleanup.callback(Listener(poller, sock, on_client).stop)
    return poller, accepted, lambda: cleanup.enter_context(socket.create_connection(bound_address(sock), 10))


def test_a_client_comes_with_its_address_and_does_not_block(listening):
    poller, accepted, connect = listening
    client = connect()
    poller.turn()
    ((sock, peer),) = accepted
    assert peer == client.getsockname() and not os.get_blocking(sock.fileno())
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_a_flood_is_accepted_in_batches_that_do_not_grow(listening):
    poller, accepted, connect = listening
    for _ in range(28):
        connect()
    counts = []
    for _ in range(4):
        poller.turn()
        counts.append(len(accepted))
    assert counts == [8, 16, 24, 28]


@pytest.mark.parametrize(("waited", "taken"), [(0.001, 8), (0.012, 16), (10, 24)])
def test_a_turn_that_was_long_in_coming_lasts_as_long_up_to_a_limit(listening, clock, waited, taken):
    poller, accepted, connect = listening
    for _ in range(60):
        connect()
    clock.now += waited
    poller.turn()
    assert len(accepted) == taken


def test_with_no_descriptor_left_clients_are_reset_and_not_left_waiting(listening):
    poller, accepted, connect = listening
    clients = [connect(), connect()]
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with socket.socket() as probe:
        first_free = probe.fileno()
    resource.setrlimit(resource.RLIMIT_NOFILE, (first_free, limits[1]))
    try:
        poller.turn()
        poller.turn()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    for client in clients:
        with pytest.raises(ConnectionResetError):
            client.recv(1)
    connect()
    poller.turn()
    assert len(accepted) == 1
