"""A Lightning callback that saves a fit to the tiers, and resumes it where it stopped.

No callback hook fires at a point that a fit can be resumed from exactly: after `on_train_batch_end` come the
module's own hook, validation, plateau schedulers and the end of the epoch, and Lightning's resume skips or
repeats those. So the callback wraps the training loop, and saves just before a batch is fetched.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, early_stopping
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, XLAStrategy, launchers

from mithril_ckpt.checkpointer import Checkpointer, options_of
from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.integrations import deepspeed
from mithril_ckpt.integrations.framework_checks import Framework, own
from mithril_ckpt.integrations.frozen_base_option import (
    FrozenBaseOption,
    checked_frozen_base,
    refuse_under_zero_3,
)
from mithril_ckpt.integrations.lightning_checkpoint import FitState
from mithril_ckpt.integrations.lightning_metrics import FitMetrics
from mithril_ckpt.integrations.lightning_position import DataPosition
from mithril_ckpt.integrations.lightning_stopping import FitStopper
from mithril_ckpt.integrations.loader_workers import LOADERS
from mithril_ckpt.integrations.resume_options import ResumeOptions
from mithril_ckpt.options import count
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.state.deepspeed_engine import is_accumulating, is_engine
from mithril_ckpt.state.markers import PerRank

__all__ = ["MithrilCheckpoint"]

_LIGHTNING = Framework(
    "lightning",
    tested=("2.6", "2.6"),
    uses={
        "lightning.fabric.utilities.distributed": "DistributedSamplerWrapper",
        "lightning.fabric.utilities.distributed:_DatasetSamplerWrapper": "._sampler reset",
        "lightning.pytorch:LightningModule": """CHECKPOINT_HYPER_PARAMS_KEY CHECKPOINT_HYPER_PARAMS_NAME
            CHECKPOINT_HYPER_PARAMS_TYPE hparams on_load_checkpoint strict_loading""",
        "lightning.pytorch:Trainer": """._accelerator_connector ._checkpoint_connector ._logger_connector
            _run_stage ._signal_connector current_epoch early_stopping_callbacks .fit_loop global_step
            is_global_zero lightning_module lr_scheduler_configs model optimizers save_checkpoint
            .should_stop strategy training validating world_size""",
        "lightning.pytorch.callbacks:EarlyStopping": ".stopping_reason",
        "lightning.pytorch.callbacks:LearningRateFinder": "._early_exit",
        "lightning.pytorch.callbacks.early_stopping:EarlyStoppingReason": "NOT_STOPPED",
        "lightning.pytorch.loops:_EvaluationLoop": "._combined_loader on_iteration_done setup_data",
        "lightning.pytorch.loops:_FitLoop": """._combined_loader ._data_fetcher _load_combined_loader_states
            .epoch_loop on_iteration_done on_save_checkpoint""",
        "lightning.pytorch.loops:_TrainingEpochLoop": """_num_ready_batches_reached _should_accumulate
            _should_check_val_fx advance .batch_progress on_iteration_done on_run_start reset restarting run
            .val_loop""",
        "lightning.pytorch.loops.fetchers": "_DataFetcher",
        "lightning.pytorch.loops.fetchers:_DataLoaderIterDataFetcher": ".iterator_wrapper",
        "lightning.pytorch.loops.fetchers:_PrefetchDataFetcher": ".batches .done .fetched",
        "lightning.pytorch.loops.progress:_BatchProgress": ".current",
        "lightning.pytorch.loops.progress:_ProcessedTracker": "ready",
        "lightning.pytorch.plugins.environments:SLURMEnvironment": ".auto_requeue .requeue_signal",
        "lightning.pytorch.strategies:DeepSpeedStrategy": "zero_stage_3",
        "lightning.pytorch.strategies:Strategy": """barrier launcher lightning_module_state_dict
            load_model_state_dict optimizer_state reduce_boolean_decision restore_checkpoint_after_setup""",
        "lightning.pytorch.strategies.launchers": "_MultiProcessingLauncher",
        "lightning.pytorch.strategies.launchers:_SubprocessScriptLauncher": ".procs",
        "lightning.pytorch.trainer.connectors.accelerator_connector:_AcceleratorConnector": """
            .cluster_environment""",
        "lightning.pytorch.trainer.call": "_call_lightning_module_hook",
        "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector": """
            ._loaded_checkpoint dump_checkpoint restore_callbacks restore_datamodule
            _restore_modules_and_callbacks restore_training_state""",
        "lightning.pytorch.trainer.connectors.logger_connector:_LoggerConnector": "._callback_metrics",
        "lightning.pytorch.trainer.connectors.signal_connector": "_HandlersCompose",
        "lightning.pytorch.trainer.connectors.signal_connector:_SignalConnector": """
            _slurm_sigusr_handler_fn .received_sigterm register_signal_handlers""",
        "lightning.pytorch.utilities.exceptions": "SIGTERMException",
        "lightning.pytorch.utilities.model_helpers": "is_overridden",
        "lightning.pytorch.utilities:CombinedLoader": "flattened",
    },
)


class MithrilCheckpoint(Checkpoint):
    """Resumes `trainer.fit` from the run at `root` if it has a checkpoint, and saves as the fit goes on.

    On SIGTERM or SIGUSR1 to any rank it stores the step in progress, and `fit` raises `SystemExit(143)`.

    >>> callback = MithrilCheckpoint("s3://bucket/run-7", every_n_train_steps=10, local_dir="/nvme/ckpt")
    >>> Trainer(callbacks=[callback]).fit(model, loader)

    Args:
        root: The run. Lightning starts torch.distributed inside `fit`, so the Checkpointer is opened there.
        every_n_train_steps: Save at multiples of this `global_step`. The end of the fit is saved as well,
            and so is a step whose validation logs the metric of `keep_best`.
        resume_from: A step or a pin's name; by default the newest step.
        frozen_base: True promises that the parameters that need no gradient never change, as `FrozenBase`
            does. "fingerprint" also leaves them out of the steps, as its `store=False` does.
        healthy, strict, cast, hyperparameters: For the resume, as in `Checkpointer.restore`.
        options: Passed to `Checkpointer`.
    """

    best_model_path = ""  # Lightning reads this from its first checkpoint callback.

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        every_n_train_steps: int = 1,
        resume_from: int | str | None = None,
        frozen_base: FrozenBaseOption = False,
        healthy: bool = False,
        strict: bool = True,
        cast: bool = False,
        hyperparameters: str = "saved",
        **options: Any,
    ) -> None:
        _LIGHTNING.check(MithrilCheckpoint)
        LOADERS.check()
        self._open = partial(Checkpointer, root, **options)
        self._every = count(every_n_train_steps, "every_n_train_steps", 1)
        self._resume = ResumeOptions(resume_from, healthy, strict, cast, hyperparameters)
        self._frozen_base = checked_frozen_base(frozen_base)
        self._fit: _Fit | None = None
        self.restored: Restored | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(trainer.strategy, FSDPStrategy | XLAStrategy):
            raise InvalidArgument(
                f"MithrilCheckpoint cannot read the shards of {type(trainer.strategy).__name__}. Use DDP, "
                "DeepSpeed, or ModelParallelStrategy with fully_shard."
            )
        if isinstance(trainer.strategy, DeepSpeedStrategy) and trainer.strategy.zero_stage_3:
            refuse_under_zero_3(self._frozen_base)
        if stage == "fit" and not trainer.fast_dev_run:
            self._fit = _Fit(trainer, self, self._open(), self._every, self._frozen_base, self._resume)
            self._fit.wrap(trainer, "_run_stage", partial(self._run_in_rank, trainer))
            if not any(getattr(each, "_early_exit", False) for each in trainer.callbacks):  # The Tuner's fit.
                self._fit.take_over_first_stage()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        def note(restored: Restored | None) -> None:
            self.restored = restored
            self._resume = replace(self._resume, step=None)  # A second fit goes on from the first.

        if self._fit:
            if isinstance(trainer.strategy, DeepSpeedStrategy):
                deepspeed.check(trainer.model)
            self._fit.take_over_second_stage(note)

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
            fit.__exit__(None if error is None else type(error), error, None)


class _Fit(ExitStack):
    """One process's call of `trainer.fit`, on its thread. Owns the Checkpointer and the patches."""

    def __init__(
        self,
        trainer: Trainer,
        callback: Checkpoint,
        checkpointer: Checkpointer,
        every: int,
        frozen_base: FrozenBaseOption,
        resume: ResumeOptions,
    ) -> None:
        super().__init__()
        self._trainer, self._every, self._position = trainer, every, DataPosition(trainer)
        self._checkpointer = self.enter_context(checkpointer)
        self._stopper = self.enter_context(FitStopper(checkpointer, trainer))
        self._state = FitState(trainer, callback, checkpointer, frozen_base, resume)
        self._metrics = FitMetrics(trainer, options_of(checkpointer))
        self._saved_step = 0
        self._stop_is_held = False
        self._resuming: dict[str, Any] | None = None
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop

        def unless_tuning(wrapper: Any, original: Callable[..., Any], *args: Any) -> Any:
            """The tuner runs its trials in the same loop, with the callbacks set aside."""
            if any(each is callback for each in trainer.callbacks):
                return wrapper(original, *args)
            return original(*args)

        for loop, name, wrapper in (
            (fit_loop, "_load_combined_loader_states", self._before_iterator),
            (epoch_loop, "reset", self._reset_epoch),
            (epoch_loop, "on_run_start", self._start_epoch),
            (epoch_loop, "advance", self._advance),
            (epoch_loop, "_should_check_val_fx", self._metrics.validation_is_due),
            (epoch_loop, "run", self._run_epoch),
        ):
            self.wrap(loop, name, partial(unless_tuning, wrapper))

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the fit ends, calls of that method go to `wrapper`, with the original as first argument."""
        self.enter_context(patch.object(owner, name, partial(wrapper, getattr(owner, name))))

    def save(self, *, mid_epoch: bool) -> None:
        trainer = self._trainer
        if trainer.global_step == self._saved_step:
            return
        metrics = dict(trainer._logger_connector._callback_metrics)
        data = PerRank({"position": self._position.describe(), "metrics": metrics})
        state = {**self._state.live(), "lightning": self._state.describe(mid_epoch), "data": data}
        self._checkpointer.save(trainer.global_step, state, metrics=self._metrics.of_step())
        self._saved_step = trainer.global_step

    def take_over_first_stage(self) -> None:
        """Lightning's own reads `ckpt_path`, which counts only while the run is new."""

        def load(original: Callable[..., None], *args: Any) -> None:
            if not self._state.load_modules():
                original(*args)

        self.wrap(self._trainer._checkpoint_connector, "_restore_modules_and_callbacks", load)

    def take_over_second_stage(self, note: Callable[[Restored | None], None]) -> None:
        """For one call, since the finders of batch sizes and learning rates make such calls too."""
        connector, once = self._trainer._checkpoint_connector, self.enter_context(ExitStack())

        def load() -> None:
            once.close()
            if found := self._state.load_training():
                self._resume(*found)
            else:
                connector.restore_training_state()
            note(found[0] if found else None)

        once.enter_context(patch.object(connector, "restore_training_state", load))

    def _resume(self, restored: Restored, state: dict[str, Any]) -> None:
        trainer, saved, self._saved_step = self._trainer, state["lightning"], restored.step
        # Or each start of a fit that has stopped early would train another epoch.
        reasons = {callback.stopping_reason for callback in trainer.early_stopping_callbacks}
        stopped = trainer.should_stop or bool(reasons - {early_stopping.EarlyStoppingReason.NOT_STOPPED})
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(stopped, all=False)
        self._resuming = {"mid_epoch": saved["mid_epoch"]}
        if saved["world"] == trainer.world_size:
            self._resuming |= state["data"].value
        elif saved["mid_epoch"]:
            warn(
                f"step {restored.step} was saved by {saved['world']} ranks and there are now "
                f"{trainer.world_size}, so epoch {trainer.current_epoch} starts its data over"
            )

    def end(self) -> None:
        """After the hooks that end a fit, because Lightning would not run those for a finished fit again."""
        self._checkpointer.close()
        if self._stopper.was_signalled():
            self._stopper.leave_fit()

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
        self._metrics.end_epoch()
        # Stopped by max_steps or a timer. Lightning now ends the epoch, but a longer fit must finish it.
        if not fetcher.done and not self._trainer.fit_loop.epoch_loop._num_ready_batches_reached():
            self.save(mid_epoch=True)

    def _advance(self, original: Callable[[Any], None], fetcher: Any) -> None:
        # Each is true only right after an optimizer step, so no accumulated gradient is ever left behind.
        # DeepSpeed's accumulation goes on across the end of an epoch, where Lightning's count starts over.
        step, model = self._trainer.global_step, self._trainer.model
        has_stepped = not (is_engine(model) and is_accumulating(model))
        preempted = has_stepped and self._stopper.is_due(step)
        is_due = has_stepped and step // self._every != self._saved_step // self._every
        if self._metrics.needs_save() or preempted or is_due:
            self.save(mid_epoch=True)
        if preempted:
            self._stopper.leave_fit()
        self._metrics.begin_batch()
        original(fetcher)
        # A stop waits for the optimizer's step, or a resume would skip the batches since the last one.
        stopping = self._trainer.should_stop or self._stop_is_held
        self._stop_is_held = stopping and self._trainer.fit_loop.epoch_loop._should_accumulate()
        self._trainer.should_stop = stopping and not self._stop_is_held
