"""What the status, the pages, the log and the doctor say of steering."""

from collections import Counter
from collections.abc import Sequence

from lbservice.base.address import Address
from lbservice.base.errors import Unavailable, UserError
from lbservice.base.outcome import Cause, Fault
from lbservice.base.text import plural
from lbservice.reporting.pods import PodsState

_MOST_NAMED = 10

NO_SERVER_IN_REACH = Unavailable(
    "no good server has an address that the kernel can send its packets to",
    "list the servers by addresses of the same IP version, not on loopback and not behind a proxy",
)
NO_CERTIFICATE_SEEN = Unavailable(
    "the checks do not speak TLS, so the servers' certificates are not known", "set check.ca, or a kubeconfig"
)
NEEDS_PROXY_HEADER = Unavailable(
    "the servers expect a PROXY header, which the kernel cannot add",
    "steer from a pool without proxy_protocol",
)
LOOPBACK = Unavailable(
    "it is a loopback or link-local address, whose packets cannot leave this node",
    "have the pool listen on it instead",
)
STEERING_FAILS = Unavailable(
    "steered connections got no answer from a good server, but connections through kube-proxy did",
    "check that pods may reach every listed server; steering is tried again within five minutes",
)


def api_obstacle(fault: Fault) -> UserError:
    fix = "the servers must be API servers"
    if fault.cause is Cause.FORBIDDEN:
        fix = "give the pool credentials that may get the Service default/kubernetes"
    return Unavailable(f"the Service's address cannot be read: {fault.detail}", fix)


def no_certificate_for(name: str, is_service: bool) -> UserError:
    fix = "list the API servers themselves" if is_service else "add that name to their certificates"
    return Unavailable(f"no good server has a certificate for {name}", fix)


def foreign_server(address: Address) -> UserError:
    return Unavailable(
        f"kube-proxy sends them to {address}, which is not a server of this pool",
        "list the servers by the addresses in the Service's Endpoints, as kubernetes discovery does",
    )


def cannot_steer(endpoint: Address | None, obstacle: UserError) -> str:
    result = f"{endpoint} is not steered" if endpoint else "pods are left to kube-proxy"
    return f"{result}, since {obstacle}"


def detoured(clients: Sequence[str]) -> str:
    named = ", ".join(sorted(clients)[:_MOST_NAMED])
    more = f" and {len(clients) - _MOST_NAMED} more" if len(clients) > _MOST_NAMED else ""
    return (
        f"{named}{more} cannot reach the server that is chosen, so their new connections are not steered; "
        "let their network policy allow every server, or add them to pods_except"
    )


def new_route(address: Address, servers: Sequence[Address]) -> str:
    if not servers:
        return f"Not steering {address} for now"
    return f"Steering {address} to {', '.join(map(str, servers))}"


def pods_summary(state: PodsState, service: Address | None, pause: str | None, clients: Counter[str]) -> str:
    held = f"{plural(clients.total(), 'connection')} from {plural(len(clients), 'client')}"
    if state is PodsState.DIVERTING:
        return f"steering {service}: {held}"
    if state is PodsState.IDLE:
        return (
            f"no pod's connection has been seen: either no pod has dialled {service} yet, "
            "or the network plugin translates that address itself"
        )
    return f"new connections are left to kube-proxy, since {pause}" + (
        f"; still open: {held}" if clients else ""
    )


def endpoint_summary(pause: str | None, connections: int) -> str:
    return f"not steered, since {pause}" if pause else f"steered, with {plural(connections, 'connection')}"
