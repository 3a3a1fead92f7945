"""Asks a pool's own servers a question, through whichever of them answers."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from lbservice.base.address import Address
from lbservice.base.clock import Clock, within
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Fault, Outcome
from lbservice.base.text import printable, span
from lbservice.discovery.follower import Throttled
from lbservice.net.http import HttpClient, Response

T = TypeVar("T")

LARGEST_ANSWER = 2 * 1024 * 1024
ASK_TIMEOUT = 3.0
_MOST_ASKED = 20
_LONGEST_RETRY_AFTER = 600
# What reading a JSON document of the wrong shape can raise.
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError, BadInput)


class Forbidden(Fault):
    pass


class Servers(Protocol):
    def best_first(self) -> Sequence[Address]:
        """Drained ones too, last: the order to lift a drain may be nowhere else to be had."""

    def is_working(self, address: Address) -> bool: ...
    def client_for(self, address: Address) -> HttpClient: ...


def fault_in(response: Response) -> Exception:
    if response.status == 429:
        seconds = response.headers.get(b"retry-after", b"").strip()
        return Throttled(min(int(seconds[:9]), _LONGEST_RETRY_AFTER) if seconds.isdigit() else 1)
    message = response.body[:200].decode(errors="replace")
    with suppress(*MALFORMED):
        message = str(json.loads(response.body)["message"])
    kind = Forbidden if response.status == 403 else Fault
    return kind(Outcome.ERROR, f"HTTP {response.status}: {printable(message.strip())}")


class Asker:
    def __init__(self, clock: Clock, servers: Servers) -> None:
        self._clock = clock
        self._servers = servers
        self.client: HttpClient | None = None

    def close(self) -> None:
        if self.client is not None:
            self.client.close()
            self.client = None

    def should_move(self) -> bool:
        """Whether the server in use has gone bad, or been drained, while another works."""
        if self.client is None or self._servers.is_working(self.client.address):
            return False
        return any(map(self._servers.is_working, self._servers.best_first()[:1]))

    async def ask(self, path: str, read: Callable[[Any], T], body: bytes | None = None) -> T:
        """``read`` takes the JSON answer. If it raises, the next server is asked."""
        candidates = list(self._servers.best_first()[:_MOST_ASKED])
        if self.client is not None and self._servers.is_working(self.client.address):
            candidates.insert(0, self.client.address)
        faults: list[Fault] = []
        for address in dict.fromkeys(candidates):
            try:
                return await self._ask_one(address, path, read, body)
            except Fault as fault:
                faults.append(type(fault)(fault.outcome, f"{address}: {fault.detail}"))
                # A node with no API server forbids everything too, so only a working one is believed.
                if isinstance(fault, Forbidden) and self._servers.is_working(address):
                    break
        if not faults:
            raise Fault(Outcome.ERROR, "there is no server to ask")
        raise next((fault for fault in faults if isinstance(fault, Forbidden)), faults[0])

    async def _ask_one(self, address: Address, path: str, read: Callable[[Any], T], body: bytes | None) -> T:
        if self.client is None or self.client.address != address:
            self.close()
            self.client = self._servers.client_for(address)
        client = self.client
        try:
            exchange = client.fetch("GET" if body is None else "POST", path, LARGEST_ANSWER, body)
            response = await within(self._clock, ASK_TIMEOUT, exchange)
        except BaseException as error:
            client.abort()
            if isinstance(error, TimeoutError):
                raise Fault(Outcome.TIMEOUT, f"timed out after {span(ASK_TIMEOUT)}, {client.stage}") from None
            raise
        if response.status != 200:
            raise fault_in(response)
        try:
            return read(json.loads(response.body))
        except MALFORMED as error:
            cause = "it is too large" if response.truncated else printable(repr(error), 150)
            raise Fault(Outcome.ERROR, f"its answer is not understood: {cause}") from None
