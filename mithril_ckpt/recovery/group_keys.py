"""The group's keys in its store, beside those of the view (view_keys.py), which changes by compare-and-set.

    origin                       the epoch of the run's newest step before the first attempt
    once                         there if no job will be requeued at this store
    ATTEMPT/ended                the attempt's last view, once another has begun
    ATTEMPT/arrivals             every incarnation that has asked to come in
    ATTEMPT/votes/GEN/ROUND      a count of votes, and their ballots
    ATTEMPT/answers/NAME/TIME    what the jury of an inquiry says
    ATTEMPT/NAME/RANK/...        a rank's addresses and pulses, and what it hands to others in a recovery

A rank writes only under its own name, or to counts that `decide` ignores once the generation has changed,
so a fenced process that wakes up can disturb nothing. The number of keys does not grow with steps.
In a step a replica makes three requests: its vote, a wait for the bell, and a read of the view.
"""

import time
from collections.abc import Callable, Sequence

import msgspec
from msgspec import msgpack
from msgspec.structs import replace
from torch.distributed import Store

from mithril_ckpt.errors import GroupStopped
from mithril_ckpt.recovery.rules import ballots, membership, record
from mithril_ckpt.recovery.rules.ballots import Ballot
from mithril_ckpt.recovery.rules.membership import GroupPolicy, Inquiry, Spare, View
from mithril_ckpt.recovery.rules.progress import Pulse, RankId
from mithril_ckpt.recovery.rules.silence import Answer
from mithril_ckpt.recovery.store import LEAST_SILENCE_S, GroupStore
from mithril_ckpt.recovery.view_keys import BELLS_KEPT, ViewKeys

_PREFIX = "mithril/group"
# TCPStore drops a client that sends a value over 8 MiB.
_PART_BYTES = 4 << 20


