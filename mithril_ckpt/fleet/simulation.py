"""Play a list of faults against one way of recovering, and account for every second.

Progress between two faults has a closed form, so the cost follows the number of faults, not of steps.
"""

import heapq
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Fault(NamedTuple):
    at_s: float
    wide: bool = False
    """It takes the copies in memory too, so the whole job goes back to storage."""
    place: float = 1.0
    """Where it strikes, from 0 to 1. The lowest places are the GPUs that are idle just then: a miss."""


@dataclass(frozen=True)
class Tier:
    every_steps: int
    lag_s: float
    """From the end of a save's stall until the step is safe here."""
    recovery_s: float
    """From a fault until training goes on from here: detection, restart and restore."""


@dataclass(frozen=True)
class Fencing:
    replica_share: float
    """One replica's part of the job."""
    pause_s: float
    """How long the survivors stand still at a fault."""
    return_s: float
    """From a fault until the struck replica is ready again, given a working node."""
    spares: int = 0
    vote_s: float = 0.0
    """The part of each step in which the replicas agree on it. It counts as a stall."""


@dataclass(frozen=True)
class Policy:
    """Times are given outright, so measured ones can be put in. With neither option, faults go to storage."""

    step_s: float
    stall_s: float
    storage: Tier
    memory: Tier | None = None
    """If given, `storage.every_steps` is a multiple of its own."""
    fencing: Fencing | None = None
    spare_nodes: int = 0
    repair_s: float = 0.0


@dataclass(frozen=True)
class Shares:
    """Where the job's GPU time went. They add up to 1."""

    goodput: float
    stalls: float
    replay: float
    recovery: float
    absent_replicas: float


def random_faults(mtbi_s: float, duration_s: float, wide_share: float, seed: int) -> list[Fault]:
    """A Poisson process. It uses only `random()`, whose sequence is the same in every Python release."""
    draw = random.Random(seed).random
    faults = []
    at_s = 0.0
    while (at_s := at_s - mtbi_s * math.log(1 - draw())) < duration_s:
        faults.append(Fault(at_s, draw() < wide_share, draw()))
    return faults


def simulate(policy: Policy, faults: Iterable[Fault], duration_s: float) -> Shares:
    """Train from time 0 to `duration_s`."""
    run = _Run(policy)
    for fault in sorted(faults):
        if fault.at_s < duration_s:
            run.strike(fault)
    run.train_until(duration_s)
    kept_s = run.step * policy.step_s
    voted_s = run.step * policy.fencing.vote_s if policy.fencing else 0.0
    absent = run.absent_s / run.up_s if run.up_s else 0.0
    return Shares(
        goodput=(kept_s - voted_s) * (1 - absent) / duration_s,
        stalls=(run.stalled_s + voted_s) / duration_s,
        replay=max(0.0, run.up_s - run.stalled_s - kept_s) / duration_s,
        recovery=max(0.0, 1 - run.up_s / duration_s),
        absent_replicas=(kept_s - voted_s) * absent / duration_s,
    )


