"""The live tensors that a `FrozenBase` declared, as one run of bytes that can be checked a window at a time.

The run begins with the image's declared part, if there is one. The tensors of which only a fingerprint is
kept follow it. They have positions for the sake of that check alone, and are in no image.
"""

import ctypes
from functools import cached_property
from operator import add, attrgetter
from typing import NamedTuple

import numpy as np
import torch

from mithril_ckpt._native import crc32c
from mithril_ckpt.format.boxes import Patch, Shape
from mithril_ckpt.format.byte_runs import Crcs
from mithril_ckpt.format.pieces import MAX_BLOCK_BYTES, MAX_IMAGE_BYTES
from mithril_ckpt.format.tree import Path
from mithril_ckpt.snapshot.copy_plan import Batch
from mithril_ckpt.state.batches import box_of
from mithril_ckpt.state.fingerprints import checksum, fingerprint
from mithril_ckpt.state.found_tensors import FoundTensors
from mithril_ckpt.state.layout import BoxKey, Layout

_version = attrgetter("_version")
_AnyBytes = ctypes.c_ubyte * MAX_IMAGE_BYTES  # One type for all sizes, since each is slow to make.


Mark = tuple[int | None, int, tuple[int, ...]]


class Marks(NamedTuple):
    """By box. One of these changes if torch sees a write to its tensor, or that has moved."""

    versions: list[int | None]  # None for an inference tensor, which has no counter.
    addresses: list[int]
    strides: list[tuple[int, ...]]

    def of(self, box: int) -> Mark:
        return self.versions[box], self.addresses[box], self.strides[box]


class Site(NamedTuple):
    """Where a box lies in this rank's tensor."""

    local_shape: Shape
    spec: object  # A DTensor's, which says what part of the whole that tensor is.
    patch: Patch | None


class DeclaredTensors:
    """Boxes are numbered as in `keys`. The first `stored` lie in the `stored_bytes` of the declared part."""

    def __init__(self, found: FoundTensors, layout: Layout, local: list[torch.Tensor]) -> None:
        self._found, self._layout, self._boxes, self._local = found, layout, layout.promised, local
        self.stored, self.stored_bytes = len(layout.declared.indices), layout.declared.stop
        self.nbytes, self.keys, self.devices = layout.promised.stop, layout.promised_keys, layout.devices
        self.block_bytes = layout.geometry.block_bytes if self.stored else MAX_BLOCK_BYTES
        self.has_other_ranks = bool(layout.outlines)
        self.form = (self.block_bytes, self.stored, self.keys)

    def batch(self) -> Batch:
        """It fills the declared part."""
        return self._layout.declared.batch(self._local, None)

    def window(self, start: int, stop: int) -> Batch:
        return self._boxes.window(self._local, start, stop)

    def crcs_in_place(self, start: int, stop: int) -> Crcs | None:
        """Of the blocks between two boundaries. None unless their tensors lie contiguous in host memory."""
        boxes, runs, at = self.touching(start, stop), list[memoryview](), start
        for box, tensor in zip(boxes, map(self.view, boxes), strict=True):
            if not (tensor.is_cpu and tensor.is_contiguous() and tensor.untyped_storage().data_ptr()):
                return None
            low, high = self.span(box)
            memory = memoryview(_AnyBytes.from_address(tensor.data_ptr()))[: high - low]
            runs += memoryview(bytes(max(low - at, 0))), memory[max(start - low, 0) : stop - low]
            at = min(high, stop)
        crcs, at = [0] * ((stop - start) // self.block_bytes), 0
        for run in (*runs, memoryview(bytes(stop - start - sum(map(len, runs))))):
            while run:
                block, room = at // self.block_bytes, self.block_bytes - at % self.block_bytes
                crcs[block] = crc32c(run[:room], crcs[block])
                at, run = at + min(room, len(run)), run[room:]
        return np.array(crcs, np.uint32)

    def touching(self, start: int, stop: int) -> range:
        return self._boxes.touching(start, stop)

    def span(self, box: int) -> tuple[int, int]:
        start = int(self._boxes.offsets[box])
        return start, start + int(self._boxes.sizes[box])

    def marks(self) -> Marks:
        return self._marks_of(self._boxes.indices)

    def site(self, box: int) -> Site:
        one = self._boxes.stored[box]
        return Site(tuple(self._local[one.tensor].shape), self._found.specs.get(one.tensor), one.patch)

    def checksum(self, box: int) -> int:
        return checksum(self.view(box))

    def fingerprint(self, box: int) -> str:
        one = self._boxes.stored[box]
        return str(fingerprint(self.view(box), one.box.offset, self._layout.entries[one.tensor].shape))

    def earlier(self, key: BoxKey, site: Site) -> tuple[Mark, torch.Tensor] | None:
        """The mark and the live values of a box of any layout, if its tensor is still declared as it was."""
        index = self._by_path.get(key.path)
        if index is None:
            return None
        local = self._local[index]
        form = (self._layout.entries[index].dtype, local.shape, self._found.specs.get(index))
        if form != (key.dtype, site.local_shape, site.spec):
            return None
        return self._marks_of([index]).of(0), box_of(local, site.patch)

    def view(self, box: int) -> torch.Tensor:
        one = self._boxes.stored[box]
        return box_of(self._local[one.tensor], one.patch)

    def _marks_of(self, indices: list[int]) -> Marks:
        found = self._found
        # A DTensor and its local tensor count their writes apart.
        counters = [found.live] if found.live is found.local else [found.live, found.local]
        tensors = [list(map(one.__getitem__, indices)) for one in counters]
        versions: list[int | None]
        try:
            counts = [map(_version, one) for one in tensors]
            versions = list(map(add, *counts) if counts[1:] else counts[0])
        except RuntimeError:
            versions = [
                None if any(one.is_inference() for one in same) else sum(map(_version, same))
                for same in zip(*tensors, strict=True)
            ]
        addresses = list(map(found.addresses.__getitem__, indices))
        return Marks(versions, addresses, list(map(self._layout.forms.strides.__getitem__, indices)))

    @cached_property
    def _by_path(self) -> dict[Path, int]:
        return {self._layout.entries[index].path: index for index in self._layout.sharing.declared}
