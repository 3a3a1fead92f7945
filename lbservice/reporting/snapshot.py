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
StateName = Annotated[str, Meta(extra_json_schema={"enum": [state.name for state in State]})]


class CheckSnapshot(Struct, frozen=True):
    """The result of one health check."""

    time: Annotated[Time, Meta(description="When the check ended.")]
    ok: Annotated[bool, Meta(description="True if the server passed the check.")]
    latency: Annotated[float, Meta(description="How many seconds the check took.")]
    detail: Annotated[str, Meta(description="The result in words, such as `HTTP 200`.")]


class DrainSnapshot(Struct, frozen=True):
    """A server's drain. If both this node and the fleet drain it, the earlier deadline is shown."""

    since: Annotated[Time, Meta(description="When the drain was given.")]
    deadline: Annotated[Time, Meta(description="When the server's open connections are due to be closed.")]
    over: Annotated[
        float,
        Meta(
            description="The connections are closed gradually, during this many seconds before the deadline."
        ),
    ]
    reason: Annotated[str, Meta(description="The note that was given with the drain. It may be empty.")]
    actor: Annotated[str, Meta(description="Who gave the drain.")]
    forced: Annotated[bool, Meta(description="The drain was given with force.")]
    local: Annotated[bool, Meta(description="This node has a drain of its own on the server.")]
    fleet: Annotated[bool, Meta(description="The server is drained by an order to the whole fleet.")]
    set_aside: Annotated[bool, Meta(description="The drain is ignored for now, since no other server works.")]


class HoldSnapshot(Struct, frozen=True):
    """A demotion: for a set time, new connections go to the other good servers first."""

    reason: Annotated[
        str,
        Meta(
            description="`hold-down` if the server keeps failing, or `warm-up` if it has only just recovered."
        ),
    ]
    until: Annotated[Time, Meta(description="When the demotion ends.")]


class AddressSnapshot(Struct, frozen=True):
    """One IP address of a server that has a host name."""

    ip: Annotated[str, Meta(description="The IP address.")]
    state: Annotated[StateName, Meta(description="The state of this address alone.")]
    current: Annotated[
        bool, Meta(description="False if the address has left DNS, but still has connections.")
    ]
    connections: Annotated[int, Meta(description="How many connections are open to this address.")]
    last_check: Annotated[
        CheckSnapshot | None, Meta(description="The latest check of this address. Null before the first.")
    ]


