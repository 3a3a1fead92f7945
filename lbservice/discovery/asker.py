"""Asks a pool's own servers a question, through whichever of them answers."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from lbservice.base.address import Address
from lbservice.base.clock import Clock, within
from lbservice.base.outcome import Fault, Outcome
from lbservice.base.text import span
from lbservice.net.http import HttpClient, Response
from lbservice.net.json_api import LARGEST_ANSWER, HttpFault, fault_in, fetch_json

T = TypeVar("T")
Exchange = Callable[[HttpClient], Coroutine[Any, Any, T]]

ASK_TIMEOUT = 3.0
_MOST_ASKED = 20


class Servers(Protocol):
    def best_first(self) -> Sequence[Address]:
        """Drained ones too, last: only they may be able to tell us that a drain was lifted."""

    def is_working(self, address: Address) -> bool: ...
    def client_for(self, address: Address) -> HttpClient: ...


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
        """``read`` parses the JSON answer. If it raises BadInput, the next server is asked."""
        return await self.first_answer(lambda client: fetch_json(client, path, read, body))

    async def send(
        self, method: str, path: str, body: bytes | None = None, content_type: str = "application/json"
    ) -> Response:
        """The first 2xx answer, or the first 4xx other than 429 from a working server."""

        async def exchange(client: HttpClient) -> Response:
            headers = {"Content-Type": content_type} if body is not None else None
            response = await client.fetch(method, path, LARGEST_ANSWER, body, headers)
            is_verdict = response.status // 100 == 4 and response.status != 429
            if response.status // 100 == 2 or (is_verdict and self._servers.is_working(client.address)):
                return response
            raise fault_in(response)

        return await self.first_answer(exchange)

    async def first_answer(self, exchange: Exchange[T]) -> T:
        """Tries the servers, best first, until ``exchange`` raises no Fault."""
        candidates = list(self._servers.best_first()[:_MOST_ASKED])
        if self.client is not None and self._servers.is_working(self.client.address):
            candidates.insert(0, self.client.address)
        faults: list[Fault] = []
        for address in dict.fromkeys(candidates):
            try:
                return await self._ask_one(address, exchange)
            except Fault as fault:
                fault.detail = f"{address}: {fault.detail}"
                status = fault.status if isinstance(fault, HttpFault) else None
                # A node with no API server forbids everything too, so only a working one is believed.
                if status == 429 or (status == 403 and self._servers.is_working(address)):
                    raise
                faults.insert(0 if status == 403 else len(faults), fault)
        raise faults[0] if faults else Fault(Outcome.ERROR, "there is no server to ask")

    async def _ask_one(self, address: Address, exchange: Exchange[T]) -> T:
        if self.client is None or self.client.address != address:
            self.close()
            self.client = self._servers.client_for(address)
        client = self.client
        try:
            return await within(self._clock, ASK_TIMEOUT, exchange(client))
        except HttpFault:
            raise
        except BaseException as error:
            client.abort()
            if isinstance(error, TimeoutError):
                raise Fault(Outcome.TIMEOUT, f"timed out after {span(ASK_TIMEOUT)}, {client.stage}") from None
            raise
