"""Each operation's preview, beside what happens when the operation is then made, on a fake clock."""

import re
from types import SimpleNamespace

import pytest
from twisted.internet.defer import Deferred, DeferredLock
from twisted.python.failure import Failure

from lbservice.base.clock import WallClock
from lbservice.base.errors import NotFound, Refused
from lbservice.discovery.membership import Membership, Seed
from lbservice.registry import PREFERRED, Policy, Rules, Status
from lbservice.service import bodies
from lbservice.service.control import Control
from lbservice.service.operations import (
    OPERATIONS,
    Add,
    Drain,
    Failback,
    Forget,
    Remove,
    SetDefault,
    SetServers,
    Undrain,
)
from tests.support.world import A, B, C, D, E, Mode, World


class StoreInMemory:
    is_loaded = True

    def __init__(self):
        self._values = {}

    def saved(self, pool, key):
        return self._values.get(key)

    def save_soon(self, pool, key, value):
        self._values[key] = value

    async def save(self, pool, values):
        self._values |= values

    async def flush(self):
        """Everything is stored at once."""

    def require_loaded(self):
        """It always is."""


class Pool:
    """The real operations, membership and registry, with four clients."""

    def __init__(self, listed, default=None, rules=None, discovery=None):
        world = self.world = World(listed, default, rules)
        clock, store = world.clock, StoreInMemory()
        wall = WallClock(clock, lambda: clock.now + 1e9)

        def follow(why, actor):
            self.members.apply_to(world.registry, clock.now, why, actor)

        self.members = Membership("api", clock, wall, store, follow)
        self.members.configure(Seed(tuple(listed), default, discovery))
        kind = SimpleNamespace(is_on=bool(discovery), type=discovery)
        settings = SimpleNamespace(drain_timeout=world.registry.rules.drain_timeout, discovery=kind)
        parts = (world.registry, self.members, store, DeferredLock(), lambda: settings, lambda: world.run(0))
        self.control = Control("api", clock, wall, *parts, world.factory.last_byte, note_drill=None)
        world.run(70).add_clients(4)

    def finish(self, work):
        results = []
        Deferred.fromCoroutine(work).addBoth(results.append)
        while not results:
            self.world.run(0)
        return results[0].raiseException() if isinstance(results[0], Failure) else results[0]

    def do(self, kind, address=None, body=None):
        self.finish(kind(self.control, address, body or kind.body_type()).perform("ann"))
        self.world.run(5)
        return self

    def preview(self, kind, address=None, body=None):
        return self.finish(kind(self.control, address, body or kind.body_type()).preview())

    def on(self, server):
        return self.do(Failback, server)

    def restart(self, server):
        self.world.set_mode(Mode.DEAD, server)
        self.world.run(10).set_mode(Mode.UP, server)
        self.world.time_until(lambda: self.world.state(server) is PREFERRED)
        self.world.run(10)
        return self

    def drop(self, server):
        """It dies, and discovery no longer lists it."""
        self.world.set_mode(Mode.DEAD, server)
        self.members.discovered([other for other in self.members.listed if other != server])
        for _ in range(10):
            self.world.run(2)
            self.members.note_check(server, passed=False, failing=True)
        return self


