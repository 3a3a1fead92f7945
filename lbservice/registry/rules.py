"""Every number that tunes the registry's decisions. Times are in seconds."""

from dataclasses import dataclass
from enum import StrEnum


class Policy(StrEnum):
    FAILOVER = "failover"
    SPREAD = "spread"


@dataclass(frozen=True, slots=True)
class Rules:
    # From the pool's settings
    policy: Policy = Policy.FAILOVER
    rise: int = 2
    fall: int = 3
    drain_timeout: float = 60.0

    preferred_for: float = 60.0
    # How long a failing server may keep connections that may still be working.
    grace: float = 10.0
    # A server that has sent a client a byte within this time is slow, and not hung.
    recent_byte: float = 3.0
    # A fleet drain that comes back into force after its deadline is still spread, over at most this long.
    resume_drain_over: float = 10.0
    most_drains: int = 5000
