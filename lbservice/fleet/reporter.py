"""Keeps a node's report up to date. It only reads the pool, so no decision ever waits for it."""

import math
import random
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace
from twisted.internet.defer import CancelledError, Deferred

from lbservice.base.clock import Alarm, Clock, WallClock
from lbservice.base.errors import BadInput
from lbservice.base.log import Log
from lbservice.base.outcome import Fault
from lbservice.fleet.mailbox import Mailbox, NotANode
from lbservice.fleet.node_event import Troubles
from lbservice.fleet.pace import ANSWER_JITTER, ReportPace
from lbservice.fleet.report import HEARTBEAT, NAMESPACE, Report, fitted
from lbservice.net.json_api import HttpFault

_LOOK_EVERY = 0.5
_LONGEST_BACKOFF = 15.0
_LOOK_FOR_NODE_EVERY = (10.0, 20.0)
# A few failures are usual while an API server starts, or while its RBAC caches fill.
_FAILURES_TO_WARN = 5


class Reporter:
    """``describe`` gives None until the orders have been read."""

    def __init__(
        self, clock: Clock, wall: WallClock, log: Log, mailbox: Mailbox, describe: Callable[[], Report | None]
    ) -> None:
        self._clock = clock
        self._wall = wall
        self._log = log
        self._mailbox = mailbox
        self._describe = describe
        self._pace = ReportPace(random.random)
        self._troubles = Troubles()
        self._writing: Deferred[None] | None = None
        self._has_written = False
        self._is_expected = False
        self._failures = 0
        self._problem: str | None = None
        # After a failure nobody knows what the ConfigMap holds, so this takes the place of the pace.
        self._retry_at: float | None = None
        self._look_for_node_at = math.inf
        self._alarm = Alarm(clock, self._look)
        self._alarm.set(_LOOK_EVERY)

    @property
    def warnings(self) -> list[str]:
        return [f"cannot write this node's fleet report: {self._problem}"] if self._problem else []

    def orders_changed(self, expects_reports: bool) -> None:
        """Someone waits for an answer, or has just granted the writes, so any backing off ends."""
        self._is_expected = expects_reports
        self._stop_backing_off()
        self._alarm.set(0)

    def use(self, mailbox: Mailbox) -> None:
        """New credentials may name another Node, and may be allowed what the old ones were not."""
        self._give_up_writing()
        self._mailbox, self._look_for_node_at = mailbox, math.inf
        self._retry_at = self._clock.seconds()
        self._stop_backing_off()

    def stop(self) -> None:
        self._alarm.clear()
        self._give_up_writing()

    def _give_up_writing(self) -> None:
        if self._writing is not None:
            self._writing.addErrback(lambda failure: failure.trap(CancelledError)).cancel()

    def _stop_backing_off(self) -> None:
        if self._retry_at is not None:
            self._failures, self._retry_at = 0, self._clock.seconds() + random.uniform(0, ANSWER_JITTER)

    def _look(self) -> None:
        self._alarm.set(_LOOK_EVERY)
        if (report := self._describe()) is None:
            return
        self._troubles.note(report, self._wall.now())
        if self._writing is not None and not self._writing.called:
            return
        now = self._clock.seconds()
        due = self._pace.due(report, now) if self._retry_at is None else self._retry_at
        if due <= now:
            self._writing = Deferred.fromCoroutine(self._write(report))
        elif due < now + _LOOK_EVERY:
            self._alarm.set(due - now)
        elif self._retry_at is None and self._troubles.has_news:
            self._writing = Deferred.fromCoroutine(self._post_event())
        elif self._retry_at is None and now >= self._look_for_node_at:
            self._writing = Deferred.fromCoroutine(self._look_for_node())

    async def _look_for_node(self) -> None:
        self._put_off_looking_for_node()
        with suppress(Fault, BadInput):
            if await self._mailbox.has_lost_its_node():
                self._retry_at = self._clock.seconds()

    def _put_off_looking_for_node(self) -> None:
        self._look_for_node_at = self._clock.seconds() + random.uniform(*_LOOK_FOR_NODE_EVERY)

    async def _write(self, report: Report) -> None:
        # Set first, so that not even a bug of ours can make it write without a pause.
        self._retry_at = self._clock.seconds() + _LONGEST_BACKOFF
        try:
            await self._mailbox.write(fitted(replace(report, written=round(self._wall.now(), 3))))
        except (Fault, BadInput, NotANode) as error:
            self._back_off(error)
            return
        if not self._has_written or self._problem:
            self._log.info(f"Reporting to the fleet in the ConfigMap {NAMESPACE}/{self._mailbox.node}")
        self._pace.wrote(report, self._clock.seconds())
        self._has_written, self._failures, self._problem, self._retry_at = True, 0, None, None
        self._put_off_looking_for_node()
        await self._post_event()

    async def _post_event(self) -> None:
        if event := self._troubles.event(self._mailbox.node, self._wall.now()):
            try:
                await self._mailbox.post_event(event)
            except (Fault, BadInput) as error:
                self._log.debug(f"Cannot post an Event, so it waits for the next report: {error}")
            else:
                self._troubles.told(self._wall.now())

    def _back_off(self, error: Exception) -> None:
        """A cluster that has not granted the writes is asked seldom, and is nothing to warn of."""
        is_granted = self._is_expected or self._has_written
        self._failures += 1
        pause = min(2.0 ** min(self._failures - 1, 10), _LONGEST_BACKOFF if is_granted else HEARTBEAT)
        asked = error.retry_after if isinstance(error, HttpFault) else 0
        self._retry_at = self._clock.seconds() + asked + pause * random.uniform(0.5, 1)
        if isinstance(error, NotANode) or not is_granted:
            self._problem = None
        elif self._failures >= _FAILURES_TO_WARN and not self._problem:
            self._problem = str(error)
            self._log.warning(f"Cannot write this node's fleet report: {error}")
        self._log.debug(f"Not reporting to the fleet: {error}")
