"""The check of a pool that sets no type, once its servers are known to speak TLS."""

from functools import cache

from lbservice.base.address import Address
from lbservice.base.outcome import Cause, Fault, Finding, Outcome
from lbservice.config.settings import PoolSettings
from lbservice.net.channel import Connector, ServerAccess
from lbservice.net.http import HttpClient
from lbservice.net.proxy_protocol import local_header
from lbservice.net.tls import ClientTls


@cache
def _unverified() -> ServerAccess:
    """It reads no file, so making it does not block."""
    return ServerAccess(ClientTls(ca=None, cert=None, key=None, verify=False))


class HandshakeProbe:
    """Asks only whether the process is awake, so any reaction to the hello is a pass.

    A sound server may well turn us away: it may want a client certificate, or a name that we do not know.
    """

    def __init__(self, connector: Connector, pool: PoolSettings, server: Address) -> None:
        self._client = HttpClient(connector, server, _unverified(), local_header(pool.proxy_protocol))
        self.found_plaintext = False

    @property
    def stage(self) -> str:
        return self._client.stage

    async def check(self) -> Finding:
        try:
            await self._client.greet()
        except Fault as fault:
            if self._client.channel is None:
                # It was the dial that failed.
                raise
            self.found_plaintext = fault.cause is Cause.NOT_TLS
            return Finding(Outcome.PASSED, f"it answers, but rejected the TLS handshake ({fault.detail})")
        finally:
            self._client.abort()
        return Finding(Outcome.PASSED, "handshake done")
