"""The part of a pool's snapshot that is about pods and shared endpoints. It is public, like the rest."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct


class PodsState(StrEnum):
    """Whether pods' connections are being steered."""

    DIVERTING = "diverting"
    IDLE = "idle"
    PAUSED = "paused"
    OFF = "off"


class ClientSnapshot(Struct, frozen=True):
    """One client of the kubernetes Service."""

    address: Annotated[str, Meta(description="The client's IP address.")]
    connections: Annotated[int, Meta(description="How many connections it has open.")]


class PodsSnapshot(Struct, frozen=True):
    """Connections to the kubernetes Service. Those from the host's own network count as pods too."""

    state: Annotated[
        PodsState,
        Meta(
            description="`diverting` if new connections are being steered. `idle` if lbservice is ready to"
            " steer, but has seen no pod connect. `paused` if it is starting, or no server is"
            " good. `off` if something that an operator must mend prevents steering."
        ),
    ]
    summary: Annotated[str, Meta(description="The state in words, with its cause.")]
    service: Annotated[
        str | None, Meta(description="The address of the kubernetes Service. Null until it is known.")
    ]
    connections: Annotated[int, Meta(description="How many connections to the Service are open.")]
    accepted: Annotated[
        int,
        Meta(
            description="How many connections have been seen since lbservice started. A handover does not"
            " reset it."
        ),
    ]
    busiest: Annotated[
        tuple[ClientSnapshot, ...],
        Meta(description="The clients with the most open connections, busiest first."),
    ]

    @property
    def is_live(self) -> bool:
        return self.state in (PodsState.DIVERTING, PodsState.IDLE)


class EndpointSnapshot(Struct, frozen=True):
    """One of the addresses in the setting `steer`, such as that of a central balancer."""

    address: Annotated[str, Meta(description="The address, as host:port.")]
    is_steered: Annotated[
        bool, Meta(description="True if new connections to this address are sent straight to a server.")
    ]
    summary: Annotated[
        str, Meta(description="Whether it is being steered, in words. If it is not, this says why.")
    ]
    connections: Annotated[int, Meta(description="How many connections to this address are open.")]


class PodCounts(Struct, frozen=True):
    """How many of an incident's connections came from pods."""

    closed: Annotated[int, Meta(description="Pods' connections that were moved to a working server.")] = 0
    lost: Annotated[int, Meta(description="Pods' connections that were lost.")] = 0
    rescued: Annotated[int, Meta(description="Pods' new connections that were given to another server.")] = 0
    refused: Annotated[int, Meta(description="Pods' connections that were refused.")] = 0
    gave_up: Annotated[
        int, Meta(description="Pods' connections whose client left before any server had answered.")
    ] = 0


def drain_coverage(pods: PodsSnapshot | None, is_kubernetes: bool) -> str | None:
    if pods is None:
        return (
            "Pods are not protected on this node, so a drain does not move their connections."
            if is_kubernetes
            else None
        )
    if pods.state is not PodsState.DIVERTING:
        return f"A drain may not move pods' connections just now: {pods.summary}."
    return "A drain also moves the connections of this node's pods."
