"""How a group of N nodes spreads parity, so that the images of any k of them can be rebuilt. Pure.

Each piece is cut into N - k equal *segments*. A node's *cell* is one segment of each of its pieces, end to
end. A *stripe* is N - k cells from as many nodes, and k rows of parity on the other nodes. Each node takes
each role once, so it holds k / (N - k) times its own bytes. With four nodes and k = 1:

    Stripe   Node 0      Node 1      Node 2      Node 3
    0        parity      segment 0   segment 1   segment 2
    1        segment 2   parity      segment 0   segment 1
    2        segment 1   segment 2   parity      segment 0
    3        segment 0   segment 1   segment 2   parity

A row is a sum of the stripe's cells in GF(2^8), short ones padded with zeros. The factors are a Cauchy
matrix, of which any square part can be inverted, scaled so that the first row is a plain XOR.

This is done twice, as two *layers*: for the pieces' own bytes, and for their shared parts, whose parity lasts
as long as they do. A node's parity is held like a piece, with the first layer as its own bytes and the second
as its one shared part. It never leaves memory, and needs no checksums: what is rebuilt has its own.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from itertools import accumulate
from operator import xor
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from mithril_ckpt.format.pieces import MAX_BLOCK_BYTES, MAX_WORLD, Count, PartName, Receipt

MAX_NODES = 255
UNIT_BYTES = MAX_BLOCK_BYTES  # Whole blocks of any piece.
LAYERS = OWN, SHARED = 0, 1

_POWERS = list(accumulate(range(254), lambda x, _: (x << 1) ^ (0x11D if x & 0x80 else 0), initial=1))
_LOGS = {power: exponent for exponent, power in enumerate(_POWERS)}


def _times(a: int, b: int) -> int:
    return a and b and _POWERS[(_LOGS[a] + _LOGS[b]) % 255]


def _over(a: int, b: int) -> int:
    return a and _POWERS[(_LOGS[a] - _LOGS[b]) % 255]


class Segment(NamedTuple):
    """Bytes of a piece's image, and where they lie in their cell."""

    receipt: Receipt
    start: int
    stop: int
    offset: int


class ParityGroup(Struct, frozen=True):
    """The ranks of each node of a group, by the node's position in it."""

    ranks: Annotated[tuple[Annotated[tuple[Count, ...], Meta(min_length=1)], ...], Meta(max_length=MAX_NODES)]
    losses: Annotated[int, Meta(gt=0)]  # How many nodes it can lose.

    def __post_init__(self) -> None:
        if self.losses >= len(self.ranks):
            raise ValueError("a parity group cannot survive the loss of all its nodes")

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def columns(self) -> int:
        return self.size - self.losses

    def position_of(self, rank: int) -> int:
        return next(position for position, ranks in enumerate(self.ranks) if rank in ranks)

    def wards(self, position: int) -> list[int]:
        """The ranks whose manifests a node keeps: those of the nodes before it, so one keeper survives."""
        return [rank for back in range(1, self.losses + 1) for rank in self.ranks[position - back]]

    def parity_rank(self, position: int) -> int:
        """In the receipt of a node's parity. No trainer has it."""
        return MAX_WORLD + self.ranks[position][0]

    def sources(self, position: int, row: int) -> list[tuple[int, int, int]]:
        """The (position, column, factor) of each cell that goes into a row of a node's parity."""
        first = position - row + self.losses
        return [((first + c) % self.size, c, self._factor(row, c)) for c in range(self.columns)]

    def recipe(
        self, position: int, column: int, with_pieces: Collection[int], with_parity: Collection[int]
    ) -> tuple[list[tuple[int, int, int]], list[tuple[int, int, int]]] | None:
        """What adds up to a node's cell, if the others have enough.

        That is the (position, column, factor) of some cells, and the (position, row, factor) of some parity.
        """
        stripe = position - self.losses - column
        cells = {c: at for at, c, _ in self.sources(stripe, 0)}
        known = [c for c, at in cells.items() if at in with_pieces and at != position]
        unknown = [column, *(c for c in cells if c not in known and c != column)]
        rows = [row for row in range(self.losses) if (stripe + row) % self.size in with_parity][
            : len(unknown)
        ]
        if len(rows) < len(unknown):
            return None
        weights = dict(zip(rows, _solve([[self._factor(r, c) for r in rows] for c in unknown]), strict=True))
        factors = [reduce(xor, (_times(w, self._factor(r, c)) for r, w in weights.items())) for c in known]
        return (
            [(cells[c], c, factor) for c, factor in zip(known, factors, strict=True)],
            [((stripe + row) % self.size, row, weight) for row, weight in weights.items()],
        )

    def can_rebuild(self, position: int, with_pieces: Collection[int], with_parity: Collection[int]) -> bool:
        whole = sum(at in with_pieces and at in with_parity for at in range(self.size) if at != position)
        return whole >= self.columns or all(
            self.recipe(position, column, with_pieces, with_parity) for column in range(self.columns)
        )

    def cell(self, position: int, column: int, layer: int, of: Mapping[int, Receipt]) -> Iterator[Segment]:
        offset = 0
        for rank in self.ranks[position]:
            first, last = _span(of[rank], layer)
            size = self._segment_bytes(last - first)
            if (start := first + column * size) < last:
                yield Segment(of[rank], start, min(start + size, last), offset)
            offset += size

    def row_bytes(self, layer: int, of: Mapping[int, Receipt]) -> int:
        """As long as the longest cell."""
        spans = ([_span(of[rank], layer) for rank in ranks] for ranks in self.ranks)
        return max(sum(self._segment_bytes(last - first) for first, last in node) for node in spans)

    def _segment_bytes(self, nbytes: int) -> int:
        return -(-nbytes // (self.columns * UNIT_BYTES)) * UNIT_BYTES

    def _factor(self, row: int, column: int) -> int:
        return _over(self.losses + column, row ^ (self.losses + column))


def _span(receipt: Receipt, layer: int) -> tuple[int, int]:
    own_bytes = receipt.geometry.image_bytes
    return (0, own_bytes) if layer == OWN else (own_bytes, receipt.nbytes)


def _solve(matrix: Sequence[Sequence[int]]) -> list[int]:
    """The x with matrix · x = (1, 0, ...). No pivot of a Cauchy matrix is zero."""
    rows = [[*row, int(not at)] for at, row in enumerate(matrix)]
    for at in range(len(rows)):
        pivot = [_over(value, rows[at][at]) for value in rows[at]]
        rows = [[value ^ _times(row[at], p) for value, p in zip(row, pivot, strict=True)] for row in rows]
        rows[at] = pivot
    return [row[-1] for row in rows]


class Parity(Struct, frozen=True):
    """A node's parity of one snapshot, as it is listed."""

    receipt: Receipt
    group: ParityGroup
    position: Count
    wards: list[Receipt]

    def __post_init__(self) -> None:
        if self.position >= self.group.size or [r.rank for r in self.wards] != self.group.wards(
            self.position
        ):
            raise ValueError("parity does not fit its group")


class ParityManifest(Struct, frozen=True):
    """What a rebuild needs besides the bytes."""

    receipts: dict[int, Receipt]  # Of the whole group, by rank.
    wards: dict[int, tuple[bytes, list[PartName]]]  # The manifest of each, and its shared parts' names.
