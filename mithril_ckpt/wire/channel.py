"""Versioned frames over a Unix or TCP socket, with descriptors and raw bytes between them."""

import hmac
import os
import resource
import secrets
import select
import socket
import struct
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, Union

import msgspec

from mithril_ckpt.errors import UnsupportedFormat
from mithril_ckpt.format.pieces import MAX_MANIFEST_BYTES
from mithril_ckpt.wire.messages import MAX_SLOTS, Failure, Message, Node, Proof

VERSION = 1
MAX_FRAME_BYTES = MAX_MANIFEST_BYTES + (1 << 20)
MAX_DESCRIPTORS = 2 * MAX_SLOTS  # Each step in a slot may have a base of its own.
HANDSHAKE_TIMEOUT_S = 10.0
_MAX_PROOF_BYTES = 256
_MAGIC = b"MTHR"
_HEADER = struct.Struct("<4sHI")
_ANY_MESSAGE: Any = Union[tuple(Message.__subclasses__())]  # noqa: UP007
_decoder = msgspec.msgpack.Decoder(_ANY_MESSAGE)

M = TypeVar("M", bound=Message)


class ProtocolError(ConnectionError):
    """The other end sent something that is not our protocol."""


def decode(body: bytes | bytearray) -> Message:
    try:
        message: Message = _decoder.decode(body)
    except Exception as error:
        raise ProtocolError(f"malformed message: {error}") from None
    return message


@contextmanager
def on_failure(undo: Callable[[], object]) -> Iterator[None]:
    """For a thing that is half set up, and that the caller gets only if the rest succeeds."""
    try:
        yield
    except BaseException:
        undo()
        raise


