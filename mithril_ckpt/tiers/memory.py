"""The memory tier: slots of this node's agent, mapped and read in place."""

import os
from collections.abc import Callable, Mapping

from mithril_ckpt.errors import StorageError
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.held_parts import HeldPart
from mithril_ckpt.tiers.peer import AgentTier, talking_to
from mithril_ckpt.tiers.shared_memory import Region, map_once
from mithril_ckpt.tiers.tier import Reader, SlotReader
from mithril_ckpt.wire.channel import Channel, on_failure
from mithril_ckpt.wire.messages import ManifestBytes, NameParts, Open, Opened, PartNames, ReadManifest


class MemoryTier(AgentTier):
    """`mapped` holds slots that this process has faulted in already, by id."""

    read_threads = min(8, len(os.sched_getaffinity(0)))

    def __init__(self, connect: Callable[[], Channel], mapped: Mapping[int, Region] | None = None) -> None:
        super().__init__("", connect, "memory")
        self.where, self._mapped = "this node's memory", mapped or {}

    def open(self, receipt: Receipt) -> Reader:
        with talking_to(self.where), on_failure((channel := self._connect()).close):
            opened = channel.call(Open(receipt, "memory"), Opened)
            regions = [map_once(fd, self._mapped, writable=False) for fd in channel.take_descriptors()]
            known = self._mapped.get(opened.slot or -1)
            if not regions and not receipt.parts and known and known.nbytes >= receipt.slot_bytes:
                regions = [known]
            if len(regions) != 1 + len(receipt.parts):
                raise StorageError("no slot came from the agent: this process is out of descriptors")
            manifest = channel.call(ReadManifest(), ManifestBytes).data
        own = set(regions).difference(self._mapped.values())
        places = zip(regions[1:], opened.part_offsets, receipt.parts, strict=True)
        parts = [HeldPart(region, offset, part.nbytes) for region, offset, part in places]

        def release() -> None:
            channel.close()
            for region in own:
                region.close()

        def part_names() -> list[str]:
            with talking_to(self.where):
                return channel.call(NameParts(), PartNames).names

        return SlotReader(regions[0], manifest, release, receipt.geometry.image_bytes, parts, part_names)
