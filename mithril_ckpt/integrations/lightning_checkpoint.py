"""Lightning's checkpoint as a step's keys, and back, with the hooks in Lightning's own order.

Lightning resumes in two stages. Before it sets up the strategy, it calls the load hooks and loads the
weights. After `configure_optimizers` and `on_fit_start`, it loads the optimizers and the loops. Hooks may
reshape the module and the optimizers all the way, so those are checked and filled in the second stage.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelSummary, Timer
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.nn.utils import prune

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.errors import StateMismatch, StepNotFound, warn
from mithril_ckpt.integrations.frozen_base_option import FrozenBaseOption, as_declared
from mithril_ckpt.integrations.lightning_hook_copies import (
    SCALARS,
    SavedWeights,
    by_position,
    fingerprint,
    lenient_loads,
    under_live_names,
)
from mithril_ckpt.integrations.lightning_optimizers import keeping_settings, note_settings
from mithril_ckpt.integrations.resume_options import ResumeOptions
from mithril_ckpt.restore.planning.selection import OWN_OR_FIRST
from mithril_ckpt.restore.planning.unstored import BaseOnly
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.state.markers import PerRank
from mithril_ckpt.state.modules import ModuleSurvey
from mithril_ckpt.state.tensors import is_dtensor

_HOOKS = ("on_save_checkpoint", "on_load_checkpoint", "on_fit_start")


class FitState:
    """Describes one fit for its saves, and owns what its resume carries from one stage to the next."""

    def __init__(
        self,
        trainer: Trainer,
        callback: Callback,
        checkpointer: Checkpointer,
        frozen_base: FrozenBaseOption,
        resume: ResumeOptions,
    ) -> None:
        self._frozen_base, self._resume = frozen_base, resume
        self._trainer, self._callback, self._checkpointer = trainer, callback, checkpointer
        self._first: Restored | None = None  # What the first stage read.
        self._hooks_see_tensors = False  # If they have seen that step's, no other step will do.
        self._checkpoint: dict[str, Any] = {}  # As the load hooks left it.
        self._pruned: list[list[str]] = []
        self._edited: set[str] = set()  # Of "model" and "optim", those that a load hook rewrote.
        self._has_weights = False  # Whether Lightning's own load of the weights succeeded.
        self._flags_at_start: dict[str, bool] = {}
        self._has_engine = isinstance(trainer.strategy, DeepSpeedStrategy)  # That saves its own optimizer.
        is_ddp = isinstance(trainer.strategy, DDPStrategy) and not self._has_engine
        self._may_warn_of_drift = is_ddp and trainer.world_size > 1

    def live(self) -> dict[str, Any]:
        """The wrapped model, since DDP is what says that the parameters are equal on all ranks."""
        model = as_declared(self._trainer.model, self._frozen_base)
        return {"model": model} | ({} if self._has_engine else {"optim": list(self._trainer.optimizers)})

    def describe(self, mid_epoch: bool) -> dict[str, Any]:
        """Lightning's checkpoint, after everyone's hooks, less what is saved from the live objects."""
        trainer, module = self._trainer, self._trainer.lightning_module
        weights = module.state_dict()
        before = [(key, id(value)) for key, value in weights.items()]
        # A sharded strategy would gather these, or copy them to the host.
        with (
            patch.object(trainer.strategy, "lightning_module_state_dict", lambda: weights),
            patch.object(trainer.strategy, "optimizer_state", lambda optimizer: optimizer.state_dict()),
            patch.object(trainer.fit_loop, "on_save_checkpoint", dict),  # The loaders' states.
        ):
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint["optimizer_states"] = []
        # These may hold any object, and the script that resumes has built its own.
        for owner in _owners_of_hyperparameters(trainer):
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_NAME, None)
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
            given = checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_KEY, None)
            if type(given) is dict:
                plain = {key: value for key, value in given.items() if _is_plain([key, value])}
                checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = plain
        # A hook may move the weights: WeightAveraging puts its average in their place.
        untouched = before == [(key, id(value)) for key, value in weights.items()]
        places = [key for key, value in checkpoint.items() if value is weights and untouched]
        return {
            "checkpoint": {key: value for key, value in checkpoint.items() if key not in places},
            "weights_at": places,
            "pruned": [list(pair) for pair in _pruned(module)],
            "switched": self._changed_flags(),
            "mid_epoch": mid_epoch,
            "world": trainer.world_size,
        }

    def _changed_flags(self) -> dict[str, bool]:
        trainer, switched = self._trainer, {}
        for name, owner, field in _freeze_flags(trainer.lightning_module):
            if (now := getattr(owner, field)) != self._flags_at_start.get(name, True):
                switched[name] = now
                if now and field == "requires_grad" and self._may_warn_of_drift:
                    self._may_warn_of_drift = False
                    warn(
                        f"{name} was frozen when DDP was set up, so DDP does not average its gradients "
                        "and the ranks drift apart. A step stores it as if they were equal, so no resume is "
                        "exact."
                    )
        return switched

    def load_modules(self) -> bool:
        """The first stage. False if the run is new."""
        trainer, module = self._trainer, self._trainer.lightning_module
        # Sharded weights can only be filled in place, which Lightning also does ahead of the hooks.
        sharded = trainer.strategy.restore_checkpoint_after_setup or any(map(is_dtensor, module.parameters()))
        self._hooks_see_tensors = not sharded and self._has_hooks()
        state = {"lightning": OWN_OR_FIRST}
        if self._hooks_see_tensors:
            # All of it, since what the hooks do cannot be undone if damage shows later.
            state |= {"model": SavedWeights(module), "optim": OWN_OR_FIRST, "data": PerRank(None)}
        self._first = first = self._read(state, self._resume.look)
        if first is None:
            return False
        self._pruned = state["lightning"].get("pruned", [])
        if self._hooks_see_tensors:
            self._load_whole(state["lightning"], state["model"].saved, state["optim"])
        elif not sharded:
            self._load_around_weights(state["lightning"])
        return True

    def load_training(self) -> tuple[Restored, dict[str, Any]] | None:
        """The second stage. Gives the step and its keys, or None if the run is new."""
        trainer, module = self._trainer, self._trainer.lightning_module
        self._flags_at_start = {name: getattr(owner, field) for name, owner, field in _freeze_flags(module)}
        note_settings(trainer)
        if self._first is None:
            return None
        if "model" not in self._edited:
            _prune_again(module, self._pruned)
        restored, state = self._fill()
        # Without hooks, only this stage reads the tensors, and so finds that a step is damaged.
        if not self._checkpoint or not self._is_first(restored):
            self._load_around_weights(state["lightning"])
        switched = state["lightning"].get("switched", {})
        for name, owner, field in _freeze_flags(module):
            if name in switched:
                setattr(owner, field, switched[name])
        with keeping_settings(trainer, self._checkpoint, self._resume):
            self._call(trainer._checkpoint_connector.restore_training_state)
        self._checkpoint = {}
        return restored, state

    def _has_hooks(self) -> bool:
        """Whether anything could look at the weights or the optimizers' state before the second stage."""
        module = self._trainer.lightning_module
        others = [each for each in self._trainer.callbacks if each is not self._callback]
        others = [each for each in others if type(each) not in (ModelSummary, Timer)]
        return (
            any(is_overridden(hook, each, Callback) for each in others for hook in _HOOKS)
            or any(is_overridden(hook, module, LightningModule) for hook in _HOOKS)
            or not module.strict_loading
            or not ModuleSurvey(module).loads_plainly
        )

    def _begin(self, saved: dict[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
        checkpoint: dict[str, Any] = saved["checkpoint"] | dict.fromkeys(saved["weights_at"], weights)
        for owner in _owners_of_hyperparameters(self._trainer):
            key = owner.CHECKPOINT_HYPER_PARAMS_KEY
            checkpoint[key] = dict(owner.hparams) | checkpoint.get(key, {})
        self._checkpoint = checkpoint
        return checkpoint

    def _load_around_weights(self, saved: dict[str, Any]) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        checkpoint = self._begin(saved, trainer.lightning_module.state_dict())
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        self._call(connector.restore_datamodule, connector.restore_callbacks)

    def _load_whole(self, saved: dict[str, Any], weights: Mapping[str, Any], optimizers: list[Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        checkpoint = self._begin(saved, under_live_names(weights, module))
        checkpoint["optimizer_states"] = list(map(by_position, optimizers))
        before = fingerprint(checkpoint.get("state_dict")), fingerprint(checkpoint["optimizer_states"])
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        # A load hook that follows a save hook's edit is taken to undo it.
        if "state_dict" in saved["weights_at"] and fingerprint(checkpoint.get("state_dict")) != before[0]:
            self._edited.add("model")
        if "state_dict" in checkpoint:
            named = checkpoint | {"state_dict": under_live_names(checkpoint["state_dict"], module)}
            try:
                with self._loading():
                    trainer.strategy.load_model_state_dict(named, strict=module.strict_loading)
                self._has_weights = True
            except RuntimeError:  # The module may get its shape later, and then the second stage fills it.
                if "model" in self._edited:
                    raise
        connector = trainer._checkpoint_connector
        self._call(connector.restore_datamodule, connector.restore_callbacks)
        if fingerprint(checkpoint.get("optimizer_states")) != before[1]:
            self._edited.add("optim")
        else:
            checkpoint["optimizer_states"] = []

    def _fill(self) -> tuple[Restored, dict[str, Any]]:
        state = {key: live for key, live in self.live().items() if key not in self._edited}
        base = BaseOnly(self._trainer.lightning_module)  # Lightning's own load cannot tell a wrong one.
        state = {"model": base, **state, "lightning": OWN_OR_FIRST, "data": PerRank(None)}
        try:
            restored = self._restore(state)
        except StateMismatch as mismatch:
            if not self._has_weights or state["model"] is base:
                raise
            state["model"] = base
            restored = self._restore(state)
            differences = str(mismatch).partition(": ")[2].rpartition(". ")[0]
            warn(f"loaded the weights as Lightning does, and the optimizers by position: {differences}")
        if restored is None:
            raise StepNotFound("the run was deleted while it was being restored. Start again.")
        return restored, state

    def _restore(self, state: dict[str, Any]) -> Restored | None:
        if not self._hooks_see_tensors or self._first is None:
            return self._read(state, self._resume.restore)
        # To name a step is to roll back to it, so that is only for one that the first stage fell back to.
        template = dict(state)
        with suppress(StateMismatch):
            if self._is_first(restored := self._read(state, self._resume.restore)):
                return restored
        state.update(template)
        named = replace(self._resume, step=self._first.step)
        return self._read(state, partial(named.restore, epoch=self._first.epoch))

    def _is_first(self, restored: Restored | None) -> bool:
        first = self._first
        return bool(restored and first and (restored.step, restored.epoch) == (first.step, first.epoch))

    def _read(self, state: dict[str, Any], stage: Callable[..., Restored | None]) -> Restored | None:
        trainer = self._trainer
        owners = [trainer.lightning_module, getattr(trainer, "datamodule", None), trainer.callbacks]
        wrapped = _StateWithOwners(state, owners)
        restored = stage(self._checkpointer, wrapped)
        state.update(wrapped)
        return restored

    def _call(self, *stages: Callable[[], None]) -> None:
        """Methods of Lightning's connector, which take the checkpoint from a field."""
        connector = self._trainer._checkpoint_connector
        with patch.object(connector, "_loaded_checkpoint", self._checkpoint), self._loading():
            for stage in stages:
                stage()

    def _loading(self) -> AbstractContextManager[Any]:
        filled_later = None if "model" in self._edited else self._trainer.lightning_module
        return lenient_loads(filled_later) if self._resume.is_lenient else nullcontext()


class _StateWithOwners(dict[str, Any]):
    """A state in which a restore also finds the dataclasses and enums that `owners` put in the checkpoint."""

    def __init__(self, state: Mapping[str, Any], owners: list[Any]) -> None:
        super().__init__(state)
        self._owners = owners


def _is_plain(value: Any) -> bool:
    if type(value) is dict:
        return _is_plain(list(value.items()))
    return all(map(_is_plain, value)) if type(value) in (list, tuple) else type(value) in SCALARS


def _owners_of_hyperparameters(trainer: Trainer) -> list[Any]:
    owners = (trainer.lightning_module, getattr(trainer, "datamodule", None))
    return [owner for owner in owners if owner is not None and owner.hparams]


def _freeze_flags(root: LightningModule) -> Iterator[tuple[str, Any, str]]:
    """What freezing sets and no `state_dict` holds: a name, the object and its field."""
    for name, module in root.named_modules():
        for key, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{name}.{key}", parameter, "requires_grad"
        if "track_running_stats" in vars(module):
            yield name, module, "track_running_stats"


def _pruned(root: LightningModule) -> Iterator[tuple[str, str]]:
    """The module and the name of each tensor that `torch.nn.utils.prune` masks."""
    for name, module in root.named_modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                yield name, hook._tensor_name


def _prune_again(root: LightningModule, pruned: list[list[str]]) -> None:
    """With masks of ones, for the restore to fill."""
    modules = dict(root.named_modules())
    for name, tensor in pruned:
        if name in modules and tensor in modules[name]._parameters:
            prune.identity(modules[name], tensor)
