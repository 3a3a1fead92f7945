"""Counts what happens to connections without an order, so that each second's make one event."""

from collections import Counter, defaultdict

from lbservice.base.clock import Alarm, Clock
from lbservice.base.token_bucket import TokenBucket
from lbservice.registry import Kind, Registry, Tally

# Any client can cause these, for as long as it likes. So each is reported every second only for a burst, and
# then at the slow pace, which earns the burst back once the flood is over.
_CLIENTS_CAN_CAUSE = (Kind.REFUSED, Kind.GAVE_UP, Kind.CLOSED)
_BURST = 20
_SLOW_PACE = 30.0


class Tallies:
    def __init__(self, clock: Clock, registry: Registry) -> None:
        self._clock = clock
        self._registry = registry
        self.waiting: Counter[Tally] = Counter()
        self._alarm = Alarm(clock, self._report_what_is_due)
        self._status = registry.status
        self._counted_lately: set[Kind] = set()
        # By kind, and by whether more of that kind were counted in the last second.
        self._budgets: dict[tuple[Kind, bool], TokenBucket] = defaultdict(
            lambda: TokenBucket(size=_BURST, per_second=1 / _SLOW_PACE)
        )

    def add(self, tally: Tally) -> None:
        self.waiting[tally] += 1
        self._counted_lately.add(tally.kind)
        self._alarm.set_once(1.0)

    def report(self) -> None:
        """Reports all the counts at once, whatever the budgets say."""
        self._alarm.clear()
        self._report(set(Kind))

    def _report_what_is_due(self) -> None:
        # Counts that are held back would seem to belong to what follows an outage.
        status, self._status = self._status, self._registry.status
        kinds = {tally.kind for tally in self.waiting}
        self._report({kind for kind in kinds if self._take_turn(kind) or status is not self._status})
        self._counted_lately.clear()
        if self.waiting:
            self._alarm.set_once(1.0)

    def _take_turn(self, kind: Kind) -> bool:
        if kind not in _CLIENTS_CAN_CAUSE:
            return True
        # The end of a flood has a budget of its own, so that its last counts are not late.
        budget, now = self._budgets[kind, kind in self._counted_lately], self._clock.seconds()
        if now < budget.has_token_at():
            return False
        budget.take(now)
        return True

    def _report(self, kinds: set[Kind]) -> None:
        for tally in [tally for tally in self.waiting if tally.kind in kinds]:
            self._registry.note_count(tally, self.waiting.pop(tally), self._clock.seconds())
