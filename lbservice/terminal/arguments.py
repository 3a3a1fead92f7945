"""Reads a flag's value by the same rules as a setting's."""

from argparse import ArgumentTypeError
from collections.abc import Callable

from lbservice.base.errors import BadInput
from lbservice.config import values


def typed(read: Callable[[object], object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        try:
            return read(text)
        except BadInput as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


duration = typed(values.duration)
