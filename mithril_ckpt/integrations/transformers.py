"""A Transformers Trainer that saves to the tiers, and resumes where it stopped.

A callback cannot resume a Trainer, so this overrides the private methods that write and read its folders.
"""

import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainerState, trainer_callback
from transformers import trainer as stock

from mithril_ckpt.checkpointer import Checkpointer, keep_tokenizer, options_of
from mithril_ckpt.errors import CheckpointWarning, InvalidArgument, StateMismatch, StepNotFound
from mithril_ckpt.integrations import deepspeed
from mithril_ckpt.integrations.framework_checks import own
from mithril_ckpt.integrations.frozen_base_option import FrozenBaseOption, as_declared, checked_frozen_base
from mithril_ckpt.integrations.resume_options import ResumeOptions
from mithril_ckpt.integrations.stopping import EXIT_STATUS, Stopper
from mithril_ckpt.integrations.transformers_best import BestStep
from mithril_ckpt.integrations.transformers_checks import check_releases, check_settings
from mithril_ckpt.integrations.transformers_metrics import SaveAfterEpochEnd, StepMetrics
from mithril_ckpt.integrations.transformers_position import DataPosition
from mithril_ckpt.restore.planning.scripts import note_built
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.state.markers import PerRank
from mithril_ckpt.state.modules import ModuleSurvey

__all__ = ["MithrilTrainer"]

_OWN_KEYS = ("model", "optim", "sched", "scaler", "trainer", "data")


class _FellBack(Exception):
    """The step that the loop was set up for turned out damaged, and an older one was restored."""


