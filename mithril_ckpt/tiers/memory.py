"""The memory tier: slots of this node's agent, mapped and read in place."""

import os
from collections.abc import Callable, Mapping

from mithril_ckpt.errors import StorageError
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.peer import AgentTier, talking_to
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.tiers.tier import Reader, SlotReader
from mithril_ckpt.wire.channel import Channel, on_failure
from mithril_ckpt.wire.messages import ManifestBytes, Open, Opened, ReadManifest


class MemoryTier(AgentTier):
    """`mapped` holds slots that this process has faulted in already, by id."""

    read_threads = min(8, len(os.sched_getaffinity(0)))

    def __init__(self, connect: Callable[[], Channel], mapped: Mapping[int, Region] | None = None) -> None:
        super().__init__("", connect, "memory")
        self.where, self._mapped = "this node's memory", mapped or {}

    def open(self, receipt: Receipt) -> Reader:
        with talking_to(self.where), on_failure((channel := self._connect()).close):
            slot = channel.call(Open(receipt, "memory"), Opened).slot
            if slot and slot in self._mapped:
                region, own = self._mapped[slot], None
            elif descriptors := list(channel.take_descriptors()):
                region = own = Region(descriptors[0], writable=False)
            else:
                raise StorageError("no slot came from the agent: this process is out of descriptors")
            manifest = channel.call(ReadManifest(), ManifestBytes).data

        def release() -> None:
            channel.close()
            if own:
                own.close()

        return SlotReader(region, manifest, release)
