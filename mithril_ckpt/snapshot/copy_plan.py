"""Describes live tensors as the int64 tables that the native code runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mithril_ckpt import _native
from mithril_ckpt._native import LAYOUT_MAX_DIMS
from mithril_ckpt.errors import UnsupportedState

Table = NDArray[np.int64]

NO_LAYOUTS: Table = np.empty((0, 3 + 2 * LAYOUT_MAX_DIMS), np.int64)
HOST = 1 << 32  # The place of host tensors: DLPack's code for the CPU.
# A view of a freed storage reports its offset as its address, so a low address earns a second look.
_SUSPECT_BELOW = 1 << 36
# By dtype: the bytes of one float, and the bits of infinity. NaN is whatever lies above that.
_INFINITIES = {
    name: bits
    for names, bits in (
        ("float8_e5m2", (1, 0x7C)),
        ("float16 complex32", (2, 0x7C00)),
        ("bfloat16 bcomplex32", (2, 0x7F80)),
        ("float32 complex64", (4, 0x7F80 << 16)),
        ("float64 complex128", (8, 0x7FF0 << 48)),
    )
    for name in names.split()
}
# These have no infinity.
_NANS = {"float8_e4m3fn": 0x7F, "float8_e4m3fnuz": 0x80, "float8_e5m2fnuz": 0x80, "float8_e8m0fnu": 0xFF}


@dataclass
class Batch:
    """Tensors and their places in the image. Bytes of [start, stop) that none of them covers become zero.

    The tensors are plain and strided, on any device; each is stored in row-major order.
    """

    tensors: Sequence[torch.Tensor]
    offsets: Table  # Ascending image positions, each a multiple of 64.
    sizes: Table  # In bytes, all positive.
    start: int
    stop: int
    rows: Table | None = None  # From a `TensorScan` of the tensors in this same save, if there was one.
    limits: Table | None = None  # Per tensor, what `limit_for` gave.
    flags: NDArray[np.uint8] | None = None  # Per tensor, set by the copy if it reaches its limit.


def limit_for(dtype: str, *, infinity: bool) -> tuple[int, int]:
    """What makes the native code find NaN in this dtype, and perhaps infinity. Zeros if it has neither."""
    if dtype in _INFINITIES:
        item_bytes, bits = _INFINITIES[dtype]
        return item_bytes, bits if infinity else bits + 1
    return (1, _NANS[dtype]) if dtype in _NANS else (0, 0)


@dataclass
class CopyPlan:
    """What one device has to copy."""

    tensors: Sequence[torch.Tensor]
    runs: Table  # (address, position, nbytes) per tensor.
    layouts: Table  # A `struct layout` per tensor that is not contiguous.

    def storages(self) -> list[torch.UntypedStorage]:
        """What keeps the addresses valid. Holding the tensors would not: `t.data = ...` swaps the storage."""
        return list(map(torch.Tensor.untyped_storage, self.tensors))


class Located(NamedTuple):
    """Where tensors are at this moment, an entry each. Equal `places` mean the same device."""

    addresses: Table
    sizes: Table
    contiguous: Table
    places: Table

    def select(self, indexes: Table) -> "Located":
        return Located(*(column[indexes] for column in self))


class TensorScan(NamedTuple):
    """All that one native pass tells: a row of `Located` per tensor, and their dtypes, shapes and strides."""

    rows: Table
    forms: bytes

    def equals(self, other: "TensorScan | None") -> bool:
        return other is not None and self.forms == other.forms and self.rows.tobytes() == other.rows.tobytes()


def scan_tensors(tensors: Sequence[torch.Tensor]) -> TensorScan | None:
    """None if this torch, or one of the tensors, has to be asked through Python."""
    table = np.empty((len(tensors), 4), np.int64)
    forms = _native.describe(tuple(tensors), torch.Tensor, table)
    if forms is None:
        return None
    places = table[:, 3]
    places[places >> 32 == HOST >> 32] = HOST
    return TensorScan(table, forms)


def locate(tensors: Sequence[torch.Tensor], table: Table | None = None) -> Located:
    """Asked afresh at every save, since addresses and strides can change under the same shape."""
    if table is None and (scan := scan_tensors(tensors)):
        table = scan.rows
    if table is None:
        table = np.empty((len(tensors), 4), np.int64)
        seen = {torch.device("cpu"): HOST}
        for row, t in zip(table, tensors, strict=True):
            row[:] = t.data_ptr(), t.nbytes, t.is_contiguous(), seen.setdefault(t.device, len(seen))
    located = Located(*table.T)
    for index in np.flatnonzero((located.addresses < _SUSPECT_BELOW) & (located.sizes > 0)).tolist():
        tensor = tensors[index]
        if not tensor.untyped_storage().data_ptr():
            raise UnsupportedState(
                f"A {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device} has no memory "
                "behind it: it is on the meta device, or its storage was freed. Materialise it first."
            )
    return located


def make_plan(tensors: Sequence[torch.Tensor], located: Located, offsets: Table) -> CopyPlan:
    runs = np.stack((located.addresses, offsets, located.sizes), axis=1, dtype=np.int64)
    layouts = []
    tensors = list(tensors)
    for index in np.flatnonzero(located.contiguous == 0).tolist():
        if layout := _layout(tensors[index]):
            layouts.append([index, *layout])
        else:
            packed = tensors[index].detach().contiguous()
            tensors[index], runs[index, 0] = packed, packed.data_ptr()
    return CopyPlan(tensors, runs, np.array(layouts, np.int64) if layouts else NO_LAYOUTS)


def _layout(tensor: torch.Tensor) -> list[int] | None:
    """Cell size, dimensions, shape and strides, with adjacent dimensions merged. None if too many stay."""
    cell_bytes = item_bytes = tensor.element_size()
    shape: list[int] = []
    strides: list[int] = []
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size == 1:
            continue
        if not shape and stride * item_bytes == cell_bytes:
            cell_bytes *= size
        elif shape and stride * item_bytes == shape[0] * strides[0]:
            shape[0] *= size
        else:
            shape.insert(0, size)
            strides.insert(0, stride * item_bytes)
    if not 0 < len(shape) <= LAYOUT_MAX_DIMS:
        return None
    padding = [0] * (LAYOUT_MAX_DIMS - len(shape))
    return [cell_bytes, len(shape), *shape, *padding, *strides, *padding]
