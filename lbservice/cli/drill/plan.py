"""What a drill is to do, from what the service says of its pool. It refuses one that would be unsafe."""

import socket
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NamedTuple

from lbservice.base.address import Address, as_ip, parse_address
from lbservice.base.errors import Refused
from lbservice.cli.drill.clients import Route

LISTENER, SERVICE, POD = "the listener", "the Service, from this host", "the Service, from a pod"


class Plan(NamedTuple):
    pool: str
    server: str
    # Its IP addresses, each with the port that clients dial and the one that checks dial.
    addresses: list[Address]
    routes: list[Route]


def make_plan(pool: Any, settings: Any, wanted: str | None) -> Plan:
    """``pool`` and ``settings`` are the API's documents. With no server wanted, it takes the one in use."""
    servers = {server["address"]: server for server in pool["servers"]}
    name = wanted or pool["next"]["address"]
    if not name:
        raise Refused("no server is good, so there is nothing to fail over from")
    server = servers.get(name)
    if not (server and server["good"]):
        raise Refused(f"{name} is not good, so there is nothing to fail over from")
    if not any(other["good"] and not other["suspect"] for other in servers.values() if other is not server):
        raise Refused(f"no server but {name} is good, so a drill would cut this node off")
    if not server["takes_new"]:
        raise Refused(f"{name} takes no new connections", f"first run: lbservice failback {name}")
    # A proxy that the service has taken from its environment is in these settings too.
    if settings["proxy"] or settings["uses_proxy_url"]:
        raise Refused("this pool has a proxy, and packets to a proxy do not show which server they are for")
    listed = parse_address(name)
    hosts = [listed.host] if as_ip(listed.host) else [each["ip"] for each in server["addresses"]]
    ports = {listed.port, settings["check"]["port"] or listed.port}
    addresses = [Address(host, port) for host in hosts for port in sorted(ports)]
    return Plan(pool["name"], name, addresses, [Route(LISTENER, _listener(pool)), *_service_route(pool)])


def _listener(pool: Any) -> Address:
    host, port = parse_address(pool["listen"][0])
    if ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    if pool["node"] != socket.gethostname():
        raise Refused(f"the service runs on {pool['node']}", "run the drill there")
    return Address(host, port)


def _service_route(pool: Any) -> list[Route]:
    pods = pool["pods"]
    if pods is None:
        return []
    if pods["state"] not in ("diverting", "idle"):
        raise Refused(f"the drill fails, and nothing was dropped: for pods, {pods['summary']}")
    return [Route(SERVICE, parse_address(pods["service"]))]


def pod_networks() -> list[Path]:
    """Where containerd keeps the network namespaces of this node's pods."""
    return sorted(Path("/run/netns").glob("cni-*"))
