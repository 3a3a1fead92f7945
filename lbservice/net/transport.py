"""A Twisted transport for a socket that is connected already."""

from typing import Any

from twisted.internet import main, tcp

from lbservice.base.clock import Reactor
from lbservice.net.sockets import Socket


class SocketTransport(tcp.Connection):
    """Takes over the socket itself, and remembers the error that ended it.

    ``adoptStreamConnection`` needs a spare descriptor, and stock transports report every error alike, so
    that a dead peer could not be told from a reset.
    """

    error: OSError | None = None

    def __init__(self, sock: Socket, protocol: Any, reactor: Reactor) -> None:
        super().__init__(sock, protocol, reactor)  # type: ignore[arg-type]
        self.connected = 1
        self.logstr = "lbservice"
        reactor.addReader(self)
        protocol.makeConnection(self)

    def doRead(self) -> Any:
        try:
            data = self.socket.recv(self.bufferSize)
        except BlockingIOError:
            return None
        except OSError as error:
            self.error = error
            return main.CONNECTION_LOST
        if not data:
            return main.CONNECTION_DONE
        self.protocol.dataReceived(data)  # type: ignore[misc,call-arg]
        return None

    def writeSomeData(self, data: bytes) -> Any:
        try:
            return self.socket.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self.error = error
            return main.CONNECTION_LOST
