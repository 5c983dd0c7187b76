"""A checkpoint manager for torchtitan that saves to the tiers, and resumes where it stopped.

It extends torchtitan's own manager, which still reads and writes everything in torchtitan's formats: an
initial load, a seed checkpoint and the last step's export.
"""

import copy
import inspect
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist

from mithril_ckpt.checkpointer import Checkpointer
from mithril_ckpt.errors import InvalidArgument, StepNotFound, warn
from mithril_ckpt.format import paths
from mithril_ckpt.integrations.framework_checks import Framework, own
from mithril_ckpt.integrations.loader_workers import LOADERS
from mithril_ckpt.integrations.resume_options import ResumeOptions
from mithril_ckpt.integrations.stopping import EXIT_STATUS, Stopper
from mithril_ckpt.integrations.torchtitan_state import JOB, MODEL, TRAIN_STATE, Read, TrainingState
from mithril_ckpt.loading import load_into
from mithril_ckpt.restore.restorer import Restored
from mithril_ckpt.save.handle import SaveHandle
from mithril_ckpt.state.markers import Replicated

__all__ = ["MithrilCheckpointManager"]

_TORCHTITAN = Framework(
    "torchtitan",
    tested=("0.3", "0.4"),
    uses={
        "torchtitan.components.checkpointer:CheckpointManager": """_create_checkpoint_id _find_load_step
            .folder _save_last_step _should_save .states""",
        "torchtitan.components.checkpointer:ModelWrapper": ".cached_state_dict .model",
        "torchtitan.tools.filesystem": "isfile join",
    },
)

try:
    from torchtitan.components.checkpointer import CheckpointManager
    from torchtitan.tools import filesystem, utils
except ModuleNotFoundError as error:
    if str(error.name).startswith("torchtitan."):  # A release from before these modules.
        _TORCHTITAN.check()
    raise

_RUN = "mithril"  # In `folder`, beside torchtitan's step-N.
_WRITTEN_LAST = (".metadata", "model.safetensors.index.json")  # In a DCP folder, and in a Hugging Face one.
_NOT_OPTIONS = {
    "root": "set the config's root",
    "keep": "set keep_latest_k",
    "overlap": "set async_mode='async_with_pinned_mem'",
    "keep_best": "torchtitan shows its manager no metrics",
    "process_group": "all of torchtitan's ranks save together",
}


