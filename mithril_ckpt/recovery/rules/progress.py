"""Which rank is stuck, given what each one reports. Pure: the caller supplies the time.

Each rank reports a `Pulse` with two counters. A background thread counts `beats`, which stop only when the
whole process does: the rank is then *silent*. The training thread counts `marks` whenever it gets something
done: without them the rank is *idle*. Only time that holds others up counts, so however long a step takes, it
is no fault while nobody waits. The limit is `stuck_after`; it is longer for a rank busy with its first step.

    Seen                                                   Verdict
    Every rank is working                                  None, and all timers start again
    A rank has been silent for the limit                   It is the `culprit`
    All ranks of a replica have been idle for the limit,   One of the working ones is the `culprit`: one that
      some are working and none is saving                  is going silent, else the last in its collectives
    All ranks are waiting and idle for the limit, but      `deadlocked`: nobody is to blame
      none is going silent
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct

from mithril_ckpt.recovery.rules.membership import GroupFault

# Compiling, tuning kernels and reading a checkpoint all come before an incarnation's first commit.
FIRST_STEP_FACTOR = 10

RankId = tuple[str, int]


class Activity(StrEnum):
    WORKING = "working"
    WAITING = "waiting"  # For other replicas, in an all-reduce or a round.
    SAVING = "saving"  # In the Checkpointer, which may wait for others too and has its own timeout.


class Pulse(Struct, frozen=True, array_like=True):
    beats: int = 0
    marks: int = 0
    activity: Activity = Activity.WORKING
    collectives: int = 0  # Issued within the replica.
    warm: bool = False  # Has taken a whole step.


@dataclass
class _Record:
    pulse: Pulse
    silent_s: float = 0.0
    idle_s: float = 0.0


class Judge:
    """Owns the timers of one generation's ranks. It has no lock: only the thread that made it may call it."""

    def __init__(self, stuck_after_s: float) -> None:
        self._limit_s = stuck_after_s
        self._records: dict[RankId, _Record] = {}

    def observe(self, pulses: Mapping[RankId, Pulse], elapsed_s: float) -> None:
        """Take in the pulses of all seated ranks, `elapsed_s` after the last ones."""
        held_up = any(pulse.activity is not Activity.WORKING for pulse in pulses.values())
        records = {rank: _Record(pulse) for rank, pulse in pulses.items()}
        for rank, record in records.items():
            if held_up and (last := self._records.get(rank)):
                if last.pulse.beats == record.pulse.beats:
                    record.silent_s = last.silent_s + elapsed_s
                if last.pulse.marks == record.pulse.marks:
                    record.idle_s = last.idle_s + elapsed_s
        self._records = records

    def culprit(self) -> GroupFault | None:
        replicas: dict[str, dict[int, _Record]] = {}
        for (name, rank), record in self._records.items():
            if record.silent_s >= self._allowance_s(record):
                return GroupFault(name, rank, f"gave no sign of life for {record.silent_s:.1f} s")
            replicas.setdefault(name, {})[rank] = record
        for name, ranks in replicas.items():
            # A rank may be waiting for another of its replica, so progress by any of them excuses all.
            if any(record.idle_s < self._allowance_s(record) for record in ranks.values()):
                continue
            # So does a wait for storage, which holds the others up in their next collective.
            if any(record.pulse.activity is Activity.SAVING for record in ranks.values()):
                continue
            working = [
                (-record.silent_s if self._quiet(record) else 0, record.pulse.collectives, rank)
                for rank, record in ranks.items()
                if record.pulse.activity is Activity.WORKING
            ]
            if working:
                rank = min(working)[-1]  # The others have entered a collective that this one has not.
                return GroupFault(name, rank, f"made no progress for {ranks[rank].idle_s:.1f} s")
        return None

    def deadlocked(self) -> bool:
        """Whether all ranks are alive and wait for each other, as when packets between two are lost."""
        return bool(self._records) and all(
            record.pulse.activity is Activity.WAITING
            and record.idle_s >= self._limit_s
            and not self._quiet(record)
            for record in self._records.values()
        )

    def _allowance_s(self, record: _Record) -> float:
        starting = not record.pulse.warm and record.pulse.activity is not Activity.WAITING
        return self._limit_s * (FIRST_STEP_FACTOR if starting else 1)

    def _quiet(self, record: _Record) -> bool:
        return record.silent_s >= self._limit_s / 2
