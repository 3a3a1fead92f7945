"""Reads the fleet from the API server: once, or for as long as a wait or a dashboard lasts."""

import math
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from msgspec import Raw, Struct

from lbservice.base.address import parse_address
from lbservice.base.documents import decode_as
from lbservice.base.errors import BadInput, NotFound, Refused, Unavailable, UserError
from lbservice.discovery.kubernetes import ENDPOINTS, servers_in_endpoints
from lbservice.fleet.orders import ConfigMap, OrderReader, Orders, object_path
from lbservice.fleet.report import KEY, REPORTS, Report, parse_report
from lbservice.operator.client import ApiClient, ApiRefused, decode
from lbservice.operator.mirror import Mirror, keep_doing
from lbservice.operator.nodes import TIME_TO_REPORT, Fleet, Node, Tolerance
from lbservice.operator.objects import NODES, NodeObject, read_node
from lbservice.operator.records import Records, read_records
from lbservice.operator.servers import summarize_servers

# The orders are polled each second. A server that hangs gives no error for much longer than this.
_OUT_OF_TOUCH = 4.0
_MOST_DETOURS = 9


class _Write(Struct):
    time: datetime | None = None


class _Metadata(Struct, rename="camel"):
    creation_timestamp: datetime | None = None
    managed_fields: list[_Write] = []

    @property
    def written(self) -> float:
        """When the object was last written, by the API server's clock."""
        times = [self.creation_timestamp, *(write.time for write in self.managed_fields)]
        return max((moment.timestamp() for moment in times if moment), default=0)


class _Object(Struct):
    metadata: _Metadata
    data: dict[str, str] = {}


@dataclass(frozen=True, slots=True)
class _Filed:
    report: Report | None
    problem: str
    # By the API server's clock, so that a node's own need not be right.
    written: float


@dataclass(frozen=True, slots=True)
class _ApiServers:
    """From the cluster's Endpoints."""

    addresses: tuple[str, ...] = ()
    changed: float = 0.0
    error: str = ""


def _read_report(raw: Raw) -> _Filed:
    found = decode(raw, _Object)
    try:
        return _Filed(parse_report(found.data.get(KEY, "")), "", found.metadata.written)
    except BadInput as error:
        return _Filed(None, str(error), found.metadata.written)


def read_orders(document: dict[str, Any] | None) -> tuple[Orders, Records]:
    config_map = None if document is None else decode_as(document, ConfigMap)
    orders = OrderReader().read(config_map)
    return orders, read_records(config_map, orders)


