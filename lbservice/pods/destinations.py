"""Which addresses are steered, and which of the pool's servers may stand in for each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from twisted.internet.defer import Deferred

from lbservice.base.address import Address, as_ip
from lbservice.base.clock import sleep, within
from lbservice.base.errors import Unavailable, UserError
from lbservice.base.outcome import Fault
from lbservice.base.workers import spawn
from lbservice.config.settings import PoolSettings
from lbservice.discovery.asker import ASK_TIMEOUT, Asker
from lbservice.discovery.follower import jittered
from lbservice.discovery.sources import SourceContext
from lbservice.net.certificate import Certificate
from lbservice.net.json_api import HttpFault
from lbservice.net.resolver import Resolver
from lbservice.net.sockets import family_of
from lbservice.pods import wording
from lbservice.pods.service_address import SERVICE_NAMES, ask_for_service
from lbservice.registry import Registry

_ASK_EVERY, _RESOLVE_EVERY = 300.0, 5.0
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 8.0
# These bound the number of rules, and of handshakes that are made to see a certificate.
_MOST_SERVERS, _MOST_ADDRESSES = 16, 8


@dataclass(slots=True)
class Destination:
    """The ``kubernetes`` Service, or one of the shared endpoints in ``steer``."""

    # None for the Service.
    endpoint: Address | None
    # The IP addresses, with the port, that clients dial. While there are none, ``obstacle`` may say why.
    addresses: Sequence[Address] = ()
    obstacle: UserError | None = None

    @property
    def names(self) -> list[str]:
        """A server's certificate must cover one of these, or the clients would not trust it."""
        if self.endpoint:
            return [self.endpoint.host]
        return [*(address.host for address in self.addresses), *SERVICE_NAMES]


@dataclass(slots=True)
class _Inspection:
    """Follows the certificate of one good server."""

    work: Deferred[None] = field(init=False)
    is_done: bool = False
    certificate: Certificate | None = None


