"""Tensors' bytes where the host can read them, with few waits for a device."""

import ctypes
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.state.tensors import bytes_of, is_dense

# Packing needs twice as much of the device for a moment. Beside a transfer this large, a wait costs little.
_TRANSFER_BYTES = 64 << 20
_USUAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64)


def is_on_host(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def memory_of(tensor: torch.Tensor) -> memoryview:
    """A host tensor's values in C order, with no copy if it is dense. Read them before the tensor changes.

    It does without `numpy()`, after which torch refuses for ever to resize the tensor.
    """
    if not tensor.nbytes:
        return memoryview(b"")
    if not tensor.untyped_storage().data_ptr():
        raise UnsupportedState("a tensor has no data, because its storage was freed; put it back first")
    if not is_dense(tensor):
        tensor = bytes_of(tensor)
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory)


def fetch(tensors: Sequence[torch.Tensor]) -> list[memoryview]:
    """`memory_of` each plain tensor, wherever it is. Those of one device are packed, and come together."""
    fetched = [memoryview(b"")] * len(tensors)
    transfers: dict[tuple[torch.device, int], list[int]] = defaultdict(list)
    total = 0
    for at, tensor in enumerate(tensors):
        if is_on_host(tensor):
            fetched[at] = memory_of(tensor)
        elif tensor.nbytes >= _TRANSFER_BYTES:
            fetched[at] = memory_of(bytes_of(tensor).cpu())
        elif tensor.nbytes:
            total += tensor.nbytes
            transfers[tensor.device, total // _TRANSFER_BYTES].append(at)
    for indexes in transfers.values():
        by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
        for at in indexes:
            by_dtype[tensors[at].dtype].append(at)
        packs = [_pack([tensors[at] for at in own]) for own in by_dtype.values()]
        packed, start = memory_of(torch.cat(packs).cpu()), 0
        for own in by_dtype.values():
            for at in own:
                fetched[at] = packed[start : (start := start + tensors[at].nbytes)]
    return fetched


def _pack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The bytes of tensors of one dtype. Viewing each as bytes costs more than its copy, so most are not."""
    flatten = torch.Tensor.flatten if tensors[0].dtype in _USUAL_DTYPES else bytes_of
    with torch.no_grad():
        return bytes_of(torch.cat(list(map(flatten, tensors))))
