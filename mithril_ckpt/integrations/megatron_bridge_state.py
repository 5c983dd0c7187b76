"""Builds Megatron-Bridge's state dict for a save, and gives a saved one to Bridge's own loader.

The dict is the one that Bridge would save. What Bridge keeps in files beside it is under two more keys:

    bridge        The train state, the run's configuration, and what a load must know of the save
    dataloader    The state of a loader that has `save_state`, as Energon's has
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from megatron.bridge.training import checkpointing
from megatron.bridge.training.gtp import get_data_distribution_group
from megatron.bridge.training.state import TrainState
from megatron.bridge.training.utils.pg_utils import get_pg_collection
from megatron.bridge.utils import safe_pickle
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.rerun_state_machine import RerunMode, RerunState, get_rerun_state_machine
from megatron.core.utils import unwrap_model
from modelopt.torch.opt import ModeloptStateManager

from mithril_ckpt.errors import StateMismatch, warn
from mithril_ckpt.integrations.megatron import Loaded
from mithril_ckpt.state.codecs import register_codec

torch.serialization.add_safe_globals([RerunMode, RerunState])


def awaits_rerun() -> bool:
    """Whether the step in progress gave a suspect result, and is to be run again after a restart."""
    return bool(get_rerun_state_machine().state != RerunState.NOT_RUNNING_YET)


class StateBuilder:
    """Owns the text of the run's configuration, which is slow to write and does not change."""

    def __init__(self) -> None:
        self._run_config: str | None = None

    def build(self, ctx: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The sharded state dict of a `CheckpointSaveContext`, and its content metadata."""
        config, model = ctx.state.cfg, unwrap_model(ctx.model)
        groups = ctx.pg_collection or get_pg_collection(model)
        if self._run_config is None:
            self._run_config = "" if dist.get_rank() else _as_yaml(config)
            _warn_of_what_is_left_out(model, ctx.train_data_iterator)
        is_distributed = checkpointing._uses_distributed_optimizer(config.optimizer, ctx.optimizer)
        metadata = checkpointing._build_sharded_state_dict_metadata(is_distributed, config.checkpoint)
        with_group = metadata | {"dp_cp_group": checkpointing._checkpoint_dp_cp_group(groups)}
        state = checkpointing.generate_state_dict(
            config.checkpoint,
            model,
            ctx.optimizer,
            ctx.opt_param_scheduler,
            # Each rank saves its own generators in any case, so none need gather the others'.
            checkpointing.get_rng_state(False, pg_collection=groups),
            iteration=ctx.state.train_state.step,
            optim_sd_kwargs={"metadata": with_group},
            model_sd_kwargs={"metadata": with_group},
            rerun_state=get_rerun_state_machine().state_dict(ctx.train_data_iterator, "torch_dist"),
            pg_collection=groups,
        )
        sizes = checkpointing._get_model_glu_interleave_sizes(model, config)
        for key in filter(checkpointing._is_model_section, list(state)):
            state[key] = checkpointing._process_state_dict_for_model_glu_interleaving(
                state[key], *sizes, interleave=False
            )
        if config.peft is not None:
            state = checkpointing.apply_peft_adapter_filter_to_state_dict(state, config.peft)
        flops = torch.tensor(ctx.num_floating_point_operations_so_far, dtype=torch.float64)
        state["bridge"] = {
            "train_state": ctx.state.train_state.state_dict() | {"floating_point_operations_so_far": flops},
            "run_config": self._run_config,
            "layout": _layout(groups),
            "has_optimizer": config.checkpoint.save_optim,
            "has_rng": config.checkpoint.save_rng,
            "loaders": _add_loader(state, ctx.train_data_iterator, config, groups),
        }
        return state, metadata


class SavedStep:
    """A step whose common state has been read. `load` fills a sharded state dict from it."""

    def __init__(self, root: str, common: Loaded, load: Callable[[dict[str, Any]], Loaded | None]) -> None:
        self._name = f"{root}/step-{common.restored.step}"
        if "bridge" not in common:
            raise StateMismatch(f"{root} was not saved by MithrilCheckpointManager, so Bridge cannot load it")
        self._common, self._notes, self._load = common, common["bridge"], load
        self._loader_state: Any = None
        self.restored = common.restored

    def in_place_of_files(self, config: Any, model: Any) -> AbstractContextManager[Any]:
        """Inside this, what Bridge's loader reads from a checkpoint's folder comes from this step."""
        groups, notes = get_pg_collection(unwrap_model(model)), self._notes
        common, saved, live = dict(self._common), notes["layout"], _layout(groups)
        resumes = not config.checkpoint.finetune
        if saved != live:
            rerun = common.pop("rerun_state_machine", None)
            if resumes and notes["has_rng"] and config.checkpoint.load_rng:
                warn(f"the step was saved with {saved} and this job has {live}, so the generators start anew")
            if resumes and get_rerun_state_machine().validate_state_dict(rerun):
                warn("the step's request to be run again is left out, since the layout has changed")
        loader = self._wanted_loader(config, groups, saved == live) if resumes else {}
        run_config = {
            "model": {"tensor_model_parallel_size": saved["tp"], "pipeline_model_parallel_size": saved["pp"]},
            "checkpoint": {
                "save_optim": notes["has_optimizer"],
                "save_rng": notes["has_rng"] and saved == live,
            },
        }
        train_state = TrainState()
        train_state.load_state_dict(notes["train_state"])

        def read(*_: Any, sharded_state_dict: dict[str, Any] | None = None, **__: Any) -> tuple[Any, ...]:
            state = common
            if sharded_state_dict is not None:
                loaded = self._load(sharded_state_dict | loader)
                assert loaded is not None
                state, self.restored = loaded, loaded.restored
                self._loader_state = state.pop("dataloader", None)
            return state, self._name, False, checkpointing.CheckpointType.GLOBAL

        return patch.multiple(
            checkpointing,
            _load_base_checkpoint=read,
            file_exists=lambda path: path.endswith(("run_config.yaml", "train_state.pt")),
            read_run_config=lambda _: run_config,
            read_train_state=lambda _: train_state,
        )

    def restore_loader(self, iterator: Any) -> None:
        """Bridge builds its loaders after the load."""
        state, self._loader_state = self._loader_state, None
        if hasattr(loader := getattr(iterator, "iterable", None), "restore_state"):
            if state is not None:
                loader.restore_state(state)  # type: ignore[union-attr]
            elif not self._notes["loaders"]:
                warn("the step has no state for the data loader, which starts from its beginning")

    def _wanted_loader(self, config: Any, groups: Any, is_same_layout: bool) -> dict[str, Any]:
        if not (saved := self._notes["loaders"]) or getattr(config.dataset, "dataloader_load", None) == "":
            return {}
        streams = get_data_distribution_group(groups, config.model)
        if saved["count"] != streams.size() and not saved["are_alike"]:
            raise StateMismatch(
                f"the loaders were saved with a data-parallel size of {saved['count']}, and this job has "
                f"{streams.size()}. To start the data from its beginning, set dataset.dataloader_load=''."
            )
        _register_energon_classes()
        stream = streams.rank() if saved["count"] == streams.size() else 0
        return {
            "dataloader": _loader_object(None, saved["count"], stream, is_same_layout and _follows(groups))
        }


def _layout(groups: Any) -> dict[str, int]:
    return {
        "tp": groups.tp.size(),
        "pp": groups.pp.size(),
        "cp": groups.cp.size(),
        "ranks": dist.get_world_size(),
    }


def _as_yaml(config: Any) -> str:
    with NamedTemporaryFile(suffix=".yaml") as file:
        config.to_yaml(file.name)
        return Path(file.name).read_text()


def _warn_of_what_is_left_out(model: list[Any], iterator: Any) -> None:
    if ModeloptStateManager.is_converted(model[0]):
        warn(
            "ModelOpt's record of how it changed the model is not saved. The script must make those changes."
        )
    if isinstance(iterator, list) and any(_has_state(member) for member in iterator):
        warn("with a virtual pipeline, as in Bridge's own checkpoints, the data loaders' state is not saved")


def _has_state(iterator: Any) -> bool:
    return hasattr(getattr(iterator, "iterable", None), "save_state")


def _add_loader(state: dict[str, Any], iterator: Any, config: Any, groups: Any) -> dict[str, Any] | None:
    """Returns what a load must know of the loaders. That is read from rank 0, which always has one."""
    is_saved = _has_state(iterator) and getattr(config.dataset, "dataloader_save", None) != ""
    streams = get_data_distribution_group(groups, config.model)
    if is_saved and "megatron.energon" in sys.modules:
        _register_energon_classes()
    data = iterator.iterable.save_state() if is_saved else None
    state["dataloader"] = _loader_object(data, streams.size(), streams.rank(), _follows(groups))
    if not is_saved:
        return None
    are_alike = getattr(iterator.iterable, "is_save_state_rank_independent", False) is True
    return {"count": streams.size(), "are_alike": are_alike}


def _follows(groups: Any) -> bool:
    """Whether a lower rank reads the same data."""
    return any(group.rank() for group in (groups.tp, groups.pp, groups.cp))


def _loader_object(data: Any, count: int, stream: int, follows: bool) -> Any:
    """In the layout that saved, each rank reads its own. In another, all read that of the stream's first."""
    return ShardedObject("dataloader_follower" if follows else "dataloader", data, (count,), (stream,))


def _register_energon_classes() -> None:
    """Those that Bridge allows in a loader's state. Nothing is imported by a name in a checkpoint."""
    for module, names in safe_pickle._ENERGON_SAFE_STATE_GLOBALS.items():
        with suppress(ImportError):
            for kind in (getattr(import_module(module), name) for name in names):
                if issubclass(kind, dict):
                    register_codec(kind, dict, kind)
                else:
                    torch.serialization.add_safe_globals([kind])
