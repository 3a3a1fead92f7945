"""A world that keeps its own record of what the servers did and the clients met, beside the product's.

The product's side is the real witness, recorder, history and tracker, on a store in memory.
"""

import math
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise

from lbservice.base.clock import WallClock
from lbservice.base.log import Log
from lbservice.proxy.relay import Ending
from lbservice.proxy.table import DIALLING, OPENING
from lbservice.reporting.digest import PoolDigest
from lbservice.reporting.trends import Trends
from lbservice.reporting.witness import Witness
from lbservice.store.history import History
from lbservice.store.recorder import Handover, Recorder
from tests.simulation.endings import LOST, EndingsAuditedWorld
from tests.support.world import ADDRESSES, Mode

EPOCH = 1e9
# No check passes in these, and each has its cause.
CAUSES = {Mode.HUNG: "timeout", Mode.VANISHED: "timeout", Mode.DEAD: "refused", Mode.NOT_READY: "error"}


class Track:
    """A value over time."""

    def __init__(self, first):
        self._changes = [(-math.inf, first)]

    def set(self, time, value):
        if value != self._changes[-1][1]:
            self._changes.append((time, value))

    def spells(self):
        return [(a, b, value) for (a, value), (b, _) in pairwise([*self._changes, (math.inf, None)])]

    def during(self, start, end):
        return {value for a, b, value in self.spells() if a <= end and start <= b}


class Ledger:
    """Outlasts the runs of lbservice. It is the store for them, and holds the truth. Times are wall time."""

    def __init__(self):
        self.now, self.digest = EPOCH, PoolDigest()
        self.last_id, self.runs, self.open_connections, self.last_census, self._saved = 0, [], {}, {}, {}
        self.modes, self.drained, self.expected = (
            defaultdict(lambda first=first: Track(first)) for first in (Mode.UP, False, False)
        )
        # Whether no undrained server could pass a check, and whether none was simply up.
        self.surely_cut, self.maybe_cut = Track(False), Track(False)
        # The (time, server) of each connection that lbservice closed, that a server ended, that one server
        # was dialled for and another got, and that its client left unanswered.
        self.closed, self.lost, self.rescued, self.quits = [], [], [], []
        self.refusals, self.stalls, self.crashes = [], [], []

    def saved(self, pool, key):
        return self._saved.get(key)

    def save_soon(self, pool, key, value):
        self._saved[key] = value

    def append(self, record):
        self.last_id = record.id
        self.digest.add(record)


