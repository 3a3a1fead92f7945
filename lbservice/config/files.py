"""Reading the files that people write, however their editor saved them."""

import os
import stat
from pathlib import Path

import webencodings  # type: ignore[import-untyped]

from lbservice.base.errors import BadInput, MissingFile, ReadFailed
from lbservice.base.text import describe_os_error

MAX_FILE_SIZE = 1024 * 1024
# System trust bundles are larger than anything that people write.
LARGEST_PEM = 4 * 1024 * 1024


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
        kind = BadInput if isinstance(error, PermissionError | IsADirectoryError) else ReadFailed
        raise kind(f"cannot read {path}: {describe_os_error(error)}") from None
    if len(data) > limit:
        raise BadInput(f"{path} is larger than the limit of {limit // 1024:,} KiB")
    return data


def decode_text(data: bytes, source: object) -> str:
    """UTF-8 or UTF-16, with any kind of line end, as text with plain newlines and spaces."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError:
        raise BadInput(f"{source} is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\u00a0", " ")


def read_text(path: Path) -> str:
    return decode_text(read_file(path), path)


def check_token(text: str, source: object) -> str:
    """A bearer token that is safe to put in a header. Errors never repeat it."""
    token = text.strip()
    if not token:
        raise BadInput(f"{source} is empty")
    if token.lower().startswith("bearer "):
        raise BadInput(f"{source} must hold one token", 'leave out the word "Bearer"')
    if not (token.isascii() and token.isprintable()) or " " in token or len(token) > 16384:
        raise BadInput(f"{source} must hold one token, of printable ASCII with no spaces")
    return token


def read_token(path: Path) -> str:
    return check_token(read_text(path), path)
