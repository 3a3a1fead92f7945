"""What the pools of a process have in common."""

import time
from dataclasses import dataclass, field

from lbservice.base.clock import Reactor, StallDetector, WallClock
from lbservice.base.workers import Workers
from lbservice.net.poller import Poller
from lbservice.net.resolver import Resolver
from lbservice.proxy.capacity import Descriptors
from lbservice.proxy.ports import Ports
from lbservice.proxy.relay import Relay
from lbservice.reporting.digest import Digest
from lbservice.store.history import History
from lbservice.store.store import Store


class CpuTime:
    """Of this process, and of those that handed over to it."""

    _earlier = 0.0

    @property
    def seconds(self) -> float:
        return self._earlier + time.process_time()

    @seconds.setter
    def seconds(self, total: float) -> None:
        self._earlier = total - time.process_time()


@dataclass(slots=True)
class ProcessResources:
    reactor: Reactor
    node: str
    wall: WallClock
    stalls: StallDetector
    descriptors: Descriptors
    relay: Relay
    poller: Poller
    resolver: Resolver
    files: Workers
    lookups: Workers
    store: Store
    history: History
    ports: Ports = field(default_factory=Ports)
    cpu: CpuTime = field(default_factory=CpuTime)
    digest: Digest = field(init=False)

    def __post_init__(self) -> None:
        self.digest = Digest(self.reactor, self.history)
