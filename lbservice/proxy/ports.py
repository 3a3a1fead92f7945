"""Which ports are bound. A reload or a handover may add, remove or move them.

Closing a port resets the clients that it has yet to accept. So when 0.0.0.0:7445 replaces 127.0.0.1:7445, or
the reverse, the new port is bound beside the old. At ``switch_over`` it starts to listen, and the old one is
retired: it gets no new client, serves those that it has, and is closed a little later.
"""

import os
import socket
from collections.abc import Iterable, Mapping
from typing import Any

from lbservice.base.address import Address, is_wildcard
from lbservice.base.clock import Reactor
from lbservice.base.errors import BadInput
from lbservice.base.log import Log
from lbservice.base.text import describe_os_error
from lbservice.config.settings import PoolSettings
from lbservice.net.poller import Poller
from lbservice.net.sockets import Socket
from lbservice.proxy.factory import ProxyFactory
from lbservice.proxy.listener import (
    Listener,
    bind,
    bound_address,
    give_to,
    listen,
    prepare,
    stop_new_handshakes,
)
from lbservice.proxy.port import Port, PortKey, key_of
from lbservice.proxy.routes import Routes
from lbservice.proxy.site_ports import SitePorts

# A handshake whose packets are lost is tried again after 1, 3 and 7 s.
_RETIREMENT = 10.0
# For a port that goes on getting new clients, perhaps at addresses that the settings no longer name.
_SHORT_RETIREMENT = 1.0

_log = Log()


def _keys(pools: Mapping[str, PoolSettings]) -> set[PortKey]:
    return {key_of(address, pool.name) for pool in pools.values() for address in pool.listen}


