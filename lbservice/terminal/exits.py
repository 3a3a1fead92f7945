"""Exit codes. Scripts depend on them."""

from enum import IntEnum

from lbservice.base.errors import UserError


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_USAGE = 2
    UNREACHABLE = 3
    TIMED_OUT = 4
    INTERRUPTED = 130


class Unreachable(UserError):
    exit_code = Exit.UNREACHABLE


class WaitedTooLong(UserError):
    exit_code = Exit.TIMED_OUT