class ServerSnapshot(Struct, frozen=True):
    """One server of a pool."""

    address: Annotated[str, Meta(description="The server, as host:port.")]
    state: Annotated[
        StateName | None,
        Meta(
            description="The server's state. ACTIVE, PREFERRED and HEALTHY are the states of a server that"
            " works. Null only in the answer to a change, if the server has left the pool by"
            " then."
        ),
    ]
    since: Annotated[
        Time | None, Meta(description="When the server entered its state. Null if the state is null.")
    ]
    good: Annotated[
        bool, Meta(description="True if the server is listed, passes its checks and is not drained.")
    ]
    failing: Annotated[
        bool, Meta(description="True if the server is FAILED, or is not listed and fails its checks.")
    ]
    listed: Annotated[bool, Meta(description="True if the server is in the pool's list of servers.")]
    default: Annotated[bool, Meta(description="True if this is the server to use when no listed one works.")]
    removed: Annotated[
        bool, Meta(description="True if the server has left the pool. It is shown until its connections end.")
    ]
    source: Annotated[
        str, Meta(description="Where its address came from, such as the settings or discovery.")
    ]
    connections: Annotated[int, Meta(description="How many connections are open to the server.")]
    fate: Annotated[
        str | None,
        Meta(
            description="What lbservice will do with the open connections, in words. Null if it plans"
            " nothing."
        ),
    ]
    warnings: Annotated[
        tuple[str, ...],
        Meta(description="Problems with the server that an operator should look at, in words."),
    ]
    drain: Annotated[DrainSnapshot | None, Meta(description="The server's drain. Null if it has none.")]
    last_check: Annotated[
        CheckSnapshot | None, Meta(description="The server's latest check. Null before the first.")
    ]
    certificate_expiry: Annotated[
        Time | None, Meta(description="When the server's certificate expires. Null if no check has seen one.")
    ]
    suspect: Annotated[
        bool,
        Meta(
            description="True if the server has just let a client down, but has not failed. New connections"
            " then go to the other good servers first."
        ),
    ] = False
    slow: Annotated[
        bool, Meta(description="True if the server passes its checks, but only after their timeout.")
    ] = False
    hold: Annotated[
        HoldSnapshot | None, Meta(description="The server's hold-down or warm-up. Null if it is in neither.")
    ] = None
    notes: Annotated[
        tuple[str, ...], Meta(description="Remarks in words, such as why the server gets no new connections.")
    ] = ()
    addresses: Annotated[
        tuple[AddressSnapshot, ...],
        Meta(description="The IP addresses of the server's host name. Empty if it has no host name."),
    ] = ()
    takes_new: Annotated[bool, Meta(description="True if the server is good, and new clients go to it.")] = (
        False
    )
    missing: Annotated[
        bool,
        Meta(
            description="True if discovery has dropped the server, it fails its checks, and no new server"
            " has replaced it."
        ),
    ] = False
    pod_connections: Annotated[int, Meta(description="How many of its connections are from pods.")] = 0
    left_busy: Annotated[
        int, Meta(description="How many connections a roll left open, since they never had a quiet moment.")
    ] = 0
    certificate_start: Annotated[
        Time | None,
        Meta(description="When the server's certificate became valid. Null if no check has seen one."),
    ] = None
    passive: Annotated[
        bool,
        Meta(
            description="True if the server says that it is not the one to use, as a replica in a strict"
            " pool does. Its state is then FAILED, but this is no outage."
        ),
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
    """One failure to read from a source."""

    time: Annotated[Time, Meta(description="When it happened.")]
    detail: Annotated[str, Meta(description="What went wrong, in words.")]


class SourceSnapshot(Struct, frozen=True):
    """Something that the pool keeps reading: its discovery, or the fleet's orders."""

    name: Annotated[str, Meta(description="Which source this is, such as `kubernetes discovery`.")]
    ok: Annotated[bool, Meta(description="True if the source has been read, and is not failing now.")]
    failing: Annotated[
        bool,
        Meta(
            description="True if the source cannot be read now. Before the first attempt ends, both `ok`"
            " and `failing` are false."
        ),
    ]
    detail: Annotated[str, Meta(description="How the source is doing, in words.")]
    last_success: Annotated[
        Time | None, Meta(description="When the source was last read. Null if it never was.")
    ]
    last_error: Annotated[
        SourceError | None,
        Meta(description="The latest failure, even if it is over. Null if there has been none."),
    ]


class NextConnection(Struct, frozen=True):
    """The server that the next client would get, and why."""

    address: Annotated[
        str | None, Meta(description="The server, as host:port. Null if the client would be refused.")
    ]
    reason: Annotated[str, Meta(description="Why that server would be chosen, in words.")]


class OutageEnding(StrEnum):
    """How an outage ended."""

    BACK = "back"
    REPLACED = "replaced"
    FORGOTTEN = "forgotten"
    REMOVED = "removed"
    INTERRUPTED = "interrupted"


class OutageSnapshot(Struct, frozen=True):
    """The time from a server's failure to its return."""

    server: Annotated[str, Meta(description="The server that failed, as host:port.")]
    began: Annotated[Time, Meta(description="When the first sign of the failure came.")]
    ended: Annotated[Time | None, Meta(description="When the outage ended. Null while it lasts.")]
    cause: Annotated[
        str | None,
        Meta(
            description="How the server first failed, such as `timeout` or `refused`. Null if that was not"
            " recorded."
        ),
    ]
    planned: Annotated[bool, Meta(description="True if the server was drained when it failed.")]
    closed: Annotated[
        int, Meta(description="How many of the server's connections were moved to a working server.")
    ]
    freed_in: Annotated[
        float | None,
        Meta(description="Seconds from `began` until the last connection was moved. Null if none was moved."),
    ]
    rescued: Annotated[int, Meta(description="How many new connections a race gave to another server.")]
    lost: Annotated[
        int,
        Meta(
            description="How many connections the failing server ended, or lbservice closed with no working"
            " server to go to."
        ),
    ]
    last_worked: Annotated[
        Time | None,
        Meta(
            description="When the server last passed a check. It failed between then and `began`. Null if"
            " that was not recorded."
        ),
    ] = None
    ending: Annotated[
        OutageEnding | None,
        Meta(
            description="`back` if the server works again. `replaced`, `forgotten` or `removed` if it left"
            " the pool in that way. `interrupted` if lbservice stopped, and has not checked the"
            " server since. Null while the outage lasts."
        ),
    ] = None
    summary: Annotated[str, Meta(description="The outage in a sentence, with times in UTC.")] = ""
    drill: Annotated[
        bool, Meta(description="True if `lbservice drill` caused the outage, and it ended with the drill.")
    ] = False


class IncidentSnapshot(Struct, frozen=True):
    """One stretch of trouble for a pool. It may hold several outages."""

    id: Annotated[int, Meta(description="The id of the incident's first event.")]
    began: Annotated[Time, Meta(description="When the trouble began.")]
    ended: Annotated[Time | None, Meta(description="When the trouble ended. Null while it lasts.")]
    servers: Annotated[
        tuple[str, ...], Meta(description="The servers that were in trouble, each as host:port.")
    ]
    summary: Annotated[str, Meta(description="The incident in a few sentences, with times in UTC.")]
    closed: Annotated[int, Meta(description="How many connections were moved to a working server.")]
    lost: Annotated[
        int,
        Meta(
            description="How many connections a failing server or a crash of lbservice ended, or lbservice"
            " closed with no working server to go to."
        ),
    ]
    rescued: Annotated[int, Meta(description="How many new connections a race gave to another server.")]
    refused: Annotated[
        int,
        Meta(
            description="How many clients were refused, because there was no server or a limit was reached."
        ),
    ]
    outages: Annotated[
        tuple[OutageSnapshot, ...], Meta(description="The incident's outages, in order of time.")
    ] = ()
    cut_off: Annotated[
        float | None,
        Meta(
            description="Seconds in which no server worked. Null if the release that stored this incident"
            " did not count them."
        ),
    ] = None
    gave_up: Annotated[
        int | None,
        Meta(
            description="How many clients left before any server had answered. Null if the release that"
            " stored this incident did not count them."
        ),
    ] = None
    planned: Annotated[bool, Meta(description="True if nothing happened but outages of drained servers.")] = (
        False
    )
    of_pods: Annotated[
        PodCounts, Meta(description="How many of the connections counted here came from pods.")
    ] = PodCounts()
    stopped: Annotated[
        int,
        Meta(description="How many connections were closed because lbservice stopped during the incident."),
    ] = 0
    stalled: Annotated[float, Meta(description="Seconds in which lbservice itself was stalled.")] = 0.0
    at_least: Annotated[
        bool, Meta(description="True if lbservice crashed, so that the true counts may be higher.")
    ] = False
    drill: Annotated[bool, Meta(description="True if nothing happened but a drill.")] = False


class RollState(StrEnum):
    """A roll has stopped if it said so, or if its process has given no sign for 40 s."""

    RUNNING = "running"
    STOPPED = "stopped"


class PoolSnapshot(Struct, frozen=True):
    """A set of interchangeable servers, as this node sees them now."""

    name: Annotated[str, Meta(description="The pool's name, such as `api`.")]
    node: Annotated[str, Meta(description="The host name of the machine that runs this lbservice.")]
    version: Annotated[str, Meta(description="The version of lbservice.")]
    listen: Annotated[
        tuple[str, ...], Meta(description="The addresses at which the pool listens for clients.")
    ]
    policy: Annotated[
        Policy, Meta(description="`failover` uses one server at a time. `spread` uses all the good ones.")
    ]
    check: Annotated[str, Meta(description="The type of health check, such as `https` or `tcp`.")]
    discovery: Annotated[
        str | None,
        Meta(
            description="Where the list of servers comes from, such as `kubernetes`. Null if discovery is"
            " off."
        ),
    ]
    drain_timeout: Annotated[
        float,
        Meta(
            description="How many seconds connections may stay on a drained server, unless the drain gives"
            " a timeout."
        ),
    ]
    default: Annotated[
        str | None, Meta(description="The server to use when no listed server works. Null if there is none.")
    ]
    status: Annotated[
        Status,
        Meta(
            description="`ok` if all is well. `degraded` if some server is good, but another is not, or is"
            " missing. `fallback` if no server is good, so that clients go to a standby or a"
            " last resort. `down` if no server can be tried, so that clients are refused."
        ),
    ]
    since: Annotated[Time, Meta(description="When the pool got its present status.")]
    summary: Annotated[str, Meta(description="The pool's condition, in words.")]
    next: Annotated[NextConnection, Meta(description="Where the next client would go.")]
    warnings: Annotated[
        tuple[str, ...],
        Meta(
            description="Problems with the pool that an operator should look at. Each server has its own too."
        ),
    ]
    sources: Annotated[
        tuple[SourceSnapshot, ...],
        Meta(description="How discovery and the fleet's orders are being read, if they are on."),
    ]
    client_certificate_expiry: Annotated[
        Time | None, Meta(description="When the checks' client certificate expires. Null if they have none.")
    ]
    last_incident: Annotated[
        IncidentSnapshot | None,
        Meta(description="The latest incident that was not planned. Null if there is none."),
    ]
    absent_drains: Annotated[
        tuple[str, ...],
        Meta(
            description="Servers that this node has drained, but that are not in the pool now. Such a drain"
            " applies again if its server returns."
        ),
    ]
    servers: Annotated[
        tuple[ServerSnapshot, ...],
        Meta(
            description="The listed servers, the standbys, and removed servers that still have connections."
        ),
    ]
    strict: Annotated[
        bool,
        Meta(description="True if the pool sends clients only to good servers, as for a database's primary."),
    ] = False
    stampede_guard_until: Annotated[
        Time | None,
        Meta(
            description="When the stampede guard goes off. While it is on, new connections are spread over"
            " the servers. Null if it is off."
        ),
    ] = None
    client_certificate_start: Annotated[
        Time | None,
        Meta(description="When the checks' client certificate became valid. Null if they have none."),
    ] = None
    pods: Annotated[
        PodsSnapshot | None,
        Meta(description="How pods' connections are being steered. Null if the setting `pods` is off."),
    ] = None
    steer: Annotated[
        tuple[EndpointSnapshot, ...], Meta(description="One entry for each address in the setting `steer`.")
    ] = ()
    drain_coverage: Annotated[
        str | None,
        Meta(
            description="A sentence that says whether a drain moves pods' connections too. Null if the pool"
            " has nothing to do with pods."
        ),
    ] = None
    roll: Annotated[
        RollState | None,
        Meta(
            description="Whether the fleet's roll is running or has stopped. Null if no roll is unfinished."
        ),
    ] = None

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