class RecordedWorld(EndingsAuditedWorld):
    def __init__(self, *args, ledger=None, **kwargs):
        self.ledger, self._witness, self._tried_for = ledger or Ledger(), None, {}
        # How many of each server's next resets are of closings that had nowhere to go.
        self._counted_on, self._stranded = set(), Counter()
        super().__init__(*args, **kwargs)

    def _begin_run(self):
        ledger, clock = self.ledger, self.clock
        self._offset = ledger.now - clock.now
        wall = WallClock(clock, lambda: self.wall)
        ledger.runs.append((ledger.now, ledger.now))
        self._history, self._trends = History(ledger, wall), Trends(clock, dict)
        self._trends.stop()
        self._begin_process(wall, None)
        self.factory.table.on_end = partial(self._note_end, self.factory.table.on_end)

    def _begin_process(self, wall, handover):
        self._wall_clock, self._recorder = wall, Recorder("api", self._history, self.ledger, wall)
        self._recorder.start("", handover, lambda: self.factory.table.open)
        parts = (self.registry, self._trends, self._recorder)
        self._witness = Witness(self.clock, Log(), *parts, lambda _: False)

    def hand_over(self):
        self.factory.finish_closings()
        self._begin_process(self._wall_clock, Handover("", self.factory.clients))
        super().hand_over()
        self._note_members()

    @property
    def wall(self):
        return self.clock.now + self._offset

    # The product's side

    def on_event(self, event):
        super().on_event(event)
        self._witness.note_event(event)
        if event.ending is LOST:
            self._note_stranded(str(event.server), event.count)

    def _note_stranded(self, server, count):
        """The audit of endings has judged that. A closing with no stream was noted before its event."""
        closed, entry = self.ledger.closed, (self.wall, server)
        while count and closed[-1:] == [entry]:
            self.ledger.lost.append(closed.pop())
            count -= 1
        self._stranded[server] += count

    def on_check(self, address, passed, latency):
        self._trends.note_check(address, passed, latency)

    def on_change(self):
        super().on_change()
        self._witness.review()
        self._trends.follow(self.registry.rows)
        self._note_truth()

    def set_members(self, listed, default=None, kept=()):
        if self._witness is None:
            self._begin_run()
        self._counted_on = {*listed, default}
        super().set_members(listed, default, kept)
        self._note_members()

    def _note_members(self):
        rows = [row for row in self.registry.rows.values() if row.wanted]
        self._recorder.note_members({str(r.address): (r.state.name, r.address in self.drained) for r in rows})
        self._note_truth()

    def end_run(self, crashes=False):
        ledger = self.ledger
        ledger.now, ledger.runs[-1] = self.wall, (ledger.runs[-1][0], self.wall)
        self._counted_on, self.known = set(), set()
        self._note_truth()
        if crashes:
            ledger.last_census = {"api": self.factory.table.open}
            ledger.crashes.append((self.wall, sum(bool(client.sock) for client in self.clients)))
            self._witness.note_event = lambda event: None
        self._note_ending = lambda *_: None
        self.stop()
        if not crashes:
            self._recorder.stop("the service stopped")

    # The truth

    def _note_truth(self):
        ledger, now = self.ledger, self.wall
        for address in ADDRESSES:
            ledger.modes[str(address)].set(now, self.mode(address))
            ledger.expected[str(address)].set(now, address in self._counted_on)
            # Whether a drain that was not forced is in force is the registry's to decide.
            drained = address in self.drained or (None if address in self.may_be_set_aside else False)
            ledger.drained[str(address)].set(now, drained)
        usable = self.known - self.drained.keys()
        ledger.surely_cut.set(now, bool(self.known) and all(self.mode(a) in CAUSES for a in usable))
        ledger.maybe_cut.set(now, all(self.mode(a) is not Mode.UP for a in usable - self.may_be_set_aside))

    def set_mode(self, mode, *addresses):
        super().set_mode(mode, *addresses)
        self._note_truth()

    def stall(self, seconds):
        self.ledger.stalls.append((self.wall, seconds))
        super().stall(seconds)

    def on_client_dial(self, connection, server):
        super().on_client_dial(connection, server)
        self._tried_for.setdefault(connection.sock, []).append(server)

    def on_refusal(self, cause):
        super().on_refusal(cause)
        self.ledger.refusals.append(self.wall)

    def on_placed(self, connection):
        super().on_placed(connection)
        if connection.phase is DIALLING:
            # A dial race is over when a server accepts, whether or not that one then answers.
            self._note_rescues(connection.sock, connection.server)
            self._tried_for[connection.sock] = [connection.server]

    def _note_rescues(self, sock, winner):
        passed_over = dict.fromkeys(self._tried_for.pop(sock, ()))
        self.ledger.rescued += [(self.wall, str(server)) for server in passed_over if server != winner]

    def join(self, near, far, *rest):
        self._note_rescues(near, far.server)
        stream = super().join(near, far, *rest)
        end, reset, ending = stream.end, stream.reset, []

        def note_end(how):
            ending.append(how)
            end(how)

        def note_reset():
            if stream in self.streams:
                self._note_ending(str(stream.server), ending, Ending.FINISHED not in ending)
            reset()

        stream.end, stream.reset = note_end, note_reset
        return stream

    def _note_end(self, tell_the_world, connection, why):
        """Of a client that has sent half a hello, and so has no stream to watch."""
        tell_the_world(connection, why)
        if connection.phase is OPENING:
            self._note_ending(str(connection.server), not why.startswith("closed for"), "server" in why)

    def _note_ending(self, server, by_a_peer, by_the_server):
        if not by_a_peer and self._stranded[server]:
            self._stranded[server] -= 1
            self.ledger.lost.append((self.wall, server))
        elif not by_a_peer:
            self.ledger.closed.append((self.wall, server))
        elif by_the_server:
            self.ledger.lost.append((self.wall, server))
