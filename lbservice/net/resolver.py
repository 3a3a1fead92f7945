"""Host names, looked up off the reactor and remembered."""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from twisted.internet.defer import Deferred
from twisted.python.failure import Failure

from lbservice.base.bounded import put_newest
from lbservice.base.clock import Clock, within
from lbservice.base.outcome import Cause, Fault, Outcome
from lbservice.base.text import describe_os_error
from lbservice.net.sockets import fault_of

_FRESH_FOR = 5.0
_RETRY_AFTER = 1.0
_WAIT_FOR_REFRESH = 0.1
# Saved addresses may be weeks old, so DNS is given longer. That still leaves time within a check's timeout.
_WAIT_BEFORE_SAVED = 0.5
_HUNG_AFTER = 3.0
_MOST_NAMES = 4096


def look_up(host: str) -> list[str]:
    """Every A and AAAA record of a name. Blocks."""
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise Fault(
            Outcome.ERROR, f"{host} does not resolve: {describe_os_error(error)}", Cause.NO_SUCH_NAME
        ) from None
    except OSError as error:
        raise fault_of(error) from None
    return list(dict.fromkeys(str(record[4][0]) for record in records))


@dataclass(slots=True)
class _Entry:
    ips: list[str] = field(default_factory=list)
    fault: Fault = field(
        default_factory=lambda: Fault(Outcome.ERROR, "it has no address", Cause.NO_SUCH_NAME)
    )
    expires: float = float("-inf")
    # From an earlier run. They are used only until DNS has answered.
    saved: list[str] = field(default_factory=list)
    has_failed: bool = False
    asked_at: float = 0.0
    # None while no lookup runs.
    waiters: set[Deferred[None]] | None = None


class Resolver:
    """The last answer stays in use while lookups fail or hang, so that a DNS outage is not ours."""

    def __init__(self, clock: Clock, look_up: Callable[[str], Deferred[list[str]]]) -> None:
        self._clock = clock
        self._look_up = look_up
        self._entries: dict[str, _Entry] = {}

    async def resolve(self, host: str) -> list[str]:
        entry = self._entry(host)
        if entry.waiters is None and self._clock.seconds() >= entry.expires:
            entry.waiters, entry.asked_at = set(), self._clock.seconds()
            self._look_up(host).addBoth(self._answered, entry)
            if entry.ips:
                with suppress(TimeoutError):
                    await within(self._clock, _WAIT_FOR_REFRESH, self._answer(entry))
        if not entry.ips and entry.saved:
            with suppress(TimeoutError):
                left = entry.asked_at + _WAIT_BEFORE_SAVED - self._clock.seconds()
                await within(self._clock, left, self._answer(entry))
            entry.ips = entry.ips or list(entry.saved)
        if not entry.ips:
            await self._answer(entry)
        if not entry.ips:
            raise Fault(entry.fault.outcome, entry.fault.detail, entry.fault.cause)
        return list(entry.ips)

    def prefer(self, host: str, ip: str) -> None:
        """Try this address first from now on."""
        if entry := self._entries.get(host):
            entry.ips.sort(key=lambda other: other != ip)

    def fall_back_on(self, host: str, ips: list[str]) -> None:
        """Use these if the first lookup fails or hangs."""
        entry = self._entry(host)
        entry.saved = ips
        if entry.waiters and not entry.ips and ips:
            entry.ips = list(ips)
            while entry.waiters:
                entry.waiters.pop().callback(None)

    def known(self, host: str) -> list[str]:
        """Its last addresses, with no lookup."""
        entry = self._entries.get(host)
        return list(entry.ips or entry.saved) if entry else []

    def why_stale(self, host: str) -> str | None:
        """Why addresses are in use that DNS has not confirmed, if they are."""
        entry = self._entries.get(host)
        if entry is None or not entry.ips:
            return None
        if entry.has_failed:
            return entry.fault.detail
        is_hung = entry.waiters is not None and self._clock.seconds() - entry.asked_at > _HUNG_AFTER
        return f"the lookup of {host} gets no answer" if is_hung else None

    def _entry(self, host: str) -> _Entry:
        entry = self._entries.get(host, _Entry())
        put_newest(self._entries, host, entry, _MOST_NAMES)
        return entry

    async def _answer(self, entry: _Entry) -> None:
        if (waiters := entry.waiters) is not None:
            waiter: Deferred[None] = Deferred(waiters.discard)
            waiters.add(waiter)
            await waiter

    def _answered(self, answer: list[str] | Failure, entry: _Entry) -> None:
        entry.has_failed = isinstance(answer, Failure)
        if isinstance(answer, Failure):
            error = answer.value
            entry.fault = error if isinstance(error, Fault) else Fault(Outcome.ERROR, str(error))
        else:
            entry.ips = sorted(answer, key=lambda ip: ip not in entry.ips[:1])
        entry.expires = self._clock.seconds() + (_FRESH_FOR if entry.ips else _RETRY_AFTER)
        waiters, entry.waiters = entry.waiters or set(), None
        while waiters:
            waiters.pop().callback(None)
