"""One listening port, and the key by which a reload or the next process finds it."""

import socket
from dataclasses import dataclass
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.config.load import overlap
from lbservice.proxy.listener import Listener, bound_address


class PortKey(NamedTuple):
    address: Address
    # Port 0 is a different port for each pool or site that asks for it.
    owner: str


@dataclass(slots=True)
class Port:
    sock: socket.socket
    listener: Listener | None = None
    from_systemd: bool = False
    # It is bound beside another, and does not listen yet.
    is_waiting: bool = False
    # Another has replaced it, and it only serves the clients that it has yet to accept.
    is_retired: bool = False

    def stop_accepting(self) -> None:
        if self.listener is not None:
            self.listener.stop()
            self.listener = None

    def overlaps(self, address: Address) -> bool:
        """systemd binds a bare port as ``[::]``, and takes IPv4 clients on it too."""
        own = bound_address(self.sock)
        takes_ipv4 = own.host == "::" and not self.sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        return overlap(own, address) or (takes_ipv4 and own.port == address.port)


def key_of(address: Address, owner: str) -> PortKey:
    return PortKey(address, "" if address.port else owner)
