"""Where each tensor goes in the image. Built once, and reused while the state keeps its form."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from math import prod
from typing import Any, NamedTuple

import msgspec
import torch

from mithril_ckpt.errors import UnsupportedState, warn
from mithril_ckpt.format.boxes import Patch, Shape, Spread, patches, shard_spans, stored_patches
from mithril_ckpt.format.manifest import MAX_ENTRIES, Box, Entry, Fingerprint
from mithril_ckpt.format.pieces import (
    MAX_BLOCK_BYTES,
    MAX_IMAGE_BYTES,
    MAX_PARTS,
    SharedPart,
    block_bytes_for,
    geometry_for,
)
from mithril_ckpt.format.tree import Part, Path, digest, show
from mithril_ckpt.snapshot.copy_plan import TensorScan
from mithril_ckpt.state.batches import BatchLayout, Stored, lay
from mithril_ckpt.state.found_tensors import Forms, FoundTensors
from mithril_ckpt.state.meshes import Holders, Meshes, MeshPosition
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.shard_layout import ShardLayout
from mithril_ckpt.state.tensors import DTYPE_NAMES, order_of

# A CPU tensor this small costs less to copy now than to guard, and it is often a counter.
_EAGER_BYTES = 64
_LEAST_PART_BYTES = 1 << 20  # A smaller one would save less than its padding and requests cost.


class BoxKey(NamedTuple):
    """Equal for the same elements of the state in any layout."""

    path: Path
    dtype: str
    offset: Shape
    shape: Shape


class Sharing(NamedTuple):
    """The tensors that go into shared parts, by index."""

    guessed: frozenset[int] = frozenset()
    declared: Sequence[int] = ()
    unstored: Sequence[int] = ()  # Those of `declared` that go nowhere, and leave a fingerprint.


class Layout:
    """The manifest's entries, and the batches that fill the image. It holds no tensor.

    `entries` has each tensor's. The parts of a `Shards` have one between them, which is `listed` once.
    """

    def __init__(
        self, found: FoundTensors, place: Place, overlap: bool, meshes: Meshes, sharing: Sharing
    ) -> None:
        if len(found.local) > MAX_ENTRIES:
            raise UnsupportedState(f"the state has more than {MAX_ENTRIES} tensors; stack the small ones")
        self.forms, self.sharing, self._declared = Forms(found), sharing, set(sharing.declared)
        self.balance = self.shared_bytes = 0
        self._unstored = self._never_stored(found)
        self._describe(found, place, meshes)
        self._shards = shards = ShardLayout(found, place, meshes)
        self.listed, self.has_shards = self.entries + shards.entries, bool(shards.entries)
        self.entries += shards.entry_of.values()
        self.balance += shards.balance
        self._across_replicas |= shards.across_replicas
        self._place(found, overlap)
        self.has_fingerprints = any(entry.fingerprints is not None for entry in self.entries)
        self.entries_json = msgspec.json.encode(self.listed)
        self._noted: Mapping[BoxKey, str] | None = None
        self.outlines = self._outline() if place.world > 1 else {}

    def sources(self, found: FoundTensors) -> tuple[list[torch.Tensor], TensorScan | None]:
        """What the batches copy from."""
        if self.forms.has_lazy_signs(found):
            return [tensor.detach().resolve_conj().resolve_neg() for tensor in found.local], None
        return found.local, found.scan

    def note_fingerprints(self, sums: Mapping[BoxKey, str]) -> None:
        """Puts them in the entries, unless these are the ones that it was given last."""
        if sums is self._noted or not self.has_fingerprints:
            return
        for entry in self.entries:
            for one in entry.fingerprints or ():
                one.sums = sums[BoxKey(entry.path, entry.dtype, one.offset, one.shape)]
        self.entries_json, self._noted = msgspec.json.encode(self.listed), sums

    def _never_stored(self, found: FoundTensors) -> set[int]:
        """Another place in the state that has the same tensor may need its bytes to come back."""
        wanted = set(self.sharing.unstored)
        mixed = [pair for pair in self.forms.aliases.items() if len(wanted.intersection(pair)) == 1]
        for pair in mixed[:1]:
            ours, other = (found.origins[at][0] for at in sorted(pair, key=wanted.__contains__, reverse=True))
            warn(
                f"{show(ours)} is stored in spite of store=False, since {show(other)} is the same tensor. "
                "Put that in a FrozenBase with store=False too, or take it out of the state."
            )
        return wanted - {first for _, first in mixed} - self.forms.aliases.keys()

    def _describe(self, found: FoundTensors, place: Place, meshes: Meshes) -> None:
        self.entries: list[Entry] = []
        self._positions: dict[int, MeshPosition] = {}
        self._across_replicas: set[int] = set()
        numbers: dict[Spread, int] = {}
        forms = self.forms
        for index, (path, scope) in enumerate(found.origins[: found.first_part]):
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
            if index in self._unstored and entry.nbytes:
                entry.fingerprints = ()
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
            if index not in self.forms.aliases and self.entries[index].fingerprints is None:
                key = (spread.mesh, spread.first, spread.strides, spread.ranks, *spread.holder_axes)
                # A base has its own line, so its shares stay the same when the rest of the state grows.
                lines[index in self._declared, key].append(self.entries[index])
        for line in lines.values():
            start, total = 0, sum(entry.nbytes for entry in line)
            # By path, because the holders may have filled their dicts in different orders.
            for entry in sorted(line, key=lambda entry: msgspec.json.encode(entry.path)):
                entry.line = (start, total)
                start += entry.nbytes

    def _is_parameter(self, found: FoundTensors, index: int) -> bool:
        return isinstance(found.live[index], torch.nn.Parameter) or bool(found.owned and found.owned[index])

    def _boxes(self, found: FoundTensors, index: int) -> list[Stored]:
        if index >= found.first_part:
            return self._shards.stored[index]
        entry, tensor, position = self.entries[index], found.local[index], self._positions.get(index)
        nbytes = entry.nbytes
        if position is None:
            if not nbytes or entry.alias is not None:
                return []
            return [Stored(index, None, Box((0,) * len(entry.shape), entry.shape, 0), nbytes)]
        spread, coordinate = position
        if coordinate is None:
            return []
        has_bytes = entry.alias is None and entry.fingerprints is None
        held: list[Patch] = []
        if has_bytes:
            held = stored_patches(spread, coordinate, entry.shape, entry.line, nbytes)
        # Summed over the mesh, both terms cancel only if every rank saw the same entry and all was stored.
        form = (entry.path, entry.dtype, entry.shape, entry.line, self._spread_digests[spread])
        identity = msgspec.json.encode(form)
        per_element, per_rank = digest(identity), digest(identity + b"+")
        self.balance += per_element * sum(prod(patch.shape) for patch in held) + per_rank
        if not any(coordinate):
            self.balance -= per_element * (prod(entry.shape) if has_bytes else 0) + per_rank * spread.size
        if entry.fingerprints is not None:  # No share of it, which would change with the number of holders.
            held = patches(shard_spans(spread, coordinate, entry.shape))
        stored = []
        for patch in held:
            box, size = Box(patch.offset, patch.shape, 0), prod(patch.shape) * tensor.element_size()
            stored.append(Stored(index, None if patch.shape == tensor.shape else patch, box, size))
        return stored

    def _may_wait(self, found: FoundTensors, index: int) -> bool:
        tensor = found.local[index]
        owned = found.origins[index][1].optimizer_state or (bool(found.owned) and found.owned[index])
        # An inference tensor has no version counter to tell of later writes.
        return owned and not tensor.is_inference() and not (tensor.is_cpu and tensor.nbytes <= _EAGER_BYTES)

    def _place(self, found: FoundTensors, overlap: bool) -> None:
        """In order: own bytes to copy at once, those that may wait, parts that may, and other parts."""
        own: dict[bool, list[Stored]] = {False: [], True: []}  # By whether they may wait.
        guessed: dict[tuple[bool, Part], list[Stored]] = defaultdict(list)
        declared: list[Stored] = []
        unstored: list[Stored] = []
        for index, entry in enumerate(self.entries):
            stored = self._boxes(found, index)
            if entry.fingerprints is not None:
                entry.fingerprints = tuple(Fingerprint(one.box.offset, one.box.shape, "") for one in stored)
                unstored += stored
            elif stored:
                entry.boxes += tuple(one.box for one in stored)
                may_wait = overlap and self._may_wait(found, index)
                if index in self._declared:
                    declared += stored
                    continue
                # A part for each key, so that a teacher that changes does not take a frozen model with it.
                (guessed[may_wait, entry.path[0]] if index in self.sharing.guessed else own[may_wait]).extend(
                    stored
                )
                if index in self._across_replicas:
                    self.shared_bytes += _bytes_of(stored)
        largest = sorted(guessed, key=lambda key: -_bytes_of(guessed[key]))[: MAX_PARTS - 1]
        for key in list(guessed):
            if key not in largest or _bytes_of(guessed[key]) < _LEAST_PART_BYTES:
                own[key[0]] += guessed.pop(key)
        every = [*chain(*own.values(), *guessed.values()), *declared]
        if (nbytes := _bytes_of(every)) > MAX_IMAGE_BYTES // 2:
            raise UnsupportedState(f"this rank's state is {nbytes} bytes, too much for one image; shard it")
        self.devices = {self.forms.devices[one.tensor] for one in (*every, *unstored)}
        block_bytes, eager_stop = block_bytes_for(nbytes), lay(own[False], 0)
        eager_stop += -eager_stop % block_bytes
        self.geometry = geometry_for(lay(own[True], eager_stop), block_bytes)
        self.parts: tuple[SharedPart, ...] = ()
        eager_stop = eager_stop if own[True] else self.geometry.image_bytes
        self.eager = BatchLayout(own[False], 0, eager_stop)
        waiting, prompt = ([boxes for key, boxes in guessed.items() if key[0] is w] for w in (True, False))
        self.deferred = BatchLayout([*own[True], *chain(*waiting)], eager_stop, self._add_parts(waiting))
        self.slot_bytes = self._add_parts(prompt)
        self.unchanged = BatchLayout([*chain(*prompt)], self.deferred.stop, self.slot_bytes)
        self.guessed = BatchLayout([*chain(*waiting, *prompt)], self.geometry.image_bytes, self.slot_bytes)
        self.nbytes = self._add_parts([declared] if declared else [], declared=True)
        self.declared = BatchLayout(declared, self.slot_bytes, self.nbytes, origin=self.slot_bytes)
        stop = lay(unstored, self.nbytes)
        stop += -(stop - self.nbytes) % MAX_BLOCK_BYTES
        self.promised = BatchLayout([*declared, *unstored], self.slot_bytes, stop, origin=self.slot_bytes)
        self.promised_keys = list(map(self.key_of, self.promised.stored))

    def _add_parts(self, groups: list[list[Stored]], *, declared: bool = False) -> int:
        """Returns where the image ends now."""
        stop = self.geometry.image_bytes + sum(part.nbytes for part in self.parts)
        for boxes in groups:
            self.parts += (SharedPart.holding(lay(boxes, stop) - stop, declared=declared),)
            stop += self.parts[-1].nbytes
        return stop

    def key_of(self, one: Stored) -> BoxKey:
        entry = self.entries[one.tensor]
        return BoxKey(entry.path, entry.dtype, one.box.offset, one.box.shape)

    def _outline(self) -> dict[Part, tuple[int, list[int]]]:
        """Per top-level key: a digest of its entries, and those whose content ranks have to compare."""
        forms: dict[Part, list[Any]] = defaultdict(list)
        unmarked: dict[Part, list[int]] = defaultdict(list)
        digests = list(self._spread_digests.values())
        for index, entry in enumerate(self.listed):
            if entry.role in ("plain", "replicated"):
                mesh = digests[entry.spread] if entry.spread is not None and entry.role == "plain" else None
                forms[entry.path[0]].append((entry.path, entry.dtype, entry.shape, mesh))
                if entry.is_private:
                    unmarked[entry.path[0]].append(index)
        return {key: (digest(msgspec.json.encode(form)), unmarked[key]) for key, form in forms.items()}


def _bytes_of(stored: list[Stored]) -> int:
    return sum(one.nbytes for one in stored)
