"""The API servers behind the ``kubernetes`` Service."""

from msgspec import Struct

from lbservice.base.address import Address
from lbservice.base.documents import decode_as
from lbservice.config import values

SLICES = (
    "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
    "?labelSelector=kubernetes.io%2Fservice-name%3Dkubernetes"
)
ENDPOINTS = "/api/v1/namespaces/default/endpoints/kubernetes"


class _Port(Struct):
    name: str | None = None
    port: int | None = None


class _Endpoint(Struct):
    addresses: list[str]
    conditions: dict[str, object] | None = None


class _Slice(Struct):
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class _Subset(Struct):
    addresses: list[dict[str, object]] | None = None
    ports: list[_Port] | None = None


class _Endpoints(Struct):
    subsets: list[_Subset] | None = None


def _address(host: object, ports: list[_Port] | None) -> Address:
    chosen = min(ports or [_Port()], key=lambda port: port.name != "https")
    return Address(values.host(host), values.port(chosen.port))


def servers_in_slice(document: object) -> list[Address]:
    item = decode_as(document, _Slice)
    return [
        _address(host, item.ports)
        for endpoint in item.endpoints or []
        # Kubernetes says to take an unknown readiness for ready, and that only the first address counts.
        if (endpoint.conditions or {}).get("ready") is not False
        for host in endpoint.addresses[:1]
    ]


def servers_in_endpoints(document: object) -> list[Address]:
    subsets = decode_as(document, _Endpoints).subsets or []
    return [_address(entry.get("ip"), subset.ports) for subset in subsets for entry in subset.addresses or []]
