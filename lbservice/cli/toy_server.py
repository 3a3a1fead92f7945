"""A small HTTP(S) server that can be stopped, hung and revived, for the demo."""

import socket
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from lbservice.base.address import Address
from lbservice.net.sockets import family_of

READY = (200, "ok")
NOT_READY = (500, "[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed\n")
SHUTTING_DOWN = (500, "[+]ping ok\n[-]shutdown failed: reason withheld\nreadyz check failed\n")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Any

    def do_GET(self) -> None:
        self.server.awake.wait()
        self.server.answer(self)

    def reply(self, status: int, text: str) -> None:
        body = text.encode()
        self.wfile.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)

    def log_message(self, format: str, *args: Any) -> None:
        """The balancer's log is the one to watch."""


class ToyServer:
    """Answers ``/readyz`` with ``readiness``, and everything else with its name."""

    handler = Handler

    def __init__(self, name: str, tls: ssl.SSLContext | None, host: str = "127.0.0.1", port: int = 0) -> None:
        self.name = name
        self.tls = tls
        self.address = Address(host, port)
        self.readiness = READY
        self.awake = threading.Event()
        self.welcoming = threading.Event()
        self._listener: socket.socket | None = None
        self._accepting: threading.Thread | None = None
        self._connections: set[socket.socket] = set()
        self.revive()

    def answer(self, request: Handler) -> None:
        request.reply(*(self.readiness if request.path == "/readyz" else (200, self.name)))

    def revive(self) -> None:
        self.readiness = READY
        self.awake.set()
        self.welcoming.set()
        if self._listener is None:
            listener = socket.create_server(self.address, family=family_of(self.address.host), backlog=4096)
            self._listener, self.address = listener, Address(*listener.getsockname()[:2])
            self._accepting = threading.Thread(target=self._accept, args=[listener], daemon=True)
            self._accepting.start()

    def hang(self) -> None:
        self.awake.clear()

    def wedge(self) -> None:
        """Go on serving old connections, a check's too, and answer no new one."""
        self.welcoming.clear()

    def stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None and self._accepting is not None:
            # Linux ends a waiting accept on shutdown, and the BSDs on close.
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()
            self._accepting.join(timeout=1)

    def stop(self) -> None:
        self.stop_listening()
        for connection in list(self._connections):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.awake.set()
        self.welcoming.set()

    def _accept(self, listener: socket.socket) -> None:
        while listener is self._listener:
            with suppress(OSError):
                connection, peer = listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if self.tls is not None:
                    connection = self.tls.wrap_socket(
                        connection, server_side=True, do_handshake_on_connect=False
                    )
                self._connections.add(connection)
                threading.Thread(target=self._serve, args=[connection, peer], daemon=True).start()

    def _serve(self, connection: socket.socket, peer: Any) -> None:
        self.awake.wait()
        self.welcoming.wait()
        with suppress(OSError), connection:
            self.handler(connection, peer, self)  # type: ignore[arg-type]
        self._connections.discard(connection)
