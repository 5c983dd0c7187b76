"""Tensors that lie in files, and take memory only while some of their bytes are being read.

torch's own mappings are private and writable. The kernel refuses one that is larger than its memory, and a
page that was read cannot safely be given back. These are read-only, so dropping a page never loses anything.
"""

import mmap
import os
import sys
import threading
import warnings
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import prod
from typing import IO, Any, NamedTuple
from unittest import mock

import torch

from mithril_ckpt import _native
from mithril_ckpt.format.boxes import Shape
from mithril_ckpt.state.tensors import extent_of, order_of
from mithril_ckpt.tiers.shared_memory import HUGE_PAGE_BYTES

_LONGEST_ROW = 1 << 18  # In elements. One that is longer is put together only in part.
_RESULTS_KEPT = 2  # Windows are read nearly in order, so some come late for the result before the newest.

_Compute = Callable[[], Mapping[str, torch.Tensor]]


class Shard(NamedTuple):
    offset: Shape
    tensor: torch.Tensor


class MappedFiles:
    """Owns the mappings. One thread at a time may use it; where there are several, they hold `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._starts: list[int] = []  # The mappings' addresses, in order.
        self._mappings: dict[int, tuple[_native.Mapping, int]] = {}  # By address, each with its size.
        # The tensors that are in no file, by their storage's address: their memory, and what fills a box.
        self._made: dict[int, tuple[mmap.mmap, Callable[[torch.Tensor, list[range]], None]]] = {}
        self._results: dict[_Compute, Mapping[str, torch.Tensor]] = {}  # The newest is last.

    def storage(self, path: str | os.PathLike[str]) -> torch.UntypedStorage:
        """All of a file. A write to it would end the process."""
        if (name := os.fspath(path)) not in self._storages:
            with open(name, "rb") as file:
                nbytes = os.fstat(file.fileno()).st_size
                mapping = _native.Mapping(file.fileno(), nbytes, False)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given buffer is not writable")
                self._storages[name] = storage = torch.frombuffer(
                    mapping, dtype=torch.uint8
                ).untyped_storage()
            self._mappings[storage.data_ptr()] = mapping, nbytes
            insort(self._starts, storage.data_ptr())
        return self._storages[name]

    @contextmanager
    def in_place_of_torchs(self) -> Iterator[None]:
        """For `torch.load` and safetensors, which take no mapping as an argument."""
        with mock.patch.object(torch.UntypedStorage, "from_file", lambda path, *_, **__: self.storage(path)):
            yield

    def join(self, shape: Shape, shards: list[Shard]) -> torch.Tensor:
        """The tensor that the shards make up. It has their values only inside `reading`."""
        dtype = shards[0].tensor.dtype
        order = next(filter(None, (order_of(shard.tensor) for shard in shards)), range(len(shape)))
        strides = torch.empty_permuted(shape, tuple(order), device="meta").stride()

        def fill(whole: torch.Tensor, box: list[range]) -> None:
            for shard in shards:
                self._copy_overlap(shard, whole, box)

        return self._make(shape, dtype, fill).as_strided(shape, strides)

    def derive(self, like: torch.Tensor, compute: _Compute, name: str) -> torch.Tensor:
        """What `compute()[name]` will be. It has those values only inside `reading`, as do its slices."""

        def fill(part: torch.Tensor, box: list[range]) -> None:
            result = self._result(compute)[name]
            same = result.as_strided(
                part.shape, part.stride(), int(result.storage_offset()) + int(part.storage_offset())
            )
            self._copy_overlap(Shard((0,) * part.ndim, same), part, box)

        if not (like.ndim and like.numel()):
            return compute()[name]
        return self._make(like.shape, like.dtype, fill).view(like.shape)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """For code that might write to it. Not from malloc, which would keep the memory for each thread."""
        if not tensor.numel():
            return tensor
        copy = torch.frombuffer(mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE), dtype=tensor.dtype)
        with self.reading(tensor, 0, tensor.nbytes):
            return copy.view(tensor.shape).copy_(tensor.detach())

    @contextmanager
    def reading(self, tensor: torch.Tensor, start: int, stop: int) -> Iterator[None]:
        """Around a read of these bytes of any tensor, counted in row-major order."""
        memory, fill = self._made.get(tensor.untyped_storage().data_ptr(), (None, None))
        if fill:
            for box in _boxes(tensor.shape, start // tensor.itemsize, stop // tensor.itemsize):
                fill(tensor, box)
        yield
        if memory:
            memory.madvise(mmap.MADV_DONTNEED)
        else:
            self._drop_pages(tensor)

    def _make(
        self, shape: Shape, dtype: torch.dtype, fill: Callable[[torch.Tensor, list[range]], None]
    ) -> torch.Tensor:
        memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        flat = torch.frombuffer(memory, dtype=dtype)
        self._made[flat.data_ptr()] = memory, fill
        return flat

    def _result(self, compute: _Compute) -> Mapping[str, torch.Tensor]:
        if compute not in self._results:
            if len(self._results) == _RESULTS_KEPT:
                del self._results[next(iter(self._results))]
            self._results[compute] = {name: one.contiguous() for name, one in compute().items()}
        return self._results[compute]

    def _copy_overlap(self, shard: Shard, whole: torch.Tensor, box: list[range]) -> None:
        source, target = shard.tensor, whole
        for dim, (wanted, at) in enumerate(zip(box, shard.offset, strict=True)):
            low, high = max(wanted.start, at), min(wanted.stop, at + source.shape[dim])
            if low >= high:
                return
            source, target = source.narrow(dim, low - at, high - low), target.narrow(dim, low, high - low)
        # As bytes if they are small, because some such dtypes have no copy kernel.
        as_kind = torch.uint8 if whole.itemsize == 1 else whole.dtype
        target.view(as_kind).copy_(source.view(as_kind))
        self._drop_pages(source)

    def _drop_pages(self, tensor: torch.Tensor) -> None:
        """With those around it, which the kernel maps in the same fault."""
        if at := bisect_right(self._starts, address := tensor.data_ptr()):
            (mapping, nbytes), low = self._mappings[self._starts[at - 1]], address - self._starts[at - 1]
            if low < nbytes:
                high = low + extent_of(tensor)
                high = min(high + -high % HUGE_PAGE_BYTES, nbytes)
                mapping.advise(mmap.MADV_DONTNEED, low - low % HUGE_PAGE_BYTES, high)


def has_our_byte_order(archive: IO[bytes]) -> bool:
    """Of a zip file from `torch.save`. `torch.load` swaps another's bytes in place."""
    reader: Any = torch._C.PyTorchFileReader(archive)
    order = reader.get_record("byteorder") if reader.has_record("byteorder") else b"little"
    archive.seek(0)
    return bool(order == sys.byteorder.encode())


def _boxes(shape: Shape, first: int, last: int) -> Iterator[list[range]]:
    """Boxes that hold these elements, counted in row-major order, and few others."""
    row = prod(shape[1:])
    rows = range(first // row, -(-last // row))
    if row <= _LONGEST_ROW:
        yield [rows, *map(range, shape[1:])]
        return
    for at in rows:
        for inner in _boxes(shape[1:], max(first - at * row, 0), min(last - at * row, row)):
            yield [range(at, at + 1), *inner]
