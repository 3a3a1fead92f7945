"""The pools' listening ports, which a reload may add, remove or move between pools."""

import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.config.load import overlap
from lbservice.config.settings import PoolSettings
from lbservice.net.poller import Poller
from lbservice.proxy.factory import ProxyFactory
from lbservice.proxy.listener import Listener, bind, bound_address, prepare


class _Key(NamedTuple):
    address: Address
    # Port 0 is a different port for each pool that asks for it.
    pool: str


@dataclass(slots=True)
class _Port:
    sock: socket.socket
    listener: Listener | None = None
    from_systemd: bool = False

    def stop_accepting(self) -> None:
        if self.listener is not None:
            self.listener.stop()
            self.listener = None


def _key(address: Address, pool: str) -> _Key:
    return _Key(address, "" if address.port else pool)


def _keys(pools: Mapping[str, PoolSettings]) -> set[_Key]:
    return {_key(address, pool.name) for pool in pools.values() for address in pool.listen}


class Ports:
    def __init__(self, from_systemd: Iterable[socket.socket] = ()) -> None:
        self._ports: dict[_Key, _Port] = {}
        for sock in from_systemd:
            prepare(sock)
            self._ports[_key(bound_address(sock), "")] = _Port(sock, from_systemd=True)

    def take(self, address: Address, setting: str) -> socket.socket:
        """A socket that is the caller's for good: systemd's if it passed one, else a new one."""
        port = self._ports.pop(_key(address, ""), None)
        return port.sock if port else bind(address, setting)

    @property
    def unused(self) -> list[Address]:
        return [key.address for key, port in self._ports.items() if port.listener is None]

    def addresses_of(self, pool: PoolSettings) -> list[Address]:
        return [bound_address(self._ports[_key(address, pool.name)].sock) for address in pool.listen]

    def bind_new(self, pools: Mapping[str, PoolSettings]) -> None:
        """Bind all that are missing, or none."""
        bound: dict[_Key, _Port] = {}
        try:
            for pool in pools.values():
                for address in pool.listen:
                    if (key := _key(address, pool.name)) not in self._ports:
                        bound[key] = _Port(bind(address, pool.label("listen"), pool.freebind))
        except BadInput:
            for port in bound.values():
                port.sock.close()
            raise
        self._ports.update(bound)

    def make_way_for(self, pools: Mapping[str, PoolSettings]) -> bool:
        """Close ports that would block their own replacement, as 127.0.0.1:7445 does 0.0.0.0:7445."""
        new, unwanted = _keys(pools) - self._ports.keys(), self._ports.keys() - _keys(pools)
        blocking = [key for key in unwanted if any(overlap(key.address, other.address) for other in new)]
        self._close(blocking)
        return bool(blocking)

    def serve(self, pool: PoolSettings, factory: ProxyFactory, poller: Poller) -> None:
        for address in pool.listen:
            port = self._ports[_key(address, pool.name)]
            port.stop_accepting()
            port.listener = Listener(
                poller, port.sock, lambda sock, peer: factory.buildProtocol(peer).makeConnection(sock)
            )

    def keep_only(self, pools: Mapping[str, PoolSettings]) -> None:
        self._close(self._ports.keys() - _keys(pools))

    def _close(self, keys: Iterable[_Key]) -> None:
        for key in keys:
            self._ports[key].stop_accepting()
            # systemd holds its own copy, so the address could not be bound again if it came back.
            if not self._ports[key].from_systemd:
                self._ports.pop(key).sock.close()
