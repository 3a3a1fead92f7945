"""The flags that go with ``--fleet``. Kept apart, so that a node's own commands need not load the rest."""

import re
from argparse import ArgumentParser, ArgumentTypeError, _ArgumentGroup

from lbservice.base.address import Address
from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.terminal.arguments import duration, typed

_ORDERS = ("drain", "undrain", "failback", "forget", "roll")
COMMANDS = ("status", "history", "incidents", "totals", "dashboard", *_ORDERS)
DASHBOARD = Address("127.0.0.1", 7447)
_LONGEST_HOLDER = 64


def holder(value: object) -> str:
    name = values.text(value)
    if not (name.isprintable() and 0 < len(name) <= _LONGEST_HOLDER):
        raise BadInput(f"{quoted(value)} is not a name of 1 to {_LONGEST_HOLDER} printable characters")
    return name


def _tolerance(value: object) -> tuple[float, bool]:
    """The amount, and whether it is a percentage."""
    found = re.fullmatch(r"([0-9]{1,6})|([0-9]{1,3}(?:\.[0-9]{1,3})?) ?%", values.text(value))
    if not found or float(found[2] or 0) >= 100:
        raise BadInput(f"{quoted(value)} is not a number of nodes, or a percentage under 100 such as 5%")
    return float(found[1] or found[2]), bool(found[2])


def roll_flags(parser: ArgumentParser) -> None:
    parser.add_argument("servers", metavar="SERVER", nargs="*", help="in this order (default: all)")
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "--exec",
        metavar="COMMAND",
        type=typed(_shell_command),
        help="a shell command that restarts $LBSERVICE_SERVER, on $LBSERVICE_HOST;"
        " it also gets $LBSERVICE_NODE, $LBSERVICE_INDEX and $LBSERVICE_COUNT",
    )
    choice.add_argument("--abort", action="store_true", help="give up a roll, and lift its drain")
    parser.add_argument(
        "--resume", action="store_true", help="go on with a stopped roll that had another command"
    )
    parser.add_argument(
        "--exec-timeout",
        type=_time_limit,
        default=1800.0,
        metavar="DURATION",
        help="end a command that takes longer, and stop the roll (default: 30m)",
    )
    parser.add_argument(
        "--soak",
        type=duration,
        default=120.0,
        metavar="DURATION",
        help="how long a server must be well without a break, after its command (default: 2m)",
    )
    parser.add_argument(
        "--ready",
        metavar="COMMAND",
        type=typed(_shell_command),
        help="a shell command that must also exit with 0 throughout the soak",
    )
    parser.add_argument("--timeout", type=duration, help="each drain's deadline (default: 60s)")
    parser.add_argument("--over", type=duration, help="spread closings over this long (default: the timeout)")
    parser.add_argument("--reason", type=typed(values.reason), help="for the history")
    parser.add_argument("--force", action="store_true", help="past every guard but --max-unavailable")
    parser.add_argument("--wait", action="store_true", help="a roll always waits")
    parser.add_argument(
        "--wait-timeout",
        type=duration,
        metavar="DURATION",
        help="for each wait, and for a server to return (default for that: 5m)",
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would happen, and change nothing")


def _time_limit(text: str) -> object:
    if not (seconds := duration(text)):
        raise ArgumentTypeError("it must be longer than 0")
    return seconds


def _shell_command(value: object) -> str:
    # As when the variable that should hold it is not set.
    if not values.text(value):
        raise BadInput("it is empty")
    return str(value)


def add_flags(command: str, flags: _ArgumentGroup) -> None:
    add = flags.add_argument
    add("--kubeconfig", metavar="FILE", help="default: as kubectl")
    add("--context", metavar="NAME", help="default: the kubeconfig's current one")
    add("--via", metavar="SERVER", help="another API server, for when the kubeconfig's is down")
    add("--configmap", metavar="NAMESPACE/NAME", help="the ConfigMap that holds the orders")
    add("--selector", "-l", metavar="LABELS", help="count only the Nodes that match")
    names = typed(lambda value: values.split_list(values.text(value).lower()))
    add("--ignore-node", metavar="NAME", action="append", type=names, help="leave this node out; repeatable")
    if command in _ORDERS:
        add(
            "--tolerate",
            metavar="N|P%",
            type=typed(_tolerance),
            help="leave out this many nodes that hold it up",
        )
    if command in ("drain", "undrain", "roll"):
        usual = "roll" if command == "roll" else "your user name"
        add("--holder", metavar="NAME", type=typed(holder), help=f"whose drain it is (default: {usual})")
    if command in ("drain", "roll"):
        add(
            "--max-unavailable",
            metavar="N",
            type=typed(values.integer(1, values.MAX_SERVERS)),
            help="refuse if more servers would be drained, failing or missing"
            " (default: as many as a quorum can spare, unless forced)",
        )
    if command == "undrain":
        add("--all", action="store_true", help="lift every holder's drain, and not only your own")
    if command in ("failback", "forget"):
        add("--wait", action="store_true", help="return when every node has obeyed")
        add("--wait-timeout", type=duration, metavar="DURATION", help="give up after this long")
    if command == "dashboard":
        add("--listen", type=typed(values.listen_address), metavar="ADDRESS", help=f"default: {DASHBOARD}")
