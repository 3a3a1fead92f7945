"""The running service's probes. They add what only a whole pool can know to those of ``probes.py``."""

from dataclasses import dataclass, replace

from lbservice.base.address import Address
from lbservice.base.outcome import Cause, Fault, Finding, Outcome
from lbservice.config.credentials import Credentials
from lbservice.config.settings import PoolSettings
from lbservice.health.agent import Probe
from lbservice.health.handshake_probe import HandshakeProbe
from lbservice.health.probes import NetworkProbe
from lbservice.health.tls_servers import TlsServers
from lbservice.health.wrong_port import AMBIGUOUS, wrong_port_advice
from lbservice.net.channel import Connector


@dataclass(slots=True)
class PoolProbes:
    """Made again whenever the settings of the checks change."""

    connector: Connector
    pool: PoolSettings
    credentials: Credentials
    tls_servers: TlsServers
    # One pass shows that the check's type is right.
    has_passed: bool = False

    def make(self, server: Address) -> Probe:
        return _PoolProbe(self, server)

    def advice_for(self, cause: Cause | None) -> str | None:
        if self.has_passed and cause in AMBIGUOUS:
            return None
        return wrong_port_advice(self.pool, self.credentials.check_type, cause)


class _PoolProbe:
    def __init__(self, probes: PoolProbes, server: Address) -> None:
        self._probes = probes
        self._server = server
        self._usual = NetworkProbe(probes.connector, probes.pool, probes.credentials, server)
        self._busy: NetworkProbe | HandshakeProbe = self._usual

    @property
    def stage(self) -> str:
        return self._busy.stage

    def disconnect(self) -> None:
        self._usual.disconnect()

    async def check(self) -> Finding:
        probes = self._probes
        try:
            finding = await self._check()
        except Fault as fault:
            if not (advice := probes.advice_for(fault.cause)):
                raise
            return Finding(fault.outcome, fault.detail, advice, cause=fault.cause)
        probes.has_passed |= finding.outcome is Outcome.PASSED
        advice = probes.advice_for(finding.cause)
        return replace(finding, warning=advice) if advice else finding

    async def _check(self) -> Finding:
        probes, self._busy = self._probes, self._usual
        if not (probes.credentials.follows_clients and self._server in probes.tls_servers):
            return await self._usual.check()
        if probes.pool.check.port:
            await self._usual.check()
        self._busy = HandshakeProbe(probes.connector, probes.pool, self._server)
        finding = await self._busy.check()
        if self._busy.found_plaintext:
            probes.tls_servers.note_plaintext(self._server)
        return finding
