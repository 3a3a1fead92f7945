"""Servers and clients on real sockets."""

import http.client
import itertools
import os
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress

from lbservice.base.address import Address
from lbservice.cli.toy_server import Handler, ToyServer

DISABLED = (503, "apiserver disabled")

# Below the ephemeral range, so that no outgoing connection takes the port of a server that is stopped.
# Each worker has a range of its own. Runs that are started apart, as from two checkouts, seldom share one.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", f"gw{os.getpid()}")[2:]) % 12
_PORTS = itertools.cycle(range(20_000 + 1000 * _WORKER, 21_000 + 1000 * _WORKER))


def free_address(host="127.0.0.1"):
    for port in itertools.islice(_PORTS, 1000):
        with suppress(OSError), socket.create_server(("", port)):
            return Address(host, port)
    raise AssertionError("no free port")


class _Handler(Handler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()


class FakeServer(ToyServer):
    """``routes`` maps a path, without its query, to a status and text or to a function of the request."""

    handler = _Handler

    def __init__(self, name, tls=None, address=None):
        self.routes = {}
        self.requests = deque(maxlen=1000)
        self.check_gate = threading.Event()
        self.check_gate.set()
        super().__init__(name, tls, *(address or free_address()))

    def __str__(self):
        return str(self.address)

    def answer(self, request):
        self.requests.append((request.path, dict(request.headers), request.client_address))
        route = self.routes.get(request.path.partition("?")[0])
        if request.path == "/readyz":
            self.check_gate.wait()
        if callable(route):
            route(request)
        elif route:
            request.reply(*route)
        elif self.readiness == DISABLED:
            request.reply(*DISABLED)
        else:
            super().answer(request)

    def seen(self, path):
        return [request for request in list(self.requests) if request[0].startswith(path)]

    def stop(self):
        super().stop()
        self.check_gate.set()


class RawServer:
    """Runs ``serve(sock)`` in a thread for each connection."""

    def __init__(self, serve, address=None):
        self.address = address or free_address()
        self._serve = serve
        self._listener = socket.create_server(self.address, backlog=4096)
        threading.Thread(target=self._accept, daemon=True).start()

    def __str__(self):
        return str(self.address)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._run, args=[self._listener.accept()[0]], daemon=True).start()

    def _run(self, sock):
        with suppress(OSError), sock:
            self._serve(sock)

    def stop(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()


def echo(sock):
    while data := sock.recv(1 << 18):
        sock.sendall(data)


def read_all(sock):
    chunks = []
    while chunk := sock.recv(1 << 18):
        chunks.append(chunk)
    return b"".join(chunks)


class Client:
    """One connection, which is never opened again."""

    def __init__(self, address, trust=None, timeout=15):
        if trust:
            self.http = http.client.HTTPSConnection(*address, timeout=timeout, context=trust)
        else:
            self.http = http.client.HTTPConnection(*address, timeout=timeout)
        self.http.connect()
        self.http.auto_open = 0
        self.sock = self.http.sock

    def ask(self, path="/"):
        self.http.request("GET", path)
        return self.http.getresponse().read().decode()

    @property
    def is_closed(self):
        """Only meaningful between requests, once one has been answered."""
        poller = select.poll()
        poller.register(self.sock, select.POLLIN)
        return bool(poller.poll(0))

    def close(self):
        self.http.close()


def ask_once(address, trust=None, timeout=15):
    client = Client(address, trust, timeout)
    try:
        return client.ask()
    finally:
        client.close()


class Repeating:
    """Calls ``act`` again and again in a thread, for as long as the ``with`` block lasts."""

    def __init__(self, act, pause=0.02, longest=300):
        self.results, self.errors = [], []
        self._act, self._pause, self._deadline = act, pause, time.monotonic() + longest
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def _run(self):
        while time.monotonic() < self._deadline:
            try:
                self.results.append(self._act())
            except Exception as error:
                self.errors.append(error)
            if self._done.wait(self._pause):
                return

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join(60)
