"""The states of a server, and every way to move between them.

A state orders servers; it never makes one undialable. The names and numbers are those of the balancer
inside k3s, so that its operators can read ours. ``TRANSITIONS`` is the whole machine: the registry only
decides when a trigger has happened, and a trigger that has no row for the present state does nothing.
"""

from enum import Enum, IntEnum, StrEnum


class State(IntEnum):
    """Higher is better."""

    FAILED = 1
    STANDBY = 2
    UNCHECKED = 3
    RECOVERING = 4
    HEALTHY = 5
    PREFERRED = 6
    ACTIVE = 7


class Trigger(Enum):
    JOINED = "joins the list"
    PASSED = "a check passes"
    ROSE = "rise passes in a row, when new or restarted"
    MENDED = "the same, after errors or timeouts"
    AGED = "60 s go by"
    CHOSEN = "takes the traffic"
    RELIEVED = "drained, removed or passed over"
    FELL = "fall failures, a shutdown or a failed dial"
    KEPT = "leaves the list, and is kept"


FAILED, STANDBY, UNCHECKED, RECOVERING, HEALTHY, PREFERRED, ACTIVE = State

GOOD_STATES = frozenset({HEALTHY, PREFERRED, ACTIVE})

TRANSITIONS: dict[Trigger, tuple[frozenset[State], State]] = {
    Trigger.JOINED: (frozenset({STANDBY}), UNCHECKED),
    Trigger.PASSED: (frozenset({UNCHECKED, FAILED}), RECOVERING),
    Trigger.ROSE: (frozenset({RECOVERING}), PREFERRED),
    Trigger.MENDED: (frozenset({RECOVERING}), HEALTHY),
    Trigger.AGED: (frozenset({PREFERRED}), HEALTHY),
    Trigger.CHOSEN: (frozenset({PREFERRED, HEALTHY}), ACTIVE),
    Trigger.RELIEVED: (frozenset({ACTIVE}), HEALTHY),
    Trigger.FELL: (frozenset(State) - {STANDBY, FAILED}, FAILED),
    Trigger.KEPT: (frozenset(State) - {STANDBY}, STANDBY),
}


def successor(state: State, trigger: Trigger) -> State:
    sources, target = TRANSITIONS[trigger]
    return target if state in sources else state


class Status(StrEnum):
    """Of a whole pool."""

    OK = "ok"
    DEGRADED = "degraded"
    FALLBACK = "fallback"
    DOWN = "down"
