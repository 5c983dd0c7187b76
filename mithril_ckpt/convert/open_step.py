"""One step, open for verified reads of any box of any tensor. No torch."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import product
from math import prod
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from mithril_ckpt import _native
from mithril_ckpt.errors import Damaged, StepNotFound
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.format.byte_runs import Runs
from mithril_ckpt.format.manifest import ITEM_BYTES
from mithril_ckpt.format.models import ModelDescription, decode_models
from mithril_ckpt.format.pieces import SnapshotId
from mithril_ckpt.format.tree import Part, Path
from mithril_ckpt.options import count
from mithril_ckpt.restore.catalog import Catalog
from mithril_ckpt.restore.pieces import Pieces
from mithril_ckpt.restore.saved_state import SavedState, SavedTensor
from mithril_ckpt.restore.sources import Sources
from mithril_ckpt.restore.transfer import transfer
from mithril_ckpt.restore.unhealthy_steps import UnhealthySteps

T = TypeVar("T")
ByteArray = NDArray[np.uint8]
Advance = Callable[[int, int], None]  # Of a progress bar: takes the bytes just done, and the total.
_TRIES_BESIDE_A_WRITER = 10


def find_snapshot(catalog: Catalog, step: int | str | None, epoch: int | None) -> SnapshotId:
    """The snapshot that a request means. The newest is the newest that this machine can reach all of."""
    step = step if step is None or isinstance(step, str) else count(step, "step", 0)
    for snapshot in catalog.candidates(step, None if epoch is None else count(epoch, "epoch", 1)):
        if step is not None or catalog.tiers(snapshot):
            return snapshot
    raise StepNotFound(
        f"{catalog.root.where} holds no whole checkpoint. Check the path; steps that are only in memory or "
        "on a local tier reach it at close() or with `mithril flush ROOT`, which needs --local-dir once the "
        "agent has gone."
    )


def with_snapshot(
    sources: Sources, step: int | str | None, epoch: int | None, use: Callable[[Catalog, SnapshotId], T]
) -> T:
    """Call `use` on the snapshot meant; on a newer one, if a live run replaced the newest under it."""
    catalog = Catalog.survey(sources)
    snapshot = find_snapshot(catalog, step, epoch)
    for _ in range(_TRIES_BESIDE_A_WRITER - 1):
        try:
            return use(catalog, snapshot)
        except Damaged:
            catalog = Catalog.survey(sources)
            failed, snapshot = snapshot, find_snapshot(catalog, step, epoch)
            if snapshot <= failed:
                raise
    return use(catalog, snapshot)


def text_of(part: Part) -> str:
    return part[0] if isinstance(part, tuple) else str(part)


def path_name(path: Path, separator: str = "/") -> str:
    return separator.join(map(text_of, path))


def nbytes_of(tensor: SavedTensor) -> int:
    return prod(tensor.shape) * ITEM_BYTES[tensor.dtype]


def slab_shape(shape: Shape, item_bytes: int, max_bytes: int) -> Shape:
    """A box of about equal slabs that is contiguous in C order, and at most `max_bytes`."""
    slab, room = [], max(1, max_bytes // item_bytes)
    for length in reversed(shape):
        parts = max(1, -(-length // room))
        slab.append(max(1, -(-length // parts)))
        room = room // slab[-1] if parts == 1 else 1
    return tuple(reversed(slab))


def slabs(shape: Shape, slab: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The offset and shape of each slab, in C order. Those at the edge are cut short."""
    for offset in product(*(range(0, length, size) for length, size in zip(shape, slab, strict=True))):
        yield offset, tuple(min(size, n - at) for at, size, n in zip(offset, slab, shape, strict=True))


class _ArraySink:
    def __init__(self, target: ByteArray) -> None:
        self._table = np.array([[target.ctypes.data, target.nbytes]], np.int64)

    def scatter(
        self, window: memoryview, window_start: int, runs: Runs, block_bytes: int, crcs: NDArray[np.uint32]
    ) -> list[int]:
        runs, crcs = np.ascontiguousarray(runs, np.int64), np.require(crcs, np.uint32, ["C", "A"])
        return _native.scatter(window, window_start, block_bytes, crcs, runs, self._table, 1)


class OpenStep:
    """Owns the leases that keep its pieces in the agents' memory until `close`. Any thread may read."""

    def __init__(self, catalog: Catalog, snapshot: SnapshotId) -> None:
        choice = catalog.choose(snapshot)
        self.root, self.snapshot, self.tiers = catalog.root, snapshot, catalog.tiers(snapshot)
        self.caution = partial(UnhealthySteps(insists=False).caution, catalog, choice)
        self.pieces = Pieces(catalog.sources, choice)
        self.saved = SavedState(choice.receipts, self.pieces.manifest)
        try:
            for rank, holders in enumerate(choice.holders):
                if any(tier != "local" for tier, _ in holders):
                    self.saved.manifest(rank)  # Takes the lease.
            self.tensors = self.saved.tensors()
        except BaseException:
            self.close()
            raise

    def read(self, tensor: SavedTensor, at: Shape, shape: Shape, out: ByteArray | None = None) -> ByteArray:
        """The bytes of a box, in C order."""
        out = np.empty(prod(shape) * ITEM_BYTES[tensor.dtype], np.uint8) if out is None else out
        transfer(self.pieces, self.saved.runs_for(tensor.path, at, shape), _ArraySink(out))
        return out

    def top_keys(self) -> list[Part]:
        manifests = map(self.saved.manifest, self.saved.representatives)
        return list(dict.fromkeys(key for manifest in manifests for key in manifest.top))

    @property
    def models(self) -> list[ModelDescription]:
        return decode_models(self.saved.manifest(0).models)

    def resolve(self, key: str) -> Path:
        """The path that `model` or `app/model` stands for: a top-level key, or one with tensors below it."""
        below = (t.path[:depth] for t in self.tensors for depth in range(2, len(t.path) + 1))
        for path in (*((part,) for part in self.top_keys()), *below):
            if path_name(path) == key:
                return path
        keys = ", ".join(repr(text_of(part)) for part in self.top_keys()[:20]) or "no keys"
        raise StepNotFound(f"{self.snapshot} has no key {key!r}; at the top it has {keys}")

    def close(self) -> None:
        self.pieces.close()


def open_step(sources: Sources, step: int | str | None, epoch: int | None) -> "closing[OpenStep]":
    return closing(with_snapshot(sources, step, epoch, OpenStep))
