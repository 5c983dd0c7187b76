"""Sums cells into parity, and parity into lost pieces. format/parity.py has the layout."""

import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import msgspec

from mithril_ckpt._native import add_scaled, address
from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format.parity import LAYERS, UNIT_BYTES, Parity, ParityGroup, ParityManifest, Segment
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.landing import PUSH_TIMEOUT_S
from mithril_ckpt.tiers.peer import AgentTier
from mithril_ckpt.tiers.tier import ReadableTier, Reader, RootFailed, Scratch, Unreachable, checked_manifest
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Holdings, Node

WINDOW_BYTES = 8 << 20  # A sum stays in the cache while its terms arrive.
Term = tuple[Segment, int]  # With its factor.
_ANSWER_S = 3.0
_SILENCE_REMEMBERED_S = 30.0
_silent_at_s: dict[Node, float] = {}


def add_up(
    target: memoryview,
    offset: int,
    terms: Iterable[Term],
    stream: Callable[[Receipt, int, int], Iterator[memoryview]],
) -> None:
    """Make `target` the sum of the terms, from `offset` in their cells."""
    ctypes.memset(address(target), 0, len(target))
    for segment, factor in terms:
        shift = segment.start - segment.offset + offset  # From a place in the target to one in the image.
        at, stop = max(0, segment.start - shift), min(len(target), segment.stop - shift)
        if factor and at < stop:
            for window in stream(segment.receipt, at + shift, stop + shift):
                add_scaled(target[at : at + len(window)], window, factor)
                at += len(window)


class _Found(NamedTuple):
    """What a group's nodes still have of one snapshot."""

    group: ParityGroup
    parity: dict[int, Parity]  # By position.
    places: dict[Receipt, ReadableTier]  # Of pieces and of parity.

    def with_pieces(self) -> set[int]:
        held = {receipt.rank for receipt in self.places}
        return {position for position, ranks in enumerate(self.group.ranks) if held.issuperset(ranks)}


class ParityTier:
    """Rebuilds pieces from what the other nodes of their group hold. Any thread may use it.

    It asks `memories` what they hold at its first use, then `disks` and then `root` if that is not enough.
    Pieces move in that order too, so none is missed. It does not notice one that moves after it was listed.
    """

    where = "the parity of its group"
    read_threads = AgentTier.read_threads

    def __init__(
        self, memories: Sequence[ReadableTier], disks: Sequence[ReadableTier], root: DurableTier | None
    ) -> None:
        self._unasked, self._root = [memories, disks], root
        self._listed: list[tuple[ReadableTier, Holdings]] = []
        self._silent: list[tuple[ReadableTier, Unreachable]] = []
        self._lock = threading.Lock()

    @classmethod
    def among(cls, nodes: Sequence[Node], secret: str, root: DurableTier | None) -> "ParityTier":
        """For an agent."""
        dials = {node.name: partial(_dial_briefly, node, secret) for node in nodes}
        memories = [AgentTier(name, dial, "memory", by_agent=True) for name, dial in dials.items()]
        return cls(memories, [AgentTier(name, dial, "local") for name, dial in dials.items()], root)

    def holdings(self, run: str) -> Holdings:
        return Holdings()  # Its nodes list their own.

    def open(self, receipt: Receipt) -> Reader:
        """Never reads the piece itself, which may be there and damaged."""
        root = self._root
        with self._lock:
            while not (found := self._enough_for(receipt)):
                if self._unasked:
                    self._ask(self._unasked.pop(0), receipt.run)
                elif root:
                    with _at_the_root():
                        self._listed.append((root, Holdings(root.receipts(receipt.run, receipt.snapshot))))
                    root = None
                elif silent := self._silent:
                    self._unasked, self._silent = [[tier for tier, _ in silent]], []
                    raise silent[0][1]
                else:
                    raise Damaged(f"too few nodes of its group are left to rebuild {receipt}")
        return _Rebuilt(receipt, found, self._root)

    def source_of(self, receipt: Receipt) -> ReadableTier:
        """A place that has listed the piece, or else this tier."""
        with self._lock:
            self._ask_memories(receipt.run)
            return next((tier for tier, holdings in self._listed if receipt in holdings.receipts), self)

    def receipts(self, run: str, snapshot: SnapshotId, rank: int) -> dict[int, Receipt]:
        """Of the group that `rank` is in."""
        with self._lock:
            self._ask_memories(run)
            if not (found := self._find(snapshot, rank)):
                raise Damaged(f"no node has parity of {snapshot} for rank {rank}")
        return _manifest_of(next(iter(found.parity.values())), found).receipts

    def _ask_memories(self, run: str) -> None:
        if len(self._unasked) == 2:
            self._ask(self._unasked.pop(0), run)

    def _ask(self, tiers: Sequence[ReadableTier], run: str) -> None:
        def ask(tier: ReadableTier) -> Holdings:
            try:
                return tier.holdings(run)
            except Unreachable as error:
                self._silent.append((tier, error))
            except StorageError:
                pass  # A broken disk has nothing to give.
            return Holdings()

        self._listed += zip(tiers, in_parallel(ask, tiers, len(tiers)), strict=True)

    def _find(self, snapshot: SnapshotId, rank: int) -> _Found | None:
        parity, places = dict[int, Parity](), dict[Receipt, ReadableTier]()
        for tier, holdings in reversed(self._listed):
            places.update((receipt, tier) for receipt in holdings.receipts if receipt.snapshot == snapshot)
            for one in holdings.parity:
                if one.receipt.snapshot == snapshot and any(rank in ranks for ranks in one.group.ranks):
                    parity[one.position], places[one.receipt] = one, tier
        return _Found(next(iter(parity.values())).group, parity, places) if parity else None

    def _enough_for(self, receipt: Receipt) -> _Found | None:
        found = self._find(receipt.snapshot, receipt.rank)
        if not found or not any(receipt in parity.wards for parity in found.parity.values()):
            return None
        position = found.group.position_of(receipt.rank)
        return found if found.group.can_rebuild(position, found.with_pieces(), found.parity) else None


