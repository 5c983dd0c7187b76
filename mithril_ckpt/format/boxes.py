"""Which rank holds which part of a shared tensor. Pure arithmetic, the same for writer and reader.

A tensor is spread over a mesh of ranks. Some mesh axes cut it into shards; along the others every
rank holds the same shard. Those holders split the work of storing it without talking: they lay the
entries that they share end to end, and each takes one stretch of that line, rounded to rows.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from mithril_ckpt.format.pieces import MAX_WORLD, Count

MAX_DIMS = 64
# Everyone who restores replicated data reads the manifest of each holder that stored some of it.
MAX_WRITERS = 128

Shape = tuple[int, ...]
StoredShape = Annotated[tuple[Count, ...], Meta(max_length=MAX_DIMS)]
Span = tuple[int, int]
_Size = Annotated[int, Meta(gt=0, le=MAX_WORLD)]
_Rank = Annotated[int, Meta(ge=0, lt=MAX_WORLD)]


class Cut(Struct, frozen=True, array_like=True):
    """Mesh axis `axis` cuts tensor dimension `dim` as `torch.chunk` does, in each of `blocks` chunks."""

    axis: Count
    dim: Count
    blocks: _Size = 1


class Spread(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A mesh of ranks and its cuts, in the order in which they apply.

    The rank at a coordinate is `first + coordinate . strides`; an irregular mesh lists `ranks`.
    """

    mesh: Annotated[tuple[_Size, ...], Meta(min_length=1, max_length=MAX_DIMS)]
    first: _Rank = 0
    strides: tuple[Annotated[int, Meta(gt=-MAX_WORLD, lt=MAX_WORLD)], ...] = ()
    ranks: tuple[_Rank, ...] = ()
    cuts: Annotated[tuple[Cut, ...], Meta(max_length=MAX_DIMS)] = ()

    def __post_init__(self) -> None:
        axes = {cut.axis for cut in self.cuts}
        if len(axes) < len(self.cuts) or any(axis >= len(self.mesh) for axis in axes):
            raise ValueError("the cuts name a mesh axis twice, or one that is not there")
        if self.size * prod(cut.blocks for cut in self.cuts) > MAX_WORLD << 8 or self.size > MAX_WORLD:
            raise ValueError("the mesh is too large")
        if len(self.ranks) != self.size if self.ranks else len(self.strides) != len(self.mesh):
            raise ValueError("the mesh has neither a stride per axis nor a rank per coordinate")

    @property
    def size(self) -> int:
        return prod(self.mesh)

    @property
    def holder_axes(self) -> list[int]:
        cut = {cut.axis for cut in self.cuts}
        return [axis for axis in range(len(self.mesh)) if axis not in cut]

    @property
    def holders(self) -> int:
        return prod(self.mesh[axis] for axis in self.holder_axes)

    def rank_at(self, coordinate: Sequence[int]) -> int:
        if not self.ranks:
            return self.first + sum(c * s for c, s in zip(coordinate, self.strides, strict=True))
        flat = 0
        for at, size in zip(coordinate, self.mesh, strict=True):
            flat = flat * size + at
        return self.ranks[flat]


class Patch(NamedTuple):
    """A box of the whole tensor, and where it starts in a rank's local tensor."""

    offset: Shape
    shape: Shape
    local_offset: Shape


