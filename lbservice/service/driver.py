"""Turns the registry's deadlines into a timer, and its orders into closings."""

from collections.abc import Callable
from dataclasses import replace

from lbservice.base.address import Address
from lbservice.base.clock import Alarm, Clock
from lbservice.pods.flows import Flows
from lbservice.proxy.factory import ProxyFactory
from lbservice.registry import CloseOrder, Registry

_RETRY_UNMET_ORDER = 1.0


class Driver:
    """Owns a pool's only policy timer. ``on_change`` is called when its servers or their order changed."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._alarm = Alarm(clock, self.settle)
        self._parts: tuple[Registry, ProxyFactory, Callable[[], None]] | None = None
        self._flows: Flows | None = None
        self._awake = False
        self._version = -1

    def start(
        self,
        registry: Registry,
        proxy: ProxyFactory,
        on_change: Callable[[], None],
        flows: Flows | None = None,
    ) -> None:
        """A pool has the connections that ``proxy`` relays, and the ``flows`` that the kernel carries."""
        self._parts, self._flows = (registry, proxy, on_change), flows

    def last_byte(self, server: Address) -> float:
        """When that server last sent any client a byte."""
        assert self._parts is not None
        relayed = self._parts[1].last_byte(server)
        return max(relayed, self._flows.last_byte(server)) if self._flows else relayed

    def stop(self) -> None:
        self._parts = None
        self._alarm.clear()

    def wake(self) -> None:
        if self._parts is not None and not self._awake:
            self._awake = True
            self._alarm.set(0)

    def settle(self) -> None:
        if self._parts is None:
            return
        registry, proxy, on_change = self._parts
        now = self._clock.seconds()
        self._awake = progress = True
        try:
            while (orders := registry.advance(now, self.last_byte)) and progress:
                progress = False
                for order in orders:
                    count, of_pods = self._carry_out(order, proxy)
                    if count:
                        proxy.context.endings.closed_on_order(order, count, of_pods)
                        progress = True
        finally:
            self._awake = False
        deadline = registry.next_deadline()
        if orders:
            self._alarm.set(
                _RETRY_UNMET_ORDER if deadline is None else min(deadline - now, _RETRY_UNMET_ORDER)
            )
        elif deadline is not None:
            self._alarm.set(deadline - now)
        else:
            self._alarm.clear()
        if self._version != registry.version:
            self._version = registry.version
            on_change()

    def _carry_out(self, order: CloseOrder, proxy: ProxyFactory) -> tuple[int, int]:
        """Returns how many connections were closed, and how many of those were flows in the kernel."""
        relayed = proxy.close(order)
        if self._flows is None or relayed == order.count:
            return relayed, 0
        flows = self._flows.close(replace(order, count=order.count - relayed))
        return relayed + flows, flows
