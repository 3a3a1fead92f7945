"""From a command's flags to a fleet that has been read."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from lbservice.cli.exits import Unreachable
from lbservice.config.pools import config_map
from lbservice.config.settings import DEFAULT_FLEET
from lbservice.fleet.operator.client import ApiClient, ApiUnreachable
from lbservice.fleet.operator.kubeconfig import choose_context
from lbservice.fleet.operator.reader import FleetReader


@contextmanager
def reading(arguments: Namespace) -> Iterator[FleetReader]:
    name = config_map(arguments.configmap or DEFAULT_FLEET) or DEFAULT_FLEET
    client = ApiClient(choose_context(arguments.kubeconfig, arguments.context, os.environ))
    reader = FleetReader(client, name, arguments.selector)
    try:
        reader.load()
        yield reader
    except ApiUnreachable as error:
        raise Unreachable(str(error)) from None
