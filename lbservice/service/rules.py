"""Keeps a registry's rules in step with the settings, and ``prefer`` in step with this host's addresses."""

from ipaddress import ip_network

from twisted.internet.defer import Deferred

from lbservice.base.address import AddressPattern
from lbservice.base.clock import Clock, sleep
from lbservice.base.text import describe_os_error
from lbservice.base.workers import Workers, spawn
from lbservice.config.configuration import needs_interfaces
from lbservice.config.preference import Nearness, Preference
from lbservice.config.settings import PoolSettings
from lbservice.net.interfaces import Interfaces, host_interfaces
from lbservice.registry import Policy, Registry, Rules

_LOOK_EVERY = 5.0
_LOOPBACK = ip_network("127.0.0.0/8")


def _patterns(preference: Preference, interfaces: Interfaces) -> tuple[AddressPattern, ...]:
    if preference is Nearness.LOCAL:
        return (_LOOPBACK, *(ip_network(interface.ip) for interface in interfaces))
    if preference is Nearness.SUBNET:
        return tuple(interface.network for interface in interfaces)
    return (preference,)


def rules_of(pool: PoolSettings, interfaces: Interfaces) -> Rules:
    check = pool.check
    return Rules(
        policy=Policy(pool.policy),
        interval=check.interval,
        timeout=check.timeout,
        rise=check.rise,
        fall=check.fall,
        drain_timeout=pool.drain_timeout,
        hold_down=pool.hold_down or 0.0,
        warm_up=pool.warm_up or 0.0,
        prefer=tuple(_patterns(preference, interfaces) for preference in pool.prefer),
        return_after=pool.return_after,
        strict=pool.strict,
        rest_pace=max(check.rest_interval / check.interval, 1) if check.rest_interval else Rules().rest_pace,
    )


class RulesKeeper:
    def __init__(self, clock: Clock, registry: Registry, workers: Workers) -> None:
        self._clock = clock
        self._registry = registry
        self._workers = workers
        self._interfaces: Interfaces = ()
        self._watching: Deferred[None] | None = None
        self.problem: str | None = None

    def configure(self, pool: PoolSettings, interfaces: Interfaces | None = None) -> None:
        self.stop()
        if interfaces is not None:
            self._interfaces = interfaces
        self._apply(pool)
        if needs_interfaces(pool):
            self._watching = spawn(self._watch(pool))

    def stop(self) -> None:
        self.problem = None
        if self._watching is not None:
            self._watching.cancel()

    def _apply(self, pool: PoolSettings) -> None:
        if (rules := rules_of(pool, self._interfaces)) != self._registry.rules:
            self._registry.set_rules(rules, self._clock.seconds())

    async def _watch(self, pool: PoolSettings) -> None:
        while True:
            try:
                self._interfaces, self.problem = await self._workers.run(host_interfaces), None
            except OSError as error:
                self.problem = f"prefer: this host's addresses cannot be read: {describe_os_error(error)}"
            self._apply(pool)
            await sleep(self._clock, _LOOK_EVERY)
