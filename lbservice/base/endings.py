"""The ways in which a connection can end. Each connection ends in exactly one of them."""

from enum import StrEnum


class ConnectionEnding(StrEnum):
    # Its peers were done with it, or its client vanished, or it was silent for too long.
    FINISHED = "finished"
    # We closed it, and a working server existed for its client to go to.
    MOVED = "moved"
    # A failing server ended it, or we closed it with no working server to go to, or we crashed.
    LOST = "lost"
    # Its client waited, and left before any server had answered.
    GAVE_UP = "gave_up"
    # It got no server, or met a limit.
    REFUSED = "refused"
    # We closed it because we stopped running its pool.
    STOPPED = "stopped"


# The reason of the give-ups that no server caused. It is stored, so it must not be reworded.
WHILE_STALLED = "lbservice was stalled"
