"""Every number that tunes the registry's decisions. Times are in seconds."""

from dataclasses import dataclass
from enum import StrEnum

from lbservice.base.address import AddressPattern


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
    hold_down: float = 30.0
    warm_up: float = 0.0
    # Best first. A server ranks by the first group in which something matches it.
    prefer: tuple[tuple[AddressPattern, ...], ...] = ()
    return_after: float | None = None
    strict: bool = False
    # The time between two checks of a resting server, in intervals.
    rest_pace: float = 10.0

    preferred_for: float = 60.0
    # Checks rest after this long without news.
    rest_after: float = 60.0

    # How long a failing server may keep connections that may still be working. It is given once for a
    # stretch of trouble, which ends when the server has not been failing for ``stretch_gap``.
    grace: float = 10.0
    stretch_gap: float = 30.0
    # A server that has sent a client a byte within this time is not hung.
    recent_byte: float = 2.6
    # A late pass shows a server to be slow until more checks than this have failed since.
    slow_for_checks: int = 2

    # A server that loses again within ``suspicion_memory`` stays suspect ``suspicion_step`` longer each time.
    suspicion_step: float = 10.0
    suspicion_memory: float = 60.0
    # This many new clients in a row left unanswered make a server suspect.
    unanswered_clients: int = 3
    # Unanswered clients bring a check forward at most this often.
    doubt_every: float = 5.0

    # Falls within this time count towards hold-down, which also lasts this long at most.
    fall_memory: float = 300.0
    # A refuge that falls within ``stampede_window`` of taking the clients starts the stampede guard.
    stampede_window: float = 30.0
    guard_for: float = 300.0
    guard_shares: int = 4

    # Each ClientHello earns this share of an extra one, and at most ``hello_reserve`` are saved up.
    hello_share: float = 0.1
    hello_reserve: float = 2.0

    # A fleet drain that comes back into force after its deadline is still spread, over at most this long.
    resume_drain_over: float = 10.0
    most_drains: int = 5000