class Ports:
    def __init__(self, from_systemd: Iterable[socket.socket] = ()) -> None:
        # All but those that the sites have taken.
        self._ports: dict[PortKey, Port] = {}
        self._routes = Routes()
        self.sites = SitePorts()
        for sock in from_systemd:
            prepare(sock)
            self._ports[key_of(bound_address(sock), "")] = Port(sock, from_systemd=True)

    # Handover

    def export(self) -> list[tuple[int, Address, str, bool]]:
        """Each port's descriptor, and then the rest of the arguments for ``adopt``."""
        ports = self._ports | self.sites.by_key
        return [
            (port.sock.fileno(), *key, port.from_systemd)
            for key, port in ports.items()
            if not port.is_waiting
        ]

    def adopt(self, sock: socket.socket, address: Address, owner: str, from_systemd: bool) -> None:
        """Call it before binding. If the settings have no use for the port, ``keep_only`` closes it."""
        prepare(sock)
        port = Port(sock, from_systemd=from_systemd)
        if self._ports.setdefault(PortKey(address, owner), port) is not port:
            sock.close()

    def give_to(self, uid: int) -> None:
        """Before the process becomes that user, who could bind nothing beside another's ports."""
        for port in self._every_port():
            if not port.from_systemd:
                give_to(port.sock, uid)

    # The pools

    @property
    def unused(self) -> list[Address]:
        return [key.address for key, port in self._ports.items() if port.from_systemd and not port.listener]

    def addresses_of(self, pool: PoolSettings) -> list[Address]:
        return [a if a.port else bound_address(self._ports[key_of(a, pool.name)].sock) for a in pool.listen]

    def bind_new(self, pools: Mapping[str, PoolSettings]) -> None:
        """Bind all that are missing, or none."""
        bound: dict[PortKey, Port] = {}
        try:
            for pool in pools.values():
                for address in pool.listen:
                    key = key_of(address, pool.name)
                    if key not in self._ports and not any(map(is_wildcard, self._held_by_systemd(address))):
                        bound[key] = self._bind(address, pool.label("listen"), pool.freebind)
        except BadInput:
            for port in bound.values():
                port.sock.close()
            raise
        self._ports.update(bound)

    def serve(self, pool: PoolSettings, factory: ProxyFactory, poller: Poller) -> None:
        def on_client(sock: Socket, peer: Any) -> None:
            factory.buildProtocol(peer).makeConnection(sock)

        for address in pool.listen:
            self._routes.factories[address] = factory
            for key, port in self._ports.items():
                if key == key_of(address, pool.name) or (port.from_systemd and port.overlaps(address)):
                    port.stop_accepting()
                    port.listener = Listener(
                        poller, port.sock, self._routes.on_client if port.from_systemd else on_client
                    )

    def keep_only(self, pools: Mapping[str, PoolSettings]) -> None:
        wanted = _keys(pools)
        listened = {key.address for key in wanted}
        self._routes.factories = {a: f for a, f in self._routes.factories.items() if a in listened}
        for key, port in list(self._ports.items()):
            is_replaced_by_site = not port.from_systemd and self.sites.replaces(port)
            if key not in wanted and not self._has_route(port) and not is_replaced_by_site:
                self._close(key)

    def switch_over(self, pools: Mapping[str, PoolSettings], reactor: Reactor, poller: Poller) -> None:
        """After ``keep_only``, and only in the process that is in charge: it cannot be undone."""
        for port in self._every_port():
            if port.is_waiting:
                self._listen(port)
        for key in self._ports.keys() - _keys(pools):
            if not (self._ports[key].from_systemd or self._ports[key].is_retired):
                self._retire(self._ports.pop(key), reactor, poller)

    def _listen(self, port: Port) -> None:
        address = bound_address(port.sock)
        try:
            listen(port.sock, self._overlapping(address))
            port.is_waiting = False
        except OSError as error:
            port.stop_accepting()
            _log.error(f"Cannot listen on {address}: {describe_os_error(error)}; a reload tries again")

    def _retire(self, port: Port, reactor: Reactor, poller: Poller) -> None:
        # No settings have this key, so neither a reload nor a successor takes it for a working port.
        key = PortKey(bound_address(port.sock), f"retired {os.fstat(port.sock.fileno()).st_ino}")
        self._ports[key], port.is_retired = port, True
        port.stop_accepting()
        if self._has_route(port):
            port.listener = Listener(poller, port.sock, self._routes.on_client)
        else:
            self.sites.serve_retired(port)
        delay = _RETIREMENT if stop_new_handshakes(port.sock) else _SHORT_RETIREMENT
        reactor.callLater(delay, lambda: self._close(key) if key in self._ports else None)

    def _has_route(self, port: Port) -> bool:
        return any(map(port.overlaps, self._routes.factories))

    def try_binding(self, address: Address, setting: str) -> None:
        """Raises if the next process could not listen there."""
        if not any(port.overlaps(address) for port in self._every_port()):
            bind(address, setting).close()

    def _held_by_systemd(self, address: Address) -> list[str]:
        return [
            k.address.host for k, port in self._ports.items() if port.from_systemd and port.overlaps(address)
        ]

    # The sites

    def bind_site(self, address: Address, setting: str, site: str) -> Address:
        """Returns the address with its real port. Clients wait in the backlog until ``sites.serve``."""
        if site not in self.sites:
            key = key_of(address, f"{site} site")
            port = self._ports.pop(key) if key in self._ports else self._bind(address, setting)
            self.sites.add(site, key, port)
        return bound_address(self.sites[site].sock)

    # Both

    def _every_port(self) -> list[Port]:
        return [*self._ports.values(), *self.sites.by_key.values()]

    def _bind(self, address: Address, setting: str, freebind: bool = False) -> Port:
        beside = self._overlapping(address)
        return Port(bind(address, setting, freebind, beside), is_waiting=bool(beside))

    def _overlapping(self, address: Address) -> list[socket.socket]:
        return [port.sock for port in self._ports.values() if not port.is_waiting and port.overlaps(address)]

    def _close(self, key: PortKey) -> None:
        self._ports[key].stop_accepting()
        self.sites.forget_retired(self._ports[key])
        # systemd holds its own copy, so the address could not be bound again if it came back.
        if not self._ports[key].from_systemd:
            self._ports.pop(key).sock.close()
