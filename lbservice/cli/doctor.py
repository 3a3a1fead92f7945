"""``lbservice doctor``: tries a configuration once, and explains what it finds."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from twisted.internet.defer import Deferred, DeferredSemaphore

from lbservice.base.address import Address
from lbservice.base.clock import Reactor, sleep
from lbservice.base.errors import BadInput, PortInUse, UserError
from lbservice.base.log import Log
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import plural
from lbservice.cli.advice import fix_for
from lbservice.cli.client import Client
from lbservice.cli.examination import OK, PROBLEM, WARNING, Examination, Report
from lbservice.cli.host.fit import state_dir_of, unit_problems
from lbservice.cli.oneshot import Network, SavedInMemory, run_once
from lbservice.cli.pods_examination import examine_steering
from lbservice.cli.service import json_asked, read_flags, write_json
from lbservice.config.configuration import Configuration
from lbservice.discovery.bypass import find_bypass
from lbservice.discovery.membership import names_only_us
from lbservice.discovery.sources import ListSource, Source, SourceContext
from lbservice.fleet.source import FleetSource
from lbservice.proxy.listener import bind
from lbservice.store.database import Saved, peek
from lbservice.store.folder import CONTACT_FILE, DATABASE_FILE
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import say

_DISCOVERY_TIMEOUT = 10.0
_AT_ONCE = 32


def _if_gone(network: Network, server: Address, has_list: bool) -> str:
    """The fix for a dead default that only the store still names, such as a retired balancer."""
    pool = network.pool
    if server in (pool.default, network.credentials.kubeconfig_server):
        return ""
    # The service refuses to clear the default of a pool that has no other server.
    verb, argument = ("clear", "--none") if has_list else ("replace", "ADDRESS")
    command = f"lbservice set-default {argument} --pool {pool.name}"
    return f"this default was saved earlier; if it is retired, {verb} it with {command}"


def _served_now(state_dir: Path) -> set[str]:
    """The addresses that the service with this state folder says it listens on, if it runs."""
    with suppress(UserError, OSError):
        if (state_dir / CONTACT_FILE).exists():
            pools = Client(None, str(state_dir), None, None).call("GET", "/api/pools")["pools"]
            return {address for pool in pools for address in pool["listen"]}
    return set()


def _examine_settings(network: Network, report: Report, served: set[str]) -> None:
    pool, credentials = network.pool, network.credentials
    for address in pool.listen:
        if str(address) in served:
            report.add(OK, "listen", f"lbservice listens on {address}")
            continue
        try:
            bind(address, pool.label("listen"), pool.freebind).close()
            report.add(OK, "listen", f"{address} is free")
        except PortInUse as error:
            report.add(
                WARNING,
                "listen",
                f"{address} is in use",
                f"this is expected if lbservice is running; otherwise {error.fix}",
            )
        except BadInput as error:
            report.add(PROBLEM, "listen", error.problem, error.fix or "choose another address")
    for concern in credentials.concerns:
        report.add(
            WARNING,
            "settings",
            concern.problem,
            concern.fix or "set check.ca (--ca), and leave check.insecure off",
        )
    if (tls := credentials.access.tls) and tls.client_validity:
        report.expiry("client cert", tls.client_validity, "renew the checks' client certificate")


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


async def _examine_pool(network: Network, saved: Saved, served: set[str]) -> list[Report]:
    reactor, pool, credentials = network.reactor, network.pool, network.credentials
    report = Report(pool.name)
    _examine_settings(network, report, served)

    members = await network.starting_members(saved)
    if (named := credentials.kubeconfig_server) and (
        bypass := await find_bypass(pool, named, network.dialer, SavedInMemory(saved))
    ):
        report.add(WARNING, "kubelet", bypass.problem, bypass.fix)
    context = SourceContext(reactor, Log(pool.name), network, network.workers, network.workers)
    if pool.discovery.can_start(credentials.waiting):
        source = ListSource(context, pool.discovery, members, None)
        await _examine_source(reactor, source, report, "discovery")
    if pool.fleet and not credentials.waiting:
        fleet = FleetSource(context, pool.fleet, lambda orders: None)
        await _examine_source(reactor, fleet, report, "fleet")
    if (pool.pods or pool.steer) and not credentials.waiting:
        network.servers = members.known
        await examine_steering(network, report)
    members.stop()
    if not members.known and network.own_server:
        error = names_only_us(pool, network.own_server)
        report.add(PROBLEM, "servers", error.problem, error.fix)
    elif not members.known:
        report.add(PROBLEM, "servers", "the pool has no server", "set servers or default")

    slots = DeferredSemaphore(_AT_ONCE)
    running: list[Deferred[Report]] = []
    for server in members.known:
        role = "listed" if server in members.listed else "default" if server == members.default else "standby"
        if_gone = _if_gone(network, server, bool(members.listed)) if role == "default" else ""
        running.append(slots.run(Examination(network, server, role, if_gone).run))
    examined = [await examination for examination in running]
    outcomes = {of_server.outcome for of_server in examined}
    if Outcome.DECLINED in outcomes and Outcome.PASSED not in outcomes:
        fix = f"see why the servers have no leader, or correct {pool.label('check.path')}"
        report.add(PROBLEM, "servers", "no server passes its check, so every client is refused", fix)
    return [report, *examined]


def _reports(words: Sequence[str]) -> list[Report]:
    source = read_flags(words)
    configuration = Configuration.read(source)
    settings = configuration.settings
    state_dir = state_dir_of(settings, source)
    saved, served = peek(state_dir / DATABASE_FILE), _served_now(state_dir)

    async def examine(reactor: Reactor) -> list[Report]:
        reports = []
        for name, pool in settings.pools.items():
            network = Network(reactor, pool, configuration.credentials[name])
            reports += await _examine_pool(network, saved, served)
        return reports

    problems, is_for_unit = unit_problems(settings, source.file)
    reports = run_once(examine)
    for problem in problems:
        reports[0].add(PROBLEM if is_for_unit else WARNING, "unit", problem.problem, problem.fix)
    return reports


def _document(report: Report) -> dict[str, Any]:
    findings = [
        {"verdict": verdict.lower(), "step": step, "found": found, "fix": fix or None}
        for verdict, step, found, fix in report.lines
    ]
    server = str(report.server) if report.server else None
    return {"pool": report.pool, "server": server, "role": report.role, "findings": findings}


def _print(report: Report) -> None:
    say(f"{report.server} ({report.role})" if report.server else f"pool {report.pool}")
    for verdict, step, found, fix in report.lines:
        say(f"  {verdict:<8} {step:<12} {found}")
        if fix:
            say(f"  {'':<8} {'fix:':<12} {fix}")
    say("")


def doctor(words: Sequence[str]) -> int:
    with json_asked(words, {"problems": 1, "warnings": 0, "reports": []}) as (as_json, flags):
        reports = _reports(flags)
    verdicts = [line.verdict for report in reports for line in report.lines]
    problems, warnings = verdicts.count(PROBLEM), verdicts.count(WARNING)
    if as_json:
        write_json({"problems": problems, "warnings": warnings, "reports": list(map(_document, reports))})
    else:
        for report in reports:
            _print(report)
        say(f"{plural(problems, 'problem')}, {plural(warnings, 'warning')}.")
    return Exit.FAILED if problems else Exit.DONE
