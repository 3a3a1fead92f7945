"""Watches each new flow until its server has answered, and acts on those that get no answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from lbservice.base.address import Address
from lbservice.base.bounded import put_newest
from lbservice.pods.detours import Detours
from lbservice.pods.kernel.conntrack import FlowKey, Stage
from lbservice.pods.kernel.firewall import Sighting
from lbservice.registry import Registry

# A flow that has had no answer after this long brings a check of its server forward.
_PATIENCE = 0.2
_WATCHED_FOR = 5.0
_MOST_WATCHED = 128
# A flow with no entry in the kernel does not say where it was steered. It is taken to have gone to the
# servers that are chosen now, unless the choice has changed within this time before it began.
_CHOICE_SETTLES_IN = 0.5


class _Step(Enum):
    KEEP_WATCHING = auto()
    DONE = auto()
    # Have the kernel forget the flow, so that the client's next SYN is given a server afresh.
    START_AFRESH = auto()


@dataclass(slots=True)
class _Newcomer:
    began: float
    was_steered: bool
    has_asked: bool = False
    recheck_at: float | None = None


class Newcomers:
    def __init__(
        self,
        registry: Registry,
        detours: Detours,
        server_at: Callable[[Address], Address | None],
    ) -> None:
        """``server_at`` gives the pool's server that has an IP address and port, if there is one."""
        self._registry, self._detours = registry, detours
        self._server_at = server_at
        self.watched: dict[FlowKey, _Newcomer] = {}
        self.to_forget: list[FlowKey] = []
        # The flows whose steered SYN went unanswered beyond this node, and that kube-proxy is to try next.
        self._retried: dict[FlowKey, None] = {}
        self._routes: Mapping[Address, Sequence[Address]] = {}
        self._routed_at = float("-inf")

    def follow_routes(self, routes: Mapping[Address, Sequence[Address]], now: float) -> None:
        if routes != self._routes:
            self._routes, self._routed_at = routes, now
            self._detours.end_all(now)

    def is_kept_waiting(self, key: FlowKey) -> bool:
        """Whether its client has sent bytes, and has been seen to wait for an answer."""
        newcomer = self.watched.get(key)
        return newcomer is not None and newcomer.has_asked and newcomer.recheck_at is not None

    def take_keys_to_forget(self) -> list[FlowKey]:
        keys, self.to_forget = self.to_forget, []
        return keys

    def note(self, sighting: Sighting, now: float) -> None:
        key = sighting.key
        newcomer = self.watched.pop(key, None) or _Newcomer(now - sighting.age, sighting.was_steered)
        step = self._next_step(sighting, newcomer, now)
        if step is _Step.START_AFRESH:
            self.to_forget.append(key)
        has_room = len(self.watched) < _MOST_WATCHED
        if step is _Step.KEEP_WATCHING and has_room and now - newcomer.began < _WATCHED_FOR:
            self.watched[key] = newcomer

    def _next_step(self, sighting: Sighting, newcomer: _Newcomer, now: float) -> _Step:
        flow = sighting.entry
        if flow is None:
            is_choice_known = self._routed_at < newcomer.began - _CHOICE_SETTLES_IN
            if not (newcomer.was_steered and is_choice_known):
                return _Step.DONE
            return self._for_unanswered_syn(
                sighting, newcomer, self._routes.get(sighting.key.destination, ()), now
            )
        if flow.stage is Stage.DIALLING:
            return self._for_unanswered_syn(sighting, newcomer, [flow.server], now)
        self._note_connected(flow.key, newcomer, now)
        server = self._server_at(flow.server)
        if flow.stage is Stage.OVER or sighting.server_has_sent or server is None:
            return _Step.DONE
        if sighting.client_has_sent:
            newcomer.has_asked = True
            self._ask_for_checks(newcomer, [server], "a pod's new connection to it went silent", now)
        return _Step.KEEP_WATCHING

    def _note_connected(self, key: FlowKey, newcomer: _Newcomer, now: float) -> None:
        if newcomer.was_steered:
            self._detours.steering_worked(key.client.host)
        else:
            self._detours.kube_proxy_worked(key.client.host)
            if key in self._retried:
                self._detours.kube_proxy_did_better(now)
        self._retried.pop(key, None)

    def _for_unanswered_syn(
        self, sighting: Sighting, newcomer: _Newcomer, dialled: Sequence[Address], now: float
    ) -> _Step:
        """The server's checks tell whose fault it is."""
        registry, servers = self._registry, list(filter(None, map(self._server_at, dialled)))
        if not servers:
            return _Step.DONE
        if newcomer.recheck_at is None:
            self._ask_for_checks(newcomer, servers, "a pod could not dial it", now)
            return _Step.KEEP_WATCHING
        if any(registry.servers[server].suspect or not registry.servers[server].good for server in servers):
            return _Step.START_AFRESH if sighting.entry and registry.good else _Step.DONE
        if not all(registry.has_passed_since(server, newcomer.recheck_at) for server in servers):
            return _Step.KEEP_WATCHING
        if not newcomer.was_steered:
            return _Step.DONE
        self._detours.steering_failed(sighting.key.client.host, now)
        if sighting.entry is None:
            return _Step.DONE
        put_newest(self._retried, sighting.key, None, _MOST_WATCHED)
        return _Step.START_AFRESH

    def _ask_for_checks(self, newcomer: _Newcomer, servers: Sequence[Address], why: str, now: float) -> None:
        if newcomer.recheck_at is None and now - newcomer.began >= _PATIENCE:
            newcomer.recheck_at = now
            for server in servers:
                self._registry.request_recheck(server, why, now)
