"""Drives the simulated world through arbitrary faults and orders, and holds it to the promises.

The assertions rest on the machine's own record of what is listed, drained and really working, and not on
what the registry believes.
"""

from collections import defaultdict
from contextlib import suppress

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from lbservice.base.errors import NotFound, Refused
from lbservice.registry.events import Kind, Reason
from lbservice.registry.rules import Policy, Rules
from lbservice.registry.states import ACTIVE
from tests.support.world import ADDRESSES, Mode, World

LONGEST_DRAIN = 4.0
# A resting standby's next check, a grace or a drain, a dial that times out, and some checks.
SETTLES_WITHIN = 25.0
STAYS_QUIET_FOR = 12.0
MOST_CLIENTS = 6
WORKING = (Mode.UP, Mode.SLOW_TO_ACCEPT, Mode.UNAUTHORIZED)

address = st.sampled_from(ADDRESSES)
some = st.integers(0, 31).map(lambda bits: [a for n, a in enumerate(ADDRESSES) if bits >> n & 1])
delay = st.sampled_from([0.0, 1.0, LONGEST_DRAIN])
rules = st.sampled_from(
    [Rules(policy, rise, fall, LONGEST_DRAIN) for rise, fall in ((2, 3), (1, 1), (3, 2)) for policy in Policy]
)


class WatchedWorld(World):
    """Checks each dial, connection and closing at the moment that it happens."""

    def __init__(self, *args, **kwargs):
        self.drained, self.fleet, self.broken = {}, set(), []
        self._dialled = defaultdict(set)
        super().__init__(*args, **kwargs)
        turn_away = self.factory.turn_away

        def check_refusal(connection, cause):
            untried = self.known - self.drained.keys() - self.fleet - self._dialled.pop(connection, set())
            self.expect(not untried, f"promise 1: a client was refused, and {untried} was not tried")
            turn_away(connection, cause)

        self.factory.turn_away = check_refusal

    def expect(self, holds, complaint):
        # Recorded, since the code under test may catch what is raised inside it.
        if not holds:
            self.broken.append(complaint)

    def set_members(self, listed, default=None, kept=()):
        self.listed, self.known = list(listed), {*listed, *kept, default} - {None}
        super().set_members(listed, default, kept)

    def dial_for_client(self, address, done):
        self._dialled[done.func.__self__._waiter].add(address)
        return self.dial(address, done)

    def join(self, near, far, *rest):
        self.expect(far.server in self.known, "a connection was given to a removed server")
        self.expect(far.server not in self.drained, "a connection was given to a drained server")
        if far.server in self.fleet:
            others = [s for s in self.registry.good if s.address not in self.fleet]
            self.expect(
                not others, "a connection was given to a fleet-drained server, though another is good"
            )
        return super().join(near, far, *rest)

    def on_event(self, event):
        super().on_event(event)
        if event.kind is Kind.CLOSED and event.reason == Reason.FAILURE:
            began_failing = self.registry.servers[event.server].health.trouble.since
            seen_working = [
                a for a in self.known - {event.server} if self.last_passed.get(a, 0) > began_failing
            ]
            self.expect(seen_working, "promise 1: connections were cut, with nowhere better to go")
            self.expect(
                event.server in self.last_failed, "connections were cut from a server that failed no check"
            )


