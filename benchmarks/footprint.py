"""Memory, CPU at rest, start-up time, and behaviour with many connections and many servers."""

import os
import select
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

from benchmarks import common, throughput
from lbservice.base.address import Address
from lbservice.proxy.capacity import raise_descriptor_limit
from tests.support.namespace import private_network
from tests.support.pki import Pki
from tests.support.servers import FakeServer, ask_once, free_address
from tests.support.service import Service, memory_kib

HELD = 5000
REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


def hold(stack, address, count):
    socks = []
    for _ in range(count):
        socks.append(stack.enter_context(socket.create_connection(address, 10)))
        socks[-1].sendall(REQUEST)
        assert socks[-1].recv(4096).endswith(b"ok")
    return socks


def cpu_share(pid, seconds):
    before = common.cpu_seconds(pid)
    time.sleep(seconds)
    return f"{100 * (common.cpu_seconds(pid) - before) / seconds:.2f}% of a core"


def at_rest(folder, core):
    pki = Pki(folder / "pki")
    servers = [FakeServer(name, pki.serving()) for name in "abc"]
    pool = {"servers": servers, "check": {"ca": pki.ca}}
    with common.lbservice(folder, free_address(), pool, core) as service:
        service.wait_good(*servers).request("GET", "/")
        # Checks rest once their server has passed for a minute.
        time.sleep(65)
        for server in servers:
            server.requests.clear()
        yield "CPU at rest, three HTTPS-checked servers", cpu_share(service.process.pid, 30)
        yield "Checks a second, to all three", f"{sum(len(server.requests) for server in servers) / 30:.2f}"
        yield "Resident memory at rest", f"{memory_kib(service.process.pid) / 1024:.1f} MiB"

    def answers():
        with suppress(OSError):
            return ask_once(service.listen, trust)

    starts, trust = [], pki.trusting()
    for _ in range(5):
        service, began = Service(folder / "start", pool), time.monotonic()
        service.launch(**common.pinned_to(core)).wait(answers)
        starts.append(time.monotonic() - began)
        service.stop()
    yield "Start to first proxied byte, in seconds", common.summary(starts)
    for server in servers:
        server.stop()


def new_connections(address, pid, core):
    costs = [throughput.measure(address, pid, "new connections", 2, core)[1] for _ in range(3)]
    return f"{median(costs):.0f} µs"


def held_connections(folder, backend, core, load_core):
    with ExitStack() as stack:
        balancers = {name: rest for name, *rest in throughput.start_balancers(stack, folder, backend, core)}
        for name in ("lbservice", "lbservice, plain relay", "HAProxy", "nginx"):
            address, pid = balancers[name]
            if name == "lbservice":
                yield "CPU for a new connection, none held", new_connections(address, pid, load_core)
            with ExitStack() as held:
                hold(held, address, 1)
                before = memory_kib(pid)
                hold(held, address, HELD)
                yield (
                    f"Memory for each of {HELD:,} idle connections: {name}",
                    f"{(memory_kib(pid) - before) / HELD:.2f} KiB",
                )
                if name == "lbservice":
                    yield f"CPU for a new connection, {HELD:,} held", new_connections(address, pid, load_core)


def reconnect_all(socks, address):
    """Each client reconnects the moment that it is closed. Returns how many got no answer."""
    poller = select.epoll()
    stage = {sock.fileno(): (sock, "held") for sock in socks}
    for fd in stage:
        poller.register(fd, select.EPOLLIN)
    served, deadline = [], time.monotonic() + 60
    while stage and time.monotonic() < deadline:
        for fd, _ in poller.poll(1):
            sock, step = stage.pop(fd)
            poller.unregister(fd)
            with suppress(OSError):
                if step == "held":
                    sock.close()
                    sock = socket.socket()
                    sock.setblocking(False)
                    sock.connect_ex(address)
                elif step == "connecting":
                    sock.sendall(REQUEST)
                else:
                    served += [sock] if sock.recv(4096).endswith(b"ok") else []
                    continue
                stage[sock.fileno()] = (sock, "connecting" if step == "held" else "asking")
                poller.register(sock, select.EPOLLOUT if step == "held" else select.EPOLLIN)
    for sock in served:
        sock.close()
    return len(socks) - len(served)


def storm(folder, backends, core):
    pool = {"servers": backends, "check": {"type": "http"}}
    with common.lbservice(folder, free_address(), pool, core) as service, ExitStack() as stack:
        socks = hold(stack, service.wait_good(*backends).listen, HELD)
        began = time.monotonic()
        assert service.act(service.pool()["next"]["address"], "drain", timeout=0).status == 200
        lost = reconnect_all(socks, service.listen)
        took, failed = time.monotonic() - began, service.log.count("->FAILED")
        yield (
            f"Closing {HELD:,}, all reconnecting at once",
            f"{lost} lost, {failed} marked FAILED, {took:.1f} s",
        )


def many_servers(folder, core, load_core):
    port = free_address().port
    with ExitStack() as stack:
        throughput.start_backend(stack, folder, load_core, Address("0.0.0.0", port))
        for count in (5, 500):
            servers = [Address(f"127.1.{n // 250}.{n % 250 + 1}", port) for n in range(count)]
            for policy in ("failover", "spread"):
                pool = {
                    "servers": servers,
                    "policy": policy,
                    "check": {"type": "http", "interval": 10, "rise": 1},
                }
                with common.lbservice(folder, free_address(), pool, core) as service:
                    service.wait(lambda: service.pool()["status"] == "ok")
                    cost = new_connections(service.listen, service.process.pid, load_core)
                    yield f"CPU for a new connection, {count} servers, `{policy}`, checks every 10 s", cost
        with common.lbservice(
            folder, free_address(), {"servers": servers, "check": {"type": "http"}}, core
        ) as service:
            service.wait(lambda: service.pool()["status"] == "ok")
            share, memory = cpu_share(service.process.pid, 10), memory_kib(service.process.pid) / 1024
            failed = service.log.count("->FAILED")
            yield (
                "At rest with 500 servers, HTTP checks every second",
                f"{share}, {memory:.0f} MiB, {failed} marked FAILED",
            )


def run():
    core, load_core = common.cores()
    os.sched_setaffinity(0, {load_core})
    raise_descriptor_limit()
    # The backend for 500 servers listens on every address, which only a namespace keeps private.
    with private_network(), tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        backends = [throughput.start_backend(stack, folder, load_core) for _ in range(2)]
        rows = [
            *at_rest(folder, core),
            *held_connections(folder, backends[0], core, load_core),
            *storm(folder, backends, core),
            *many_servers(folder, core, load_core),
        ]
    common.print_table(["Alone", "Measured"], rows)


if __name__ == "__main__":
    common.main(run)