class Destinations:
    def __init__(
        self,
        context: SourceContext,
        registry: Registry,
        resolver: Resolver,
        is_direct: Callable[[Address], bool],
        on_change: Callable[[], None],
    ) -> None:
        self._clock, self._servers = context.clock, context.servers
        self._registry, self._resolver = registry, resolver
        self._is_direct, self._on_change = is_direct, on_change
        self._following: dict[Address | None, tuple[Destination, Deferred[None]]] = {}
        self._inspections: dict[Address, _Inspection] = {}

    @property
    def all(self) -> list[Destination]:
        return [destination for destination, _ in self._following.values()]

    def configure(self, settings: PoolSettings | None) -> None:
        """With None, it stops."""
        wanted = [*([None] if settings.pods else []), *settings.steer] if settings else []
        for endpoint in self._following.keys() - set(wanted):
            self._following.pop(endpoint)[1].cancel()
        for endpoint in wanted:
            if endpoint not in self._following:
                destination = Destination(endpoint)
                work = (
                    self._resolve(destination, endpoint) if endpoint else self._ask_for_service(destination)
                )
                self._following[endpoint] = destination, spawn(work)
        self.follow_servers()

    def follow_servers(self) -> None:
        """Learns the certificates of the next best servers beforehand, so that a failover need not wait."""
        wanted = self._candidates() if self._following else []
        for server in self._inspections.keys() - set(wanted):
            self._inspections.pop(server).work.cancel()
        for server in wanted:
            if server not in self._inspections:
                inspection = self._inspections[server] = _Inspection()
                inspection.work = spawn(self._inspect(server, inspection))

    def servers_for(self, destination: Destination, address: Address) -> tuple[Address, ...]:
        """The IP addresses and ports of the servers that are to share new flows to that address."""
        fit = [
            server
            for server in self._candidates()
            if family_of(server.dialled.host) == family_of(address.host) and self._covers(server, destination)
        ]
        chosen = set(self._registry.good_choices())
        return tuple(sorted(s.dialled for s in [server for server in fit if server in chosen] or fit[:1]))

    def obstacle_for(self, destination: Destination) -> UserError | None:
        """What an operator must mend before that destination can be steered."""
        if destination.obstacle or not (destination.addresses and self._registry.good):
            return destination.obstacle
        if any(self.servers_for(destination, address) for address in destination.addresses):
            return None
        inspections = self._inspections.values()
        if not all(inspection.is_done for inspection in inspections):
            return None
        if not inspections or any(self._covers(server, destination) for server in self._inspections):
            return wording.NO_SERVER_IN_REACH
        if not any(inspection.certificate for inspection in inspections):
            return wording.NO_CERTIFICATE_SEEN
        return wording.no_certificate_for(destination.names[0], is_service=destination.endpoint is None)

    def _candidates(self) -> list[Address]:
        """The good servers that the kernel can send a packet to, best first."""
        good = {server.address for server in self._registry.good}
        usable = (s for s in self._registry.dial_order() if s in good and self._is_direct(s))
        return [server for server in usable if _is_routable(server.dialled.host)][:_MOST_SERVERS]

    def _covers(self, server: Address, destination: Destination) -> bool:
        certificate = self._inspections[server].certificate if server in self._inspections else None
        return certificate is not None and any(map(certificate.covers, destination.names))

    async def _inspect(self, server: Address, inspection: _Inspection) -> None:
        retry = _FIRST_RETRY
        while True:
            client = self._servers.client_for(server)
            try:
                if client.access.tls:
                    await within(self._clock, ASK_TIMEOUT, client.connect())
            except (Fault, TimeoutError):
                pause = retry = min(2 * retry, _LONGEST_RETRY)
            else:
                inspection.certificate, inspection.is_done = client.certificate, True
                pause, retry = _ASK_EVERY if client.certificate else _LONGEST_RETRY, _FIRST_RETRY
                self._on_change()
            finally:
                client.close()
            await sleep(self._clock, jittered(pause))

    async def _ask_for_service(self, destination: Destination) -> None:
        asker, retry = Asker(self._clock, self._servers), _FIRST_RETRY
        while True:
            while not self._registry.good:
                await sleep(self._clock, _FIRST_RETRY)
            try:
                service = await asker.first_answer(ask_for_service)
            except Fault as fault:
                self._learn(destination, obstacle=wording.api_obstacle(fault))
                retry = min(2 * retry, _LONGEST_RETRY)
                pause = jittered(retry) + (fault.retry_after if isinstance(fault, HttpFault) else 0)
            else:
                self._learn(destination, [service])
                pause, retry = jittered(_ASK_EVERY), _FIRST_RETRY
            finally:
                asker.close()
            await sleep(self._clock, pause)

    async def _resolve(self, destination: Destination, endpoint: Address) -> None:
        while True:
            try:
                ips = [endpoint.host] if as_ip(endpoint.host) else await self._resolver.resolve(endpoint.host)
            except Fault as fault:
                self._learn(destination, obstacle=Unavailable(f"its name does not resolve: {fault.detail}"))
            else:
                usable = sorted(filter(_is_routable, ips))[:_MOST_ADDRESSES]
                self._learn(destination, [Address(ip, endpoint.port) for ip in usable], wording.LOOPBACK)
            await sleep(self._clock, _RESOLVE_EVERY)

    def _learn(
        self, destination: Destination, addresses: Sequence[Address] = (), obstacle: UserError | None = None
    ) -> None:
        """Addresses that were learnt earlier stay in use while no new ones can be had."""
        destination.addresses = addresses or destination.addresses
        destination.obstacle = None if destination.addresses else obstacle
        self._on_change()


def _is_routable(host: str) -> bool:
    """The kernel moves no packet between loopback and the network."""
    ip = as_ip(host)
    return ip is not None and not (ip.is_loopback or ip.is_link_local or ip.is_unspecified)
