"""Looking for stuck ranks: sending this one's pulses, and judging those of the others (rules/progress.py)."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.hub import HubKeys
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupFault, Stage, View
from mithril_ckpt.recovery.rules.progress import FIRST_STEP_FACTOR, Activity, Judge, Pulse, RankId

# Two, so that a stuck judge is judged too. More would only load the store.
_JUDGES = 2
_STILL_LOOKS = 4


class Watchdog:
    """Owns the counts and timers. Only the monitor's worker may call it. Calls may raise `HubLost`."""

    def __init__(
        self,
        me: RankId,
        pulse: Callable[[int], Pulse],
        stuck_after_s: float,
        keys: GroupKeys,
        hub: HubKeys | None,
    ) -> None:
        self._me, self._pulse, self._limit_s, self._keys, self._hub = me, pulse, stuck_after_s, keys, hub
        self._beats = 0
        self._judge, self._judged = Judge(stuck_after_s), (-1, -1)  # With its generation and round.
        self._marked = -1, 0.0  # The training thread's marks, and since when they have stood.
        self._first_rank_beats: list[int] = []

    def beat(self, ranks: int) -> None:
        """Rank 0 sends the pulses of all `ranks` on to the group's store."""
        self._beats += 1
        own, (name, rank) = self._pulse(self._beats), self._me
        pulses = [own]
        try:
            if self._hub:
                self._hub.beat(rank, own)
                pulses = self._hub.pulses(range(rank, rank + 1 if rank else ranks))
        finally:
            if rank == 0:
                self._keys.beat(name, [replace(pulse, warm=pulse.warm or own.warm) for pulse in pulses])

    def first_rank_is_still(self) -> bool:
        """Whether this replica's rank 0 has sent no pulse in the last few looks."""
        assert self._hub
        beats = self._first_rank_beats[1 - _STILL_LOOKS :]
        self._first_rank_beats = beats = [*beats, self._hub.pulses(range(1))[0].beats]
        return len(beats) == _STILL_LOOKS and beats[0] == beats[-1]

    def judge(self, view: View, elapsed_s: float) -> Callable[[View], View] | None:
        """The change that the seated ranks' pulses call for, if this rank is one of the judges."""
        name, rank = self._me
        if self._judged != (round := (view.generation, view.round)):
            self._judge, self._judged = Judge(self._limit_s), round
        if rank or view.stage is Stage.GATHER or all(seat.name != name for seat in view.seats[:_JUDGES]):
            return None
        if view.format != membership.FORMAT and view.step is not None:
            return None  # Another release's replicas leave no pulses that we could read.
        self._judge.observe(self._keys.pulses([seat.name for seat in view.seats]), elapsed_s)
        if (culprit := self._judge.culprit()) is not None:
            fault = GroupFault(culprit.name, culprit.rank, culprit.cause, time.time())
            return lambda new: membership.fence(new, name, fault)
        if self._judge.deadlocked():
            cause = f"all replicas waited for each other for {self._limit_s:g} s"
            return lambda new: membership.retry(new, view.generation, cause)
        return None

    def hang_in_rehearsal(self, view: View) -> str | None:
        """Nobody waits for a spare that hangs in its rehearsal, so nobody judges it. But it blocks a seat."""
        if not (rehearsal := view.rehearsal_of(self._me[0])) or rehearsal.done:
            return None
        pulse, now_s = self._pulse(0), time.monotonic()
        if pulse.marks != self._marked[0] or pulse.activity is not Activity.WORKING:
            self._marked = pulse.marks, now_s
        elif (idle_s := now_s - self._marked[1]) > FIRST_STEP_FACTOR * self._limit_s:
            self._marked = pulse.marks, now_s
            return f"made no progress for {idle_s:.1f} s in its rehearsal"
        return None
