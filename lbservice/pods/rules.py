"""Our nftables table. It is made so that it stops diverting by itself, with no help from this process.

The event loop signals to it with datagrams, which a rule reads and drops. That needs no subprocess, and a
datagram that is not dropped shows that the table is gone.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from ipaddress import collapse_addresses
from typing import Any

from lbservice.base.address import Address
from lbservice.config.values import IpNetwork
from lbservice.net.dial import UNDIVERTED

TABLE = "inet lbservice"
PORT = 17445
# Pods' addresses are used again, and policies change, so a blocked address is tried again after this long.
BLOCKED_FOR = 86400
MOST_BLOCKED = 16384
# How long open connections are kept with no signal. A controller could not save its Lease after longer.
KEEPS_CONNECTIONS_FOR, HOLDS_CONNECTIONS_FOR = 3, 5
# By name, nft would need /etc/protocols, which a small image lacks.
_TCP = 6
# Adding a table first makes it no error that there is none.
REMOVAL = f"add table {TABLE}\ndelete table {TABLE}\n"


class Signal(IntEnum):
    # Divert for 2 s more. This and PAUSE also keep the open connections.
    DIVERT = 1
    PAUSE = 2
    # Hold them for longer, in a handover.
    HOLD = 3
    # The address that this is sent to is at its cap.
    FULL = 4


@dataclass(frozen=True, slots=True)
class Layout:
    service: Address
    # The address of this node that pods' packets are sent to. Their own link may have none.
    node: str
    excepted: tuple[IpNetwork, ...]
    # Every signal begins with these 8 bytes, so that no other program can give one.
    secret: bytes = field(repr=False)


def count_rules(script: str) -> int:
    """Each line in a chain is a rule, but for its type and its comments."""
    return len(re.findall(r"^ {8}(?!type )[^\s#]", script, re.MULTILINE))


def script(layout: Layout, blocked: Mapping[str, int], diverting: bool) -> str:
    """Replaces the table in one step. ``blocked`` has the seconds that are left for each address."""
    service, port = layout.service
    version = 6 if ":" in service else 4
    ip = "ip6" if version == 6 else "ip"

    def timed_set(name: str, timeout: str, size: int, elements: list[str], key: str = "") -> str:
        content = f"elements = {{ {', '.join(elements)} }};" if elements else ""
        traits = f"flags dynamic, timeout; timeout {timeout}; gc-interval 500ms; size {size};"
        return f"set {name} {{ type ipv{version}_addr{key}; {traits} {content} }}"

    networks: list[Any] = [network for network in layout.excepted if network.version == version]
    excepted = ", ".join(map(str, collapse_addresses(networks)))
    still_blocked = [f"{a} timeout {left}s" for a, left in blocked.items() if (":" in a) == (version == 6)]
    source, client, ours = f"{{ {ip} saddr }}", f"{ip} saddr . tcp sport", f"{{ {service} }}"
    # Behind a bridge, a reset is sent without passing NAT. So it is made for the address that was dialled.
    reset = f"{ip} daddr set {service} tcp dport set {port} reject with tcp reset"
    # A late packet of a forgotten connection also passes NAT, and must not get its pod blocked.
    wanted = f"{ip} daddr @diverting tcp dport {port} tcp flags & (syn | ack) == syn"
    # True within a millisecond of the last time that it was false. A set's timeout is too coarse for that.
    same_instant = f"update @instant {{ {ip} saddr limit rate over 1000/second burst 1 packets }}"
    to_listener = f"meta nfproto ipv{version} tcp dport {PORT} ct direction original"
    return f"""{REMOVAL}
table {TABLE} {{
    {timed_set("diverting", "2s", 64, [service] * diverting)}
    {timed_set("running", f"{KEEPS_CONNECTIONS_FOR}s", 64, [service])}
    {timed_set("blocked", f"{BLOCKED_FOR}s", MOST_BLOCKED, still_blocked)}
    {timed_set("reached", "100ms", MOST_BLOCKED, [])}
    {timed_set("trying", "50ms", MOST_BLOCKED, [])}
    {timed_set("instant", "1s", MOST_BLOCKED, [])}
    {timed_set("unanswered", "1m", MOST_BLOCKED, [], " . inet_service")}
    {timed_set("full", "1s", MOST_BLOCKED, [])}
    {timed_set("pace", "10s", MOST_BLOCKED, [])}

    chain signal {{
        @th,128,8 {Signal.DIVERT} update @running {ours} update @diverting {ours}
        @th,128,8 {Signal.PAUSE} update @running {ours} delete @diverting {ours}
        @th,128,8 {Signal.HOLD} update @running {{ {service} timeout {HOLDS_CONNECTIONS_FOR}s }}
        @th,128,8 {Signal.FULL} update @full {{ {ip} daddr }}
        drop
    }}
    chain signals {{
        type filter hook output priority -450
        udp dport {PORT} @th,64,64 0x{layout.secret.hex()} goto signal
    }}

    # Each `accept` leaves the connection to kube-proxy, whose rules come next. Returning diverts it.
    chain choose {{
        {f"{ip} saddr {{ {excepted} }} accept" if excepted else ""}
        {ip} saddr @full accept
        # Other pods wait in the backlog behind a burst, so it must be short.
        update @pace {{ {ip} saddr limit rate over 200/second burst 250 packets }} accept
        # A set cannot take the same address in and out many times a second.
        {ip} saddr @reached return
        {ip} saddr @blocked goto choose_for_blocked
        add @trying {source} {same_instant}
        # It stays blocked unless this packet gets through every other table, to `arrive`.
        add @blocked {source} return
        accept
    }}
    chain choose_for_blocked {{
        # The packet that blocked it may still be on its way, on another processor.
        {ip} saddr @trying {same_instant} return
        delete @trying {source}
        accept
    }}
    chain rejections {{
        type filter hook output priority -150
        ct state related delete @trying {{ {ip} daddr }}
    }}
    chain choose_for_pod {{
        jump choose
        meta l4proto {_TCP} dnat {ip} to {Address(layout.node, PORT)}
    }}
    chain choose_for_host {{
        jump choose
        meta l4proto {_TCP} redirect to :{PORT}
    }}
    chain from_pods {{
        type nat hook prerouting priority -110
        {wanted} goto choose_for_pod
    }}
    chain from_host {{
        type nat hook output priority -110
        {wanted} meta priority != {UNDIVERTED >> 16:x}:{UNDIVERTED & 0xFFFF:x} goto choose_for_host
    }}

    chain arrive {{
        ct status & dnat == 0 drop
        # The process is frozen or dead, and the client would wait for it in vain.
        ct original {ip} daddr != @running {reset}
        tcp flags ack {client} @unanswered delete @unanswered {{ {client} }} delete @blocked {source}
        tcp flags & (syn | ack) != syn accept
        # A second SYN: our answer did not get back. The pod is blocked, unless the answer was only late.
        ct status confirmed iif != lo add @unanswered {{ {client} }} add @blocked {source} accept
        delete @blocked {source} add @reached {source}
    }}
    chain arrivals {{
        # After every other table, but before the very last place, where connections are confirmed.
        type filter hook input priority 2000000000
        {to_listener} goto arrive
    }}

    # The node has lost the address that they were sent to, which is no fault of the pod's.
    chain stray {{
        ct state new delete @blocked {source} drop
        {reset}
    }}
    chain strays {{
        type filter hook forward priority -300
        {to_listener} ct original {ip} daddr {service} goto stray
    }}
}}
"""
