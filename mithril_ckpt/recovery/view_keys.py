"""The keys through which a c10d store carries the view: the group's store, or a replica's hub.

view            the record (rules/record.py)
base/NUMBER     the lists that records refer to
bell/VERSION    appears once the view has reached VERSION, so that readers can block
"""

from collections.abc import Iterable
from datetime import timedelta

import msgspec
from torch.distributed import DistError, DistStoreError

from mithril_ckpt.errors import GroupStopped
from mithril_ckpt.recovery.rules import record
from mithril_ckpt.recovery.rules.ballots import Ballot
from mithril_ckpt.recovery.rules.membership import View
from mithril_ckpt.world.bounded_store import BoundedStore

BELLS_KEPT = 16
_LONG_WAIT = timedelta(days=1)
_WITH_BALLOT = 1 << 32


class ViewKeys:
    """One connection, for one thread. `records` may be shared by all that a process has to one view."""

    def __init__(self, store: BoundedStore, records: record.Records | None = None) -> None:
        self.store, self.records = store, records or record.Records()
        # The record that was last read, with its view and the number of its base.
        self.last: tuple[bytes, View, int | None] | None = None

    def peek(self) -> View | None:
        data = self.store.peek("view")
        return None if data is None else self.remember(data)

    def read(self) -> View:
        if (view := self.peek()) is None:
            raise GroupStopped("The store has lost the group's record. Restart the job.")
        return view

    def remember(self, data: bytes) -> View:
        if self.last is None or self.last[0] != data:
            self.last = (data, *self.records.decode(data, self.fetch_base))
        return self.last[1]

    def fetch_base(self, number: int) -> bytes:
        return self.store.get(f"base/{number}")

    def await_version(self, version: int) -> None:
        """Block until the bell for `version` rings, or for a day. Only for a thread that nobody waits for."""
        try:
            self.store.raw.wait([f"bell/{version}"], _LONG_WAIT)
        except DistStoreError:
            return
        except DistError as error:
            raise self.store.lost(str(error).partition("\n")[0]) from None

    def ring(self, versions: Iterable[int]) -> None:
        keys = [f"bell/{version}" for version in versions]
        self.store.multi_set(keys, [""] * len(keys))

    def count(self, key: str, voters: int, ballot: Ballot) -> list[Ballot] | None:
        """Add a vote. The last voter gets the ballots that were not bare, and later calls `clear`."""
        if not ballot.is_bare:
            self.store.append(f"{key}/ballots", msgspec.json.encode(ballot) + b"\n")
        ballots, votes = divmod(self.store.add(key, 1 + _WITH_BALLOT * (not ballot.is_bare)), _WITH_BALLOT)
        if votes != voters:
            return None
        return (
            msgspec.json.Decoder(Ballot).decode_lines(self.store.peek(f"{key}/ballots") or b"")
            if ballots
            else []
        )

    def clear(self, key: str, ballots: list[Ballot]) -> None:
        for each in (key, f"{key}/ballots") if ballots else (key,):
            self.store.delete_key(each)

    def close(self) -> None:
        self.store.caller.close()
