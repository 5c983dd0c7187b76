"""Checksums that a device takes of its own tensors, in few kernels and with no wait. They are never stored.

A tensor's bytes, in C order, are cut into rows of 32-bit words. A row's sum is that of its words, each times
an odd 64-bit number that its column decides. So a change to one word always shows, and other changes to a row
hide once in 2**32 times at worst. Integer sums are exact in whatever order a device takes them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from mithril_ckpt.state.fingerprints import slabs
from mithril_ckpt.state.tensors import bytes_of

_ROW_BYTES = 16 << 10
_SLAB_BYTES = 16 << 20
_BATCH_ROWS = 2048  # 32 MiB. A device needs three or four times as much for a moment.
_BATCH_ROWS_ON_HOST = 16  # These stay in a core's cache.


def row_sums(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For each plain tensor, an int64 for each of its rows, on its own device."""
    by_device: dict[torch.device, list[int]] = defaultdict(list)
    for at, tensor in enumerate(tensors):
        by_device[tensor.device].append(at)
    sums: dict[int, torch.Tensor] = {}
    for device, own in by_device.items():
        sums.update(zip(own, _on_one_device([tensors[at] for at in own], device), strict=True))
    return [sums[at] for at in range(len(tensors))]


def odd_numbers(count: int, seed: int) -> NDArray[np.int64]:
    """Random, but the same in every process."""
    return (np.random.PCG64(seed).random_raw(count) | np.uint64(1)).view(np.int64)


def _on_one_device(tensors: list[torch.Tensor], device: torch.device) -> Sequence[torch.Tensor]:
    """Many tensors share a batch, which takes three kernels."""
    factors, zeros = _constants(device)
    most_rows = _BATCH_ROWS_ON_HOST if device.type == "cpu" else _BATCH_ROWS
    sums, lengths = [factors[:0]], [0] * len(tensors)
    batch: list[torch.Tensor] = []
    filled = 0

    def sum_batch() -> None:
        words = torch.cat(batch).view(torch.int32).view(-1, len(factors))
        batch.clear()
        sums.append((words * factors).sum(dim=1))

    for at, tensor in enumerate(tensors):
        for piece in _pieces(tensor, most_rows * _ROW_BYTES):
            padding = -piece.nbytes % _ROW_BYTES
            rows = (piece.nbytes + padding) // _ROW_BYTES
            if filled + rows > most_rows:
                sum_batch()
                filled = 0
            batch += (piece, zeros[:padding]) if padding else (piece,)
            filled += rows
            lengths[at] += rows
    if batch:
        sum_batch()
    return torch.cat(sums).split_with_sizes(lengths)


def _pieces(tensor: torch.Tensor, most_bytes: int) -> Iterator[torch.Tensor]:
    """A strided tensor is copied a slab at a time. Each slab starts a row, and depends only on the shape."""
    for slab, _ in slabs(tensor, (0,) * tensor.ndim, _SLAB_BYTES // tensor.element_size()):
        if slab.nbytes > most_bytes:
            yield from bytes_of(slab).split(most_bytes)
        elif slab.nbytes:
            yield bytes_of(slab)


@cache
def _constants(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The factors of the columns, and a row of zeros to pad with."""
    factors = torch.from_numpy(odd_numbers(_ROW_BYTES // 4, seed=0)).to(device)
    return factors, torch.zeros(_ROW_BYTES, dtype=torch.uint8, device=device)
