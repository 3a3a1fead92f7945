import os
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.namespace import private_network
from tests.support.pki import Pki
from tests.support.servers import Client, FakeServer, RawServer
from tests.support.service import QUICK, Service

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"a skip fails in CI: {report.longrepr}"
    return report


def pytest_terminal_summary(terminalreporter):
    """One line for each thing that this machine lacks, in place of one for each test."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[-1].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section("skipped on this machine")
        for reason, count in reasons.most_common():
            terminalreporter.line(f"{count:5} skipped: {reason}")
        terminalreporter.line("To run them, use .ci/run as root on Debian. It installs what they need.")


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def network():
    with private_network() as network:
        yield network


@pytest.fixture
def make_server(pki, cleanup):
    """HTTPS, unless ``tls`` says otherwise."""

    def make(name="server", tls=True, address=None, kind=FakeServer):
        server = kind(name, pki.serving() if tls is True else tls or None, address)
        cleanup.callback(server.stop)
        return server

    return make


@pytest.fixture
def raw_server(cleanup):
    def make(serve, address=None):
        server = RawServer(serve, address)
        cleanup.callback(server.stop)
        return server

    return make


@pytest.fixture
def make_service(tmp_path, cleanup):
    """Not yet started. Whatever the test does, it must never log a traceback."""
    services = []

    def make(pool=None, **top):
        services.append(Service(tmp_path / f"service{len(services)}", pool, **top))
        cleanup.callback(services[-1].stop)
        return services[-1]

    yield make
    for service in services:
        service.stop()
        assert "Traceback" not in service.log, service.log[-6000:]


@pytest.fixture
def balance(make_service, pki):
    """Starts a service with quick HTTPS checks in front of these servers, and waits until they are good."""

    def start(*servers, top=None, **pool):
        pool.setdefault("check", {"ca": pki.ca, **QUICK})
        return make_service({"servers": list(servers), **pool}, **(top or {})).start().wait_good(*servers)

    return start


@pytest.fixture
def hold(pki, cleanup):
    """Opens connections through a service. Returns them, each with the name of its server."""

    def open_some(service, count=1, listen=None):
        clients = [Client(listen or service.listen, pki.trusting()) for _ in range(count)]
        for client in clients:
            cleanup.callback(client.close)
            client.server = client.ask()
        return clients

    return open_some
