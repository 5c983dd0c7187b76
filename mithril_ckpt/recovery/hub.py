"""A replica's own small store, served by its rank 0, so that the group's store hears each replica only once.

The replica's ranks add up their votes and leave their pulses here, and rank 0 passes the view on. Beside
the view's keys (view_keys.py) it holds:

    votes/NAME     a count of this replica's ranks, and their ballots
    pulse/RANK     a rank's last pulse
    lost           why rank 0 has given up on the group's store
    left           how many ranks have stopped listening
"""

import time
from collections import deque
from contextlib import suppress

from msgspec import msgpack
from torch.distributed import TCPStore

from mithril_ckpt.errors import CheckpointError
from mithril_ckpt.recovery.rules import record
from mithril_ckpt.recovery.rules.progress import Pulse
from mithril_ckpt.recovery.view_keys import BELLS_KEPT, ViewKeys
from mithril_ckpt.world.bounded_store import BoundedStore

_FAREWELL_S = 2.0


class HubLost(CheckpointError):
    """Rank 0 of this replica is gone, stopped or cut off."""


class _HubStore(BoundedStore):
    @staticmethod
    def lost(cause: str) -> HubLost:
        return HubLost(f"rank 0 of this replica does not answer: {cause}")

    silent = lost


class HubKeys(ViewKeys):
    """One connection to the hub. Only one thread at a time may call `pass_on`."""

    def __init__(self, store: TCPStore, ranks: int, timeout_s: float, records: record.Records) -> None:
        super().__init__(_HubStore(store, timeout_s), records)
        self._ranks = ranks
        self._base: int | None = None
        self._rung: deque[int] = deque()

    def pass_on(self, data: bytes, base: int | None, old_version: int, version: int) -> None:
        """`data` is a record that `records` has decoded."""
        if base is not None and base != self._base:
            self.store.set(f"base/{base}", record.encode_whole(self.records.base(base, self.fetch_base)))
            self._base = base
        self.store.set("view", data)
        versions = sorted({old_version + 1, *range(max(old_version + 1, version - BELLS_KEPT), version + 1)})
        self.ring(versions)
        self._rung += versions
        while len(self._rung) > BELLS_KEPT:
            self.store.delete_key(f"bell/{self._rung.popleft()}")

    def report_loss(self, cause: str, version: int) -> None:
        """A rank that was the last to vote may be a version ahead."""
        self.store.set("lost", cause)
        self.ring(range(version + 1, version + BELLS_KEPT))

    def beat(self, rank: int, pulse: Pulse) -> None:
        self.store.set(f"pulse/{rank}", msgpack.encode(pulse))

    def pulses(self, ranks: range) -> list[Pulse]:
        found = self.store.multi_get([f"pulse/{rank}" for rank in ranks])
        return [msgpack.decode(data, type=Pulse) for data in found]

    def leave(self) -> None:
        self.store.add("left", 1)

    def await_leaving(self) -> None:
        """Give the other ranks a moment to read the last view before the hub goes."""
        deadline_s = time.monotonic() + _FAREWELL_S
        with suppress(HubLost):
            while self.store.add("left", 0) < self._ranks - 1 and time.monotonic() < deadline_s:
                time.sleep(0.01)
