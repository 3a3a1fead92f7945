"""``drain --fleet`` and ``undrain --fleet``: edit the ConfigMap that every instance follows."""

import json
import math
import os
import random
import re
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lbservice.base.address import Address, parse_address
from lbservice.base.clock import Reactor, sleep, within
from lbservice.base.errors import BadInput, Refused
from lbservice.base.outcome import Fault, Outcome
from lbservice.base.text import span
from lbservice.cli.client import user_name
from lbservice.cli.exits import Unreachable, WaitedTooLong
from lbservice.cli.oneshot import Network, run_once
from lbservice.cli.output import finish, note
from lbservice.cli.remote import WAIT_FOR_GOOD
from lbservice.config.credentials import load_credentials
from lbservice.config.fields import parse_json
from lbservice.config.pools import config_map
from lbservice.config.settings import DEFAULT_FLEET, CheckSettings, PoolSettings
from lbservice.discovery.asker import LARGEST_ANSWER, fault_in, shaped
from lbservice.discovery.kubernetes import ENDPOINTS, servers_in_endpoints
from lbservice.fleet.orders import collection_path, read_orders
from lbservice.health.probes import read_answer
from lbservice.net.http import Response

_TIMEOUT = 10.0
_TRIES = 20
# How long instances take to hear of a change, with room to spare.
_SPREADING = 2.0
_DEFAULT_DEADLINE = PoolSettings("").drain_timeout

Entries = dict[str, str]


class Cluster:
    def __init__(self, reactor: Reactor, arguments: Namespace) -> None:
        usual = os.environ.get("KUBECONFIG", "").split(os.pathsep)[0] or "~/.kube/config"
        pool = PoolSettings(
            "fleet",
            listen=(),
            kubeconfig=Path(arguments.kubeconfig or usual).expanduser(),
            context=arguments.context,
            check=CheckSettings("https"),
            labels={"pools.fleet.kubeconfig": "--kubeconfig"},
        )
        credentials = load_credentials(pool, may_wait=False)
        assert credentials.kubeconfig_server is not None
        self.reactor = reactor
        self.config_map = config_map(arguments.configmap or DEFAULT_FLEET) or DEFAULT_FLEET
        self._network = Network(reactor, pool, credentials)
        self._server = credentials.kubeconfig_server

    async def call(
        self, method: str, path: str, body: object = None, server: Address | None = None
    ) -> Response:
        client = self._network.client_for(server or self._server)
        data = None if body is None else json.dumps(body).encode()
        try:
            return await within(self.reactor, _TIMEOUT, client.fetch(method, path, LARGEST_ANSWER, data))
        except (Fault, TimeoutError) as error:
            raise Unreachable(
                f"cannot reach the API server {client.address}: {str(error) or 'timed out'}"
            ) from None
        finally:
            client.close()

    async def edit(self, change: Callable[[Entries], Entries]) -> Entries:
        """The write names the version that was read, so a concurrent edit is never lost: ours is redone."""
        collection, name = collection_path(self.config_map), self.config_map.partition("/")[2]
        for attempt in range(_TRIES):
            found = await self.call("GET", f"{collection}/{name}")
            is_new = found.status == 404
            fresh = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}}
            document: Any = fresh if is_new else self._document(found)
            entries = document.get("data") or {}
            document["data"] = changed = change(dict(entries))
            if changed == entries:
                return changed
            target = ("POST", collection) if is_new else ("PUT", f"{collection}/{name}")
            written = await self.call(*target, document)
            if written.status not in (409, 429):
                self._document(written)
                return changed
            await sleep(self.reactor, random.uniform(0, 0.05 * (attempt + 1)))
        raise Refused(f"the ConfigMap {self.config_map} kept changing; try again")

    async def api_servers(self) -> list[Address]:
        """Empty if these credentials may not know."""
        with suppress(Refused, BadInput):
            return servers_in_endpoints(self._document(await self.call("GET", ENDPOINTS)))
        return []

    def _document(self, response: Response) -> Any:
        if response.status // 100 == 2:
            with suppress(BadInput):
                return shaped(parse_json(response.body, "it"), dict)
        raise Refused(f"the ConfigMap {self.config_map}: {fault_in(response)}")


