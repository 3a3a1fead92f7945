"""Asks the API for the address of the ``kubernetes`` Service."""

from msgspec import Struct, field

from lbservice.base.address import Address, as_ip
from lbservice.base.documents import decode_as
from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.net.http import HttpClient
from lbservice.net.json_api import fetch_json

_PATH = "/api/v1/namespaces/default/services/kubernetes"
# Pods dial the Service by its address, or by one of these.
SERVICE_NAMES = ("kubernetes.default.svc", "kubernetes")


class _Port(Struct):
    port: int
    name: str = ""


class _Spec(Struct):
    cluster_ip: str = field(name="clusterIP")
    ports: list[_Port]


class _Service(Struct):
    spec: _Spec


def _address_in(document: object) -> Address:
    spec = decode_as(document, _Service).spec
    ip = as_ip(spec.cluster_ip)
    if ip is None or "%" in spec.cluster_ip or not spec.ports:
        raise BadInput(f"{quoted(spec.cluster_ip)} is not an IP address with a port")
    return Address(str(ip), values.port(min(spec.ports, key=lambda port: port.name != "https").port))


async def ask_for_service(client: HttpClient) -> Address:
    return await fetch_json(client, _PATH, _address_in)
