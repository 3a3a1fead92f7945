"""Runs ``lbservice run``, and signals itself at the step of a handover that the file ``trap`` names."""

import json
import os
import pkgutil
import sys
from pathlib import Path

_SUCCESSOR = "lbservice.handover.successor:"
_PREDECESSOR = "lbservice.handover.predecessor:"
# In the order in which they begin.
STEPS = {
    "old": {
        "offer": _SUCCESSOR + "Successor.offer",
        "prepared": _SUCCESSOR + "Successor.send",
        "export": "lbservice.service.handover_out:export",
        "hand over": _SUCCESSOR + "Successor.hand_over",
        "send descriptors": "socket:send_fds",
        "wait": _SUCCESSOR + "Line.wait",
        "revoke": _SUCCESSOR + "Successor.revoke",
    },
    "new": {
        "meet": _PREDECESSOR + "Predecessor.__init__",
        "prepare": _PREDECESSOR + "Predecessor.prepare",
        "pause": _PREDECESSOR + "Predecessor.pause",
        "receive descriptors": "lbservice.handover.parcel:receive",
        "restore": "lbservice.service.handover_in:restore",
        "take charge": _PREDECESSOR + "Predecessor.take_charge",
        "finish": "lbservice.service.handover_in:finish_restoring",
        "hang up": _PREDECESSOR + "Predecessor.hang_up",
    },
}
RUNNER = [sys.executable, "-P", __file__]


def set_trap(service, side, step, signal, after=False, skip=0):
    """It springs once, before or after that step's call, having let ``skip`` calls pass. Then it is gone."""
    trap = {"side": side, "step": step, "signal": signal, "after": after, "skip": skip}
    (service.folder / "trap").write_text(json.dumps(trap | {"old": service.process.pid}))


def _spring(side, step, after):
    path = Path("trap")
    try:
        trap = json.loads(path.read_text())
    except (OSError, ValueError):
        return
    we_are = "old" if trap["old"] == os.getpid() else "new"
    if (trap["side"], trap["step"], trap["after"]) == (side, step, after) and side == we_are:
        if trap["skip"]:
            path.write_text(json.dumps(trap | {"skip": trap["skip"] - 1}))
        else:
            path.unlink()
            os.kill(os.getpid(), trap["signal"])


def _wrap(side, step, target):
    owner, _, name = target.rpartition("." if "." in target.partition(":")[2] else ":")
    owner = pkgutil.resolve_name(owner)
    real = getattr(owner, name)

    def trapped(*args, **options):
        _spring(side, step, False)
        result = real(*args, **options)
        _spring(side, step, True)
        return result

    setattr(owner, name, trapped)


if __name__ == "__main__":
    from lbservice.cli.main import main

    for side, steps in STEPS.items():
        for step, target in steps.items():
            _wrap(side, step, target)
    sys.argv[1:1] = ["run"]
    sys.exit(main())
