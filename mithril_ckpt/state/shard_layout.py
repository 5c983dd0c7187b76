"""The manifest's entries for `Shards`, the boxes that this rank stores, and proof that none is missed.

Ranks do not talk at a save, so each adds to its receipt's balance, and the step completes only if the sum is
zero. A box weighs the product, over its dimensions, of a hash at its end less a hash at its start. Such
weights add up as volumes do: boxes that fill a tensor weigh what the whole weighs, and whoever stores the
first element takes that away again. A hole or an overlap leaves a remainder.
"""

from collections import defaultdict
from functools import cache
from math import prod
from operator import add

import msgspec

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.boxes import Patch, Shape, Span, Spread, stored_patches, writers_of
from mithril_ckpt.format.manifest import Box, Entry
from mithril_ckpt.format.tree import Path, digest, show
from mithril_ckpt.state.batches import Stored
from mithril_ckpt.state.found_tensors import FoundTensors
from mithril_ckpt.state.meshes import Holders, Meshes, MeshPosition
from mithril_ckpt.state.place import Place
from mithril_ckpt.state.shards import HeldBox
from mithril_ckpt.state.tensors import DTYPE_NAMES


class ShardLayout:
    """For the last of a walk's tensors, from `found.first_part` on. It holds none of them.

    `entries` has one for each `Shards`, and they follow the other tensors' in the manifest. `entry_of` and
    `stored` go by a part's index among the tensors.
    """

    def __init__(self, found: FoundTensors, place: Place, meshes: Meshes) -> None:
        self.entries: list[Entry] = []
        self.entry_of: dict[int, Entry] = {}
        self.stored: dict[int, list[Stored]] = defaultdict(list)
        self.across_replicas: set[int] = set()
        self.balance, self._place = 0, place
        self._spread_digest = cache(lambda spread: digest(msgspec.json.encode(spread)))
        numbers: dict[Path, int] = {}
        lines: dict[MeshPosition, list[tuple[int, HeldBox]]] = defaultdict(list)
        for index, (path, scope) in enumerate(found.origins[found.first_part :], found.first_part):
            part, tensor = scope.part, found.local[index]
            assert part is not None
            if path not in numbers:
                numbers[path] = found.first_part + len(self.entries)
                entry = Entry(path, DTYPE_NAMES[part.dtype], part.whole, role=scope.role, shards=True)
                entry.alias = None if part.tied_to is None else numbers[part.tied_to]
                self.entries.append(entry)
            self.entry_of[index] = self.entries[-1]
            if (box := part.box) is None:
                continue
            if (tensor.dtype, (1,) * (len(box.shape) - tensor.ndim) + tensor.shape) != (
                part.dtype,
                box.shape,
            ):
                raise UnsupportedState(
                    f"a part of {show(path)} has become {tensor.dtype} of the shape {tuple(tensor.shape)} "
                    "since it was added; build its Shards anew"
                )
            if not tensor.is_cpu:
                self.entries[-1].device = tensor.device.type
            if scope.holders.replicas:
                self.across_replicas.add(index)
            own = place.ranks[place.local_rank]
            if box.holders is not None and own not in box.holders:
                raise UnsupportedState(
                    f"rank {own} has a part of {show(path)}, but is not among its holders; give them as "
                    "torch.distributed.get_process_group_ranks does"
                )
            if position := meshes.position(None, Holders(box.holders, scope.holders.replicas), path):
                lines[position].append((index, box))
            else:
                self._store(found, index, box, Patch((0,) * len(box.shape), box.shape, ()))
        for position, line in lines.items():
            self._share(found, position, line)

    def _share(self, found: FoundTensors, position: MeshPosition, line: list[tuple[int, HeldBox]]) -> None:
        """Boxes with the same holders lie end to end, as replicated tensors do, and each takes a stretch."""
        spread, coordinate = position
        assert coordinate is not None
        start, total = 0, sum(found.local[index].nbytes for index, _ in line)
        line.sort(key=lambda one: (msgspec.json.encode(self.entry_of[one[0]].path), one[1].offset))
        for index, box in line:
            entry, nbytes, span = self.entry_of[index], found.local[index].nbytes, (start, total)
            start += nbytes
            for patch in stored_patches(spread, coordinate, box.shape, span, nbytes):
                self._store(found, index, box, patch)
            writers = writers_of(spread, box.shape, span, nbytes, (0,) * len(box.shape), box.shape)
            entry.writers = tuple(
                sorted({*entry.writers, *(rank for rank, _ in writers)} - {self._place.rank})
            )
            self._count_holder(index, box, span, spread, is_first=not any(coordinate))

    def _count_holder(self, index: int, box: HeldBox, span: Span, spread: Spread, *, is_first: bool) -> None:
        """This cancels only if all of a box's holders have it, at the same place on the same line."""
        form = self._identity(index), box.offset, box.shape, span, self._spread_digest(spread)
        self.balance += digest(msgspec.json.encode(form)) * (1 - spread.size if is_first else 1)

    def _store(self, found: FoundTensors, index: int, box: HeldBox, patch: Patch) -> None:
        """`patch` is counted from the start of `box`."""
        tensor, whole, identity = found.local[index], self.entry_of[index].shape, self._identity(index)
        offset, left_out = tuple(map(add, box.offset, patch.offset)), len(box.shape) - tensor.ndim
        local = Patch(offset, patch.shape[left_out:], patch.offset[left_out:])
        nbytes = prod(patch.shape) * tensor.element_size()
        stored = Stored(
            index, None if patch.shape == box.shape else local, Box(offset, patch.shape, 0), nbytes
        )
        self.stored[index].append(stored)
        self.balance += _weight(identity, offset, patch.shape)
        if not any(offset):
            self.balance -= _weight(identity, offset, whole)

    def _identity(self, index: int) -> int:
        entry = self.entry_of[index]
        replica = None if index in self.across_replicas else self._place.replica_index
        return digest(msgspec.json.encode((entry.path, entry.dtype, entry.shape, replica)))


def _weight(identity: int, offset: Shape, shape: Shape) -> int:
    """The hash of an edge is even or odd as the edge is, so dimensions of length 1 add no factor of two."""

    def edge(dim: int, at: int) -> int:
        return digest(b"%d %d %d" % (identity, dim, at)) * 2 + at

    spans = enumerate(zip(offset, shape, strict=True))
    return prod(edge(dim, at + size) - edge(dim, at) for dim, (at, size) in spans) % (1 << 63)
