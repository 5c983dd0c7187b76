"""Serves all of the coordinator's links on one thread, which never waits for any one node."""

import selectors
import socket
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

from mithril_ckpt.agent.system import start_thread
from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Done, Message, Report

_TURN_BYTES = 64 << 10  # From one node, before the next has its turn.


class Link(Protocol):
    def hear(self, report: Report) -> None: ...

    def news(self) -> Message | bool:
        """False for none, and True to end."""

    def close(self) -> None: ...


class _Connection(Channel):
    """Sends to and receives from buffers, which `flush` and `fill` exchange with the socket."""

    def __init__(self, sock: socket.socket, link: Link) -> None:
        super().__init__(sock)
        sock.setblocking(False)
        self.is_local = False  # No descriptors come along.
        self.link = link
        self.unsent, self._unread = bytearray(), bytearray()
        self._taken = 0

    def send_raw(self, data: memoryview) -> None:
        self.unsent += data

    def receive_raw(self, target: memoryview, poll_s: float | None = None) -> None:
        if (stop := self._taken + len(target)) > len(self._unread):
            raise BlockingIOError
        target[:], self._taken = self._unread[self._taken : stop], stop

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:  # Its last reports may still be unread, so it ends in `fill`.
            self.unsent.clear()
            self.interrupt()

    def fill(self) -> None:
        with suppress(BlockingIOError):
            if not (data := self.socket.recv(_TURN_BYTES)):
                raise ConnectionResetError("the connection was closed")
            self._unread += data

    def next_report(self) -> Report | None:
        """None until all of it has arrived."""
        self._taken = 0
        with suppress(BlockingIOError):
            report = self.expect(Report)
            del self._unread[: self._taken]
            return report
        return None


class LinkServer:
    """Its thread owns the connections. Any other may call `adopt` and `wake`.

    A link is asked for news only once its socket has taken the last. So a node that has stopped reading costs
    one message's memory, and hears all that it missed in the next.
    """

    def __init__(self) -> None:
        self._adopted: SimpleQueue[_Connection] = SimpleQueue()
        self._connections: set[_Connection] = set()
        self._has_news = False
        self._bell, self._rung = socket.socketpair()
        self._bell.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._rung, selectors.EVENT_READ)
        start_thread("links", self._run)

    def adopt(self, channel: Channel, link: Link) -> None:
        """Answer its `Follow`, and serve it from then on. The caller may only close `channel` after this."""
        self._adopted.put(_Connection(channel.socket.dup(), link))
        self._ring()

    def wake(self) -> None:
        """There may be news for every link."""
        self._has_news = True
        self._ring()

    def _ring(self) -> None:
        with suppress(BlockingIOError):
            self._bell.send(b"!")

    def _run(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.data:
                    self._hear(key.data)
                else:
                    self._rung.recv(_TURN_BYTES)
            if self._has_news:
                self._has_news = False
                for connection in self._connections:
                    self._tell(connection)
            while not self._adopted.empty():
                self._connections.add(connection := self._adopted.get())
                self._selector.register(connection.socket, selectors.EVENT_READ, connection)
                connection.send(Done())
                self._tell(connection)

    def _hear(self, connection: _Connection) -> None:
        try:
            connection.fill()
            while report := connection.next_report():
                connection.link.hear(report)
        except (OSError, CheckpointError):
            self._selector.unregister(connection.socket)
            self._connections.remove(connection)
            connection.link.close()
            return connection.close()
        self._tell(connection)

    def _tell(self, connection: _Connection) -> None:
        connection.flush()
        while not connection.unsent and (news := connection.link.news()):
            if news is True:
                connection.interrupt()
                break
            connection.send(news)
            connection.flush()
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if connection.unsent else 0)
        self._selector.modify(connection.socket, events, connection)
