"""Names for snapshots and for their pieces. A piece is one rank's image and manifest."""

from typing import Annotated

from msgspec import Meta, Struct

from mithril_ckpt.errors import Damaged

PAGE_BYTES = 4096
MAX_BLOCK_BYTES = 256 << 10
MAX_CHUNK_BYTES = 16 << 20
MAX_IMAGE_BYTES = 1 << 42
MAX_MANIFEST_BYTES = 1 << 30
MAX_WORLD = 1 << 21
MAX_STEP = (1 << 63) - 1

Count = Annotated[int, Meta(ge=0, le=MAX_STEP)]
RunId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{32}\Z")]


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
    """Zarr stores edge chunks at full size, so pick the equal chunks that need the least padding."""
    blocks = max(1, -(-used_bytes // block_bytes))
    most = MAX_CHUNK_BYTES // block_bytes
    sizes = range(most, most // 2, -1) if blocks > most else (blocks,)
    per_chunk = min(sizes, key=lambda size: -blocks % size)
    return Geometry((blocks + -blocks % per_chunk) * block_bytes, block_bytes, per_chunk * block_bytes)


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
    members: tuple[Count, ...] = ()

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.snapshot}"


def balanced(receipts: list[Receipt]) -> bool:
    """Whether the ranks of one snapshot together store every element of every shared tensor."""
    return sum(receipt.balance for receipt in receipts) % (1 << 63) == 0


def whole(receipts: list[Receipt]) -> bool:
    """Whether these receipts, one per rank of one snapshot, account for all of it."""
    if not receipts or any(receipt.world != len(receipts) for receipt in receipts):
        return False
    return {receipt.rank for receipt in receipts} == set(range(len(receipts))) and balanced(receipts)
