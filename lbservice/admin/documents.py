"""The JSON forms of pools, servers and events."""

from collections.abc import Sequence
from typing import Any

from lbservice.admin import explain
from lbservice.base.address import Address
from lbservice.base.text import rfc3339
from lbservice.discovery.follower import Health
from lbservice.registry.events import Kind
from lbservice.registry.server import Server
from lbservice.service.pool import Pool
from lbservice.store.records import Record

Document = dict[str, Any]


def _time(pool: Pool, monotonic: float) -> str:
    return rfc3339(pool.shared.wall.at(monotonic))


def pool_document(pool: Pool, process_warnings: Sequence[str]) -> Document:
    registry, now = pool.registry, pool.shared.reactor.seconds()
    address, why = explain.next_connection(registry, now)
    return {
        "name": pool.name,
        "node": pool.shared.node,
        "listen": [str(listener) for listener in pool.listening],
        "policy": registry.rules.policy,
        "default": str(registry.default) if registry.default else None,
        "status": registry.status,
        "since": _time(pool, registry.status_since),
        "summary": explain.condition(registry, now),
        "next": {"address": str(address) if address else None, "reason": why},
        "warnings": [*explain.pool_warnings(pool), *process_warnings],
        "sources": [_source_document(pool, source.health) for source in pool.sources],
        "absent_drains": [
            str(address) for address in registry.drains.local if address not in registry.servers
        ],
        "servers": [server_document(pool, server) for server in registry.servers.values()],
    }


def _source_document(pool: Pool, health: Health) -> Document:
    error = health.last_error
    return {
        "name": health.name,
        "ok": health.last_success is not None and not health.failing,
        "detail": health.detail,
        "last_success": None if health.last_success is None else _time(pool, health.last_success),
        "last_error": error and {"time": _time(pool, error[0]), "detail": error[1]},
    }


def _drain_document(pool: Pool, address: Address) -> Document | None:
    drains = pool.registry.drains
    drain = drains.shown(address)
    if drain is None:
        return None
    return {
        "since": _time(pool, drain.since),
        "deadline": _time(pool, drain.deadline),
        "over": drain.over,
        "reason": drain.reason,
        "actor": drain.actor,
        "fleet": address in drains.fleet,
        "set_aside": drains.in_force(address) is None,
    }


def server_document(pool: Pool, server: Server) -> Document:
    check, expiry = server.last_check, server.certificate_expiry
    return {
        "address": str(server.address),
        "state": server.state.name,
        "since": _time(pool, server.since),
        "good": server.good,
        "listed": server.listed,
        "default": server.is_default,
        "source": pool.membership.origin(server.address, server.listed),
        "connections": server.connections,
        "warnings": explain.server_warnings(pool, server),
        "drain": _drain_document(pool, server.address),
        "last_check": check
        and {
            "time": _time(pool, check.ended),
            "ok": check.ok,
            "latency": round(check.ended - check.began, 6),
            "detail": check.detail,
        },
        "certificate_expiry": None if expiry is None else rfc3339(expiry),
    }


def changed_server_document(pool: Pool, address: Address) -> Document:
    """A change can concern a server that is gone: its drain outlasts it, or it is forgotten once empty."""
    if server := pool.registry.servers.get(address):
        return server_document(pool, server)
    return {
        "address": str(address),
        **dict.fromkeys(("state", "since", "last_check", "certificate_expiry")),
        **dict.fromkeys(("good", "listed", "default"), False),
        "source": "removed",
        "connections": 0,
        "warnings": [],
        "drain": _drain_document(pool, address),
    }


def event_document(record: Record) -> Document:
    document: Document = {
        "id": record.id,
        "time": rfc3339(record.time),
        "pool": record.pool,
        "server": record.server,
        "kind": record.kind,
        "reason": record.reason,
        "detail": record.detail,
    }
    if record.kind == Kind.TRANSITION:
        document.update({"from": record.previous, "to": record.state})
    if record.closed is not None:
        document["count"] = record.closed
    if record.actor:
        document["actor"] = record.actor
    return document
