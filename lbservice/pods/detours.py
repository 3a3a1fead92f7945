"""The clients that are left to kube-proxy for a while, since they could not reach the server that we chose.

A policy may let a pod reach only some of the servers. kube-proxy would now and then pick one of those, and so
must we. But a pod's first packets may also be dropped only because its network plugin has yet to catch up. So
a detour is short at first, and doubles each time that steering fails again.
"""

import math
from dataclasses import dataclass

from lbservice.base.bounded import put_newest

_SHORTEST, _LONGEST = 2.0, 300.0
# A client whose detour has grown this long is named in a warning.
_LASTING = 16.0
_MOST_CLIENTS = 512
# All steering stops once kube-proxy has got this many connections through in a row that we could not.
_PROOFS_OF_FAILURE = 3


@dataclass(slots=True)
class _Detour:
    length: float
    until: float
    # A pod that may reach no server at all loses nothing by steering, and is worth no warning.
    has_helped: bool = False


class Detours:
    def __init__(self) -> None:
        self._by_client: dict[str, _Detour] = {}
        self._proofs = 0
        self._all_until = -math.inf

    def steering_failed(self, client: str, now: float) -> None:
        detour = self._by_client.get(client) or _Detour(_SHORTEST / 2, now)
        if now >= detour.until:
            detour.length = min(2 * detour.length, _LONGEST)
            detour.until = now + detour.length
        put_newest(self._by_client, client, detour, _MOST_CLIENTS)

    def steering_worked(self, client: str) -> None:
        self._by_client.pop(client, None)
        self._proofs = 0

    def kube_proxy_worked(self, client: str) -> None:
        if detour := self._by_client.get(client):
            detour.has_helped = True

    def kube_proxy_did_better(self, now: float) -> None:
        """A steered SYN left this node and got no answer, and its repeat by way of kube-proxy got one."""
        self._proofs += 1
        if self._proofs >= _PROOFS_OF_FAILURE:
            self._all_until = now + _LONGEST

    def end_all(self, now: float) -> None:
        """Steering has changed, and so may work for everyone now."""
        self._all_until = -math.inf
        for detour in self._by_client.values():
            detour.until = min(detour.until, now)

    def is_for_everyone(self, now: float) -> bool:
        return now < self._all_until

    def clients(self, now: float) -> list[str]:
        return [client for client, detour in self._by_client.items() if now < detour.until]

    def lasting(self, now: float) -> list[str]:
        """The clients that can reach some server, but again and again not the one that we choose."""
        detours = ((client, self._by_client[client]) for client in self.clients(now))
        return [client for client, detour in detours if detour.has_helped and detour.length >= _LASTING]
