"""Judges a drill by what its own clients met. The structs are what ``--json`` prints."""

from collections.abc import Sequence

from msgspec import Struct

from lbservice.base.text import plural
from lbservice.cli.drill.clients import Attempt, Route


class RouteResult(Struct, frozen=True):
    name: str
    address: str
    passed: bool
    # The seconds until its open connection was reset. None if it never was.
    freed_after: float | None
    new_worked: int
    new_failed: int
    summary: str


class DrillResult(Struct, frozen=True):
    pool: str
    server: str
    seconds: float
    dry_run: bool
    # None for a dry run.
    passed: bool | None
    summary: str
    routes: Sequence[RouteResult] = ()


def judge(route: Route, freed_after: float | None, attempts: Sequence[Attempt]) -> RouteResult:
    """A new connection may fail before the hang has been found. Once the open one is freed, none may."""
    worked = sum(attempt.worked for attempt in attempts)
    later = [
        attempt.worked for attempt in attempts if freed_after is not None and attempt.began >= freed_after
    ]
    summary = "the open connection was never freed"
    if freed_after is not None:
        summary = f"the open connection was freed after {freed_after:.1f} s"
    summary += f"; {worked} of {plural(len(attempts), 'new connection')} worked"
    if not all(later):
        summary += f", and {later.count(False)} failed although the hang had been found"
    elif freed_after is not None and not later:
        summary += ", but no time was left to try one afterwards"
    rounded = None if freed_after is None else round(freed_after, 2)
    passed = bool(later) and all(later)
    return RouteResult(
        route.name, str(route.address), passed, rounded, worked, len(attempts) - worked, summary
    )
