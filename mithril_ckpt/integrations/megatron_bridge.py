"""A checkpoint manager for Megatron-Bridge.

Bridge asks its manager to load only after it has found a tracker file, and it reads a PEFT run's base and the
data loader's state by itself. A step in memory has no file. So from the manager's construction until training
starts, three of Bridge's functions are wrapped to know of Mithril's runs. Other paths go to Bridge's own.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any, TypeGuard
from unittest.mock import patch

from megatron.bridge.training import checkpointing, fault_tolerance, setup
from megatron.bridge.training.callbacks import CallbackContext, should_fire
from megatron.core.utils import unwrap_model
from megatron.training.config.instantiate_utils import target_allowlist

from mithril_ckpt.checkpointer import Checkpointer, world_of
from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.integrations import megatron
from mithril_ckpt.integrations import megatron_bridge_config as configs
from mithril_ckpt.integrations.framework_checks import Framework
from mithril_ckpt.integrations.megatron_bridge_state import SavedStep, StateBuilder, awaits_rerun
from mithril_ckpt.options import flag
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.storage.locations import canonical
from mithril_ckpt.tiers.root import Root

__all__ = ["MithrilCheckpointManager", "use_mithril"]

_BRIDGE = Framework(
    "megatron.bridge",
    tested=("0.8", "0.8"),
    uses={
        "megatron.bridge.training.checkpointing": (
            "_build_sharded_state_dict_metadata _checkpoint_dp_cp_group _get_model_glu_interleave_sizes "
            "_is_model_section _load_base_checkpoint _load_checkpoint_from_path "
            "_process_state_dict_for_model_glu_interleaving _uses_distributed_optimizer checkpoint_exists "
            "apply_peft_adapter_filter_to_state_dict file_exists generate_state_dict get_rng_state "
            "load_checkpoint read_run_config read_train_state _resolve_checkpoint_iteration"
        ),
        "megatron.bridge.training.setup": (
            "_load_checkpoint_from_path checkpoint_exists maybe_load_dataloader_state"
        ),
        "megatron.bridge.utils.safe_pickle": "_ENERGON_SAFE_STATE_GLOBALS",
    },
)
_MANAGER = f"{__name__}.MithrilCheckpointManager"
target_allowlist.add_exact(_MANAGER)  # Bridge builds only the classes that it has been told of.

# Bridge does not tell a manager that training has failed, so the process's next one lets go for it.
_last_manager = ExitStack()


@dataclass(frozen=True)
class _Settings:
    healthy: bool = False
    cast: bool = False
    options: dict[str, Any] = field(default_factory=dict, repr=False)


def use_mithril(config: Any, *, healthy: bool = False, cast: bool = False, **options: Any) -> None:
    """Makes Bridge's `pretrain` and `finetune` save and load through Mithril. `checkpoint.save` is the root.

    >>> use_mithril(config, local_dir="/nvme/ckpt", remote_every=500)
    >>> pretrain(config, forward_step)

    Args:
        config: Bridge's `ConfigContainer`, or its `checkpoint`.
        healthy, cast: As for `Checkpointer.restore`.
        options: For the `Checkpointer`. They take the place of those that follow from `config.checkpoint`.
    """
    _BRIDGE.check()
    checkpoint = getattr(config, "checkpoint", config)
    if not isinstance(checkpoint, checkpointing.CheckpointConfig):
        raise InvalidArgument(f"config must be Bridge's ConfigContainer, not a {type(config).__name__}")
    configs.check_options(options)
    checkpoint.custom_manager_class = _MANAGER
    # No field, so that credentials among the options stay out of the configuration that Bridge logs.
    checkpoint._mithril = _Settings(flag(healthy, "healthy"), flag(cast, "cast"), options)


class MithrilCheckpointManager:
    """For `CheckpointConfig.custom_manager_class`. Bridge builds one on each rank, and closes it.

    Attributes:
        checkpointer: That of `checkpoint.save`, or None without one.
        restored: The step of a Mithril run that was loaded last, or None.
    """

    def __init__(self, checkpoint_config: Any) -> None:
        _BRIDGE.check()
        configs.check_checkpoint(checkpoint_config)
        _last_manager.close()
        self._config = config = checkpoint_config
        # Bridge turns this on as it loads pretrained weights, and a restart in this process must resume.
        _last_manager.callback(setattr, config, "finetune", config.finetune)
        self._settings = getattr(config, "_mithril", _Settings())
        self._builder = StateBuilder()
        self._loaded: SavedStep | None = None
        self._handle: SaveHandle | None = None
        self._iteration: int | None = None  # What the run's newest step holds.
        self._is_checked = False
        self.checkpointing_context: dict[str, Any] = {}  # Bridge's, for when it loads its own files.
        self.restored: Restored | None = None
        self.checkpointer: Checkpointer | None = None
        self._resume_from: SavedStep | None = None
        if config.save:
            self.checkpointer = Checkpointer(
                config.save, **configs.options_for(config, self._settings.options)
            )
            _last_manager.callback(self.checkpointer.__exit__, Exception, Exception(), None)
            self._resume_from = self._own_step(self.checkpointer)
        self._hooks = _last_manager.enter_context(ExitStack())
        self._wrap(setup, "maybe_load_dataloader_state", self._load_loader)
        for module in (setup, checkpointing):
            self._wrap(module, "checkpoint_exists", self._exists)
            self._wrap(module, "_load_checkpoint_from_path", self._load_path)

    def save(self, ctx: Any, callback_manager: Any = None) -> None:
        """Returns once the step is in memory."""
        self._check(ctx.state)
        if self.checkpointer is None:
            raise InvalidArgument("checkpoint.save is not set, so there is no run to save to")
        iteration = ctx.state.train_state.step
        if iteration == self._iteration and not awaits_rerun():
            return  # Bridge saves again as it exits, and `close` stores the newest step in any case.
        fault_tolerance.on_checkpointing_start(ctx.state)
        step = max(iteration, world_of(self.checkpointer).last_step + 1)
        if step != iteration and awaits_rerun():
            warn(f"step {iteration} is saved already, so the request to run it again is saved as step {step}")
        state, metadata = self._builder.build(ctx)
        self._handle = megatron.save(
            self.checkpointer, step, state, optimizer=ctx.optimizer, content_metadata=metadata
        )
        self._iteration = iteration
        if should_fire(callback_manager, "on_checkpoint_save"):
            context = CallbackContext(
                state=ctx.state,
                model=unwrap_model(ctx.model),
                user_state=callback_manager.user_state,
                optimizer=ctx.optimizer,
            )
            callback_manager.fire("on_checkpoint_save", context)
        fault_tolerance.on_checkpointing_end(global_state=ctx.state, is_async_finalization=False)

    def load(self, ctx: Any) -> tuple[int, int]:
        """The iteration and the FLOPs so far. Bridge chooses between `load` and `pretrained_checkpoint`."""
        self._check(ctx.state)
        iteration, flops = checkpointing.load_checkpoint(
            ctx.state,
            ctx.model,
            ctx.optimizer,
            ctx.opt_param_scheduler,
            strict=ctx.strict,
            checkpointing_context=self.checkpointing_context,
            skip_load_to_model_and_opt=ctx.skip_load_to_model_and_opt,
            pg_collection=ctx.pg_collection,
        )
        if self._resume_from:
            self._iteration = iteration
        return iteration, flops

    def finalize_async_saves(self, state: Any, blocking: bool = False, terminate: bool = False) -> None:
        """Bridge calls this before every step. With `terminate`, the newest step goes to every tier."""
        self._hooks.close()
        self._check(state)
        if terminate and self.checkpointer:
            self.checkpointer.close()
            self._handle = None
        elif blocking and self._handle:
            self._handle.wait()
        checkpointing.maybe_finalize_async_save(state, self._config, blocking, terminate)  # Ends its worker.

    def _check(self, state: Any) -> None:
        """A manager is built from `config.checkpoint` alone, and sees the rest only before the first step."""
        if not self._is_checked:
            configs.check_run(state.cfg)
            self._is_checked = True

    def _own_step(self, ckpt: Checkpointer) -> SavedStep | None:
        """The step of `save` to go on from. That folder may also hold Bridge's own checkpoints."""
        config, healthy = self._config, self._settings.healthy
        resumes, theirs = self._is_own(config.load), -1
        if resumes and checkpointing.checkpoint_exists(config.load):
            try:
                theirs, _ = checkpointing._resolve_checkpoint_iteration(config.load, config.ckpt_step)
            except FileNotFoundError:
                theirs = -1  # `ckpt_step` is none of them.
        step = config.ckpt_step if resumes and theirs < 0 else None
        common = megatron.load_common(ckpt, step, healthy=healthy)
        if common is None or theirs > common.restored.step:
            return None
        if not resumes:
            raise _would_start_over(config, f"load={config.load!r}")
        if config.ckpt_step != step:
            raise _would_start_over(config, f"ckpt_step={config.ckpt_step}, which is one of Bridge's own,")
        return SavedStep(config.save, common, partial(megatron.load, ckpt, **self._leniency()))

    def _other_step(self, root: str, step: int | None) -> SavedStep:
        options = self._leniency()
        options["storage_options"] = self._settings.options.get("storage_options")
        common = megatron.load_into({}, root, step, **options)
        options |= {"step": common.restored.step, "epoch": common.restored.epoch}
        return SavedStep(root, common, partial(megatron.load_into, root=root, **options))

    def _leniency(self) -> dict[str, Any]:
        """Pretrained weights are always cast: a PEFT run loads its base before the model has its dtype."""
        return {
            "strict": configs.is_strict(self._config),
            "cast": self._settings.cast or self._config.finetune,
        }

    def _is_own(self, path: str | None) -> bool:
        root = self._config.save
        return bool(root) and _may_be_run(path) and canonical(path) == canonical(root)

    def _is_run(self, path: str | None) -> bool:
        if self._is_own(path):
            return self._resume_from is not None
        storage_options = self._settings.options.get("storage_options")
        return _may_be_run(path) and bool(Root.at(path, storage_options).epochs())

    def _wrap(self, module: Any, name: str, ours: Callable[..., Any]) -> None:
        self._hooks.enter_context(patch.object(module, name, partial(ours, getattr(module, name))))

    def _exists(self, theirs: Callable[..., bool], path: str | None) -> bool:
        return theirs(path) or self._is_run(path)

    def _load_path(self, theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = signature(theirs).bind(*args, **kwargs).arguments
        path, config, self._loaded = given["load_dir"], self._config, None
        if not self._is_run(path):
            with patch.object(config, "non_persistent_ckpt_type", None):  # Or it looks for its local manager.
                return theirs(*args, **kwargs)
        self._check(given["state"])
        if not self._is_own(path):
            self._loaded = self._other_step(path, None if given.get("ignore_ckpt_step") else config.ckpt_step)
        elif config.finetune:
            raise _would_start_over(config, "finetune=True")
        else:
            self._loaded = self._resume_from
        assert self._loaded is not None
        with self._loaded.in_place_of_files(given["state"].cfg, given["model"]):
            result = theirs(*args, **kwargs)
        self.restored = self._loaded.restored
        return result

    def _load_loader(self, theirs: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        if self._loaded:
            self._loaded.restore_loader(iterator)
        else:
            theirs(iterator, *args, **kwargs)


def _may_be_run(path: str | None) -> TypeGuard[str]:
    """Only Bridge can read the URLs of NVIDIA's storage client."""
    return bool(path) and not str(path).startswith("msc://")


def _would_start_over(config: Any, cause: str) -> InvalidArgument:
    return InvalidArgument(
        f"checkpoint.save, {config.save}, already holds a run, and with {cause} training would not go on "
        "from it. To go on, set checkpoint.load to that path, without finetune. Or choose a new path to save."
    )
