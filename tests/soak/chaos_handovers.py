"""The chaos run's handovers, and the streams that witness them."""

import hashlib
import random
import signal
import socket
import struct
import threading
import time
from contextlib import suppress

from lbservice.net.sockets import reset_on_close
from tests.support.handover_traps import RUNNER, STEPS, set_trap
from tests.support.servers import RawServer, free_address

_HEAD = struct.Struct("!8sII")
_STEPS_UNDER_SYSTEMD = {
    "old": ["export", "send descriptors"],
    "new": ["receive descriptors", "restore", "finish"],
}
_STEPS_IN_CHARGE = [
    ("take charge", True),
    *((step, a) for step in ("finish", "hang up") for a in (False, True)),
]


class Witnesses:
    """Streams of a known length, through a pool whose server suffers no fault, checked at both ends.

    So a clean close that comes early is the balancer's doing, and so is any reset.
    """

    def __init__(self, count):
        self.listen, self.wrongs, self._count = free_address(), [], count
        self.server = RawServer(self._serve, free_address("127.0.0.9"))
        # Odd while a process that has connections may be killed.
        self.kills = 0

    def converse(self):
        seed, kills, answered = random.randbytes(8), self.kills, False
        up, down = (random.choice([0, 100, 50_000, 12_000_000]) for _ in range(2))
        try:
            with socket.create_connection(self.listen, 60) as sock:
                reset_on_close(sock)
                sock.sendall(_HEAD.pack(seed, up, down))
                answered = self._check(sock, b"!", "the greeting")
                self._exchange(sock, seed + b"up", up, seed + b"down", down)
                reset_on_close(sock, False)
            self._count("witness streams whole")
        except OSError as error:
            self._count("witness streams reset" if answered else "witness streams refused")
            if answered and kills == self.kills and not kills % 2:
                self.wrongs.append(f"a stream ended though no process in charge was killed: {error!r}")

    def _serve(self, sock):
        # When a stream fails here, its client must not get a clean close from this end.
        reset_on_close(sock)
        if len(head := sock.recv(_HEAD.size, socket.MSG_WAITALL)) == _HEAD.size:
            seed, up, down = _HEAD.unpack(head)
            sock.sendall(b"!")
            self._exchange(sock, seed + b"down", down, seed + b"up", up)
            reset_on_close(sock, False)

    def _exchange(self, sock, our_seed, ours, their_seed, theirs):
        """Each side half-closes when it has sent all, and reads late, so that the relay holds bytes."""
        failures = []

        def send():
            try:
                sock.sendall(hashlib.shake_128(our_seed).digest(ours))
                time.sleep(random.uniform(0, 3))
                sock.shutdown(socket.SHUT_WR)
            except OSError as error:
                failures.append(error)

        def has_failed():
            # The kernel reports a reset once, so if the sender got it, the reader sees a plain end.
            sender.join()
            return failures

        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        time.sleep(random.uniform(0, 4))
        try:
            expected = hashlib.shake_128(their_seed).digest(theirs)
            if self._check(sock, expected, "a stream", has_failed) and sock.recv(1):
                self.wrongs.append("a stream has more bytes than were sent")
        finally:
            sender.join()
        if failures:
            raise failures[0]

    def _check(self, sock, expected, what, has_failed=list):
        received = 0
        while received < len(expected):
            if not (chunk := sock.recv(min(len(expected) - received, 1 << 18))):
                if not has_failed():
                    self.wrongs.append(f"{what} was cleanly cut short at {received} of {len(expected)} bytes")
                return False
            if chunk != expected[received : received + len(chunk)]:
                self.wrongs.append(f"{what} is corrupt near byte {received}")
            received += len(chunk)
        self._count("bytes checked", received)
        return True


class Handovers:
    """``settle`` makes sure that all is on disk, as it must be before a kill if no change is to be lost."""

    def __init__(self, manager, witnesses, chance, settle, done):
        self.manager, self.service, self.witnesses = manager, manager.service, witnesses
        self.chance, self.settle, self.done = chance, settle, done
        self.count = self._starts_before = 0

    def one(self):
        pool = self.service.settings["pools"]["api"]
        if pool.get("policy") == "nonsense":
            assert self._successor().wait(60) == 1
            self.done["successors with bad settings"] += 1
            pool["policy"] = "spread"
        self._starts_before = self._starts()
        by_systemd = self.chance.random() < 0.3
        side = self.chance.choice([None, None, "old", "new"])
        trap = self._choose_trap(side, by_systemd) if side else None
        # Killed before it takes charge, a successor must cost nothing.
        may_reset = trap and (
            by_systemd or side == "old" or (trap["step"], trap["after"]) in _STEPS_IN_CHARGE
        )
        if may_reset:
            self.settle()
            self.witnesses.kills += 1
        if trap:
            set_trap(self.service, side, **trap)
        self._restart() if by_systemd else self._take_over(hangs=trap and trap["signal"] == signal.SIGSTOP)
        self.service.wait_up()
        assert self.service.processes_running == 1
        if trap:
            with suppress(FileNotFoundError):
                (self.service.folder / "trap").unlink()
                trap = None
        self.witnesses.kills += bool(may_reset)
        fate = (
            f", the {side} process {'killed' if trap['signal'] == signal.SIGKILL else 'hung'}" if trap else ""
        )
        self.done[f"handovers by {'the descriptor store' if by_systemd else '--take-over'}{fate}"] += 1
        self.count += 1

    def _starts(self):
        return self.service.log.count("The dashboard is at")

    def _choose_trap(self, side, by_systemd):
        step = self.chance.choice(list((_STEPS_UNDER_SYSTEMD if by_systemd else STEPS)[side]))
        after = self.chance.random() < 0.5
        may_hang = side == "new" and not by_systemd and step in ("restore", "take charge") and not after
        return {
            "step": step,
            "after": after,
            "skip": self.chance.randrange(2 if by_systemd else 7) if "descriptors" in step else 0,
            "signal": signal.SIGSTOP if may_hang and self.chance.random() < 0.7 else signal.SIGKILL,
        }

    def _successor(self):
        return self.service.launch_successor(runner=RUNNER, env=self.manager.environment)

    def _take_over(self, hangs):
        service, old, given_up = self.service, self.service.process, self.service.log.count("carries on")
        new = self._successor()
        if hangs:
            service.wait(lambda: service.log.count("carries on") > given_up, timeout=60)
            time.sleep(2)
            new.send_signal(signal.SIGCONT)
        service.wait(lambda: old.poll() is not None or new.poll() is not None, timeout=60)
        if old.poll() is None:
            service.wait(lambda: old.poll() is not None or service.log.count("carries on") > given_up)
        if old.poll() is not None:
            service.process = new
            self._start_again_if_dead()

    def _restart(self):
        self.manager.end_for_restart()
        self.manager.launch()
        self._start_again_if_dead()

    def _start_again_if_dead(self):
        def is_up_or_dead():
            return self.service.process.poll() is not None or self._starts() > self._starts_before

        self.service.wait(is_up_or_dead, timeout=60)
        if self.service.process.poll() is not None:
            self.manager.launch()
