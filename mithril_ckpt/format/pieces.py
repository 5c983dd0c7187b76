"""Names for snapshots and for their pieces. A piece is one rank's image and manifest.

An image begins with the piece's own bytes. *Shared parts* may follow, which hold tensors that are expected to
stay the same. Each tier keeps one copy of a part for all the pieces in which it has the same content.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from mithril_ckpt.errors import Damaged
from mithril_ckpt.format.metrics import Best, StoredMetrics

PAGE_BYTES = 4096
MAX_BLOCK_BYTES = 256 << 10
MAX_CHUNK_BYTES = 16 << 20
_BLOCKS_PER_PADDING = 400  # Less padding than that is not worth more chunks, each a file or a request.
MAX_IMAGE_BYTES = 1 << 42
MAX_MANIFEST_BYTES = 1 << 30
MAX_PARTS = 8
MAX_WORLD = 1 << 21
MAX_STEP = (1 << 63) - 1

Count = Annotated[int, Meta(ge=0, le=MAX_STEP)]
RunId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]
PartName = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]  # A hash of a shared part's content.


class SnapshotId(Struct, frozen=True, order=True, array_like=True):
    """A later snapshot compares greater, even when it has a lower step."""

    epoch: Count
    generation: Count
    step: Count

    def __str__(self) -> str:
        return f"step {self.step} (epoch {self.epoch})"


class Geometry(Struct, frozen=True):
    """An image is whole chunks (files or objects); a chunk is whole blocks (checksummed spans)."""

    image_bytes: Annotated[int, Meta(gt=0, le=MAX_IMAGE_BYTES)]
    block_bytes: Annotated[int, Meta(ge=PAGE_BYTES, le=1 << 26, multiple_of=PAGE_BYTES)]
    chunk_bytes: Annotated[int, Meta(gt=0, le=1 << 28)]

    def __post_init__(self) -> None:
        if self.image_bytes % self.chunk_bytes or self.chunk_bytes % self.block_bytes:
            raise Damaged(f"{self} does not divide into whole chunks and blocks")

    @property
    def blocks(self) -> int:
        return self.image_bytes // self.block_bytes

    @property
    def chunks(self) -> int:
        return self.image_bytes // self.chunk_bytes


def block_bytes_for(payload_bytes: int) -> int:
    """About a thousand blocks per image, so that a partial read wastes little."""
    return min(MAX_BLOCK_BYTES, max(PAGE_BYTES, 1 << (payload_bytes >> 10).bit_length()))


def geometry_for(used_bytes: int, block_bytes: int) -> Geometry:
    """Zarr stores edge chunks at full size, so pick the largest equal chunks that need little padding."""
    blocks = max(1, -(-used_bytes // block_bytes))
    most = MAX_CHUNK_BYTES // block_bytes
    sizes = range(most, most // 2, -1) if blocks > most else (blocks,)
    per_chunk = min(sizes, key=lambda size: max(-blocks % size, blocks // _BLOCKS_PER_PADDING))
    return Geometry((blocks + -blocks % per_chunk) * block_bytes, block_bytes, per_chunk * block_bytes)


class SharedPart(Struct, frozen=True, omit_defaults=True):
    """Whole chunks of the largest blocks, so that its bytes do not depend on the rest of the image."""

    nbytes: Annotated[int, Meta(gt=0, le=MAX_IMAGE_BYTES)]
    chunk_bytes: Annotated[int, Meta(gt=0, le=MAX_CHUNK_BYTES, multiple_of=MAX_BLOCK_BYTES)]
    declared: bool = False  # By a `FrozenBase`. Such a part comes last, and lies in no slot.

    @classmethod
    def holding(cls, used_bytes: int, *, declared: bool = False) -> "SharedPart":
        geometry = geometry_for(used_bytes, MAX_BLOCK_BYTES)
        return cls(geometry.image_bytes, geometry.chunk_bytes, declared)


SharedParts = Annotated[tuple[SharedPart, ...], Meta(max_length=MAX_PARTS)]


class Area(NamedTuple):
    """Where in an image the piece's own bytes lie, or one of its shared parts."""

    start: int
    stop: int
    chunk_bytes: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def chunk_starts(self) -> range:
        return range(self.start, self.stop, self.chunk_bytes)


def check_parts(geometry: Geometry, parts: Sequence[SharedPart]) -> None:
    if any(part.nbytes % part.chunk_bytes or part.chunk_bytes % geometry.block_bytes for part in parts):
        raise Damaged("a shared part does not divide into whole chunks and blocks")
    if any(part.declared for part in parts[:-1]):
        raise Damaged("a declared shared part is not the last")


class Receipt(Struct, frozen=True, omit_defaults=True):
    """All that an agent needs to know about a piece, and the root of its chain of checksums."""

    run: RunId
    snapshot: SnapshotId
    rank: Count
    world: Annotated[int, Meta(gt=0, le=MAX_WORLD)]
    geometry: Geometry
    manifest_bytes: Annotated[int, Meta(gt=0, le=MAX_MANIFEST_BYTES)]
    manifest_crc: Count
    # Ranks with equal outlines have the same keys, shapes and unmarked values, so a restore at
    # another world size reads one manifest per outline instead of one per rank.
    outline: Count
    # The balances of all ranks sum to zero modulo 2**63 when every shared tensor is fully stored.
    balance: Count
    # In a replica group, the replicas that saved, in rank order; each has world / len(members) ranks.
    # Only rank 0's are read. Earlier releases repeat them in every receipt.
    members: tuple[Count, ...] = ()
    parts: SharedParts = ()  # They follow the bytes of `geometry`.
    not_finite: str = ""  # The key of a trained tensor that has NaN or infinity in this piece.
    metrics: StoredMetrics = ()  # Only rank 0 has these, and the job's `keep_best`.
    best: Best | None = None

    def __post_init__(self) -> None:
        if self.parts:
            check_parts(self.geometry, self.parts)

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.snapshot}"

    @property
    def areas(self) -> list[Area]:
        geometry, parts = self.geometry, self.parts
        stops = accumulate((part.nbytes for part in parts), initial=geometry.image_bytes)
        own = Area(0, next(stops), geometry.chunk_bytes)
        return [own, *(Area(at - p.nbytes, at, p.chunk_bytes) for at, p in zip(stops, parts, strict=True))]

    @property
    def nbytes(self) -> int:
        """Of the whole image."""
        return self.geometry.image_bytes + sum(part.nbytes for part in self.parts)

    @property
    def slot_bytes(self) -> int:
        """What its trainer copied for this step."""
        return self.geometry.image_bytes + sum(part.nbytes for part in self.parts if not part.declared)


def balanced(receipts: list[Receipt]) -> bool:
    """Whether the ranks of one snapshot together store every element of every shared tensor."""
    return sum(receipt.balance for receipt in receipts) % (1 << 63) == 0


def whole(receipts: list[Receipt]) -> bool:
    """Whether these receipts, one per rank of one snapshot, account for all of it."""
    if not receipts or any(receipt.world != len(receipts) for receipt in receipts):
        return False
    return {receipt.rank for receipt in receipts} == set(range(len(receipts))) and balanced(receipts)
