"""The flags that go with ``--fleet``. Kept apart, so that a node's own commands need not load the rest."""

from argparse import _ArgumentGroup

COMMANDS = ("drain", "undrain")


def add_flags(command: str, flags: _ArgumentGroup) -> None:
    flags.add_argument("--kubeconfig", metavar="FILE", help="default: as kubectl")
    flags.add_argument("--context", metavar="NAME", help="default: the kubeconfig's current one")
    flags.add_argument("--configmap", metavar="NAMESPACE/NAME", help="the ConfigMap that holds the drains")
