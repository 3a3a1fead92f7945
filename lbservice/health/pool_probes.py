"""The running service's probes. They add what only a whole pool can know to those of ``probes.py``."""

from dataclasses import dataclass

from lbservice.base.address import Address
from lbservice.base.outcome import Finding
from lbservice.config.credentials import Credentials
from lbservice.config.settings import PoolSettings
from lbservice.health.agent import Probe
from lbservice.health.handshake_probe import HandshakeProbe
from lbservice.health.probes import NetworkProbe
from lbservice.health.tls_servers import TlsServers
from lbservice.net.channel import Connector


@dataclass(slots=True)
class PoolProbes:
    """Made again whenever the settings of the checks change."""

    connector: Connector
    pool: PoolSettings
    credentials: Credentials
    tls_servers: TlsServers

    def make(self, server: Address) -> Probe:
        return _PoolProbe(self, server)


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
