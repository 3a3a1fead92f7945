"""The commands with ``--fleet``. They talk to the API server, with the operator's kubeconfig."""

from argparse import Namespace

from lbservice.operator.commands.orders import drain, failback, forget, undrain
from lbservice.operator.commands.overview import status
from lbservice.operator.commands.past import history, incidents
from lbservice.operator.commands.rolling import roll
from lbservice.operator.commands.totals import totals

__all__ = [
    "dashboard",
    "drain",
    "failback",
    "forget",
    "history",
    "incidents",
    "roll",
    "status",
    "totals",
    "undrain",
]


def dashboard(arguments: Namespace) -> int:
    # Only this command needs the web server.
    from lbservice.operator.commands.serving import serve

    return serve(arguments)
