"""`ReplicaGroup`: the training loop's view of replica recovery."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Literal, Self

import torch
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import GroupStopped, InvalidArgument, warn
from mithril_ckpt.recovery import private_state
from mithril_ckpt.recovery.averaging import Exchange, Interrupted, LinkFailed, device_for
from mithril_ckpt.recovery.drift import DriftCheck
from mithril_ckpt.recovery.incarnation import Incarnation
from mithril_ckpt.recovery.private_backups import ABSENT_KEY, PrivateBackups
from mithril_ckpt.recovery.private_state import State
from mithril_ckpt.recovery.regroup import Regroup
from mithril_ckpt.recovery.rules import membership
from mithril_ckpt.recovery.rules.membership import GroupEnding, Stage, View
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
    ) -> None:
        self._settings = read_settings(
            on_fault, min_replicas, save_every, spare_timeout, stuck_after, lease, resume_from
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
        self._exchanges: list[Exchange] = []
        self._phase: Literal["new", "between", "open", "committed", "aborted", "over"] = "new"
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
        seat = self._view.seat_of(self._incarnation.name)
        return seat.replica if seat else None

    @property
    def members(self) -> list[int]:
        """The replicas that take part in the current step."""
        return self._view.members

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
        with self._exchanges[-1].overlapping():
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
            with self._incarnation.doing(Activity.WAITING):
                self._monitor.wait(lambda: True)  # Raises if this replica is fenced.
                if self._monitor.view.generation != self._view.generation:
                    return False
                self._backups.propose(self._step + 1)
                self._exchanges[-1].average(parameters)
        except Interrupted:
            return False
        except LinkFailed as error:
            self._give_up_on_link(f"the all-reduce failed: {error}")
            return False
        else:
            if self._regroup.vote(self._view, Stage.RUN):
                self._phase = "committed"
            return self._phase == "committed"
        finally:
            if self._phase == "aborted":
                self._exchanges[-1].abandon()  # Now: a pending NCCL kernel would hang any device-wide sync.
                for parameter in parameters:
                    parameter.grad = None

    def progress(self) -> None:
        """Say that this rank is at work. Backward passes do so already; call it in a long evaluation."""
        self._incarnation.mark()

    def close(self) -> None:
        """Leave the group. If the loop was left early, first end the job at the last committed step."""
        cause = "left the group"
        try:
            if self._phase in ("open", "committed", "aborted") and not self._closed:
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
        self._incarnation = Incarnation(ckpt, settings, device_for(self._trained.parameters))
        self._monitor = self._incarnation.monitor
        self._backups = PrivateBackups(state, self._monitor, self._incarnation.me)
        self._regroup = Regroup(ckpt, state, settings, self._incarnation, self._backups)
        self._drift = DriftCheck(self._monitor, self._incarnation.me)
        try:
            self._regroup.prepare()
            self._incarnation.enrol()
        except BaseException as error:
            self._leave(f"raised {type(error).__name__}")
            raise
        self._view = self._monitor.view
        self._came_late = self._view.stage is Stage.ENDED and self._incarnation.name not in self._view.names

    def _loop(self, total: int) -> Iterator[int]:
        while self._settle():
            while self._step < total:
                self._phase, self._saves = "open", self._ckpt.stats()["saves"]
                yield self._step + 1
                if self._phase == "open":
                    raise InvalidArgument(
                        f"Step {self._step + 1} ended without commit(), which the other replicas are waiting "
                        "for. To skip an update, commit and leave out optimizer.step() on all replicas."
                    )
                if not self._end_step(save=self._step + 1 < total):
                    break
            else:
                self._finish()
        if self._came_late and (self._view.step or 0) < total:
            raise GroupStopped(
                f"The job at {self._settings.store} has ended, at step {self._view.step}. "
                "To train further, start a new store."
            )

    def _settle(self) -> bool:
        for exchange in self._exchanges[-1:]:
            exchange.abandon()
        opening = self._regroup.settle()
        while not opening and membership.belongs_to_next_attempt(self._monitor.view, self._incarnation.name):
            self._incarnation.leave("came too late")
            self._enter()
            opening = self._regroup.settle()
        self._view = opening or self._monitor.view
        if opening is None:
            self._phase = "over"
            return False
        assert opening.step is not None and self.replica is not None
        self._step = opening.step
        self._exchanges = [exchange for exchange in self._exchanges if not exchange.ended()]
        self._exchanges.append(self._open_exchange(opening, opening.members.index(self.replica)))
        self._await_link()
        self._regroup.announce(opening)
        # A fault may have dropped this step's scheduled save. With one every step, the next will do.
        if opening.faults and opening.donors == opening.members and self._settings.policy.save_every > 1:
            self._save_if_due()
        return True

    def _open_exchange(self, opening: View, index: int) -> Exchange:
        def wait(future: Future[Any]) -> bool:
            self._incarnation.mark()
            return self._monitor.wait_for(future, opening.generation)

        scope = f"exchange/{opening.generation}/{self._settings.rank}"
        device = device_for(self._trained.parameters)
        return Exchange(
            lambda: self._incarnation.open_store(scope).raw,
            index,
            len(opening.seats),
            device,
            wait,
            partial(self._monitor.has_left, opening.generation),
            self._exchanges,
            [parameter for parameter in self._trained.parameters if parameter.requires_grad],
        )

    def _await_link(self) -> None:
        """If this fails, a step that cannot count still follows: the replica's other ranks may be in it."""
        try:
            with self._incarnation.doing(Activity.WAITING), suppress(Interrupted):
                self._exchanges[-1].make_way()
        except LinkFailed as error:
            self._give_up_on_link(f"the replicas could not connect: {error}")

    def _give_up_on_link(self, cause: str) -> None:
        self._exchanges[-1].abandon()  # First: the current stream may be waiting for the failed kernel.
        self._regroup.give_up_on(self._view, cause)

    def _end_step(self, *, save: bool) -> bool:
        """Whether the next step belongs to the same generation."""
        committed, self._phase = self._phase == "committed", "between"
        if not committed:
            self._backups.rewind()
            return False
        self._step += 1
        self._backups.conclude(self._step)
        self._drift.after(self._step, self._view, self._trained.shared)
        if save and not self._incarnation.warm:
            self._regroup.warm_up(self._view)
        self._incarnation.note_first_step()
        if self._ckpt.stats()["saves"] != self._saves:  # The loop has saved this step itself.
            if ABSENT_KEY in self._backups.to_save():
                warn(
                    f"the loop saved step {self._step} without the private state of the absent replicas, so "
                    "a restart from it gives them another's. Leave saving to the group's save_every."
                )
        elif save:
            self._save_if_due()
        return not membership.must_meet(self._monitor.view, self._view.generation, self._regroup.round - 1)

    def _save_if_due(self) -> None:
        if self._step and self._step % self._settings.policy.save_every == 0:
            self._regroup.save(self._view, self._step)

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
        for exchange in self._exchanges:
            exchange.close()


def _some(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Enough to see a long backward pass move along, and few enough to cost nothing."""
    return parameters[:: len(parameters) // 8 + 1]
