"""Reads JSON from files, requests and servers. Whatever is wrong with it is raised as BadInput."""

import json
from typing import Any, TypeVar

import msgspec

from lbservice.base.errors import BadInput
from lbservice.base.text import printable

T = TypeVar("T")


def parse_json(data: bytes | str, source: object) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{source} is not valid JSON: {printable(str(error), 120)}") from None


def decode_as(document: object, kind: type[T]) -> T:
    """Checks a parsed document against a type, and converts it to that type."""
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadInput(printable(str(error), 150)) from None
