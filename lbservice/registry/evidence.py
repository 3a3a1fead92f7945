"""Which facts count, and what they do to a server's health, state, suspicion and hold-down."""

from dataclasses import replace

from lbservice.base.outcome import Fault, Finding, Outcome
from lbservice.base.text import span
from lbservice.registry.events import ENDED_BY_SERVER, Kind
from lbservice.registry.health import NEVER, Check, Phase, Trouble
from lbservice.registry.roster import Roster
from lbservice.registry.server import Server
from lbservice.registry.stampede import StampedeGuard, has_clients
from lbservice.registry.states import RECOVERING, STANDBY, Trigger

LACKS_CREDENTIALS = (
    "the check lacks credentials, so it cannot tell whether the server is ready; "
    "give it a client certificate or a token"
)
# One of these fails a listed server, without waiting for ``fall`` of them.
_DECISIVE = (Outcome.SHUTDOWN, Outcome.OWN_ADDRESS)
_SIGNS_OF_RESTART = (Outcome.SHUTDOWN, Outcome.REFUSED)
_PASSED = "successful health check"


class Evidence:
    def __init__(self, roster: Roster, guard: StampedeGuard) -> None:
        self._roster = roster
        self._guard = guard
        # When any server last answered a new client promptly.
        self.client_answered_at = NEVER

    # Checks

    def count_check(self, server: Server, finding: Finding, began: float, now: float) -> bool | None:
        """Whether the check counted as a pass, as a failure, or (None) as nothing."""
        health, outcome = server.health, finding.outcome
        if outcome is Outcome.LOCAL:
            server.check_warning = f"the last check did not count: {finding.detail}"
            return None
        ok = self._is_pass(server, outcome)
        if ok and (began <= health.dial_failed_at or (health.last_check and began < health.last_check.began)):
            return None
        if outcome is not Outcome.TIMEOUT:
            server.check_warning = finding.warning
        if outcome is Outcome.UNAUTHORIZED and self._another_passes(server):
            finding = replace(finding, detail=f"{finding.detail}, though another server lets it in")
        elif outcome is Outcome.UNAUTHORIZED:
            server.check_warning = finding.warning or LACKS_CREDENTIALS
        server.certificate_expiry = finding.certificate_expiry or server.certificate_expiry
        health.last_check, health.is_proven = Check(began, now, ok, finding.detail), outcome is Outcome.PASSED
        (self._count_pass if ok else self._count_failure)(server, finding, began, now)
        return ok

    def count_late_answer(self, server: Server, finding: Finding, began: float, now: float) -> None:
        """The check has failed already, by its timeout."""
        trouble = server.health.trouble
        if trouble is None or began < max(trouble.since, trouble.refuted_at):
            return
        ok, before = self._is_pass(server, finding.outcome), trouble.cause
        detail = f"{finding.detail}, but only after {span(now - began)}"
        server.health.note_late_answer(
            Check(began, now, ok, detail), Outcome.TIMEOUT if ok else finding.outcome
        )
        server.health.last_check = server.health.last_check and replace(
            server.health.last_check, detail=detail
        )
        server.check_warning = finding.warning
        self._weigh(server, trouble, before, "failed health check", now)

    def _is_pass(self, server: Server, outcome: Outcome) -> bool:
        if outcome is not Outcome.UNAUTHORIZED:
            return outcome is Outcome.PASSED
        # It shows that the process answers, and no more. A starting API server answers so to everyone.
        only_a_fallback = server.state is STANDBY and any(s.listed for s in self._roster.servers.values())
        return not (self._roster.rules.strict or only_a_fallback or self._another_passes(server))

    def _another_passes(self, server: Server) -> bool:
        others = (other for other in self._roster.servers.values() if other is not server)
        return any(other.good and other.health.is_proven for other in others)

    def _count_pass(self, server: Server, finding: Finding, began: float, now: float) -> None:
        roster, health, setbacks = self._roster, server.health, server.setbacks
        if server.failing and server.state is STANDBY:
            roster.record(Kind.RETURN, server.address, now, _PASSED, finding.detail)
        if health.trouble and not (server.failing or setbacks.is_recovering):
            setbacks.restarted = False
        health.note_pass(now, roster.rules)
        server.ended_connections = 0
        if roster.move(server, Trigger.PASSED, now, _PASSED, finding.detail):
            health.recovered_at = began
        if health.phase is Phase.PASSING and server.state is RECOVERING:
            self._rise(server, finding, now)
        if server.suspicion.is_answered_by(began, roster.rules):
            self.clear_suspicion(server, now, "a check on a new connection passed")

    def _rise(self, server: Server, finding: Finding, now: float) -> None:
        roster, setbacks = self._roster, server.setbacks
        is_fresh = setbacks.restarted or not setbacks.is_recovering
        roster.move(server, Trigger.ROSE if is_fresh else Trigger.MENDED, now, _PASSED, finding.detail)
        if setbacks.is_recovering:
            setbacks.note_recovery(now, roster.rules)
        if hold := setbacks.hold:
            detail = f"{hold.detail}, so it stays behind the steady servers for {span(hold.until - now)}"
            roster.record(Kind.HOLD_DOWN, server.address, now, hold.reason, detail)

    def _count_failure(self, server: Server, finding: Finding, began: float, now: float) -> None:
        before = server.health.trouble.cause if server.health.trouble else None
        trouble = server.health.note_failed_check(began, finding.outcome, finding.detail, self._roster.rules)
        self._weigh(server, trouble, before, "failed health check", now)

    def _weigh(self, server: Server, trouble: Trouble, before: Outcome | None, why: str, now: float) -> None:
        """After a failed check: ``before`` is the cause that stood until then."""
        decisive = trouble.cause in _DECISIVE and server.state is not STANDBY
        if server.failing and trouble.cause is not before:
            self._roster.record(Kind.CAUSE, server.address, now, why, trouble.detail, cause=trouble.cause)
        if decisive or trouble.failed_checks >= self._roster.rules.fall:
            self._fall(server, trouble, why, now)
        self._remember(server, trouble, now)

    def _fall(self, server: Server, trouble: Trouble, why: str, now: float) -> None:
        if server.failing:
            return
        roster, had_clients = self._roster, has_clients(server)
        server.health.fall(now)
        server.setbacks.note_fall(now, roster.rules)
        server.suspicion.end(now)
        facts = {"cause": trouble.cause, "began": trouble.since}
        if not roster.move(server, Trigger.FELL, now, why, trouble.detail, **facts):
            roster.record(Kind.OUTAGE, server.address, now, why, trouble.detail, **facts)
        self.count_ended_connections(server, 0, now)
        if server.listed:
            self._guard.note_fall(server, trouble, had_clients, now)

    @staticmethod
    def _remember(server: Server, trouble: Trouble, now: float) -> None:
        setbacks = server.setbacks
        setbacks.restarted |= trouble.cause in _SIGNS_OF_RESTART
        if server.failing:
            setbacks.last_failing = now
        if trouble.cause is Outcome.SHUTDOWN:
            trouble.announced_shutdown = True
            setbacks.shutdown_announced_at = setbacks.shutdown_announced_at or now

    # Clients

    def count_failed_dial(self, server: Server, fault: Fault, began: float, now: float) -> None:
        health = server.health
        if began < health.recovered_at:
            return
        if fault.outcome in (Outcome.LOCAL, Outcome.NO_SOURCE):
            # It may be over in a moment. The checks will tell whether it lasts.
            self.suspect(server, f"a client could not dial it: {fault.detail}", began, now)
            return
        before, health.dial_failed_at = health.trouble and health.trouble.cause, now
        trouble = health.note_failure(now, fault.outcome, fault.detail)
        trouble.late_pass = None
        if server.state is not STANDBY:
            # Only a slower pace than the checks' keeps a flood of dials from flooding the history.
            if server.failing and trouble.cause is not before and trouble.cause is Outcome.REFUSED:
                self._roster.record(
                    Kind.CAUSE, server.address, now, "failed dial", fault.detail, cause=fault.outcome
                )
            self._fall(server, trouble, "failed dial", now)
        self._remember(server, trouble, now)

    def count_unanswered_client(self, server: Server, began: float, now: float) -> None:
        """It may be a long poll or an upload, so one only brings a check forward."""
        suspicion, rules = server.suspicion, self._roster.rules
        if now >= suspicion.doubted_at + rules.doubt_every:
            suspicion.doubted_at = now
        suspicion.unanswered += 1
        answers_are_usual = now < self.client_answered_at + rules.suspicion_memory
        if answers_are_usual and suspicion.unanswered >= rules.unanswered_clients:
            self.suspect(server, f"it left {suspicion.unanswered} new clients unanswered", began, now)

    def count_ended_connections(self, server: Server, count: int, now: float) -> None:
        """Servers end connections all the time. Those are losses only if it fails before it next passes."""
        server.ended_connections += count
        if server.ended_connections and server.failing and (trouble := server.health.trouble):
            count, server.ended_connections = server.ended_connections, 0
            self._roster.record(
                Kind.LOST,
                server.address,
                now,
                ENDED_BY_SERVER,
                trouble.detail,
                count=count,
                cause=trouble.cause,
            )

    def suspect(self, server: Server, reason: str, began: float, now: float) -> None:
        rules, suspicion = self._roster.rules, server.suspicion
        if server.good and suspicion.arouse(reason, began, now, rules):
            detail = "it goes behind the other good servers until it passes a check on a new connection"
            if suspicion.keeps_losing:
                detail += f", and for {span(suspicion.lasts_at_least(rules))} at least, since it keeps losing"
            self._roster.record(Kind.SUSPECT, server.address, now, reason, detail)

    def clear_suspicion(self, server: Server, now: float, why: str) -> None:
        if server.suspect:
            server.suspicion.end(now)
            self._roster.record(Kind.CLEARED, server.address, now, why, "it is no longer suspect")

    def lift_hold(self, server: Server, now: float, why: str) -> None:
        if hold := server.setbacks.hold:
            server.setbacks.hold = None
            self._roster.record(Kind.CLEARED, server.address, now, why, f"its {hold.reason} is over")
