"""Takes a state into a slot and hands it to the agent, step after step."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mithril_ckpt.errors import CheckpointError, SnapshotDropped, warn
from mithril_ckpt.format.metrics import StoredMetrics
from mithril_ckpt.format.pieces import Receipt, SnapshotId
from mithril_ckpt.options import Options
from mithril_ckpt.save.agent_session import AgentSession, Tracked
from mithril_ckpt.save.alerts import Alerts, dropped
from mithril_ckpt.save.best_steps import BestSteps
from mithril_ckpt.save.frozen_base import BaseKeeper
from mithril_ckpt.save.handle import SaveHandle, Skipped
from mithril_ckpt.save.interrupts import uninterrupted
from mithril_ckpt.save.optimizer_hooks import StepHooks
from mithril_ckpt.save.pending_snapshot import PendingSnapshot
from mithril_ckpt.save.publisher import Publisher
from mithril_ckpt.save.trainer_slots import TrainerSlots
from mithril_ckpt.save.waiter import Waiter
from mithril_ckpt.snapshot.copier import Copier
from mithril_ckpt.state.capture import Capture
from mithril_ckpt.tiers.root import Root
from mithril_ckpt.wire.messages import SnapshotStatus, TierName
from mithril_ckpt.world.world import World

_OVERLAP_PATIENCE_S = 10.0


class Writer:
    """Owns the snapshot that is being copied, the slots, and the hooks on the optimizers.

    It belongs to the training thread. Only `note_quiet` and `close(elsewhere=True)` are for other threads.
    """

    def __init__(
        self, session: AgentSession, world: World, root: Root, copier: Copier, options: Options
    ) -> None:
        self._session, self._world, self._copier, self._options = session, world, copier, options
        self._root = root
        self._best = BestSteps(root, options.keep_best) if options.keep_best else None
        self._last_metrics: tuple[int, StoredMetrics] = -1, ()  # With their step.
        self.alerts = Alerts(session, options)
        self.waiter = Waiter(session, options, self.alerts)
        self.slots = TrainerSlots(session, world, copier, options.slots, self.waiter, self.alerts)
        self.bases = BaseKeeper(session, copier)
        self.saves = self.bytes_saved = 0
        self.copy_wait_s = 0.0
        self._pending: PendingSnapshot | None = None
        self._hooks = StepHooks(self._guard, self._before_capture)
        self._publisher: Publisher | None = None

    def save(self, step: int, capture: Capture, metrics: StoredMetrics, *, durable: bool) -> SaveHandle:
        world, job = self._world, self._world.job
        assert job
        snapshot = SnapshotId(*job.term, step)
        place = world.place
        if world.replicas and not metrics and step == self._last_metrics[0]:
            metrics = self._last_metrics[1]  # A new generation saves the step again.
        self._last_metrics = step, metrics
        best = self._best if self._best and place.rank == 0 and self._best.wins(snapshot, metrics) else None
        bound: set[TierName] = {"memory", "peer"} if job.peers else {"memory"}
        bound.update(self._options.bound(step, durable=durable), ["remote"] if best else [])
        scheduled = self._options.scheduled(step, durable=durable and not world.ends_early)
        status = SnapshotStatus(snapshot, frozenset(bound), scheduled=scheduled)
        sign = self._signer(job.claim.run, snapshot, metrics)
        base = self.bases.keep(capture.declared, step, in_full=durable)
        slot = self.slots.take()
        with uninterrupted():
            pending = self._pending = PendingSnapshot(
                self._session, self._copier, capture, slot, base, status, sign
            )
            world.advance_to(step)  # Here, so that Ctrl-C cannot leave a step open to a second snapshot.
            if pending.overlaps:
                self._hooks.attach(capture.optimizers)
                if not self._hooks.cover_every_step(pending.on_device):
                    pending.guard()
                elif place.world > 1:
                    self._publisher = self._publisher or Publisher(self._session, self._options.timeout_s)
                    self._publisher.follow(pending)
            else:
                pending.hand_over()
        self.saves += 1
        self.bytes_saved += capture.slot_bytes
        handle = SaveHandle(pending, self.waiter, self._options)
        self.waiter.add_handle(handle, pending.tracked)
        if best:
            best.sent(metrics, pending.tracked)
        return handle

    def _signer(self, run: str, snapshot: SnapshotId, metrics: StoredMetrics) -> Callable[..., Receipt]:
        """What completes this rank's receipt, once the copy has ended."""
        world, place = self._world, self._world.place
        members = world.replicas.members if world.replicas and place.rank == 0 else ()
        sign = partial(Receipt, run, snapshot, place.rank, place.world, members=members)
        if world.dated:  # It would drop the marks, and its copy of a receipt would then match no other.
            if metrics:
                warn(f"steps are saved without their metrics, since keeping them {world.needs_upgrade()}")
            return partial(self._sign_without_marks, sign)
        return partial(sign, metrics=metrics, best=self._options.keep_best) if place.rank == 0 else sign

    def _sign_without_marks(self, sign: Callable[..., Receipt], not_finite: str, **fields: Any) -> Receipt:
        """On the thread that publishes the snapshot."""
        if not_finite:
            self.alerts.note_unmarked(
                f"{not_finite} has NaN or infinity. Marking its steps {self._world.needs_upgrade()}"
            )
        return sign(**fields)

    def skip(self, step: int, reason: str) -> SaveHandle:
        """For a replica group that has found its state unfit to be saved."""
        claim, replicas = self._world.replicas_claim(), self._world.joined("save")
        warn(f"step {step} is not saved: {reason}")
        snapshot = SnapshotId(claim.epoch if claim else 0, replicas.generation, step)
        return SaveHandle(Skipped(snapshot, reason), self.waiter, self._options)

    def hand_over(self) -> None:
        if self._pending:
            self._pending.hand_over()
            self._pending = None

    def note_quiet(self) -> None:
        if pending := self._pending:
            pending.note_quiet()

    def hand_over_everywhere(self) -> None:
        """`hand_over`, and give the other ranks a moment to do so. It is no error if they do not."""
        self.hand_over()
        if self._publisher and (latest := self._session.latest()):
            with self._session.changed:
                self._session.changed.wait_for(
                    lambda: "memory" not in latest.awaited,
                    min(_OVERLAP_PATIENCE_S, self._options.timeout_s),
                )

    def make_durable(self, *, closing: bool = False) -> Tracked | None:
        """Send the newest complete step to every tier, and wait. No rank can have freed its slot yet."""
        self.hand_over()
        self.waiter.drain(("memory",))
        newest = self._session.latest("memory")
        if newest and not newest.abandoned:
            final = closing and not self._world.ends_early
            self._session.learn(SnapshotStatus(newest.status.snapshot, self._options.durable, final=final))
        self.waiter.drain()
        return newest

    def finish(self) -> tuple[bool, SnapshotDropped | None]:
        """The waits of a clean close. Returns whether the agent must rescue a step, and what was lost."""
        newest = self.make_durable(closing=True)
        ends: list[tuple[Tracked | None, TierName]] = [(self._session.latest(), "memory"), (newest, "remote")]
        rescue = any(step and step.abandoned and dropped(step, tier) for step, tier in ends)
        losses = [self.alerts.last_word_on(step, tier) for step, tier in ends if step]
        self.alerts.review()
        self.bases.check_last_steps()
        self.close()
        if self._best and not self._world.ends_early:
            self._best.warn_if_never_given()
        return rescue, next(filter(None, losses), None)

    def note_closed(self) -> None:
        """Tell followers of the last step, once it is stored, unless the job is to go on later."""
        world, claim, newest = self._world, self._world.written_claim, self._session.latest("memory")
        if (
            world.place.rank
            or world.ends_early
            or not (claim and newest)
            or (world.replicas and newest.abandoned)
        ):
            return
        snapshot = newest.status.snapshot
        try:
            # One that a restore has left behind is stored by a rescue, of which no word comes.
            is_stored = "remote" in newest.status.complete or self._root.is_committed(snapshot)
            if is_stored and snapshot.epoch == claim.epoch:
                self._root.note_closed(claim, snapshot)
        except CheckpointError as error:
            warn(f"followers will not learn that the run has ended, and wait until their timeout: {error}")

    def close(self, *, elsewhere: bool = False) -> None:
        """Let go of the state. `elsewhere` is for a thread other than the one that trains."""
        try:
            if elsewhere and self._pending:
                self._pending.hand_over_from_elsewhere(self._options.timeout_s)
            self.hand_over()
            if self._publisher:
                self._publisher.close()
            if elsewhere:
                with suppress(CheckpointError):
                    self._session.ping()  # The next Checkpointer asks on another connection.
        finally:
            if elsewhere:
                self._hooks.abandon()
            self._hooks.close()
            self.bases.close()
            self.slots.unpin()

    def _guard(self) -> None:
        if pending := self._pending:
            started_s = time.perf_counter()
            pending.guard()
            self.copy_wait_s += time.perf_counter() - started_s

    def _before_capture(self) -> None:
        if pending := self._pending:
            pending.before_capture()
