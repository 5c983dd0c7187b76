"""Optimizers: finding the real ones inside wrappers, and their parameters' names and holders."""

import sys
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer

from mithril_ckpt.format.tree import Path
from mithril_ckpt.state.meshes import has_empty_shards
from mithril_ckpt.state.tensors import PLAIN, is_dtensor, numbers_in

Name = str | int
NAME_KEYS = ("params", "param_names")  # All else in a parameter group is a setting.
OTHER_PARAMS = "other_params"  # The key in an optimizer's saved state for what `unheld` finds.
learns = attrgetter("requires_grad")


def unwrap(value: Any) -> list[Optimizer]:
    """The optimizers that do the stepping; none if `value` is no optimizer.

    Accelerate and Lightning keep one in `.optimizer`, torchtitan several in `.optimizers`. A scheduler
    has an `.optimizer` too, but no `zero_grad`.
    """
    if not all(hasattr(type(value), name) for name in ("zero_grad", "step", "state_dict")):
        return []
    for name in ("optimizer", "_optimizer", "optimizers"):
        if (held := getattr(value, "__dict__", {}).get(name)) is None:
            continue
        held = held if isinstance(held, list | tuple) else [held]
        if found := [real for one in held if one is not value for real in unwrap(one)]:
            return found
    return [value] if isinstance(value, Optimizer) else []


def held_by(value: Any) -> list[Optimizer]:
    """The optimizers that an object is, or has as its attributes."""
    attributes = getattr(value, "__dict__", {}).values()
    return unwrap(value) or [real for one in attributes if isinstance(one, Optimizer) for real in unwrap(one)]


def has_groups(state: Any, depth: int = 3) -> bool:
    """Whether an optimizer's state is in there. A scheduler holds an optimizer, but does not save it."""
    if isinstance(state, dict) and "param_groups" in state:
        return True
    members = state.values() if isinstance(state, dict) else state if isinstance(state, list | tuple) else ()
    inside = (one for one in members if isinstance(one, dict | list | tuple))
    return depth > 0 and any(has_groups(one, depth - 1) for one in inside)


def parts_of(value: Any) -> list[Any] | None:
    """The parts of an optimizer that has only this rank's share of the state, and so counts as `Merged`.

    That is ZeRO, or a pipeline rank's wrapper with `.optimizers`. Their own `state_dict` is never called:
    ZeRO's needs a collective first, and torchtitan's takes a dummy step.
    """
    held = getattr(value, "__dict__", {}).get("optimizers")
    if isinstance(held, list | tuple) and held and all(map(unwrap, held)):
        return list(held)
    reals = unwrap(value)
    return reals if len(reals) == 1 and _is_zero(reals[0]) else None


def all_parts(values: Sequence[Any]) -> list[Any]:
    return [part for value in values for part in parts_of(value) or [value]]


def own_counters(container: Any) -> list[str]:
    """What a wrapper with `.optimizers` might have put in its `state_dict`, beside theirs."""
    return numbers_in(container) if "optimizers" in vars(container) else []


def lets_ranks_drift(optimizer: Any) -> bool:
    return type(optimizer).__name__ == "PostLocalSGDOptimizer"


def share_of(part: Any) -> Any:
    """The optimizer with this rank's state: the one inside ZeRO, or else `part` itself."""
    if not _is_zero(part):
        return part
    copy_settings(part, part.optim)  # A scheduler writes to the outer one. Its next step would do this too.
    return part.optim


def copy_settings(source: Optimizer, target: Optimizer) -> None:
    for given, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update((key, value) for key, value in given.items() if key not in NAME_KEYS)


def _is_zero(value: Any) -> bool:
    # With `overlap_with_ddp` it holds a functional optimizer, which has no state_dict.
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    is_zero = module is not None and isinstance(value, module.ZeroRedundancyOptimizer)
    return is_zero and isinstance(getattr(value, "optim", None), Optimizer)


def is_standard(state: Any, parameters: int) -> bool:
    """Whether a `state_dict` has torch's form, which lists every parameter by a number."""
    try:
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        lists_all = len(numbers) == parameters and {*map(type, numbers)} <= {int}
        return isinstance(state["state"], dict) and lists_all
    except (KeyError, TypeError):
        return False


def parameters_in(optimizers: Sequence[Optimizer]) -> list[Any]:
    return [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]


def name_parameters(ids: list[int], modules: list[tuple[Path, dict[int, str]]]) -> list[Name]:
    """The canonical names in the module that has all the parameters.

    When there is no such module, a name starts with its module's path, and a parameter that is in no
    module of the state goes by its position, as in `Optimizer.state_dict`.
    """
    for _, names in modules:
        if all(map(names.__contains__, ids)):
            return list(map(names.__getitem__, ids))
    found: dict[int, str] = {}
    for path, names in reversed(modules):
        prefix = "".join(f"{part[0] if isinstance(part, tuple) else part}." for part in path)
        found.update((one, prefix + name) for one, name in names.items())
    named: list[Name] = [found.get(one, position) for position, one in enumerate(ids)]
    return named if len(set(named)) == len(named) else list(range(len(ids)))


def unheld(parameters: dict[Any, Any], held: Sequence[Any]) -> dict[Any, Any]:
    """Those of `parameters` that nothing in `held` is or shares memory with, such as master weights."""
    if _are_all_held(list(parameters.values()), held):
        return {}
    ids, memory = set(map(id, held)), set(map(memory_of, held))
    return {
        name: parameter
        for name, parameter in parameters.items()
        if id(parameter) not in ids and ((own := memory_of(parameter)) not in memory or not (own and own[0]))
    }


def frozen(optimizers: Sequence[Optimizer]) -> set[int]:
    """The ids of the parameters that are listed but not stepped, as LoRA's base weights often are.

    An optimizer that has only such parameters is given gradients by hand, so those count as stepped.
    """
    found: set[int] = set()
    for optimizer in optimizers:
        parameters = parameters_in([optimizer])
        fixed = [one for one in parameters if isinstance(one, torch.nn.Parameter) and not one.requires_grad]
        if 0 < len(fixed) < len(parameters):
            found |= set(map(id, fixed)) - with_state([optimizer])
    return found


def with_state(optimizers: Sequence[Optimizer]) -> set[int]:
    """The ids of the parameters that they keep something for."""
    states = chain.from_iterable(getattr(optimizer, "state", {}).items() for optimizer in optimizers)
    return {id(parameter) for parameter, state in states if isinstance(state, torch.Tensor) or state}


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


def memory_of(tensor: Any) -> tuple[int, int] | None:
    if is_dtensor(tensor):
        # A rank with an empty shard cannot compare addresses, and all ranks must come to one answer.
        return None if has_empty_shards(tensor._spec) else memory_of(tensor._local_tensor)
    try:
        return tensor.data_ptr(), tensor.numel()
    except (RuntimeError, ValueError):  # Sparse, or lazy.
        return None
