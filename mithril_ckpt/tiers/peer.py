"""The peer tier, and any other that another node's agent serves over TCP."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal

from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers.landing import LEAST_STRIPE_BYTES, PUSH_TIMEOUT_S
from mithril_ckpt.tiers.tier import Reader, Scratch, Tier, Unreachable, extents, reading, window_bytes
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.bulk import Pacer, carrier_for
from mithril_ckpt.wire.channel import Channel, ProtocolError, on_failure

# Small enough that received bytes are still in a cache when they are verified.
_WINDOW_BYTES = 4 << 20
_IDLE_CONNECTIONS = 24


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


class IdleConnections:
    """A bounded pool: each connection costs its agent a thread, and a rank may read thousands of pieces."""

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
    """Reads the slots or the local tier of a node through its agent. Any thread may use it.

    A `guest` is outside the job. It changes nothing in the agent, which may reuse a slot while it reads.
    """

    # More than the cores only contend for the GIL.
    read_threads = min(4, max(2, len(os.sched_getaffinity(0))))

    def __init__(
        self,
        node: str,
        connect: Callable[[], Channel],
        tier: Literal["memory", "local"],
        idle: IdleConnections | None = None,
        *,
        by_agent: bool = False,
        guest: bool = False,
    ) -> None:
        self._by_agent, self._guest = by_agent or guest, guest
        self.where = f"the {'memory' if tier == 'memory' else 'local tier'} of node {node}"
        self._connect, self._tier, self._idle = connect, tier, idle or IdleConnections()

    def holdings(self, run: str) -> m.Holdings:
        with talking_to(self.where), on_failure((channel := self._connect()).close):
            holdings = channel.call(m.Survey(run, self._tier, self._by_agent), m.Surveyed).holdings
        self._let_go(channel)
        return holdings

    def open(self, receipt: Receipt) -> Reader:
        request = m.Open(receipt, self._tier, self._guest)
        return _AgentReader(self._connect, request, self.where, self._idle, self._let_go)

    def _let_go(self, channel: Channel) -> None:
        """Of a connection that is between requests."""
        channel.close()


class NeighbourTier(AgentTier):
    """Another node's slots, for an agent that reads them at every step: connections last until `close`."""

    def __init__(self, node: m.Node, secret: str) -> None:
        super().__init__(node.name, self._reconnect, "memory", by_agent=True)
        self._dial = partial(Channel.dial, node, secret, PUSH_TIMEOUT_S)
        self._spare: deque[Channel] = deque()

    def close(self) -> None:
        while self._spare:
            self._spare.pop().close()

    def _reconnect(self) -> Channel:
        with suppress(IndexError):
            while (channel := self._spare.pop()).readable():  # Its agent has gone.
                channel.close()
            return channel
        return self._dial()

    def _let_go(self, channel: Channel) -> None:
        with suppress(OSError), on_failure(channel.close):
            channel.send(m.Release())
            self._spare.append(channel)


