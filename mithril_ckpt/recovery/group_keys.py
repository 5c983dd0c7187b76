"""The group's keys in the c10d store.

    view                         the one agreed record; changed only by compare-and-set
    bell/VERSION                 appears once the view has reached VERSION, so that readers can block
    origin                       the epoch of the run's newest step before the first attempt
    once                         there if no job will be requeued at this store
    ATTEMPT/ended                the attempt's last view, once another has begun
    ATTEMPT/votes/GEN/ROUND      a count of votes
    ATTEMPT/found/GEN            the steps that ranks resumed from
    ATTEMPT/NAME/RANK/...        a rank's pulse, its agent's address, and its private state

A rank writes only under its own name, or to counts that `advance` ignores once the generation has changed,
so a fenced process that wakes up can disturb nothing. The number of keys does not grow with steps.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta

import msgspec
from msgspec import msgpack
from msgspec.structs import replace
from torch.distributed import DistError, DistStoreError, Store

from mithril_ckpt.errors import Damaged, GroupStopped, UnsupportedFormat
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupPolicy, Stage, View
from mithril_ckpt.recovery.rules.progress import Pulse, RankId
from mithril_ckpt.recovery.store import LEAST_SILENCE_S, GroupStore

_PREFIX = "mithril/group"
_BELLS_KEPT = 16
_LONG_WAIT = timedelta(days=1)
# TCPStore drops a client that sends a value over 8 MiB.
_PART_BYTES = 4 << 20


class _Format(msgspec.Struct):
    format: int


def other_release(protocol: int) -> UnsupportedFormat:
    return UnsupportedFormat(f"The group uses protocol {protocol}. Run one release on all replicas.")


def _decode(record: bytes) -> View:
    try:
        if (found := msgspec.json.decode(record, type=_Format).format) > membership.FORMAT:
            raise other_release(found)
        return msgspec.json.decode(record, type=View)
    except msgspec.DecodeError as error:
        raise Damaged(f"The group's record in the store is malformed ({error}). Restart the store.") from None


class GroupKeys:
    """One connection to the store, for one thread."""

    def __init__(self, store: Store, attempt: int = 0, timeout_s: float = LEAST_SILENCE_S) -> None:
        self._store = GroupStore(store, timeout_s).under(_PREFIX)
        self._attempt = attempt
        self._last: tuple[bytes, View] | None = None

    def scope(self, name: str) -> GroupStore:
        """A corner of the store that no other attempt has used, on this connection."""
        return self._store.under(f"{self._attempt}/{name}")

    def peek(self) -> View | None:
        return self.read() if self._store.check(["view"]) else None

    def read(self) -> View:
        return self._remember(self._store.get("view"))

    def begin(self, policy: GroupPolicy) -> View:
        while True:
            old = self.peek()
            new = membership.begin(old, policy, requeues=not self._store.check(["once"]))
            if old and new is not old:
                self._store.set(f"{old.attempt}/ended", msgspec.json.encode(old))
            if new is old or self._swap(new):
                assert self._last is not None
                self._attempt = self._last[1].attempt
                return self._last[1]

    def refuse_requeues(self) -> None:
        """Have a process that comes after a `break` find the job ended, and not begin it again."""
        self._store.set("once", "")

    def own(self, view: View) -> View:
        """`view`, unless it is a later attempt's: to those of this one, its end is the last that happens."""
        return view if view.attempt == self._attempt else _decode(self._store.get(f"{self._attempt}/ended"))

    def has_gone_on_without(self, name: str) -> bool:
        """False of the last replica to leave, which may still save what it has."""
        view = self.own(self.read())
        return name not in view.names and bool(view.seats or view.faults[-1].name != name)

    def update(self, rule: Callable[[View], View]) -> View:
        """Apply a rule to the newest view. Returns the view that then stands."""
        view = self.read()
        while view.attempt == self._attempt and (new := rule(view)) != view:
            won = self._swap(new)
            assert self._last is not None
            view = self._last[1]
            if won:
                break
        return view

    def vote(self, generation: int, round: int, voters: int, stage: Stage, found: int | None) -> View | None:
        """Cast this rank's one vote. The last voter passes the round and gets the new view."""
        found_key = f"{self._attempt}/found/{generation}"
        if stage is Stage.RESUME:
            self._store.append(found_key, f"{-1 if found is None else found} ")
        key = f"{self._attempt}/votes/{generation}/{round}"
        if self._store.add(key, 1) != voters:
            return None
        words = self._store.get(found_key).split() if stage is Stage.RESUME else []
        steps = {None if word == b"-1" else int(word) for word in words}
        view = self.update(lambda view: membership.advance(view, generation, round, steps))
        self._store.delete_key(key)
        self._store.delete_key(f"bell/{view.version - _BELLS_KEPT}")
        return view

    def origin(self, epoch: int) -> int:
        """The first caller's word stands, through all attempts."""
        return int(self._store.compare_set("origin", "", str(epoch)))

    def succeed(self, earlier: "GroupKeys") -> None:
        """Make this new store serve the same job as an earlier one."""
        if origin := earlier._store.peek("origin"):
            self.origin(int(origin))

    def await_version(self, version: int) -> None:
        """Block until the bell for `version` rings, or for a day. Only for a thread that nobody waits for."""
        try:
            self._store.raw.wait([f"bell/{version}"], _LONG_WAIT)
        except DistStoreError:
            return
        except DistError as error:
            raise self._store.lost(str(error).partition("\n")[0]) from None

    def close(self) -> None:
        self._store.caller.close()

    def ring(self, version: int) -> None:
        self._store.set(f"bell/{version}", "")

    def publish(self, rank: RankId, what: str, data: bytes) -> None:
        self._store.set(self._key(rank, what), data)

    def collect(self, ranks: Sequence[RankId], what: str) -> list[bytes]:
        """What each of `ranks` has published. All of them must have."""
        return self._store.multi_get([self._key(rank, what) for rank in ranks]) if ranks else []

    def beat(self, rank: RankId, pulse: Pulse) -> None:
        self.publish(rank, "pulse", msgpack.encode(pulse))

    def pulses(self, ranks: Sequence[RankId]) -> dict[RankId, Pulse]:
        records = self.collect(ranks, "pulse")
        return {rank: msgpack.decode(record, type=Pulse) for rank, record in zip(ranks, records, strict=True)}

    def deposit(self, rank: RankId, what: str, step: int, data: bytes) -> None:
        """Leave data that belongs to `step`. That of the step before stays; any older is overwritten."""
        what = f"{what}/{step % 2}"
        parts = [data[start : start + _PART_BYTES] for start in range(0, len(data) or 1, _PART_BYTES)]
        for index, part in enumerate(parts[1:], 1):
            self.publish(rank, f"{what}/{index}", part)
        self.publish(rank, what, msgpack.encode((step, len(parts), parts[0])))

    def withdraw(self, rank: RankId, what: str, step: int) -> bytes | None:
        what = f"{what}/{step % 2}"
        if not self._store.check([self._key(rank, what)]):
            return None
        held, parts, first = msgpack.decode(self.collect([rank], what)[0], type=tuple[int, int, bytes])
        if held != step:
            return None
        return b"".join([first, *(self.collect([rank], f"{what}/{index}")[0] for index in range(1, parts))])

    def _key(self, rank: RankId, what: str) -> str:
        return f"{self._attempt}/{rank[0]}/{rank[1]}/{what}"

    def _remember(self, record: bytes) -> View:
        if self._last is None or self._last[0] != record:
            self._last = (record, _decode(record))
        return self._last[1]

    def _swap(self, new: View) -> bool:
        """Replace the view last seen. Losing to an equal record is as good as winning."""
        expected, version = (self._last[0], self._last[1].version + 1) if self._last else (b"", 0)
        record = msgspec.json.encode(replace(new, version=version))
        standing = self._store.compare_set("view", expected, record)
        if standing == expected:
            raise GroupStopped("The store has lost the group's record. Restart the job.")
        self._remember(standing)
        # The writer of the version before may have died before it rang, and be the cause of this one.
        self.ring(version)
        self.ring(version - 1)
        return standing == record
