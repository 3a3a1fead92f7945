"""Judging a connection by both of its ends."""

import random
import select

import pytest


def works(client, server):
    for sender, receiver in ((client, server), (server, client)):
        sender.sendall(b"x")
        if receiver.recv(1) != b"x":
            return False
    return True


def assert_reset(*socks):
    """A clean close would pass a cut stream off as a whole one."""
    for sock in socks:
        with pytest.raises(ConnectionResetError):
            while sock.recv(1 << 20):
                pass


def fill(sock, seed):
    """Sends until nothing on the way has room for more, so that the relay holds bytes. Returns them all."""
    chance, sent, poller = random.Random(seed), bytearray(), select.poll()
    poller.register(sock, select.POLLOUT)
    while poller.poll(300) and len(sent) < 1 << 28:
        data = chance.randbytes(1 << 18)
        sent += data[: sock.send(data)]
    return bytes(sent)


def read_exactly(sock, size):
    data = bytearray()
    while len(data) < size and (chunk := sock.recv(size - len(data))):
        data += chunk
    return bytes(data)
