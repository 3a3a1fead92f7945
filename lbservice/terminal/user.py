"""Who is running the command, for the history."""

import getpass
import os
from contextlib import suppress


def user_name() -> str:
    """The user's login name, also under sudo. It is empty if the user has none, as in some containers."""
    with suppress(KeyError, OSError):
        return os.environ.get("SUDO_USER") or getpass.getuser()
    return ""
