"""The boxes that are copied together, and their places in an image."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from mithril_ckpt._native import crc32c
from mithril_ckpt.format.boxes import Patch
from mithril_ckpt.format.manifest import Box
from mithril_ckpt.snapshot.copy_plan import Batch, TensorScan

ALIGN_BYTES = 64


class Stored(NamedTuple):
    tensor: int
    patch: Patch | None  # None for the whole local tensor.
    box: Box
    nbytes: int


def lay(stored: Iterable[Stored], start: int) -> int:
    """Give the boxes their positions, one after another. Returns where they end."""
    for one in stored:
        one.box.position = start
        start += one.nbytes + -one.nbytes % ALIGN_BYTES
    return start


class BatchLayout:
    """Boxes that lie in order between `start` and `stop`, in memory that begins at position `origin`."""

    def __init__(self, stored: list[Stored], start: int, stop: int, origin: int = 0) -> None:
        self.stored, self.indices = stored, [one.tensor for one in stored]
        self._patches = [(at, one.patch) for at, one in enumerate(stored) if one.patch is not None]
        self.start, self.stop = start - origin, stop - origin
        self._rows = np.array(self.indices, np.intp)
        self.offsets = np.array([one.box.position - origin for one in stored], np.int64)
        self.sizes = np.array([one.nbytes for one in stored], np.int64)

    def batch(self, local: Sequence[torch.Tensor], scan: TensorScan | None) -> Batch:
        tensors = list(map(local.__getitem__, self.indices))
        for at, patch in self._patches:
            tensors[at] = box_of(tensors[at], patch)
        rows = scan.rows.take(self._rows, 0) if scan and not self._patches else None
        return Batch(tensors, self.offsets, self.sizes, self.start, self.stop, rows)

    def touching(self, start: int, stop: int) -> range:
        """The boxes that have bytes in this span."""
        starts, stops = self._edges
        return range(bisect_right(stops, start), bisect_left(starts, stop))

    @cached_property
    def _edges(self) -> tuple[list[int], list[int]]:
        """As lists: a save searches them once, with cold caches, and NumPy's own search is then slow."""
        return self.offsets.tolist(), (self.offsets + self.sizes).tolist()

    def window(self, local: Sequence[torch.Tensor], start: int, stop: int) -> Batch:
        """The bytes between two block boundaries, for memory that begins at `start`."""
        tensors, offsets = [], []
        for at in self.touching(start, stop):
            one, offset = self.stored[at], self._edges[0][at]
            tensor = box_of(local[one.tensor], one.patch)
            low, high = max(start - offset, 0), min(stop - offset, one.nbytes)
            tensors.append(tensor if high - low == one.nbytes else _bytes_between(tensor.detach(), low, high))
            offsets.append(offset + low - start)
        sizes = np.array([tensor.nbytes for tensor in tensors], np.int64)
        return Batch(tensors, np.array(offsets, np.int64), sizes, 0, stop - start)

    def checksum(self, at: int, memory: memoryview) -> int:
        return crc32c(memory[self.offsets[at] : self.offsets[at] + self.sizes[at]])


def box_of(local: torch.Tensor, patch: Patch | None) -> torch.Tensor:
    if patch is None:
        return local
    spans = zip(patch.local_offset, patch.shape, strict=True)
    return local.detach()[tuple(slice(at, at + size) for at, size in spans)]


def _bytes_between(tensor: torch.Tensor, low: int, high: int) -> torch.Tensor:
    """In row-major order. Of a strided tensor, only the rows that have them are packed."""
    first, last, row = low // tensor.element_size(), high // tensor.element_size(), prod(tensor.shape[1:])
    if tensor.is_contiguous():
        return tensor.as_strided((last - first,), (1,), int(tensor.storage_offset()) + first)
    skipped = first // row
    return tensor[skipped : -(-last // row)].reshape(-1)[first - skipped * row : last - skipped * row]
