"""A rank's parts of one tensor, each placed by its offset and not by a mesh."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod
from operator import add, index
from typing import Any, NamedTuple, Self

import torch

from mithril_ckpt.errors import InvalidArgument
from mithril_ckpt.format.boxes import MAX_DIMS, Shape
from mithril_ckpt.format.manifest import ITEM_BYTES
from mithril_ckpt.format.pieces import MAX_STEP
from mithril_ckpt.format.tree import Path
from mithril_ckpt.state.optimizers import unwrap
from mithril_ckpt.state.tensors import DTYPE_NAMES, is_dtensor


class HeldBox(NamedTuple):
    """Where a part lies in the whole tensor, and the torch ranks that have it, if there are several."""

    offset: Shape
    shape: Shape
    holders: tuple[int, ...] | None


class ShardPart(NamedTuple):
    """What a walk notes beside a part's tensor. A `Shards` with no part to store has one without a box."""

    whole: Shape
    dtype: torch.dtype
    box: HeldBox | None
    tied_to: Path | None = None


class Shards:
    """This rank's parts of one tensor, for a framework that places shards by offset.

    It stands for that tensor in a state. Between them, the ranks must have each element once. A restore
    fills the parts in place, from a step that was saved in any layout, and `mc.load` gives the whole.

    >>> state = {"embedding": mc.Shards((50_000, 512), torch.float32).add(rows, (first_row, 0))}

    Args:
        shape, dtype: Of the whole tensor.
        stepped_by: The optimizer whose `step` writes the parts, or a list of them. The parts then count as
            its state: they are checked for NaN and infinity, and with `overlap=True` they may be copied
            until it next steps.
        padded: A restore accepts a saved tensor of other lengths. What that lacks is filled with zeros.
    """

    def __init__(
        self, shape: Iterable[int], dtype: torch.dtype, *, stepped_by: Any = None, padded: bool = False
    ) -> None:
        self.shape, self.dtype = _counts(shape, "shape"), dtype
        if not isinstance(dtype, torch.dtype) or DTYPE_NAMES[dtype] not in ITEM_BYTES:
            raise InvalidArgument(
                f"dtype must be a plain one of torch's, such as torch.float32, not {dtype!r}"
            )
        if len(self.shape) > MAX_DIMS or prod(filter(None, self.shape)) * dtype.itemsize > MAX_STEP:
            raise InvalidArgument(f"a tensor of the shape {self.shape} is too large to store")
        if not isinstance(padded, bool):
            raise InvalidArgument(f"padded must be True or False, not {padded!r}")
        given = stepped_by if isinstance(stepped_by, list | tuple) else [stepped_by]
        self._optimizers, self._padded = [real for one in given for real in unwrap(one)], padded
        if stepped_by is not None and not self._optimizers:
            raise InvalidArgument(f"stepped_by must be a torch optimizer, not a {type(stepped_by).__name__}")
        self._tensors: list[torch.Tensor] = []
        self._boxes: list[HeldBox] = []

    def __init_subclass__(cls) -> None:
        raise TypeError("Shards cannot be subclassed")

    def add(
        self, tensor: torch.Tensor, offset: Iterable[int], *, holders: Iterable[int] | None = None
    ) -> Self:
        """Add the box that starts at `offset`. Leading dimensions of length 1 may be left out of `tensor`.

        `holders` are the ranks that have this same box, this one included. Each of them must name them
        all, and they split the work of storing it.
        """
        self._check(tensor)
        shape = (1,) * (len(self.shape) - tensor.ndim) + tuple(tensor.shape)
        box = HeldBox(self._inside(offset, shape), shape, _ranks(holders))
        if tensor.numel():
            self._tensors.append(tensor)
            self._boxes.append(box)
        return self

    def add_flat(
        self,
        tensor: torch.Tensor,
        start: int,
        *,
        holders: Iterable[int] | None = None,
        within: tuple[Iterable[int], Iterable[int]] | None = None,
    ) -> Self:
        """Add a row of elements that begins at `start` of the flattened whole. Any past its end are padding.

        With `within=(offset, shape)`, it is that box which was flattened. `holders` is as for `add`.
        """
        self._check(tensor)
        if tensor.ndim != 1:
            raise InvalidArgument(f"add_flat takes a tensor of one dimension, not of {tuple(tensor.shape)}")
        (start,), origin, shape = _counts([start], "start"), (0,) * len(self.shape), self.shape
        if within is not None:
            shape = _counts(within[1], "the shape of within")
            origin = self._inside(within[0], shape)
        row, ranks, at = tensor.detach(), _ranks(holders), 0
        for offset, size in boxes_of_run(shape, start, min(start + len(row), prod(shape))):
            self._tensors.append(row[at : (at := at + prod(size))].view(size))
            self._boxes.append(HeldBox(tuple(map(add, origin, offset)), size, ranks))
        return self

    def __repr__(self) -> str:
        return f"Shards({self.shape}, {self.dtype}, with {len(self._boxes)} boxes here)"

    def _check(self, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor) or is_dtensor(tensor) or tensor.layout is not torch.strided:
            kind = tensor.layout if type(tensor) is torch.Tensor else type(tensor).__name__
            raise InvalidArgument(f"a part of Shards must be a dense tensor of this rank's, not a {kind}")
        if tensor.dtype != self.dtype:
            raise InvalidArgument(f"a part is {tensor.dtype}, but the whole tensor is {self.dtype}")

    def _inside(self, offset: Iterable[int], shape: Shape) -> Shape:
        at = _counts(offset, "offset")
        stops = zip(map(add, at, shape), self.shape, strict=False)
        if not len(at) == len(shape) == len(self.shape) or any(stop > length for stop, length in stops):
            raise InvalidArgument(f"a part of {shape} at {at} does not fit a tensor of {self.shape}")
        return at


def boxes_of_run(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """In order, the offset and shape of the few boxes that make up a run of elements in C order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    rest, row = shape[1:], prod(shape[1:])
    while start < stop:
        number, into = divmod(start, row)
        if not into and (rows := (stop - start) // row):
            yield (number, *[0] * len(rest)), (rows, *rest)
            start += rows * row
        else:
            end = min(row, stop - number * row)
            yield from (((number, *at), (1, *size)) for at, size in boxes_of_run(rest, into, end))
            start += end - into


def _counts(values: Iterable[int], name: str) -> Shape:
    try:
        counts = tuple(map(index, values))
    except TypeError:
        counts = (-1,)
    if counts and min(counts) < 0:
        raise InvalidArgument(f"{name} must be whole numbers from 0 up, in a list or a tuple, not {values!r}")
    return counts


def _ranks(holders: Iterable[int] | None) -> tuple[int, ...] | None:
    if holders is None:
        return None
    try:
        return _in_order(holders if type(holders) is range else tuple(holders))  # A range hashes at once.
    except TypeError:
        raise InvalidArgument(f"holders must be a list of ranks, not {holders!r}") from None


@lru_cache(maxsize=256)
def _in_order(holders: tuple[int, ...] | range) -> tuple[int, ...]:
    """Boxes with the same holders get one tuple, so a save need not compare thousands of ranks."""
    return tuple(sorted(set(_counts(holders, "holders"))))
