"""Faults whose signs point the wrong way: a sound server looks broken, or a broken one looks alive.

A measure that only lbservice has is left out for the peers.
"""

import socket
import threading
import time
from contextlib import suppress
from itertools import count as counting

from benchmarks.faults import NEVER, close_new_ones, freed, lost
from benchmarks.scene import WATCH
from lbservice.cli.toy_server import NOT_READY, READY
from tests.support.servers import Repeating, free_address
from tests.support.waiting import wait_for


def only_ours(play):
    return lambda scene: play(scene) if scene.balancer == "lbservice" else {}


def elsewhere(answers, server):
    return sum(name != server.name for _, _, name in answers)


def close_unless_tls(connection):
    """As Go's servers do, where OpenSSL would send an alert first."""
    with suppress(OSError):
        if socket.socket.recv(connection, 1, socket.MSG_PEEK) != b"\x16":
            socket.socket.recv(connection, 100)
            connection.close()


def odd_clients(first_bytes, at_once):
    def run(scene):
        def come():
            with suppress(OSError), socket.create_connection(scene.listen, 3) as sock:
                sock.sendall(first_bytes)
                sock.recv(100)

        def meet_them(server):
            """How many of the other new clients miss that server, while odd ones come twice."""
            for delay in (0.3, 2) * at_once:
                threading.Timer(delay, come).start()
            return elsewhere(scene.newcomers(7), server)

        for server in scene.servers:
            server.on_new = close_unless_tls
        scene.start()
        server, closed = scene.hold()
        if not scene.service:
            return {"steered": meet_them(server)}
        steered = meet_them(server)
        # Now each new client goes to the target, and so does each odd one.
        target = next(other for other in scene.servers if other is not server)
        assert scene.service.act(target, "failback", over=6).status == 200
        return {"steered": steered + meet_them(target), "left behind": 8 - len(closed)}

    return run


@only_ours
def stop_together(scene):
    scene.start()
    clients = scene.keep_clients(8)
    for server in scene.servers:
        server.stop()
    # A client finds it out before any check does, and is refused by each server in turn.
    scene.ask()
    time.sleep(4)
    for server in scene.servers:
        server.revive()
    wait_for(lambda: all(client.server for client in clients))
    time.sleep(4)
    return {"stampedes": len(scene.events("stampede")), "held down": len(scene.events("hold-down"))}


def slow_handshake_earlier(scene):
    scene.start()
    for server in scene.servers:
        server.on_new = lambda connection: time.sleep(0.8)
    _, serving = scene.connect(1)
    for server in scene.servers:
        server.on_new = None
    time.sleep(3)
    serving.wedge()
    _, took, name = scene.ask(patience=30)
    return {"next waits": took if name else NEVER}


def mute_after_handshakes(scene):
    def shake_hands_only(connection):
        with suppress(OSError):
            connection.do_handshake()
        time.sleep(60)

    scene.start()
    server, _ = scene.hold()
    server.on_new, began = shake_hands_only, time.monotonic()
    answers = scene.newcomers(WATCH, patience=WATCH)
    last = max((at - began for at, _, name in answers if name is None), default=0.0)
    longest = max(took for _, took, _ in answers)
    return {
        "avoided": last if last < WATCH - 1 else NEVER,
        "stuck": longest if longest < WATCH else NEVER,
        "lost": lost(answers),
    }


def freezes_beside_a_download(scene):
    def send(request):
        request.wfile.write(b"HTTP/1.1 200 -\r\n\r\n")
        while request.server.awake.wait():
            request.wfile.write(bytes(1 << 14))

    for server in scene.servers:
        server.routes["/download"] = send
    scene.start()
    server, closed = scene.hold()
    (reader,), _ = scene.connect(1)
    reader.sock.sendall(b"GET /download HTTP/1.1\r\n\r\n")
    # One TLS record of 16 KiB at a time, so that the buffers on the way last for many seconds.
    with Repeating(lambda: reader.sock.recv(1 << 14), pause=0.02) as reading:
        time.sleep(3)
        assert all(reading.results) and not reading.errors
        server.hang()
        began = time.monotonic()
        time.sleep(WATCH + 2)
        reader.sock.close()
    return {"freed": freed(closed, began, WATCH + 2)}


