"""Frozen values of a pool at one moment: what the pages, the API, the metrics and the commands read.

``PoolSnapshot`` and its parts are also the API's documents and give its OpenAPI schemas, so a field added
here is public, and so are the docstrings.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta, Struct

from lbservice.base.endings import ConnectionEnding
from lbservice.proxy.stats import DialStats
from lbservice.registry import Policy, State, Status
from lbservice.reporting.pods import EndpointSnapshot, PodCounts, PodsSnapshot


class Time(float):
    """Seconds since the epoch. In JSON it is written as RFC 3339."""


WORKING = (Status.OK, Status.DEGRADED)
Seconds = Annotated[float, Meta(description="Seconds.")]
StateName = Annotated[str, Meta(extra_json_schema={"enum": [state.name for state in State]})]


class CheckSnapshot(Struct, frozen=True):
    time: Time
    ok: bool
    latency: Seconds
    detail: str


class DrainSnapshot(Struct, frozen=True):
    """A server's drain. If it has both this node's own and the fleet's, the earlier deadline is shown."""

    since: Time
    deadline: Time
    over: Annotated[float, Meta(description="Seconds before the deadline over which connections are closed.")]
    reason: str
    actor: Annotated[str, Meta(description="Who gave the drain.")]
    forced: Annotated[bool, Meta(description="The drain was given with force.")]
    local: Annotated[bool, Meta(description="This node has a drain of its own on the server.")]
    fleet: Annotated[bool, Meta(description="The server is drained by an order to the whole fleet.")]
    set_aside: Annotated[bool, Meta(description="The drain is ignored for now, since no other server works.")]


class HoldSnapshot(Struct, frozen=True):
    """The server goes behind the other good ones until this time. The reason is hold-down or warm-up."""

    reason: str
    until: Time


class AddressSnapshot(Struct, frozen=True):
    """One IP address of a server that has a host name."""

    ip: str
    state: StateName
    current: Annotated[bool, Meta(description="False if it has left DNS, but still has connections.")]
    connections: int
    last_check: CheckSnapshot | None


class ServerSnapshot(Struct, frozen=True):
    """One server of a pool. Its state is null only in the answer to a change, if it is gone by then."""

    address: str
    state: StateName | None
    since: Time | None
    good: Annotated[bool, Meta(description="It is listed, passes its checks and is not drained.")]
    failing: Annotated[bool, Meta(description="It is FAILED, or is unlisted and fails its checks.")]
    listed: Annotated[bool, Meta(description="It is in the pool's list of servers.")]
    default: Annotated[bool, Meta(description="It is the server to use when no listed one works.")]
    removed: Annotated[bool, Meta(description="It has left the pool, and is shown while it has connections.")]
    source: Annotated[str, Meta(description="Where it came from, such as the settings or discovery.")]
    connections: int
    fate: Annotated[str | None, Meta(description="What will happen to its connections, if anything.")]
    warnings: tuple[str, ...]
    drain: DrainSnapshot | None
    last_check: CheckSnapshot | None
    certificate_expiry: Time | None
    suspect: Annotated[bool, Meta(description="It has just let a client down, but has not failed.")] = False
    slow: Annotated[bool, Meta(description="Its checks pass, but after their timeout.")] = False
    hold: HoldSnapshot | None = None
    notes: Annotated[
        tuple[str, ...], Meta(description="Remarks for people, such as why it is passed over.")
    ] = ()
    addresses: tuple[AddressSnapshot, ...] = ()
    takes_new: Annotated[bool, Meta(description="It is good, and new clients go to it.")] = False
    missing: Annotated[
        bool,
        Meta(description="Discovery has dropped it, it fails its checks, and no server has replaced it."),
    ] = False
    pod_connections: Annotated[int, Meta(description="How many of its connections are from pods.")] = 0
    left_busy: Annotated[
        int, Meta(description="How many connections a roll left open, since they were never quiet.")
    ] = 0
    certificate_start: Time | None = None
    passive: Annotated[
        bool, Meta(description="It is FAILED by design, as a strict pool's replica is. That is no outage.")
    ] = False

    @classmethod
    def gone(cls, address: str, drain: DrainSnapshot | None) -> "ServerSnapshot":
        unknown: dict[str, Any] = dict.fromkeys(
            ("state", "since", "fate", "last_check", "certificate_expiry")
        )
        unknown |= dict.fromkeys(("good", "failing", "listed", "default"), False)
        return cls(
            address, removed=True, source="removed", connections=0, warnings=(), drain=drain, **unknown
        )

    @property
    def drained(self) -> bool:
        return self.drain is not None and not self.drain.set_aside


class SourceError(Struct, frozen=True):
    time: Time
    detail: str


class SourceSnapshot(Struct, frozen=True):
    """What the pool follows: discovery, or the fleet's orders. Until it answers, ok and failing are false."""

    name: str
    ok: bool
    failing: bool
    detail: str
    last_success: Time | None
    last_error: SourceError | None


class NextConnection(Struct, frozen=True):
    """The server that the next client would get, and why. The address is null if it would be refused."""

    address: str | None
    reason: str


