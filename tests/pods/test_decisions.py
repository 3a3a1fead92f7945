"""What is made of the kernel's news, on a fake clock."""

import math

import pytest

from lbservice.base.address import Address
from lbservice.pods.detours import Detours
from lbservice.pods.kernel.conntrack import Entry, FlowKey, Stage
from lbservice.pods.kernel.firewall import Sighting
from lbservice.pods.masquerading import Masquerading, source_of
from lbservice.pods.observer import Observer
from lbservice.registry import Kind
from tests.support.world import A, B, Mode, World

SERVICE, POD, NODE = Address("198.51.100.1", 443), "203.0.113.5", "203.0.113.200"


@pytest.fixture(autouse=True)
def only_one_address_is_the_nodes(monkeypatch):
    for module in ("masquerading", "observer"):
        monkeypatch.setattr(f"lbservice.pods.{module}.is_of_this_node", lambda ip: ip == NODE)


def entry(server, port=1000, stage=Stage.OPEN, client=POD, seen_as=None):
    return Entry(FlowKey.of(Address(client, port), SERVICE), stage, server, Address(seen_as or client, port))


class Scene:
    """It stands for the kernel, too."""

    def __init__(self):
        self.world = world = World([A, B]).run(3)
        self.observer = Observer(world.clock, world.registry, world.factory.context.endings)
        self.flows, self.prodded, self.busy = self.observer.flows, [], set()
        self.observer.service, self.flows.has_refuge = SERVICE, {SERVICE}
        self.observer.follow_servers()
        self.observer.newcomers.follow_routes({SERVICE: [A]}, world.clock.now)
        self.flows.start(self)
        world.driver.start(world.registry, world.factory, world.on_change, self.flows)
        world.run(1)

    def prod(self, flows):
        self.prodded += flows

    def silences_of(self, key):
        return (0, math.inf) if key in self.busy else (math.inf, math.inf)

    def load(self, server, after=0):
        return self.world.run(after).registry.servers[server].connections

    def see(self, flow, **facts):
        self.observer.note_sighting(Sighting(flow.key, flow, **facts), self.world.clock.now)

    def find_old(self, *flows):
        for flow in flows:
            self.observer.note_listed(flow, self.world.clock.now)
        self.observer.note_list_ended(flows)


@pytest.fixture
def scene():
    return Scene()


def test_a_flow_is_counted_once_however_often_it_is_seen(scene):
    for stage, load in [
        (Stage.DIALLING, 0),
        (Stage.OPEN, 1),
        (Stage.OPEN, 1),
        (Stage.OVER, 0),
        (Stage.OVER, 0),
    ]:
        scene.see(entry(A, stage=stage))
        assert (scene.load(A), scene.flows.accepted) == (load, 1)


def test_the_list_corrects_what_the_notes_missed(scene):
    scene.find_old(entry(A, 1), entry(A, 2), entry(Address("192.0.2.99", 6443), 3))
    scene.find_old(entry(A, 2), entry(B, 4))
    assert (scene.load(A), scene.load(B)) == (1, 1)


def test_a_drain_takes_the_quiet_flows_first_and_the_busy_ones_five_seconds_late(scene):
    flows = [entry(A, port) for port in range(1, 1001)]
    scene.find_old(*flows)
    scene.busy = {flow.key for flow in flows[:300]}
    scene.world.drain(A)
    scene.world.run(1)
    assert set(scene.prodded) == set(flows[300:]) and scene.load(A) == 300
    assert scene.load(A, after=4.5) == 0


def test_a_flow_that_comes_after_a_drains_deadline_may_finish_its_request(scene):
    scene.world.drain(A)
    scene.world.run(60)
    scene.busy = {entry(A).key}
    scene.see(entry(A), server_has_sent=True)
    assert scene.load(A, after=4) == 1
    assert scene.load(A, after=3) == 0


def test_flows_stay_on_a_failing_server_while_they_could_not_be_steered_to_another(scene):
    scene.find_old(entry(A))
    scene.flows.has_refuge = set()
    scene.world.set_mode(Mode.HUNG, A)
    assert scene.load(A, after=30) == 1
    scene.flows.has_refuge = {SERVICE}
    assert scene.load(A, after=2) == 0


def test_a_closed_flow_is_prodded_until_it_ends_or_the_kernel_must_forget_it(scene):
    answers, deaf = entry(A, 1), entry(A, 2)
    scene.find_old(answers, deaf)
    scene.world.set_mode(Mode.HUNG, A)
    scene.world.run(5)
    assert scene.flows.take_closings() == ([answers, deaf], [])
    scene.see(answers._replace(stage=Stage.OVER))
    scene.find_old(deaf)
    later = [scene.world.run(1) and scene.flows.take_closings() for _ in range(5)]
    assert later == [([deaf], [])] * 3 + [([], [deaf.key]), ([], [])]
    assert scene.load(A) == 0


