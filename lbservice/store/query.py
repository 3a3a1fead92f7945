"""Which events a reader wants. The same rule is given for records in memory and, in SQL, for stored ones."""

import math
import sys

from msgspec import Struct

from lbservice.store.records import Record, RunKind


class Query(Struct, frozen=True):
    """Without a ``server``, the whole pool's. With ``after``, the page next above that id."""

    pool: str
    server: str | None = None
    limit: int = 100
    kind: str | None = None
    before: int = sys.maxsize
    after: int | None = None
    since: float = -math.inf
    until: float = math.inf

    def matches(self, record: Record) -> bool:
        # A start or a stop is recorded for the pool and for each server. The pool's history shows it once.
        repeated = bool(record.server) and record.kind in tuple(RunKind)
        return (
            record.pool == self.pool
            and (not repeated if self.server is None else record.server == self.server)
            and self.kind in (None, record.kind)
            and (self.after or -1) < record.id < self.before
            and self.since <= record.time < self.until
        )

    def sql(self) -> str:
        """Its parameters are this query's fields. A ``+`` keeps SQLite off an index that needs a sort."""
        kinds = ", ".join(f"'{kind}'" for kind in RunKind)
        whose = "pool = :pool AND server = :server"
        if self.server is None:
            whose = f"+pool = :pool AND (server = '' OR kind NOT IN ({kinds}))"
        return (
            f"{whose} AND kind = coalesce(:kind, kind) AND id > coalesce(:after, -1) AND id < :before "
            "AND +time >= :since AND +time < :until"
        )
