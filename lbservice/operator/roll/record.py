"""A roll's record in the ConfigMap, which is also the lock that keeps a second roll out."""

import hashlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from lbservice.base.errors import NotFound, Refused, UserError
from lbservice.base.text import span
from lbservice.fleet.roll import ROLL, ROLL_BEAT, ROLL_LAPSE
from lbservice.operator.changes import UndrainChange
from lbservice.operator.draft import Draft
from lbservice.operator.giving import edit
from lbservice.operator.nodes import Fleet
from lbservice.operator.reader import FleetReader
from lbservice.operator.records import Baseline, Roll, RollStep, logged
from lbservice.operator.servers import find_server, known_servers, listed_servers, pool_members

T = TypeVar("T")

# Not the user's name, so that a roll never lifts that user's own drain, and anyone can resume it.
USUAL_HOLDER = "roll"


def _refuse_if_running(roll: Roll | None, now: float) -> None:
    if roll and roll.is_running(now):
        raise Refused(
            f"a roll by {roll.by} is running ({roll.runner.rpartition(' ')[0]}): {roll.story(now)}",
            f"if it was killed, try again in {span(round(ROLL_LAPSE - roll.silent_for(now)) + 1)}",
        )


def plan_roll(
    fleet: Fleet, typed: Sequence[str], by: str, holder: str | None, command: str, resume: bool
) -> Roll:
    """The roll that has stopped, or a new one. ``resume`` lets a stopped one go on with another command."""
    roll = fleet.records.roll
    if fleet.records.bad_roll:
        raise Refused(fleet.records.bad_roll, "clear it with --abort")
    _refuse_if_running(roll, fleet.now)
    # A server that is down may be unknown by now, except to the roll.
    known = {server.rpartition(":")[0]: server for server in roll.servers} if roll else {}
    servers = tuple(dict.fromkeys(known.get(word) or str(find_server(fleet, word)) for word in typed))
    if roll is None:
        began, servers = round(fleet.now * 1000), _checked(fleet, servers)
        return Roll(began, by, holder or USUAL_HOLDER, servers, fingerprint=_fingerprint(command, began))
    if (servers and set(servers) != set(roll.servers)) or holder not in (None, roll.holder):
        raise Refused(
            f"a roll of {' '.join(roll.servers)} is unfinished: {roll.story(fleet.now)}",
            "to go on with it, run roll with no server and no --holder; to give it up, use --abort",
        )
    return replace(_resumed(fleet, roll, command, resume), by=by)


def _fingerprint(command: str, began: int) -> str:
    """Salted and slow to compute, so that a node cannot cheaply guess at a secret in the command."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(command), b"%d" % began, 200_000, 16).hex()


def _resumed(fleet: Fleet, roll: Roll, command: str, resume: bool) -> Roll:
    fingerprint = _fingerprint(command, roll.began)
    is_same = fingerprint == roll.fingerprint
    if not (is_same or resume):
        which = "another command" if roll.fingerprint else "a command that was not recorded"
        raise Refused(
            f"a roll by {roll.by}, with {which}, is unfinished: {roll.story(fleet.now)}\n"
            "To run this command only for the servers that are left, add --resume.\n"
            "To run it for every server, first give that roll up with --abort."
        )
    if not roll.has_touched_server or (is_same and roll.step is RollStep.UNDRAIN):
        return replace(roll, fingerprint=fingerprint)
    # The command was cut short, or this one has not run for the server yet. The nodes may have come back.
    baseline = roll.baseline or Baseline(tuple(sorted({*roll.servers, *pool_members(fleet)})), ())
    return replace(roll, fingerprint=fingerprint, step=RollStep.DRAIN, baseline=baseline)


def _checked(fleet: Fleet, servers: tuple[str, ...]) -> tuple[str, ...]:
    """A mistyped name must stop a roll before its first server, and not in the middle."""
    known = known_servers(fleet)
    if known and (unknown := [server for server in servers if server not in known]):
        raise NotFound(f"no node knows {', '.join(unknown)}; they know {', '.join(known[:20])}")
    if not (servers := servers or tuple(listed_servers(fleet))):
        raise NotFound("cannot tell which servers there are; name them")
    return servers


def lift_drain(draft: Draft, roll: Roll, by: str) -> None:
    """Lifts the roll's own drain, if it holds one."""
    for order in draft.fleet.orders.holds_on(roll.server).values():
        if order.holder == roll.holder:
            UndrainChange(order.server, roll.holder).enter(draft, by)
            return