AT_ONCE = bodies.DrainBody(timeout=0.0)
SCENES = {
    "three servers": lambda: Pool([A, B, C], D).on(A),
    "one server and a default": lambda: Pool([A], D),
    "the default is listed": lambda: Pool([A], A),
    "only a default": lambda: Pool([], D),
    "the default is drained": lambda: Pool([A, B], D).on(A).do(Drain, D),
    "all are drained": lambda: Pool([A], D).do(Drain, D).do(Drain, A, bodies.DrainBody(force=True)),
    "on the default": lambda: Pool([A], D).do(Drain, A, AT_ONCE),
    "a drain is under way": lambda: Pool([A, B, C]).on(A).do(Drain, A),
    "B has restarted": lambda: Pool([A, B, C]).on(A).restart(B),
    "C has restarted": lambda: Pool([A, B, C]).on(A).restart(C),
    "spread": lambda: Pool([A, B, C], rules=Rules(Policy.SPREAD)),
    "prefer": lambda: Pool([A, B, C], rules=Rules(prefer=((B,),))).on(A),
    "C is missing": lambda: Pool([A, B, C], discovery="kubernetes").on(A).drop(C),
}
ASKED = [
    *[(Add, None, bodies.AddBody([server])) for server in (A, D, E)],
    *[(Remove, server, bodies.RemoveBody()) for server in (A, D)],
    *[(Drain, server, bodies.DrainBody()) for server in (A, D)],
    (Drain, A, AT_ONCE),
    *[(Undrain, server, bodies.Nothing()) for server in (A, D)],
    *[(Failback, server, bodies.FailbackBody()) for server in (None, A, B)],
    *[(SetServers, None, bodies.ServersBody(servers)) for servers in ([], [A], [B, C])],
    *[(SetDefault, None, bodies.DefaultBody(server)) for server in (None, D)],
    (Forget, C, bodies.Nothing()),
]


def test_every_operation_is_compared():
    assert {kind for kind, _, _ in ASKED} == set(OPERATIONS.values())


def compare(pool, operation):
    world = pool.world
    try:
        preview = pool.finish(operation.preview())
    except (Refused, NotFound) as refusal:
        with pytest.raises(type(refusal), match=re.escape(str(refusal))):
            pool.finish(operation.perform("ann"))
        return
    said, was_content = preview.summary, world.registry.status in (Status.OK, Status.DEGRADED)
    cuts = [client.cuts for client in world.clients]
    result = pool.finish(operation.perform("ann"))
    assert said.startswith(f"Changes nothing: {result.idle}.") == (not result.changed), said
    assert result.changed or not preview.closes, said

    world.run(70)
    moved = [client for client, before in zip(world.clients, cuts, strict=True) if client.cuts > before]
    if "are refused" not in said:
        assert len(moved) == sum(map(int, re.findall(r"(\d+) connections? (?:now|in|within)", said))), said
    *_, last_named = re.findall(
        r"(?:ones|connections|they) (go to .*?|are refused.*?)(?:, unless|\. |\.$)", said
    )
    assert all(str(client.server) in last_named for client in moved if client.server), said
    is_content = world.registry.status in (Status.OK, Status.DEGRADED)
    assert ("no server is" not in last_named) == is_content, said
    assert bool(preview.caution) == (was_content and world.registry.status is Status.FALLBACK), preview


@pytest.mark.parametrize("scene", SCENES)
def test_what_a_preview_says_is_what_then_happens(scene):
    for kind, address, body in ASKED:
        pool = SCENES[scene]()
        compare(pool, kind(pool.control, address, body))


@pytest.mark.parametrize("one_arrives", [False, True])
def test_a_drain_foresees_that_a_restarted_server_ceases_to_be_preferred(one_arrives):
    pool = Pool([A, B, C]).on(A)
    (usual,) = (server for server in (B, C) if (str(server),) == pool.preview(Drain, A).next)
    restarted = C if usual == B else B
    assert (
        f"New connections go to {restarted}. Once the first connection has been closed, "
        f"new ones go to {usual}, "
        f"unless one has gone to {restarted} by then."
    ) in pool.restart(restarted).preview(Drain, A).summary
    pool.do(Drain, A).world.add_clients(int(one_arrives))
    assert {client.server for client in pool.world.run(70).clients} == {restarted if one_arrives else usual}


def test_an_undrained_default_is_said_to_stand_by_or_to_be_in_use():
    assert (
        f"Then {D} is a standby, used only when"
        in SCENES["the default is drained"]().preview(Undrain, D).summary
    )
    assert f"Then {D} is in use" in SCENES["all are drained"]().preview(Undrain, D).summary


def test_removing_the_last_listed_server_says_what_is_left():
    preview = Pool([A], D).preview(Remove, A)
    assert preview.summary.endswith(f"The list is then empty, which leaves only the default, {D}.")
