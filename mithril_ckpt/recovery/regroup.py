"""Taking one rank through the stages that open a generation, with the Checkpointer's step-level calls."""

from typing import Any

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import (
    Damaged,
    GroupStopped,
    SnapshotDropped,
    StepNotFound,
    StorageError,
    Timeout,
    warn,
)
from mithril_ckpt.recovery import spare_memory
from mithril_ckpt.recovery.group_keys import other_release
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.log_records import report
from mithril_ckpt.recovery.private_backups import ABSENT_KEY, PrivateBackups
from mithril_ckpt.recovery.private_state import State
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import Seat, Stage, View
from mithril_ckpt.recovery.rules.progress import Activity
from mithril_ckpt.recovery.settings import GroupSettings
from mithril_ckpt.restore.planning.selection import WithOptionalKey
from mithril_ckpt.restore.restorer import Restored

# What the Checkpointer raises when another replica, or its agent, fails in the middle of a transfer.
_OTHERS_FAULTS = (Damaged, SnapshotDropped, StepNotFound, StorageError, Timeout)


class Regroup:
    """Owns the number of the round that this rank votes in next. It belongs to the training thread."""

    def __init__(
        self,
        ckpt: Checkpointer,
        state: State,
        settings: GroupSettings,
        incarnation: Incarnation,
        backups: PrivateBackups,
    ) -> None:
        self._ckpt, self._state, self._settings = ckpt, state, settings
        self._incarnation, self._backups, self._monitor = incarnation, backups, incarnation.monitor
        self._anyone = ("any", settings.rank)
        self.round = 0
        # The committed step at which we last looked for a description of the optimizer's state.
        self._looked_at: int | None = None
        self._prepared = False
        self._allocated: spare_memory.Allocated = []

    def prepare(self) -> None:
        """In a spare, allocate what a restore and the snapshots after it will need, once that is known."""
        self._looked_at = self._monitor.view.step
        description = self._monitor.call(lambda keys: keys.withdraw(self._anyone, "moments", 0))
        if description is not None:
            self._prepared = True
            with self._incarnation.doing(Activity.SAVING):
                self._allocated = spare_memory.allocate_moments(self._state, description)
                self._ckpt.reserve(self._state)

    def warm_up(self, opening: View) -> None:
        """Call after the first step, when the optimizer has its state: a fault must find memory ready."""
        if self._speaks_for(opening, any_rank=True):
            description = spare_memory.describe_moments(self._state)
            self._monitor.post(lambda keys: keys.deposit(self._anyone, "moments", 0, description))
        with self._incarnation.doing(Activity.SAVING):
            self._ckpt.reserve(self._backups.to_save())

    def settle(self) -> View | None:
        """The view that opened the generation to train in; None if there is no more to do in this attempt."""
        while (opening := self._await_meeting()).stage is not Stage.ENDED:
            seat = opening.seat_of(self._incarnation.name)
            assert seat is not None
            self.round = opening.round
            for stage in membership.agenda(opening):
                if stage not in (Stage.MEET, Stage.RESUME) and opening.format != membership.FORMAT:
                    raise other_release(opening.format)  # No sooner: the record may be a dead job's.
                if stage is Stage.RUN:
                    self._backups.release(opening.members)
                    return opening
                if not self._take(stage, opening, seat):
                    break
        if membership.belongs_to_next_attempt(opening, self._incarnation.name):
            spare_memory.free_moments(self._allocated)
            return None
        if opening.failure is None:
            return None
        kept = f"Step {opening.step} is saved; restart" if opening.saved else "Restart"
        raise GroupStopped(f"The group stopped: {opening.failure}. {kept} the job to resume.")

    def vote(self, opening: View, stage: Stage, found: int | None = None) -> bool:
        with self._incarnation.doing(Activity.WAITING):
            passed = self._monitor.vote(opening, self.round, stage, found)
        self.round += passed
        return passed

    def give_up_on(self, opening: View, cause: str) -> None:
        """End a generation in which something failed. Most likely a replica is about to be fenced."""
        with self._incarnation.doing(Activity.WAITING):
            if not self._soon_ends(opening):
                report("retrying", f"Trying again, with no replica to blame: {cause}", cause=cause)
                self._monitor.propose(lambda view: membership.retry(view, opening.generation, cause))

    def save(self, opening: View, step: int) -> None:
        """A scheduled save. If a fault drops it, the next generation saves the step again."""
        with self._incarnation.doing(Activity.SAVING):
            try:
                self._ckpt.save(step, self._backups.to_save())
            except SnapshotDropped as error:
                cause = str(error).rstrip(".")
                if not self._soon_ends(opening):
                    # No fault is the cause, so training would go on without checkpoints.
                    self._monitor.propose(lambda view: membership.halt(view, opening.generation, cause))

    def _soon_ends(self, opening: View) -> bool:
        monitor = self._monitor
        return monitor.wait(lambda: monitor.view.generation != opening.generation, self._settings.lease_s)

    def _await_meeting(self) -> View:
        monitor, name = self._monitor, self._incarnation.name

        def called(view: View) -> bool:
            return view.stage is Stage.ENDED or (view.stage is Stage.MEET and view.seat_of(name) is not None)

        def may_prepare(view: View) -> bool:
            return not self._prepared and view.step != self._looked_at and view.seat_of(name) is None

        while True:
            with self._incarnation.doing(Activity.WAITING):
                monitor.wait(
                    lambda: called(now := monitor.view) or now.stage is Stage.GATHER or may_prepare(now)
                )
                if called(view := monitor.view):
                    return view
                if view.stage is Stage.GATHER:
                    self._gather(view)
            if may_prepare(view):
                self.prepare()

    def _gather(self, short: View) -> None:
        monitor = self._monitor

        def over() -> bool:
            return (monitor.view.stage, monitor.view.round) != (Stage.GATHER, short.round)

        if short.step is not None and self._speaks_for(short):
            report(
                "waiting", f"Waiting up to {self._settings.spare_timeout_s:g} s for a spare.", step=short.step
            )
        # A job that is being preempted has no time to wait: it saves what it has committed.
        monitor.wait(lambda: over() or self._ckpt.stats()["stop_signals"], self._settings.spare_timeout_s)
        if not over():
            monitor.propose(lambda view: membership.expire(view, short.round))

    def _take(self, stage: Stage, opening: View, seat: Seat) -> bool:
        if stage is Stage.MEET:
            self._meet(opening, seat)
        elif stage is Stage.RESUME:
            return self.vote(opening, stage, self._resume(opening, seat))
        else:
            assert opening.step is not None
            try:
                if stage is Stage.FETCH:
                    self._fetch(opening, seat, opening.step)
                elif seat.synced or stage is Stage.CLOSE:
                    self._snapshot(opening, opening.step, durable=stage is Stage.CLOSE)
            except _OTHERS_FAULTS as error:
                self.give_up_on(opening, str(error))
                return False
        return self.vote(opening, stage)

    def _meet(self, opening: View, seat: Seat) -> None:
        if opening.step is None:
            self._incarnation.join(seat.replica, opening.members, opening.generation)
        elif seat.synced:
            self._incarnation.join(seat.replica, opening.donors, opening.donors_generation)
            self._backups.release(opening.donors)
            for vacated in opening.vacated:
                self._backups.take_in(vacated, opening.step)

    def _resume(self, opening: View, seat: Seat) -> int | None:
        step: int | str | None = opening.resume_at
        if step is None and self._settings.resume_from is not None:
            step = None if self._incarnation.has_rolled_back() else self._settings.resume_from
        restored = self._restore(step, seat.replica, resuming=True)
        if restored is None:
            return None
        # The vote compares steps, and after a rollback two epochs can hold the same one.
        key = f"resumed/{opening.generation}/{restored.step}"
        epoch = int(self._incarnation.ckpt_store.compare_set(key, "", str(restored.epoch)))
        if epoch != restored.epoch:
            raise GroupStopped(
                f"This replica found step {restored.step} in epoch {restored.epoch}, and another in epoch "
                f"{epoch}. Check that all nodes reach each other, and start it again."
            )
        for replica in range(opening.policy.replicas):
            if replica not in opening.members and not self._backups.holds(replica):
                # It is late, and the next checkpoint will have no piece of its own.
                theirs = self._ckpt.restore(self._state, restored.step, epoch=restored.epoch, replica=replica)
                if theirs and not theirs.skipped:
                    self._backups.take_in_restored(replica)
                self._backups.rewind()
        return restored.step

    def _snapshot(self, opening: View, step: int, *, durable: bool) -> None:
        with self._incarnation.doing(Activity.SAVING):
            if durable:
                self._backups.release(opening.members)
                world_of(self._ckpt).note_ending(early=opening.ending is not membership.GroupEnding.TOTAL)
            handle = self._ckpt.save(step, self._backups.to_save(), durable=durable)
            handle.wait("remote" if durable else "memory")

    def _fetch(self, opening: View, seat: Seat, step: int) -> None:
        if not seat.synced:
            restored = self._restore(step, seat.replica)
            assert restored is not None
            if step and self._settings.rank == 0:
                nbytes = sum(restored.bytes_by_tier.values())
                fields: dict[str, Any] = {"replica": seat.replica, "step": step, "donors": opening.donors}
                message = f"Restored replica {seat.replica} at step {step} from replicas {opening.donors}."
                report("restored", message, seconds=restored.seconds, bytes=nbytes, **fields)
        self._incarnation.join(seat.replica, opening.members, opening.generation)

    def _restore(self, step: int | str | None, replica: int, *, resuming: bool = False) -> Restored | None:
        wanted = WithOptionalKey(self._state, ABSENT_KEY)
        restored = self._ckpt.restore(wanted, step, replica=None if step is None else replica)
        absent = wanted.pop(ABSENT_KEY)
        self._state.update(wanted)
        if resuming and restored and restored.step and restored.skipped and replica not in (absent or {}):
            warn(
                f"Step {restored.step} has no private state for rank {self._settings.rank} of replica "
                f"{replica}. It keeps its {restored.skipped[:8]}, and takes the rest from the first replica."
            )
        self._backups.inherit(replica, restored.step if restored else 0, absent)
        return restored

    def announce(self, opening: View) -> None:
        if self._speaks_for(opening) and opening.step is not None:
            step, members = opening.step + 1, opening.members
            message = f"Continuing at step {step} with replicas {members}."
            report("continuing", message, routine=not opening.faults, step=step, members=members)
            self._ckpt.log_recovery(share=len(members) / opening.policy.replicas)

    def _speaks_for(self, view: View, *, any_rank: bool = False) -> bool:
        first = any(seat.name == self._incarnation.name for seat in view.seats[:1])
        return first and (any_rank or self._settings.rank == 0)
