"""Helps the memory's managers through work that makes many lasting objects, such as loading code."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def building_to_keep() -> Iterator[None]:
    """Nothing is collected meanwhile, and later collections pass over all that exists by the end."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release_freed_memory() -> None:
    """glibc keeps what has been freed, unless it is asked. Other C libraries have no such call."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
