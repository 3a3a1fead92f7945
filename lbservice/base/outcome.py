"""What a check or a dial found: the vocabulary in which the registry is told facts."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from lbservice.base.validity import Validity


class Outcome(StrEnum):
    PASSED = "passed"
    # The server is alive, but it refused our credentials.
    UNAUTHORIZED = "unauthorized"
    # The server has announced that it is shutting down.
    SHUTDOWN = "shutdown"
    # Only in a strict pool: the server answers that it is not the one to use, as a database's replica does.
    DECLINED = "declined"
    REFUSED = "refused"
    TIMEOUT = "timeout"
    ERROR = "error"
    # Says nothing about the server: we are out of descriptors, memory or local ports.
    LOCAL = "local"
    # This node has no address or route from which to reach this server. If that lasts, it is out of reach.
    NO_SOURCE = "no_source"
    # The server's address turned out to be the pool's own listener.
    OWN_ADDRESS = "own_address"


class Cause(Enum):
    """Why something failed, where its outcome does not say enough."""

    NO_SUCH_NAME = auto()
    # The HTTP or SOCKS proxy through which servers are reached did not open a tunnel.
    PROXY = auto()
    # The TLS handshake with that proxy failed.
    PROXY_TLS = auto()
    NOT_TLS = auto()
    NOT_HTTP = auto()
    # The server closed or reset the connection, in place of a whole answer.
    HUNG_UP = auto()
    UNTRUSTED = auto()
    WRONG_NAME = auto()
    EXPIRED = auto()
    EXPIRED_CA = auto()
    # A certificate's key is too short, or its signature uses a broken hash.
    WEAK = auto()
    # The certificate is not meant for a server.
    WRONG_USAGE = auto()
    NOT_A_CA = auto()
    NAME_NOT_PERMITTED = auto()
    BAD_CERTIFICATE = auto()
    NOT_YET_VALID = auto()
    # The server did not accept our certificate, or wanted one.
    CLIENT_CERTIFICATE = auto()
    FORBIDDEN = auto()
    NO_SUCH_PATH = auto()
    BAD_REQUEST = auto()
    NOT_READY = auto()
    # An etcd member that does not vote yet, and rejects requests.
    LEARNER = auto()
    # etcd's database is full.
    NO_SPACE = auto()


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one health check."""

    outcome: Outcome
    detail: str
    warning: str | None = None
    certificate: Validity | None = None
    cause: Cause | None = None


class Fault(Exception):
    """A dial or an exchange went wrong."""

    def __init__(self, outcome: Outcome, detail: str, cause: Cause | None = None) -> None:
        self.outcome, self.detail, self.cause = outcome, detail, cause

    def __str__(self) -> str:
        return self.detail
