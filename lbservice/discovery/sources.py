"""Starts the sources that a pool's settings ask for, and passes on what they find."""

from collections.abc import Callable
from dataclasses import dataclass

from lbservice.base.address import Address, as_ip, parse_host
from lbservice.base.clock import Clock
from lbservice.base.errors import BadInput
from lbservice.base.log import Log
from lbservice.base.text import plural
from lbservice.base.workers import Workers
from lbservice.config.settings import DiscoverySettings
from lbservice.config.values import MAX_SERVERS
from lbservice.discovery.asker import Asker, Servers
from lbservice.discovery.etcd import MemberQuestion
from lbservice.discovery.file import FileReader
from lbservice.discovery.follower import Follower, SourceHealth, jittered
from lbservice.discovery.kubernetes import ENDPOINTS, SLICES, servers_in_endpoints, servers_in_slice
from lbservice.discovery.membership import Membership
from lbservice.discovery.watch import Watcher
from lbservice.net.json_api import HttpFault
from lbservice.net.resolver import look_up

_RETRY_SLICES_AFTER = 600.0


@dataclass(frozen=True, slots=True)
class SourceContext:
    clock: Clock
    log: Log
    servers: Servers
    files: Workers
    lookups: Workers


class Source:
    def __init__(self, context: SourceContext, name: str) -> None:
        self.health = SourceHealth(name, context.clock, context.log)
        self._context = context
        self._asker = Asker(context.clock, context.servers)
        self._watcher: Watcher | None = None
        self._follower: Follower | None = None

    @property
    def warnings(self) -> list[str]:
        if self.health.failing and self.health.last_error:
            return [f"cannot follow {self.health.name}: {self.health.last_error[1]}"]
        return []

    def review(self) -> None:
        if self._watcher is not None:
            self._watcher.review()

    def stop(self) -> None:
        if self._follower is not None:
            self._follower.stop()
        self._asker.close()


class ListSource(Source):
    def __init__(
        self,
        context: SourceContext,
        settings: DiscoverySettings,
        membership: Membership,
        offer_default: Callable[[Address], None] | None,
    ) -> None:
        super().__init__(context, f"{settings.type} discovery")
        self._settings = settings
        self._ask_members = MemberQuestion()
        self._membership = membership
        self._offer_default = offer_default
        self._poll_until = float("-inf")
        if settings.type == "kubernetes":
            self._watcher = Watcher(context.clock, self._asker, SLICES, self._report_slices, servers_in_slice)
        if settings.path is not None:
            self._file = FileReader(settings.path, settings.port)
        steps = {"kubernetes": self._ask_kubernetes, "etcd": self._ask_etcd, "dns": self._look_up}
        self._follower = Follower(self.health, steps.get(settings.type, self._read_file))

    def _report(self, found: list[Address], how: str) -> None:
        port, version = self._settings.port, {"ipv4": 4, "ipv6": 6}.get(self._settings.family or "")
        servers = {
            Address(host, port or own_port): None
            for host, own_port in found
            if version is None or (ip := as_ip(host)) is None or ip.version == version
        }
        if len(servers) > MAX_SERVERS:
            raise BadInput(f"it names more than the limit of {MAX_SERVERS} servers")
        if servers:
            self.health.succeeded(f"{plural(len(servers), 'server')}, {how}")
            self._membership.discovered(list(servers))
        else:
            self.health.failed("its answer names no server")

    def _report_slices(self, slices: list[list[Address]]) -> None:
        self._report([server for servers in slices for server in servers], "watching EndpointSlices")

    async def _ask_kubernetes(self) -> float:
        """Watches the EndpointSlices. A kubelet may not, so then it polls the Endpoints."""
        now, poll_until = self._context.clock.seconds(), self._poll_until
        if self._watcher and now >= poll_until:
            try:
                return await self._watcher.follow()
            except HttpFault as fault:
                if fault.status != 403:
                    raise
                poll_until = now + jittered(_RETRY_SLICES_AFTER)
        found = await self._asker.ask(ENDPOINTS, servers_in_endpoints)
        self._poll_until = poll_until
        self._report(found, "polling Endpoints, since these credentials may not watch EndpointSlices")
        return jittered(self._settings.interval)

    async def _ask_etcd(self) -> float:
        found = await self._asker.first_answer(self._ask_members)
        self._report(found, "polling the member list")
        return jittered(self._settings.interval)

    async def _look_up(self) -> float:
        name, port = self._settings.name, self._settings.port
        assert name is not None and port is not None
        ips = await self._context.lookups.run(look_up, name)
        self._report([Address(parse_host(ip), port) for ip in sorted(ips)], f"looking up {name}")
        return jittered(self._settings.interval)

    async def _read_file(self) -> float:
        try:
            found = await self._context.files.run(self._file.read, list(self._membership.listed))
        except BadInput as error:
            # No backing off: looking is cheap, and whoever fixes the file is waiting.
            self.health.failed(str(error))
            found = None
        if found is not None:
            if found.default and self._offer_default:
                self._offer_default(found.default)
            self._report(list(found.servers), f"watching {self._settings.path}")
        return self._settings.interval
