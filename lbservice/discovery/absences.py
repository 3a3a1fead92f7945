"""Which servers are missing. This is the only place that decides it.

Kubernetes drops a dead API server from its list within 30 s, and the servers that are left may all be good.
So a dropped server stays *awaited*, and is *missing* while it fails its checks. It is no longer awaited once
it is replaced or forgotten.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from lbservice.base.address import Address, parse_address
from lbservice.base.clock import WallClock
from lbservice.base.whereabouts import Whereabouts

AWAITED_FOR = 7 * 86400.0
_MOST_DROPPED = 100
# A cloud balancer's name may keep an old address for this long after it has gained the new one.
_ROTATION = 600.0

Tell = Callable[[Address, Whereabouts, str, str | None], None]


@dataclass
class _Known:
    """A server that discovery lists, or did within the last week. Times are wall time."""

    # Its last passed check, or else when it was first known.
    worked: float
    failing: bool = False
    # When it joined as a new address. None once it has taken another's place.
    joined: float | None = None
    dropped: float | None = None
    awaited: bool = False


class Absences:
    """``tell`` is given each change, with its reason and its actor."""

    def __init__(self, wall: WallClock, tell: Tell) -> None:
        self._wall = wall
        self._tell = tell
        self._known: dict[Address, _Known] = {}
        self._told_missing: set[Address] = set()

    @property
    def awaited(self) -> dict[Address, bool]:
        """Each with whether it is missing."""
        return {address: known.failing for address, known in self._known.items() if known.awaited}

    def is_awaited(self, address: Address) -> bool:
        return address in self._known and self._known[address].awaited

    def was_dropped(self, address: Address) -> bool:
        return address in self._known and self._known[address].dropped is not None

    def is_failing(self, address: Address) -> bool:
        return address in self._known and self._known[address].failing

    @property
    def drop_times(self) -> list[float]:
        return [known.dropped for known in self._known.values() if known.dropped is not None]

    def silent_copy(self) -> "Absences":
        twin = Absences(self._wall, lambda *_: None)
        twin._known = {address: replace(known) for address, known in self._known.items()}
        return twin

    def dump(self) -> dict[str, Any]:
        """It leaves out when a working server last passed, which would change at every check."""
        return {
            str(address): vars(known) | ({} if known.failing else {"worked": 0})
            for address, known in self._known.items()
        }

    def load(self, saved: Mapping[str, Mapping[str, Any]], discovered: Collection[Address]) -> None:
        """``discovered`` is the saved list. An earlier release may have changed it without ``saved``."""
        now, before, self._known = self._wall.now(), self._known, {}
        for text, record in saved.items():
            known = _Known(**{f.name: record[f.name] for f in fields(_Known) if f.name in record})
            if not known.failing:
                known.worked = now
            if known.dropped is not None or parse_address(text) in discovered:
                self._known[parse_address(text)] = known
        for address in discovered if not saved else ():
            self._known[address] = _Known(now)
        for address, known in before.items():
            if known.awaited and not self.is_awaited(address):
                self._release(address, known, Whereabouts.FORGOTTEN, "the settings changed")

    def follow(
        self, found: Collection[Address], listed: Collection[Address], may_rotate: bool = False
    ) -> None:
        """``found`` is discovery's latest answer. ``listed`` also has those that are about to leave.

        With ``may_rotate``, a server that is dropped is replaced by one that joined shortly before.
        """
        now = self._wall.now()
        # The first answer's servers are nobody's successors.
        joined = now if self._known else None
        for address in found:
            if address not in self._known:
                self._known[address] = _Known(now, joined=joined)
        for address, known in self._known.items():
            if address in listed:
                known.dropped, known.awaited = None, False
                self._told_missing.discard(address)
            elif known.dropped is None:
                known.dropped, known.awaited, known.joined = now, True, None
                if may_rotate and (successor := self.recent_newcomer(address)):
                    self._known[successor].joined = None
                    self._release(address, known, Whereabouts.REPLACED, f"{successor} has taken its place")

    def recent_newcomer(self, other_than: Address) -> Address | None:
        """A server that joined within the time of a rotation, and has taken no other's place yet."""
        since = self._wall.now() - _ROTATION
        newcomers = (a for a, known in self._known.items() if known.joined and known.joined > since)
        return next((address for address in newcomers if address != other_than), None)

    def note_check(self, address: Address, passed: bool, failing: bool, is_kept: Callable[[], bool]) -> bool:
        """Whether that changed anything. A dropped server that works is watched only if it is kept."""
        if (known := self._known.get(address)) is None:
            return False
        before = known.failing, known.awaited
        known.failing = not passed and (failing or known.failing)
        if passed:
            known.worked = self._wall.now()
            known.awaited = known.awaited and is_kept()
            if address in self._told_missing:
                self._told_missing.remove(address)
                self._tell(address, Whereabouts.FOUND, "it passes its checks", None)
        return (known.failing, known.awaited) != before

    def forget(self, address: Address, actor: str) -> None:
        if self.is_awaited(address):
            self._release(address, self._known[address], Whereabouts.FORGOTTEN, "an operator's order", actor)

    def review(self, expected_servers: int | None) -> None:
        """Gives up the servers that are no longer awaited, and tells of those that have gone missing."""
        self._replace()
        listed = sum(known.dropped is None for known in self._known.values())
        dropped = [(address, known) for address, known in self._known.items() if known.dropped is not None]
        dropped.sort(key=lambda pair: (pair[1].awaited and pair[1].failing, pair[1].dropped), reverse=True)
        for place, (address, known) in enumerate(dropped):
            is_old = (known.dropped or 0) + AWAITED_FOR <= self._wall.now()
            if is_old or place >= _MOST_DROPPED:
                why = "a week has passed" if is_old else f"{_MOST_DROPPED} others were dropped after it"
                self._release(address, self._known.pop(address), Whereabouts.FORGOTTEN, why)
            elif expected_servers and listed >= expected_servers:
                self._release(
                    address, known, Whereabouts.REPLACED, "the list has as many servers as expected_servers"
                )
            elif known.awaited and known.failing and address not in self._told_missing:
                self._told_missing.add(address)
                self._tell(
                    address, Whereabouts.MISSING, "discovery dropped it, and it fails its checks", None
                )

    def _replace(self) -> None:
        """The longest-dead server takes the earliest newcomer, which leaves the most for the others."""
        missing = [(known.worked, a) for a, known in self._known.items() if known.awaited and known.failing]
        newcomers = sorted((k.joined, a) for a, k in self._known.items() if missing and k.joined is not None)
        for worked, address in sorted(missing):
            if newcomer := next((pair for pair in newcomers if pair[0] > worked), None):
                newcomers.remove(newcomer)
                self._known[newcomer[1]].joined = None
                why = f"{newcomer[1]} has joined since it last worked"
                self._release(address, self._known[address], Whereabouts.REPLACED, why)

    def _release(
        self, address: Address, known: _Known, how: Whereabouts, why: str, actor: str | None = None
    ) -> None:
        was_awaited, known.awaited = known.awaited, False
        self._told_missing.discard(address)
        if was_awaited and (known.failing or actor):
            self._tell(address, how, why, actor)
