"""``lbservice adopt``: puts this node's kubelet behind the service."""

import fcntl
import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from lbservice.base.errors import Refused
from lbservice.cli.adopt.plans import Plan
from lbservice.cli.adopt.steps import run_steps
from lbservice.terminal.arguments import duration
from lbservice.terminal.output import finish, say


def adopt_flags(parser: ArgumentParser) -> None:
    usual = Path("/etc/kubernetes/kubelet.conf")
    parser.add_argument(
        "--kubeconfig",
        metavar="FILE",
        type=Path,
        default=usual,
        help=f"the kubelet's kubeconfig (default: {usual})",
    )
    parser.add_argument("--undo", action="store_true", help="point the kubelet where it pointed before")
    parser.add_argument("--dry-run", action="store_true", help="print the steps, and change nothing")
    parser.add_argument(
        "--force",
        action="store_true",
        help="go ahead even on a control-plane node; with --undo, even if the old address does not answer",
    )
    parser.add_argument(
        "--timeout",
        metavar="DURATION",
        type=duration,
        default=120.0,
        help="how long to wait at each step (default: 2m)",
    )
    parser.add_argument(
        "--pool", metavar="NAME", help="which pool the kubelet is to use, if the settings have several"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _lock(folder: Path) -> None:
    """Until the process ends."""
    try:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Refused("another lbservice adopt is running") from None
    except OSError:
        # Reading the kubeconfig in it will say what is wrong.
        return


def adopt(arguments: Namespace) -> int:
    _lock(arguments.kubeconfig.parent)
    plan = Plan(arguments)
    steps = list(plan.undoing() if arguments.undo else plan.adopting())
    titles = [step.title for step in steps]
    answer = {"changed": bool(steps) and not arguments.dry_run, "steps": titles}
    state = "does not go" if arguments.undo else "goes"
    if not steps:
        return finish(arguments, answer, f"The kubelet {state} through lbservice (nothing changed)")
    if arguments.dry_run:
        for number, title in enumerate([] if arguments.json else titles, start=1):
            say(f"{number}. {title}")
        return finish(arguments, answer, "Dry run, so nothing was changed.")
    run_steps(steps)
    return finish(arguments, answer, f"The kubelet {state} through lbservice.")
