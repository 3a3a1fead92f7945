"""How one pool's steering stands at a moment: its warnings, and what the status and the pages show."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from lbservice.base.errors import UserError
from lbservice.pods import wording
from lbservice.pods.destinations import Destination, Destinations
from lbservice.pods.kernel.rules import Layout
from lbservice.pods.observer import Observer
from lbservice.reporting.pods import ClientSnapshot, EndpointSnapshot, PodsSnapshot, PodsState

_MOST_BUSIEST = 10
_DETOURS = "detours"


@dataclass(frozen=True, slots=True)
class SteeringStatus:
    now: float
    destinations: Destinations
    observer: Observer
    has_good_server: bool
    # The rules that are in the kernel, if any are, and those that should be.
    loaded_layout: Layout | None
    wanted_layout: Callable[[], Layout]
    # What keeps every destination from being steered.
    common_obstacle: UserError | None

    def warnings(self) -> dict[Hashable, str]:
        """Each under a key that stays the same for as long as its trouble does.

        An obstacle's problem may name another server at each try. So two obstacles of one destination count
        as the same trouble if they have the same remedy.
        """
        found: dict[Hashable, str] = {}
        for each in self.destinations.all:
            if obstacle := self._obstacle(each):
                trouble = each.endpoint, obstacle.fix or obstacle.problem
                found[trouble] = wording.cannot_steer(each.endpoint, obstacle)
        if self.destinations.all and (clients := self.observer.detours.lasting(self.now)):
            found[_DETOURS] = wording.detoured(clients)
        return found

    def snapshot(self) -> PodsSnapshot | None:
        service = next((each for each in self.destinations.all if each.endpoint is None), None)
        if service is None:
            return None
        address, obstacle = self.observer.service, self._obstacle(service)
        clients = self.observer.flows.clients_of(service.addresses)
        pause = obstacle.problem if obstacle else self._pause(service)
        if pause:
            state = PodsState.OFF if obstacle else PodsState.PAUSED
        else:
            state = PodsState.DIVERTING if self.observer.has_met_a_pod else PodsState.IDLE
        return PodsSnapshot(
            state=state,
            summary=wording.pods_summary(state, address, pause, clients),
            service=str(address) if address else None,
            connections=clients.total(),
            accepted=self.observer.flows.accepted,
            busiest=tuple(ClientSnapshot(*client) for client in clients.most_common(_MOST_BUSIEST)),
        )

    def endpoints(self) -> tuple[EndpointSnapshot, ...]:
        return tuple(self._endpoint(each) for each in self.destinations.all if each.endpoint)

    def _endpoint(self, destination: Destination) -> EndpointSnapshot:
        obstacle = self._obstacle(destination)
        pause = obstacle.problem if obstacle else self._pause(destination)
        connections = self.observer.flows.clients_of(destination.addresses).total()
        summary = wording.endpoint_summary(pause, connections)
        return EndpointSnapshot(str(destination.endpoint), pause is None, summary, connections)

    def _obstacle(self, destination: Destination) -> UserError | None:
        """What an operator must mend before that destination can be steered."""
        obstacle = self.common_obstacle or self.destinations.obstacle_for(destination)
        if obstacle or destination.endpoint:
            return obstacle
        if self.observer.detours.is_for_everyone(self.now):
            return wording.STEERING_FAILS
        foreign = self.observer.foreign_server
        return wording.foreign_server(foreign) if foreign and not self.wanted_layout().masquerades else None

    def _pause(self, destination: Destination) -> str | None:
        """Why no new flow is steered just now, if that is so."""
        layout = self.loaded_layout
        if layout and any(layout.routes.get(address) for address in destination.addresses):
            return None
        return "it is starting" if self.has_good_server else "no server is good"
