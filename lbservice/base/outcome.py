"""What a check or a dial found: the vocabulary in which the registry is told facts."""

from dataclasses import dataclass
from enum import StrEnum


class Outcome(StrEnum):
    PASSED = "passed"
    UNAUTHORIZED = "unauthorized"
    SHUTDOWN = "shutdown"
    REFUSED = "refused"
    TIMEOUT = "timeout"
    ERROR = "error"
    # Says nothing about the server: we were late, or out of descriptors.
    LOCAL = "local"
    OWN_ADDRESS = "own_address"


@dataclass(frozen=True, slots=True)
class Finding:
    outcome: Outcome
    detail: str
    warning: str | None = None
    certificate_expiry: float | None = None


class Fault(Exception):
    """A dial or an exchange went wrong."""

    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome
        self.detail = detail
