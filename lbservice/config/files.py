"""Reading the files that people write, however their editor saved them."""

import codecs
import os
import stat
from pathlib import Path

from lbservice.base.errors import BadInput, MissingFile
from lbservice.base.text import describe_os_error

MAX_FILE_SIZE = 1024 * 1024


def read_file(path: Path, limit: int = MAX_FILE_SIZE) -> bytes:
    try:
        # Without O_NONBLOCK, opening a FIFO would wait for ever.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise BadInput(f"{path} is not a regular file")
            data = file.read(limit + 1)
    except FileNotFoundError:
        raise MissingFile(f"{path} does not exist") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {describe_os_error(error)}") from None
    if len(data) > limit:
        raise BadInput(f"{path} is larger than the limit of {limit // 1024:,} KiB")
    return data


def decode_text(data: bytes, source: object) -> str:
    """UTF-8 or UTF-16, with any kind of line end, as text with plain newlines and spaces."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{source}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise BadInput(f"{source} is not text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ")


def read_text(path: Path) -> str:
    return decode_text(read_file(path), path)


def check_token(text: str, source: object) -> str:
    """A bearer token that is safe to put in a header. Errors never repeat it."""
    token = text.strip()
    if not token:
        raise BadInput(f"{source} is empty")
    if not (token.isascii() and token.isprintable()) or " " in token or len(token) > 16384:
        raise BadInput(f"{source} must hold one token, of printable ASCII with no spaces")
    return token


def read_token(path: Path) -> str:
    return check_token(read_text(path), path)