def _chunk(length: int, count: int, index: int) -> Span:
    step = -(-length // count)
    return min(length, index * step), min(length, (index + 1) * step)


def _kept(length: int, cut: Cut, count: int, index: int) -> list[Span]:
    """The stretches of a dimension that coordinate `index` keeps."""
    kept = []
    for block in range(min(cut.blocks, length)):
        start, stop = _chunk(length, cut.blocks, block)
        low, high = _chunk(stop - start, count, index)
        if low < high:
            kept.append((start + low, start + high))
    return kept


def _select(spans: list[Span], kept: list[Span]) -> list[Span]:
    """Take `kept` from the concatenation of `spans`."""
    selected = []
    for low, high in kept:
        at = 0
        for start, stop in spans:
            first, last = max(low - at, 0), min(high - at, stop - start)
            if first < last:
                selected.append((start + first, start + last))
            at += stop - start
    return selected


def shard_spans(spread: Spread, coordinate: Sequence[int], shape: Shape) -> list[list[Span]]:
    """Per dimension, the stretches of the whole tensor that make up one rank's local tensor."""
    spans = [[(0, length)] if length else [] for length in shape]
    for cut in spread.cuts:
        kept = _kept(span_length(spans[cut.dim]), cut, spread.mesh[cut.axis], coordinate[cut.axis])
        spans[cut.dim] = _select(spans[cut.dim], kept)
    return spans


def span_length(spans: list[Span]) -> int:
    return sum(stop - start for start, stop in spans)


def patches(spans: list[list[Span]]) -> list[Patch]:
    placed = []
    for dimension in spans:
        at, row = 0, []
        for start, stop in dimension:
            row.append((start, stop - start, at))
            at += stop - start
        placed.append(row)
    if not placed:
        return [Patch((), (), ())]
    return [Patch(*zip(*corner, strict=True)) for corner in product(*placed)]


def row_dim(shape: Shape) -> int:
    """Holders split a tensor along its first dimension that is longer than one."""
    return next((dim for dim, length in enumerate(shape) if length > 1), 0)


def _rows_of(writer: int, writers: int, line: Span, nbytes: int, rows: int) -> Span:
    start, total = line
    low, high = (min(max(total * edge // writers - start, 0), nbytes) for edge in (writer, writer + 1))
    return low * rows // nbytes, high * rows // nbytes


class Share(NamedTuple):
    """One of `of` equal stretches of a line, rounded to rows as the holders round theirs."""

    number: int
    of: int

    def clip(
        self, whole: Shape, line: Span, nbytes: int, local: Shape, held: list[Patch]
    ) -> tuple[Span, list[Patch]]:
        """This share of a local tensor with the patches `held`: as a span of its elements, and as patches."""
        dim = row_dim(whole)
        low, high = _rows_of(self.number, self.of, line, nbytes, local[dim] if whole else 1)
        if not whole:
            return (low, high), held if low < high else []
        kept = []
        for offset, shape, at in held:
            first, stop = max(low, at[dim]), min(high, at[dim] + shape[dim])
            if first < stop:
                moved = (offset, offset[dim] + first - at[dim]), (shape, stop - first), (at, first)
                kept.append(Patch(*((*old[:dim], new, *old[dim + 1 :]) for old, new in moved)))
        row = prod(local) // local[dim]  # The dimensions before it have one element.
        return (low * row, high * row), kept


def stored_patches(
    spread: Spread, coordinate: Sequence[int], shape: Shape, line: Span, nbytes: int
) -> list[Patch]:
    """What one rank stores of a tensor of `nbytes`, which starts at `line[0]` on a line of `line[1]`."""
    spans = shard_spans(spread, coordinate, shape)
    holders = spread.holders
    if holders == 1 or not nbytes:
        return patches(spans)
    holder = 0
    for axis in spread.holder_axes:
        holder = holder * spread.mesh[axis] + coordinate[axis]
    writers = min(holders, MAX_WRITERS)
    writer = -(-holder * writers // holders)
    if writer * holders // writers != holder:
        return []
    dim = row_dim(shape)
    low, high = _rows_of(writer, writers, line, nbytes, span_length(spans[dim]) if shape else 1)
    if low == high:
        return []
    if not shape:
        return patches(spans)
    spans[dim] = _select(spans[dim], [(low, high)])
    return [
        Patch(offset, size, (*local[:dim], local[dim] + low, *local[dim + 1 :]))
        for offset, size, local in patches(spans)
    ]


def _touched(length: int, cut: Cut, count: int, wanted: Span) -> Iterator[tuple[int, int, Span]]:
    """The coordinates that hold some of `wanted`: each with its new length and its part of `wanted`."""
    block_step = -(-length // cut.blocks)
    indices: set[int] = set()
    for block in range(wanted[0] // block_step, (wanted[1] - 1) // block_step + 1):
        start, stop = _chunk(length, cut.blocks, block)
        step = -(-(stop - start) // count)
        low, high = max(wanted[0], start) - start, min(wanted[1], stop) - start
        indices.update(range(low // step, (high - 1) // step + 1))
    for index in sorted(indices):
        kept = _kept(length, cut, count, index)
        low, high = (sum(min(max(edge - a, 0), b - a) for a, b in kept) for edge in wanted)
        yield index, span_length(kept), (low, high)


def writers_of(
    spread: Spread, shape: Shape, line: Span, nbytes: int, offset: Shape, size: Shape
) -> list[tuple[int, Shape]]:
    """The ranks, with their coordinates, that store some of a box, in time that follows their number."""
    wanted = [(start, start + length) for start, length in zip(offset, size, strict=True)]
    shards = [([0] * len(spread.mesh), list(shape), wanted)]
    for cut in spread.cuts:
        narrowed = []
        for coordinate, lengths, spans in shards:
            for index, length, span in _touched(lengths[cut.dim], cut, spread.mesh[cut.axis], spans[cut.dim]):
                shard = coordinate.copy(), lengths.copy(), spans.copy()
                shard[0][cut.axis], shard[1][cut.dim], shard[2][cut.dim] = index, length, span
                narrowed.append(shard)
        shards = narrowed
    holders = spread.holders
    if holders == 1:
        return [(spread.rank_at(coordinate), tuple(coordinate)) for coordinate, _, _ in shards]
    writers, axes, dim = min(holders, MAX_WRITERS), spread.holder_axes[::-1], row_dim(shape)
    start, total = line
    first, last = start * writers // total, min(writers - 1, (start + nbytes) * writers // total)
    ranks = []
    for coordinate, lengths, spans in shards:
        rows, (wanted_low, wanted_high) = (lengths[dim], spans[dim]) if shape else (1, (0, 1))
        for writer in range(first, last + 1):
            low, high = _rows_of(writer, writers, line, nbytes, rows)
            if max(low, wanted_low) < min(high, wanted_high):
                holder = writer * holders // writers
                for axis in axes:
                    holder, coordinate[axis] = divmod(holder, spread.mesh[axis])
                ranks.append((spread.rank_at(coordinate), tuple(coordinate)))
    return ranks
