"""The service as ``adopt`` needs it: its settings, its units, and the pool that will carry the kubelet."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lbservice.base.address import Address
from lbservice.base.documents import parse_json
from lbservice.base.errors import BadInput, Refused, UserError
from lbservice.cli.adopt.kubelet import Kubeconfig, attempts, ips_of
from lbservice.cli.client import SYSTEM_STATE_DIR, Client
from lbservice.cli.host.fit import check_fit
from lbservice.cli.host.units import SERVICE, SOCKET, Unit, held_addresses, systemctl
from lbservice.config.configuration import Configuration
from lbservice.config.load import SettingsLoader
from lbservice.config.settings import DEFAULT_FLEET, DEFAULT_LISTEN, PoolSettings
from lbservice.discovery.kubernetes import ENDPOINTS, servers_in_endpoints
from lbservice.net.sockets import reaches
from lbservice.terminal.exits import Unreachable

UNITS = (SOCKET, SERVICE)


def api_servers(kubeconfig: Kubeconfig) -> list[Address]:
    answer = kubeconfig.get(ENDPOINTS)
    if answer.status_code != 200:
        raise Refused(f"{kubeconfig.server} answers HTTP {answer.status_code} when asked for the API servers")
    return servers_in_endpoints(parse_json(answer.content, "its list of API servers"))


def _has_fleet(kubeconfig: Kubeconfig) -> bool:
    namespace, name = DEFAULT_FLEET.split("/")
    with suppress(Refused):
        return kubeconfig.get(
            f"/api/v1/namespaces/{namespace}/configmaps?fieldSelector=metadata.name%3D{name}"
        ).is_success
    return False


def _dialable(listen: Address) -> Address:
    return Address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host), listen.port)


class Service:
    def __init__(self) -> None:
        unit = Unit(SERVICE)
        if not unit.is_installed or unit.settings_file is None:
            raise Refused(f"{SERVICE} is not installed, or has no --config", "install the package")
        self.file = unit.settings_file
        self.pool: PoolSettings | None = None
        self.state_dir = Path(os.environ.get("STATE_DIRECTORY", SYSTEM_STATE_DIR))
        self._loader = SettingsLoader(self.file, Path("/"))
        self._was_enabled = [u for u in UNITS if systemctl("is-enabled", u, check=False) == "enabled"]
        self._was_active = [u for u in UNITS if systemctl("is-active", u, check=False) == "active"]
        self._had_state = True

    @property
    def is_up(self) -> bool:
        return self.was_running and SERVICE in self._was_enabled

    @property
    def was_running(self) -> bool:
        return SERVICE in self._was_active

    @property
    def listen(self) -> Address:
        if self.pool:
            return _dialable(self.pool.listen[0])
        held = next(iter(held_addresses()), DEFAULT_LISTEN)
        return Address(DEFAULT_LISTEN.host, held.port) if held.host in ("0.0.0.0", "::") else held

    def is_named_by(self, kubeconfig: Kubeconfig) -> bool:
        ends = [Address(ip, kubeconfig.server.port) for ip in ips_of(kubeconfig.server.host)]
        return any(
            reaches(end, own) for end in ends for own in (self.pool.listen if self.pool else [self.listen])
        )

    def read_settings(self, kubeconfig: Path, pool_name: str | None) -> None:
        settings = self._loader.load({**os.environ, "STATE_DIRECTORY": str(self.state_dir)})
        pools = [pool for pool in settings.pools.values() if pool_name in (None, pool.name)]
        pools = [p for p in pools if p.kubeconfig and p.kubeconfig.resolve() == kubeconfig.resolve()] or pools
        if len(pools) != 1:
            raise BadInput(
                f"choose the kubelet's pool with --pool; {self.file} has {', '.join(settings.pools)}"
            )
        self.pool, self.state_dir = pools[0], settings.state_dir

    def check_settings(self) -> None:
        check_fit(Configuration.read(self._loader).settings, self.file)

    def new_settings(self, kubeconfig: Kubeconfig, servers: list[Address], default: Address | None) -> str:
        table: dict[str, object] = {"listen": str(self.listen), "servers": list(map(str, servers))}
        table |= {"default": str(default)} if default else {}
        table |= {"kubeconfig": str(kubeconfig.path), "fleet": _has_fleet(kubeconfig)}
        lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items()]
        heading = "# Written by lbservice adopt. Discovery keeps the list of servers up to date.\n"
        return f"{heading}[pools.api]\n{''.join(lines)}"

    def start(self, limit: float) -> None:
        self._had_state = self.state_dir.exists()
        systemctl("enable", "--now", *UNITS, limit=limit)

    def take_back_start(self) -> None:
        if started := [unit for unit in UNITS if unit not in self._was_active]:
            systemctl("stop", *started)
        if enabled := [unit for unit in UNITS if unit not in self._was_enabled]:
            systemctl("disable", *enabled)
            # Each unit may take the other with it.
            if self._was_enabled:
                systemctl("enable", *self._was_enabled)
        if not self._had_state:
            shutil.rmtree(self.state_dir, ignore_errors=True)

    @property
    def client(self) -> Client:
        return Client(None, str(self.state_dir), None, None)

    def call(self, method: str, route: str = "", body: object = None) -> Any:
        assert self.pool is not None
        return self.client.call(method, f"/api/pools/{quote(self.pool.name)}{route}", body)

    def clients(self) -> int:
        pools = self.client.call("GET", "/api/pools")["pools"]
        return sum(server["connections"] for pool in pools for server in pool["servers"])

    def wait_for_good_server(self, limit: float, besides: Address | None) -> None:
        problem: UserError | None = None
        for _ in attempts(limit):
            try:
                servers = [s for s in self.call("GET")["servers"] if s["address"] != str(besides)]
            except Unreachable as error:
                problem = Refused(str(error))
                continue
            if any(server["good"] for server in servers):
                return
            found = "; ".join(
                f"{s['address']}: {(s['last_check'] or {}).get('detail', 'not checked')}" for s in servers[:5]
            )
            problem = Refused(
                f"lbservice has no good server ({found or 'it knows none'})", "run lbservice doctor"
            )
        assert problem is not None
        raise problem
