"""The part of a pool's snapshot that is about pods and shared endpoints. It is public, like the rest."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct


class PodsState(StrEnum):
    # New connections are steered to the chosen server.
    DIVERTING = "diverting"
    # The rules are in force, but no pod's connection has been seen.
    IDLE = "idle"
    PAUSED = "paused"
    # Something that an operator must mend keeps it from steering.
    OFF = "off"


class ClientSnapshot(Struct, frozen=True):
    address: str
    connections: int


class PodsSnapshot(Struct, frozen=True):
    """Connections to the kubernetes Service. Those from the host's own network count as pods' too."""

    state: PodsState
    summary: str
    service: str | None
    connections: int
    accepted: Annotated[
        int, Meta(description="The connections seen since lbservice started. A handover does not reset it.")
    ]
    busiest: tuple[ClientSnapshot, ...]

    @property
    def is_live(self) -> bool:
        return self.state in (PodsState.DIVERTING, PodsState.IDLE)


class EndpointSnapshot(Struct, frozen=True):
    """One of the shared endpoints that the setting `steer` lists."""

    address: str
    is_steered: bool
    summary: str
    connections: int


class PodCounts(Struct, frozen=True):
    """How many of an incident's connections came from pods."""

    closed: int = 0
    lost: int = 0
    rescued: int = 0
    refused: int = 0
    gave_up: int = 0


def drain_coverage(pods: PodsSnapshot | None, is_kubernetes: bool) -> str | None:
    if pods is None:
        return "A drain does not cover pods, which go through kube-proxy." if is_kubernetes else None
    if pods.state is not PodsState.DIVERTING:
        return f"A drain may not cover pods just now: {pods.summary}."
    return "A drain covers this node's pods too."