class _Run:
    """One simulated job, from fault to fault. It lives inside one call of `simulate`."""

    def __init__(self, policy: Policy) -> None:
        self.step = 0
        self.up_s = self.stalled_s = self.absent_s = 0.0
        self._policy = policy
        self._save_every = (policy.memory or policy.storage).every_steps
        self._in_memory = self._in_storage = 0
        self._uploads: list[tuple[float, int]] = []  # (when it ends, step), as a heap
        self._needs_storage = False
        self._resumes_s = self._idle_until_s = self._clock_s = 0.0
        self._fresh_spares = policy.spare_nodes
        self._repairs_s: list[float] = []  # heaps of the times when a node, or a replica, comes back
        self._returns_s: list[float] = []

    def strike(self, fault: Fault) -> None:
        policy, now_s = self._policy, fault.at_s
        self._count_absence(now_s)
        if now_s < self._idle_until_s or fault.place < self._absent_share():
            return
        self.train_until(now_s)
        node_at_s = self._take_node(now_s)
        # A fault during a recovery from storage finds nothing in memory either.
        self._needs_storage = fault.wide or (self._needs_storage and now_s < self._resumes_s)
        if policy.fencing and not self._needs_storage:
            heapq.heappush(self._returns_s, node_at_s + policy.fencing.return_s)
            self._resumes_s = now_s + policy.fencing.pause_s
        elif policy.memory and not self._needs_storage:
            self.step = max(self._in_memory, self._in_storage)
            self._restart(node_at_s, policy.memory)
        else:
            self.step = self._in_memory = self._in_storage
            self._uploads.clear()
            self._restart(node_at_s, policy.storage)
        # Agents go on uploading after their trainers die, but only steps that they hold whole.
        self._uploads = [upload for upload in self._uploads if upload[1] <= self.step]

    def train_until(self, now_s: float) -> None:
        self._count_absence(now_s)
        policy, span_s = self._policy, now_s - self._resumes_s
        if span_s > 0:
            if policy.memory:
                self._in_memory = max(self._in_memory, self._safe_step(policy.memory, span_s))
            self._in_storage = max(self._in_storage, self._safe_step(policy.storage, span_s))
            reached = self._reached(span_s)
            newest = reached - reached % policy.storage.every_steps
            if newest > self.step:
                ends_s = self._resumes_s + self._time_to(newest) + policy.storage.lag_s
                heapq.heappush(self._uploads, (ends_s, newest))
            self.up_s += span_s
            self.stalled_s += self._saves_to(reached) * policy.stall_s
            self.step = reached
        while self._uploads and self._uploads[0][0] <= now_s:
            self._in_storage = max(self._in_storage, heapq.heappop(self._uploads)[1])

    def _restart(self, node_at_s: float, tier: Tier) -> None:
        self._idle_until_s = node_at_s
        self._resumes_s = node_at_s + tier.recovery_s

    def _saves_to(self, step: int) -> int:
        return step // self._save_every - self.step // self._save_every

    def _time_to(self, step: int) -> float:
        return (step - self.step) * self._policy.step_s + self._saves_to(step) * self._policy.stall_s

    def _reached(self, span_s: float) -> int:
        """The last step finished, with its save if it has one, `span_s` after training resumed."""
        step_s, every = self._policy.step_s, self._save_every
        into_cycle = self.step % every
        cycles, rest_s = divmod(span_s + into_cycle * step_s, every * step_s + self._policy.stall_s)
        return max(
            self.step, self.step - into_cycle + int(cycles) * every + min(every - 1, int(rest_s / step_s))
        )

    def _safe_step(self, tier: Tier, span_s: float) -> int:
        step = self._reached(max(0.0, span_s - tier.lag_s))
        step -= step % tier.every_steps
        return step if step > self.step else 0

    def _take_node(self, now_s: float) -> float:
        """Send the struck node for repair. Returns when another is at hand."""
        heapq.heappush(self._repairs_s, now_s + self._policy.repair_s)
        if self._fresh_spares:
            self._fresh_spares -= 1
            return now_s
        return max(now_s, heapq.heappop(self._repairs_s))

    def _absent_share(self) -> float:
        fencing = self._policy.fencing
        if not fencing:
            return 0.0
        return min(1.0, max(0, len(self._returns_s) - fencing.spares) * fencing.replica_share)

    def _count_absence(self, now_s: float) -> None:
        """Add up the training time that replicas have missed, with no spare to stand in, until now."""
        while True:
            returns = bool(self._returns_s) and self._returns_s[0] <= now_s
            until_s = self._returns_s[0] if returns else now_s
            self.absent_s += self._absent_share() * max(0.0, until_s - max(self._clock_s, self._resumes_s))
            self._clock_s = until_s
            if not returns:
                return
            heapq.heappop(self._returns_s)
