"""A torchft `CheckpointTransport` on the engine's snapshot, wire protocol and restore path.

It needs no root and no agent: the sender copies its state into memory of its own and serves that.
"""

import ctypes
import mmap
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from mithril_ckpt._native import crc32c
from mithril_ckpt.errors import CheckpointError, Damaged, InvalidArgument, Timeout
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.integrations.framework_checks import Framework, own
from mithril_ckpt.integrations.torchft_state import as_received, check_classes, check_received, to_send
from mithril_ckpt.options import wait_seconds
from mithril_ckpt.restore.catalog import Choice
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.restore.planning.plan import plan_load
from mithril_ckpt.restore.saved_state import SavedState
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.restore.transfer import transfer
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import Capturer
from mithril_ckpt.state.place import Place
from mithril_ckpt.threads import background
from mithril_ckpt.tiers.peer import AgentTier, talking_to
from mithril_ckpt.tiers.server import PieceServer
from mithril_ckpt.tiers.shared_memory import HUGE_PAGE_BYTES, require_memory
from mithril_ckpt.tiers.tier import ReadableTier, private_memory
from mithril_ckpt.wire import messages as m
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.world.roster import listen_host

try:
    from torchft.checkpointing.transport import CheckpointTransport
except ImportError as error:
    raise ImportError(
        f"torchft does not import ({error}). Run: pip install 'torchft>=0.2' 'opentelemetry-sdk<1.46'"
    ) from error

__all__ = ["Transport"]

T = TypeVar("T")
_TORCHFT = Framework("torchft", tested=("0.2", "0.2"), uses={})
_RUN = "0" * 32
_POLL_S = 0.005
_libc = ctypes.CDLL(None)


class _SenderAddress(msgspec.Struct):
    node: m.Node
    secret: str


@dataclass
class _Offer:
    """A state that is on offer, and its own `Reader`. A connection that has it open keeps it alive."""

    receipt: Receipt
    manifest_json: bytes
    image: memoryview
    unserved: int  # Replicas that have yet to read it.

    def part_names(self) -> list[str]:
        return []

    def manifest(self) -> bytes:
        return self.manifest_json

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        yield self.image[start:stop]

    def close(self) -> None:
        pass


