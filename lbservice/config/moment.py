"""Reads a moment that a user typed, as in ``--since``."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime

from lbservice.base.errors import BadInput
from lbservice.base.text import quoted, span
from lbservice.config import values


def moment(value: object) -> float:
    """An RFC 3339 time, taken as UTC if it names no zone; or a duration with a unit, meaning so long ago."""
    text = values.text(value).upper()
    # In a query, a + that was not escaped arrives as a space.
    with suppress(ValueError):
        when = datetime.fromisoformat(re.sub(r"(:[\d.]+) (\d\d:?\d\d)$", r"\1+\2", text))
        return (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()
    if text[-1].isalpha():
        with suppress(BadInput):
            return time.time() - values.duration(text)
    raise BadInput(
        f'{quoted(value)} is not a time; write it like "2026-03-01T12:00:00Z", or "2h" for two hours ago'
        f" ({span(values.LONGEST_DURATION)} at most)"
    )


def past_moment(value: object) -> float:
    """The beginning of a period that ends now. Nothing is older than the epoch."""
    if (when := moment(value)) > time.time():
        raise BadInput(f"{quoted(value)} is in the future")
    return max(when, 0)
