"""The tensors that a walk found, and whether they still look as they did when their layout was made."""

from collections import Counter
from functools import cached_property
from operator import attrgetter, eq
from typing import Any

import numpy as np
import torch

from mithril_ckpt.snapshot.copy_plan import scan_tensors
from mithril_ckpt.state.meshes import has_empty_shards, local_patches
from mithril_ckpt.state.tensors import (
    PLAIN,
    check_storable,
    extent_of,
    is_dtensor,
    local_tensor,
    overlaps_among,
)
from mithril_ckpt.state.walk import Walk

_FORM = tuple(map(attrgetter, ("shape", "dtype", "device")))


class FoundTensors:
    """`live` are the state's own tensors, and `local` the plain ones with this rank's bytes of each."""

    def __init__(self, walk: Walk, find_owned: bool) -> None:
        self.origins, self.live, self.first_part = walk.origins, walk.tensors, walk.first_part
        self.kinds = list(map(type, self.live))
        self.local: list[torch.Tensor] = self.live
        self.specs: dict[int, Any] = {}
        if not set(self.kinds) <= PLAIN:
            self._unwrap()
        self.ids = list(map(id, self.live))
        self.owned = list(map(walk.owned.__contains__, self.ids)) if find_owned and walk.owned else []
        self.scan = scan_tensors(self.local)

    @cached_property
    def addresses(self) -> list[int]:
        try:
            addresses = list(map(torch.Tensor.data_ptr, self.local))
        except RuntimeError:
            self.check()
            raise
        if all(addresses):
            return addresses
        return [address or -one for address, one in zip(addresses, self.ids, strict=True)]  # Empty: none.

    def _unwrap(self) -> None:
        self.local = list(self.live)
        one_of_each = dict(zip(self.kinds, self.live, strict=True))
        sharded = {kind for kind, one in one_of_each.items() if is_dtensor(one)}
        for index, kind in enumerate(self.kinds):
            if kind in sharded:
                tensor = self.live[index]
                self.specs[index] = tensor._spec
                self.local[index] = local_tensor(tensor._local_tensor, self.origins[index][0])
            elif kind not in PLAIN:
                self.local[index] = local_tensor(self.live[index], self.origins[index][0])

    def check(self) -> None:
        for tensor, (path, _) in zip(self.local, self.origins, strict=True):
            check_storable(tensor, path)

    def suspects(self) -> list[int]:
        """The tensors that start at the same address as another, leaving out the parts of `Shards`."""
        addresses = self.addresses[: self.first_part]
        if len(set(addresses)) == len(addresses):
            return []
        counts = Counter(addresses)
        return [index for index, address in enumerate(addresses) if counts[address] > 1]

    def aliases(self, suspects: list[int]) -> dict[int, int]:
        firsts: dict[Any, int] = {}
        aliases = {}
        for index in suspects:
            tensor, scope, spec = self.local[index], self.origins[index][1], self.specs.get(index)
            view: tuple[Any, ...] = (tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
            # A rank with an empty shard cannot compare addresses, and all ranks must come to one answer.
            memory = self.ids[index] if spec is not None and has_empty_shards(spec) else self.addresses[index]
            sharing = (scope.role, scope.holders, scope.payload, spec)
            first = firsts.setdefault((memory, tensor.device, tensor.dtype, view, sharing), index)
            if first != index:
                aliases[index] = first
        return aliases


class Forms:
    """All that a layout depends on. It holds no tensor, so a parameter that the user drops is freed."""

    def __init__(self, found: FoundTensors) -> None:
        found.check()
        for index, spec in found.specs.items():
            local_patches(spec, tuple(found.local[index].shape), found.origins[index][0])
        self._signature = (found.origins, found.kinds, found.owned, found.specs)
        self.shapes, self.dtypes, self.devices = (list(map(get, found.local)) for get in _FORM)
        self.strides = list(map(torch.Tensor.stride, found.local))
        # DLPack does not tell uint8 from uint4, nor int8 from int4.
        self._of_bytes = [index for index, dtype in enumerate(self.dtypes) if dtype.itemsize == 1]
        self._has_complex = any(dtype.is_complex for dtype in set(self.dtypes))
        self._extents = np.array(list(map(extent_of, found.local)), np.int64)
        self.overlaps = self._find_overlaps(found)
        self._look_at_memory(found)
        self.aliases, self._scan = found.aliases(self._suspects), found.scan

    def _look_at_memory(self, found: FoundTensors) -> None:
        self._ids, self._addresses, self._suspects = found.ids, found.addresses, found.suspects()
        self._has_negative = any(map(torch.Tensor.is_neg, found.local))

    def _find_overlaps(self, found: FoundTensors) -> set[int]:
        starts = np.array(found.addresses, np.int64)
        return overlaps_among(starts, starts + self._extents)

    def matches(self, found: FoundTensors) -> bool:
        if (found.origins, found.kinds, found.owned, found.specs) != self._signature:
            return False
        if self._is_unmoved(found):
            found.addresses = self._addresses
        elif not self._has_same_forms(found):
            return False
        return found.aliases(self._suspects) == self.aliases

    def _is_unmoved(self, found: FoundTensors) -> bool:
        """The usual case, settled without a question to each tensor."""
        if not found.scan or not found.scan.equals(self._scan) or found.ids != self._ids:
            return False
        return all(found.local[index].dtype == self.dtypes[index] for index in self._of_bytes)

    def _has_same_forms(self, found: FoundTensors) -> bool:
        # Each question to a tensor costs as much as the rest of its capture; its address settles its device.
        moved = (found.ids, found.addresses) != (self._ids, self._addresses)
        try:
            forms = (self.shapes, self.dtypes, self.devices) if moved else (self.shapes, self.dtypes)
            for get, known in zip(_FORM, forms, strict=False):
                if not all(map(eq, map(get, found.local), known)):
                    return False
            known_strides = found.scan and self._scan and found.scan.forms == self._scan.forms
            if not known_strides and not all(map(eq, map(torch.Tensor.stride, found.local), self.strides)):
                return False
        except RuntimeError:  # A nested tensor has no shape; a new layout will say so.
            return False
        if moved:
            without_memory = (self.shapes[at] for at, address in enumerate(found.addresses) if address < 0)
            if min(found.addresses, default=0) < 0 and any(shape.numel() for shape in without_memory):
                return False  # A storage was freed.
            if found.addresses != self._addresses and self._find_overlaps(found) != self.overlaps:
                return False
            self._look_at_memory(found)
        self._scan = found.scan
        return True

    def has_lazy_signs(self, found: FoundTensors) -> bool:
        """Negative and conjugate views keep their values' sign in a flag that a copy of memory would lose."""
        return self._has_negative or (self._has_complex and any(map(torch.Tensor.is_conj, found.local)))