class Transport(CheckpointTransport):
    """Sends a recovering replica a checksummed snapshot over parallel connections, without pickle.

    >>> manager = torchft.Manager(..., checkpoint_transport=Transport())

    It listens on `MITHRIL_HOST`, or else on the address that leads to `MASTER_ADDR`. Tensors arrive on the
    CPU. For a state with DTensors, give the replica's `mesh`; each rank then gets the same rank's shards.
    Give the classes of dataclasses, enums and tensor subclasses to `torch.serialization.add_safe_globals`.
    """

    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        _TORCHFT.check(Transport)
        self._mesh = mesh
        self._copier = Copier()
        self._offer: _Offer | None = None
        self._lock = threading.Lock()  # For `_offer` and `_channels`: each connection has a thread.
        self._channels: set[Channel] = set()
        host = listen_host(None, one_machine=False)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, 0), family=family)
        except OSError as error:
            raise InvalidArgument(f"Cannot listen on {host}: {error}. Set MITHRIL_HOST.") from None
        node = m.Node(socket.gethostname(), host=host, port=self._listener.getsockname()[1])
        self._address = _SenderAddress(node, secrets.token_hex(32))
        self._acceptor = background("mithril transport", self._accept)

    def metadata(self) -> str:
        return msgspec.json.encode(self._address).decode()

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta) -> None:
        """Copies the state and returns, so `disallow_checkpoint` has nothing to wait for.

        The copy is freed once each of `dst_ranks` has read it, or at the next call.
        """
        with self._lock:
            if self._offer and self._offer.receipt.snapshot.step == step:
                self._offer.unserved += len(dst_ranks)  # A new quorum at one step; readers may be midway.
                return
            self._offer = None
        capture = Capturer(Place(), overlap=False).capture({"state": to_send(state_dict)})
        check_classes(capture.classes)
        geometry = capture.geometry
        require_memory(geometry.image_bytes, "a copy of the state")
        # Not a slot: shared memory takes longer to allocate than this takes to fill and send.
        image, crcs = private_memory(geometry.image_bytes), np.empty(geometry.blocks, np.uint32)
        for batch in (capture.eager, capture.deferred):
            self._copier.start(batch, image, geometry.block_bytes, crcs, background=False).wait()
        manifest, outline, balance, _ = capture.describe(image, crcs)
        snapshot = SnapshotId(0, 0, step)
        receipt = Receipt(_RUN, snapshot, 0, 1, geometry, len(manifest), crc32c(manifest), outline, balance)
        with self._lock:
            self._offer = _Offer(receipt, manifest, image, len(dst_ranks))

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        """Waits up to `timeout` for the sender to offer exactly `step`."""
        try:
            address = msgspec.json.decode(metadata, type=_SenderAddress)
        except msgspec.DecodeError:
            raise InvalidArgument(f"Replica {src_rank} uses another transport. Give all the same.") from None
        timeout_s = wait_seconds(timeout, "timeout")
        connect = partial(Channel.dial, address.node, address.secret, timeout_s)
        tier, deadline = AgentTier(address.node.name, connect, "memory"), time.monotonic() + timeout_s
        with talking_to(tier.where), closing(connect()) as channel:
            while True:
                offered = channel.call(m.Survey(_RUN, "memory"), m.Surveyed).holdings.receipts
                if offered and offered[0].snapshot.step == step:
                    break
                if time.monotonic() > deadline:
                    other = f", only step {offered[0].snapshot.step}" if offered else ""
                    raise Timeout(
                        f"The wait for replica {src_rank} timed out after {timeout_s:g} s: it did not offer "
                        f"step {step}{other}."
                    )
                time.sleep(_POLL_S)
            state = self._read(tier, offered[0])
            channel.call(m.Open(offered[0], "memory"), m.Opened)
            channel.call(m.Done(), m.Done)
        return as_received(state, self._mesh)

    def shutdown(self, wait: bool = True) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            self._offer = None
            for channel in self._channels:
                channel.interrupt()
        self._copier.close()

    @own
    def _read(self, tier: ReadableTier, receipt: Receipt) -> Any:
        with closing(Pieces(cast(Sources, _OneSource(tier)), Choice([receipt], [[]]))) as pieces:
            saved = SavedState([receipt], pieces.manifest)
            plan = plan_load(saved, None)
            check_received(saved, plan.classless)
            for target in plan.targets:
                _prefer_huge_pages(target)
            sink = self._copier.sink(plan.targets)
            try:
                transfer(pieces, plan.reads, sink)
            finally:
                sink.finish()
        return plan.finish()["state"]

    @own
    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                background("mithril transport", self._serve, Channel(self._listener.accept()[0]))

    @own
    def _serve(self, channel: Channel) -> None:
        with self._lock:
            self._channels.add(channel)
        server = PieceServer(channel, self._list_offer, self._open_offer)
        with closing(channel), suppress(OSError, CheckpointError):  # Any other refusal just hangs up.
            channel.admit([self._address.secret])
            while True:
                match request := channel.receive():
                    case m.Survey() | m.Open() | m.ReadManifest() | m.Read():
                        try:
                            server.answer(request)
                        except Damaged as error:
                            channel.send(m.Failure.of(error))
                    case m.Done() if isinstance(server.reader, _Offer):
                        self._count_served(server.reader)
                        channel.send(m.Done())
                    case _:
                        break
        with self._lock:
            self._channels.discard(channel)

    @own
    def _list_offer(self, request: m.Survey) -> m.Holdings:
        return m.Holdings([offer.receipt] if (offer := self._offer) else [])

    @own
    def _open_offer(self, request: m.Open) -> _Offer:
        if (offer := self._offer) and offer.receipt == request.receipt:
            return offer
        raise Damaged(f"step {request.receipt.snapshot.step} is no longer offered")

    @own
    def _count_served(self, offer: _Offer) -> None:
        with self._lock:
            offer.unserved -= 1
            if offer is self._offer and offer.unserved <= 0:
                self._offer = None


@dataclass
class _OneSource:
    """All that `Pieces` asks of its sources."""

    tier: ReadableTier
    others_may_be_dead = False

    def insist(self, attempt: Callable[[], T]) -> T:
        return attempt()  # torchft forms a new quorum and asks again.

    def cheapest_first(
        self, holders: Sequence[object], run: str
    ) -> Iterator[tuple[m.TierName, ReadableTier]]:
        yield "peer", self.tier


def _prefer_huge_pages(fresh: torch.Tensor) -> None:
    """Saves a page fault for every 4 KiB received. It is only advice, so a refusal is ignored."""
    if fresh.nbytes >= HUGE_PAGE_BYTES:
        lead = fresh.data_ptr() % mmap.PAGESIZE
        start, nbytes = ctypes.c_void_p(fresh.data_ptr() - lead), ctypes.c_size_t(lead + fresh.nbytes)
        _libc.madvise(start, nbytes, mmap.MADV_HUGEPAGE)
