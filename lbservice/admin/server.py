"""The admin site's HTTP server, with a bound on bodies, on time and on connections.

Twisted has no public hook for refusing a body as it arrives, for a header that it cannot parse, or for
pausing between pipelined requests. So four of its internal methods are overridden: ``gotLength``,
``handleContentChunk``, ``headerReceived`` and ``requestDone``. tests/admin/test_server.py holds it to them.
"""

import json
import resource
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from OpenSSL import SSL
from twisted.internet.interfaces import IOpenSSLServerConnectionCreator
from twisted.python.failure import Failure
from twisted.web import http, server
from zope.interface import implementer

from lbservice.base.clock import Alarm, Reactor

MAX_BODY = 64 * 1024
MAX_CONNECTIONS = 100
# For a whole request to arrive, however it drips; and then for its answer to be made and read.
REQUEST_DEADLINE = 10.0
_ANSWER_DEADLINE = 60.0


def _most_connections() -> int:
    """Fewer under a low limit on open files, so that idle clients leave some for the answers."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_CONNECTIONS if limit == resource.RLIM_INFINITY else max(min(limit // 10, MAX_CONNECTIONS), 2)


class Request(server.Request):
    channel: Any
    content: Any

    def gotLength(self, length: int | None) -> None:
        super().gotLength(length)  # type: ignore[no-untyped-call]
        if (length or 0) > MAX_BODY:
            self.channel.refuse_body()

    def handleContentChunk(self, data: bytes) -> None:
        if self.content.tell() + len(data) > MAX_BODY:
            self.channel.refuse_body()
        else:
            super().handleContentChunk(data)  # type: ignore[no-untyped-call]

    def process(self) -> None:
        if self.channel.begin_answer():
            super().process()  # type: ignore[no-untyped-call]

    @property
    def body(self) -> bytes:
        return bytes(self.content.getvalue())

    def header(self, name: str) -> str:
        return (self.getHeader(name.encode()) or b"").decode("latin-1")


class BoundedChannel(http.HTTPChannel):
    site: "Site"
    transport: Any
    requestFactory = Request
    _refused = False

    def connectionMade(self) -> None:
        super().connectionMade()  # type: ignore[no-untyped-call]
        self.deadline = Alarm(self.site.clock, self.drop)
        self.deadline.set(REQUEST_DEADLINE)
        self.site.admit(self)

    def connectionLost(self, reason: Failure) -> None:  # type: ignore[override]
        self.deadline.clear()
        self.site.waiting.pop(self, None)
        self.site.working.pop(self, None)
        super().connectionLost(reason)  # type: ignore[no-untyped-call]

    def drop(self) -> None:
        self.site.waiting.pop(self, None)
        self.site.working.pop(self, None)
        self.transport.abortConnection()

    def headerReceived(self, line: bytes) -> bool:
        try:
            return bool(super().headerReceived(line))  # type: ignore[no-untyped-call]
        except ValueError:
            # A Content-Length with more digits than Python will read.
            self.refuse_body()
            return False

    def refuse_body(self) -> None:
        if self._refused:
            return
        self._refused = True
        body = json.dumps({"error": f"the body is larger than the limit of {MAX_BODY // 1024} KiB"}).encode()
        head = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        self.transport.write(b"HTTP/1.1 413 Content Too Large\r\n" + head.encode() + body)
        # Closing with the body unread would reset the connection, and the client would never see why.
        (self.transport.loseConnection if self.isSecure() else self.transport.loseWriteConnection)()  # type: ignore[no-untyped-call]
        self.deadline.set(2.0)

    def dataReceived(self, data: bytes) -> None:
        if not self._refused:
            super().dataReceived(data)  # type: ignore[no-untyped-call]

    def begin_answer(self) -> bool:
        """False if the request was refused, or its client dropped, while it arrived."""
        if self._refused or self not in self.site.waiting:
            return False
        self.site.working[self] = self.site.waiting.pop(self)
        self.deadline.set(_ANSWER_DEADLINE)
        return True

    def requestDone(self, request: Any) -> None:
        if self in self.site.working:
            self.site.waiting[self] = self.site.working.pop(self)
            self.deadline.set(REQUEST_DEADLINE)
        # By way of the reactor, or a client that pipelines requests would have it to itself.
        self.site.clock.callLater(0, self._next_request, request)

    def _next_request(self, request: Any) -> None:
        if self in self.site.waiting:
            super().requestDone(request)  # type: ignore[no-untyped-call]


class Site(server.Site):
    noisy = False

    def __init__(self, reactor: Reactor, root: Any) -> None:
        super().__init__(root, timeout=None, reactor=reactor, parsePOSTFormSubmission=False)  # type: ignore[no-untyped-call]
        self.clock = reactor
        # Connections that wait for a request, and those being answered. Both oldest first.
        self.waiting: dict[BoundedChannel, None] = {}
        self.working: dict[BoundedChannel, None] = {}

    def buildProtocol(self, addr: Any) -> Any:
        channel = BoundedChannel()  # type: ignore[no-untyped-call]
        channel.site = channel.factory = self
        return channel

    def getContentFile(self, length: int | None) -> BytesIO:
        """Twisted would spool a body of unknown length to disk."""
        return BytesIO()

    def admit(self, channel: BoundedChannel) -> None:
        """The newcomer always gets in, so that stalled clients cannot lock an operator out."""
        if len(self.waiting) + len(self.working) >= _most_connections():
            next(iter(self.waiting or self.working)).drop()
        self.waiting[channel] = None

    def drop_all(self) -> None:
        for channel in [*self.waiting, *self.working]:
            channel.drop()

    def log(self, request: Any) -> None:
        """No access log: a login link's URL is a secret, and changes are logged as events."""


@implementer(IOpenSSLServerConnectionCreator)
@dataclass
class CurrentCertificate:
    """Asks for the context at each connection, so that a reload renews the certificate."""

    _context: Callable[[], SSL.Context | None]

    def serverConnectionForTLS(self, protocol: object) -> SSL.Connection:
        context = self._context()
        assert context is not None
        return SSL.Connection(context)
