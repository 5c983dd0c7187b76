"""What `mithril verify` knows of one tier's shared parts: each is read once, however many steps need it."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mithril_ckpt.admin.listing import identity
from mithril_ckpt.errors import StorageError
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.tiers.chunks import StoreReader
from mithril_ckpt.tiers.durable import DurableTier
from mithril_ckpt.tiers.tier import ReadableTier, Reader, SlotReader


@dataclass
class _Part:
    """One copy of a part."""

    folder: str | None  # None in memory, where a damaged part has no name that could be trusted.
    # By the block size and the checksums that a step expects. Steps seldom differ in either.
    faults: dict[tuple[int, bytes], list[str]] = field(default_factory=dict)
    spoils: set[SnapshotId] = field(default_factory=set)


class TierParts:
    """Owns the results for the parts of one tier. One thread uses it."""

    def __init__(self, name: str, tier: ReadableTier) -> None:
        self._name, self._tier = name, tier
        self._parts: dict[Hashable, _Part] = {}

    def faults(
        self, receipt: Receipt, reader: Reader, number: int, crcs: bytes, check: Callable[[], list[str]]
    ) -> list[str]:
        """Of one of a piece's parts. `check` reads it, unless an earlier step expected the same of it."""
        area, block_bytes = receipt.areas[1 + number], receipt.geometry.block_bytes
        folder = reader.part_folders()[number] if isinstance(reader, StoreReader) else None
        place: Hashable = folder or (receipt, number)
        if isinstance(reader, SlotReader) and reader.parts[number].is_apart:
            place = reader.parts[number].region.id
        part = self._parts.setdefault(place, _Part(folder))
        expected = block_bytes, crcs[4 * area.start // block_bytes : 4 * area.stop // block_bytes]
        if expected not in part.faults:
            part.faults[expected] = check()
        if not (faults := part.faults[expected]):
            return []
        part.spoils.add(receipt.snapshot)
        what = f"the shared part {folder}" if folder else "a shared part"
        return [f"{receipt} in {self._tier.where} needs {what}, which is damaged: {faults[0]}"]

    def mark_and_report(self, gone: Iterable[SnapshotId]) -> list[dict[str, Any]]:
        """The damaged ones. A part that went with steps that are `gone` by now is not one."""
        tier, dropped = self._tier, set(gone)
        damaged = [part for part in self._parts.values() if part.spoils - dropped]
        users: dict[str, set[SnapshotId]] = {}
        if isinstance(tier, DurableTier):
            with suppress(StorageError):  # Also the steps that were not checked, or whose manifest is lost.
                users = tier.sweeper.users([part.folder for part in damaged if part.folder])

        def report(part: _Part) -> dict[str, Any]:
            steps = (part.spoils | users.get(part.folder or "", set())) - dropped
            marked = isinstance(tier, DurableTier) and tier.parts.mark_damaged(part.folder or "")
            return {
                "part": part.folder,
                "tier": self._name,
                "where": tier.where,
                "steps": list(map(identity, sorted(steps))),
                "faults": [fault for faults in part.faults.values() for fault in faults],
                "marked": marked,
            }

        return list(map(report, damaged))
