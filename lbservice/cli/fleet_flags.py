"""The flags that go with ``--fleet``. Kept apart, so that a node's own commands need not load the rest."""

from argparse import _ArgumentGroup

from lbservice.base.address import Address
from lbservice.cli.arguments import duration, typed
from lbservice.config import values

COMMANDS = ("status", "drain", "undrain", "failback", "dashboard")
DASHBOARD = Address("127.0.0.1", 7447)


def add_flags(command: str, flags: _ArgumentGroup) -> None:
    flags.add_argument("--kubeconfig", metavar="FILE", help="default: as kubectl")
    flags.add_argument("--context", metavar="NAME", help="default: the kubeconfig's current one")
    flags.add_argument("--configmap", metavar="NAMESPACE/NAME", help="the ConfigMap that holds the orders")
    flags.add_argument("--selector", "-l", metavar="LABELS", help="count only the Nodes that match")
    if command == "failback":
        flags.add_argument("--wait", action="store_true", help="return when every node has moved")
        flags.add_argument(
            "--wait-timeout", type=duration, metavar="DURATION", help="give up after this long"
        )
    if command == "dashboard":
        flags.add_argument(
            "--listen", type=typed(values.listen_address), metavar="ADDRESS", help=f"default: {DASHBOARD}"
        )
