"""The doctor's examination of one server, a step at a time. Each problem comes with its fix."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from lbservice.base.address import Address, as_ip, is_wildcard
from lbservice.base.clock import within
from lbservice.base.outcome import Cause, Fault, Finding, Outcome
from lbservice.base.text import rfc3339, span
from lbservice.base.validity import Validity
from lbservice.cli.advice import fix_for
from lbservice.cli.oneshot import Network
from lbservice.health.probes import NetworkProbe
from lbservice.health.wrong_port import wrong_port_advice
from lbservice.net.certificate import Certificate
from lbservice.net.dial import knock
from lbservice.net.http import HttpClient
from lbservice.net.paths import Way, describe_path

OK, WARNING, PROBLEM = "ok", "warning", "PROBLEM"
_SOON = 30 * 86400


class Line(NamedTuple):
    verdict: str
    step: str
    found: str
    fix: str


@dataclass(slots=True)
class Report:
    """On a pool, or on one of its servers."""

    pool: str
    server: Address | None = None
    role: str | None = None
    lines: list[Line] = field(default_factory=list)
    # What the server's check came to, if the examination got that far.
    outcome: Outcome | None = None

    def add(self, verdict: str, step: str, found: str, fix: str = "") -> None:
        self.lines.append(Line(verdict, step, found, fix))

    def expiry(self, step: str, validity: Validity, fix: str) -> None:
        now = time.time()
        left = validity.expiry - now
        found = f"{'expires' if left > 0 else 'expired'} on {rfc3339(validity.expiry)[:10]}"
        if not validity.is_ending(now, _SOON):
            self.add(OK, step, f"{found}, in {span(left)}")
        else:
            self.add(WARNING if left > 0 else PROBLEM, step, found, fix)


class Examination:
    def __init__(self, network: Network, server: Address, role: str, if_gone: str = "") -> None:
        """``if_gone`` replaces the usual fix when nothing answers at the address."""
        self._if_gone = if_gone
        self._network = network
        self._pool = network.pool
        self._server = server
        self._step = "name"
        self._certificate: Certificate | None = None
        self._report = Report(network.pool.name, server, role)

    async def run(self) -> Report:
        timeout = self._pool.connect_timeout + self._pool.check.timeout
        try:
            for step in (self._name, self._connection, self._handshake, self._check):
                if step == self._handshake:
                    await self._path()
                self._step = step.__name__.lstrip("_")
                await within(self._network.reactor, timeout, step())
        except (Fault, TimeoutError) as error:
            fault = error if isinstance(error, Fault) else Fault(Outcome.TIMEOUT, "timed out")
            is_gone = self._step in ("name", "connection") and fault.cause is not Cause.PROXY
            fix = self._if_gone if is_gone and self._if_gone else self._fix_for(fault)
            self._report.add(PROBLEM, self._step, fault.detail, fix)
        if self._certificate is not None:
            self._report.expiry("expiry", self._certificate.validity, "renew the server's certificate")
            if self._is_clients_certificate:
                await self._names_for_clients(self._certificate)
        return self._report

    def _fix_for(self, found: Fault | Finding) -> str:
        check_type = self._network.credentials.check_type
        return wrong_port_advice(self._pool, check_type, found.cause) or fix_for(found)

    @property
    def _is_clients_certificate(self) -> bool:
        """A health port of its own may have a certificate that no client ever sees."""
        check = self._pool.check
        return (
            check.type == "http"
            or check.port in (None, self._server.port)
            or self._pool.discovery.type == "etcd"
        )

    async def _name(self) -> None:
        host, proxy = self._server.host, self._network.credentials.proxy
        if as_ip(host):
            found = "it is an IP address, so there is no name to resolve"
        elif proxy and proxy.applies_to(self._server):
            found = f"the proxy {proxy.address} resolves it"
        else:
            found = f"resolves to {', '.join(await self._network.resolver.resolve(host))}"
        self._report.add(OK, self._step, found)

    async def _connection(self) -> None:
        began = time.monotonic()
        await knock(self._network.connector.dial, self._server)
        self._report.add(OK, self._step, f"accepted in {span(time.monotonic() - began)}")

    def _tls_client(self) -> HttpClient | None:
        credentials, check = self._network.credentials, self._pool.check
        # Beside a plain check on a port of its own, TLS is for the traffic port.
        is_traffic_port = check.type == "http" and check.port
        if not (credentials.access.tls and (credentials.check_access.tls or is_traffic_port)):
            return None
        port = self._server.port if is_traffic_port else check.port or self._server.port
        return self._network.client_for(Address(self._server.host, port))

    async def _path(self) -> None:
        """It has a deadline of its own. The later steps go the way that it finds."""
        client = self._tls_client()
        way = await client.survey_path() if client else None
        if way is not None and way is not Way.USUAL:
            concern = describe_path(way, str(self._server))
            self._report.add(WARNING, "path", concern.problem, concern.fix)

    async def _handshake(self) -> None:
        if (client := self._tls_client()) is None:
            return
        access = client.access
        try:
            await client.connect()
        finally:
            self._certificate = client.certificate
            client.close()
        names = [*access.names_for(self._server), *access.other_names_for(self._server)]
        name = next(filter(self._certificate.covers, names), None) if self._certificate else None
        self._report.add(
            OK,
            self._step,
            f"verified as {name}" if access.verifies else "completed, but the certificate was not verified",
        )

    async def _check(self) -> None:
        probe = NetworkProbe(self._network.connector, self._pool, self._network.credentials, self._server)
        began = time.monotonic()
        finding = await probe.check()
        took = time.monotonic() - began
        probe.disconnect()
        self._report.outcome = finding.outcome
        if finding.outcome is Outcome.DECLINED:
            self._report.add(OK, self._step, f"passive, so it gets no client ({finding.detail})")
        elif finding.outcome is not Outcome.PASSED:
            verdict = WARNING if finding.outcome is Outcome.UNAUTHORIZED else PROBLEM
            self._report.add(verdict, self._step, finding.detail, self._fix_for(finding))
        elif took > self._pool.check.timeout:
            found = f"{finding.detail}, but only after {span(took)}"
            self._report.add(PROBLEM, self._step, found, "raise check.timeout, or reduce the server's load")
        elif finding.warning:
            self._report.add(WARNING, self._step, finding.warning)
        else:
            self._report.add(OK, self._step, f"{finding.detail} in {span(took)}")

    async def _names_for_clients(self, certificate: Certificate) -> None:
        """Clients do their own TLS through us, so they verify the address that they dial: ours."""
        listing = ", ".join(certificate.names) or "no name"
        credentials = self._network.credentials
        server_name, target = credentials.access.server_name, credentials.kubeconfig_server
        hosts = list(dict.fromkeys(listener.host for listener in self._pool.listen))
        with suppress(Fault):
            if target and await self._network.dialer.is_own(target):
                hosts = [server_name or target.host]
        for host in hosts:
            if is_wildcard(host):
                self._report.add(
                    OK, "clients", f"clients must dial one of the certificate's names: {listing}"
                )
            elif certificate.covers(host):
                self._report.add(
                    OK, "clients", f"the certificate is valid for {host}, which clients will dial"
                )
            else:
                usable = [name for name in certificate.dns_names if "*" not in name]
                example = server_name or min(usable, key=lambda name: name != "kubernetes", default="NAME")
                self._report.add(
                    WARNING if server_name else PROBLEM,
                    "clients",
                    f"the certificate lacks {host}, which clients will dial; it has {listing}",
                    f"add {host} to it (kubeadm: apiServer.certSANs; k3s: --tls-san), "
                    f'or put "tls-server-name: {example}" in the clients\' kubeconfigs',
                )
