"""``roll --fleet``: drains each server in turn, runs a command for it, and brings it back."""

import hashlib
import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from lbservice.base.address import Address, parse_address
from lbservice.base.errors import BadInput, Refused, Unavailable, UserError
from lbservice.base.text import plural
from lbservice.config.files import read_text
from lbservice.config.places import user_state_dir
from lbservice.operator.changes import Change, DrainChange, FailbackChange, UndrainChange
from lbservice.operator.client import ApiClient
from lbservice.operator.commands.access import command_line, operator_name, reading
from lbservice.operator.commands.orders import drain_of, drained_line, naming_flags, warn_of
from lbservice.operator.commands.waiting import wait_for_nodes
from lbservice.operator.draft import Draft
from lbservice.operator.giving import Given, edit, enter, unless_objected
from lbservice.operator.reader import FleetReader
from lbservice.operator.records import RollStep
from lbservice.operator.rolling import RollLost, RollRecord, abort_roll, plan_roll
from lbservice.operator.summary import pods_coverage
from lbservice.terminal.output import finish, note

T = TypeVar("T")

# A restart can take etcd's leader with it, and then no server answers for some seconds.
_PATIENCE = 60.0


def roll(arguments: Namespace) -> int:
    for name in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(name) is not signal.SIG_IGN:
            signal.signal(name, signal.default_int_handler)
    with reading(arguments, lambda client: _detours(client, arguments)) as reader:
        if arguments.abort:
            return _abort(reader, arguments)
        run = _Run(reader, arguments)
        return run.rehearse() if arguments.dry_run else run.go()


def _servers_file(client: ApiClient) -> Path:
    return user_state_dir(os.environ) / f"api-servers-{hashlib.sha256(client.url.encode()).hexdigest()[:12]}"


def _detours(client: ApiClient, arguments: Namespace) -> list[str]:
    """A roll that stopped may have left the kubeconfig's own server down, and then no report can be read."""
    words, port = list(arguments.servers), parse_address(client.url).port
    with suppress(BadInput):
        words += read_text(_servers_file(client)).split()
    return [str(parse_address(word, default_port=port)) for word in words]


def _remember_detours(client: ApiClient) -> None:
    with suppress(OSError):
        (file := _servers_file(client)).parent.mkdir(0o700, parents=True, exist_ok=True)
        file.write_text("".join(f"{server}\n" for server in client.detours))


def _abort(reader: FleetReader, arguments: Namespace) -> int:
    dry_run = arguments.dry_run
    found = edit(reader, lambda draft: abort_roll(draft, operator_name(), arguments.force), dry_run)
    line = "No roll is unfinished"
    if found:
        gave, lifted = ("Would give", "lift") if dry_run else ("Gave", "lifted")
        line = f"{gave} up the roll, with {found.done} of {plural(len(found.servers), 'server')} done"
        line += f", and {lifted} any drain that it held on {found.server}" if found.server else ""
    answer = {"aborted": bool(found)} | ({"dry_run": True} if dry_run else {})
    return finish(arguments, answer, f"{line} ({reader.client})")


@contextmanager
def _interrupts_put_off() -> Iterator[None]:
    """A signal mask would do, but a child would inherit it."""
    came: list[int] = []
    names = [name for name in signal.valid_signals() if signal.getsignal(name) is signal.default_int_handler]
    for name in names:
        signal.signal(name, lambda number, frame: came.append(number))
    try:
        yield
    finally:
        for name in names:
            signal.signal(name, signal.default_int_handler)
    if came:
        raise KeyboardInterrupt


def _run_command(command: str, server: Address, arguments: Namespace) -> None:
    variables = os.environ | {"LBSERVICE_SERVER": str(server), "LBSERVICE_HOST": server.host}
    # At a terminal it may ask for a password. Elsewhere it gets a session, so that all of it can be ended.
    is_apart, output = not os.isatty(0), sys.stderr if arguments.json else None
    child = None
    try:
        with _interrupts_put_off():
            child = subprocess.Popen(
                command, shell=True, env=variables, stdout=output, start_new_session=is_apart
            )
        code = child.wait()
    except KeyboardInterrupt:
        if child is None:
            raise
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGTERM) if is_apart else child.send_signal(signal.SIGINT)
        note("Waiting for the command to end. Interrupt again to leave it running.")
        child.wait()
        raise
    if code:
        how = f"exited with {code}" if code > 0 else f"was ended by signal {-code}"
        raise Refused(f"the command {how} for {server}")


