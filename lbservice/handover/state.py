"""What a handover carries besides the ports: the store's memory, each pool's registry, and its clients."""

from functools import partial

import msgspec

from lbservice.base.address import Address
from lbservice.base.errors import Unavailable
from lbservice.base.log import Log
from lbservice.base.text import describe_os_error
from lbservice.handover.clients import adopt_connections, export_clients, take_charge_of_clients
from lbservice.handover.counters import add_counters, export_counters, of_pool, of_process
from lbservice.handover.manifest import ExportedPool, Manifest
from lbservice.handover.parcel import BadParcel, Parcel
from lbservice.handover.policy import export_pool, restore_pool
from lbservice.proxy.relay import TransferableRelay
from lbservice.registry import Event, Kind
from lbservice.reporting.build import VERSION
from lbservice.reporting.narration import log_event
from lbservice.service.balancer import Balancer
from lbservice.service.pool import Pool
from lbservice.store.recorder import Handover


def export(balancer: Balancer) -> Manifest:
    """True until the reactor's next turn. The process can carry on as if nothing had happened."""
    pools = {}
    for name, pool in balancer.pools.items():
        # In this order, since each reports to the next what it had put off.
        clients = export_clients(pool.factory, partial(_is_bridged, pool))
        pool.bookkeeper.save()
        pools[name] = export_pool(pool, clients)
    counters = export_counters(of_process(balancer.shared))
    return Manifest(VERSION, pools=pools, store=balancer.shared.store.export(), counters=counters)


def _is_bridged(pool: Pool, server: Address) -> bool:
    proxy = pool.credentials.proxy
    return proxy is not None and proxy.tls is not None and proxy.applies_to(server)


def restore(balancer: Balancer, parcel: Parcel) -> None:
    """Starts the balancer from a parcel. It moves no byte, so the old process may still carry on instead."""
    manifest, relay = parcel.manifest, balancer.shared.relay
    inherited = {}
    if isinstance(relay, TransferableRelay):
        relay.guarded.update(parcel.descriptors.values())
        wanted = balancer.configuration.settings.pools
        inherited = {name: exported for name, exported in manifest.pools.items() if name in wanted}
    try:
        if manifest.store is not None:
            balancer.shared.store.restore(manifest.store)
    except msgspec.DecodeError as error:
        raise BadParcel(f"the parcel is damaged: {error}") from None
    for name, exported in inherited.items():
        handover = Handover(f"from {manifest.release} to {VERSION}", exported.proxy.clients_kept)
        pool = balancer.pools[name] = Pool(balancer.shared, name, handover)
        restore_pool(pool, exported, balancer.shared.reactor.seconds())
    balancer.start()
    add_counters(of_process(balancer.shared), manifest.counters)
    try:
        for name, exported in inherited.items():
            add_counters(of_pool(balancer.pools[name]), exported.counters)
            adopt_connections(balancer.pools[name].factory, exported.proxy, parcel.take)
    except OSError as error:
        raise Unavailable(f"the parcel's sockets cannot be used: {describe_os_error(error)}") from None


def finish_restoring(balancer: Balancer, parcel: Parcel) -> int:
    """Once this process is in charge. Returns how many connections it has kept."""
    kept = 0
    for name, exported in parcel.manifest.pools.items():
        if name not in balancer.pools:
            _record_closing(balancer, name, exported, "the new settings removed its pool")
        elif not isinstance(balancer.shared.relay, TransferableRelay):
            _record_closing(balancer, name, exported, "the plain relay cannot take connections over")
        else:
            take_charge_of_clients(balancer.pools[name].factory, exported.proxy, parcel.take)
            kept += exported.proxy.clients_kept
    # The sockets that are left were set to reset on closing, before they were packed.
    parcel.close()
    return kept


def _record_closing(balancer: Balancer, pool: str, exported: ExportedPool, detail: str) -> None:
    now = balancer.shared.reactor.seconds()
    for traffic in exported.proxy.traffic:
        if count := len(traffic.connections):
            event = Event(now, traffic.server.name, Kind.CLOSED, "stop", detail, None, False, count=count)
            log_event(Log(pool), pool, event)
            balancer.shared.history.add(pool, event)
