"""The few facts that the commands read from Kubernetes' own Nodes and Pods."""

from dataclasses import dataclass

from msgspec import Raw, Struct

from lbservice.operator.client import decode

NODES = "/api/v1/nodes"
SYSTEM_PODS = "/api/v1/namespaces/kube-system/pods"
_STATIC_POD = "kubernetes.io/config.mirror"
_ZONE = "topology.kubernetes.io/zone"
_CONTROL_PLANE_ROLES = {"node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"}


class _Metadata(Struct):
    name: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Spec(Struct, frozen=True, rename="camel"):
    node_name: str = ""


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
    spec: _Spec = _Spec()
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


@dataclass(frozen=True, slots=True)
class PodObject:
    # What it runs, such as kube-scheduler. Unlike its name, that is the same on every host.
    component: str
    ready: bool
    is_control_plane: bool


def read_pod(raw: Raw) -> PodObject:
    """A control-plane pod has kubeadm's label for one, or is a static pod, as kube-vip is."""
    pod = decode(raw, _Object)
    labels = pod.metadata.labels
    is_control_plane = labels.get("tier") == "control-plane" or _STATIC_POD in pod.metadata.annotations
    component = labels.get("component") or pod.metadata.name.removesuffix(f"-{pod.spec.node_name}")
    return PodObject(component, pod.status.is_ready, is_control_plane)