def very_slow_then_hangs(others_recover):
    def run(scene):
        def answer_slowly(request):
            if request.server is serving:
                asked.set()
            recovered.wait(6)
            request.server.awake.wait()
            request.reply(*READY)

        asked, recovered = threading.Event(), threading.Event()
        scene.start()
        serving, closed = scene.hold()
        for server in scene.servers:
            server.routes["/readyz"] = answer_slowly
        time.sleep(20)
        # The worst moment: a check has just begun, and may be given as long as the last one took.
        asked.clear()
        asked.wait(15)
        cut, began = len(closed), time.monotonic()
        serving.hang()
        if others_recover:
            recovered.set()
        while len(closed) < 8 and time.monotonic() < began + 30:
            time.sleep(0.2)
        return {"cut": cut, "freed": NEVER if cut else freed(closed, began, 30)}

    return run


def ports_run_out(scene):
    def visit():
        # From an address and port of its own, so that only the balancer runs short.
        source = (f"127.1.0.{1 + (turn := next(turns)) % 250}", 10_000 + turn // 250)
        with socket.create_connection(scene.listen, 1, source) as sock:
            # The side that closes first keeps its port for a minute, and the balancer passes this on.
            sock.shutdown(socket.SHUT_WR)
            sock.recv(100)

    turns = counting()
    scene.network.set("ipv4/ip_local_port_range", "40000 40399")
    # By default Linux reuses such ports on loopback alone, where no real server is.
    scene.network.set("ipv4/tcp_tw_reuse", "0")
    scene.start()
    watches, _ = scene.connect(8)
    with Repeating(visit, pause=0.005) as visits:
        wait_for(lambda: len(visits.results) + len(visits.errors) > 3000, "3,000 clients", timeout=120)
    cut = {"cut": sum(watch.is_closed for watch in watches)}
    if not scene.service:
        return cut
    falls = [event for event in scene.events("transition") if event["to"] == "FAILED"]
    return cut | {"blamed": len({event["server"] for event in falls + scene.events("suspect")})}


@only_ours
def taken_over(scene):
    # These can be reached, but are on no link of this host.
    scene.network.ip("route", "add", "local", "10.98.0.0/24", "dev", "lo")
    scene.servers[1:3] = [scene.add_server("far", free_address(f"10.98.0.{n}")) for n in (1, 2)]
    scene.start(spread=True, prefer=["subnet"])
    scene.hold()
    with Repeating(scene.ask, pause=0) as one, Repeating(scene.ask, pause=0) as other:
        for _ in range(5):
            scene.service.take_over(env=scene.env)
    answers = one.results + other.results
    return {"far": sum(name == "far" for _, _, name in answers), "lost": lost(answers)}


def common_stall(stall):
    """Eight silent watches, and ten new connections a second."""

    def run(scene):
        scene.start()
        watches, serving = scene.connect(8)
        others = [server for server in scene.servers[:3] if server is not serving]
        stalling = threading.Thread(target=stall, args=[scene, serving, others])
        stalling.start()
        scene.newcomers(22)
        stalling.join()
        cut = {"cut": sum(watch.is_closed for watch in watches)}
        return cut | {"stampedes": len(scene.events("stampede"))} if scene.service else cut

    return run


def all_freeze(scene, serving, others):
    for server in (serving, *others):
        server.hang()
    time.sleep(14)
    for server in others:
        server.revive()
    time.sleep(0.3)
    serving.revive()


def cut_off(scene, serving, others):
    for server in (serving, *others):
        scene.network.vanish(server.address.host)
    time.sleep(15)
    scene.network.mend()


def etcd_stalls(scene, serving, others):
    """The watches' server is the first to notice, and the last to recover."""
    steps = [([serving], NOT_READY, 2.6), (others, NOT_READY, 8), (others, READY, 2.6), ([serving], READY, 0)]
    for servers, readiness, seconds in steps:
        for server in servers:
            server.readiness = readiness
        time.sleep(seconds)


def fail_their_server(scene, clients, fault):
    """Returns that server, once all the clients are on another."""
    server = next(server for server in scene.servers if server.name == clients[0].server)
    fault(server)
    wait_for(lambda: all(client.server not in (None, server.name) for client in clients))
    time.sleep(2)
    return server


def stop(server):
    server.stop()


def blip(scene, server):
    server.readiness = NOT_READY
    scene.service.wait(lambda: scene.service.server(server)["failing"])
    server.readiness = READY
    time.sleep(3)


@only_ours
def drained_one_is_stopped(scene):
    def drain_and_stop(server):
        assert scene.service.act(server, "drain", timeout=0).status == 200
        scene.service.wait(lambda: not scene.service.server(server)["connections"])
        server.stop()
        scene.service.wait_state(server, "FAILED")

    scene.start()
    clients = scene.keep_clients(8)
    fail_their_server(scene, clients, stop)
    fail_their_server(scene, clients, drain_and_stop)
    return {"stampedes": len(scene.events("stampede"))}


@only_ours
def handover_between_failures(scene):
    scene.start()
    clients = scene.keep_clients(8)
    fail_their_server(scene, clients, stop)
    scene.service.take_over(env=scene.env)
    fail_their_server(scene, clients, lambda server: server.hang())
    return {"stampedes missed": int(not scene.events("stampede"))}


@only_ours
def idle_server_blips(scene):
    scene.start()
    clients = scene.keep_clients(8)
    idle = fail_their_server(scene, clients, stop)
    fail_their_server(scene, clients, lambda server: server.hang()).revive()
    assert scene.events("stampede")
    idle.revive()
    time.sleep(240)
    blip(scene, idle)
    time.sleep(65)
    return {"guards left on": int(not scene.events("steady"))}


@only_ours
def standby_is_listed_later(scene):
    scene.default.readiness = READY
    scene.start(1, with_default=True)
    for _ in range(2):
        blip(scene, scene.default)
    time.sleep(305)
    scene.service.set_servers(scene.servers[0], scene.default)
    scene.service.wait_good(scene.default)
    return {"held down": len(scene.events("hold-down"))}


@only_ours
def drops_its_clients(scene):
    """As a PostgreSQL replica does while it recovers. The peers' HTTP checks would see it."""
    for server in scene.servers:
        server.tls = None
    scene.start(2, tls=False, spread=True)
    held, _ = scene.connect(30)
    dropper = scene.servers[2]
    close_new_ones(dropper)
    scene.service.settings["pools"]["api"] |= {"servers": scene.servers[:3], "check": {"type": "tcp"}}
    assert scene.service.reload().status == 200
    scene.service.wait_good(dropper)
    return {"dropped": lost([scene.ask() for _ in held])}


_UNMOVED = {"steered": 0, "left behind": 0}
_CALM = {"cut": 0, "stampedes": 0}
FAULTS = {
    "A client sends five zero bytes, twice": (odd_clients(bytes(5), 1), _UNMOVED),
    "Four clients send `0x16` and wait, twice": (odd_clients(b"\x16", 4), _UNMOVED),
    "All servers stop together, and return": (stop_together, {"stampedes": 0, "held down": 0}),
    "One handshake took 0.8 s, and later new ones hang": (slow_handshake_earlier, {"next waits": 0.3}),
    "New connections get a handshake, and no answer": (
        mute_after_handshakes,
        {"avoided": 6, "stuck": 6, "lost": None},
    ),
    "It freezes beside a slow download": (freezes_beside_a_download, {"freed": 3.5}),
    "`/readyz` takes 6 s on all, then one hangs as the others recover": (
        very_slow_then_hangs(others_recover=True),
        {"cut": 0, "freed": 8},
    ),
    "`/readyz` takes 6 s on all, then one hangs as the others stay slow": (
        very_slow_then_hangs(others_recover=False),
        {"cut": 0, "freed": None},
    ),
    "Short connections use up the local ports": (ports_run_out, {"cut": 0, "blamed": 0}),
    'Five handovers, with `prefer = ["subnet"]`': (taken_over, {"far": 0, "lost": 0}),
    "All servers freeze for 14 s, and the one in use resumes 0.3 s late": (common_stall(all_freeze), _CALM),
    "This host is cut off for 15 s": (common_stall(cut_off), _CALM),
    "etcd stalls, and the servers notice 2.6 s apart": (common_stall(etcd_stalls), _CALM),
    "A server dies, and a drained one is then stopped": (drained_one_is_stopped, {"stampedes": 0}),
    "A handover comes between two failures": (handover_between_failures, {"stampedes missed": 0}),
    "Under the stampede guard, an idle server fails briefly after 4 min": (
        idle_server_blips,
        {"guards left on": 0},
    ),
    "A standby fails twice, and is listed 5 min later": (standby_is_listed_later, {"held down": 0}),
    "Under `spread`, one of three closes each new connection": (drops_its_clients, {"dropped": 10}),
}
# The first has only 50 ms to spare, and the second keeps the machine busy.
ALONE = {slow_handshake_earlier, taken_over}
MEASURES = {
    "steered": "other new ones sent to another server",
    "left behind": "left behind by a paced failback, of 8",
    "held down": "servers held down",
    "stampedes": "stampedes declared",
    "stampedes missed": "stampedes missed",
    "guards left on": "guards still on after 5 min",
    "dropped": "new ones on it, of 30",
    "next waits": "the next client waits, seconds",
    "stuck": "longest wait of a new one, seconds",
    "blamed": "servers blamed",
    "far": "new ones sent to a far server",
}
