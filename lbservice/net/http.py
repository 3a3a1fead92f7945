"""An HTTP/1.1 client for checks and discovery: one kept-alive connection, and a bound on every read."""

from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import h11

from lbservice.base.address import Address
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import printable
from lbservice.net.certificate import Certificate
from lbservice.net.channel import Channel, Connector, ServerAccess
from lbservice.net.dial import SMALL_PACKETS, knock
from lbservice.net.paths import Way
from lbservice.net.tls import Handshake

_LONGEST_HEAD = 64 * 1024

Headers = Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Response:
    status: int
    headers: dict[bytes, bytes]
    body: bytes = b""
    truncated: bool = False


class HttpClient:
    """One exchange at a time. The caller owns the deadline, and calls ``abort`` when it gives up."""

    def __init__(
        self, connector: Connector, address: Address, access: ServerAccess, preamble: bytes = b""
    ) -> None:
        self.address = address
        self.access = access
        self.stage = "connecting"
        self.channel: Channel | None = None
        self._handshake: Handshake | None = None
        self._connector = connector
        self._preamble = preamble
        self._http = h11.Connection(h11.CLIENT)
        self._bytes_read = 0

    @property
    def certificate(self) -> Certificate | None:
        """The server's, from the latest handshake."""
        return self._handshake.certificate if self._handshake else None

    @property
    def is_connected(self) -> bool:
        idle = self._http.their_state is h11.IDLE and not self._http.trailing_data[0]
        return self.channel is not None and self.channel.is_quiet and idle

    @property
    def authority(self) -> str:
        return str(Address(self.access.server_name or self.address.host, self.address.port))

    @property
    def common_headers(self) -> dict[str, str]:
        headers = {"User-Agent": "lbservice"}
        if self.access.token and self.access.verifies:
            headers["Authorization"] = f"Bearer {self.access.token}"
        return headers

    async def connect(self, alpn: bytes = b"") -> Channel:
        if not self.access.tls:
            return await self._open(Way.USUAL)
        try:
            return await self._secure(self._connector.paths.choose(self.address), alpn)
        except Fault:
            if not (self._handshake and self._handshake.was_too_small):
                raise
        return await self._secure(Way.SMALL_PACKETS, alpn)

    async def survey_path(self) -> Way | None:
        return await self._connector.paths.survey(self.address, self._is_answered)

    async def _open(self, way: Way, alpn: bytes = b"") -> Channel:
        self.close()
        self.stage = "connecting"
        if tls := self.access.tls:
            names, others = self.access.names_for(self.address), self.access.other_names_for(self.address)
            self._handshake = Handshake(tls, names, others, alpn, is_small=way is Way.SMALL_HELLO)
        options = () if way is Way.USUAL else SMALL_PACKETS
        self.channel = await self._connector.open(self.address, self._handshake, self._preamble, options)
        self._http = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
        return self.channel

    async def _secure(self, way: Way, alpn: bytes) -> Channel:
        paths, began = self._connector.paths, self._connector.reactor.seconds()
        channel = await self._open(way, alpn)
        self.stage = "in the TLS handshake"
        paths.note_hello(self.address)
        try:
            await channel.secured()
        finally:
            if self._got_through:
                paths.note_answer(self.address, way, began, self._is_answered)
        return channel

    @property
    def _got_through(self) -> bool:
        return bool(self._handshake and self._handshake.is_answered and not self._handshake.was_too_small)

    async def _is_answered(self, way: Way) -> bool:
        other = HttpClient(self._connector, self.address, self.access, self._preamble)
        try:
            with suppress(Fault):
                await (await other._open(way)).secured()
                other.close()
        finally:
            other.abort()
        return other._got_through

    async def greet(self) -> None:
        """Shake hands and leave. Without TLS, only learn that the port is open."""
        if self.access.tls:
            await self.connect()
            self.close()
        else:
            self.stage = "connecting"
            await knock(self._connector.dial, self.address)

    def close(self) -> None:
        if self.channel is not None:
            self.channel.close()
            self.channel = None

    def abort(self) -> None:
        if self.channel is not None:
            self.channel.abort()
            self.channel = None

    async def fetch(
        self, method: str, path: str, limit: int, body: bytes | None = None, headers: Headers | None = None
    ) -> Response:
        return await self.finish(await self.request(method, path, body, headers), limit)

    async def request(
        self, method: str, path: str, body: bytes | None = None, headers: Headers | None = None
    ) -> Response:
        """The response's head. Read its body with ``finish`` or ``lines``."""
        if self.is_connected:
            try:
                return await self._exchange(method, path, body, headers or {})
            except Fault:
                # A server may close an idle connection just as we use it.
                if self._bytes_read:
                    raise
        await self.connect()
        return await self._exchange(method, path, body, headers or {})

    async def finish(self, head: Response, limit: int) -> Response:
        """Add the body, reading no further once ``limit`` bytes of the response have arrived."""
        chunks = []
        while chunk := await self._chunk(limit):
            chunks.append(chunk)
        if chunk is None:
            self.abort()
        return Response(head.status, head.headers, b"".join(chunks)[:limit], truncated=chunk is None)

    async def lines(self, longest: int) -> AsyncIterator[bytes]:
        partial = b""
        while len(partial) <= longest and (chunk := await self._chunk(self._bytes_read + longest)):
            *whole, partial = (partial + chunk).split(b"\n")
            for line in whole:
                yield line
        if chunk != b"":
            raise Fault(Outcome.ERROR, "its answer has a line that is too long")
        if partial:
            yield partial

    async def _exchange(self, method: str, path: str, body: bytes | None, extra: Headers) -> Response:
        assert self.channel is not None
        headers = {"Host": self.authority, **self.common_headers, "Accept": "application/json, */*"}
        if body is not None:
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
        target = self.access.path_prefix + path
        head = h11.Request(method=method, target=target, headers=list({**headers, **extra}.items()))
        parts = [head, h11.Data(body or b""), h11.EndOfMessage()]
        self.channel.send(b"".join(self._http.send(part) or b"" for part in parts))
        self.stage = "waiting for the answer"
        self._bytes_read = 0
        while not isinstance(event := await self._event(_LONGEST_HEAD), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise Fault(Outcome.ERROR, "its answer's headers never end")
        self.stage = "reading the answer"
        return Response(event.status_code, dict(event.headers))

    async def _chunk(self, limit: int) -> bytes | None:
        """Empty at the body's end; None at the limit."""
        event = await self._event(limit)
        if isinstance(event, h11.Data):
            return bytes(event.data)
        if event is None:
            return None
        if self._http.their_state is h11.DONE and self._http.our_state is h11.DONE:
            self._http.start_next_cycle()
        else:
            self.close()
        return b""

    async def _event(self, limit: int) -> object:
        assert self.channel is not None
        while True:
            try:
                event = self._http.next_event()
            except h11.RemoteProtocolError as error:
                if self._http.trailing_data[1]:
                    raise Fault(
                        Outcome.ERROR, "connection closed before a whole answer", Cause.HUNG_UP
                    ) from None
                detail = f"its answer is not HTTP: {printable(str(error), 80)}"
                raise Fault(Outcome.ERROR, detail, Cause.NOT_HTTP) from None
            if event is not h11.NEED_DATA:
                return event
            if self._bytes_read >= limit:
                return None
            data = await self.channel.receive()
            self._bytes_read += len(data)
            self._http.receive_data(data)
