"""Finds the pool for a client, by the address that the client dialled.

A pool's own port needs none of this. A port that systemd passed, or one that is being retired, may be wider
or narrower than the pools' ``listen`` settings, which alone say who is served.
"""

from typing import Any

from lbservice.base.address import Address
from lbservice.net.sockets import Socket, reset
from lbservice.proxy.factory import ProxyFactory


class Routes:
    def __init__(self) -> None:
        # By the listening address, as the settings give it.
        self.factories: dict[Address, ProxyFactory] = {}

    def on_client(self, sock: Socket, peer: Any) -> None:
        """The most exact address wins. A client that dialled no pool's address is reset."""
        host, port = sock.getsockname()[:2]
        plain = host.removeprefix("::ffff:")
        for wanted in (plain, "::" if ":" in plain else "0.0.0.0", "::"):
            if factory := self.factories.get(Address(wanted, port)):
                factory.buildProtocol((peer[0].removeprefix("::ffff:"), peer[1])).makeConnection(sock)
                return
        reset(sock)