class _AfterTrainBegin(TrainerCallback):
    """Makes one call, once the callbacks before it have had their `on_train_begin`."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._calls = [call]

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._calls:
            self._calls.pop()()


class MithrilTrainer(Trainer):
    """`train()` resumes from the Checkpointer's run if it has a checkpoint, and saves by `save_strategy`.

    On SIGTERM or SIGUSR1 to any rank it stores the step in progress and raises `SystemExit(143)`.
    To use it with another Trainer, put it first: `class Mine(MithrilTrainer, Seq2SeqTrainer)`.

    >>> args = TrainingArguments("out", save_steps=10)  # This starts torch.distributed.
    >>> with mc.Checkpointer("s3://bucket/run-7", local_dir="/nvme/ckpt") as ckpt:
    ...     MithrilTrainer(model, args, train_dataset=data, checkpointer=ckpt).train()

    Args:
        checkpointer: Its `keep` takes the place of `save_total_limit`. With `keep_best`, a step whose
            evaluation gives that metric is saved too.
        extra_state: More to save and restore in place, such as `{"ema": averaged_model}`.
        resume_from: A step or a pin's name; by default the newest step.
        frozen_base: True promises that the parameters that need no gradient never change, as `FrozenBase`
            does. "fingerprint" also leaves them out of the steps, as its `store=False` does.
        healthy, strict, cast, hyperparameters: For the resume, as in `Checkpointer.restore`.
    """

    def __init__(
        self,
        *args: Any,
        checkpointer: Checkpointer,
        extra_state: MutableMapping[str, Any] | None = None,
        resume_from: int | str | None = None,
        frozen_base: FrozenBaseOption = False,
        healthy: bool = False,
        strict: bool = True,
        cast: bool = False,
        hyperparameters: str = "saved",
        **kwargs: Any,
    ) -> None:
        check_releases(MithrilTrainer, SaveAfterEpochEnd, StepMetrics, _AfterTrainBegin)
        if not isinstance(checkpointer, Checkpointer):
            raise InvalidArgument(f"checkpointer must be an mc.Checkpointer, not {checkpointer!r}")
        self._checkpointer = checkpointer
        self._resume = ResumeOptions(resume_from, healthy, strict, cast, hyperparameters)
        self._frozen_base = checked_frozen_base(frozen_base)
        self._extra_state = {} if extra_state is None else extra_state
        if taken := [key for key in _OWN_KEYS if key in self._extra_state]:
            raise InvalidArgument(f"MithrilTrainer saves {taken} itself. Rename them in extra_state.")
        super().__init__(*args, **kwargs)
        check_settings(self, frozen_base)
        self._epoch_end, self._metrics = SaveAfterEpochEnd(), StepMetrics(options_of(checkpointer).keep_best)
        self.add_callback(self._epoch_end)
        self.add_callback(self._metrics)
        self.restored: Restored | None = None
        self._stopper: Stopper | None = None  # While `train` runs.
        self._last_save: SaveHandle | None = None
        self._stand_in: str | None = None  # The folder that the Trainer believes it resumes from.
        self._saved_step = -1
        self._best = BestStep(checkpointer, pins=self.is_world_process_zero())
        self._found: dict[str, Any] = {}  # The "trainer" of the step that the loop is set up for.
        self._position = DataPosition(self, None, None)
        self._unlogged: dict[str, Any] | None = None  # The running loss: restored, and not yet applied.
        self._is_prepared = False  # By a start that fell back to an older step.
        self._stopped_early = False

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        """A folder in `resume_from_checkpoint` is read only while the run has no checkpoint of its own."""
        if (args[0] if args else kwargs.get("trial")) is not None:
            raise InvalidArgument(
                "a Checkpointer holds one run, so give each trial a MithrilTrainer of its own"
            )
        self._last_save = None
        try:
            with Stopper(self._checkpointer, self._any_rank) as self._stopper:
                return self._resume_and_train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._stopper = None
            self._position.close()

    @own
    def _resume_and_train(self, resume_from_checkpoint: str | bool | None, *args: Any, **kwargs: Any) -> Any:
        found: dict[str, Any] = {"trainer": OWN_OR_FIRST}
        self.restored = self._resume.look(self._checkpointer, found)
        self._stand_in, self._unlogged, self._saved_step, self._best.pinned = None, None, -1, None
        self._stopped_early, self._is_prepared, self._found = False, False, {}
        if self.restored is None:
            folder = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
            return super().train(folder, *args, **kwargs)
        if resume_from_checkpoint is False:
            raise InvalidArgument(
                f"resume_from_checkpoint=False, but this run is at step {self.restored.step}. Choose a new "
                "root for a new run."
            )
        self._found = found["trainer"]
        with ExitStack() as stack:
            while True:
                self._stand_in = stack.enter_context(tempfile.TemporaryDirectory(prefix="mithril-"))
                Path(self._stand_in, stock.TRAINER_STATE_NAME).write_bytes(self._found["state"])
                try:
                    return super().train(self._stand_in, *args, **kwargs)
                except _FellBack as older:
                    (self._found,) = older.args
                # The Trainer would destroy what it has prepared, and builds DeepSpeed's engine only once.
                self._is_prepared = True
                stack.enter_context(patch.object(self.accelerator, "free_memory", lambda *kept: kept))

    @own
    def _live_state(self) -> dict[str, Any]:
        """The wrapped model, since DDP is what says that the parameters are equal on all ranks."""
        model = as_declared(self.model_wrapped, self._frozen_base)
        live = {"model": model, "optim": self.optimizer, "sched": self.lr_scheduler}
        if self.is_deepspeed_enabled:  # The engine saves its optimizer, and its scheduler if it has one.
            del live["optim"]
            if self.model_wrapped.lr_scheduler is not None:
                del live["sched"]
        scaler = getattr(self.accelerator, "scaler", None)
        return live | ({"scaler": scaler} if scaler else {}) | dict(self._extra_state)

    @own
    def _weights(self, frozen_base: FrozenBaseOption = False) -> Any:
        """Stands for the model in a restore that leaves the optimizer alone."""
        model = self.model_wrapped
        return deepspeed.WeightsOnly(model) if self.is_deepspeed_enabled else as_declared(model, frozen_base)

    def _determine_best_metric(self, metrics: dict[str, Any], trial: Any) -> Any:
        """A subclass's `evaluate` may return more than it has logged."""
        self._metrics.note(self.state.global_step, metrics)
        return super()._determine_best_metric(metrics, trial)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Called after each step, and again after each epoch."""
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._epoch_end.is_waiting:
            self._position.hold()
        elif self._metrics.needs_save(self.state, self._any_rank):
            self._save_checkpoint(self.model, None)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        is_best = self.args.load_best_model_at_end and self.state.best_global_step == self.state.global_step
        self._save_step(is_best=is_best, durable=self.control.should_training_stop)

    @own
    def _save_step(self, *, is_best: bool, durable: bool) -> None:
        step = self.state.global_step
        if step == self._saved_step:
            return
        self.store_flos()
        callbacks = (*self.callback_handler.callbacks, self.control)
        exportable = [each for each in callbacks if isinstance(each, trainer_callback.ExportableState)]
        self.state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
        counters = [each.early_stopping_patience_counter for each in self._early_stoppers()]
        trainer = {
            "state": json.dumps(vars(self.state)).encode(),
            "best_step": step if is_best else self._best.pinned,
            "world": self.args.world_size,
            "impatience": max(counters, default=0),
            "place": self._position.place(),
        }
        unlogged = {"loss": self._tr_loss, "since": self._globalstep_last_logged}
        data = PerRank(self._position.describe() | {"unlogged": unlogged})
        state = {**self._live_state(), "trainer": trainer, "data": data}
        metrics = self._metrics.of_step(self.state)
        keep_tokenizer(self._checkpointer, "model", self.processing_class)
        self._last_save = self._checkpointer.save(step, state, durable=durable, metrics=metrics)
        self._saved_step = step
        if is_best:
            self._best.move_to(step)

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer asks whether it has finished only after a step, so each start would train another."""
        if self._stopper:
            self._stopper.listen(self.state.global_step)
        if self._stopped_early or self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            self._resume_running_loss()
            epoch = kwargs["epoch"] if "epoch" in kwargs else args[1]
            self._position.begin_epoch(epoch, is_resumed=self.restored is not None)
            # Not an override, which a subclass with its own way to fetch would pass by.
            with patch.object(self, "get_batch_samples", partial(self._fetch, self.get_batch_samples)):
                super()._run_epoch(*args, **kwargs)
        if not self.control.should_training_stop:
            self._stop_if_due()

    @own
    def _resume_running_loss(self) -> None:
        """For the next log. The `train_loss` at the end stays the mean of this call's steps."""
        unlogged, self._unlogged = self._unlogged, None
        if unlogged:
            self._tr_loss += unlogged["loss"].to(self._tr_loss.device)
            self._globalstep_last_logged = unlogged["since"]
            self._total_loss_scalar -= self.accelerator.reduce(self._tr_loss, "mean").item()

    @own
    def _stop_if_due(self) -> None:
        if self._stopper and self._stopper.is_due(self.state.global_step):
            self._stop(self._stopper)

    @own
    def _stop(self, stopper: Stopper) -> NoReturn:
        # Off the schedule, a step must not become the best: a run without the signal would not have kept it.
        self._save_step(is_best=False, durable=True)
        stopper.finish(self.state.global_step)
        raise SystemExit(EXIT_STATUS)

    @own
    def _any_rank(self, true: bool) -> bool:
        return bool(self.accelerator.reduce(torch.tensor(int(true), device=self.args.device), "sum"))

    @own
    def _early_stoppers(self) -> list[Any]:
        return [each for each in self.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._last_save:
            self._last_save.wait()  # Here, where a signal cannot cut it short.
        if self._stopper and self._stopper.was_signalled():
            self._stop(self._stopper)
        self._best.load(self._weights())
        return super()._finalize_training(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if resume_from_checkpoint != self._stand_in:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif model is None and not ModuleSurvey(self.model).loads_plainly:
            # Its load hooks may add parameters, which the optimizer and DDP are about to be built from.
            self._restore_weights(self.model)

    @own
    def _restore_weights(self, model: Any) -> None:
        """Ahead of the rest, for hooks and callbacks to see. The next restore is the judge."""
        with suppress(StateMismatch), warnings.catch_warnings(action="ignore", category=CheckpointWarning):
            self._resume.restore(self._checkpointer, {"model": model, "trainer": OWN_OR_FIRST})

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[int, int]:
        """Gives the epoch to start in, and how many of its batches are done."""
        steps, epochs = num_update_steps_per_epoch, num_train_epochs
        from_step = super()._init_training_state(max_steps, steps, epochs, *args, **kwargs)
        length = None if epochs == sys.maxsize else steps  # A stream has none.
        self._position.close()
        self._position = self._epoch_end.position = DataPosition(self, length, self._found.get("place"))
        return self._position.find_start(from_step)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        is_ours = self._stand_in is not None
        if not self._is_prepared:
            super()._prepare_for_training(
                max_steps, train_dataloader, None if is_ours else resume_from_checkpoint
            )
        if self.is_deepspeed_enabled:
            deepspeed.check(self.model_wrapped)
        note_built(self._live_state())  # A later start compares its script's settings with these.
        loader = self.callback_handler.train_dataloader
        skipping = {kind for kind in type(self).__mro__ if "get_resumed_dataloader" in vars(kind)}
        self._position.follow(loader, workers=skipping == {MithrilTrainer, Trainer})
        if is_ours:
            shutil.rmtree(resume_from_checkpoint)  # It has been read, and a kill would leave it behind.
            self._restore_now_or_later()
        return self.model_wrapped, loader

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        note_built(self._live_state())  # Before a folder's settings replace them.
        super()._load_optimizer_and_scheduler(checkpoint)

    @own
    def _restore_now_or_later(self) -> None:
        self.callback_handler.pop_callback(_AfterTrainBegin)
        try:
            self._restore(replace(self._resume, strict=True))
        except StateMismatch:  # Nothing was written, and a callback may yet give the model its shape.
            if self._resume.is_lenient:
                self._restore_weights(self._weights(self._frozen_base))
            self.add_callback(_AfterTrainBegin(lambda: self._restore(self._resume)))

    @own
    def _restore(self, resume: ResumeOptions) -> None:
        """Everything is read in one call, so that all of it comes from the same step."""
        state = {**self._live_state(), "trainer": OWN_OR_FIRST, "data": PerRank(None)}
        self.restored = resume.restore(self._checkpointer, state)
        if self.restored is None:
            raise StepNotFound("the run was deleted while it was being restored. Start again.")
        if self.restored.step != self.state.global_step:
            raise _FellBack(state["trainer"])
        self._extra_state.update((key, state[key]) for key in self._extra_state)
        self._resume = replace(self._resume, step=None)  # A second train() goes on from the first.
        self._saved_step = self.restored.step
        for early in self._early_stoppers():
            early.early_stopping_patience_counter = impatience = state["trainer"]["impatience"]
            self._stopped_early |= impatience >= max(1, early.early_stopping_patience)
        if state["trainer"]["world"] == self.args.world_size:
            self._position.resume(state["data"].value)
            self._unlogged = state["data"].value.get("unlogged")
        self._best.resume(self.restored, state["trainer"]["best_step"], self.state)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Called only in the middle of an epoch."""
        return self._position.seek(dataloader, num_batches, super().get_resumed_dataloader)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Has work to do only at the start of an epoch: mid-epoch it comes too late, after a fetch."""
        if checkpoint != self._stand_in:
            super()._load_rng_state(checkpoint)
        self._position.seek_start()

    @own
    def _fetch(self, fetch: Callable[..., Any], batches: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if not self._position.has_run_out():  # Or the end of the epoch comes first.
            self._stop_if_due()  # The last step's evaluation and save are over, and nothing has been fetched.
        return fetch(self._position.fetching(batches), *args, **kwargs)
