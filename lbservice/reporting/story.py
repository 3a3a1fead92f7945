"""Tells an incident in a few sentences that can be pasted into a post-mortem."""

from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, datetime

from lbservice.base.outcome import Outcome
from lbservice.base.text import plural, printable, span
from lbservice.registry.events import Kind, Reason
from lbservice.registry.states import State
from lbservice.reporting.incidents import Ending, Failure, Incident
from lbservice.reporting.snapshot import IncidentSnapshot, Time
from lbservice.store.records import Record

_VERBS: dict[str | None, str] = {
    Outcome.TIMEOUT: "hung",
    Outcome.REFUSED: "stopped",
    Outcome.SHUTDOWN: "began to shut down",
    Outcome.NO_SOURCE: "went out of this node's reach",
    Outcome.OWN_ADDRESS: "turned out to be this pool's own address",
}
# For a server that was never seen working, so that nobody knows when it failed.
_FOUND: dict[str | None, str] = {Outcome.TIMEOUT: "did not answer", Outcome.REFUSED: "refused connections"}
_MOST_NAMED = 3


def tell(incident: Incident) -> IncidentSnapshot:
    counts, ended = incident.counts, incident.ended
    sentences = [_what_happened(incident), _connections(incident), *_how_it_ended(incident)]
    return IncidentSnapshot(
        id=incident.id,
        began=Time(incident.began),
        ended=None if ended is None else Time(ended),
        servers=tuple({**incident.failures, **incident.stumbled}),
        summary=" ".join(f"{sentence}." for sentence in sentences if sentence),
        closed=counts[Kind.CLOSED] + counts[Reason.AUTOMATIC_FAILBACK],
        lost=counts[Kind.LOST],
        rescued=counts[Kind.RESCUED],
        refused=counts[Kind.REFUSED],
    )


def _at(time: float, incident: Incident) -> str:
    moment, first = (datetime.fromtimestamp(t, UTC) for t in (time, incident.began))
    return f"at {moment:%H:%M:%S}" + ("" if moment.date() == first.date() else f" on {moment:%Y-%m-%d}")


def _names(servers: Collection[str]) -> str:
    if len(servers) > _MOST_NAMED:
        return plural(len(servers), "server")
    *others, last = servers
    return f"{', '.join(others)} and {last}" if others else last


def _verb(record: Record) -> str:
    if record.kind == Kind.OUTAGE and record.state != State.STANDBY.name:
        return f"failed on one of its addresses ({printable(record.detail, 120)})"
    verbs = _VERBS | _FOUND if record.previous == State.UNCHECKED.name else _VERBS
    return verbs.get(record.cause) or f"failed ({printable(record.detail, 120)})"


def _course(failure: Failure, incident: Incident) -> str:
    first, *later = failure.causes
    course = f"{_verb(first)} {_at(first.began or first.time, incident)}"
    course += "".join(f", then {_verb(record)} {_at(record.time, incident)}" for record in later)
    return course + (f", and failed {failure.times} times in all" if failure.times > 1 else "")


def _what_happened(incident: Incident) -> str:
    began = _at(incident.began, incident)
    if not incident.failures:
        if not incident.stumbled:
            return f"Clients were first refused {began}"
        did = (
            "dropped connections" if incident.counts[Kind.LOST] else "answered new connections late or never"
        )
        return f"{_names(incident.stumbled)} {did} {began}, without failing the checks"
    alike: dict[str, list[str]] = defaultdict(list)
    for server, failure in incident.failures.items():
        alike[_course(failure, incident)].append(server)
    clauses = [f"{_names(servers)} {course}" for course, servers in list(alike.items())[:_MOST_NAMED]]
    if rest := sum(map(len, list(alike.values())[_MOST_NAMED:])):
        clauses.append(f"{plural(rest, 'more server')} failed after that")
    return "; ".join(clauses)


def _were(count: int, noun: str = "") -> str:
    return f"{plural(count, noun) if noun else f'{count:,}'} {'was' if count == 1 else 'were'}"


def _connections(incident: Incident) -> str:
    counts, clauses = incident.counts, []
    if moved := counts[Kind.CLOSED]:
        where = f"moved to {_names(incident.targets)}" if incident.targets else "moved off"
        clauses.append(f"{plural(moved, 'connection')} {where} in {span(incident.moved_at - incident.began)}")
    if rescued := counts[Kind.RESCUED]:
        clauses.append(f"{_were(rescued, 'new one' if clauses else 'new connection')} rescued")
    if refused := counts[Kind.REFUSED]:
        clauses.append(f"{_were(refused, 'client')} refused ({printable(incident.refusal, 120)})")
    if lost := counts[Kind.LOST]:
        clauses.append(f"{_were(lost, '' if moved else 'open connection')} lost")
    # The first release recorded no causes, and did not count what was lost either.
    elif all(failure.causes[0].cause for failure in incident.failures.values()):
        yet = "" if incident.ended else " so far"
        fate = "lost" if counts[Reason.AUTOMATIC_FAILBACK] else "moved or lost"
        clauses.append("none was lost" if moved or rescued else f"no open connection was {fate}{yet}")
    sentence = ", ".join(clauses)
    return sentence[:1].upper() + sentence[1:]


def _how_it_ended(incident: Incident) -> list[str]:
    sentences = []
    by_ending: dict[Ending | None, dict[str, float]] = defaultdict(dict)
    for server, failure in incident.failures.items():
        by_ending[failure.ending][server] = failure.ended
    for ending, servers in by_ending.items():
        one, everyone = len(servers) == 1, len(servers) == len(incident.failures)
        who = ("It" if one else "They") if everyone else _names(servers)
        was, when = "was" if one else "were", _at(max(servers.values()), incident)
        sentences.append(
            {
                None: f"{who} {'is' if one else 'are'} not back yet",
                Ending.BACK: f"{who} {was if one else 'were all'} back {when}",
                Ending.REMOVED: f"{who} left the pool {when}",
                Ending.INTERRUPTED: f"{who} {was} not back when the checks were interrupted {when}",
            }[ending]
        )
    if returned := incident.counts[Reason.AUTOMATIC_FAILBACK]:
        sentences.append(f"{plural(returned, 'connection')} moved back from the fallback")
    if incident.stampede:
        sentences.append("The pool spread new connections, to avoid a stampede")
    return sentences
