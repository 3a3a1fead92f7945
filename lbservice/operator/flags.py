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
    parser.add_argument(
        "servers", metavar="SERVER", nargs="*", help="the servers to restart, in this order (default: all)"
    )
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument(
        "--exec",
        metavar="COMMAND",
        type=typed(_shell_command),
        help="the shell command that restarts one server; it runs on this machine, with $LBSERVICE_SERVER,"
        " $LBSERVICE_HOST, $LBSERVICE_NODE, $LBSERVICE_INDEX and $LBSERVICE_COUNT set",
    )
    choice.add_argument("--abort", action="store_true", help="give up a stopped roll, and lift its drain")
    parser.add_argument(
        "--resume",
        action="store_true",
        help="resume a stopped roll with a different --exec; the same --exec needs no flag",
    )
    parser.add_argument(
        "--exec-timeout",
        type=_time_limit,
        default=1800.0,
        metavar="DURATION",
        help="if the --exec command takes longer than this, end it and stop the roll (default: 30m)",
    )
    parser.add_argument(
        "--soak",
        type=duration,
        default=120.0,
        metavar="DURATION",
        help="how long a restarted server must work without a break before the roll goes on (default: 2m)",
    )
    parser.add_argument(
        "--ready",
        metavar="COMMAND",
        type=typed(_shell_command),
        help="a shell command that tests the restarted server; it must exit with 0 throughout --soak",
    )
    parser.add_argument(
        "--timeout",
        type=duration,
        metavar="DURATION",
        help="how long connections may stay on each drained server (default: 60s)",
    )
    parser.add_argument(
        "--over",
        type=duration,
        metavar="DURATION",
        help="close the connections gradually, during this long before the deadline"
        " (default: all of --timeout)",
    )
    parser.add_argument(
        "--reason", metavar="TEXT", type=typed(values.reason), help="a note to keep in the history"
    )
    parser.add_argument(
        "--force", action="store_true", help="override every safeguard except --max-unavailable"
    )
    parser.add_argument("--wait", action="store_true", help="has no effect, since a roll always waits")
    parser.add_argument(
        "--wait-timeout",
        type=duration,
        metavar="DURATION",
        help="how long a restarted server may take to work again (default: 5m);"
        " if given, it also limits each wait for the nodes",
    )
    parser.add_argument("--dry-run", action="store_true", help="say what it would do, and change nothing")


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
    add("--kubeconfig", metavar="FILE", help="your kubeconfig (default: the one that kubectl would use)")
    add("--context", metavar="NAME", help="the kubeconfig's context to use (default: its current one)")
    add("--via", metavar="SERVER", help="another API server to ask, if the kubeconfig's is down")
    add(
        "--configmap",
        metavar="NAMESPACE/NAME",
        help="the ConfigMap that holds the fleet's orders, if the nodes do not use the usual one",
    )
    add(
        "--selector",
        "-l",
        metavar="LABELS",
        help="look at and wait for only the Nodes with these labels; an order still reaches every node",
    )
    names = typed(lambda value: values.split_list(values.text(value).lower()))
    add(
        "--ignore-node",
        metavar="NAME",
        action="append",
        type=names,
        help="do not look at this node, or wait for it; repeatable",
    )
    if command in _ORDERS:
        add(
            "--tolerate",
            metavar="N|P%",
            type=typed(_tolerance),
            help="go on even if this many nodes do not confirm the order, or would have no good server left",
        )
    if command in ("drain", "undrain", "roll"):
        usual = "roll" if command == "roll" else "your user name"
        add(
            "--holder",
            metavar="NAME",
            type=typed(holder),
            help="the name under which the drain is held; a server stays drained until every holder's drain"
            f" is lifted (default: {usual})",
        )
    if command in ("drain", "roll"):
        add(
            "--max-unavailable",
            metavar="N",
            type=typed(values.integer(1, values.MAX_SERVERS)),
            help="the budget: refuse if more than N servers would be drained, failing or missing at once"
            " (default: 1 of 3 servers, 2 of 5 and so on; no limit with --force)",
        )
    if command == "undrain":
        add("--all", action="store_true", help="lift every holder's drain, and not only your own")
    if command in ("failback", "forget"):
        add("--wait", action="store_true", help="wait until every node has carried out the order")
        add(
            "--wait-timeout",
            type=duration,
            metavar="DURATION",
            help="stop waiting after this long, and exit with 4; the order stays in force",
        )
    if command == "dashboard":
        add(
            "--listen",
            type=typed(values.listen_address),
            metavar="ADDRESS",
            help=f"the loopback address at which to serve the page (default: {DASHBOARD})",
        )
