"""Bounds on the work that a pool's racing clients cause, however many of them there are."""

import math
from collections.abc import Callable
from itertools import islice
from typing import Protocol

from lbservice.base.clock import Alarm, Clock
from lbservice.base.token_bucket import TokenBucket
from lbservice.net.dial import RACE_DELAY

_STEPS_PER_TURN = 64
_RESENDS_PER_SECOND = 20


class Racer(Protocol):
    def step(self) -> None:
        """It has been taken out of the room, and may enter again."""


class WaitingRoom:
    """Races that have nothing to do but wait. They share one timer, and few of them run at each tick.

    All get a step when the servers' order has changed. Those that could still use another server also take
    turns, since the budget for hellos, free descriptors and passed checks do not announce themselves.
    """

    def __init__(self, clock: Clock, version: Callable[[], int]) -> None:
        self._version = version
        self._seen = version()
        self._tick_alarm = Alarm(clock, self._tick)
        self._step_alarm = Alarm(clock, self._step_some)
        self._hopeful: dict[Racer, None] = {}
        self._asleep: dict[Racer, None] = {}
        self._due: dict[Racer, None] = {}

    def enter(self, racer: Racer, is_hopeful: bool) -> None:
        (self._hopeful if is_hopeful else self._asleep)[racer] = None
        self._tick_alarm.set_once(RACE_DELAY)

    def leave(self, racer: Racer) -> None:
        for racers in (self._hopeful, self._asleep, self._due):
            racers.pop(racer, None)

    def stop(self) -> None:
        self._tick_alarm.clear()
        self._step_alarm.clear()

    def _tick(self) -> None:
        if self._seen != (version := self._version()):
            self._due |= self._hopeful | self._asleep
            self._seen, self._hopeful, self._asleep = version, {}, {}
        for racer in list(islice(self._hopeful, _STEPS_PER_TURN)):
            self._due[racer] = self._hopeful.pop(racer)
        if self._hopeful or self._asleep:
            self._tick_alarm.set(RACE_DELAY)
        self._step_some()

    def _step_some(self) -> None:
        for racer in list(islice(self._due, _STEPS_PER_TURN)):
            if racer in self._due:
                del self._due[racer]
                racer.step()
        if self._due:
            self._step_alarm.set_once(0)


class ResendBudget:
    """Limits how often a hello is sent again after several servers have closed on it.

    Most likely every other server will close on it too.
    """

    def __init__(self) -> None:
        self._bucket = TokenBucket(size=_RESENDS_PER_SECOND, per_second=_RESENDS_PER_SECOND)
        self._free_until = -math.inf

    def spend(self, hellos: int, now: float) -> bool:
        """A client that is allowed to go on may overdraw the budget, so that it can try every server."""
        if now < self._free_until:
            return True
        if self._bucket.tokens(now) < 0:
            return False
        self._bucket.take(now, hellos)
        return True

    def note_answer(self, now: float) -> None:
        """A server has answered such a hello after all. Other clients may be sound too, so lift the limit."""
        self._free_until = now + 1
