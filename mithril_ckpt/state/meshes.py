"""From DTensor placements and DDP groups to spreads over the ranks that save together."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mithril_ckpt.errors import UnsupportedState
from mithril_ckpt.format.boxes import Cut, Patch, Shape, Span, Spread, patches, shard_spans, span_length
from mithril_ckpt.format.tree import Path, show
from mithril_ckpt.state.place import Place


class Holders(NamedTuple):
    """Who else has the same plain tensor: some torch ranks of this replica, and the other replicas.

    `group` is a process group, a device mesh, a tuple of ranks, `EVERYONE` or None.
    """

    group: Any = None
    replicas: bool = False


EVERYONE = "everyone"
NOBODY = Holders()


class MeshPosition(NamedTuple):
    """A spread, and this rank's coordinate in it if it has one."""

    spread: Spread
    coordinate: Shape | None


def cuts_of(spec: Any, path: Path) -> tuple[Cut, ...]:
    """A DTensor's placements as cuts, in the order in which they apply."""
    cuts: list[Cut] = []
    for axis, placement in enumerate(spec.placements):
        if hasattr(placement, "dim") and type(placement).__name__ in ("Shard", "_StridedShard"):
            blocks = int(getattr(placement, "split_factor", 1))
            cuts.append(Cut(axis, placement.dim % len(spec.shape), blocks))
        elif not placement.is_replicate() and spec.mesh.shape[axis] > 1:
            raise UnsupportedState(
                f"{show(path)} is a DTensor with the placement {placement}, so no rank holds its values; "
                "redistribute it to Replicate or Shard first, or save PerRank(tensor.to_local())"
            )
    if all(cut.blocks == 1 for cut in cuts) or not getattr(spec, "use_strided_shard_as_shard_order", True):
        order = [axis for entry in getattr(spec, "shard_order", None) or () for axis in entry.mesh_dims]
        return tuple(sorted(cuts, key=lambda cut: order.index(cut.axis)) if len(order) == len(cuts) else cuts)
    # FSDP marks its axis as strided to say "after the axes to my right". With uneven shards that is not
    # the same as cutting in blocks, so recover the order when there is one.
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        for at in range(len(ordered) + 1):
            if prod(spec.mesh.shape[c.axis] for c in ordered[:at] if c.dim == cut.dim) == cut.blocks:
                ordered.insert(at, Cut(cut.axis, cut.dim))
                break
        else:
            return tuple(cuts)
    return tuple(ordered)


def spans_at(mesh: Any, cuts: tuple[Cut, ...], coordinate: Sequence[int], shape: Shape) -> list[list[Span]]:
    return shard_spans(Spread(tuple(mesh.shape), strides=(0,) * mesh.ndim, cuts=cuts), coordinate, shape)


@lru_cache(maxsize=4096)
def has_empty_shards(spec: Any) -> bool:
    """Chunks only get smaller, so the last coordinate tells."""
    last = [size - 1 for size in spec.mesh.shape]
    return not all(spans_at(spec.mesh, cuts_of(spec, ()), last, tuple(spec.shape)))


def local_patches(spec: Any, local_shape: Shape, path: Path) -> list[Patch]:
    """The parts of the whole tensor that a DTensor's local tensor holds."""
    coordinate = spec.mesh.get_coordinate()
    if coordinate is None:
        return []
    spans = spans_at(spec.mesh, cuts_of(spec, path), coordinate, tuple(spec.shape))
    expected = tuple(map(span_length, spans))
    if expected != local_shape and (all(expected) or all(local_shape)):
        raise UnsupportedState(
            f"{show(path)} is a DTensor whose local shape is {local_shape}, but its placements give "
            f"{expected}; pass shape= and stride= to DTensor.from_local, and cut shards as torch.chunk does"
        )
    return patches(spans)


class Meshes:
    """Translates torch ranks into the ranks of a snapshot, remembering its answers."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._index = {rank: index for index, rank in enumerate(place.ranks)}
        self._positions: dict[Any, MeshPosition | None] = {}

    def position(self, spec: Any, holders: Holders, path: Path) -> MeshPosition | None:
        """None for a tensor that is this rank's alone."""
        if spec is None and holders == NOBODY:
            return None
        group, cuts = (holders.group, ()) if spec is None else (spec.mesh, cuts_of(spec, path))
        key = (group, cuts, holders.replicas)
        if key not in self._positions:
            self._positions[key] = self._position(self._ranks(group), cuts, holders.replicas, path)
        return self._positions[key]

    def _ranks(self, group: Any) -> Any:
        place = self._place
        if group is None:
            return np.array([place.local_rank])
        if group is EVERYONE:
            return np.arange(len(place.ranks))
        if type(group) is tuple:
            ranks = np.array(group)
        elif hasattr(group, "mesh"):
            ranks = group.mesh.cpu().numpy()
        else:
            from torch.distributed import get_process_group_ranks

            ranks = np.array(get_process_group_ranks(group))
        return np.array([self._index.get(rank, -1) for rank in ranks.ravel().tolist()]).reshape(ranks.shape)

    def _position(self, ranks: Any, cuts: tuple[Cut, ...], replicas: bool, path: Path) -> MeshPosition | None:
        place = self._place
        for axis in set(range(ranks.ndim)) - {cut.axis for cut in cuts}:
            # Copies held outside the Checkpointer's group are no concern of this snapshot.
            inside = (np.moveaxis(ranks, axis, 0) >= 0).reshape(ranks.shape[axis], -1).any(axis=1)
            ranks = ranks.compress(inside, axis)
        if not ranks.size or ranks.min() < 0:
            raise UnsupportedState(
                f"{show(path)} is sharded over ranks outside the Checkpointer's process group; "
                "pass a process_group that holds its whole mesh"
            )
        bases = np.arange(place.replicas) if replicas else np.array([place.replica_index])
        ranks = np.add.outer(bases * len(place.ranks), ranks)
        if ranks.size == 1 and ranks.item() == place.rank:
            return None
        axes = [axis for axis, size in enumerate(ranks.shape) if size > 1] or [0]
        cuts = tuple(Cut(axes.index(c.axis + 1), c.dim, c.blocks) for c in cuts if c.axis + 1 in axes)
        ranks = ranks.reshape([ranks.shape[axis] for axis in axes])
        first = int(ranks.flat[0])
        strides = tuple(int(ranks.take(1, axis, mode="clip").flat[0]) - first for axis in range(ranks.ndim))
        if np.array_equal(first + np.tensordot(strides, np.indices(ranks.shape), 1), ranks):
            spread = Spread(ranks.shape, first, strides, cuts=cuts)
        else:
            spread = Spread(ranks.shape, ranks=tuple(ranks.ravel().tolist()), cuts=cuts)
        found = np.argwhere(ranks == place.rank)
        return MeshPosition(spread, tuple(found[0].tolist()) if len(found) else None)