class FleetReader:
    def __init__(
        self,
        client: ApiClient,
        config_map: str,
        selector: str | None,
        ignored: Collection[str] = (),
        tolerance: Tolerance | None = None,
    ) -> None:
        self._ignored = frozenset(ignored)
        self._tolerance = tolerance or Tolerance()
        self.client = client
        self.config_map = config_map
        self.selector = selector
        self._nodes = Mirror(client, NODES, {"labelSelector": selector or ""}, read_node)
        self._reports = Mirror(client, REPORTS, {}, _read_report)
        self._orders = Orders(), Records()
        self._is_following = False
        self._contact = time.monotonic()
        # The latest loss of contact: when it began by the API server's clock, and when it ended by our own.
        self._last_loss = 0.0, -math.inf
        self._orders_error = ""
        self._api_servers = _ApiServers()
        self._reading_orders = threading.Lock()

    def load(self) -> None:
        """Credentials that may give orders but not read the answers get a fleet that says so."""
        self.load_orders()
        self._load_api_servers()
        for mirror in (self._nodes, self._reports):
            try:
                mirror.load()
            except ApiRefused as error:
                if error.status == 400 and self.selector:
                    raise BadInput(f"--selector: {error}") from None
                if error.status != 403:
                    raise
                mirror.error = str(error)
        if self.selector and self._nodes.items == {}:
            raise NotFound(f"--selector: no Node matches {self.selector}")
        self._contact = time.monotonic()
        self._find_detours()

    def fetch_config_map(self) -> dict[str, Any] | None:
        """Whole, so that an edit keeps what it does not know."""
        try:
            return self.client.get(object_path(self.config_map), dict[str, Any])
        except ApiRefused as error:
            if error.status != 404:
                raise self.blame_config_map(error) from None
            return None

    def blame_config_map(self, error: ApiRefused) -> UserError:
        kind = Unavailable if error.status >= 500 else Refused
        return kind(f"the ConfigMap {self.config_map}, in {self.client}: {error}")

    def load_orders(self) -> None:
        with self._reading_orders:
            self._orders = read_orders(self.fetch_config_map())
            quiet = time.monotonic() - self._contact
            if self._is_following and (self._orders_error or quiet > _OUT_OF_TOUCH):
                self._last_loss = self.client.now() - quiet, time.monotonic()
            self._orders_error, self._contact = "", time.monotonic()

    def _find_detours(self) -> None:
        """The servers that are good for the most nodes come first, and drained ones last."""
        servers = [s for s in summarize_servers(self.fleet(), everyone=True) if s.knowing and not s.only_node]
        ranked = [server.address for server in sorted(servers, key=lambda server: -len(server.good))]
        if found := [*dict.fromkeys([*ranked, *self._api_servers.addresses])][:_MOST_DETOURS]:
            self.client.detours = found

    def _load_api_servers(self) -> None:
        try:
            endpoints = self.client.get(ENDPOINTS, dict[str, Any])
            changed = decode_as(endpoints.get("metadata", {}), _Metadata).written
            self._api_servers = _ApiServers(tuple(map(str, servers_in_endpoints(endpoints))), changed)
        except (Refused, BadInput) as error:
            self._api_servers = _ApiServers(error=str(error))

    def follow(self) -> None:
        if self._is_following:
            return
        self._is_following, self._contact = True, time.monotonic()
        self._nodes.follow()
        self._reports.follow()
        keep_doing(self._poll, self._poll_failed)

    def _poll(self) -> None:
        """Polling also shows within seconds that the API server is gone, which a quiet watch does not."""
        self.load_orders()
        self._load_api_servers()
        self._find_detours()

    def _poll_failed(self, cause: str) -> None:
        self._orders_error = cause

    def fleet_with(self, document: dict[str, Any] | None) -> Fleet:
        """With the orders of a ConfigMap that has just been fetched."""
        orders, records = read_orders(document)
        return replace(self.fleet(), orders=orders, records=records)

    def fleet(self) -> Fleet:
        """From memory, so it does not block."""
        nodes, reports, now = self._nodes.items, self._reports.items, self.client.now()
        error, quiet = self._nodes.error or self._reports.error or "", time.monotonic() - self._contact
        is_out_of_touch = self._is_following and quiet > _OUT_OF_TOUCH
        (orders, records), servers = self._orders, self._api_servers
        lost_at, back_at = self._last_loss
        fleet = Fleet(
            self.config_map,
            orders,
            now,
            outdated=self._orders_error or ("the API server does not answer" if is_out_of_touch else ""),
            api_servers=servers.addresses,
            api_servers_changed=servers.changed,
            api_servers_error=servers.error,
            records=records,
            tolerance=self._tolerance,
            contact=now - quiet,
            contact_lost=lost_at if time.monotonic() < back_at + TIME_TO_REPORT else None,
        )
        if nodes is None or reports is None:
            return replace(fleet, unreadable=error)

        server_hosts = {parse_address(server).host for server in servers.addresses}

        def node(name: str) -> Node:
            found = nodes.get(name, NodeObject(name))
            is_control_plane = found.has_control_plane_role or not server_hosts.isdisjoint(found.addresses)
            bare = Node(name, found.ready, found.zone, is_control_plane=is_control_plane)
            if (filed := reports.get(name)) is None:
                return bare
            if filed.report and filed.report.follows != self.config_map:
                return replace(bare, follows_other=filed.report.follows)
            age = max(now - filed.written, 0)
            return replace(
                bare, report=filed.report, age=age, bad_report=filed.problem, written=filed.written
            )

        others = reports.keys() - nodes.keys() if self.selector else set()
        return replace(
            fleet,
            nodes=tuple(map(node, sorted(nodes.keys() - self._ignored))),
            unselected=tuple(map(node, sorted(others - self._ignored))),
            ignored=tuple(map(node, sorted(self._ignored & {*nodes, *others}))),
            outdated=fleet.outdated or error,
        )