@contextmanager
def _at_the_root() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise RootFailed(str(error), transient=error.transient) from None


def _dial_briefly(node: Node, secret: str) -> Channel:
    """A rescue runs on the threads that store the next job's steps, so a lost node must not hold it long."""
    if (time.monotonic() - _silent_at_s.get(node, -math.inf)) < _SILENCE_REMEMBERED_S:
        raise TimeoutError("it did not answer just now")
    try:
        channel = Channel.dial(node, secret, _ANSWER_S)
    except OSError as error:
        if not isinstance(error, ConnectionError):  # A refusal takes no time.
            _silent_at_s[node] = time.monotonic()
        raise
    channel.socket.settimeout(PUSH_TIMEOUT_S)
    return channel


def _manifest_of(parity: Parity, found: _Found) -> ParityManifest:
    tier = found.places[parity.receipt]
    with closing(tier.open(parity.receipt)) as reader:
        data = checked_manifest(reader.manifest(), parity.receipt, tier.where)
    return msgspec.msgpack.decode(data, type=ParityManifest)


class _Rebuilt:
    """Owns a reader, and so a lease, for each piece and parity that it has needed."""

    _scratch = Scratch()

    def __init__(self, receipt: Receipt, found: _Found, root: ReadableTier | None) -> None:
        self._root = root
        self._found, self._readers, self._opening = found, dict[Receipt, Reader](), threading.Lock()
        known = _manifest_of(next(one for one in found.parity.values() if receipt in one.wards), found)
        self._manifest, self._names = known.wards[receipt.rank]
        group, position = found.group, found.group.position_of(receipt.rank)
        self._segments = [
            (segment, self._terms(position, column, layer, known.receipts))
            for layer in LAYERS
            for column in range(group.columns)
            for segment in group.cell(position, column, layer, known.receipts)
            if segment.receipt == receipt
        ]

    def manifest(self) -> bytes:
        return self._manifest

    def part_names(self) -> list[str]:
        return self._names

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        for segment, terms in self._segments:
            at, end = max(start, segment.start), min(stop, segment.stop)
            while at < end:
                # Other pieces may have larger blocks, and are read in whole ones.
                before = (at - segment.start) % UNIT_BYTES
                nbytes = min(end - at + before, WINDOW_BYTES)
                window = self._scratch.take(WINDOW_BYTES)[: nbytes + -nbytes % UNIT_BYTES]
                add_up(window, segment.offset + at - before - segment.start, terms, self._stream)
                yield window[before:nbytes]
                at += nbytes - before

    def close(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _terms(self, position: int, column: int, layer: int, receipts: dict[int, Receipt]) -> list[Term]:
        found, group = self._found, self._found.group
        recipe = group.recipe(position, column, found.with_pieces(), found.parity)
        assert recipe
        terms = [(one, factor) for at, c, factor in recipe[0] for one in group.cell(at, c, layer, receipts)]
        row_bytes = group.row_bytes(layer, receipts)
        for at, row, factor in recipe[1]:
            parity = found.parity[at].receipt
            start = layer * parity.geometry.image_bytes + row * row_bytes
            terms.append((Segment(parity, start, start + row_bytes, 0), factor))
        return terms

    def _stream(self, receipt: Receipt, start: int, stop: int) -> Iterator[memoryview]:
        place = self._found.places[receipt]
        with _at_the_root() if place is self._root else nullcontext():
            with self._opening:
                if receipt not in self._readers:
                    self._readers[receipt] = place.open(receipt)
            yield from self._readers[receipt].stream(start, stop)
