"""What a parcel says about itself. Releases read each other's, so a new field needs a default."""

from msgspec import Struct

from lbservice.handover.records import ExportedPort, ExportedProxy


class ExportedPool(Struct):
    """All but the sockets is left encoded, for ``policy`` to read."""

    proxy: ExportedProxy
    # The registry's state. A process that has another ``state_version`` does not read it.
    state: bytes = b""
    state_version: int = 0
    trends: bytes = b""
    counters: bytes = b""


class Manifest(Struct):
    release: str
    ports: list[ExportedPort] = []
    pools: dict[str, ExportedPool] = {}
    store: bytes | None = None
    counters: bytes = b""
    # The descriptors' numbers, in the order in which they are sent. Packing fills it in.
    order: list[int] = []

    def descriptors(self) -> list[int]:
        numbers = [port.fd for port in self.ports]
        for pool in self.pools.values():
            numbers += pool.proxy.descriptors()
        return numbers

    @property
    def clients(self) -> int:
        return sum(pool.proxy.clients for pool in self.pools.values())
