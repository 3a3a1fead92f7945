"""``lbservice doctor``: tries a configuration once, and explains what it finds."""

from collections.abc import Sequence
from typing import Any

from twisted.internet.defer import Deferred, DeferredSemaphore

from lbservice.base.address import Address
from lbservice.base.clock import Reactor, WallClock, sleep
from lbservice.base.errors import BadInput, PortInUse
from lbservice.base.log import Log
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import plural
from lbservice.cli.examination import OK, PROBLEM, WARNING, Examination, Report, fix_for
from lbservice.cli.exits import Exit
from lbservice.cli.oneshot import Network, run_once
from lbservice.cli.output import say
from lbservice.cli.service import read_flags
from lbservice.config.configuration import Configuration
from lbservice.discovery.membership import Membership, Seed, offer_unless_own
from lbservice.discovery.sources import ListSource, Source, SourceContext
from lbservice.fleet.source import FleetSource
from lbservice.proxy.listener import bind
from lbservice.store.database import Saved, peek
from lbservice.store.folder import DATABASE_FILE

_DISCOVERY_TIMEOUT = 10.0
_AT_ONCE = 32


class _SavedInMemory:
    """What the service has saved. The doctor's changes to it are never written."""

    def __init__(self, saved: Saved) -> None:
        self._saved = saved

    def saved(self, pool: str, key: str) -> Any:
        return self._saved.get((pool, key))

    def save_soon(self, pool: str, key: str, value: Any) -> None:
        self._saved[pool, key] = value


def _known(members: Membership) -> list[Address]:
    return list(dict.fromkeys([*members.listed, *filter(None, [members.default]), *members.kept]))


def _examine_settings(network: Network, report: Report) -> None:
    pool, credentials = network.pool, network.credentials
    for address in pool.listen:
        try:
            bind(address, pool.label("listen"), pool.freebind).close()
            report.add(OK, "listen", f"{address} is free")
        except PortInUse as error:
            report.add(WARNING, "listen", f"{address} is in use", f"fine if lbservice runs; else {error.fix}")
        except BadInput as error:
            report.add(PROBLEM, "listen", error.problem, error.fix or "choose another address")
    for concern in credentials.concerns:
        report.add(WARNING, "settings", concern.problem, concern.fix or "give a CA, and verify against it")
    if (tls := credentials.access.tls) and tls.client_expiry:
        report.expiry("client cert", tls.client_expiry, "renew the checks' client certificate")


async def _examine_source(reactor: Reactor, source: Source, report: Report, step: str) -> None:
    health, deadline = source.health, reactor.seconds() + _DISCOVERY_TIMEOUT
    while health.last_success is None and not health.failing and reactor.seconds() < deadline:
        await sleep(reactor, 0.02)
    source.stop()
    if health.last_success is not None:
        report.add(OK, step, health.detail)
    elif health.last_error and not health.fault:
        report.add(PROBLEM, step, health.last_error[1], f"correct the {step} settings, or what they name")
    else:
        fault = health.fault or Fault(Outcome.TIMEOUT, "timed out")
        lacks_role = step == "fleet" and fault.cause is Cause.FORBIDDEN
        report.add(
            PROBLEM, step, fault.detail, "apply deploy/fleet-rbac.yaml" if lacks_role else fix_for(fault)
        )


async def _examine_pool(network: Network, saved: Saved) -> list[Report]:
    reactor, pool, credentials = network.reactor, network.pool, network.credentials
    report = Report(f"pool {pool.name}")
    _examine_settings(network, report)

    members = Membership(
        pool.name, reactor, WallClock(reactor), _SavedInMemory(saved), lambda why, actor: None
    )
    members.configure(Seed.of(pool, credentials))
    if credentials.kubeconfig_server:
        await offer_unless_own(members, network.dialer, credentials.kubeconfig_server)
    network.servers = _known(members)
    context = SourceContext(reactor, Log(pool.name), network, network.workers, network.workers)
    if pool.discovery.can_start(credentials.waiting):
        source = ListSource(context, pool.discovery, credentials.access.tls is not None, members, None)
        await _examine_source(reactor, source, report, "discovery")
    if pool.fleet and not credentials.waiting:
        fleet = FleetSource(context, pool.fleet, lambda orders: None)
        await _examine_source(reactor, fleet, report, "fleet")
    members.stop()
    if not _known(members):
        report.add(PROBLEM, "servers", "there is none", "name one in servers or default")

    slots = DeferredSemaphore(_AT_ONCE)
    running: list[Deferred[Report]] = []
    for server in _known(members):
        role = "listed" if server in members.listed else "default" if server == members.default else "standby"
        running.append(slots.run(Examination(network, server, role).run))
    return [report, *[await examination for examination in running]]


def doctor(words: Sequence[str]) -> int:
    configuration = Configuration.read(read_flags(words))
    settings = configuration.settings
    saved = peek(settings.state_dir / DATABASE_FILE)

    async def examine(reactor: Reactor) -> list[Report]:
        reports = []
        for name, pool in settings.pools.items():
            reports += await _examine_pool(Network(reactor, pool, configuration.credentials[name]), saved)
        return reports

    verdicts = []
    for report in run_once(examine):
        say(report.title)
        for verdict, step, found, fix in report.lines:
            verdicts.append(verdict)
            say(f"  {verdict:<8} {step:<12} {found}")
            if fix:
                say(f"  {'':<8} {'fix:':<12} {fix}")
        say("")
    say(f"{plural(verdicts.count(PROBLEM), 'problem')}, {plural(verdicts.count(WARNING), 'warning')}.")
    return Exit.FAILED if PROBLEM in verdicts else Exit.DONE
