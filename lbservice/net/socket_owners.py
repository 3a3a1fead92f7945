"""Finds who on this machine holds the client's end of a connection. It needs Linux, and every call blocks.

A process's descriptors can be read only with privileges that the packaged service lacks. So the socket's
control group is looked up too, which needs none, and which names a systemd unit or a pod.
"""

import os
import socket
import struct
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lbservice.base.address import Address
from lbservice.net.sockets import family_of

# These follow Linux's netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _IS_REQUEST, _CGROUP_ID = 4, 20, 1, 21
_HEADER, _ATTRIBUTE = struct.Struct("=IHHII"), struct.Struct("=HH")
# The family, the protocol, the states, both ports, both addresses, the interface and the cookie.
_REQUEST = struct.Struct("=BB2xi2s2s16s16sIq")
_ANY = -1
# Of the answer's fixed part, only the inode is read.
_ANSWER = struct.Struct("=68xI")
# Where the unified hierarchy is: alone, or beside the old ones.
_CGROUP_ROOTS = (Path("/sys/fs/cgroup/unified"), Path("/sys/fs/cgroup"))


class Ends(NamedTuple):
    """A connection, as its client sees it."""

    client: Address
    dialled: Address


class Owner(NamedTuple):
    # Such as "kubelet (pid 812)".
    process: str | None
    # Such as "system.slice/kubelet.service".
    cgroup: str | None


class _Socket(NamedTuple):
    inode: int
    cgroup_id: int | None


def owners_of(connections: Iterable[Ends]) -> dict[Ends, Owner]:
    """Leaves out those whose client is on another machine, or in another network namespace."""
    sockets = {}
    with (
        suppress(OSError, AttributeError),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
    ):
        sockets = {ends: found for ends in connections if (found := _find_socket(kernel, ends))}
    if not sockets:
        return {}
    processes, cgroups = _processes_holding({found.inode for found in sockets.values()}), _cgroups_by_id()
    return {
        ends: Owner(processes.get(found.inode), cgroups.get(found.cgroup_id))
        for ends, found in sockets.items()
    }


def _find_socket(kernel: socket.socket, ends: Ends) -> _Socket | None:
    try:
        family = family_of(ends.client.host)
        ports = (end.port.to_bytes(2) for end in ends)
        hosts = (socket.inet_pton(family, end.host) for end in ends)
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *hosts, 0, _ANY)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _IS_REQUEST, 0, 0) + request)
        answer = kernel.recv(8192)
    except OSError:
        return None
    if _HEADER.unpack_from(answer)[1] != _BY_FAMILY:
        return None
    # With no such connection, the kernel answers with a socket that listens on the client's port, if any.
    dialled_port = answer[_HEADER.size + 6 : _HEADER.size + 8]
    if int.from_bytes(dialled_port) != ends.dialled.port:
        return None
    (inode,) = _ANSWER.unpack_from(answer, _HEADER.size)
    return _Socket(inode, _cgroup_id_in(answer[_HEADER.size + _ANSWER.size :]))


def _cgroup_id_in(attributes: bytes) -> int | None:
    while attributes:
        length, kind = _ATTRIBUTE.unpack_from(attributes)
        if kind == _CGROUP_ID:
            return int(struct.unpack_from("=Q", attributes, _ATTRIBUTE.size)[0])
        attributes = attributes[(length + 3) // 4 * 4 :]
    return None


def _processes_holding(inodes: Collection[int]) -> dict[int, str]:
    sought, found = {f"socket:[{inode}]": inode for inode in inodes}, dict[int, str]()
    for process in Path("/proc").glob("[0-9]*"):
        # Our own descriptors are the most numerous, and none of them is a client's.
        if sought and int(process.name) != os.getpid():
            with suppress(OSError):
                if held := [sought.pop(target) for target in _open_files(process) if target in sought]:
                    name = (process / "comm").read_text(errors="replace").strip()
                    found |= dict.fromkeys(held, f"{name} (pid {process.name})")
    return found


def _open_files(process: Path) -> Iterator[str]:
    with os.scandir(process / "fd") as descriptors:
        for descriptor in descriptors:
            with suppress(FileNotFoundError):
                yield os.readlink(descriptor.path)  # noqa: PTH115 (a Path costs more than the call)


def _cgroups_by_id() -> dict[int | None, str]:
    """A control group's id is the inode of its folder."""
    found: dict[int | None, str] = {}
    for root in [root for root in _CGROUP_ROOTS if (root / "cgroup.controllers").exists()][:1]:
        for parent, folders, _ in os.walk(root):
            for folder in (Path(parent, name) for name in folders):
                with suppress(FileNotFoundError):
                    found[folder.stat().st_ino] = str(folder.relative_to(root))
    return found
