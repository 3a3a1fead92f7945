"""The two tests that a new pod of the chart must pass, before an upgrade goes on to the next node.

``deploy/chart/files/pod.sh`` runs them. FOLDER is the pod's own. Its probe looks there for ``proven``.

    try FOLDER FLAG...     Before it takes over: with these flags, some server must pass its check.
    soak FOLDER SECONDS    Afterwards: the service must work for that long, without a break.
"""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from twisted.internet.defer import Deferred

from lbservice.base.address import Address
from lbservice.base.clock import Reactor, within
from lbservice.base.errors import Refused, UserError
from lbservice.base.outcome import Fault, Outcome
from lbservice.cli.client import Client
from lbservice.cli.oneshot import Network, run_once
from lbservice.cli.service import read_flags
from lbservice.config.configuration import Configuration
from lbservice.health.probes import NetworkProbe
from lbservice.reporting.pods import PodsState
from lbservice.store.database import peek
from lbservice.store.folder import DATABASE_FILE

# Files in the pod's folder.
_PID = "pid"
_PROVEN = "proven"
_STEERING_WORKED = "steering-worked"

_LOOK_EVERY = 0.5

Pool = dict[str, Any]


def _running_pools() -> list[Pool]:
    """As the process that has the state folder describes them."""
    client = Client(None, os.environ["STATE_DIRECTORY"], None, None)
    return list(client.call("GET", "/api/pools")["pools"])


def _steering_states(pools: list[Pool]) -> set[str]:
    return {pool["pods"]["state"] for pool in pools if pool["pods"]}


async def _failure_of(network: Network, server: Address) -> str | None:
    """Why the server fails one check, or None if it passes."""
    pool = network.pool
    probe = NetworkProbe(network.connector, pool, network.credentials, server)
    try:
        finding = await within(network.reactor, pool.connect_timeout + pool.check.timeout, probe.check())
    except Fault as fault:
        return f"{server}: {fault.detail}"
    except TimeoutError:
        return f"{server}: timed out"
    probe.disconnect()
    # The service makes do with a 403. But a mistyped path gets that answer, and would leave the checks blind.
    return None if finding.outcome is Outcome.PASSED else f"{server}: {finding.detail}"


def try_flags(folder: Path, flags: Sequence[str]) -> None:
    configuration = Configuration.read(read_flags(flags))
    saved = peek(configuration.settings.state_dir / DATABASE_FILE)

    async def check_servers(reactor: Reactor) -> None:
        for name, pool in configuration.settings.pools.items():
            network = Network(reactor, pool, configuration.credentials[name])
            (await network.starting_members(saved)).stop()
            checks = [Deferred.fromCoroutine(_failure_of(network, server)) for server in network.servers]
            failures = [await check for check in checks]
            if None not in failures:
                raise Refused(f"no server passes its check: {'; '.join(filter(None, failures))}")

    run_once(check_servers)
    # On some nodes pods cannot be steered at all. That must not hold an upgrade back for ever.
    with suppress(UserError):
        if _steering_states(_running_pools()) - {PodsState.OFF}:
            (folder / _STEERING_WORKED).touch()


def _obstacle(folder: Path) -> str | None:
    """Why this pod's service does not count as working just now, or None if it does."""
    try:
        is_in_charge = bool((folder / _PID).read_text())
    except FileNotFoundError:
        is_in_charge = False
    if not is_in_charge:
        return "its service has not taken over"
    try:
        pools = _running_pools()
    except UserError as error:
        return str(error)
    if not all(any(server["good"] for server in pool["servers"]) for pool in pools):
        return "no server is good"
    if (folder / _STEERING_WORKED).exists() and PodsState.OFF in _steering_states(pools):
        return "it cannot steer pods, and the pod before it could"
    return None


def soak(folder: Path, seconds: float) -> None:
    """Waits for as long as it takes. The pod's startup probe decides when to give up."""
    working_since, told = time.monotonic(), None
    while (obstacle := _obstacle(folder)) or time.monotonic() < working_since + seconds:
        if obstacle:
            working_since = time.monotonic()
            if obstacle != told:
                print(f"This pod is not ready: {obstacle}", flush=True)
        told = obstacle
        time.sleep(_LOOK_EVERY)
    (folder / _STEERING_WORKED).unlink(missing_ok=True)
    (folder / _PROVEN).touch()
    print("This pod is ready", flush=True)


def main(verb: str, folder: str, *words: str) -> None:
    try:
        if verb == "try":
            try_flags(Path(folder), words)
        else:
            soak(Path(folder), float(words[0]))
    except UserError as error:
        sys.exit(f"lbservice: this pod does not take over from the running one: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
