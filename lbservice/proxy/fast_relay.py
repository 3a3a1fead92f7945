"""The Linux relay: an epoll set of its own, which the reactor watches as one descriptor.

Bytes are written as soon as they are read. What the receiver does not take waits with the sender's end,
which is not read again until that is gone, so a stream holds one read at most. A stream that fills its
reads moves to splice. An event costs one read and one write, so no stream can keep the others waiting.

An event is only a hint, for it may belong to an earlier user of the descriptor's number. What happens to a
stream is decided by the results of calls on its own sockets.
"""

import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from lbservice.base.clock import Reactor
from lbservice.net.poller import Watch
from lbservice.net.sockets import USUAL_UNSENT, Socket, disconnect, limit_unsent, peek, reset, reset_on_close
from lbservice.proxy.bugs import log_bug
from lbservice.proxy.bulk import MOST_UNSENT, PIPE_SIZE, Pipe, most_unsent_after, room_in
from lbservice.proxy.fast_end import READING, End
from lbservice.proxy.relay import CATCHING_UP, NO_BYTES, Ending, EndState, Flow, Stream, StreamOwner

CHUNK = 64 * 1024
_SMALLEST_SPLICE = CHUNK // 4
_BATCH = 128
# Ending a connection costs ten times a read. While more are ready than fit in a batch, the endings past these
# wait for their next turn, so that thousands of clients that leave at once hold nobody up.
_ENDINGS_PER_BATCH = 24
# A turn of the reactor costs more than a small request does, so while there is traffic we stay here: for a
# slice at most, and no longer than the linger once it pauses. A linger shorter than the kernel's tick has the
# timer hardware reprogrammed at every wait, which cost one connection a quarter of its rate on a VM.
_SLICE = 0.005
_LINGER = 0.005

_READABLE, _FINISHING, _OUT = select.EPOLLIN, select.EPOLLRDHUP, select.EPOLLOUT
_BROKEN = select.EPOLLERR | select.EPOLLHUP
# Epoll reports a hang-up whatever is asked for. An end that waits for nothing must hear of it only once.
_NOTHING = select.EPOLLET
_SHUT_WR, _MORE = int(socket.SHUT_WR), int(socket.MSG_MORE)
_FINISHED, _SERVER_FINISHED = Ending.FINISHED, Ending.SERVER_FINISHED


def _with_few_endings(events: list[tuple[int, int]]) -> list[tuple[int, int]]:
    endings = [event for event in events if event[1] & _FINISHING]
    if len(endings) <= _ENDINGS_PER_BATCH:
        return events
    return [event for event in events if not event[1] & _FINISHING] + endings[:_ENDINGS_PER_BATCH]


