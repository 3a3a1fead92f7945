"""The share of the process's descriptors that clients may use."""

import resource
from contextlib import suppress

# For the admin site's connections, the relay's pipes, the store, logs and lookups.
_RESERVED = 256
# Second opinions and overdue checks each hold one.
_FOR_EACH_SERVER = 6
_WANTED = 1 << 20


def raise_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = _WANTED if hard == resource.RLIM_INFINITY else hard
    # macOS calls the hard limit infinite, yet may refuse more than 10240.
    for wanted in (ceiling, 10240):
        if soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft


class Descriptors:
    """Clients are refused when ``free`` runs out, so that checks and the admin site never do."""

    __slots__ = ("_limit", "_servers", "_share", "free")

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._share = self.free = 0
        self._servers: dict[str, int] = {}
        self.reserve("", 0)

    def reserve(self, pool: str, servers: int) -> None:
        """Hold back what the checks of this pool's servers need."""
        self._servers[pool] = servers
        if not servers:
            del self._servers[pool]
        share = self._limit - min(
            _RESERVED + _FOR_EACH_SERVER * sum(self._servers.values()), self._limit // 2
        )
        self.free += share - self._share
        self._share = share
