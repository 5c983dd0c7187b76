"""Finds the ranks that stored a box of a tensor whose shards were given by offset. No torch.

No arithmetic says who has what, so manifests are read until the box is covered, the likeliest first. In the
layout that saved, those are the rank's own and the ones that it names. In another, they are the ranks at
the same point of the job, since frameworks deal out shards in the order of their ranks.
"""

from collections.abc import Callable, Iterator
from itertools import chain

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format.boxes import Patch, Shape
from mithril_ckpt.format.byte_runs import common_elements, overlap
from mithril_ckpt.format.manifest import Box, Entry, Manifest
from mithril_ckpt.format.tree import Path, show


class ShardSearch:
    """`replicas` of equal size make up the `world`. Any thread may search."""

    def __init__(self, world: int, replicas: int) -> None:
        self._world, self._size = world, max(1, world // replicas)
        self._boxes: dict[tuple[int, Path], dict[tuple[Shape, Shape], Box]] = {}

    def boxes(
        self,
        manifest: Callable[[int], Manifest],
        reader: tuple[int, int],
        rank: int,
        entry: Entry,
        patch: Patch,
        *,
        follows_ties: bool = True,
    ) -> list[tuple[int, Box]]:
        """The boxes, with their ranks, that cover `patch` of the tensor that is `rank`'s `entry`.

        `reader` is the reading rank's number in its replica, and that replica's size. A rank without a
        part does not know of a tie, so the search may go on under the name that another rank stored it by.
        """
        found: list[tuple[int, Box]] = []
        missing = [patch]
        for holder in chain([rank], entry.writers, self._nearest_first(rank, reader)):
            theirs = _counterpart(manifest(holder), entry)
            if theirs and theirs.alias is not None and follows_ties and not found:
                first = manifest(holder).entries[theirs.alias]
                return self.boxes(manifest, reader, holder, first, patch, follows_ties=False)
            stored = self._stored_by(holder, theirs) if theirs and theirs.boxes else {}
            if not found and (same := stored.get(patch[:2])):
                return [(holder, same)]
            for box in stored.values():
                if any(common_elements(box, one) for one in missing):
                    found.append((holder, box))
                    if not (missing := [rest for one in missing for rest in _outside(box, one)]):
                        return found
        raise Damaged(f"some elements of {show(entry.path)} were stored by no rank; use another step")

    def _stored_by(self, holder: int, theirs: Entry) -> dict[tuple[Shape, Shape], Box]:
        if (key := (holder, theirs.path)) not in self._boxes:
            self._boxes[key] = {(box.offset, box.shape): box for box in theirs.boxes}
        return self._boxes[key]

    def _nearest_first(self, rank: int, reader: tuple[int, int]) -> Iterator[int]:
        """Another replica may have other values, so its turn comes only if they were not `rank`'s own."""
        first = rank - rank % self._size
        replica = range(first, min(first + self._size, self._world))
        start = first + reader[0] * self._size // reader[1]
        for distance in range(self._size):
            yield from (one for one in (start + distance, start - distance - 1) if one in replica)
        yield from (one for one in range(self._world) if one not in replica)


def _counterpart(manifest: Manifest, entry: Entry) -> Entry | None:
    if (number := manifest.index.get(entry.path)) is None:
        return None
    theirs = manifest.entries[number]
    return theirs if theirs.shards and (theirs.dtype, theirs.shape) == (entry.dtype, entry.shape) else None


def _outside(box: Box, patch: Patch) -> Iterator[Patch]:
    """What `box` leaves of `patch`."""
    if not common_elements(box, patch):
        yield patch
        return
    offset, shape = list(patch.offset), list(patch.shape)
    for dim, (low, length) in enumerate(zip(patch.offset, patch.shape, strict=True)):
        start, size = overlap(box, patch, dim)
        for offset[dim], shape[dim] in (low, start - low), (start + size, low + length - start - size):
            if shape[dim]:
                yield Patch(tuple(offset), tuple(shape), ())
        offset[dim], shape[dim] = start, size
