"""An Accelerator's models, optimizers, schedulers, scaler and registered objects, as a state."""

import gc
from collections.abc import Iterable
from typing import Any

from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from mithril_ckpt.errors import InvalidArgument, warn
from mithril_ckpt.integrations import deepspeed
from mithril_ckpt.integrations.frozen_base_option import FrozenBaseOption, as_declared, refuse_under_zero_3
from mithril_ckpt.state.deepspeed_engine import is_engine, is_partitioned

_REFUSED = {"FSDP": "FSDP1", "MEGATRON_LM": "Accelerate's Megatron-LM plugin", "XLA": "XLA"}
_LISTS = {
    "_models": "a model",
    "_optimizers": "an optimizer",
    "_schedulers": "a scheduler",
    "_custom_objects": "an object of register_for_checkpointing",
}


class PreparedObjects:
    """`state` has the first of each kind under `model`, `optim`, `sched` or `custom`, then `model_1`."""

    def __init__(self, accelerator: Any, frozen_base: FrozenBaseOption) -> None:
        if (refused := _REFUSED.get(accelerator.distributed_type.name)) and not accelerator.is_fsdp2:
            raise InvalidArgument(f"MithrilCheckpoint cannot save {refused}. Use DDP, FSDP2 or DeepSpeed.")
        if not accelerator._models:
            raise InvalidArgument("the Accelerator has no model. Make MithrilCheckpoint after prepare().")
        for engine in filter(is_engine, accelerator._models):
            deepspeed.check(engine)
            if is_partitioned(engine):
                refuse_under_zero_3(frozen_base)
        if accelerator._save_model_state_pre_hook:
            warn(
                "MithrilCheckpoint does not call the hooks of register_save_state_pre_hook. It saves the "
                "whole models; put whatever else the hooks write in extra_state."
            )
        self._accelerator = accelerator
        self._counts = {name: len(getattr(accelerator, name)) for name in _LISTS}
        # A DeepSpeed engine is saved with the optimizer and the scheduler that it steps.
        optimizers = [
            one for one in accelerator._optimizers if not isinstance(one, DeepSpeedOptimizerWrapper)
        ]
        schedulers = [
            one for one in accelerator._schedulers if not isinstance(one, DeepSpeedSchedulerWrapper)
        ]
        # Accelerate's own guide registers a scheduler that is prepared too.
        prepared = [*accelerator._schedulers, *(one.scheduler for one in accelerator._schedulers)]
        custom = [one for one in accelerator._custom_objects if all(one is not other for other in prepared)]
        self.state: dict[str, Any] = {
            **_numbered("model", (as_declared(model, frozen_base) for model in _models(accelerator))),
            **_numbered("optim", optimizers),
            **_numbered("sched", schedulers),
            **_numbered("scaler", [accelerator.scaler] if accelerator.scaler else []),
            **_numbered("custom", custom),
        }

    def check_unchanged(self) -> None:
        for name, what in _LISTS.items():
            if len(getattr(self._accelerator, name)) != self._counts[name]:
                raise InvalidArgument(
                    f"the Accelerator has gained or lost {what} since MithrilCheckpoint was made, so a "
                    "resume would miss it. Make MithrilCheckpoint after the last prepare()."
                )


def _numbered(key: str, values: Iterable[Any]) -> dict[str, Any]:
    return {f"{key}_{at}" if at else key: value for at, value in enumerate(values)}


def _models(accelerator: Any) -> list[Module]:
    """In their DDP wrappers, which are what says that the parameters are equal on all ranks.

    The Accelerator keeps only the module inside, and that does not know its wrapper.
    """
    wrappers: dict[Module | None, Module] = {}
    if accelerator.distributed_type.name.startswith("MULTI_"):
        found = (one for one in gc.get_objects() if type(one) is DistributedDataParallel)
        wrappers = {getattr(one, "module", None): one for one in found}
        if not wrappers and not accelerator.parallelism_config:
            warn(
                "MithrilCheckpoint finds no DDP wrapper, so each rank stores all of the model. Keep the "
                "model that prepare() returned, and call gc.freeze() only afterwards."
            )
    return list(dict.fromkeys(wrappers.get(model, model) for model in accelerator._models))
