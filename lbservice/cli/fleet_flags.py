"""The flags of the ``--fleet`` commands. Every command loads this, so it imports nothing heavy."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping


def add(commands: Mapping[str, ArgumentParser], new_command: Callable[[str, str], ArgumentParser]) -> None:
    for command in (commands["drain"], commands["undrain"]):
        command.add_argument("--fleet", action="store_true", help="on every node, through the ConfigMap")
        command.add_argument("--kubeconfig", metavar="FILE", help="for --fleet (default: as kubectl)")
        command.add_argument("--context", metavar="NAME", help="for --fleet")
        command.add_argument("--configmap", metavar="NAMESPACE/NAME", help="for --fleet")


def check(parser: ArgumentParser, arguments: Namespace) -> None:
    if not arguments.fleet and any(vars(arguments).get(k) for k in ("kubeconfig", "context", "configmap")):
        parser.error("--kubeconfig, --context and --configmap need --fleet")