class MithrilCheckpointManager(CheckpointManager):
    """Resumes from its run if that has a step, and otherwise starts as torchtitan's own manager would.

    On SIGTERM or SIGUSR1 to any rank it stores the step in progress and raises `SystemExit(143)`.
    After `load`, `.restored` is the `Restored` if a run of ours was read, and otherwise None.

    >>> config.checkpointer = MithrilCheckpointManager.Config(interval=10)  # In 0.3: config.checkpoint
    """

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):
        enable: bool = True
        """Whether to load and save at all."""

        async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = "async"
        """What a save waits for: every tier that is due, the copy to host memory, or not even that."""

        root: str | None = None
        """The run's path or URL. By default it is "mithril" in the checkpoint folder."""

        options: dict[str, Any] = field(default_factory=dict)
        """Keywords of mc.Checkpointer, such as local_dir and remote_every."""

        initial_load_step: int | str | None = None
        """A step or a pin's name, if initial_load_path is a Mithril run. By default its newest step."""

        healthy: bool = False
        """Whether a resume passes over steps that have NaN or infinity."""

        strict: bool = True
        """Whether a step must match the job. If not, what differs stays as built, with a warning."""

        cast: bool = False
        """Whether to convert floating-point tensors to the live dtypes."""

        hyperparameters: Literal["saved", "live"] = "saved"
        """Whose optimizer settings a resume goes on with: the step's, or this config's."""

    def __init__(self, config: Config, **parts: Any) -> None:
        self.restored: Restored | None = None
        self._config, self._opened = config, ExitStack()
        self._checkpointer: Checkpointer | None = None  # None unless it may save.
        self._stopper: Stopper | None = None  # From `load` on.
        self._copying: SaveHandle | None = None
        _TORCHTITAN.check(MithrilCheckpointManager)
        LOADERS.check()
        if "ft_manager" in parts:
            raise InvalidArgument("MithrilCheckpointManager does not support torchtitan's TorchFT trainer")
        stock = copy.copy(config)
        stock.async_mode, stock.keep_latest_k = "disabled", 0  # So it starts no thread and deletes nothing.
        super().__init__(stock, **parts)
        if not config.enable:
            return
        self._resume = ResumeOptions(None, config.healthy, config.strict, config.cast, config.hyperparameters)
        self._root = config.root or filesystem.join(self.folder, _RUN)
        self._state = TrainingState(self.states)
        _check(config, self.states)
        if not config.load_only:
            keep, overlap = config.keep_latest_k or None, config.async_mode == "async_with_pinned_mem"
            self._checkpointer = Checkpointer(self._root, keep=keep, overlap=overlap, **config.options)
            self._opened.push(self._checkpointer)

    def load(self, step: int = -1) -> bool:
        if not self._config.enable:
            return False
        if self._checkpointer and not self._stopper:
            # It lets go of the signals only after the Checkpointer has closed.
            earlier, self._stopper = self._opened.pop_all(), Stopper(self._checkpointer, _any_rank)
            self._opened.push(self._stopper)
            self._opened.push(earlier)
        with torch.no_grad():
            self.restored = resumed = self._resume_run(None if step == -1 else step)
            is_loaded = bool(resumed) or self._start(step)
        self.states[MODEL].cached_state_dict = {}  # It holds copies of fused weights, whole on every rank.
        if self._stopper:
            self._stopper.listen(resumed.step if resumed else 0)
        return is_loaded

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._checkpointer:
            return False
        if last_step and curr_step == 0:  # A seed checkpoint, which jobs in any layout start from.
            self._save_last_step(0)
            return True
        stopper = self._stopper if self._stopper and self._stopper.is_due(curr_step) else None
        if not (stopper or self._should_save(curr_step, last_step)):
            return False
        with self._state.to_save(is_last=last_step) as state:
            self._copying = self._checkpointer.save(curr_step, state, durable=last_step)
        if stopper:
            stopper.finish(curr_step)
            with self._opened:
                raise SystemExit(EXIT_STATUS)
        if last_step or self._config.async_mode == "disabled":
            self._copying.wait()
        if last_step:
            self._save_last_step(curr_step)
        return True

    def _maybe_wait_for_staging(self) -> None:
        """torchtitan calls this before each optimizer step, also where a CUDA graph bypasses our hook."""
        copying, self._copying = self._copying, None
        if copying:
            copying.wait_copied()

    def close(self) -> None:
        """torchtitan also calls this while it handles an error. Then the memory tier stays for a restart."""
        self._copying = None
        self._opened.__exit__(*sys.exc_info())

    def __del__(self) -> None:
        """Not `close`, which waits for other ranks. A Checkpointer that is dropped sees to itself."""

    @own
    def _resume_run(self, step: int | None) -> Restored | None:
        checkpointer, resume = self._checkpointer, replace(self._resume, step=step)
        if not checkpointer:
            return self._follow_run(step)
        found: dict[str, Any] = {JOB: Replicated(None)}
        try:
            newest = resume.look(checkpointer, found)
        except StepNotFound:
            if step is None or checkpointer.restore(found):
                raise
            return None  # The run is new, so `load_step` means a folder of torchtitan's.
        if not newest:
            return None
        read, job = partial(resume.restore, checkpointer), found[JOB].value
        restored = self._state.restore(read, job["layout"], self._config.exclude_from_loading)
        if restored and restored.step == newest.step:
            self._review_folder(restored.step, is_last=job["is_last"], is_newest=step is None)
        return restored

    @own
    def _review_folder(self, step: int, *, is_last: bool, is_newest: bool) -> None:
        """torchtitan's own, after a resume from `step`."""
        if is_last and _any_rank(not self._has_folder(step)):  # That job ended before its export did.
            self._save_last_step(step)
        if is_newest and dist.get_rank() == 0 and (theirs := self._find_load_step()) > step:
            later = self._create_checkpoint_id(theirs)
            warn(f"resumed from step {step} of {self._root}, and not from the later {later}")

    @own
    def _follow_run(self, step: int | None) -> Restored | None:
        """With `load_only`, another job may be writing the run."""
        try:
            found = self._look(self._root, step)
        except StepNotFound:
            if step is None or self._has_folder(step):
                return None
            raise
        return self._state.restore(*found, self._config.exclude_from_loading)

    @own
    def _start(self, step: int) -> bool:
        """In a new run. As in torchtitan, a step-N in `folder` outranks `initial_load_path`."""
        config, path = self._config, self._config.initial_load_path
        roots = [path, filesystem.join(path, _RUN)] if path and not config.initial_load_in_hf else []
        root = next((one for one in roots if filesystem.isfile(filesystem.join(one, paths.NODE))), None)
        if root is None and config.initial_load_step is not None:
            raise InvalidArgument(f"initial_load_step needs a Mithril run in initial_load_path, not {path!r}")
        if root is None or step != -1 or self._find_load_step() != -1:
            return bool(super().load(step))
        if config.initial_load_model_only:
            self.restored = self._state.restore_model(self._reader(root, config.initial_load_step))
        else:
            found = self._look(root, config.initial_load_step)
            self.restored = self._state.restore(*found, config.exclude_from_loading)
        return True

    @own
    def _look(self, root: str, step: int | str | None) -> tuple[Read, dict[str, int]]:
        """How to read one step without claiming its run, and the layout that saved it."""
        found: dict[str, Any] = {JOB: Replicated(None)}
        chosen = self._reader(root, step)(found, strict=True)
        return partial(self._reader(root, chosen.step), epoch=chosen.epoch), found[JOB].value["layout"]

    @own
    def _reader(self, root: str, step: int | str | None) -> "partial[Restored]":
        config = self._config
        shared = {key: config.options[key] for key in config.options.keys() & {"storage_options", "timeout"}}
        return partial(load_into, root=root, step=step, strict=config.strict, cast=config.cast, **shared)

    @own
    def _has_folder(self, step: int) -> bool:
        """Whether torchtitan has finished writing its step-N."""
        folder = self._create_checkpoint_id(step)
        return any(filesystem.isfile(filesystem.join(folder, name)) for name in _WRITTEN_LAST)


