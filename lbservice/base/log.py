"""The logger that every part uses: one line for each fact."""

from typing import Any

from twisted.logger import Logger, LogLevel

from lbservice.base.text import printable

LONGEST_LINE = 4000

_logger = Logger("lbservice")


class Log:
    """Messages are data, never format strings. Keywords become fields in JSON."""

    def __init__(self, pool: str | None = None) -> None:
        self._pool = pool

    def debug(self, message: str, **fields: object) -> None:
        self._emit(LogLevel.debug, message, fields)

    def info(self, message: str, **fields: object) -> None:
        self._emit(LogLevel.info, message, fields)

    def warning(self, message: str, **fields: object) -> None:
        self._emit(LogLevel.warn, message, fields)

    def error(self, message: str, **fields: object) -> None:
        self._emit(LogLevel.error, message, fields)

    def _emit(self, level: Any, message: str, fields: dict[str, object]) -> None:
        line = printable(message, LONGEST_LINE)
        if self._pool is not None:
            line, fields = f"{line} [pool: {self._pool}]", {"pool": self._pool, **fields}
        _logger.emit(level, "{line}", line=line, fields=fields)
