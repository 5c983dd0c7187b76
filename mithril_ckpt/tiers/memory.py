"""The memory tier: slots of this node's agent, mapped and read in place."""

import os
from collections.abc import Callable, Mapping

from mithril_ckpt.errors import StorageError
from mithril_ckpt.format.pieces import Receipt
from mithril_ckpt.tiers.peer import ask_holdings, talking_to
from mithril_ckpt.tiers.shared_memory import Region
from mithril_ckpt.tiers.tier import Reader, SlotReader
from mithril_ckpt.wire.channel import Channel
from mithril_ckpt.wire.messages import Holdings, ManifestBytes, Open, Opened, ReadManifest, Survey


class MemoryTier:
    """`mapped` holds slots that this process has faulted in already, by id."""

    where = "this node's memory"
    lanes = min(8, len(os.sched_getaffinity(0)))

    def __init__(self, connect: Callable[[], Channel], mapped: Mapping[int, Region] | None = None) -> None:
        self._connect, self._mapped = connect, mapped or {}

    def holdings(self, run: str) -> Holdings:
        return ask_holdings(self._connect, Survey(run, "memory"), self.where)

    def open(self, receipt: Receipt) -> Reader:
        with talking_to(self.where):
            channel = self._connect()
            try:
                slot = channel.call(Open(receipt, "memory"), Opened).slot
                if slot and slot in self._mapped:
                    region, own = self._mapped[slot], None
                elif descriptors := list(channel.take_descriptors()):
                    region = own = Region(descriptors[0], writable=False)
                else:
                    raise StorageError("no slot came from the agent: this process is out of descriptors")
                manifest = channel.call(ReadManifest(), ManifestBytes).data
            except BaseException:
                channel.close()
                raise

        def release() -> None:
            channel.close()
            if own:
                own.close()

        return SlotReader(region, manifest, release)
