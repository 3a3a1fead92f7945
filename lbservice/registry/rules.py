"""Every number that tunes the registry's decisions and the timing of checks. Times are in seconds."""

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
    interval: float = 1.0
    timeout: float = 1.0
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

    # When checks begin. ``stumbling_pace`` is in intervals.
    jitter: float = 0.1
    stumbling_pace: float = 0.5
    # New trouble wakes the resting checks for ``rest_after``, but those of a spare STANDBY only briefly.
    rest_after: float = 60.0
    spare_wakes_for: float = 4.0
    # Between the first checks of two servers, so that hundreds of handshakes do not time out together.
    stagger: float = 0.005
    # However many clients ask for a check on a new connection, there is one in this time.
    recheck_every: float = 1.0
    # A check is late after this share of the timeout or the interval, and this many times its usual length.
    late_after: float = 0.4
    late_after_usual: float = 1.5
    most_checks_at_once: int = 3
    # A check has barely passed if it took this share of the timeout.
    barely_after: float = 0.8

    # How long they may take. A server that answers late is given the longer of the two patiences.
    longest_check: float = 10.0
    most_overdue_checks: int = 3
    slow_patience: float = 6.0
    slow_patience_factor: float = 1.2

    # How long their connection is kept.
    connection_life: float = 30.0

    preferred_for: float = 60.0

    # How long a failing server may keep connections that may still be working. It is given once for a
    # stretch of trouble, which ends when the server has not been failing for ``stretch_gap``.
    grace: float = 10.0
    stretch_gap: float = 30.0
    # A server that has sent a client a byte within this time is not hung.
    recent_byte: float = 2.6
    # One that still sends has this many times as long to answer, before a slow server counts as better.
    sending_patience_factor: float = 2.0

    # Servers that share a stall, as of their etcd, begin to fail and recover less than this far apart.
    stall_spread: float = 3.5

    # A server that is suspect again within ``suspicion_memory`` is demoted, for a step more each time.
    suspicion_step: float = 10.0
    suspicion_memory: float = 60.0
    # Falls within this time count towards hold-down, which also lasts this long at most.
    fall_memory: float = 300.0
    most_falls: int = 1000

    # A refuge that falls within ``stampede_window`` of the server that its clients fled starts the guard.
    # The guard ends when that has not happened for ``guard_for``.
    stampede_window: float = 30.0
    guard_for: float = 300.0
    guard_shares: int = 4
    # A share goes after each failed check, or after this many intervals if the checks are slow.
    longest_share_wait: float = 2.6

    # Extra ClientHellos are earned by clients or by time, whichever gives more, and a few are saved up.
    hellos_per_client: float = 0.1
    hellos_per_second: float = 1.0
    hello_reserve: float = 2.0

    # A planned closing waits for a quiet moment, for ``quiet_wait`` at most. It wants ``long_pause`` after an
    # answer until ``long_pause_for`` is over, and then makes do with ``short_pause``.
    quiet_wait: float = 5.0
    long_pause: float = 0.5
    long_pause_for: float = 3.0
    short_pause: float = 0.03
    # A STANDBY's clients are moved sooner, since it is only meant for the time when no listed server works.
    long_pause_on_standby_for: float = 0.5
    # A gradual closing makes up for its wait for long pauses, at up to this multiple of its usual pace.
    fastest_catching_up: float = 2.0
    # How often it looks for each kind of pause.
    look_for_long_pause_every: float = 0.1
    look_for_short_pause_every: float = 0.05

    # These bound the history that one paced closing writes.
    most_closing_steps: int = 60
    shortest_closing_step: float = 0.05
    # A drain that comes back into force after its deadline is still spread, over at most this long.
    resume_drain_over: float = 10.0
    most_drains: int = 5000

    # A rehearsal stops at every deadline until its steps times the servers come to this. Then it strides.
    rehearsal_work: int = 40_000
