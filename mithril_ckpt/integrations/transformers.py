"""A Transformers Trainer that saves to the tiers, and resumes where it stopped.

A callback cannot resume a Trainer, so this overrides the private methods that write and read its folders.
"""

import json
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainerState, trainer_callback
from transformers import trainer as stock

from mithril_ckpt.checkpointer import Checkpointer, keep_tokenizer, options_of
from mithril_ckpt.errors import CheckpointWarning, InvalidArgument, StateMismatch, StepNotFound
from mithril_ckpt.integrations.framework_checks import Framework, own
from mithril_ckpt.integrations.frozen_base_option import FrozenBaseOption, as_declared, checked_frozen_base
from mithril_ckpt.integrations.loader_workers import LOADERS, has_started, start_persistent
from mithril_ckpt.integrations.resume_options import ResumeOptions
from mithril_ckpt.integrations.stopping import EXIT_STATUS, Stopper
from mithril_ckpt.integrations.transformers_best import BestStep
from mithril_ckpt.integrations.transformers_metrics import SaveAfterEpochEnd, StepMetrics
from mithril_ckpt.restore.planning.scripts import note_built
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.state.markers import RNG, PerRank
from mithril_ckpt.state.modules import ModuleSurvey
from mithril_ckpt.state.walk import is_stateful

__all__ = ["MithrilTrainer"]

