"""Counts the open flows as connections of their servers, and closes them when the registry says so."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple, Protocol

from lbservice.base.address import Address
from lbservice.base.clock import Clock
from lbservice.net.socket_owners import Ends
from lbservice.pods.kernel.conntrack import Entry, FlowKey, Stage, pack
from lbservice.proxy.endings import Endings
from lbservice.registry import CloseOrder, Reason, Registry, is_quiet

# kube-proxy may give a drained server a flow after the drain's deadline. It gets this long to fall quiet too.
_SPARED_WHILE_YOUNGER_THAN = 5.0
# Each question about a flow's bytes is a system call on the reactor, so they come in small batches.
_MOST_EXAMINED, _EXAMINE_EVERY = 200, 0.02
# A client answers only one prod in half a second, and a prod can be lost.
_PROD_EVERY, _PRODS = 0.6, 4
_LONG_WAIT = 1.0


class Kernel(Protocol):
    def prod(self, flows: list[Entry], /) -> None: ...
    def silences_of(self, key: FlowKey, /) -> tuple[float, float]: ...


class _Flow(NamedTuple):
    entry: Entry
    server: Address
    serial: int
    # Minus infinity if it was there before we looked.
    began: float

    @property
    def ends(self) -> Ends:
        return Ends(self.entry.key.client, self.entry.key.destination)


class _Closing(NamedTuple):
    entry: Entry
    next_prod_at: float
    prods_left: int


class Flows:
    def __init__(self, clock: Clock, registry: Registry, endings: Endings) -> None:
        self._clock, self._registry, self._endings = clock, registry, endings
        self._open: dict[FlowKey, _Flow] = {}
        self._by_server: dict[Address, dict[FlowKey, _Flow]] = {}
        # These no longer count, since the rules let none of their clients' packets through.
        self._closing: dict[FlowKey, _Closing] = {}
        self._heard_at: dict[Address, float] = {}
        self._examine_at: dict[Address, float] = {}
        self._kernel: Kernel | None = None
        self._watched_since = math.inf
        # For each address that has open flows, how many each client has.
        self.by_destination: dict[Address, Counter[str]] = {}
        # The addresses whose new flows have a good server to go to.
        self.has_refuge: Collection[Address] = ()
        self.on_closing: Callable[[], None] = lambda: None
        self.accepted = 0

    def __contains__(self, key: FlowKey) -> bool:
        return key in self._open or key in self._closing

    def __iter__(self) -> Iterator[FlowKey]:
        return iter(self._open)

    def count_on(self, server: Address) -> int:
        return len(self._by_server.get(server, ()))

    def listed(self, client: Address | None) -> Iterable[_Flow]:
        """All the open flows, or those of one client, whose host must be an IP address."""
        if client is None:
            return self._open.values()
        packed = pack(client)
        return [flow for key, flow in self._open.items() if key[: len(key) // 2] == packed]

    def silence_of(self, ends: Ends) -> float:
        """The seconds since a flow carried a byte, or infinity if the rules' notes of it have lapsed."""
        with suppress(OSError):
            if self._kernel is not None:
                return min(self._kernel.silences_of(FlowKey.of(*ends)))
        return math.inf

    def clients_of(self, destinations: Iterable[Address]) -> Counter[str]:
        return sum((self.by_destination.get(address, Counter()) for address in destinations), Counter[str]())

    def start(self, kernel: Kernel) -> None:
        """Call it whenever the rules have been made afresh, and so know of no byte."""
        self._kernel, self._watched_since, self._heard_at = kernel, self._clock.seconds(), {}

    def stop(self) -> None:
        """The flows go on in the kernel, uncounted."""
        for key in list(self._open):
            self.forget(key)
        self._closing.clear()
        self._kernel = None

    # What the kernel tells

    def found(self, entry: Entry, server: Address, began: float = -math.inf) -> None:
        serial = self._registry.connection_found(server, self._clock.seconds())
        flow = self._open[entry.key] = _Flow(entry, server, serial, began)
        self._by_server.setdefault(server, {})[entry.key] = flow
        self.by_destination.setdefault(entry.key.destination, Counter())[entry.key.client.host] += 1

    def follow(
        self, key: FlowKey, entry: Entry | None, was_ended_by_server: bool = False, was_waiting: bool = False
    ) -> None:
        """A known flow has ended, unless the kernel's entry for its key is still that flow, and open."""
        known = self._open.get(key) or self._closing[key]
        if entry is not None and entry.stage is Stage.OPEN and entry.server == known.entry.server:
            return
        if isinstance(known, _Closing):
            pass  # Its ending was counted when it was closed.
        elif was_ended_by_server:
            self._endings.ended_by_server(known.server, from_pod=True)
        elif was_waiting or self._was_never_answered(known):
            self._endings.gave_up(known.server, from_pod=True)
        else:
            self._endings.finished[known.server] += 1
        self.forget(key)

    def _was_never_answered(self, flow: _Flow) -> bool:
        """A new flow is watched for only a few seconds. But a failing server may have sent no flow a byte."""
        has_waited = self._clock.seconds() - flow.began >= _LONG_WAIT
        return (
            has_waited
            and self._registry.servers[flow.server].failing
            and self.last_byte(flow.server) < flow.began
        )

    def forget(self, key: FlowKey) -> None:
        """Its ending, if it has had one, is the caller's to count."""
        self._closing.pop(key, None)
        if flow := self._open.pop(key, None):
            del self._by_server[flow.server][key]
            if not self._by_server[flow.server]:
                del self._by_server[flow.server]
                self._examine_at.pop(flow.server, None)
            clients, client = self.by_destination[key.destination], key.client.host
            clients[client] -= 1
            if not clients[client]:
                del clients[client]
            if not clients:
                del self.by_destination[key.destination]
            self._registry.connection_closed(flow.server, flow.serial)

    def note_silences(self, silences: Mapping[Address, float], now: float) -> None:
        # The kernel's notes lapse after a few seconds, and ours last as long as the server has flows.
        in_use = {server.dialled for server in self._by_server}
        self._heard_at = {server: at for server, at in self._heard_at.items() if server in in_use}
        self._heard_at |= {server: now - silence for server, silence in silences.items()}

    def last_byte(self, server: Address) -> float:
        """When that server last sent a flow a byte. It may have done so just before we began to watch."""
        if server not in self._by_server:
            return -math.inf
        return self._heard_at.get(server.dialled, self._watched_since)

    # Closing

    def close(self, order: CloseOrder) -> int:
        """Returns how many flows it closed."""
        candidates = (
            flow for flow in self._by_server.get(order.server, {}).values() if self._may(order, flow)
        )
        if order.pause is None and order.silent_since is None:
            # They may be thousands, so they are prodded from the other thread.
            chosen, next_prod_at = list(islice(candidates, order.count)), -math.inf
        else:
            chosen, next_prod_at = self._prod_silent(order, candidates), self._clock.seconds() + _PROD_EVERY
        for flow in chosen:
            self.forget(flow.entry.key)
            self._closing[flow.entry.key] = _Closing(flow.entry, next_prod_at, _PRODS)
        if chosen:
            self.on_closing()
        return len(chosen)

    def _may(self, order: CloseOrder, flow: _Flow) -> bool:
        # With no server to steer it to, the client might only come back here by way of kube-proxy.
        if order.reason is not Reason.DRAIN and flow.entry.key.destination not in self.has_refuge:
            return False
        is_young = self._clock.seconds() - flow.began < _SPARED_WHILE_YOUNGER_THAN
        is_spared = is_young and order.reason is not Reason.FAILURE and order.pause is None
        return flow.serial in order.serials and not is_spared

    def _prod_silent(self, order: CloseOrder, candidates: Iterator[_Flow]) -> list[_Flow]:
        """Each is prodded as soon as it is found to be silent, before its client can send a request."""
        now, chosen = self._clock.seconds(), list[_Flow]()
        if self._kernel is None or now < self._examine_at.get(order.server, now):
            return chosen
        for flow in list(islice(candidates, _MOST_EXAMINED)):
            self._examine_at[order.server] = now + _EXAMINE_EVERY
            # It goes to the back, so that the next batch has others.
            on_server = self._by_server[order.server]
            on_server[flow.entry.key] = on_server.pop(flow.entry.key)
            with suppress(OSError):
                if len(chosen) < order.count and self._is_silent(self._kernel, order, flow):
                    self._kernel.prod([flow.entry])
                    chosen.append(flow)
        return chosen

    def _is_silent(self, kernel: Kernel, order: CloseOrder, flow: _Flow) -> bool:
        now = self._clock.seconds()
        from_client, from_server = (now - silence for silence in kernel.silences_of(flow.entry.key))
        # A client that has only just connected is about to speak.
        from_client = max(from_client, flow.began)
        if not order.concerns(flow.serial, max(from_client, from_server)):
            return False
        return order.pause is None or is_quiet(from_client, from_server, now, order.pause)

    def take_closings(self) -> tuple[list[Entry], list[FlowKey]]:
        """The closed flows that are due a prod, and those that the kernel should forget by now."""
        now, to_prod, to_forget = self._clock.seconds(), [], []
        for key, closing in list(self._closing.items()):
            if now < closing.next_prod_at:
                continue
            if closing.prods_left:
                self._closing[key] = _Closing(closing.entry, now + _PROD_EVERY, closing.prods_left - 1)
                to_prod.append(closing.entry)
            else:
                del self._closing[key]
                to_forget.append(key)
        return to_prod, to_forget
