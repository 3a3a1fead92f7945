"""The doctor's examination of steering: the Service, both ways to it, the rules and the shared endpoints."""

import socket
from contextlib import closing

from lbservice.base.address import Address, as_ip
from lbservice.base.clock import within
from lbservice.base.errors import Unavailable
from lbservice.base.outcome import Fault, Outcome
from lbservice.cli.examination import OK, PROBLEM, WARNING, Report
from lbservice.cli.oneshot import Network
from lbservice.discovery.asker import ASK_TIMEOUT, Asker
from lbservice.net.certificate import Certificate
from lbservice.net.channel import Connector
from lbservice.net.dial import Dialer
from lbservice.net.http import HttpClient
from lbservice.net.poller import ReactorPoller
from lbservice.pods import wording
from lbservice.pods.kernel.firewall import NoPrivilege, explain, open_netlink
from lbservice.pods.kernel.nftables import Table
from lbservice.pods.kernel.rules import FAMILIES, TABLE
from lbservice.pods.kernel.signals import Signals
from lbservice.pods.service_address import ask_for_service


async def examine_steering(network: Network, report: Report) -> None:
    service = await _find_service(network, report) if network.pool.pods else None
    for endpoint in network.pool.steer:
        await _examine_endpoint(network, endpoint, report)
    try:
        is_steering = _is_steering()
    except NoPrivilege as error:
        report.add(WARNING, "kernel", f"the rest is not checked, since {error.problem}", "run doctor as root")
        return
    except Unavailable as error:
        report.add(PROBLEM, "kernel", error.problem, error.fix)
        return
    report.add(OK, "kernel", "this process may read the kernel's firewall rules, and send raw packets")
    if service:
        await _try_kube_proxy(network, service, report)
    if not is_steering:
        fix = "this is expected if lbservice is not running; if it is, lbservice status says why"
        report.add(WARNING, "rules", "no process is steering on this node", fix)
        return
    report.add(OK, "rules", "the steering rules are in force")
    if service and (fault := await _ask_through(network, _dialer(network), service)):
        report.add(
            PROBLEM, "diversion", f"a request to {service} failed: {fault.detail}", "see lbservice status"
        )
    elif service:
        report.add(OK, "diversion", f"with the rules in force, a request from this host to {service} works")


async def _find_service(network: Network, report: Report) -> Address | None:
    with closing(Asker(network.reactor, network)) as asker:
        try:
            service = await asker.first_answer(ask_for_service)
        except Fault as fault:
            obstacle = wording.api_obstacle(fault)
            report.add(PROBLEM, "service", obstacle.problem, obstacle.fix)
            return None
    report.add(OK, "service", f"pods dial {service}")
    return service


async def _examine_endpoint(network: Network, endpoint: Address, report: Report) -> None:
    async def shake_hands(client: HttpClient) -> Certificate | None:
        await client.connect()
        return client.certificate

    with closing(Asker(network.reactor, network)) as asker:
        try:
            certificate = await asker.first_answer(shake_hands)
            if not as_ip(endpoint.host):
                await within(network.reactor, ASK_TIMEOUT, network.resolver.resolve(endpoint.host))
        except (Fault, TimeoutError) as error:
            detail = error.detail if isinstance(error, Fault) else "its name does not resolve in time"
            report.add(
                PROBLEM,
                "steer",
                f"{endpoint} cannot be steered: {detail}",
                "correct that, and run doctor again",
            )
            return
    if certificate and certificate.covers(endpoint.host):
        report.add(OK, "steer", f"the first server that answers has a certificate for {endpoint.host}")
    else:
        obstacle = (
            wording.no_certificate_for(endpoint.host, is_service=False)
            if certificate
            else wording.NO_CERTIFICATE_SEEN
        )
        report.add(PROBLEM, "steer", obstacle.problem, obstacle.fix)


def _is_steering() -> bool:
    """Whether some process has renewed the steering lately. It changes nothing."""
    try:
        Signals(socket.AF_INET).close()
        with closing(open_netlink()) as netlink:
            table = Table(netlink, TABLE)
            return any(
                table.age_of(ip.steering, bytes([ip.family])) < ip.steering.timeout
                for ip in FAMILIES.values()
            )
    except OSError as error:
        raise explain(error) from None


def _dialer(network: Network) -> Dialer:
    """As a pod dials: with no outbound proxy."""
    return Dialer(network.reactor, ReactorPoller(network.reactor), network.resolver)


async def _ask_through(network: Network, dialer: Dialer, service: Address) -> Fault | None:
    client = HttpClient(Connector(network.reactor, dialer.dial), service, network.credentials.access)
    try:
        await within(network.reactor, ASK_TIMEOUT, ask_for_service(client))
    except Fault as fault:
        return fault
    except TimeoutError:
        return Fault(Outcome.TIMEOUT, f"timed out, {client.stage}")
    finally:
        client.abort()
    return None


async def _try_kube_proxy(network: Network, service: Address, report: Report) -> None:
    dialer = _dialer(network)
    dialer.steered = [service]
    if fault := await _ask_through(network, dialer, service):
        fix = "check that kube-proxy runs, and that this pool's servers are those of this node's own cluster"
        report.add(
            WARNING,
            "kube-proxy",
            f"pods use kube-proxy when they are not steered, and a request through it fails: {fault.detail}",
            fix,
        )
    else:
        report.add(
            OK, "kube-proxy", "pods use kube-proxy when they are not steered, and it reaches the same cluster"
        )
