"""What a relay is: the part that moves bytes between two connected sockets."""

from enum import Enum
from typing import Protocol, runtime_checkable

from msgspec import Struct

from lbservice.net.sockets import Socket, means_dead_peer


class Ending(Enum):
    FINISHED = "both sides finished"
    SERVER_FINISHED = "both sides finished, the server first"
    CLIENT_RESET = "the client reset it"
    SERVER_RESET = "the server reset it"
    CLIENT_DEAD = "the client stopped answering"
    SERVER_DEAD = "the server stopped answering"
    BUG = "lbservice met an unexpected error; its log has the traceback"

    @staticmethod
    def of(error: OSError | None, on_client: bool) -> "Ending":
        if error is not None and means_dead_peer(error):
            return Ending.CLIENT_DEAD if on_client else Ending.SERVER_DEAD
        return Ending.CLIENT_RESET if on_client else Ending.SERVER_RESET


# When a receiver has held a stream back, what is read next may have waited in either kernel for minutes, and
# comes even from a frozen sender. A stream that flows freely for this long has caught up with its sender.
CATCHING_UP = 1.0
NO_BYTES = memoryview(b"")


class Flow:
    """The bytes that went one way, over all of a server's connections.

    ``last`` is when the sender last showed that it lives, so it leaves out streams that are catching up.
    """

    __slots__ = ("bytes", "last")

    def __init__(self) -> None:
        self.bytes = 0
        self.last = float("-inf")


class Stream(Protocol):
    @property
    def bytes_from_client(self) -> int: ...
    @property
    def bytes_from_server(self) -> int: ...
    @property
    def last_active(self) -> float: ...
    # When each side's last bytes came: minus infinity for none, and infinity while some wait to be passed on.
    @property
    def last_from_client(self) -> float: ...
    @property
    def last_from_server(self) -> float: ...
    @property
    def half_closed(self) -> bool: ...
    @property
    def server_finished(self) -> bool: ...

    def disown(self) -> None:
        """Never call the owner again."""

    def reset(self) -> None:
        """Reset both sides, unless it has ended already. The owner is not called."""


class StreamOwner(Protocol):
    def ended(self, ending: Ending) -> None:
        """Called once, after both sockets are closed."""

    def left_unanswered(self, asked_at: float) -> None:
        """The client has closed or reset. It last sent bytes at that time, and the server has sent none."""


class Relay(Protocol):
    def join(
        self,
        client: Socket,
        server: Socket,
        from_client: Flow,
        from_server: Flow,
        owner: StreamOwner,
        sent: int = 0,
    ) -> Stream:
        """Take over both sockets. The owner is called only later.

        A half-close is passed on as one, and a reset as a reset. After an OSError the caller still owns them.
        ``sent`` counts the client's bytes that the server has had already.
        """


class EndState(Struct, gc=False, omit_defaults=True):
    """Where one socket of a stream stands. It goes in the parcel as it is, so a new field needs a default."""

    fd: int
    received: int
    last_active: float
    at_eof: bool = False
    # Read from this end, and not yet written to the other.
    unsent: memoryview = NO_BYTES
    # It is not read until the other has room, even if nothing is unsent.
    is_held_back: bool = False


@runtime_checkable
class TransferableRelay(Protocol):
    """A relay whose streams can be handed to another process."""

    # Descriptors that may be set to reset on closing, and that another process may hold too. The relay ends
    # their connections explicitly, where closing would not do.
    guarded: set[int]

    def export(self, stream: Stream) -> tuple[EndState, EndState]:
        """The client's end and the server's. The stream can carry on."""

    def resume(
        self,
        client: tuple[Socket, Flow, EndState],
        server: tuple[Socket, Flow, EndState],
        owner: StreamOwner,
    ) -> Stream:
        """As ``join``, for a stream that carries on where an exported one left off."""
