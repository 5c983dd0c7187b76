"""Where each tensor goes in the image. Built once, and reused while the state keeps its form."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.boxes import Patch, Spread, stored_patches
from mithril_ckpt.format.manifest import MAX_ENTRIES, Box, Entry
from mithril_ckpt.format.pieces import MAX_IMAGE_BYTES, block_bytes_for, geometry_for
from mithril_ckpt.format.tree import Part, digest
from mithril_ckpt.snapshot.copy_plan import Batch, TensorScan
from mithril_ckpt.state.found_tensors import Forms, FoundTensors
from mithril_ckpt.state.meshes import Holders, Meshes, MeshPosition
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.tensors import DTYPE_NAMES, order_of

ALIGN_BYTES = 64
# A CPU tensor this small costs less to copy now than to guard, and it is often a counter.
_EAGER_BYTES = 64


class _Stored(NamedTuple):
    tensor: int
    patch: Patch | None  # None for the whole local tensor.
    box: Box
    nbytes: int


class _BatchLayout:
    """The boxes of one batch."""

    def __init__(self, stored: list[_Stored], start: int) -> None:
        self.indices = [one.tensor for one in stored]
        self._patches = [(at, one.patch) for at, one in enumerate(stored) if one.patch is not None]
        self.start = self.stop = start
        for one in stored:
            one.box.position = self.stop
            self.stop += one.nbytes + -one.nbytes % ALIGN_BYTES
        self._rows = np.array(self.indices, np.intp)
        self._offsets = np.array([one.box.position for one in stored], np.int64)
        self._sizes = np.array([one.nbytes for one in stored], np.int64)

    def batch(self, local: Sequence[torch.Tensor], scan: TensorScan | None) -> Batch:
        tensors = list(map(local.__getitem__, self.indices))
        for at, patch in self._patches:
            tensors[at] = tensors[at].detach()[_slices(patch)]
        rows = scan.rows.take(self._rows, 0) if scan and not self._patches else None
        return Batch(tensors, self._offsets, self._sizes, self.start, self.stop, rows)


def _slices(patch: Patch) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(patch.local_offset, patch.shape, strict=True))


class Layout:
    """The manifest's entries, and the two batches that fill the image. It holds no tensor."""

    def __init__(self, found: FoundTensors, place: Place, overlap: bool, meshes: Meshes) -> None:
        if len(found.local) > MAX_ENTRIES:
            raise UnsupportedState(f"the state has more than {MAX_ENTRIES} tensors; stack the small ones")
        self.forms = Forms(found)
        self.balance = self.shared_bytes = 0
        self._describe(found, place, meshes)
        self._place(found, overlap)
        self.entries_json = msgspec.json.encode(self.entries)
        self.outlines = self._outline() if place.world > 1 else {}

    def batches(self, found: FoundTensors) -> tuple[Batch, Batch]:
        local, scan = found.local, found.scan
        if self.forms.has_lazy_signs(found):
            local, scan = [tensor.detach().resolve_conj().resolve_neg() for tensor in local], None
        return self.eager.batch(local, scan), self.deferred.batch(local, scan)

    def _describe(self, found: FoundTensors, place: Place, meshes: Meshes) -> None:
        self.entries: list[Entry] = []
        self._positions: dict[int, MeshPosition] = {}
        self._across_replicas: set[int] = set()
        numbers: dict[Spread, int] = {}
        forms = self.forms
        for index, (path, scope) in enumerate(found.origins):
            spec, holders = found.specs.get(index), scope.holders
            dtype = "bytes" if scope.payload else DTYPE_NAMES[forms.dtypes[index]]
            shape = tuple(forms.shapes[index] if spec is None else spec.shape)
            # Interned, because msgspec leaves a default out only if it is the same object.
            entry = Entry(path, dtype, shape, (), scope.role, sys.intern(forms.devices[index].type))
            entry.dtensor, entry.alias = spec is not None, forms.aliases.get(index)
            entry.local = scope.of_dtensor and spec is None
            if order := order_of(found.local[index]):
                entry.order = order
            entry.own_order = scope.optimizer_state and order != scope.parameter_order
            entry.overlaps = index in self.forms.overlaps
            self.entries.append(entry)
            if place.joined and scope.role == "plain" and self._is_parameter(found, index):
                holders = Holders(holders.group, True)
            if holders.replicas:
                self._across_replicas.add(index)
            if position := meshes.position(spec, holders, path):
                self._positions[index] = position
                entry.spread = numbers.setdefault(position.spread, len(numbers))
        self.spreads = list(numbers)
        self._spread_digests = {spread: digest(msgspec.json.encode(spread)) for spread in numbers}
        lines: dict[Any, list[Entry]] = defaultdict(list)
        for index, (spread, _) in self._positions.items():
            if index not in self.forms.aliases:
                key = (spread.mesh, spread.first, spread.strides, spread.ranks, *spread.holder_axes)
                lines[key].append(self.entries[index])
        for line in lines.values():
            start, total = 0, sum(entry.nbytes for entry in line)
            # By path, because the holders may have filled their dicts in different orders.
            for entry in sorted(line, key=lambda entry: msgspec.json.encode(entry.path)):
                entry.line = (start, total)
                start += entry.nbytes

    def _is_parameter(self, found: FoundTensors, index: int) -> bool:
        return isinstance(found.live[index], torch.nn.Parameter) or bool(found.owned and found.owned[index])

    def _boxes(self, found: FoundTensors, index: int) -> list[_Stored]:
        entry, tensor, position = self.entries[index], found.local[index], self._positions.get(index)
        nbytes = entry.nbytes
        if position is None:
            if not nbytes or entry.alias is not None:
                return []
            return [_Stored(index, None, Box((0,) * len(entry.shape), entry.shape, 0), nbytes)]
        spread, coordinate = position
        if coordinate is None:
            return []
        has_bytes = entry.alias is None
        patches = stored_patches(spread, coordinate, entry.shape, entry.line, nbytes) if has_bytes else []
        # Summed over the mesh, both terms cancel only if every rank saw the same entry and all was stored.
        form = (entry.path, entry.dtype, entry.shape, entry.line, self._spread_digests[spread])
        identity = msgspec.json.encode(form)
        per_element, per_rank = digest(identity), digest(identity + b"+")
        self.balance += per_element * sum(prod(patch.shape) for patch in patches) + per_rank
        if not any(coordinate):
            self.balance -= per_element * (prod(entry.shape) if has_bytes else 0) + per_rank * spread.size
        stored = []
        for patch in patches:
            box, size = Box(patch.offset, patch.shape, 0), prod(patch.shape) * tensor.element_size()
            stored.append(_Stored(index, None if patch.shape == tensor.shape else patch, box, size))
        return stored

    def _may_wait(self, found: FoundTensors, index: int) -> bool:
        tensor = found.local[index]
        owned = found.origins[index][1].optimizer_state or (bool(found.owned) and found.owned[index])
        # An inference tensor has no version counter to tell of later writes.
        return owned and not tensor.is_inference() and not (tensor.is_cpu and tensor.nbytes <= _EAGER_BYTES)

    def _place(self, found: FoundTensors, overlap: bool) -> None:
        eager: list[_Stored] = []
        deferred: list[_Stored] = []
        for index, entry in enumerate(self.entries):
            if stored := self._boxes(found, index):
                entry.boxes = tuple(one.box for one in stored)
                (deferred if overlap and self._may_wait(found, index) else eager).extend(stored)
                if index in self._across_replicas:
                    self.shared_bytes += sum(one.nbytes for one in stored)
        nbytes = sum(one.nbytes for one in eager + deferred)
        if nbytes > MAX_IMAGE_BYTES // 2:
            raise UnsupportedState(f"this rank's state is {nbytes} bytes, too much for one image; shard it")
        block_bytes = block_bytes_for(nbytes)
        self.eager = _BatchLayout(eager, 0)
        self.deferred = _BatchLayout(deferred, self.eager.stop + -self.eager.stop % block_bytes)
        self.geometry = geometry_for(self.deferred.stop, block_bytes)
        self.deferred.stop = self.geometry.image_bytes
        self.eager.stop = self.deferred.start = self.deferred.start if deferred else self.deferred.stop
        self.devices = {self.forms.devices[one.tensor] for one in eager + deferred}

    def _outline(self) -> dict[Part, tuple[int, list[int]]]:
        """Per top-level key: a digest of its entries, and those whose content ranks have to compare."""
        forms: dict[Part, list[Any]] = defaultdict(list)
        unmarked: dict[Part, list[int]] = defaultdict(list)
        digests = list(self._spread_digests.values())
        for index, entry in enumerate(self.entries):
            if entry.role in ("plain", "replicated"):
                mesh = digests[entry.spread] if entry.spread is not None and entry.role == "plain" else None
                forms[entry.path[0]].append((entry.path, entry.dtype, entry.shape, mesh))
                if entry.spread is None:
                    unmarked[entry.path[0]].append(index)
        return {key: (digest(msgspec.json.encode(form)), unmarked[key]) for key, form in forms.items()}
