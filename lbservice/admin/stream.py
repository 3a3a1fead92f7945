"""Server-sent events. A stream holds only its place in the history, so a slow reader costs no memory."""

from twisted.internet.defer import Deferred

from lbservice.admin.documents import Event, encode
from lbservice.admin.server import Request
from lbservice.base.clock import Alarm, Clock, sleep
from lbservice.base.errors import Unavailable
from lbservice.store.history import History
from lbservice.store.records import Record

MAX_STREAMS = 32
_HEARTBEAT = 15.0
_LONGEST_STALL = 30.0
_BATCH = 200
_RETRY = 1.0


class EventStream:
    """Also the producer that the connection pauses when its reader falls behind."""

    def __init__(self, clock: Clock, history: History, request: Request, last_seen: int | None) -> None:
        self._clock = clock
        self._history = history
        self._request = request
        self._deadline: Alarm = request.channel.deadline
        self._last_seen = history.last_id if last_seen is None else min(last_seen, history.last_id)
        self._paused = False
        self._news: Deferred[None] | None = None
        self._nudge = Alarm(clock, self._wake)

    async def run(self, streams: "set[EventStream]") -> None:
        """Until it is cancelled, which Klein does when the client leaves. ``streams`` are the open ones."""
        if len(streams) >= MAX_STREAMS:
            raise Unavailable(f"{MAX_STREAMS} event streams are open already; close one")
        streams.add(self)
        try:
            # A replay that cannot begin is refused, while there is still a status to say so with.
            if self._last_seen < self._history.last_id:
                await self._history.after(self._last_seen, 1)
            await self._follow()
        finally:
            streams.remove(self)
            self._nudge.clear()
            self._history.listeners.discard(self._noticed)

    async def _follow(self) -> None:
        request = self._request
        request.setHeader("Content-Type", "text/event-stream")
        request.setHeader("X-Accel-Buffering", "no")
        request.registerProducer(self, True)
        self._deadline.clear()
        self._history.listeners.add(self._noticed)
        request.write(b"retry: 1000\n\n")
        while True:
            if self._paused or self._last_seen >= self._history.last_id:
                await self._wait()
            else:
                await self._send_batch()

    async def _wait(self) -> None:
        self._nudge.set(_HEARTBEAT)
        self._news = Deferred()
        await self._news
        if not self._paused and self._last_seen >= self._history.last_id:
            self._request.write(b": alive\n\n")

    async def _send_batch(self) -> None:
        newest = self._history.last_id
        try:
            records = await self._history.after(self._last_seen, _BATCH)
        except Unavailable:
            # Going on without them would leave a gap.
            self._request.write(b": waiting for the store\n\n")
            await sleep(self._clock, _RETRY)
            return
        self._last_seen = records[-1].id if records else newest
        self._request.write(b"".join(b"id: %d\ndata: %s\n\n" % (r.id, encode(Event.of(r))) for r in records))

    def _noticed(self, record: Record) -> None:
        self._nudge.set(0)

    def _wake(self) -> None:
        news, self._news = self._news, None
        if news is not None:
            news.callback(None)

    def pauseProducing(self) -> None:
        self._paused = True
        self._deadline.set_once(_LONGEST_STALL)

    def resumeProducing(self) -> None:
        self._paused = False
        self._deadline.clear()
        self._nudge.set(0)

    def stopProducing(self) -> None:
        self._paused = True
