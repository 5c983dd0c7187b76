"""The peer tier: the slots, or the local tier, of another node's agent, over TCP."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Literal

from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.tier import Reader, Scratch, Unreachable
from mithril_ckpt.wire.channel import Channel, ProtocolError
from mithril_ckpt.wire.messages import (
    Bytes,
    Done,
    Failure,
    Holdings,
    ManifestBytes,
    Open,
    Opened,
    Push,
    Read,
    ReadManifest,
    Ready,
    Survey,
    Surveyed,
)

# Small enough that received bytes are still in a cache when they are verified.
WINDOW_BYTES = 4 << 20
_IDLE_CONNECTIONS = 24
_PUSH_STRIDE_BYTES = 16 << 20
_LONGEST_PAUSE_S = 3600.0  # However low the rate: `sleep` overflows.


@contextmanager
def talking_to(where: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise  # The agent's own answer. Its `Timeout` is an OSError too, but the connection is sound.
    except OSError as error:
        raise Unreachable(
            f"cannot reach {where}: {error}. Check that node, and the network to it", transient=True
        ) from None


def ask_holdings(connect: Callable[[], Channel], request: Survey, where: str) -> Holdings:
    with talking_to(where), closing(connect()) as channel:
        return channel.call(request, Surveyed).holdings


class IdleConnections:
    """Those between two reads. Each costs its agent a thread, and one rank may read thousands of pieces."""

    def __init__(self) -> None:
        self._idle: dict[Channel, object] = {}  # With the piece that is open on it. Oldest first.
        self._lock = threading.Lock()

    def take(self, piece: object) -> Channel | None:
        with self._lock:
            channel = next((channel for channel, open_ in self._idle.items() if open_ is piece), None)
            if channel:
                del self._idle[channel]
        return channel

    def give(self, piece: object, channel: Channel) -> None:
        with self._lock:
            self._idle[channel] = piece
            if len(self._idle) > _IDLE_CONNECTIONS:
                oldest = next(iter(self._idle))
                del self._idle[oldest]
                oldest.close()


class AgentTier:
    lanes = min(4, max(2, len(os.sched_getaffinity(0))))  # More than the cores only contend for the GIL.

    def __init__(
        self,
        node: str,
        connect: Callable[[], Channel],
        tier: Literal["memory", "local"],
        idle: IdleConnections | None = None,
    ) -> None:
        self.where = f"the {'memory' if tier == 'memory' else 'local tier'} of node {node}"
        self._connect, self._tier, self._idle = connect, tier, idle or IdleConnections()

    def holdings(self, run: str) -> Holdings:
        return ask_holdings(self._connect, Survey(run, self._tier), self.where)

    def open(self, receipt: Receipt) -> Reader:
        return _PeerPiece(self._connect, Open(receipt, self._tier), self.where, self._idle)


class _PeerPiece:
    """Connections are pooled, one per concurrent read; each holds a lease on the piece."""

    _scratch = Scratch()

    def __init__(
        self, connect: Callable[[], Channel], request: Open, where: str, idle: IdleConnections
    ) -> None:
        self._connect, self._request, self._where, self._idle = connect, request, where, idle
        with self._borrow():
            pass

    @contextmanager
    def _borrow(self) -> Iterator[Channel]:
        pooled = self._idle.take(self)
        with talking_to(self._where):
            channel = pooled or self._connect()
            try:
                if not pooled:
                    channel.call(self._request, Opened)
                yield channel
            except BaseException as error:
                channel.close()
                if isinstance(error, ConnectionError):
                    self.close()  # Whatever broke this one has likely broken the idle ones.
                raise
        self._idle.give(self, channel)

    def manifest(self) -> bytes:
        with self._borrow() as channel:
            return channel.call(ReadManifest(), ManifestBytes).data

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        block_bytes = self._request.receipt.geometry.block_bytes
        window_bytes = max(1, WINDOW_BYTES // block_bytes) * block_bytes
        last = None
        with self._borrow() as channel, channel.in_bulk(channel.socket.gettimeout()):
            channel.send(Read(start, stop))
            while start < stop:
                end = start + channel.expect(Bytes).count
                if end > stop or end % block_bytes:
                    raise ProtocolError("the agent sent bytes that were not asked for")
                while start < end:
                    window = self._scratch.take(window_bytes)[: end - start]
                    channel.receive_into(window)
                    start += len(window)
                    if start < stop:
                        yield window
                    else:
                        last = window
        # After the connection is back in the pool, since a caller may stop at the last window.
        if last is not None:
            yield last

    def close(self) -> None:
        while channel := self._idle.take(self):
            channel.close()


class Pacer:
    """Holds the threads that share it to a total rate."""

    def __init__(self, bytes_per_s: float | None) -> None:
        self._bytes_per_s = bytes_per_s
        self._free_at = 0.0
        self._lock = threading.Lock()
        self.stride_bytes = int(min(_PUSH_STRIDE_BYTES, max(4096, (bytes_per_s or float("inf")) / 20)))

    def spend(self, nbytes: int) -> None:
        if self._bytes_per_s:
            with self._lock:
                now = time.monotonic()
                self._free_at = max(self._free_at, now) + nbytes / self._bytes_per_s
                delay_s = self._free_at - now
            time.sleep(min(delay_s, _LONGEST_PAUSE_S))


def push(
    channel: Channel, offer: Push, slot_descriptor: int, pacer: Pacer, progress: Callable[[], None]
) -> None:
    """Copy a slot to a peer. The kernel sends from the slot's pages, so hold its lease until the return."""
    channel.send(offer)
    answer = channel.receive()
    if isinstance(answer, Failure):
        raise answer.error()
    if isinstance(answer, Ready):
        image_bytes = offer.receipt.geometry.image_bytes
        for start in range(0, image_bytes, pacer.stride_bytes):
            stop = min(image_bytes, start + pacer.stride_bytes)
            pacer.spend(stop - start)
            channel.send_file(slot_descriptor, start, stop)
            progress()
        channel.expect(Done)
    elif not isinstance(answer, Done):
        raise ProtocolError(f"unexpected {type(answer).__name__}")
