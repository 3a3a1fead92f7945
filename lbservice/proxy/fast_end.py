"""What the fast relay knows of each socket."""

import math
import select
from collections.abc import Callable

from lbservice.net.sockets import Socket
from lbservice.proxy.relay import Flow, StreamOwner

READING = select.EPOLLIN | select.EPOLLRDHUP


class End:
    """One socket of a stream. The client's end also stands for the stream."""

    __slots__ = (
        "_close",
        "at_eof",
        "bulk",
        "caught_up_at",
        "fd",
        "flow",
        "held",
        "interest",
        "is_client",
        "last",
        "most_unsent",
        "owner",
        "peer",
        "received",
        "sock",
    )
    peer: "End"
    owner: StreamOwner | None

    def __init__(
        self, close: "Callable[[End, None], None]", sock: Socket, flow: Flow, is_client: bool, now: float
    ) -> None:
        self._close = close
        self.sock = sock
        self.fd = sock.fileno()
        self.flow = flow
        self.is_client = is_client
        self.last = now
        self.received = self.most_unsent = 0
        self.interest = READING
        self.at_eof = self.bulk = False
        # Zero, unless the peer has held this end back.
        self.caught_up_at = 0.0
        # Read from this end, and not yet taken by the peer. If it is empty, this end only waits for room.
        self.held: memoryview | None = None

    @property
    def bytes_from_client(self) -> int:
        return self.received

    @property
    def bytes_from_server(self) -> int:
        return self.peer.received

    @property
    def last_active(self) -> float:
        return max(self.last, self.peer.last)

    @property
    def last_from_client(self) -> float:
        return self._last_byte()

    @property
    def last_from_server(self) -> float:
        return self.peer._last_byte()

    def _last_byte(self) -> float:
        if self.held is not None:
            return math.inf
        return self.last if self.received else -math.inf

    @property
    def half_closed(self) -> bool:
        return self.at_eof or self.peer.at_eof

    @property
    def server_finished(self) -> bool:
        return self.peer.at_eof

    def disown(self) -> None:
        self.owner = None

    def reset(self) -> None:
        if self.fd >= 0:
            self._close(self, None)
