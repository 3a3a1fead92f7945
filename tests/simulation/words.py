"""Holds what the balancer says to what then happens: its reasons, its countdowns and its previews.

It reads the sentences that an operator would, and judges them by the history and by its own record.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

from lbservice.registry import ACTIVE, FAILED, GOOD_STATES, PREFERRED, Kind, Reason, rehearse
from lbservice.reporting import explain, previews
from tests.simulation.auditor import HOSTS, WORKING, AuditedWorld
from tests.support.world import ADDRESSES, PLAINTEXT, E, FakeClient

_ORDERS = (Kind.DRAIN, Kind.UNDRAIN, Kind.FAILBACK, Kind.ADDED, Kind.REMOVED)
_BY_DEADLINE = (Reason.DRAIN, Reason.REMOVAL, Reason.FORCED_FAILBACK)
_UNITS = {"h": 3600, "min": 60, "s": 1}
_SPAN = r"\d+ (?:h|min|s)(?: \d+ (?:min|s))*"
_MOMENT = 1e-3


def seconds_in(words):
    return sum(int(count) * _UNITS[unit] for count, unit in re.findall(r"(\d+) (h|min|s)", words))


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


class Said(NamedTuple):
    """Of one server's connections. ``gist`` is the sentence without its countdown."""

    gist: str
    deadline: float
    streams: frozenset


