"""A stand-in for systemd's side of a restart, which reads the shipped unit.

It keeps to systemd 252: only the main process is heard; a stored descriptor is dropped when it hangs up,
unless FDPOLL=0 came with it; the store outlives a restart but not a stop; and its descriptors follow the
socket unit's in LISTEN_FDS, under their names.
"""

import fcntl
import os
import select
import signal
import socket
import struct
import threading
import uuid
from array import array
from contextlib import suppress

from tests.support import needs
from tests.support.service import BIN


def _unit():
    lines = (needs.ROOT / "deploy/lbservice.service").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))


class Manager:
    def __init__(self, service, activated=False, runner=(BIN / "lbservice", "run")):
        self.service, self.store, self._runner, self._unit = service, [], runner, _unit()
        self._listeners = [socket.create_server(service.listen, backlog=4096)] if activated else []
        self._name = f"lbservice-test-{uuid.uuid4().hex}"
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._sock.bind(f"\0{self._name}")
        self.environment = {"NOTIFY_SOCKET": f"@{self._name}", "INVOCATION_ID": uuid.uuid4().hex}
        self._lock = threading.RLock()
        self._closed = False
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def launch(self):
        with self._lock:
            named = [*(("lbservice.socket", sock.fileno()) for sock in self._listeners), *self.store]
            high = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 100) for _, fd in named]
            moves = "".join(f"exec {3 + n}<&{fd}-; " for n, fd in enumerate(high))
            names = ":".join(name for name, _ in named)
            env = self.environment | {"LISTEN_FDS": str(len(named)), "LISTEN_FDNAMES": names}
            runner = ["bash", "-c", f'{moves}LISTEN_PID=$$ exec "$@"', "bash", *self._runner]
            self.service.launch(runner=runner, env=env, pass_fds=high)
            for fd in high:
                os.close(fd)
        return self.service.process

    def start(self):
        self.launch()
        return self.service.wait_up()

    def end_for_restart(self):
        """The first half of ``systemctl restart``. Returns the exit code."""
        self.service.process.send_signal(signal.Signals[self._unit.get("RestartKillSignal", "SIGTERM")])
        code = self.service.process.wait(30)
        self._hear()
        return code

    def restart(self):
        self.end_for_restart()
        return self.start()

    def stop(self):
        self.service.stop()
        self._hear()
        self._forget(None)

    def close(self):
        self.stop()
        self._closed = True
        self._thread.join()
        for sock in (self._sock, *self._listeners):
            sock.close()

    def _listen(self):
        poller = select.poll()
        poller.register(self._sock, select.POLLIN)
        while not self._closed:
            if poller.poll(50):
                self._hear()

    def _hear(self):
        with self._lock, suppress(BlockingIOError):
            while True:
                data, controls, _, _ = self._sock.recvmsg(4096, 4096, socket.MSG_DONTWAIT)
                by_kind = {kind: content for _, kind, content in controls}
                fds = list(array("i", by_kind.get(socket.SCM_RIGHTS, b"")))
                if struct.unpack_from("i", by_kind[socket.SCM_CREDENTIALS])[0] == self.service.process.pid:
                    self._obey(dict(line.split("=", 1) for line in data.decode().splitlines()), fds)
                for fd in fds:
                    os.close(fd)

    def _obey(self, tags, fds):
        if tags.get("FDSTOREREMOVE") == "1":
            self._forget(tags["FDNAME"])
        elif tags.get("FDSTORE") == "1":
            for fd in fds[: int(self._unit.get("FileDescriptorStoreMax", 0)) - len(self.store)]:
                poller = select.poll()
                poller.register(fd, 0)
                if tags.get("FDPOLL") == "0" or not poller.poll(0):
                    self.store.append((tags.get("FDNAME", "stored"), os.dup(fd)))

    def _forget(self, name):
        with self._lock:
            for entry in [entry for entry in self.store if name in (None, entry[0])]:
                self.store.remove(entry)
                os.close(entry[1])
