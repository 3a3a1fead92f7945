"""Requests to the API server with the operator's kubeconfig. They block, and any thread may make one."""

import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx
import msgspec

from lbservice.base.address import Address
from lbservice.base.errors import Refused, Unavailable
from lbservice.base.text import printable
from lbservice.discovery.asker import Status
from lbservice.fleet.operator.kubeconfig import KubeContext
from lbservice.fleet.operator.session import TIMEOUT, has_own_authority, open_session, server_url

T = TypeVar("T")

_TRIES_WHEN_BUSY = 5
# A plugin may open a browser each time that it runs.
_BETWEEN_LOGINS = 30.0


class ApiUnreachable(Unavailable):
    pass


class ApiRefused(Refused):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"HTTP {status}: {printable(message.strip(), 400)}")
        self.status = status


def decode(data: bytes | str | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refused(f"the API server's answer is not understood: {printable(str(error), 150)}") from None


class ApiClient:
    def __init__(self, context: KubeContext) -> None:
        self.context = context
        self.url = server_url(context)
        self._session = open_session(context)
        self._logging_in = threading.Lock()
        self._next_login = 0.0
        self._skew = 0.0

    def __str__(self) -> str:
        return f"context {self.context.name}, cluster {self.context.cluster_name} at {self.url}"

    def now(self) -> float:
        """By the API server's clock, which dates the reports."""
        return time.time() + self._skew

    def get(self, path: str, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        with self._exchange("GET", path, query) as response:
            return decode(response.read(), kind)

    def send(self, method: str, path: str, document: object) -> None:
        with self._exchange(method, path, document=document) as response:
            response.read()

    def lines(self, path: str, query: Mapping[str, str], lasting: float) -> Iterator[bytes]:
        with self._exchange("GET", path, query, patience=lasting + TIMEOUT / 2) as response:
            # Not iter_lines, which also splits at the Unicode line ends that a JSON string may hold.
            partial = b""
            for chunk in response.iter_bytes():
                *whole, partial = (partial + chunk).split(b"\n")
                yield from filter(bytes.strip, whole)

    def why_not_ready(self, server: Address) -> str | None:
        """Asks that server itself, and not the kubeconfig's."""
        request = self._session.build_request("GET", f"https://{server}/readyz")
        if not has_own_authority(self.context):
            request.headers.pop("Authorization", None)
        try:
            response = self._session.send(request)
        except httpx.HTTPError as error:
            return f"cannot reach {server}: {error}"
        # As in a node's checks, a server that turns these credentials down is taken to be up.
        is_ready = response.is_success or response.status_code in (401, 403)
        return None if is_ready else f"{server} is not ready: HTTP {response.status_code}"

    @contextmanager
    def _exchange(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        document: object = None,
        patience: float = TIMEOUT,
    ) -> Iterator[httpx.Response]:
        try:
            for attempt in range(_TRIES_WHEN_BUSY):
                session = self._session
                request = session.build_request(
                    method, self.url + path, params=query, json=document, timeout=patience
                )
                with closing(session.send(request, stream=True)) as response:
                    with suppress(KeyError, ValueError):
                        self._skew = parsedate_to_datetime(response.headers["Date"]).timestamp() - time.time()
                    if response.is_success:
                        yield response
                        return
                    refusal = ApiRefused(response.status_code, _message(response))
                if refusal.status == 401 and attempt == 0:
                    self._log_in_again()
                elif refusal.status == 429:
                    time.sleep(1)
                else:
                    break
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ApiUnreachable(f"cannot reach the API server {self.url}: {error}") from None
        raise refusal

    def _log_in_again(self) -> None:
        """A plugin's token expires, and a token file is replaced."""
        with self._logging_in:
            if time.monotonic() >= self._next_login:
                self._next_login = time.monotonic() + _BETWEEN_LOGINS
                self._session = open_session(self.context)


def _message(response: httpx.Response) -> str:
    with suppress(Refused):
        return decode(response.read(), Status).message
    return response.text[:200]
