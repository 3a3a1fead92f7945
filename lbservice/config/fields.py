"""A table of named values: a section of the file, a set of flags, or a request's body."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import quoted
from lbservice.config.values import nearest

T = TypeVar("T")
D = TypeVar("D")

MAX_KEYS = 1000
_MOST_LISTED = 15


def fold(key: object) -> str:
    """A key without its letter case and separators."""
    return re.sub(r"[\s_-]+", "", str(key)).lower()


class Fields:
    """Errors name the value's place, such as ``pools.api.check.interval``, or its entry in ``labels``.

    With ``foreign``, the format is someone else's and may grow, so only near misses count as unknown keys.
    ``hints`` says, by folded key, what to do in place of an unknown one.
    """

    def __init__(
        self,
        table: object,
        known: Collection[str],
        place: str = "",
        labels: Mapping[str, str] | None = None,
        *,
        foreign: bool = False,
        hints: Mapping[str, str] | None = None,
    ) -> None:
        self.place = place
        self.labels = labels or {}
        self.hints = hints or {}
        self._values: dict[str, object] = {}
        if not isinstance(table, Mapping):
            raise BadInput(f"{place or 'the top level'}: expected a table of named values")
        if len(table) > MAX_KEYS:
            raise BadInput(f"{place or 'the top level'}: more than the limit of {MAX_KEYS:,} keys")
        by_fold = {fold(key): key for key in known}
        for typed, value in table.items():
            key = by_fold.get(fold(typed))
            if key is None:
                guess = nearest(fold(typed), by_fold, 0.88) if foreign else nearest(fold(typed), by_fold)
                if foreign and guess is None:
                    continue
                hint = self._hint(typed) or (f'did you mean "{by_fold[guess]}"?' if guess else "")
                if self.hints and not hint and len(known) <= _MOST_LISTED:
                    hint = f"the keys here are {', '.join(known)}"
                raise BadInput(f"{place}{': ' if place else ''}unknown key {quoted(typed)}", hint)
            if key in self._values:
                raise self.error(key, "given twice, in different spellings")
            self._values[key] = value

    def _hint(self, typed: object) -> str | None:
        table = self.place.rpartition(".")[2]
        return self.hints.get(fold(f"{table}.{typed}")) or self.hints.get(fold(typed))

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def mentions(self, key: str) -> bool:
        """True for an explicit null too."""
        return key in self._values

    def path(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def label(self, key: str) -> str:
        return self.labels.get(self.path(key), self.path(key))

    def error(self, key: str, cause: object) -> BadInput:
        return BadInput(f"{self.label(key)}: {cause}")

    def get(self, key: str, read: Callable[[object], T], default: D) -> T | D:
        value = self._values.get(key)
        if value is None or (isinstance(value, str) and not value.strip()):
            return default
        try:
            with blaming(self.label(key)):
                return read(value)
        except (ValueError, OverflowError):
            # Python will not print or convert an integer of thousands of digits.
            raise self.error(key, "the number is far too large") from None

    def declared(self, kind: Any, path: Callable[[object], object]) -> dict[str, Any]:
        """The given values of a dataclass whose fields are ``Annotated`` with their readers."""
        readers = {f.name: f.type.__metadata__[0] for f in fields(kind) if hasattr(f.type, "__metadata__")}
        given = {key: self.get(key, path if read is Path else read, ...) for key, read in readers.items()}
        return {key: value for key, value in given.items() if value is not ...}

    def need(self, key: str, read: Callable[[object], T]) -> T:
        value = self.get(key, read, None)
        if value is None:
            raise self.error(key, "is required")
        return value

    def raw(self, key: str) -> object:
        return self._values.get(key)

    def table(self, key: str, known: Collection[str], shorthand: str | None = None) -> "Fields":
        """A nested table. ``shorthand`` names the key that a bare string in its place stands for."""
        value = self._values.get(key, {})
        if shorthand and isinstance(value, str):
            value = {shorthand: value}
        elif shorthand and not isinstance(value, Mapping):
            raise self.error(key, f"expected a table, or its {shorthand} in quotes")
        return Fields(value, known, self.path(key), self.labels, hints=self.hints)
