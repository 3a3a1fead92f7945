"""Learns from a pool's own traffic that its servers speak TLS, for a pool that sets no check type.

A hung process still accepts connections, so only a handshake can show that it hangs. But a plaintext server
may log a stray hello, or block its sender. So the checks shake hands only after a server has answered a
client's hello with its own. The pool's other servers are then taken to be alike, until one shows otherwise.
"""

from collections.abc import Callable, Collection, Iterable

from lbservice.base.address import Address


class TlsServers:
    def __init__(self, servers: Callable[[], Collection[Address]], save: Callable[[list[str]], None]) -> None:
        """``servers`` gives the pool's servers as they are listed. ``save`` is told those that speak TLS."""
        self._servers = servers
        self._save = save
        self._speaks_tls: dict[Address, bool] = {}

    def __contains__(self, server: Address) -> bool:
        return self._speaks_tls.get(server.named, False)

    def __bool__(self) -> bool:
        return any(self._speaks_tls.values())

    def restore(self, servers: Iterable[Address]) -> None:
        """After a handover, whose clients made their handshakes through the process before."""
        self._speaks_tls = dict.fromkeys(servers, True)

    def forget_departed(self) -> None:
        servers = self._servers()
        self._speaks_tls = {
            server: is_tls for server, is_tls in self._speaks_tls.items() if server in servers
        }

    def is_news(self, server: Address) -> bool:
        """Whether a hello from this server would teach anything. It is asked for each TLS connection."""
        return server not in self or len(self._speaks_tls) < len(self._servers())

    def note_hello_from(self, server: Address) -> None:
        known = self._speaks_tls
        self._set({other: other == server.named or known.get(other, True) for other in self._servers()})

    def note_plaintext(self, server: Address) -> None:
        self._set(self._speaks_tls | {server.named: False})

    def _set(self, speaks_tls: dict[Address, bool]) -> None:
        self._speaks_tls = speaks_tls
        self._save([str(server) for server, is_tls in speaks_tls.items() if is_tls])
