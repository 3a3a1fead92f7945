"""The part of a parcel that is not sockets. It is decoded apart, so a flaw in it costs no connection."""

import msgspec

from lbservice.handover.counters import export_counters, of_pool
from lbservice.handover.manifest import ExportedPool
from lbservice.handover.records import ExportedProxy
from lbservice.registry.transfer import STATE_VERSION, ExportedPolicy, Serials, export_policy, restore_policy
from lbservice.service.pool import Pool


def export_pool(pool: Pool, clients: ExportedProxy) -> ExportedPool:
    return ExportedPool(
        clients,
        state=msgspec.msgpack.encode(export_policy(pool.registry)),
        state_version=STATE_VERSION,
        trends=pool.trends.export(),
        counters=export_counters(of_pool(pool)),
    )


def restore_pool(pool: Pool, exported: ExportedPool, now: float) -> None:
    restore_policy(pool.registry, _read_state(pool, exported), serials_of(exported.proxy), now)
    pool.trends.restore(exported.trends)


def _read_state(pool: Pool, exported: ExportedPool) -> ExportedPolicy | None:
    if exported.state_version != STATE_VERSION:
        pool.log.info(
            "The servers are checked afresh, since the other release keeps their states in another form"
        )
        return None
    try:
        return msgspec.msgpack.decode(exported.state, type=ExportedPolicy)
    except msgspec.DecodeError as error:
        pool.log.warning(
            f"The servers are checked afresh, since their states in the parcel cannot be read: {error}"
        )
        return None


def serials_of(clients: ExportedProxy) -> Serials:
    return {
        traffic.server.address: [connection.serial for connection in traffic.connections]
        for traffic in clients.traffic
        if traffic.connections
    }
