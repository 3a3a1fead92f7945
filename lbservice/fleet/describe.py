"""Makes a node's report from its pool's snapshot."""

from lbservice.base.address import Address
from lbservice.base.text import printable
from lbservice.fleet.report import (
    MOST_SERVERS,
    MOST_WARNINGS,
    FailbackReport,
    IncidentReport,
    Report,
    ServerReport,
    Step,
)
from lbservice.reporting.snapshot import PoolSnapshot, ServerSnapshot


def bounded(text: str, limit: int = 400) -> str:
    # Escapes lengthen a text, so it is cut again after them.
    return printable(printable(text, limit), limit)


def describe(
    pool: PoolSnapshot, follows: str, heard: int, home: Address | None, failback: FailbackReport | None
) -> Report:
    # If they do not all fit, those that a wait depends on stay.
    servers = sorted(pool.servers, key=lambda s: (not s.drain, not s.connections, not s.good))[:MOST_SERVERS]
    warnings = [*pool.warnings, *(f"{s.address}: {warning}" for s in servers for warning in s.warnings)]
    return Report(
        version=pool.version,
        follows=follows,
        heard=heard,
        status=pool.status.value,
        servers=tuple(_server(pool, server) for server in sorted(servers, key=lambda s: s.address)),
        summary=bounded(pool.summary),
        discovers=pool.discovery is not None,
        home=str(home) if home else None,
        warnings=tuple(map(bounded, warnings[:MOST_WARNINGS])),
        incident=_incident(pool),
        failback=failback,
    )


def _server(pool: PoolSnapshot, server: ServerSnapshot) -> ServerReport:
    drain, check = server.drain, server.last_check
    step = ""
    if drain and drain.fleet:
        step = Step.SET_ASIDE if drain.set_aside else Step.WORKING if server.connections else Step.DONE
    return ServerReport(
        address=server.address,
        state=server.state or "",
        connections=server.connections,
        listed=server.listed,
        good=server.good,
        failing=server.failing,
        used=bool(server.connections) or _awaits_connections(pool, server),
        drained_locally=bool(drain and drain.local),
        fleet_drain=step,
        cause=bounded(check.detail, 150) if check and not check.ok else "",
    )


def _awaits_connections(pool: PoolSnapshot, server: ServerSnapshot) -> bool:
    """Counting these as used keeps a report the same while short connections come and go."""
    return server.good if pool.policy == "spread" else server.address == pool.next.address


def _incident(pool: PoolSnapshot) -> IncidentReport | None:
    if (incident := pool.last_incident) is None:
        return None
    ended = None if incident.ended is None else round(incident.ended)
    return IncidentReport(round(incident.began), ended, bounded(incident.summary))
