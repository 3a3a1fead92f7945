"""What operators keep for each other in the fleet's ConfigMap: past orders, and a roll's progress.

Releases share these formats. Nodes read only a roll's pulse.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from lbservice.base.text import exact_span, plural, printable, quoted, span
from lbservice.fleet.orders import ConfigMap, DrainOrder, FailbackOrder, ForgetOrder, Order, Orders
from lbservice.fleet.report import Count, Stamp
from lbservice.fleet.roll import ROLL, ROLL_LAPSE, RollPulse

HISTORY = "lbservice/history"
KINDS = ("drain", "undrain", "failback", "forget", "roll")
MOST_LOGGED = 100
# Every node is sent the whole ConfigMap at each change, and Kubernetes allows annotations 256 KiB.
_LONGEST_DETAIL = 200


class Logged(Struct, frozen=True, omit_defaults=True):
    stamp: Stamp
    kind: str
    server: str = ""
    by: str = ""
    detail: str = ""


def logged(stamp: int, kind: str, server: object, by: str, detail: str = "") -> Logged:
    detail = detail if len(detail) <= _LONGEST_DETAIL else f"{detail[: _LONGEST_DETAIL - 3]}..."
    return Logged(stamp, kind, str(server or ""), by[:64], detail)


def log_of(order: Order, detail: str = "") -> Logged:
    if isinstance(order, DrainOrder):
        parts = [
            f"for {order.holder}" if order.holder != order.by else "",
            "" if order.timeout is None else f"timeout {exact_span(order.timeout)}",
            "forced" if order.forced else "",
            detail,
            order.reason and f"reason: {order.reason}",
        ]
        return logged(order.stamp, "drain", order.server, order.by, "; ".join(filter(None, parts)))
    if isinstance(order, FailbackOrder):
        detail = f"over {exact_span(order.over)}" if order.over else ""
        return logged(order.stamp, "failback", order.server, order.by, detail)
    kind = "forget" if isinstance(order, ForgetOrder) else "undrain"
    return logged(order.stamp, kind, order.server, order.by, detail)


class RollStep(StrEnum):
    DRAIN = "drain"
    EXEC = "exec"
    # The command has returned. The server soaks, and then its drain is lifted.
    UNDRAIN = "undrain"
    LEVEL = "level"


_DOINGS = {
    RollStep.DRAIN: "draining {}",
    RollStep.EXEC: "running the command for {}",
    RollStep.UNDRAIN: "waiting for {} to be good and stay so",
    RollStep.LEVEL: "spreading the nodes over the servers again",
}


class Baseline(Struct, frozen=True):
    """How things stood before a roll drained a server. The server has to return to that."""

    # The pool's servers, so that a new address can be told from them.
    servers: tuple[str, ...]
    # What worked on the server's host, in the words of roll/hosts.py.
    signs: tuple[str, ...]


class Roll(RollPulse, frozen=True, omit_defaults=True):
    began: Stamp
    by: str
    holder: str
    servers: Annotated[tuple[str, ...], Meta(min_length=1)]
    # How many of them are finished, and the step that the next has reached.
    done: Count = 0
    step: RollStep = RollStep.DRAIN
    # Why it stopped.
    stopped: str = ""
    # Stands for the command, which may hold a secret, while every node can read this record.
    fingerprint: str = ""
    # Stored as the command begins for a server, and kept until that server is done.
    baseline: Baseline | None = None

    @property
    def server(self) -> str | None:
        return self.servers[self.done] if self.done < len(self.servers) else None

    @property
    def has_touched_server(self) -> bool:
        """Whether the command may have run for ``server``, in this run or in an earlier one."""
        return self.baseline is not None or self.step in (RollStep.EXEC, RollStep.UNDRAIN)

    @property
    def tally(self) -> str:
        return f"{min(self.done, len(self.servers))} of {plural(len(self.servers), 'server')} done"

    def silent_for(self, now: float) -> float:
        return max(now - self.beat / 1000, 0)

    def is_running(self, now: float) -> bool:
        return bool(self.runner) and self.silent_for(now) < ROLL_LAPSE

    def story(self, now: float) -> str:
        doing = _DOINGS[self.step].format(self.server)
        if self.is_running(now):
            return f"{self.tally}; {doing}"
        why = f"its process has been silent for {span(self.silent_for(now))}" if self.runner else self.stopped
        if self.server and not self.has_touched_server:
            return f"{self.tally}; stopped before it had touched {self.server}: {why}"
        return f"{self.tally}; stopped while {doing}: {why}"


@dataclass(frozen=True, slots=True)
class Records:
    # Oldest first.
    history: tuple[Logged, ...] = ()
    roll: Roll | None = None
    # Why either annotation is not understood.
    bad_history: str = ""
    bad_roll: str = ""


def read_records(config_map: ConfigMap | None, orders: Orders) -> Records:
    annotations = (config_map and config_map.metadata.annotations) or {}
    history, roll, problems = [], None, {}
    for key in annotations.keys() & {HISTORY, ROLL}:
        try:
            if key == HISTORY:
                history = msgspec.json.decode(annotations[key], type=list[Logged])
            else:
                roll = msgspec.json.decode(annotations[key], type=Roll)
        except (msgspec.DecodeError, RecursionError) as error:
            problems[key] = (
                f"the fleet annotation {quoted(key)} is not understood: {printable(str(error), 150)}"
            )
    # The history may lack an order that is in force: it was stored without one, or has been pushed out.
    left = filter(None, [*orders.drains.values(), orders.undrain, orders.failback])
    by_stamp = {order.stamp: log_of(order) for order in left if order.stamp} | {e.stamp: e for e in history}
    latest = tuple(by_stamp[stamp] for stamp in sorted(by_stamp)[-MOST_LOGGED:])
    return Records(latest, roll, problems.get(HISTORY, ""), problems.get(ROLL, ""))
