"""`ReplicaGroup`: the training loop's view of replica recovery."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from datetime import timedelta
from types import TracebackType
from typing import Literal, Self

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import GroupStopped, InvalidArgument, warn
from mithril_ckpt.recovery import private_state, store
from mithril_ckpt.recovery.averaging import Interrupted, LinkFailed, device_for
from mithril_ckpt.recovery.checks import Checks
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.links import Links
from mithril_ckpt.recovery.private_backups import ABSENT_KEY, PrivateBackups
from mithril_ckpt.recovery.private_state import State
from mithril_ckpt.recovery.regroup import OTHERS_FAULTS, Regroup
from mithril_ckpt.recovery.rules import ballots, membership
from mithril_ckpt.recovery.rules.ballots import Ballot
from mithril_ckpt.recovery.rules.membership import GroupEnding, Rehearsal, Stage, View
from mithril_ckpt.recovery.rules.progress import Activity
from mithril_ckpt.recovery.settings import check_nccl, read_settings
from mithril_ckpt.recovery.trained import trained_in
from mithril_ckpt.state.markers import FrozenBase, undeclared
from mithril_ckpt.state.optimizers import parameters_in


class ReplicaGroup:
    """Data-parallel replicas that lose no committed step when one of them fails.

    >>> with mc.Checkpointer(root) as ckpt, mc.ReplicaGroup(ckpt, state) as job:
    ...     for step in job.steps(total):
    ...         optimizer.zero_grad()
    ...         job.backward(loss_fn(model, batch(step, job.replica)))
    ...         if job.commit(model):
    ...             optimizer.step()

    Parameters and optimizer state may change only after `commit` has returned true. All else in `state` is
    private to the replica, and is rewound when a step comes round again.

    Args:
        on_fault: "replace" gives a lost replica's place to a spare. "shrink" goes on without it.
        min_replicas: Under "shrink", the fewest that may train. The default is 1.
        save_every: Steps between snapshots. The Checkpointer's schedules say which go on to disk.
        spare_timeout: How long to wait for a missing replica before saving and raising `GroupStopped`.
        stuck_after: How long a replica may keep others waiting without progress; ten times as long in
            its first step.
        lease: How long a node may be silent, or a rank stopped by a signal.
        resume_from: A step or a pin's name to go back to; by default the newest step. Once the job has saved
            a step, its restarts go on from the newest.
        check_every: Steps between comparisons of the replicas' shared state, besides those before snapshots.
            None turns them all off.
        replace_slower_than: Give a spare the place of a replica that takes this many times as long for a step
            as the others. By default it is only named.
        healthy, cast, hyperparameters: As in `Checkpointer.restore`, for the step that the group starts from.
    """

    def __init__(
        self,
        ckpt: Checkpointer,
        state: State,
        *,
        on_fault: Literal["replace", "shrink"] = "replace",
        min_replicas: int | None = None,
        save_every: int = 100,
        spare_timeout: float | timedelta = 300,
        stuck_after: float | timedelta = 60,
        lease: float | timedelta = 3,
        resume_from: int | str | None = None,
        check_every: int | None = 100,
        replace_slower_than: float | None = None,
        healthy: bool = False,
        cast: bool = False,
        hyperparameters: str = "saved",
    ) -> None:
        durations = spare_timeout, stuck_after, lease
        resuming = {"healthy": healthy, "cast": cast, "hyperparameters": hyperparameters}
        self._settings = read_settings(
            on_fault,
            min_replicas,
            save_every,
            *durations,
            resume_from,
            check_every,
            replace_slower_than,
            resuming,
        )
        self._trained = trained = trained_in(state)
        if any(map(is_lazy, parameters_in(trained.optimizers))):
            raise InvalidArgument(
                "The state has lazy parameters, which each replica would initialise in its own way. Run a "
                "forward pass before creating the group."
            )
        if ABSENT_KEY in state:
            raise InvalidArgument(
                f"The key {ABSENT_KEY!r} is reserved for the group. Rename it in the state."
            )
        private_state.capture(state)  # What cannot travel with a vote is refused before this replica counts.
        self._ckpt, self._state = ckpt, state
        if device_for(trained.parameters).type == "cuda":
            check_nccl()
        self._links = Links(lambda: self._trained.parameters)
        # After "again" the step is repeated in the same generation, and after "aborted" in the next.
        self._phase: Literal["new", "between", "open", "committed", "again", "aborted", "over"] = "new"
        self._rehearsal: Rehearsal | None = None  # Until a round has passed with this spare in it.
        self._catching_up = False  # In this step, some replicas add no gradient.
        self._step = 0
        self._saves = 0.0  # The Checkpointer's count when the step began.
        self._closed = False
        self._hooks: list[RemovableHandle] = []
        self._total = 0
        self._enter()
        self._hooks += [
            parameter.register_post_accumulate_grad_hook(lambda _: self.progress())
            for parameter in _some([parameter for parameter in trained.parameters if parameter.requires_grad])
        ]

    @property
    def replica(self) -> int | None:
        """This replica's index, which a spare inherits. None in a spare that has not been needed."""
        place = self._view.seat_of(self._incarnation.name) or self._rehearsal
        return place.replica if place else None

    @property
    def members(self) -> list[int]:
        """The replicas whose gradients count in the current step. Before `commit`, this one is among them."""
        if self._rehearsal and self._phase == "open":
            return sorted({*self._view.members, self._rehearsal.replica})
        return self._view.donors if self._catching_up else self._view.members

    def steps(self, total: int) -> Iterator[int]:
        """The steps after the newest checkpoint, up to `total`. One that is not committed comes again.

        A spare waits here until it is needed, and gets no step if it never is. The last step is durable
        when the loop ends. A `break` on any replica ends the job for all, at the last committed step.
        """
        if type(total) is not int or total < 0:
            raise InvalidArgument(f"total is {total!r}. Give the number of the last step.")
        if self._phase != "new" or self._closed:
            raise InvalidArgument("A group runs one loop over steps(). Work out epochs from the step.")
        self._phase, self._total = "between", total
        return self._loop(total)

    def backward(self, loss: torch.Tensor) -> None:
        """Run a step's last backward pass, and begin to average each gradient as soon as it is ready.

        Earlier micro-batches use `loss.backward()`. `commit` follows as it does without this, and gives the
        same bits. A gradient that changes in between is averaged again, which takes time.
        """
        if self._phase != "open":
            raise InvalidArgument("backward() belongs inside the loop over steps(), before commit().")
        if not isinstance(loss, torch.Tensor):
            raise InvalidArgument(f"backward() takes the loss as a tensor, not {type(loss).__name__}.")
        with nullcontext() if self._rehearsal else self._links.newest.overlapping():
            torch.autograd.backward(loss)

    def commit(self, *modules: torch.nn.Module | FrozenBase) -> bool:
        """Average the modules' gradients over the live replicas, and agree whether the step counts.

        Whatever else the state's optimizers step is averaged too, unless it is in a `PerRank`. Call it once
        a step, after the last backward pass; clip after it. False means that a fault got in the way: the
        gradients have been cleared, and the optimizer must not step.
        """
        if self._phase != "open":
            raise InvalidArgument("commit() belongs inside the loop over steps(), once in each step.")
        parameters = self._trainable(tuple(map(undeclared, modules)))
        self._phase = "aborted"
        try:
            with (
                self._incarnation.doing(Activity.WAITING),
                self._checks.waiting(),
                self._monitor.unless_store_lost(),
            ):
                self._phase = self._vote_on_step(parameters)
        except Interrupted:
            pass
        except LinkFailed as error:
            self._give_up(f"the all-reduce failed: {error}")
        except OTHERS_FAULTS as error:
            self._give_up(str(error))
        finally:
            if self._phase == "aborted":
                self._links.abandon()  # Now: a pending NCCL kernel would hang any device-wide sync.
            if self._phase != "committed":
                _clear_gradients(parameters)
        return self._phase == "committed"

    def progress(self) -> None:
        """Say that this rank is at work. Backward passes do so already; call it in a long evaluation."""
        self._incarnation.mark()

    def close(self) -> None:
        """Leave the group. If the loop was left early, first end the job at the last committed step."""
        cause = "left the group"
        try:
            in_step = self._phase in ("open", "committed", "again", "aborted")
            if in_step and not self._closed and not self._rehearsal:
                self._end_step(save=False)
                self._finish()
                self._settle()
        except BaseException as error:
            cause = f"raised {type(error).__name__}"
            raise
        finally:
            self._leave(cause)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._leave(f"raised {type(error).__name__}")

    def _enter(self) -> None:
        """Enrol as a new incarnation."""
        ckpt, state, settings = self._ckpt, self._state, self._settings
        self._incarnation = incarnation = Incarnation(ckpt, settings, device_for(self._trained.parameters))
        self._monitor, self._checks = incarnation.monitor, Checks(ckpt, state, incarnation.me)
        secret = world_of(ckpt).secret
        self._backups = PrivateBackups(
            state, incarnation, secret, max(2 * settings.lease_s, incarnation.timeout_s / 2)
        )
        self._regroup = Regroup(ckpt, state, settings, incarnation, self._backups, self._checks, self._links)
        incarnation.obey(lambda: self._checks.stopping, self._objection_to_saving)
        try:
            self._regroup.prepare()
            incarnation.enrol()
        except BaseException as error:
            self._leave(f"raised {type(error).__name__}")
            raise
        self._view = self._monitor.view
        self._came_late = self._view.stage is Stage.ENDED and incarnation.name not in self._view.names

    def _loop(self, total: int) -> Iterator[int]:
        while self._settle():
            while self._step < total:
                self._phase, self._saves = "open", self._ckpt.stats()["saves"]
                self._checks.begin_step()
                yield self._step + 1
                if self._phase == "open":
                    raise InvalidArgument(
                        f"Step {self._step + 1} ended without commit(), which the other replicas are waiting "
                        "for. To skip an update, commit and leave out optimizer.step() on all replicas."
                    )
                if not self._end_step(save=self._step + 1 < total):
                    break
            else:
                if self._rehearsal:
                    self._regroup.end_rehearsal(self._rehearsal)
                else:
                    self._finish()
        if self._came_late and (self._view.step or 0) < total:
            raise GroupStopped(
                f"The job at {self._settings.store} has ended, at step {self._view.step}. "
                "To train further, start a new store."
            )

    def _settle(self) -> bool:
        """Wait until there is a step to take or to rehearse. False if there will be none."""
        self._links.abandon()
        self._rehearsal, self._catching_up = None, False
        opening = self._await_opening()
        while not opening and membership.belongs_to_next_attempt(self._monitor.view, self._incarnation.name):
            self._backups.close()
            self._incarnation.leave("came too late")
            self._enter()
            opening = self._await_opening()
        self._view = opening if isinstance(opening, View) else self._monitor.view
        if opening is None:
            self._phase = "over"
        elif isinstance(opening, Rehearsal):
            self._rehearsal, self._step = opening, opening.step - 1
            with self._incarnation.doing(Activity.WAITING):
                self._backups.begin_rehearsal(opening)
        else:
            self._begin(opening)
            self._regroup.announce(opening)
            if self._regroup.owes_save(opening):
                self._regroup.save(opening, self._step)
        return opening is not None

    def _await_opening(self) -> View | Rehearsal | None:
        try:
            return self._regroup.settle()
        except GroupStopped as error:
            if not store.is_loss(error):
                raise
            raise self._regroup.save_at_last(error) from None

    def _begin(self, opening: View) -> None:
        """Connect to the other replicas of a generation that is about to train."""
        self._view, self._catching_up = opening, opening.catching_up
        assert opening.step is not None
        self._step = opening.step
        exchange = self._links.open(self._incarnation, opening)
        if opening.catching_up:
            exchange.set_contributors(len(opening.donors), contributes=not self._rehearsal)
        # If this fails, a step that cannot count still follows: the replica's other ranks may be in it.
        try:
            with self._incarnation.doing(Activity.WAITING), suppress(Interrupted):
                exchange.make_way()
        except LinkFailed as error:
            self._give_up(f"the replicas could not connect: {error}")

    def _vote_on_step(self, parameters: list[torch.Tensor]) -> Literal["committed", "again", "aborted"]:
        monitor, backups, step = self._monitor, self._backups, self._step + 1
        monitor.wait(lambda: True)  # Raises if this replica is fenced.
        if self._rehearsal:
            _clear_gradients(parameters)
            backups.rewind()
            if (opening := self._regroup.await_turn(self._rehearsal)) is None:
                return "aborted"
            self._begin(opening)
            self._regroup.catch_up(opening)
        assert self.replica is not None
        opening, ballot = self._view, Ballot(self.replica)
        if monitor.has_left(opening.generation):
            return "aborted"
        if not self._rehearsal:
            backups.propose(step)
            if self._catching_up and opening.first_donor == self._incarnation.name:
                backups.lead()
            if len(self.members) > 1 and ballots.compares_at_commit(monitor.view):
                with self._incarnation.doing(Activity.WORKING):
                    ballot = self._checks.with_checksum(ballot.replica)
        finite = self._links.newest.average(parameters)
        if self._rehearsal:
            backups.follow(opening.first_donor or "")
            backups.propose(step)
        backups.confirm()
        if not self._regroup.vote(opening, self._checks.for_commit(ballot, step, finite=finite)):
            return "aborted"
        self._rehearsal = None
        return "committed" if monitor.view.step == step else "again"

    def _give_up(self, cause: str) -> None:
        self._links.abandon()  # First: the current stream may be waiting for the failed kernel.
        self._regroup.give_up_on(self._view, cause)

    def _end_step(self, *, save: bool) -> bool:
        """Whether the next step belongs to the same generation."""
        outcome, self._phase = self._phase, "between"
        if self._catching_up and outcome in ("committed", "again"):
            self._catching_up = False
            self._links.newest.set_contributors(len(self._view.seats), contributes=True)
        if outcome != "committed":
            self._backups.rewind()
            return outcome == "again"
        self._step += 1
        self._checks.end_step()
        self._backups.conclude(self._step)
        if (view := self._monitor.view).spares and view.first_donor == self._incarnation.name:
            self._backups.prompt(view)
        if save and not self._incarnation.warm:
            self._regroup.warm_up(self._view)
        self._incarnation.note_first_step()
        has_saved = self._ckpt.stats()["saves"] != self._saves
        if has_saved and ABSENT_KEY in self._backups.to_save():
            warn(
                f"the loop saved step {self._step} without the private state of the absent replicas, so "
                "a restart from it gives them another's. Leave saving to the group's save_every."
            )
        if self._must_meet():
            return False  # If the step is due to be saved, the next generation does that.
        if save and not has_saved and self._step % self._settings.policy.save_every == 0:
            if not self._regroup.compare(self._view, self._step):
                return False
            self._regroup.save(self._view, self._step)
        return not self._must_meet()

    def _must_meet(self) -> bool:
        return membership.must_meet(self._monitor.view, self._view.generation, self._regroup.round - 1)

    def _objection_to_saving(self) -> str:
        """The loop's own saves are compared like the group's."""
        round = self._view.generation, self._regroup.round
        if self._phase != "committed" or self._regroup.compare(self._view, self._step + 1):
            return ""
        view = self._monitor.view
        differ = view.found_in == round or (view.stage is Stage.ENDED and view.failure)
        return "the replicas' parameters or optimizer state differ" if differ else ""

    def _finish(self) -> None:
        # The signal may have gone to another replica, which need not get this far.
        signalled = self._ckpt.stats()["stop_signals"] or world_of(self._ckpt).preempted
        early = GroupEnding.SIGNAL if signalled else GroupEnding.BREAK
        ending = early if self._step < self._total else GroupEnding.TOTAL
        self._monitor.propose(lambda view: membership.finish(view, self._incarnation.name, ending))

    def _trainable(self, modules: tuple[torch.nn.Module, ...]) -> list[torch.Tensor]:
        if not modules or not all(isinstance(module, torch.nn.Module) for module in modules):
            raise InvalidArgument(
                "commit() takes the modules whose gradients to average, as in commit(model)."
            )
        found = {
            id(p): (name, p) for module in modules for name, p in module.named_parameters() if p.requires_grad
        }
        if not found.keys() <= self._trained.parameter_ids:
            self._trained = trained_in(self._state)
            if strays := found.keys() - self._trained.parameter_ids:
                raise InvalidArgument(
                    f"Parameter {min(found[stray][0] for stray in strays)!r} is not in the group's state, "
                    "so a spare would train without it. Put its module directly in the state."
                )
        # Whatever else an optimizer steps is shared too, such as a bare parameter, so it must stay equal.
        others = {id(p) for p in self._trained.shared if p.requires_grad} - found.keys()
        stepped = {id(p): p for p in parameters_in(self._trained.optimizers) if id(p) in others}
        return [*(parameter for _, parameter in found.values()), *stepped.values()]

    def _leave(self, cause: str) -> None:
        if self._closed:
            return
        self._closed, self._phase = True, "over"
        for hook in self._hooks:
            hook.remove()
        self._incarnation.leave(cause)
        self._backups.close()
        self._links.close()


def _clear_gradients(parameters: list[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def _some(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Enough to see a long backward pass move along, and few enough to cost nothing."""
    return parameters[:: len(parameters) // 8 + 1]
