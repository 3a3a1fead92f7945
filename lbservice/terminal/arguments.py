"""Reads a flag's value by the same rules as a setting's."""

from argparse import ArgumentTypeError
from collections.abc import Callable

from lbservice.base.errors import BadInput
from lbservice.config import values
from lbservice.config.units import doubt_about
from lbservice.terminal.output import note


def typed(read: Callable[[object], object]) -> Callable[[str], object]:
    def convert(text: str) -> object:
        try:
            return read(text)
        except BadInput as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


def duration(text: str) -> object:
    seconds = typed(values.duration)(text)
    if doubt := doubt_about("warning", text):
        note(str(doubt))
    return seconds
