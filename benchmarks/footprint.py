"""Memory, CPU at rest, start-up time, and behaviour with many connections and many servers."""

import argparse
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
from tests.support.service import BIN, Service, memory_kib

HELD = 5000
RUN = [BIN / "lbservice", "run"]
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


def mebibytes(service):
    return f"{memory_kib(service.process.pid) / 1024:.1f} MiB"


def at_rest(folder, core, seconds):
    pki = Pki(folder / "pki")
    servers = [FakeServer(name, pki.serving()) for name in "abc"]
    pool = {"servers": servers, "check": {"ca": pki.ca}}
    with common.lbservice(folder, free_address(), pool, core, runner=RUN) as service:
        service.wait_good(*servers).request("GET", "/metrics")
        # Checks rest once their server has passed for a minute.
        time.sleep(65)
        for server in servers:
            server.requests.clear()
        share = cpu_share(service.process.pid, 10 * seconds)
        checks = sum(len(server.requests) for server in servers) / (10 * seconds)
        yield "Resident memory at rest", mebibytes(service), "60 MiB"
        service.request("GET", "/")
        yield "The same, once a page has been opened", mebibytes(service), ""
    yield "CPU at rest, three HTTPS-checked servers", share, "1%"
    yield "Checks a second, to all three", f"{checks:.2f}", "1.3"

    def answers():
        with suppress(OSError):
            return ask_once(service.listen, trust)

    starts, trust = [], pki.trusting()
    for _ in range(5):
        service, began = Service(folder / "start", pool), time.monotonic()
        service.launch(runner=RUN, **common.pinned_to(core)).wait(answers)
        starts.append(time.monotonic() - began)
        service.stop()
    yield "Start to first proxied byte, in seconds", common.summary(starts), "1.5"
    for server in servers:
        server.stop()


def new_connections(address, pid, core, seconds):
    costs = [throughput.measure(address, pid, "new connections", seconds, core)[1] for _ in range(3)]
    return f"{median(costs):.0f} µs"


def held_connections(folder, backend, core, load_core, seconds):
    with ExitStack() as stack:
        balancers = {name: rest for name, *rest in throughput.start_balancers(stack, folder, backend, core)}
        costs, memory = [new_connections(*balancers["lbservice"], load_core, seconds)], []
        for name in ("lbservice", "lbservice, plain relay", "HAProxy", "nginx"):
            address, pid = balancers[name]
            with ExitStack() as held:
                hold(held, address, 1)
                before = memory_kib(pid)
                hold(held, address, HELD)
                memory.append(f"{name} {(memory_kib(pid) - before) / HELD:.2f} KiB")
                if name == "lbservice":
                    costs.append(new_connections(address, pid, load_core, seconds))
    yield f"Memory for each of {HELD:,} idle connections", "; ".join(memory), "1.5 KiB"
    yield f"CPU for a new connection, with none and with {HELD:,} held", " and ".join(costs), "no growth"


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
            "none of either",
        )


def many_servers(folder, core, load_core, seconds):
    port = free_address().port
    with ExitStack() as stack:
        throughput.start_backend(stack, folder, load_core, Address("0.0.0.0", port))
        servers = [Address(f"127.1.{n // 250}.{n % 250 + 1}", port) for n in range(500)]
        for policy in ("failover", "spread"):
            costs = []
            for count in (5, 500):
                check = {"type": "http", "interval": 10, "rise": 1}
                pool = {"servers": servers[:count], "policy": policy, "check": check}
                with common.lbservice(folder, free_address(), pool, core) as service:
                    service.wait(lambda: service.pool()["status"] == "ok")
                    costs.append(new_connections(service.listen, service.process.pid, load_core, seconds))
            label = f"The same under `{policy}`, with 5 and with 500 servers checked every 10 s"
            yield label, " and ".join(costs), "no growth"
        with common.lbservice(
            folder, free_address(), {"servers": servers, "check": {"type": "http"}}, core, runner=RUN
        ) as service:
            service.wait(lambda: service.pool()["status"] == "ok")
            share = cpu_share(service.process.pid, 5 * seconds)
            failed = service.log.count("->FAILED")
            yield (
                "With 500 servers, HTTP checks every second, before they rest",
                f"{share}, {mebibytes(service)}, {failed} marked FAILED",
                "",
            )


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=int, default=3, help="for each load; CPU at rest gets ten times that"
    )
    seconds = parser.parse_args().seconds
    core, load_core = common.cores()
    os.sched_setaffinity(0, {load_core})
    raise_descriptor_limit()
    # The backend for 500 servers listens on every address, which only a namespace keeps private.
    with private_network(), tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        backends = [throughput.start_backend(stack, folder, load_core) for _ in range(2)]
        rows = [
            *at_rest(folder, core, seconds),
            *held_connections(folder, backends[0], core, load_core, seconds),
            *many_servers(folder, core, load_core, seconds),
            *storm(folder, backends, core),
        ]
    common.print_table(["Alone", "Measured", "Our limit"], rows)


if __name__ == "__main__":
    common.main(run)
