"""Shared parts in an agent's memory, and how they get their names.

A part that a trainer copied with its step lies in that step's slot. Any other has a region of its own, is
never written again, and lives for as long as a piece or a reader refers to it.
"""

import hashlib
import os
import threading
from dataclasses import dataclass, field
from functools import lru_cache

from mithril_ckpt._native import crc32c
from mithril_ckpt.format.pieces import MAX_BLOCK_BYTES
from mithril_ckpt.storage.parallel import in_parallel
from mithril_ckpt.tiers.shared_memory import HUGE_PAGE_BYTES, Region

_THREADS = min(4, len(os.sched_getaffinity(0)))
CHECKED_IN_STEPS = 256  # A part that is used again and again is read through once in this many steps.
_LEAST_CHECKED_BYTES = 4 << 20


@dataclass(eq=False)
class HeldPart:
    region: Region
    offset: int  # In the region. It is 0 unless that is a slot.
    nbytes: int
    name: str = ""  # Until somebody needs it, a trainer's part has none.
    sums: list[int] = field(default_factory=list)  # Of its slices, once it is sealed.
    checks: int = 0
    spoilt: bool = False  # It has failed a check, so no later piece may refer to it.
    naming: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_apart(self) -> bool:
        return not self.offset

    @property
    def view(self) -> memoryview:
        return self.region.view[self.offset : self.offset + self.nbytes]

    def seal(self) -> None:
        self.sums = [crc32c(self.view[start:stop]) for start, stop in slices_of(self.nbytes)]

    def passes_next_check(self) -> bool:
        """Of one slice, before another piece refers to it. A trainer's base is checked by that trainer."""
        if self.sums:
            self.checks += 1
            start, stop = slices_of(self.nbytes)[turn := self.checks % len(self.sums)]
            self.spoilt |= crc32c(self.view[start:stop]) != self.sums[turn]
        return not self.spoilt


def region_bytes_for(part_bytes: int) -> int:
    return part_bytes + -part_bytes % HUGE_PAGE_BYTES


def name_of(content: memoryview, chunk_bytes: int) -> str:
    """The SHA-256 of the SHA-256 of each chunk, so that several threads can share the work."""

    def digest(start: int) -> bytes:
        return hashlib.sha256(content[start : start + chunk_bytes]).digest()

    digests = in_parallel(digest, range(0, len(content), chunk_bytes), _THREADS)
    return hashlib.sha256(b"".join(digests)).hexdigest()


@lru_cache
def slices_of(part_bytes: int) -> list[tuple[int, int]]:
    """A part in at most `CHECKED_IN_STEPS` spans of whole blocks, for a check that takes one at each step."""
    size = -(-part_bytes // (CHECKED_IN_STEPS * MAX_BLOCK_BYTES)) * MAX_BLOCK_BYTES
    size = max(size, _LEAST_CHECKED_BYTES)
    return [(start, min(start + size, part_bytes)) for start in range(0, part_bytes, size)]
