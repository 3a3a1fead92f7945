"""A world that holds the balancer to its promises, at every dial and closing and twice a second.

It judges by its own record of what is listed, drained and really working, and never by what the registry
believes. Its times leave out the balancer's stalls, in which nothing can be expected of it.
"""

from collections import defaultdict

from lbservice.base.address import ResolvedAddress
from lbservice.proxy.table import OPENING
from lbservice.registry import FAILED, Kind, Reason
from tests.support.diagram import TRANSITIONS
from tests.support.world import ADDRESSES, HELLO, E, Mode, World

# E is a name. It is dialled by name until it is resolved to some of these, each of which fails on its own.
IPS = ["192.0.2.1", "192.0.2.2"]
HOSTS = [*ADDRESSES, *(ResolvedAddress(E, ip) for ip in IPS)]
WORKING = {Mode.UP, Mode.SLOW_TO_ACCEPT, Mode.SLOW_HANDSHAKES}
# These pass a check at least now and then, or late.
MAY_PASS = WORKING | {
    Mode.UNAUTHORIZED,
    Mode.SLOW_CHECKS,
    Mode.CAPACITY,
    Mode.FLICKERS,
    Mode.NEW_ONES_HANG,
    Mode.NEW_ONES_CLOSE,
    Mode.DROPS_CLIENTS,
    Mode.ONLY_SHAKES_HANDS,
}
# The documented figures, for a server that was sound until this fault, beside one that is sound.
PROMISED = {**dict.fromkeys((Mode.HUNG, Mode.VANISHED, Mode.NO_SOURCE), 3.0), Mode.NOT_READY: 5.0}
# A server is sound when it has simply been up for this long.
SOUND_AFTER = 5.0
# Clients leave the fallback after ``rise`` checks of a server that returns. Those are at most so far apart.
LONGEST_INTERVAL = 1.11
# The checks see it at once when a server returns from one of these.
PLAINLY_DOWN = {Mode.DEAD, Mode.NOT_LISTENING, Mode.NOT_READY, Mode.SHUTTING_DOWN, Mode.HUNG, Mode.VANISHED}
# How long clients may stay while another server works, whatever came before: checks, a grace, and shares.
FREED_WITHIN = {
    **dict.fromkeys((Mode.HUNG, Mode.VANISHED, Mode.NO_SOURCE), 8.0),
    **dict.fromkeys((Mode.NOT_READY, Mode.UNAUTHORIZED), 12.0),
    **dict.fromkeys((Mode.OVERLOADED, Mode.SLOW_CHECKS, Mode.NOT_LISTENING, Mode.SHUTTING_DOWN), 22.0),
    Mode.SLOW_ERRORS: 22.0,
    Mode.FLICKERS: 40.0,
}
IGNORED_FOR = 6.0
# A planned closing may be this late for a busy connection.
QUIET_WAIT = 5.0
LEAVES_FALLBACK_WITHIN = 10.0
# A server that has turned clients away again and again stays suspect for up to a minute.
SUSPECT_FOR = 70.0
ANSWERED_WITHIN = 12.0
# A server that is well again has shown it by then.
FORGIVEN_WITHIN = 5.0


def addresses_of(*names):
    return {address for address in HOSTS if address.named in names}


