"""A Lightning callback that saves a fit to the tiers, and resumes it where it stopped.

No callback hook fires at a point that a fit can be resumed from exactly: after `on_train_batch_end` come the
module's own hook, validation, plateau schedulers and the end of the epoch, and Lightning's resume skips or
repeats those. So the callback wraps the training loop, and saves just before a batch is fetched.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, early_stopping
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, XLAStrategy, launchers
from lightning.pytorch.trainer import call

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.integrations.hooks import own
from mithril_ckpt.integrations.lightning_hooks import LIGHTNING, replaced
from mithril_ckpt.integrations.lightning_position import Position
from mithril_ckpt.integrations.lightning_stopping import FitStopper
from mithril_ckpt.integrations.loader_workers import LOADERS
from mithril_ckpt.options import count
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.restore.selection import OWN_OR_FIRST
from mithril_ckpt.state.markers import PerRank

__all__ = ["MithrilCheckpoint"]


class MithrilCheckpoint(Checkpoint):
    """Resumes `trainer.fit` from the run at `root` if it has a checkpoint, and saves as the fit goes on.

    On SIGTERM or SIGUSR1 to any rank it stores the step in progress, and `fit` raises `SystemExit(143)`.

    >>> callback = MithrilCheckpoint("s3://bucket/run-7", every_n_train_steps=10, local_dir="/nvme/ckpt")
    >>> Trainer(callbacks=[callback]).fit(model, loader)

    Args:
        root: The run. Lightning starts torch.distributed inside `fit`, so the Checkpointer is opened there.
        every_n_train_steps: Save at multiples of this `global_step`. The end of the fit is saved as well.
        resume_from: A step or a pin's name; by default the newest step.
        options: Passed to `Checkpointer`.
    """

    best_model_path = ""  # Lightning reads this from its first checkpoint callback.

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        every_n_train_steps: int = 1,
        resume_from: int | str | None = None,
        **options: Any,
    ) -> None:
        LIGHTNING.check(MithrilCheckpoint)
        LOADERS.check()
        self._open = partial(Checkpointer, root, **options)
        self._every, self._resume_from = count(every_n_train_steps, "every_n_train_steps", 1), resume_from
        self._fit: _Fit | None = None
        self.restored: Restored | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | XLAStrategy):
            raise InvalidArgument(
                f"MithrilCheckpoint cannot read the shards of {type(trainer.strategy).__name__}. Use DDP, or "
                "ModelParallelStrategy with fully_shard."
            )
        if stage == "fit" and not trainer.fast_dev_run:
            self._fit = _Fit(trainer, self, self._open(), self._every)
            run_stage = partial(self._run_in_rank, trainer, trainer._run_stage)
            self._fit.stack.enter_context(replaced(trainer, "_run_stage", run_stage))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self.restored = self._fit.restore(self._resume_from)
            self._resume_from = None  # A second fit goes on from the first.

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._fit:
            self._fit.save(mid_epoch=False)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fit:
            self._run_in_rank(trainer, self._fit.end)
        self._leave(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(exception)

    @own
    def _run_in_rank(self, trainer: Trainer, function: Callable[[], Any]) -> Any:
        """ddp_spawn and its kin call `on_exception` only in the parent process, which has no fit to leave."""
        try:
            return function()
        except BaseException as error:
            if isinstance(trainer.strategy.launcher, launchers._MultiProcessingLauncher):
                self._leave(error)
            raise

    @own
    def _leave(self, error: BaseException | None) -> None:
        fit, self._fit = self._fit, None
        if fit:
            fit.stack.__exit__(None if error is None else type(error), error, None)


class _Fit:
    """One call of `trainer.fit`, in one of its processes."""

    def __init__(
        self, trainer: Trainer, callback: Checkpoint, checkpointer: Checkpointer, every: int
    ) -> None:
        self._trainer, self._every, self._position = trainer, every, Position(trainer)
        self.stack = ExitStack()
        self._checkpointer = self.stack.enter_context(checkpointer)
        self._stopper = self.stack.enter_context(FitStopper(checkpointer, trainer))
        self._saved_step = 0
        self._stop_is_held = False
        self._resuming: dict[str, Any] | None = None
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

        def unless_tuning(wrapper: Any, original: Callable[..., None], *args: Any) -> None:
            """The tuner runs its trials in the same loop, with the callbacks set aside."""
            if any(each is callback for each in trainer.callbacks):
                wrapper(original, *args)
            else:
                original(*args)

        for loop, name, wrapper in (
            (fit_loop, "_load_combined_loader_states", self._before_iterator),
            (epoch_loop, "reset", self._reset_epoch),
            (epoch_loop, "on_run_start", self._start_epoch),
            (epoch_loop, "advance", self._advance),
            (epoch_loop, "run", self._run_epoch),
        ):
            self.stack.enter_context(
                replaced(loop, name, partial(unless_tuning, wrapper, getattr(loop, name)))
            )

    def save(self, *, mid_epoch: bool) -> None:
        trainer = self._trainer
        if trainer.global_step == self._saved_step:
            return
        data = {
            "position": self._position.describe(),
            "metrics": dict(trainer._logger_connector._callback_metrics),
        }
        state = {
            **self._live(),
            "lightning": _dump(trainer) | {"mid_epoch": mid_epoch, "world": trainer.world_size},
            "data": PerRank(data),
        }
        self._checkpointer.save(trainer.global_step, state)
        self._saved_step = trainer.global_step

    def restore(self, step: int | str | None) -> Restored | None:
        trainer = self._trainer
        state = {**self._live(), "lightning": OWN_OR_FIRST, "data": PerRank(None)}
        restored = self._checkpointer.restore(state, step)
        if restored:
            saved, self._saved_step = state["lightning"], restored.step
            _apply(trainer, saved)
            # Or each start of a fit that has stopped early would train another epoch.
            reasons = {callback.stopping_reason for callback in trainer.early_stopping_callbacks}
            stopped = bool(reasons - {early_stopping.EarlyStoppingReason.NOT_STOPPED})
            trainer.should_stop = trainer.strategy.reduce_boolean_decision(stopped, all=False)
            self._resuming = {"mid_epoch": saved["mid_epoch"]}
            if saved["world"] == trainer.world_size:
                self._resuming |= state["data"].value
            elif saved["mid_epoch"]:
                warn(
                    f"step {restored.step} was saved by {saved['world']} ranks and there are now "
                    f"{trainer.world_size}, so epoch {trainer.current_epoch} starts its data over"
                )
        return restored

    def end(self) -> None:
        """After the hooks that end a fit, because Lightning would not run those for a finished fit again."""
        self._checkpointer.close()
        if self._stopper.was_signalled():
            self._stopper.leave_fit()

    def _live(self) -> dict[str, Any]:
        """The wrapped model, since DDP is what says that the parameters are equal on all ranks."""
        return {"model": self._trainer.model, "optim": list(self._trainer.optimizers)}

    def _before_iterator(self, original: Callable[[], None]) -> None:
        original()
        self._position.mark("iterator")

    def _reset_epoch(self, original: Callable[[], None]) -> None:
        if self._resuming is not None:
            fit_loop = self._trainer.fit_loop
            # The step was saved between two batches, so there is nothing to catch up on.
            for loop in (fit_loop, fit_loop.epoch_loop, fit_loop.epoch_loop.val_loop):
                loop.on_iteration_done()
            if self._resuming["mid_epoch"] and "position" in self._resuming:
                return
        original()

    def _start_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        resuming, self._resuming, trainer = self._resuming or {}, None, self._trainer
        trainer._logger_connector._callback_metrics.update(resuming.get("metrics", {}))
        if "position" in resuming and resuming["mid_epoch"]:
            original(fetcher)
            self._position.seek(resuming["position"], fetcher)
            return
        if "position" in resuming:
            self._position.seek_end(resuming["position"], fetcher)
        if trainer.current_epoch:  # The first epoch's iterator was made with the loader.
            self._position.mark("iterator")
        original(fetcher)
        self._position.mark("first_batch")

    def _run_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        original(fetcher)
        # Stopped by max_steps or a timer. Lightning now ends the epoch, but a longer fit must finish it.
        if not fetcher.done and not self._trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self.save(mid_epoch=True)

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        # Both are true only right after an optimizer step, so no accumulated gradient is ever left behind.
        preempted = self._stopper.is_due(self._trainer.global_step)
        if preempted or self._trainer.global_step // self._every != self._saved_step // self._every:
            self.save(mid_epoch=True)
        if preempted:
            self._stopper.leave_fit()
        original(fetcher)
        # A stop waits for the optimizer's step, or a resume would skip the batches since the last one.
        stopping = self._trainer.should_stop or self._stop_is_held
        self._stop_is_held = stopping and self._trainer.fit_loop.epoch_loop._should_accumulate()
        self._trainer.should_stop = stopping and not self._stop_is_held


def _hyperparameter_keys(trainer: Trainer) -> Iterator[tuple[Any, tuple[str, str, str]]]:
    for owner in (trainer.lightning_module, getattr(trainer, "datamodule", None)):
        if owner is not None and owner.hparams:
            keys = (
                owner.CHECKPOINT_HYPER_PARAMS_KEY,
                owner.CHECKPOINT_HYPER_PARAMS_NAME,
                owner.CHECKPOINT_HYPER_PARAMS_TYPE,
            )
            yield owner, keys


def _dump(trainer: Trainer) -> dict[str, Any]:
    """Lightning's checkpoint, after everyone's hooks, less what is saved from the live objects."""
    weights = trainer.lightning_module.state_dict()
    before = [(key, id(value)) for key, value in weights.items()]
    # A sharded strategy would gather these, or copy them to the host.
    with (
        replaced(trainer.strategy, "lightning_module_state_dict", lambda: weights),
        replaced(trainer.strategy, "optimizer_state", lambda optimizer: optimizer.state_dict()),
        replaced(trainer.fit_loop, "on_save_checkpoint", dict),  # The loaders' states.
    ):
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    checkpoint["optimizer_states"] = []
    # These may hold any object, and the script that resumes has built its own.
    for _, keys in _hyperparameter_keys(trainer):
        for key in keys:
            checkpoint.pop(key, None)
    # A hook may move the weights: WeightAveraging puts its average in their place.
    untouched = before == [(key, id(value)) for key, value in weights.items()]
    places = [key for key, value in checkpoint.items() if value is weights and untouched]
    return {"checkpoint": {k: v for k, v in checkpoint.items() if k not in places}, "weights_at": places}


def _apply(trainer: Trainer, saved: dict[str, Any]) -> None:
    """Lightning's restore, but for the weights and optimizers, which have been filled in place."""
    connector = trainer._checkpoint_connector
    checkpoint = saved["checkpoint"] | dict.fromkeys(
        saved["weights_at"], trainer.lightning_module.state_dict()
    )
    checkpoint.update((keys[0], dict(owner.hparams)) for owner, keys in _hyperparameter_keys(trainer))
    connector._loaded_checkpoint = checkpoint
    try:
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_training_state()
    finally:
        connector._loaded_checkpoint = {}
