"""The pools' listening ports, which a reload may add, remove or move between pools."""

import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.config.load import overlap
from lbservice.config.settings import PoolSettings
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
    inherited: bool = False


def _key(address: Address, pool: str) -> _Key:
    return _Key(address, "" if address.port else pool)


class Ports:
    def __init__(self, inherited: Iterable[socket.socket] = ()) -> None:
        self._ports: dict[_Key, _Port] = {}
        for sock in inherited:
            prepare(sock)
            self._ports[_key(bound_address(sock), "")] = _Port(sock, inherited=True)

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

    async def make_way_for(self, pools: Mapping[str, PoolSettings]) -> bool:
        """Close ports that would block their own replacement, as 127.0.0.1:7445 does 0.0.0.0:7445."""
        wanted = {_key(address, pool.name) for pool in pools.values() for address in pool.listen}
        new = wanted - self._ports.keys()
        blocking = [k for k in self._ports.keys() - wanted if any(overlap(k.address, n.address) for n in new)]
        await self._close(blocking)
        return bool(blocking)

    def serve(
        self,
        pool: PoolSettings,
        factory: ProxyFactory,
        listen: Callable[[socket.socket, ProxyFactory], Listener],
    ) -> None:
        for address in pool.listen:
            port = self._ports[_key(address, pool.name)]
            if port.listener is None:
                port.listener = listen(port.sock, factory)
            else:
                port.listener.hand_to(factory)

    async def keep_only(self, pools: Mapping[str, PoolSettings]) -> None:
        wanted = {_key(address, pool.name) for pool in pools.values() for address in pool.listen}
        await self._close(list(self._ports.keys() - wanted))

    async def _close(self, keys: list[_Key]) -> None:
        """Every one of them has stopped accepting before this first waits."""
        stopping = []
        for key in keys:
            port = self._ports[key]
            if port.listener is not None:
                stopping.append(port.listener.stop())
                port.listener = None
            # systemd holds its own copy, so the address could not be bound again if it came back.
            if not port.inherited:
                self._ports.pop(key).sock.close()
        for stopped in stopping:
            await stopped
