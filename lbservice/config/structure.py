"""Limits on a document's structure, checked before it is built.

A file well under the size limit can otherwise cost a parser minutes, or gigabytes.
"""

import re

from lbservice.base.errors import BadInput

MAX_DEPTH = 32
MAX_ITEMS = 60_000
MAX_WORD = 1000

TOO_MANY_ITEMS = f"it has more than the limit of {MAX_ITEMS:,} keys and values"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
# Comments and strings. An unclosed string runs to the end of its line or of the text,
# so that no character is scanned twice.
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
        raise BadInput(TOO_MANY_ITEMS)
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
            raise BadInput(TOO_DEEP)


def check_json_structure(text: str) -> None:
    # JSON's strings and brackets are among TOML's.
    check_toml_structure(text)
