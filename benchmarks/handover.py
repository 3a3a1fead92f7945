"""What a restart costs open connections and new clients, beside HAProxy's and nginx's reloads."""

import argparse
import itertools
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from benchmarks import common
from lbservice.net.sockets import reset
from lbservice.proxy.capacity import raise_descriptor_limit
from tests.support import needs
from tests.support.handover_systemd import Manager
from tests.support.namespace import private_network
from tests.support.released import unpack_release
from tests.support.servers import Repeating, free_address
from tests.support.service import BIN, Service, memory_kib
from tests.support.waiting import wait_for

# What a balancer needs besides two descriptors for each connection.
SPARE_DESCRIPTORS = 300
# A restart may cost something a little after it has ended, too.
AFTERMATH = 1.0
_NGINX_STREAM = Path("/usr/lib/nginx/modules/ngx_stream_module.so")


def echo(listener):
    """A client that says "d" then gets a download without end, in records of 16 KiB as from a TLS server."""
    poller, socks, record = select.epoll(), {}, bytes(1 << 14)
    poller.register(listener, select.EPOLLIN)
    while True:
        for fd, flags in poller.poll():
            if fd == listener.fileno():
                sock = listener.accept()[0]
                socks[sock.fileno()] = sock
                poller.register(sock, select.EPOLLIN)
                continue
            with suppress(OSError):
                data = record if flags == select.EPOLLOUT else socks[fd].recv(100)
                if data == b"d":
                    poller.modify(fd, select.EPOLLOUT)
                if socks[fd].send(data, socket.MSG_DONTWAIT):
                    continue
            socks.pop(fd).close()


def answers(sock):
    with suppress(OSError):
        sock.sendall(b"x")
        return sock.recv(1) == b"x"
    return False


def is_served(address):
    with suppress(OSError), socket.create_connection(address, 30) as sock:
        return answers(sock)
    return False


def time_each(act, done, results):
    while not done.wait(0.001):
        began = time.monotonic()
        results.append((act(), time.monotonic() - began))


def clients(address, count, orders):
    """Between each two orders, a byte goes down one held connection after another, and new clients come."""
    held = []
    for _ in range(count):
        held.append(socket.create_connection(address, 30))
        assert answers(held[-1])
    turns = itertools.cycle(held)
    orders.send("held")
    while orders.recv():
        done, old, new = threading.Event(), [], []
        threads = [
            threading.Thread(target=time_each, args=[lambda: answers(next(turns)), done, old]),
            threading.Thread(target=time_each, args=[lambda: is_served(address), done, new]),
        ]
        for thread in threads:
            thread.start()
        orders.recv()
        done.set()
        for thread in threads:
            thread.join()
        closed, refused = sum(not answers(sock) for sock in held), sum(not served for served, _ in new)
        orders.send((closed, refused, max(took for _, took in old), max(took for _, took in new)))


@contextmanager
def in_a_process(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


# Each balancer yields a function that restarts it, and one that counts its processes that relay.


@contextmanager
def take_over(folder, address, backend, count):
    with common.lbservice(folder, address, {"servers": [backend]}) as service:
        yield service.take_over, lambda: service.processes_running


@contextmanager
def systemctl_restart(folder, address, backend, count):
    service = Service(folder / "systemd", {"listen": address, "servers": [backend]})
    service.listen = address
    with closing(Manager(service, activated=True)) as manager:
        manager.start()
        yield manager.restart, lambda: service.processes_running


@contextmanager
def master_and_workers(words, address, reload_signal):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, start_new_session=True, **quiet) as master:

        def workers():
            return set(Path(f"/proc/{master.pid}/task/{master.pid}/children").read_text().split())

        def reload():
            before = workers()
            master.send_signal(reload_signal)
            wait_for(lambda: workers() - before, "a new worker")

        try:
            wait_for(lambda: is_served(address), f"{words[0]} to listen")
            yield reload, lambda: len(workers())
        finally:
            os.killpg(master.pid, signal.SIGKILL)


def haproxy(folder, address, backend, count):
    config = folder / "haproxy.cfg"
    config.write_text(
        f"global\n nbthread 1\n maxconn {count + 50}\n"
        "defaults\n mode tcp\n timeout connect 5s\n timeout client 1h\n timeout server 1h\n"
        f"listen pool\n bind {address}\n server one {backend}\n"
    )
    words = [needs.program(common.HAPROXY), "-W", "-db", "-f", config]
    return master_and_workers(words, address, signal.SIGUSR2)


def nginx(folder, address, backend, count):
    config = folder / "nginx.conf"
    module = f"load_module {_NGINX_STREAM};" if _NGINX_STREAM.exists() else ""
    config.write_text(
        f"{module} daemon off; pid {config}.pid; events {{ worker_connections {2 * count + 100}; }}"
        f"stream {{ server {{ listen {address}; proxy_pass {backend}; }} }}"
    )
    words = [needs.program("nginx"), "-p", folder, "-e", "stderr", "-c", config]
    return master_and_workers(words, address, signal.SIGHUP)


