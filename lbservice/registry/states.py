"""The states that operators see. ``state.py`` derives them, and docs/behaviour.md has their diagram.

The names and numbers are those of the balancer inside k3s, so that its operators can read ours.
"""

from enum import IntEnum, StrEnum


class State(IntEnum):
    """Of a server. Higher is better. A state orders servers, and never makes one undialable."""

    FAILED = 1
    STANDBY = 2
    UNCHECKED = 3
    RECOVERING = 4
    HEALTHY = 5
    PREFERRED = 6
    ACTIVE = 7


FAILED, STANDBY, UNCHECKED, RECOVERING, HEALTHY, PREFERRED, ACTIVE = State

GOOD_STATES = frozenset({HEALTHY, PREFERRED, ACTIVE})


class Status(StrEnum):
    """Of a whole pool."""

    OK = "ok"
    DEGRADED = "degraded"
    FALLBACK = "fallback"
    DOWN = "down"
