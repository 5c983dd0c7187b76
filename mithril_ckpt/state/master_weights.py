"""Finds the tensors that an optimizer steps and nothing else in the state holds, such as master weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from mithril_ckpt.state.meshes import has_empty_shards
from mithril_ckpt.state.optimizers import parameters_in
from mithril_ckpt.state.tensors import PLAIN, is_dtensor

OTHER_PARAMS = "other_params"  # Their key in the optimizer's saved state.


def unheld(parameters: dict[Any, Any], held: Sequence[Any]) -> dict[Any, Any]:
    """Those of `parameters` that are not among `held`, nor share their memory as a `state_dict`'s do."""
    if _are_all_held(list(parameters.values()), held):
        return {}
    ids, memory = set(map(id, held)), set(map(_memory_of, held))
    return {
        name: parameter
        for name, parameter in parameters.items()
        if id(parameter) not in ids and ((own := _memory_of(parameter)) not in memory or not (own and own[0]))
    }


def frozen(optimizers: Sequence[Optimizer]) -> set[int]:
    """The ids of the parameters that are listed but not stepped, as LoRA's base weights often are.

    An optimizer that has only such parameters is given gradients by hand, so those count as stepped.
    """
    found: set[int] = set()
    for optimizer in optimizers:
        parameters = parameters_in([optimizer])
        fixed = [one for one in parameters if isinstance(one, torch.nn.Parameter) and not one.requires_grad]
        if len(fixed) < len(parameters):
            found.update(id(one) for one in fixed if not getattr(optimizer, "state", {}).get(one))
    return found


def _are_all_held(parameters: list[Any], held: Sequence[Any]) -> bool:
    """The usual case, settled in C loops. False also where that cannot tell."""
    if not parameters or not {*map(type, held), *map(type, parameters)} <= PLAIN:
        return not parameters
    try:
        by_address = dict(zip(map(torch.Tensor.data_ptr, held), held, strict=True))
        by_address.pop(0, None)
        twins = map(by_address.__getitem__, map(torch.Tensor.data_ptr, parameters))
        return list(map(torch.Tensor.numel, twins)) == list(map(torch.Tensor.numel, parameters))
    except (KeyError, RuntimeError):  # The second is a sparse one's.
        return False


def _memory_of(tensor: Any) -> tuple[int, int] | None:
    if is_dtensor(tensor):
        # A rank with an empty shard cannot compare addresses, and all ranks must come to one answer.
        return None if has_empty_shards(tensor._spec) else _memory_of(tensor._local_tensor)
    try:
        return tensor.data_ptr(), tensor.numel()
    except (RuntimeError, ValueError):  # Sparse, or lazy.
        return None
