"""One pool's discovery: starts the source that its settings ask for, and starts it again when they change."""

from twisted.internet.defer import succeed

from lbservice.base.address import Address
from lbservice.base.workers import spawn
from lbservice.config.credentials import Credentials, connection_inputs
from lbservice.config.settings import PoolSettings
from lbservice.discovery.membership import Membership, Seed, offer_unless_own
from lbservice.discovery.sources import ListSource, SourceContext
from lbservice.net.dial import Dialer


class PoolDiscovery:
    def __init__(self, context: SourceContext, membership: Membership, dialer: Dialer) -> None:
        self.source: ListSource | None = None
        self._context = context
        self._membership = membership
        self._dialer = dialer
        self._inputs: object = None
        self._offering = succeed(None)

    def configure(self, pool: PoolSettings, credentials: Credentials) -> None:
        self._membership.configure(Seed.of(pool, credentials))
        if credentials.kubeconfig_server is not None:
            self._offer_default(credentials.kubeconfig_server)
        # A change of the configured servers discards the saved list, so discovery must answer again.
        inputs = (connection_inputs(pool, credentials), pool.discovery, pool.servers, pool.default)
        if inputs == self._inputs:
            return
        self._inputs = inputs
        self._stop_source()
        if pool.discovery.can_start(credentials.waiting):
            uses_tls = credentials.access.tls is not None
            offer = None if pool.kubeconfig else self._offer_default
            self.source = ListSource(self._context, pool.discovery, uses_tls, self._membership, offer)

    def stop(self) -> None:
        self._offering.cancel()
        self._stop_source()
        self._membership.stop()

    def _stop_source(self) -> None:
        if self.source is not None:
            self.source.stop()
            self.source = None

    def _offer_default(self, address: Address) -> None:
        self._offering.cancel()
        self._offering = spawn(offer_unless_own(self._membership, self._dialer, address))
