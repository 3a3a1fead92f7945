"""Drives the audited world through arbitrary faults and orders."""

from contextlib import suppress
from dataclasses import replace

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from lbservice.base.errors import NotFound, Refused
from lbservice.proxy.table import RELAYING
from lbservice.registry import ACTIVE, Kind, Policy, Reason, Rules, Status
from tests.simulation.auditor import HOSTS, IPS, QUIET_WAIT, WORKING, addresses_of
from tests.simulation.words import WordAuditedWorld
from tests.support.world import ADDRESSES, HELLO, NONSENSE, ONE_BYTE, PLAINTEXT, A, B, E, FakeClient, Mode

LONGEST_DRAIN = 4.0
SETTLES_WITHIN = 25.0
STAYS_QUIET_FOR = 12.0
CHECKS_CATCH_UP_WITHIN = 16.0
MOST_CLIENTS = 6
# By then, earlier failures no longer count towards a grace or a stampede.
TROUBLE_IS_FORGOTTEN_AFTER = 38.0
# With a server in one of these, connections may rightly be closed long after the last change.
UNSTEADY = {
    Mode.CAPACITY,
    Mode.FLICKERS,
    Mode.NEW_ONES_HANG,
    Mode.NEW_ONES_CLOSE,
    Mode.DROPS_CLIENTS,
    Mode.ONLY_SHAKES_HANDS,
}
QUICKLY_SEEN = [Mode.NOT_LISTENING, Mode.SHUTTING_DOWN, Mode.NOT_READY, Mode.OVERLOADED]

address = st.sampled_from(ADDRESSES)
some = st.integers(0, 31).map(lambda bits: [a for n, a in enumerate(ADDRESSES) if bits >> n & 1])
host = st.sampled_from(HOSTS)
seldom = st.sampled_from([False, False, False, True])
delay = st.sampled_from([0.0, 1.0, LONGEST_DRAIN])
_VARIANTS = [
    {},
    {"rise": 1, "fall": 1},
    {"rise": 3, "fall": 2, "warm_up": 5.0},
    {"prefer": ((A,), (B,)), "return_after": 3.0},
    {"strict": True},
]
rules = st.sampled_from(
    [
        replace(Rules(policy, drain_timeout=LONGEST_DRAIN), **variant)
        for variant in _VARIANTS
        for policy in Policy
    ]
)