class PeerTier(AgentTier, Tier):
    """Another node's slots. One thread at a time may write; its `connections` stay open until `close`.

    A `repair` copy replaces one that was lost with a node, and needs no running job on the peer. It brings
    along the tiers that its step is `scheduled` for.
    """

    def __init__(
        self,
        node: str,
        connect: Callable[[], Channel],
        pacer: Pacer,
        *,
        repair: bool = False,
        scheduled: m.Tiers = frozenset(),
        connections: int = 1,
    ) -> None:
        super().__init__(node, connect, "memory")
        self._agent_name, self._pacer, self._repair = f"the agent of node {node}", pacer, repair
        self._scheduled, self._connections = scheduled, connections
        self._writing: Channel | None = None
        self._striping: list[Channel] = []  # The others, once an image has been large enough for them.

    def connect(self) -> Channel:
        """`put` does this too. Call it first so as not to hold a source's slot while a dead node is tried."""
        with talking_to(self._agent_name):
            self._writing = self._writing or self._connect()
        return self._writing

    def has_hung_up(self) -> bool:
        return bool(self._writing and self._writing.readable())

    def put(
        self, receipt: Receipt, source: Reader, where: str, progress: Callable[[int], None] = lambda _: None
    ) -> None:
        """The peer verifies the bytes, and skips a piece that it does not need. `Timeout`: no room yet."""
        channel = self.connect()
        try:
            with talking_to(self._agent_name):
                self._push(channel, receipt, source, progress)
        except Unreachable:
            self.close()  # A late answer would be taken for the next piece's.
            raise

    def _push(
        self, channel: Channel, receipt: Receipt, source: Reader, progress: Callable[[int], None]
    ) -> None:
        with suppress(OSError):  # The peer may have no thread for another.
            while 1 + len(self._striping) < min(self._connections, receipt.nbytes // LEAST_STRIPE_BYTES):
                self._striping.append(self._connect())
        with reading():
            names, count = source.part_names() if receipt.parts else [], 1 + len(self._striping)
            channel.send(m.Push(receipt, source.manifest(), self._repair, self._scheduled, names, count))
        answer = channel.receive()
        if isinstance(answer, m.Failure):
            raise answer.error()
        if isinstance(answer, m.Ready):
            # Cut short, the peer would take the next message for the rest of the image.
            with on_failure(self.close), reading():
                self._send_stripes([channel, *self._striping], answer, receipt, source, progress)
            channel.expect(m.Done)
        elif not isinstance(answer, m.Done):
            raise ProtocolError(f"unexpected {type(answer).__name__}")

    def _send_stripes(
        self,
        channels: list[Channel],
        ready: m.Ready,
        receipt: Receipt,
        source: Reader,
        progress: Callable[[int], None],
    ) -> None:
        if len(ready.cuts) >= len(channels):
            raise ProtocolError("the peer asked for more stripes than there are connections")
        own, *parts = receipt.areas
        lacking = [own, *(part for number, part in enumerate(parts) if number not in ready.has_parts)]
        edges, counter, counting = [0, *ready.cuts, receipt.nbytes], itertools.count(1), threading.Lock()

        def send(number: int) -> None:
            if number:
                channels[number].send(m.Stripe(ready.ticket, number))
            for area in lacking:
                if (start := max(area.start, edges[number])) < (stop := min(area.stop, edges[number + 1])):
                    for extent in self._pacer.paced(extents(source, start, stop)):
                        carrier_for(channels[number]).send(extent)
                        with counting:
                            progress(next(counter))

        try:
            in_parallel(send, range(len(edges) - 1), len(channels))
        except RuntimeError:  # A thread did not start. One connection needs none.
            self._connections = 1
            raise

    def close(self) -> None:
        while self._striping:
            self._striping.pop().close()
        if self._writing:
            self._writing.close()
            self._writing = None


class _AgentReader:
    """Connections are pooled, one per concurrent read; each holds a lease on the piece."""

    _scratch = Scratch()

    def __init__(
        self,
        connect: Callable[[], Channel],
        request: m.Open,
        where: str,
        idle: IdleConnections,
        let_go: Callable[[Channel], None],
    ) -> None:
        self._let_go = let_go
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
                    channel.call(self._request, m.Opened)
                yield channel
            except BaseException as error:
                channel.close()
                if isinstance(error, ConnectionError):
                    self.close()  # Whatever broke this one has likely broken the idle ones.
                raise
        self._idle.give(self, channel)

    def manifest(self) -> bytes:
        with self._borrow() as channel:
            return channel.call(m.ReadManifest(), m.ManifestBytes).data

    def part_names(self) -> list[str]:
        if not self._request.receipt.parts:
            return []
        with self._borrow() as channel:
            return channel.call(m.NameParts(), m.PartNames).names

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        receipt = self._request.receipt
        size, last = window_bytes(receipt, _WINDOW_BYTES), None
        with self._borrow() as channel:
            channel.send(m.Read(start, stop))
            while start < stop:
                end = start + channel.expect(m.Bytes).count
                if end > stop or end % receipt.geometry.block_bytes:
                    raise ProtocolError("the agent sent bytes that were not asked for")
                windows = (self._scratch.take(size)[: end - at] for at in range(start, end, size))
                for last in carrier_for(channel).receive(windows, channel.socket.gettimeout()):
                    start += len(last)
                    if start < stop:
                        yield last
        # After the connection is back in the pool, since a caller may stop at the last window.
        if last is not None:
            yield last

    def close(self) -> None:
        while channel := self._idle.take(self):
            self._let_go(channel)
