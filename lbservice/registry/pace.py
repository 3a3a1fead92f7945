"""All timing of checks: when one begins, on what connection, and how long it may take.

A check that is late gets second opinions, on new connections, so by default a hang is certain 1.8 s after its
first check began. One that is overdue has failed, but is left to finish, since its answer tells a slow server
from a hung one. A server that answers overdue checks is then given one at a time, with a longer timeout.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from lbservice.registry.state import NEVER, ROUNDING, Server


class UnderWay(Protocol):
    @property
    def is_fresh(self) -> bool: ...
    @property
    def has_timed_out(self) -> bool: ...


class Pace:
    """Of one server's checks. ``random`` gives a number from 0 to 1."""

    def __init__(self, server: Server, random: Callable[[], float]) -> None:
        self._server = server
        self._random = random
        # When the checks were last set up. No connection from before then is used.
        self._set_up_at = NEVER
        self._latest_began = self._latest_fresh_began = NEVER
        self._jitter = 1.0
        # How long the latest pass took on a new connection (True), and on a kept one.
        self._usual: dict[bool, float] = {}

    def restart(self, place: int, now: float) -> None:
        """Have a check begin soon. ``place`` is the server's among those that restart together."""
        self._set_up_at = now + place * self._server.pool.rules.stagger

    def note_begin(self, is_fresh: bool, now: float) -> None:
        self._latest_began = now
        self._latest_fresh_began = now if is_fresh else self._latest_fresh_began
        self._jitter = 1 + self._server.pool.rules.jitter * (2 * self._random() - 1)

    def note_pass(self, is_fresh: bool, took: float) -> None:
        self._usual[is_fresh] = took

    def next_begin(self, under_way: Sequence[UnderWay], now: float) -> float:
        server, rules = self._server, self._server.pool.rules
        if any(not check.has_timed_out for check in under_way):
            return self._second_opinion_at(under_way)
        if self._latest_began < self._set_up_at:
            return self._set_up_at
        due = self._latest_began + rules.interval * self._intervals(now) * self._jitter
        if self._latest_began < (deciding_at := server.pool.checks_due.get(server, NEVER)) - ROUNDING:
            due = min(due, deciding_at)
        if (recheck := server.evidence.recheck) and not server.failing:
            # A slow server's connection is kept, so it can become good with the request still unanswered.
            wanted_since = max(recheck.requested_at, self._latest_began if server.good else NEVER)
            if self._latest_fresh_began < wanted_since:
                return min(due, max(wanted_since, self._latest_fresh_began + rules.recheck_every))
        return due

    def _second_opinion_at(self, under_way: Sequence[UnderWay]) -> float:
        server, rules = self._server, self._server.pool.rules
        to_fall = rules.fall - (server.trouble.failed_checks if server.trouble else 0)
        unanswered = sum(not check.has_timed_out for check in under_way)
        if server.failing or unanswered >= min(to_fall, rules.most_checks_at_once):
            return math.inf
        wait = rules.late_after * max(rules.timeout, rules.interval)
        if len(under_way) == 1:
            usual = self._usual.get(under_way[0].is_fresh, self._usual.get(True, math.inf))
            wait = max(wait, rules.late_after_usual * usual)
        return self._latest_began + wait

    def _intervals(self, now: float) -> float:
        server, pool, rules = self._server, self._server.pool, self._server.pool.rules
        if server.trouble and not server.failing:
            return rules.stumbling_pace
        if server.connections or not pool.lineup.good or server in pool.lineup.next_in_line:
            return 1.0
        # A spare that slept through a stall would look like a refuge when the stall ends.
        is_spare = (
            server.row.is_standby
            and not server.row.is_default
            and now >= pool.news_at + rules.spare_wakes_for
        )
        steady_since = server.steady_since
        is_steady = steady_since is not None and now >= max(steady_since, pool.news_at) + rules.rest_after
        return rules.rest_pace if is_spare or is_steady else 1.0

    def may_reuse(self, connected_at: float, now: float) -> bool:
        """A kept connection passes on a server that serves no new ones, and hides a new certificate."""
        recheck = self._server.evidence.recheck
        if recheck and (connected_at <= recheck.requested_at or not self._server.failing):
            return False
        return self._set_up_at <= connected_at > now - self._server.pool.rules.connection_life

    def time_limit(self, has_timed_out: bool) -> float:
        """Until a check times out, or, if it has, until it is given up."""
        rules = self._server.pool.rules
        return max(rules.timeout, rules.longest_check if has_timed_out else self._patience())

    def is_overdue(self, age: float) -> bool:
        """Whether an answer came in time only because the server is given longer."""
        return self._patience() > 0 and age > self._server.pool.rules.timeout

    def _patience(self) -> float:
        server, rules, check = self._server, self._server.pool.rules, self._server.evidence.last_check
        if not (server.trouble and server.failing and (server.slow or (check and check.is_overdue))):
            return 0.0
        # The slowest answer may be one that a stall held up. With a good server at hand, less will do.
        slowest = min(server.trouble.slowest, rules.slow_patience if server.pool.lineup.good else math.inf)
        usual = rules.slow_patience_factor * slowest
        return min(max(rules.slow_patience, usual), rules.longest_check)
