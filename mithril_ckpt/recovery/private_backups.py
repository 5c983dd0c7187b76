"""Keeping private state: our own, to rewind to, and that of absent replicas, for their successors.

A rank leaves its private state in the store twice a step. The copy that goes with its vote makes sure that
a committed step never lacks one. The second, at the step's end, adds what changed after the commit.
When a replica is fenced, the survivors take its state into keeping and put it in their snapshots.
"""

import warnings
from typing import Any

from msgspec import msgpack

from mithril_ckpt.errors import CheckpointWarning, Damaged
from mithril_ckpt.recovery import private_state
from mithril_ckpt.recovery.group_keys import GroupKeys
from mithril_ckpt.recovery.monitor import Monitor
from mithril_ckpt.recovery.private_state import State, Units
from mithril_ckpt.recovery.rules.membership import Seat
from mithril_ckpt.recovery.rules.progress import RankId

# Stored in checkpoints, with what `to_save` puts under it: every later release must read it
# (docs/reference/format.md).
ABSENT_KEY = "mithril.absent"
_HEAVY_BYTES = 8 << 20


class PrivateBackups:
    """Owns the copies of private state in this process. It belongs to the training thread."""

    def __init__(self, state: State, monitor: Monitor, me: RankId) -> None:
        self._state, self._monitor, self._me = state, monitor, me
        # Votes carry only what differs from this, so a large constant buffer is sent once.
        self._base: Units | None = None
        self._proposed: Units = {}
        # Our state at the vote and at the end of the last committed step.
        self._voted: Units = {}
        self._ended: Units = {}
        self._absent: dict[int, Units] = {}
        self._warned = False

    def propose(self, step: int) -> None:
        """Call before voting for `step`."""
        self._proposed = private_state.capture(self._state)
        if self._base is None:
            self._base = self._proposed
            self._deposit("base", 0, self._base)
        self._deposit("vote", step, private_state.changes(self._proposed, self._base))

    def conclude(self, step: int) -> None:
        """Call once the committed `step` has been applied."""
        self._voted, self._ended = self._proposed, private_state.capture(self._state)
        self._deposit("end", step, private_state.changes(self._ended, self._voted))
        self._monitor.call(lambda _: None)  # It must have left this process before the next step can kill it.

    def rewind(self) -> None:
        private_state.apply(self._state, self._ended)

    def take_in(self, seat: Seat, step: int) -> None:
        """Keep the state that a replica had at the end of `step`."""
        rank = (seat.name, self._me[1])

        def withdraw(keys: GroupKeys) -> list[bytes | None]:
            return [keys.withdraw(rank, *which) for which in (("base", 0), ("vote", step), ("end", step))]

        base, vote, end = self._monitor.call(withdraw)
        if base is None or vote is None:
            raise Damaged(f"The store lacks replica {seat.replica}'s vote for step {step}. Restart the job.")
        theirs = _decode(base) | _decode(vote)
        if end is not None:
            theirs |= _decode(end)
        else:
            theirs, unknown = private_state.extrapolate(theirs, self._voted, self._ended)
            if unknown:
                warnings.warn(
                    f"Replica {seat.replica} was lost between the commit and the end of step {step}, so "
                    f"its successor gets {unknown[:8]} as they were at the commit. For an exact recovery, "
                    "change private values before commit().",
                    CheckpointWarning,
                    stacklevel=1,
                )
        self._absent[seat.replica] = private_state.own_part(theirs, self._ended)

    def take_in_restored(self, replica: int) -> None:
        """Keep the state that was just restored, which is that of `replica`, and go back to our own."""
        self._absent[replica] = private_state.own_part(private_state.capture(self._state), self._ended)

    def holds(self, replica: int) -> bool:
        return replica in self._absent

    def release(self, present: list[int]) -> None:
        self._absent = {replica: units for replica, units in self._absent.items() if replica not in present}

    def to_save(self) -> State:
        if not self._absent:
            return self._state
        return {
            **self._state,
            ABSENT_KEY: {r: msgpack.encode(units) for r, units in sorted(self._absent.items())},
        }

    def inherit(self, replica: int, step: int, absent: Any) -> None:
        """Call after a restore of `step`, with what it held under `ABSENT_KEY`."""
        self._absent = {other: _decode(data) for other, data in (absent or {}).items()}
        private_state.apply(self._state, self._absent.pop(replica, {}))
        self.propose(step)
        self.conclude(step)

    def _deposit(self, what: str, step: int, units: Units) -> None:
        data = msgpack.encode(units)
        if what != "base" and len(data) > _HEAVY_BYTES and not self._warned:
            self._warned = True
            warnings.warn(
                f"{len(data) >> 20} MiB of private state go to the store every step, most of it under "
                f"{max(units, key=lambda name: len(units[name]))!r}. If it is equal on all replicas, wrap it "
                "in mc.Replicated; put modules and optimizers directly in the state.",
                CheckpointWarning,
                stacklevel=1,
            )
        self._monitor.post(lambda keys: keys.deposit(self._me, what, step, data))


def _decode(data: bytes) -> Units:
    return msgpack.decode(data, type=Units)
