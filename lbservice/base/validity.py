"""When a certificate is valid, and when its end is worth a warning."""

from typing import NamedTuple

# The kubelet renews its certificate while at least this share of its lifetime is left, however short that is.
_LAST_SHARE = 0.1


class Validity(NamedTuple):
    """In seconds since the epoch."""

    start: float
    expiry: float

    def is_ending(self, now: float, within: float) -> bool:
        """Whether it ends within that time, and should have been renewed by now."""
        return self.expiry - now <= min(within, _LAST_SHARE * (self.expiry - self.start))
