"""Bulk transfer: how the bytes of an image get from one node to another.

Messages on a channel say which bytes come next, and a `Carrier` moves them. To add another way, such as RDMA,
write a carrier and have `carrier_for` choose it.
"""

import os
import select
import socket
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol

from mithril_ckpt.wire.channel import Channel, ProtocolError

_STRIDE_BYTES = 16 << 20
_LONGEST_PAUSE_S = 3600.0  # However low the rate: `sleep` overflows.
_TIMEVAL = struct.Struct("@ll")


class Extent(NamedTuple):
    """Bytes `start` to `stop` of a buffer, or of the slot that a descriptor names."""

    source: memoryview | int
    start: int
    stop: int


class Carrier(Protocol):
    """Raises `OSError` when a transfer breaks, after which its channel is of no more use."""

    def send(self, extent: Extent) -> None:
        """A slot may be sent straight from its pages: keep it unchanged until the receiver has answered."""

    def receive(self, windows: Iterable[memoryview], timeout_s: float | None) -> Iterator[memoryview]:
        """Fill each window in turn, and yield it. The timeout counts time without progress."""


def carrier_for(channel: Channel) -> Carrier:
    return SocketCarrier(channel)


class SocketCarrier:
    """Raw bytes on the channel's own socket, between its frames."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._socket = channel, channel.socket

    def send(self, extent: Extent) -> None:
        source, start, stop = extent
        if isinstance(source, memoryview):
            return self._channel.send_raw(source[start:stop])
        while start < stop:
            try:
                sent = os.sendfile(self._socket.fileno(), source, start, stop - start)
            except BlockingIOError:
                self._channel.await_event(select.POLLOUT, self._socket.gettimeout())
                continue
            if not sent:
                raise ProtocolError("the slot is shorter than its image")
            start += sent

    def receive(self, windows: Iterable[memoryview], timeout_s: float | None) -> Iterator[memoryview]:
        # With the timeout left to the kernel, one call fills a whole window. With Python's own, each call
        # returns what has arrived, and takes the GIL again.
        before = self._socket.gettimeout()
        self._set_timeouts(kernel_s=max(timeout_s, 0.001) if timeout_s else 0, python_s=None)
        try:
            for window in windows:
                # Each signal starts the kernel's timeout again, and a profiler sends many. So poll too.
                self._channel.receive_raw(window, poll_s=timeout_s)
                yield window
        except BlockingIOError:
            raise TimeoutError("timed out") from None
        finally:
            with suppress(OSError):
                self._set_timeouts(kernel_s=0, python_s=before)

    def _set_timeouts(self, *, kernel_s: float, python_s: float | None) -> None:
        timeval = _TIMEVAL.pack(int(kernel_s), int(kernel_s % 1 * 1e6))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
        self._socket.settimeout(python_s)


class Pacer:
    """Holds the threads that share it to a total rate."""

    def __init__(self, bytes_per_s: float | None) -> None:
        self._bytes_per_s = bytes_per_s
        self._stride_bytes = int(min(_STRIDE_BYTES, max(4096, (bytes_per_s or float("inf")) / 20)))
        self._free_at = 0.0
        self._lock = threading.Lock()

    def paced(self, extents: Iterable[Extent]) -> Iterator[Extent]:
        """The same bytes in short strides, each when its turn has come."""
        for source, first, last in extents:
            for start in range(first, last, self._stride_bytes):
                stop = min(last, start + self._stride_bytes)
                self.take(stop - start)
                yield Extent(source, start, stop)

    def take(self, nbytes: int) -> None:
        """Wait for the turn of that many bytes."""
        if self._bytes_per_s:
            with self._lock:
                now = time.monotonic()
                self._free_at = max(self._free_at, now) + nbytes / self._bytes_per_s
                delay_s = self._free_at - now
            time.sleep(min(delay_s, _LONGEST_PAUSE_S))
