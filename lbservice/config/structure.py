"""Limits on a document's structure, checked before it is built.

A file well under the size limit can otherwise cost a parser minutes, or gigabytes.
"""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from lbservice.base.errors import BadInput

MAX_DEPTH = 32
MAX_ITEMS = 60_000
MAX_WORD = 1000
MAX_EXPANDED_TEXT = 2 * 1024 * 1024

_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
# An unclosed string runs to the end of its line or of the text, so that no character is scanned twice.
_TOML_TEXT = re.compile(
    r"""\#.*
    | "{3} (?: [^"\\]++ | \\[\s\S] | "(?!"") )*+ "{0,5}
    | '{3} (?: [^']++ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]++ | \\. )*+ "?
    | ' [^'\n]*+ '?""",
    re.VERBOSE,
)
_LONG_WORD = re.compile(rf"\b\w{{{MAX_WORD + 1}}}")
_TOML_MARK = re.compile(r"[][{}.,=]|\n\s*")


def check_toml_structure(text: str) -> None:
    bare = _TOML_TEXT.sub("", text)
    if sum(map(bare.count, "[{.,=")) > MAX_ITEMS:
        raise BadInput(f"it has more than the limit of {MAX_ITEMS:,} keys and values")
    if _LONG_WORD.search(bare):
        raise BadInput(f"it has a key or a number longer than the limit of {MAX_WORD:,} characters")
    brackets = dots = 0
    for found in _TOML_MARK.finditer(bare):
        mark = found[0]
        dots = dots + 1 if mark == "." else 0
        brackets += (mark in "[{") - (mark in "]}")
        # A stray closing bracket is the parser's to report.
        if brackets < 0:
            return
        if brackets + dots > MAX_DEPTH:
            raise BadInput(_TOO_DEEP)


def check_json_structure(text: str) -> None:
    # JSON's strings and brackets are among TOML's.
    check_toml_structure(text)


def check_yaml_structure(events: Iterable[Any]) -> None:
    """An alias counts as all that it stands for."""
    items = characters = 0
    # For each anchor: its items, its characters and its depth.
    anchors: dict[str | None, tuple[int, int, int]] = {}
    # For each open collection: its anchor, and the two counts before it.
    opened: list[tuple[str | None, int, int]] = []
    deepest = [0]
    for event in events:
        size = (0, 0, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, items, characters))
            deepest.append(0)
            size = (1, 0, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, items_before, characters_before = opened.pop()
            size = (0, 0, deepest.pop() + 1)
            anchors[anchor] = (items - items_before, characters - characters_before, size[2])
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            # The parser reports one that is undefined, or inside its own anchor.
            size = anchors.get(event.anchor, (1, 0, 0))
        items, characters, deepest[-1] = items + size[0], characters + size[1], max(deepest[-1], size[2])
        if len(opened) + size[2] > MAX_DEPTH:
            raise BadInput(_TOO_DEEP)
        if items > MAX_ITEMS:
            raise BadInput(f"it has more than the limit of {MAX_ITEMS:,} keys and values")
        if characters > MAX_EXPANDED_TEXT:
            raise BadInput(f"its aliases stand for more than the limit of {MAX_EXPANDED_TEXT // 1024:,} KiB")
