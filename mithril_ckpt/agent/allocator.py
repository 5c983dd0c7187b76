"""Gets the memory for slots and shared parts, and says what would fit when there is too little."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from mithril_ckpt.agent.rules import memory_plan
from mithril_ckpt.agent.system import needing_threads
from mithril_ckpt.errors import CheckpointError, OutOfMemory
from mithril_ckpt.tiers.held_parts import region_bytes_for
from mithril_ckpt.tiers.shared_memory import CURE, SLOT_SLACK, Region, spare_bytes
from mithril_ckpt.wire.messages import Reserve

if TYPE_CHECKING:
    from mithril_ckpt.agent.agent import Agent

_GROWTH_BYTES = 256 << 20
_CURE_FOR_A_PART = (
    "A node holds its own FrozenBase once, and each peer's once. Use FrozenBase(store=False), peers=0 or a "
    "parity_group, or raise the job's memory limit."
)


class Allocator:
    """One allocation runs at a time. Any thread may call it, without the agent's lock."""

    def __init__(self, agent: "Agent") -> None:
        self._agent, self._system = agent, agent.system
        self._allocating = agent.system.lock()  # Taken before the agent's.
        self._waiting = 0  # Callers that somebody is waiting for. Under the agent's lock.

    def reserve(self, owner: Hashable, request: Reserve, is_wanted: Callable[[], bool]) -> None:
        """Give `owner` its slots, and stop once `is_wanted`, which is asked under the lock, says no.

        A hurried request waits for about one slot's worth of memory, but fails if the rest would not fit.
        """
        agent, nbytes = self._agent, request.nbytes
        with agent.lock:
            if request.hurried and agent.ledger.pool.is_prepared(owner, nbytes):
                return  # Without waiting for the next, which may be half made.
        with self._turn(), self._advising(nbytes if owner in agent.trainers else 0):
            if request.grows:
                self._grow(owner, request, is_wanted)
            with agent.change() as ledger:
                if not is_wanted():
                    return
                if request.hurried:
                    ledger.pool.drop_larger(owner, nbytes)
                lacking = due = ledger.pool.reserve(owner, request.count, nbytes, request.numa_node)
                ledger.pool.sweep(lacking * nbytes)
                if request.hurried:  # Only an empty slot is sure to be granted.
                    due = min(lacking, int(all(slot.piece for slot in ledger.pool.owned(owner))))
            if lacking:
                self._require(owner, lacking * nbytes, f"{lacking} slots")
            for _ in range(due):
                if not self._add(owner, request, is_wanted):
                    return

    def prepare_one(
        self, owner: Hashable, request: Reserve, is_due: Callable[[], bool], is_wanted: Callable[[], bool]
    ) -> Region | None:
        """One more slot, once no other caller is waiting, if it still `is_due` then. None if it gets none."""
        agent = self._agent
        with agent.lock:
            agent.changed.wait_for(lambda: not self._waiting)
        # The request that needs the slot will meet the error again, and report it.
        with self._allocating, suppress(CheckpointError, OSError), needing_threads():
            with agent.lock:
                if not (is_due() and is_wanted()) or len(agent.ledger.pool.owned(owner)) >= request.count:
                    return None
            return self._add(owner, request, is_wanted)
        return None

    def part(self, nbytes: int, numa_node: int | None = None) -> Region:
        """For a shared part that lies in no slot."""
        with self._turn():
            purpose = f"tensors that do not change, on node {self._agent.node}"
            self._system.require_memory(nbytes + self._owed_bytes(), purpose, _CURE_FOR_A_PART)
            return self._system.allocate_region(region_bytes_for(nbytes), numa_node)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._agent.lock:
            self._waiting += 1
        try:
            with self._allocating:
                yield
        finally:
            with self._agent.lock:
                self._waiting -= 1
                self._agent.wake()

    def _add(self, owner: Hashable, request: Reserve, is_wanted: Callable[[], bool]) -> Region | None:
        agent, region = self._agent, self._system.allocate_region(request.nbytes, request.numa_node)
        with agent.lock:
            if not is_wanted() or len(agent.ledger.pool.owned(owner)) >= request.count:
                return None
            agent.ledger.pool.add(region, owner, request.numa_node)
            agent.health.advance()
        return region

    def _grow(self, owner: Hashable, request: Reserve, is_wanted: Callable[[], bool]) -> None:
        """The owner's slots that are too small. Any that stays so is replaced afterwards."""
        agent, nbytes = self._agent, request.nbytes
        with agent.lock:
            owned = agent.ledger.pool.owned(owner) if is_wanted() else []
            short = [(slot, slot.region) for slot in owned[: request.count] if slot.nbytes < nbytes]
        left_bytes = sum(nbytes - region.nbytes for _, region in short)
        if request.hurried and left_bytes > nbytes:
            del short[1:]
        for slot, region in short:
            while region.nbytes < nbytes:
                # A little at a time, so that a shortage or a death leaves no large file without its pages.
                more_bytes, grown = min(_GROWTH_BYTES, nbytes - region.nbytes), None
                self._require(owner, left_bytes, f"{request.count} slots to grow")
                try:
                    with suppress(PermissionError):
                        grown = self._system.grow_region(
                            region, region.nbytes + more_bytes, request.numa_node
                        )
                finally:
                    with agent.change() as ledger:
                        ledger.pool.note_growth(slot, grown)
                        agent.health.advance()
                if not grown:
                    break
                region, left_bytes = grown, left_bytes - more_bytes

    def _require(self, owner: Hashable, nbytes: int, what: str) -> None:
        self._system.require_memory(nbytes + self._owed_bytes(owner), f"{what} on node {self._agent.node}")

    def _owed_bytes(self, but: Hashable = None) -> int:
        """What trainers that were in a hurry have yet to get."""
        with self._agent.lock:
            return sum(trainer.owed_bytes() for trainer in self._agent.trainers if trainer is not but)

    @contextmanager
    def _advising(self, slot_bytes: int) -> Iterator[None]:
        """Has `OutOfMemory` name the settings that would fit."""
        agent = self._agent
        try:
            yield
        except OutOfMemory as error:
            with agent.lock:
                job, pool = agent.job, agent.ledger.pool
                sizes = [max((slot.nbytes for slot in pool.owned(one)), default=0) for one in agent.trainers]
                share_bytes = slot_bytes * len(sizes) or sum(sizes)
                room_bytes = spare_bytes() + sum(s.nbytes for s in pool.slots.values() if s.owner is not None)
            if CURE not in str(error) or not share_bytes:
                raise
            given = (job.node_count, job.settings.peers, job.settings.parity_group) if job else (1, 0, None)
            advice = memory_plan.advice(int(share_bytes / (1 + SLOT_SLACK)), room_bytes, *given)
            raise OutOfMemory(f"{error} {advice}") from None
