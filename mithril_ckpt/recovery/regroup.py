"""Taking one rank through the stages that open a generation, with the Checkpointer's step-level calls."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from mithril_ckpt.checkpointer import Checkpointer, reading_in, world_of
from mithril_ckpt.errors import (
    CheckpointError,
    Damaged,
    GroupStopped,
    SnapshotDropped,
    StepNotFound,
    StorageError,
    Timeout,
    warn,
)
from mithril_ckpt.recovery import spare_memory
from mithril_ckpt.recovery.checks import Checks
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.links import Links
from mithril_ckpt.recovery.log_records import report
from mithril_ckpt.recovery.private_backups import ABSENT_KEY, PrivateBackups
from mithril_ckpt.recovery.private_state import State
from mithril_ckpt.recovery.replica_pool import ReplicaPool
from mithril_ckpt.recovery.rules import ballots, membership
from mithril_ckpt.recovery.rules.ballots import Ballot
from mithril_ckpt.recovery.rules.membership import Rehearsal, Seat, Stage, View
from mithril_ckpt.recovery.rules.progress import Activity
from mithril_ckpt.recovery.rules.record import other_release
from mithril_ckpt.recovery.settings import GroupSettings
from mithril_ckpt.restore.planning.selection import WithOptionalKey
from mithril_ckpt.restore.restorer import Restored

# What the Checkpointer raises when another replica, or its agent, fails in the middle of a transfer.
OTHERS_FAULTS = (Damaged, SnapshotDropped, StepNotFound, StorageError, Timeout)


class Regroup:
    """Owns the number of the round that this rank votes in next. It belongs to the training thread."""

    def __init__(
        self,
        ckpt: Checkpointer,
        state: State,
        settings: GroupSettings,
        incarnation: Incarnation,
        backups: PrivateBackups,
        checks: Checks,
        links: Links,
    ) -> None:
        self._ckpt, self._state, self._settings = ckpt, state, settings
        self._incarnation, self._backups, self._monitor = incarnation, backups, incarnation.monitor
        self._checks, self._links = checks, links
        self._anyone = ("any", settings.rank)
        self.round = 0
        # The committed step at which we last looked for a description of the optimizer's state.
        self._looked_at: int | None = None
        self._prepared = False
        self._allocated: spare_memory.Allocated = []
        self._rehearsed = -1  # The step of the last rehearsal.

    def prepare(self) -> None:
        """In a spare, allocate what a restore and the snapshots after it will need, once that is known."""
        self._looked_at = self._monitor.view.step
        if self._looked_at is None or self._monitor.view.format != membership.FORMAT:
            return
        description = self._monitor.call(lambda keys: keys.withdraw(self._anyone, "moments"))
        if description is not None:
            self._prepared = True
            with self._incarnation.doing(Activity.SAVING):
                self._allocated = spare_memory.allocate_moments(self._state, description)
                self._ckpt.reserve(self._state)

    def warm_up(self, opening: View) -> None:
        """Call after the first step, when the optimizer has its state: a fault must find memory ready."""
        if self._speaks_for(opening, any_rank=True):
            description = spare_memory.describe_moments(self._state)
            self._monitor.post(lambda keys: keys.deposit(self._anyone, "moments", description))
        with self._incarnation.doing(Activity.SAVING):
            self._ckpt.reserve(self._backups.to_save())

    def settle(self) -> View | Rehearsal | None:
        """The view that opened the generation to train in, or a spare's rehearsal, or None at the end."""
        while isinstance(opening := self._await_call(), View) and opening.stage is not Stage.ENDED:
            if self._open(opening):
                if opening.catching_up and not self._seat(opening).synced:
                    self.give_up_on(opening, "a spare was seated for a step that it does not take")
                    continue
                return opening
        if isinstance(opening, Rehearsal):
            self._rehearsed = opening.step
            return opening
        if membership.belongs_to_next_attempt(opening, self._incarnation.name):
            spare_memory.free_moments(self._allocated)
            return None
        if opening.failure is None:
            return None
        kept = f"Step {opening.step} is saved; restart" if opening.saved else "Restart"
        raise GroupStopped(f"The group stopped: {opening.failure}. {kept} the job to resume.")

    def end_rehearsal(self, rehearsal: Rehearsal) -> None:
        name = self._incarnation.name
        self._monitor.propose_together(f"rehearsal/{rehearsal.step}", lambda v: membership.rehearsed(v, name))

    def await_turn(self, rehearsal: Rehearsal) -> View | None:
        """The opening of the generation in which the others take the rehearsed step, if we were in time."""
        monitor, name = self._monitor, self._incarnation.name

        def is_over() -> bool:
            standing = (view := monitor.view).rehearsal_of(name)
            return not standing or standing.step != rehearsal.step or view.stage is Stage.ENDED

        self.end_rehearsal(rehearsal)
        monitor.wait(is_over)
        opening = monitor.view
        is_ours = opening.catching_up and opening.stage is Stage.MEET and opening.seat_of(name)
        return opening if is_ours and self._open(opening) else None

    def catch_up(self, opening: View) -> None:
        """Read the step that the others have offered, while they take the next."""
        assert opening.step is not None
        with self._incarnation.doing(Activity.WORKING):
            self._fetch(opening, self._seat(opening), opening.step)
        self._backups.release(opening, opening.members)

    def vote(self, opening: View, ballot: Ballot) -> bool:
        with self._incarnation.doing(Activity.WAITING):
            passed = self._monitor.vote(opening, self.round, ballot)
        self._checks.hear(self._monitor.view, opening.generation, self.round)
        self.round += passed
        return passed

    def compare(self, opening: View, step: int) -> bool:
        """Before a snapshot of the committed `step`. False if the generation has ended."""
        view = self._monitor.view
        if len(opening.seats) == 1 or not ballots.compares(view) or view.compared_at == step:
            return True
        ballot = self._checks.with_checksum(self._seat(opening).replica)
        return self.vote(opening, replace(ballot, only_compares=True))

    def give_up_on(self, opening: View, cause: str) -> None:
        """End a generation in which something failed. Most likely a replica is about to be fenced."""
        with self._incarnation.doing(Activity.WAITING):
            if not self._soon_ends(opening):
                report("retrying", f"Trying again, with no replica to blame: {cause}", cause=cause)
                self._monitor.propose(lambda view: membership.retry(view, opening.generation, cause))

    def save(self, opening: View, step: int) -> None:
        """A scheduled save. If a fault drops it, the next generation saves the step again."""
        with self._incarnation.doing(Activity.SAVING), self._monitor.unless_store_lost():
            try:
                self._ckpt.save(step, self._backups.to_save())
            except SnapshotDropped as error:
                cause = str(error).rstrip(".")
                if not self._soon_ends(opening):
                    # No fault is the cause, so training would go on without checkpoints.
                    self._monitor.propose(lambda view: membership.halt(view, opening.generation, cause))

    def owes_save(self, opening: View) -> bool:
        """Whether a generation with no transfer begins with a snapshot: step 0, or one that was dropped."""
        step, every = opening.step, self._settings.policy.save_every
        if step is None or opening.donors != opening.members:
            return False
        if step == 0:
            return len(opening.seats) > 1
        return step != opening.began_at and step % every == 0 and every > 1  # With 1, the next will do.

    def save_at_last(self, loss: GroupStopped) -> GroupStopped:
        """Once the store is lost, try to make the committed step durable. Returns the error to raise."""
        self._monitor.fail(loss)
        if (meeting := self._incarnation.last_meeting) is None:
            return loss
        step = self._backups.step
        try:
            self._backups.take_in_at_last(meeting.view, meeting.keys)
            self._backups.release(meeting.view, meeting.view.donors)
            checksum = self._checks.with_checksum(0).checksum if ballots.compares(meeting.view) else None
            meeting.save(self._ckpt, self._backups.to_save(), step, checksum, self._settings.spare_timeout_s)
        except (CheckpointError, OSError) as error:
            return GroupStopped(f"{loss} Step {step} could not be saved: {error}")
        return GroupStopped(f"{loss} Step {step} is saved.")

    def _seat(self, opening: View) -> Seat:
        seat = opening.seat_of(self._incarnation.name)
        assert seat is not None
        return seat

    def _soon_ends(self, opening: View) -> bool:
        monitor = self._monitor
        has_left = partial(monitor.has_left, opening.generation)
        monitor.wait(has_left, self._settings.lease_s)
        monitor.wait(lambda: has_left() or not monitor.view.inquiries)
        return has_left()

    def _open(self, opening: View) -> bool:
        """Go through a generation's stages. True if they lead to training."""
        seat, self.round = self._seat(opening), opening.round
        if opening.format != membership.FORMAT and opening.step is not None:
            if self._soon_ends(opening):  # The record was a dead job's.
                return False
            raise other_release(opening.format)
        for stage in membership.agenda(opening):
            if stage is Stage.RUN:
                if opening.catching_up and seat.synced:
                    with self._monitor.unless_store_lost():  # The other ranks are on their way into the step.
                        self._incarnation.join(seat.replica, opening.members, opening.generation)
                self._backups.release(opening, opening.members)
                return True
            if not self._take(stage, opening, seat):
                break
        self._links.abandon()  # That of a resume's pool.
        return False

    def _await_call(self) -> View | Rehearsal:
        monitor, name = self._monitor, self._incarnation.name

        def call(view: View) -> View | Rehearsal | None:
            if (rehearsal := view.rehearsal_of(name)) and rehearsal.step != self._rehearsed:
                return rehearsal  # Even if the group has ended, since another rank may be in it.
            meets = view.stage is Stage.MEET and view.seat_of(name) and not monitor.error
            return view if meets or view.stage is Stage.ENDED else None

        def may_prepare(view: View) -> bool:
            return not self._prepared and view.step != self._looked_at and view.seat_of(name) is None

        while True:
            with self._incarnation.doing(Activity.WAITING):
                monitor.wait(
                    lambda: call(now := monitor.view) or now.stage is Stage.GATHER or may_prepare(now)
                )
                if not (called := call(view := monitor.view)) and view.stage is Stage.GATHER:
                    self._gather(view)
            if may_prepare(view) and view.stage is not Stage.ENDED:
                self.prepare()
            if called:
                return called

    def _gather(self, short: View) -> None:
        monitor = self._monitor

        def over() -> bool:
            view = monitor.view
            return (view.stage, view.round) != (Stage.GATHER, short.round)

        if short.step is not None and self._speaks_for(short):
            report(
                "waiting", f"Waiting up to {self._settings.spare_timeout_s:g} s for a spare.", step=short.step
            )
        # A job that is being preempted has no time to wait: it saves what it has committed.
        monitor.wait(lambda: over() or self._ckpt.stats()["stop_signals"], self._settings.spare_timeout_s)
        if monitor.error:
            raise monitor.error
        if not over():
            monitor.propose(lambda view: membership.expire(view, short.round))

    def _take(self, stage: Stage, opening: View, seat: Seat) -> bool:
        try:
            ballot = self._resume(opening, seat) if stage is Stage.RESUME else Ballot(seat.replica)
        except SnapshotDropped as error:  # From the pool. Any other fault of a restore would only come again.
            self.give_up_on(opening, str(error))
            return False
        try:
            if stage is Stage.MEET:
                ballot = self._meet(opening, seat)
            elif stage is Stage.FETCH:
                self._fetch(opening, seat, opening.step or 0)
            elif stage is Stage.CLOSE or (stage is Stage.OFFER and seat.synced):
                self._snapshot(opening, opening.step or 0, durable=stage is Stage.CLOSE)
            if not opening.closing:  # No keeper's trouble may stand in the way of the last save.
                with self._incarnation.doing(Activity.WAITING):
                    self._backups.confirm()
        except OTHERS_FAULTS as error:
            self.give_up_on(opening, str(error))
            return False
        return self.vote(opening, ballot)

    def _meet(self, opening: View, seat: Seat) -> Ballot:
        self._backups.meet(opening, seat)
        if opening.step is None:
            self._incarnation.join(seat.replica, opening.members, opening.generation)
        elif seat.synced:
            self._incarnation.join(seat.replica, opening.donors, opening.donors_generation)
            self._backups.release(opening, opening.donors)
            with self._incarnation.doing(Activity.WAITING):
                self._backups.take_in(opening)
            saves = opening.closing or opening.donors != opening.members or self.owes_save(opening)
            if saves and len(opening.donors) > 1 and ballots.compares(opening):
                return self._checks.with_checksum(seat.replica)
        return Ballot(seat.replica)

    def _resume(self, opening: View, seat: Seat) -> Ballot:
        step: int | str | None = opening.resume_at
        if step is None and self._settings.resume_from is not None:
            step = None if self._incarnation.has_rolled_back() else self._settings.resume_from
        pool = ReplicaPool(self._incarnation, opening, self._links, world_of(self._ckpt).agreement.beat)
        with reading_in(self._ckpt, pool):
            restored = self._restore(step, seat.replica, resuming=True)
        pool.decline()
        if restored is None:
            ballot = self._checks.with_checksum(seat.replica) if len(opening.seats) > 1 else Ballot()
            return replace(ballot, found=(None,))
        # The vote compares steps, and after a rollback two epochs can hold the same one.
        key = f"resumed/{opening.generation}/{restored.step}"
        epoch = int(self._incarnation.ckpt_store.compare_set(key, "", str(restored.epoch)))
        if epoch != restored.epoch:
            raise GroupStopped(
                f"This replica found step {restored.step} in epoch {restored.epoch}, and another in epoch "
                f"{epoch}. Check that all nodes reach each other, and start it again."
            )
        if seat == opening.seats[0]:
            # The next checkpoint will have no piece of those that are late.
            late = sorted(set(range(opening.policy.replicas)) - set(opening.members))
            for replica in late:
                if not self._backups.holds(replica):
                    theirs, absent = self._read(restored.step, replica, restored.epoch, resuming=True)
                    self._backups.keep_restored(
                        replica, absent, has_piece=bool(theirs and not theirs.skipped)
                    )
            self._backups.hand_down(late)
        return Ballot(seat.replica, (restored.step,))

    def _snapshot(self, opening: View, step: int, *, durable: bool) -> None:
        with self._incarnation.doing(Activity.SAVING):
            if durable:
                self._backups.release(opening, opening.members)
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

    def _read(
        self, step: int | str | None, replica: int, epoch: int | None = None, *, resuming: bool
    ) -> tuple[Restored | None, Any]:
        """Also returns what the step has under `ABSENT_KEY`."""
        wanted = WithOptionalKey(self._state, ABSENT_KEY)
        options = self._settings.resuming if resuming else {}
        restored = self._ckpt.restore(
            wanted, step, epoch=epoch, replica=None if step is None else replica, **options
        )
        absent = wanted.pop(ABSENT_KEY)
        self._state.update(wanted)
        return restored, absent

    def _restore(self, step: int | str | None, replica: int, *, resuming: bool = False) -> Restored | None:
        restored, absent = self._read(step, replica, resuming=resuming)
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
        return view.first_donor == self._incarnation.name and (any_rank or self._settings.rank == 0)
