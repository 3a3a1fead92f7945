"""The few facts that the commands read from Kubernetes' own Nodes and Pods."""

from dataclasses import dataclass

from msgspec import Raw, Struct

from lbservice.operator.client import decode

NODES = "/api/v1/nodes"
_ZONE = "topology.kubernetes.io/zone"
_CONTROL_PLANE_ROLES = {"node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"}


class _Metadata(Struct):
    name: str = ""
    labels: dict[str, str] = {}


class _Condition(Struct):
    type: str = ""
    status: str = ""


class _Address(Struct):
    address: str = ""


class _Status(Struct, frozen=True):
    conditions: tuple[_Condition, ...] = ()
    addresses: tuple[_Address, ...] = ()

    @property
    def is_ready(self) -> bool:
        return _Condition("Ready", "True") in self.conditions


class _Object(Struct):
    metadata: _Metadata
    status: _Status = _Status()


@dataclass(frozen=True, slots=True)
class NodeObject:
    name: str
    ready: bool = True
    zone: str = ""
    # Its IP addresses and host names.
    addresses: tuple[str, ...] = ()
    has_control_plane_role: bool = False


def read_node(raw: Raw) -> NodeObject:
    node = decode(raw, _Object)
    labels, addresses = node.metadata.labels, tuple(entry.address for entry in node.status.addresses)
    has_role = not _CONTROL_PLANE_ROLES.isdisjoint(labels)
    return NodeObject(node.metadata.name, node.status.is_ready, labels.get(_ZONE, ""), addresses, has_role)