def _check(config: MithrilCheckpointManager.Config, states: dict[str, Any]) -> None:
    """Also what only a restart would use."""
    known = inspect.signature(Checkpointer).parameters
    for name in config.options:
        if name in _NOT_OPTIONS or name not in known:
            why = _NOT_OPTIONS.get(name, "mc.Checkpointer has no such keyword")
            raise InvalidArgument(f"options cannot have {name!r}: {why}")
    if getattr(config, "purge_exempt", None) is not None:
        raise InvalidArgument("purge_exempt is not supported. Use options={'keep_every': N}, or pin steps.")
    if unknown := [key for key in config.exclude_from_loading if key not in states]:
        raise InvalidArgument(f"exclude_from_loading names {unknown}, but the trainer has {list(states)}")
    if TRAIN_STATE in config.exclude_from_loading and not config.load_only:
        raise InvalidArgument(
            f"exclude_from_loading cannot have {TRAIN_STATE!r}: a restart would count from step 1 again, and "
            "a run's steps must increase. To start anew from its weights, use initial_load_path."
        )
    if config.load_only and (config.healthy or config.hyperparameters != "saved"):
        raise InvalidArgument("load_only supports neither healthy=True nor hyperparameters='live'")
    if dist.get_backend() == "fake":
        raise InvalidArgument("a fake backend has no other ranks to save with. Turn checkpoints off for it.")


def _any_rank(value: bool) -> bool:
    flag = torch.tensor(int(value), device=utils.device_type)
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag)
