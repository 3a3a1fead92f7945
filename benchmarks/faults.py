"""The faults of the failover benchmark. Each returns its measures."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count as counting
from ssl import CERT_OPTIONAL

from benchmarks.crowd import waiting_crowd
from benchmarks.scene import WATCH
from lbservice.cli.toy_server import NOT_READY, READY, SHUTTING_DOWN
from tests.support.servers import Repeating, free_address

NEVER = float("inf")
_NO_CHECK_TIME = 0x200000


def lost(answers):
    return sum(name is None for _, _, name in answers)


def freed(closed, since, watch=WATCH):
    return max(closed) - since if len(closed) == 8 and max(closed) - since <= watch else NEVER


def overload(scene):
    scene.start(1, with_default=True)
    server, closed = scene.hold(64)
    server.check_gate.clear()
    return {"lost": lost(scene.newcomers(WATCH + 6)), "cut": len(closed)}


def stuck_on_the_default(scene):
    scene.start(with_default=True)
    for server in scene.servers:
        server.stop()
    time.sleep(8 + random.random())
    server, closed = scene.hold()
    assert server is scene.default
    scene.servers[1].revive()
    began = time.monotonic()
    time.sleep(WATCH)
    return {"freed": freed(closed, began)}


def restarts(scene):
    """The peers cannot be given a new list, so they know every server from the start."""
    a, b, c, d, e, f = scene.servers
    steps = [([c], []), ([], [c]), ([b], []), ([], [b]), ([a], []), ([], [a]), ([a, b], []), ([c], [a, b])]
    steps += [([a, b], [b]), ([], [a, c]), ([a, b], [d]), ([c, d], [e, f])]
    for server in (d, e, f):
        server.stop()
    scene.start(peers_know=6)

    def ask():
        with scene.between_requests:
            return scene.ask()

    with Repeating(ask, pause=0.1) as asking:
        for stop, revive in steps:
            with scene.between_requests:
                for server in stop:
                    server.stop()
                for server in revive:
                    server.revive()
                if scene.service and {d, e} & set(revive):
                    scene.service.set_servers(*([c, d] if d in revive else [e, f]))
            time.sleep(2)
    return {"lost": lost(asking.results)}


def leaving(fault, readiness=None):
    def run(scene):
        for server in scene.servers if readiness else ():
            server.readiness = readiness
        scene.start()
        server, closed = scene.hold()
        fault(scene, server)
        began = time.monotonic()
        answers = scene.newcomers(WATCH)
        slowest = max(took for _, took, name in answers if name) if lost(answers) < len(answers) else NEVER
        return {"freed": freed(closed, began), "lost": lost(answers), "slowest": slowest}

    return run


def announced(scene):
    scene.start()
    server, closed = scene.hold()
    server.readiness, began = SHUTTING_DOWN, time.monotonic()
    answers = scene.newcomers(WATCH)
    last = max((at - began for at, _, name in answers if name == server.name), default=0)
    return {"avoided": last if last < WATCH - 1 else NEVER, "cut": len(closed), "lost": lost(answers)}


def stops_listening(scene):
    scene.start()
    clients, serving = scene.connect(8)
    for server in scene.servers:
        server.routes["/slow"] = lambda request: time.sleep(5) or request.reply(200, "finished")
    with ThreadPoolExecutor(8) as threads:
        requests = [threads.submit(client.ask, "/slow") for client in clients]
        serving.stop_listening()
        answers = scene.newcomers(6)
    return {"cut": sum(request.exception() is not None for request in requests), "lost": lost(answers)}


def slow_checks(scene):
    scene.start()
    server, closed = scene.hold()
    server.check_gate.clear()
    answers = scene.newcomers(6)
    server.check_gate.set()
    answers += scene.newcomers(6)
    return {"cut": len(closed), "lost": lost(answers)}


def hang(scene, server):
    server.hang()


def crowd_meets_a_hang(scene):
    with waiting_crowd(scene.listen, scene.pki.ca) as send_in:
        scene.start()
        scene.connect(1)[1].hang()
        return {"lost": send_in(1000)}


def pauses(scene):
    scene.start()
    server, closed = scene.hold()
    server.hang()
    threading.Timer(1.5, server.revive).start()
    return {"lost": lost(scene.newcomers(6)), "cut": len(closed)}


def only_old_connections_work(fault, tls=True):
    def run(scene):
        for server in scene.servers if not tls else ():
            server.tls = None
        scene.start(tls=tls)
        server, _ = scene.hold()
        fault(server)
        began, answers = time.monotonic(), scene.newcomers(WATCH)
        last = max((at - began for at, _, name in answers if name is None), default=0.0)
        return {"lost": lost(answers), "avoided": last if last < WATCH - 1 else NEVER}

    return run


def close_new_ones(server):
    server.on_new = lambda connection: connection.close()


def lossy(scene):
    scene.start()
    server, _ = scene.hold()
    scene.network.lose_packets(server.address.host)
    answers = scene.newcomers(WATCH)
    return {"slow": sum(took > 0.2 for _, took, _ in answers), "lost": lost(answers)}


def stampede(scene):
    scene.start()
    clients = scene.keep_clients(60)
    for server in scene.servers:

        def readiness(request, server=server):
            request.reply(*(NOT_READY if sum(c.server == server.name for c in clients) > 40 else READY))

        server.routes["/readyz"] = readiness
    time.sleep(18)
    early = sum(client.cuts for client in clients)
    time.sleep(15)
    cuts = [client.cuts for client in clients]
    return {"most cuts": max(cuts), "cuts": sum(cuts), "late cuts": sum(cuts) - early}


def unready_in_turn(scene):
    scene.start()
    clients, named = scene.keep_clients(8), {server.name: server for server in scene.servers[:3]}
    first = named[clients[0].server]
    first.readiness = NOT_READY
    time.sleep(3.5)
    # The second is the one that the clients have fled to, if they have.
    others = [server for server in named.values() if server is not first]
    second = next((server for server in others if server.name == clients[0].server), others[0])
    for well, unwell in [(first, second), (second, first)] * 4:
        well.readiness, unwell.readiness = READY, NOT_READY
        time.sleep(3.5)
    astray = sum(client.server in (first.name, second.name) for client in clients)
    return {"most cuts": max(client.cuts for client in clients), "astray": astray}


def flickers(scene):
    scene.start()
    (server, closed), turns = scene.hold(), counting(1)
    server.routes["/readyz"] = lambda request: time.sleep(60) if next(turns) % 6 else request.reply(*READY)
    began = time.monotonic()
    while len(closed) < 8 and time.monotonic() < began + 35:
        time.sleep(0.2)
    return {"freed": freed(closed, began, 35)}


def slow_everywhere(scene):
    scene.start()
    serving, closed = scene.hold()
    for server in scene.servers:
        server.routes["/readyz"] = lambda request: time.sleep(1.5) or request.reply(*READY)
    time.sleep(14 + random.random())
    cut, began = len(closed), time.monotonic()
    serving.hang()
    time.sleep(WATCH)
    return {"cut": cut, "freed": NEVER if cut else freed(closed, began)}


def slow_handshakes(scene):
    scene.start()
    handshakes = []
    for server in scene.servers:
        server.on_new = lambda connection: handshakes.append(1) or time.sleep(0.6)
    answers = scene.newcomers(WATCH)
    return {"handshakes": len(handshakes) / len(answers), "lost": lost(answers)}


def restarts_forbidding(scene):
    scene.start(spread=True)
    server = scene.servers[0]
    server.stop()
    time.sleep(2)
    server.routes = dict.fromkeys(("/", "/readyz"), (403, "forbidden"))
    server.revive()
    time.sleep(4)
    return {"forbidden": sum(client.ask() == "forbidden" for client in scene.connect(30)[0])}


def lapsed_certificate(scene):
    for server in scene.servers:
        server.tls = scene.pki.serving(wants_client=True)
        # An API server lets the handshake pass, and refuses the request.
        server.tls.verify_mode, server.tls.verify_flags = CERT_OPTIONAL, _NO_CHECK_TIME
        server.routes["/readyz"] = lambda request, server=server: request.reply(
            *((401, "") if request.connection.getpeercert() else server.readiness)
        )
    scene.start(cert=scene.pki.issue("node", not_after=datetime(2020, 1, 1, tzinfo=UTC)))
    server, closed = scene.hold()
    server.readiness, began = NOT_READY, time.monotonic()
    time.sleep(WATCH)
    return {"freed": freed(closed, began)}


def loses_its_ipv6_address(scene):
    scene.servers[0] = scene.add_server("2", free_address("::1"))
    scene.default.readiness = READY
    scene.start(1, with_default=True)
    scene.network.ip("address", "del", "::1/128", "dev", "lo")
    return {"lost": lost(scene.newcomers(6))}


def starved(scene):
    def starve():
        scene.process.send_signal(signal.SIGSTOP)
        time.sleep(0.5)
        scene.process.send_signal(signal.SIGCONT)

    scene.start()
    server, closed = scene.hold()
    with Repeating(starve, pause=0.8):
        time.sleep(8 + random.random())
        cut, began = len(closed), time.monotonic()
        server.hang()
        time.sleep(16)
    return {"cut": cut, "freed": NEVER if cut else freed(closed, began, 16)}


def reloaded(scene):
    """The peers are not reloaded: their old process would keep these clients, and check nothing."""

    def reload():
        if scene.service:
            scene.service.settings["pools"]["api"]["check"]["timeout"] = 1 - next(turns) % 2 / 1000
            assert scene.service.reload().status == 200

    turns = counting(1)
    scene.start()
    server, closed = scene.hold()
    with Repeating(reload, pause=0.95) as reloading:
        time.sleep(1 + random.random())
        server.hang()
        began = time.monotonic()
        time.sleep(WATCH)
    assert not reloading.errors
    return {"freed": freed(closed, began)}


def receiver_pauses(scene):
    def receive(request):
        time.sleep(36)
        request.reply(200, str(len(request.rfile.read(size))))

    size = 64 << 20
    for server in scene.servers:
        server.routes["/upload"] = receive
    scene.start()
    (client,), _ = scene.connect(1)
    client.sock.settimeout(90)
    with suppress(OSError):
        client.http.request("GET", "/upload", bytes(size))
        return {"cut": int(client.http.getresponse().read() != b"%d" % size)}
    return {"cut": 1}


# Each fault, what is shown for it, and lbservice's limit there, if it has one.
FAULTS = {
    "The only server misses its checks, but serves": (overload, {"cut": 0, "lost": 0}),
    "Clients are on the default, and a server returns": (stuck_on_the_default, {"freed": 3}),
    "Restarts and replacements": (restarts, {"lost": 0}),
    "The process hangs": (leaving(hang), {"freed": 3, "lost": 0, "slowest": 0.6}),
    "It hangs, and 1,000 clients arrive at once": (crowd_meets_a_hang, {"lost": 0}),
    "It pauses for 1.5 s": (pauses, {"cut": 0, "lost": 0}),
    "The host vanishes": (
        leaving(lambda scene, server: scene.network.vanish(server.address.host)),
        {"freed": 3, "lost": 0, "slowest": 0.5},
    ),
    "`/readyz` answers 500": (
        leaving(lambda _, server: setattr(server, "readiness", NOT_READY)),
        {"freed": 5},
    ),
    "It announces its shutdown": (announced, {"avoided": 1.5, "cut": 0}),
    "It stops listening during a 5 s request": (stops_listening, {"cut": 0, "lost": 0}),
    "Checks are slow for 6 s": (slow_checks, {"cut": 0}),
    "Every check gets 401, then it hangs": (leaving(hang, (401, "")), {"freed": 3}),
    "Old connections work, and new ones hang": (only_old_connections_work(lambda s: s.wedge()), {"lost": 0}),
    "Old connections work, and new ones are closed": (only_old_connections_work(close_new_ones), {"lost": 0}),
    "New plaintext ones hang": (
        only_old_connections_work(lambda s: s.wedge(), False),
        {"avoided": 2, "lost": None},
    ),
    "New plaintext ones are closed": (
        only_old_connections_work(close_new_ones, False),
        {"avoided": 2, "lost": None},
    ),
    "20% of its packets are lost": (lossy, {"slow": 20, "lost": None}),
    "Any server with over 40 of the 60 clients answers 500": (
        stampede,
        {"most cuts": 3, "cuts": None, "late cuts": 0},
    ),
    "Two servers are unready in turn": (unready_in_turn, {"most cuts": 3, "astray": 0}),
    "One check in six passes": (flickers, {"freed": 30}),
    "`/readyz` takes 1.5 s on all, then one hangs": (slow_everywhere, {"cut": 0, "freed": 10}),
    "Every handshake takes 0.6 s": (slow_handshakes, {"handshakes": 1.2, "lost": 0}),
    "It restarts and answers 403, under `spread`": (restarts_forbidding, {"forbidden": 0}),
    "The checks' certificate has lapsed, and it loses etcd": (lapsed_certificate, {"freed": 5}),
    "This host loses its IPv6 address": (loses_its_ipv6_address, {"lost": 0}),
    "The balancer is starved, then the server hangs": (starved, {"cut": 0, "freed": 15}),
    "Checks are reloaded every second, and it hangs": (reloaded, {"freed": 3}),
    "An upload's receiver reads nothing for 36 s": (receiver_pauses, {"cut": 0}),
}
# These keep the machine busy, so any play beside them would measure that.
ALONE = {overload, crowd_meets_a_hang}
MEASURES = {
    "freed": "seconds until freed",
    "avoided": "seconds until avoided",
    "slowest": "slowest new one, seconds",
    "cut": "cut needlessly",
    "lost": "new ones lost",
    "slow": "new ones over 0.2 s",
    "cuts": "cuts in 33 s",
    "late cuts": "cuts in the last 15 s",
    "most cuts": "most cuts of one client",
    "astray": "clients not on the sound one",
    "handshakes": "handshakes for each client",
    "forbidden": "clients on it, of 30",
}
