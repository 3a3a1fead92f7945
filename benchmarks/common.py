"""Starting the balancers under test, and reporting."""

import os
import platform
import re
import socket
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.programs import run as run_program
from tests.support.service import Service
from tests.support.waiting import wait_for

# HAProxy 3.0, which .ci/install-tools unpacks.
HAPROXY = str(needs.ROOT / ".tools/debian-13/bin/haproxy")
_STREAM_MODULE = Path("/usr/lib/nginx/modules/ngx_stream_module.so")


def main(run):
    try:
        sys.exit(run())
    except pytest.skip.Exception as lack:
        sys.exit(f"This {lack}.")


def cores():
    """One for the balancer, and one for everything else."""
    available = sorted(os.sched_getaffinity(0))
    if len(available) < 2:
        pytest.skip("needs two cores")
    return available[:2]


def hardware():
    model = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    return (
        f"{os.cpu_count()} cores of {model}, Linux {platform.release()}, Python {platform.python_version()}"
    )


def peer_versions():
    told = [
        run_program(needs.program(HAPROXY), "-v").stdout,
        run_program(needs.program("nginx"), "-v").stderr,
    ]
    return "HAProxy {} and nginx {}".format(*(re.search(r"\d+\.\d+\.\d+", text)[0] for text in told))


def accepts(address):
    with suppress(OSError), socket.create_connection(address, 1):
        return True


def pinned_to(core):
    return {} if core is None else {"preexec_fn": lambda: os.sched_setaffinity(0, {core})}


@contextmanager
def running(words, address, core=None):
    with subprocess.Popen(
        words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **pinned_to(core)
    ) as process:
        try:
            wait_for(lambda: accepts(address), f"{words[0]} to listen")
            yield process
        finally:
            process.kill()


def nginx(folder, address, body, core=None):
    config = folder / f"nginx-{address.port}.conf"
    module = f"load_module {_STREAM_MODULE};" if _STREAM_MODULE.exists() else ""
    config.write_text(
        f"{module} daemon off; master_process off; error_log stderr emerg; pid {config}.pid;"
        f"worker_rlimit_nofile 16000; events {{ worker_connections 15000; }} {body}"
    )
    return running([needs.program("nginx"), "-p", folder, "-e", "stderr", "-c", config], address, core)


def haproxy(folder, address, body, core=None, tuning=""):
    config = folder / f"haproxy-{address.port}.cfg"
    config.write_text(
        f"global\n nbthread 1\n maxconn 6000\n{tuning}\n"
        "defaults\n mode tcp\n timeout connect 5s\n timeout client 1h\n timeout server 1h\n"
        f"listen pool\n bind {address}\n{body}\n"
    )
    return running([needs.program(HAPROXY), "-db", "-f", config], address, core)


@contextmanager
def lbservice(folder, address, pool, core=None, env=None, runner=None, **top):
    service = Service(folder / f"lbservice-{address.port}", {"listen": address, **pool}, **top)
    service.listen = address
    try:
        yield service.start(env=env, runner=runner, **pinned_to(core))
    finally:
        service.stop()


def cpu_seconds(pid):
    """Of all its threads, with the kernel's work on their behalf."""
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def timed(act):
    began = time.perf_counter()
    act()
    return time.perf_counter() - began


def summary(values):
    """The median, and the range."""
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})"


def print_table(head, rows):
    print()
    for row in (head, ["---"] * len(head), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)