class _Run:
    def __init__(self, reader: FleetReader, arguments: Namespace) -> None:
        self._reader = reader
        self._arguments = arguments
        fleet = reader.fleet()
        planned = plan_roll(fleet, arguments.servers, operator_name(), arguments.holder)
        self._record = RollRecord(reader, planned, fleet.records.roll)
        self._is_resumed = fleet.records.roll is not None
        if planned.step is RollStep.EXEC:
            # Nobody knows how far the command got, or that the nodes still keep away.
            self._reach(RollStep.DRAIN)

    def _reach(self, step: RollStep, finished: int = 0) -> None:
        roll = self._record.roll
        self._record.roll = structs.replace(roll, step=step, done=roll.done + finished)

    def _drain(self, server: str) -> DrainChange:
        change = drain_of(parse_address(server), self._arguments, self._record.roll.holder)
        return replace(change, max_unavailable=change.max_unavailable or 1)

    def _next_change(self) -> Change:
        roll = self._record.roll
        if roll.server is None:
            drain = self._drain(roll.servers[0])
            return FailbackChange(None, drain.asked if drain.over is None else drain.over)
        if roll.step is RollStep.UNDRAIN:
            return UndrainChange(parse_address(roll.server), roll.holder)
        return self._drain(roll.server)

    def _enter(self, draft: Draft) -> Given:
        return enter(draft, self._next_change(), self._record.roll.by, unless_objected(self._arguments.force))

    def rehearse(self) -> int:
        with naming_flags(self._reader):
            given = self._record.write(self._enter, dry_run=True)
        warn_of(given)
        roll = self._record.roll
        left = roll.servers[roll.done :]
        line = f"Would {'go on with' if self._is_resumed else 'begin'} a roll in {self._reader.client}: "
        line += "".join(f"{server}, " for server in left) + "and then " * bool(left)
        line += f"level the fleet. The first step: {given.review.effect} Nothing was changed."
        answer = {"dry_run": True, "servers": left, "summary": line, "warnings": given.review.warnings}
        return finish(self._arguments, answer, line)

    def go(self) -> int:
        reader, roll = self._reader, self._record.roll
        _remember_detours(reader.client)
        note(pods_coverage(reader.fleet()))
        reader.follow()
        try:
            while server := self._record.roll.server:
                self._roll_one(parse_address(server))
            self._level()
            self._patiently(lambda: self._record.end(None))
        except (UserError, KeyboardInterrupt) as error:
            if not isinstance(error, RollLost):
                self._stop(str(error).partition("\n")[0] or "it was interrupted")
            raise
        line = f"Rolled {plural(len(roll.servers), 'server')} ({reader.client})"
        return finish(self._arguments, {"servers": roll.servers}, line)

    def _roll_one(self, server: Address) -> None:
        roll, reader, arguments = self._record.roll, self._reader, self._arguments
        place = f"[{roll.done + 1}/{len(roll.servers)}]"
        if roll.step is not RollStep.UNDRAIN:
            given = self._give()
            assert given.order is not None
            note(f"{place} Draining {server} in {reader.client}. {given.review.effect}")
            note(f"{place} {drained_line(server, wait_for_nodes(reader, given.order, arguments))}.")
            self._reach(RollStep.EXEC)
            self._write(self._check_it_can_still_go)
            note(f"{place} Running the command for {server}.")
            _run_command(arguments.exec, server, arguments)
            self._reach(RollStep.UNDRAIN)
        given = self._give()
        if given.order is None:
            raise Refused(given.review.effect.removesuffix("."))
        note(f"{place} Undrained {server}, and waiting for it to be good.")
        wait_for_nodes(reader, given.order, arguments)
        self._reach(RollStep.DRAIN if roll.done + 1 < len(roll.servers) else RollStep.LEVEL, finished=1)

    def _check_it_can_still_go(self, draft: Draft) -> None:
        """Another server may have failed while the nodes were leaving this one."""
        server = str(self._record.roll.server)
        if server not in draft.fleet.orders.drained:
            raise Refused(f"the drain of {server} was lifted")
        self._drain(server).review(draft.fleet)

    def _level(self) -> None:
        given = self._give()
        assert given.order is not None
        note(f"Levelling the fleet. {given.review.effect}")
        if given.before.reporting:
            wait_for_nodes(self._reader, given.order, self._arguments)

    def _give(self) -> Given:
        warn_of(given := self._write(self._enter))
        return given

    def _write(self, change: Callable[[Draft], T]) -> T:
        def with_fresh_reports(draft: Draft) -> T:
            if draft.fleet.outdated:
                raise Unavailable(f"the reports may be out of date: {draft.fleet.outdated}")
            return change(draft)

        with naming_flags(self._reader):
            return self._patiently(lambda: self._record.write(with_fresh_reports))

    def _patiently(self, write: Callable[[], T]) -> T:
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                return write()
            time.sleep(0.5)
        return write()

    def _stop(self, why: str) -> None:
        """Says how things stand, unless the roll was refused before it had begun."""
        roll, client = self._record.roll, self._reader.client

        def drain_again(draft: Draft) -> None:
            if (
                roll.server
                and roll.step is RollStep.UNDRAIN
                and roll.server not in draft.fleet.orders.drained
            ):
                with suppress(Refused):
                    enter(draft, self._drain(roll.server), roll.by, unless_objected(self._arguments.force))

        try:
            self._record.end(why, drain_again)
        except RollLost:
            return
        except UserError as error:
            note(f"warning: cannot record that the roll has stopped: {error}")
        is_drained = roll.server in self._reader.fleet().orders.drained
        standing = f" {roll.server} {'stays' if is_drained else 'is not'} drained." if roll.server else ""
        note(
            f"The roll has stopped, with {roll.done} of {plural(len(roll.servers), 'server')} done.{standing}"
        )
        note("To go on, run the same command again.")
        if others := [server for server in client.detours if server != roll.server]:
            note(f"From another machine, add --via {others[0]} if the kubeconfig's server is down.")
        note(f"To give up, and lift its drain: {command_line(self._arguments, 'roll', '--abort')}")
