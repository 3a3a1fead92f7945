"""What the connections of one pool share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from lbservice.base.address import Address
from lbservice.base.clock import Clock, StallDetector
from lbservice.net.dial import Dial
from lbservice.net.poller import Poller
from lbservice.net.sockets import USUAL_DEAD_PEER_TIMEOUT, Socket, peek
from lbservice.proxy.bugs import log_bug
from lbservice.proxy.endings import Endings
from lbservice.proxy.hello import SERVER_HELLO_HEAD, is_server_hello
from lbservice.proxy.pacing import ResendBudget, WaitingRoom
from lbservice.proxy.relay import Relay
from lbservice.proxy.stats import DialStats
from lbservice.proxy.tallies import Tallies
from lbservice.registry import Registry


@dataclass(frozen=True, slots=True)
class Limits:
    connect_timeout: float = 5.0
    half_close_timeout: float = 300.0
    idle_timeout: float | None = None
    dead_peer_timeout: float = USUAL_DEAD_PEER_TIMEOUT
    max_connections: int | None = None
    max_connections_per_client: int | None = None
    proxy_protocol: int | None = None
    race_handshakes: bool = True


class HelloWatcher(Protocol):
    """Wants to know which servers answer a client's TLS hello with their own."""

    def is_news(self, server: Address) -> bool: ...
    def note_hello_from(self, server: Address) -> None: ...


@dataclass(slots=True)
class ProxyContext:
    clock: Clock
    registry: Registry
    dial: Dial
    poller: Poller
    relay: Relay
    stalls: StallDetector
    # Takes the cause, and the client's IP address.
    on_refusal: Callable[[str, str], None]
    # Called while an unexpected exception is being handled.
    on_bug: Callable[[], None] = log_bug
    limits: Limits = field(default_factory=Limits)
    # Until then a client waits for a pool that has no server to offer yet, since one is about to be known.
    patient_until: float = float("-inf")
    hello_watcher: HelloWatcher | None = None
    stats: DialStats = field(default_factory=DialStats)
    resends: ResendBudget = field(default_factory=ResendBudget)
    tallies: Tallies = field(init=False)
    endings: Endings = field(init=False)
    waiting_room: WaitingRoom = field(init=False)

    def __post_init__(self) -> None:
        self.tallies = Tallies(self.clock, self.registry)
        self.endings = Endings(self.clock, self.registry, self.tallies)
        self.waiting_room = WaitingRoom(self.clock, lambda: self.registry.version)

    def watches_hello_from(self, server: Address) -> bool:
        return self.hello_watcher is not None and self.hello_watcher.is_news(server)

    def note_answer_to_hello(self, server: Address, sock: Socket) -> None:
        """The answer, if one has come, is still unread in ``sock``."""
        if self.hello_watcher is not None and self.hello_watcher.is_news(server):
            answer = peek(sock, SERVER_HELLO_HEAD)
            if isinstance(answer, bytes) and is_server_hello(answer):
                self.hello_watcher.note_hello_from(server)

    def count_refusal(self, kind: str, cause: str, client: str) -> None:
        self.endings.refused(kind, cause)
        self.on_refusal(cause, client)