class GroupKeys(ViewKeys):
    """One connection to the group's store, for one thread."""

    def __init__(
        self,
        store: Store,
        attempt: int = 0,
        timeout_s: float = LEAST_SILENCE_S,
        records: record.Records | None = None,
    ) -> None:
        self.store: GroupStore
        super().__init__(GroupStore(store, timeout_s).under(_PREFIX), records)
        self.attempt = attempt

    def scope(self, name: str) -> GroupStore:
        """A corner of the store that no other attempt has used, on this connection."""
        return self.store.under(f"{self.attempt}/{name}")

    def begin(self, policy: GroupPolicy) -> View:
        while True:
            old = self.peek()
            new = membership.begin(old, policy, requeues=not self.store.check(["once"]))
            if old and new is not old:
                self.store.set(f"{old.attempt}/ended", record.encode_whole(old))
            if new is old or self._swap(new):
                assert self.last is not None
                self.attempt = self.last[1].attempt
                return self.last[1]

    def refuse_requeues(self) -> None:
        """Have a process that comes after a `break` find the job ended, and not begin it again."""
        self.store.set("once", "")

    def own(self, view: View) -> View:
        """`view`, unless it is a later attempt's: to those of this one, its end is the last that happens."""
        if view.attempt == self.attempt:
            return view
        return record.decode_whole(self.store.get(f"{self.attempt}/ended"))

    def update(self, rule: Callable[[View], View], *, afresh: bool = True) -> View:
        """Apply a rule to the newest view, and return what then stands. `afresh` reads before it tries."""
        view = self.read() if afresh or self.last is None else self.last[1]
        while view.attempt == self.attempt and (new := rule(view)) != view:
            won = self._swap(new)
            assert self.last is not None
            view = self.last[1]
            if won:
                break
        return view

    def vote(
        self, generation: int, round: int, voters: int, ballot: Ballot, change: Callable[..., object]
    ) -> None:
        """Cast this replica's one vote. The last voter decides the round, through `change`, which updates."""
        key = f"{self.attempt}/votes/{generation}/{round}"
        if (cast := self.count(key, voters, ballot)) is None:
            return
        now_s, seen = time.time(), self.last[1] if self.last else None
        is_open = seen is not None and (seen.generation, seen.round) == (generation, round)
        change(lambda view: ballots.decide(view, generation, round, cast, now_s), afresh=not is_open)
        self.clear(key, cast)
        if self.last:
            self.store.delete_key(f"bell/{self.last[1].version - BELLS_KEPT}")

    def queue_up(self, spare: Spare) -> int:
        """Ask to come in. Returns the place in the queue, which counts all who ever asked."""
        self.store.append(f"{self.attempt}/arrivals", msgspec.json.encode(spare) + b"\n")
        return self.store.add(f"{self.attempt}/arrived", 1)

    def may_admit(self, view: View) -> bool:
        """True for one of those who wait at this view."""
        return self.store.add(f"{self.attempt}/admitting/{view.admitted}", 1) == 1

    def admission(self) -> Callable[[View], View]:
        """A rule that lets in all who have asked. A change of the view for each would wake all before it."""
        queue = msgspec.json.Decoder(Spare).decode_lines(self.store.get(f"{self.attempt}/arrivals"))

        def rule(view: View) -> View:
            new = membership.arrive(view, queue[view.admitted :])
            return view if new is view else replace(new, admitted=len(queue))

        return rule

    def answer(self, inquiry: Inquiry, answer: Answer) -> None:
        self.store.append(self._answers_key(inquiry), msgspec.json.encode(answer) + b"\n")

    def answers(self, inquiry: Inquiry) -> list[Answer]:
        return msgspec.json.Decoder(Answer).decode_lines(self.store.peek(self._answers_key(inquiry)) or b"")

    def origin(self, epoch: int) -> int:
        """The first caller's word stands, through all attempts."""
        return int(self.store.compare_set("origin", "", str(epoch)))

    def succeed(self, earlier: "GroupKeys") -> None:
        """Make this new store serve the same job as an earlier one."""
        if origin := earlier.store.peek("origin"):
            self.origin(int(origin))

    def publish(self, rank: RankId, what: str, data: bytes) -> None:
        self.store.set(self._key(rank, what), data)

    def find(self, rank: RankId, what: str) -> bytes | None:
        return self.store.peek(self._key(rank, what))

    def collect(self, ranks: Sequence[RankId], what: str) -> list[bytes]:
        """What each of `ranks` has published. All of them must have."""
        return self.store.multi_get([self._key(rank, what) for rank in ranks]) if ranks else []

    def beat(self, name: str, pulses: Sequence[Pulse]) -> None:
        self.publish((name, 0), "pulses", msgpack.encode(pulses))

    def pulses(self, names: Sequence[str]) -> dict[RankId, Pulse]:
        records = self.collect([(name, 0) for name in names], "pulses")
        return {
            (name, rank): pulse
            for name, data in zip(names, records, strict=True)
            for rank, pulse in enumerate(msgpack.decode(data, type=list[Pulse]))
        }

    def deposit(self, rank: RankId, what: str, data: bytes) -> None:
        """Like `publish`, for data of any size. It has landed on return."""
        parts = [data[start : start + _PART_BYTES] for start in range(0, len(data) or 1, _PART_BYTES)]
        for index, part in enumerate(parts[1:], 1):
            self.publish(rank, f"{what}/{index}", part)
        self.publish(rank, what, msgpack.encode((len(parts), parts[0])))
        self.store.check([self._key(rank, what)])

    def withdraw(self, rank: RankId, what: str) -> bytes | None:
        if (head := self.find(rank, what)) is None:
            return None
        parts, first = msgpack.decode(head, type=tuple[int, bytes])
        return b"".join([first, *(self.collect([rank], f"{what}/{index}")[0] for index in range(1, parts))])

    def _key(self, rank: RankId, what: str) -> str:
        return f"{self.attempt}/{rank[0]}/{rank[1]}/{what}"

    def _answers_key(self, inquiry: Inquiry) -> str:
        return f"{self.attempt}/answers/{inquiry.fault.name}/{inquiry.fault.detected_at}"

    def _swap(self, new: View) -> bool:
        """Replace the view last seen. Losing to an equal record is as good as winning."""
        standing = self.last[:2] if self.last else None
        expected, version = (standing[0], standing[1].version + 1) if standing else (b"", 0)
        data, base = self.records.encode(replace(new, version=version), standing, self.fetch_base)
        if standing and base is not None:
            self.store.set(f"base/{base}", record.encode_whole(standing[1]))
        if (found := self.store.compare_set("view", expected, data)) == expected:
            raise GroupStopped("The store has lost the group's record. Restart the job.")
        self.remember(found)
        # The writer of the version before may have died before it rang, and be the cause of this one.
        self.ring((version, version - 1))
        return found == data
