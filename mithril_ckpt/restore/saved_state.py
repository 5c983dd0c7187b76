"""A whole snapshot, seen through as few of its manifests as possible. It does not import torch."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

from mithril_ckpt.errors import Damaged, InvalidArgument, StateMismatch
from mithril_ckpt.format.boxes import (
    Patch,
    Shape,
    Share,
    Spread,
    patches,
    shard_spans,
    stored_patches,
    writers_of,
)
from mithril_ckpt.format.byte_runs import Reads, Runs, common_elements
from mithril_ckpt.format.manifest import ITEM_BYTES, Box, Entry, Fingerprint, Manifest
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.format.tree import Path, malformed, show
from mithril_ckpt.restore.shard_search import ShardSearch


class SavedTensor(NamedTuple):
    path: Path
    dtype: str
    shape: Shape
    alias_of: Path | None


def representatives_of(receipts: Sequence[Receipt]) -> list[int]:
    """The lowest rank of each outline. Between them they have every key."""
    firsts: dict[int, int] = {}
    for rank, receipt in enumerate(receipts):
        firsts.setdefault(receipt.outline, rank)
    return list(firsts.values())


class SavedState:
    """`receipts` are those of all ranks, in order. `manifest(rank)` may do I/O and raise `Damaged`.

    So may `read(targets, reads)`, which serves the rare plan that has to see saved values to go on. A plan
    that takes long calls `progress` now and then. `representatives` spares a look at every receipt, and
    `excerpt(rank)` the decoding of the entries in which a rank has no box. With a `share`, a restore reads
    only that much of the tensors that the replicas had in common.
    """

    def __init__(
        self,
        receipts: Sequence[Receipt],
        manifest: Callable[[int], Manifest],
        read: Callable[[Sequence[Any], dict[int, Runs]], None] | None = None,
        progress: Callable[[], None] = lambda: None,
        representatives: Callable[[], list[int]] | None = None,
        excerpt: Callable[[int], Manifest] | None = None,
        share: Share | None = None,
    ) -> None:
        self.receipts, self.world, self.read = receipts, len(receipts), read
        self._fetch, self.progress = manifest, progress
        self._representatives = representatives or partial(representatives_of, receipts)
        self._fetch_excerpt, self.share = excerpt, share
        self._manifests: dict[int, Manifest] = {}
        self._excerpts: dict[int, Manifest] = {}
        self.reader = 0, 1  # The reading rank's number in its replica, and that replica's size.
        self._shards = ShardSearch(self.world, len(receipts[0].members) or 1)

    def manifest(self, rank: int) -> Manifest:
        if (manifest := self._manifests.get(rank)) is None:
            manifest = self._manifests[rank] = self._checked(rank, self._fetch)
        return manifest

    def _checked(self, rank: int, fetch: Callable[[int], Manifest]) -> Manifest:
        if not 0 <= rank < self.world:
            raise Damaged(f"a manifest names rank {rank}, but {self.world} ranks saved; use another step")
        manifest = fetch(rank)
        if manifest.geometry != self.receipts[rank].geometry:
            raise Damaged(f"the manifest of {self.receipts[rank]} is another image's; use another step")
        return manifest

    def _written(self, rank: int, path: Path, spread: Spread) -> tuple[Entry, Spread | None]:
        """The entry of a rank that is due to have a box of it, with its spread."""
        if spread.holders > 1 and self._fetch_excerpt and rank not in self._manifests:
            if (excerpt := self._excerpts.get(rank)) is None:
                excerpt = self._excerpts[rank] = self._checked(rank, self._fetch_excerpt)
            if (number := excerpt.index.get(path)) is not None:
                entry = excerpt.entries[number]
                return entry, None if entry.spread is None else excerpt.spreads[entry.spread]
        entry = self.entry(rank, path)
        return entry, self.spread(rank, entry)

    @cached_property
    def representatives(self) -> list[int]:
        return self._representatives()

    @cached_property
    def _homes(self) -> dict[Path, int]:
        homes: dict[Path, int] = {}
        for rank in self.representatives:
            for entry in self.manifest(rank).entries:
                if entry.dtype != "bytes":
                    homes.setdefault(entry.path, rank)
        return homes

    def tensors(self) -> list[SavedTensor]:
        """Every stored tensor and NumPy array. Where ranks differ, the lowest rank's stands for all."""
        listed = []
        for path, rank in self._homes.items():
            if path in self.manifest(rank).unstored:
                continue
            entry = self.entry(rank, path)
            alias_of = None if entry.alias is None else self.manifest(rank).entries[entry.alias].path
            listed.append(SavedTensor(path, entry.dtype, entry.shape, alias_of))
        return listed

    def in_shared_parts(self, rank: int) -> set[Path]:
        """Of a rank whose manifest has been read already. For any other, none."""
        if not (manifest := self._manifests.get(rank) or self._excerpts.get(rank)) or not manifest.parts:
            return set()
        own_bytes = manifest.geometry.image_bytes
        return {
            entry.path for entry in manifest.entries if entry.boxes and entry.boxes[0].position >= own_bytes
        }

    def unstored(self) -> set[Path]:
        """The tensors that have only fingerprints, in the manifests that have been read."""
        return set().union(*(manifest.unstored for manifest in self._manifests.values()))

    def order_of(self, path: Path) -> Shape:
        """The order in memory that one of `tensors` had."""
        return self.entry(self._homes[path], path).order

    def runs_for(self, path: Path, offset: Sequence[int], shape: Sequence[int]) -> dict[int, Runs]:
        """By saved rank, the runs that fill target 0, a C-ordered array of `shape`, with that box."""
        path, offset, shape = tuple(path), tuple(offset), tuple(shape)
        rank = 0 if path in self.manifest(0).index else self._homes.get(path)
        if rank is None:
            raise StateMismatch(f"the checkpoint has no tensor at {show(path)}")
        entry = self.stored(rank, self.entry(rank, path))
        if not len(offset) == len(shape) == len(entry.shape) or any(
            min(start, size) < 0 or start + size > length
            for start, size, length in zip(offset, shape, entry.shape, strict=True)
        ):
            raise InvalidArgument(
                f"a box of {shape} at {offset} is outside {show(path)}, which is {entry.shape}"
            )
        reads, patch = Reads(), Patch(offset, shape, (0,) * len(shape))
        for holder, box in self.boxes(rank, entry, patch):
            reads.add(holder, box, 0, shape, patch, ITEM_BYTES[entry.dtype])
        return reads.tables()

    def entry(self, rank: int, path: Path) -> Entry:
        manifest = self.manifest(rank)
        number = manifest.index.get(path)
        if number is None:
            raise malformed(path, f"rank {rank} has no entry for it")
        return manifest.entries[number]

    def stored(self, rank: int, entry: Entry) -> Entry:
        """The entry that has the bytes."""
        return entry if entry.alias is None else self.manifest(rank).entries[entry.alias]

    def spread(self, rank: int, entry: Entry) -> Spread | None:
        return None if entry.spread is None else self.manifest(rank).spreads[entry.spread]

    def is_common(self, rank: int, entry: Entry) -> bool:
        """Whether several replicas held it, and split the storing. Their axis is a mesh's first."""
        if (spread := self.spread(rank, entry)) is None or entry.fingerprints is not None:
            return False
        replicas = len(self.receipts[0].members)
        if replicas < 2 or spread.mesh[0] != replicas or 0 not in spread.holder_axes:
            return False
        first, second = (spread.rank_at((at, *[0] * (len(spread.mesh) - 1))) for at in (0, 1))
        return second - first == self.world // replicas

    def boxes(self, rank: int, entry: Entry, patch: Patch) -> list[tuple[int, Box]]:
        """The boxes, with their ranks, that together hold each element of `patch` once."""
        if entry.fingerprints is not None:
            raise StateMismatch(f"{show(entry.path)} cannot be read, since only its fingerprint was stored")
        elements = prod(patch.shape)
        if not elements:
            return []
        if entry.shards:
            return self._shards.boxes(self.manifest, self.reader, rank, entry, patch)
        for box in entry.boxes:
            if (box.offset, box.shape) == patch[:2] or common_elements(box, patch) == elements:
                return [(rank, box)]
        spread = self.spread(rank, entry)
        found = []
        if spread is not None and spread.size <= self.world:
            nbytes = entry.nbytes
            for holder, coordinate in writers_of(spread, entry.shape, entry.line, nbytes, *patch[:2]):
                theirs, their_spread = self._written(holder, entry.path, spread)
                # Boxes that are exactly the ones due cannot overlap, so counting elements proves coverage.
                due = [one[:2] for one in stored_patches(spread, coordinate, entry.shape, entry.line, nbytes)]
                form = (theirs.dtype, theirs.shape, their_spread)
                stored = [(box.offset, box.shape) for box in theirs.boxes]
                if form != (entry.dtype, entry.shape, spread) or due != stored:
                    where = show(entry.path)
                    raise Damaged(f"ranks {rank} and {holder} disagree about {where}; use another step")
                for box in theirs.boxes:
                    if common := common_elements(box, patch):
                        found.append((holder, box))
                        elements -= common
        if elements:
            raise Damaged(f"some elements of {show(entry.path)} were stored by no rank; use another step")
        return found

    def fingerprints(self, rank: int, entry: Entry, patch: Patch) -> list[Fingerprint]:
        """Those that together cover each element of `patch` once."""
        for one in entry.fingerprints or ():
            if common_elements(_as_box(one), patch) == prod(patch.shape):
                return [one]
        spread, found = self.spread(rank, entry), []
        if spread is not None and spread.size <= self.world:
            # Every holder of a shard has its fingerprint, so the first will do.
            mesh = tuple(1 if axis in spread.holder_axes else size for axis, size in enumerate(spread.mesh))
            shards = Spread(mesh, strides=(0,) * len(mesh), cuts=spread.cuts)
            for _, coordinate in writers_of(shards, entry.shape, entry.line, entry.nbytes, *patch[:2]):
                holder = spread.rank_at(coordinate)
                theirs = self.entry(holder, entry.path)
                due = [one[:2] for one in patches(shard_spans(spread, coordinate, entry.shape))]
                held = theirs.fingerprints or ()
                if theirs.dtype != entry.dtype or due != [(one.offset, one.shape) for one in held]:
                    where = show(entry.path)
                    raise Damaged(f"ranks {rank} and {holder} disagree about {where}; use another step")
                found += [one for one in held if common_elements(_as_box(one), patch)]
        if sum(common_elements(_as_box(one), patch) for one in found) != prod(patch.shape):
            raise Damaged(f"some elements of {show(entry.path)} are in no fingerprint; use another step")
        return found


def _as_box(one: Fingerprint) -> Box:
    return Box(one.offset, one.shape, 0)