class OutageEnding(StrEnum):
    BACK = "back"
    REPLACED = "replaced"
    FORGOTTEN = "forgotten"
    REMOVED = "removed"
    # lbservice stopped, and has not seen the server since.
    INTERRUPTED = "interrupted"


class OutageSnapshot(Struct, frozen=True):
    """The time from a server's failure to its return. It failed between last_worked and began."""

    server: str
    began: Annotated[Time, Meta(description="The first sign of the failure.")]
    ended: Time | None
    cause: Annotated[str | None, Meta(description="How it first failed, such as timeout or refused.")]
    planned: Annotated[bool, Meta(description="The server was drained when it failed.")]
    closed: Annotated[int, Meta(description="Its connections that were moved to a working server.")]
    freed_in: Annotated[
        float | None, Meta(description="Seconds from began until the last connection was moved.")
    ]
    rescued: Annotated[int, Meta(description="New connections that a race gave to another server.")]
    lost: Annotated[
        int,
        Meta(description="Connections that the server ended, or that were closed with no server to go to."),
    ]
    last_worked: Time | None = None
    ending: OutageEnding | None = None
    summary: str = ""
    drill: Annotated[bool, Meta(description="`lbservice drill` caused it, and it ended with the drill.")] = (
        False
    )


class IncidentSnapshot(Struct, frozen=True):
    """One stretch of trouble. It has no end while it lasts. The times in its summary are UTC."""

    id: int
    began: Time
    ended: Time | None
    servers: tuple[str, ...]
    summary: str
    closed: Annotated[int, Meta(description="Connections that were moved to a working server.")]
    lost: Annotated[
        int, Meta(description="Connections that a fault ended, or that were closed with no server to go to.")
    ]
    rescued: Annotated[int, Meta(description="New connections that a race gave to another server.")]
    refused: Annotated[int, Meta(description="Clients that got no server, or met a limit.")]
    outages: tuple[OutageSnapshot, ...] = ()
    cut_off: Annotated[
        float | None,
        Meta(description="Seconds in which no server worked. Null if an old release did not record it."),
    ] = None
    gave_up: Annotated[
        int | None,
        Meta(
            description="Clients that left before any server had answered."
            " Null if the release that stored this incident did not count them."
        ),
    ] = None
    planned: Annotated[bool, Meta(description="Nothing happened but outages of drained servers.")] = False
    of_pods: PodCounts = PodCounts()
    stopped: Annotated[int, Meta(description="Connections that a stop of lbservice closed meanwhile.")] = 0
    stalled: Annotated[float, Meta(description="Seconds in which lbservice itself was frozen.")] = 0.0
    at_least: Annotated[bool, Meta(description="lbservice crashed, so the true counts may be higher.")] = (
        False
    )
    drill: Annotated[bool, Meta(description="Nothing happened but a drill.")] = False


class RollState(StrEnum):
    """A roll has stopped if it said so, or if its process has given no sign for 40 s."""

    RUNNING = "running"
    STOPPED = "stopped"


class PoolSnapshot(Struct, frozen=True):
    name: str
    node: str
    version: str
    listen: tuple[str, ...]
    policy: Policy
    check: str
    discovery: str | None
    drain_timeout: Seconds
    default: str | None
    status: Status
    since: Time
    summary: str
    next: NextConnection
    warnings: tuple[str, ...]
    sources: tuple[SourceSnapshot, ...]
    client_certificate_expiry: Time | None
    last_incident: IncidentSnapshot | None
    absent_drains: Annotated[tuple[str, ...], Meta(description="Drained addresses that are not in the pool.")]
    servers: tuple[ServerSnapshot, ...]
    strict: bool = False
    stampede_guard_until: Time | None = None
    client_certificate_start: Time | None = None
    pods: PodsSnapshot | None = None
    steer: tuple[EndpointSnapshot, ...] = ()
    drain_coverage: Annotated[
        str | None, Meta(description="A sentence on whether a drain moves pods too.")
    ] = None
    roll: Annotated[RollState | None, Meta(description="Null unless the fleet has an unfinished roll.")] = (
        None
    )

    @property
    def has_good_server(self) -> bool:
        return self.status in WORKING


# The rest is not part of the API.


class ServerCounters(Struct, frozen=True):
    checks: Mapping[str, int]
    transitions: Mapping[str, int]
    closings: Mapping[str, int]
    rescues: Mapping[str, int]
    demotions: Mapping[str, int]
    bytes_to_server: int
    bytes_to_client: int
    endings: Mapping[ConnectionEnding, int]


class PoolCounters(Struct, frozen=True):
    """``servers`` is in the order of the snapshot's."""

    dials: DialStats
    refused: Mapping[str, int]
    servers: tuple[ServerCounters, ...]
    # Of the connections that belonged to no one server.
    endings: Mapping[ConnectionEnding, int]
    # When each server was last drilled, as far back as the history goes.
    drills: Mapping[str, float]


class ProcessSnapshot(Struct, frozen=True):
    warnings: tuple[str, ...]
    stopping: bool
    store_works: bool
    reload_failed: bool
    stalls: int
    cpu_seconds: float = 0.0
