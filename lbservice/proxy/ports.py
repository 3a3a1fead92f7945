"""The listening ports: the pools', which a reload may add, remove or move, and the web sites'.

Closing a port resets the clients that it has yet to accept. So when 0.0.0.0:7445 replaces 127.0.0.1:7445, or
the reverse, the new port is bound beside the old. At ``switch_over`` it starts to listen, and the old one is
retired: it gets no new client, serves those that it has, and is closed a little later.
"""

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from lbservice.base.address import Address, is_wildcard
from lbservice.base.clock import Reactor
from lbservice.base.errors import BadInput
from lbservice.base.log import Log
from lbservice.base.text import describe_os_error
from lbservice.config.load import overlap
from lbservice.config.settings import PoolSettings
from lbservice.net.poller import Poller
from lbservice.net.sockets import Socket, reset
from lbservice.proxy.factory import ProxyFactory
from lbservice.proxy.listener import (
    Listener,
    bind,
    bound_address,
    give_to,
    listen,
    listen_with_transports,
    prepare,
    stop_new_handshakes,
)

# A handshake whose packets are lost is tried again after 1, 3 and 7 s.
_RETIREMENT = 10.0
# For a port that goes on getting new clients, perhaps at addresses that the settings no longer name.
_SHORT_RETIREMENT = 1.0

_log = Log()


class _Key(NamedTuple):
    address: Address
    # Port 0 is a different port for each pool or site that asks for it.
    owner: str


@dataclass(slots=True)
class _Port:
    sock: socket.socket
    listener: Listener | None = None
    from_systemd: bool = False
    # It is bound beside another, and does not listen yet.
    is_waiting: bool = False
    is_retired: bool = False
    replaced_by_site: str | None = None

    def stop_accepting(self) -> None:
        if self.listener is not None:
            self.listener.stop()
            self.listener = None

    def overlaps(self, address: Address) -> bool:
        """systemd binds a bare port as ``[::]``, and takes IPv4 clients on it too."""
        own = bound_address(self.sock)
        takes_ipv4 = own.host == "::" and not self.sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        return overlap(own, address) or (takes_ipv4 and own.port == address.port)


def _key(address: Address, owner: str) -> _Key:
    return _Key(address, "" if address.port else owner)


def _keys(pools: Mapping[str, PoolSettings]) -> set[_Key]:
    return {_key(address, pool.name) for pool in pools.values() for address in pool.listen}


