"""Puts a pool's events on record, with the facts that only the running pool can see.

Incidents are worked out from the history alone, so whatever they say must be written down here.
"""

from collections.abc import Callable
from dataclasses import replace

from lbservice.base.address import Address, ResolvedAddress
from lbservice.base.clock import Clock
from lbservice.base.log import Log
from lbservice.base.outcome import Outcome
from lbservice.base.text import span
from lbservice.base.whereabouts import Whereabouts
from lbservice.registry import FAILED, GOOD_STATES, RECOVERING, STANDBY, Event, Kind, Registry, Row, Server
from lbservice.reporting.trends import Trends
from lbservice.store.recorder import Recorder
from lbservice.store.records import NoteKind, ReachKind

_OPENINGS = {
    Whereabouts.MISSING: "Server {} is missing",
    Whereabouts.FOUND: "Server {} is no longer missing",
    Whereabouts.REPLACED: "Server {} has been replaced",
    Whereabouts.FORGOTTEN: "Forgetting server {}",
}

_STALL_WORTH_TELLING = 1.0


def _fault_among_addresses(row: Row) -> Outcome | None:
    """How the server fails, or one of the addresses that its name has now."""
    return next((s.trouble.cause for s in row.servers if s.failing and s.trouble and not s.outdated), None)


class Witness:
    """``is_awaited`` says whether discovery has dropped a server, and the pool still counts on it.

    ``is_retired`` says whether one that is still listed has been given a successor, and is about to leave.
    """

    def __init__(
        self,
        clock: Clock,
        log: Log,
        registry: Registry,
        trends: Trends,
        recorder: Recorder,
        is_awaited: Callable[[Address], bool],
        is_retired: Callable[[Address], bool] = lambda _: False,
    ) -> None:
        self._clock = clock
        self._log = log
        self._registry = registry
        self._trends = trends
        self._recorder = recorder
        self._is_awaited, self._is_retired = is_awaited, is_retired
        # The addresses of names that were failing at the last review.
        self._failing_addresses: set[ResolvedAddress] = set()
        self._is_cut_off = False
        # The servers that could take a client at the last review, and when the pool last lost one.
        self._usable: set[Address] = set()
        self._last_loss = clock.seconds()

    def note_event(self, event: Event) -> None:
        address, moved = event.server, event.kind is Kind.TRANSITION
        if address is None:
            self._recorder.note_event(event)
            return
        row, other_result = self._registry.rows.get(address), None
        has_fallen = event.kind is Kind.OUTAGE or (moved and event.state is FAILED)
        if has_fallen:
            other_result = self._trends.of(address).passed_at
            self._last_loss = max(self._last_loss, event.began or event.at)
        elif event.kind is Kind.RETURN or (event.previous is RECOVERING and event.state in GOOD_STATES):
            other_result = self._trends.of(address).failed_at
        expected = bool(row and (row.listed or row.is_default)) or self._is_awaited(address)
        fault = _fault_among_addresses(row) if row else None
        if has_fallen and (fault is None or self._is_retired(address)):
            # What has failed has left DNS already.
            expected = False
        if event.kind is Kind.RETURN:
            event = replace(event, cause=event.cause or fault)
        if event.kind is Kind.REMOVED and not (row and row.best.failing):
            # If it was recovering from an outage, no later event would end that.
            expected = False
        self._recorder.note_event(
            event,
            drained=bool(self._registry.drains.in_force(address)),
            other_result=other_result,
            expected=expected,
        )

    def note_whereabouts(self, address: Address, kind: Whereabouts, why: str, actor: str | None) -> None:
        line = f"{_OPENINGS[kind].format(address)} ({why}{f'; by {actor}' if actor else ''})"
        log = self._log.warning if kind is Whereabouts.MISSING else self._log.info
        log(line, server=str(address), kind=kind, reason=why, actor=actor)
        row = self._registry.rows.get(address)
        failed_at = self._trends.of(address).failed_at if kind is Whereabouts.FOUND else None
        self._recorder.note(
            str(address), kind, why, other_result=failed_at, state=row and row.state.name, actor=actor
        )

    def note_stall(self, seconds: float) -> None:
        if seconds >= _STALL_WORTH_TELLING:
            why = f"lbservice did not run for {span(seconds)}"
            self._log.warning(f"Stalled: {why}; it was frozen, or starved of CPU", kind=NoteKind.STALL)
            self._recorder.note("", NoteKind.STALL, why, seconds=round(seconds, 3))

    def note_drill(self, address: Address, seconds: float, actor: str) -> None:
        """Only the record is told, so that the real detection runs. Raises NotFound."""
        state, why = self._registry.find(address).state.name, f"it is to look hung for {span(seconds)}"
        self._log.info(f"Drilling server {address} ({why}; by {actor})", server=str(address), actor=actor)
        self._recorder.note(str(address), NoteKind.DRILL, why, seconds=seconds, state=state, actor=actor)

    def review(self) -> None:
        """Call it when the registry has changed."""
        wanted = [server for server in self._registry.servers.values() if server.wanted]
        self._review_addresses(wanted)
        self._review_reach(wanted)

    def _review_addresses(self, wanted: list[Server]) -> None:
        """Records when a name's failing address leaves DNS, since no check will ever find it back."""
        earlier = self._failing_addresses
        self._failing_addresses = {
            s.address for s in wanted if s.failing and isinstance(s.address, ResolvedAddress)
        }
        for address in earlier.difference(server.address for server in wanted):
            row = self._registry.rows.get(address.named)
            # If the whole name was down, its outage goes on until its new address is good.
            if (
                row
                and row.wanted
                and row.state in (*GOOD_STATES, STANDBY)
                and not _fault_among_addresses(row)
            ):
                why = f"its failing address {address.ip} has left DNS"
                self._recorder.note(str(address), NoteKind.LEFT_DNS, why, state=row.state.name)

    def _review_reach(self, wanted: list[Server]) -> None:
        """Records when no server works, and when one does again."""
        usable = {server.address for server in wanted if not server.drained}
        # One that has just joined does not begin a cut-off, and does not end one until it has passed.
        working = {
            s.address
            for s in wanted
            if (s.slow and s.dialable) or (s.is_passing if self._is_cut_off else not s.failing)
        }
        if not working.isdisjoint(self._usable - usable) or self._usable - {s.address for s in wanted}:
            self._last_loss = self._clock.seconds()
        self._usable = usable
        is_cut_off = bool(wanted or self._is_cut_off) and usable.isdisjoint(working)
        if is_cut_off and not self._is_cut_off:
            why = "only drained servers work" if working else "no server works"
            self._recorder.note("", ReachKind.CUT_OFF, why, began=self._last_loss, drained=bool(working))
        elif self._is_cut_off and not is_cut_off:
            self._last_loss = self._clock.seconds()
            self._recorder.note("", ReachKind.RESTORED, "a server works again")
        self._is_cut_off = is_cut_off
