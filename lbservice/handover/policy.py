"""The part of a parcel that is not sockets. It is decoded apart, so a flaw in it costs no connection."""

import msgspec

from lbservice.handover.counters import export_counters, of_pool
from lbservice.handover.manifest import ExportedPool
from lbservice.handover.records import ExportedProxy
from lbservice.registry import STATE_VERSION, Serials
from lbservice.service.pool import Pool


def export_pool(pool: Pool, clients: ExportedProxy) -> ExportedPool:
    return ExportedPool(
        clients,
        state=pool.registry.export(),
        state_version=STATE_VERSION,
        trends=pool.trends.export(),
        counters=export_counters(of_pool(pool)),
    )


def restore_pool(pool: Pool, exported: ExportedPool, now: float) -> None:
    serials = _serials_of(exported.proxy)
    if not _take_state_over(pool, exported, serials, now):
        pool.registry.take_over(None, serials, now)
        # Only now, since a drain that is set aside while its server seems to be empty loses its deadline.
        pool.restore_drains()
    pool.trends.restore(exported.trends)


def _take_state_over(pool: Pool, exported: ExportedPool, serials: Serials, now: float) -> bool:
    afresh = "The servers are checked afresh"
    if exported.state_version != STATE_VERSION:
        pool.log.info(f"{afresh}, since the other release keeps their states in another form")
        return False
    try:
        pool.registry.take_over(exported.state, serials, now)
    except msgspec.DecodeError as error:
        pool.log.warning(f"{afresh}, since their states in the parcel cannot be read: {error}")
        return False
    return True


def _serials_of(clients: ExportedProxy) -> Serials:
    return {
        traffic.server.address: [connection.serial for connection in traffic.connections]
        for traffic in clients.traffic
        if traffic.connections
    }
