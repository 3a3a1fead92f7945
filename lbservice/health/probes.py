"""The four kinds of check: tcp, tls, http and https."""

import re
import time
from contextlib import suppress
from dataclasses import replace

from lbservice.base.address import Address
from lbservice.base.clock import within
from lbservice.base.outcome import Cause, Finding, Outcome
from lbservice.base.text import printable, rfc3339
from lbservice.config.credentials import Credentials
from lbservice.config.settings import PoolSettings
from lbservice.net.channel import Connector, ServerAccess
from lbservice.net.etcd import is_learner
from lbservice.net.http import HttpClient, Response
from lbservice.net.proxy_protocol import local_header

MOST_BYTES = 64 * 1024
_SHUTDOWN = re.compile(rb"^\[-\]shutdown failed", re.MULTILINE)
_FAILED_PART = re.compile(rb"^\[-\].*", re.MULTILINE)
_ETCD_HEALTH = re.compile(rb'\s*\{\s*"health"\s*:\s*"(?:true|false)"')
# The share of a check's timeout within which a member may also be asked whether it is a learner.
_LEARNER_DEADLINE = 0.8
_LEARNER_TRIES = 3


def read_answer(response: Response, is_strict: bool = False) -> Finding:
    status, body = response.status, response.body
    if 200 <= status < 300:
        return Finding(Outcome.PASSED, f"HTTP {status}")
    if status in (401, 403):
        return Finding(Outcome.UNAUTHORIZED, f"HTTP {status}: the check lacks credentials")
    if status >= 400 and _SHUTDOWN.search(body):
        return Finding(Outcome.SHUTDOWN, f"HTTP {status}: it announced its shutdown")
    # Kubernetes lists every part of its check; only the failed ones matter.
    telling = b"; ".join(_FAILED_PART.findall(body)[:5]) or body[:1000]
    excerpt = printable(" ".join(telling.decode(errors="replace").split()), 200)
    cause = {400: Cause.BAD_REQUEST, 404: Cause.NO_SUCH_PATH}.get(status, Cause.NOT_READY)
    # The codes up to 405 say that the check is wrong, and the other 5xx that something is broken.
    declines = is_strict and (status == 503 or 405 < status < 500)
    detail = f"HTTP {status}: {excerpt}" if excerpt else f"HTTP {status}"
    return Finding(Outcome.DECLINED if declines else Outcome.ERROR, detail, cause=cause)


def _describe_lapse(access: ServerAccess) -> str:
    validity = access.tls.client_validity if access.tls else None
    if validity and validity.expiry < time.time():
        lapse = f"the checks' client certificate expired on {rfc3339(validity.expiry)[:10]}"
    else:
        sent = ["client certificate"] * bool(validity) + ["token"] * bool(access.token and access.verifies)
        lapse = f"it refuses the checks' {' and '.join(sent)}"
    return f"{lapse}, so it is checked without credentials; renew them"


class NetworkProbe:
    """Connects, shakes hands if the check has TLS, and asks for its path if it has one."""

    def __init__(
        self, connector: Connector, pool: PoolSettings, credentials: Credentials, server: Address
    ) -> None:
        check, access = pool.check, credentials.check_access
        self._clock, self._timeout = connector.reactor, check.timeout
        self._is_strict = pool.strict
        self._path = None
        if credentials.check_type in ("http", "https"):
            # The kubeconfig's path may have been written into the check's already.
            self._path = "/" + check.path.removeprefix(f"{access.path_prefix}/").removeprefix("/")
        preamble = check_preamble = local_header(pool.proxy_protocol)
        self._traffic_port: HttpClient | None = None
        traffic_access, address = access, server
        if check.port and check.port != server.port:
            # etcd logs a rejection for each connection that closes without a handshake.
            speaks_tls = check.type == "http" or pool.discovery.type == "etcd"
            traffic_access = credentials.access if speaks_tls else ServerAccess()
            self._traffic_port = HttpClient(connector, server, traffic_access, preamble)
            address, check_preamble = server.with_port(check.port), b""
            access = replace(access, path_prefix="")
        self._client = self._busy = HttpClient(connector, address, access, check_preamble)
        self._etcd_clients = (
            HttpClient(connector, server, traffic_access, preamble),
            HttpClient(connector, address, access, check_preamble),
        )
        self._is_learner = False
        self._learner_tries_left = 0
        anonymous = access.without_credentials()
        self._anonymous = anonymous and HttpClient(connector, address, anonymous, check_preamble)

    @property
    def stage(self) -> str:
        return self._busy.stage

    def disconnect(self) -> None:
        self._client.close()
        if self._anonymous:
            self._anonymous.close()

    async def check(self) -> Finding:
        deadline = self._clock.seconds() + _LEARNER_DEADLINE * self._timeout
        try:
            if self._traffic_port is not None:
                self._busy = self._traffic_port
                await self._traffic_port.greet()
            self._busy = self._client
            finding = await (self._greet() if self._path is None else self._ask(self._path, deadline))
        except BaseException:
            self._busy.abort()
            self.disconnect()
            raise
        certificate = self._client.certificate or (self._traffic_port or self._client).certificate
        return replace(finding, certificate=certificate.validity if certificate else None)

    async def _greet(self) -> Finding:
        await self._client.greet()
        access = self._client.access
        verdict = "handshake verified" if access.verifies else "handshake done" if access.tls else "connected"
        return Finding(Outcome.PASSED, verdict)

    async def _ask(self, path: str, deadline: float) -> Finding:
        # A voting member becomes a learner only by joining again, which ends our connection.
        if not self._client.is_connected:
            self._learner_tries_left = _LEARNER_TRIES
        response = await self._client.fetch("GET", path, MOST_BYTES)
        if response.status == 401 and self._anonymous:
            # Credentials that have lapsed get 401 whatever the server's health. Having none may not.
            self._busy = self._anonymous
            response = await self._anonymous.fetch("GET", path, MOST_BYTES)
            return replace(
                read_answer(response, self._is_strict), warning=_describe_lapse(self._client.access)
            )
        if not _ETCD_HEALTH.match(response.body):
            return read_answer(response, self._is_strict)
        finding = read_answer(response)
        # etcd fails /health on a full database, yet serves the reads and deletes that will fix it.
        if finding.outcome is Outcome.ERROR:
            path += f"{'&' if '?' in path else '?'}exclude=NOSPACE"
            second = read_answer(await self._client.fetch("GET", path, MOST_BYTES))
            if second.outcome is not Outcome.PASSED:
                return finding
            warning = (
                "etcd has a NOSPACE alarm and refuses writes; compact and defragment it, and disarm the alarm"
            )
            finding = replace(second, warning=warning, cause=Cause.NO_SPACE)
        if self._learner_tries_left > 0 or self._is_learner:
            await self._ask_if_learner(deadline)
        if self._is_learner:
            return Finding(
                Outcome.ERROR, "it is an etcd learner, which rejects requests", cause=Cause.LEARNER
            )
        return finding

    async def _ask_if_learner(self, deadline: float) -> None:
        self._learner_tries_left -= 1
        with suppress(TimeoutError):
            answer = await within(
                self._clock, deadline - self._clock.seconds(), is_learner(*self._etcd_clients)
            )
            self._learner_tries_left = 0
            self._is_learner = self._is_learner if answer is None else answer
