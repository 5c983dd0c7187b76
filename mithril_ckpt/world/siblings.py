"""Whether another rank of this job is dead, for a rank that cannot find out from its collectives.

    Seen                                                  Means
    The process of a rank on this node is gone            It is dead
    The next node's first rank has stopped beating        It is dead, or cut off
    Another rank has published one of these findings      The same
    The store's connection has broken                     Its host is dead, unless the job was stopping

A rank that has come to the agreed stop says so first, and is not dead whenever it exits. The agents are no
witnesses, since a preemption ends them too.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from mithril_ckpt.errors import CheckpointError, Timeout
from mithril_ckpt.world.agreement import Agreement
from mithril_ckpt.world.bounded_store import BoundedStore
from mithril_ckpt.world.roster import Roster

_BEAT_S = 1.0
_LEASE_S = 8.0
_PATIENCE_S = 2.0


class _Process(msgspec.Struct, frozen=True):
    namespace: str
    pid: int
    started: str | None  # Tells it from a later process with its pid.


class Siblings:
    """Owns this rank's keys under `siblings`. The training thread calls `note_stop`, another the rest."""

    def __init__(self, agreement: Agreement, roster: Roster) -> None:
        self._rank, self._names = agreement.rank, agreement.ranks
        # With a caller of its own, so that a timeout here does not shorten the training thread's patience.
        self._store = BoundedStore(agreement.store.under("siblings").raw, _PATIENCE_S)
        at = next(index for index, node in enumerate(roster.nodes) if self._rank in node.ranks)
        node, following = roster.nodes[at], roster.nodes[(at + 1) % len(roster.nodes)]
        self._local = [rank for rank in node.ranks if rank != self._rank]
        self._followed = None if following is node else following.ranks[0]
        self._beats = following is not node and self._rank == node.ranks[0]
        self._beat_at_s = 0.0
        self._heard: bytes | None = None
        self._silent_s = 0.0
        self._processes: dict[int, _Process] = {}
        self._stopped = False
        self._own = _Process(_pid_namespace(), os.getpid(), _start_of(os.getpid()))
        agreement.store.set(f"siblings/process/{self._rank}", msgspec.json.encode(self._own))

    def note_stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            with suppress(CheckpointError):  # Rank 0 may have stopped, and left with the store.
                self._store.set(f"stopped/{self._rank}", "")

    def beat(self) -> None:
        """Call it often. Only a node's first rank sends anything, and only if there are other nodes."""
        if self._beats and time.monotonic() - self._beat_at_s > _BEAT_S:
            self._beat_at_s = time.monotonic()
            try:
                self._store.add(f"beats/{self._rank}", 1)
            except CheckpointError as error:
                self._beats = isinstance(error, Timeout)

    def find_dead(self, elapsed_s: float) -> str | None:
        """What shows that one is dead. `elapsed_s` have passed since the last call."""
        try:
            if published := self._store.peek("dead"):
                return published.decode()
            for rank, how in self._missing(elapsed_s).items():
                if not self._store.check([f"stopped/{rank}"]):
                    self._store.set("dead", finding := f"rank {self._names[rank]} {how}")
                    return finding
        except Timeout:
            pass
        except CheckpointError:
            return None if self._stopped else "the host of the c10d store has exited"
        return None

    def close(self) -> None:
        self._store.caller.close()

    def _missing(self, elapsed_s: float) -> dict[int, str]:
        missing = {rank: "has exited" for rank in self._local if self._has_exited(rank)}
        if self._followed is not None:
            before, self._heard = self._heard, self._store.peek(f"beats/{self._followed}")
            self._silent_s = self._silent_s + elapsed_s if self._heard == before else 0.0
            if self._silent_s >= _LEASE_S:
                missing[self._followed] = f"has given no sign of life for {_LEASE_S:g} s"
        return missing

    def _has_exited(self, rank: int) -> bool:
        if rank not in self._processes and (data := self._store.peek(f"process/{rank}")):
            self._processes[rank] = msgspec.json.decode(data, type=_Process)
        process = self._processes.get(rank)
        if process is None or process.namespace != self._own.namespace:
            return False
        return _start_of(process.pid) != process.started


def _pid_namespace() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _start_of(pid: int) -> str | None:
    """None if it has exited, whether or not its parent has noticed."""
    with suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].decode().split()
        return None if fields[0] in "ZX" else fields[19]
    return None
