"""Gives httpx the TLS of the service's checks, which accepts the servers that kubectl accepts.

Python's ``ssl`` has no hook for that. It refuses a CA that was renewed with the same key, and takes one name.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from OpenSSL import SSL

from lbservice.net.tls import ClientTls, Handshake

T = TypeVar("T")

_CHUNK = 65536


class HelloUnanswered(TimeoutError):
    """Nothing else was sent. The next connection to that server has a small hello."""


class TlsContext:
    """As much of ``ssl.SSLContext`` as httpx uses. With no ``names``, a server must prove the one dialled."""

    def __init__(self, tls: ClientTls, names: Sequence[str] = (), other_names: Sequence[str] = ()) -> None:
        self._tls = tls
        self._names = names
        self._other_names = other_names
        # Those that let a hello go unanswered. The path may drop one with post-quantum key shares.
        self._silent: set[str] = set()

    def set_alpn_protocols(self, protocols: object) -> None:
        """Servers speak HTTP/1.1 without being asked."""

    def wrap_socket(self, sock: Any, server_hostname: str) -> "_TlsSocket":
        is_small = server_hostname in self._silent
        handshake = Handshake(
            self._tls, self._names or [server_hostname], self._other_names, is_small=is_small
        )
        try:
            return _TlsSocket(sock, handshake)
        except OSError as error:
            self._silent.discard(server_hostname)
            if isinstance(error, TimeoutError) and not (is_small or handshake.is_answered):
                self._silent.add(server_hostname)
                raise HelloUnanswered("timed out in the TLS handshake") from None
            raise


class _TlsSocket:
    """Blocks as the socket below it does, which may itself be TLS to a proxy."""

    def __init__(self, sock: Any, handshake: Handshake) -> None:
        self._sock = sock
        self.settimeout, self.fileno, self.close = sock.settimeout, sock.fileno, sock.close
        self._handshake = handshake
        self._connection = handshake.clientConnectionForTLS(None)
        self._connection.set_connect_state()
        self._finish(self._connection.do_handshake)

    def send(self, data: bytes) -> int:
        return self._finish(lambda: self._connection.send(data))

    def sendall(self, data: bytes) -> None:
        self._finish(lambda: self._connection.sendall(data))

    def recv(self, most: int) -> bytes:
        with suppress(ConnectionAbortedError):
            return self._finish(lambda: self._connection.recv(most))
        return b""

    def _finish(self, step: Callable[[], T]) -> T:
        while True:
            try:
                result = step()
            except SSL.WantReadError:
                self._flush()
                if data := self._sock.recv(_CHUNK):
                    self._connection.bio_write(data)
                    continue
            except SSL.ZeroReturnError:
                pass
            except SSL.Error as error:
                raise OSError((self._handshake.refusal or self._handshake.fault_of(error)).detail) from None
            else:
                self._flush()
                return result
            raise ConnectionAbortedError("it closed the connection")

    def _flush(self) -> None:
        with suppress(SSL.WantReadError):
            while True:
                self._sock.sendall(self._connection.bio_read(_CHUNK))