class FastRelay:
    """Also a ``Poller``, so that accepts and dials are served from the same loop."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._epoll = select.epoll()
        self._ends: dict[int, End] = {}
        # Those that are being read, with no splice and nothing to catch up: all the inner loop handles.
        self._plain: dict[int, End] = {}
        self._watchers: dict[int, Callable[[], None]] = {}
        self.guarded: set[int] = set()
        self._pipe = Pipe()
        # Bound once, since every end keeps it.
        self._close = self.close
        self._watch = Watch(self._epoll.fileno(), self._run)
        reactor.addReader(self._watch)

    def stop(self) -> None:
        self._reactor.removeReader(self._watch)
        self._pipe.close()
        self._epoll.close()

    def watch(self, fd: int, ready: Callable[[], None], *, writable: bool) -> None:
        self._epoll.register(fd, _OUT if writable else READING)
        self._watchers[fd] = ready

    def unwatch(self, fd: int, for_relay: bool = False) -> None:
        if not for_relay:
            del self._watchers[fd]
            self._epoll.unregister(fd)

    def join(
        self,
        client: Socket,
        server: Socket,
        from_client: Flow,
        from_server: Flow,
        owner: StreamOwner,
        sent: int = 0,
    ) -> End:
        now = monotonic()
        near, far = (
            End(self._close, client, from_client, True, now),
            End(self._close, server, from_server, False, now),
        )
        near_watcher, far_watcher = self._watchers.pop(near.fd, None), self._watchers.pop(far.fd, None)
        if near_watcher is None:
            self._epoll.register(near.fd, READING)
        if far_watcher is None:
            self._epoll.register(far.fd, READING)
        near.peer, far.peer, near.owner, near.received = far, near, owner, sent
        self._ends[near.fd] = self._plain[near.fd] = near
        self._ends[far.fd] = self._plain[far.fd] = far
        return near

    def export(self, stream: Stream) -> tuple[EndState, EndState]:
        assert isinstance(stream, End)
        return self._export(stream), self._export(stream.peer)

    def _export(self, end: End) -> EndState:
        return EndState(
            end.fd, end.received, end.last, end.at_eof, end.held or NO_BYTES, end.held is not None
        )

    def resume(
        self,
        client: tuple[Socket, Flow, EndState],
        server: tuple[Socket, Flow, EndState],
        owner: StreamOwner,
    ) -> End:
        """All traffic waits while this runs for every stream, so each socket costs one call to epoll."""
        near, far = self._resume_end(*client, True), self._resume_end(*server, False)
        near.peer, far.peer, near.owner = far, near, owner
        for end in (near, far):
            if end.peer.held is not None:
                end.interest |= _OUT
            self._epoll.register(end.fd, end.interest or _NOTHING)
        return near

    def _resume_end(self, sock: Socket, flow: Flow, state: EndState, is_client: bool) -> End:
        end = End(self._close, sock, flow, is_client, state.last_active)
        self._ends[end.fd] = end
        end.received, end.at_eof = state.received, state.at_eof
        # It may be stalled, and a plain read would take bytes that there is no room for.
        end.bulk = end.received >= _SMALLEST_SPLICE
        if state.unsent or state.is_held_back:
            end.held, end.interest = state.unsent, 0
        elif end.at_eof:
            end.interest = 0
        elif not end.bulk:
            self._plain[end.fd] = end
        return end

    def _run(self) -> None:
        if self._epoll.closed:
            return
        # An exception that reached the reactor would unregister the whole set.
        try:
            self._serve()
        except Exception:
            log_bug()

    def _serve(self) -> None:
        poll, find_plain = self._epoll.poll, self._plain.get
        events, ready = poll(0, _BATCH), None
        now = monotonic()
        # The reactor has work of its own if a timer is due.
        leave_at = now if self._reactor.timeout() == 0 else now + _SLICE
        while events:
            if len(events) == _BATCH:
                events = _with_few_endings(events)
            for fd, flags in events:
                try:
                    end = find_plain(fd)
                    if end is None or flags != _READABLE:
                        if end is not None and flags & _FINISHING and end.interest == READING:
                            # The usual end of a stream, with nothing waiting to be written to it.
                            self._copy(end, now, may_be_last=True)
                        elif end := self._ends.get(fd):
                            self._attend(end, flags, now, len(events))
                        elif ready := self._watchers.get(fd):
                            ready()
                        continue
                    # This is _copy, written out: a call for each read costs several percent.
                    try:
                        data = end.sock.recv(CHUNK)
                    except OSError as error:
                        self._fail(end, error)
                        continue
                    size = len(data)
                    if not size:
                        self._pass_eof(end, now)
                        continue
                    flow = end.flow
                    end.received += size
                    flow.bytes += size
                    end.last = flow.last = now
                    try:
                        sent = end.peer.sock.send(data)
                    except BlockingIOError:
                        sent = 0
                    except OSError as error:
                        self._fail(end.peer, error)
                        continue
                    if sent != size or size == CHUNK:
                        self._after_write(end, data, sent)
                except Exception:
                    self._contain_bug(fd, ready)
            if now >= leave_at:
                return
            events = poll(_LINGER, _BATCH)
            now = monotonic()

    def _contain_bug(self, fd: int, watcher: Callable[[], None] | None) -> None:
        """Epoll would offer this descriptor first again, and again."""
        self._pipe.empty()
        log_bug()
        with suppress(Exception):
            if end := self._ends.get(fd):
                self.close(end, Ending.BUG)
            elif watcher is not None and self._watchers.get(fd) is watcher:
                # Its owner hears no more, and so ends by its timeout.
                self._watchers[fd] = lambda: None
                self._epoll.modify(fd, _NOTHING)

    def _attend(self, end: End, flags: int, now: float, crowd: int) -> None:
        if flags & _OUT or (flags & _BROKEN and end.interest & _OUT):
            end.peer.caught_up_at = now + CATCHING_UP
            self._flush(end.peer, now)
        if end.fd < 0:
            return
        if end.interest & READING:
            if not flags & (READING | _BROKEN):
                return
            if end.bulk:
                # Bulk streams share a round, so that a small request never waits for many megabytes.
                self._splice(end, max(min(2 * PIPE_SIZE // crowd, PIPE_SIZE), CHUNK), now)
            else:
                self._copy(end, now, may_be_last=flags & _FINISHING != 0)
        elif flags & _BROKEN and (code := end.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
            self._fail(end, OSError(code, os.strerror(code)))

    def _copy(self, end: End, now: float, may_be_last: bool = False) -> None:
        """Last bytes go on in one packet with their FIN, which saves a tenth of a short connection."""
        try:
            data = end.sock.recv(CHUNK)
        except OSError as error:
            self._fail(end, error)
            return
        if not data:
            self._pass_eof(end, now)
            return
        self._count(end, len(data), now)
        following = peek(end.sock) if may_be_last else None
        try:
            sent = end.peer.sock.send(data, _MORE if following == b"" else 0)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self._fail(end.peer, error)
            return
        if isinstance(following, OSError):
            self._fail(end, following)
        elif following == b"" and sent == len(data):
            self._pass_eof(end, now)
        else:
            self._after_write(end, data, sent)

    def _after_write(self, end: End, data: bytes, sent: int) -> None:
        end.bulk = len(data) == CHUNK
        if sent < len(data):
            self._hold(end, memoryview(data)[sent:])
        else:
            self._update(end)

    def _hold(self, source: End, rest: memoryview) -> None:
        """For what the peer did not take. The kernel gets it if it can, where it costs a handover nothing."""
        peer, source.held = source.peer, rest
        limit_unsent(peer.sock, MOST_UNSENT + PIPE_SIZE)
        self._flush(source, source.last)
        if source.fd >= 0:
            limit_unsent(peer.sock, peer.most_unsent or USUAL_UNSENT)
            # A copy, since the view would keep the whole read alive.
            source.held = memoryview(bytes(source.held)) if source.held else NO_BYTES
            self._update(source)

    def _splice(self, end: End, share: int, now: float) -> None:
        peer, most_unsent = end.peer, most_unsent_after(end.received)
        if peer.most_unsent != most_unsent:
            peer.most_unsent = most_unsent
            limit_unsent(peer.sock, most_unsent)
        if (room := room_in(peer.sock, most_unsent)) <= 0:
            end.held = NO_BYTES
            self._update(end)
            return
        try:
            size, rest, problem = self._pipe.move(end.fd, peer.fd, min(share, max(room, _SMALLEST_SPLICE)))
        except OSError as error:
            self._fail(end, error)
            return
        if not size:
            # The end of the stream, urgent data, or a sandbox without splice. A read knows which.
            self._copy(end, now)
            return
        self._count(end, size, now)
        end.bulk = size >= _SMALLEST_SPLICE
        if problem is not None and not isinstance(problem, BlockingIOError):
            self._fail(peer, problem)
        elif rest:
            self._hold(end, memoryview(rest))
        elif size >= room or not end.bulk:
            end.held = NO_BYTES if size >= room else None
            self._update(end)

    @staticmethod
    def _count(end: End, size: int, now: float) -> None:
        end.received += size
        end.flow.bytes += size
        end.last = now
        if now >= end.caught_up_at:
            end.flow.last, end.caught_up_at = now, 0.0

    def _flush(self, source: End, now: float) -> None:
        """Write what was read from this end."""
        try:
            held = source.held
            source.held = (held and held[os.write(source.peer.fd, held) :]) or None
            source.last = now
        except OSError as error:
            self._fail(source.peer, error)
        if source.fd >= 0:
            self._update(source)

    def _update(self, source: End) -> None:
        """Wait for what this end's direction needs next: more to read, or room to write."""
        waiting = source.held is not None
        reading = not (waiting or source.at_eof)
        if reading and not (source.bulk or source.caught_up_at):
            self._plain[source.fd] = source
        else:
            self._plain.pop(source.fd, None)
        self._want(source, READING, reading)
        self._want(source.peer, _OUT, waiting)

    def _want(self, end: End, event: int, wanted: bool) -> None:
        if bool(end.interest & event) != wanted:
            end.interest ^= event
            self._epoll.modify(end.fd, end.interest or _NOTHING)

    def _pass_eof(self, end: End, now: float) -> None:
        peer = end.peer
        if peer.at_eof:
            self.close(end, _SERVER_FINISHED if end.is_client else _FINISHED)
            return
        if not peer.received:
            self._note_unanswered(end)
        end.at_eof, end.last = True, now
        self._plain.pop(end.fd, None)
        try:
            peer.sock.shutdown(_SHUT_WR)
        except OSError as error:
            self._fail(peer, error)
        else:
            self._want(end, READING, False)

    def _fail(self, end: End, error: OSError) -> None:
        if isinstance(error, BlockingIOError):
            return
        if not (end.peer.received or end.at_eof or end.peer.at_eof):
            self._note_unanswered(end)
        if end.interest & READING:
            # Pass on what it said before its reset, as far as the other side takes it at once.
            with suppress(OSError):
                data = os.read(end.fd, CHUNK)
                self._count(end, os.write(end.peer.fd, data), end.last)
        self.close(end, Ending.of(error, end.is_client))

    @staticmethod
    def _note_unanswered(end: End) -> None:
        if end.is_client and end.received and end.owner is not None:
            end.owner.left_unanswered(end.last)

    def _end_guarded(self, end: End, cleanly: bool) -> None:
        self.guarded.remove(end.fd)
        # Epoll forgets a socket only when its last holder closes it.
        self._epoll.unregister(end.fd)
        if cleanly:
            reset_on_close(end.sock, False)
            with suppress(OSError):
                end.sock.shutdown(_SHUT_WR)
        else:
            disconnect(end.sock)

    def close(self, end: End, ending: Ending | None) -> None:
        cleanly = ending is _FINISHED or ending is _SERVER_FINISHED
        for side in (end, end.peer):
            del self._ends[side.fd]
            self._plain.pop(side.fd, None)
            if side.fd in self.guarded:
                self._end_guarded(side, cleanly)
            side.fd, side.held = -1, None
            if cleanly:
                side.sock.close()
            else:
                reset(side.sock)
        near = end if end.is_client else end.peer
        owner, near.owner = near.owner, None
        # With no cycle left, the stream is freed at once instead of by the collector.
        del near.peer.peer
        if owner is not None and ending is not None:
            owner.ended(ending)
