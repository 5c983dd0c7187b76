"""The interface that every tier shares, and the checksums that guard a copy from one to another.

    class        place                                lists, reads   writes   deletes
    MemoryTier   this node's slots                    yes
    AgentTier    another node's slots or local tier   yes
    ParityTier   the slots of a parity group          reads
    PeerTier     another node's slots                 yes            yes
    DurableTier  a local folder, the root             yes            yes      yes

A trainer fills its own slot in place, and only a node's own agent writes its local tier, so neither is a copy
that could go through `put`. Nobody deletes from a slot: its agent reuses it once the piece is not needed.
"""

import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

from mithril_ckpt._native import crc32c, verify
from mithril_ckpt.errors import Damaged, StorageError
from mithril_ckpt.format.manifest import Manifest, block_crcs, decode_manifest
from mithril_ckpt.format.pieces import MAX_IMAGE_BYTES, Receipt
from mithril_ckpt.tiers.held_parts import HeldPart
from mithril_ckpt.tiers.shared_memory import HUGE_PAGE_BYTES, Region
from mithril_ckpt.wire.bulk import Extent
from mithril_ckpt.wire.messages import Holdings


class Unreachable(StorageError):
    """An agent did not answer, which says nothing about what it holds."""


class Unreadable(StorageError):
    """In a copy between tiers, the source failed and not the target."""


class RootFailed(StorageError):
    """A rebuild needs the root, which did not answer. That says nothing about whether it can succeed."""


@contextmanager
def reading() -> Iterator[None]:
    """Around the source's part in a copy."""
    try:
        yield
    except RootFailed:
        raise  # Another source or a waiver would hide an outage that has to be waited out.
    except StorageError as error:
        raise Unreadable(str(error), transient=error.transient) from None


class Reader(Protocol):
    """One piece in one place. Bytes are not verified yet; failures are `Damaged` or `StorageError`."""

    def manifest(self) -> bytes: ...

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        """Image bytes in windows of whole blocks, each valid until this thread asks for the next."""

    def part_names(self) -> list[str]:
        """Of its shared parts, in order. The first call for a trainer's part reads all of it."""

    def close(self) -> None: ...


class ReadableTier(Protocol):
    """All that a restore needs of a tier."""

    where: str
    """The place, for messages."""

    @property
    def read_threads(self) -> int:
        """How many threads should read at once."""

    def holdings(self, run: str) -> Holdings: ...

    def open(self, receipt: Receipt) -> Reader: ...


class Tier(ReadableTier, Protocol):
    """A place that lists, reads and writes pieces."""

    def put(
        self, receipt: Receipt, source: Reader, where: str, progress: Callable[[int], None] = ...
    ) -> None:
        """Copy a piece from `source`, which lies in `where`. It is listed only once whole and verified.

        Raises `Damaged` if the bytes fail their checksums, and `Unreadable` if the source's storage fails.
        It is safe to repeat. `progress` hears a growing count of the parts done, on one thread at a time.
        """


class SlotReader:
    """A piece in mapped memory. `release` ends the lease that keeps the slot from being reused."""

    def __init__(
        self,
        region: Region,
        manifest: bytes,
        release: Callable[[], None],
        own_bytes: int = MAX_IMAGE_BYTES,
        parts: Sequence[HeldPart] = (),
        part_names: Callable[[], list[str]] = list,
    ) -> None:
        self.region, self._manifest, self._release = region, manifest, release
        self._own_bytes, self.parts, self._part_names = own_bytes, parts, part_names

    def manifest(self) -> bytes:
        return self._manifest

    def stream(self, start: int, stop: int) -> Iterator[memoryview]:
        return (region.view[low:high] for region, low, high in self.places(start, stop))

    def places(self, start: int, stop: int) -> Iterator[tuple[Region, int, int]]:
        """Where these bytes of the image lie."""
        if start < (at := self._own_bytes):
            yield self.region, start, min(stop, at)
        for part in self.parts:
            if (low := max(start - at, 0)) < (high := min(stop - at, part.nbytes)):
                yield part.region, part.offset + low, part.offset + high
            at += part.nbytes

    def part_names(self) -> list[str]:
        return self._part_names()

    def close(self) -> None:
        release, self._release = self._release, lambda: None
        release()


def extents(reader: Reader, start: int, stop: int) -> Iterator[Extent]:
    """A span of an image for a carrier to send: a slot's by descriptor, so that nothing is copied here."""
    if isinstance(reader, SlotReader):
        return (Extent(region.fd, low, high) for region, low, high in reader.places(start, stop))
    return (Extent(window, 0, len(window)) for window in reader.stream(start, stop))


def private_memory(nbytes: int) -> memoryview:
    """Zeroed, page-aligned and not faulted in yet; on huge pages if the kernel has any."""
    # Only a whole number of them is aligned by the kernel, and small pages at the ends split a direct read.
    rounded = nbytes + -nbytes % HUGE_PAGE_BYTES if nbytes > HUGE_PAGE_BYTES else max(1, nbytes)
    memory = mmap.mmap(-1, rounded, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)[:nbytes]


class Scratch(threading.local):
    """A page-aligned buffer for each thread, as direct I/O needs."""

    _view = memoryview(b"")

    def take(self, nbytes: int) -> memoryview:
        if len(self._view) < nbytes:
            self._view = private_memory(nbytes)
        return self._view[:nbytes]


def checked_manifest(data: bytes, receipt: Receipt, where: str) -> bytes:
    if len(data) != receipt.manifest_bytes or crc32c(data) != receipt.manifest_crc:
        raise Damaged(f"the manifest of {receipt} in {where} does not match its checksum")
    return data


def fitting_manifest(data: bytes, receipt: Receipt, where: str = "") -> Manifest:
    """Decodes what `checked_manifest` has passed."""
    manifest = decode_manifest(data)
    if (manifest.geometry, manifest.parts) != (receipt.geometry, receipt.parts):
        place = f" in {where}" if where else ""
        raise Damaged(f"the manifest of {receipt}{place} describes another image")
    return manifest


def checked_crcs(manifest: bytes, receipt: Receipt, where: str) -> bytes:
    """The checksums of a piece's blocks, from a manifest that has not been checked yet."""
    crcs = block_crcs(checked_manifest(manifest, receipt, where))
    if len(crcs) != 4 * receipt.nbytes // receipt.geometry.block_bytes:
        raise Damaged(f"the manifest of {receipt} in {where} does not fit its image")
    return crcs


def window_bytes(receipt: Receipt, about_bytes: int) -> int:
    """In whole blocks, and at least one."""
    return max(1, about_bytes // receipt.geometry.block_bytes) * receipt.geometry.block_bytes


def check_window(window: memoryview, start: int, crcs: bytes, receipt: Receipt, where: str) -> None:
    block_bytes = receipt.geometry.block_bytes
    first, count = start // block_bytes, len(window) // block_bytes
    if bad := verify(window, block_bytes, crcs[4 * first : 4 * (first + count)]):
        raise Damaged(f"block {first + bad[0]} of {receipt} in {where} does not match its checksum")
