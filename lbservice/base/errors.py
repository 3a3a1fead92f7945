"""Errors that are shown to people. Each message names the cause, and where it can, the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """An expected failure: its message is shown, and no traceback."""

    def __init__(self, problem: str = "", fix: str = "") -> None:
        super().__init__(f"{problem}; {fix}" if fix else problem)
        self.problem, self.fix = problem, fix


class BadInput(UserError):
    """A setting, a file or a request is malformed."""


class MissingFile(BadInput):
    """A file that a setting names does not exist."""


class ReadFailed(BadInput):
    """A file could not be read for a reason that may pass, such as a lack of descriptors."""


class PortInUse(BadInput):
    """Another socket holds a listening address."""


class NotFound(UserError):
    """There is no such pool or server."""


class Refused(UserError):
    """The request is well formed, but wrong for the present state."""


class Unavailable(UserError):
    """The change cannot be kept just now."""


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Puts the name of a setting, a file or a line before the message of any BadInput."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{place}: {error.problem}", error.fix) from None
