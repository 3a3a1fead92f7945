"""The API servers behind the ``kubernetes`` Service."""

from collections.abc import Callable
from typing import Any

from lbservice.base.address import Address, parse_host
from lbservice.base.clock import Clock
from lbservice.config import values
from lbservice.discovery.asker import Asker, Forbidden
from lbservice.discovery.follower import jittered
from lbservice.discovery.watch import Watcher

SLICES = (
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
    "?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes"
)
ENDPOINTS = "/api/v1/namespaces/default/endpoints/kubernetes"
_RETRY_SLICES_AFTER = 600.0

# Takes the servers found, and a few words on how.
Report = Callable[[list[Address], str], None]


def _port(ports: Any) -> int:
    chosen: Any = next((port for port in ports if port.get("name") == "https"), None) or next(iter(ports), {})
    return values.integer(1, 65535)(chosen["port"])


def servers_in_slices(slices: list[Any]) -> list[Address]:
    return [
        Address(parse_host(host), _port(item["ports"]))
        for item in slices
        for endpoint in item.get("endpoints") or []
        # Kubernetes says to take an unknown readiness for ready, and that only the first address counts.
        if (endpoint.get("conditions") or {}).get("ready") is not False
        for host in endpoint["addresses"][:1]
    ]


def servers_in_endpoints(endpoints: Any) -> list[Address]:
    return [
        Address(parse_host(address["ip"]), _port(subset["ports"]))
        for subset in endpoints.get("subsets") or []
        for address in subset.get("addresses") or []
    ]


class KubernetesSource:
    """Watches the EndpointSlices. A kubelet may not, so then it polls the Endpoints."""

    def __init__(self, clock: Clock, asker: Asker, interval: float, report: Report) -> None:
        self._clock = clock
        self._asker = asker
        self._interval = interval
        self._report = report
        self._poll_until = float("-inf")
        self.watcher = Watcher(
            clock, asker, SLICES, lambda slices: report(servers_in_slices(slices), "watching EndpointSlices")
        )

    async def step(self) -> float:
        if self._clock.seconds() >= self._poll_until:
            try:
                return await self.watcher.follow()
            except Forbidden:
                pass
        servers = await self._asker.ask(ENDPOINTS, servers_in_endpoints)
        if self._clock.seconds() >= self._poll_until:
            self._poll_until = self._clock.seconds() + jittered(_RETRY_SLICES_AFTER)
        self._report(servers, "polling Endpoints, since these credentials may not watch EndpointSlices")
        return jittered(self._interval)
