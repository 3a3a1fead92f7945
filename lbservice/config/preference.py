"""The entries of a pool's ``prefer``."""

from enum import Enum
from ipaddress import ip_network

from lbservice.base.address import AddressPattern, as_ip, parse_address
from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config import values


class Nearness(Enum):
    LOCAL = "local"
    SUBNET = "subnet"


Preference = Nearness | AddressPattern

_WORDS = {nearness.value: nearness for nearness in Nearness}


def preference(value: object) -> Preference:
    words = values.text(value).lower()
    if words in _WORDS:
        return _WORDS[words]
    if guess := values.nearest(words, _WORDS, 0.8):
        raise BadInput(f'{quoted(value)} looks like a typo of "{guess}"; if it is a host, add its port')
    if as_ip(words) or ("/" in words.rstrip("/") and "://" not in words):
        try:
            return ip_network(words, strict=False)
        except ValueError:
            raise BadInput(f"{quoted(value)} is not a network such as 10.0.1.0/24") from None
    address = parse_address(words, default_port=None if "://" in words else 0)
    return address if address.port else ip_network(address.host) if as_ip(address.host) else address.host


preferences = values.list_of(preference, 100)
