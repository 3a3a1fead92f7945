"""Requests to the API server with the operator's kubeconfig. They block, and any thread may make one."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from email.utils import parsedate_to_datetime
from time import sleep
from typing import Any, TypeVar

import httpx
import msgspec

from lbservice.base.address import Address
from lbservice.base.errors import Refused, Unavailable
from lbservice.base.text import describe_os_error, printable, span
from lbservice.net.json_api import Status
from lbservice.operator.kubeconfig import KubeContext
from lbservice.operator.session import TIMEOUT, open_session
from lbservice.operator.tls import HelloUnanswered

T = TypeVar("T")

# As many as kubectl makes.
_RETRIES_WHEN_BUSY = 10
_LONGEST_RETRY_AFTER = 3600
# A plugin may open a browser each time that it runs.
_BETWEEN_LOGINS = 30.0
_TO_CONNECT_WITH_DETOURS = 3.0
# The Date header counts whole seconds, so a smaller difference between clocks cannot be told.
_SAME_CLOCK = 1.5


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
    """When the kubeconfig's server fails, it tries ``detours``, and stays with the first that answers."""

    def __init__(self, context: KubeContext, tell: Callable[[str], None] = lambda line: None) -> None:
        self.context = context
        self.url = context.url
        self.detours: Sequence[str] = ()
        self._tell = tell
        self._session = open_session(context)
        self._url_in_use = self.url
        self._logging_in = threading.Lock()
        self._next_login = 0.0
        self._skew = 0.0

    def __str__(self) -> str:
        return f"context {self.context.name}, cluster {self.context.cluster_name} at {self.url}"

    def now(self) -> float:
        """By the API server's clock, which dates the reports and the orders."""
        return time.time() + self._skew

    def get(self, path: str, kind: type[T], query: Mapping[str, str] | None = None) -> T:
        with self._exchange("GET", path, params=query) as response:
            return decode(response.read(), kind)

    def send(self, method: str, path: str, document: object) -> None:
        with self._exchange(method, path, json=document) as response:
            response.read()

    def lines(self, path: str, query: Mapping[str, str], lasting: float) -> Iterator[bytes]:
        with self._exchange("GET", path, lasting + TIMEOUT / 2, params=query) as response:
            # Not iter_lines, which also splits at the Unicode line ends that a JSON string may hold.
            partial = b""
            for chunk in response.iter_bytes():
                *whole, partial = (partial + chunk).split(b"\n")
                yield from filter(bytes.strip, whole)

    def why_not_ready(self, server: Address) -> str | None:
        """Asks that server itself, and not the kubeconfig's."""
        self._renew_expired_credentials()
        request = self._session.direct.build_request("GET", f"https://{server}/readyz")
        if not self.context.has_own_authority:
            request.headers.pop("Authorization", None)
        try:
            response = self._session.direct.send(request)
        except httpx.HTTPError as error:
            return f"cannot reach {server}: {_cause(error)}"
        # As in a node's checks, a server that turns these credentials down is taken to be up.
        is_ready = response.is_success or response.status_code in (401, 403)
        return None if is_ready else f"{server} is not ready: HTTP {response.status_code}"

    @contextmanager
    def _exchange(
        self, method: str, path: str, patience: float = TIMEOUT, **content: Any
    ) -> Iterator[httpx.Response]:
        url, response = self._first_answer(method, path, patience, content)
        try:
            with closing(response):
                yield response
        except httpx.HTTPError as error:
            raise ApiUnreachable(f"lost the API server {url}: {_cause(error)}") from None

    def _first_answer(
        self, method: str, path: str, patience: float, content: Mapping[str, Any]
    ) -> tuple[str, httpx.Response]:
        self._renew_expired_credentials()
        detours = [f"https://{server}" for server in self.detours if self._session.detour]
        urls = list(dict.fromkeys([self._url_in_use, self.url, *detours]))
        failures: dict[str, Exception] = {}
        for url in urls:
            timeout = httpx.Timeout(patience, connect=_TO_CONNECT_WITH_DETOURS if len(urls) > 1 else TIMEOUT)
            try:
                response = self._ask(url, method, path, {"timeout": timeout, **content})
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                if url not in failures and isinstance(_os_error(error), HelloUnanswered):
                    urls.append(url)
                failures[url] = ApiUnreachable(f"cannot reach the API server {url}: {_cause(error)}")
            except ApiRefused as refusal:
                # A server that is starting forbids everything, so only the one in use is believed in that.
                if refusal.status < 500 and not (refusal.status == 403 and failures):
                    raise
                failures[url] = refusal
            else:
                if url in failures:
                    self._tell(f"{url} answered only a small TLS hello; the path may drop large packets.")
                self._url_in_use = url
                return url, response
        raise failures[self.url]

    def _ask(self, url: str, method: str, path: str, options: Mapping[str, Any]) -> httpx.Response:
        for attempt in range(_RETRIES_WHEN_BUSY + 1):
            session = (url != self.url and self._session.detour) or self._session.direct
            response = session.send(session.build_request(method, url + path, **options), stream=True)
            with suppress(KeyError, ValueError):
                skew = parsedate_to_datetime(response.headers["Date"]).timestamp() + 0.5 - time.time()
                self._skew = skew if abs(skew) > _SAME_CLOCK else 0.0
            if response.is_success:
                return response
            with closing(response):
                refusal = ApiRefused(response.status_code, _message(response))
            pause = _pause_asked(response)
            if refusal.status == 401 and attempt == 0:
                self._log_in_again()
            elif pause is not None and attempt < _RETRIES_WHEN_BUSY:
                if attempt == 0 or pause > 1:
                    self._tell(f"The API server is busy, and asks to be tried again in {span(pause)}.")
                sleep(pause)
            else:
                break
        raise refusal

    def _renew_expired_credentials(self) -> None:
        if time.time() >= self._session.expires_at:
            self._log_in_again()

    def _log_in_again(self) -> None:
        """A plugin's token expires, and a token file is replaced."""
        with self._logging_in:
            if time.monotonic() >= self._next_login:
                self._next_login = time.monotonic() + _BETWEEN_LOGINS
                self._session = open_session(self.context)


def _pause_asked(response: httpx.Response) -> int | None:
    asked = response.headers.get("Retry-After", "").strip()
    if asked.isascii() and asked.isdigit() and (response.status_code == 429 or response.is_server_error):
        return min(int(asked[:9]), _LONGEST_RETRY_AFTER)
    return 1 if response.status_code == 429 else None


def _os_error(error: BaseException) -> OSError | None:
    """The system's error that lies behind the library's."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__cause__ or cause.__context__
    return cause


def _cause(error: BaseException) -> str:
    cause = _os_error(error)
    return describe_os_error(cause) if cause and cause.errno else str(error)


def _message(response: httpx.Response) -> str:
    with suppress(Refused):
        return decode(response.read(), Status).message
    return response.text[:200]
