"""Who owns a pool's list: the settings start it, and the API or discovery replaces it."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from lbservice.base.address import Address, parse_address
from lbservice.base.clock import Alarm, Clock, WallClock
from lbservice.base.errors import BadInput
from lbservice.base.outcome import Fault
from lbservice.config.credentials import Credentials
from lbservice.config.settings import PoolSettings
from lbservice.discovery.absences import AWAITED_FOR, Absences, Tell
from lbservice.net.dial import Dialer
from lbservice.registry import Registry

REMOVAL_DELAY = 3.0
KEEP_DROPPED = 16

SETTINGS, API = "settings", "the API"
# The kubeconfig or the settings go on naming a default that was forgotten, so the store must overrule them.
_FORGOTTEN_DEFAULT = "forgotten default"


class SavedValues(Protocol):
    def saved(self, pool: str, key: str) -> Any: ...
    def save_soon(self, pool: str, key: str, value: Any) -> None: ...


class _Unsaved:
    """Reads through to the store, and keeps what is written to itself."""

    def __init__(self, store: SavedValues) -> None:
        self._store = store
        self._written: dict[tuple[str, str], Any] = {}

    def saved(self, pool: str, key: str) -> Any:
        return self._written.get((pool, key), self._store.saved(pool, key))

    def save_soon(self, pool: str, key: str, value: Any) -> None:
        self._written[pool, key] = value


@dataclass(frozen=True, slots=True)
class Seed:
    """What the settings say about the list."""

    servers: tuple[Address, ...]
    default: Address | None
    # The kind of discovery, if it is on.
    discovery: str | None = None
    # Whether a dropped server stays as a standby: only if checks would notice another host at its address.
    keeps_dropped: bool = False
    # What may supply a default that the settings lack: "kubeconfig" or "file".
    default_source: str | None = None
    expected_servers: int | None = None

    @classmethod
    def of(cls, pool: PoolSettings, credentials: Credentials) -> "Seed":
        discovery = pool.discovery
        return cls(
            pool.servers,
            pool.default,
            discovery.type if discovery.is_on else None,
            keeps_dropped=credentials.check_access.verifies and discovery.type != "etcd",
            default_source="kubeconfig" if pool.kubeconfig else "file" if discovery.path else None,
            expected_servers=pool.expected_servers,
        )

    @property
    def owner(self) -> str:
        """Who may replace the list."""
        return f"{self.discovery} discovery" if self.discovery else API

    @property
    def fingerprint(self) -> list[str]:
        return [str(self.default or ""), *sorted(map(str, self.servers))]


class Membership:
    """Calls ``on_change`` with the cause and the actor at each change of the servers or their roles."""

    def __init__(
        self,
        pool: str,
        clock: Clock,
        wall: WallClock,
        saved: SavedValues,
        on_change: Callable[[str, str | None], None],
        tell: Tell = lambda *_: None,
    ) -> None:
        self._pool = pool
        self._clock = clock
        self._wall = wall
        self._saved = saved
        self._on_change = on_change
        self._alarm = Alarm(clock, self._expire)
        self._seed: Seed | None = None
        self._configured: frozenset[Address] = frozenset()
        self._announced_absences: dict[Address, bool] = {}
        self._owner = SETTINGS
        self._leaving: dict[Address, float] = {}
        self._dropped: dict[Address, float] = {}
        self.absences = Absences(wall, tell)
        self.listed: list[Address] = []
        self.default: Address | None = None
        self._default_origin = SETTINGS
        # The default, if its last check passed.
        self._working_default: Address | None = None

    def stop(self) -> None:
        self._alarm.clear()

    def apply_to(self, registry: Registry, now: float, why: str, actor: str | None = None) -> None:
        kept = dict.fromkeys(self.kept)
        registry.set_members(self.listed, self.default, kept, now, why, actor, self.absences.awaited)

    def rehearse(self, edit: "Callable[[Membership], object]") -> "Membership":
        """A copy that has been edited, and has saved nothing and told nobody."""
        twin = copy.copy(self)
        twin._saved, twin._on_change = _Unsaved(self._saved), lambda why, actor: None
        twin._alarm = Alarm(self._clock, twin._expire)
        twin._leaving, twin._dropped = dict(self._leaving), dict(self._dropped)
        twin.absences = self.absences.silent_copy()
        edit(twin)
        twin.stop()
        return twin

    @property
    def kept(self) -> list[Address]:
        seed = self._seed
        if seed is None or not seed.discovery:
            return []
        listed = set(self.listed)
        candidates = [*seed.servers, *(self._dropped if seed.keeps_dropped else ())]
        return [address for address in dict.fromkeys(candidates) if address not in listed]

    @property
    def known(self) -> list[Address]:
        return list(dict.fromkeys([*self.listed, *filter(None, [self.default]), *self.kept]))

    def origin(self, address: Address, listed: bool) -> str:
        if listed:
            # Discovery vouches for every server that it lists. The API only keeps those that were there.
            return SETTINGS if self._owner == API and address in self._configured else self._owner
        if address == self.default:
            return self._default_origin
        if self._seed and self._seed.discovery:
            if address in self._seed.servers:
                return SETTINGS
            if address in self._dropped or self.absences.is_awaited(address):
                return f"dropped by {self._owner}"
        return "removed"

    def configure(self, seed: Seed) -> None:
        old, self._seed = self._seed, seed
        if old == seed:
            return
        self._configured = frozenset(seed.servers)
        for key in ("list", "default"):
            record = self._saved.saved(self._pool, key)
            if record and record["settings"] != seed.fingerprint:
                self._saved.save_soon(self._pool, key, None)
        record = self._saved.saved(self._pool, "list")
        # Nothing would ever correct a list from a kind of discovery that has been turned off.
        if record and record["owner"] not in (API, seed.owner):
            self._saved.save_soon(self._pool, "list", record := None)
        self._owner = record["owner"] if record else SETTINGS
        self.listed = [parse_address(a) for a in record["servers"]] if record else list(seed.servers)
        self._dropped = {parse_address(a): when for a, when in record["dropped"]} if record else {}
        if old is None or (old.fingerprint, old.discovery) != (seed.fingerprint, seed.discovery):
            self._leaving = {}
        self._forget_old()
        self._choose_default()
        is_discovered = record and record["owner"] != API
        absences = is_discovered and self._saved.saved(self._pool, "absences")
        self.absences.load(absences or {}, set(self.listed) if is_discovered else ())
        self.absences.follow((), set(self.listed))
        self._announce(f"saved from {self._owner}" if record else SETTINGS)
        self._review_absences()

    def read_saved_again(self) -> None:
        """For a store that could not be read at the start."""
        seed, self._seed = self._seed, None
        if seed is not None:
            self.configure(seed)

    # The API. Its caller stores the record first, and then applies it.

    def list_record(self, servers: Sequence[Address], owner: str = API) -> dict[str, Any]:
        assert self._seed is not None
        return {
            "settings": self._seed.fingerprint,
            "owner": owner,
            "servers": [str(address) for address in servers],
            "dropped": [[str(address), when] for address, when in self._dropped.items()],
        }

    def default_record(self, address: Address | None) -> dict[str, Any]:
        assert self._seed is not None
        return {"settings": self._seed.fingerprint, "address": str(address) if address else None}

    def replace_list(self, servers: Sequence[Address], actor: str) -> None:
        self.listed, self._owner = list(servers), API
        self._announce(API, actor)

    def replace_default(self, address: Address | None, actor: str) -> None:
        self.default, self._default_origin = address, API
        self._announce(API, actor)

    # Discovery

    def offer_default(self, address: Address) -> None:
        """It is saved, and so outlives a kubeconfig being pointed at our own listener."""
        if self._seed is None or self._seed.default_source is None:
            return
        source, before = self._seed.default_source, self.default
        self._saved.save_soon(self._pool, f"{source} default", str(address))
        self._choose_default()
        if self.default != before:
            self._announce(source)

    def discovered(self, found: Collection[Address]) -> None:
        if not found:
            return
        due = self._clock.seconds() + REMOVAL_DELAY
        answer = set(found)
        self._leaving = {a: self._leaving.get(a, due) for a in self.listed if a not in answer}
        self._revise(list(dict.fromkeys([*self.listed, *found])), found)

    def note_check(self, address: Address, passed: bool, failing: bool) -> None:
        if address == self.default:
            self._working_default = address if passed else None
        if self.absences.note_check(address, passed, failing, lambda: address in self.known):
            # One review for all the servers that fail together.
            self._alarm.set(0)

    @property
    def _may_rotate(self) -> bool:
        return self._seed is not None and self._seed.discovery == "dns"

    def is_retired(self, address: Address) -> bool:
        """Whether a server that is still listed has left DNS, and a new address has taken its place."""
        return self._may_rotate and address in self._leaving and bool(self.absences.recent_newcomer(address))

    def can_forget(self, address: Address) -> bool:
        """It is true of a server that has been forgotten too, so that a script can be run twice."""
        is_default = self._is_dead_default(address) or str(address) == self._forgotten_default
        return is_default or self.absences.was_dropped(address)

    def forget(self, address: Address, actor: str) -> bool:
        """Stops awaiting a dropped server. If it fails, it also ceases to be a standby or the default.

        Returns whether that was a change.
        """
        before = self.absences.awaited, self.kept, self.default
        self.absences.forget(address, actor)
        if self.absences.is_failing(address):
            self._dropped.pop(address, None)
        if self._is_dead_default(address):
            self._saved.save_soon(self._pool, _FORGOTTEN_DEFAULT, str(address))
            self._choose_default()
        if before == (self.absences.awaited, self.kept, self.default):
            return False
        self._announce("an operator's order", actor)
        self._revise(self.listed)
        return True

    def _is_dead_default(self, address: Address) -> bool:
        return address == self.default and address not in self.listed and address != self._working_default

    @property
    def _forgotten_default(self) -> str | None:
        return self._saved.saved(self._pool, _FORGOTTEN_DEFAULT) or None

    def _expire(self) -> None:
        now = self._clock.seconds()
        gone = {address for address, due in self._leaving.items() if due <= now}
        for address in [address for address in self.listed if address in gone]:
            del self._leaving[address]
            if self._seed and address not in self._seed.servers:
                self._dropped[address] = self._wall.now()
        self._revise([address for address in self.listed if address not in gone])

    def _revise(self, listed: list[Address], found: Collection[Address] = ()) -> None:
        assert self._seed is not None
        before = (self.listed, list(self._dropped))
        self.listed = listed
        if self._seed.discovery:
            self._owner = self._seed.owner
        self._forget_old()
        self._saved.save_soon(self._pool, "list", self.list_record(listed, self._owner))
        self.absences.follow(found, set(listed), self._may_rotate)
        if before != (self.listed, list(self._dropped)):
            self._announce(self._owner)
        self._review_absences()

    def _review_absences(self) -> None:
        assert self._seed is not None
        self.absences.review(self._seed.expected_servers)
        self._saved.save_soon(self._pool, "absences", self.absences.dump() or None)
        self._set_alarm()
        if self._announced_absences != self.absences.awaited:
            self._announce(self._owner)

    def _announce(self, why: str, actor: str | None = None) -> None:
        forgotten = self._forgotten_default
        if forgotten and parse_address(forgotten) in (*self.listed, self.default):
            # It is back in the list, or an operator has made it the default again.
            self._saved.save_soon(self._pool, _FORGOTTEN_DEFAULT, None)
            self._choose_default()
        self._announced_absences = self.absences.awaited
        self._on_change(why, actor)

    def _forget_old(self) -> None:
        oldest, listed = self._wall.now() - AWAITED_FOR, set(self.listed)
        fresh = [(a, when) for a, when in self._dropped.items() if when > oldest and a not in listed]
        self._dropped = dict(fresh[-KEEP_DROPPED:])

    def _set_alarm(self) -> None:
        drops = (*self._dropped.values(), *self.absences.drop_times)
        times = [self._wall.monotonic(when + AWAITED_FOR + 1) for when in drops]
        times += self._leaving.values()
        if times and self._seed and self._seed.discovery:
            self._alarm.set(min(times) - self._clock.seconds())
        else:
            self._alarm.clear()

    def _choose_default(self) -> None:
        assert self._seed is not None
        source = self._seed.default_source
        if record := self._saved.saved(self._pool, "default"):
            text, self._default_origin = record["address"], API
        elif self._seed.default or source is None:
            text, self._default_origin = self._seed.default and str(self._seed.default), SETTINGS
        else:
            text, self._default_origin = self._saved.saved(self._pool, f"{source} default"), source
        self.default = parse_address(text) if text and text != self._forgotten_default else None


def names_only_us(pool: PoolSettings, server: Address) -> BadInput:
    return BadInput(
        f"{pool.label('kubeconfig')}: its server, {server}, is lbservice's own listener, "
        "and no other server is saved",
        f"name a real server in {pool.label('servers')} or {pool.label('default')}",
    )


async def offer_unless_own(members: Membership, dialer: Dialer, address: Address) -> bool:
    """Returns whether it was offered."""
    try:
        is_own = await dialer.is_own(address)
    except Fault:
        # The name may be our own, so it must not replace a default that is known to be good.
        is_own = members.default is not None
    if not is_own:
        members.offer_default(address)
    return not is_own
