"""Drain marks. They belong to addresses, and so outlast a server's time in the list."""

from collections.abc import Iterable
from dataclasses import replace

from lbservice.base.address import Address
from lbservice.registry.server import Drain, Server

# A fleet drain that comes back into force after its deadline is still spread, over at most this long.
_RESUME_OVER = 10.0


def merge(old: Drain | None, new: Drain) -> Drain:
    """Repeating a drain may bring its deadline forward, never back."""
    if old is None:
        return new
    if new.deadline < old.deadline:
        return replace(new, since=old.since, reason=new.reason or old.reason)
    return replace(old, reason=new.reason or old.reason)


class DrainMarks:
    def __init__(self) -> None:
        self.local: dict[Address, Drain] = {}
        self.fleet: dict[Address, Drain] = {}
        self.fleet_set_aside = False

    def __contains__(self, address: Address) -> bool:
        return address in self.local or address in self.fleet

    def in_force(self, address: Address) -> Drain | None:
        local = self.local.get(address)
        fleet = None if self.fleet_set_aside else self.fleet.get(address)
        return fleet if fleet and (local is None or fleet.deadline < local.deadline) else local

    def shown(self, address: Address) -> Drain | None:
        return self.in_force(address) or self.fleet.get(address)

    def review_fleet(self, servers: Iterable[Server], now: float) -> bool:
        """Set fleet drains aside while they would leave no good server. True if that has just changed.

        Otherwise nobody could reach the API to lift them.
        """
        set_aside = bool(self.fleet) and not any(s.sound and s.address not in self for s in servers)
        if set_aside == self.fleet_set_aside:
            return False
        self.fleet_set_aside = set_aside
        if not set_aside:
            for address, drain in self.fleet.items():
                over = min(drain.over, _RESUME_OVER)
                if drain.deadline < now + over:
                    self.fleet[address] = replace(drain, deadline=now + over, over=over)
        return True
