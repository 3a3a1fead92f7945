"""Keeps out of the service's process the modules that its libraries import, but that it never calls.

That saves memory on every node. The other commands need some of these modules, and must not call this.
"""

import sys
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn

# The libraries can do without these, and see them as not installed.
_ABSENT = ["twisted.web._http2"]
# The libraries insist on importing names from these, so each gets a placeholder.
_PLACEHOLDERS = (
    # Our TLS is pyOpenSSL's. Python's own would load a second copy of OpenSSL.
    "ssl",
    # What Twisted imports for its debugger, cookies, URL objects, remote objects and HTML templates.
    "pdb",
    "http.cookiejar",
    "hyperlink",
    "twisted.spread.pb",
    "twisted.web._template_util",
    # Klein imports this to listen by itself, and cryptography the next to read SSH keys.
    "twisted.internet.endpoints",
    "cryptography.hazmat.primitives.serialization.ssh",
    # Werkzeug's web server and test client. Klein uses only its routing.
    "werkzeug.serving",
    "werkzeug.test",
)


class _Placeholder(ModuleType):
    """Every name in it is a class that can be imported and subclassed. Calling one is an error."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(f"{self.__name__}.{name} is left out by {__name__}")

        return type(name, (), {"__init__": refuse})


def leave_out_unused_modules() -> None:
    """A module that is loaded already stays, so the earlier this is called, the more it saves."""
    # hashlib would load that second OpenSSL too. Most builds of Python have hashes of their own to use.
    has_own_hashes = find_spec("_sha2") or find_spec("_sha256")
    for name in [*_ABSENT, "_hashlib"] if has_own_hashes else _ABSENT:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    for name in _PLACEHOLDERS:
        sys.modules.setdefault(name, _Placeholder(name))