class WordAuditedWorld(AuditedWorld):
    def __init__(self, *args, **kwargs):
        # What the history has said of each server.
        self._states, self._suspects, self._failed_back_to = {}, set(), None
        self._demoted_until = {}
        # The servers that have ever ended a connection.
        self._droppers = set()
        self._said, self._first_dials, self._closings = {}, [], []
        super().__init__(*args, **kwargs)

    def disturb(self):
        """What was said before a fault or an order binds nobody."""
        super().disturb()
        self._said.clear()

    def on_event(self, event):
        super().on_event(event)
        server, kind = event.server, event.kind
        if event.state is not None:
            self._states[server] = event.state
        if kind is Kind.OUTAGE or (kind is Kind.TRANSITION and event.state is FAILED):
            # That may set a drain aside. No event says so if its server has another drain, or has left.
            self._said = {a: said for a, said in self._said.items() if a not in self.may_be_set_aside}
        if kind in _ORDERS:
            self._said.clear()
        if kind is Kind.TRANSITION and event.state in GOOD_STATES and event.previous not in GOOD_STATES:
            # Connections may have been kept for want of one.
            self._said.clear()
        elif kind is Kind.FAILBACK:
            self._failed_back_to = server
        elif kind is Kind.CLOSED:
            self._closings.append(event)
            self._audit_closing(event)
        elif kind is Kind.SUSPECT:
            self._suspects.add(server)
        elif (
            (event.previous and event.state is FAILED)
            # One that is "at" an IP address says nothing of the name's other addresses.
            or (kind is Kind.OUTAGE and not event.detail.startswith("at "))
            or "no longer suspect" in event.detail
        ):
            self._suspects.discard(server)
        if lasts := re.search(rf"(?:good servers|and) for ({_SPAN})", event.detail):
            # The history rounds minutes down.
            self._demoted_until[server] = event.at + seconds_in(lasts[1]) + 60 * ("min" in lasts[1]) + 1

    # Reasons

    def on_server_closed(self, server):
        self._droppers.add(server)

    def on_connect(self, client):
        choice = self.registry.choice()
        self._expected = (
            client.sock,
            choice and choice.server.address,
            explain.why_chosen(choice, self.clock.now),
        )

    _expected = (None, None, "")

    def on_client_dial(self, connection, server):
        super().on_client_dial(connection, server)
        sock, named, why = self._expected
        if connection.sock is sock:
            self._expected = (None, None, "")
            self._first_dials.append(server)
            # A client that found no server to try may have been told of one since.
            self.expect(
                server == named, f"reason: the next client was to go to {named}, and went to {server}"
            )
            self.expect(
                self._is_true(why, server), f"reason: a client went to {server}, and it is untrue that {why}"
            )

    @property
    def _has_resolved_name(self):
        """The history speaks of the name, and so cannot show what is true of each of its addresses."""
        return any(address != address.named for address in self.registry.servers)

    def _is_true(self, why, server):
        if self._has_resolved_name:
            return True
        rivals = self.known - self.drained.keys() - {server}
        # Whether a drain that was not forced is in force is the balancer's to decide.
        sure_rivals = rivals - self.may_be_set_aside
        good = {a for a in self.listed if self._states[a] in GOOD_STATES}
        place = {a: self._place_in_prefer(a) for a in ADDRESSES}
        load = {
            a: self.registry.servers[a].connections + self.registry.servers[a].dials
            for a in rivals | {server}
        }
        facts = {
            "only server that can be tried": not (sure_rivals & good if self.strict else sure_rivals),
            "only good server": server in good and not sure_rivals & good,
            "every other server is failing": not sure_rivals & good,
            "nothing better is left": not (sure_rivals | {server}) & good,
            "no server is good": not (sure_rivals | {server}) & good,
            "operator failed back": self._failed_back_to == server,
            "best match for prefer": any(place[server] < place[a] for a in rivals),
            "active server": self._states[server] is ACTIVE,
            "just started": self._states[server] is PREFERRED,
            "it has the fewest connections": any(load[server] < load[a] for a in rivals),
            "it is its turn": any(load[server] == load[a] for a in rivals),
            "ranks it first": bool(rivals),
        }
        claims = [holds for words, holds in facts.items() if words in why]
        for named, what in re.findall(r"(\S+:\d+) (?:is|and \d+ more are) (suspect|demoted|waiting)", why):
            (other,) = (a for a in ADDRESSES if str(a) == named)
            is_demoted = self._demoted_until.get(other, 0) > self.clock.now - self._stalled
            is_so = {
                "suspect": other in self._suspects,
                "demoted": is_demoted,
                "waiting": other in self._droppers,
            }
            claims.append(is_so[what])
        return bool(claims) and all(claims)

    def _place_in_prefer(self, address):
        prefer = self.registry.rules.prefer
        return next((place for place, group in enumerate(prefer) if address in group), len(prefer))

    # Countdowns

    def _audit_again(self):
        super()._audit_again()
        # After whatever else is due at this moment.
        self._next_reading = self.clock.callLater(0, self._read_countdowns)

    def _read_countdowns(self):
        now, earlier, self._said = self.clock.now, self._said, {}
        for address, server in self.registry.servers.items():
            if not (streams := frozenset(s for s in self.streams if s.server == address)):
                continue
            fates = self.registry.fates(server, self.factory.last_byte(address), now)
            words = explain.fate(fates, server.connections, now) or ""
            left = re.match(rf"closed within ({_SPAN})[^(]*$", words)
            said = Said(re.sub(_SPAN, "", words), now + seconds_in(left[1]) if left else math.inf, streams)
            if (before := earlier.get(address)) and before.gist == said.gist and before.streams & streams:
                is_kept = now <= before.deadline + self._lateness(words) + _MOMENT
                self.expect(is_kept, f"countdown: {address} has connections that were to be {before.gist}")
                if before.deadline <= said.deadline:
                    said = before
            self._said[address] = said

    def _lateness(self, words):
        """How much longer the words allow this world's clients."""
        late = re.search(rf"up to ({_SPAN}) later if busy", words)
        # A paced closing's own times are exact, but whether its wait is over is looked at only so often.
        looking = self.registry.rules.look_for_short_pause_every
        return seconds_in(late[1]) + looking if late and self.is_busy else 0

    def _audit_closing(self, event):
        if event.server == E and self._has_resolved_name:
            return
        if event.reason not in _BY_DEADLINE or not (said := self._said.get(event.server)):
            return
        self.expect(
            "closed" in said.gist, f"countdown: {event.reason} closed connections that were {said.gist!r}"
        )
        is_early = math.inf > said.deadline > event.at + 1 + _MOMENT and not event.detail.startswith("spread")
        # Such a countdown is only the latest moment.
        is_early = is_early and "as soon as they are quiet" not in said.gist
        self.expect(not is_early, f"countdown: closed for {event.reason} on {event.server}, before the time")

    # Previews

    def preview(self, change):
        rehearsal = finish(rehearse(self.registry, change, self.factory.last_byte, self.clock.now))
        return rehearsal, previews.tell(rehearsal)

    def audit_where_clients_go(self, change, carry_out):
        _, preview = self.preview(change)
        carry_out()
        all_work = all(self.mode(a) in WORKING for a in HOSTS if str(a) in preview.next)
        # As many as it takes to level the load, and then one for each.
        sharing = [
            s.connections + s.dials for a, s in self.registry.servers.items() if str(a) in preview.next
        ]
        enough = 1 + sum(max(sharing) + 1 - load for load in sharing)
        self._first_dials.clear()
        probes = [
            FakeClient(self, None, PLAINTEXT) for _ in range(enough if all_work and self.registry.good else 1)
        ]
        reached = set(map(str, self._first_dials))
        holds = reached == set(preview.next) if len(probes) > 1 else reached <= set(preview.next)
        self.expect(
            holds and bool(reached) == bool(preview.next), f"preview: {preview}, and they went to {reached}"
        )
        self.run(0.7)
        for probe in probes:
            probe.leave()

    def audit_what_is_closed(self, change, carry_out):
        """The caller has let the checks catch up. No client comes or goes, as a preview takes it."""
        rehearsal, preview = self.preview(change)
        began, batches = self.clock.now, [*rehearsal.closings.items(), *rehearsal.anyway.items()]
        self._closings.clear()
        carry_out()
        # One check more, for the moment at which it happens to fall.
        slack = self.registry.rules.timeout + self.slow_check
        lateness = self._lateness(preview.summary)
        self.run(max([6, *(batch.last + slack + lateness for _, batch in batches)]))

        expected, found = Counter(), Counter()
        for reason, batch in batches:
            expected[reason] += batch.connections
        # A closing that waits for a check may overtake another, or be overtaken.
        is_exact = (
            all(batch.first or not batch.last for _, batch in batches) and Reason.FAILURE not in expected
        )
        is_exact = is_exact and not (lateness and len(expected) > 1)
        for event in self._closings:
            # A failure does not wait for a quiet moment, so it may take a connection from the closing that
            # does. The preview's count and times must hold all the same.
            overtakes = is_exact and lateness and event.reason == Reason.FAILURE
            stands_for = next(iter(expected), None) if overtakes else event.reason
            found[stands_for] += event.count
            own = [batch for reason, batch in batches if reason == stands_for or not is_exact]
            after, late = event.at - began, _MOMENT + lateness + slack * (not is_exact)
            in_time = any(batch.first * is_exact - _MOMENT <= after <= batch.last + late for batch in own)
            self.expect(in_time, f"preview: {preview}, and {event.reason} closed some after {after} s")
        if lateness and any(event.at >= began for event in self.said(Kind.CLEARED)):
            # A server that ceases to be demoted keeps the busy connections that were about to leave it.
            spared = max(expected[Reason.PREFERENCE] - found[Reason.PREFERENCE], 0)
            found += Counter({Reason.PREFERENCE: spared})
        holds = found == expected if is_exact else found.total() == expected.total()
        self.expect(holds, f"preview: {preview}, and {dict(found)} were closed")
        told = sum(map(int, re.findall(r"(\d+) connections? (?:now|in|within)", preview.summary)))
        self.expect(told == found.total(), f"preview: {preview}, and {found.total()} were closed")

    def stop(self):
        if self._next_reading.function:
            self._next_reading.cancel()
        super().stop()
