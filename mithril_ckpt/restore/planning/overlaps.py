"""Live tensors that share only part of their memory, such as a parameter and a flat view of it.

If they shared it when they were saved, both can be filled. If not, filling one would spoil the other, which
then gets a tensor of its own. An entry says only that it overlapped some other, and an old one not even that,
so the saved values settle it once they have landed.
"""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec import Struct

from mithril_ckpt.format.tree import Path
from mithril_ckpt.state.tensors import extent_of, overlaps_among


class FilledMemory(Struct, gc=False):
    address: int
    tensor: torch.Tensor
    path: Path | None  # None for a module's, which never gives way.


def _stops(filled: Sequence[FilledMemory]) -> list[int]:
    return [one.address + extent_of(one.tensor) for one in filled]


def overlapping(filled: Sequence[FilledMemory]) -> set[Path]:
    """The paths that share memory with a module's tensor, or with one that was planned before them."""
    starts, stops = np.array([one.address for one in filled]), np.array(_stops(filled))
    if not overlaps_among(starts, stops):
        return set()
    firm, found = np.array([one.path is None for one in filled]), set()
    for at, one in enumerate(filled):
        if one.path is not None and (firm & (starts < stops[at]) & (stops > starts[at])).any():
            found.add(one.path)
        else:
            firm[at] = True
    return found


def neighbours(tensor: torch.Tensor, filled: Sequence[FilledMemory]) -> list[torch.Tensor]:
    start = tensor.data_ptr()
    stop = start + extent_of(tensor)
    pairs = zip(filled, _stops(filled), strict=True)
    return [one.tensor for one, end in pairs if one.address < stop and end > start]
