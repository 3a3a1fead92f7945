"""One run of a roll. For each server: drain it, run the command, let it soak, and lift the drain."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from msgspec import structs

from lbservice.base.address import parse_address
from lbservice.base.errors import Refused, Unavailable, UserError
from lbservice.base.text import plural
from lbservice.operator.changes import Change, FailbackChange, ForgetChange, UndrainChange, holders
from lbservice.operator.commands.access import command_line, operator_name
from lbservice.operator.commands.orders import drained_line, naming_flags, warn_of
from lbservice.operator.commands.waiting import WAIT_FOR_GOOD, Waited, wait_for_nodes
from lbservice.operator.draft import Draft
from lbservice.operator.giving import Given, Objected, enter, unless_objected
from lbservice.operator.reader import FleetReader
from lbservice.operator.records import Baseline, Roll, RollStep
from lbservice.operator.roll.drain import RollDrain
from lbservice.operator.roll.hosts import Hosts
from lbservice.operator.roll.record import RollLost, RollRecord, lift_drain, plan_roll
from lbservice.operator.roll.results import Outcome, Result
from lbservice.operator.roll.shell import TookTooLong, how_it_ended, run_command, why_it_fails
from lbservice.operator.roll.soak import Finding, examine, nodes_complaints, wait_until_soaked
from lbservice.operator.servers import pool_members, summarize_servers
from lbservice.operator.summary import pods_protection
from lbservice.terminal.output import finish, note

T = TypeVar("T")

# A restart can take etcd's leader with it, and then no server answers for some seconds.
_PATIENCE = 60.0
_PATIENCE_WHEN_STOPPING = 15.0
_LONGEST_READY_COMMAND = 60.0


def _patiently(attempt: Callable[[], T], patience: float = _PATIENCE) -> T:
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        with suppress(Unavailable):
            return attempt()
        time.sleep(0.5)
    return attempt()


class RollRun:
    def __init__(self, reader: FleetReader, arguments: Namespace) -> None:
        self._reader = reader
        self._arguments = arguments
        fleet = reader.fleet()
        planned = plan_roll(
            fleet, arguments.servers, operator_name(), arguments.holder, arguments.exec, arguments.resume
        )
        self._record = RollRecord(reader, planned, fleet.records.roll)
        self._is_resumed = fleet.records.roll is not None
        self._hosts = Hosts(reader.client, lambda line: note(f"warning: {line}"))
        self._accepts = unless_objected(arguments.force)
        self._results = [
            Result(server, Outcome.DONE_BEFORE if place < planned.done else Outcome.NOT_REACHED)
            for place, server in enumerate(planned.servers)
        ]

    @property
    def _roll(self) -> Roll:
        return self._record.roll

    @property
    def _result(self) -> Result:
        return self._results[self._roll.done]

    def rehearse(self) -> int:
        roll = self._roll
        if roll.server is None:
            change: Change = self._levelling()
        elif roll.step is RollStep.UNDRAIN:
            change = UndrainChange(parse_address(roll.server), roll.holder)
        else:
            change = self._guarded_drain(roll.server)
        with naming_flags(self._reader):
            given = self._record.write(partial(self._enter, change), dry_run=True)
        warn_of(given)
        left = roll.servers[roll.done :]
        last_step = "spread the nodes over the servers again"
        steps = f"{', '.join(left)}, and then {last_step}" if left else last_step
        first = "The first step" if roll.step is not RollStep.UNDRAIN else f"Once {roll.server} has soaked"
        line = f"Would {'go on with' if self._is_resumed else 'begin'} a roll in {self._reader.client}: "
        line += f"{steps}. {first}: {given.review.effect} Nothing was changed."
        answer = {"dry_run": True, "servers": left, "summary": line, "warnings": given.review.warnings}
        return finish(self._arguments, answer, line)

    def go(self) -> int:
        reader, done_before = self._reader, self._roll.done
        note(pods_protection(reader.fleet()))
        if self._is_resumed:
            note(f"Going on with the roll that stopped, with {self._roll.tally}.")
        reader.follow()
        try:
            while server := self._roll.server:
                self._roll_one(server)
            self._level()
            _patiently(lambda: self._record.end(None))
        except (Exception, KeyboardInterrupt) as error:
            why = str(error).replace("\n", "; ") or "it was interrupted"
            if not isinstance(error, RollLost):
                self._stop(why)
            if self._record.has_begun and self._arguments.json:
                if self._roll.server:
                    self._result.close(reader.fleet())
                finish(self._arguments, self._answer(why), "")
            raise
        line = f"Rolled {plural(len(self._results) - done_before, 'server')}"
        line += f"; an earlier run had done the other {done_before}" if done_before else ""
        line += "".join(
            f"; {r.server} was replaced by {r.replaced_by}" for r in self._results if r.replaced_by
        )
        return finish(self._arguments, self._answer(None), f"{line} ({reader.client})")

    def _answer(self, why_stopped: str | None) -> dict[str, object]:
        results = [result.document() for result in self._results]
        return {"servers": self._roll.servers, "stopped": why_stopped, "results": results}

    # The steps

    def _roll_one(self, server: str) -> None:
        result, node = self._result, self._hosts.node_of(server)
        result.outcome, result.began = Outcome.STOPPED, self._reader.client.now()
        result.node = node.name if node else None
        # A run that was cut short has stored what worked before it touched the host.
        baseline = self._roll.baseline or _patiently(lambda: self._survey(server))
        if self._roll.step is RollStep.UNDRAIN:
            self._write(lambda draft: None)
        else:
            self._drain(server)
            self._run_command(server, baseline)
        soaked = self._soak(server, baseline)
        self._bring_back(server, soaked)
        result.outcome = Outcome.ROLLED if soaked == server else Outcome.REPLACED
        result.close(self._reader.fleet())
        done = self._roll.done + 1
        self._advance(
            done=done, baseline=None, step=RollStep.DRAIN if self._roll.servers[done:] else RollStep.LEVEL
        )
        self._write(lambda draft: None)

    def _survey(self, server: str) -> Baseline:
        members = {server, *pool_members(self._reader.fleet())}
        return Baseline(tuple(sorted(members)), tuple(sorted(self._hosts.signs(server))))

    def _drain(self, server: str) -> None:
        given = self._give(self._guarded_drain(server))
        self._tell(f"Draining {server} in {self._reader.client}. {given.review.effect}")
        waited = self._wait(given)
        self._result.left_busy = waited.left_busy
        self._tell(f"{drained_line(parse_address(server), waited)}.")

    def _run_command(self, server: str, baseline: Baseline) -> None:
        drain, before, result = self._guarded_drain(server), self._roll, self._result

        def check_it_can_still_go(draft: Draft) -> None:
            """Another server may have failed while the nodes were leaving this one."""
            if server not in draft.fleet.orders.drained:
                raise Refused(f"the drain of {server} was lifted")
            if not self._accepts(found := drain.review(draft.fleet)):
                raise Objected("; ".join(found.objections))

        try:
            self._advance(step=RollStep.EXEC, baseline=baseline)
            self._write(check_it_can_still_go)
        except BaseException:
            self._record.roll = before
            raise
        self._tell(f"Running the command for {server}.")
        arguments, result.command_began = self._arguments, self._reader.client.now()
        output = sys.stderr if arguments.json else None
        try:
            result.exit_code = run_command(
                arguments.exec, self._variables(server), arguments.exec_timeout, output
            )
        except TookTooLong as error:
            raise Refused(f"--exec-timeout: the command for {server} {error}") from None
        finally:
            result.command_ended = self._reader.client.now()
        if result.exit_code:
            raise Refused(f"the command {how_it_ended(result.exit_code)} for {server}")
        self._advance(step=RollStep.UNDRAIN)
        # The API may be away while the host restarts, or forbid everything as it starts. The next beat then
        # stores the step.
        with suppress(UserError):
            self._record.write(lambda draft: None)

    def _soak(self, server: str, baseline: Baseline) -> str:
        """Returns the server that has soaked: the same one, or its successor."""
        arguments = self._arguments
        limit = WAIT_FOR_GOOD if arguments.wait_timeout is None else arguments.wait_timeout

        def look() -> Finding:
            self._record.check_not_lost()
            found = examine(self._reader.fleet(), self._hosts, server, baseline)
            if found.problems or not arguments.ready:
                return found
            timeout = min(_LONGEST_READY_COMMAND, arguments.exec_timeout)
            failure = why_it_fails(arguments.ready, self._variables(found.server), timeout)
            return replace(found, problems=[f"the --ready command {failure}"]) if failure else found

        return wait_until_soaked(look, arguments.soak, limit, lambda line: self._tell(f"{line}."))

    def _bring_back(self, server: str, soaked: str) -> None:
        address = parse_address(server)
        given = self._give(UndrainChange(address, self._roll.holder), warn=soaked == server)
        if given.order is None:
            raise Refused(given.review.effect.removesuffix("."))
        if soaked == server:
            self._tell(f"Undrained {server}, and waiting for every node to find it good.")
        else:
            # Otherwise it might stay missing, and use up the budget.
            self._result.replaced_by, given = soaked, self._give(ForgetChange(address))
            self._tell(f"{soaked} has replaced {server}, which the nodes now forget.")
        if soaked == server or given.before.reporting:
            self._wait(given)

    def _level(self) -> None:
        given = self._give(self._levelling())
        note(f"Spreading the nodes over the servers again. {given.review.effect}")
        if given.before.reporting:
            self._wait(given)

    # What the steps share

    def _tell(self, line: str) -> None:
        note(f"[{self._roll.done + 1}/{len(self._roll.servers)}] {line}")

    def _advance(self, **progress: object) -> None:
        """The next write stores it."""
        self._record.roll = structs.replace(self._roll, **progress)

    def _variables(self, server: str) -> dict[str, str]:
        node = self._hosts.node_of(server)
        return {
            "LBSERVICE_SERVER": server,
            "LBSERVICE_HOST": parse_address(server).host,
            "LBSERVICE_NODE": node.name if node else "",
            "LBSERVICE_INDEX": str(self._roll.done + 1),
            "LBSERVICE_COUNT": str(len(self._roll.servers)),
        }

    def _plain_drain(self, server: str) -> RollDrain:
        asked, holder = self._arguments, self._roll.holder
        timing = asked.timeout, asked.over
        return RollDrain(
            parse_address(server), *timing, asked.reason or "", holder, asked.max_unavailable, asked.force
        )

    def _guarded_drain(self, server: str) -> RollDrain:
        """With a fresh look at the other hosts' etcd members."""
        servers = {*self._roll.servers, *pool_members(self._reader.fleet())}
        without_etcd = _patiently(lambda: self._hosts.without_etcd(server, servers))
        return replace(self._plain_drain(server), without_etcd=tuple(sorted(without_etcd)))

    def _levelling(self) -> FailbackChange:
        drain = self._plain_drain(self._roll.servers[0])
        return FailbackChange(None, drain.asked if drain.over is None else drain.over, leave_busy=True)

    def _enter(self, change: Change, draft: Draft) -> Given:
        return enter(draft, change, self._roll.by, self._accepts)

    def _give(self, change: Change, warn: bool = True) -> Given:
        given = self._write(partial(self._enter, change))
        if warn:
            warn_of(given)
        return given

    def _wait(self, given: Given) -> Waited:
        assert given.order is not None
        return wait_for_nodes(self._reader, given.order, self._arguments)

    def _write(self, change: Callable[[Draft], T]) -> T:
        def with_fresh_reports(draft: Draft) -> T:
            if draft.fleet.outdated:
                raise Unavailable(f"the reports may be out of date: {draft.fleet.outdated}")
            return change(draft)

        with naming_flags(self._reader):
            return _patiently(lambda: self._record.write(with_fresh_reports))

    # Stopping short

    def _stop(self, why: str) -> None:
        """Leaves things safe and says how they stand, unless the roll was refused before it had begun."""
        try:
            _patiently(lambda: self._record.end(why, self._make_safe), _PATIENCE_WHEN_STOPPING)
        except RollLost:
            return
        except UserError as error:
            note(f"warning: cannot record that the roll has stopped: {error}")
        roll, arguments = self._roll, self._arguments
        note(f"The roll has stopped, with {roll.tally}.{self._standing()}")
        if roll.step is RollStep.UNDRAIN:
            note(
                f"To go on, repair {roll.server} and run the same command again. "
                "The roll will wait for it to recover."
            )
        else:
            note("To go on, run the same command again.")
        note("To go on with another --exec, add --resume.")
        if via := self._another_way_in():
            note(f"From another machine, add --via {via} if the kubeconfig's server is down.")
        note(f"To give up the roll and lift its drain: {command_line(arguments, 'roll', '--abort')}")

    def _make_safe(self, draft: Draft) -> None:
        """A server that the command has not touched goes back into use. One that it left unwell does not."""
        roll, fleet = self._roll, draft.fleet
        if roll.server is None:
            return
        if not roll.has_touched_server:
            lift_drain(draft, roll, roll.by)
        elif roll.server not in fleet.orders.drained and nodes_complaints(fleet, roll.server):
            with suppress(Refused):
                self._enter(self._plain_drain(roll.server), draft)

    def _standing(self) -> str:
        roll = self._roll
        if roll.server is None:
            return ""
        holds = self._reader.fleet().orders.holds_on(roll.server).values()
        state = f"stays drained, held by {holders(holds)}" if holds else "is not drained"
        untouched = "" if roll.has_touched_server else ", and the command has not run for it"
        return f" {roll.server} {state}{untouched}."

    def _another_way_in(self) -> str | None:
        """A server that is good for every node that lists it, other than the kubeconfig's own."""
        fleet, roll = self._reader.fleet(), self._roll
        unfit = {
            str(parse_address(self._reader.client.url)),
            roll.server if roll.has_touched_server else None,
        }
        for server in [] if fleet.outdated else summarize_servers(fleet):
            if server.listing and server.address not in unfit and not nodes_complaints(fleet, server.address):
                return server.address
        return None
