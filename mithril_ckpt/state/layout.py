"""Where each tensor goes in the image. Built once, and reused while the state keeps its form."""

import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from math import prod
from operator import attrgetter, eq
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.boxes import Patch, Spread, stored_patches
from mithril_ckpt.format.manifest import MAX_ENTRIES, Box, Entry
from mithril_ckpt.format.pieces import MAX_IMAGE_BYTES, block_bytes_for, geometry_for
from mithril_ckpt.format.tree import Part, digest
from mithril_ckpt.snapshot.copy_plan import Batch, TensorScan, scan_tensors
from mithril_ckpt.state.meshes import Holders, Meshes, MeshPosition, has_empty_shards, local_patches
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.tensors import (
    DTYPE_NAMES,
    PLAIN,
    check_storable,
    extent_of,
    is_dtensor,
    local_tensor,
    order_of,
)
from mithril_ckpt.state.walk import Walk

ALIGN_BYTES = 64
# A CPU tensor this small costs less to copy now than to guard, and it is often a counter.
_EAGER_BYTES = 64
_FORM = tuple(map(attrgetter, ("shape", "dtype", "device")))


class FoundTensors:
    """The tensors of one walk, with what decides their layout."""

    def __init__(self, walk: Walk, find_owned: bool) -> None:
        self.origins, self.live = walk.origins, walk.tensors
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
        sharded = {
            kind for kind, one in dict(zip(self.kinds, self.live, strict=True)).items() if is_dtensor(one)
        }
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
        """The tensors that start at the same address as another."""
        if len(set(self.addresses)) == len(self.addresses):
            return []
        counts = Counter(self.addresses)
        return [index for index, address in enumerate(self.addresses) if counts[address] > 1]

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
    """It holds no tensor, so a parameter that the user drops is freed."""

    def __init__(self, found: FoundTensors, place: Place, overlap: bool, meshes: Meshes) -> None:
        if len(found.local) > MAX_ENTRIES:
            raise UnsupportedState(f"the state has more than {MAX_ENTRIES} tensors; stack the small ones")
        found.check()
        for index, spec in found.specs.items():
            local_patches(spec, tuple(found.local[index].shape), found.origins[index][0])
        self._signature = (found.origins, found.kinds, found.owned, found.specs)
        self._forms = [list(map(get, found.local)) for get in _FORM]
        self._strides = list(map(torch.Tensor.stride, found.local))
        # DLPack does not tell uint8 from uint4, nor int8 from int4.
        self._of_bytes = [index for index, dtype in enumerate(self._forms[1]) if dtype.itemsize == 1]
        self._has_complex = any(dtype.is_complex for dtype in set(self._forms[1]))
        self._extents = np.array(list(map(extent_of, found.local)), np.int64)
        self._overlaps = self._find_overlaps(found)
        self._look_at_memory(found)
        self._aliases, self._scan = found.aliases(self._suspects), found.scan
        self.spreads: list[Spread] = []
        self.balance = self.shared_bytes = 0
        self._describe(found, place, meshes)
        self._place(found, overlap)
        self.entries_json = msgspec.json.encode(self.entries)
        self.outlines = self._outline() if place.world > 1 else {}

    def _look_at_memory(self, found: FoundTensors) -> None:
        self._memory, self._suspects = (found.ids, found.addresses), found.suspects()
        self._has_negative = any(map(torch.Tensor.is_neg, found.local))

    def _find_overlaps(self, found: FoundTensors) -> set[int]:
        starts = np.array(found.addresses, np.int64)
        order = np.argsort(starts)
        starts, stops = starts[order], (starts + self._extents)[order]
        inside = starts[1:] < np.maximum.accumulate(stops)[:-1]
        around = stops[:-1] > starts[1:]
        return {*order[1:][inside].tolist(), *order[:-1][around].tolist()}

    def fits(self, found: FoundTensors) -> bool:
        if (found.origins, found.kinds, found.owned, found.specs) != self._signature:
            return False
        if self._is_unmoved(found):
            found.addresses = self._memory[1]
        elif not self._has_same_forms(found):
            return False
        return found.aliases(self._suspects) == self._aliases

    def _is_unmoved(self, found: FoundTensors) -> bool:
        """The usual case, settled without a question to each tensor."""
        if not found.scan or not found.scan.equals(self._scan) or found.ids != self._memory[0]:
            return False
        return all(found.local[index].dtype == self._forms[1][index] for index in self._of_bytes)

    def _has_same_forms(self, found: FoundTensors) -> bool:
        # Each question to a tensor costs as much as the rest of its capture; its address settles its device.
        moved = (found.ids, found.addresses) != self._memory
        try:
            for get, known in zip(_FORM if moved else _FORM[:2], self._forms, strict=False):
                if not all(map(eq, map(get, found.local), known)):
                    return False
            known_strides = found.scan and self._scan and found.scan.forms == self._scan.forms
            if not known_strides and not all(map(eq, map(torch.Tensor.stride, found.local), self._strides)):
                return False
        except RuntimeError:  # A nested tensor has no shape; a new layout will say so.
            return False
        if moved:
            if min(found.addresses, default=0) < 0 and any(
                address < 0 and shape.numel()
                for address, shape in zip(found.addresses, self._forms[0], strict=True)
            ):
                return False  # A storage was freed.
            if found.addresses != self._memory[1] and self._find_overlaps(found) != self._overlaps:
                return False
            self._look_at_memory(found)
        self._scan = found.scan
        return True

    def batches(self, found: FoundTensors) -> tuple[Batch, Batch]:
        local, scan = found.local, found.scan
        # These views keep their values' sign in a flag that a copy of memory would lose.
        if self._has_negative or (self._has_complex and any(map(torch.Tensor.is_conj, local))):
            local, scan = [tensor.detach().resolve_conj().resolve_neg() for tensor in local], None
        return self.eager.batch(local, scan), self.deferred.batch(local, scan)

    def _describe(self, found: FoundTensors, place: Place, meshes: Meshes) -> None:
        self.entries: list[Entry] = []
        self._positions: dict[int, MeshPosition] = {}
        self._across_replicas: set[int] = set()
        numbers: dict[Spread, int] = {}
        for index, ((path, scope), shape, dtype, device) in enumerate(
            zip(found.origins, *self._forms, strict=True)
        ):
            spec, holders = found.specs.get(index), scope.holders
            name = "bytes" if scope.payload else DTYPE_NAMES[dtype]
            # Interned, because msgspec leaves a default out only if it is the same object.
            entry = Entry(
                path,
                name,
                tuple(shape if spec is None else spec.shape),
                (),
                scope.role,
                sys.intern(device.type),
            )
            entry.dtensor, entry.alias = spec is not None, self._aliases.get(index)
            entry.local = scope.of_dtensor and spec is None
            if order := order_of(found.local[index]):
                entry.order = order
            entry.own_order = scope.optimizer_state and order != scope.parameter_order
            entry.overlaps = index in self._overlaps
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
            if index not in self._aliases:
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
        patches = (
            []
            if entry.alias is not None
            else stored_patches(spread, coordinate, entry.shape, entry.line, nbytes)
        )
        # Summed over the mesh, both terms cancel only if every rank saw the same entry and all was stored.
        identity = msgspec.json.encode(
            (entry.path, entry.dtype, entry.shape, entry.line, self._spread_digests[spread])
        )
        per_element, per_rank = digest(identity), digest(identity + b"+")
        self.balance += per_element * sum(prod(patch.shape) for patch in patches) + per_rank
        if not any(coordinate):
            self.balance -= (
                per_element * (prod(entry.shape) if entry.alias is None else 0) + per_rank * spread.size
            )
        return [
            _Stored(
                index,
                None if patch.shape == tensor.shape else patch,
                Box(patch.offset, patch.shape, 0),
                prod(patch.shape) * tensor.element_size(),
            )
            for patch in patches
        ]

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
        payload_bytes = sum(one.nbytes for one in eager + deferred)
        if payload_bytes > MAX_IMAGE_BYTES // 2:
            raise UnsupportedState(
                f"this rank's state is {payload_bytes} bytes, too much for one image; shard it"
            )
        block_bytes = block_bytes_for(payload_bytes)
        self.eager = _BatchLayout(eager, 0)
        self.deferred = _BatchLayout(deferred, self.eager.stop + -self.eager.stop % block_bytes)
        self.geometry = geometry_for(self.deferred.stop, block_bytes)
        self.deferred.stop = self.geometry.image_bytes
        self.eager.stop = self.deferred.start = self.deferred.start if deferred else self.deferred.stop
        self.devices = {self._forms[2][one.tensor] for one in eager + deferred}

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
