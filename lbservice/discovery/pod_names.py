"""The names of this node's pods. They are asked of the API server only when someone lists connections."""

import math
from contextlib import suppress
from urllib.parse import urlencode

import msgspec
from msgspec import Struct
from twisted.internet.defer import DeferredLock

from lbservice.base.outcome import Fault
from lbservice.discovery.asker import Asker
from lbservice.discovery.sources import SourceContext
from lbservice.net.http import HttpClient

_FRESH_FOR = 10.0
# A kubelet may list its node's pods, but other credentials often may not, and each refusal is audited.
_ASK_AGAIN_AFTER_REFUSAL = 600.0
_LARGEST_LIST = 8 * 1024 * 1024


class _Metadata(Struct):
    name: str
    namespace: str
    uid: str


class _Spec(Struct, rename="camel"):
    host_network: bool = False


class _PodIp(Struct):
    ip: str


class _Status(Struct, rename={"ips": "podIPs"}):
    phase: str = ""
    ips: list[_PodIp] = []


class _Pod(Struct):
    metadata: _Metadata
    spec: _Spec
    status: _Status

    @property
    def own_ips(self) -> list[str]:
        """A pod that has ended still shows its addresses, though another may have been given them."""
        is_running = self.status.phase not in ("Succeeded", "Failed")
        return [entry.ip for entry in self.status.ips] if is_running and not self.spec.host_network else []


class _PodList(Struct):
    items: list[_Pod]


class PodNames:
    def __init__(self, context: SourceContext, node: str) -> None:
        self._clock, self._asker = context.clock, Asker(context.clock, context.servers)
        # Version 0 is answered from the API server's cache, and spares etcd.
        query = urlencode({"fieldSelector": f"spec.nodeName={node}", "resourceVersion": 0})
        self._path = f"/api/v1/pods?{query}"
        self._names: dict[str, str] = {}
        self._fresh_until = -math.inf
        self._asking = DeferredLock()

    async def by_ip_and_uid(self) -> dict[str, str]:
        """Each pod's ``namespace/name``. Empty if the API server does not tell."""
        async with self._asking:
            if self._clock.seconds() >= self._fresh_until:
                self._names, self._fresh_until = {}, self._clock.seconds() + _FRESH_FOR
                try:
                    with suppress(Fault, msgspec.DecodeError):
                        await self._asker.first_answer(self._ask)
                finally:
                    self._asker.close()
            return self._names

    async def _ask(self, client: HttpClient) -> None:
        response = await client.fetch("GET", self._path, _LARGEST_LIST)
        if response.status in (401, 403):
            self._fresh_until = self._clock.seconds() + _ASK_AGAIN_AFTER_REFUSAL
        elif response.status == 200:
            self._names = {
                key: f"{pod.metadata.namespace}/{pod.metadata.name}"
                for pod in msgspec.json.decode(response.body, type=_PodList).items
                for key in (pod.metadata.uid, *pod.own_ips)
            }
