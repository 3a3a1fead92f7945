"""A limit on how often something is done, which allows a burst."""

from msgspec import Struct


class TokenBucket(Struct):
    """It starts with ``size`` tokens, and regains ``per_second`` until it is full again.

    It is plain data and has no clock, so that it can be copied and encoded with the state that holds it.
    """

    size: float
    per_second: float
    # How far it was from full when tokens were last taken, and when that was.
    missing: float = 0.0
    taken_at: float = 0.0

    def tokens(self, now: float, earned: float = 0.0) -> float:
        """How many it holds, which is negative while it is overdrawn.

        ``earned`` is what the caller has earned in some other way since it last took tokens. The bucket
        regains either that or what the time has brought, whichever is more.
        """
        regained = max((now - self.taken_at) * self.per_second, earned)
        return self.size - max(self.missing - regained, 0.0)

    def take(self, now: float, count: float = 1.0, earned: float = 0.0) -> None:
        """This never refuses. Whether the bucket may be overdrawn is for the caller to decide."""
        self.missing = self.size - self.tokens(now, earned) + count
        self.taken_at = now

    def has_token_at(self) -> float:
        """The time from which it holds a whole token. That may be in the past."""
        return self.taken_at + (self.missing + 1 - self.size) / self.per_second

    def fill(self) -> None:
        self.missing = 0.0
