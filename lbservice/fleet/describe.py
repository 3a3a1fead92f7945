"""Makes a node's report from its pool's snapshot."""

from collections.abc import Container

from lbservice.base.address import Address
from lbservice.base.text import printable
from lbservice.fleet.report import (
    FORMAT,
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
    """A text that is too long is cut after a sentence if it can be, and otherwise after a word."""
    # Escapes lengthen a text, so it is measured after them.
    text = printable(text, 2 * limit)
    if len(text) <= limit:
        return text
    room = text[: limit - len("...")]
    end = room.rfind(". ") + 1
    if end < limit // 2:
        end = room.rfind(" ")
    return f"{room[:end]} ..." if end >= limit // 2 else f"{room}..."


def describe(
    pool: PoolSnapshot,
    follows: str,
    heard: int,
    home: Address | None,
    failback: FailbackReport | None,
    unproven: Container[str] = (),
) -> Report:
    # If they do not all fit, those that a wait depends on stay.
    servers = sorted(pool.servers, key=lambda s: (not s.drain, not s.connections, not s.good))[:MOST_SERVERS]
    warnings = [*pool.warnings, *(f"{s.address}: {warning}" for s in servers for warning in s.warnings)]
    return Report(
        version=pool.version,
        follows=follows,
        heard=heard,
        status=pool.status.value,
        servers=tuple(_server(server, unproven) for server in sorted(servers, key=lambda s: s.address)),
        summary=bounded(pool.summary),
        discovers=pool.discovery is not None,
        home=str(home) if home else None,
        warnings=tuple(map(bounded, warnings[:MOST_WARNINGS])),
        incident=_incident(pool),
        failback=failback,
        format=FORMAT,
        pods=pool.pods.state.value if pool.pods else "",
    )


def has_let_go(server: ServerSnapshot) -> bool:
    """Whether the node has no connection to the server, but for those that a roll leaves open."""
    return server.connections <= server.left_busy


def _server(server: ServerSnapshot, unproven: Container[str]) -> ServerReport:
    drain, check = server.drain, server.last_check
    step = ""
    if drain and drain.fleet:
        step = Step.SET_ASIDE if drain.set_aside else Step.DONE if has_let_go(server) else Step.WORKING
    return ServerReport(
        address=server.address,
        state=server.state or "",
        connections=server.connections,
        listed=server.listed,
        good=server.good,
        failing=server.failing,
        # Counting the next one keeps a report the same while short connections come and go.
        used=bool(server.connections) or server.takes_new,
        drained_locally=bool(drain and drain.local),
        fleet_drain=step,
        cause=bounded(check.detail, 150) if check and not check.ok else "",
        missing=server.missing,
        unproven=server.good and server.address in unproven,
        left_busy=server.left_busy,
    )


def _incident(pool: PoolSnapshot) -> IncidentReport | None:
    if (incident := pool.last_incident) is None:
        return None
    ended = None if incident.ended is None else round(incident.ended)
    return IncidentReport(round(incident.began), ended, bounded(incident.summary))
