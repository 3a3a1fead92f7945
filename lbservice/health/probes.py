"""The four kinds of check: tcp, tls, http and https."""

import re
from dataclasses import replace

from lbservice.base.address import Address
from lbservice.base.outcome import Cause, Finding, Outcome
from lbservice.base.text import printable
from lbservice.config.credentials import Credentials
from lbservice.config.settings import PoolSettings
from lbservice.net.channel import Connector, ServerAccess
from lbservice.net.http import HttpClient, Response
from lbservice.net.proxy_protocol import local_header
from lbservice.net.tls import expiry_of

MOST_BYTES = 64 * 1024
_SHUTDOWN = re.compile(rb"^\[-\]shutdown failed", re.MULTILINE)
_FAILED_PART = re.compile(rb"^\[-\].*", re.MULTILINE)
_ETCD_UNHEALTHY = re.compile(rb'"health"\s*:\s*"false"')


def read_answer(response: Response) -> Finding:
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
    return Finding(Outcome.ERROR, f"HTTP {status}: {excerpt}" if excerpt else f"HTTP {status}", cause=cause)


class NetworkProbe:
    """Connects, shakes hands if the check has TLS, and asks for its path if it has one."""

    def __init__(
        self, connector: Connector, pool: PoolSettings, credentials: Credentials, server: Address
    ) -> None:
        self._path = pool.check.path if credentials.check_type in ("http", "https") else None
        self._traffic_port: HttpClient | None = None
        preamble = local_header(pool.proxy_protocol)
        if pool.check.port and pool.check.port != server.port:
            self._traffic_port = HttpClient(connector, server, ServerAccess(), preamble)
            server, preamble = Address(server.host, pool.check.port), b""
        self._client = self._busy = HttpClient(connector, server, credentials.check_access, preamble)

    @property
    def stage(self) -> str:
        return self._busy.stage

    def disconnect(self) -> None:
        self._client.close()

    async def check(self) -> Finding:
        try:
            if self._traffic_port is not None:
                self._busy = self._traffic_port
                await self._traffic_port.connect()
                self._traffic_port.close()
                self._busy = self._client
            finding = await (self._greet() if self._path is None else self._ask(self._path))
        except BaseException:
            self._busy.abort()
            raise
        certificate = self._client.certificate
        return replace(finding, certificate_expiry=expiry_of(certificate) if certificate else None)

    async def _greet(self) -> Finding:
        await self._client.connect()
        self._client.close()
        access = self._client.access
        verdict = "handshake verified" if access.verifies else "handshake done" if access.tls else "connected"
        return Finding(Outcome.PASSED, verdict)

    async def _ask(self, path: str) -> Finding:
        response = await self._client.fetch("GET", path, MOST_BYTES)
        finding = read_answer(response)
        # etcd fails /health on a full database, yet serves the reads and deletes that will mend it.
        if finding.outcome is Outcome.ERROR and path == "/health" and _ETCD_UNHEALTHY.search(response.body):
            second = read_answer(await self._client.fetch("GET", f"{path}?exclude=NOSPACE", MOST_BYTES))
            if second.outcome is Outcome.PASSED:
                warning = f"etcd has a NOSPACE alarm and refuses writes; {Cause.NO_SPACE.value}"
                return replace(second, warning=warning, cause=Cause.NO_SPACE)
        return finding


make_probe = NetworkProbe