class AuditedWorld(World):
    capacity = 3
    # When the latest stall ended. No quiet moment could be seen during it.
    resumed_at = float("-inf")

    def __init__(self, *args, **kwargs):
        # The deadlines of this node's forced drains, and of its others.
        self.drained, self.unforced = {}, {}
        self.fleet, self.broken = set(), []
        self.listed, self.known = [], set()
        self._dialled, self._stalled = defaultdict(set), 0.0
        # When each server's mode or role last changed, and when it was last unwell, able to pass, or not UP.
        self._changed_at, self._unwell_at, self._passable_at, self._odd_at = (
            defaultdict(lambda: float("-inf")) for _ in range(4)
        )
        self._unwell_since, self._first_seen = {}, {}
        # The mode that each server had before its present one, and for how long.
        self._before = defaultdict(lambda: (Mode.UP, 0.0))
        # When the checks were last held up or begun again, and when the list last changed.
        self._interrupted_at = self._list_changed_at = float("-inf")
        # What the history has said: whether the guard is on, and when each name last became suspect.
        self._is_guarded, self._suspected_at = False, {}
        self.ips, self.awaited, self._rise_replaced_at = [], {}, {}
        super().__init__(*args, **kwargs)
        self._audit_again()

    @property
    def time(self):
        return self.clock.now - self._stalled

    @property
    def strict(self):
        return self.registry.rules.strict

    @property
    def may_be_set_aside(self):
        return addresses_of(*self.fleet, *self.unforced)

    @property
    def surely_drained(self):
        return addresses_of(*self.drained)

    def expect(self, holds, complaint):
        # Recorded, since the code under test may catch what is raised inside it.
        if not holds:
            self.broken.append(complaint)

    def disturb(self):
        """Something has happened that the balancer could not foresee."""

    def stall(self, seconds):
        self.disturb()
        self._stalled += seconds + 0.5
        # These are set first, since the end of the stall runs the audits that fell due during it.
        self.resumed_at, self._interrupted_at = self.clock.now + seconds, self.time + seconds
        self.clock.stall(seconds)

    def changed(self, *addresses):
        self.disturb()
        self._changed_at.update(dict.fromkeys(addresses, self.time))

    def set_mode(self, mode, *addresses):
        self._note_modes()
        changing = [address for address in addresses if self.mode(address) is not mode]
        self._before.update({a: (self.mode(a), self.time - self._changed_at[a]) for a in changing})
        self.changed(*changing)
        super().set_mode(mode, *addresses)
        self._note_modes()

    def set_members(self, listed, default=None, kept=(), awaited=None):
        self.members, self.awaited = (list(listed), default, kept), awaited or {}
        self._list_changed_at = self.time
        self.changed(*HOSTS)
        self._note_addresses()
        self.registry.set_members(*self.members, self.clock.now, "test", awaited=awaited)
        self.registry.set_records(E, self.ips, self.clock.now)

    def resolve(self, ips):
        self.ips = ips
        self.changed(*addresses_of(E))
        self._note_addresses()
        self.registry.set_records(E, ips, self.clock.now)

    def _note_addresses(self):
        """``listed`` and ``known`` hold what is dialled."""
        (listed, default, kept), resolved = self.members, [ResolvedAddress(E, ip) for ip in self.ips]

        def dialled(names):
            return [address for name in names for address in (name == E and resolved) or [name]]

        self.listed, self.known = dialled(listed), set(dialled([*listed, *kept, default])) - {None}

    def set_rules(self, rules):
        self.disturb()
        self._rise_replaced_at[self.registry.rules.rise] = self.time
        self.registry.set_rules(rules, self.clock.now)

    def replan(self, *args):
        self._interrupted_at = self.time
        super().replan(*args)

    def hand_over(self):
        """The checks that were under way begin again, and so they have their time again."""
        self.changed(*HOSTS)
        self._dialled.clear()
        # A race begins again, but a client that is not in one keeps the server that it was dialled to.
        for connection in self.factory.table.everyone:
            if connection.phase is OPENING:
                self._dialled[connection.sock] = {connection.server}
        super().hand_over()

    def _note_modes(self):
        for address in HOSTS:
            mode, now = self.mode(address), self.clock.now
            if mode in MAY_PASS:
                self._passable_at[address] = now
            if mode is not Mode.UP:
                self._odd_at[address] = self.time
            if mode not in WORKING:
                if self.time > self._unwell_at[address] + FORGIVEN_WITHIN:
                    self._unwell_since[address] = now
                self._unwell_at[address] = self.time

    def working_for(self, seconds):
        """The listed, undrained servers that have really worked for that long."""
        undrained = set(self.listed) - self.surely_drained - self.may_be_set_aside
        return {
            a for a in undrained if self.mode(a) in WORKING and self.time >= self._changed_at[a] + seconds
        }

    # As it happens

    def on_placed(self, connection):
        server = connection.server
        self.expect(server in self.known, "a connection was given to a removed server")
        self.expect(server.named not in self.drained, "a connection was given to a drained server")
        spared = server in self.may_be_set_aside and self.working_for(LEAVES_FALLBACK_WITHIN)
        self.expect(not spared, "a connection was given to a drained server, though another works")

    def on_refusal(self, cause):
        untried = self.known - self.surely_drained - self.may_be_set_aside - self._dialled_for_last
        if self.strict:
            untried &= self.working_for(LEAVES_FALLBACK_WITHIN)
        self.expect(not untried, f"promise 1: a client was refused, and {untried} was not tried")
        needed = self._works_though_drained() - self._dialled_for_last
        self.expect(not needed, f"a client was refused, and the drain of {needed} was not set aside")
        super().on_refusal(cause)

    def _works_though_drained(self):
        """Those with a drain that was not forced, once every undrained server has long been dead."""
        others = self.known - self.surely_drained - addresses_of(*self.unforced)
        is_lasting = all(self.time > self._changed_at[a] + LEAVES_FALLBACK_WITHIN for a in self.known)
        if self.strict or not is_lasting or any(self.mode(a) is not Mode.DEAD for a in others):
            return set()
        return {a for a in self.known & addresses_of(*self.unforced) if self.mode(a) in WORKING}

    def on_client_dial(self, connection, server):
        self._dialled[connection.sock].add(server)

    def on_client_closed(self, sock):
        self._dialled_for_last = self._dialled.pop(sock, set())

    def on_event(self, event):
        super().on_event(event)
        if event.kind is Kind.TRANSITION:
            self._audit_transition(event)
        elif event.kind in (Kind.STAMPEDE, Kind.STEADY):
            self._is_guarded = event.kind is Kind.STAMPEDE
        elif event.kind is Kind.SUSPECT:
            self._note_modes()
            self._suspected_at[event.server] = self.time
            odd_at = max(self._odd_at[address] for address in addresses_of(event.server))
            self.expect(
                self.time <= odd_at + FORGIVEN_WITHIN, f"a sound server became suspect: {event.reason}"
            )
        elif event.kind is Kind.CLOSED and event.reason == Reason.FAILURE:
            self._audit_cut(event.server)

    def _audit_transition(self, event):
        # A name shows the best of its addresses, and so may jump.
        if event.server != E:
            is_drawn = any(event.previous in sources and event.state is to for sources, to, _ in TRANSITIONS)
            self.expect(is_drawn, f"the diagram has no move from {event.previous.name} to {event.state.name}")
            if event.state is FAILED:
                self._suspected_at.pop(event.server, None)

    def _audit_cut(self, name):
        self._note_modes()
        unwell = [a for a in addresses_of(name) if self.time <= self._unwell_at[a] + FORGIVEN_WITHIN]
        self.expect(unwell, "connections were cut from a server that was well")
        if unwell and not self.strict:
            refuges = [
                other
                for server in unwell
                for other in self.known - {server}
                if self._passable_at[other] > self._unwell_since[server]
            ]
            self.expect(refuges, "promise 1: connections were cut, with nowhere better to go")

    # Twice a second

    def _audit_again(self):
        self._next_audit = self.clock.callLater(0.5, self._audit_again)
        self._note_modes()
        streams = list(self.streams)
        waiting = [c.sock for c in self.clients if c.says == HELLO and c.sock and not c.stream]
        self._first_seen = {thing: self._first_seen.get(thing, self.time) for thing in (*streams, *waiting)}
        for stream in streams:
            self._audit_stream(stream.server, self.time - self._first_seen[stream], stream.is_ignored)
        if any(self.time > self._first_seen[sock] + ANSWERED_WITHIN for sock in waiting):
            better = self.working_for(ANSWERED_WITHIN)
            self.expect(not better, f"promise 2: a TLS client is still unanswered, though {better} works")

    def _audit_stream(self, server, age, is_ignored):
        mode, unchanged = self.mode(server), min(self.time - self._changed_at[server], age)
        limit = FREED_WITHIN.get(mode, float("inf"))
        if is_ignored and mode is Mode.ONLY_SHAKES_HANDS:
            limit = IGNORED_FOR
        if unchanged > limit:
            better = self.working_for(limit)
            self.expect(not better, f"promise 2: a client is on {server}, {mode}, though {better} works")
        if unchanged > PROMISED.get(mode, float("inf")):
            self._audit_promised_time(server, mode)
        due = max(self.unforced.get(server.named, float("inf")), self.resumed_at)
        if self.clock.now > due + QUIET_WAIT and age > QUIET_WAIT:
            better = self.working_for(LEAVES_FALLBACK_WITHIN + QUIET_WAIT)
            self.expect(not better, f"a client is on the drained {server}, though {better} works")
        if server.named not in self.members[0]:
            self._audit_fallback(server, age)

    def _audit_promised_time(self, server, mode):
        (earlier, lasted), began = self._before[server], self._changed_at[server]
        was_sound = (
            earlier is Mode.UP and lasted >= SOUND_AFTER and self._interrupted_at < began - SOUND_AFTER
        )
        if was_sound and not (self._is_guarded and mode is Mode.NOT_READY):
            sound = {a for a in self.working_for(self.time - began + SOUND_AFTER) if self.mode(a) is Mode.UP}
            self.expect(not sound, f"too slow: a client is on {server}, {mode}, after {PROMISED[mode]} s")

    def _audit_fallback(self, server, age):
        rules, lateness = self.registry.rules, QUIET_WAIT if self.is_busy else 0
        # Connections from its time in the list are kept for the drain timeout.
        calm_for = self.time - max(self._list_changed_at + rules.drain_timeout, self._interrupted_at)
        for other in self.working_for(rules.rise * LONGEST_INTERVAL + lateness):
            has_plainly_returned = self.mode(other) is Mode.UP and self._before[other][0] in PLAINLY_DOWN
            # A reload that lowers ``rise`` cannot make up for the time before it.
            replaced = [
                rise for rise, until in self._rise_replaced_at.items() if until >= self._changed_at[other]
            ]
            to_rise = max([rules.rise, *replaced]) * LONGEST_INTERVAL
            limit = (to_rise if has_plainly_returned else LEAVES_FALLBACK_WITHIN) + lateness
            trusted_for = self.time - self._suspected_at.get(other.named, float("-inf")) - SUSPECT_FOR
            self.expect(
                min(age, calm_for, trusted_for, self.time - self._changed_at[other]) <= limit,
                f"promise 2: a client is on the unlisted {server}, {limit:.1f} s after {other} returned",
            )

    def stop(self):
        self._next_audit.cancel()
        super().stop()
