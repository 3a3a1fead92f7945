"""Who may come in: the limits on a pool's clients, and the descriptors that they hold."""

from collections import Counter
from collections.abc import Iterable

from lbservice.proxy.capacity import Descriptors

_NO_DESCRIPTORS = "the limit on open files is reached; raise it (LimitNOFILE, ulimit -n)"


class Gate:
    """Each gate has a reserve of descriptors that no other can take. A client comes with two."""

    def __init__(self, descriptors: Descriptors) -> None:
        self._descriptors = descriptors
        self._account = descriptors.open_account()
        self._most: int | None = None
        self._most_each: int | None = None
        self._clients = 0
        # By IP address, and only while there is a limit for each.
        self._held: Counter[str] = Counter()

    def set_limits(self, most: int | None, most_each: int | None, present: Iterable[str]) -> None:
        """``present`` has the IP address of each client that is in. A lower limit closes none of them."""
        if (most_each is None) != (self._most_each is None):
            self._held = Counter(present if most_each else ())
        self._most, self._most_each = most, most_each

    def close(self) -> None:
        self._descriptors.close_account(self._account)

    def enter(self, ip: str, was_admitted: bool = False) -> str | None:
        """Counts the client in, or says why not. No limit turns away one that an earlier process admitted."""
        descriptors = self._descriptors
        if not was_admitted:
            if self._most_each is not None and self._held[ip] >= self._most_each:
                return f"max_connections_per_client ({self._most_each}) is reached"
            if self._most is not None and self._clients >= self._most:
                return f"max_connections ({self._most}) is reached"
            if descriptors.free < descriptors.plenty and descriptors.room_for(self._account) < 2:
                return _NO_DESCRIPTORS
        self._clients += 1
        self._account.used += 2
        descriptors.free -= 2
        if self._most_each is not None:
            self._held[ip] += 1
        return None

    def leave(self, ip: str) -> None:
        self._clients -= 1
        self._account.used -= 2
        self._descriptors.free += 2
        if self._most_each is not None:
            self._held[ip] -= 1
            if not self._held[ip]:
                del self._held[ip]

    @property
    def has_spare_descriptor(self) -> bool:
        return self._descriptors.room_for(self._account) > 0

    def take_descriptors(self, count: int) -> None:
        """For a client's further dials. A negative count gives them back."""
        self._account.used += count
        self._descriptors.free -= count