class Ports:
    def __init__(self, from_systemd: Iterable[socket.socket] = ()) -> None:
        self._ports: dict[_Key, _Port] = {}
        self._factories: dict[Address, ProxyFactory] = {}
        self._sites: dict[str, _Port] = {}
        self._site_keys: dict[str, _Key] = {}
        self._start_site: dict[str, Callable[[socket.socket], Listener]] = {}
        self._pauses = 0
        for sock in from_systemd:
            prepare(sock)
            self._ports[_key(bound_address(sock), "")] = _Port(sock, from_systemd=True)

    # Handover

    def export(self) -> list[tuple[int, Address, str, bool]]:
        """Each port's descriptor, and then the rest of the arguments for ``adopt``."""
        ports = self._ports | {key: self._sites[site] for site, key in self._site_keys.items()}
        return [
            (port.sock.fileno(), *key, port.from_systemd)
            for key, port in ports.items()
            if not port.is_waiting
        ]

    def adopt(self, sock: socket.socket, address: Address, owner: str, from_systemd: bool) -> None:
        """Call it before binding. If the settings have no use for the port, ``keep_only`` closes it."""
        prepare(sock)
        port = _Port(sock, from_systemd=from_systemd)
        if self._ports.setdefault(_Key(address, owner), port) is not port:
            sock.close()

    def give_to(self, uid: int) -> None:
        """Before the process becomes that user, who could bind nothing beside another's ports."""
        for port in (*self._ports.values(), *self._sites.values()):
            if not port.from_systemd:
                give_to(port.sock, uid)

    # The pools

    @property
    def unused(self) -> list[Address]:
        return [key.address for key, port in self._ports.items() if port.from_systemd and not port.listener]

    def addresses_of(self, pool: PoolSettings) -> list[Address]:
        return [a if a.port else bound_address(self._ports[_key(a, pool.name)].sock) for a in pool.listen]

    def bind_new(self, pools: Mapping[str, PoolSettings]) -> None:
        """Bind all that are missing, or none."""
        bound: dict[_Key, _Port] = {}
        try:
            for pool in pools.values():
                for address in pool.listen:
                    key = _key(address, pool.name)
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
            self._factories[address] = factory
            for key, port in self._ports.items():
                if key == _key(address, pool.name) or (port.from_systemd and port.overlaps(address)):
                    port.stop_accepting()
                    port.listener = Listener(
                        poller, port.sock, self._route if port.from_systemd else on_client
                    )

    def keep_only(self, pools: Mapping[str, PoolSettings]) -> None:
        wanted = _keys(pools)
        self._factories = {
            k.address: self._factories[k.address] for k in wanted if k.address in self._factories
        }
        for key, port in list(self._ports.items()):
            is_replaced_by_site = not port.from_systemd and self._site_at(port)
            if key not in wanted and not any(map(port.overlaps, self._factories)) and not is_replaced_by_site:
                self._close(key)

    def switch_over(self, pools: Mapping[str, PoolSettings], reactor: Reactor, poller: Poller) -> None:
        """After ``keep_only``, and only in the process that is in charge: it cannot be undone."""
        for port in (*self._ports.values(), *self._sites.values()):
            if port.is_waiting:
                self._listen(port)
        for key in self._ports.keys() - _keys(pools):
            if not (self._ports[key].from_systemd or self._ports[key].is_retired):
                self._retire(self._ports.pop(key), reactor, poller)

    def _listen(self, port: _Port) -> None:
        address = bound_address(port.sock)
        try:
            listen(port.sock, self._overlapping(address))
            port.is_waiting = False
        except OSError as error:
            port.stop_accepting()
            _log.error(f"Cannot listen on {address}: {describe_os_error(error)}; a reload tries again")

    def _retire(self, port: _Port, reactor: Reactor, poller: Poller) -> None:
        # No settings have this key, so neither a reload nor a successor takes it for a working port.
        key = _Key(bound_address(port.sock), f"retired {os.fstat(port.sock.fileno()).st_ino}")
        self._ports[key], port.is_retired = port, True
        port.stop_accepting()
        if any(map(port.overlaps, self._factories)):
            port.listener = Listener(poller, port.sock, self._route)
        else:
            port.replaced_by_site = self._site_at(port)
            self._resume_sites()
        delay = _RETIREMENT if stop_new_handshakes(port.sock) else _SHORT_RETIREMENT
        reactor.callLater(delay, lambda: self._close(key) if key in self._ports else None)

    def _site_at(self, port: _Port) -> str | None:
        return next((site for site, key in self._site_keys.items() if port.overlaps(key.address)), None)

    def try_binding(self, address: Address, setting: str) -> None:
        """Raises if the next process could not listen there."""
        if not any(port.overlaps(address) for port in (*self._ports.values(), *self._sites.values())):
            bind(address, setting).close()

    def _held_by_systemd(self, address: Address) -> list[str]:
        return [
            k.address.host for k, port in self._ports.items() if port.from_systemd and port.overlaps(address)
        ]

    def _route(self, sock: Socket, peer: Any) -> None:
        """For a port that may be wider or narrower than ``listen``, which alone says who is served."""
        host, port = sock.getsockname()[:2]
        plain = host.removeprefix("::ffff:")
        for wanted in (plain, "::" if ":" in plain else "0.0.0.0", "::"):
            if factory := self._factories.get(Address(wanted, port)):
                factory.buildProtocol((peer[0].removeprefix("::ffff:"), peer[1])).makeConnection(sock)
                return
        reset(sock)

    # The sites

    def bind_site(self, address: Address, setting: str, site: str) -> Address:
        """Returns the address with its real port. Clients wait in the backlog until ``serve_site``."""
        key = self._site_keys[site] = _key(address, f"{site} site")
        if site not in self._sites:
            self._sites[site] = self._ports.pop(key) if key in self._ports else self._bind(address, setting)
        return bound_address(self._sites[site].sock)

    def serve_site(self, site: str, reactor: Reactor, factory: Any) -> None:
        self._start_site[site] = lambda sock: listen_with_transports(reactor, sock, factory)
        self._resume_sites()

    def stop_sites(self) -> None:
        self._pauses += 1
        for site in self._sites:
            for port in self._ports_of(site):
                port.stop_accepting()

    @contextmanager
    def sites_paused(self) -> Iterator[None]:
        self.stop_sites()
        try:
            yield
        finally:
            self._pauses -= 1
            self._resume_sites()

    def _resume_sites(self) -> None:
        if not self._pauses:
            for site, start in self._start_site.items():
                for port in self._ports_of(site):
                    if not port.listener and not port.is_waiting:
                        port.listener = start(port.sock)

    def _ports_of(self, site: str) -> list[_Port]:
        return [self._sites[site], *(port for port in self._ports.values() if port.replaced_by_site == site)]

    def _bind(self, address: Address, setting: str, freebind: bool = False) -> _Port:
        beside = self._overlapping(address)
        return _Port(bind(address, setting, freebind, beside), is_waiting=bool(beside))

    def _overlapping(self, address: Address) -> list[socket.socket]:
        return [port.sock for port in self._ports.values() if not port.is_waiting and port.overlaps(address)]

    def _close(self, key: _Key) -> None:
        self._ports[key].stop_accepting()
        # systemd holds its own copy, so the address could not be bound again if it came back.
        if not self._ports[key].from_systemd:
            self._ports.pop(key).sock.close()