BALANCERS = {
    "lbservice `--take-over`": take_over,
    "lbservice, descriptor store": systemctl_restart,
    "HAProxy, reload": haproxy,
    "nginx, reload": nginx,
}


def measure(balancer, backend, count, rounds):
    address, (orders, theirs), results = free_address(), multiprocessing.Pipe(), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        restart, processes = stack.enter_context(balancer(folder, address, backend, count))
        stack.enter_context(in_a_process(clients, address, count, theirs))
        theirs.close()
        orders.recv()
        for _ in range(rounds):
            orders.send("begin")
            restart()
            time.sleep(AFTERMATH)
            orders.send("end")
            results.append(orders.recv())
        closed, refused, pauses, waits = zip(*results, strict=True)
        milliseconds = [common.summary([1000 * value for value in values]) for values in (pauses, waits)]
        return [max(closed), sum(refused), *milliseconds, processes() - 1]


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def with_stalled_downloads(count, release):
    """One take-over, from that release if one is named."""
    with private_network(), ExitStack() as stack:
        # With the usual buffers, thousands of downloads take all the memory that the machine allows TCP.
        Path("/proc/sys/net/ipv4/tcp_rmem").write_text("4096 32768 65536")
        Path("/proc/sys/net/ipv4/tcp_wmem").write_text("4096 16384 32768")
        backend = free_address()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        listener = stack.enter_context(socket.create_server(backend, backlog=4096))
        stack.enter_context(in_a_process(echo, listener))
        env = release and unpack_release(folder / "release", release)
        service = stack.enter_context(
            common.lbservice(folder, free_address(), {"servers": [backend]}, env=env)
        )
        for _ in range(count):
            stack.callback(reset, sock := socket.socket())
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            # An Ethernet's packets, for which the kernel keeps a smaller send buffer than for loopback's.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1448)
            sock.connect(service.listen)
            sock.sendall(b"d")
            sock.recv(1)
        old, quiet = service.process.pid, stack.enter_context(service.connect())

        def is_idle():
            before = common.cpu_seconds(old)
            time.sleep(1)
            return common.cpu_seconds(old) - before < 0.05

        wait_for(is_idle, "every download to stall", timeout=120)
        resting, peaks = memory_kib(old) / 1024, Repeating(lambda: peak_mib(old), 0.002)
        with peaks, Repeating(lambda: (answers(quiet), time.monotonic()), 0.002) as pings:
            service.take_over()
            time.sleep(AFTERMATH)
        assert all(answered for answered, _ in pings.results)
        assert service.server(backend)["connections"] == count + 1, service.log[-3000:]
        pause = max(later - earlier for (_, earlier), (_, later) in itertools.pairwise(pings.results))
        figures = (1000 * pause, resting, max(peaks.results), peak_mib(service.process.pid))
        return [f"{count:,}, from {release or 'this release'}", *(f"{figure:,.0f}" for figure in figures)]


def start_up_time(backend, rounds):
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(rounds):
            service, began = Service(Path(folder), {"servers": [backend]}), time.monotonic()
            service.launch(runner=[BIN / "lbservice", "run"])
            service.wait(lambda service=service: is_served(service.listen))
            times.append(1000 * (time.monotonic() - began))
            service.stop()
    return common.summary(times)


def run():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connections", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--stalled", type=int, default=9000)
    arguments = parser.parse_args()
    most = (raise_descriptor_limit() - SPARE_DESCRIPTORS) // 2
    if max(arguments.connections) > most:
        print(f"The hard limit on open files leaves room for {most:,} connections only.")
    stalled = [with_stalled_downloads(min(arguments.stalled, most), release) for release in (None, "0.3.0")]
    head = ["Stalled downloads", "Pause, ms", "MiB before", "Old process's peak", "New process's peak"]
    common.print_table(head, stalled)
    backend = free_address()
    with socket.create_server(backend, backlog=4096) as listener, in_a_process(echo, listener):
        rows = [
            [name, f"{count:,}", *measure(balancer, backend, count, arguments.rounds)]
            for count in (min(count, most) for count in arguments.connections)
            for name, balancer in BALANCERS.items()
        ]
        start_up = start_up_time(backend, arguments.rounds)
    head = ["", "Held", "Closed", "Refused", "Pause, ms", "New client's wait, ms", "Old processes left"]
    common.print_table(head, rows)
    print(f"\nlbservice's start to its first relayed byte: {start_up} ms. On {common.hardware()}.")


if __name__ == "__main__":
    common.main(run)