def _key(server: Address) -> str:
    return re.sub(r"[^a-z0-9.-]", "_", str(server))[-253:]


def _without(entries: Entries, server: Address) -> Entries:
    keys = {key for key, order in read_orders(entries)[0].items() if order.server == server} | {_key(server)}
    return {key: entry for key, entry in entries.items() if key not in keys}


async def _drain(cluster: Cluster, arguments: Namespace) -> int:
    server = parse_address(arguments.server)
    timeout = max(_DEFAULT_DEADLINE, arguments.over or 0) if arguments.timeout is None else arguments.timeout
    if (arguments.over or 0) > timeout:
        raise BadInput(f"--over: {span(arguments.over)} does not fit in a timeout of {span(timeout)}")
    entry = {
        "server": str(server),
        "timeout": timeout,
        "over": arguments.over,
        "reason": arguments.reason,
        "by": user_name(),
    }
    known = await cluster.api_servers()
    if known and server not in known:
        note(f"warning: {server} is not among the cluster's API servers: {' '.join(map(str, known))}")

    def change(entries: Entries) -> Entries:
        drained = {order.server for order in read_orders(entries)[0].values()}
        if server not in drained and known and drained | {server} >= set(known) and not arguments.force:
            raise Refused("that would drain every API server, so instances would set it aside; use --force")
        text = json.dumps({key: value for key, value in entry.items() if value not in (None, "")})
        return _without(entries, server) | {_key(server): text}

    entries = await cluster.edit(change)
    if not arguments.wait:
        return finish(
            arguments, entries, f"{server} is drained fleet-wide; closings end within {span(timeout)}"
        )
    needed, limit = timeout + _SPREADING, arguments.wait_timeout
    allowed = needed if limit is None else min(needed, limit)
    for waited in range(0, math.ceil(allowed), 10):
        note(f"waiting out the deadline: {span(needed - waited)} left")
        await sleep(cluster.reactor, min(allowed - waited, 10))
    if allowed < needed:
        raise WaitedTooLong(
            f"gave up after {span(allowed)}, with {span(needed - allowed)} of the drain to go"
        )
    return finish(arguments, entries, f"{server} is drained fleet-wide, and its deadline has passed")


async def _undrain(cluster: Cluster, arguments: Namespace) -> int:
    server = parse_address(arguments.server)
    entries = await cluster.edit(lambda entries: _without(entries, server))
    if arguments.wait:
        limit = WAIT_FOR_GOOD if arguments.wait_timeout is None else arguments.wait_timeout
        deadline, shown = cluster.reactor.seconds() + limit, None
        while problem := await _not_ready(cluster, server):
            if cluster.reactor.seconds() >= deadline:
                raise WaitedTooLong(f"gave up after {span(limit)}: {problem}")
            if problem != shown:
                note(shown := problem)
            await sleep(cluster.reactor, 0.5)
        await sleep(cluster.reactor, _SPREADING)
    return finish(arguments, entries, f"{server} is no longer drained fleet-wide")


async def _not_ready(cluster: Cluster, server: Address) -> str | None:
    try:
        finding = read_answer(await cluster.call("GET", "/readyz", server=server))
    except Unreachable as error:
        return str(error)
    return None if finding.outcome is Outcome.PASSED else f"{server} is not ready: {finding.detail}"


def drain(arguments: Namespace) -> int:
    return run_once(lambda reactor: _drain(Cluster(reactor, arguments), arguments))


def undrain(arguments: Namespace) -> int:
    return run_once(lambda reactor: _undrain(Cluster(reactor, arguments), arguments))