_OWN_KEYS = ("model", "optim", "sched", "scaler", "trainer", "data")
_TRANSFORMERS = Framework(
    "transformers",
    tested=("5.27", "5.27"),
    uses={
        "transformers:EarlyStoppingCallback": ".early_stopping_patience .early_stopping_patience_counter",
        "transformers:Trainer": """._eval_dataloaders .accelerator add_callback .args .callback_handler
            .control .eval_dataset get_eval_dataloader .is_deepspeed_enabled .is_fsdp_xla_enabled
            is_world_process_zero .lr_scheduler .model .model_wrapped .optimizer .state store_flos
            .processing_class""",
        "transformers:TrainerControl": "should_epoch_stop should_save should_training_stop",
        "transformers:TrainerState": """best_global_step best_metric epoch global_step is_world_process_zero
            .log_history max_steps stateful_callbacks""",
        "transformers:TrainingArguments": """device eval_strategy greater_is_better load_best_model_at_end
            metric_for_best_model world_size""",
        "transformers.trainer": "TRAINER_STATE_NAME",
        "transformers.trainer_callback": "ExportableState",
        "transformers.trainer_callback:CallbackHandler": ".callbacks pop_callback .train_dataloader",
    },
)
_ACCELERATE = Framework(
    "accelerate",
    tested=("1.16", "1.16"),
    uses={
        "accelerate:Accelerator": "reduce .scaler .state",
        "accelerate.data_loader:DataLoaderAdapter": """.base_dataloader load_state_dict state_dict
            .use_stateful_dataloader""",
        "accelerate.state:AcceleratorState": ".fsdp_plugin",
        "accelerate.utils:FullyShardedDataParallelPlugin": "fsdp_version",
    },
)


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
        _TRANSFORMERS.check(MithrilTrainer, SaveAfterEpochEnd, StepMetrics, _AfterTrainBegin)
        _ACCELERATE.check()
        LOADERS.check()
        if not isinstance(checkpointer, Checkpointer):
            raise InvalidArgument(f"checkpointer must be an mc.Checkpointer, not {checkpointer!r}")
        self._checkpointer = checkpointer
        self._resume = ResumeOptions(resume_from, healthy, strict, cast, hyperparameters)
        self._frozen_base = checked_frozen_base(frozen_base)
        self._extra_state = {} if extra_state is None else extra_state
        if taken := [key for key in _OWN_KEYS if key in self._extra_state]:
            raise InvalidArgument(f"MithrilTrainer saves {taken} itself. Rename them in extra_state.")
        super().__init__(*args, **kwargs)
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        if self.is_deepspeed_enabled or self.is_fsdp_xla_enabled or (plugin and plugin.fsdp_version == 1):
            raise InvalidArgument(
                "MithrilTrainer cannot read DeepSpeed's or FSDP1's shards. Use DDP or FSDP2."
            )
        self._epoch_end, self._metrics = SaveAfterEpochEnd(), StepMetrics(options_of(checkpointer).keep_best)
        self.add_callback(self._epoch_end)
        self.add_callback(self._metrics)
        self.restored: Restored | None = None
        self._stopper: Stopper | None = None  # While `train` runs.
        self._last_save: SaveHandle | None = None
        self._stand_in: str | None = None  # The folder that the Trainer believes it resumes from.
        self._saved_step = -1
        self._best = BestStep(checkpointer, pins=self.is_world_process_zero())
        self._position: dict[str, Any] | None = None  # Restored, and not yet applied.
        self._held_position: dict[int, dict[str, Any]] = {}  # By step, from before an epoch's early end.
        self._fetch_rng: dict[str, Any] | None = None
        self._to_replay = 0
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

    @own
    def _resume_and_train(self, resume_from_checkpoint: str | bool | None, *args: Any, **kwargs: Any) -> Any:
        found = {"trainer": OWN_OR_FIRST}
        self.restored = self._resume.look(self._checkpointer, found)
        self._stand_in, self._position, self._saved_step, self._best.pinned = None, None, -1, None
        self._stopped_early, self._held_position = False, {}
        if self.restored is None:
            folder = None if isinstance(resume_from_checkpoint, bool) else resume_from_checkpoint
            return super().train(folder, *args, **kwargs)
        if resume_from_checkpoint is False:
            raise InvalidArgument(
                f"resume_from_checkpoint=False, but this run is at step {self.restored.step}. Choose a new "
                "root for a new run."
            )
        saved = found["trainer"]
        while True:
            with tempfile.TemporaryDirectory(prefix="mithril-") as self._stand_in:
                Path(self._stand_in, stock.TRAINER_STATE_NAME).write_bytes(saved["state"])
                try:
                    return super().train(self._stand_in, *args, **kwargs)
                except _FellBack as older:
                    (saved,) = older.args

    @own
    def _live_state(self) -> dict[str, Any]:
        """The wrapped model, since DDP is what says that the parameters are equal on all ranks."""
        model = as_declared(self.model_wrapped, self._frozen_base)
        live = {"model": model, "optim": self.optimizer, "sched": self.lr_scheduler}
        scaler = getattr(self.accelerator, "scaler", None)
        return live | ({"scaler": scaler} if scaler else {}) | dict(self._extra_state)

    def _determine_best_metric(self, metrics: dict[str, Any], trial: Any) -> Any:
        """A subclass's `evaluate` may return more than it has logged."""
        self._metrics.note(self.state.global_step, metrics)
        return super()._determine_best_metric(metrics, trial)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Called after each step, and again after each epoch."""
        super()._maybe_log_save_evaluate(*args, **kwargs)
        step = self.state.global_step
        if self._epoch_end.is_waiting:
            # A longer run goes on with this epoch, as if it had not been evaluated here.
            self._held_position = {step: self._describe_position()} if self.state.epoch % 1 else {}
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
        position = self._held_position.get(step) or self._describe_position()
        counters = [each.early_stopping_patience_counter for each in self._early_stoppers()]
        trainer = {
            "state": json.dumps(vars(self.state)).encode(),
            "best_step": step if is_best else self._best.pinned,
            "world": self.args.world_size,
            "impatience": max(counters, default=0),
        }
        state = {**self._live_state(), "trainer": trainer, "data": PerRank(position)}
        metrics = self._metrics.of_step(self.state)
        keep_tokenizer(self._checkpointer, "model", self.processing_class)
        self._last_save = self._checkpointer.save(step, state, durable=durable, metrics=metrics)
        self._saved_step = step
        if is_best:
            self._best.move_to(step)

    @own
    def _describe_position(self) -> dict[str, Any]:
        loader = self.callback_handler.train_dataloader
        evaluated = getattr(self, "_eval_dataloaders", {})  # Those with persistent workers.
        position = {
            "rng": RNG().state_dict(),
            "fetch_rng": self._fetch_rng,
            "evaluation_workers": [name for name, each in evaluated.items() if has_started(_inner(each))],
        }
        return position | ({"loader": loader.state_dict()} if _keeps_place(loader) else {})

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """The Trainer asks whether it has finished only after a step, so each start would train another."""
        if self._stopper:
            self._stopper.listen(self.state.global_step)
        if self._stopped_early or self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            self._start_training_workers()
            super()._run_epoch(*args, **kwargs)
        if not self.control.should_training_stop:
            self._stop_if_due()

    @own
    def _start_training_workers(self) -> None:
        """At the first whole epoch after a resume, since part of one is read from a copy of the loader."""
        loader = self.callback_handler.train_dataloader
        if self.restored and self.state.epoch % 1 == 0 and not _keeps_place(loader):
            generators = RNG().state_dict()
            start_persistent(_inner(loader))
            RNG().load_state_dict(generators)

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
        self._best.load(self.model_wrapped)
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

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super()._prepare_for_training(*args, **kwargs)
        note_built(self._live_state())  # A later start compares its script's settings with these.
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        note_built(self._live_state())  # Before a folder's settings replace them.
        if checkpoint is None or checkpoint != self._stand_in:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        shutil.rmtree(checkpoint)  # It has been read, and a kill would leave it behind.
        self.callback_handler.pop_callback(_AfterTrainBegin)
        try:
            self._restore(replace(self._resume, strict=True))
        except StateMismatch:  # Nothing was written, and a callback may yet give the model its shape.
            if self._resume.is_lenient:
                self._restore_weights(self._live_state()["model"])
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
            self._position = state["data"].value
            for name in state["data"].value.get("evaluation_workers", ()):
                start_persistent(_inner(self._evaluation_loader(name)))
        self._best.resume(self.restored, state["trainer"]["best_step"], self.state)

    @own
    def _evaluation_loader(self, name: str) -> Any:
        """None if this script has no such data, as when it was only ever passed to `evaluate`."""
        if name in getattr(self, "_eval_dataloaders", {}):
            return self._eval_dataloaders[name]
        if isinstance(self.eval_dataset, dict):
            return self.get_eval_dataloader(name) if name in self.eval_dataset else None
        return self.get_eval_dataloader() if name == "eval" and self.eval_dataset is not None else None

    def _load_scaler(self, checkpoint: str | None) -> None:
        if checkpoint != self._stand_in:
            super()._load_scaler(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Called only in the middle of an epoch."""
        position = self._position or {}
        if "loader" in position and _keeps_place(dataloader):
            dataloader.load_state_dict(position["loader"])
            return dataloader
        self._to_replay = min(num_batches, 2) if position.get("fetch_rng") else 0
        return super().get_resumed_dataloader(dataloader, num_batches - self._to_replay)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Has work to do only at the start of an epoch: mid-epoch it comes too late, after a fetch."""
        if checkpoint != self._stand_in:
            super()._load_rng_state(checkpoint)
            return
        position, self._position = self._position, None
        if position:
            loader = self.callback_handler.train_dataloader
            if "loader" in position and _keeps_place(loader):
                loader.load_state_dict(position["loader"])
                iter(loader)  # Takes the state up, so that the next iterator is the next epoch's.
            RNG().load_state_dict(position["rng"])

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        self._stop_if_due()  # The last step's evaluation and save are over, and no batch has been fetched.
        position, self._position = self._position, None
        if position:
            # Accelerate collates one batch ahead. Repeating the last fetch gives that batch the same
            # random numbers as before, and the fetch before it only fills the look-ahead.
            for _ in range(self._to_replay):
                RNG().load_state_dict(position["fetch_rng"])
                next(epoch_iterator, None)
            self._to_replay = 0
            RNG().load_state_dict(position["rng"])
        return super().get_batch_samples(self._noting_rng(epoch_iterator), *args, **kwargs)

    @own
    def _noting_rng(self, batches: Iterator[Any]) -> Iterator[Any]:
        with suppress(StopIteration):
            while True:
                self._fetch_rng = RNG().state_dict()
                yield next(batches)


def _inner(loader: Any) -> Any:
    """The loader that Accelerate wraps."""
    return getattr(loader, "base_dataloader", loader)


def _keeps_place(loader: Any) -> bool:
    """Accelerate's loaders all have a `state_dict`, which works only around a stateful one."""
    return is_stateful(loader) and bool(getattr(loader, "use_stateful_dataloader", True))
