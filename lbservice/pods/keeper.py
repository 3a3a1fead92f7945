"""The loop that keeps the rules in force, and reads what has happened to the flows."""

import math
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import NoReturn, TypeVar

from twisted.internet.defer import Deferred

from lbservice.base.clock import Alarm, Clock, sleep
from lbservice.base.log import Log
from lbservice.base.memory import release_freed_memory
from lbservice.base.workers import Workers
from lbservice.pods import wording
from lbservice.pods.kernel.conntrack import Entry, FlowKey
from lbservice.pods.kernel.firewall import Firewall, News
from lbservice.pods.kernel.rules import NOTES_LAST, Layout
from lbservice.pods.observer import Observer

T = TypeVar("T")

_ROUND_EVERY = 0.25
# Once no flow has begun or ended for a while. Most of the process's time at rest goes to these rounds.
_SLOW_ROUND_EVERY, _SLOW_AFTER = 0.5, 10.0
# While a new flow awaits its answer. A client repeats its SYN after a second, and by then we must have acted.
_QUICK_ROUND_EVERY = 0.1
# The kernel's clock is coarser than ours, so each round also reads a little of what the last one did.
_OVERLAP = 0.03
_COUNT_RULES_EVERY = 5.0
# The list of all flows corrects what the rules' notes miss, such as a flow that the kernel let expire.
_LIST_EVERY, _LIST_AT_MOST_EVERY = 120.0, 5.0
_FLOWS_PER_TURN = 200


class Keeper:
    """It renews the steering only once the kernel has the latest choice, so a stale choice lapses."""

    def __init__(
        self,
        clock: Clock,
        log: Log,
        thread: Workers,
        firewall: Firewall,
        observer: Observer,
        wanted: Callable[[], Layout],
    ) -> None:
        self._clock, self._log, self._thread = clock, log, thread
        self.firewall, self._observer, self._wanted = firewall, observer, wanted
        # What the kernel has, or None if it needs the whole table.
        self.layout: Layout | None = None
        self._resting: Deferred[None] | None = None
        self._rest_alarm = Alarm(clock, self._end_rest)
        self._is_woken = False
        self._read_at = self._sighted_at = self._rules_counted_at = clock.seconds()
        self._listed_at = self._list_due = -math.inf

    def wake(self, to_list_flows: bool = False) -> None:
        if to_list_flows:
            self._list_due = -math.inf
        self._is_woken = True
        if self._resting:
            self._rest_alarm.set(0)

    async def run(self) -> NoReturn:
        """Raises OSError if the kernel refuses."""
        while True:
            self._is_woken = False
            await self._update_rules()
            try:
                await self._exchange_news()
            except FileNotFoundError:
                self._note_rules_gone()
            else:
                await self._list_flows_if_due()
                await self._count_rules_if_due()
            await self._rest()

    async def _rest(self) -> None:
        usual = _ROUND_EVERY if self._clock.seconds() - self._sighted_at < _SLOW_AFTER else _SLOW_ROUND_EVERY
        if self._observer.newcomers.watched:
            usual = _QUICK_ROUND_EVERY
        self._resting = Deferred()
        self._rest_alarm.set(0 if self._is_woken else usual)
        try:
            await self._resting
        finally:
            self._resting = None
            self._rest_alarm.clear()

    def _end_rest(self) -> None:
        if self._resting:
            self._resting.callback(None)

    async def _update_rules(self) -> None:
        old, new = self.layout, self._wanted()
        if new == old:
            return
        try:
            await self._thread.run(self.firewall.load, new, afresh=old is None)
        except FileNotFoundError:
            if old is None:
                raise
            self._note_rules_gone()
            return
        self.layout = new
        if old is None:
            self._observer.flows.start(self.firewall)
        if old is None or (old.routes.keys(), old.excepted) != (new.routes.keys(), new.excepted):
            self._list_due = -math.inf
        self._observer.flows.has_refuge = {address for address, servers in new.routes.items() if servers}
        for address, servers in new.routes.items():
            if old is None or old.routes.get(address) != servers:
                self._log.info(wording.new_route(address, servers))

    def _note_rules_gone(self) -> None:
        if self.layout is not None:
            self._log.warning("The steering rules were removed or changed, so they are being put back")
            self.layout, self._is_woken = None, True

    async def _exchange_news(self) -> None:
        observer, now = self._observer, self._clock.seconds()
        to_prod, to_forget = observer.flows.take_closings()
        unread, self._read_at = now - self._read_at, now
        news = await self._thread.run(
            self._exchange_in_thread,
            observer.detours.clients(now),
            to_prod,
            [*to_forget, *observer.newcomers.take_keys_to_forget()],
            now - unread - _OVERLAP,
            set(observer.newcomers.watched),
        )
        now = self._clock.seconds()
        if not news.is_complete or unread >= NOTES_LAST:
            self._list_due = min(self._list_due, self._listed_at + _LIST_AT_MOST_EVERY)
        observer.flows.note_silences(news.silences, now)
        async for sighting in self._in_turns(news.sightings):
            observer.note_sighting(sighting, now)
        if news.sightings:
            self._sighted_at = now
            self._is_woken |= bool(observer.newcomers.to_forget) or self._wanted() != self.layout

    def _exchange_in_thread(
        self,
        detoured: list[str],
        to_prod: list[Entry],
        to_forget: list[FlowKey],
        since: float,
        watched: set[FlowKey],
    ) -> News:
        """One visit to the thread does all that a round needs, since the visit costs more than the work."""
        self.firewall.renew(detoured)
        self.firewall.prod(to_prod)
        self.firewall.forget(to_forget)
        return self.firewall.news(self._clock.seconds() - since, watched)

    async def _list_flows_if_due(self) -> None:
        now = self._clock.seconds()
        if self.layout is None or now < self._list_due:
            return
        self._listed_at, self._list_due = now, now + _LIST_EVERY
        with suppress(FileNotFoundError):
            entries = await self._thread.run(self.firewall.flows_to, list(self.layout.routes))
            async for entry in self._in_turns(entries):
                self._observer.note_listed(entry, now)
            self._observer.note_list_ended(entries)
            self._is_woken = True
            del entries
            release_freed_memory()

    async def _count_rules_if_due(self) -> None:
        """The sets outlast a flush of one chain, so nothing else would show that."""
        if self._clock.seconds() - self._rules_counted_at >= _COUNT_RULES_EVERY:
            self._rules_counted_at = self._clock.seconds()
            if not await self._thread.run(self.firewall.has_all_rules):
                self._note_rules_gone()

    async def _in_turns(self, items: Sequence[T]) -> AsyncIterator[T]:
        """Lets the reactor serve its clients between batches."""
        for number, item in enumerate(items, start=1):
            yield item
            if number % _FLOWS_PER_TURN == 0:
                await sleep(self._clock, 0)
