"""Remembers where tensors lie, and keeps no memory alive.

It refers to their storages: `Module.to` may swap a tensor, which torch refuses if it has a weak reference.
"""

import weakref
from typing import NamedTuple

import torch


class _View(NamedTuple):
    storage: "weakref.ref[torch.UntypedStorage]"
    storage_bytes: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class WeakViews:
    """Tensors by number. Whichever thread frees the memory of one adds it to `freed`."""

    def __init__(self) -> None:
        self.freed: set[int] = set()
        self._views: dict[int, _View] = {}

    def note(self, number: int, tensor: torch.Tensor) -> None:
        storage, freed = tensor.untyped_storage(), self.freed
        reference = weakref.ref(storage, lambda _: freed.add(number))
        self._views[number] = _View(
            reference,
            storage.nbytes(),
            tensor.dtype,
            int(tensor.storage_offset()),
            tensor.shape,
            tensor.stride(),
        )
        freed.discard(number)

    def get(self, number: int) -> torch.Tensor | None:
        view = self._views[number]
        if (storage := view.storage()) is None or storage.nbytes() != view.storage_bytes:
            return None
        empty = torch.empty(0, dtype=view.dtype, device=storage.device)
        return empty.set_(storage, view.offset, view.shape, view.strides)
