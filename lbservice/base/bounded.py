"""Keeps a dict from growing without bound."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def put_newest(entries: dict[K, V], key: K, value: V, most: int) -> None:
    """Makes this the newest entry, and drops the oldest if there are then more than ``most``."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