def abort_roll(draft: Draft, by: str, force: bool) -> Roll | None:
    """Ends the roll, and lifts its drain."""
    fleet, roll = draft.fleet, draft.fleet.records.roll
    if not force:
        _refuse_if_running(roll, fleet.now)
    draft.annotate(ROLL, None)
    if roll:
        lift_drain(draft, roll, by)
        draft.log(logged(draft.new_stamp(), "roll", "", by, f"given up, with {roll.tally}"))
    return roll


class RollLost(Refused):
    """The roll that this process was running has been aborted, or taken over by another."""


class RollRecord:
    """``roll`` is this process's progress. Each write stores it, and the first write also takes the lock."""

    def __init__(self, reader: FleetReader, roll: Roll, found: Roll | None) -> None:
        runner = f"process {os.getpid()} on {socket.gethostname()} {secrets.token_hex(4)}"
        self.roll = replace(roll, runner=runner, stopped="")
        self._reader = reader
        self._found = found
        self.has_begun = False
        self._lost: RollLost | None = None
        self._writing = threading.Lock()
        self._ended = threading.Event()

    def write(self, change: Callable[[Draft], T], dry_run: bool = False) -> T:
        def with_progress(draft: Draft) -> T:
            self._claim(draft)
            draft.annotate(ROLL, replace(self.roll, beat=round(draft.fleet.now * 1000)))
            return change(draft)

        with self._writing:
            result = edit(self._reader, with_progress, dry_run)
            if not (self.has_begun or dry_run):
                self.has_begun = True
                threading.Thread(target=self._beat, daemon=True).start()
        return result

    def check_not_lost(self) -> None:
        """For a long wait, in which only the beats find out that the roll was aborted or taken over."""
        if self._lost:
            raise self._lost

    def end(self, why: str | None, change: Callable[[Draft], object] = lambda draft: None) -> None:
        """Gives up the lock. With ``why`` the roll has stopped short, and its progress stays."""

        def release(draft: Draft) -> None:
            self._check_it_is_ours(draft.fleet.records.roll)
            change(draft)
            draft.annotate(ROLL, why and replace(self.roll, runner="", beat=0, stopped=why[:300]))
            draft.log(
                logged(draft.new_stamp(), "roll", "", self.roll.by, f"stopped: {why}" if why else "finished")
            )

        self._ended.set()
        with self._writing:
            edit(self._reader, release)

    def _claim(self, draft: Draft) -> None:
        stored, roll = draft.fleet.records.roll, self.roll
        if self.has_begun or stored != self._found:
            if not self.has_begun and stored and stored.runner != roll.runner:
                _refuse_if_running(stored, draft.fleet.now)
            self._check_it_is_ours(stored)
        else:
            detail = (
                f"{'resumed' if stored else 'began'}: {' '.join(roll.servers[roll.done :]) or 'levelling'}"
            )
            draft.log(logged(draft.new_stamp(), "roll", "", roll.by, detail))

    def _check_it_is_ours(self, stored: Roll | None) -> None:
        if stored is None or stored.runner != self.roll.runner:
            self._lost = RollLost(f"this roll was {f'taken over by {stored.by}' if stored else 'aborted'}")
            raise self._lost

    def _beat(self) -> None:
        pause = ROLL_BEAT
        while not self._ended.wait(pause):
            pause = 1.0
            # The roll's next step meets the same error, if it lasts.
            with suppress(UserError):
                self.write(lambda draft: None)
                pause = ROLL_BEAT
