"""Says who the client of a connection is: a pod, a process of this machine, or its systemd unit."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress

from twisted.internet.defer import Deferred, DeferredLock

from lbservice.base.clock import Clock, within
from lbservice.base.text import printable
from lbservice.base.workers import Workers, spawn
from lbservice.discovery.pod_names import PodNames
from lbservice.net.socket_owners import Ends, Owner, owners_of

# The kubelet puts a pod's uid in the name of its control group, with underscores under systemd.
_POD_UID = re.compile(r"pod([0-9a-f]{8}[0-9a-f_-]{24,28})")
_MOST_REMEMBERED = 2000
# A connection that nobody could be found for is looked up again after this long.
_RETRY_AFTER = 10.0


def name_of(ip: str, owner: Owner | None, pods: Mapping[str, str]) -> str | None:
    """``pods`` has the names of pods, by their IP addresses and by their uids."""
    if owner is None:
        return f"pod {pods[ip]}" if ip in pods else None
    if match := _POD_UID.search(owner.cgroup or ""):
        uid = match[1].replace("_", "-")
        return f"pod {pods[uid]}" if uid in pods else owner.process or f"pod with uid {uid}"
    return owner.process or (owner.cgroup and owner.cgroup.rpartition("/")[2])


class ClientNames:
    """Connections are known by their serial numbers. A page that refreshes itself asks for the same again."""

    def __init__(
        self, clock: Clock, thread: Workers, pods: PodNames, is_kubernetes: Callable[[], bool]
    ) -> None:
        self._clock, self._thread, self._pods, self._is_kubernetes = clock, thread, pods, is_kubernetes
        # Each name, or else the time at which none was found.
        self._known: dict[int, str | float] = {}
        self._looking = DeferredLock()

    async def of(self, connections: Mapping[int, Ends], patience: float) -> dict[int, str]:
        """The names that can be learnt in that time. A slower search goes on, for the next to ask."""
        with suppress(TimeoutError):
            await within(self._clock, patience, self._begin_search(connections))
        return {serial: name for serial in connections if isinstance(name := self._known.get(serial), str)}

    async def _begin_search(self, connections: Mapping[int, Ends]) -> None:
        """Cancelling this gives up its place in the queue, but does not end a search that has begun."""

        async def search() -> None:
            try:
                await self._search(connections)
            finally:
                self._looking.release()

        await self._looking.acquire()
        finished: Deferred[None] = Deferred()
        spawn(search()).chainDeferred(finished)
        await finished

    async def _search(self, connections: Mapping[int, Ends]) -> None:
        now = self._clock.seconds()
        sought = {serial: ends for serial, ends in connections.items() if self._is_due(serial, now)}
        if not sought:
            return
        owners = await self._thread.run(owners_of, sought.values())
        self._remember(sought, owners, {})
        may_be_pods = len(owners) < len(sought) or any(
            _POD_UID.search(o.cgroup or "") for o in owners.values()
        )
        if may_be_pods and self._is_kubernetes():
            self._remember(sought, owners, await self._pods.by_ip_and_uid())

    def _is_due(self, serial: int, now: float) -> bool:
        known = self._known.get(serial)
        return known is None or (not isinstance(known, str) and now >= known + _RETRY_AFTER)

    def _remember(
        self, found: Mapping[int, Ends], owners: Mapping[Ends, Owner], pods: Mapping[str, str]
    ) -> None:
        now = self._clock.seconds()
        for serial, ends in found.items():
            name = name_of(ends.client.host, owners.get(ends), pods)
            self._known[serial] = printable(name, 400) if name else now
        self._known = dict(list(self._known.items())[-_MOST_REMEMBERED:])
