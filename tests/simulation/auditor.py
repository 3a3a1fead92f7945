"""A world that holds the balancer to its promises, at every dial and closing and twice a second.

It judges by its own record of what is listed, drained and really working, and never by what the registry
believes. Its times leave out the balancer's stalls, in which nothing can be expected of it.
"""

from collections import defaultdict

from lbservice.proxy.table import OPENING
from lbservice.registry import Kind, Reason
from tests.support.world import ADDRESSES, HELLO, Mode, World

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
# How long clients may stay on a server in each mode while another works: checks, a grace, and shares.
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
        return self.fleet | self.unforced.keys()

    def expect(self, holds, complaint):
        # Recorded, since the code under test may catch what is raised inside it.
        if not holds:
            self.broken.append(complaint)

    def disturb(self):
        """Something has happened that the balancer could not foresee."""

    def stall(self, seconds):
        self.disturb()
        self._stalled += seconds + 0.5
        self.clock.stall(seconds)
        self.resumed_at = self.clock.now

    def changed(self, *addresses):
        self.disturb()
        self._changed_at.update(dict.fromkeys(addresses, self.time))

    def set_mode(self, mode, *addresses):
        self._note_modes()
        self.changed(*(address for address in addresses if self.mode(address) is not mode))
        super().set_mode(mode, *addresses)
        self._note_modes()

    def set_members(self, listed, default=None, kept=()):
        self.listed, self.known = list(listed), {*listed, *kept, default} - {None}
        self.changed(*ADDRESSES)
        super().set_members(listed, default, kept)

    def hand_over(self):
        """What the checks knew is lost, and so they have their time again."""
        self.changed(*ADDRESSES)
        self._dialled.clear()
        # A race begins again, but a client that is not in one keeps the server that it was dialled to.
        for connection in self.factory.table.everyone:
            if connection.phase is OPENING:
                self._dialled[connection.sock] = {connection.server}
        super().hand_over()

    def _note_modes(self):
        for address in ADDRESSES:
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
        undrained = set(self.listed) - self.drained.keys() - self.may_be_set_aside
        return {
            a for a in undrained if self.mode(a) in WORKING and self.time >= self._changed_at[a] + seconds
        }

    # As it happens

    def on_placed(self, connection):
        server = connection.server
        self.expect(server in self.known, "a connection was given to a removed server")
        self.expect(server not in self.drained, "a connection was given to a drained server")
        spared = server in self.may_be_set_aside and self.working_for(LEAVES_FALLBACK_WITHIN)
        self.expect(not spared, "a connection was given to a drained server, though another works")

    def on_refusal(self, cause):
        untried = self.known - self.drained.keys() - self.may_be_set_aside - self._dialled_for_last
        if self.strict:
            untried &= self.working_for(LEAVES_FALLBACK_WITHIN)
        self.expect(not untried, f"promise 1: a client was refused, and {untried} was not tried")
        needed = self._works_though_drained() - self._dialled_for_last
        self.expect(not needed, f"a client was refused, and the drain of {needed} was not set aside")
        super().on_refusal(cause)

    def _works_though_drained(self):
        """Those with a drain that was not forced, once every undrained server has long been dead."""
        others = self.known - self.drained.keys() - self.unforced.keys()
        is_lasting = all(self.time > self._changed_at[a] + LEAVES_FALLBACK_WITHIN for a in self.known)
        if self.strict or not is_lasting or any(self.mode(a) is not Mode.DEAD for a in others):
            return set()
        return {a for a in self.known & self.unforced.keys() if self.mode(a) in WORKING}

    def on_client_dial(self, connection, server):
        self._dialled[connection.sock].add(server)

    def on_client_closed(self, sock):
        self._dialled_for_last = self._dialled.pop(sock, set())

    def on_event(self, event):
        super().on_event(event)
        if event.kind is Kind.SUSPECT:
            self._note_modes()
            was_odd = self.time <= self._odd_at[event.server] + FORGIVEN_WITHIN
            self.expect(was_odd, f"a sound server became suspect: {event.reason}")
        if event.kind is not Kind.CLOSED or event.reason != Reason.FAILURE:
            return
        self._note_modes()
        unwell = self.time <= self._unwell_at[event.server] + FORGIVEN_WITHIN
        self.expect(unwell, "connections were cut from a server that was well")
        if unwell and not self.strict:
            since = self._unwell_since[event.server]
            refuges = [a for a in self.known - {event.server} if self._passable_at[a] > since]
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
        due = max(self.unforced.get(server, float("inf")), self.resumed_at)
        if self.clock.now > due + QUIET_WAIT and age > QUIET_WAIT:
            better = self.working_for(LEAVES_FALLBACK_WITHIN + QUIET_WAIT)
            self.expect(not better, f"a client is on the drained {server}, though {better} works")
        leaves_within = LEAVES_FALLBACK_WITHIN + (QUIET_WAIT if self.is_busy else 0)
        if server not in self.listed and unchanged > leaves_within:
            better = self.working_for(leaves_within)
            better = {a for a in better if self.time > self._odd_at[a] + SUSPECT_FOR}
            self.expect(not better, f"promise 2: a client is on the unlisted {server}, though {better} works")

    def stop(self):
        self._next_audit.cancel()
        super().stop()