class Machine(RuleBasedStateMachine):
    steps = 0
    world = None

    @initialize(listed=some, default=st.none() | address, rules=rules, seed=st.integers(0, 3))
    def start(self, listed, default, rules, seed):
        self.world = WatchedWorld(listed, default, rules, seed)
        self.descriptors = self.world.descriptors.free
        self.world.add_clients(2, retry=0.7)

    @rule(seconds=st.sampled_from([0.001, 0.1, 0.3, 1.0, 2.5, 4.5]))
    def time_passes(self, seconds):
        self.world.run(seconds)

    @rule(server=address, mode=st.sampled_from(Mode), then=st.sampled_from([0.0, 0.6, 3.0]))
    def one_server_changes(self, server, mode, then):
        self.world.set_mode(mode, server)
        self.world.run(then)

    @rule(servers=some, mode=st.sampled_from(Mode))
    def servers_change_together(self, servers, mode):
        self.world.set_mode(mode, *servers)

    @rule()
    def a_client_comes_or_goes(self):
        if len(self.world.clients) >= MOST_CLIENTS:
            self.world.clients.pop(0).leave()
        self.world.add_clients(retry=0.7)

    @rule(listed=some, default=st.none() | address, kept=some)
    def the_list_changes(self, listed, default, kept):
        self.world.set_members(listed, default, kept[:2])

    @rule(server=address, timeout=delay, spread=st.booleans(), force=st.booleans())
    def drain(self, server, timeout, spread, force):
        world, deadline = self.world, self.world.clock.now + timeout
        with suppress(Refused, NotFound):
            drain = world.registry.plan_drain(server, world.new_drain(timeout, timeout * spread), force)
            world.drained[server] = min(world.drained.get(server, deadline), deadline)
            world.registry.drain(server, drain, world.clock.now)

    @rule(servers=some)
    def undrain(self, servers):
        for server in servers:
            self.world.drained.pop(server, None)
            self.world.registry.undrain(server, self.world.clock.now, "test")

    @rule(servers=some, timeout=delay)
    def the_fleet_drains(self, servers, timeout):
        world = self.world
        world.fleet = set(servers[::2])
        drain = world.new_drain(timeout, timeout, fleet=True, phase=0.3)
        world.registry.set_fleet_drains(dict.fromkeys(servers[::2], drain), world.clock.now)

    @rule(server=st.none() | address, over=delay)
    def failback(self, server, over):
        with suppress(Refused, NotFound):
            self.world.failback(server, over)

    @rule(rules=rules, new_checks=st.booleans())
    def reload(self, rules, new_checks):
        self.world.registry.set_rules(rules, self.world.clock.now)
        if new_checks:
            self.world.replan()

    @rule(seconds=st.sampled_from([0.3, 2.0, 7.0]))
    def the_balancer_stalls(self, seconds):
        self.world.clock.stall(seconds)

    @invariant()
    def always(self):
        Machine.steps += 1
        world = self.world.run(0)
        assert not world.broken, world.broken[0]
        servers = world.registry.servers.values()
        if world.registry.rules.policy is Policy.FAILOVER:
            assert sum(server.state is ACTIVE for server in servers) <= 1
        assert {s.address: s.connections for s in servers if s.connections} == {
            address: load for address in ADDRESSES if (load := world.load(address))
        }
        for server, deadline in world.drained.items():
            assert deadline > world.clock.now or not world.load(server), "a drain missed its deadline"
        self.every_closing_is_on_record()

    def every_closing_is_on_record(self):
        ours = sum(why.startswith("closed for") for why in self.world.ends)
        assert ours == sum(count for _, _, count in self.world.closings), "promise 3: a closing has no event"
        self.world.ends.clear()
        self.world.events.clear()

    def clients_settle(self):
        world = self.world.run(SETTLES_WITHIN)
        self.always()
        usable = {a for a in world.listed if world.modes[a] in WORKING} - world.drained.keys()
        if best := usable - world.fleet or usable:
            stuck = [client.server for client in world.clients if client.server not in best]
            assert not stuck, f"promise 2: clients are on {stuck}, though {best} works"
        assert not world.run(STAYS_QUIET_FOR).closings, "connections are closed while nothing changes"

    def teardown(self):
        if (world := self.world) is None:
            return
        try:
            if not world.broken:
                self.clients_settle()
                world.set_mode(Mode.UP, *ADDRESSES)
                self.clients_settle()
        finally:
            world.stop()
        assert not world.broken, world.broken[0]
        self.every_closing_is_on_record()
        assert not world.clock.pending, "a timer is left after the stop"
        assert not world.sockets, "a socket is left after the stop"
        assert world.descriptors.free == self.descriptors