class Channel:
    """One thread may send while another receives. A broken connection raises `OSError`."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.is_local = sock.family == socket.AF_UNIX
        self._descriptors: list[int] = []
        if not self.is_local:
            _tune(sock)
        _open.add(self)

    @classmethod
    def dial(cls, node: Node, secret: str, timeout_s: float) -> "Channel":
        """Connect to an agent. Each side proves the secret without sending it."""
        patience_s = min(timeout_s, HANDSHAKE_TIMEOUT_S)
        try:
            channel = cls(socket.create_connection((node.host, node.port), patience_s))
        except UnicodeError:
            raise ConnectionError(f"{node.host!r} is not a host name") from None
        with on_failure(channel.close):
            theirs, ours = channel.expect(Proof, _MAX_PROOF_BYTES).nonce, secrets.token_bytes(16)
            channel.send(Proof(ours, _mac(secret, b"dial", theirs, ours)))
            answer = channel.expect(Proof, _MAX_PROOF_BYTES).mac
            if not hmac.compare_digest(answer, _mac(secret, b"admit", theirs, ours)):
                raise ProtocolError(f"the listener on node {node.name} is not an agent of this run")
        channel.socket.settimeout(timeout_s)
        return channel

    def admit(self, known_secrets: Iterable[str]) -> None:
        """The listening side of `dial`."""
        self.socket.settimeout(HANDSHAKE_TIMEOUT_S)
        ours = secrets.token_bytes(16)
        self.send(Proof(ours))
        proof = self.receive(_MAX_PROOF_BYTES)
        if isinstance(proof, Proof):
            for secret in known_secrets:
                if hmac.compare_digest(proof.mac, _mac(secret, b"dial", ours, proof.nonce)):
                    self.send(Proof(mac=_mac(secret, b"admit", ours, proof.nonce)))
                    self.socket.settimeout(None)
                    return
        raise ProtocolError("the caller does not know this run's secret")

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        body = msgspec.msgpack.encode(message)
        frame = memoryview(_HEADER.pack(_MAGIC, VERSION, len(body)) + body)
        if descriptors:
            frame = frame[socket.send_fds(self.socket, [frame], descriptors, socket.MSG_NOSIGNAL) :]
        self.send_raw(frame)

    def send_raw(self, data: memoryview) -> None:
        # Not sendall: its timeout covers the whole transfer, and ours counts time without progress.
        while data:
            data = data[self.socket.send(data, socket.MSG_NOSIGNAL) :]

    def receive(self, max_bytes: int = MAX_FRAME_BYTES) -> Message:
        header = bytearray(_HEADER.size)
        got = 0
        if self.is_local:
            self._drop_descriptors()
            data, self._descriptors, _, _ = socket.recv_fds(self.socket, len(header), MAX_DESCRIPTORS)
            for descriptor in self._descriptors:
                os.set_inheritable(descriptor, False)
            got = len(data)
            header[:got] = data
        self.receive_raw(memoryview(header)[got:])
        magic, version, length = _HEADER.unpack(header)
        if magic != _MAGIC or length > max_bytes:
            raise ProtocolError("malformed frame")
        if version != VERSION:
            raise UnsupportedFormat(
                f"the other process speaks protocol version {version}, this one {VERSION}. Install one "
                "release on every node, and send SIGTERM to agents of the other (see `mithril agents`)."
            )
        body = bytearray()
        while len(body) < length:  # Grown as bytes arrive, so a false length reserves nothing.
            part = bytearray(min(length - len(body), 1 << 22))
            self.receive_raw(memoryview(part))
            body += part
        return decode(body)

    def receive_raw(self, target: memoryview, poll_s: float | None = None) -> None:
        """Fill `target`. `poll_s` is a timeout for a socket that has none of Python's."""
        while target:
            if poll_s:
                self.await_event(select.POLLIN, poll_s)
            count = self.socket.recv_into(target, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionResetError("the connection was closed")
            target = target[count:]

    def expect(self, kind: type[M], max_bytes: int = MAX_FRAME_BYTES) -> M:
        """The next message, which must be of this kind. A `Failure` is raised as its error."""
        message = self.receive(max_bytes)
        if isinstance(message, kind):
            return message
        if isinstance(message, Failure):
            raise message.error()
        raise ProtocolError(f"expected {kind.__name__}, got {type(message).__name__}")

    def call(self, message: Message, kind: type[M]) -> M:
        self.send(message)
        return self.expect(kind)

    def take_descriptors(self) -> Iterator[int]:
        """Those that came with the last message. The caller owns each that it takes; the rest get closed."""
        while self._descriptors:
            yield self._descriptors.pop(0)

    def readable(self, timeout_s: float | None = 0) -> bool:
        return self._poll(select.POLLIN, timeout_s)

    def has_hung_up(self) -> bool:
        """Whether the other end will send no more. What it has sent may still be unread."""
        return self._poll(select.POLLRDHUP, 0)

    def await_event(self, event: int, timeout_s: float | None) -> None:
        if not self._poll(event, timeout_s):
            raise TimeoutError("timed out")

    def interrupt(self) -> None:
        """Make calls that are blocked in other threads fail."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._drop_descriptors()
        self.socket.close()

    def _poll(self, events: int, timeout_s: float | None) -> bool:
        poller = select.poll()
        poller.register(self.socket, events)
        return bool(poller.poll(None if timeout_s is None else timeout_s * 1000))

    def _drop_descriptors(self) -> None:
        for descriptor in self.take_descriptors():
            os.close(descriptor)


def read_token(secret: str) -> str:
    """What readers from outside a job prove. The job's secret cannot be worked out from it."""
    return _mac(secret, b"read").hex()


def _mac(secret: str, role: bytes, *nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + b"".join(nonces), "sha256")


def _tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A vanished node sends no reset; without keep-alive its leases would last for ever.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def _close_in_child() -> None:
    # A data-loader worker that kept these open would hide its trainer's death from the agent.
    for channel in list(_open):
        channel.close()


_open: "weakref.WeakSet[Channel]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_child)


def raise_descriptor_limit() -> None:
    """From the usual 1,024 to the hard limit, for a connection from every rank. Children inherit it."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
