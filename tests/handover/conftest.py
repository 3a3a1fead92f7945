import queue
import socket

import pytest


class Backend:
    """Gives the test the server's end of each connection that starts with a byte. Checks send none."""

    def __init__(self, raw_server, cleanup, address):
        self._arrivals, self._cleanup = queue.Queue(), cleanup
        self.server = raw_server(self._serve, address)
        self.address = self.server.address

    def __str__(self):
        return str(self.address)

    def _serve(self, sock):
        if sock.recv(1):
            self._arrivals.put(socket.socket(fileno=sock.detach()))

    def accept(self):
        sock = self._cleanup.enter_context(self._arrivals.get(timeout=20))
        sock.settimeout(20)
        return sock

    def connect(self, address):
        """Both ends of a new connection through the balancer."""
        client = self._cleanup.enter_context(socket.create_connection(address, 20))
        client.sendall(b"!")
        return client, self.accept()


@pytest.fixture
def make_backend(raw_server, cleanup):
    return lambda address=None: Backend(raw_server, cleanup, address)


@pytest.fixture
def backend(make_backend):
    return make_backend()
