"""Exit codes. Scripts depend on them."""

from enum import IntEnum

from lbservice.base.errors import UserError

EXIT_CODES = (
    "Exit codes: 0 done, 1 refused or failed, 2 bad usage, 3 the service cannot be reached, "
    "4 --wait ran out of time."
)


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    UNREACHABLE = 3
    TIMED_OUT = 4
    INTERRUPTED = 130


class Unreachable(UserError):
    pass


class WaitedTooLong(UserError):
    pass


def exit_code_of(error: UserError) -> Exit:
    return {Unreachable: Exit.UNREACHABLE, WaitedTooLong: Exit.TIMED_OUT}.get(type(error), Exit.FAILED)
