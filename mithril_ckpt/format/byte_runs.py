"""Byte runs that move the overlap of a stored box into a contiguous target."""

from collections import defaultdict
from math import prod

import numpy as np
from numpy.typing import NDArray

from mithril_ckpt.format.boxes import Patch, Shape
from mithril_ckpt.format.manifest import Box

# Rows of (target, byte offset in the target, position in the image, bytes).
Runs = NDArray[np.int64]
Crcs = NDArray[np.uint32]  # A checksum for each block of an image.


class Reads:
    """Runs by saved rank. Most tensors need one, so single runs are kept out of NumPy until the end."""

    def __init__(self) -> None:
        self.single: dict[int, list[int]] = defaultdict(list)
        self._many: dict[int, list[Runs]] = defaultdict(list)

    def add(
        self, rank: int, box: Box, target: int, target_shape: Shape, patch: Patch, item_bytes: int
    ) -> None:
        """Copy what `box` and `patch` have in common."""
        source_at = target_at = 0
        source_step = target_step = run_bytes = item_bytes
        outer: list[tuple[int, int, int]] = []
        for dim in reversed(range(len(target_shape))):
            start, size = overlap(box, patch, dim)
            source_at += (start - box.offset[dim]) * source_step
            target_at += (start - patch.offset[dim] + patch.local_offset[dim]) * target_step
            if not outer and run_bytes == source_step == target_step:
                run_bytes *= size
            elif size > 1:
                outer.append((size, target_step, source_step))
            source_step *= box.shape[dim]
            target_step *= target_shape[dim]
        first = (target, target_at, box.position + source_at, run_bytes)
        if not outer:
            self.single[rank] += first
            return
        runs = np.array([first], np.int64)
        for size, target_step, source_step in outer:
            steps = np.multiply.outer(np.arange(size), (0, target_step, source_step, 0))
            runs = (steps[:, None] + runs).reshape(-1, 4)
        self._many[rank].append(runs)

    def tables(self) -> dict[int, Runs]:
        tables = {}
        for rank in sorted({*self.single, *self._many}):
            runs = np.concatenate([np.array(self.single[rank], np.int64).reshape(-1, 4), *self._many[rank]])
            tables[rank] = runs[np.argsort(runs[:, 2], kind="stable")]
        return tables


def clip(runs: Runs, start: int, stop: int) -> Runs:
    """The parts of the runs that lie in image bytes [start, stop)."""
    target, offset, position, nbytes = runs.T
    low, high = np.maximum(position, start), np.minimum(position + nbytes, stop)
    clipped: Runs = np.stack((target, offset + low - position, low, high - low), axis=1)[high > low]
    return clipped


def overlap(box: Box, patch: Patch, dim: int) -> tuple[int, int]:
    start = max(box.offset[dim], patch.offset[dim])
    return start, max(0, min(box.offset[dim] + box.shape[dim], patch.offset[dim] + patch.shape[dim]) - start)


def common_elements(box: Box, patch: Patch) -> int:
    return prod(overlap(box, patch, dim)[1] for dim in range(len(box.shape)))
