"""Holds the balancer's endings to the world's own record of how each connection ended, after every step."""

from collections import Counter

from lbservice.base.endings import ConnectionEnding
from lbservice.proxy.relay import Ending
from tests.simulation.auditor import FORGIVEN_WITHIN
from tests.simulation.words import WordAuditedWorld

FINISHED, MOVED, LOST, GAVE_UP, REFUSED, STOPPED = ConnectionEnding
# The checks have found any change by then, even those of a server that rests.
FOUND_WITHIN = 20.0


class EndingsAuditedWorld(WordAuditedWorld):
    """Checks see a server only now and then, so the record of a connection may allow two endings."""

    def __init__(self, *args, **kwargs):
        self.accepted, self.records, self._last_record = 0, Counter(), None
        # By the client's socket: the server that had it last, and how a peer ended it.
        self._server_of, self._ended_by = {}, {}
        self._is_stopping = False
        super().__init__(*args, **kwargs)

    def on_connect(self, client):
        super().on_connect(client)
        self.accepted += 1

    def on_placed(self, connection):
        super().on_placed(connection)
        self._server_of[connection.sock] = connection.server

    def join(self, near, *rest):
        stream = super().join(near, *rest)
        end = stream.end

        def note_end(how):
            # A peer may end it after the balancer has closed it, and before the reset's turn has come.
            if stream._ended == owner_ended:
                self._ended_by[near] = how
            end(how)

        stream.end, owner_ended = note_end, stream._ended
        return stream

    def on_client_closed(self, sock):
        super().on_client_closed(sock)
        server, how = self._server_of.pop(sock, None), self._ended_by.pop(sock, None)
        self._last_record = frozenset(self._true_endings(sock.client, server, how))
        self.records[self._last_record] += 1

    def on_refusal(self, cause):
        super().on_refusal(cause)
        self.records[self._last_record] -= 1
        self.records[frozenset([REFUSED])] += 1

    def _true_endings(self, client, server, how):
        if getattr(client, "has_quit", False):
            return [GAVE_UP]
        if how is Ending.FINISHED:
            return [FINISHED]
        if how is not None:
            # Whether the server will be seen to fail before its next pass is not known yet.
            return [FINISHED, LOST]
        if self._is_stopping:
            return [STOPPED]
        self._note_modes()
        others = self.known - self.drained.keys() - {server}
        if all(self._passable_at[a] < self.clock.now - FOUND_WITHIN - self._stalled for a in others):
            return [LOST]
        is_sound = [
            self.time > self._odd_at[a] + FOUND_WITHIN for a in self.working_for(FORGIVEN_WITHIN) - {server}
        ]
        return [MOVED] if any(is_sound) else [MOVED, LOST]

    def run(self, seconds):
        super().run(seconds)
        self.audit_endings()
        return self

    def stop(self):
        self.factory.finish_closings()
        self._is_stopping = True
        super().stop()
        self.audit_endings()

    @property
    def endings(self):
        return sum(self.factory.context.endings.counts().values(), Counter())

    def audit_endings(self):
        said, held = self.endings, sum(1 for sock in self.sockets if sock.client)
        undecided = sum(ended.connections for ended in self.factory.context.endings.undecided)
        self.expect(self.factory.table.open == held, f"endings: {held} connections are open, and it says not")
        total = said.total() + undecided + held
        self.expect(
            total == self.accepted, f"endings: {self.accepted} were accepted, and {total} are counted"
        )
        for ending in ConnectionEnding:
            least = self.records[frozenset([ending])]
            most = sum(count for allowed, count in self.records.items() if ending in allowed)
            self.expect(
                least <= said[ending] <= most, f"endings: {said[ending]} {ending}, of {least} to {most}"
            )
