"""Single values, as people type them. Each reader returns the clean form or raises BadInput."""

import difflib
import math
import re
import sys
from collections.abc import Callable, Iterable
from ipaddress import IPv4Network, IPv6Network, ip_network
from itertools import pairwise
from typing import TypeVar
from urllib.parse import urlsplit

from lbservice.base.address import Address, as_ip, parse_address, parse_host
from lbservice.base.errors import BadInput
from lbservice.base.text import exact_span, printable, quoted, span

T = TypeVar("T")
IpNetwork = IPv4Network | IPv6Network

MAX_SERVERS = 2000
MAX_LISTENERS = 16
# A list with its repeats may be this many times as long as its limit.
MOST_REPEATS = 4
LONGEST_DURATION = 30 * 86400.0
LONGEST_DRILL = 60.0
LONGEST_REASON = 500

_UNITS = {
    name: seconds
    for seconds, names in [
        (0.001, "ms msec msecs millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    ]
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


def nearest(word: str, known: Iterable[str], cutoff: float = 0.72) -> str | None:
    """The known word that this may be a slip for, if any is near."""
    # difflib is slow to set up, and most words can be ruled out by their length or their letters.
    letters = set(word[:100])
    likely = [k for k in known if 2 * sum(map(letters.__contains__, k)) >= cutoff * (len(k) + len(word))]
    return next(iter(difflib.get_close_matches(word, likely, n=1, cutoff=cutoff)), None) if likely else None


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return str(value).lower() if isinstance(value, bool) else quoted(value)


def text(value: object) -> str:
    if not isinstance(value, str):
        raise BadInput(f"expected text, not {_shown(value)}")
    return value.strip()


def reason(value: object) -> str:
    words = text(value)
    if len(words) > LONGEST_REASON:
        raise BadInput(f"longer than {LONGEST_REASON} characters")
    # JSON can spell half a surrogate pair, which no file or page can hold.
    return words.encode(errors="replace").decode()


def as_boolean(value: object) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower()) if isinstance(value, str | int) else None


def boolean(value: object) -> bool:
    if (flag := as_boolean(value)) is None:
        raise BadInput(f"expected true or false, not {_shown(value)}")
    return flag


def integer(lowest: int, highest: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        digits = str(value).strip().removesuffix(".0") if isinstance(value, str | int | float) else ""
        if re.fullmatch(r"[0-9]{1,18}", digits) and lowest <= int(digits) <= highest:
            return int(digits)
        raise BadInput(f"expected a whole number from {lowest} to {highest}, not {_shown(value)}")

    return read


def count_or_off(highest: int) -> Callable[[object], int | None]:
    def read(value: object) -> int | None:
        if as_boolean(value) is False and str(value).strip() != "0":
            return None
        try:
            return integer(1, highest)(value)
        except BadInput as error:
            raise BadInput(error.problem, "false turns it off") from None

    return read


def bare_number(value: object) -> float | None:
    """The value, if it is a number with no unit."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return min(value, 1e18)
    is_number = isinstance(value, str) and len(value) < 100 and re.fullmatch(_NUMBER, value.strip())
    return float(str(value)) if is_number else None


def seconds_in(value: object) -> float:
    """From words such as "250ms", "1m30s" and "2 minutes", or from any number of seconds."""
    number = bare_number(value)
    seconds = math.nan if number is None else number
    if number is None and isinstance(value, str) and len(value) < 100:
        words = value.strip().lower()
        terms = _TERM.findall(words)
        if terms and not _TERM.sub("", words) and all(unit in _UNITS for _, unit in terms):
            seconds = sum(float(count) * _UNITS[unit] for count, unit in terms)
    if not seconds >= 0:
        raise BadInput(
            f'{_shown(value)} is not a duration; write seconds, or a value such as "250ms" or "1m30s"'
        )
    if seconds > LONGEST_DURATION:
        fits_as_ms = number is not None and number <= 1000 * LONGEST_DURATION
        fix = f'with no unit it is seconds, so write "{number:.15g}ms" for milliseconds' if fits_as_ms else ""
        raise BadInput(f"{_shown(value)} is longer than the limit of {span(LONGEST_DURATION)}", fix)
    return float(seconds)


def duration(value: object, unit_needed_from: float = 1000) -> float:
    """As ``seconds_in``, but refuses a bare number that looks like milliseconds, as HAProxy's are.

    Seconds that are meant come as whole minutes, such as 1800 and 86400, and milliseconds as 1250 or 30000.
    """
    seconds, number = seconds_in(value), bare_number(value)
    if number is not None and number >= unit_needed_from and (number % 60 or not number % 500):
        raise _needs_unit(number)
    return seconds


def _needs_unit(number: float) -> BadInput:
    return BadInput(
        f"{number:.15g} has no unit, and looks like milliseconds",
        f'write "{number:.15g}ms" for {exact_span(number / 1000)}, '
        f'or "{number:.15g}s" for {exact_span(number)}',
    )


def period(value: object, unit_needed_from: float = 1000) -> float:
    """A duration that cannot be zero."""
    seconds = duration(value, unit_needed_from)
    if seconds < 0.01:
        raise BadInput(f"{_shown(value)} is too short; the least is 10ms")
    return seconds


def brief_period(value: object) -> float:
    """For a setting that nobody means to last minutes, so that even a bare 300 is milliseconds."""
    seconds, number = period(value), bare_number(value)
    if number is not None and number >= 100:
        raise _needs_unit(number)
    return seconds


def period_or_off(value: object) -> float | None:
    if as_boolean(value) is False:
        return None
    if not re.search(r"[0-9]", _shown(value)):
        raise BadInput(
            f'{_shown(value)} is not a duration; write a value such as "30s", or false to turn it off'
        )
    return None if duration(value) == 0 else period(value)


def choice(*options: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        word = "" if isinstance(value, dict | list) else str(value).strip().lower()
        if word not in options:
            guess = nearest(word, options, 0.6)
            hint = f'; did you mean "{guess}"?' if guess else ""
            raise BadInput(f"{_shown(value)} is not one of {', '.join(options)}{hint}")
        return word

    return read


def url_path(value: object) -> str:
    path = text(value)
    if "://" in path.partition("?")[0] or not re.fullmatch(r"[!-~]{0,2000}", path):
        raise BadInput(f"{quoted(value)} is not a path such as /readyz")
    return path if path.startswith("/") else f"/{path}"


def address(value: object) -> Address:
    if isinstance(value, dict | list):
        raise BadInput(f'expected one address as "host:port", not {_shown(value)}')
    return parse_address(str(value) if type(value) is int else text(value))


def listen_address(value: object) -> Address:
    words = str(value) if type(value) is int else text(value)
    if words.isdigit():
        raise BadInput(
            f"{quoted(value)} has no host; write 127.0.0.1:{words[:5]}, or 0.0.0.0:{words[:5]} for all"
        )
    if as_boolean(words) is not None:
        raise BadInput(
            f"{quoted(value)} is not an address, and this setting is not a switch; write host:port"
        )
    # As in HAProxy, both mean every IPv4 address.
    host, port = parse_address(re.sub(r"^\*?\s*:(?=[^:]*$)", "0.0.0.0:", words), lowest_port=0)
    if host == "localhost":
        return Address("127.0.0.1", port)
    if as_ip(host) is None:
        raise BadInput(f"{quoted(value)} has a name; listen on an IP address, such as 0.0.0.0 for all")
    return Address(host, port)


def listen_address_or_off(value: object) -> Address | None:
    return None if as_boolean(value) is False else listen_address(value)


def host(value: object) -> str:
    return parse_host(text(value))


def network(value: object) -> IpNetwork:
    try:
        # An IPv6 zone is any text at all, and no firewall rule can hold one.
        return ip_network(text(value).replace("%", "/%"), strict=False)
    except ValueError:
        raise BadInput(f"{quoted(value)} is not a network such as 10.0.1.0/24") from None


def relay(value: object) -> str:
    kind = choice("auto", "fast", "plain")(value)
    if kind == "fast" and sys.platform != "linux":
        raise BadInput('"fast" needs Linux; use "plain"')
    return kind


def public_url(value: object) -> str:
    """As a browser would write it, with no slash at the end."""
    words = text(value)
    if not re.fullmatch(r"https?://[^/?#\s]+(/[A-Za-z0-9._~-]+)*/?", words, re.IGNORECASE):
        raise BadInput(f"{quoted(value)} is not a URL such as https://ops.example.net/lbservice")
    authority, url = str(parse_address(words)), urlsplit(words)
    authority = authority.removesuffix(":443" if url.scheme == "https" else ":80")
    return f"{url.scheme}://{authority}{url.path.rstrip('/')}"


def split_list(words: str) -> list[str]:
    """The items of one string, between commas, semicolons or spaces. A space beside a colon joins."""
    joined = ":".join(part.strip(" \t") for part in words.split(":"))
    return joined.replace(",", " ").replace(";", " ").split()


def split_addresses(words: str) -> list[str]:
    """As ``split_list``, but a line in another program's format is not taken for several hosts."""
    items = split_list(words)
    if len(items) > 1 and items[0] in ("server", "-"):
        raise BadInput(f"{quoted(words)} has words that are not addresses; write only host:port")
    for first, second in pairwise(items):
        if second.isdigit() and ":" not in first:
            joined = printable(f"{first}:{second}", 100)
            raise BadInput(f"{quoted(words)} has no colon before its port; write {joined}")
    return items


def _split_servers(words: str) -> list[str]:
    items = split_addresses(words)
    bare = [item for item in items if ":" not in item]
    if bare and len(bare) < len(items) and "," not in words and "{{" not in words:
        raise BadInput(f"{quoted(words)} has {quoted(bare[0])}, with no port; write only host:port for each")
    return items


def list_of(
    read_one: Callable[[object], T], most: int, split: Callable[[str], list[str]] = split_list
) -> Callable[[object], tuple[T, ...]]:
    """A list, one item or a comma-separated string, without repeats."""

    def read(value: object) -> tuple[T, ...]:
        items: dict[T, None] = {}
        entries = value if isinstance(value, list) else [value]
        typed = (item for entry in entries for item in (split(entry) if isinstance(entry, str) else [entry]))
        for count, item in enumerate(typed, start=1):
            items[read_one(item)] = None
            if len(items) > most or count > MOST_REPEATS * most:
                raise BadInput(f"more than the limit of {most} entries")
        return tuple(items)

    return read


addresses = list_of(address, MAX_SERVERS, _split_servers)
listeners = list_of(listen_address, MAX_LISTENERS, split_addresses)
networks = list_of(network, 1000)
port = integer(1, 65535)