def test_a_silent_new_flow_makes_a_hung_server_suspect_and_its_clients_leaving_is_counted(scene):
    scene.world.set_mode(Mode.HUNG, A)
    scene.see(entry(A), age=0.25, was_steered=True, client_has_sent=True)
    assert scene.world.run(0.5).registry.servers[A].suspect
    scene.see(entry(A, stage=Stage.OVER))
    (event,) = (event for event in scene.world.run(1.1).events if event.kind is Kind.GAVE_UP)
    assert (event.server, event.count, event.of_pods) == (A, 1, 1)


def test_each_flow_has_one_ending_however_often_its_end_is_seen(scene):
    def end(flow, **facts):
        for _ in range(2):
            scene.see(flow._replace(stage=Stage.OVER), **facts)

    brief, plain, expired, hung_up_on, moved, waiting, dropped = (entry(A, port) for port in range(1, 8))
    scene.find_old(plain, expired, hung_up_on, moved, dropped)
    scene.find_old(plain._replace(stage=Stage.OVER), hung_up_on, moved, dropped)
    end(brief)
    end(plain)
    end(hung_up_on, was_ended_by_server=True)
    scene.world.run(3).set_mode(Mode.HUNG, A)
    scene.see(waiting, age=0.25, was_steered=True, client_has_sent=True)
    end(dropped, was_ended_by_server=True)
    scene.world.run(8)
    for flow in (moved, waiting):
        end(flow)
    assert scene.world.factory.context.endings.counts() == {A: {"finished": 4, "lost": 1, "moved": 2}}


def test_a_pod_that_waits_long_in_a_total_hang_has_given_up(scene):
    scene.world.set_mode(Mode.HUNG, A, B)
    scene.see(entry(A), was_steered=True, client_has_sent=True)
    scene.world.run(6)
    scene.see(entry(A), client_has_sent=True)
    assert not scene.observer.newcomers.watched
    scene.world.run(4)
    scene.see(entry(A, stage=Stage.OVER))
    assert scene.world.factory.context.endings.counts() == {A: {"gave_up": 1}}


@pytest.mark.parametrize(("mode", "detoured"), [(Mode.UP, [POD]), (Mode.VANISHED, [])])
def test_an_unanswered_syn_starts_afresh_and_the_checks_say_who_is_to_choose(scene, mode, detoured):
    scene.world.set_mode(mode, A)
    syn = entry(A, stage=Stage.DIALLING)
    for _ in range(19):
        if not scene.observer.newcomers.to_forget:
            scene.see(syn, was_steered=True)
            scene.world.run(0.1)
    assert scene.observer.newcomers.to_forget == [syn.key]
    assert scene.observer.detours.clients(scene.world.clock.now) == detoured


def test_a_detour_doubles_until_steering_works():
    detours, now, lengths = Detours(), 0, []
    for _ in range(10):
        detours.steering_failed(POD, now)
        detours.steering_failed(POD, now + 0.5)
        lengths.append(next(seconds for seconds in range(999) if not detours.clients(now + seconds)))
        now += lengths[-1]
    assert lengths == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert not detours.lasting(now - 1)
    detours.kube_proxy_worked(POD)
    assert detours.lasting(now - 1) == [POD]
    detours.steering_worked(POD)
    detours.steering_failed(POD, now)
    assert not detours.clients(now + 2)


def test_a_new_choice_ends_every_detour(scene):
    now, detours = scene.world.clock.now, scene.observer.detours
    detours.steering_failed(POD, now)
    scene.observer.newcomers.follow_routes({SERVICE: [B]}, now)
    assert not detours.clients(now)


def test_kube_proxy_is_asked_again_only_while_any_server_would_do():
    masquerading = Masquerading()
    masquerading.learn_from_new_flow(entry(A, seen_as=NODE), 0)
    assert masquerading.known(299, may_ask_again=True) == {source_of(POD): True}
    assert masquerading.known(301, may_ask_again=True) == {}
    assert masquerading.known(301, may_ask_again=False) == {source_of(POD): True}


def test_only_kube_proxys_own_new_flows_to_other_hosts_change_what_is_known(scene):
    def known():
        return scene.observer.masquerading.known(scene.world.clock.now, False)

    scene.see(entry(A, 1, seen_as=NODE))
    scene.see(entry(A, 2), was_steered=True)
    scene.find_old(entry(A, 3))
    scene.observer.masquerading.learn_from_new_flow(entry(Address(NODE, 6443), 4), 0)
    scene.see(entry(A, 5, client=NODE))
    assert known() == {source_of(POD): True, source_of(NODE): False}
    scene.see(entry(A, 6))
    assert known()[source_of(POD)] is False
