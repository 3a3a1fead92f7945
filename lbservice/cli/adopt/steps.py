"""Runs a list of steps, and takes them all back if one fails."""

import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lbservice.base.errors import Refused, UserError
from lbservice.base.text import describe_os_error
from lbservice.terminal.output import note

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Step(NamedTuple):
    title: str
    do: Callable[[], object]
    # Must also cope with a step that was only partly done. None for a step that changes nothing.
    take_back: Callable[[], object] | None = None


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError):
        return f"{error.filename}: {describe_os_error(error)}" if error.filename else describe_os_error(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    return str(error) if isinstance(error, UserError) else f"unexpected {type(error).__name__}: {error}"


def run_steps(steps: Sequence[Step]) -> None:
    # A session that drops must not leave the node half way.
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    begun = []
    try:
        for step in steps:
            note(f"{step.title}...")
            begun.append(step)
            step.do()
    except (Exception, KeyboardInterrupt) as error:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        left = [problem for step in reversed(begun) if (problem := _take_back(step))]
        raise Refused("\n".join([_cause(error), *(left or ["Everything is as it was."])])) from None


def _take_back(step: Step) -> str | None:
    if step.take_back:
        note(f"Taking back: {step.title}...")
        try:
            step.take_back()
        except Exception as error:
            return f"NOT undone: {step.title}: {_cause(error)}"
    return None
