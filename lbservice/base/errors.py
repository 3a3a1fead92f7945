"""Errors that are shown to people. Each message names the cause, and where it can, the fix."""


class UserError(Exception):
    """An expected failure: its message is shown, and no traceback."""


class BadInput(UserError):
    """A setting, a file or a request is malformed."""


class MissingFile(BadInput):
    """A file that a setting names does not exist."""


class NotFound(UserError):
    """There is no such pool or server."""


class Refused(UserError):
    """The request is well formed, but wrong for the present state."""


class Unavailable(UserError):
    """The change cannot be kept just now."""