class Machine(RuleBasedStateMachine):
    steps = 0
    world = None
    make_world = WordAuditedWorld
    # Whether names are resolved, and dropped servers awaited.
    has_discovery = True

    @initialize(
        listed=some,
        default=st.none() | address,
        rules=rules,
        seed=st.integers(0, 3),
        clients=st.sampled_from([(PLAINTEXT, HELLO), (PLAINTEXT, HELLO), (HELLO,), ()]),
        slow_check=st.sampled_from([1.5, 6.0]),
        is_busy=st.sampled_from([False, False, True]),
    )
    def start(self, listed, default, rules, seed, clients, slow_check, is_busy):
        self.world = self.make_world(listed, default, rules, seed)
        self.world.slow_check, self.world.is_busy = slow_check, is_busy
        self.odd_clients = []
        self.descriptors = self.world.descriptors.free
        for says in clients:
            self.world.add_clients(retry=0.7, says=says)

    @rule(seconds=st.sampled_from([0.001, 0.1, 0.3, 1.0, 2.5, 4.5, 13.0]))
    def time_passes(self, seconds):
        self.world.run(seconds)

    @rule(server=host, mode=st.sampled_from(Mode), then=st.sampled_from([0.0, 0.6, 3.0]))
    def one_server_changes(self, server, mode, then):
        self.world.set_mode(mode, server)
        self.world.run(then)

    @rule(mode=st.sampled_from(Mode), then=st.sampled_from([0.6, 3.0, 9.0]))
    def the_serving_ones_change(self, mode, then):
        self.world.set_mode(mode, *dict.fromkeys(stream.server for stream in self.world.streams))
        self.world.run(then)

    @rule(servers=some, mode=st.just(Mode.UP) | st.sampled_from(Mode))
    def servers_change_together(self, servers, mode):
        self.world.set_mode(mode, *(a for a in HOSTS if a.named in servers))

    @rule(
        mode=st.sampled_from([Mode.HUNG, Mode.VANISHED, Mode.NOT_READY]),
        seconds=st.sampled_from([3.0, 14.0]),
        early=some,
        apart=st.sampled_from([0.3, 2.6]),
        after_a_calm=seldom,
    )
    def all_servers_stall(self, mode, seconds, early, apart, after_a_calm):
        """The early ones notice first that etcd stalls, and the others are the first to recover."""
        world = self.world
        if after_a_calm:
            world.set_mode(Mode.UP, *HOSTS)
            world.run(TROUBLE_IS_FORGOTTEN_AFTER)
            self.every_closing_is_on_record()
        if mode is Mode.NOT_READY:
            world.set_mode(mode, *(a for a in HOSTS if a.named in early))
            world.run(apart)
        world.set_mode(mode, *HOSTS)
        world.run(seconds).set_mode(Mode.UP, *(a for a in HOSTS if a.named not in early))
        world.run(apart).set_mode(Mode.UP, *HOSTS)
        if after_a_calm and not world.strict:
            moved = [closing for closing in world.run(4).closings if closing[1] == Reason.FAILURE]
            assert not moved, f"a common stall moved clients: {moved}"
            assert not world.said(Kind.STAMPEDE), "a common stall was taken for a stampede"

    @rule(says=st.sampled_from([PLAINTEXT, HELLO]))
    def a_client_comes_or_goes(self, says):
        if len(self.world.clients) >= MOST_CLIENTS:
            self.world.clients.pop(0).leave()
        self.world.add_clients(retry=0.7, says=says)

    @rule(says=st.sampled_from([NONSENSE, ONE_BYTE]), then=st.sampled_from([0.1, 1.5]))
    def odd_clients_come(self, says, then):
        for _ in range(3):
            self.odd_clients += [FakeClient(self.world, None, says)]
            self.world.run(then)
        while len(self.odd_clients) > MOST_CLIENTS:
            self.odd_clients.pop(0).leave()

    @rule(is_chatty=st.booleans(), dials_at_once=st.booleans())
    def the_traffic_changes(self, is_chatty, dials_at_once):
        self.world.is_chatty, self.world.dials_at_once = is_chatty, dials_at_once
        self.world.disturb()

    @rule()
    def another_process_takes_over(self):
        self.world.hand_over()

    @rule(listed=some, default=st.none() | address, kept=some)
    def the_list_changes(self, listed, default, kept):
        self.world.set_members(listed, default, kept[:2])

    @precondition(lambda self: self.has_discovery)
    @rule(ips=st.sampled_from([[], IPS[:1], IPS[1:], IPS]))
    def a_name_is_resolved(self, ips):
        self.world.resolve(ips)

    @precondition(lambda self: self.has_discovery)
    @rule(server=address, is_missing=st.booleans())
    def discovery_drops_a_server_and_awaits_it(self, server, is_missing):
        listed, default, kept = self.world.members
        awaited = self.world.awaited | {server: is_missing}
        self.world.set_members([other for other in listed if other != server], default, kept, awaited)

    @rule(server=address, timeout=delay, spread=st.booleans(), force=st.booleans())
    def drain(self, server, timeout, spread, force):
        with suppress(Refused, NotFound):
            self._drain(server, self.world.new_drain(timeout, timeout * spread), force)

    def _drain(self, server, asked, force):
        world = self.world
        drain = world.registry.plan_drain(server, asked, force)
        deadline = min((world.drained | world.unforced).get(server, asked.deadline), asked.deadline)
        if force and server in world.unforced:
            # While it was set aside, its closings may have been put off.
            deadline = asked.deadline
            del world.unforced[server]
        (world.drained if force or server in world.drained else world.unforced)[server] = deadline
        world.registry.drain(server, drain, world.clock.now)

    @rule(servers=some)
    def undrain(self, servers):
        for server in servers:
            if self.world.drained.pop(server, None) or self.world.unforced.pop(server, None):
                self.world.changed(*addresses_of(server))
            self.world.registry.undrain(server, self.world.clock.now, "test")

    @rule(servers=some, timeout=delay)
    def the_fleet_drains(self, servers, timeout):
        world = self.world
        world.changed(*addresses_of(*world.fleet))
        world.fleet = set(servers[::2])
        drain = world.new_drain(timeout, timeout, fleet=True, phase=0.3)
        world.registry.set_fleet_drains(dict.fromkeys(servers[::2], drain), world.clock.now)

    @rule(server=st.none() | address, over=delay)
    def failback(self, server, over):
        with suppress(Refused, NotFound):
            self.world.failback(server, over)

    @rule(rules=rules, new_checks=st.booleans())
    def reload(self, rules, new_checks):
        self.world.set_rules(rules)
        if new_checks:
            self.world.replan()

    @rule(seconds=st.sampled_from([0.3, 0.5, 2.0, 7.0]), times=st.sampled_from([1, 4]))
    def the_balancer_stalls(self, seconds, times):
        for _ in range(times):
            self.world.stall(seconds)
            self.world.run(0.8 if times > 1 else 0)

    @rule(
        order=st.sampled_from(["drain", "undrain", "failback", "list"]),
        server=address,
        listed=some,
        seconds=delay,
        first=st.sampled_from([None, *QUICKLY_SEEN]),
        counts_closings=seldom,
    )
    def an_operator_previews_an_order(self, order, server, listed, seconds, first, counts_closings):
        world = self.world
        if counts_closings and not self._become_predictable(first, listed):
            return
        default, drain = world.registry.default, world.new_drain(seconds, seconds / 2)

        def change_the_list(registry, now):
            registry.set_members(listed, default, (), now, "")
            registry.set_records(E, world.ips, now)

        change, carry_out = {
            "drain": (
                lambda registry, now: registry.drain(server, registry.plan_drain(server, drain, True), now),
                lambda: self._drain(server, drain, True),
            ),
            "undrain": (
                lambda registry, now: registry.undrain(server, now, ""),
                lambda: self.undrain([server]),
            ),
            "failback": (
                lambda registry, now: registry.failback(server, seconds, now, ""),
                lambda: world.registry.failback(server, seconds, world.clock.now, "test"),
            ),
            "list": (
                change_the_list,
                lambda: world.set_members(listed, default),
            ),
        }[order]
        with suppress(Refused, NotFound):
            (world.audit_what_is_closed if counts_closings else world.audit_where_clients_go)(
                change, carry_out
            )
        world.wake_clients(retry=0.7)

    def _become_predictable(self, first, joining):
        """As a preview takes it: checks go on as they last did, a new server's pass, and no client comes."""
        world = self.world
        world.set_mode(
            Mode.UP,
            *(a for a in HOSTS if world.mode(a) in UNSTEADY or a in addresses_of(*joining) - world.known),
        )
        while self.odd_clients:
            self.odd_clients.pop().leave()
        world.run(CHECKS_CATCH_UP_WITHIN)
        if first is not None:
            serving = {stream.server for stream in world.streams} & world.known
            world.set_mode(first, *(server for server in serving if world.mode(server) in WORKING))
            world.run(4.5)
        world.hold_clients()
        world.run(1)
        if all(c.phase is RELAYING and c.stream.bytes_from_server for c in world.factory.table.everyone):
            return True
        world.wake_clients(retry=0.7)
        return False

    @invariant()
    def always(self):
        Machine.steps += 1
        world = self.world.run(0)
        assert not world.broken, world.broken[0]
        registry, servers = world.registry, world.registry.servers.values()
        if registry.rules.policy is Policy.FAILOVER and not registry.guard:
            assert sum(server.state is ACTIVE for server in servers) <= 1
        ours = [sock.server for sock in world.sockets if sock.server and sock.asked]
        for server in servers:
            assert world.load(server.address) <= server.connections <= ours.count(server.address)
        for server, deadline in world.drained.items():
            if world.is_busy:
                deadline = max(deadline, world.resumed_at) + QUIET_WAIT
            is_empty = not any(map(world.load, addresses_of(server)))
            assert deadline > world.clock.now or is_empty, "a drain missed its deadline"
        assert world.awaited.keys() <= registry.rows.keys(), "a server that is awaited is no longer checked"
        if any(world.awaited.values()) and world.listed:
            assert registry.status is not Status.OK, "the pool is said to be ok while a server is missing"
        self.every_closing_is_on_record()

    def every_closing_is_on_record(self):
        ours = sum(why.startswith("closed for") for why in self.world.ends)
        assert ours == sum(count for _, _, count in self.world.closings), "promise 3: a closing has no event"
        for record in (self.world.ends, self.world.events, self.world.sent):
            record.clear()

    def clients_astray(self):
        world = self.world
        return [c for c in world.clients if not c.server or world.mode(c.server) not in WORKING]

    def clients_settle(self):
        world = self.world.run(SETTLES_WITHIN)
        self.always()
        if UNSTEADY.isdisjoint(map(world.mode, HOSTS)):
            usable = {a for a in world.listed if world.mode(a) in WORKING} - world.surely_drained
            if usable - world.may_be_set_aside:
                # A client that was moved a moment ago, for preference, takes this long to come back.
                astray = self.clients_astray()
                world.run(1)
                stuck = [client.server for client in self.clients_astray() if client in astray]
                assert not stuck, f"promise 2: clients are on {stuck}, though {usable} works"
            for server, reason, _ in world.run(STAYS_QUIET_FOR).closings:
                # These wait for a hold-down, or for suspicion, to end.
                late = (Reason.PREFERENCE, Reason.AUTOMATIC_FAILBACK)
                assert reason in late, f"connections are closed on {server} while nothing changes"

    def stop(self):
        self.world.stop()

    def teardown(self):
        if (world := self.world) is None:
            return
        try:
            if not world.broken:
                self.clients_settle()
                world.set_mode(Mode.UP, *HOSTS)
                self.clients_settle()
        finally:
            self.stop()
        assert not world.broken, world.broken[0]
        self.every_closing_is_on_record()
        assert not world.clock.pending, "a timer is left after the stop"
        assert not world.sockets, "a socket is left after the stop"
        assert world.descriptors.free == self.descriptors
