"""Which results of checks and dials count, and when they move a server to another state."""

from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.registry.health import Check, Phase
from lbservice.registry.roster import Roster
from lbservice.registry.server import Server
from lbservice.registry.states import STANDBY, Trigger

LACKS_CREDENTIALS = (
    "the check lacks credentials, so it cannot tell whether the server is ready; "
    "give it a client certificate or a token"
)
# One of these fails a listed server, without waiting for ``fall`` of them.
_DECISIVE = (Outcome.SHUTDOWN, Outcome.OWN_ADDRESS)


def count_check(roster: Roster, server: Server, finding: Finding, began: float, now: float) -> bool | None:
    """Whether the check counted as a pass, as a failure, or (None) as nothing."""
    health, outcome = server.health, finding.outcome
    if outcome is Outcome.LOCAL:
        server.check_warning = f"the last check did not count: {finding.detail}"
        return None
    ok = outcome is Outcome.PASSED or (outcome is Outcome.UNAUTHORIZED and server.state is not STANDBY)
    if ok and began <= health.dial_failed_at:
        return None
    health.last_check = Check(began, now, ok, finding.detail)
    server.check_warning = LACKS_CREDENTIALS if outcome is Outcome.UNAUTHORIZED else finding.warning
    server.certificate_expiry = finding.certificate_expiry or server.certificate_expiry
    (_count_pass if ok else _count_failure)(roster, server, finding, began, now)
    return ok


def _count_pass(roster: Roster, server: Server, finding: Finding, began: float, now: float) -> None:
    server.health.note_pass(now, roster.rules)
    if roster.move(server, Trigger.PASSED, now, "successful health check", finding.detail):
        server.health.recovered_at = began
    if server.health.phase is Phase.PASSING:
        roster.move(server, Trigger.ROSE, now, "successful health check", finding.detail)


def _count_failure(roster: Roster, server: Server, finding: Finding, began: float, now: float) -> None:
    outcome = finding.outcome
    trouble = server.health.note_failure(began, outcome, finding.detail)
    trouble.failed_checks += 1
    trouble.timeouts_in_a_row = trouble.timeouts_in_a_row + 1 if outcome is Outcome.TIMEOUT else 0
    if outcome is Outcome.SHUTDOWN and trouble.shutdown_announced_at is None:
        trouble.shutdown_announced_at = now
    if trouble.failed_checks >= roster.rules.fall or (outcome in _DECISIVE and server.state is not STANDBY):
        server.health.fall(now)
        roster.move(server, Trigger.FELL, now, "failed health check", finding.detail)


def count_failed_dial(roster: Roster, server: Server, fault: Fault, began: float, now: float) -> None:
    health = server.health
    if fault.outcome is Outcome.LOCAL or began < health.recovered_at:
        return
    health.dial_failed_at = now
    health.note_failure(now, fault.outcome, fault.detail)
    if roster.move(server, Trigger.FELL, now, "failed dial", fault.detail):
        health.fall(now)
